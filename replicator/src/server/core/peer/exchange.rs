//! The traffic on a connection once the peer has said hello: each frame to the part that it is for.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{HostTables, OriginTables, Result, SteadyTime, Store, Tally};
use tidepost_wire::{Ack, Batch, Frame, Gossip, Grants, Hello, Message, Pattern, Position, ProofVerifier, decode};

use super::flush::Flushes;
use super::queues::Queues;
use crate::server::core::base::{AckMarks, ConnectionId, Effect, Effects, Env, Milestone, PeerError, Synced};
use crate::server::core::follower::{CommitNotices, HistoryReceiver, MarkPages};
use crate::server::core::host::{
    BatchSource, HistorySender, HostFifo, MarksPage, OutcomeSender, accept_lane_offers, admit, note_read,
};
use crate::server::core::link::{Receiver, SHARE, Sender};
use crate::server::core::origin::{DeltaSender, OfferedLane, SendPosition, Waiters};
use crate::server::core::recovery::{Dialogue, Repair};

/// A peer cannot ask for heartbeats more often than this.
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// Messages of items that are made ahead of the window.
const LOADS: usize = 4;
/// A welcome that takes longer than this is being held back.
const WELCOME_TIME: Duration = Duration::from_secs(3);

/// What all peers share.
pub(crate) struct Shared {
    pub(crate) fifo: HostFifo,
    pub(crate) waiters: Waiters,
}

/// What a connection has brought for the mesh.
pub(crate) enum Arrival {
    Gossip(u64, Box<Gossip>),
    GossipAck(u64),
    Items(Vec<Bytes>),
}

/// The kinds of message take turns on a connection.
#[derive(Clone, Copy)]
enum Turn {
    Deltas,
    History,
    Items,
}

impl Turn {
    const KINDS: usize = 3;

    fn next(self) -> Self {
        match self {
            Self::Deltas => Self::History,
            Self::History => Self::Items,
            Self::Items => Self::Deltas,
        }
    }
}

pub(crate) struct Exchange {
    connection: ConnectionId,
    hello: Hello,
    began: Duration,
    words: ProofVerifier,
    /// False until our hello and welcome have left.
    open: bool,
    heartbeat: Duration,
    acked_at: Duration,
    /// A message of deltas carries the point in the sent log at which it ends.
    sender: Sender<Option<Tally>>,
    receiver: Receiver,
    delta_sender: DeltaSender,
    turn: Turn,
    /// Messages of items that may be sent, and the number of those and of others that wait for the disk.
    loads: VecDeque<Vec<Bytes>>,
    expected_loads: usize,
    /// Whether the peer is our relay and has not yet confirmed any tidings. We announce nothing until it has, so that
    /// a new relay does not take itself for drained before it knows that it is one.
    awaits_relay: bool,
    /// `None` until this server has compared with the peer if it must, and is not recovering.
    hosting: Option<Hosting>,
    history_receiver: HistoryReceiver,
    mark_pages: MarkPages,
    dialogue: Dialogue,
    flushes: Flushes,
}

/// This server's part as the host of the peer's deltas and copies.
struct Hosting {
    outcome_sender: OutcomeSender,
    history_sender: HistorySender,
}

impl Exchange {
    pub(crate) fn new(
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
        connection: ConnectionId,
        offers: Vec<OfferedLane>,
        hello: Hello,
    ) -> Result<Self, PeerError> {
        let Queues { peer, settings, inbound, partial, deltas_were_cut, .. } = queues;
        let mut exchange = Self {
            connection,
            words: env.keys.verifier(peer),
            open: false,
            heartbeat: (settings.link.dead_after.min(Duration::from_millis(hello.dead_after_ms)) / 4)
                .max(SHORTEST_HEARTBEAT),
            acked_at: env.elapsed(),
            sender: Sender::new(env.elapsed(), connection, peer.clone(), settings.link, hello.partial),
            receiver: Receiver::new(std::mem::take(partial)),
            delta_sender: DeltaSender::new(offers),
            turn: if *deltas_were_cut { Turn::Deltas } else { Turn::History },
            loads: VecDeque::new(),
            expected_loads: 0,
            awaits_relay: settings.relay,
            hosting: None,
            dialogue: Dialogue::new(store, env, connection, &hello)?,
            history_receiver: HistoryReceiver::new(&mut store.follower(), inbound, &hello, &settings.follow)?,
            mark_pages: MarkPages::default(),
            flushes: Flushes::default(),
            began: env.elapsed(),
            hello,
        };
        // Before any history, whose authors may have had those keys.
        env.lineages
            .clone()
            .into_iter()
            .for_each(|lineage| out.after_sync(store, Effect::Send(connection, Frame::Lineage(lineage))));
        exchange.begin_hosting(&mut store.host(), env, out, queues)?;
        out.after_sync(store, Effect::Reached(Milestone::Opened(connection)));
        Ok(exchange)
    }

    fn begin_hosting(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<(), PeerError> {
        if self.hosting.is_none() && tables.is_ordering() && tables.staged_count() == 0 && !self.dialogue.is_comparing() {
            let held = accept_lane_offers(tables, env, out, &queues.peer, &self.hello.lanes)?;
            let history_sender =
                HistorySender::new(tables, env, self.connection, &self.hello, &queues.settings, &mut queues.lag)?;
            self.hosting =
                Some(Hosting { outcome_sender: OutcomeSender::new(tables, &self.hello.lanes, &held), history_sender });
            out.after_sync(tables, Effect::Send(self.connection, Frame::Welcome { admitted: held }));
        }
        Ok(())
    }

    /// Any frame may come twice, and the second changes nothing.
    pub(crate) fn frame(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        queues: &mut Queues,
        frame: Frame,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<(), PeerError> {
        match frame {
            Frame::Welcome { admitted } => {
                self.delta_sender.welcomed(&mut store.origin(), env, &mut queues.outbox, &admitted)?
            }
            // These are about the connection itself, and are dealt with before they get here.
            Frame::Hello(_) | Frame::Goodbye(_) | Frame::Lineage(_) | Frame::Introduction(_) => {}
            Frame::Probe(_) | Frame::ProbeReply(_) | Frame::Twins(_) => {}
            Frame::Join(_) | Frame::Joined(_) => return Err(PeerError::protocol("an invite came on a link")),
            Frame::Gossip(number, gossip) => arrivals.push(Arrival::Gossip(number, gossip)),
            Frame::GossipAck(number) => {
                self.awaits_relay = false;
                arrivals.push(Arrival::GossipAck(number));
            }
            Frame::Data { offset, ends_message, bytes } => {
                if let Some(message) = self.receiver.piece(offset, ends_message, bytes)? {
                    self.message(store, env, out, shared, queues, message, arrivals)?;
                }
            }
            Frame::Resume { offset } => self.receiver.resume(offset)?,
            Frame::Ack(ack) => self.ack(&mut store.host(), env, out, queues, &ack)?,
            Frame::Notices { message, proofs, cursor, host_committed } => {
                if !self.history_receiver.notices(
                    &mut store.follower(),
                    &mut queues.inbound,
                    &mut self.words,
                    CommitNotices { message, proofs, cursor, reach: host_committed },
                )? {
                    self.receiver.repeat();
                }
            }
            Frame::Outcomes { number, batches } => self.delta_sender.take_outcomes(number, || {
                batches.into_iter().try_for_each(|sealed| {
                    queues.settle(&mut store.origin(), env, out, &mut shared.waiters, sealed, |_| true)
                })
            })?,
            Frame::OutcomesLost { number, through } => self
                .delta_sender
                .take_outcomes(number, || queues.outbox.give_up_through(&mut store.origin(), env, through))?,
            Frame::AskMarks { page } => {
                self.mark_pages.send(&mut store.follower(), out, &mut queues.inbound, self.connection, page)?
            }
            Frame::Marks { page, marks, more } => {
                self.hosting()?.history_sender.marks(store, env, out, MarksPage { number: page, marks, more })?
            }
            Frame::Agreed(stream) => queues.inbound.agreed(&mut store.follower(), out, &stream)?,
            Frame::Question(number, question) => self.dialogue.asked(number, question),
            Frame::Diverged(stream) => queues.inbound.diverged(&mut store.follower(), out, &stream)?,
            Frame::Renew(streams) => {
                let mut readable = streams.iter().filter(|stream| queues.settings.grants.may_read(stream));
                readable.try_for_each(|stream| note_read(&mut store.host(), env, stream, &queues.peer))?;
            }
            Frame::Flush(token) => self.flushes.requested(queues, token),
            Frame::Flushed(token) => self.flushes.answered(queues, token),
            Frame::Replayed => self.history_receiver.replayed(&mut store.follower(), &mut queues.inbound)?,
        }
        Ok(())
    }

    fn hosting(&mut self) -> Result<&mut Hosting, PeerError> {
        self.hosting.as_mut().ok_or_else(|| PeerError::protocol("deltas or marks came before our welcome"))
    }

    fn message(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        queues: &mut Queues,
        message: Message,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<(), PeerError> {
        let cost = message.cost();
        // Credit cannot be taken back, so the connection ends. The next starts with none.
        queues.turned_away = if env.space(store).has_room_for(cost) { 0 } else { cost };
        if queues.turned_away > 0 {
            let detail = format!("the disk of {} is full; the rest is sent once it has space", env.name());
            return Err(PeerError::Link { reason: "disk_full", detail });
        }
        match message {
            Message::Deltas(batches) => {
                let outcome_sender = &mut self.hosting()?.outcome_sender;
                if !store.is_ordering() {
                    return Err(PeerError::Link {
                        reason: "not_writing",
                        detail: format!("{} has begun to recover", env.name()),
                    });
                }
                batches.into_iter().try_for_each(|batch| {
                    admit(
                        &mut store.host(),
                        env,
                        out,
                        &mut shared.fifo,
                        BatchSource { origin: &queues.peer, settings: &queues.settings, link: Some(outcome_sender) },
                        Batch::from_bytes(batch)?,
                    )
                })
            }
            Message::History(runs) => {
                self.history_receiver.history(&mut store.follower(), env, out, &mut queues.inbound, runs, cost)
            }
            Message::Answer(bytes) => self.dialogue.answered(&mut store.recovery(), env, out, decode(&bytes)?),
            Message::Carried(items) => {
                arrivals.push(Arrival::Items(items));
                Ok(())
            }
        }
    }

    fn ack(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
        ack: &Ack,
    ) -> Result<(), PeerError> {
        let mut deltas = 0;
        if let Some(Hosting { outcome_sender, history_sender }) = &mut self.hosting {
            deltas = history_sender.acked(tables, &mut queues.lag, ack.committed)?;
            outcome_sender.acked(tables, ack.settled)?;
        }
        for end in self.sender.acked(env.elapsed(), out, ack)?.into_iter().flatten() {
            deltas += queues.outbox.acked(&mut tables.origin(), env, end)?;
        }
        queues.drained.add(env.elapsed(), deltas);
        self.history_receiver.announce(ack.announced);
        Ok(())
    }

    /// Sends whatever may be sent now.
    pub(crate) fn work(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<(), PeerError> {
        if !self.open {
            return Ok(());
        }
        let committed = self.history_receiver.advance(&mut store.follower(), &mut queues.inbound);
        self.receiver.ack_after_sync(store, out, self.connection, committed, self.delta_sender.outcome_frames());
        self.dialogue.work(&mut store.recovery(), env, out, &queues.peer, self.hosting.is_some())?;
        self.begin_hosting(&mut store.host(), env, out, queues)?;
        if let Some(Hosting { outcome_sender, .. }) = &mut self.hosting {
            outcome_sender.send_due(store, out, self.connection).map_err(PeerError::unreadable)?;
        }
        queues.renewals.send(env.elapsed(), out, self.connection, queues.settings.link.dead_after);
        self.flushes.answer_if_done(out, self.connection, queues);
        self.sender.resend_if_due(env.elapsed(), &env.random, out);
        self.sender.transmit(env.elapsed(), out);
        if self.sender.has_room()
            && let Some(answer) = self.dialogue.answer(&mut store.follower(), env, queues.as_asker())?
        {
            self.sender.push(env.elapsed(), out, &answer, None);
        }
        let mut idle_turns = 0;
        while idle_turns < Turn::KINDS && self.sender.has_room() {
            idle_turns = if self.take_turn(&mut store.host(), env, out, queues).map_err(PeerError::unreadable)? {
                0
            } else {
                idle_turns + 1
            };
        }
        let sending = self.delta_sender.sent_through().filter(|_| !self.sender.is_stalled());
        queues.outbox.set_sending(
            &mut store.origin(),
            out,
            sending.map(|sent| SendPosition { sent, window_bytes: self.sender.window_bytes() }),
        );
        if let Some(Hosting { history_sender, .. }) = &mut self.hosting {
            history_sender.send_control_frames(store, env, out, self.sender.sent())?;
        }
        self.send_ack(store, env, out, queues);
        Ok(())
    }

    /// If there is news, or a heartbeat is due.
    fn send_ack(&mut self, store: &Store, env: &Env, out: &mut Effects, queues: &Queues) {
        if self.acked_at + self.heartbeat <= env.elapsed() {
            self.receiver.repeat();
        }
        // Before our welcome, the FIFO gets nothing and does not move, and must not keep out an answer.
        let held = self.hosting.as_ref().map_or(0, |_| store.host_fifo_share(&queues.peer))
            + self.history_receiver.cost(store, &queues.inbound);
        let room = if env.space(store).has_room_for(queues.turned_away) {
            SHARE.saturating_sub(held).min(env.space(store).spare_bytes())
        } else {
            0
        };
        let announced = queues.lag.goal(store).filter(|_| self.hosting.is_some() && !self.awaits_relay);
        if self.receiver.send_ack(env.elapsed(), out, self.connection, room, announced) {
            self.acked_at = env.elapsed();
        }
    }

    /// Starts a message of the kind whose turn it is, and tells whether there was one.
    fn take_turn(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<bool> {
        let (turn, target) = (self.turn, self.sender.message_target());
        self.turn = turn.next();
        match turn {
            Turn::Deltas => {
                let Some((message, end)) =
                    self.delta_sender.next(&mut tables.origin(), env, out, &mut queues.outbox, target)?
                else {
                    return Ok(false);
                };
                self.sender.push(env.elapsed(), out, &message, Some(end));
                Ok(true)
            }
            Turn::History => {
                let Some(Hosting { history_sender, .. }) = &mut self.hosting else { return Ok(false) };
                history_sender.send_next(tables, env, out, &queues.lag, &mut self.sender)
            }
            Turn::Items => {
                let Some(items) = self.loads.pop_front() else { return Ok(false) };
                self.sender.push(env.elapsed(), out, &Message::Carried(items), None);
                // The mesh may make the next.
                self.expected_loads -= 1;
                out.work_again();
                Ok(true)
            }
        }
    }

    pub(crate) fn due(&self, queues: &Queues) -> Option<Duration> {
        let renewals = queues.renewals.due().filter(|_| self.open);
        let heartbeat = self.open.then_some(self.acked_at + self.heartbeat);
        [
            heartbeat,
            renewals,
            self.dialogue.paused_until,
            self.sender.due(),
            self.hosting.as_ref().and_then(|hosting| hosting.history_sender.due()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Asks the peer for all that it has queued, unless it has been asked since `time`.
    pub(crate) fn ask_to_flush(&mut self, env: &Env, out: &mut Effects, time: SteadyTime) {
        // Only a hello may follow the introduction.
        if self.open {
            self.flushes.ask(env, out, self.connection, time);
        }
    }

    /// Whether some of what the peer had queued at its hello has not arrived yet.
    pub(crate) fn has_backlog(&self, store: &Store) -> Result<bool> {
        for offer in &self.hello.lanes {
            if store.lane(offer.lane)?.map_or(0, |lane| lane.admitted) < offer.length {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The size of the next message of items, unless enough are waiting.
    pub(crate) fn room_to_carry(&self) -> Option<u64> {
        (self.expected_loads < LOADS).then(|| self.sender.message_target())
    }

    pub(crate) fn expect_load(&mut self) {
        self.expected_loads += 1;
    }

    pub(crate) fn carry(&mut self, items: Vec<Bytes>) {
        self.loads.push_back(items);
    }

    /// The streams hosted here that the peer copies over this connection, if it may.
    pub(crate) fn follow(&self) -> &[Pattern] {
        &self.hello.follow
    }

    pub(crate) fn opened(&mut self) {
        self.open = true;
    }

    pub(crate) fn acknowledge(&mut self, vouched: Synced<AckMarks>) {
        self.receiver.synced(vouched);
    }

    pub(crate) fn hurry(&mut self, now: Duration) {
        self.sender.hurry(now);
        self.hosting.iter_mut().for_each(|hosting| hosting.history_sender.hurry(now));
    }

    /// The batch that could not be read may be gone.
    pub(crate) fn look_past_damage(&mut self) {
        self.delta_sender.clear_damage();
    }

    /// What cannot be sent, and why.
    pub(crate) fn damage(&self) -> Option<&String> {
        self.delta_sender.damage().or_else(|| self.hosting.as_ref()?.history_sender.damage())
    }

    /// Leaves to the next connection what it needs to go on from this one.
    pub(crate) fn end(self, tables: &mut OriginTables, out: &mut Effects, queues: &mut Queues) {
        queues.outbox.set_sending(tables, out, None);
        self.dialogue.end(tables, out, &queues.peer);
        queues.deltas_were_cut = self.sender.oldest().map_or(queues.deltas_were_cut, Option::is_some);
        queues.partial = self.receiver.into_partial();
    }

    /// What the peer lets this server do with its streams.
    pub(crate) fn grants(&self) -> &Grants {
        &self.hello.grants
    }

    pub(crate) fn is_hosting(&self) -> bool {
        self.hosting.is_some()
    }

    pub(crate) fn awaits_welcome(&self, env: &Env) -> bool {
        !self.delta_sender.is_welcomed() && self.began + WELCOME_TIME <= env.elapsed()
    }

    /// The one repair that this connection serves.
    pub(crate) fn repair(&mut self) -> &mut Option<Repair> {
        &mut self.dialogue.repair
    }

    pub(crate) fn is_repairing(&self) -> bool {
        self.dialogue.repair.is_some()
    }

    pub(crate) fn sender(&self) -> &Sender<Option<Tally>> {
        &self.sender
    }

    pub(crate) fn announced(&self) -> Option<Position> {
        self.history_receiver.announced()
    }
}
