//! The traffic on a connection once the peer has sent its *hello*, the frame that states its
//! settings and where to resume.
//!
//! On one connection this server plays three parts. As an *origin* it sends writes (*deltas*) for
//! the peer's streams. As a *host* it takes the peer's deltas for its own streams, once it has sent
//! a *welcome*, and sends their history. As a *follower* it takes the peer's history. An
//! [`Exchange`] owns the state of each part for that connection, hands each frame to its part, and
//! fills the link's window from all of them. Traffic for relays passes through to and from the
//! `mesh` folder. The `Peer` owns the exchange and calls it.
//!
//! Any frame may arrive twice, and the second changes nothing. An error ends the connection, and
//! the next one resumes from the store and from the peer's [`Queues`].

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{HostTables, OriginTables, Result, SteadyTime, Store, Tally};
use tidepost_wire::{
    Ack, Frame, Gossip, Grants, Hello, Message, Pattern, Position, ProofVerifier, StreamName,
};

use super::ack_timer::AckTimer;
use super::flush::Flushes;
use super::hosting::Hosting;
use super::queues::Queues;
use super::room::{OwnFullness, PeerFullness, frees_space};
use super::scheduler::{MessageKind, SendScheduler};
use super::shared::Shared;
use crate::server::core::base::{
    AckMarks, ConnectionId, Effect, Effects, Env, ImmediateFrame, Milestone, PeerError, Synced,
};
use crate::server::core::follower::{BrokenCopies, CommitNotices, HistoryReceiver, MarkPages};
use crate::server::core::host::{HostFifo, MarksPage, note_read};
use crate::server::core::link::{Receiver, Sender, inbound_limit};
use crate::server::core::origin::{DeltaSender, KeptEraser, OfferedLane, SendPosition, Wanted};
use crate::server::core::recovery::{Questions, Repair};
use crate::server::core::revocations::Deposits;

/// If the peer's welcome takes longer than this, the status says that the peer is recovering.
const WELCOME_TIME: Duration = Duration::from_secs(3);

/// Something that a connection has brought for the mesh, which the core passes on.
pub(crate) enum Arrival {
    /// A gossip frame, with its number on the connection.
    Gossip(u64, Box<Gossip>),
    /// The peer's ack of the gossip frame with this number.
    GossipAck(u64),
    /// A message of encoded mesh items.
    Items(Vec<Bytes>),
}

/// The state of an established connection.
pub(crate) struct Exchange {
    connection: ConnectionId,
    /// The peer's hello.
    hello: Hello,
    /// When the peer's hello came, on the monotonic clock.
    began: Duration,
    /// False until our side of the handshake has passed its sync and left. Nothing may overtake it.
    is_open: bool,
    /// A message of deltas is tagged with the point in the sent log (the queue for the peer) at
    /// which it ends.
    sender: Sender<Option<Tally>>,
    receiver: Receiver,
    scheduler: SendScheduler,
    ack_timer: AckTimer,
    delta_sender: DeltaSender,
    eraser: KeptEraser,
    /// The number of the last `Erase` frame, so that a repeat cannot replace a newer list.
    last_erase: u64,
    /// Present if the link has the capability `deposits`.
    deposits: Option<Deposits>,
    /// The host's part. It is `None` while this server is recovering lost data, or is comparing its
    /// data with the peer's to find out whether it has lost any.
    hosting: Option<Hosting>,
    history_receiver: HistoryReceiver,
    /// Checks the peer's signatures on its commit notices.
    notice_verifier: ProofVerifier,
    mark_pages: MarkPages,
    questions: Questions,
    flushes: Flushes,
    /// It is `None` on a link that lacks the capability.
    own_fullness: Option<OwnFullness>,
    peer_fullness: PeerFullness,
    /// It is `None` on a link that lacks the capability.
    broken_copies: Option<BrokenCopies>,
    /// Whether the peer has listed its broken copies on this connection.
    has_broken_copies_of_peer: bool,
    /// Whether the peer is our relay and has not yet acked any gossip. Our acks announce no
    /// position meanwhile, so that a new relay does not count as drained before it knows that it is
    /// one.
    awaits_relay: bool,
}

/// The start and the end of an exchange.
impl Exchange {
    /// Starts on the peer's `hello`. `offers` are the lanes (numbered sequences of deltas) that our
    /// own hello listed.
    pub(super) fn new(
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
        connection: ConnectionId,
        offers: Vec<OfferedLane>,
        hello: Hello,
    ) -> Result<Self, PeerError> {
        let now = env.elapsed();
        let link = queues.settings.link;
        let first_turn =
            if queues.deltas_were_cut { MessageKind::Deltas } else { MessageKind::History };
        let mut exchange = Self {
            connection,
            began: now,
            is_open: false,
            sender: Sender::new(now, connection, queues.peer.clone(), link, hello.partial),
            receiver: Receiver::new(mem::take(&mut queues.partial_message)),
            scheduler: SendScheduler::new(first_turn),
            ack_timer: AckTimer::new(
                now,
                link.dead_after,
                Duration::from_millis(hello.dead_after_ms),
            ),
            delta_sender: DeltaSender::new(offers),
            eraser: KeptEraser::default(),
            last_erase: 0,
            deposits: None,
            hosting: None,
            questions: Questions::new(store, env, connection, &hello)?,
            history_receiver: HistoryReceiver::new(
                &mut store.follower(),
                &mut queues.inbound,
                &hello,
                &queues.settings.follow,
            )?,
            notice_verifier: env.keys.verifier(&queues.peer),
            mark_pages: MarkPages::default(),
            flushes: Flushes::default(),
            own_fullness: None,
            peer_fullness: PeerFullness::default(),
            broken_copies: None,
            has_broken_copies_of_peer: false,
            awaits_relay: queues.settings.relay,
            hello,
        };
        // Other servers' key rotations go before any history, which may be signed with those keys.
        for lineage in &env.lineages {
            out.after_sync(store, Effect::Send(connection, Frame::Lineage(lineage.clone())));
        }
        exchange.begin_hosting_if_ready(&mut store.host(), env, out, queues)?;
        out.after_sync(store, Effect::Reached(Milestone::Opened(connection)));
        Ok(exchange)
    }

    fn begin_hosting_if_ready(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<(), PeerError> {
        if self.hosting.is_none() && tables.is_past_recovery() && !self.questions.is_comparing() {
            self.hosting =
                Some(Hosting::begin(tables, env, out, queues, self.connection, &self.hello)?);
        }
        Ok(())
    }

    /// Makes this server tell the peer what it has no room for, and which copies are broken.
    pub(super) fn report_fullness(&mut self) {
        self.broken_copies = Some(BrokenCopies::default());
        self.own_fullness = Some(OwnFullness::default());
    }

    /// Makes the answers to questions say how old their history is.
    pub(super) fn exchange_ages(&mut self) {
        self.questions.exchange_ages();
    }

    /// Makes each end keep the other's record of revocations.
    pub(super) fn exchange_deposits(&mut self) {
        self.deposits = Some(Deposits::new(self.connection));
    }

    /// Notes that our side of the handshake has left, so that other frames may follow.
    pub(crate) fn opened(&mut self) {
        assert!(!self.is_open, "an exchange opens once");
        self.is_open = true;
    }

    /// Leaves in `queues` what the next connection needs to resume, and fails any repair.
    pub(super) fn end(self, tables: &mut OriginTables, out: &mut Effects, queues: &mut Queues) {
        // No link is sending any more, so no further deltas are marked as possibly sent.
        queues.outbox.set_sending(tables, out, None);
        self.questions.end(tables, out, &queues.peer);
        if let Some(deltas_end) = self.sender.oldest() {
            queues.deltas_were_cut = deltas_end.is_some();
        }
        queues.partial_message = self.receiver.into_partial();
    }
}

/// Receiving.
impl Exchange {
    /// Hands a frame to the part that it is for. What is for the mesh is returned.
    pub(super) fn frame(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        shared: &mut Shared,
        queues: &mut Queues,
        frame: Frame,
    ) -> Result<Option<Arrival>, PeerError> {
        match frame {
            // The core or the peer handles these first. Any that gets here is a repeat.
            Frame::Hello(_) | Frame::Goodbye(_) | Frame::Lineage(_) | Frame::Introduction(_) => {}
            Frame::Probe(_) | Frame::ProbeReply(_) | Frame::Twins(_) => {}
            Frame::Join(_) | Frame::Joined(_) => {
                return Err(PeerError::protocol("an invite came on a link"));
            }

            // For the link.
            Frame::Data { offset, ends_message, bytes } => {
                let start = self.receiver.message_end();
                if let Some(message) = self.receiver.piece(offset, ends_message, bytes)? {
                    self.find_room(store, env, queues, start, message.cost())?;
                    return self.message(store, env, out, &mut shared.fifo, queues, message);
                }
            }
            Frame::Resume { offset } => self.receiver.resume(offset)?,
            Frame::Ack(ack) => self.ack(&mut store.host(), env, out, queues, &ack)?,
            Frame::Full { number, delete_room, streams } => {
                if self.peer_fullness.update(number, streams) {
                    self.sender.set_delete_room(delete_room);
                }
            }
            Frame::Freeing { offset } => {
                if let Some(own) = &mut self.own_fullness {
                    own.note_freeing(offset);
                }
            }
            Frame::BrokenCopies(streams) => {
                let is_first = !mem::replace(&mut self.has_broken_copies_of_peer, true);
                queues.lag.note_broken_copies(&mut store.host(), streams, is_first);
            }

            // For this server as an origin.
            Frame::Welcome { admitted } => self.delta_sender.welcomed(
                &mut store.origin(),
                env,
                &mut queues.outbox,
                &admitted,
            )?,
            // A link carries the history of every followed stream, hence the `true` for `settle`.
            Frame::Outcomes { number, batches } => {
                self.delta_sender.take_outcomes(number, || {
                    for sealed in batches {
                        queues.settle(
                            &mut store.origin(),
                            env,
                            out,
                            &mut shared.waiters,
                            sealed,
                            |_| true,
                        )?;
                    }
                    Ok(())
                })?
            }
            Frame::OutcomesLost { number, through } => {
                let give_up = || queues.outbox.give_up_through(&mut store.origin(), env, through);
                self.delta_sender.take_outcomes(number, give_up)?
            }
            Frame::Flush(token) => {
                self.flushes.requested(token, queues.outbox.cursors().end.deltas)
            }
            Frame::Erase(number, list) if number > self.last_erase => {
                self.last_erase = number;
                self.eraser.asked(list);
            }
            Frame::Erase(..) => {}

            // For this server as a host.
            Frame::Erased(done) => self.hosting_or_error()?.erasure_sender.confirmed(
                &mut store.host(),
                &queues.peer,
                &done,
            )?,
            Frame::Marks { page, marks, more } => {
                let page = MarksPage { number: page, marks, more };
                self.hosting_or_error()?.history_sender.marks(store, env, out, page)?
            }
            Frame::Renew(streams) => {
                for stream in
                    streams.iter().filter(|stream| queues.settings.grants.may_read(stream))
                {
                    note_read(&mut store.host(), env, stream, &queues.peer)?;
                }
            }
            Frame::Flushed(token) => {
                if let Some(asked_at) = self.flushes.answered(token) {
                    queues.catch_up.flushed(asked_at);
                }
            }

            // For this server as a follower.
            Frame::Notices { message, proofs, cursor, host_committed } => {
                let notices = CommitNotices { message, proofs, cursor, reach: host_committed };
                let verifier = &mut self.notice_verifier;
                if !self.history_receiver.notices(
                    &mut store.follower(),
                    &mut queues.inbound,
                    verifier,
                    notices,
                )? {
                    // The host has resent them, so it may have missed our ack.
                    self.receiver.repeat();
                }
            }
            Frame::AskMarks { page } => self.mark_pages.send(
                &mut store.follower(),
                out,
                &mut queues.inbound,
                self.connection,
                page,
            )?,
            Frame::Agreed(stream) => queues.inbound.agreed(&mut store.follower(), out, &stream)?,
            Frame::Diverged(stream) => {
                queues.inbound.diverged(&mut store.follower(), out, &stream)?
            }
            Frame::Replayed => {
                self.history_receiver.replayed(&mut store.follower(), &mut queues.inbound)?
            }

            // For the peer's recovery or repair.
            Frame::Question(number, question) => self.questions.asked(number, question),
            Frame::DepositRequest { number, page, deposit } => self
                .deposits_or_error()?
                .requested(&mut store.recovery(), out, &queues.peer, number, page, deposit)?,

            // For this server's record of revocations.
            Frame::DepositsHeld(tags) => self.deposits_or_error()?.listed(env, &tags)?,
            Frame::DepositReply { number, deposit } => self.deposits_or_error()?.replied(
                &mut store.recovery(),
                env,
                out,
                number,
                &deposit,
            )?,

            // For the mesh.
            Frame::Gossip(number, gossip) => return Ok(Some(Arrival::Gossip(number, gossip))),
            Frame::GossipAck(number) => {
                self.awaits_relay = false;
                return Ok(Some(Arrival::GossipAck(number)));
            }
        }
        Ok(None)
    }

    fn deposits_or_error(&mut self) -> Result<&mut Deposits, PeerError> {
        self.deposits.as_mut().ok_or_else(|| PeerError::protocol("a deposit came unasked"))
    }

    fn hosting_or_error(&mut self) -> Result<&mut Hosting, PeerError> {
        self.hosting
            .as_mut()
            .ok_or_else(|| PeerError::protocol("deltas or marks came before our welcome"))
    }

    /// Ends the connection unless the disk has room for the message that starts at `offset`.
    fn find_room(
        &self,
        store: &Store,
        env: &Env,
        queues: &mut Queues,
        offset: u64,
        cost: u64,
    ) -> Result<(), PeerError> {
        let space = env.space(store);
        let is_freeing = self.own_fullness.as_ref().is_some_and(|own| own.is_freeing(offset));
        if space.has_room_for(cost) || (is_freeing && queues.overdraft.try_take(space, cost)) {
            queues.turned_away_bytes = 0;
            return Ok(());
        }
        // Credit cannot be taken back, so the connection ends. The next has none but for deletes.
        queues.turned_away_bytes = cost;
        let detail =
            format!("the disk of {} is full; the rest is sent once it has space", env.name());
        Err(PeerError::Link { reason: "disk_full", detail })
    }

    /// Hands a whole message to the part that it is for.
    fn message(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        fifo: &mut HostFifo,
        queues: &mut Queues,
        message: Message,
    ) -> Result<Option<Arrival>, PeerError> {
        let cost = message.cost();
        match message {
            Message::Deltas(batches) => self.hosting_or_error()?.admit_batches(
                &mut store.host(),
                env,
                out,
                fifo,
                queues,
                batches,
            )?,
            Message::History(runs) => self.history_receiver.history(
                &mut store.follower(),
                env,
                out,
                &mut queues.inbound,
                runs,
                cost,
            )?,
            Message::Answer(bytes) => {
                self.questions.answered(&mut store.recovery(), env, out, &bytes)?
            }
            Message::Carried(items) => return Ok(Some(Arrival::Items(items))),
        }
        Ok(None)
    }

    /// Frees what the peer has acked, and counts those deltas towards the drain rate.
    fn ack(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
        ack: &Ack,
    ) -> Result<(), PeerError> {
        let mut deltas = 0;
        if let Some(hosting) = &mut self.hosting {
            deltas += hosting.acked(tables, &mut queues.lag, ack)?;
        }
        for end in self.sender.acked(env.elapsed(), out, ack)?.into_iter().flatten() {
            deltas += queues.outbox.acked(&mut tables.origin(), env, end)?;
        }
        queues.drained.add(env.elapsed(), deltas);
        self.history_receiver.announce(ack.announced);
        Ok(())
    }

    /// Lets the next ack cover what a sync has just put on disk.
    pub(crate) fn acknowledge(&mut self, marks: Synced<AckMarks>) {
        self.receiver.synced(marks);
    }
}

/// Sending.
impl Exchange {
    /// Sends whatever may be sent now.
    pub(super) fn work(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<(), PeerError> {
        if !self.is_open {
            return Ok(());
        }
        if let Some(broken_copies) = &mut self.broken_copies {
            broken_copies.report(store, out, &queues.inbound, self.connection)?;
        }
        let committed = self.history_receiver.advance(&mut store.follower(), &mut queues.inbound);
        self.receiver.ack_after_sync(
            store,
            out,
            self.connection,
            committed,
            self.delta_sender.outcome_frames(),
        );
        if let Some(deposits) = &mut self.deposits {
            deposits.work(store, env, out, &queues.peer)?;
        }
        // A comparison lets a recovery end, so the revocations that the peer has kept come first.
        if self.deposits.as_ref().is_none_or(Deposits::are_returned) {
            let is_hosting = self.hosting.is_some();
            self.questions.work(&mut store.recovery(), env, out, &queues.peer, is_hosting)?;
        }
        self.begin_hosting_if_ready(&mut store.host(), env, out, queues)?;
        if let Some(hosting) = &mut self.hosting {
            hosting
                .outcome_sender
                .send_due(store, env, out, &queues.peer, self.connection)
                .map_err(PeerError::unreadable)?;
        }
        self.exchange_erasures(store, env, out, queues)?;
        self.report_reads_and_flush(env.elapsed(), out, queues);
        self.fill_window(store, env, out, queues)?;
        queues.outbox.set_sending(&mut store.origin(), out, self.send_position());
        if let Some(hosting) = &mut self.hosting {
            hosting.history_sender.send_control_frames(store, env, out, self.sender.sent())?;
        }
        self.send_ack(store, env, out, queues);
        Ok(())
    }

    /// As a host, tells the peer which of its deltas have been trimmed or deleted. As an origin,
    /// erases what the peer has listed, and confirms that.
    fn exchange_erasures(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<()> {
        if let Some(Hosting { erasure_sender, erase_frames, .. }) = &mut self.hosting {
            if !queues.knows_erasing {
                erasure_sender.drop_excess(&mut store.host(), &queues.peer)?;
            } else if let Some(page) =
                erasure_sender.next_page(store, &queues.peer, env.elapsed())?
                && !page.is_empty()
            {
                *erase_frames += 1;
                let frame = Frame::Erase(*erase_frames, page);
                out.after_sync(store, Effect::Send(self.connection, frame));
            }
        }
        if let Some(done) = self.eraser.step(&mut store.origin(), env, out, &mut queues.outbox)? {
            out.after_sync(store, Effect::Send(self.connection, Frame::Erased(done)));
        }
        Ok(())
    }

    /// Tells the peer which of its streams have been read here, and then answers its flush request
    /// if nothing that the request covers is left.
    fn report_reads_and_flush(&mut self, now: Duration, out: &mut Effects, queues: &mut Queues) {
        queues.renewals.send(now, out, self.connection, queues.settings.link.dead_after);
        let acked = queues.outbox.cursors().acked.deltas;
        let has_unreported_reads = queues.renewals.due().is_some();
        if let Some(token) = self.flushes.take_answer(acked, has_unreported_reads) {
            out.send(self.connection, ImmediateFrame::Flushed(token));
        }
    }

    /// Goes on with the messages that have been started, and starts others while there is room. An
    /// answer to the peer's question goes before the kinds that take turns.
    fn fill_window(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
    ) -> Result<(), PeerError> {
        let now = env.elapsed();
        self.sender.resend_if_due(now, &env.random, out);
        self.sender.transmit(now, out);
        if self.sender.has_room()
            && self.sender.delete_room().is_none()
            && let Some(answer) =
                self.questions.answer(&mut store.follower(), env, queues.as_asker())?
        {
            self.sender.push(now, out, &answer, None);
        }
        let mut idle_turns = 0;
        while idle_turns < MessageKind::COUNT && self.sender.has_room() {
            let kind = self.scheduler.take_turn();
            let has_sent = self
                .start_message(&mut store.host(), env, out, queues, kind)
                .map_err(PeerError::unreadable)?;
            idle_turns = if has_sent { 0 } else { idle_turns + 1 };
        }
        Ok(())
    }

    /// Starts a message of this kind, and returns whether there was one to send.
    fn start_message(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
        kind: MessageKind,
    ) -> Result<bool> {
        match kind {
            MessageKind::Deltas => {
                let wanted = match self.sender.delete_room() {
                    Some(room) => Wanted::TowardsDelete { room },
                    None => Wanted::Any { target: self.sender.message_target() },
                };
                let next = self.delta_sender.next(
                    &mut tables.origin(),
                    env,
                    out,
                    &mut queues.outbox,
                    wanted,
                )?;
                let Some((message, end)) = next else { return Ok(false) };
                self.sender.push(env.elapsed(), out, &message, Some(end));
                Ok(true)
            }
            MessageKind::History => {
                let Some(hosting) = &mut self.hosting else { return Ok(false) };
                hosting.history_sender.send_next(tables, env, out, &queues.lag, &mut self.sender)
            }
            MessageKind::MeshItems => {
                let Some(items) = self.scheduler.pop_mesh_message() else { return Ok(false) };
                let is_freeing =
                    self.sender.delete_room().is_some() && items.iter().any(frees_space);
                let mut message = Message::Carried(items);
                // The mesh counts its messages, so one that the peer cannot take goes out empty.
                // Its items then count as declined, and are offered again.
                if self
                    .sender
                    .delete_room()
                    .is_some_and(|room| !is_freeing || message.cost() > room)
                {
                    message = Message::Carried(Vec::new());
                }
                self.sender.push(env.elapsed(), out, &message, None);
                // The mesh now has room to make another.
                out.work_again();
                Ok(true)
            }
        }
    }

    /// How far deltas have been sent, or `None` while this connection sends none.
    fn send_position(&self) -> Option<SendPosition> {
        let sent = self.delta_sender.sent_through().filter(|_| !self.sender.is_stalled())?;
        Some(SendPosition { sent, window_bytes: self.sender.window_bytes() })
    }

    /// Sends an ack if it has news, or if a heartbeat is due.
    fn send_ack(&mut self, store: &Store, env: &Env, out: &mut Effects, queues: &Queues) {
        let now = env.elapsed();
        if self.ack_timer.due() <= now {
            self.receiver.repeat();
        }
        let space = env.space(store);
        if let Some(own) = &mut self.own_fullness {
            let is_full = !space.has_room_for(queues.turned_away_bytes);
            let delete_room = is_full.then(|| queues.overdraft.room(space));
            // This goes first, so that the peer never takes the credit for deletes for any other.
            own.report(env, out, self.connection, &queues.settings.grants, delete_room);
        }
        let room = self.room_for_peer(store, env, queues);
        let announced =
            queues.lag.goal(store).filter(|_| self.hosting.is_some() && !self.awaits_relay);
        if self.receiver.send_ack(now, out, self.connection, room, announced) {
            self.ack_timer.ack_sent(now);
        }
    }

    /// The credit to grant, which is how many more bytes the peer may send: what is free of the
    /// peer's share of the inbound FIFOs, and of the disk.
    fn room_for_peer(&self, store: &Store, env: &Env, queues: &Queues) -> u64 {
        let space = env.space(store);
        let on_disk = if space.has_room_for(queues.turned_away_bytes) {
            space.spare_bytes()
        } else {
            self.own_fullness.as_ref().and_then(OwnFullness::delete_room).unwrap_or(0)
        };
        // Before our welcome the peer's queued deltas are not counted. They may not be applied
        // until a recovery ends, and must not keep out the answers that it needs.
        let deltas = if self.hosting.is_some() { store.host_fifo_share(&queues.peer) } else { 0 };
        let history = self.history_receiver.cost(store, &queues.inbound);
        inbound_limit(env, space).saturating_sub(deltas + history).min(on_disk)
    }

    /// When [`Self::work`] next has something to do, on the monotonic clock.
    pub(super) fn due(&self, queues: &Queues) -> Option<Duration> {
        let heartbeat = self.is_open.then_some(self.ack_timer.due());
        let renewals = queues.renewals.due().filter(|_| self.is_open);
        let history = self.hosting.as_ref().and_then(|hosting| hosting.history_sender.due());
        let erasures = self.hosting.as_ref().and_then(|hosting| hosting.erasure_sender.due());
        [
            heartbeat,
            renewals,
            self.questions
                .due()
                .filter(|_| self.deposits.as_ref().is_none_or(Deposits::are_returned)),
            self.deposits.as_ref().and_then(Deposits::due),
            self.sender.due(),
            history,
            erasures,
            self.eraser.due(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Makes any resend that is backing off due at once.
    pub(super) fn hurry(&mut self, now: Duration) {
        self.sender.hurry(now);
        if let Some(hosting) = &mut self.hosting {
            hosting.history_sender.hurry(now);
        }
    }
}

/// What expiry, the mesh and an operator's commands ask of a connection.
impl Exchange {
    /// Asks the peer for all that it has queued, unless it has been asked at `since` or later.
    pub(crate) fn ask_to_flush(&mut self, env: &Env, out: &mut Effects, since: SteadyTime) {
        if self.is_open
            && let Some(token) = self.flushes.ask(env.steady(), since)
        {
            out.send(self.connection, ImmediateFrame::Flush(token));
        }
    }

    /// The size to aim at for another message of mesh items, or `None` if enough are waiting.
    pub(crate) fn room_to_carry(&self) -> Option<u64> {
        self.scheduler.has_room_for_mesh_message().then(|| self.sender.message_target())
    }

    /// Counts a message of mesh items that has been made, and that waits for a sync.
    pub(crate) fn expect_load(&mut self) {
        self.scheduler.reserve_mesh_message();
    }

    /// Queues a reserved message of mesh items for its turn, now that its sync has finished.
    pub(crate) fn carry(&mut self, items: Vec<Bytes>) {
        self.scheduler.push_mesh_message(items);
    }

    /// Lets deltas be sent again after an unreadable batch, which an operator may have dropped.
    pub(crate) fn look_past_damage(&mut self) {
        self.delta_sender.clear_damage();
    }

    /// The one repair that this connection serves.
    pub(crate) fn repair(&mut self) -> &mut Option<Repair> {
        &mut self.questions.repair
    }

    pub(crate) fn is_repairing(&self) -> bool {
        self.questions.repair.is_some()
    }
}

/// What can be read of a connection.
impl Exchange {
    /// The lost deltas that the peer is known to have, and has yet to give back.
    pub(crate) fn deltas_to_return(&self, store: &Store, env: &Env) -> Result<u64> {
        self.questions.deltas_left(store, env)
    }

    /// Whether some of the deltas that the peer had queued at its hello have not arrived yet.
    pub(crate) fn has_backlog(&self, store: &Store) -> Result<bool> {
        for offer in &self.hello.lanes {
            let admitted = store.lane(offer.lane)?.map_or(0, |lane| lane.admitted);
            if admitted < offer.length {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The streams hosted here that the peer asks to copy. Its grants may allow fewer.
    pub(crate) fn follow(&self) -> &[Pattern] {
        &self.hello.follow
    }

    /// Whether the link carries the delete at `position`, even if the peer never had its stream.
    pub(crate) fn is_sure_to_send_delete(&self, position: Position) -> bool {
        let hosting = self.hosting.as_ref();
        hosting.is_some_and(|hosting| hosting.history_sender.is_sure_to_send_delete(position))
    }

    /// What the peer lets this server do with the peer's streams.
    pub(crate) fn grants(&self) -> &Grants {
        &self.hello.grants
    }

    /// The peer's streams that it has said take no more records, sorted by name.
    pub(crate) fn full_streams(&self) -> &[StreamName] {
        self.peer_fullness.streams()
    }

    /// Whether this server has welcomed the peer, and so takes its deltas and sends it history.
    pub(crate) fn is_hosting(&self) -> bool {
        self.hosting.is_some()
    }

    /// Whether history or its notices have yet to be sent to the peer.
    pub(super) fn has_history_to_send(&self) -> bool {
        self.hosting.as_ref().is_some_and(|hosting| hosting.history_sender.has_more())
    }

    /// Whether the peer is slow to welcome this server, as it is while it recovers.
    pub(super) fn is_welcome_overdue(&self, now: Duration) -> bool {
        !self.delta_sender.is_welcomed() && self.began + WELCOME_TIME <= now
    }

    /// A description of stored data that cannot be read and so cannot be sent, if there is any.
    pub(crate) fn damage(&self) -> Option<&String> {
        self.delta_sender.damage().or_else(|| self.hosting.as_ref()?.history_sender.damage())
    }

    pub(crate) fn sender(&self) -> &Sender<Option<Tally>> {
        &self.sender
    }

    /// The position of the peer's newest history for this server, once an ack has given it.
    pub(crate) fn announced(&self) -> Option<Position> {
        self.history_receiver.announced()
    }
}
