//! Putting lost history, which a peer has returned, back into a stream that this server hosts,
//! which means that it orders its writes.
//!
//! History comes back in runs, which are consecutive deltas (writes) from one origin, the server
//! where they were submitted. The caller has verified this server's own signature on the run, and
//! has found that the run continues the stream, perhaps after a gap. This file commits the run
//! unchanged, and rebuilds the host's rows that applying it had first written: those for
//! idempotency keys, producers, stream quotas and expiry.
//!
//! It also records which deltas have come back. If their origin sends them again, they then get
//! their old outcomes and do not commit twice.

use tidepost_queues::{
    HistoryEntry, HostTables, PayloadOwner, RecoveredRun, RecoveryTables, Result, SteadyTime,
};
use tidepost_wire::{ResumePoint, StreamState, Tail};

use crate::server::core::base::{Effects, Env};
use crate::server::core::history::{Gap, Received, SignedRun, Source, commit_run, move_head};
use crate::server::core::host::{note_use, record_conditions};

/// The result of going through a run's deltas.
struct Replayed {
    /// The stream after the last delta.
    state: StreamState,
    /// For each of the run's slots (one for each delta number), the stream's end after its delta,
    /// or `None` if the slot is empty.
    tails: Vec<Option<Tail>>,
    /// The number of records in all the deltas.
    records: u64,
}

/// Commits `signed` as the next run of its stream. Retention rules count its age from
/// `committed_at`.
pub(super) fn take_back(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    signed: SignedRun,
    committed_at: SteadyTime,
) -> Result<()> {
    let SignedRun { stream, placement, run, .. } = &signed;
    let head = tables.stream_state(stream)?.mark;
    let payload = tables.put_payload(PayloadOwner::History, &signed.bytes)?;
    let entry = HistoryEntry { time: committed_at, ..signed.entry(env, payload) };
    let skips = placement.before != head;
    // Only the erased records of this run are missing, however much of it the peer has trimmed.
    let floor = signed.erased_through();
    let gap = (skips || floor > 0).then(|| {
        let start = ResumePoint { life: signed.life_before(), floor, is_chosen: false };
        Gap { head: head.place, start }
    });

    let Replayed { state, tails, records } = replay_conditions(&mut tables.host(), &signed);
    let is_new_incarnation = state.mark.place.since != head.place.since;
    if is_new_incarnation {
        tables.host().uncount_stream(stream)?;
        tables.host().clear_deadline(&stream.name)?;
        if state.life.is_some() && placement.origin != stream.host {
            tables.host().count_stream(stream, &placement.origin)?;
        }
    }
    if let Some(life) = &state.life {
        note_use(&mut tables.host(), env, &stream.name, life, &placement.origin)?;
    }

    let index = state.mark.place.index;
    // The host's own deltas can come again only from its inbound queue, which has admitted them.
    let may_come_again = placement.origin != stream.host
        || tables.lane(placement.lane)?.is_some_and(|lane| lane.admitted >= run.first);
    if may_come_again {
        let last = placement.lane.delta(run.last());
        tables.set_recovered_run(stream, last, &RecoveredRun { first: run.first, index, tails })?;
    }
    let lamport = placement.lamport_of(run, run.last());
    tables.update_recovered(stream, |recovered| {
        recovered.index = index;
        recovered.lamport = lamport;
        if skips {
            recovered.skipped = recovered.skipped.max(placement.before.place.index);
            recovered.resumed_at = placement.lamport;
        }
    })?;
    tables.observe_lamport(lamport);
    tables.count_returned(run.deltas().count() as u64, payload.length());

    let received =
        Received { slots: run.first..=run.last(), records, life: state.life.as_ref(), gap };
    commit_run(&mut tables.history(), env, out, entry, Source::Received(received))?;
    move_head(&mut tables.history(), stream, state, payload.length())?;
    out.publish_change(tables, stream);
    Ok(())
}

/// Records the idempotency keys and sequence numbers that the run's deltas have used.
fn replay_conditions(tables: &mut HostTables, signed: &SignedRun) -> Replayed {
    let SignedRun { stream, placement, run, .. } = signed;
    let mut state = signed.before.clone();
    let mut tails = vec![None; run.slots.len()];
    let mut records = 0;
    for (number, delta) in run.deltas() {
        placement.advance(&mut state, run, number, delta);
        if let Some(tail) = state.tail() {
            record_conditions(tables, stream, tail, delta);
        }
        tails[(number - run.first) as usize] = Some(state.tail().unwrap_or_default());
        records += u64::from(delta.records().count());
    }
    Replayed { state, tails, records }
}
