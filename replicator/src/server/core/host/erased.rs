//! What a host, the server that orders a stream, does with *erased* deltas (writes) that come back
//! from their origins after it has lost data.
//!
//! An origin erases the records of the deltas that it keeps once the host has trimmed or deleted
//! them, and keeps their hashes. Such a delta commits again in its old place, and its versions are
//! hidden at once. So the later deltas get the versions and the history hashes that they had, and
//! its idempotency key stays used.
//!
//! No signature shows that the host asked for the erasure. An erased delta therefore hides only its
//! own versions, and never those of another origin.

use tidepost_queues::{HostEntry, HostTables, Result, Store, StoredRun};
use tidepost_wire::{Change, Delta, Erasure, Outcome, ResumePoint, Run, StreamRef, StreamState};

use super::replay_filter::KnownOutcomes;

/// A stream with this many holes takes no erased delta that would add another. Each change of the
/// holes writes them all.
const MOST_HOLES: usize = 256;

/// Whether an erased delta, which passes all other checks, may commit again at the end of `state`.
pub(super) fn may_commit_erased(
    store: &Store,
    stream: &StreamRef,
    state: &StreamState,
    delta: &Delta,
) -> Result<bool> {
    // An `Apply` needs every record, and could judge no later delta if one were missing.
    let has_apply = match &state.life {
        Some(life) => life.apply.is_some(),
        None => matches!(delta.change(), Change::Create { apply: Some(_), .. }),
    };
    Ok(!has_apply && store.missing(stream)?.hole_count() < MOST_HOLES)
}

/// Hides the versions of the erased deltas that have just committed in `run`, which is `stored`.
pub(super) fn hide_erased(tables: &mut HostTables, stored: &StoredRun, run: &Run) -> Result<()> {
    if !run.has_erased() {
        return Ok(());
    }
    let mut committed = run.clone();
    committed.withhold(&stored.withheld);
    let floor = committed.erased_through(stored.after.place);
    if floor == 0 {
        return Ok(());
    }
    let start = ResumePoint { life: None, floor, is_chosen: true };
    tables.history().skip_to(stored.placement.before.place, stored, &start)
}

/// Asks an origin to erase a run that it has given back, if the stream has been deleted since that
/// run and `state` does not build on it. The host has lost its first note of that erasure.
pub(super) fn owe_erasure_if_deleted(
    tables: &mut HostTables,
    stream: &StreamRef,
    entry: &HostEntry,
    known: KnownOutcomes<'_>,
    state: &StreamState,
) -> Result<()> {
    let was_deleted = known.run.index < state.mark.place.since;
    let has_committed =
        known.run.outcomes.iter().any(|outcome| matches!(outcome, Outcome::Committed(_)));
    if !was_deleted || !has_committed || tables.is_broken(stream)? {
        return Ok(());
    }
    let through = entry.last.lane.delta(known.first + known.run.outcomes.len() as u64 - 1);
    tables.owe_erasure(&entry.origin, &Erasure { stream: stream.name.clone(), through })
}
