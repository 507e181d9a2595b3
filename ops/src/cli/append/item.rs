//! What dividing an input gives: records, and lines with which something is wrong.

use anyhow::Result;

use crate::base::output::{plain_line, tell};

pub(super) const TOO_LONG: &str = "a record may take at most 16 MiB";
pub(super) const NOT_UTF8: &str =
    "the text is in another encoding than UTF-8; name that with --encoding, as in --encoding latin1";
/// Only this many bytes are kept of a line that is too long to be a record.
pub(super) const SHOWN_OF_TOO_LONG: usize = 200;

/// Takes the items of an input in turn. An error ends the reading.
pub(super) type Each<'a> = &'a mut dyn FnMut(Item) -> Result<()>;

pub(super) enum Item {
    Record(Vec<u8>),
    /// A line that cannot be a record, with its bytes.
    Unusable(Flaw, Vec<u8>),
    /// The next record is a line that is not UTF-8, or that holds a NUL.
    NotText(Flaw),
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {why}")]
pub(super) struct Flaw {
    pub(super) line: u64,
    /// The cause and the remedy.
    pub(super) why: String,
}

impl Item {
    /// For an input that can be mended and read again, where any flaw is an error.
    pub(super) fn into_record(self) -> Result<Vec<u8>, Flaw> {
        match self {
            Self::Record(record) => Ok(record),
            Self::Unusable(flaw, _) | Self::NotText(flaw) => Err(flaw),
        }
    }
}

/// Shows a pipe's text that is not appended, since there may be no other copy. Bytes that are not UTF-8 are escaped.
pub(super) fn tell_left_out(why: impl std::fmt::Display, text: &[u8]) {
    let parts =
        text.utf8_chunks().map(|chunk| format!("{}{}", plain_line(chunk.valid()), chunk.invalid().escape_ascii()));
    tell!("left out: {why}\n  {}", parts.collect::<String>());
}
