//! The stored progress of a recovery, in which a *host* (the server that orders a stream's writes)
//! that has lost data gets it back from other servers.
//!
//! *Followers*, which copy its streams, return committed history in *runs* of consecutive deltas
//! (writes). *Origins*, where deltas were submitted, return the batches of deltas that they had
//! kept. A *lane* numbers the deltas from one origin.
//!
//! These rows record which peers are still to be heard, which deltas came back as history and so
//! must not commit twice, and which batches are *staged*: they wait to be applied again in their
//! old order. Their Lamport stamps (logical timestamps) give that order. The host orders no new
//! deltas from the start of a recovery until its end is on disk.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    BranchPosition, DeltaId, Incarnation, LaneId, Place, Position, SealedOutcomes, ServerName,
    StreamRef, Tail,
};

use crate::base::error::Result;
use crate::base::loss::{Loss, loss_key};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::RecoveryTables;
use crate::engine::meta::{PendingPeer, RecoveryState, pending_peers_key};
use crate::engine::rows::{Rows, decode_row};
use crate::engine::store::Store;
use crate::tables::host::fifo::HostEntry;

/// What a recovery has got back of one stream. An index counts the stream's committed deltas.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecoveredStream {
    /// The index that the last recovered run reached.
    pub index: u64,
    /// The Lamport stamp that the last recovered run reached.
    pub lamport: u64,
    /// The deltas through this index had committed but will not come back, because the peers have
    /// trimmed or deleted them.
    pub skipped: u64,
    /// The deltas through this index that have stamps below `resumed_at` will not come back,
    /// because they are on another branch.
    pub forked: u64,
    /// Every delta that committed in a part that did not come back has a lower stamp than this.
    pub resumed_at: u64,
    /// The earliest place from which a peer has history beyond a gap, and that peer.
    pub nearest_resume: Option<(Place, ServerName)>,
    /// A run that is not here, and whose stamp is no higher than this, is of a branch that has been
    /// given up.
    pub abandoned_lamport: u64,
}

/// A run that came back as history. If its origin sends its deltas again, their outcomes are made
/// from this row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecoveredRun {
    /// The lane number of the run's first slot.
    pub first: u64,
    /// The stream's index after the run.
    pub index: u64,
    /// For each slot, the stream's end after its delta, or `None` if that did not commit.
    pub tails: Vec<Option<Tail>>,
}

/// A batch that came back from its origin, and waits to be applied again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Staged {
    /// The batch, with the time and the stamp that it had the first time.
    pub entry: HostEntry,
    /// The outcomes that this server signed for the batch before the loss.
    pub outcomes: SealedOutcomes,
    /// When the batch first committed at the latest. In a row it follows all other fields, and a row
    /// of format 1 lacks it.
    #[serde(skip)]
    pub committed_at: Option<SteadyTime>,
}

impl Staged {
    /// Decodes the row of a staged batch.
    pub(crate) fn from_row(key: &[u8], value: &[u8]) -> Result<Self> {
        match decode_row(key, value) {
            Ok((staged, committed_at)) => Ok(Self { committed_at, ..staged }),
            Err(_) => decode_row(key, value),
        }
    }
}

fn recovered_key(stream: &StreamRef) -> Key<RecoveredStream> {
    Key::new(Table::RecoveredStreams).stream(stream)
}

/// The prefix of the recovered runs of one stream in the lane of `id`, each keyed by its last
/// number.
fn recovered_runs(stream: &StreamRef, id: DeltaId) -> Key<RecoveredRun> {
    Key::new(Table::RecoveredRuns).number(id.lane.0).stream(stream)
}

/// The key of the highest number in the lane of `id` that came back as history.
fn recovered_lane(id: DeltaId) -> Key<u64> {
    Key::new(Table::RecoveredRuns).number(id.lane.0)
}

/// The key of the last number in the lane of `id` that may have arrived before a loss, and for
/// which its origin had no outcome.
fn doubt_key(origin: &ServerName, id: DeltaId) -> Key<u64> {
    Key::new(Table::Doubts).server(origin).number(id.lane.0)
}

/// The prefix of the rows that give each lane in doubt with its offset in the origin's sent log.
fn doubt_order(origin: &ServerName) -> Key<(LaneId, u64)> {
    Key::new(Table::DoubtOrder).server(origin)
}

fn compared_reach_key(peer: &ServerName) -> Key<BranchPosition> {
    Key::new(Table::ComparedReach).server(peer)
}

/// The key that marks an incarnation as deleted while a peer had yet to be compared with.
fn ended_key(stream: &StreamRef, life: Incarnation) -> Key<bool> {
    Key::new(Table::Ended).stream(stream).number(life.0)
}

/// The key of a staged batch. Keys sort by stamp, which is the order in which the batches were
/// first applied.
fn staged_key(entry: &HostEntry) -> Key<(Staged, Option<SteadyTime>)> {
    Key::new(Table::Staged).number(entry.lamport).delta(entry.last)
}

impl Rows {
    /// What has come back of a stream. The default if nothing has.
    pub fn recovered(&self, stream: &StreamRef) -> Result<RecoveredStream> {
        Ok(self.get(recovered_key(stream))?.unwrap_or_default())
    }

    /// Whether a delta may have been applied in what was lost, without its origin learning the
    /// outcome.
    pub fn is_in_doubt(&self, origin: &ServerName, id: DeltaId) -> Result<bool> {
        Ok(self.get(doubt_key(origin, id))? >= Some(id.number))
    }

    /// Whether `stream` has a recovered run from a lane in doubt that `origin` began after `lane`.
    pub fn has_run_of_later_lane(
        &self,
        stream: &StreamRef,
        origin: &ServerName,
        lane: LaneId,
    ) -> Result<bool> {
        let Some((_, start)) = self.get(doubt_order(origin).number(lane.0))? else {
            return Ok(false);
        };
        for (other, other_start) in self.scan(doubt_order(origin).all(), usize::MAX)? {
            if other_start > start && self.recovered_run(stream, other.delta(1))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How far `peer` had seen this server commit when a recovery last found no fork in its copies,
    /// if that lay in what was lost.
    pub fn compared_reach(&self, peer: &ServerName) -> Result<Option<BranchPosition>> {
        self.get(compared_reach_key(peer))
    }

    /// Whether this incarnation was deleted while a peer had yet to be compared with.
    pub fn has_ended(&self, stream: &StreamRef, life: Incarnation) -> Result<bool> {
        Ok(self.get(ended_key(stream, life))?.is_some())
    }

    /// The first recovered run of `stream`, in the lane of `id`, that ends at or after `id`.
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

    /// The Lamport stamp from which the stamps of FIFO entries that arrived during a recovery
    /// count.
    pub fn stamp_base(&self) -> u64 {
        self.meta.recovery.base
    }

    /// Whether the FIFO entry with this number is from before a loss, and so may have been applied
    /// in what was lost.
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

    /// Whether no recovery is under way, and all the batches that one got back have been applied
    /// again.
    pub fn is_past_recovery(&self) -> bool {
        self.is_ordering() && self.staged_count() == 0
    }

    /// The position through which the commit index is known to be from before the last loss.
    pub fn trusted_position(&self) -> Position {
        self.meta.recovery.trusted
    }

    /// Whether any history has ever come back.
    pub fn has_recovered(&self) -> bool {
        self.meta.recovery.has_recovered
    }

    /// How often a fork (two conflicting histories of one stream) has been resolved here.
    pub fn forks(&self) -> u64 {
        self.meta.forks
    }

    /// The history and the kept deltas that peers have given back since the store was opened.
    pub fn returned(&self) -> Tally {
        self.returned
    }

    /// The number of batches that are staged.
    pub fn staged_count(&self) -> u64 {
        self.meta.recovery.staged
    }

    /// The staged batch with the lowest stamp.
    pub fn first_staged(&self) -> Result<Option<Staged>> {
        let RecoveryState { staged, staged_from, .. } = self.meta.recovery;
        if staged == 0 {
            return Ok(None);
        }
        let table = || Key::<()>::new(Table::Staged);
        Ok(self.scan_with(table().number(staged_from)..table().end(), 1, Staged::from_row)?.pop())
    }
}

impl RecoveryTables<'_> {
    /// Starts a recovery, and stops the server from ordering deltas. The FIFO's entries numbered
    /// below `old_entries` are from before the loss.
    pub fn begin_recovery(&mut self, cause: Loss, old_entries: u64) {
        let recovery = &mut self.store.meta.recovery;
        recovery.cause = Some(cause);
        recovery.old_entries = recovery.old_entries.max(old_entries);
        self.store.is_ordering = false;
        self.request_commit();
    }

    /// Ends a recovery. The FIFO entries that arrived meanwhile get stamps above all that came
    /// back.
    pub fn end_recovery(&mut self) {
        self.store.meta.recovery.base = self.store.take_stamps(self.store.meta.recovery.reserved);
        self.store.meta.recovery.cause = None;
        self.request_commit();
    }

    /// Reserves `count` stamps for a batch that arrives during a recovery. Returns the first, as an
    /// offset from the base that the end of the recovery will fix.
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

    /// Records that the lane's deltas through `through` may have been applied in what was lost. The
    /// lane begins at the offset `start` of the origin's sent log.
    pub fn set_in_doubt(&mut self, origin: &ServerName, through: DeltaId, start: u64) {
        self.put(doubt_order(origin).number(through.lane.0), &(through.lane, start));
        self.put(doubt_key(origin, through), &through.number);
    }

    pub fn set_compared_reach(&mut self, peer: &ServerName, reach: BranchPosition) {
        self.put(compared_reach_key(peer), &reach);
    }

    /// Records that an incarnation was deleted while a peer had yet to be compared with.
    pub fn set_ended(&mut self, stream: &StreamRef, life: Incarnation) {
        self.put(ended_key(stream, life), &true);
    }

    /// Records that the commit index through `position` is from before the loss.
    pub fn set_trusted(&mut self, position: Position) {
        self.store.meta.recovery.trusted = position;
    }

    /// Changes the record of what has come back of a stream.
    pub fn update_recovered(
        &mut self,
        stream: &StreamRef,
        change: impl FnOnce(&mut RecoveredStream),
    ) -> Result<()> {
        let mut recovered = self.recovered(stream)?;
        change(&mut recovered);
        self.store.meta.recovery.has_recovered = true;
        self.put(recovered_key(stream), &recovered);
        Ok(())
    }

    /// Records a run that came back as history and ends with the delta `last`.
    pub fn set_recovered_run(
        &mut self,
        stream: &StreamRef,
        last: DeltaId,
        run: &RecoveredRun,
    ) -> Result<()> {
        self.put(
            recovered_lane(last),
            &self.get(recovered_lane(last))?.unwrap_or(0).max(last.number),
        );
        self.put(recovered_runs(stream, last).number(last.number), run);
        Ok(())
    }

    /// Deletes the record of a recovered run, once its deltas have their outcomes.
    pub fn clear_recovered_run(&mut self, stream: &StreamRef, last: DeltaId) {
        self.delete(recovered_runs(stream, last).number(last.number));
    }

    /// Counts data that a peer has given back.
    pub fn count_returned(&mut self, deltas: u64, bytes: u64) {
        self.store.returned += Tally { deltas, bytes };
    }

    /// Counts one more resolved fork.
    pub fn count_fork(&mut self) {
        self.store.meta.forks += 1;
        self.request_commit();
    }

    /// Stores a batch that came back from its origin, to be applied again.
    pub fn stage(&mut self, staged: Staged) {
        let recovery = &mut self.store.meta.recovery;
        recovery.staged += 1;
        recovery.staged_from = recovery.staged_from.min(staged.entry.lamport);
        let committed_at = staged.committed_at;
        self.put(staged_key(&staged.entry), &(staged, committed_at));
    }

    /// Removes the first staged batch, whose entry this is. Its payload now belongs to the caller.
    pub fn unstage(&mut self, entry: &HostEntry) {
        let recovery = &mut self.store.meta.recovery;
        assert!(recovery.staged > 0, "there is a staged batch to remove");
        recovery.staged -= 1;
        recovery.staged_from = entry.lamport;
        self.delete(staged_key(entry));
    }
}

impl Rows {
    /// A loss that was recorded before this start, and that the protocol has yet to act on.
    pub fn new_loss(&self) -> Result<Option<Loss>> {
        self.get(loss_key())
    }
}

impl RecoveryTables<'_> {
    /// Deletes the record of a loss, once the protocol has acted on it.
    pub fn clear_new_loss(&mut self) {
        self.delete(loss_key());
    }
}
