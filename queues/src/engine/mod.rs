//! The transaction engine: it gathers a server's writes into one transaction at a time, syncs each,
//! and proves that it did. It runs on any `Disk`, and knows little of what the rows mean.
//!
//! - `store` holds the open transaction, and `rows` reads through that to the disk.
//! - `handle` limits each caller to writing one group of tables.
//! - `commit` writes and syncs a finished transaction, and holds replies back until then.
//! - `payload` stores bulk bytes apart from the rows.
//! - `pages` stores sorted sets of small entries, many to a row.
//! - `meta` and `clock` are the rows with the store's counters and its time.
//!
//! A transaction reaches the disk whole or not at all, with its rows and its payloads.
//! Outside its tests, this folder imports only `base`. `tables` builds on
//! it, and adds the methods for each kind of row.

pub(crate) mod clock;
pub(crate) mod commit;
pub(crate) mod handle;
pub(crate) mod meta;
pub(crate) mod pages;
pub(crate) mod payload;
pub(crate) mod rows;
pub(crate) mod store;
#[cfg(test)]
mod testing;
