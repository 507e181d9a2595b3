//! Checks promises 3 and 4 of "Guarantees" in `docs/concepts.md`: all copies of a stream are parts
//! of one history, and only ever grow. A violation panics, and no store is changed.
//!
//! After each write to a disk, [`Histories::audit`] reads the new runs (consecutive writes to one
//! stream) and recomputes their hashes. The host, the server that orders the stream, defines the
//! history, and a follower may commit only what the host has committed. A copy may skip or go back
//! only after a trim (the removal of old records), an operator's request or a loss of data. Only a
//! host that lost data without knowing it may fork a stream into two branches.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_queues::{Store, StoredRun};
use tidepost_wire::{Hash, Mark, Place, Position, Run, ServerName, StreamRef, StreamState};

use super::promise;
use crate::base::trace::trace;

/// What has been seen on one server's disk.
#[derive(Clone, Default)]
pub(crate) struct Seen {
    /// The position through which the server's history has been checked. It counts the runs that
    /// this server has committed in all streams, and is not shared between servers as in Raft.
    position: Position,
    streams: BTreeMap<StreamRef, SeenStream>,
    /// The streams that an operator has asked to forget or repair, whose copies may therefore go
    /// back.
    rewound: BTreeSet<StreamRef>,
}

/// What has been seen of one stream on one server's disk.
#[derive(Clone)]
struct SeenStream {
    /// The state as worked out from the bytes of the runs.
    state: StreamState,
    /// The place through which records have been trimmed. It never goes back.
    floor: Place,
}

/// One stream as its host has committed it.
#[derive(Default)]
struct HostHistory {
    /// The runs in their order, each with its row in the store.
    runs: Vec<(StoredRun, Run)>,
    /// How many of the stream's deltas (writes) each follower has committed.
    copied: BTreeMap<ServerName, u64>,
}

/// What became of a run at its host.
pub(super) enum RunEvent<'a> {
    /// The run has entered the history.
    Committed(&'a StoredRun, &'a Run),
    /// The host had lost the run, and has it in its old place again.
    Returned(&'a StoredRun, &'a Run),
    /// The host lost the run, and the stream has gone on without it.
    Lost(&'a StoredRun, &'a Run),
    /// The host had also accepted the run's writes from clients, so no other server kept them, and
    /// it lost the run after every follower had trimmed it. No disk has a trace of it.
    Vanished(&'a StoredRun, &'a Run),
    /// The host lost the run after every follower had trimmed it. Its origin may still keep it.
    Skipped(&'a StoredRun, &'a Run),
}

/// Every stream's history, and how much of it each server has.
#[derive(Default)]
pub(super) struct Histories {
    hosted: BTreeMap<StreamRef, HostHistory>,
    /// Every state that a host has committed, on any branch, by its history hash.
    signed: BTreeMap<Hash, StreamState>,
    servers: BTreeMap<ServerName, Seen>,
    /// The hosts that have lost data, and whether each was ever left to write without knowing that.
    losses: BTreeMap<ServerName, bool>,
}

impl HostHistory {
    /// The number of runs through this index.
    fn through(&self, index: u64) -> usize {
        self.runs.partition_point(|(stored, _)| stored.after.place.index <= index)
    }

    /// Whether the history has a run that ends at this place, with this hash.
    fn holds(&self, end: &Mark) -> bool {
        self.runs[..self.through(end.place.index)]
            .last()
            .is_some_and(|(ours, _)| ours.after == *end)
    }

    /// Gives up the runs after `index`. Unless the host may fork, no follower may have committed
    /// any of them.
    fn cut(&mut self, index: u64, may_fork: bool, report: &mut impl FnMut(RunEvent<'_>)) {
        for (stored, run) in self.runs.split_off(self.through(index)) {
            let holder =
                self.copied.iter().find(|(_, copied)| **copied >= stored.after.place.index);
            promise!(
                3,
                may_fork || holder.is_none(),
                "{} goes on without what {holder:?} has",
                stored.stream
            );
            report(RunEvent::Lost(&stored, &run));
        }
    }
}

impl Histories {
    /// Checks what is new on a disk, and tells `report` of each run that its host has committed or
    /// given up.
    pub(super) fn audit(
        &mut self,
        name: &ServerName,
        store: &Store,
        mut report: impl FnMut(RunEvent<'_>),
    ) {
        let mut seen = self.servers.remove(name).unwrap_or_default();
        promise!(3, store.position() >= seen.position, "{name} has lost committed history");
        let mut touched = BTreeSet::new();
        while seen.position < store.position() {
            seen.position.0 += 1;
            let entry = store.history_entry(seen.position).unwrap();
            promise!(
                3,
                entry.is_some() || !seen.rewound.is_empty(),
                "{name} has erased history unasked"
            );
            let Some(stored) = entry.map(|entry| entry.run) else { continue };
            let run = store.read_run(&stored);
            promise!(
                4,
                run.is_ok(),
                "{name} cannot read what it committed: {:?}",
                run.as_ref().err()
            );
            let run = run.unwrap();
            trace!(
                "run {name} {} from {} {}+{} {:?} to {:?}",
                stored.stream,
                stored.placement.origin,
                stored.placement.lane.delta(run.first),
                run.slots.len(),
                stored.placement.before.place,
                stored.after.place
            );
            let before = self.state_before(name, store, &seen, &stored, &mut report);
            let state = stored.placement.state_after(before.clone(), &run);
            let stream = stored.stream.clone();
            promise!(
                4,
                stored.after == state.mark,
                "{name} holds a run of {stream} that does not match its hash"
            );
            if stream.host == *name {
                self.note_states_within(before, &stored, &run);
                self.committed_at_host(stored, run, &mut report);
            } else {
                self.committed_at_follower(name, &stored);
            }
            let floor = seen.streams.get(&stream).map_or(Place::default(), |known| known.floor);
            seen.streams.insert(stream.clone(), SeenStream { state, floor });
            touched.insert(stream);
        }
        // A follower that was asked to forget or repair a stream may now have less of it.
        for stream in &seen.rewound {
            let index = store.stream_state(stream).unwrap().mark.place.index;
            if let Some(copied) =
                self.hosted.entry(stream.clone()).or_default().copied.get_mut(name)
            {
                *copied = index.min(*copied);
            }
        }
        for (stream, known) in
            seen.streams.iter_mut().filter(|(stream, _)| !seen.rewound.contains(stream))
        {
            let agrees =
                !touched.contains(stream) || store.stream_state(stream).unwrap() == known.state;
            promise!(4, agrees, "the state of {stream} at {name} is not the result of its history");
            let floor = store.missing(stream).unwrap().floor();
            promise!(4, known.floor <= floor, "trimmed records of {stream} are back at {name}");
            known.floor = floor;
        }
        self.servers.insert(name.clone(), seen);
    }

    /// The state that a new run builds on. If that is not the end of the server's copy, the jump
    /// must have a known cause and lead to a state that the host once committed.
    fn state_before(
        &self,
        name: &ServerName,
        store: &Store,
        seen: &Seen,
        stored: &StoredRun,
        report: &mut impl FnMut(RunEvent<'_>),
    ) -> StreamState {
        let stream = &stored.stream;
        let before = stored.placement.before;
        let start = StreamState::start(stream);
        let state = seen.streams.get(stream).map_or(&start, |known| &known.state);
        if before == state.mark {
            return state.clone();
        }
        let is_known = seen.rewound.contains(stream) || skip_is_on_record(store, state, stored);
        let earlier =
            if before == start.mark { Some(&start) } else { self.signed.get(&before.hash) };
        promise!(4, is_known && earlier.is_some(), "{name} spliced {stream} at {:?}", state.mark);
        if stream.host == *name
            && let Some(history) = self.hosted.get(stream)
        {
            let gap = state.mark.place.index + 1..=before.place.index;
            for (skipped, run) in &history.runs {
                if !gap.contains(&skipped.after.place.index) {
                    continue;
                }
                let is_own = skipped.placement.origin == *name;
                report(if is_own {
                    RunEvent::Vanished(skipped, run)
                } else {
                    RunEvent::Skipped(skipped, run)
                });
            }
        }
        earlier.unwrap().clone()
    }

    /// Notes the state after each delta of a run. A follower that cannot decode erased deltas is
    /// sent the rest of their run, which then begins at one of these.
    fn note_states_within(&mut self, mut state: StreamState, stored: &StoredRun, run: &Run) {
        for (number, delta) in run.deltas() {
            stored.placement.advance(&mut state, run, number, delta);
            self.signed.insert(state.mark.hash, state.clone());
        }
    }

    /// Extends the stream's history, unless the host has only taken back a run that it had lost.
    fn committed_at_host(
        &mut self,
        stored: StoredRun,
        run: Run,
        report: &mut impl FnMut(RunEvent<'_>),
    ) {
        let history = self.hosted.entry(stored.stream.clone()).or_default();
        let loss = self.losses.get(&stored.stream.host);
        if loss.is_some() && history.holds(&stored.after) {
            return report(RunEvent::Returned(&stored, &run));
        }
        let may_fork = loss == Some(&true);
        let before = stored.placement.before;
        // A repair that takes another branch from beyond a trim has discarded all of this one.
        let is_of_another_branch = may_fork && !history.holds(&before);
        history.cut(if is_of_another_branch { 0 } else { before.place.index }, may_fork, report);
        report(RunEvent::Committed(&stored, &run));
        history.runs.push((stored, run));
    }

    /// Requires that the host has committed the run, on its present branch unless it may have
    /// forked.
    fn committed_at_follower(&mut self, name: &ServerName, stored: &StoredRun) {
        let stream = &stored.stream;
        let may_fork = self.may_have_forked(&stream.host);
        let history = self.hosted.entry(stream.clone()).or_default();
        let is_of_a_branch = may_fork && self.signed.contains_key(&stored.after.hash);
        promise!(
            3,
            history.holds(&stored.after) || is_of_a_branch,
            "{name} committed to {stream} what its host has not"
        );
        history.copied.insert(name.clone(), stored.after.place.index);
    }

    /// Whether a host has ever been left to go on without history that a peer may hold.
    pub(super) fn may_have_forked(&self, host: &ServerName) -> bool {
        self.losses.get(host) == Some(&true)
    }

    /// Notes that an operator has asked for something that takes a server's copy back to an earlier
    /// point.
    pub(super) fn rewinding(&mut self, name: &ServerName, stream: &StreamRef) {
        self.servers.entry(name.clone()).or_default().rewound.insert(stream.clone());
        self.hosted.entry(stream.clone()).or_default().copied.remove(name);
    }

    pub(super) fn seen(&self, name: &ServerName) -> Seen {
        self.servers.get(name).cloned().unwrap_or_default()
    }

    /// Notes that the server's disk is again as it was when it had been `seen`.
    pub(super) fn put_back(&mut self, name: &ServerName, seen: Seen, is_unaware: bool) {
        trace!("loss {name} back to {:?}", seen.position);
        self.servers.insert(name.clone(), seen);
        for history in self.hosted.values_mut() {
            history.copied.remove(name);
        }
        *self.losses.entry(name.clone()).or_default() |= is_unaware;
    }

    /// Notes that a host which has lost data may go on without what a peer holds. Returns `false`
    /// if it has lost none.
    pub(super) fn allow_fork(&mut self, host: &ServerName) -> bool {
        self.losses.get_mut(host).map(|may_fork| *may_fork = true).is_some()
    }

    /// Counts as lost, once all has drained, whatever a host that lost data has not taken back from
    /// its peers.
    pub(super) fn settle(
        &mut self,
        name: &ServerName,
        store: &Store,
        mut report: impl FnMut(RunEvent<'_>),
    ) {
        let Some(&may_fork) = self.losses.get(name) else { return };
        for (stream, history) in self.hosted.iter_mut().filter(|(stream, _)| stream.host == *name) {
            history.cut(
                store.stream_state(stream).unwrap().mark.place.index,
                may_fork,
                &mut report,
            );
        }
    }
}

/// Whether a copy that stood at `state` went forward to `run`, and would tell a reader of any
/// records in between.
fn skip_is_on_record(store: &Store, state: &StreamState, run: &StoredRun) -> bool {
    let head = state.mark.place;
    let before = run.placement.before.place;
    let stream = &run.stream;
    let had = if head.since == before.since { head.version } else { 0 };
    let is_present = store.stream_state(stream).unwrap().mark.place.since == before.since;
    let is_missing =
        |after| store.missing(stream).unwrap().readable_through(stream, after).is_err();
    before > head
        && (!is_present
            || had == before.version
            || (is_missing(had) && is_missing(before.version - 1)))
}
