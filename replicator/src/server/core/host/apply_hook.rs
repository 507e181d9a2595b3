//! Runs an embedding program's `Apply` on a write (a *delta*) that is about to commit at its
//! stream's *host*, the one server that orders that stream.
//!
//! An `Apply` is the program's own validation and state logic, named when a stream is created. It
//! is the last check of a delta, after those of `append_rules`. If it accepts the delta, its state
//! changes are in the open transaction, so the delta must then commit. If it declines or fails, it
//! has changed nothing.

use tidepost_queues::{HostTables, Result, StateId};
use tidepost_wire::{ApplyName, Change, Delta, Placement, Rejection, Run, StreamRef, StreamState};

use super::entry::DequeuedEntry;
use crate::api::{Event, Objection, StoredDelta, apply};
use crate::server::core::base::{Effects, Env};

/// A delta that has passed every other check, with the place that it would get.
pub(super) struct Candidate<'a> {
    pub(super) dequeued: &'a DequeuedEntry,
    pub(super) stream: &'a StreamRef,
    /// The stream's state just before the delta.
    pub(super) state: &'a StreamState,
    pub(super) placement: &'a Placement,
    pub(super) run: &'a Run,
    /// The number in the delta's id.
    pub(super) number: u64,
    pub(super) delta: &'a Delta,
}

/// The `Apply` that must check `delta`, and the index of the delta that created the stream. Closes
/// and deletes are not put to an `Apply`.
fn apply_for<'a>(state: &'a StreamState, delta: &'a Delta) -> Option<(&'a ApplyName, u64)> {
    match (&state.life, delta.change()) {
        (Some(life), Change::Append { .. }) => Some((life.apply.as_ref()?, state.mark.place.since)),
        (None, Change::Create { apply, .. }) => Some((apply.as_ref()?, state.mark.place.index + 1)),
        _ => None,
    }
}

/// Puts the delta to its stream's `Apply`, if there is one, and returns any rejection.
pub(super) fn run_apply_hook(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    candidate: &Candidate<'_>,
) -> Result<Option<Rejection>> {
    let &Candidate { dequeued, stream, state, placement, run, number, delta } = candidate;
    let Some((name, since)) = apply_for(state, delta) else {
        return Ok(None);
    };
    // An `Apply` that was registered after the entry arrived is not used, so a replay agrees.
    let Some(hook) = env.applies.get(name).filter(|_| dequeued.had_apply(tables, name)) else {
        return Ok(Some(Rejection::NoApply(name.clone())));
    };
    if delta.records().count() == 0 {
        return Ok(None);
    }
    // A state that has not caught up with recovered history would decide by stale values.
    if tables.has_recovered() && tables.lagging_version(StateId { stream, since })?.is_some() {
        return Ok(Some(Rejection::ApplyFailed));
    }
    let stored = StoredDelta::placed(placement, run, (number, delta), state.mark.place.version + 1);
    match apply::run(hook.as_ref(), &mut tables.history(), StateId { stream, since }, &stored)? {
        None => Ok(None),
        Some(Objection::Declined(reason)) => Ok(Some(Rejection::Declined(reason))),
        Some(Objection::Failed(cause)) => {
            out.report(Event::ApplyFailed { stream: stream.clone(), id: stored.id, cause });
            Ok(Some(Rejection::ApplyFailed))
        }
    }
}
