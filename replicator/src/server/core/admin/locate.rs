//! Finding one queued delta by its id.

use tidepost_queues::{BatchReceipt, DeadLetter, HostEntry, InboundRun, Result, SentBatch, StoreError, Waits};
use tidepost_wire::{Delta, DeltaId, Run, StreamRef};

use crate::api::{OpenedDelta, Queue};
use crate::server::core::Core;

pub(crate) enum Location {
    Dead(DeadLetter),
    Sent(StreamRef, SentBatch),
    HostFifo(StreamRef, HostEntry),
    FollowerFifo(Box<InboundRun>),
}

impl Core {
    /// A delta that is both in the sent log here and on its way back from its host is found in the former.
    pub(crate) fn locate(&self, id: DeltaId) -> Result<Option<Location>> {
        let store = &self.store;
        if let Some(letter) = store.dead_letter(id)? {
            return Ok(Some(Location::Dead(letter)));
        }
        if let Some(lane) = store.lane(id.lane)?
            && !store.is_retired(id)?
            && let Some((_, BatchReceipt::Waiting { spans, waits, .. })) = store.batch_receipts_from(id, 1)?.pop()
            && let Some(span) = spans.iter().find(|span| span.holds(id.number) && !span.is_dropped(id.number))
        {
            let stream = span.stream.at(&lane.host);
            return Ok(Some(match waits {
                Waits::Sent(end) => Location::Sent(stream, store.sent_batch_ending(&lane.host, end)?),
                Waits::Fifo(number) => Location::HostFifo(stream, store.host_entry(number)?),
            }));
        }
        let mut held = self.peers.values().flat_map(|peer| peer.queues.inbound.runs_from(0));
        let found = held.find(|held| held.run.placement.lane == id.lane && held.slots.contains(&id.number));
        let found = found.filter(|held| held.run.withheld.binary_search(&id.number).is_err());
        Ok(found.map(|held| Location::FollowerFifo(held.clone().into())))
    }

    /// A delta that is in some queue here, with its records.
    pub fn open_queued(&self, id: DeltaId) -> Result<Option<OpenedDelta>> {
        let store = &self.store;
        let in_batch = |payload| store.read_batch(payload).and_then(|batch| pick(batch.runs(), id));
        let (queued, delta, may_drop) = match self.locate(id)? {
            None => return Ok(None),
            Some(Location::Dead(letter)) => (self.queued_dead(letter.clone()), store.read_dead_letter(&letter), true),
            Some(Location::Sent(stream, batch)) => {
                let (host, cursors) = (stream.host.clone(), store.outbox_cursors(&stream.host)?);
                let queue = if batch.end.deltas <= cursors.acked.deltas { Queue::Unsettled } else { Queue::Outbound };
                let queued = self.queued(id, &host, stream, queue, batch.time_of(id.number));
                (queued, in_batch(&batch.payload), !cursors.may_have_sent(&batch))
            }
            Some(Location::HostFifo(stream, entry)) => {
                (self.queued(id, &entry.origin, stream, Queue::Inbound, entry.arrived), in_batch(&entry.payload), false)
            }
            Some(Location::FollowerFifo(held)) => {
                let InboundRun { run, arrived, .. } = *held;
                let queued = self.queued(id, &run.stream.host, run.stream.clone(), Queue::Inbound, arrived);
                (queued, store.read_run(&run).and_then(|run| pick(&[run], id)), false)
            }
        };
        Ok(Some(OpenedDelta { queued, delta, may_drop }))
    }
}

fn pick(runs: &[Run], id: DeltaId) -> Result<Delta> {
    let found = runs.iter().flat_map(Run::deltas).find(|(number, _)| *number == id.number);
    found.map(|(_, delta)| delta.clone()).ok_or_else(|| StoreError::Damaged(format!("the queued delta {id}")))
}
