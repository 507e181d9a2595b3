//! Promise 1: no reply, ack or notice leaves before what it vouches for is on disk.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use tidepost_queues::{BatchReceipt, Store, Waits};
use tidepost_replicator::protocol::ConnectionId;
use tidepost_replicator::{Head, Progress, Receipt};
use tidepost_wire::{
    Ack, Announcement, Batch, Body, DeltaId, EnvelopeKind, EnvelopeOutcomes, Frame, Hash, Item, Message, Partial, Run,
    ServerName, StreamRef, decode,
};

use super::promise;
use crate::base::network::other;

/// A stream, and the index that a run brings it to.
type BranchPosition = (StreamRef, u64);

enum Content {
    Batches(Vec<DeltaId>),
    Runs(Vec<BranchPosition>),
    Other,
}

/// What one end of a connection has sent.
#[derive(Default)]
struct Sent {
    bytes: u64,
    pieces: Vec<u8>,
    /// Its whole messages, of which the other end may have got only the start.
    messages: Vec<Bytes>,
    /// From its hello.
    partial: Option<Partial>,
    /// Each with the offset at which it ends.
    unacked: VecDeque<(u64, Content)>,
    /// By number: the history messages, and the batches in each frame of outcomes.
    histories: Vec<Vec<BranchPosition>>,
    outcomes: Vec<Vec<DeltaId>>,
    acked: Ack,
}

#[derive(Default)]
pub(super) struct Durability {
    ends: BTreeMap<ConnectionId, Sent>,
}

impl Durability {
    pub(super) fn sent(
        &mut self,
        name: &ServerName,
        store: &Store,
        from: ConnectionId,
        frame: &Frame,
    ) -> Option<Message> {
        if let Frame::Resume { .. } = frame {
            let Partial { length, hash } = self.ends[&other(from)].partial.expect("a hello offered it");
            let earlier = self
                .ends
                .values()
                .flat_map(|sent| sent.messages.iter().map(|bytes| &bytes[..]).chain([&sent.pieces[..]]));
            let start = earlier.filter_map(|bytes| bytes.get(..length as usize)).find(|start| Hash::of(start) == hash);
            let (start, sent) = (start.expect("it was sent before").to_vec(), self.ends.entry(from).or_default());
            (sent.bytes, sent.pieces) = (sent.bytes + length, start);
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
                gossip.announcements.iter().for_each(|(each, _)| announcement(name, store, each))
            }
            _ => {}
        }
        None
    }
}

impl Sent {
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
                items.iter().for_each(|bytes| item(name, store, bytes));
                Content::Other
            }
            Message::History(runs) => {
                let reaches = runs.iter().map(|applied| {
                    let (run, placement) = (Run::from_bytes(&applied.run).unwrap(), &applied.placement);
                    let id = placement.lane.delta(run.first);
                    let reach = (run.stream.at(name), placement.before.place.index + run.deltas().count() as u64);
                    let is_safe = is_committed(store, &reach) || is_stored(store, id) || store.staged() > 0;
                    promise!(1, is_safe, "{name} applied and sent {id} before it was in its FIFO");
                    reach
                });
                self.histories.push(reaches.collect());
                Content::Runs(self.histories[self.histories.len() - 1].clone())
            }
        };
        self.unacked.push_back((self.bytes, content));
        message
    }

    /// `name`, whose store this is, acks what this end sent.
    fn acked(&mut self, name: &ServerName, store: &Store, ack: Ack) {
        while let Some((_, content)) = self.unacked.pop_front_if(|(end, _)| *end <= ack.received) {
            match content {
                Content::Batches(ids) => {
                    ids.iter().for_each(|id| promise!(1, is_stored(store, *id), "{name} acked {id} before its sync"));
                }
                Content::Other => {}
                Content::Runs(runs) => {
                    let held = held(store, &runs);
                    for run in &runs {
                        promise!(
                            1,
                            held.contains(run) || is_committed(store, run),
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

/// One that `name` has signed itself.
fn item(name: &ServerName, store: &Store, bytes: &Bytes) {
    match decode::<Item>(bytes).unwrap() {
        item if item.signer() != name => {}
        Item::Run(carried) => {
            let run = Run::from_bytes(&carried.run).unwrap();
            let reach = (run.stream.at(name), carried.placement.before.place.index + run.deltas().count() as u64);
            promise!(1, is_committed(store, &reach), "{name} gave a relay {reach:?} before its commit");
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

/// What a host says that it has taken, it has.
fn announcement(name: &ServerName, store: &Store, announcement: &Announcement) {
    if let (true, Ok(Body::PairStatus(_, standing))) = (announcement.author == *name, announcement.body()) {
        for id in standing.taken.values().filter_map(|taken| taken.last) {
            let is_admitted = store.lane(id.lane).unwrap().is_some_and(|lane| lane.admitted >= id.number);
            promise!(1, is_admitted, "{name} said that it had taken {id} before its sync");
        }
    }
}

pub(super) fn receipt(name: &ServerName, store: &Store, Receipt { id, progress, .. }: &Receipt) {
    let holds = if let Progress::Settled(_) = progress {
        super::outcomes::outcome(store, *id).is_some()
    } else {
        is_stored(store, *id)
    };
    promise!(1, holds, "{name} answered {progress:?} for {id} before its sync");
}

pub(super) fn head(name: &ServerName, store: &Store, head: &Head) {
    let reach = (head.stream.clone(), head.state.mark.place.index);
    promise!(1, is_committed(store, &reach), "{name} showed its readers {reach:?} before its commit");
}

fn is_stored(store: &Store, id: DeltaId) -> bool {
    !store.batch_receipts_from(id, 1).unwrap().is_empty()
}

pub(super) fn is_settled(store: &Store, id: DeltaId) -> bool {
    matches!(store.batch_receipts_from(id, 1).unwrap().pop(), Some((_, BatchReceipt::Settled(_))))
}

fn can_be_dropped(store: &Store, last: DeltaId) -> bool {
    let Some(BatchReceipt::Waiting { waits: Waits::Sent(end), .. }) = store.batch_receipt(last).unwrap() else {
        return false;
    };
    store.outboxes().unwrap().iter().any(|(host, cursors)| {
        store.sent_batch_ending(host, end).is_ok_and(|batch| batch.last == last && !cursors.may_have_sent(&batch))
    })
}

fn is_committed(store: &Store, (stream, index): &BranchPosition) -> bool {
    store.stream_state(stream).unwrap().mark.place.index >= *index || store.broken(stream).unwrap().is_some()
}

/// What is in the FIFO from the host of these runs.
fn held(store: &Store, runs: &[BranchPosition]) -> BTreeSet<BranchPosition> {
    let fifo = runs.first().map(|(stream, _)| store.inbound_runs(&stream.host, 0, usize::MAX).unwrap());
    fifo.into_iter().flatten().map(|held| (held.run.stream, held.run.after.place.index)).collect()
}
