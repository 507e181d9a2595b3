//! A disk for unit tests that use only a store's open transaction, or the order of its commits.

use std::ops::Range;

use bytes::Bytes;

use crate::base::address::Address;
use crate::base::disk::Disk;
use crate::base::error::Result;
use crate::base::transaction::Transaction;

/// A disk that stays empty.
pub(super) struct NullDisk;

impl Disk for NullDisk {
    fn get(&self, _: &[u8]) -> Result<Option<Bytes>> {
        Ok(None)
    }

    fn scan(&self, _: Range<&[u8]>, _: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        Ok(Vec::new())
    }

    fn read(&self, _: Address, _: u64) -> Result<Bytes> {
        unreachable!("no test stores a payload")
    }

    fn describe(&self, _: Address) -> String {
        unreachable!("no test stores a payload")
    }

    fn commit(&self, _: &Transaction) -> Result<()> {
        Ok(())
    }

    fn apply_entries(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn check_in_place(&self) -> Result<()> {
        Ok(())
    }

    fn syncs(&self) -> u64 {
        0
    }
}
