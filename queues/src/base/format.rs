//! The format number that versions everything stored, and the encoding of values that carry it.
//!
//! Data of a newer format must be refused by name before anything is changed. The data directory,
//! backups and the log's entries all use this one number. `docs/disk-format.md` describes each
//! format, and says when the number must rise.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Result, StoreError};

/// The format that this release writes.
pub(crate) const FORMAT: u32 = 2;
/// The oldest format that this release reads. A directory or a backup of format 1 is migrated, and
/// keeps the archive's sections and receipts in their old encoding.
pub(crate) const OLDEST_FORMAT: u32 = 1;

/// Checks that this release can read `what`, which claims the format `found`. A missing or
/// impossible number counts as damage.
pub(crate) fn check(found: Option<u32>, what: impl Display) -> Result<()> {
    match found {
        Some(OLDEST_FORMAT..=FORMAT) => Ok(()),
        Some(found) if found > FORMAT => {
            Err(StoreError::NewerFormat { what: what.to_string(), found, known: FORMAT })
        }
        _ => Err(StoreError::damaged(what)),
    }
}

/// Encodes a value after the format number. This is for bytes that an upgrade cannot rewrite,
/// because they are too many or come from another member. `capacity` is a guess at their length.
pub(crate) fn encode_versioned(value: &impl Serialize, capacity: usize) -> Bytes {
    let bytes = postcard::to_io(&(FORMAT, value), Vec::with_capacity(capacity));
    bytes.expect("stored types encode, and a Vec takes any write").into()
}

/// Decodes what [`encode_versioned`] wrote. `what` names the bytes in an error.
pub(crate) fn decode_versioned<T: DeserializeOwned>(bytes: &[u8], what: impl Display) -> Result<T> {
    let (found, rest) = postcard::take_from_bytes(bytes).ok().unzip();
    check(found, &what)?;
    tidepost_wire::decode(rest.unwrap_or_default()).map_err(|_| StoreError::damaged(what))
}
