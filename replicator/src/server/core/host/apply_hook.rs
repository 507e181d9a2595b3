//! Putting a delta that the append log allows to its stream's `Apply`.

use tidepost_queues::{HostTables, Result, StateOf};
use tidepost_wire::{ApplyName, Change, Delta, Rejection, StreamRef, StreamState};

use crate::api::{Event, Objection, StoredDelta, apply};
use crate::server::core::base::{Effects, Env};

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
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    entry: u64,
    (stream, state): (&StreamRef, &StreamState),
    delta: &Delta,
    as_stored: impl FnOnce() -> StoredDelta,
) -> Result<Option<Rejection>> {
    let Some((name, since)) = in_charge(state, delta) else {
        return Ok(None);
    };
    let Some(rules) = env.applies.get(name).filter(|_| tables.had_apply(name, entry)) else {
        return Ok(Some(Rejection::NoApply(name.clone())));
    };
    if delta.records().count() == 0 {
        return Ok(None);
    }
    // A state that has not caught up with the history that came back cannot judge.
    if tables.has_recovered() && tables.folded_through(StateOf { stream, since })?.is_some() {
        return Ok(Some(Rejection::ApplyFailed));
    }
    let stored = as_stored();
    let objection = apply::run(rules.as_ref(), &mut tables.history(), StateOf { stream, since }, &stored)?;
    Ok(objection.map(|objection| match objection {
        Objection::Declined(reason) => Rejection::Declined(reason),
        Objection::Failed(cause) => {
            out.report(Event::ApplyFailed { stream: stream.clone(), id: stored.id, cause });
            Rejection::ApplyFailed
        }
    }))
}
