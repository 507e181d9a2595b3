//! The one version of all that is stored. `docs/disk-format.md` describes it, and says when it must rise.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Result, StoreError};

/// The format that this release writes.
pub(crate) const FORMAT: u32 = 2;
/// The oldest format that it reads. Format 2 only adds tables, enum variants and one trailing field.
pub(crate) const OLDEST_FORMAT: u32 = 1;

/// Checks that `what`, which says that it has the format `found`, can be read by this release.
pub(crate) fn check(found: Option<u32>, what: impl Display) -> Result<()> {
    match found {
        Some(OLDEST_FORMAT..=FORMAT) => Ok(()),
        Some(found) if found > FORMAT => Err(StoreError::NewerFormat { what: what.to_string(), found, known: FORMAT }),
        _ => Err(StoreError::damaged(what)),
    }
}

/// For bytes that an upgrade cannot rewrite, since they are too many or come from another member.
/// `capacity` is a guess at their length.
pub(crate) fn encode_versioned(value: &impl Serialize, capacity: usize) -> Bytes {
    let bytes = postcard::to_io(&(FORMAT, value), Vec::with_capacity(capacity));
    bytes.expect("stored types encode, and a Vec takes any write").into()
}

pub(crate) fn decode_versioned<T: DeserializeOwned>(bytes: &[u8], what: impl Display) -> Result<T> {
    let (found, rest) = postcard::take_from_bytes(bytes).ok().unzip();
    check(found, &what)?;
    tidepost_wire::decode(rest.unwrap_or_default()).map_err(|_| StoreError::damaged(what))
}
