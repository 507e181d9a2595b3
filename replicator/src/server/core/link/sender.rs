//! The sending half of a connection: messages in flight, within the window and the peer's credit.
//!
//! A message leaves in pieces, so that a control frame never waits behind the whole of a large one,
//! and so that a thin line shows progress. Offsets count the data bytes of the connection.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidepost_wire::{Ack, Hash, Message, Partial, ServerName};

use super::RESUMABLE_MESSAGES;
use super::pacer::Pacer;
use super::packer::Packer;
use super::retry::Retry;
use super::window::{Piece, Window};
use crate::api::{Event, LinkSettings};
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, PeerError, ensure};

/// A message takes no more items once it holds a quarter of the window, within these sizes.
const SMALLEST_MESSAGE: u64 = 8 * 1024;
const LARGEST_MESSAGE: u64 = 256 * 1024;

/// A message that has not been acked.
struct Flight<T> {
    end: u64,
    bytes: Bytes,
    sent_at: Option<Duration>,
    /// What its ack means to the caller.
    cargo: T,
}

impl<T> Flight<T> {
    fn piece(&self, offset: u64, length: u64) -> ImmediateFrame {
        let from = self.bytes.len() - (self.end - offset) as usize;
        ImmediateFrame::Data {
            offset,
            ends_message: offset + length == self.end,
            bytes: self.bytes.slice(from..from + length as usize),
        }
    }
}

pub(crate) struct Sender<T> {
    connection: ConnectionId,
    peer: ServerName,
    settings: LinkSettings,
    flights: VecDeque<Flight<T>>,
    /// The unacked pieces, each with the offset at which it ends.
    pieces: VecDeque<(u64, Piece)>,
    /// The data bytes that the peer has taken, that have been sent, and that there are.
    received: u64,
    sent: u64,
    end: u64,
    spent: u64,
    credit: u64,
    window: Window,
    pacer: Pacer,
    packer: Packer,
    /// The start of a message that the peer has from an earlier connection.
    partial: Option<Partial>,
    messages: u64,
    mean_message_bytes: u64,
    /// When the peer last took bytes, or when bytes were sent with none outstanding.
    moved_at: Duration,
    /// Set while the link is stalled.
    resend: Retry,
    ack_delay: Option<Duration>,
}

impl<T> Sender<T> {
    pub(crate) fn new(
        env: &Env,
        connection: ConnectionId,
        peer: ServerName,
        settings: LinkSettings,
        partial: Option<Partial>,
    ) -> Self {
        Self {
            connection,
            peer,
            settings,
            flights: VecDeque::new(),
            pieces: VecDeque::new(),
            received: 0,
            sent: 0,
            end: 0,
            spent: 0,
            credit: 0,
            window: Window::new(settings.max_in_flight_bytes, env.elapsed()),
            pacer: Pacer::default(),
            packer: Packer::default(),
            partial,
            messages: 0,
            mean_message_bytes: 1024,
            moved_at: Duration::ZERO,
            resend: Retry::new(settings.stall_after, settings.retry_max),
            ack_delay: None,
        }
    }

    /// Whether another message may start.
    pub(crate) fn has_room(&self) -> bool {
        self.sent == self.end && self.room() > 0 && self.in_flight() < self.window() && self.has_credit()
    }

    pub(crate) fn has_credit(&self) -> bool {
        self.spent < self.credit
    }

    fn room(&self) -> u64 {
        if self.is_stalled() { 0 } else { self.window.bytes().saturating_sub(self.sent - self.received) }
    }

    /// The bytes that the next message should hold.
    pub(crate) fn message_target(&self) -> u64 {
        (self.window.bytes() / 4).clamp(SMALLEST_MESSAGE, LARGEST_MESSAGE)
    }

    /// The pace of sending, in bytes a second, if anything limits it.
    fn rate(&self) -> Option<f64> {
        let cap = self.settings.rate.map(|rate| rate as f64);
        [self.window.rate(), cap].into_iter().flatten().reduce(f64::min)
    }

    /// Starts a message, and gives the offset at which it ends.
    pub(crate) fn push(&mut self, env: &Env, out: &mut Effects, message: &Message, cargo: T) -> u64 {
        let (mut bytes, rate) = (message.to_bytes(), self.rate().unwrap_or(0.0));
        if self.settings.compress {
            bytes = self.packer.pack(bytes, rate);
        }
        let starts_with = |partial: &mut Partial| {
            partial.length < bytes.len() as u64 && Hash::of(&bytes[..partial.length as usize]) == partial.hash
        };
        if let Some(partial) =
            self.partial.take_if(|partial| self.messages < RESUMABLE_MESSAGES && starts_with(partial))
        {
            out.send(self.connection, ImmediateFrame::Resume { offset: self.sent });
            (self.sent, self.moved_at) = (self.sent + partial.length, env.elapsed());
        }
        self.messages += 1;
        self.mean_message_bytes = (self.mean_message_bytes + bytes.len() as u64) / 2;
        self.spent += message.cost();
        self.end += bytes.len() as u64;
        self.flights.push_back(Flight { end: self.end, bytes, sent_at: None, cargo });
        self.transmit(env, out);
        self.end
    }

    fn piece_bytes(&self) -> u64 {
        // Under a low cap too, a piece leaves several times a second.
        self.window.piece_bytes().min(self.settings.rate.map_or(u64::MAX, |rate| rate.div_ceil(8)))
    }

    /// The length of the next piece, if the window has room for it. A sliver is not worth a frame.
    fn next_piece(&self) -> Option<u64> {
        let length = self.piece_bytes().min(self.window.bytes()).min(self.end - self.sent);
        (1..=self.room()).contains(&length).then_some(length)
    }

    /// Sends as much of the newest message as the window and the pace allow.
    pub(crate) fn transmit(&mut self, env: &Env, out: &mut Effects) {
        let (now, rate) = (env.elapsed(), self.rate());
        while let Some(length) = self.next_piece().filter(|_| self.pacer.next_at() <= now)
            && let Some(flight) = self.flights.back_mut()
        {
            if self.sent == self.received {
                self.moved_at = now;
            }
            flight.sent_at.get_or_insert(now);
            out.send(self.connection, flight.piece(self.sent, length));
            self.sent += length;
            self.pacer.sent(now, length, rate);
            self.pieces
                .push_back((self.sent, self.window.piece(now, self.sent - self.received, self.sent == self.end)));
        }
    }

    /// Gives the cargo of each message that is now on the peer's disk.
    pub(crate) fn acked(&mut self, env: &Env, out: &mut Effects, ack: &Ack) -> Result<Vec<T>, PeerError> {
        ensure(ack.received <= self.sent, "an ack covers bytes that were never sent")?;
        let now = env.elapsed();
        if ack.received > self.received {
            // The newest piece waited least for the ack. If any waited for a sync, the newest of those tells of that too.
            let covered = std::iter::from_fn(|| self.pieces.pop_front_if(|(end, _)| *end <= ack.received));
            let newest = covered.map(|(_, piece)| piece).max_by_key(|piece| piece.synced);
            if self.is_stalled() {
                self.pieces.clear();
                self.window.restart(now);
            } else if let Some(piece) = newest {
                self.window.acked(now, ack.received - self.received, &piece, Duration::from_micros(ack.clock_us));
            }
            (self.received, self.moved_at) = (ack.received, now);
            self.resend.reset();
        } else if ack.credit > self.credit {
            self.hurry(now);
        }
        self.credit = self.credit.max(ack.credit);
        let mut landed = Vec::new();
        while let Some(flight) = self.flights.pop_front_if(|flight| flight.end <= self.received) {
            let delay = now - flight.sent_at.unwrap_or(now);
            self.ack_delay = Some(self.ack_delay.map_or(delay, |before| (before * 3 + delay) / 4));
            out.report(Event::Acked { peer: self.peer.clone(), delay });
            landed.push(flight.cargo);
        }
        Ok(landed)
    }

    /// When the next piece may leave, or the oldest message is resent.
    pub(crate) fn due(&self) -> Option<Duration> {
        [self.next_piece().map(|_| self.pacer.next_at()), self.resend_at()].into_iter().flatten().min()
    }

    /// When the oldest message is next resent, unless the peer takes some of it first.
    pub(crate) fn resend_at(&self) -> Option<Duration> {
        self.resend.due().or_else(|| (self.sent > self.received).then(|| self.moved_at + self.settings.stall_after))
    }

    pub(crate) fn resend_if_due(&mut self, env: &Env, out: &mut Effects) {
        let Some(oldest) = self.flights.front().filter(|_| self.resend_at().is_some_and(|due| due <= env.elapsed()))
        else {
            return;
        };
        let (end, most) = (oldest.end.min(self.sent), self.piece_bytes());
        for offset in (self.received..end).step_by(most as usize) {
            out.send(self.connection, oldest.piece(offset, most.min(end - offset)));
        }
        out.report(Event::Retransmitted { peer: self.peer.clone() });
        self.resend.wait(env.elapsed(), &env.random);
    }

    /// Ends the wait of a stalled link.
    pub(crate) fn hurry(&mut self, now: Duration) {
        if self.is_stalled() {
            self.resend.hurry(now);
        }
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.resend.due().is_some()
    }

    /// The offset through which data has left.
    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    /// The cargo of the oldest message, which is the one that the peer may have a part of.
    pub(crate) fn oldest(&self) -> Option<&T> {
        self.flights.front().map(|flight| &flight.cargo)
    }

    pub(crate) fn in_flight(&self) -> u64 {
        self.flights.len() as u64
    }

    /// The messages that may be in flight: as many of the recent size as reach past the window's bytes.
    pub(crate) fn window(&self) -> u64 {
        (self.window.bytes() / self.mean_message_bytes.max(1) + 2).min(self.settings.max_in_flight)
    }

    pub(crate) fn window_bytes(&self) -> u64 {
        self.window.bytes()
    }

    pub(crate) fn ack_delay(&self) -> Option<Duration> {
        self.ack_delay
    }
}
