//! The storage interface on which a server's store runs: sorted *rows*, and *payloads* (bulk bytes)
//! at addresses, which change together in synced transactions.
//!
//! `Storage` implements it with a log, on real files or on the simulator's. One thread writes while
//! any number read. Callers may rely on nothing beyond what this trait promises.

use std::ops::Range;

use bytes::Bytes;

use super::address::Address;
use super::error::Result;
use super::transaction::Transaction;

/// A payload that a reader has found damaged, or that was released under it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Suspect {
    pub(crate) start: Address,
    pub(crate) length: u32,
    pub(crate) crc: u32,
}

/// Rows and payloads. All that a reader sees is synced.
pub trait Disk: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The first `limit` rows in `keys`, in order.
    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>>;

    /// Reads `length` bytes of payload. The caller must check them against a checksum of its own,
    /// and must not rely on bytes that have been released.
    fn read(&self, start: Address, length: u64) -> Result<Bytes>;

    /// The file and the offset at which a payload is stored, in words for an operator.
    fn describe(&self, start: Address) -> String;

    /// Notes that a payload with this checksum could not be read, so that a cluster's member can
    /// fetch it from another.
    fn suspect(&self, _payload: Suspect) {}

    /// Stores and syncs all of a transaction or none of it. After an error no other may be written.
    fn commit(&self, transaction: &Transaction) -> Result<()>;

    /// At a member of a cluster, shows readers the log's entries through this number. The log must
    /// have synced them, and they can never be undone.
    fn apply_entries(&self, through: u64) -> Result<()>;

    /// Says below how many free bytes the server refuses new data, so that the disk frees what it
    /// can before then.
    fn set_least_free(&self, _bytes: u64) {}

    /// Fails if a file that the next opening needs has been removed or replaced. Every commit
    /// includes this check.
    fn check_in_place(&self) -> Result<()>;

    /// The number of syncs that transactions have waited for since the disk was opened.
    fn syncs(&self) -> u64;
}
