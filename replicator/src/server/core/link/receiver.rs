//! The receiving half of a connection: pieces into messages, and the one road to an ack.

use std::mem;

use bytes::Bytes;
use tidepost_queues::Store;
use tidepost_wire::{Message, Position, limits};

use super::RESUMABLE_MESSAGES;
use crate::server::core::base::{AckMarks, ConnectionId, Effect, Effects, FlowControl, PeerError, Synced, ensure};

#[derive(Default)]
pub(crate) struct Receiver {
    /// The data bytes taken, the end of the last whole message, and the pieces so far of the next.
    received: u64,
    message_end: u64,
    pieces: Vec<u8>,
    /// The start of a message from an earlier connection, which the peer may resume.
    partial: Vec<u8>,
    messages: u64,
    /// The cost of all messages taken, and the most that the peer has been allowed.
    accepted: u64,
    credit: u64,
    /// What was last put behind the gate, and what last came back through it.
    vouched: AckMarks,
    durable: Synced<AckMarks>,
    told: (AckMarks, FlowControl),
    must_tell: bool,
}

impl Receiver {
    pub(crate) fn new(partial: Vec<u8>) -> Self {
        Self { partial, must_tell: true, ..Self::default() }
    }

    /// What the next connection may resume, so that a link that flaps still carries a large delta.
    pub(crate) fn into_partial(self) -> Vec<u8> {
        if self.pieces.is_empty() { self.partial } else { self.pieces }
    }

    pub(crate) fn resume(&mut self, offset: u64) -> Result<(), PeerError> {
        if offset < self.received {
            return Ok(());
        }
        ensure(offset == self.received && self.pieces.is_empty(), "a message was resumed out of order")?;
        let partial = mem::take(&mut self.partial);
        self.piece(offset, false, partial.into()).map(drop)
    }

    /// Takes a piece, and gives the message that it completes. A repeat is only acked again.
    pub(crate) fn piece(
        &mut self,
        offset: u64,
        ends_message: bool,
        bytes: Bytes,
    ) -> Result<Option<Message>, PeerError> {
        ensure(offset <= self.received && !bytes.is_empty(), "a piece of data is empty or out of order")?;
        if offset + bytes.len() as u64 <= self.received {
            self.repeat();
            return Ok(None);
        }
        let bytes = bytes.slice((self.received - offset) as usize..);
        ensure(!self.pieces.is_empty() || self.accepted < self.credit, "a message was sent without credit")?;
        if self.pieces.len() + bytes.len() > limits::MESSAGE_BYTES {
            self.pieces = Vec::new();
            return Err(PeerError::Link {
                reason: "too_large",
                detail: "a message is longer than the limit of 18 MiB".into(),
            });
        }
        self.received += bytes.len() as u64;
        let whole = if ends_message && self.pieces.is_empty() {
            bytes
        } else {
            self.pieces.extend_from_slice(&bytes);
            if !ends_message {
                return Ok(None);
            }
            mem::take(&mut self.pieces).into()
        };
        let message = Message::from_bytes(&whole)?;
        (self.message_end, self.messages) = (self.received, self.messages + 1);
        self.accepted += message.cost();
        if self.messages == RESUMABLE_MESSAGES {
            self.partial = Vec::new();
        }
        Ok(Some(message))
    }

    /// Asks for an ack of all that has been taken, committed and settled. It leaves after the sync.
    pub(crate) fn vouch(&mut self, store: &Store, out: &mut Effects, on: ConnectionId, committed: u64, settled: u64) {
        let vouched = AckMarks { message_end: self.message_end, committed, settled };
        if mem::replace(&mut self.vouched, vouched) != vouched {
            out.after_sync(store, Effect::Ack(on, vouched));
        }
    }

    pub(crate) fn acknowledge(&mut self, marks: Synced<AckMarks>) {
        self.durable = marks;
    }

    pub(crate) fn repeat(&mut self) {
        self.must_tell = true;
    }

    pub(crate) fn ack(&mut self, room: u64, announced: Option<Position>) -> Option<(Synced<AckMarks>, FlowControl)> {
        let marks = *self.durable.get();
        let (told_marks, told_flow) = self.told;
        let told_received = told_marks.message_end + told_flow.partial_bytes;
        let received =
            if marks.message_end == self.message_end { self.received } else { marks.message_end.max(told_received) };
        let flow = FlowControl { partial_bytes: received - marks.message_end, credit: self.credit, announced };
        let wants_credit = self.credit.saturating_sub(self.accepted) < room.div_ceil(2);
        if !mem::take(&mut self.must_tell) && (marks, flow) == self.told && !wants_credit {
            return None;
        }
        self.credit = self.credit.max(if room > 0 { self.accepted + room } else { 0 });
        self.told = (marks, FlowControl { credit: self.credit, ..flow });
        Some((self.durable, self.told.1))
    }
}
