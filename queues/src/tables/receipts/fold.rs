//! *Folds* receipts: drops their signatures, and adds their outcomes to their lane's runs of
//! numbers. A lane is the numbered deltas (writes) from one start of an *origin* to one *host*.
//!
//! New outcomes extend the lane's last folded range until that is full, so a lane whose outcomes
//! are regular keeps one small range however long it grows. The receipt of a delta that was marked
//! as *transient* is dropped here. Callers decide when a receipt may be folded.

use std::collections::BTreeSet;
use std::mem;

use tidepost_wire::{DeltaId, LaneId, Outcome, Outcomes, Rejection};

use super::batches::{BatchReceipt, Span, ignored_create_key};
use super::folded::{Fate, FoldedReceipts};
use super::ranges::{Form, NumberedReceipts};
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;

/// A folded range takes no more batches once it has this many entries, which bounds the work of
/// reading one receipt.
const RANGE_ENTRIES: usize = 8192;
/// The most damaged ranges that folding looks past.
const DAMAGED_RANGES: usize = 16;

/// The prefix of the deltas whose receipts are transient. Each row holds its delta's number.
fn transient() -> Key<u64> {
    Key::new(Table::TransientReceipts)
}

/// The fates of the consecutive deltas that one receipt covers.
struct Fates {
    /// The number of the first delta.
    first: u64,
    fates: Vec<Fate>,
    /// The outcomes, if this server may have to sign them again.
    to_sign: Option<Outcomes>,
}

impl ReceiptTables<'_> {
    /// Has the receipt of a delta for this server's own stream dropped when it would be folded.
    pub fn mark_transient(&mut self, id: DeltaId) {
        self.put(transient().delta(id), &id.number);
    }

    /// Folds the first readable signed range of a lane, unless it ends after `through`. Returns
    /// whether there was one. The caller must not need the signatures any more.
    pub fn fold_signed_range(&mut self, through: DeltaId) -> Result<bool> {
        let lane = through.lane;
        for range in self.ranges_from(Form::Signed, lane.delta(0), DAMAGED_RANGES)? {
            if range.last.number > through.number {
                break;
            }
            if let Some(receipts) = unless_damaged(self.read_signed(&range))? {
                self.remove_range(Form::Signed, &range)?;
                self.fold(lane, receipts)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stores receipts in folded ranges. None of them may still wait for its outcomes.
    pub(super) fn fold(&mut self, lane: LaneId, receipts: NumberedReceipts) -> Result<()> {
        let is_origin = self.is_origin_of(lane)?;
        let mut all = Vec::with_capacity(receipts.len());
        for (last, receipt) in receipts {
            all.push(self.fates_of(lane.delta(last), receipt, is_origin)?);
        }
        all.retain(|batch| !batch.fates.is_empty());
        let (Some(first), Some(last)) = (all.first(), all.last()) else { return Ok(()) };
        let end = last.first + last.fates.len() as u64;
        let forgotten = self.take_transient(lane, first.first..end)?;

        let mut folded = self.take_open_range(lane.delta(first.first))?;
        for Fates { first, fates, to_sign } in all {
            if folded.end != first || folded.entries() >= RANGE_ENTRIES {
                let full = mem::replace(&mut folded, FoldedReceipts::starting_at(first));
                self.put_folded(lane, &full)?;
            }
            if let Some(outcomes) = to_sign {
                folded.push_facts(&outcomes);
            }
            for (number, fate) in (first..).zip(fates) {
                folded.push(if forgotten.contains(&number) { Fate::Forgotten } else { fate });
            }
        }
        self.put_folded(lane, &folded)
    }

    fn is_origin_of(&self, lane: LaneId) -> Result<bool> {
        let origin = self.lane(lane)?.map(|lane| lane.origin);
        Ok(origin == self.store.meta.server)
    }

    /// Takes the folded range that ends just before `next` out of the store, to be extended. Gives
    /// an empty one if there is none with room.
    fn take_open_range(&mut self, next: DeltaId) -> Result<FoldedReceipts> {
        let before = next.lane.delta(next.number.saturating_sub(1));
        if let Some(range) = self.folded_range_ending(before)?
            && let Some(folded) = unless_damaged(self.read_folded(&range))?
            && folded.entries() < RANGE_ENTRIES
        {
            self.remove_range(Form::Folded, &range)?;
            return Ok(folded);
        }
        Ok(FoldedReceipts::starting_at(next.number))
    }

    /// Removes the marks of the transient receipts among `numbers`, and returns their numbers.
    fn take_transient(
        &mut self,
        lane: LaneId,
        numbers: std::ops::Range<u64>,
    ) -> Result<BTreeSet<u64>> {
        let key = |number| transient().delta(lane.delta(number));
        let marked = self.scan(key(numbers.start)..key(numbers.end), usize::MAX)?;
        for number in &marked {
            self.delete(key(*number));
        }
        Ok(marked.into_iter().collect())
    }

    /// The fates in the receipt of the batch that ends with `last`.
    fn fates_of(&mut self, last: DeltaId, receipt: BatchReceipt, is_origin: bool) -> Result<Fates> {
        let outcomes = match receipt {
            BatchReceipt::Settled(sealed) => BatchReceipt::outcomes(&sealed)?,
            BatchReceipt::Abandoned(spans) if is_origin => return Ok(abandoned(&spans)),
            _ => return Err(StoreError::damaged(format_args!("the receipt of {last}"))),
        };
        let mut fates = Vec::new();
        // An origin that was restored may have been sent outcomes beyond the end of its lane.
        for (number, run, outcome) in outcomes.iter().take_while(|(n, ..)| *n <= last.number) {
            let mut outcome = outcome.clone();
            let id = last.lane.delta(number);
            if is_origin
                && outcome.is_duplicate()
                && let Some(why) = self.ignored_create(id)?
            {
                self.delete(ignored_create_key(id));
                outcome = Outcome::Rejected(why);
            }
            fates.push(Fate::Settled(run.stream.clone(), outcome));
        }
        Ok(Fates { first: outcomes.first, fates, to_sign: (!is_origin).then_some(outcomes) })
    }
}

/// The fates of the deltas of a batch that was given up.
fn abandoned(spans: &[Span]) -> Fates {
    let mut fates = Vec::new();
    for span in spans {
        fates.extend((span.first..=span.last).map(|number| {
            if span.is_dropped(number) {
                Fate::Settled(span.stream.clone(), Outcome::Rejected(Rejection::Dropped))
            } else {
                Fate::Abandoned(span.stream.clone())
            }
        }));
    }
    Fates { first: spans.first().map_or(1, |span| span.first), fates, to_sign: None }
}
