//! The events that a node reports to its observer, for logs, metrics and tests.
//!
//! The protocol and the runtime make them, and nothing reads them back, so a program may ignore
//! any. No event carries the contents of a record.
//!
//! Most events are about *deltas*, which are atomic writes to a stream. A delta goes from its
//! *origin*, where it was submitted, to the stream's *host*, which orders it, and on to the
//! *followers*, which keep copies. The glossary in `docs/concepts.md` has the other terms.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::Loss;
use tidepost_wire::{DeltaId, PublicKey, Rejection, ServerName, StreamRef};

use super::membership::ClusterEvent;

/// A function that is called with every [`Event`], one at a time. The protocol waits for it, so it
/// must be quick.
pub type Observer = Arc<dyn Fn(&Event) + Send + Sync>;

/// The eight steps by which a delta goes from its origin, through its host, to a follower. See
/// `docs/protocol.md`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// 1. An origin other than the host synced deltas to its outbound queue.
    Queued,
    /// 2. The host synced deltas to its inbound FIFO.
    Admitted,
    /// 3. The host applied deltas in memory.
    Applied,
    /// 4. The host sent applied deltas to a follower.
    Sent,
    /// 5. A follower synced applied deltas to its inbound FIFO.
    Held,
    /// 6. A follower began to show those deltas to readers who ask for uncommitted ones.
    Tentative,
    /// 7. The host committed deltas and dequeued them.
    HostCommitted,
    /// 8. A follower committed deltas and dequeued them.
    FollowerCommitted,
}

/// Something that happened in a node.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Some deltas passed this step of the protocol.
    Step(Step),
    /// A transaction took this long to write and sync.
    Synced(Duration),
    /// Records of streams hosted at `host` were committed here.
    Committed { host: ServerName, records: u64 },
    /// A peer acked a message, `delay` after it was first sent.
    Acked { peer: ServerName, delay: Duration },
    /// A batch of deltas that was accepted here got its outcomes from `host`, `delay` after it was
    /// accepted.
    Settled { host: ServerName, delay: Duration },
    /// A message was sent to a peer again, because no ack had come.
    Retransmitted { peer: ServerName },
    /// Deltas from the server `from` arrived again, or repeated an idempotency key.
    Duplicates { from: ServerName, deltas: u64 },
    /// A connection or some input was turned away. `reason` is one of a few fixed labels, and
    /// `detail` is for people.
    Refused { peer: Option<ServerName>, reason: &'static str, detail: String },
    /// The link to a peer is up.
    LinkUp { peer: ServerName },
    /// A link ended, or could not be made for a cause that differs from the last.
    LinkDown { peer: ServerName, cause: String },
    /// A server has used an invite, and is a peer.
    Joined { peer: ServerName },
    /// A peer has proved that it has rotated to this key.
    KeyChanged { peer: ServerName, key: Box<PublicKey> },
    /// A peer has given back a revocation that this server had lost. The node keeps to it, and the
    /// settings that it is given should be changed to match.
    Revoked { description: String },
    /// A stream has two conflicting histories. It commits nothing until it is repaired.
    Broken { stream: StreamRef, reason: String },
    /// A delta was rejected while nobody waited for it, and is kept as a dead letter, for an
    /// operator to requeue or drop.
    DeadLetter { id: DeltaId, stream: StreamRef, reason: Rejection },
    /// A stream's `Apply` panicked on a delta, passed a limit, or at a follower declined it. A host
    /// rejects that delta. A follower keeps the records, and its state stays before that delta
    /// until the next start.
    ApplyFailed { stream: StreamRef, id: DeltaId, cause: String },
    /// Something stored is damaged, and is not sent to this peer. Everything else is.
    Unsendable { peer: ServerName, detail: String },
    /// The disk has come down to its reserve (`true`), or has space again.
    DiskFull(bool),
    /// A write, a sync or a read failed. Nothing is acknowledged until the data has been opened
    /// again.
    Failed { cause: String },
    /// A commit has succeeded again, after [`Event::Failed`].
    Recovered,
    /// This host lacks deltas of one lane (a numbered sequence from one origin), up to and
    /// including `through`, and their origin will not send them. The origin gave them up, or has
    /// outcomes for them that this host has lost.
    LaneGap { origin: ServerName, through: DeltaId },
    /// The server has begun to recover for this cause, or with `None` has finished.
    Recovering(Option<Loss>),
    /// A stream goes on without the records after version `after` and through `through`.
    Gap { stream: StreamRef, after: u64, through: u64 },
    /// A stream that was broken goes on.
    Mended { stream: StreamRef },
    /// A crash had left this many bytes at the end of the log, in the file `segment`. They had not
    /// been acknowledged, and are cut off.
    TailCut { segment: String, bytes: u64 },
    /// Something happened to this member of a cluster.
    Cluster(ClusterEvent),
}
