//! Checks promise 1 of "Guarantees" in `docs/concepts.md`: no reply, ack or commit notice leaves a
//! server before what it reports is synced. A violation panics. Every `store` here is a read-only
//! view of what a power cut would leave.
//!
//! A delta is one write. Its origin, the server that accepted it, numbers it in a lane (a sequence
//! of deltas for one host) and sends it in a batch. The host is the server that orders the stream.
//! It queues the batch in its FIFO (its inbound queue on disk), and sends runs (consecutive deltas
//! for one stream) to followers, which have FIFOs too. A commit notice follows once the host has
//! committed the runs.
//!
//! [`Durability`] reassembles the messages that each end of a connection sends, and remembers their
//! contents. When an ack comes back, the acking server's store must have all that the ack covers.
//! The free functions check replies to clients, and what a server gives to relays (servers that
//! store and forward for others), in the same way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use tidepost_queues::{BatchReceipt, QueuedAt, Store};
use tidepost_replicator::protocol::ConnectionId;
use tidepost_replicator::{Head, Progress, Receipt};
use tidepost_wire::{
    Ack, Announcement, AnnouncementBody, Batch, DeltaId, EnvelopeKind, EnvelopeOutcomes, Frame,
    Hash, Item, Message, PartialMessage, Place, Run, ServerName, StreamRef, decode,
};

use super::promise;
use crate::base::network::other;

/// The point in a stream's history at which a run ends.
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
    /// Relayed items or an answer to a recovering server. Their acks are not checked.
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
    partial: Option<PartialMessage>,
    /// The messages that are not acked, each with the offset at which it ends.
    unacked: VecDeque<(u64, Content)>,
    /// The runs of each history message, by the number of the message.
    histories: Vec<Vec<RunEnd>>,
    /// The first delta of each batch in each frame of outcomes, by the number of the frame. An
    /// outcome is the host's decision on a delta: committed, duplicate or rejected.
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
    /// Records a frame that the server `name` sends from the connection end `from`, and panics if
    /// the frame claims more than `store` has. Returns the message that the frame completes, if
    /// any.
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
            // A data frame at any other offset is a resend of bytes that are recorded already.
            Frame::Data { offset, ends_message, bytes } if *offset == sent.bytes => {
                sent.bytes += bytes.len() as u64;
                sent.pieces.extend_from_slice(bytes);
                if *ends_message {
                    return Some(sent.finish_message(name, store));
                }
            }
            Frame::Notices { message, .. } => {
                for run in &sent.histories[*message as usize] {
                    promise!(
                        1,
                        is_committed(store, run),
                        "{name} sent a notice for {run:?} before its commit"
                    );
                }
            }
            Frame::Outcomes { batches, .. } => {
                let outcomes = batches.iter().map(|sealed| BatchReceipt::outcomes(sealed).unwrap());
                let ids: Vec<_> =
                    outcomes.map(|outcomes| outcomes.lane.delta(outcomes.first)).collect();
                for id in &ids {
                    promise!(
                        1,
                        is_settled(store, *id),
                        "{name} sent the outcome of {id} before its commit"
                    );
                }
                sent.outcomes.push(ids);
            }
            // The host has lost some outcomes. This frame replaces the frame of outcomes with its
            // number, so the acks count it, but it reports nothing that must be on disk.
            Frame::OutcomesLost { number, .. } if *number == sent.outcomes.len() as u64 => {
                sent.outcomes.push(Vec::new())
            }
            Frame::Ack(ack) => {
                self.ends.entry(other(from)).or_default().check_ack(name, store, *ack)
            }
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
        let PartialMessage { length, hash } =
            self.ends[&other(from)].partial.expect("a hello offered it");
        let earlier = self.ends.values().flat_map(|sent| {
            sent.messages.iter().map(|bytes| &bytes[..]).chain([&sent.pieces[..]])
        });
        let start = earlier
            .filter_map(|bytes| bytes.get(..length as usize))
            .find(|start| Hash::of(start) == hash);
        let start = start.expect("it was sent before").to_vec();
        let sent = self.ends.entry(from).or_default();
        sent.bytes += length;
        sent.pieces = start;
    }
}

impl Sent {
    /// Empties `pieces`, which now holds a whole message, checks the message against the store of
    /// its sender `name`, and records it as not acked.
    fn finish_message(&mut self, name: &ServerName, store: &Store) -> Message {
        let bytes = Bytes::from(std::mem::take(&mut self.pieces));
        self.messages.push(bytes.clone());
        let message = Message::from_bytes(&bytes).unwrap();
        let content = match message.clone() {
            Message::Deltas(batches) => {
                let ids: Vec<_> = batches
                    .into_iter()
                    .map(|bytes| Batch::from_bytes(bytes).unwrap().last())
                    .collect();
                for id in &ids {
                    promise!(
                        1,
                        is_stored(store, *id),
                        "{name} sent {id} before it was in its outbound queue"
                    );
                    promise!(
                        1,
                        !can_be_dropped(store, *id),
                        "{name} sent {id} before it was marked as sent"
                    );
                }
                Content::Batches(ids)
            }
            Message::Answer(_) => Content::Other,
            // These are signed items on their way to or from a relay.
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
                    // A host may send a run before it commits it, if a crash would leave the deltas
                    // on its disk to be applied again. After a loss of data, the batches that
                    // origins give back wait in a staging table and not in the FIFO. They have no
                    // `BatchReceipt` until they commit, so the check is waived while any batch is
                    // staged.
                    let is_safe = is_committed(store, &end)
                        || is_stored(store, id)
                        || store.staged_count() > 0;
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

    /// Checks an ack for what this end sent against the store of `name`, the server that acks. Then
    /// the ack is the latest, and the messages that it covers are forgotten.
    fn check_ack(&mut self, name: &ServerName, store: &Store, ack: Ack) {
        while let Some((_, content)) = self.unacked.pop_front_if(|(end, _)| *end <= ack.received) {
            match content {
                Content::Batches(ids) => {
                    for id in ids.iter() {
                        // A restored origin may send deltas that it had given up, and that the
                        // host's lane has passed. It is then told that their outcomes are unknown.
                        let is_synced = is_stored(store, *id) || is_admitted(store, *id);
                        promise!(1, is_synced, "{name} acked {id} before its sync");
                    }
                }
                Content::Other => {}
                Content::Runs(runs) => {
                    let queued = in_fifo(store, &runs);
                    for run in &runs {
                        promise!(
                            1,
                            queued.contains(run)
                                || is_committed(store, run)
                                || is_skipped(store, run),
                            "{name} acked {run:?} before its sync"
                        );
                    }
                }
            }
        }
        for run in
            self.histories[self.acked.committed as usize..ack.committed as usize].iter().flatten()
        {
            promise!(
                1,
                is_committed(store, run) || is_skipped(store, run),
                "{name} acked the notice of {run:?} before its commit"
            );
        }
        for id in self.outcomes[self.acked.settled as usize..ack.settled as usize].iter().flatten()
        {
            promise!(1, is_settled(store, *id), "{name} acked the outcome of {id} before its sync");
        }
        self.acked = ack;
    }
}

/// Checks an item that goes to a relay, if `name` signed it and is not just passing it on. An item
/// is a committed run, or an envelope with a message for one other server.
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
            // `batches` is empty if the host has lost the outcomes, and then it claims nothing.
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

/// Requires that a host has synced every delta that it says it has admitted to its FIFO. It says so
/// in an announcement, a signed statement that reaches origins by gossip through relays.
fn check_announcement(name: &ServerName, store: &Store, announcement: &Announcement) {
    if announcement.author == *name
        && let Ok(AnnouncementBody::PairStatus(_, status)) = announcement.body()
    {
        for id in status.admitted.values().filter_map(|taken| taken.last) {
            promise!(
                1,
                is_admitted(store, id),
                "{name} said that it had admitted {id} before its sync"
            );
        }
    }
}

/// Requires that a server has synced the delta, or the outcome, that it reports to a client. The
/// `Receipt` is that reply, and is not the stored row that is called a `BatchReceipt`.
pub(super) fn check_receipt(
    name: &ServerName,
    store: &Store,
    Receipt { id, progress, .. }: &Receipt,
) {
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

/// Whether the store has the delta's batch, or has had it.
///
/// Origin and host each write a `BatchReceipt` row in the transaction that queues a batch, keyed by
/// the batch's last delta. The query finds the lane's first row at or after `id`. A lane's batches
/// are queued in order, so any such row shows that this delta's batch was queued too.
fn is_stored(store: &Store, id: DeltaId) -> bool {
    !store.batch_receipts_from(id, 1).unwrap().is_empty()
}

/// Whether the host's mark for the delta's lane has reached it.
fn is_admitted(store: &Store, id: DeltaId) -> bool {
    store.lane(id.lane).unwrap().is_some_and(|lane| lane.admitted >= id.number)
}

/// Whether the store has the outcome of the delta's batch.
pub(super) fn is_settled(store: &Store, id: DeltaId) -> bool {
    matches!(
        store.batch_receipts_from(id, 1).unwrap().pop(),
        Some((_, BatchReceipt::Settled(_) | BatchReceipt::Folded(_)))
    )
}

/// Whether an operator could still drop the batch that ends with `last`, because its origin has not
/// marked it as sent. Such a batch must not leave, or a dropped delta could commit.
fn can_be_dropped(store: &Store, last: DeltaId) -> bool {
    let Some(BatchReceipt::Waiting { queued_at: QueuedAt::Sent(end), .. }) =
        store.batch_receipt(last).unwrap()
    else {
        return false;
    };
    store.outboxes().unwrap().iter().any(|(host, cursors)| {
        store
            .sent_batch_ending(host, end)
            .is_ok_and(|batch| batch.last == last && !cursors.may_have_sent(&batch))
    })
}

/// Whether the store has the stream through this run, or has marked the stream as broken.
///
/// A broken stream takes no more history, as when two servers hold different histories of it. A
/// follower sets the runs of such a stream aside and still acks them, so they never commit.
fn is_committed(store: &Store, RunEnd { stream, index }: &RunEnd) -> bool {
    store.stream_state(stream).unwrap().mark.place.index >= *index
        || store.broken(stream).unwrap().is_some()
}

/// Whether this run lies in a gap before a queued run that has its notice, and so is sure to commit.
/// The follower will then never store this one.
fn is_skipped(store: &Store, RunEnd { stream, index }: &RunEnd) -> bool {
    let fifo = store.inbound_runs(&stream.host, 0, usize::MAX).unwrap();
    fifo.iter()
        .find(|queued| queued.run.stream == *stream && queued.run.after.place.index >= *index)
        .is_some_and(|next| {
            next.start.is_some()
                && next.notice.is_some()
                && next.run.placement.before.place.index >= *index
        })
}

/// The runs in a follower's inbound FIFO from the host of these runs.
fn in_fifo(store: &Store, runs: &[RunEnd]) -> BTreeSet<RunEnd> {
    let fifo = runs.first().map(|end| store.inbound_runs(&end.stream.host, 0, usize::MAX).unwrap());
    fifo.into_iter()
        .flatten()
        .map(|inbound| RunEnd { index: inbound.run.after.place.index, stream: inbound.run.stream })
        .collect()
}
