//! Every delta in every queue, a bounded page at a time.

use serde::{Deserialize, Serialize};
use tidepost_queues::{BatchReceipt, Result};
use tidepost_wire::{DeltaId, ServerName, Timestamp};

use super::Core;
use crate::{Queue, QueuedDelta};

/// A page takes no more batches once it holds this many deltas.
const PAGE: usize = 1000;

/// Where a listing of the queues goes on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCursor(At);

/// In the order of the listing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum At {
    HostFifo(u64),
    Sent(ServerName, u64),
    Held(ServerName, u64),
    Dead(Option<DeltaId>),
}

impl QueueCursor {
    /// Before everything.
    pub fn start() -> Self {
        Self(At::HostFifo(0))
    }

    /// Before the dead letters, which come last.
    pub fn dead_letters() -> Self {
        Self(At::Dead(None))
    }
}

impl Core {
    /// The deltas from `cursor` on, and where the next page starts if there may be one.
    pub fn list_queues(&self, cursor: QueueCursor) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>)> {
        let (mut page, mut next) = (Vec::new(), Some(cursor.0));
        while let Some(at) = next.take_if(|_| page.len() < PAGE) {
            next = match at {
                At::HostFifo(number) => Some(self.list_host_entry(&mut page, number)?),
                At::Sent(host, offset) => Some(self.list_sent_batch(&mut page, host, offset)?),
                At::Held(host, number) => Some(self.list_held_run(&mut page, host, number)),
                At::Dead(after) => self.list_dead_letters(&mut page, after)?,
            };
        }
        Ok((page, next.map(QueueCursor)))
    }

    /// The start of the queues of the next peer, or former peer.
    fn peer_after(&self, after: Option<&ServerName>) -> At {
        let names = self.peers.keys().chain(self.former.keys());
        names.filter(|name| Some(*name) > after).min().map_or(At::Dead(None), |name| At::Sent(name.clone(), 0))
    }

    fn list_host_entry(&self, page: &mut Vec<QueuedDelta>, number: u64) -> Result<At> {
        let fifo = self.cx.store.host_fifo();
        let number = number.max(fifo.start);
        if number >= fifo.end {
            return Ok(self.peer_after(None));
        }
        let entry = self.cx.store.host_entry(number)?;
        self.list_batch(page, entry.last, (&entry.origin, self.cx.name()), &Queue::Inbound, entry.time)?;
        Ok(At::HostFifo(number + 1))
    }

    fn list_sent_batch(&self, page: &mut Vec<QueuedDelta>, host: ServerName, offset: u64) -> Result<At> {
        let cursors = self.cx.store.outbox_cursors(&host)?;
        let offset = offset.max(cursors.settled.deltas);
        if offset >= cursors.end.deltas {
            return Ok(At::Held(host, 0));
        }
        let batch = self.cx.store.sent_batch_after(&host, offset)?;
        let queue = if batch.end.deltas <= cursors.acked.deltas { Queue::Unsettled } else { Queue::Outbound };
        self.list_batch(page, batch.last, (&host, &host), &queue, batch.time)?;
        Ok(At::Sent(host, batch.end.deltas))
    }

    fn list_batch(
        &self,
        page: &mut Vec<QueuedDelta>,
        last: DeltaId,
        (peer, host): (&ServerName, &ServerName),
        queue: &Queue,
        time: Timestamp,
    ) -> Result<()> {
        if let Some(BatchReceipt::Waiting { spans, .. }) = self.cx.store.batch_receipt(last)? {
            for span in spans {
                page.extend((span.first..=span.last).map(|number| QueuedDelta {
                    id: last.lane.delta(number),
                    peer: peer.clone(),
                    stream: span.stream.at(host),
                    queue: queue.clone(),
                    age: self.cx.now.wall.since(time),
                }));
            }
        }
        Ok(())
    }

    fn list_held_run(&self, page: &mut Vec<QueuedDelta>, host: ServerName, number: u64) -> At {
        let Some(held) = self.peers.get(&host).and_then(|peer| peer.queues.replica.runs_from(number).next()) else {
            return self.peer_after(Some(&host));
        };
        let numbers = held.slots.clone().filter(|number| held.run.withheld.binary_search(number).is_err());
        page.extend(numbers.map(|number| QueuedDelta {
            id: held.run.placement.lane.delta(number),
            peer: host.clone(),
            stream: held.run.stream.clone(),
            queue: Queue::Inbound,
            age: self.cx.now.wall.since(held.run.placement.time),
        }));
        At::Held(host, held.number + 1)
    }

    fn list_dead_letters(&self, page: &mut Vec<QueuedDelta>, after: Option<DeltaId>) -> Result<Option<At>> {
        let letters = self.cx.store.dead_letters_after(after, PAGE)?;
        let next = letters.last().map(|last| At::Dead(Some(last.id)));
        page.extend(letters.into_iter().map(|letter| QueuedDelta {
            id: letter.id,
            peer: letter.stream.host.clone(),
            stream: letter.stream,
            queue: Queue::Dead(letter.reason),
            age: self.cx.now.wall.since(letter.time),
        }));
        Ok(next)
    }
}
