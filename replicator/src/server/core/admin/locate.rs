//! Finding which queue on this server has a write (a *delta*), given its id.
//!
//! `tidepost queue show` uses this to open a delta, and `amend` to decide what may be done with
//! one. A delta that has committed here, or that was dropped, is in no queue. A stream's *host* is
//! the server that orders it, and a *FIFO* is the inbound queue of a host or a follower. This file
//! only reads.

use tidepost_queues::{
    BatchReceipt, DeadLetter, HostEntry, InboundRun, QueuedAt, Result, SentBatch, Store, StoreError,
};
use tidepost_wire::{Delta, DeltaId, Run, StreamRef};

use super::listing::{describe_dead_letter, describe_inbound, queue_of_sent};
use crate::api::{OpenedDelta, Queue, QueuedDelta};
use crate::server::core::base::Env;
use crate::server::core::peer::Peers;

/// The queue that has a delta, with the row that holds it.
pub(super) enum Location {
    /// The delta did not commit, and is kept for an operator.
    Dead(DeadLetter),
    /// The delta was submitted here for another host, and has no outcome yet.
    Sent(StreamRef, SentBatch),
    /// The delta is for a stream hosted here, and waits to be applied.
    HostFifo(StreamRef, HostEntry),
    /// The delta has come from its host to this follower, and waits to be committed.
    FollowerFifo(Box<InboundRun>),
}

/// Finds a delta. One that is both in the queue to its host and on its way back from its host is
/// reported as [`Location::Sent`].
pub(super) fn locate_delta(store: &Store, peers: &Peers, id: DeltaId) -> Result<Option<Location>> {
    if let Some(letter) = store.dead_letter(id)? {
        return Ok(Some(Location::Dead(letter)));
    }
    if let Some(lane) = store.lane(id.lane)?
        && !store.is_retired(id)?
        && let Some((_, BatchReceipt::Waiting { spans, queued_at, .. })) =
            store.batch_receipts_from(id, 1)?.pop()
        && let Some(span) =
            spans.iter().find(|span| span.contains(id.number) && !span.is_dropped(id.number))
    {
        let stream = span.stream.at(&lane.host);
        return Ok(Some(match queued_at {
            QueuedAt::Sent(end) => {
                Location::Sent(stream, store.sent_batch_ending(&lane.host, end)?)
            }
            QueuedAt::Fifo(number) => Location::HostFifo(stream, store.host_entry(number)?),
        }));
    }
    let mut runs = peers.present.values().flat_map(|peer| peer.queues.inbound.runs_from(0));
    let found = runs.find(|inbound| {
        inbound.run.placement.lane == id.lane && inbound.slots.contains(&id.number)
    });
    // A run of history has only the hash of a delta that its host did not commit.
    let found = found.filter(|inbound| inbound.run.withheld.binary_search(&id.number).is_err());
    Ok(found.map(|inbound| Location::FollowerFifo(Box::new(inbound.clone()))))
}

/// A queued delta with its records. If the records are damaged, the result still describes the
/// delta, and has the error in their place.
pub(crate) fn open_delta(
    store: &Store,
    env: &Env,
    peers: &Peers,
    id: DeltaId,
) -> Result<Option<OpenedDelta>> {
    let Some(location) = locate_delta(store, peers, id)? else {
        return Ok(None);
    };
    let now = env.steady();
    let read_from_batch =
        |payload| store.read_batch(payload).and_then(|batch| find_in_runs(batch.runs(), id));
    Ok(Some(match location {
        Location::Dead(letter) => {
            let delta = store.read_dead_letter(&letter);
            OpenedDelta { queued: describe_dead_letter(letter, now), delta, may_drop: true }
        }
        Location::Sent(stream, batch) => {
            let peer = stream.host.clone();
            let cursors = store.outbox_cursors(&peer)?;
            let queue = queue_of_sent(&batch, &cursors);
            let age = now.since(batch.time_of(id.number));
            OpenedDelta {
                queued: QueuedDelta { id, peer, stream, queue, age, cause: None },
                delta: read_from_batch(&batch.payload),
                may_drop: !cursors.may_have_sent(&batch),
            }
        }
        Location::HostFifo(stream, entry) => {
            let peer = entry.origin.clone();
            let age = now.since(entry.arrived);
            OpenedDelta {
                queued: QueuedDelta { id, peer, stream, queue: Queue::Inbound, age, cause: None },
                delta: read_from_batch(&entry.payload),
                may_drop: false,
            }
        }
        Location::FollowerFifo(inbound) => OpenedDelta {
            queued: describe_inbound(&inbound, id, now),
            delta: store.read_run(&inbound.run).and_then(|run| find_in_runs(&[run], id)),
            may_drop: false,
        },
    }))
}

fn find_in_runs(runs: &[Run], id: DeltaId) -> Result<Delta> {
    match runs.iter().flat_map(Run::deltas).find(|(number, _)| *number == id.number) {
        Some((_, delta)) => Ok(delta.clone()),
        None => Err(StoreError::Damaged(format!("the queued delta {id}"))),
    }
}
