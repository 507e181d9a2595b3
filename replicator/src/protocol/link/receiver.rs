//! The receiving half of a connection: pieces into messages, and the one road to an ack.

use std::mem;

use bytes::Bytes;
use tidepost_wire::{Ack, Message, Position, limits};

use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Effect, Trouble, ensure};

/// How much of the inbound FIFOs one peer may fill, in the cost that credit counts. A message may
/// start while any of it is free, so the share can be passed by one message.
const SHARE: u64 = 64 << 20;

/// The parts of an ack that say something is on disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Vouched {
    received: u64,
    committed: u64,
    settled: u64,
}

#[derive(Default)]
pub(crate) struct Receiver {
    /// The data bytes taken, and the pieces so far of the message that they end in.
    received: u64,
    pieces: Vec<u8>,
    /// The cost of all messages taken.
    accepted: u64,
    /// What was last put behind the gate.
    vouched: Vouched,
    ack: Ack,
    told: Option<Ack>,
}

impl Receiver {
    /// Takes a piece, and gives the message that it completes. A repeat is only acked again.
    pub(crate) fn piece(&mut self, offset: u64, ends_message: bool, bytes: Bytes) -> Result<Option<Message>, Trouble> {
        ensure(offset <= self.received && !bytes.is_empty(), "a piece of data is empty or out of order")?;
        if offset + bytes.len() as u64 <= self.received {
            self.told = None;
            return Ok(None);
        }
        let bytes = bytes.slice((self.received - offset) as usize..);
        ensure(!self.pieces.is_empty() || self.accepted < self.ack.credit, "a message was sent without credit")?;
        ensure(self.pieces.len() + bytes.len() <= limits::MESSAGE_BYTES, "a message is longer than 18 MiB")?;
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
        self.accepted += message.cost();
        Ok(Some(message))
    }

    /// Asks for an ack of all that has been taken, committed and settled. It leaves after the sync.
    pub(crate) fn vouch(&mut self, cx: &mut Context, on: ConnectionId, committed: u64, settled: u64) {
        let vouched = Vouched { received: self.received, committed, settled };
        if mem::replace(&mut self.vouched, vouched) != vouched {
            cx.after_sync(Effect::Ack(on, vouched));
        }
    }

    /// Takes what came back through the gate. Nothing else sets these parts of an ack.
    pub(crate) fn acknowledge(&mut self, Vouched { received, committed, settled }: Vouched) {
        self.ack = Ack { received, committed, settled, ..self.ack };
    }

    /// Makes the next [`Receiver::ack`] give one, even if it says nothing new.
    pub(crate) fn repeat(&mut self) {
        self.told = None;
    }

    /// The ack to send now, if there is news. `held` is what the peer has in the FIFOs.
    pub(crate) fn ack(&mut self, held: u64, announced: Option<Position>) -> Option<Ack> {
        let credit = self.ack.credit.max(self.accepted + SHARE.saturating_sub(held));
        let ack = Ack { credit, announced, ..self.ack };
        // A little more credit is no news while the peer has plenty.
        let plenty = self.ack.credit > self.accepted + SHARE / 2;
        if self.told == Some(if plenty { Ack { credit: self.ack.credit, ..ack } } else { ack }) {
            return None;
        }
        (self.ack, self.told) = (ack, Some(ack));
        Some(ack)
    }

    /// More than an honest peer can leave in a FIFO.
    pub(crate) const EXCESS: u64 = 2 * SHARE;
}
