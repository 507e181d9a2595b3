//! Staging a batch of lost deltas (writes): storing it, to be applied again when the recovery ends.
//!
//! An origin, the server where deltas were submitted, keeps its batches for a while after their
//! host has decided on them. A host that has lost data gets each batch back together with its
//! outcomes, which the host itself had signed. A batch is staged only if both signatures hold and
//! the outcomes are those of that batch. It keeps its first timestamp and Lamport stamp, so it is
//! applied again in its first order.
//!
//! Staging raises the mark of the batch's lane, which is the highest number that the host has
//! admitted of that sequence of deltas. A batch that begins at or below the mark is ignored, so no
//! delta is admitted twice.

use bytes::Bytes;
use tidepost_queues::{HostEntry, Lane, PayloadOwner, RecoveryTables, Staged, Store};
use tidepost_wire::{Batch, Hash, Outcomes, Run, SealedOutcomes, ServerName, Statement, decode};

use super::ages::ReturnedAges;
use super::progress::{found_loss, own_verifier};
use crate::api::Event;
use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::host::{lane_mark, refused_deltas};

/// Stages the encoded batch that `origin` has returned, if it is genuine and this host lacks it.
/// Returns its Lamport stamp if so.
pub(super) fn stage(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    origin: &ServerName,
    bytes: Bytes,
    sealed: SealedOutcomes,
    mut age: ReturnedAges,
) -> Result<Option<u64>, PeerError> {
    let batch = Batch::from_bytes(bytes)?;
    let header = batch.header();
    ensure(
        header.origin == *origin && header.host == *env.name(),
        "a kept batch is another server's",
    )?;
    let first = batch.first();
    let last = batch.last();
    let admitted = lane_mark(tables, env, origin, last.lane)?;
    // An origin that was itself restored may hold other batches than those that it had sent. That
    // is no fault of the link, so the batch is passed over, and shows later as a gap in its lane.
    let Some(outcomes) = verified_outcomes(tables, env, &batch, &sealed) else {
        return Ok(None);
    };
    if first.number <= admitted {
        return Ok(None);
    }
    found_loss(tables, env, out, origin);
    if first.number > admitted + 1 {
        out.report(Event::LaneGap {
            origin: origin.clone(),
            through: last.lane.delta(first.number - 1),
        });
    }
    // Grants and quotas were checked when the batch first came, and its outcomes record that.
    // Outcomes with no digest do not show that this is the same batch, so it is checked again.
    let (refused, stream_quota) = if has_digest(&outcomes) {
        (Vec::new(), u64::MAX)
    } else {
        let grants = env.settings.peers.get(origin).map(|peer| peer.grants.clone());
        (refused_deltas(env, &grants.unwrap_or_default(), &batch), env.settings.max_streams)
    };
    let entry = HostEntry {
        origin: origin.clone(),
        last,
        deltas: batch.runs().iter().flat_map(Run::deltas).count() as u64,
        time: outcomes.time,
        arrived: env.steady(),
        lamport: outcomes.lamport,
        came_in_recovery: false,
        refused,
        stream_quota,
        payload: tables.put_payload(PayloadOwner::History, batch.bytes())?,
    };
    tables.observe_lamport(outcomes.lamport + batch.delta_count());
    let lane = Lane { origin: origin.clone(), host: env.name().clone(), admitted: last.number };
    tables.host().receipts().set_lane(last.lane, &lane);
    tables.count_returned(entry.deltas, entry.payload.length());
    let committed_at = Some(age.next_commit_time(env, outcomes.time));
    tables.stage(Staged { entry, outcomes: sealed, committed_at });
    Ok(Some(outcomes.lamport))
}

/// The decoded outcomes, if this server signed them for `batch` and its origin signed `batch`.
fn verified_outcomes(
    store: &Store,
    env: &Env,
    batch: &Batch,
    sealed: &SealedOutcomes,
) -> Option<Outcomes> {
    let origin = &batch.header().origin;
    let statement = Statement::outcomes(origin, &sealed.encoded);
    let is_signed_here = own_verifier(store, env, origin).check(statement, &sealed.proof).is_ok();
    let is_signed_by_origin = env.keys.of(origin).iter().any(|key| batch.verify(key).is_ok());
    if !is_signed_here || !is_signed_by_origin {
        return None;
    }
    decode::<Outcomes>(&sealed.encoded).ok().filter(|outcomes| belong_to(outcomes, batch))
}

/// Whether the outcomes name their batch's digest. They have the digest of no bytes instead if the
/// batch was damaged at the host, or if they were signed again from a folded receipt.
fn has_digest(outcomes: &Outcomes) -> bool {
    outcomes.digest != Hash::of(&[])
}

/// Whether these are the outcomes of `batch`. With no digest, only their numbers and streams can be
/// compared.
fn belong_to(outcomes: &Outcomes, batch: &Batch) -> bool {
    let outcome_runs = outcomes.runs.iter().map(|run| (&run.stream, run.outcomes.len()));
    let batch_runs = batch.runs().iter().map(|run| (&run.stream, run.slots.len()));
    let has_same_shape = outcomes.first == batch.first().number && outcome_runs.eq(batch_runs);
    outcomes.lane == batch.last().lane
        && (outcomes.digest == batch.digest() || (!has_digest(outcomes) && has_same_shape))
}
