//! What is known in memory of the log's *entries* (transactions): which wait to be applied, and
//! which a cluster's member can still read for another.
//!
//! Every record passes through [`Entries::note`], whether it has just been written or is being
//! replayed, so a start arrives at the same state. A single server applies each entry at once. A
//! member applies one only when it is known to be *cleared* (on every in-sync member), and until
//! then a later statement may make it void. An entry that was applied is never undone.

use std::collections::VecDeque;

use tidepost_wire::{EpochIndex, LogId, Tenure};

use super::unflushed::Unflushed;
use crate::log::cursor::Cursor;
use crate::log::entry::Changes;
use crate::log::record::Statement;
use crate::log::writer::Placed;

/// An entry's place is noted about once in this many bytes.
const STRIDE_BYTES: u64 = 128 << 10;

/// A record's meaning.
pub(super) enum Content<'a> {
    Statement(Statement),
    Entry(Changes<'a>),
}

/// The consecutive entries that follow one statement.
struct Stretch {
    /// The entry before the first.
    after: LogId,
    tenure: Tenure,
    /// The number of the last entry that is not void. It is at most that of `after` if none is.
    last: u64,
    file: u64,
    bytes: u64,
    /// The cursors before some of the entries, the first among them.
    places: Vec<Cursor>,
}

/// The log's entries.
pub(super) struct Entries {
    /// The point after the last record.
    end: Cursor,
    /// The entries that have not been applied, oldest first. They are the log's last.
    waiting: VecDeque<(Placed, Changes<'static>)>,
    /// The entries that can be read, oldest first. The last stretch is the one being written, and a
    /// single server keeps no other.
    stretches: VecDeque<Stretch>,
}

impl Entries {
    /// A log in which all up to `end` is applied, and nothing before it can be read.
    pub(super) fn after(end: Cursor) -> Self {
        let mut entries = Self { end, waiting: VecDeque::new(), stretches: VecDeque::new() };
        entries.begin_stretch();
        entries
    }

    pub(super) fn end(&self) -> Cursor {
        self.end
    }

    /// The point from which a replay gives all that has not been applied.
    pub(super) fn unapplied_from(&self) -> Cursor {
        self.waiting.front().map_or(self.end, |(placed, _)| placed.before)
    }

    /// The last entry that was applied.
    pub(super) fn applied(&self) -> LogId {
        self.unapplied_from().state.head
    }

    /// Takes in the log's next record, and applies to `unflushed` what need not wait.
    pub(super) fn note(&mut self, placed: Placed, content: Content<'_>, unflushed: &mut Unflushed) {
        match content {
            Content::Statement(Statement { state, restarts }) => {
                let is_void = |(waiting, _): &mut (Placed, _)| {
                    restarts || waiting.after.state.head.number > state.head.number
                };
                while let Some((voided, _)) = self.waiting.pop_back_if(is_void) {
                    unflushed.voided_in.insert(voided.after.file);
                }
                self.note_place(&placed, Some(restarts));
            }
            Content::Entry(changes) if placed.after.state.replicates() => {
                self.waiting.push_back((placed, changes.into_owned()));
                self.note_place(&placed, None);
            }
            Content::Entry(changes) => {
                unflushed.apply(&placed, changes);
                self.note_place(&placed, None);
            }
        }
    }

    /// Records where the log's next record is, and nothing of its changes. `restarts` is that of a
    /// statement, or `None` for an entry.
    pub(super) fn note_place(&mut self, placed: &Placed, restarts: Option<bool>) {
        self.end = placed.after;
        if let Some(restarts) = restarts {
            if restarts || !self.end.state.replicates() {
                self.stretches.clear();
            }
            self.begin_stretch();
            return;
        }
        let stretch = self.stretches.back_mut().expect("there is always a stretch");
        stretch.last = self.end.state.head.number;
        stretch.bytes += self.end.offset - self.end.start;
        if stretch.places.last().is_none_or(|last| self.end.start >= last.offset + STRIDE_BYTES) {
            stretch.places.push(placed.before);
        }
    }

    fn begin_stretch(&mut self) {
        let state = self.end.state;
        for stretch in &mut self.stretches {
            stretch.last = stretch.last.min(state.head.number);
        }
        self.stretches.push_back(Stretch {
            after: state.head,
            tenure: state.tenure,
            last: state.head.number,
            file: self.end.file,
            bytes: 0,
            places: Vec::new(),
        });
        self.drop_void_start();
    }

    /// The first stretch names the entry before all that can be read, so it must not be one that
    /// follows a void entry.
    fn drop_void_start(&mut self) {
        while self.stretches.pop_front_if(|first| first.last < first.after.number).is_some() {}
    }

    /// Applies the waiting entries through this number, and returns their size.
    pub(super) fn apply_through(&mut self, number: u64, unflushed: &mut Unflushed) -> u64 {
        let before = unflushed.totals.log_bytes;
        while let Some((placed, changes)) =
            self.waiting.pop_front_if(|(placed, _)| placed.after.state.head.number <= number)
        {
            unflushed.apply(&placed, changes);
        }
        unflushed.totals.log_bytes - before
    }

    /// The log ids of the entries that can be read.
    pub(super) fn outline(&self) -> EpochIndex {
        let mut outline = EpochIndex::after(self.stretches[0].after);
        for stretch in &self.stretches {
            outline.extend(LogId { tenure: stretch.tenure, number: stretch.last });
        }
        outline
    }

    /// The size of the entries that can be read.
    pub(super) fn readable_bytes(&self) -> u64 {
        self.stretches.iter().map(|stretch| stretch.bytes).sum()
    }

    /// The first log file that holds an entry which can be read. No later one may be cleaned.
    pub(super) fn first_file(&self) -> u64 {
        self.stretches[0].file
    }

    /// A cursor from which reading comes to the entry with this number, and the number of the last
    /// entry that follows it with no statement in between.
    pub(super) fn seek(&self, number: u64) -> Option<(Cursor, u64)> {
        let holds =
            |stretch: &&Stretch| (stretch.after.number + 1..=stretch.last).contains(&number);
        let stretch = self.stretches.iter().rfind(holds)?;
        let later = stretch.places.partition_point(|place| place.state.head.number < number);
        Some((*stretch.places.get(later.checked_sub(1)?)?, stretch.last))
    }

    /// Gives up all applied entries, unless the one with this number is not among them. Returns
    /// whether it did.
    pub(super) fn give_up_through(&mut self, number: u64) -> bool {
        let from = self.unapplied_from();
        if number > from.state.head.number {
            return false;
        }
        self.trim(|_, _, _| true);
        let first = &mut self.stretches[0];
        if first.after.number < from.state.head.number {
            first.after = from.state.head;
            first.places.retain(|place| place.state.head.number > from.state.head.number);
            first.places.insert(0, from);
        }
        true
    }

    /// Gives up the oldest entries that are applied, for as long as `may_go` allows. It is called
    /// with each stretch's last entry and file, and the size of all that is left.
    pub(super) fn trim(&mut self, may_go: impl Fn(u64, u64, u64) -> bool) {
        let applied = self.applied().number;
        let mut bytes = self.readable_bytes();
        while self.stretches.len() > 1 {
            let first = &self.stretches[0];
            if first.last > applied || !may_go(first.last, first.file, bytes) {
                break;
            }
            self.stretches.pop_front();
            self.drop_void_start();
            bytes = self.readable_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use tidepost_wire::DiskId;

    use super::*;
    use crate::base::transaction::Transaction;
    use crate::log::cursor::{LogState, Membership};

    /// A member's log in which each record takes a file of its own.
    struct Fixture {
        entries: Entries,
        unflushed: Unflushed,
    }

    fn log_id(epoch: u64, number: u64) -> LogId {
        LogId { tenure: Tenure { epoch, run: 0 }, number }
    }

    impl Fixture {
        fn new() -> Self {
            let entries = Entries::after(Cursor::origin());
            let mut fixture = Self { entries, unflushed: Unflushed::default() };
            fixture.state(log_id(0, 0), 1);
            fixture
        }

        fn note(&mut self, state: LogState, content: Content<'_>) {
            let before = self.entries.end();
            let after = Cursor { file: before.file + 1, offset: 100, state, ..before };
            self.entries.note(Placed { before, after }, content, &mut self.unflushed);
        }

        fn state(&mut self, head: LogId, epoch: u64) {
            let tenure = Tenure { epoch, run: 0 };
            let membership = Some(Membership { disk: DiskId(1), promised: tenure });
            let state = LogState { membership, is_rebuilding: false, head, tenure };
            self.note(state, Content::Statement(Statement { state, restarts: false }));
        }

        fn entry(&mut self, key: u8) {
            let transaction = Transaction::of_rows([(vec![key], Some(Bytes::new()))].into());
            let state = self.entries.end().state.after_entry();
            self.note(state, Content::Entry(Changes::of(&transaction)));
        }

        fn apply(&mut self, number: u64) -> Vec<u8> {
            self.entries.apply_through(number, &mut self.unflushed);
            self.unflushed.rows.keys().map(|key| key[0]).collect()
        }
    }

    #[test]
    fn a_members_entries_wait_and_a_later_tenure_voids_those_after_its_start() {
        let mut log = Fixture::new();
        for key in [1, 2, 3] {
            log.entry(key);
        }
        assert_eq!(log.apply(1), [1]);
        assert_eq!(log.entries.applied(), log_id(1, 1));
        log.state(log_id(1, 2), 2);
        log.entry(4);
        assert_eq!(log.apply(3), [1, 2, 4]);
        assert_eq!(log.entries.applied(), log_id(2, 3));
        assert_eq!(log.unflushed.voided_in, [4].into());
        assert_eq!(log.entries.outline().log_id(2), Some(log_id(1, 2)));
        assert_eq!(log.entries.seek(3).map(|(cursor, last)| (cursor.file, last)), Some((5, 3)));
    }

    #[test]
    fn a_log_that_is_kept_from_after_a_void_entry_does_not_name_that_entry() {
        let mut log = Fixture::new();
        log.entry(1);
        log.entry(2);
        log.state(log_id(1, 2), 1);
        // A start reads the log from the statement that begins a file.
        log.entries = Entries::after(log.entries.end());
        log.state(log_id(1, 1), 2);
        log.entry(3);
        let outline = log.entries.outline();
        assert_eq!((outline.base(), outline.log_id(2)), (log_id(1, 1), Some(log_id(2, 2))));
    }

    #[test]
    fn trimming_stops_at_the_first_entry_that_is_not_applied() {
        let mut log = Fixture::new();
        for number in 1..=3 {
            log.entry(number as u8);
            log.state(log_id(1, number), 1);
        }
        log.apply(2);
        log.entries.trim(|last, _, _| last <= 1);
        assert_eq!(log.entries.outline().base(), log_id(1, 1));
        log.entries.trim(|_, _, _| true);
        assert_eq!(log.entries.outline().base(), log_id(1, 2));
        assert_eq!((log.entries.seek(2), log.entries.readable_bytes()), (None, 100));
    }
}
