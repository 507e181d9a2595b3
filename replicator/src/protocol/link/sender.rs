//! The sending half of a connection: messages in flight, within the window and the peer's credit.
//!
//! A message leaves in pieces, so that a control frame never waits behind the whole of a large one.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidepost_wire::{Ack, Frame, Message, ServerName};

use super::Retry;
use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Trouble, ensure};
use crate::{Event, LinkSettings};

const PIECE_BYTES: u64 = 64 * 1024;

/// A message that has not been acked. Offsets count the data bytes of the connection.
struct Flight<T> {
    end: u64,
    bytes: Bytes,
    sent_at: Duration,
    /// What its ack means to the caller.
    cargo: T,
}

impl<T> Flight<T> {
    fn piece(&self, offset: u64, most: u64) -> (u64, Frame) {
        let (start, end) = (self.end - self.bytes.len() as u64, self.end.min(offset + most));
        let bytes = self.bytes.slice((offset - start) as usize..(end - start) as usize);
        (end, Frame::Data { offset, ends_message: end == self.end, bytes })
    }
}

pub(crate) struct Sender<T> {
    connection: ConnectionId,
    peer: ServerName,
    settings: LinkSettings,
    flights: VecDeque<Flight<T>>,
    /// The data bytes that the peer has taken, that have been sent, and that there are.
    received: u64,
    sent: u64,
    end: u64,
    spent: u64,
    credit: u64,
    /// When the peer last took bytes, or when bytes were sent with none outstanding.
    moved_at: Duration,
    /// Set while the link is stalled.
    resend: Retry,
    ack_delay: Option<Duration>,
}

impl<T> Sender<T> {
    pub(crate) fn new(connection: ConnectionId, peer: ServerName, settings: LinkSettings) -> Self {
        Self {
            connection,
            peer,
            settings,
            flights: VecDeque::new(),
            received: 0,
            sent: 0,
            end: 0,
            spent: 0,
            credit: 0,
            moved_at: Duration::ZERO,
            resend: Retry::new(settings.stall_after, settings.retry_max),
            ack_delay: None,
        }
    }

    /// Whether another message may start.
    pub(crate) fn has_room(&self) -> bool {
        self.sent == self.end && self.room() > 0 && self.in_flight() < self.window() && self.spent < self.credit
    }

    fn room(&self) -> u64 {
        if self.is_stalled() { 0 } else { self.settings.max_in_flight_bytes.saturating_sub(self.sent - self.received) }
    }

    /// Starts a message, and gives the offset at which it ends.
    pub(crate) fn push(&mut self, cx: &mut Context, message: &Message, cargo: T) -> u64 {
        let bytes = message.to_bytes();
        self.spent += message.cost();
        self.end += bytes.len() as u64;
        self.flights.push_back(Flight { end: self.end, bytes, sent_at: cx.elapsed(), cargo });
        self.transmit(cx);
        self.end
    }

    /// Sends as much of the newest message as there is room for.
    pub(crate) fn transmit(&mut self, cx: &mut Context) {
        while self.sent < self.end
            && self.room() > 0
            && let Some(flight) = self.flights.back()
        {
            if self.sent == self.received {
                self.moved_at = cx.elapsed();
            }
            let (end, piece) = flight.piece(self.sent, PIECE_BYTES.min(self.room()));
            self.sent = end;
            cx.send(self.connection, piece);
        }
    }

    /// Gives the cargo of each message that is now on the peer's disk.
    pub(crate) fn acked(&mut self, cx: &mut Context, ack: &Ack) -> Result<Vec<T>, Trouble> {
        ensure(ack.received <= self.sent, "an ack covers bytes that were never sent")?;
        if ack.received > self.received {
            (self.received, self.moved_at) = (ack.received, cx.elapsed());
            self.resend.reset();
        } else if ack.credit > self.credit {
            self.hurry(cx.elapsed());
        }
        self.credit = self.credit.max(ack.credit);
        let mut landed = Vec::new();
        while let Some(flight) = self.flights.pop_front_if(|flight| flight.end <= self.received) {
            let delay = cx.elapsed() - flight.sent_at;
            self.ack_delay = Some(self.ack_delay.map_or(delay, |before| (before * 7 + delay) / 8));
            cx.report(Event::Acked { peer: self.peer.clone(), delay });
            landed.push(flight.cargo);
        }
        Ok(landed)
    }

    /// When the oldest message is next resent, unless the peer takes some of it first.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.resend.due().or_else(|| (self.sent > self.received).then(|| self.moved_at + self.settings.stall_after))
    }

    pub(crate) fn resend_if_due(&mut self, cx: &mut Context) {
        let Some(oldest) = self.flights.front().filter(|_| self.due().is_some_and(|due| due <= cx.elapsed())) else {
            return;
        };
        let mut offset = self.received;
        while offset < oldest.end.min(self.sent) {
            let (end, piece) = oldest.piece(offset, PIECE_BYTES.min(self.sent - offset));
            cx.send(self.connection, piece);
            offset = end;
        }
        cx.report(Event::Retransmitted { peer: self.peer.clone() });
        self.resend.wait(cx.now.elapsed, &mut cx.rng);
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

    pub(crate) fn in_flight(&self) -> u64 {
        self.flights.len() as u64
    }

    pub(crate) fn window(&self) -> u64 {
        self.settings.max_in_flight
    }

    pub(crate) fn ack_delay(&self) -> Option<Duration> {
        self.ack_delay
    }
}
