//! What dividing the input of `tidepost append` yields: records, and lines that have a flaw.
//!
//! The splitters in `split.rs` and `json.rs` report every flaw and go on. Their caller decides what
//! a flaw means: in a file it is an error, and in a pipe the line is shown to the user so that it
//! is not silently lost.

use anyhow::Result;

use crate::base::output::{plain_line, tell};

/// The flaw of a record that is larger than any stream takes.
pub(super) const TOO_LONG: &str = "a record may take at most 16 MiB";
/// The flaw of text that is not UTF-8.
pub(super) const NOT_UTF8: &str = "the text is in another encoding than UTF-8; name that with \
                                   --encoding, as in --encoding latin1";
/// How many bytes are kept, to show, of a line that is too long to be a record.
pub(super) const SHOWN_OF_TOO_LONG: usize = 200;

/// Takes the items of an input in turn. An error from it ends the reading.
pub(super) type ItemSink<'a> = &'a mut dyn FnMut(Item) -> Result<()>;

/// One thing that was found in the input.
pub(super) enum Item {
    Record(Vec<u8>),
    /// A line that cannot be a record, with its bytes.
    Unusable(Flaw, Vec<u8>),
    /// A warning that the next record is a line that is not UTF-8, or that holds a NUL.
    NotText(Flaw),
}

/// What is wrong with a line of the input.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {why}")]
pub(super) struct Flaw {
    /// The number of the line, from 1.
    pub(super) line: u64,
    /// The cause and the remedy.
    pub(super) why: String,
}

impl Item {
    /// The record, or the flaw as an error. This suits a file, which can be corrected and read
    /// again.
    pub(super) fn into_record(self) -> Result<Vec<u8>, Flaw> {
        match self {
            Self::Record(record) => Ok(record),
            Self::Unusable(flaw, _) | Self::NotText(flaw) => Err(flaw),
        }
    }
}

/// Shows a pipe's text that is not appended, since there may be no other copy of it. Bytes that are
/// not UTF-8 are escaped.
pub(super) fn tell_left_out(why: impl std::fmt::Display, text: &[u8]) {
    let parts = text
        .utf8_chunks()
        .map(|chunk| format!("{}{}", plain_line(chunk.valid()), chunk.invalid().escape_ascii()));
    tell!("left out: {why}\n  {}", parts.collect::<String>());
}
