//! What a server keeps while it takes back what it has lost: whom it has yet to meet, which deltas came back as
//! history, and the batches that origins had kept.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{DeltaId, Incarnation, Place, Position, SealedOutcomes, ServerName, StreamRef, Tail};

use crate::base::error::Result;
use crate::base::loss::{Loss, loss_key};
use crate::base::table::{Key, Table};
use crate::engine::handle::RecoveryTables;
use crate::engine::meta::{PendingPeer, Recovery, pending_peers_key};
use crate::engine::rows::Rows;
use crate::engine::store::Store;
use crate::tables::host::fifo::HostEntry;

/// What came back of one stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecoveredStream {
    /// The index and the stamp that its last run reached.
    pub index: u64,
    pub lamport: u64,
    /// Deltas through this index had committed, and are not to come back, since the peers have trimmed or deleted them.
    pub skipped: u64,
    /// Nor are those through this one with stamps below `resumed_at`, which are on another branch.
    pub forked: u64,
    /// Whatever committed in a stretch that did not come back has a lower stamp.
    pub resumed_at: u64,
    /// The earliest place from which a peer can go on beyond a gap, and that peer.
    pub nearest: Option<(Place, ServerName)>,
    /// A run with no higher stamp than this is of a branch that has been given up, if it is not here.
    pub disowned: u64,
}

/// A run that came back as history.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecoveredRun {
    pub first: u64,
    /// Its stream's index after it.
    pub index: u64,
    /// For each of its slots, the stream's end after it if it committed.
    pub tails: Vec<Option<Tail>>,
}

/// A batch that its origin had kept, with the outcomes that it once had here.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Staged {
    pub entry: HostEntry,
    pub outcomes: SealedOutcomes,
}

fn recovered_key(stream: &StreamRef) -> Key<RecoveredStream> {
    Key::new(Table::RecoveredStreams).stream(stream)
}

/// Keyed by the last number of each.
fn recovered_runs(stream: &StreamRef, id: DeltaId) -> Key<RecoveredRun> {
    Key::new(Table::RecoveredRuns).number(id.lane.0).stream(stream)
}

/// The last number of a lane that came back.
fn recovered_lane(id: DeltaId) -> Key<u64> {
    Key::new(Table::RecoveredRuns).number(id.lane.0)
}

/// The last number of a lane that may have come before a loss, and whose origin had no outcome for it.
fn doubt_key(origin: &ServerName, id: DeltaId) -> Key<u64> {
    Key::new(Table::Doubts).server(origin).number(id.lane.0)
}

/// An incarnation that was deleted while a peer had yet to be met.
fn ended_key(stream: &StreamRef, life: Incarnation) -> Key<bool> {
    Key::new(Table::Ended).stream(stream).number(life.0)
}

/// In the order in which they first applied.
fn staged_key(entry: &HostEntry) -> Key<Staged> {
    Key::new(Table::Staged).number(entry.lamport).delta(entry.last)
}

impl Rows {
    pub fn recovered(&self, stream: &StreamRef) -> Result<RecoveredStream> {
        Ok(self.get(recovered_key(stream))?.unwrap_or_default())
    }

    /// Whether a delta may have been applied in what was lost, unknown to its origin.
    pub fn is_in_doubt(&self, origin: &ServerName, id: DeltaId) -> Result<bool> {
        Ok(self.get(doubt_key(origin, id))? >= Some(id.number))
    }

    pub fn has_ended(&self, stream: &StreamRef, life: Incarnation) -> Result<bool> {
        Ok(self.get(ended_key(stream, life))?.is_some())
    }

    /// The first run of the delta's lane and stream that came back and does not end before it.
    pub fn recovered_run(&self, stream: &StreamRef, id: DeltaId) -> Result<Option<RecoveredRun>> {
        if self.get(recovered_lane(id))? < Some(id.number) {
            return Ok(None);
        }
        self.first(recovered_runs(stream, id).number(id.number)..recovered_runs(stream, id).end())
    }
}

impl Store {
    /// Why the server is recovering, if it is.
    pub fn recovering(&self) -> Option<Loss> {
        self.meta.recovery.cause
    }

    pub fn stamp_base(&self) -> u64 {
        self.meta.recovery.base
    }

    pub fn is_old_entry(&self, number: u64) -> bool {
        number < self.meta.recovery.old_entries
    }

    /// The peers that a recovery has not finished comparing with.
    pub fn pending_peers(&self) -> &BTreeMap<ServerName, PendingPeer> {
        &self.pending_peers
    }

    /// Whether the server may admit and apply deltas, and send history. That is false from the
    /// start of a recovery until its end is on disk.
    pub fn is_ordering(&self) -> bool {
        self.is_ordering
    }

    /// The commit index through here is known to be from before the last loss.
    pub fn trusted(&self) -> Position {
        self.meta.recovery.trusted
    }

    /// Whether any history has ever come back.
    pub fn has_recovered(&self) -> bool {
        self.meta.recovery.has_recovered
    }

    /// How often a fork has been settled here.
    pub fn forks(&self) -> u64 {
        self.meta.forks
    }

    /// The batches that are staged.
    pub fn staged(&self) -> u64 {
        self.meta.recovery.staged
    }

    pub fn first_staged(&self) -> Result<Option<Staged>> {
        let (Recovery { staged, staged_from, .. }, all) = (&self.meta.recovery, || Key::new(Table::Staged));
        if *staged == 0 { Ok(None) } else { self.first(all().number(*staged_from)..all().end()) }
    }
}

impl RecoveryTables<'_> {
    /// The FIFO's entries before `old_entries` are from before the loss.
    pub fn begin_recovery(&mut self, cause: Loss, old_entries: u64) {
        let recovery = &mut self.store.meta.recovery;
        (recovery.cause, recovery.old_entries) = (Some(cause), recovery.old_entries.max(old_entries));
        self.store.is_ordering = false;
        self.hurry();
    }

    /// The entries that came meanwhile get stamps above all that came back.
    pub fn end_recovery(&mut self) {
        self.store.meta.recovery.base = self.store.take_stamps(self.store.meta.recovery.reserved);
        self.store.meta.recovery.cause = None;
        self.hurry();
    }

    pub(crate) fn reserve_stamps(&mut self, count: u64) -> u64 {
        self.store.meta.recovery.reserved += count;
        self.store.meta.recovery.reserved - count
    }

    /// Records how a peer stands with the recovery. `None` means that it has been compared with.
    pub fn set_pending_peer(&mut self, peer: &ServerName, state: Option<PendingPeer>) {
        let old = match state {
            Some(state) => self.store.pending_peers.insert(peer.clone(), state),
            None => self.store.pending_peers.remove(peer),
        };
        if old != state {
            let all = self.pending_peers().clone();
            self.put(pending_peers_key(), &all);
        }
    }

    /// Lets the server order again. The end of the recovery must be on disk.
    pub fn resume_ordering(&mut self) {
        assert!(self.recovering().is_none(), "ordering resumes only after a recovery has ended");
        self.store.is_ordering = true;
    }

    pub fn set_in_doubt(&mut self, origin: &ServerName, through: DeltaId) {
        self.put(doubt_key(origin, through), &through.number);
    }

    pub fn set_ended(&mut self, stream: &StreamRef, life: Incarnation) {
        self.put(ended_key(stream, life), &true);
    }

    pub fn set_trusted(&mut self, position: Position) {
        self.store.meta.recovery.trusted = position;
    }

    pub fn update_recovered(&mut self, stream: &StreamRef, change: impl FnOnce(&mut RecoveredStream)) -> Result<()> {
        let mut recovered = self.recovered(stream)?;
        change(&mut recovered);
        self.store.meta.recovery.has_recovered = true;
        self.put(recovered_key(stream), &recovered);
        Ok(())
    }

    pub fn set_recovered_run(&mut self, stream: &StreamRef, last: DeltaId, run: &RecoveredRun) -> Result<()> {
        self.put(recovered_lane(last), &self.get(recovered_lane(last))?.unwrap_or(0).max(last.number));
        self.put(recovered_runs(stream, last).number(last.number), run);
        Ok(())
    }

    /// Once its deltas have their outcomes.
    pub fn clear_recovered_run(&mut self, stream: &StreamRef, last: DeltaId) {
        self.delete(recovered_runs(stream, last).number(last.number));
    }

    pub fn count_fork(&mut self) {
        self.store.meta.forks += 1;
        self.hurry();
    }

    pub fn stage(&mut self, staged: &Staged) {
        let recovery = &mut self.store.meta.recovery;
        (recovery.staged, recovery.staged_from) = (recovery.staged + 1, recovery.staged_from.min(staged.entry.lamport));
        self.put(staged_key(&staged.entry), staged);
    }

    /// Removes the first. Its payload now belongs to whoever applied it.
    pub fn unstage(&mut self, entry: &HostEntry) {
        let recovery = &mut self.store.meta.recovery;
        (recovery.staged, recovery.staged_from) = (recovery.staged - 1, entry.lamport);
        self.delete(staged_key(entry));
    }
}

impl Rows {
    /// A loss that the protocol has not taken up yet.
    pub fn new_loss(&self) -> Result<Option<Loss>> {
        self.get(loss_key())
    }
}

impl RecoveryTables<'_> {
    pub fn clear_new_loss(&mut self) {
        self.delete(loss_key());
    }
}
