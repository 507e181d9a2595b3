//! Tests that a directory of format 1 is converted at its first opening, with every row and every
//! payload that a row refers to. A conversion that is cut short must begin again, and one that is
//! refused must change nothing.

use std::fs;

use tempfile::TempDir;
use tidepost_queues::{
    Address, Arena, Disk, Effort, Journal, LocalDisk, Loss, RowChanges, member_mark,
};
use tidepost_wire::{DiskId, LogId, Tenure, encode};

use crate::format1::{self, JOURNAL};
use crate::losses::{ALONE, Data, REPORTING, SECTOR, WITH_PEERS, loss};
use crate::{noise, numbers, overwrite, place_of, row, tree};

/// A directory with the rows 1 to 20 in its database, and 21 to 40 in its front log.
fn old_directory() -> Data {
    let data = Data(TempDir::new().unwrap());
    let rows: Vec<_> = (1..=40).map(|number| row(number, 1000).rows).collect();
    format1::write(data.0.path(), &rows[..20], &rows[20..]);
    data
}

fn numbered(table: u8, number: u64, value: bytes::Bytes) -> RowChanges {
    [([&[table][..], &number.to_be_bytes()].concat(), Some(value))].into()
}

#[test]
fn the_rows_of_both_logs_come_over_and_the_old_files_go() {
    let data = old_directory();
    let mut left = Vec::new();
    LocalDisk::migrate(data.0.path(), ALONE, &mut |bytes| left.push(bytes)).unwrap();
    assert!(left.len() > 40 && left.is_sorted_by(|a, b| a >= b) && left.last() == Some(&0));
    let disk = data.open(ALONE).unwrap();
    assert_eq!((numbers(&*disk), loss(&disk)), ((1..=40).collect(), None));
    assert_eq!(data.read("format"), b"tidepost data 2\n");
    assert!(!data.path("rows").exists() && !data.path("front").exists());
}

#[test]
fn payloads_stay_only_as_far_as_a_row_refers_to_them() {
    // A range of retired receipts is the simplest row with an extent: its last delta, and that.
    let holder = |lane: u8, extent: &[u8]| -> RowChanges {
        let value = [&[lane; 8][..], &[1], extent, &[0; 4]].concat();
        [(vec![0x65, lane], Some(value.into()))].into()
    };
    let data = Data(TempDir::new().unwrap());
    let rows = [
        // Bytes 10 to 60 of payload row 5, and bytes 100 to 120 of segment 3.
        holder(1, &[0, 5, 0, 10, 50]),
        holder(2, &[1, 3, 100, 20]),
        numbered(0x81, 5, noise(1, 100)),
        numbered(0xc2, 6, noise(2, 100)),
        // Segment 3 was compacted into file 4, without its bytes 0 to 70.
        numbered(0x1f, 3, encode(&(4_u64, vec![(0_u64, 70_u64)]))),
    ];
    format1::write(data.0.path(), &rows, &[]);
    fs::write(data.path("segments/000000000004.seg"), noise(3, 200)).unwrap();
    let disk = data.open(ALONE).unwrap();
    disk.storage().settle(Effort::Erase).unwrap();
    let in_row = Address { arena: Arena(0), offset: (5 << 16) + 10 };
    assert_eq!(disk.read(in_row, 50).unwrap(), noise(1, 100)[10..60]);
    assert_eq!(
        disk.read(Address { arena: Arena(3), offset: 100 }, 20).unwrap(),
        noise(3, 200)[30..50]
    );
    let files = tree(data.0.path());
    for dead in [&noise(1, 100)[60..], &noise(2, 100), &noise(3, 200)[50..]] {
        assert!(files.values().all(|bytes| memchr::memmem::find(bytes, dead).is_none()));
    }
}

#[test]
fn a_conversion_that_is_cut_short_anywhere_begins_again() {
    let whole = old_directory();
    let old = tree(whole.0.path());
    LocalDisk::migrate(whole.0.path(), ALONE, &mut |_| {}).unwrap();
    let new: Vec<_> =
        tree(whole.0.path()).into_iter().filter(|(path, _)| !old.contains_key(path)).collect();
    for count in 0..=new.len() {
        let data = old_directory();
        for (at, (path, bytes)) in new[..count].iter().enumerate() {
            let path = data.0.path().join(path.strip_prefix(whole.0.path()).unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let is_last = at + 1 == count;
            fs::write(path, &bytes[..if is_last { bytes.len() / 2 } else { bytes.len() }]).unwrap();
        }
        assert_eq!(numbers(&*data.open(ALONE).unwrap()).len(), 40);
    }
    // The format has been raised, and the old files are half gone.
    fs::remove_dir_all(whole.path("rows/keyspaces")).unwrap();
    assert_eq!(numbers(&*whole.open(ALONE).unwrap()).len(), 40);
    assert!(!whole.path("rows").exists());
}

#[test]
fn a_hole_in_either_old_log_is_refused_untouched_unless_a_server_with_peers_can_repair_it() {
    for (log, number, knows) in [("front", 30, true), ("front", 30, false), (JOURNAL, 10, false)] {
        let data = old_directory();
        overwrite(&data.path(log), place_of(&data.path(log), number), &SECTOR);
        if !knows {
            data.truncate("high-water", 0);
        }
        assert!(data.refusal(ALONE).contains(log));
        assert!(data.refusal(REPORTING).contains("start `tidepost serve`, which"));
        let damaged = data.read(log);
        let disk = data.open(WITH_PEERS).unwrap();
        assert_eq!((numbers(&*disk), loss(&disk)), ((1..number).collect(), Some(Loss::RolledBack)));
        assert!(data.read(&format!("damaged/1/{}", log.trim_start_matches("rows/"))) == damaged);
    }
}

#[test]
fn a_torn_last_write_of_format_1_is_cut_off_unless_it_was_acknowledged() {
    let data = old_directory();
    overwrite(&data.path("front"), place_of(&data.path("front"), 40), &SECTOR);
    data.refusal(ALONE);
    fs::write(data.path("high-water"), format1::high_water(39)).unwrap();
    let disk = data.open(ALONE).unwrap();
    assert_eq!((numbers(&*disk).len(), loss(&disk)), (39, None));
}

#[test]
fn an_old_database_that_is_damaged_or_has_strays_is_refused_untouched() {
    let data = old_directory();
    overwrite(&data.path("rows/keyspaces/1/v0"), 0, &[9]);
    assert!(data.refusal(WITH_PEERS).contains("keyspaces/1/v0"));

    let data = old_directory();
    fs::rename(data.path("rows/keyspaces/3"), data.path("aside")).unwrap();
    assert!(data.refusal(WITH_PEERS).contains("keyspaces/3/current (it is missing)"));
    fs::rename(data.path("aside"), data.path("rows/keyspaces/3")).unwrap();
    fs::create_dir(data.path("rows/keyspaces/9")).unwrap();
    assert!(data.refusal(WITH_PEERS).contains("move it out"));
}

#[test]
fn a_member_keeps_its_disk_id_and_its_promise_and_gets_the_entries_that_are_not_void() {
    let tenure = |epoch| Tenure { epoch, run: 5 };
    let log_id = |epoch, number| LogId { tenure: tenure(epoch), number };
    let entries =
        |numbers: &[u8]| -> Vec<_> { numbers.iter().map(|n| row(*n, 100).rows).collect() };
    for is_damaged in [false, true] {
        let data = Data(TempDir::new().unwrap());
        let path = data.0.path();
        let applied = [(vec![0x32], Some(encode(&log_id(1, 1))))].into();
        format1::write(path, &[row(1, 100).rows, applied], &[]);
        format1::write_journal(path, 1, (DiskId(7), tenure(1), log_id(0, 0)), &entries(&[1, 2, 3]));
        format1::write_journal(path, 2, (DiskId(7), tenure(2), log_id(1, 2)), &entries(&[4, 5]));
        if is_damaged {
            let newest = data.path("journal/000000000002.seg");
            overwrite(&newest, place_of(&newest, 4), b"rot");
        }
        let disk = data.open(REPORTING).unwrap();
        let journal = Journal::open(disk.storage().clone(), DiskId(0), None).unwrap();
        let state = journal.state();
        assert_eq!((state.disk == DiskId(7), state.promised), (!is_damaged, tenure(2)));
        let (rows, head) =
            if is_damaged { (vec![1], log_id(1, 1)) } else { (vec![1, 2, 4, 5], log_id(2, 4)) };
        assert_eq!((numbers(&*disk), journal.applied()), (rows, Some(head)));
        assert!(member_mark::exists(path) && tree(&data.path("journal")).is_empty());
    }
}
