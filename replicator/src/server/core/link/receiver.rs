//! The receiving half of a connection: it joins pieces into messages, and decides what to ack.
//!
//! A whole message is acked only once it is on disk. The caller must store each message in the open
//! transaction before it calls [`Receiver::ack_after_sync`]. That leaves the counts to be acked,
//! called marks, at the store's gate, which holds them until the transaction is synced and then
//! returns them as [`Synced`]. Pieces of a message that is not whole yet are acked as they come,
//! which promises nothing: the sender keeps a message until all of it is acked. The receiver writes
//! no table.
//!
//! Each ack also carries credit, which bounds how much the peer may add to this server's inbound
//! queues.

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::Store;
use tidepost_wire::{Message, Position, limits};

use super::RESUMABLE_MESSAGES;
use crate::server::core::base::{
    AckMarks, ConnectionId, Effect, Effects, FlowControl, PeerError, Synced, ensure,
};

/// Receives the messages of one connection. Offsets count its data bytes from zero.
#[derive(Default)]
pub(crate) struct Receiver {
    /// The offset through which bytes have been taken.
    received: u64,
    /// The offset at which the last whole message ends.
    message_end: u64,
    /// The bytes from `message_end` to `received`. They never pass the limit of one message.
    incomplete: Vec<u8>,
    /// The start of a message from an earlier connection, which the peer may resume.
    resumable: Vec<u8>,
    /// The number of whole messages so far.
    message_count: u64,
    /// The cost of all those messages. The peer may start another while this is below `credit`.
    spent: u64,
    /// The highest credit that has been given. Credit is never taken back.
    credit: u64,
    /// The marks that were last sent through the gate.
    awaited: AckMarks,
    /// The marks that last came back from the gate. An ack says no more than these of the disk.
    synced: Synced<AckMarks>,
    /// The marks in the last ack.
    last_marks: AckMarks,
    /// The rest of the last ack.
    last_flow: FlowControl,
    /// Whether an ack is due even if it says nothing new.
    must_ack: bool,
}

impl Receiver {
    /// `resumable` is what the last connection's receiver had of a message that was cut off.
    pub(crate) fn new(resumable: Vec<u8>) -> Self {
        Self { resumable, must_ack: true, ..Self::default() }
    }

    /// What the next connection may resume, so that a link that flaps still carries a large delta.
    pub(crate) fn into_partial(self) -> Vec<u8> {
        if self.incomplete.is_empty() { self.resumable } else { self.incomplete }
    }

    /// The offset at which the last whole message ends, and so the next begins.
    pub(crate) fn message_end(&self) -> u64 {
        self.message_end
    }

    /// The peer says that the message at `offset` starts with the bytes that were kept.
    pub(crate) fn resume(&mut self, offset: u64) -> Result<(), PeerError> {
        if offset < self.received {
            return Ok(());
        }
        ensure(
            offset == self.received && self.incomplete.is_empty(),
            "a message was resumed out of order",
        )?;
        let start = mem::take(&mut self.resumable);
        self.piece(offset, false, start.into())?;
        Ok(())
    }

    /// Takes a piece, and gives the message that it completes. A repeat is only acked again.
    pub(crate) fn piece(
        &mut self,
        offset: u64,
        ends_message: bool,
        bytes: Bytes,
    ) -> Result<Option<Message>, PeerError> {
        ensure(
            offset <= self.received && !bytes.is_empty(),
            "a piece of data is empty or out of order",
        )?;
        if offset + bytes.len() as u64 <= self.received {
            self.repeat();
            return Ok(None);
        }
        let new_bytes = bytes.slice((self.received - offset) as usize..);
        let starts_message = self.incomplete.is_empty();
        ensure(!starts_message || self.spent < self.credit, "a message was sent without credit")?;
        if self.incomplete.len() + new_bytes.len() > limits::MESSAGE_BYTES {
            self.incomplete = Vec::new();
            let detail = "a message is longer than the limit of 18 MiB".into();
            return Err(PeerError::Link { reason: "too_large", detail });
        }
        self.received += new_bytes.len() as u64;
        if starts_message && ends_message {
            return self.complete(&new_bytes).map(Some);
        }
        self.incomplete.extend_from_slice(&new_bytes);
        if !ends_message {
            return Ok(None);
        }
        let whole = mem::take(&mut self.incomplete).into();
        self.complete(&whole).map(Some)
    }

    /// Decodes the message that ends at `received`, and charges it to the peer's credit.
    fn complete(&mut self, bytes: &Bytes) -> Result<Message, PeerError> {
        let message = Message::from_bytes(bytes)?;
        self.message_end = self.received;
        self.message_count += 1;
        self.spent += message.cost();
        if self.message_count == RESUMABLE_MESSAGES {
            self.resumable = Vec::new();
        }
        Ok(message)
    }

    /// Arranges to ack all whole messages so far, once what has been written for them is on disk.
    /// The same ack reports two more counts: `committed`, the peer's messages of history that have
    /// committed here, and `settled`, its frames of write outcomes that are stored.
    pub(crate) fn ack_after_sync(
        &mut self,
        store: &Store,
        out: &mut Effects,
        connection: ConnectionId,
        committed: u64,
        settled: u64,
    ) {
        let marks = AckMarks { message_end: self.message_end, committed, settled };
        if marks != self.awaited {
            self.awaited = marks;
            out.after_sync(store, Effect::Ack(connection, marks));
        }
    }

    /// Takes marks that have come back from the gate.
    pub(crate) fn synced(&mut self, marks: Synced<AckMarks>) {
        let in_order = self.synced.get().message_end..=self.message_end;
        assert!(
            in_order.contains(&marks.get().message_end),
            "marks come back in order, and only for whole messages"
        );
        self.synced = marks;
    }

    /// Makes the next [`Receiver::send_ack`] send one, even if it says nothing new.
    pub(crate) fn repeat(&mut self) {
        self.must_ack = true;
    }

    /// Sends an ack if there is anything new to say, and tells whether it did.
    ///
    /// The peer may send `room` more, measured by `Message::cost`. `announced` is the position, in
    /// this server's log of commits, of the newest history that it has for the peer, if that is
    /// known.
    pub(crate) fn send_ack(
        &mut self,
        now: Duration,
        out: &mut Effects,
        connection: ConnectionId,
        room: u64,
        announced: Option<Position>,
    ) -> bool {
        let marks = *self.synced.get();
        let flow = FlowControl {
            partial_bytes: self.ackable_partial_bytes(),
            credit: self.credit,
            announced,
        };
        let is_news = marks != self.last_marks || flow != self.last_flow;
        // A little more credit is not worth an ack while the peer has plenty.
        let needs_credit = self.credit.saturating_sub(self.spent) < room.div_ceil(2);
        if !(self.must_ack || is_news || needs_credit) {
            return false;
        }
        if room > 0 {
            self.credit = self.credit.max(self.spent + room);
        }
        self.must_ack = false;
        self.last_marks = marks;
        self.last_flow = FlowControl { credit: self.credit, ..flow };
        out.send_ack(connection, self.synced, self.last_flow, now);
        true
    }

    /// The bytes beyond the last synced message that may be acked. They never complete a message.
    fn ackable_partial_bytes(&self) -> u64 {
        let synced_end = self.synced.get().message_end;
        if synced_end == self.message_end {
            return self.received - synced_end;
        }
        // A whole message waits for the disk, so the ack stays where it was.
        let last_acked = self.last_marks.message_end + self.last_flow.partial_bytes;
        assert!(last_acked < self.message_end, "a whole message is acked only once it is on disk");
        last_acked.saturating_sub(synced_end)
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::Frame;

    use super::*;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::base::{Action, Released};

    const CONNECTION: ConnectionId = ConnectionId(1);

    fn message() -> Bytes {
        Message::Answer(vec![7; 100].into()).to_bytes()
    }

    /// The bytes that the next ack covers, if one is sent.
    fn acked(receiver: &mut Receiver, room: u64) -> Option<u64> {
        let mut out = Effects::default();
        receiver.send_ack(Duration::ZERO, &mut out, CONNECTION, room, None);
        match out.next_action()? {
            Action::Send(_, Frame::Ack(ack)) => Some(ack.received),
            other => panic!("{other:?}"),
        }
    }

    fn with_credit(resumable: Vec<u8>, room: u64) -> Receiver {
        let mut receiver = Receiver::new(resumable);
        assert_eq!(acked(&mut receiver, room), Some(0));
        receiver
    }

    #[test]
    fn the_last_byte_of_a_message_is_acked_only_after_the_sync() {
        let mut server = Fixture::new("north");
        let mut receiver = with_credit(Vec::new(), 1 << 20);
        let length = message().len() as u64;
        assert!(receiver.piece(0, false, message().slice(..40)).unwrap().is_none());
        assert_eq!(acked(&mut receiver, 0), Some(40));

        assert!(receiver.piece(40, true, message().slice(40..)).unwrap().is_some());
        server.store.request_commit();
        receiver.ack_after_sync(&server.store, &mut server.out, CONNECTION, 0, 0);
        assert!(server.out.release(&server.store).is_none());
        receiver.piece(length, false, message().slice(..10)).unwrap();
        receiver.repeat();
        assert_eq!(acked(&mut receiver, 0), Some(40));

        let Some(Released::Ack(_, marks)) = server.sync().pop() else {
            panic!("no marks came back")
        };
        receiver.synced(marks);
        assert_eq!(acked(&mut receiver, 0), Some(length + 10));
        assert_eq!(acked(&mut receiver, 0), None);
    }

    #[test]
    fn resent_bytes_are_taken_once_and_a_hole_is_an_error() {
        let mut receiver = with_credit(Vec::new(), 1 << 20);
        receiver.piece(0, false, message().slice(..40)).unwrap();
        assert!(receiver.piece(41, true, message().slice(41..)).is_err());
        let whole = receiver.piece(20, true, message().slice(20..)).unwrap().unwrap();
        assert_eq!(whole.to_bytes(), message());
        assert!(receiver.piece(0, true, message()).unwrap().is_none());
    }

    #[test]
    fn one_message_may_pass_the_credit_and_no_other_may_start() {
        let mut receiver = with_credit(Vec::new(), 1);
        assert!(receiver.piece(0, true, message()).unwrap().is_some());
        assert!(receiver.piece(message().len() as u64, true, message()).is_err());
    }

    #[test]
    fn a_message_that_was_cut_off_goes_on_over_the_next_connection() {
        let mut first = with_credit(Vec::new(), 1 << 20);
        first.piece(0, false, message().slice(..40)).unwrap();
        let mut second = with_credit(first.into_partial(), 1 << 20);
        second.resume(0).unwrap();
        let whole = second.piece(40, true, message().slice(40..)).unwrap().unwrap();
        assert_eq!(whole.to_bytes(), message());
    }
}
