//! The frames of a link. Each is a big-endian `u32` length and then that many bytes of postcard.
//!
//! Postcard has no field tags, so a released frame never changes: new variants go at the end, and
//! each needs one of the [`Capabilities`]. docs/wire-format.md has the rules.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::capability::{Capabilities, Introduction, Twins};
use crate::base::codec::{Malformed, at_most, ensure, read_framed, write_framed};
use crate::base::hash::Hash;
use crate::base::id::{DeltaId, LaneId, Position};
use crate::base::invite::{JoinRequest, Joining};
use crate::base::key::PublicKey;
use crate::base::limits;
use crate::base::lineage::Lineage;
use crate::base::name::{ServerName, StreamName};
use crate::data::grant::{Grants, Pattern};
use crate::data::outcome::SealedOutcomes;
use crate::data::proof::CommitProof;
use crate::data::question::Question;
use crate::data::stream::Mark;
use crate::mesh::gossip::Gossip;

/// The versions of the protocol between peers, newest first, as TLS negotiates them (ALPN).
///
/// Version 2 adds only the [`Introduction`]. A link of version 1 is the same as one with no capabilities.
pub const PROTOCOLS: &[&[u8]] = &[b"tidepost/2", b"tidepost/1"];

/// What TLS negotiates for a connection that only presents an invite.
pub const JOIN_PROTOCOL: &[u8] = b"tidepost-join/1";

/// How far a follower has committed what one host offers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Stands for the patterns that chose the streams. With other patterns the cursor is void.
    pub view: Hash,
    pub reach: BranchPosition,
}

/// A place in a host's commit index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchPosition {
    pub position: Position,
    /// The random number of the start at which the host committed it. A host that has lost it has another there.
    #[serde(with = "postcard::fixint::be")]
    pub branch: u64,
}

/// One of the sender's lanes to the receiver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneOffer {
    pub lane: LaneId,
    /// The sender has settled the lane through this number, and resends nothing at or below it.
    pub floor: u64,
    pub acked: u64,
    pub length: u64,
}

/// The first frame in each direction, after the lineage.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub from: ServerName,
    pub to: ServerName,
    /// The receiver's former keys, as the sender knows them. It proves nothing, and is only shown to the operator.
    #[serde(deserialize_with = "at_most::<{ limits::FORMER_KEYS }, _, _>")]
    pub former_keys: Vec<PublicKey>,
    /// The sender drops a link that is silent for this long.
    pub dead_after_ms: u64,
    /// What the receiver may do with the sender's streams.
    pub grants: Grants,
    /// The most record bytes that the sender admits in one delta.
    pub max_delta: u64,
    /// Which of the receiver's streams the sender wants a copy of.
    #[serde(deserialize_with = "at_most::<{ limits::PATTERNS }, _, _>")]
    pub follow: Vec<Pattern>,
    /// Whether it does without what they held when it first asked.
    pub follows_from_now: bool,
    pub cursor: Option<Cursor>,
    /// Whether its copies may hold history that came by relay or bundle, of which `reach` tells nothing.
    pub has_carried_history: bool,
    /// How far the receiver had committed when it last sent a notice.
    pub reach: BranchPosition,
    /// The sender's lanes that are not wholly settled, and its newest, oldest first.
    #[serde(deserialize_with = "at_most::<{ limits::HELLO_LANES }, _, _>")]
    pub lanes: Vec<LaneOffer>,
    /// The start of a message that the sender was receiving when the last connection ended.
    pub partial: Option<Partial>,
    /// If the sender is a cluster, the epoch of its coordinator. Otherwise 0.
    pub epoch: u64,
}

/// The first bytes of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partial {
    pub length: u64,
    pub hash: Hash,
}

/// All that a receiver has to tell a sender, counted from the start of the connection. It is also
/// the heartbeat.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// Data bytes taken. Every message that ends within them is on disk.
    pub received: u64,
    /// A message may start while the cost of those before it is below this.
    pub credit: u64,
    /// History messages committed: the ack of their notices.
    pub committed: u64,
    /// Outcome frames whose outcomes are on disk.
    pub settled: u64,
    /// The position of the newest run that the sender of this ack has for its follower, once known.
    pub announced: Option<Position>,
    /// When it was sent, in microseconds on the sender's monotonic clock. Only differences mean anything.
    pub clock_us: u64,
}

/// Why a server ends a connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Goodbye {
    /// Nothing is wrong: it is stopping, or its settings changed, or it has another connection.
    Leaving,
    /// It does not know the other side by this key and name.
    Refused(String),
    /// It met something that it cannot go on from.
    Fault(String),
}

/// One thing said on a link.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    Hello(Box<Hello>),
    /// The answer to a hello: how far each of its lanes is on the host's disk. A host that is recovering holds it back.
    Welcome {
        #[serde(deserialize_with = "at_most::<{ limits::HELLO_LANES }, _, _>")]
        held: Vec<u64>,
    },
    Goodbye(Goodbye),
    /// A piece of a message, at this offset among all data bytes of the connection.
    Data {
        offset: u64,
        ends_message: bool,
        bytes: Bytes,
    },
    Ack(Ack),
    /// The commit notice for each run of the history message with this number.
    Notices {
        message: u64,
        #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
        words: Vec<CommitProof>,
        /// Where the follower stands once they commit. Absent while it is filled from its marks.
        cursor: Option<Cursor>,
        reach: BranchPosition,
    },
    Outcomes {
        number: u64,
        #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
        batches: Vec<SealedOutcomes>,
    },
    /// The host cannot use the follower's cursor, and asks for the next page of its marks.
    AskMarks {
        page: u64,
    },
    Marks {
        page: u64,
        /// Each with whether the copy was told that it has diverged.
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")]
        marks: Vec<(StreamName, Mark, bool)>,
        more: bool,
    },
    /// The follower's mark for this stream is not in the host's history.
    Diverged(StreamName),
    /// The host has repeated all that it may have sent before this connection and still stands by.
    Replayed,
    /// The message at this offset starts with the partial one of the receiver's hello. Its pieces
    /// go on from there.
    Resume {
        offset: u64,
    },
    /// These streams of the receiver's have been read at the sender, so they are not idle.
    Renew(#[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<StreamName>),
    /// The mark of a copy that had diverged is in the host's history now.
    Agreed(StreamName),
    /// Counted from 0. The answer is a message.
    Question(u64, Question),
    /// In the place of the frame of outcomes with this number: the host took in the lane's next deltas, through
    /// this one, and has lost their outcomes.
    Forgotten {
        number: u64,
        through: DeltaId,
    },
    /// The first frame in each direction has the sender's own, which may make it known to the receiver. Later ones
    /// are those of other servers.
    Lineage(Lineage),
    /// Counted from 0. The next is sent once this one has been heard.
    Gossip(u64, Box<Gossip>),
    GossipAck(u64),
    Join(JoinRequest),
    Joined(Joining),
    /// Sent between the lineage and the hello, and only under `tidepost/2`.
    Introduction(Introduction),
    /// Another instance has connected with the receiver's key. This is its id, for the receiver to send back.
    Probe(#[serde(with = "postcard::fixint::be")] u64),
    ProbeReply(#[serde(with = "postcard::fixint::be")] u64),
    /// The sender has found that the receiver is one of these two.
    Twins(Box<Twins>),
    /// Asks for a [`Frame::Flushed`] with this number, which rises from one request to the next.
    Flush(u64),
    /// The receiver has acked all deltas that were queued for it when its request came, and has been told of all reads.
    Flushed(u64),
}

impl Frame {
    /// The capabilities that a link must have for this frame to be sent on it.
    pub fn needs(&self) -> Capabilities {
        match self {
            Self::Probe(_) | Self::ProbeReply(_) | Self::Twins(_) => Capabilities::TWINS,
            Self::Flush(_) | Self::Flushed(_) => Capabilities::FLUSH,
            _ => Capabilities::empty(),
        }
    }

    /// Roughly the memory that it holds.
    pub fn weight(&self) -> usize {
        const ITEM: usize = 512;
        size_of::<Self>()
            + match self {
                Self::Data { bytes, .. } => bytes.len(),
                Self::Notices { words, .. } => words.len() * ITEM,
                Self::Outcomes { batches, .. } => batches.iter().map(|sealed| sealed.encoded.len() + ITEM).sum(),
                Self::Marks { marks, .. } => marks.len() * ITEM,
                Self::Lineage(lineage) => lineage.steps() * ITEM,
                Self::Gossip(_, gossip) => gossip.weight(),
                Self::Renew(streams) => streams.len() * ITEM,
                Self::Question(_, Question::Runs { after, .. }) => after.len() * ITEM,
                _ => 0,
            }
    }

    /// Appends the frame, with its length.
    pub fn write_to(&self, buffer: &mut Vec<u8>) {
        write_framed(self, buffer);
    }

    /// Takes the first frame out of `buffer`, once all of it is there.
    pub fn read_from(buffer: &mut BytesMut) -> Result<Option<Self>, Malformed> {
        let frame = read_framed(buffer, limits::FRAME_BYTES, "a frame is longer than the limit of 2 MiB")?;
        if let Some(Self::Hello(hello)) = &frame {
            ensure(
                hello.lanes.iter().all(|lane| lane.floor <= lane.length && lane.length < 1 << 62),
                "a lane's length is impossible",
            )?;
        }
        Ok(frame)
    }
}
