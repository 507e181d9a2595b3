//! Putting a delta that the append log allows to its stream's `Apply`.

use tidepost_queues::{Result, StateOf};
use tidepost_wire::{ApplyName, Change, Delta, Rejection, StreamRef, StreamState};

use crate::api::{Event, Objection, StoredDelta, apply};
use crate::server::core::base::Context;

/// The `Apply` that has a say in `delta`, and the index at which its incarnation of the stream begins.
fn in_charge<'a>(state: &'a StreamState, delta: &'a Delta) -> Option<(&'a ApplyName, u64)> {
    match (&state.life, delta.change()) {
        (Some(life), Change::Append { .. }) => Some((life.apply.as_ref()?, state.mark.place.since)),
        (None, Change::Create { apply, .. }) => Some((apply.as_ref()?, state.mark.place.index + 1)),
        _ => None,
    }
}

/// Unless it gives a rejection, the writes are in the open transaction, and the delta must commit.
/// `entry` is the delta's in the FIFO.
pub(super) fn rejection_by_apply(
    cx: &mut Context,
    entry: u64,
    (stream, state): (&StreamRef, &StreamState),
    delta: &Delta,
    as_stored: impl FnOnce() -> StoredDelta,
) -> Result<Option<Rejection>> {
    let Some((name, since)) = in_charge(state, delta) else {
        return Ok(None);
    };
    let Some(rules) = cx.applies.get(name).filter(|_| cx.store.had_apply(name, entry)) else {
        return Ok(Some(Rejection::NoApply(name.clone())));
    };
    if delta.records().count() == 0 {
        return Ok(None);
    }
    // A state that has not caught up with the history that came back cannot judge.
    if cx.store.has_recovered() && cx.store.folded_through(StateOf { stream, since })?.is_some() {
        return Ok(Some(Rejection::ApplyFailed));
    }
    let stored = as_stored();
    let objection = apply::run(rules.as_ref(), &mut cx.store, StateOf { stream, since }, &stored)?;
    Ok(objection.map(|objection| match objection {
        Objection::Declined(reason) => Rejection::Declined(reason),
        Objection::Failed(cause) => {
            cx.report(Event::ApplyFailed { stream: stream.clone(), id: stored.id, cause });
            Rejection::ApplyFailed
        }
    }))
}
