//! The committed history of every stream on this server, whether it is hosted here or copied.
//!
//! `commit_index` and `streams` hold the history and each stream's state. `retire` moves old
//! history to the `archive`. `missing` hides trimmed or lost parts, `erasing` then deletes them,
//! and `forget` takes a stream back to an earlier point. These tables are written through
//! `HistoryTables`.

pub(crate) mod apply_state;
pub(crate) mod archive;
pub(crate) mod archive_cache;
pub(crate) mod aside;
pub(crate) mod commit_index;
pub(crate) mod erasing;
pub(crate) mod forget;
pub(crate) mod missing;
pub(crate) mod retire;
pub(crate) mod streams;
