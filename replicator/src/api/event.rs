//! Things that happen in a node, for logs, metrics and tests. None carries a payload.

use std::time::Duration;

use tidepost_queues::Loss;
use tidepost_wire::{DeltaId, PublicKey, Rejection, ServerName, StreamRef};

use crate::ClusterEvent;

/// The eight steps of the protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// 1. A remote synced deltas to its outbound queue.
    Queued,
    /// 2. The host synced deltas to its inbound FIFO.
    Admitted,
    /// 3. The host applied deltas in memory.
    Applied,
    /// 4. The host sent applied deltas to a follower.
    Sent,
    /// 5. A follower synced them to its inbound FIFO.
    Held,
    /// 6. A follower shows them as tentative.
    Tentative,
    /// 7. The host committed deltas and dequeued them.
    HostCommitted,
    /// 8. A follower committed deltas and dequeued them.
    FollowerCommitted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    Step(Step),
    /// A transaction took this long to write and sync.
    Synced(Duration),
    /// Records of streams hosted at `host` were committed here.
    Committed {
        host: ServerName,
        records: u64,
    },
    /// A message was acked, this long after it was first sent.
    Acked {
        peer: ServerName,
        delay: Duration,
    },
    /// A batch that was accepted here got its outcomes, this long afterwards.
    Settled {
        host: ServerName,
        delay: Duration,
    },
    Retransmitted {
        peer: ServerName,
    },
    /// Deltas from this server arrived again, or repeated an idempotency key.
    Duplicates {
        from: ServerName,
        deltas: u64,
    },
    /// Input was turned away. The reason is one of a few fixed words.
    Refused {
        peer: Option<ServerName>,
        reason: &'static str,
        detail: String,
    },
    LinkUp {
        peer: ServerName,
    },
    /// A link ended, or could not be made for a cause that differs from the last.
    LinkDown {
        peer: ServerName,
        cause: String,
    },
    /// A server has used an invite, and is a peer.
    Joined {
        peer: ServerName,
    },
    /// A peer has shown that it has rotated to this key.
    KeyChanged {
        peer: ServerName,
        key: Box<PublicKey>,
    },
    Broken {
        stream: StreamRef,
        reason: String,
    },
    DeadLetter {
        id: DeltaId,
        stream: StreamRef,
        reason: Rejection,
    },
    /// A stream's `Apply` panicked on a delta, passed a limit, or at a follower declined it. A host rejects
    /// that delta. A follower keeps the records, and its state stays before that delta until the next start.
    ApplyFailed {
        stream: StreamRef,
        id: DeltaId,
        cause: String,
    },
    /// Something stored is damaged, and is held back from this peer. The rest goes on.
    Unsendable {
        peer: ServerName,
        detail: String,
    },
    /// The disk has come down to its reserve (`true`), or has space again.
    DiskFull(bool),
    /// A write, a sync or a read failed. Nothing is acknowledged until the data has been opened again.
    Failed {
        cause: String,
    },
    /// The data has been opened again after that.
    Recovered,
    /// This host lacks deltas of a lane, through `through`, that their origin will not send: it gave
    /// them up, or it has outcomes that this host no longer holds.
    LaneGap {
        origin: ServerName,
        through: DeltaId,
    },
    /// The server has begun to recover for this cause, or with `None` has finished.
    Recovering(Option<Loss>),
    /// A stream goes on without the records after version `after` and through `through`.
    Gap {
        stream: StreamRef,
        after: u64,
        through: u64,
    },
    /// A stream that was broken goes on.
    Mended {
        stream: StreamRef,
    },
    /// A crash had left this many bytes at the end of a segment, of which nobody had been told. They were cut.
    TailCut {
        segment: String,
        bytes: u64,
    },
    Cluster(ClusterEvent),
}
