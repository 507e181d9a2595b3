//! *Retires* old receipts: moves them out of the database's rows and into ranges, where they can
//! still be looked up. That keeps the database small.
//!
//! A receipt records the outcomes of one batch of deltas (writes). It may be retired once the
//! batch's *origin*, the server where it was submitted, has those outcomes on disk, which makes it
//! retirable. A lane, the sequence of deltas from one origin to the one server that orders them, is
//! retired strictly in order, so one number for each lane says which receipts are retired.
//!
//! The lane's *host* folds receipts as it retires them, because it can sign their outcomes again.
//! Another origin keeps them signed, and folds them later, when it no longer keeps their deltas.

use tidepost_wire::{DeltaId, LaneId};

use super::batches::{BatchReceipt, receipts};
use super::ranges::{Form, NumberedReceipts};
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The most receipts that are retired together.
const RECEIPTS: usize = 512;
/// No more receipts are retired together once their outcomes total this many bytes.
const BYTES: usize = 128 << 10;
/// The most groups of receipts that one step retires.
const GROUPS: usize = 4;

/// The prefix of the lanes that have receipts to retire. Each row holds the last delta whose origin
/// has its outcome on disk.
fn retirable() -> Key<DeltaId> {
    Key::new(Table::RetirableReceipts)
}

/// What one step of retiring receipts has done.
#[derive(Debug, Clone, Copy)]
pub struct RetiredReceipts {
    /// The number of receipts that the step retired.
    pub count: u64,
    /// Whether more receipts may be ready to retire.
    pub has_more: bool,
}

/// What one step of folding a lane has done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaneFolding {
    /// The lane has no rows of its own any more.
    Folded,
    /// Many of the lane's receipts have been folded, and another step is needed.
    Partly,
    /// The lane stays, because one of its batches waits for its outcomes.
    Waiting,
}

impl Rows {
    /// The first `limit` retired receipts that end at or after `id`.
    pub(super) fn retired_receipts(
        &self,
        mut id: DeltaId,
        limit: usize,
    ) -> Result<NumberedReceipts> {
        let mut found = Vec::new();
        while found.len() < limit && self.is_retired(id)? {
            let Some((last, more)) = self.next_range(id, limit - found.len())? else { break };
            found.extend(more);
            id.number = last + 1;
        }
        Ok(found)
    }

    /// Reads up to `limit` receipts from `id` on, out of the first range that ends at or after it.
    /// They come with the number at which that range ends.
    fn next_range(&self, id: DeltaId, limit: usize) -> Result<Option<(u64, NumberedReceipts)>> {
        let signed =
            self.ranges_from(Form::Signed, id, 1)?.pop().map(|range| (Form::Signed, range));
        let folded =
            self.ranges_from(Form::Folded, id, 1)?.pop().map(|range| (Form::Folded, range));
        let range = signed.into_iter().chain(folded).min_by_key(|(_, range)| range.last);
        let in_page = self.folded_lane(id.lane)?.map(|lane| lane.receipts).filter(|receipts| {
            receipts.end > id.number
                && range.as_ref().is_none_or(|(_, range)| receipts.last() < range.last.number)
        });
        let folded = match (in_page, range) {
            (Some(folded), _) => folded,
            (None, Some((Form::Folded, range))) => {
                self.count_archive_read();
                self.read_folded(&range)?
            }
            (None, Some((Form::Signed, range))) => {
                self.count_archive_read();
                let mut receipts = self.read_signed(&range)?;
                receipts.retain(|(last, _)| *last >= id.number);
                receipts.truncate(limit);
                return Ok(Some((range.last.number, receipts)));
            }
            (None, None) => return Ok(None),
        };
        let receipts = folded.receipts_from(id.lane, id.number, limit);
        let damaged = || StoreError::damaged(format_args!("the receipt of {id}"));
        Ok(Some((folded.last(), receipts.ok_or_else(damaged)?)))
    }

    /// Whether any receipt of the lane is still a row.
    pub fn has_recent_receipts(&self, lane: LaneId) -> Result<bool> {
        Ok(!self.recent_receipts(lane.delta(u64::MAX), 1)?.is_empty())
    }

    /// The first `limit` receipts of a lane that are rows, no further than `through`.
    fn recent_receipts(&self, through: DeltaId, limit: usize) -> Result<NumberedReceipts> {
        let from = through.lane.delta(self.retired_through(through.lane)?.unwrap_or(0) + 1);
        self.scan(receipts().delta(from)..receipts().delta(through).successor(), limit)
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
        let lanes = self.scan(retirable().all(), GROUPS)?;
        let mut finished_lanes = 0;
        let mut count = 0;
        for _ in 0..GROUPS {
            let Some(&through) = lanes.get(finished_lanes) else { break };
            let host = self.lane(through.lane)?.map(|lane| lane.host);
            let form = if host == self.store.meta.server { Form::Folded } else { Form::Signed };
            let group = self.retire_group(through, form)?;
            count += group.count;
            if !group.has_more {
                self.delete(retirable().number(through.lane.0));
                finished_lanes += 1;
            }
        }
        let has_more = lanes.len() == GROUPS || finished_lanes < lanes.len();
        self.store.meta.retired.receipts_due =
            if has_more { self.receipts_due().saturating_sub(count) } else { 0 };
        Ok(RetiredReceipts { count, has_more })
    }

    /// Takes one step in folding all of a lane's receipts, retirable or not, and then the lane
    /// itself. The caller must not need their signatures any more.
    pub fn fold_lane(&mut self, lane: LaneId) -> Result<LaneFolding> {
        let end = lane.delta(u64::MAX);
        if self.fold_signed_range(end)? {
            return Ok(LaneFolding::Partly);
        }
        let group = self.retire_group(end, Form::Folded)?;
        self.store.meta.retired.receipts_due = self.receipts_due().saturating_sub(group.count);
        if group.has_more {
            return Ok(LaneFolding::Partly);
        }
        if self.has_recent_receipts(lane)? {
            return Ok(LaneFolding::Waiting);
        }
        self.delete(retirable().number(lane.0));
        self.move_lane_to_page(lane)?;
        Ok(LaneFolding::Folded)
    }

    /// Retires the lane's next receipts into ranges of `form`, no further than `through`, and
    /// stopping at any that still waits.
    fn retire_group(&mut self, through: DeltaId, form: Form) -> Result<RetiredReceipts> {
        let lane = through.lane;
        let mut rows = self.recent_receipts(through, RECEIPTS)?;
        let mut taken = 0;
        let mut bytes = 0;
        for (_, receipt) in &rows {
            if bytes >= BYTES || matches!(receipt, BatchReceipt::Waiting { .. }) {
                break;
            }
            if let BatchReceipt::Settled(sealed) = receipt {
                bytes += sealed.encoded.len();
            }
            taken += 1;
        }
        rows.truncate(taken);
        let Some(last) = rows.last().map(|(number, _)| lane.delta(*number)) else {
            return Ok(RetiredReceipts { count: 0, has_more: false });
        };
        for (number, _) in &rows {
            self.delete(receipts().delta(lane.delta(*number)));
        }
        match form {
            Form::Signed => self.put_signed(last, &rows, bytes)?,
            Form::Folded => self.fold(lane, rows)?,
        }
        self.set_retired(last);
        Ok(RetiredReceipts { count: taken as u64, has_more: taken == RECEIPTS || bytes >= BYTES })
    }
}
