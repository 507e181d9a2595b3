//! The bugs that a test can plant, each of which the simulator's checks must find.

/// A bug put under the real code, to show that the checker finds it.
///
/// A delta is one write. Its origin is the server that accepted it, and its host is the server that
/// orders its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sabotage {
    /// The log is not synced before a commit is called synced.
    AckBeforeSync,
    /// The host removes a delta from its inbound queue (the FIFO) in a transaction of its own,
    /// after the commit.
    DequeueApart,
    /// The host never finds its record of which of an origin's deltas it has, so a resend looks
    /// new.
    NoDuplicateCheck,
    /// A cluster's journals sync nothing but the start of each file.
    JournalUnsynced,
    /// The role log, which records who holds a cluster's lease, accepts a conditional append even
    /// if another append has come first.
    LogIgnoresTail,
    /// An origin discards each delta as soon as it has an outcome, whatever `keep_sent` says.
    SettledDeltasDiscarded,
    /// A host that loses data still has the idempotency keys of what it lost, so it takes those
    /// deltas for repeats.
    UsedKeysOutliveLoss,
    /// Cleaning removes a file before the payloads that it has moved out of it are synced.
    SegmentUnsynced,
    /// Cleaning removes log files before the checkpoint that replaces them is synced.
    CheckpointUnsynced,
    /// Cleaning wipes one byte more than is garbage.
    WipeTooMuch,
    /// An erasure leaves the records where they are.
    WipeNothing,
    /// The index takes a flush's marker without its deletions, so no start replays those.
    ReplayFromTooLate,
}
