//! The sending half of a connection: it keeps each message until the peer has acked all of it.
//!
//! A message leaves in pieces, so that a control frame never waits behind the whole of a large one
//! and a thin line still shows progress. Offsets count the data bytes of the connection from zero.
//! Sending is limited by the congestion window, the pacer and the credit that the peer has given.
//!
//! A link that acks nothing for `stall_after` is *stalled*: nothing new is sent, and only the
//! oldest message is resent, after waits that double. The sender only emits frames and events. An
//! ack of a whole message means that the message is on the peer's disk.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidepost_wire::{Ack, Hash, Message, PartialMessage, ServerName};

use super::RESUMABLE_MESSAGES;
use super::backoff::RetryTimer;
use super::compressor::Compressor;
use super::pacer::Pacer;
use super::progress::SendProgress;
use super::window::{SentPiece, Window};
use crate::api::{Event, LinkSettings};
use crate::server::core::base::{ConnectionId, Effects, ImmediateFrame, PeerError, Random, ensure};

/// The size that a message aims for is a quarter of the window, and at least this.
const SMALLEST_MESSAGE: u64 = 8 * 1024;
/// No message aims for more than this, so that other kinds of traffic soon get their turn.
const LARGEST_MESSAGE: u64 = 256 * 1024;

/// A message that has not been wholly acked.
struct Unacked<T> {
    /// The offset after its last byte.
    end: u64,
    /// The message as it goes on the wire, which may be compressed.
    bytes: Bytes,
    /// When its first piece left, if that has happened.
    sent_at: Option<Duration>,
    /// The caller's value, which it gets back with the ack.
    tag: T,
}

impl<T> Unacked<T> {
    /// The frame for `length` bytes of the message, from this offset of the connection.
    fn piece(&self, offset: u64, length: u64) -> ImmediateFrame {
        let from = self.bytes.len() - (self.end - offset) as usize;
        ImmediateFrame::Data {
            offset,
            ends_message: offset + length == self.end,
            bytes: self.bytes.slice(from..from + length as usize),
        }
    }
}

/// Sends messages on one connection. Each message carries a tag of type `T` for the caller.
pub(crate) struct Sender<T> {
    connection: ConnectionId,
    peer: ServerName,
    settings: LinkSettings,
    /// Counts data bytes. Only the newest message can have bytes that have not left yet.
    messages: SendProgress<Unacked<T>>,
    /// The offset through which bytes have left: `messages.acked() <= sent <= messages.end()`.
    sent: u64,
    /// The unacked pieces, oldest first, each with the offset at which it ends.
    pieces: VecDeque<(u64, SentPiece)>,
    /// The cost of all messages so far. Another may start while this is below `credit`.
    spent: u64,
    /// The highest credit that the peer has given on this connection.
    credit: u64,
    /// Present while the peer's disk is full, with the room that it has for deletes. The caller
    /// then starts only messages that free space there, and each is marked as such.
    delete_room: Option<u64>,
    window: Window,
    pacer: Pacer,
    compressor: Compressor,
    /// The start of a message that the peer has kept from an earlier connection.
    resumable: Option<PartialMessage>,
    /// The number of messages so far.
    message_count: u64,
    /// A moving average of the messages' lengths.
    mean_message_bytes: u64,
    /// When the peer last acked new bytes, or when bytes left with none outstanding.
    progressed_at: Duration,
    /// The timer for the next resend. It is set exactly while the link is stalled.
    resend: RetryTimer,
    /// A moving average of the time from a message's first piece to its ack.
    ack_delay: Option<Duration>,
}

impl<T> Sender<T> {
    /// `resumable` is what the peer's handshake says that it has of a message which was cut off.
    pub(crate) fn new(
        now: Duration,
        connection: ConnectionId,
        peer: ServerName,
        settings: LinkSettings,
        resumable: Option<PartialMessage>,
    ) -> Self {
        Self {
            connection,
            peer,
            settings,
            messages: SendProgress::default(),
            sent: 0,
            pieces: VecDeque::new(),
            spent: 0,
            credit: 0,
            delete_room: None,
            window: Window::new(settings.max_in_flight_bytes, now),
            pacer: Pacer::default(),
            compressor: Compressor::default(),
            resumable,
            message_count: 0,
            mean_message_bytes: 1024,
            progressed_at: Duration::ZERO,
            resend: RetryTimer::new(settings.stall_after, settings.retry_max),
            ack_delay: None,
        }
    }

    /// Whether another message may start.
    pub(crate) fn has_room(&self) -> bool {
        self.unsent_bytes() == 0
            && self.free_window() > 0
            && self.in_flight() < self.window()
            && self.has_credit()
    }

    pub(crate) fn has_credit(&self) -> bool {
        self.spent < self.credit
    }

    /// The room that the peer has for deletes, if its disk is full and it takes nothing else.
    pub(crate) fn delete_room(&self) -> Option<u64> {
        self.delete_room
    }

    pub(crate) fn set_delete_room(&mut self, room: Option<u64>) {
        self.delete_room = room;
    }

    fn unsent_bytes(&self) -> u64 {
        self.messages.end() - self.sent
    }

    fn bytes_in_flight(&self) -> u64 {
        self.sent - self.messages.acked()
    }

    /// The bytes that the window lets leave now.
    fn free_window(&self) -> u64 {
        if self.is_stalled() {
            return 0;
        }
        self.window.bytes().saturating_sub(self.bytes_in_flight())
    }

    /// About how many bytes the next message should hold.
    pub(crate) fn message_target(&self) -> u64 {
        (self.window.bytes() / 4).clamp(SMALLEST_MESSAGE, LARGEST_MESSAGE)
    }

    /// The pace of sending in bytes a second: the lower of the window's and the operator's cap.
    fn rate(&self) -> Option<f64> {
        let cap = self.settings.rate.map(|rate| rate as f64);
        [self.window.rate(), cap].into_iter().flatten().reduce(f64::min)
    }

    /// Starts a message, and gives the offset at which it ends. The last one must have left.
    pub(crate) fn push(
        &mut self,
        now: Duration,
        out: &mut Effects,
        message: &Message,
        tag: T,
    ) -> u64 {
        assert_eq!(self.unsent_bytes(), 0, "messages leave one after another");
        let mut bytes = message.to_bytes();
        if self.settings.compress {
            let rate = self.rate().unwrap_or(0.0);
            bytes = self.compressor.compress(bytes, rate);
        }
        if self.delete_room.is_some() {
            out.send(self.connection, ImmediateFrame::Freeing { offset: self.sent });
        }
        self.skip_what_the_peer_has(now, out, &bytes);
        let length = bytes.len() as u64;
        let end = self.messages.end() + length;
        self.messages.push(length, Unacked { end, bytes, sent_at: None, tag });
        self.message_count += 1;
        self.mean_message_bytes = (self.mean_message_bytes + length) / 2;
        self.spent += message.cost();
        self.transmit(now, out);
        end
    }

    /// If the next message begins with what the peer kept of the last connection, goes on from
    /// there.
    fn skip_what_the_peer_has(&mut self, now: Duration, out: &mut Effects, message: &[u8]) {
        let Some(partial) = self.resumable else { return };
        let is_its_start = self.message_count < RESUMABLE_MESSAGES
            && partial.length < message.len() as u64
            && Hash::of(&message[..partial.length as usize]) == partial.hash;
        if is_its_start {
            out.send(self.connection, ImmediateFrame::Resume { offset: self.sent });
            self.resumable = None;
            self.sent += partial.length;
            self.progressed_at = now;
        }
    }

    fn piece_bytes(&self) -> u64 {
        // Under a low rate cap too, a piece leaves several times a second.
        let by_cap = self.settings.rate.map_or(u64::MAX, |rate| rate.div_ceil(8));
        self.window.piece_bytes().min(by_cap)
    }

    /// The length of the next piece, if the window has room for all of it. Sending into a smaller
    /// gap would fill the link with tiny frames.
    fn next_piece(&self) -> Option<u64> {
        let length = self.piece_bytes().min(self.window.bytes()).min(self.unsent_bytes());
        (1..=self.free_window()).contains(&length).then_some(length)
    }

    /// Sends as much of the newest message as the window and the pacer allow.
    pub(crate) fn transmit(&mut self, now: Duration, out: &mut Effects) {
        let rate = self.rate();
        while let Some(length) = self.next_piece()
            && self.pacer.next_at() <= now
        {
            if self.bytes_in_flight() == 0 {
                self.progressed_at = now;
            }
            let message = self
                .messages
                .item_after(self.sent)
                .expect("unsent bytes belong to a message in flight");
            message.sent_at.get_or_insert(now);
            out.send(self.connection, message.piece(self.sent, length));
            self.sent += length;
            self.pacer.sent(now, length, rate);
            let piece = self.window.sent(now, self.bytes_in_flight(), self.unsent_bytes() == 0);
            self.pieces.push_back((self.sent, piece));
        }
    }

    /// Takes an ack, and gives the tag of each message that is now on the peer's disk.
    pub(crate) fn acked(
        &mut self,
        now: Duration,
        out: &mut Effects,
        ack: &Ack,
    ) -> Result<Vec<T>, PeerError> {
        ensure(ack.received <= self.sent, "an ack covers bytes that were never sent")?;
        let newly_acked =
            self.messages.ack(ack.received).expect("what has been sent has been pushed");
        if newly_acked > 0 {
            self.adjust_window(now, ack, newly_acked);
            self.progressed_at = now;
            self.resend.reset();
        } else if ack.credit > self.credit {
            // The peer has room again, so a stalled link need not sit out its wait.
            self.hurry(now);
        }
        self.credit = self.credit.max(ack.credit);
        let mut tags = Vec::new();
        while let Some(message) = self.messages.pop_acked() {
            let delay = now - message.sent_at.unwrap_or(now);
            self.ack_delay = Some(self.ack_delay.map_or(delay, |mean| (mean * 3 + delay) / 4));
            out.report(Event::Acked { peer: self.peer.clone(), delay });
            tags.push(message.tag);
        }
        Ok(tags)
    }

    /// Gives the window one sample of delay from the pieces that `ack` covers.
    fn adjust_window(&mut self, now: Duration, ack: &Ack, newly_acked: u64) {
        // The newest piece waited least for the ack. If any waited for a sync, the newest of those
        // is taken, because it also measures the peer's disk.
        let mut sample: Option<SentPiece> = None;
        while let Some((_, piece)) = self.pieces.pop_front_if(|(end, _)| *end <= ack.received) {
            if piece.waits_for_sync || !sample.as_ref().is_some_and(|older| older.waits_for_sync) {
                sample = Some(piece);
            }
        }
        if self.is_stalled() {
            self.pieces.clear();
            self.window.restart(now);
        } else if let Some(piece) = sample {
            self.window.acked(now, newly_acked, &piece, Duration::from_micros(ack.clock_us));
        }
    }

    /// When the next piece may leave or the oldest message is resent, whichever is first.
    pub(crate) fn due(&self) -> Option<Duration> {
        let next_piece = self.next_piece().map(|_| self.pacer.next_at());
        [next_piece, self.resend_at()].into_iter().flatten().min()
    }

    /// When the oldest message is next resent, unless the peer acks more bytes first.
    pub(crate) fn resend_at(&self) -> Option<Duration> {
        if self.is_stalled() {
            return self.resend.due();
        }
        (self.bytes_in_flight() > 0).then(|| self.progressed_at + self.settings.stall_after)
    }

    /// Resends the unacked part of the oldest message, if its time has come. The link is then
    /// stalled.
    pub(crate) fn resend_if_due(&mut self, now: Duration, random: &Random, out: &mut Effects) {
        if self.resend_at().is_none_or(|due| due > now) {
            return;
        }
        let Some(oldest) = self.messages.items().next() else { return };
        let end = oldest.end.min(self.sent);
        let piece_bytes = self.piece_bytes();
        for offset in (self.messages.acked()..end).step_by(piece_bytes as usize) {
            out.send(self.connection, oldest.piece(offset, piece_bytes.min(end - offset)));
        }
        out.report(Event::Retransmitted { peer: self.peer.clone() });
        self.resend.wait(now, random);
    }

    /// Makes the next resend of a stalled link due at once.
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

    /// The tag of the oldest unacked message, which is the one that the peer may have a part of.
    pub(crate) fn oldest(&self) -> Option<&T> {
        self.messages.items().next().map(|message| &message.tag)
    }

    /// The number of unacked messages.
    pub(crate) fn in_flight(&self) -> u64 {
        self.messages.len() as u64
    }

    /// The number of messages that may be in flight: enough of the recent size to fill the window.
    pub(crate) fn window(&self) -> u64 {
        let to_fill = self.window.bytes() / self.mean_message_bytes.max(1) + 2;
        to_fill.min(self.settings.max_in_flight)
    }

    pub(crate) fn window_bytes(&self) -> u64 {
        self.window.bytes()
    }

    pub(crate) fn ack_delay(&self) -> Option<Duration> {
        self.ack_delay
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::Frame;

    use super::*;
    use crate::server::core::base::Action;

    const START: Duration = Duration::ZERO;

    fn sender(resumable: Option<PartialMessage>) -> Sender<char> {
        let settings = LinkSettings { compress: false, ..LinkSettings::default() };
        Sender::new(START, ConnectionId(1), "north".parse().unwrap(), settings, resumable)
    }

    fn message(length: usize) -> Message {
        Message::Answer(vec![7; length].into())
    }

    fn ack(received: u64) -> Ack {
        Ack { received, credit: u64::MAX, ..Ack::default() }
    }

    /// The offsets from the first data byte that has left to the last.
    fn data_sent(out: &mut Effects) -> std::ops::Range<u64> {
        let mut range = None;
        while let Some(action) = out.next_action() {
            if let Action::Send(_, Frame::Data { offset, bytes, .. }) = action {
                range.get_or_insert(offset..offset).end = offset + bytes.len() as u64;
            }
        }
        range.unwrap_or_default()
    }

    #[test]
    fn nothing_starts_without_credit_and_no_more_than_the_window_leaves() {
        let mut sender = sender(None);
        let mut out = Effects::default();
        assert!(!sender.has_room());
        sender.acked(START, &mut out, &ack(0)).unwrap();
        assert!(sender.has_room());
        sender.push(START, &mut out, &message(100_000), 'a');
        assert!((15_000..=sender.window_bytes()).contains(&data_sent(&mut out).end));
        assert!(!sender.has_room());
    }

    #[test]
    fn a_tag_comes_back_only_when_its_whole_message_is_acked() {
        let mut sender = sender(None);
        let mut out = Effects::default();
        let first = sender.push(START, &mut out, &message(3000), 'a');
        let second = sender.push(START, &mut out, &message(3000), 'b');
        assert_eq!(sender.acked(START, &mut out, &ack(first - 1)).unwrap(), []);
        assert!(sender.acked(START, &mut out, &ack(second + 1)).is_err());
        assert_eq!(sender.acked(START, &mut out, &ack(second)).unwrap(), ['a', 'b']);
    }

    #[test]
    fn a_stalled_link_resends_only_the_unacked_part_of_the_oldest_message() {
        let mut sender = sender(None);
        let mut out = Effects::default();
        let first = sender.push(START, &mut out, &message(3000), 'a');
        sender.push(START, &mut out, &message(3000), 'b');
        sender.acked(START, &mut out, &ack(1400)).unwrap();
        data_sent(&mut out);

        let stall = LinkSettings::default().stall_after;
        assert_eq!(sender.due(), Some(stall));
        sender.resend_if_due(stall, &Random::with_seed(1), &mut out);
        assert_eq!(data_sent(&mut out), 1400..first);
        assert!(sender.is_stalled() && !sender.has_room());

        sender.acked(stall, &mut out, &ack(first)).unwrap();
        assert!(!sender.is_stalled());
        assert_eq!(sender.window_bytes(), 4096);
    }

    #[test]
    fn a_message_resumes_only_if_the_peer_has_its_very_start() {
        let start = Hash::of(&message(3000).to_bytes()[..2000]);
        for (hash, first_byte) in [(start, 2000), (Hash::of(b"another"), 0)] {
            let mut out = Effects::default();
            let end = sender(Some(PartialMessage { length: 2000, hash })).push(
                START,
                &mut out,
                &message(3000),
                'a',
            );
            assert_eq!(data_sent(&mut out), first_byte..end);
        }
    }
}
