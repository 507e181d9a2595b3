//! The values that go into and come out of the step in which a host applies a batch of writes
//! (*deltas*) to its streams.
//!
//! The host's inbound queue, the *FIFO*, hands a [`DequeuedEntry`] to that step, which makes an
//! [`UnsignedRun`] of each part that commits. An entry is normally the front of the FIFO. After a
//! loss of data it may instead be *staged*: the server that first accepted the batch, its *origin*,
//! has given it back with the outcomes that this host once signed, and it waits in a table of its
//! own. These are plain values, and nothing here writes to the store.

use tidepost_queues::{HostEntry, SteadyTime, Store, StoredRun};
use tidepost_wire::{ApplyName, Outcome, Outcomes, RunOutcomes, Statement, StreamState};

/// Which queue an entry was taken from.
pub(super) enum EntrySource {
    /// The entry had this number in the FIFO.
    Fifo { number: u64 },
    /// A recovery staged the entry, with the outcomes that this host signed for it at
    /// `committed_at` or earlier.
    Staged { outcomes: Outcomes, committed_at: SteadyTime },
}

/// One batch that the open transaction has removed from its queue, and so must also apply.
pub(super) struct DequeuedEntry {
    pub(super) entry: HostEntry,
    pub(super) source: EntrySource,
}

impl DequeuedEntry {
    /// The outcomes that the batch once had, if it was staged.
    pub(super) fn known_outcomes(&self) -> Option<&Outcomes> {
        match &self.source {
            EntrySource::Fifo { .. } => None,
            EntrySource::Staged { outcomes, .. } => Some(outcomes),
        }
    }

    /// When the batch first committed at the latest, if it was staged.
    pub(super) fn first_committed_at(&self) -> Option<SteadyTime> {
        match self.source {
            EntrySource::Fifo { .. } => None,
            EntrySource::Staged { committed_at, .. } => Some(committed_at),
        }
    }

    /// The outcomes that the batch's run with this index once had, if the batch was staged.
    pub(super) fn known_run(&self, run_index: usize) -> Option<&RunOutcomes> {
        self.known_outcomes()?.runs.get(run_index)
    }

    /// Whether the entry was in the FIFO before a loss, and so may have been applied in what was
    /// lost.
    pub(super) fn predates_loss(&self, store: &Store) -> bool {
        matches!(self.source, EntrySource::Fifo { number } if store.is_old_entry(number))
    }

    /// Whether the embedding program's `Apply` of this name was registered when the entry arrived.
    pub(super) fn had_apply(&self, store: &Store, name: &ApplyName) -> bool {
        match self.source {
            EntrySource::Fifo { number } => store.had_apply(name, number),
            // A staged batch counts as later than every entry of the FIFO.
            EntrySource::Staged { .. } => store.had_apply(name, u64::MAX),
        }
    }

    /// The rejection that the delta with this number was given on entry, if it was given one.
    pub(super) fn refusal_on_entry(&self, number: u64) -> Option<Outcome> {
        let refused = &self.entry.refused;
        let at = refused.binary_search_by_key(&number, |(number, _)| *number).ok()?;
        Some(Outcome::Rejected(refused[at].1.clone()))
    }
}

/// A run (consecutive deltas for one stream) that has been applied, and waits for its signature.
pub(super) struct UnsignedRun {
    pub(super) stored: StoredRun,
    /// The stream's state after the run.
    pub(super) state: StreamState,
    /// The statement to sign for followers, which says that the run has committed.
    pub(super) notice: Statement,
}
