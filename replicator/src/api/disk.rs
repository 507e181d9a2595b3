//! What a node reports of its own files: the space that they take, the cleaning that frees it, and
//! the *scrub*, which reads everything in the background to find damage. This is plain data.

use tidepost_queues::{Account, StorageReport};
use tidepost_wire::{StreamRef, Timestamp};

/// The state of a node's data directory.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct DiskStatus {
    /// The space that the directory took when it was last measured, which is about once a second.
    pub used: DiskUse,
    /// The bytes that cleaning has written again since the data was opened.
    pub cleaned_bytes: u64,
    /// Whether deleted records have yet to be wiped from some file.
    pub is_erasing: bool,
    /// Why the last step of cleaning failed, if it did.
    pub cleaning_error: Option<String>,
    /// How many times damage was mended since the data was opened, from another file or a peer.
    pub mended: u64,
    /// The last such damage, in words for an operator.
    pub last_mended: Option<String>,
    /// When a scrub last read everything, if one ever has.
    pub scrubbed_at: Option<Timestamp>,
    /// The first hundred streams in which the scrub has found damage that is not mended.
    pub damaged_streams: Vec<StreamRef>,
    /// How many queued batches, dead letters and old receipts the scrub could not read.
    pub damaged_others: u64,
}

/// The bytes that a data directory takes, after compression, by what they are there for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskUse {
    /// Deltas that have not committed: outbound, unsettled, inbound, and dead letters.
    pub queued: u64,
    /// Deltas that have their outcome, and are kept in case their host loses them.
    pub kept: u64,
    /// What is stored as a relay, for other servers.
    pub relayed: u64,
    /// Committed history, with its receipts.
    pub history: u64,
    /// The index, and the checkpoint from which it can be rebuilt.
    pub index: u64,
    /// The file that lets the server free space when none is left.
    pub reserve: u64,
    /// What cleaning can free.
    pub cleanable: u64,
}

/// The sizes of a server's queues, before compression.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct QueueBytes {
    /// The deltas for other hosts that have no outcome.
    pub(crate) waiting: u64,
    pub(crate) kept: u64,
    pub(crate) inbound: u64,
}

impl DiskUse {
    /// Divides the storage's account further. Waiting and kept deltas share their files, so their
    /// space is divided in proportion. Inbound deltas lie where they will stay as history.
    fn new(account: Account, queues: QueueBytes) -> Self {
        let sent = u128::from(queues.waiting) + u128::from(queues.kept);
        let share = |bytes| (u128::from(account.sent) * u128::from(bytes) / sent.max(1)) as u64;
        let waiting = share(queues.waiting);
        let kept = share(queues.kept);
        let inbound = queues.inbound.min(account.history);
        Self {
            queued: waiting + inbound + account.dead_letters,
            kept,
            relayed: account.relayed,
            history: account.history - inbound,
            index: account.index,
            reserve: account.reserve,
            cleanable: account.cleanable + (account.sent - waiting - kept),
        }
    }

    /// Each purpose with its bytes.
    pub fn parts(&self) -> [(&'static str, u64); 7] {
        [
            ("queued", self.queued),
            ("kept", self.kept),
            ("relayed", self.relayed),
            ("history", self.history),
            ("index", self.index),
            ("reserve", self.reserve),
            ("cleanable", self.cleanable),
        ]
    }

    /// The bytes of all purposes together.
    pub fn total(&self) -> u64 {
        self.parts().iter().map(|(_, bytes)| bytes).sum()
    }
}

impl DiskStatus {
    /// The status without what the scrub has found.
    pub(crate) fn new(report: StorageReport, queues: QueueBytes) -> Self {
        Self {
            used: DiskUse::new(report.account, queues),
            cleaned_bytes: report.moved_bytes,
            is_erasing: report.is_erasing,
            cleaning_error: report.failure,
            mended: report.mended,
            last_mended: report.last_mended,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dividing_the_account_keeps_its_total() {
        let mut account = Account::default();
        (account.sent, account.history, account.dead_letters) = (1000, 500, 7);
        let used = DiskUse::new(account, QueueBytes { waiting: 1, kept: 2, inbound: 100 });
        assert_eq!((used.queued, used.kept, used.history), (333 + 100 + 7, 666, 400));
        assert_eq!(used.total(), 1507);
        let drained = DiskUse::new(account, QueueBytes { inbound: 900, ..QueueBytes::default() });
        assert_eq!((drained.queued, drained.cleanable, drained.total()), (507, 1000, 1507));
    }
}
