//! The types of a write: what an application submits to a node, and the receipt or refusal that it
//! gets.
//!
//! A submission becomes a *delta*, one atomic write to one stream. The node where it is submitted,
//! its *origin*, either refuses it and queues nothing, or syncs it to disk and gives a receipt. The
//! stream's *host*, the server that orders its writes, later gives it exactly one *outcome*:
//! committed, duplicate or rejected. A rejected delta that no caller waits for is kept as a *dead
//! letter*, for an operator to requeue or drop. These types are plain data.

use std::time::Duration;

use tidepost_wire::{
    ApplyName, Change, Condition, ContentType, DeltaId, Hash, IdempotencyKey, Outcome, Records,
    Rejection, ServerName, StreamRef,
};

/// One delta, before it has an id.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Submission {
    /// The stream to write to, with its host.
    pub stream: StreamRef,
    /// Whether the delta creates, appends to, closes or deletes the stream.
    pub change: Change,
    /// The records to append. They commit all together or not at all.
    pub records: Records,
    /// The idempotency key. The same key on the same stream commits once, at whichever server it is
    /// submitted.
    pub key: Option<IdempotencyKey>,
    /// What else must hold at the host for the delta to commit: an `AtTail`, a `Producer` or a
    /// `Sequence`, or one of each.
    pub conditions: Vec<Condition>,
    /// How long to wait for the outcome while the host can be reached. At zero, the answer comes as
    /// soon as the delta is on this server's disk.
    pub wait: Duration,
    /// Whether to refuse the submission, rather than queue it, while its host is known to give no
    /// outcomes.
    pub needs_host: bool,
    /// Whether the receipt may be forgotten soon after the outcome, as suits a heartbeat. This
    /// counts only at the stream's host.
    pub has_transient_receipt: bool,
}

impl Submission {
    /// A submission with no key, which does not wait for its outcome.
    pub fn new(stream: StreamRef, change: Change, records: Records) -> Self {
        Self {
            stream,
            change,
            records,
            key: None,
            conditions: Vec::new(),
            wait: Duration::ZERO,
            needs_host: false,
            has_transient_receipt: false,
        }
    }

    /// A submission that creates a stream, under the rules named `apply` if any. It is no error if
    /// the stream exists with the same properties.
    pub fn create(stream: StreamRef, content_type: ContentType, apply: Option<ApplyName>) -> Self {
        Self::new(
            stream,
            Change::Create { content_type, close: false, expiry: None, apply },
            Records::none(),
        )
    }

    /// A submission that appends to a stream that exists.
    pub fn append(stream: StreamRef, content_type: ContentType, records: Records) -> Self {
        Self::new(stream, Change::Append { content_type, create: false, close: false }, records)
    }

    /// Makes the submission wait up to this long for its outcome.
    ///
    /// A rejection that comes in that time is the caller's to deal with: it is in the receipt, and
    /// no dead letter is kept. See [`Receipt::unless_rejected`].
    pub fn waiting(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

/// How far an accepted delta has come. Whatever it says is on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "it may hold a rejection, of which nobody else is told"]
pub struct Receipt {
    /// The delta's id, with which [`Node::receipt`](crate::Node::receipt) can ask again.
    pub id: DeltaId,
    /// The stream that the delta is for.
    pub stream: StreamRef,
    /// How far the delta has come.
    pub progress: Progress,
    /// Whether the submission repeated one that was still on its way. This is then the earlier
    /// one's receipt.
    pub joined: bool,
    /// The producer's highest sequence number that this server has accepted, if the write repeats
    /// an earlier number.
    pub last_seq: Option<u64>,
    /// Whether the write has a `Producer` condition whose sequence number looks wrong to this
    /// server. It was queued all the same, for its host to judge.
    pub is_doubted: bool,
    /// The hash of the stream's history after the delta, and after any deltas that were stored in
    /// one run with it, if the submission waited and the hash was known.
    pub history_hash: Option<Hash>,
}

impl Receipt {
    pub(crate) fn new(id: DeltaId, stream: StreamRef, progress: Progress) -> Self {
        Self {
            id,
            stream,
            progress,
            joined: false,
            last_seq: None,
            is_doubted: false,
            history_hash: None,
        }
    }

    /// Returns the rejection as an error, if that is the outcome. Otherwise the delta has
    /// committed, is still on its way, or has an [unknown](Progress::Unknown) outcome.
    pub fn unless_rejected(self) -> Result<DeltaId, Rejection> {
        match self.progress {
            Progress::Settled(Outcome::Rejected(rejection)) => Err(rejection),
            _ => Ok(self.id),
        }
    }
}

/// The stages of an accepted delta.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    /// The delta is on its origin's disk.
    Queued,
    /// The delta is on a relay's disk too. The origin keeps it until the host itself confirms it.
    Relayed,
    /// The delta is on its host's disk.
    Acked,
    /// The host has given the delta this outcome.
    Settled(Outcome),
    /// The host was removed before it gave an outcome, or has lost the outcome. The delta is kept
    /// as a dead letter.
    Unknown,
}

/// Why a submission was not accepted. Nothing of it was queued.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The stream's host is neither this server nor one of its peers.
    #[error(
        "{0} is not a peer of this server; check the name after the '@', or add it with `tidepost peer add`"
    )]
    NotAPeer(ServerName),
    /// The host has not granted this server that kind of change to this stream.
    #[error(
        "{} has not granted this server that change to {}; ask its operator for --append, or --write to close and delete",
        .0.host, .0.name
    )]
    NotGranted(StreamRef),
    /// The host refuses this server's link.
    #[error(
        "{0} does not accept this server as a peer; ask its operator to run `tidepost peer add` with our name and key"
    )]
    Unwelcome(ServerName),
    /// Another running copy of this server has the link to `peer`.
    #[error(
        "this server has a twin, another running copy of its directory, which has the link to {peer} from {address}, so nothing was accepted; stop one of the two, and the other goes on by itself"
    )]
    Twin { peer: ServerName, address: String },
    /// The records are larger than the host admits in one delta.
    #[error(
        "the records take {bytes} bytes and this host admits {limit}; send smaller deltas, or raise limits.max_delta"
    )]
    TooLarge { bytes: u64, limit: u64 },
    /// The outbound queue for `host` is at its limit. `link` says what is wrong with the link, if
    /// anything is.
    #[error(
        "the queue for {host} is full ({bytes} of {limit} bytes, dead letters included), so nothing was accepted; {}, or raise limits.outbound_bytes, which is a share of the disk unless it is set",
        .link.as_ref().map_or("let it drain, clear its dead letters".into(), |trouble| format!("restore the link ({trouble})"))
    )]
    QueueFull { host: ServerName, bytes: u64, limit: u64, link: Option<String> },
    /// The retention rules cannot trim the stream, which is hosted here, and what they have to
    /// leave has no more room. `follower` has yet to copy that, or with `None` it is damaged.
    #[error(
        "{stream} is full, so nothing was accepted: retention rules cannot trim {bytes} bytes {}, and writes stop at two thirds of limits.untrimmed_bytes ({limit}); {}, or raise the limit",
        .follower.as_ref().map_or("behind damaged records".into(), |name| format!("that {name} has yet to copy")),
        if .follower.is_some() { "let it catch up, run `tidepost trim --force`" } else { "run `tidepost repair`" }
    )]
    StreamFull { stream: StreamRef, follower: Option<ServerName>, bytes: u64, limit: u64 },
    /// The stream's host is another server, and has said that it refuses writes for that reason.
    #[error(
        "{0} is full, so nothing was accepted: its host has no room for more records that it cannot trim yet; `tidepost status` there says why, and writes resume by themselves"
    )]
    StreamFullAtHost(StreamRef),
    /// The disk's free space is down to its reserve.
    #[error(
        "the disk is full ({free} bytes are free, and limits.min_free_disk keeps {reserve}), so nothing was accepted; free some space, and writes resume by themselves"
    )]
    DiskFull { free: u64, reserve: u64 },
    /// The idempotency key was used before, with other records.
    #[error(
        "this idempotency key is in use with other records; send the same records, or use a new key"
    )]
    KeyReused,
    /// The change, the records and the conditions do not fit together.
    #[error(
        "an append needs at least one record, framed as its content type says, and a close or a delete takes none; it takes at most one key, tail, producer and sequence of up to 256 bytes"
    )]
    Incoherent,
    /// The node is stopping, or was opened only to report.
    #[error(
        "this server is not taking writes, because it is stopping or was opened only to report; try again once it runs"
    )]
    NotWriting,
    /// The submission [needs its host](Submission::needs_host), which gives no outcomes just now.
    #[error(
        "only {0} can judge this write's condition, and it is away, paused or recovering, so nothing was accepted; send it again later"
    )]
    HostAway(ServerName),
    /// The submission has a `Producer` condition, and this server can already tell that the host
    /// would reject it.
    #[error(transparent)]
    Foreseen(Rejection),
}
