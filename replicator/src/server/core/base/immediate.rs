//! The frames that may be sent to a peer without waiting for a sync.
//!
//! A part of the protocol can send at once only an [`ImmediateFrame`], and none of those says that
//! anything is on this server's disk. Every frame that does describe stored data is left out on
//! purpose: acks, commit notices, outcomes, hellos, welcomes, marks and gossip.
//! [`Effects`](super::Effects) sends those only against proof of a sync. Add a variant here only if
//! a crash just after sending it cannot make it untrue.

use bytes::Bytes;
use tidepost_wire::{Frame, Goodbye, Introduction, Lineage, Question, StreamName, Twins};

/// A [`Frame`] that promises nothing about the sender's disk. Each variant is the frame of that
/// name.
#[derive(Debug)]
pub(crate) enum ImmediateFrame {
    Lineage(Lineage),
    Introduction(Introduction),
    Goodbye(Goodbye),
    Data { offset: u64, ends_message: bool, bytes: Bytes },
    Resume { offset: u64 },
    AskMarks { page: u64 },
    Diverged(StreamName),
    Agreed(StreamName),
    Renew(Vec<StreamName>),
    Question(u64, Question),
    Probe(u64),
    ProbeReply(u64),
    Twins(Box<Twins>),
    Flush(u64),
    Flushed(u64),
    Full { number: u64, delete_room: Option<u64>, streams: Vec<StreamName> },
    Freeing { offset: u64 },
    BrokenCopies(Vec<StreamName>),
}

impl From<ImmediateFrame> for Frame {
    fn from(frame: ImmediateFrame) -> Self {
        match frame {
            ImmediateFrame::Lineage(lineage) => Self::Lineage(lineage),
            ImmediateFrame::Introduction(introduction) => Self::Introduction(introduction),
            ImmediateFrame::Goodbye(goodbye) => Self::Goodbye(goodbye),
            ImmediateFrame::Data { offset, ends_message, bytes } => {
                Self::Data { offset, ends_message, bytes }
            }
            ImmediateFrame::Resume { offset } => Self::Resume { offset },
            ImmediateFrame::AskMarks { page } => Self::AskMarks { page },
            ImmediateFrame::Diverged(stream) => Self::Diverged(stream),
            ImmediateFrame::Agreed(stream) => Self::Agreed(stream),
            ImmediateFrame::Renew(streams) => Self::Renew(streams),
            ImmediateFrame::Question(number, question) => Self::Question(number, question),
            ImmediateFrame::Probe(instance) => Self::Probe(instance),
            ImmediateFrame::ProbeReply(instance) => Self::ProbeReply(instance),
            ImmediateFrame::Twins(twins) => Self::Twins(twins),
            ImmediateFrame::Flush(token) => Self::Flush(token),
            ImmediateFrame::Flushed(token) => Self::Flushed(token),
            ImmediateFrame::Full { number, delete_room, streams } => {
                Self::Full { number, delete_room, streams }
            }
            ImmediateFrame::Freeing { offset } => Self::Freeing { offset },
            ImmediateFrame::BrokenCopies(streams) => Self::BrokenCopies(streams),
        }
    }
}
