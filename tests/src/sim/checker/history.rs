//! Promises 3 and 4: all copies of a stream are prefixes of one history, and only ever grow.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_queues::{Store, StoredRun};
use tidepost_wire::{Mark, Position, Run, ServerName, StreamRef, StreamState};

use super::promise;

/// What has been seen on one server's disk.
#[derive(Default)]
struct Seen {
    position: Position,
    /// Each stream's number of runs, and its state as worked out from their bytes.
    streams: BTreeMap<StreamRef, (usize, StreamState)>,
    /// The copies that an operator has asked to delete, and which may so start again.
    forgotten: BTreeSet<StreamRef>,
}

#[derive(Default)]
pub(super) struct Histories {
    /// The mark after each run, as the host committed it.
    marks: BTreeMap<StreamRef, Vec<Mark>>,
    servers: BTreeMap<ServerName, Seen>,
}

impl Histories {
    /// Checks what is new on a disk, and tells `committed` of each run that its host has committed.
    pub(super) fn audit(&mut self, name: &ServerName, store: &Store, mut committed: impl FnMut(&StoredRun, &Run)) {
        let seen = self.servers.entry(name.clone()).or_default();
        promise!(3, store.position() >= seen.position, "{name} has lost committed history");
        let mut touched = Vec::new();
        while seen.position < store.position() {
            seen.position.0 += 1;
            let entry = store.history_if_kept(seen.position).unwrap();
            promise!(3, entry.is_some() || !seen.forgotten.is_empty(), "{name} has erased history unasked");
            let Some(stored) = entry.map(|entry| entry.run) else { continue };
            let run = store.read_run(&stored);
            promise!(4, run.is_ok(), "{name} cannot read what it committed: {:?}", run.as_ref().err());
            let (run, stream) = (run.unwrap(), &stored.stream);
            if stored.placement.before.place.index == 0 && seen.forgotten.contains(stream) {
                seen.streams.remove(stream);
            }
            let (runs, state) = seen.streams.entry(stream.clone()).or_insert_with(|| (0, StreamState::start(stream)));
            promise!(4, stored.placement.before == state.mark, "{name} spliced {stream} at {:?}", state.mark);
            *state = stored.placement.state_after(state.clone(), &run);
            promise!(4, stored.after == state.mark, "{name} holds a run of {stream} that does not match its hash");
            let marks = self.marks.entry(stream.clone()).or_default();
            if stream.host == *name && *runs == marks.len() {
                marks.push(state.mark);
                committed(&stored, &run);
            }
            promise!(3, marks.get(*runs) == Some(&state.mark), "{name} committed to {stream} what its host has not");
            *runs += 1;
            touched.push(stored.stream);
        }
        for stream in touched {
            let state = store.stream_state(&stream).unwrap();
            let agrees =
                state == seen.streams[&stream].1 || (state.mark.place.index == 0 && seen.forgotten.contains(&stream));
            promise!(4, agrees, "the state of {stream} at {name} is not the result of its history");
        }
    }

    pub(super) fn forgetting(&mut self, name: &ServerName, stream: &StreamRef) {
        self.servers.entry(name.clone()).or_default().forgotten.insert(stream.clone());
    }

    pub(super) fn wiped(&mut self, name: &ServerName) {
        self.servers.remove(name);
        self.marks.retain(|stream, _| stream.host != *name);
    }
}
