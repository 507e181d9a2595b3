//! Checks promise 1: no reply, ack or commit notice leaves before what it reports is synced.
//!
//! [`Durability`] reassembles the messages that each end of a connection sends, and remembers what
//! they held. When an ack comes back, the acking server's synced store must have all that the ack
//! covers. The free functions check replies to clients, and what a server hands to relays, in the
//! same way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use tidepost_queues::{BatchReceipt, Store, Waits};
use tidepost_replicator::protocol::ConnectionId;
use tidepost_replicator::{Head, Progress, Receipt};
use tidepost_wire::{
    Ack, Announcement, Batch, Body, DeltaId, EnvelopeKind, EnvelopeOutcomes, Frame, Hash, Item, Message, Partial,
    Place, Run, ServerName, StreamRef, decode,
};

use super::promise;
use crate::base::network::other;

/// The end of a run, which is some consecutive deltas for one stream.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct RunEnd {
    stream: StreamRef,
    /// The number of deltas in the stream's history after the run.
    index: u64,
}

impl RunEnd {
    /// The end of a run that `host` has placed after `before`.
    fn of(run: &Run, host: &ServerName, before: Place) -> Self {
        Self { stream: run.stream.at(host), index: before.index + run.deltas().count() as u64 }
    }
}

/// What a message held, which its receiver must have synced before it acks the message.
enum Content {
    /// Batches of deltas for their host, each named by its last delta.
    Batches(Vec<DeltaId>),
    /// History for a follower.
    Runs(Vec<RunEnd>),
    Other,
}

/// What one end of a connection has sent.
#[derive(Default)]
struct Sent {
    /// The bytes of messages sent so far, which is the offset of the next new data frame.
    bytes: u64,
    /// The start of the message that is being sent.
    pieces: Vec<u8>,
    /// Every whole message, since a later connection may resume one of which only the start
    /// arrived.
    messages: Vec<Bytes>,
    /// The start of a message that this end said in its hello that it already has.
    partial: Option<Partial>,
    /// The messages that are not acked, each with the offset at which it ends.
    unacked: VecDeque<(u64, Content)>,
    /// The runs of each history message, by the number of the message.
    histories: Vec<Vec<RunEnd>>,
    /// The batches in each frame of outcomes, by the number of the frame.
    outcomes: Vec<Vec<DeltaId>>,
    /// The latest ack from the other end.
    acked: Ack,
}

/// What every end of every connection has sent.
#[derive(Default)]
pub(super) struct Durability {
    ends: BTreeMap<ConnectionId, Sent>,
}

impl Durability {
    /// Checks a frame against the synced store of its sender. Returns the message that it
    /// completes, if any.
    pub(super) fn sent(
        &mut self,
        name: &ServerName,
        store: &Store,
        from: ConnectionId,
        frame: &Frame,
    ) -> Option<Message> {
        if let Frame::Resume { .. } = frame {
            self.resume(from);
        }
        let sent = self.ends.entry(from).or_default();
        match frame {
            Frame::Hello(hello) => sent.partial = hello.partial,
            Frame::Data { offset, ends_message, bytes } if *offset == sent.bytes => {
                sent.bytes += bytes.len() as u64;
                sent.pieces.extend_from_slice(bytes);
                if *ends_message {
                    return Some(sent.message(name, store));
                }
            }
            Frame::Notices { message, .. } => {
                for run in &sent.histories[*message as usize] {
                    promise!(1, is_committed(store, run), "{name} sent a notice for {run:?} before its commit");
                }
            }
            Frame::Outcomes { batches, .. } => {
                let outcomes = batches.iter().map(|sealed| BatchReceipt::outcomes(sealed).unwrap());
                let ids: Vec<_> = outcomes.map(|outcomes| outcomes.lane.delta(outcomes.first)).collect();
                for id in &ids {
                    promise!(1, is_settled(store, *id), "{name} sent the outcome of {id} before its commit");
                }
                sent.outcomes.push(ids);
            }
            Frame::Forgotten { number, .. } if *number == sent.outcomes.len() as u64 => sent.outcomes.push(Vec::new()),
            Frame::Ack(ack) => self.ends.entry(other(from)).or_default().acked(name, store, *ack),
            Frame::Gossip(_, gossip) => {
                for (each, _) in gossip.announcements.iter() {
                    check_announcement(name, store, each);
                }
            }
            _ => {}
        }
        None
    }

    /// Continues a message of which the other end has the start from an earlier connection.
    fn resume(&mut self, from: ConnectionId) {
        let Partial { length, hash } = self.ends[&other(from)].partial.expect("a hello offered it");
        let earlier =
            self.ends.values().flat_map(|sent| sent.messages.iter().map(|bytes| &bytes[..]).chain([&sent.pieces[..]]));
        let start = earlier.filter_map(|bytes| bytes.get(..length as usize)).find(|start| Hash::of(start) == hash);
        let start = start.expect("it was sent before").to_vec();
        let sent = self.ends.entry(from).or_default();
        sent.bytes += length;
        sent.pieces = start;
    }
}

impl Sent {
    /// Checks and records the message that `pieces` now holds whole.
    fn message(&mut self, name: &ServerName, store: &Store) -> Message {
        let bytes = Bytes::from(std::mem::take(&mut self.pieces));
        self.messages.push(bytes.clone());
        let message = Message::from_bytes(&bytes).unwrap();
        let content = match message.clone() {
            Message::Deltas(batches) => {
                let ids: Vec<_> = batches.into_iter().map(|bytes| Batch::from_bytes(bytes).unwrap().last()).collect();
                for id in &ids {
                    promise!(1, is_stored(store, *id), "{name} sent {id} before it was in its outbound queue");
                    promise!(1, !can_be_dropped(store, *id), "{name} sent {id} before it was marked as sent");
                }
                Content::Batches(ids)
            }
            Message::Answer(_) => Content::Other,
            Message::Carried(items) => {
                for bytes in items.iter() {
                    check_item(name, store, bytes);
                }
                Content::Other
            }
            Message::History(runs) => {
                let mut ends = Vec::new();
                for applied in &runs {
                    let run = Run::from_bytes(&applied.run).unwrap();
                    let id = applied.placement.lane.delta(run.first);
                    let end = RunEnd::of(&run, name, applied.placement.before.place);
                    let is_safe = is_committed(store, &end) || is_stored(store, id) || store.staged() > 0;
                    promise!(1, is_safe, "{name} applied and sent {id} before it was in its FIFO");
                    ends.push(end);
                }
                self.histories.push(ends.clone());
                Content::Runs(ends)
            }
        };
        self.unacked.push_back((self.bytes, content));
        message
    }

    /// Checks an ack for what this end sent, against the synced store of `name`, the server that
    /// acks.
    fn acked(&mut self, name: &ServerName, store: &Store, ack: Ack) {
        while let Some((_, content)) = self.unacked.pop_front_if(|(end, _)| *end <= ack.received) {
            match content {
                Content::Batches(ids) => {
                    for id in ids.iter() {
                        promise!(1, is_stored(store, *id), "{name} acked {id} before its sync");
                    }
                }
                Content::Other => {}
                Content::Runs(runs) => {
                    let queued = in_fifo(store, &runs);
                    for run in &runs {
                        promise!(
                            1,
                            queued.contains(run) || is_committed(store, run),
                            "{name} acked {run:?} before its sync"
                        );
                    }
                }
            }
        }
        for run in self.histories[self.acked.committed as usize..ack.committed as usize].iter().flatten() {
            promise!(1, is_committed(store, run), "{name} acked the notice of {run:?} before its commit");
        }
        for id in self.outcomes[self.acked.settled as usize..ack.settled as usize].iter().flatten() {
            promise!(1, is_settled(store, *id), "{name} acked the outcome of {id} before its sync");
        }
        self.acked = ack;
    }
}

/// Checks an item that goes to a relay, if `name` signed it and is not just passing it on.
fn check_item(name: &ServerName, store: &Store, bytes: &Bytes) {
    match decode::<Item>(bytes).unwrap() {
        item if item.signer() != name => {}
        Item::Run(carried) => {
            let run = Run::from_bytes(&carried.run).unwrap();
            let end = RunEnd::of(&run, name, carried.placement.before.place);
            promise!(1, is_committed(store, &end), "{name} gave a relay {end:?} before its commit");
        }
        Item::Envelope(envelope) if envelope.header.route.kind == EnvelopeKind::Deltas => {
            let id = Batch::from_bytes(envelope.body).unwrap().last();
            promise!(
                1,
                is_stored(store, id) && !can_be_dropped(store, id),
                "{name} gave a relay {id} before it was marked as sent"
            );
        }
        Item::Envelope(envelope) if envelope.header.route.kind == EnvelopeKind::Outcomes => {
            let EnvelopeOutcomes { last, batches } = decode(&envelope.body).unwrap();
            promise!(
                1,
                batches.is_empty() || is_settled(store, last),
                "{name} gave a relay the outcome of {last} before its commit"
            );
        }
        Item::Envelope(_) => {}
    }
}

/// Requires that a host has synced every delta that its own announcement to the mesh says it has
/// taken.
fn check_announcement(name: &ServerName, store: &Store, announcement: &Announcement) {
    if announcement.author == *name
        && let Ok(Body::PairStatus(_, status)) = announcement.body()
    {
        for id in status.taken.values().filter_map(|taken| taken.last) {
            let is_admitted = store.lane(id.lane).unwrap().is_some_and(|lane| lane.admitted >= id.number);
            promise!(1, is_admitted, "{name} said that it had taken {id} before its sync");
        }
    }
}

/// Requires that a server has synced the delta, or the outcome, that its receipt reports.
pub(super) fn check_receipt(name: &ServerName, store: &Store, Receipt { id, progress, .. }: &Receipt) {
    let holds = if let Progress::Settled(_) = progress {
        super::outcomes::outcome(store, *id).is_some()
    } else {
        is_stored(store, *id)
    };
    promise!(1, holds, "{name} answered {progress:?} for {id} before its sync");
}

/// Requires that a server has synced all of a stream that it shows to its readers.
pub(super) fn check_head(name: &ServerName, store: &Store, head: &Head) {
    let end = RunEnd { stream: head.stream.clone(), index: head.state.mark.place.index };
    promise!(1, is_committed(store, &end), "{name} showed its readers {end:?} before its commit");
}

/// Whether the store has a receipt for the delta's batch, which is written with the batch.
fn is_stored(store: &Store, id: DeltaId) -> bool {
    !store.batch_receipts_from(id, 1).unwrap().is_empty()
}

/// Whether the store has the outcome of the delta's batch.
pub(super) fn is_settled(store: &Store, id: DeltaId) -> bool {
    matches!(store.batch_receipts_from(id, 1).unwrap().pop(), Some((_, BatchReceipt::Settled(_))))
}

/// Whether an operator could still drop the batch, because its origin has not marked it as sent.
fn can_be_dropped(store: &Store, last: DeltaId) -> bool {
    let Some(BatchReceipt::Waiting { waits: Waits::Sent(end), .. }) = store.batch_receipt(last).unwrap() else {
        return false;
    };
    store.outboxes().unwrap().iter().any(|(host, cursors)| {
        store.sent_batch_ending(host, end).is_ok_and(|batch| batch.last == last && !cursors.may_have_sent(&batch))
    })
}

/// Whether the store has the stream through this run, or has marked the stream as broken.
fn is_committed(store: &Store, RunEnd { stream, index }: &RunEnd) -> bool {
    store.stream_state(stream).unwrap().mark.place.index >= *index || store.broken(stream).unwrap().is_some()
}

/// The runs in a follower's inbound FIFO from the host of these runs.
fn in_fifo(store: &Store, runs: &[RunEnd]) -> BTreeSet<RunEnd> {
    let fifo = runs.first().map(|end| store.inbound_runs(&end.stream.host, 0, usize::MAX).unwrap());
    fifo.into_iter()
        .flatten()
        .map(|inbound| RunEnd { index: inbound.run.after.place.index, stream: inbound.run.stream })
        .collect()
}
