//! Taking back a batch that its origin had kept. Our own seal on its outcomes is what lets it in.

use bytes::Bytes;
use tidepost_queues::{HostEntry, Lane, PayloadOwner, RecoveryTables, Staged};
use tidepost_wire::{Batch, Hash, Outcomes, Run, SealedOutcomes, ServerName, Statement, decode};

use super::progress::found_loss;
use crate::api::Event;
use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::host::lane_mark;

pub(super) fn stage(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    origin: &ServerName,
    bytes: Bytes,
    sealed: SealedOutcomes,
) -> Result<(), PeerError> {
    let (batch, host) = (Batch::from_bytes(bytes)?, env.name().clone());
    let (header, last) = (batch.header(), batch.last());
    ensure(header.origin == *origin && header.host == host, "a kept batch is another server's")?;
    let (admitted, statement) =
        (lane_mark(tables, env, origin, last.lane)?, Statement::outcomes(origin, &sealed.encoded));
    let is_ours = env.keys.verifier(&host).check(statement, &sealed.proof).is_ok();
    let is_sealed = env.keys.of(origin).iter().any(|key| batch.verify(key).is_ok());
    let outcomes = decode::<Outcomes>(&sealed.encoded).ok().filter(|_| is_ours && is_sealed);
    // An origin that was itself restored may hold other batches than those that it had sent. That shows as a gap.
    let Some(outcomes) = outcomes.filter(|outcomes| are_of(outcomes, &batch)) else {
        return Ok(());
    };
    if batch.first().number <= admitted {
        return Ok(());
    }
    found_loss(tables, env, out, origin);
    if batch.first().number > admitted + 1 {
        out.report(Event::LaneGap { origin: origin.clone(), through: last.lane.delta(batch.first().number - 1) });
    }
    let entry = HostEntry {
        origin: origin.clone(),
        last,
        deltas: batch.runs().iter().flat_map(Run::deltas).count() as u64,
        time: outcomes.time,
        arrived: env.steady(),
        lamport: outcomes.lamport,
        came_in_recovery: false,
        refused: Vec::new(),
        stream_quota: u64::MAX,
        payload: tables.put_payload(PayloadOwner::History, batch.bytes())?,
    };
    tables.observe_lamport(outcomes.lamport + batch.delta_count());
    tables.host().set_lane(last.lane, &Lane { origin: origin.clone(), host, admitted: last.number });
    tables.stage(&Staged { entry, outcomes: sealed });
    Ok(())
}

/// The outcomes of a batch that was damaged here have no digest, so only its numbers and streams can be compared.
fn are_of(outcomes: &Outcomes, batch: &Batch) -> bool {
    let runs = outcomes.runs.iter().map(|run| (&run.stream, run.outcomes.len()));
    let is_alike = outcomes.first == batch.first().number
        && runs.eq(batch.runs().iter().map(|run| (&run.stream, run.slots.len())));
    outcomes.lane == batch.last().lane
        && (outcomes.digest == batch.digest() || (outcomes.digest == Hash::of(&[]) && is_alike))
}
