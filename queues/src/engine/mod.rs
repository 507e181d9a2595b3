//! The transaction engine, which works on any disk and knows little of what the rows mean.
//!
//! A `Store` gathers writes in one open transaction, and `Rows` reads through that to the disk. A
//! `Writer` makes each commit durable. Bulk bytes are stored as payloads, apart from the rows that
//! refer to them. The `tables` folder builds on this one, and adds the methods for each kind of
//! row.

pub(crate) mod clock;
pub(crate) mod commit;
pub(crate) mod compaction;
pub(crate) mod handle;
pub(crate) mod meta;
pub(crate) mod payload;
pub(crate) mod rows;
pub(crate) mod store;
