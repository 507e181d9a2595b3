//! The deltas in every queue, a bounded page at a time.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_queues::{BatchReceipt, DeadLetter, Result, SentBatch, SteadyTime};
use tidepost_wire::{DeltaId, ServerName, StreamRef};

use crate::api::{Queue, QueuedDelta, Selection};
use crate::server::core::Core;

/// A page ends once this many rows and chosen deltas have been looked at. So it may be empty and not the last.
const PAGE: usize = 8192;
/// Rows that are read at a time.
const ROWS: usize = 256;

/// Where a listing of the queues goes on. It does not chase what arrives meanwhile, so it ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCursor {
    at: At,
    /// The number of the first dead letter that was made after the listing began.
    dead_end: u64,
}

/// In the order of the listing, each with what is left of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum At {
    HostFifo(Range<u64>),
    Sent(ServerName, Range<u64>),
    Held(ServerName, Range<u64>),
    Dead(ServerName, u64),
}

struct Page<'a> {
    selection: &'a Selection,
    deltas: Vec<QueuedDelta>,
    rows: usize,
}

impl Page<'_> {
    fn is_full(&self) -> bool {
        self.rows + self.deltas.len() >= PAGE
    }

    /// Adds deltas that differ from `like` only by their numbers, if they are chosen.
    fn add(&mut self, like: QueuedDelta, numbers: RangeInclusive<u64>, without: &[u64]) {
        self.rows += 1;
        if self.selection.has(&like) {
            let numbers = numbers.filter(|number| without.binary_search(number).is_err());
            self.deltas.extend(numbers.map(|number| QueuedDelta { id: like.id.lane.delta(number), ..like.clone() }));
        }
    }
}

impl Core {
    /// The chosen deltas from `cursor` on, or from the start, and where the next page starts if there may be one.
    pub fn list_queues(
        &self,
        selection: &Selection,
        cursor: Option<QueueCursor>,
    ) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>)> {
        let (store, since) =
            (&self.store, selection.as_of.map_or(Duration::ZERO, |then| self.env.clock.since_wall_time(then)));
        let selection = &Selection { min_age: selection.min_age.saturating_add(since), ..selection.clone() };
        let start = || QueueCursor { at: At::HostFifo(store.host_fifo()), dead_end: store.dead_letters_made() };
        let QueueCursor { at, dead_end } = cursor.unwrap_or_else(start);
        let (mut page, mut next) = (Page { selection, deltas: Vec::new(), rows: 0 }, Some(at));
        while let Some(at) = next.take_if(|_| !page.is_full()) {
            next = match at {
                At::HostFifo(numbers) => self.list_host_entry(&mut page, numbers)?,
                At::Sent(host, offsets) => Some(self.list_sent_batches(&mut page, host, offsets)?),
                At::Held(host, numbers) => self.list_held_run(&mut page, host, numbers)?,
                At::Dead(host, number) => {
                    self.list_dead_letters(&mut page, host, number..dead_end.min(selection.dead_made.end))?
                }
            };
        }
        Ok((page.deltas, next.map(|at| QueueCursor { at, dead_end })))
    }

    pub(crate) fn queued(
        &self,
        id: DeltaId,
        peer: &ServerName,
        stream: StreamRef,
        queue: Queue,
        time: SteadyTime,
    ) -> QueuedDelta {
        QueuedDelta { id, peer: peer.clone(), stream, queue, age: self.env.steady().since(time), cause: None }
    }

    pub(crate) fn queued_dead(&self, DeadLetter { id, stream, cause, time, .. }: DeadLetter) -> QueuedDelta {
        QueuedDelta { cause: Some(cause), ..self.queued(id, &stream.host.clone(), stream, Queue::Dead, time) }
    }

    /// The start of the queues of the next peer or former peer, and after the last the dead letters.
    fn peer_after(&self, page: &Page, after: Option<&ServerName>) -> Result<Option<At>> {
        let names = self.peers.keys().chain(self.former.keys());
        match names.filter(|name| Some(*name) > after && page.selection.has_peer(name)).min() {
            Some(name) => Ok(Some(At::Sent(name.clone(), 0..self.store.outbox_cursors(name)?.end.deltas))),
            None => self.dead_queue_after(page, None),
        }
    }

    fn dead_queue_after(&self, Page { selection, .. }: &Page, after: Option<&ServerName>) -> Result<Option<At>> {
        let hosts = self.store.dead_queues()?.into_iter().map(|queue| queue.host);
        let next = hosts.filter(|host| Some(host) > after && selection.has_peer(host)).min();
        let Some(host) = next.filter(|_| selection.queues.contains(&Queue::Dead)) else { return Ok(None) };
        let unreported = if selection.only_unreported { self.store.first_unreported_letter(&host)? } else { 0 };
        Ok(Some(At::Dead(host, selection.dead_made.start.max(unreported))))
    }

    fn list_host_entry(&self, page: &mut Page, numbers: Range<u64>) -> Result<Option<At>> {
        let (store, fifo) = (&self.store, self.store.host_fifo());
        let number = numbers.start.max(fifo.start);
        if number >= numbers.end.min(fifo.end) || !page.selection.queues.contains(&Queue::Inbound) {
            return self.peer_after(page, None);
        }
        let entry = store.host_entry(number)?;
        let receipt = store.batch_receipt(entry.last)?;
        self.list_batch(
            page,
            (entry.last, receipt),
            (&entry.origin, self.env.name()),
            Queue::Inbound,
            [(0..=u64::MAX, entry.arrived)],
        );
        Ok(Some(At::HostFifo(number + 1..numbers.end)))
    }

    fn list_sent_batches(&self, page: &mut Page, host: ServerName, mut offsets: Range<u64>) -> Result<At> {
        let (store, queues) = (&self.store, &page.selection.queues);
        let cursors = store.outbox_cursors(&host)?;
        let start = if queues.contains(&Queue::Unsettled) { cursors.settled } else { cursors.acked };
        let end = if queues.contains(&Queue::Outbound) { cursors.end } else { cursors.acked };
        offsets = offsets.start.max(start.deltas)..offsets.end.min(end.deltas);
        if offsets.is_empty() {
            let end = self.peers.get(&host).map_or(0, |peer| peer.queues.inbound.end());
            return Ok(At::Held(host, 0..end));
        }
        let first = store.sent_batch_after(&host, offsets.start)?;
        // Large batches fill a page by themselves, and the rows after them would be read in vain.
        let (rows, lane) = (ROWS.min(PAGE / first.deltas as usize), first.last.lane);
        let rest = store.sent_batches(&host, first.end.deltas, offsets.end, rows)?;
        let mut receipts: BTreeMap<_, _> = store.batch_receipts_from(first.last, rows + 1)?.into_iter().collect();
        for sent @ SentBatch { last, end, .. } in [first].iter().chain(&rest) {
            if page.is_full() || last.lane != lane {
                break;
            }
            let queue = if end.deltas <= cursors.acked.deltas { Queue::Unsettled } else { Queue::Outbound };
            // Batches may have been gathered since the last page, so that this one reaches beyond the offsets.
            let (from, through) =
                (last.number + 1 - (end.deltas - offsets.start), last.number - end.deltas.saturating_sub(offsets.end));
            let stretches = sent
                .stretches()
                .map(|(numbers, time)| (from.max(*numbers.start())..=through.min(*numbers.end()), time));
            self.list_batch(page, (*last, receipts.remove(&last.number)), (&host, &host), queue, stretches);
            offsets.start = end.deltas;
        }
        Ok(At::Sent(host, offsets))
    }

    fn list_batch(
        &self,
        page: &mut Page,
        (last, receipt): (DeltaId, Option<BatchReceipt>),
        (peer, host): (&ServerName, &ServerName),
        queue: Queue,
        stretches: impl IntoIterator<Item = (RangeInclusive<u64>, SteadyTime)>,
    ) {
        let Some(BatchReceipt::Waiting { spans, .. }) = receipt else { return };
        for (numbers, time) in stretches {
            let (from, through) = numbers.into_inner();
            let later = &spans[spans.partition_point(|span| span.last < from)..];
            for span in later.iter().take_while(|span| span.first <= through) {
                let like = self.queued(last, peer, span.stream.at(host), queue, time);
                page.add(like, span.first.max(from)..=span.last.min(through), &span.dropped);
            }
        }
    }

    fn list_held_run(&self, page: &mut Page, host: ServerName, numbers: Range<u64>) -> Result<Option<At>> {
        let next = self.peers.get(&host).and_then(|peer| peer.queues.inbound.runs_from(numbers.start).next());
        let is_wanted = page.selection.queues.contains(&Queue::Inbound);
        let Some(held) = next.filter(|held| held.number < numbers.end && is_wanted) else {
            return self.peer_after(page, Some(&host));
        };
        let (run, placement) = (&held.run, &held.run.placement);
        let like = self.queued(placement.lane.delta(0), &host, run.stream.clone(), Queue::Inbound, held.arrived);
        page.add(like, held.slots.clone(), &run.withheld);
        Ok(Some(At::Held(host, held.number + 1..numbers.end)))
    }

    fn list_dead_letters(&self, page: &mut Page, host: ServerName, numbers: Range<u64>) -> Result<Option<At>> {
        let letters = self.store.dead_letters(&host, numbers, ROWS)?;
        let Some(next) = letters.last().map(|last| last.number + 1) else {
            return self.dead_queue_after(page, Some(&host));
        };
        for letter in letters {
            let number = letter.id.number;
            page.add(self.queued_dead(letter), number..=number, &[]);
        }
        Ok(Some(At::Dead(host, next)))
    }
}
