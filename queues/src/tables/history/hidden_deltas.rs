//! Erasing at the level of single deltas (writes), which goes beyond the removal of whole *runs*
//! (consecutive deltas for one stream).
//!
//! One run may outlive records that are trimmed or deleted: the run in which a trim ends, the
//! newest run of a stream that is trimmed to its end, or the run with a delete. Other servers need
//! it to go on, so it is stored again with hashes in place of the hidden records. Its signatures
//! still verify. A delta stays whole, though hidden in part, until all its records are hidden.
//!
//! A stream's *host*, the server that orders it, also notes which deltas their *origins* must erase
//! from the copies that they keep.

use std::collections::BTreeSet;

use tidepost_wire::{Erasure, Place, StreamRef};

use super::commit_index::{HistoryEntry, StoredRun};
use super::erasing::Budget;
use crate::base::error::{Result, StoreError};
use crate::engine::handle::HistoryTables;
use crate::engine::payload::PayloadOwner;

impl HistoryTables<'_> {
    /// Erases the hidden deltas of the first run that ends after `floor`. A damaged run is left as
    /// it is.
    pub(super) fn erase_hidden_deltas(
        &mut self,
        stream: &StreamRef,
        floor: Place,
        budget: &mut Budget,
    ) -> Result<()> {
        let Some(position) = self.history_after(stream, floor, 1)?.pop() else { return Ok(()) };
        let stored = match self.history_entry(position) {
            Ok(Some(entry)) => entry.run,
            Ok(None) | Err(StoreError::Damaged(_)) => return Ok(()),
            Err(error) => return Err(error),
        };
        let before = stored.placement.before.place;
        let after = stored.after.place;
        let begins_below_floor = (before.since, before.version) < (floor.since, floor.version);
        if after.since != floor.since || !begins_below_floor {
            return Ok(());
        }
        budget.spend(1, stored.payload.length());
        let mut run = match self.read_run(&stored) {
            Err(StoreError::Damaged(_)) => return Ok(()),
            run => run?,
        };
        let Some(last) = run.last_within(after, floor.version) else { return Ok(()) };
        if !run.erase(|number| number <= last) {
            return Ok(());
        }
        self.tell_origin(&stored, last)?;
        let payload = self.put_payload(PayloadOwner::History, &run.to_bytes())?;
        self.replace_run(position, StoredRun { payload, loaded_payload: None, ..stored })
    }

    /// Notes what the origins of `entries` must erase, because those runs of one stream are being
    /// removed. Only the last readable run of each lane is read, since it covers those before it.
    pub(super) fn tell_origins(&mut self, entries: &[HistoryEntry]) -> Result<()> {
        let mut lanes = BTreeSet::new();
        for HistoryEntry { run: stored, .. } in entries.iter().rev() {
            if !self.is_kept_by_origin(stored) || lanes.contains(&stored.placement.lane) {
                continue;
            }
            match self.read_run(stored) {
                Ok(run) => self.tell_origin(stored, run.last())?,
                Err(StoreError::Damaged(_)) => continue,
                Err(error) => return Err(error),
            }
            lanes.insert(stored.placement.lane);
        }
        Ok(())
    }

    /// Notes that the run's origin must erase its deltas for the stream through this lane number.
    fn tell_origin(&mut self, stored: &StoredRun, number: u64) -> Result<()> {
        if !self.is_kept_by_origin(stored) {
            return Ok(());
        }
        let through = stored.placement.lane.delta(number);
        let erasure = Erasure { stream: stored.stream.name.clone(), through };
        self.store.host().owe_erasure(&stored.placement.origin, &erasure)
    }

    /// Whether another server may keep the run's deltas in case this one loses them.
    fn is_kept_by_origin(&self, stored: &StoredRun) -> bool {
        let host = &stored.stream.host;
        self.store.meta.server.as_ref() == Some(host) && stored.placement.origin != *host
    }
}
