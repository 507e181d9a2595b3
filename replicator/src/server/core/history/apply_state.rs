//! Keeping an `Apply`'s state in step with history that was committed elsewhere.
//!
//! An `Apply` is an embedding program's function from a stream's deltas (writes) to a key-value
//! state. The stream's host, the server that orders it, runs the `Apply` to accept or reject each
//! delta. Any other server only replays it on what the host committed, and never rejects anything.
//! If the `Apply` is missing here or objects, the records still commit and the state *lags*: a row
//! records the version at which it stands. Each start tries to bring lagging states up to date,
//! since the program may have changed.
//!
//! This file writes the state rows and those version rows, within a budget for each transaction.

use tidepost_queues::{HistoryTables, LaggingState, Result, StateId, Store, StoreError, StoredRun};
use tidepost_wire::{ApplyName, StreamRef};

use crate::api::{Enough, Event, Head, Objection, StoredDelta, apply, reading};
use crate::server::core::base::{Effects, Env};

/// The history that one step of catching up reads.
const STEP: Enough = Enough { records: 4096, bytes: 1 << 20 };
/// The streams that one step may look at without finding work.
const STREAMS_IN_STEP: usize = 256;
/// A transaction runs no further `Apply` after this cost, so that acks do not wait long for it.
const TRANSACTION_COST: u64 = 16 << 20;
/// What a delta costs, besides the bytes that its `Apply` writes.
const DELTA_COST: u64 = 1024;

/// Whether more work with an `Apply` has to wait for the next transaction. No timer is needed for
/// that, because the sync of this one brings another turn.
pub(crate) fn is_apply_budget_spent(store: &Store) -> bool {
    store.apply_cost() >= TRANSACTION_COST
}

/// Runs the `Apply` named `name` on a run (consecutive deltas) with this many records, in the
/// transaction that commits it.
pub(super) fn apply_run(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    name: &ApplyName,
    run: &StoredRun,
    records: u64,
) -> Result<()> {
    let state = StateId { stream: &run.stream, since: run.after.place.since };
    if records == 0 {
        return Ok(());
    }
    let is_lagging = tables.lagging_version(state)?.is_some();
    if is_lagging {
        return Ok(());
    }
    let version_before = run.after.place.version - records;
    if !env.applies.contains_key(name) {
        tables.set_lagging_state(state, version_before);
        return Ok(());
    }
    let is_committed = true;
    let deltas = match reading::deltas_of(tables, run, is_committed) {
        Ok(deltas) => deltas,
        // Damage must not stop the commit, so the state lags. Whoever reads the stream is told of
        // the damage.
        Err(StoreError::Damaged(_)) => {
            tables.set_lagging_state(state, version_before);
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    let begins_with_erased = deltas.first().is_none_or(|first| first.version > version_before + 1);
    if begins_with_erased {
        tables.set_lagging_state(state, version_before);
        return Ok(());
    }
    for delta in &deltas {
        if !apply_delta(tables, env, out, name, state, delta)? {
            break;
        }
    }
    Ok(())
}

/// Runs the `Apply` on one delta, and tells whether it took it. If not, the state lags from there.
fn apply_delta(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    name: &ApplyName,
    state: StateId<'_>,
    delta: &StoredDelta,
) -> Result<bool> {
    let bytes_before = tables.unwritten_bytes();
    let objection = apply::run(env.applies[name].as_ref(), tables, state, delta)?;
    let cost = tables.unwritten_bytes() - bytes_before + DELTA_COST;
    tables.add_apply_cost(cost);
    let cause = match objection {
        None => return Ok(true),
        Some(Objection::Declined(reason)) => {
            format!("it declines what the host committed: {reason}")
        }
        Some(Objection::Failed(cause)) => cause,
    };
    tables.set_lagging_state(state, delta.version - 1);
    out.report(Event::ApplyFailed { stream: state.stream.clone(), id: delta.id, cause });
    Ok(false)
}

/// A pass over the lagging states, in the order of their streams. Each start makes one, and so does
/// the end of a repair.
pub(crate) enum StateReplay {
    /// The pass has dealt with the streams through this one, or with none yet.
    After(Option<StreamRef>),
    Done,
}

impl StateReplay {
    pub(crate) fn start(env: &Env) -> Self {
        if env.applies.is_empty() { Self::Done } else { Self::After(None) }
    }

    /// Takes one bounded step, and asks for another turn if the pass has not ended.
    pub(crate) fn step(
        &mut self,
        tables: &mut HistoryTables,
        env: &Env,
        out: &mut Effects,
    ) -> Result<()> {
        let Self::After(after) = self else { return Ok(()) };
        if tables.paused() || is_apply_budget_spent(tables) || env.space(tables).spare_bytes() == 0
        {
            return Ok(());
        }
        for _ in 0..STREAMS_IN_STEP {
            let Some(next) = tables.next_lagging_state(after.as_ref())? else {
                *self = Self::Done;
                return Ok(());
            };
            let progress = catch_up(tables, env, out, &next)?;
            if progress != CatchUpStep::HasMore {
                *after = Some(next.stream);
            }
            if progress != CatchUpStep::Skipped {
                break;
            }
        }
        out.work_again();
        Ok(())
    }
}

/// Replays some more history on one stream's lagging state, and tells whether the state has now
/// come as far as it can.
pub(crate) fn replay_state(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    stream: &StreamRef,
) -> Result<bool> {
    let since = tables.stream_state(stream)?.mark.place.since;
    let Some(version) = tables.lagging_version(StateId { stream, since })? else { return Ok(true) };
    if is_apply_budget_spent(tables) {
        return Ok(false);
    }
    let lagging = LaggingState { stream: stream.clone(), since, version };
    Ok(catch_up(tables, env, out, &lagging)? != CatchUpStep::HasMore)
}

/// What one step of catching up came to.
#[derive(PartialEq, Eq)]
enum CatchUpStep {
    /// There was nothing that could be done, and no history was read.
    Skipped,
    /// The state has caught up, or cannot until the next start.
    Ended,
    HasMore,
}

/// Runs the `Apply` on the next deltas that a lagging state lacks.
fn catch_up(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    lagging: &LaggingState,
) -> Result<CatchUpStep> {
    let stream = &lagging.stream;
    // The state of a branch that has been cut off is still being erased.
    if tables.is_forgetting(stream)? {
        return Ok(CatchUpStep::Skipped);
    }
    let present = tables.stream_state(stream)?;
    let is_same_incarnation = present.mark.place.since == lagging.since;
    let Some(life) = present.life.as_ref().filter(|_| is_same_incarnation) else {
        tables.clear_lagging_state(stream);
        return Ok(CatchUpStep::Skipped);
    };
    let Some(name) = life.apply.as_ref().filter(|name| env.applies.contains_key(name)) else {
        return Ok(CatchUpStep::Skipped);
    };
    let head =
        Head { missing: tables.missing(stream)?, ..Head::of(stream.clone(), present.clone()) };
    let deltas = match reading::read(tables, &head, lagging.version, STEP) {
        // The next records are damaged or trimmed, so the state goes on lagging.
        Err(StoreError::Damaged(_) | StoreError::Gone { .. }) => return Ok(CatchUpStep::Ended),
        deltas => deltas?,
    };
    let state = StateId { stream, since: lagging.since };
    let mut reached = lagging.version;
    for delta in &deltas {
        if !apply_delta(tables, env, out, name, state, delta)? {
            return Ok(CatchUpStep::Ended);
        }
        reached = delta.last_version();
        if is_apply_budget_spent(tables) {
            break;
        }
    }
    if reached < present.mark.place.version {
        tables.set_lagging_state(state, reached);
        return Ok(CatchUpStep::HasMore);
    }
    tables.clear_lagging_state(stream);
    out.publish_change(tables, stream);
    Ok(CatchUpStep::Ended)
}
