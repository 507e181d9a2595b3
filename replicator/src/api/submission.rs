//! What an application hands to a node, and what it is told.

use std::time::Duration;

use tidepost_wire::{
    ApplyName, Change, Condition, ContentType, DeltaId, Hash, IdempotencyKey, Outcome, Records, Rejection, ServerName,
    StreamRef,
};

/// One delta, before it has an id.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Submission {
    pub stream: StreamRef,
    pub change: Change,
    pub records: Records,
    /// The same key on the same stream commits once, at whichever server it is submitted.
    pub key: Option<IdempotencyKey>,
    /// What else the host must find before it commits it: an `AtTail`, a `Producer` or a `Sequence`, or one of each.
    pub conditions: Vec<Condition>,
    /// How long to wait for the outcome while the host can be reached. At zero, the answer comes as
    /// soon as the delta is on this server's disk.
    pub wait: Duration,
    /// Whether it is refused, and not queued, while its host is known to give no outcomes.
    pub needs_host: bool,
}

impl Submission {
    /// A submission with no key, which does not wait for its outcome.
    pub fn new(stream: StreamRef, change: Change, records: Records) -> Self {
        Self { stream, change, records, key: None, conditions: Vec::new(), wait: Duration::ZERO, needs_host: false }
    }

    /// Creates a stream, which `apply` then has a say in. It is no error if the stream exists alike.
    pub fn create(stream: StreamRef, content_type: ContentType, apply: Option<ApplyName>) -> Self {
        Self::new(stream, Change::Create { content_type, close: false, expiry: None, apply }, Records::none())
    }

    /// Appends to a stream that exists.
    pub fn append(stream: StreamRef, content_type: ContentType, records: Records) -> Self {
        Self::new(stream, Change::Append { content_type, create: false, close: false }, records)
    }

    /// The same, waiting up to this long for its outcome. A rejection that comes in that time is the caller's to
    /// deal with: it is in the receipt, and no dead letter is kept. See [`Receipt::unless_rejected`].
    pub fn waiting(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

/// How far an accepted delta has come. Whatever it says is on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "it may hold a rejection, of which nobody else is told"]
pub struct Receipt {
    pub id: DeltaId,
    pub stream: StreamRef,
    pub progress: Progress,
    /// Whether the submission repeated one that was still on its way, and this is that one's receipt.
    pub joined: bool,
    /// For a producer's write whose number this server has accepted before: the highest that it has accepted.
    pub last_seq: Option<u64>,
    /// Whether this is a producer's write that is out of turn by what is known here, and was queued for its host to judge.
    pub is_doubted: bool,
    /// The history hash after the run that committed the delta, if the submission waited and that was at hand.
    pub history_hash: Option<Hash>,
}

impl Receipt {
    pub(crate) fn new(id: DeltaId, stream: StreamRef, progress: Progress) -> Self {
        Self { id, stream, progress, joined: false, last_seq: None, is_doubted: false, history_hash: None }
    }

    /// The rejection as an error, if that is the outcome. Otherwise the delta has committed or is still on its way.
    pub fn unless_rejected(self) -> Result<DeltaId, Rejection> {
        match self.progress {
            Progress::Settled(Outcome::Rejected(rejection)) => Err(rejection),
            _ => Ok(self.id),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    /// On its origin's disk.
    Queued,
    /// On a relay's disk too. Only the host's word takes it further.
    Relayed,
    /// On its host's disk.
    Acked,
    Settled(Outcome),
    /// Its host was removed before it gave an outcome, or has lost that. The delta is kept as a dead letter.
    Unknown,
}

/// Why a submission was not accepted. Nothing of it was queued.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("{0} is not a peer of this server; check the name after the '@', or add it with `tidepost peer add`")]
    NotAPeer(ServerName),
    #[error(
        "{} has not granted this server that change to {}; ask its operator for --append, or --write to close and delete",
        .0.host, .0.name
    )]
    NotGranted(StreamRef),
    #[error(
        "{0} does not accept this server as a peer; ask its operator to run `tidepost peer add` with our name and key"
    )]
    Unwelcome(ServerName),
    #[error(
        "this server has a twin, another running copy of its directory, which has the link to {peer} from {address}, so nothing was accepted; stop one of the two, and the other goes on by itself"
    )]
    Twin { peer: ServerName, address: String },
    #[error(
        "the records take {bytes} bytes and this host admits {limit}; send smaller deltas, or raise limits.max_delta"
    )]
    TooLarge { bytes: u64, limit: u64 },
    #[error(
        "the queue for {host} is full ({bytes} of {limit} bytes, dead letters included), so nothing was accepted; {}, or raise limits.outbound_bytes",
        .link.as_ref().map_or("let it drain, clear its dead letters".into(), |trouble| format!("restore the link ({trouble})"))
    )]
    QueueFull { host: ServerName, bytes: u64, limit: u64, link: Option<String> },
    #[error(
        "the disk is full ({free} bytes are free, and limits.min_free_disk keeps {reserve}), so nothing was accepted; free some space, and writes resume by themselves"
    )]
    DiskFull { free: u64, reserve: u64 },
    #[error("this idempotency key is in use with other records; send the same records, or use a new key")]
    KeyReused,
    #[error(
        "an append needs at least one record, framed as its content type says, and a close or a delete takes none; it takes at most one key, tail, producer and sequence of up to 256 bytes"
    )]
    Incoherent,
    #[error(
        "this server is not taking writes, because it is stopping or was opened only to report; try again once it runs"
    )]
    NotWriting,
    #[error(
        "only {0} can judge this write's condition, and it is away, paused or recovering, so nothing was accepted; send it again later"
    )]
    HostAway(ServerName),
    /// A producer's write that its host would reject, by what is known here.
    #[error(transparent)]
    Foreseen(Rejection),
}
