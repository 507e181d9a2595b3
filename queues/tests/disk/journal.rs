//! Tests of the log as a cluster's member uses it, in a real temporary directory. Entries must read
//! back as they were given, wait until they are applied, and stay for as long as another member
//! needs them. A log that may have lost something must take a new disk id.

use std::ops::RangeInclusive;

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{Disk, Effort, Journal, LocalDisk, Needed, Transaction, member_mark};
use tidepost_wire::{DiskId, Entries, LogId, Tenure};

use crate::{FIRST_LOG, address, erasure, noise, numbers, overwrite, payload, place_of, row, tree};

const DISK: DiskId = DiskId(7);
const NO_CAP: u64 = u64::MAX;

/// An open member. The journal comes first, so that it is dropped first.
struct Member {
    journal: Journal,
    disk: LocalDisk,
}

fn tenure(epoch: u64) -> Tenure {
    Tenure { epoch, run: 9 }
}

/// The entry with this number: a row, and a payload of this size.
fn body(number: u8, bytes: usize) -> Bytes {
    Transaction { rows: row(number, 100).rows, ..payload(number, noise(number, bytes)) }.to_entry()
}

impl Member {
    fn open(dir: &TempDir) -> Self {
        let disk = LocalDisk::open(dir.path()).unwrap();
        let journal = Journal::open(disk.storage().clone(), DISK, Some(LogId::default())).unwrap();
        member_mark::create(dir.path()).unwrap();
        Self { journal, disk }
    }

    /// Appends the entries with these numbers, each with a sync of its own.
    fn add(&self, epoch: u64, numbers: RangeInclusive<u8>, bytes: usize) {
        for number in numbers {
            self.add_body(epoch, number, body(number, bytes));
        }
    }

    fn add_body(&self, epoch: u64, number: u8, body: Bytes) {
        let after = self.journal.state().outline.log_id(u64::from(number) - 1).unwrap();
        self.journal
            .append(&[Entries { after, tenure: tenure(epoch), bodies: vec![body] }])
            .unwrap();
    }

    fn base(&self) -> u64 {
        self.journal.state().outline.base().number
    }

    fn first_after(&self, number: u64) -> Bytes {
        self.journal.read(number, 1).unwrap().unwrap().bodies.remove(0)
    }
}

fn needed(by_any: u64, by_connected: u64) -> Needed {
    Needed { by_any, by_connected }
}

#[test]
fn any_entry_reads_back_across_files_flushes_and_restarts() {
    let dir = TempDir::new().unwrap();
    let member = Member::open(&dir);
    member.add(1, 1..=40, 1 << 20);
    member.journal.apply(35).unwrap();
    member.disk.storage().settle(Effort::Compress).unwrap();
    drop(member);
    let member = Member::open(&dir);
    assert_eq!((member.base(), member.journal.applied().unwrap().number), (0, 35));
    for number in 1..=40 {
        assert!(member.first_after(u64::from(number) - 1) == body(number, 1 << 20), "{number}");
    }
    assert!(numbers(&member.disk).into_iter().eq(1..=35));
}

#[test]
fn a_rewind_and_a_promise_outlast_a_restart_and_leaving_applies_the_rest() {
    let dir = TempDir::new().unwrap();
    let member = Member::open(&dir);
    member.add(1, 1..=5, 10);
    member.journal.apply(2).unwrap();
    member.journal.promise(tenure(2)).unwrap();
    member.add_body(2, 4, body(44, 10));
    let before = member.journal.state();
    assert_eq!(before.outline.head(), LogId { tenure: tenure(2), number: 4 });
    drop(member);
    let member = Member::open(&dir);
    assert_eq!((member.journal.state(), numbers(&member.disk)), (before, vec![1, 2]));
    assert!(member.disk.commit(&row(9, 1)).is_err(), "only the cluster changes a member");
    drop(member);
    member_mark::remove(dir.path()).unwrap();
    assert_eq!(numbers(&LocalDisk::open(dir.path()).unwrap()), [1, 2, 3, 44]);
}

#[test]
fn the_cap_gives_up_what_a_member_needs_and_never_what_is_not_applied() {
    let dir = TempDir::new().unwrap();
    let member = Member::open(&dir);
    for number in 1..=4 {
        member.add(number.into(), number..=number, 10_000);
    }
    member.journal.apply(3).unwrap();
    member.journal.trim(needed(1, 1), NO_CAP);
    assert_eq!(member.base(), 1);
    member.journal.trim(needed(1, 1), 25_000);
    assert_eq!(member.base(), 2);
    member.journal.trim(needed(1, 1), 0);
    assert_eq!(member.base(), 3);
}

#[test]
fn an_erasure_waits_for_a_connected_member_and_not_for_an_absent_one() {
    let dir = TempDir::new().unwrap();
    let member = Member::open(&dir);
    member.add(1, 1..=2, 100);
    member.add_body(1, 3, erasure(1, 100).to_entry());
    member.journal.apply(3).unwrap();
    let is_erased_after = |needed| {
        member.disk.storage().settle(Effort::Erase).unwrap();
        member.journal.trim(needed, NO_CAP);
        member.disk.storage().settle(Effort::Erase).unwrap();
        !tree(dir.path())
            .values()
            .any(|bytes| memchr::memmem::find(bytes, &noise(1, 100)).is_some())
    };
    assert!(!is_erased_after(needed(0, 0)));
    assert!(is_erased_after(needed(0, 3)));
    assert_eq!((member.base(), member.disk.read(address(2), 100).unwrap()), (3, noise(2, 100)));
}

#[test]
fn a_hole_costs_the_disk_id_and_keeps_what_came_before() {
    let dir = TempDir::new().unwrap();
    let member = Member::open(&dir);
    member.add(1, 1..=9, 10);
    member.journal.apply(9).unwrap();
    drop(member);
    let log = dir.path().join(FIRST_LOG);
    overwrite(&log, place_of(&log, 6), &[0; 50]);
    let state = Member::open(&dir).journal.state();
    assert!(state.disk != DISK && state.outline.head().number == 5, "{state:?}");
    assert_eq!(Member::open(&dir).journal.state(), state);
}

#[test]
fn a_damaged_entry_is_never_sent_and_is_given_up_once_it_is_applied() {
    let dir = TempDir::new().unwrap();
    let member = Member::open(&dir);
    member.add(1, 1..=3, 1000);
    let log = dir.path().join(FIRST_LOG);
    overwrite(&log, place_of(&log, 2) + 500, b"rot");
    assert_eq!(member.journal.read(0, NO_CAP).unwrap().unwrap().bodies, [body(1, 1000)]);
    assert!(member.journal.read(1, NO_CAP).is_err());
    member.journal.apply(2).unwrap();
    assert_eq!((member.journal.read(1, NO_CAP).unwrap(), member.base()), (None, 2));
    assert_eq!(member.first_after(2), body(3, 1000));
}
