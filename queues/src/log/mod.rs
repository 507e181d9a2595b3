//! The log: one append-only sequence of checksummed, chained *records*, in numbered files. It is
//! the only thing that a commit writes and syncs.
//!
//! Most records are *entries*, each one transaction with its row changes and its payloads. A
//! cluster ships the same entries between its members. The other records state how entries are
//! numbered from there on, and what a member has promised.
//!
//! - `entry` and `record` are the bytes of an entry and of the header around it.
//! - `cursor` is a point between two records.
//! - `writer` appends, and `next_file` keeps a file ready for it.
//! - `reader` walks the records, and finds what lies beyond a hole.
//! - `high_water` counts the records in a file of its own.
//!
//! The folder knows nothing of what rows mean, or of when a file may be removed. It imports `base`.

pub(crate) mod cursor;
pub(crate) mod entry;
pub(crate) mod high_water;
pub(crate) mod next_file;
pub(crate) mod reader;
pub(crate) mod record;
pub(crate) mod writer;
