//! Checks promise 8 of "Guarantees" in `docs/concepts.md`: trimmed and deleted records leave the
//! servers that are concerned, and no others are erased. A violation panics, and no store is
//! changed.
//!
//! A delta is one write. Its host is the server that orders its stream. Its origin is the server
//! that accepted it, and keeps it for a time in case the host loses it. An erased delta has only
//! the hash of its records left. What must be gone is worked out from the runs (consecutive deltas)
//! as their host committed them, and not from what the host tells its origins.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::{Store, StoredRun};
use tidepost_wire::{DeltaId, LaneId, Outcome, Place, Position, Run, ServerName, StreamRef};

use super::history::RunEvent;
use super::outcomes::{Outcomes, outcome};
use super::promise;

/// The time that an origin with a working link has to erase a delta, once its host has hidden it.
const TIME_TO_ERASE: Duration = Duration::from_secs(5);

/// A committed delta.
struct Placed {
    id: DeltaId,
    /// The stream's place after the delta's last record. The index is left at 0.
    end: Place,
}

/// Which deltas their hosts have trimmed or deleted.
#[derive(Default)]
pub(super) struct Erasures {
    /// The deltas of each stream that its host has not hidden.
    shown: BTreeMap<StreamRef, Vec<Placed>>,
    /// The last delta of each run that its host has not hidden, with the place after the run. It
    /// may have no records, as a delete has none.
    run_ends: BTreeMap<StreamRef, Vec<Placed>>,
    /// When each delta's host was first seen to hide all of its records.
    hidden_at: BTreeMap<DeltaId, Duration>,
    /// The number of the last hidden delta of each stream and lane.
    hidden_through: BTreeMap<(StreamRef, LaneId), u64>,
    /// The deltas that had committed, and that their hosts have lost and not committed again.
    lost: BTreeSet<DeltaId>,
    /// The streams in which a hidden delta has committed again without its records.
    came_back_erased: BTreeSet<StreamRef>,
    /// The hosts that may have forked. A delete on the branch that wins covers the other one too.
    forked_hosts: BTreeSet<ServerName>,
}

impl Erasures {
    /// Notes that a run has entered or left its host's history.
    pub(super) fn note_run(&mut self, event: &RunEvent<'_>) {
        match event {
            RunEvent::Committed(stored, run) => {
                self.note_return(stored, run);
                self.shown.entry(stored.stream.clone()).or_default().extend(placed(stored, run));
                let id = stored.placement.lane.delta(run.last());
                let end = Place { index: 0, ..stored.after.place };
                self.run_ends.entry(stored.stream.clone()).or_default().push(Placed { id, end });
            }
            RunEvent::Lost(stored, run) => {
                let lost: Vec<_> = placed(stored, run).map(|delta| delta.id).collect();
                if let Some(shown) = self.shown.get_mut(&stored.stream) {
                    shown.retain(|delta| !lost.contains(&delta.id));
                }
                if let Some(ends) = self.run_ends.get_mut(&stored.stream) {
                    ends.retain(|last| last.id != stored.placement.lane.delta(run.last()));
                }
                self.lost.extend(lost);
            }
            RunEvent::Returned(stored, run) => self.note_return(stored, run),
            RunEvent::Vanished(..) | RunEvent::Skipped(..) => {}
        }
    }

    pub(super) fn note_fork(&mut self, host: &ServerName) {
        self.forked_hosts.insert(host.clone());
    }

    /// Notes those deltas of a run that are in their host's history once more.
    fn note_return(&mut self, stored: &StoredRun, run: &Run) {
        for (number, delta) in run.deltas() {
            let id = stored.placement.lane.delta(number);
            self.lost.remove(&id);
            if delta.records().is_erased() && self.was_hidden(id) {
                self.came_back_erased.insert(stored.stream.clone());
            }
        }
    }

    /// Notes the deltas that the floors of a host's streams now hide.
    pub(super) fn audit(&mut self, host: &ServerName, store: &Store, now: Duration) {
        for (stream, shown) in self.shown.iter_mut().filter(|(stream, _)| stream.host == *host) {
            let floor = store.missing(stream).unwrap().floor();
            let mut gone = Vec::new();
            for delta in shown.extract_if(.., |delta| delta.end <= floor) {
                self.hidden_at.entry(delta.id).or_insert(now);
                gone.push(delta.id);
            }
            // An empty stream's floor is at its create, which is not hidden until a delete.
            let is_deleted = || store.stream_state(stream).unwrap().life.is_none();
            let is_gone = |last: &mut Placed| {
                last.end < floor || (last.end == floor && (floor.version > 0 || is_deleted()))
            };
            let ends = self.run_ends.entry(stream.clone()).or_default();
            gone.extend(ends.extract_if(.., is_gone).map(|last| last.id));
            for id in gone {
                let through = self.hidden_through.entry((stream.clone(), id.lane)).or_default();
                *through = id.number.max(*through);
            }
        }
    }

    /// Whether the delta's host has at some time trimmed or deleted it.
    pub(super) fn was_hidden(&self, id: DeltaId) -> bool {
        self.hidden_at.contains_key(&id)
    }

    pub(super) fn came_back_erased(&self, stream: &StreamRef) -> bool {
        self.came_back_erased.contains(stream)
    }

    /// Whether the host has lost a delta, and has since trimmed or deleted a later one of its lane.
    fn was_passed(&self, stream: StreamRef, id: DeltaId) -> bool {
        self.lost.contains(&id) && self.hidden_through.get(&(stream, id.lane)) > Some(&id.number)
    }

    /// Checks the deltas that `origin` keeps for `host`. Only those that were hidden may be erased.
    /// With `is_told`, the two have had a link that erases, and all of those must be.
    pub(super) fn check_kept(
        &self,
        origin: &ServerName,
        store: &Store,
        host: &ServerName,
        is_told: bool,
        outcomes: &Outcomes,
        now: Duration,
    ) {
        for sent in store.sent_batches(host, 0, u64::MAX - 1, usize::MAX).unwrap() {
            let Ok(batch) = store.read_batch(&sent.payload) else { continue };
            let runs = batch.runs().iter();
            for (run, (number, delta)) in
                runs.flat_map(|run| run.deltas().map(move |delta| (run, delta)))
            {
                let id = sent.last.lane.delta(number);
                if delta.records().is_erased() {
                    let has_committed = matches!(outcome(store, id), Some(Outcome::Committed(_)));
                    let stream = run.stream.at(host);
                    let is_gone = self.was_hidden(id)
                        || outcomes.is_untraceable(&stream, id)
                        || (self.forked_hosts.contains(host) && self.lost.contains(&id))
                        || self.was_passed(stream, id);
                    let may_go = sent.settled_at.is_some() && (!has_committed || is_gone);
                    promise!(
                        8,
                        may_go,
                        "{origin} has erased {id}, which was not trimmed or deleted"
                    );
                } else if let Some(hidden_at) = self.hidden_at.get(&id).filter(|_| is_told) {
                    promise!(8, now < *hidden_at + TIME_TO_ERASE, "{origin} still keeps {id}");
                }
            }
        }
    }
}

/// The deltas of a run that have records.
fn placed<'a>(stored: &'a StoredRun, run: &'a Run) -> impl Iterator<Item = Placed> + 'a {
    let after = stored.after.place;
    let records: u64 = run.deltas().map(|(_, delta)| u64::from(delta.records().count())).sum();
    // A run that ends with a delete is at version 0, and is hidden as soon as it has committed.
    let mut version = after.version.saturating_sub(records);
    run.deltas().filter(|(_, delta)| delta.records().count() > 0).map(move |(number, delta)| {
        version = after.version.min(version + u64::from(delta.records().count()));
        Placed {
            id: stored.placement.lane.delta(number),
            end: Place { version, index: 0, ..after },
        }
    })
}

/// Requires that no stored run has a delta whose records are all below its stream's floor, or a
/// delta that did not commit. A stream whose erasing is under way is left out.
pub(super) fn check_history(name: &ServerName, store: &Store) {
    for position in (1..=store.position().0).map(Position) {
        let Ok(Some(entry)) = store.load_history(position) else { continue };
        let stored = &entry.run;
        let stream = &stored.stream;
        if store.is_erasing(stream).unwrap() {
            continue;
        }
        let run = Run::from_bytes(stored.loaded_payload.as_ref().unwrap()).unwrap();
        let has_withheld = run.deltas().any(|(number, _)| stored.withheld.contains(&number));
        promise!(8, !has_withheld, "{name} stores a delta of {stream} that did not commit");
        let floor = store.missing(stream).unwrap().floor();
        for Placed { id, end } in placed(stored, &run) {
            let delta = run.slots[(id.number - run.first) as usize].delta().unwrap();
            promise!(
                8,
                end > floor || delta.records().is_erased(),
                "{name} still stores {id} of {stream}"
            );
        }
    }
}
