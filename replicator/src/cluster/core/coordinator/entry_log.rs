//! The in-memory end of the replicated log at a cluster's leader, the coordinator. Each *entry* is
//! one transaction of the server. The coordinator numbers entries during its *tenure*, which is
//! like Raft's term, and asks for them to be appended to its on-disk *journal*.
//!
//! The newest entries stay in memory, so that they can be sent to the standbys while the
//! coordinator's own journal is still syncing them. Numbers are consecutive and are given once. An
//! entry leaves memory only after the journal has synced it, so it can always be read from one of
//! the two until the journal is trimmed.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidepost_wire::{Entries, EpochIndex, LogId, Tenure};

use crate::cluster::core::base::{DiskState, Effects, JournalJob};

/// Synced entries leave memory while it holds more than this many bytes.
const KEPT_BYTES: u64 = 4 << 20;
/// Synced entries leave memory while it holds more than this many entries.
const KEPT_ENTRIES: usize = 64;

/// The in-memory end of the coordinator's journal.
pub(super) struct EntryLog {
    tenure: Tenure,
    /// The last entry before this tenure's.
    inherited: LogId,
    /// The entry before the oldest in memory. At the start it belongs to an earlier tenure.
    base: LogId,
    bodies: VecDeque<Bytes>,
    /// The sum of the lengths of `bodies`.
    bytes: u64,
    /// The last entry that has been given to the journal. It lies from `base` through the head.
    journalled: u64,
}

impl EntryLog {
    /// Starts the tenure after the journal's last entry `after`, with no entry of its own yet.
    pub(super) fn new(tenure: Tenure, after: LogId) -> Self {
        Self {
            tenure,
            inherited: after,
            base: after,
            bodies: VecDeque::new(),
            bytes: 0,
            journalled: after.number,
        }
    }

    pub(super) fn tenure(&self) -> Tenure {
        self.tenure
    }

    /// The number of the tenure's first entry.
    pub(super) fn first(&self) -> u64 {
        self.inherited.number + 1
    }

    /// The last entry before this tenure's.
    pub(super) fn inherited(&self) -> LogId {
        self.inherited
    }

    /// Whether the tenure's first entry has been numbered.
    pub(super) fn has_begun(&self) -> bool {
        self.head() >= self.first()
    }

    /// The number of the last entry.
    pub(super) fn head(&self) -> u64 {
        self.base.number + self.bodies.len() as u64
    }

    /// The log id of an entry of this tenure, or of the entry before the oldest in memory.
    pub(super) fn log_id(&self, number: u64) -> LogId {
        if number == self.base.number {
            return self.base;
        }
        assert!(
            (self.first()..=self.head()).contains(&number),
            "entry {number} is not of this tenure"
        );
        LogId { tenure: self.tenure, number }
    }

    /// The journal's index, extended by the entries that it has not synced yet.
    pub(super) fn index(&self, disk: &DiskState) -> EpochIndex {
        let mut index = disk.index().clone();
        index.extend(self.log_id(self.head()));
        index
    }

    /// Adds an entry, which gets the number after the head.
    pub(super) fn push(&mut self, body: Bytes) {
        self.bytes += body.len() as u64;
        self.bodies.push_back(body);
    }

    /// All entries after `number`, or `None` if there are none or some have left memory.
    pub(super) fn after(&self, number: u64) -> Option<Entries> {
        if !(self.base.number..self.head()).contains(&number) {
            return None;
        }
        let skipped = (number - self.base.number) as usize;
        let bodies = self.bodies.iter().skip(skipped).cloned().collect();
        Some(Entries { after: self.log_id(number), tenure: self.tenure, bodies })
    }

    /// Gives the new entries to the journal if it is free, and evicts old ones that it has synced.
    pub(super) fn write_to_journal(
        &mut self,
        now: Duration,
        disk: &mut DiskState,
        out: &mut Effects,
    ) {
        if !disk.is_journal_busy()
            && let Some(entries) = self.after(self.journalled)
        {
            assert!(
                disk.promised() == self.tenure,
                "a coordinator writes only under its own promise"
            );
            self.journalled = self.head();
            disk.start_journal_job(now, out, JournalJob::Append(vec![entries]));
        }
        while self.base.number < disk.head().number
            && (self.bytes > KEPT_BYTES || self.bodies.len() > KEPT_ENTRIES)
            && let Some(body) = self.bodies.pop_front()
        {
            self.base = LogId { tenure: self.tenure, number: self.base.number + 1 };
            self.bytes -= body.len() as u64;
        }
        assert!(
            self.base.number <= self.journalled,
            "an entry stays in memory until it is journalled"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::core::base::testing::*;
    use crate::cluster::core::base::{Action, JobResult};

    /// A log of epoch 2 that follows entry 5 of epoch 1. The body of each entry is its number.
    fn log_through(head: u8) -> EntryLog {
        let mut log = EntryLog::new(tenure(2), log_id(1, 5));
        for number in 6..=head {
            log.push(vec![number].into());
        }
        log
    }

    /// Lets the log write, and returns the entry before the append that it starts, and its last.
    fn write(log: &mut EntryLog, disk: &mut DiskState) -> Option<(LogId, LogId)> {
        let mut out = Effects::default();
        log.write_to_journal(ms(0), disk, &mut out);
        match out.next_action()? {
            Action::Journal(JournalJob::Append(batches)) => {
                Some((batches[0].after, batches[0].last()))
            }
            other => panic!("{other:?} is no append"),
        }
    }

    fn finish_sync(disk: &mut DiskState, through: u64) {
        disk.finish_job(&JobResult::Journal(journal("a", tenure(2), log_id(2, through))));
    }

    #[test]
    fn a_batch_names_the_entry_before_it_with_that_entrys_own_tenure() {
        let log = log_through(8);
        let all = log.after(5).unwrap();
        assert_eq!((all.after, all.last()), (log_id(1, 5), log_id(2, 8)));
        let rest = log.after(6).unwrap();
        assert_eq!(rest.after, log_id(2, 6));
        assert_eq!(rest.bodies, [vec![7], vec![8]]);
        assert_eq!((log.after(4), log.after(8)), (None, None));
    }

    #[test]
    fn the_index_covers_entries_that_are_not_synced() {
        let index = log_through(8).index(&disk("a", tenure(2)));
        assert!(index.contains(log_id(1, 5)) && index.contains(log_id(2, 6)));
        assert_eq!(index.head(), log_id(2, 8));
    }

    #[test]
    fn each_entry_goes_to_the_journal_once_and_those_that_wait_go_together() {
        let mut log = log_through(6);
        let mut disk = disk("a", tenure(2));
        assert_eq!(write(&mut log, &mut disk), Some((log_id(1, 5), log_id(2, 6))));
        log.push(Bytes::new());
        log.push(Bytes::new());
        assert_eq!(write(&mut log, &mut disk), None, "the journal is busy");
        finish_sync(&mut disk, 6);
        assert_eq!(write(&mut log, &mut disk), Some((log_id(2, 6), log_id(2, 8))));
        finish_sync(&mut disk, 8);
        assert_eq!(write(&mut log, &mut disk), None);
    }

    #[test]
    fn entries_beyond_the_count_leave_memory_only_once_they_are_synced() {
        let mut log = log_through(105);
        let mut disk = disk("a", tenure(2));
        write(&mut log, &mut disk);
        assert_eq!(log.after(5).unwrap().bodies.len(), 100);

        finish_sync(&mut disk, 105);
        write(&mut log, &mut disk);
        assert_eq!(log.after(40), None);
        let kept = log.after(41).unwrap();
        assert_eq!((kept.after, kept.bodies.len()), (log_id(2, 41), KEPT_ENTRIES));
        assert_eq!(kept.bodies[0], vec![42]);
    }

    #[test]
    fn an_entry_beyond_the_byte_limit_leaves_memory_and_the_numbering_goes_on() {
        let mut log = log_through(6);
        let mut disk = disk("a", tenure(2));
        log.push(vec![0; KEPT_BYTES as usize + 1].into());
        write(&mut log, &mut disk);
        finish_sync(&mut disk, 7);
        write(&mut log, &mut disk);
        assert_eq!((log.after(6), log.head()), (None, 7));

        log.push(Bytes::new());
        assert_eq!(log.after(7).unwrap().last(), log_id(2, 8));
    }
}
