//! Listing the writes (*deltas*) in every queue, one bounded page at a time. This file only reads.
//!
//! A listing starts with the *host's FIFO*, the inbound queue for the streams that this server
//! orders. Then, for each present or former peer, it goes through the *sent log* of deltas for that
//! peer's streams, and the *follower's FIFO* of uncommitted history from that peer, which holds
//! *runs* of consecutive deltas. Last come the *dead letters*, accepted deltas that did not commit.
//!
//! The queues move between pages, so the caller holds a [`QueueCursor`] and no snapshot. The end of
//! each queue is fixed by the time that the listing reaches it, so a listing ends even while deltas
//! keep arriving.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_queues::{
    BatchReceipt, DeadLetter, InboundRun, OutboxCursors, Result, SentBatch, SteadyTime, Store,
};
use tidepost_wire::{DeltaId, LaneId, ServerName};

use crate::api::{Queue, QueuedDelta, Selection};
use crate::server::core::base::Env;
use crate::server::core::peer::Peers;

/// A page ends once the rows looked at and the deltas listed add up to this. So a page may be
/// empty and still not be the last.
const PAGE_BUDGET: usize = 8192;
/// The most rows that are fetched in one read of the store.
const ROWS_PER_READ: usize = 256;

/// The point from which a listing of the queues continues.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCursor {
    at: Section,
    /// The number of the first dead letter that was made after the listing began.
    dead_end: u64,
}

/// The queue that a listing has reached, and what is left of it. Cursors are serialised for
/// clients, so the variants' order and serialised names must stay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum Section {
    /// These entries of the host's FIFO.
    HostFifo(Range<u64>),
    /// These offsets, counted in deltas, of the sent log to a host.
    Sent(ServerName, Range<u64>),
    /// These runs of the follower's FIFO from a host.
    #[serde(rename = "Held")]
    FollowerFifo(ServerName, Range<u64>),
    /// The dead letters for a host, from this number on.
    Dead(ServerName, u64),
}

/// Lists the selected deltas from `cursor` on, or from the start. Also gives the cursor for the
/// next page, if there may be one.
pub(crate) fn list_queue_page(
    store: &Store,
    env: &Env,
    peers: &Peers,
    selection: &Selection,
    cursor: Option<QueueCursor>,
) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>)> {
    // A delta that had `min_age` at the time `as_of` is older by now.
    let since = selection.as_of.map_or(Duration::ZERO, |then| env.clock.since_wall_time(then));
    let selection =
        &Selection { min_age: selection.min_age.saturating_add(since), ..selection.clone() };
    let QueueCursor { at, dead_end } = cursor.unwrap_or_else(|| QueueCursor {
        at: Section::HostFifo(store.host_fifo()),
        dead_end: store.dead_letters_made(),
    });

    let mut page = Page { store, env, peers, selection, deltas: Vec::new(), rows: 0 };
    let mut next = Some(at);
    while let Some(section) = next.take_if(|_| !page.is_full()) {
        next = match section {
            Section::HostFifo(numbers) => page.list_host_entry(numbers)?,
            Section::Sent(host, offsets) => Some(page.list_sent_batches(host, offsets)?),
            Section::FollowerFifo(host, numbers) => page.list_inbound_run(host, numbers)?,
            Section::Dead(host, first) => {
                page.list_dead_letters(host, first..dead_end.min(selection.dead_made.end))?
            }
        };
    }
    Ok((page.deltas, next.map(|at| QueueCursor { at, dead_end })))
}

/// A dead letter as a listing shows it at `now`.
pub(super) fn describe_dead_letter(letter: DeadLetter, now: SteadyTime) -> QueuedDelta {
    let DeadLetter { id, stream, cause, time, .. } = letter;
    let peer = stream.host.clone();
    QueuedDelta { id, peer, stream, queue: Queue::Dead, age: now.since(time), cause: Some(cause) }
}

/// The delta `id` of a run in a follower's FIFO, as a listing shows it at `now`.
pub(super) fn describe_inbound(inbound: &InboundRun, id: DeltaId, now: SteadyTime) -> QueuedDelta {
    let stream = inbound.run.stream.clone();
    let peer = stream.host.clone();
    QueuedDelta {
        id,
        peer,
        stream,
        queue: Queue::Inbound,
        age: now.since(inbound.arrived),
        cause: None,
    }
}

/// The queue of a batch that has no outcomes yet, which depends on whether its host has acked it.
pub(super) fn queue_of_sent(batch: &SentBatch, cursors: &OutboxCursors) -> Queue {
    if batch.end.deltas <= cursors.acked.deltas { Queue::Unsettled } else { Queue::Outbound }
}

/// What all the deltas of one listed batch have in common.
struct ListedBatch<'a> {
    lane: LaneId,
    /// The batch's receipt, which names the stream of each delta and says which were dropped.
    receipt: Option<BatchReceipt>,
    /// The server that the batch came from or is going to.
    peer: &'a ServerName,
    /// The host of the batch's streams.
    host: &'a ServerName,
    queue: Queue,
}

/// A page that is being filled. Each `list_` method adds a little of one section, and gives the
/// section to continue with, or `None` at the end of the listing.
struct Page<'a> {
    store: &'a Store,
    env: &'a Env,
    peers: &'a Peers,
    selection: &'a Selection,
    deltas: Vec<QueuedDelta>,
    /// The number of rows that have been looked at, whether or not they were selected.
    rows: usize,
}

impl Page<'_> {
    fn is_full(&self) -> bool {
        self.rows + self.deltas.len() >= PAGE_BUDGET
    }

    fn wants(&self, queue: Queue) -> bool {
        self.selection.queues.contains(&queue)
    }

    /// Adds deltas that differ from `template` only in their numbers, if the selection has them.
    /// `except` must be sorted.
    fn add(&mut self, template: QueuedDelta, numbers: RangeInclusive<u64>, except: &[u64]) {
        self.rows += 1;
        if !self.selection.has(&template) {
            return;
        }
        for number in numbers.filter(|number| except.binary_search(number).is_err()) {
            self.deltas
                .push(QueuedDelta { id: template.id.lane.delta(number), ..template.clone() });
        }
    }

    /// Adds a batch's deltas. `times` gives ranges of their numbers, and when each was queued.
    fn add_batch(
        &mut self,
        batch: ListedBatch<'_>,
        times: impl IntoIterator<Item = (RangeInclusive<u64>, SteadyTime)>,
    ) {
        let Some(BatchReceipt::Waiting { spans, .. }) = batch.receipt else { return };
        for (numbers, time) in times {
            let (from, through) = numbers.into_inner();
            let later = &spans[spans.partition_point(|span| span.last < from)..];
            for span in later.iter().take_while(|span| span.first <= through) {
                let template = QueuedDelta {
                    id: batch.lane.delta(span.first),
                    peer: batch.peer.clone(),
                    stream: span.stream.at(batch.host),
                    queue: batch.queue,
                    age: self.env.steady().since(time),
                    cause: None,
                };
                self.add(template, span.first.max(from)..=span.last.min(through), &span.dropped);
            }
        }
    }

    /// The sent log of the next selected peer or former peer, or else the first dead letters.
    fn next_peer(&self, after: Option<&ServerName>) -> Result<Option<Section>> {
        let names = self.peers.present.keys().chain(self.peers.former.keys());
        match names.filter(|name| Some(*name) > after && self.selection.has_peer(name)).min() {
            Some(name) => Ok(Some(Section::Sent(
                name.clone(),
                0..self.store.outbox_cursors(name)?.end.deltas,
            ))),
            None => self.next_dead_queue(None),
        }
    }

    /// The dead letters of the next selected host.
    fn next_dead_queue(&self, after: Option<&ServerName>) -> Result<Option<Section>> {
        let selection = self.selection;
        let hosts = self.store.dead_queues()?.into_iter().map(|queue| queue.host);
        let next = hosts.filter(|host| Some(host) > after && selection.has_peer(host)).min();
        let Some(host) = next.filter(|_| self.wants(Queue::Dead)) else { return Ok(None) };
        let unreported =
            if selection.only_unreported { self.store.first_unreported_letter(&host)? } else { 0 };
        Ok(Some(Section::Dead(host, selection.dead_made.start.max(unreported))))
    }

    fn list_host_entry(&mut self, numbers: Range<u64>) -> Result<Option<Section>> {
        let fifo = self.store.host_fifo();
        let number = numbers.start.max(fifo.start);
        if number >= numbers.end.min(fifo.end) || !self.wants(Queue::Inbound) {
            return self.next_peer(None);
        }
        let entry = self.store.host_entry(number)?;
        let batch = ListedBatch {
            lane: entry.last.lane,
            receipt: self.store.batch_receipt(entry.last)?,
            peer: &entry.origin,
            host: self.env.name(),
            queue: Queue::Inbound,
        };
        self.add_batch(batch, [(0..=u64::MAX, entry.arrived)]);
        Ok(Some(Section::HostFifo(number + 1..numbers.end)))
    }

    fn list_sent_batches(&mut self, host: ServerName, offsets: Range<u64>) -> Result<Section> {
        let store = self.store;
        let cursors = store.outbox_cursors(&host)?;
        let start = if self.wants(Queue::Unsettled) { cursors.settled } else { cursors.acked };
        let end = if self.wants(Queue::Outbound) { cursors.end } else { cursors.acked };
        let mut offsets = offsets.start.max(start.deltas)..offsets.end.min(end.deltas);
        if offsets.is_empty() {
            let end = self.peers.get(&host).map_or(0, |peer| peer.queues.inbound.end());
            return Ok(Section::FollowerFifo(host, 0..end));
        }
        let first = store.sent_batch_after(&host, offsets.start)?;
        let lane = first.last.lane;
        // Large batches fill a page by themselves, and the rows after them would be read in vain.
        let rows = ROWS_PER_READ.min(PAGE_BUDGET / first.deltas as usize);
        let rest = store.sent_batches(&host, first.end.deltas, offsets.end, rows)?;
        let mut receipts: BTreeMap<_, _> =
            store.batch_receipts_from(first.last, rows + 1)?.into_iter().collect();
        for sent in [first].iter().chain(&rest) {
            // The receipts that were fetched are those of one lane, the deltas from one start of
            // this server.
            if self.is_full() || sent.last.lane != lane {
                break;
            }
            // Batches may have been merged since the last page, so this one may reach beyond the
            // offsets at either end.
            let from = sent.last.number + 1 - (sent.end.deltas - offsets.start);
            let through = sent.last.number - sent.end.deltas.saturating_sub(offsets.end);
            let times = sent.accepted_ranges().map(|(numbers, time)| {
                (from.max(*numbers.start())..=through.min(*numbers.end()), time)
            });
            let receipt = receipts.remove(&sent.last.number);
            let queue = queue_of_sent(sent, &cursors);
            self.add_batch(ListedBatch { lane, receipt, peer: &host, host: &host, queue }, times);
            offsets.start = sent.end.deltas;
        }
        Ok(Section::Sent(host, offsets))
    }

    fn list_inbound_run(
        &mut self,
        host: ServerName,
        numbers: Range<u64>,
    ) -> Result<Option<Section>> {
        let next = self
            .peers
            .get(&host)
            .and_then(|peer| peer.queues.inbound.runs_from(numbers.start).next());
        let Some(inbound) =
            next.filter(|inbound| inbound.number < numbers.end && self.wants(Queue::Inbound))
        else {
            return self.next_peer(Some(&host));
        };
        let template =
            describe_inbound(inbound, inbound.run.placement.lane.delta(0), self.env.steady());
        self.add(template, inbound.slots.clone(), &inbound.run.withheld);
        Ok(Some(Section::FollowerFifo(host, inbound.number + 1..numbers.end)))
    }

    fn list_dead_letters(
        &mut self,
        host: ServerName,
        numbers: Range<u64>,
    ) -> Result<Option<Section>> {
        let letters = self.store.dead_letters(&host, numbers, ROWS_PER_READ)?;
        let Some(next) = letters.last().map(|last| last.number + 1) else {
            return self.next_dead_queue(Some(&host));
        };
        for letter in letters {
            let number = letter.id.number;
            self.add(describe_dead_letter(letter, self.env.steady()), number..=number, &[]);
        }
        Ok(Some(Section::Dead(host, next)))
    }
}
