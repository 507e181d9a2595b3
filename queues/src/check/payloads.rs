//! Checks every *payload* (bulk bytes, stored apart from the rows) of a cluster's member against
//! the checksum in the row that refers to it, and replaces a damaged one with another member's
//! copy.
//!
//! All members have each payload at the same address, so an [`Extent`] names it at any of them.
//! None of this needs a running server, and all of it may run beside one. A payload that is
//! released meanwhile does not count as damaged.

use std::sync::Arc;

use bytes::Bytes;

use super::references::{Reference, reference};
use crate::base::disk::Disk;
use crate::base::error::Result;
use crate::engine::payload::Extent;
use crate::engine::rows::Rows;
use crate::storage::{CheckCursor, Storage};

/// The number of rows that are scanned at a time.
const PAGE_ROWS: usize = 256;
/// A step ends once it has checked this many rows.
const STEP_ROWS: usize = 4096;
/// A step ends once it has read this many bytes of payload.
const STEP_BYTES: u64 = 16 << 20;

/// How far a check has come. The default is its start.
#[derive(Debug, Clone, Default)]
pub struct PayloadCursor {
    /// The check of the index and the checkpoint, which comes first.
    own: CheckCursor,
    /// The key of the last row that was checked.
    after: Option<Vec<u8>>,
}

/// What one step of a check has found.
#[derive(Debug)]
pub struct PayloadScan {
    pub damaged: Vec<Extent>,
    /// Where to go on, if there is more.
    pub next: Option<PayloadCursor>,
}

/// The payloads of one storage.
pub struct PayloadCheck(pub Arc<Storage>);

impl PayloadCheck {
    /// Takes one step of a check of the whole storage.
    pub fn scan(&self, mut cursor: PayloadCursor) -> Result<PayloadScan> {
        let mut damaged = Vec::new();
        if !cursor.own.is_done() {
            self.0.check_some(&mut cursor.own)?;
            return Ok(PayloadScan { damaged, next: Some(cursor) });
        }
        let mut bytes = 0;
        for _ in 0..STEP_ROWS / PAGE_ROWS {
            let from = cursor.after.as_ref().map_or(vec![1], |key| [key, &[0][..]].concat());
            let page = self.0.scan(&from[..]..&[u8::MAX][..], PAGE_ROWS)?;
            if page.is_empty() {
                return Ok(PayloadScan { damaged, next: None });
            }
            for (key, value) in page {
                for extent in self.extents_of(&key, &value) {
                    bytes += extent.length();
                    if self.is_damaged(&extent)? {
                        damaged.push(extent);
                    }
                }
                cursor.after = Some(key);
                if bytes >= STEP_BYTES {
                    return Ok(PayloadScan { damaged, next: Some(cursor) });
                }
            }
        }
        Ok(PayloadScan { damaged, next: Some(cursor) })
    }

    /// The payloads of a row. Those behind a damaged section are found once that is mended.
    fn extents_of(&self, key: &[u8], value: &[u8]) -> Vec<Extent> {
        match reference(key, value) {
            Ok(Some(Reference::Payload(extent, _))) => vec![extent],
            Ok(Some(Reference::Section(section))) => {
                let runs = Rows::new(self.0.clone()).read_section(&section).unwrap_or_default();
                let outside = runs.iter().filter(|run| run.payload.is_none());
                outside.map(|run| run.entry.run.payload).chain([section.extent]).collect()
            }
            // Every member has the same rows, so none could mend one that does not decode.
            Ok(Some(Reference::WrittenOff(..)) | None) | Err(_) => Vec::new(),
        }
    }

    /// A payload's bytes, if they are here and sound. Otherwise it becomes a suspect.
    pub fn read(&self, extent: &Extent) -> Option<Bytes> {
        Rows::new(self.0.clone()).payload(extent).ok()
    }

    fn is_damaged(&self, extent: &Extent) -> Result<bool> {
        let read = self.0.read(extent.range().start, extent.length());
        Ok(!read.is_ok_and(|bytes| extent.matches(&bytes)) && self.0.holds(extent.range())?)
    }

    /// Which of these payloads, and of those that readers have failed on, are damaged now.
    pub fn recheck(&self, mut extents: Vec<Extent>) -> Result<Vec<Extent>> {
        extents.extend(self.0.take_suspects().into_iter().map(Extent::from));
        let mut damaged = Vec::new();
        for extent in extents {
            if !damaged.contains(&extent) && self.is_damaged(&extent)? {
                damaged.push(extent);
            }
        }
        Ok(damaged)
    }

    /// Replaces a payload with `copy`, and syncs that. Returns false if the copy is not sound.
    pub fn mend(&self, extent: &Extent, copy: &[u8]) -> Result<bool> {
        let is_sound = extent.matches(copy);
        if is_sound {
            self.0.replace_payload(extent.range().start, copy)?;
        }
        Ok(is_sound)
    }
}
