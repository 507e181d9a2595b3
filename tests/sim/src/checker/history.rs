//! Promises 3 and 4: all copies of a stream are parts of one history, and only ever grow.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_queues::{Store, StoredRun};
use tidepost_wire::{Hash, Place, Position, Run, ServerName, StreamRef, StreamState};

use super::promise;

/// What has been seen on one server's disk.
#[derive(Clone, Default)]
pub(crate) struct Seen {
    position: Position,
    /// Each stream's state as worked out from the bytes of its runs, and the place through which it has been trimmed.
    streams: BTreeMap<StreamRef, (StreamState, Place)>,
    /// The streams that an operator has asked to forget or repair, and which may so go back.
    rewound: BTreeSet<StreamRef>,
}

/// One stream as its host has committed it.
#[derive(Default)]
struct Line {
    runs: Vec<(StoredRun, Run)>,
    /// The index that each follower has committed.
    copied: BTreeMap<ServerName, u64>,
}

/// What became of a run at its host.
pub(super) enum Turn<'a> {
    Committed(&'a StoredRun, &'a Run),
    /// It was lost, and the stream has gone on without it.
    Lost(&'a StoredRun, &'a Run),
    /// Its host was its origin too, and lost it after every follower had trimmed it. No disk has a trace of it.
    Vanished(&'a StoredRun, &'a Run),
}

#[derive(Default)]
pub(super) struct Histories {
    lines: BTreeMap<StreamRef, Line>,
    /// Every state that a host has committed, on any branch.
    signed: BTreeMap<Hash, StreamState>,
    servers: BTreeMap<ServerName, Seen>,
    /// The hosts that have lost data, and whether each was ever left to write without knowing that.
    losses: BTreeMap<ServerName, bool>,
}

impl Line {
    /// The number of runs through this index.
    fn through(&self, index: u64) -> usize {
        self.runs.partition_point(|(stored, _)| stored.after.place.index <= index)
    }

    fn holds(&self, run: &StoredRun) -> bool {
        self.runs[..self.through(run.after.place.index)].last().is_some_and(|(ours, _)| ours.after == run.after)
    }

    fn cut(&mut self, index: u64, may_fork: bool, turned: &mut impl FnMut(Turn<'_>)) {
        for (stored, run) in self.runs.split_off(self.through(index)) {
            let holder = self.copied.iter().find(|(_, copied)| **copied >= stored.after.place.index);
            promise!(3, may_fork || holder.is_none(), "{} goes on without what {holder:?} has", stored.stream);
            turned(Turn::Lost(&stored, &run));
        }
    }
}

impl Histories {
    /// Checks what is new on a disk, and tells `turned` of each run that its host has committed or given up.
    pub(super) fn audit(&mut self, name: &ServerName, store: &Store, mut turned: impl FnMut(Turn<'_>)) {
        let seen = self.servers.entry(name.clone()).or_default();
        promise!(3, store.position() >= seen.position, "{name} has lost committed history");
        let mut touched = BTreeSet::new();
        while seen.position < store.position() {
            seen.position.0 += 1;
            let entry = store.history_if_kept(seen.position).unwrap();
            promise!(3, entry.is_some() || !seen.rewound.is_empty(), "{name} has erased history unasked");
            let Some(stored) = entry.map(|entry| entry.run) else { continue };
            let run = store.read_run(&stored);
            promise!(4, run.is_ok(), "{name} cannot read what it committed: {:?}", run.as_ref().err());
            let (run, stream, before) = (run.unwrap(), &stored.stream, stored.placement.before);
            let start = StreamState::start(stream);
            let (state, _) = seen.streams.entry(stream.clone()).or_insert((start.clone(), Place::default()));
            if before != state.mark {
                let is_known = seen.rewound.contains(stream) || skip_is_on_record(store, state, &stored);
                let earlier = if before == start.mark { Some(&start) } else { self.signed.get(&before.hash) };
                promise!(4, is_known && earlier.is_some(), "{name} spliced {stream} at {:?}", state.mark);
                if let Some(line) = self.lines.get(stream).filter(|_| stream.host == *name) {
                    let gap = state.mark.place.index + 1..=before.place.index;
                    let in_gap = line.runs.iter().filter(|(stored, _)| gap.contains(&stored.after.place.index));
                    let own = in_gap.filter(|(stored, _)| stored.placement.origin == *name);
                    own.for_each(|(stored, run)| turned(Turn::Vanished(stored, run)));
                }
                *state = earlier.unwrap().clone();
            }
            *state = stored.placement.state_after(state.clone(), &run);
            promise!(4, stored.after == state.mark, "{name} holds a run of {stream} that does not match its hash");

            let (line, loss) = (self.lines.entry(stream.clone()).or_default(), self.losses.get(&stream.host));
            if stream.host != *name {
                let is_of_a_branch = loss == Some(&true) && self.signed.contains_key(&state.mark.hash);
                promise!(
                    3,
                    line.holds(&stored) || is_of_a_branch,
                    "{name} committed to {stream} what its host has not"
                );
                line.copied.insert(name.clone(), state.mark.place.index);
            } else if !(loss.is_some() && line.holds(&stored)) {
                line.cut(before.place.index, loss == Some(&true), &mut turned);
                self.signed.insert(state.mark.hash, state.clone());
                turned(Turn::Committed(&stored, &run));
                line.runs.push((stored.clone(), run));
            }
            touched.insert(stored.stream);
        }
        for stream in &seen.rewound {
            let index = store.stream_state(stream).unwrap().mark.place.index;
            self.lines
                .entry(stream.clone())
                .or_default()
                .copied
                .entry(name.clone())
                .and_modify(|copied| *copied = index.min(*copied));
        }
        for (stream, (state, floor)) in seen.streams.iter_mut().filter(|(stream, _)| !seen.rewound.contains(stream)) {
            let agrees = !touched.contains(stream) || store.stream_state(stream).unwrap() == *state;
            promise!(4, agrees, "the state of {stream} at {name} is not the result of its history");
            let now = store.missing(stream).unwrap().floor();
            promise!(4, std::mem::replace(floor, now) <= now, "trimmed records of {stream} are back at {name}");
        }
    }

    /// An operator has asked for something that takes the stream back to an earlier point.
    pub(super) fn rewinding(&mut self, name: &ServerName, stream: &StreamRef) {
        self.servers.entry(name.clone()).or_default().rewound.insert(stream.clone());
        self.lines.entry(stream.clone()).or_default().copied.remove(name);
    }

    pub(super) fn seen(&self, name: &ServerName) -> Seen {
        self.servers.get(name).cloned().unwrap_or_default()
    }

    /// The server's disk is again as it was when it had been `seen`.
    pub(super) fn put_back(&mut self, name: &ServerName, seen: Seen, is_unaware: bool) {
        self.servers.insert(name.clone(), seen);
        self.lines.values_mut().for_each(|line| _ = line.copied.remove(name));
        *self.losses.entry(name.clone()).or_default() |= is_unaware;
    }

    /// Once all has drained: what a host has not taken back by now is lost.
    pub(super) fn settle(&mut self, name: &ServerName, store: &Store, mut turned: impl FnMut(Turn<'_>)) {
        let Some(&may_fork) = self.losses.get(name) else { return };
        for (stream, line) in self.lines.iter_mut().filter(|(stream, _)| stream.host == *name) {
            line.cut(store.stream_state(stream).unwrap().mark.place.index, may_fork, &mut turned);
        }
    }
}

/// Whether a copy that stood at `state` went forward to `run`, and would tell a reader of any records in between.
fn skip_is_on_record(store: &Store, state: &StreamState, run: &StoredRun) -> bool {
    let (head, before, stream) = (state.mark.place, run.placement.before.place, &run.stream);
    let had = if head.since == before.since { head.version } else { 0 };
    let is_present = store.stream_state(stream).unwrap().mark.place.since == before.since;
    let is_missing = |after| store.missing(stream).unwrap().readable_through(stream, after).is_err();
    before > head && (!is_present || had == before.version || (is_missing(had) && is_missing(before.version - 1)))
}
