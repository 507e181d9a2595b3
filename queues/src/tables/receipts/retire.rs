//! Retiring receipts. A lane's are in order, so one mark tells which are in the archive, and a row for each
//! stretch of them tells where.

use serde::{Deserialize, Serialize};
use tidepost_wire::{DeltaId, LaneId};

use super::batches::{BatchReceipt, receipts};
use crate::base::error::Result;
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::payload::{Extent, Owner};
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// A stretch takes no more after this many receipts or bytes. One step writes this many stretches.
const RECEIPTS: usize = 512;
const BYTES: usize = 128 << 10;
const STRETCHES: usize = 4;

#[derive(Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub(crate) last: DeltaId,
    pub(crate) extent: Extent,
}

/// For each lane that has some to retire: the last delta whose origin has its outcome on disk.
fn collected() -> Key<DeltaId> {
    Key::new(Table::Collected)
}

fn retired_key(lane: LaneId) -> Key<u64> {
    Key::new(Table::RetiredLanes).number(lane.0)
}

/// Keyed by the last delta of each.
fn stretches() -> Key<Stretch> {
    Key::new(Table::RetiredReceipts)
}

impl Rows {
    pub fn is_retired(&self, id: DeltaId) -> Result<bool> {
        Ok(self.get(retired_key(id.lane))?.is_some_and(|retired| id.number <= retired))
    }

    /// The receipts from that of `id`, which is retired, to the end of its stretch.
    pub(crate) fn retired_receipts(&self, id: DeltaId) -> Result<Vec<(u64, BatchReceipt)>> {
        let Some(stretch) = self.first(stretches().delta(id)..stretches().number(id.lane.0).end())? else {
            return Ok(Vec::new());
        };
        self.count_archive_read();
        let mut receipts: Vec<(u64, _)> = decode_versioned(&self.payload(&stretch.extent)?, stretch.extent)?;
        receipts.retain(|(last, _)| *last >= id.number);
        Ok(receipts)
    }
}

impl Store {
    /// About how many [`retire_receipts`](crate::Tables::retire_receipts) would take.
    pub fn receipts_due(&self) -> u64 {
        self.meta.retired.receipts_due
    }
}

impl ReceiptTables<'_> {
    /// The origin has the outcomes of this many more batches, through `last`, so nothing waits for their receipts.
    pub fn collected(&mut self, last: DeltaId, batches: u64) {
        self.store.meta.retired.receipts_due += batches;
        self.put_lazily(collected().number(last.lane.0), &last);
    }

    /// Retires some of those that have been collected. Gives their number, and whether there may be more.
    pub fn retire_receipts(&mut self) -> Result<(u64, bool)> {
        let (mut count, lanes) = (0, self.scan(collected().all(), STRETCHES)?);
        let (mut lanes, mut more) = (lanes.iter().peekable(), lanes.len() == STRETCHES);
        for _ in 0..STRETCHES {
            let Some(&&through) = lanes.peek() else { break };
            let (retired, is_full) = self.retire_stretch(through)?;
            count += retired;
            if !is_full {
                self.delete(collected().number(through.lane.0));
                lanes.next();
            }
        }
        more |= lanes.peek().is_some();
        self.store.meta.retired.receipts_due = if more { self.receipts_due().saturating_sub(count) } else { 0 };
        Ok((count, more))
    }

    fn retire_stretch(&mut self, through: DeltaId) -> Result<(u64, bool)> {
        let from = through.lane.delta(self.get(retired_key(through.lane))?.unwrap_or(0) + 1);
        let (mut rows, mut bytes) =
            (self.scan(receipts().delta(from)..receipts().delta(through).successor(), RECEIPTS)?, 0);
        let taken = rows.iter().take_while(|(_, receipt)| {
            let has_room = bytes < BYTES;
            bytes += if let BatchReceipt::Settled(sealed) = receipt { sealed.encoded.len() } else { 0 };
            has_room && !matches!(receipt, BatchReceipt::Waiting { .. })
        });
        rows.truncate(taken.count());
        let Some(last) = rows.last().map(|(number, _)| through.lane.delta(*number)) else { return Ok((0, false)) };
        rows.iter().for_each(|(number, _)| self.delete(receipts().delta(through.lane.delta(*number))));
        let extent = self.put_payload(Owner::Archive, &encode_versioned(&rows, bytes))?;
        self.put(stretches().delta(last), &Stretch { last, extent });
        self.put(retired_key(last.lane), &last.number);
        self.store.rows.open.rearranges = true;
        Ok((rows.len() as u64, rows.len() == RECEIPTS || bytes >= BYTES))
    }

    /// Gives up a stretch that cannot be read. Its bytes stay.
    pub(crate) fn give_up_receipts(&mut self, last: DeltaId) {
        self.delete(stretches().delta(last));
    }
}
