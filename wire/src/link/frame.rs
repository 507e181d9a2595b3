//! The frames of a link, which is the one TLS connection between two peers.
//!
//! Each frame is a big-endian `u32` length and then that many bytes of postcard. On one link each
//! end can be an origin that sends deltas (writes), a host that orders its own streams, and a
//! follower that copies the other's. The data travels in messages, which are cut into `Data`
//! frames. History travels in runs (consecutive deltas for one stream), and a follower commits a
//! run only once it has the host's signed commit notice. This module only encodes and decodes; the
//! replicator holds the state.
//!
//! Postcard has no field tags, so a released frame never changes: new variants go at the end, and
//! each needs one of the [`Capabilities`]. docs/wire-format.md has the rules.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::capability::{Capabilities, Introduction, Twins};
use super::deposit::{Deposit, DepositTag};
use super::invite::{JoinRequest, Joining};
use crate::base::codec::{Malformed, at_most, ensure, read_framed, write_framed};
use crate::base::hash::Hash;
use crate::base::id::{DeltaId, LaneId, Position};
use crate::base::key::PublicKey;
use crate::base::limits;
use crate::base::lineage::Lineage;
use crate::base::name::{ServerName, StreamName};
use crate::data::erasure::Erasure;
use crate::data::grant::{Grants, Pattern};
use crate::data::outcome::SealedOutcomes;
use crate::data::proof::CommitProof;
use crate::data::question::Question;
use crate::data::stream::Mark;
use crate::mesh::gossip::Gossip;

/// The versions of the protocol between peers, newest first, as TLS negotiates them (ALPN).
///
/// Version 2 adds only the [`Introduction`]. A link of version 1 is the same as one with no
/// capabilities.
pub const PROTOCOLS: &[&[u8]] = &[b"tidepost/2", b"tidepost/1"];

/// The ALPN name of a connection that only presents an invite.
pub const JOIN_PROTOCOL: &[u8] = b"tidepost-join/1";

/// How far a follower has committed what one host offers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The hash of the patterns that chose the streams. Under other patterns the cursor is void.
    pub patterns_hash: Hash,
    /// The last position in the host's commit index that the follower has committed.
    pub committed: BranchPosition,
}

/// A position in a host's commit index (its log of the runs of all streams), tagged so that the
/// host can tell whether it still has that same commit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchPosition {
    pub position: Position,
    /// The random number that the host drew at the start after which it wrote this position. A host
    /// that has lost the position and written it again has another number there.
    #[serde(with = "postcard::fixint::be")]
    pub branch: u64,
}

/// The state of one of the sender's lanes to the receiver. A lane is the deltas sent between one
/// start and stop, numbered from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneOffer {
    pub lane: LaneId,
    /// The sender has the outcomes through this number, and resends nothing at or below it.
    pub floor: u64,
    /// The last number that the receiver has acked, as far as the sender knows.
    pub acked: u64,
    /// The last number in the lane. Decoding enforces that it is at least `floor`.
    pub length: u64,
}

/// The handshake frame in each direction, which follows the sender's lineage and introduction.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub from: ServerName,
    pub to: ServerName,
    /// The receiver's former keys, as the sender knows them. The list proves nothing, and is only
    /// shown to the operator.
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
    /// Whether the sender goes without the records that those streams held when it first asked.
    pub follows_from_now: bool,
    /// Where the sender, as a follower, wants the receiver's history to resume.
    pub cursor: Option<Cursor>,
    /// Whether the sender's copies may hold history that came by relay or bundle, which
    /// `host_committed` does not cover.
    pub has_carried_history: bool,
    /// How far the receiver had committed when it last sent a commit notice. A host that finds this
    /// beyond its own history has lost data.
    pub host_committed: BranchPosition,
    /// The sender's lanes in which some delta has no outcome yet, and its newest, oldest first.
    #[serde(deserialize_with = "at_most::<{ limits::HELLO_LANES }, _, _>")]
    pub lanes: Vec<LaneOffer>,
    /// The start of a message that the sender was receiving when the last connection ended.
    pub partial: Option<PartialMessage>,
    /// The epoch of the sender's coordinator if the sender is a cluster, and otherwise 0.
    pub epoch: u64,
}

/// Identifies the first bytes of a message, so that a new connection need not resend them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartialMessage {
    /// The number of bytes that arrived.
    pub length: u64,
    /// The hash of the bytes that arrived.
    pub hash: Hash,
}

/// A receiver's cumulative acknowledgement and flow-control credit, counted from the start of the
/// connection. Acks also serve as heartbeats.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// The data bytes received. Every message that ends within them is on disk.
    pub received: u64,
    /// A message may start while the total cost of the messages before it is below this.
    pub credit: u64,
    /// The number of history messages that have been committed, which acks their notices.
    pub committed: u64,
    /// The number of outcome frames whose outcomes are on disk.
    pub settled: u64,
    /// The position of the newest run that the sender of this ack has for its follower, once known.
    pub announced: Option<Position>,
    /// When the ack was sent, in microseconds on its sender's monotonic clock. Only differences
    /// mean anything.
    pub clock_us: u64,
}

/// Where a follower's copy of one stream ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamMark {
    pub stream: StreamName,
    /// The end of the follower's committed copy.
    pub mark: Mark,
    /// Whether the follower was told that the copy has diverged from the host's history.
    pub has_diverged: bool,
}

/// Why a server ends a connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Goodbye {
    /// Nothing is wrong: the sender is stopping, has new settings, or has another connection.
    Leaving,
    /// The sender does not know the receiver by this key and name, or a twin has the link.
    Refused(String),
    /// The sender met an error from which this connection cannot go on.
    Fault(String),
}

/// One frame on a link.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// The sender's handshake.
    Hello(Box<Hello>),
    /// The answer to a hello: for each lane that it listed, the last number on the host's disk. A
    /// host that is recovering delays this frame.
    Welcome {
        #[serde(deserialize_with = "at_most::<{ limits::HELLO_LANES }, _, _>")]
        admitted: Vec<u64>,
    },
    /// The last frame of a connection.
    Goodbye(Goodbye),
    /// A piece of a message, at this offset among all data bytes of the connection.
    Data { offset: u64, ends_message: bool, bytes: Bytes },
    /// The sender's progress as a receiver of messages.
    Ack(Ack),
    /// The commit notice for each run of the history message with this number.
    Notices {
        message: u64,
        #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
        proofs: Vec<CommitProof>,
        /// Where the follower stands once these runs commit. Absent while the host is catching it
        /// up stream by stream, from its marks.
        cursor: Option<Cursor>,
        /// How far the host has committed. The follower returns this in its next hello.
        host_committed: BranchPosition,
    },
    /// The host's decisions on batches of the receiver's deltas. `number` counts these frames from
    /// 0.
    Outcomes {
        number: u64,
        #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
        batches: Vec<SealedOutcomes>,
    },
    /// The host cannot use the follower's cursor, and asks for the next page of its marks.
    AskMarks { page: u64 },
    /// One page of the ends of the follower's copies. `more` says whether another page follows.
    Marks {
        page: u64,
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")]
        marks: Vec<StreamMark>,
        more: bool,
    },
    /// The follower's mark for this stream is not in the host's history.
    Diverged(StreamName),
    /// The host has resent every uncommitted run that it may have sent before this connection and
    /// still means to commit.
    Replayed,
    /// The message at this offset starts with the partial one of the receiver's hello. Its pieces
    /// go on from there.
    Resume { offset: u64 },
    /// These streams of the receiver's have been read at the sender, so they are not idle.
    Renew(#[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<StreamName>),
    /// Withdraws a `Diverged`: the mark of this stream's copy is in the host's history now.
    Agreed(StreamName),
    /// A request for lost data, numbered from 0. The answer comes as a message.
    Question(u64, Question),
    /// Replaces the `Outcomes` frame with this number: the host accepted the lane's next deltas,
    /// through the one given, but has lost their outcomes.
    OutcomesLost { number: u64, through: DeltaId },
    /// A server's key rotations. The first frame in each direction has the sender's own, which may
    /// make its key known to the receiver. Later ones are those of other servers.
    Lineage(Lineage),
    /// The sender's control data for replication through relays, numbered from 0. The next is sent
    /// once this one has been acked.
    Gossip(u64, Box<Gossip>),
    /// Acks the gossip with this number.
    GossipAck(u64),
    /// A guest presents its invite. Only sent under [`JOIN_PROTOCOL`].
    Join(JoinRequest),
    /// The inviter's answer to a `Join`.
    Joined(Joining),
    /// The sender's capabilities. Sent between the lineage and the hello, and only under
    /// `tidepost/2`.
    Introduction(Introduction),
    /// Another instance, with this id, has connected with the receiver's key. A reply shows that
    /// both are running.
    Probe(#[serde(with = "postcard::fixint::be")] u64),
    /// Echoes the id of a `Probe`.
    ProbeReply(#[serde(with = "postcard::fixint::be")] u64),
    /// The sender has found that the receiver is one of two running copies of a server.
    Twins(Box<Twins>),
    /// Asks for a [`Frame::Flushed`] with this number, which rises from one request to the next.
    Flush(u64),
    /// The answer to a `Flush`: every delta that was queued for the asker when its request came has
    /// been acked, and every read of its streams has been reported.
    Flushed(u64),
    /// What the sender has no room for. The frame replaces any with a lower `number`.
    Full {
        number: u64,
        /// Present while the sender's disk is full. It then takes only the messages that a
        /// `Freeing` announces, and has room for about this many bytes of them.
        delete_room: Option<u64>,
        /// The sender's streams for which the receiver is to accept no more records.
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")]
        streams: Vec<StreamName>,
    },
    /// The message at this offset frees space at the receiver, or must precede one that does.
    Freeing { offset: u64 },
    /// The sender has trimmed or deleted these deltas of the receiver's, which is to erase the
    /// copies that it keeps. The frame replaces one with a lower number on which work has not
    /// begun.
    Erase(u64, #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<Erasure>),
    /// Repeats the list of an `Erase`, once those deltas are erased on the sender's disk.
    Erased(#[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<Erasure>),
    /// The pages of the receiver's record of revocations that the sender keeps. It is sent once.
    DepositsHeld(
        #[serde(deserialize_with = "at_most::<{ limits::REVOCATION_PAGES }, _, _>")]
        Vec<(u8, DepositTag)>,
    ),
    /// Asks the receiver to keep a deposit as this page, or with none to give the page back. The
    /// numbers rise, and one request is open at a time.
    DepositRequest { number: u64, page: u8, deposit: Option<Deposit> },
    /// Answers a request with the page that it asked for, or else with an empty deposit.
    DepositReply { number: u64, deposit: Deposit },
    /// The receiver's streams whose copies at the sender are broken, so that it acks their runs
    /// without keeping them. The first on a connection replaces all earlier ones, and others add.
    BrokenCopies(
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<StreamName>,
    ),
}

impl Frame {
    /// The capabilities that a link must have for this frame to be sent on it.
    pub fn needs(&self) -> Capabilities {
        match self {
            Self::Probe(_) | Self::ProbeReply(_) | Self::Twins(_) => Capabilities::TWINS,
            Self::Flush(_) | Self::Flushed(_) => Capabilities::FLUSH,
            Self::Full { .. } | Self::Freeing { .. } | Self::BrokenCopies(_) => Capabilities::ROOM,
            Self::Erase(..) | Self::Erased(_) => Capabilities::ERASE,
            Self::DepositsHeld(_) | Self::DepositRequest { .. } | Self::DepositReply { .. } => {
                Capabilities::DEPOSITS
            }
            _ => Capabilities::empty(),
        }
    }

    /// Roughly the bytes of memory that the frame holds, for bounding queues of frames.
    pub fn memory_bytes(&self) -> usize {
        // A generous estimate for one entry of a list.
        const ITEM: usize = 512;
        let heap_bytes = match self {
            Self::Data { bytes, .. } => bytes.len(),
            Self::Notices { proofs, .. } => proofs.len() * ITEM,
            Self::Outcomes { batches, .. } => {
                batches.iter().map(|sealed| sealed.encoded.len() + ITEM).sum()
            }
            Self::Marks { marks, .. } => marks.len() * ITEM,
            Self::Lineage(lineage) => lineage.steps() * ITEM,
            Self::Gossip(_, gossip) => gossip.memory_bytes(),
            Self::Renew(streams) | Self::Full { streams, .. } | Self::BrokenCopies(streams) => {
                streams.len() * ITEM
            }
            Self::Erase(_, erasures) | Self::Erased(erasures) => erasures.len() * ITEM,
            Self::DepositRequest { deposit: Some(deposit), .. }
            | Self::DepositReply { deposit, .. } => deposit.0.len(),
            Self::Question(_, Question::Runs { after, .. }) => after.len() * ITEM,
            _ => 0,
        };
        size_of::<Self>() + heap_bytes
    }

    /// Appends the frame, with its length.
    pub fn write_to(&self, buffer: &mut Vec<u8>) {
        write_framed(self, buffer);
    }

    /// Removes the first frame from `buffer`. Returns `None` if the frame is incomplete.
    pub fn read_from(buffer: &mut BytesMut) -> Result<Option<Self>, Malformed> {
        let frame =
            read_framed(buffer, limits::FRAME_BYTES, "a frame is longer than the limit of 2 MiB")?;
        if let Some(Self::Hello(hello)) = &frame {
            ensure(
                hello.lanes.iter().all(|lane| lane.floor <= lane.length && lane.length < 1 << 62),
                "a lane's length is impossible",
            )?;
        }
        Ok(frame)
    }
}
