//! Keeping a copy's state, by running its `Apply` on what the host has committed.
//!
//! A follower never judges. If it lacks the `Apply`, or that objects, the records go on and the state
//! stays at its version. Each start tries again from there, since the program may have changed.

use tidepost_queues::{HistoryTables, LaggingState, Result, StateOf, Store, StoreError, StoredRun};
use tidepost_wire::{ApplyName, StreamRef};

use crate::api::{Enough, Event, Head, Objection, StoredDelta, apply, reading};
use crate::server::core::base::{Effects, Env};

/// What one step of catching up reads, and the streams that it may pass over.
const STEP: Enough = Enough { records: 4096, bytes: 1 << 20 };
const STREAMS: usize = 256;
/// One transaction takes no further run after this much, in bytes written with a surcharge for each delta.
const TRANSACTION_COST: u64 = 16 << 20;
const DELTA_COST: u64 = 1024;

/// Whether more must wait for the next transaction. The end of this one gives the next turn.
pub(crate) fn is_apply_budget_spent(store: &Store) -> bool {
    store.apply_cost() >= TRANSACTION_COST
}

/// Folds a run in the transaction that commits it.
pub(crate) fn apply_run(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    name: &ApplyName,
    run: &StoredRun,
    records: u64,
) -> Result<()> {
    let of = StateOf { stream: &run.stream, since: run.after.place.since };
    if records == 0 || tables.folded_through(of)?.is_some() {
        return Ok(());
    }
    let deltas = env.applies.contains_key(name).then(|| reading::deltas_of(tables, run, true));
    match deltas {
        // Whoever reads the stream is told of the damage.
        None | Some(Err(StoreError::Damaged(_))) => tables.set_lagging_state(of, run.after.place.version - records),
        Some(deltas) => {
            for delta in deltas? {
                if !fold(tables, env, out, name, of, &delta)? {
                    break;
                }
            }
        }
    }
    Ok(())
}

/// Tells whether the state has taken the delta. If not, it is on record where it stands.
fn fold(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    name: &ApplyName,
    of: StateOf<'_>,
    delta: &StoredDelta,
) -> Result<bool> {
    let before = tables.unwritten_bytes();
    let objection = apply::run(env.applies[name].as_ref(), tables, of, delta)?;
    let cost = tables.unwritten_bytes() - before + DELTA_COST;
    tables.add_apply_cost(cost);
    let cause = match objection {
        None => return Ok(true),
        Some(Objection::Declined(reason)) => format!("it declines what the host committed: {reason}"),
        Some(Objection::Failed(cause)) => cause,
    };
    tables.set_lagging_state(of, delta.version - 1);
    out.report(Event::ApplyFailed { stream: of.stream.clone(), id: delta.id, cause });
    Ok(false)
}

/// One pass over the copies whose state is short of their records.
pub(crate) enum Refolding {
    After(Option<StreamRef>),
    Done,
}

impl Refolding {
    pub(crate) fn start(env: &Env) -> Self {
        if env.applies.is_empty() { Self::Done } else { Self::After(None) }
    }

    pub(crate) fn step(&mut self, tables: &mut HistoryTables, env: &Env, out: &mut Effects) -> Result<()> {
        let may_write = !tables.paused() && !is_apply_budget_spent(tables) && env.space(tables).spare_bytes() > 0;
        for _ in 0..STREAMS {
            let (Self::After(after), true) = (&*self, may_write) else { return Ok(()) };
            let Some(next) = tables.next_lagging_state(after.as_ref())? else {
                *self = Self::Done;
                return Ok(());
            };
            match catch_up(tables, env, out, &next)? {
                Attempt::PassedOver => *self = Self::After(Some(next.stream)),
                Attempt::Ended => {
                    *self = Self::After(Some(next.stream));
                    break;
                }
                Attempt::HasMore => break,
            }
        }
        out.work_again();
        Ok(())
    }
}

/// Takes a step for one stream, and tells whether its state has come as far as it can.
pub(crate) fn refold(tables: &mut HistoryTables, env: &Env, out: &mut Effects, stream: &StreamRef) -> Result<bool> {
    let since = tables.stream_state(stream)?.mark.place.since;
    match tables.folded_through(StateOf { stream, since })? {
        None => Ok(true),
        Some(_) if is_apply_budget_spent(tables) => Ok(false),
        Some(version) => Ok(!matches!(
            catch_up(tables, env, out, &LaggingState { stream: stream.clone(), since, version })?,
            Attempt::HasMore
        )),
    }
}

enum Attempt {
    /// No history was read.
    PassedOver,
    /// The state has caught up, or cannot in this run.
    Ended,
    HasMore,
}

fn catch_up(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    LaggingState { stream, since, version }: &LaggingState,
) -> Result<Attempt> {
    let (state, of) = (tables.stream_state(stream)?, StateOf { stream, since: *since });
    let Some(life) = state.life.as_ref().filter(|_| state.mark.place.since == *since) else {
        tables.clear_lagging_state(stream);
        return Ok(Attempt::PassedOver);
    };
    let Some(name) = life.apply.as_ref().filter(|name| env.applies.contains_key(name)) else {
        return Ok(Attempt::PassedOver);
    };
    let head = Head { missing: tables.missing(stream)?, ..Head::of(stream.clone(), state.clone()) };
    let deltas = match reading::read(tables, &head, *version, STEP) {
        Err(StoreError::Damaged(_) | StoreError::Gone { .. }) => return Ok(Attempt::Ended),
        deltas => deltas?,
    };
    let mut reached = *version;
    for delta in &deltas {
        if !fold(tables, env, out, name, of, delta)? {
            return Ok(Attempt::Ended);
        }
        reached = delta.last_version();
        if is_apply_budget_spent(tables) {
            break;
        }
    }
    if reached < state.mark.place.version {
        tables.set_lagging_state(of, reached);
        return Ok(Attempt::HasMore);
    }
    tables.clear_lagging_state(stream);
    out.publish_change(tables, stream);
    Ok(Attempt::Ended)
}
