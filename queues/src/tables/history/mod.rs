//! The committed writes of every stream on this server, whether this server orders the stream or
//! copies it. They are stored in *runs*, each of consecutive writes to one stream.
//!
//! - `commit_index` lists all runs in the order in which they committed here.
//! - `streams` has where each stream ends, and `apply_state` an embedding program's state for it.
//! - `retire` moves old runs from rows to the files of the `archive`; `archive_cache` caches reads.
//! - `missing` hides deleted or lost records from readers, and `erasing` then frees their space.
//! - `hidden_deltas` erases the hidden records of a run that has to stay.
//! - `tombstones` has the one small row to which a deleted stream shrinks at its host.
//! - `changed_heads` tells which streams a commit changes for their readers.
//! - `forget` takes a stream back to an earlier point.
//! - `aside` keeps the runs that conflict with a stream's history.
//!
//! A run and its stream's new state must be written in one transaction. Erasing a run never frees
//! its position in the commit index for another. These tables are written through `HistoryTables`.

pub(crate) mod apply_state;
pub(crate) mod archive;
pub(crate) mod archive_cache;
pub(crate) mod aside;
pub(crate) mod changed_heads;
pub(crate) mod commit_index;
pub(crate) mod erasing;
pub(crate) mod forget;
pub(crate) mod hidden_deltas;
pub(crate) mod missing;
pub(crate) mod retire;
pub(crate) mod streams;
pub(crate) mod tombstones;
