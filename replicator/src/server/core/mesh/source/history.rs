//! Turns the committed history of a stream on this server into items for relays and bundle files.
//!
//! Each item is one run (consecutive writes from one server) with its commit notice: the signature
//! by which the stream's host, the server that orders it, says that the run has committed. Where
//! history is gone, only the host can sign a skip, which lets a follower go on after the gap. A
//! relay that meets a gap in its copy, or a notice under a former key, gets
//! [`StoreError::Damaged`]. Nothing here writes to the store.

use bytes::Bytes;
use tidepost_queues::{HistoryEntry, Missing, Result, Store, StoreError, StoredRun};
use tidepost_wire::{
    CarriedRun, CommitProof, Era, Item, Place, Run, Skip, Statement, StreamRef, StreamState, encode,
};

use super::chunk::{ItemChunk, ROWS_PER_CHUNK};
use crate::server::core::base::Env;
use crate::server::core::mesh::storage::ItemVerifier;

/// One stream on this server, as a source of items.
pub(super) struct HistorySource<'a> {
    pub(super) store: &'a Store,
    pub(super) env: &'a Env,
    pub(super) verifier: &'a mut ItemVerifier,
    pub(super) stream: StreamRef,
    /// The era of the stream's host, as far as this server knows it.
    pub(super) era: Era,
}

impl HistorySource<'_> {
    /// Adds the runs after the end of `chunk`, as far as they fit.
    pub(super) fn fetch(mut self, chunk: &mut ItemChunk) -> Result<()> {
        let store = self.store;
        let state = store.stream_state(&self.stream)?;
        let missing = store.missing(&self.stream)?;
        if state.mark.place <= chunk.end {
            return Ok(());
        }
        let mut from = missing.skip(chunk.end);
        if self.is_host() {
            from = self.pass_emptied_runs(&missing, from, state.mark.place)?;
        }
        for position in store.history_after(&self.stream, from, ROWS_PER_CHUNK)? {
            let HistoryEntry { run: stored, notice, .. } =
                store.history_entry(position)?.ok_or_else(|| self.unservable())?;
            let place = chunk.end;
            let before = stored.placement.before.place;
            let after = stored.after;
            // A create or a delete voids all earlier history, so it can be applied from any place.
            let is_reset = before.since != after.place.since;
            // A follower whose place lies inside a run is on another branch of the history.
            let is_other_branch = before < place && !is_reset;
            if missing.hides(&stored) || is_other_branch || !chunk.reserve(stored.payload.length())
            {
                break;
            }

            let has_gap = before > place && !is_reset;
            let known_version = if is_reset { 0 } else { before.version };
            let run = self.run_bytes(&stored)?;
            // A follower accepts an erased record only with a skip that covers it.
            let erased_through =
                Run::from_bytes(&run).map_err(|_| self.unservable())?.erased_through(after.place);
            let has_erased = erased_through > 0;
            let floor = missing.floor_before(&stored).max(has_erased.then_some(erased_through));
            let skip = match floor {
                Some(floor) if self.is_host() && (has_gap || floor > known_version) => {
                    let proof = self.sign(Statement::skip(&self.stream.name, place, &after, floor));
                    Some(Skip { from: place, floor, proof })
                }
                _ if has_gap || has_erased => return Err(self.unservable()),
                _ => None,
            };
            let mut carried = CarriedRun {
                host: self.stream.host.clone(),
                era: self.era,
                run,
                life: stored.life_before(&state),
                placement: stored.placement,
                notice,
                skip,
            };
            if self.env.keys.of(&self.stream.host).len() > 1 {
                self.ensure_present_key(&mut carried)?;
            }
            let from = if is_reset { Place::default() } else { place };
            let deltas = after.place.index - before.index;
            chunk.push(encode(&Item::Run(carried.into())), from, after.place, deltas);
        }
        Ok(())
    }

    /// The place after the runs that follow `from` and have no record left. Such a run is needed
    /// only if it is the last, which ends at `head`.
    fn pass_emptied_runs(&self, missing: &Missing, mut from: Place, head: Place) -> Result<Place> {
        while missing.hole_count() > 0
            && let Some(position) = self.store.history_after(&self.stream, from, 1)?.pop()
        {
            let run = self.store.history_entry(position)?.ok_or_else(|| self.unservable())?.run;
            let end = run.after.place;
            let is_emptied = missing.floor_before(&run) >= Some(end.version.max(1));
            if !is_emptied || end >= head {
                break;
            }
            from = end;
        }
        Ok(from)
    }

    /// The encoded run. One that ends with a delete goes without its records, which may not have
    /// been erased here yet, and which a relay would keep for as long as a follower is away.
    fn run_bytes(&self, stored: &StoredRun) -> Result<Bytes> {
        let after = stored.after.place;
        let may_delete_own_records = after.since == after.index && stored.tally().deltas > 1;
        if !may_delete_own_records {
            return self.store.read_run_bytes(stored);
        }
        let mut run = self.store.read_run(stored)?;
        if run.deletes_stream() {
            run.erase(|_| true);
        }
        Ok(run.to_bytes())
    }

    /// Makes sure that a run's notice is under its host's present key, the only one that the mesh
    /// accepts. The host signs the notice again, but only if one of its former keys signed it.
    fn ensure_present_key(&mut self, carried: &mut CarriedRun) -> Result<()> {
        let run = Run::from_bytes(&carried.run).map_err(|_| self.unservable())?;
        let placement = &carried.placement;
        let before = StreamState { mark: placement.before, life: carried.life.clone() };
        let statement = Statement::notice(placement, &run, &placement.state_after(before, &run));
        let host = &self.stream.host;
        if let Ok(present) = self.verifier.for_signer(self.env, host)
            && present.check(statement, &carried.notice).is_ok()
        {
            return Ok(());
        }
        if !self.is_host()
            || self.env.keys.verifier(host).check(statement, &carried.notice).is_err()
        {
            return Err(self.unservable());
        }
        carried.notice = self.sign(statement);
        Ok(())
    }

    fn is_host(&self) -> bool {
        self.stream.host == *self.env.name()
    }

    fn sign(&self, statement: Statement) -> CommitProof {
        assert!(self.is_host(), "only a stream's host signs for its history");
        CommitProof::seal(&self.stream.host, &self.env.key, &[statement]).swap_remove(0)
    }

    fn unservable(&self) -> StoreError {
        StoreError::Damaged(format!("the history of {} (a run is missing)", self.stream))
    }
}
