//! The door of the host's FIFO. Whatever needs the clock or the configuration is decided here.

use tidepost_queues::{BatchReceipt, HostTables, Lane, Store, Waits};
use tidepost_wire::{Batch, Delta, DeltaId, Grants, LaneId, LaneOffer, Rejection, ServerName, StreamName};

use super::fifo::HostFifo;
use super::outcome_sender::OutcomeSender;
use crate::api::{Event, PeerSettings};
use crate::server::core::base::{Effects, Env, PeerError, ensure};

/// Where a batch came from.
pub(crate) struct BatchSource<'a> {
    pub(crate) origin: &'a ServerName,
    /// The origin's key and grants, as this server's configuration has them.
    pub(crate) settings: &'a PeerSettings,
    /// The outcome sender of the link that the batch came over, or `None` for a relay or a bundle.
    pub(crate) link: Option<&'a mut OutcomeSender>,
}

/// Step 2: checks a batch from `origin` and queues it, unless its lane's mark shows it to be a resend.
/// One that came over a link has that link's `outcome_sender`.
pub(crate) fn admit(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    fifo: &mut HostFifo,
    source: BatchSource<'_>,
    batch: Batch,
) -> Result<(), PeerError> {
    let BatchSource { origin, settings, link: outcome_sender } = source;
    let header = batch.header();
    if header.origin != *origin || header.host != *env.name() {
        let detail = format!("a batch from {} to {} came from {origin} to {}", header.origin, header.host, env.name());
        return Err(PeerError::Link { reason: "misaddressed", detail });
    }
    batch.verify(&settings.key)?;
    let admitted = lane_mark(tables, env, origin, header.lane)?;
    if batch.last().number <= admitted {
        out.report(Event::Duplicates { from: origin.clone(), deltas: batch.delta_count() });
        return outcome_sender.map_or(Ok(()), |outcome_sender| outcome_sender.expect_again(&batch));
    }
    ensure(batch.first().number == admitted + 1, "a batch is not the next in its lane")?;
    // The origin has the outcomes of every lane before the first that it offered.
    if let Some(DeltaId { lane, number }) = header
        .follows
        .filter(|_| outcome_sender.as_ref().is_none_or(|outcome_sender| !outcome_sender.starts_with(header.lane)))
    {
        ensure(
            lane_mark(tables, env, origin, lane)? >= number,
            "a lane began before the one that it follows was whole",
        )?;
    }
    outcome_sender.map(|outcome_sender| outcome_sender.expect(&batch)).transpose()?;
    let mut refused = Vec::new();
    for run in batch.runs() {
        let judge = |(number, delta)| Some((number, refusal(env, &settings.grants, &run.stream, delta)?));
        refused.extend(run.deltas().filter_map(judge));
    }
    for (_, rejection) in &refused {
        let reason = match rejection {
            Rejection::NotGranted => "not_granted",
            Rejection::TooLarge { .. } => "too_large",
            _ => "malformed",
        };
        out.report(Event::Refused { peer: Some(origin.clone()), reason, detail: format!("a delta: {rejection}") });
    }
    let waits = Waits::Fifo(tables.host_fifo().end);
    tables.receipts().set_batch_receipt(batch.last(), BatchReceipt::admitted(&batch, waits));
    Ok(fifo.enqueue(tables, env, out, batch, refused)?)
}

fn refusal(env: &Env, grants: &Grants, stream: &StreamName, delta: &Delta) -> Option<Rejection> {
    if !grants.may_submit(stream, delta) {
        return Some(Rejection::NotGranted);
    }
    let Ok(bytes) = delta.check() else {
        return Some(Rejection::Malformed);
    };
    let (bytes, limit) = (bytes as u64, env.settings.max_delta);
    (bytes > limit).then_some(Rejection::TooLarge { bytes, limit })
}

/// How far a lane of `origin` has entered the FIFO.
pub(crate) fn lane_mark(store: &Store, env: &Env, origin: &ServerName, lane: LaneId) -> Result<u64, PeerError> {
    let Some(lane) = store.lane(lane)? else {
        return Ok(0);
    };
    ensure(lane.origin == *origin && lane.host == *env.name(), "a lane belongs to another server")?;
    Ok(lane.admitted)
}

/// The mark of each lane that `origin` offers. One that is below the origin's floor can never be
/// filled, so the gap is reported and the mark moves on.
pub(crate) fn accept_lane_offers(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    origin: &ServerName,
    offers: &[LaneOffer],
) -> Result<Vec<u64>, PeerError> {
    let mut held = Vec::with_capacity(offers.len());
    for &LaneOffer { lane, floor, .. } in offers {
        let admitted = lane_mark(tables, env, origin, lane)?;
        if admitted < floor {
            tables.set_lane(lane, &Lane { origin: origin.clone(), host: env.name().clone(), admitted: floor });
            out.report(Event::LaneGap { origin: origin.clone(), through: lane.delta(floor) });
        }
        held.push(admitted.max(floor));
    }
    Ok(held)
}
