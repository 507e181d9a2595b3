//! The *ranges* in which receipts are kept once they have left the rows. A range is one payload
//! with the receipts of consecutive deltas (writes) of one lane, and a row that locates it.
//!
//! A *signed* range holds whole receipts, with their host's signatures. The deltas' origin needs
//! those for as long as it keeps the deltas. A *folded* range holds only the outcomes, as runs of
//! numbers, and is kept for ever. No two ranges of a lane end with the same delta.

use serde::{Deserialize, Serialize};
use tidepost_wire::{DeltaId, LaneId, decode, encode};

use super::batches::BatchReceipt;
use super::folded::FoldedReceipts;
use super::packing::PackedReceipts;
use crate::base::error::{Result, StoreError};
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::Rows;

/// Receipts of one lane in rising order, each with the number of its batch's last delta.
pub(super) type NumberedReceipts = Vec<(u64, BatchReceipt)>;

/// The row that locates a range. Its key is its last delta.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReceiptRange {
    /// The last delta that the receipts cover.
    pub(crate) last: DeltaId,
    pub(crate) extent: Extent,
}

/// What a range holds.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Signed,
    Folded,
}

impl Form {
    fn ranges(self) -> Key<ReceiptRange> {
        Key::new(match self {
            Self::Signed => Table::RetiredReceipts,
            Self::Folded => Table::FoldedReceipts,
        })
    }
}

impl Rows {
    /// The first `limit` ranges of this form in the lane of `id` that end at or after `id`.
    pub(super) fn ranges_from(
        &self,
        form: Form,
        id: DeltaId,
        limit: usize,
    ) -> Result<Vec<ReceiptRange>> {
        self.scan(form.ranges().delta(id)..form.ranges().number(id.lane.0).end(), limit)
    }

    /// The folded range that ends exactly with `last`.
    pub(super) fn folded_range_ending(&self, last: DeltaId) -> Result<Option<ReceiptRange>> {
        self.get(Form::Folded.ranges().delta(last))
    }

    pub(super) fn read_signed(&self, range: &ReceiptRange) -> Result<NumberedReceipts> {
        decode_versioned(&self.payload(&range.extent)?, range.extent)
    }

    pub(super) fn read_folded(&self, range: &ReceiptRange) -> Result<FoldedReceipts> {
        let packed = decode::<PackedReceipts>(&self.payload(&range.extent)?).ok();
        let folded = packed.and_then(PackedReceipts::unpack).and_then(|mut lists| lists.pop());
        folded
            .filter(|folded| folded.end.checked_sub(1) == Some(range.last.number))
            .ok_or_else(|| StoreError::damaged(range.extent))
    }
}

impl ReceiptTables<'_> {
    /// Stores receipts that end with `last` as a signed range. `bytes` is a guess at their size.
    pub(super) fn put_signed(
        &mut self,
        last: DeltaId,
        receipts: &NumberedReceipts,
        bytes: usize,
    ) -> Result<()> {
        let extent = self.put_payload(PayloadOwner::Archive, &encode_versioned(receipts, bytes))?;
        self.put(Form::Signed.ranges().delta(last), &ReceiptRange { last, extent });
        Ok(())
    }

    /// Stores receipts as a folded range, unless there are none.
    pub(super) fn put_folded(&mut self, lane: LaneId, folded: &FoldedReceipts) -> Result<()> {
        if folded.is_empty() {
            return Ok(());
        }
        let last = lane.delta(folded.last());
        let packed = encode(&PackedReceipts::pack([folded]));
        let extent = self.put_payload(PayloadOwner::Archive, &packed)?;
        self.put(Form::Folded.ranges().delta(last), &ReceiptRange { last, extent });
        Ok(())
    }

    /// Removes a range whose receipts the caller stores elsewhere in the same transaction.
    pub(super) fn remove_range(&mut self, form: Form, range: &ReceiptRange) -> Result<()> {
        self.store.rows.open.rearranges = true;
        self.delete(form.ranges().delta(range.last));
        self.release_payload(&range.extent)
    }

    /// Forgets the unreadable range of receipts that ends with `last`. Its bytes stay on disk.
    pub(crate) fn give_up_receipts(&mut self, last: DeltaId) {
        self.delete(Form::Signed.ranges().delta(last));
        self.delete(Form::Folded.ranges().delta(last));
    }
}
