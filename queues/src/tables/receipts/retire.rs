//! *Retires* old receipts: moves them out of the database's rows and into append-only segment
//! files, which keeps the database small.
//!
//! A receipt records the outcomes of one batch of deltas (writes). It may be retired once the
//! batch's *origin*, the server where it was submitted, has those outcomes on disk, which makes it
//! retirable. A lane, the sequence of deltas from one origin to the one server that orders them, is
//! retired strictly in order. So one number for each lane says which receipts are retired, and a
//! row for each range of them says where they are. Retired receipts can still be looked up.

use serde::{Deserialize, Serialize};
use tidepost_wire::{DeltaId, LaneId};

use super::batches::{BatchReceipt, receipts};
use crate::base::error::Result;
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The most receipts in one range.
const RECEIPTS: usize = 512;
/// A range takes no more receipts once its outcomes total this many bytes.
const BYTES: usize = 128 << 10;
/// The most ranges that one step writes.
const RANGES: usize = 4;

/// The row that locates consecutive retired receipts of one lane.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReceiptRange {
    /// The last delta that the receipts cover.
    pub(crate) last: DeltaId,
    pub(crate) extent: Extent,
}

/// The prefix of the lanes that have receipts to retire. Each row holds the last delta whose origin
/// has its outcome on disk.
fn retirable() -> Key<DeltaId> {
    Key::new(Table::RetirableReceipts)
}

/// The key of the lane number through which a lane's receipts are retired.
fn retired_key(lane: LaneId) -> Key<u64> {
    Key::new(Table::RetiredLanes).number(lane.0)
}

/// The prefix of the ranges of retired receipts, each keyed by its last delta.
fn ranges() -> Key<ReceiptRange> {
    Key::new(Table::RetiredReceipts)
}

/// What one step of retiring receipts has done.
#[derive(Debug, Clone, Copy)]
pub struct RetiredReceipts {
    /// The number of receipts that the step retired.
    pub count: u64,
    /// Whether more receipts may be ready to retire.
    pub has_more: bool,
}

impl Rows {
    /// Whether the receipt of `id` has been moved out of the rows.
    pub fn is_retired(&self, id: DeltaId) -> Result<bool> {
        Ok(self.get(retired_key(id.lane))?.is_some_and(|retired| id.number <= retired))
    }

    /// The receipts from that of `id`, which is retired, to the end of its range. Each comes with
    /// its batch's last number.
    pub(crate) fn retired_receipts(&self, id: DeltaId) -> Result<Vec<(u64, BatchReceipt)>> {
        let Some(range) = self.first(ranges().delta(id)..ranges().number(id.lane.0).end())? else {
            return Ok(Vec::new());
        };
        self.count_archive_read();
        let mut receipts: Vec<(u64, _)> =
            decode_versioned(&self.payload(&range.extent)?, range.extent)?;
        receipts.retain(|(last, _)| *last >= id.number);
        Ok(receipts)
    }
}

impl Store {
    /// Roughly the number of receipts that are ready to be retired.
    pub fn receipts_due(&self) -> u64 {
        self.meta.retired.receipts_due
    }
}

impl ReceiptTables<'_> {
    /// Records that the origin has the outcomes of this many more batches, through `last`, so their
    /// receipts may be retired.
    pub fn mark_retirable(&mut self, last: DeltaId, batches: u64) {
        self.store.meta.retired.receipts_due += batches;
        self.put_lazily(retirable().number(last.lane.0), &last);
    }

    /// Retires some of the receipts that are ready.
    pub fn retire_receipts(&mut self) -> Result<RetiredReceipts> {
        let lanes = self.scan(retirable().all(), RANGES)?;
        let mut finished_lanes = 0;
        let mut count = 0;
        for _ in 0..RANGES {
            let Some(&through) = lanes.get(finished_lanes) else { break };
            let (retired, is_full) = self.retire_range(through)?;
            count += retired;
            if !is_full {
                self.delete(retirable().number(through.lane.0));
                finished_lanes += 1;
            }
        }
        let has_more = lanes.len() == RANGES || finished_lanes < lanes.len();
        self.store.meta.retired.receipts_due =
            if has_more { self.receipts_due().saturating_sub(count) } else { 0 };
        Ok(RetiredReceipts { count, has_more })
    }

    /// Retires the lane's next receipts as one range, no further than `through`, and stopping at
    /// any that still waits. Returns their number, and whether the range was full.
    fn retire_range(&mut self, through: DeltaId) -> Result<(u64, bool)> {
        let lane = through.lane;
        let from = lane.delta(self.get(retired_key(lane))?.unwrap_or(0) + 1);
        let mut rows =
            self.scan(receipts().delta(from)..receipts().delta(through).successor(), RECEIPTS)?;
        let mut taken = 0;
        let mut bytes = 0;
        for (_, receipt) in &rows {
            if bytes >= BYTES {
                break;
            }
            match receipt {
                BatchReceipt::Waiting { .. } => break,
                BatchReceipt::Settled(sealed) => bytes += sealed.encoded.len(),
                BatchReceipt::Abandoned(_) => {}
            }
            taken += 1;
        }
        rows.truncate(taken);
        let Some(last) = rows.last().map(|(number, _)| lane.delta(*number)) else {
            return Ok((0, false));
        };
        for (number, _) in &rows {
            self.delete(receipts().delta(lane.delta(*number)));
        }
        let extent = self.put_payload(PayloadOwner::Archive, &encode_versioned(&rows, bytes))?;
        self.put(ranges().delta(last), &ReceiptRange { last, extent });
        self.put(retired_key(lane), &last.number);
        self.store.rows.open.rearranges = true;
        Ok((rows.len() as u64, rows.len() == RECEIPTS || bytes >= BYTES))
    }

    /// Forgets the unreadable range of receipts that ends with `last`. Its bytes stay on disk.
    pub(crate) fn give_up_receipts(&mut self, last: DeltaId) {
        self.delete(ranges().delta(last));
    }
}
