//! Tests of what an opening does when a write-ahead log or a database file has lost something. A
//! loss of acknowledged commits must be reported, and never passed over in silence.
//!
//! The tests overwrite or truncate files in a real temporary directory, and open it again. There
//! are two logs: `front` takes small transactions, and the database (fjall) has its own *journal*.
//! The file `high-water` records how many commits were acknowledged, and `accept-loss` is an
//! operator's consent to go on without some.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use tempfile::TempDir;
use tidepost_queues::{Disk, Files, LocalDisk, Loss, Opening, Result, Rows, SegmentId, StoreError};

use crate::tree;

const TABLE: u8 = 0x03;
const JOURNAL: &str = "rows/0.jnl";
/// Each log, with a length of value that goes to it.
const LOGS: [(&str, usize); 2] = [("front", 1000), (JOURNAL, 20_000)];
const SECTOR: [u8; 512] = [0; 512];

const WITH_PEERS: Opening = Opening { was_made: true, serves: true, has_peers: true };
const ALONE: Opening = Opening { has_peers: false, ..WITH_PEERS };
const REPORTING: Opening = Opening { serves: false, ..WITH_PEERS };

struct Data(TempDir);

fn put(disk: &LocalDisk, number: u8, length: usize) {
    disk.commit(&[(vec![TABLE, number], Some(vec![number; length].into()))].into()).unwrap();
}

fn numbers(disk: &LocalDisk) -> Vec<u8> {
    let rows = disk.scan(&[TABLE][..]..&[TABLE + 1], usize::MAX).unwrap();
    assert!(rows.iter().all(|(key, value)| value.iter().all(|byte| *byte == key[1])));
    rows.iter().map(|(key, _)| key[1]).collect()
}

fn loss(disk: &Arc<LocalDisk>) -> Option<Loss> {
    Rows::new(disk.clone()).new_loss().unwrap()
}

impl Data {
    /// A directory with the rows 1 to 20, each from a transaction of its own.
    fn new(length: usize) -> Self {
        let data = Self(TempDir::new().unwrap());
        let disk = LocalDisk::open(data.0.path()).unwrap();
        (1..=20).for_each(|number| put(&disk, number, length));
        data
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    fn file(&self, file: &str) -> File {
        File::options().write(true).open(self.path(file)).unwrap()
    }

    /// Where a row's number begins to repeat: in the journal, at the last byte of its key.
    fn place(&self, log: &str, number: u8) -> u64 {
        self.read(log).windows(64).position(|bytes| bytes == [number; 64]).unwrap() as u64
    }

    fn overwrite(&self, file: &str, at: u64, bytes: &[u8]) {
        self.file(file).write_all_at(bytes, at).unwrap();
    }

    fn open(&self, opening: Opening) -> Result<Arc<LocalDisk>> {
        LocalDisk::open_as(self.0.path(), opening).map(Arc::new)
    }

    /// Returns the message with which an opening is refused, and asserts that no file has changed.
    #[track_caller]
    fn refusal(&self, opening: Opening) -> String {
        let before = tree(self.0.path());
        let error = self.open(opening).map(drop).unwrap_err().to_string();
        assert!(tree(self.0.path()) == before && !self.path("damaged").exists(), "{error}");
        error
    }
}

#[test]
fn a_hole_is_refused_untouched_unless_a_server_with_peers_can_repair_it() {
    // The holes lie within a value and over the start of a transaction, with and without a
    // high-water mark.
    for ((log, length), before, knows) in
        LOGS.into_iter().flat_map(|log| [(log, 0, true), (log, 100, false)])
    {
        let data = Data::new(length);
        data.overwrite(log, data.place(log, 10) - before, &SECTOR);
        if !knows {
            data.file("high-water").set_len(0).unwrap();
        }
        let alone = data.refusal(ALONE);
        let reporting = data.refusal(REPORTING);
        assert!(
            [log, "tidepost restore", "aside", "accept-loss"]
                .iter()
                .all(|word| alone.contains(word)),
            "{alone}"
        );
        assert!(
            reporting.contains(log) && reporting.contains("start `tidepost serve`, which"),
            "{reporting}"
        );

        let found = [log, "front", "high-water"]
            .map(|file| (file.trim_start_matches("rows/"), data.read(file)));
        let disk = data.open(WITH_PEERS).unwrap();
        let kept = numbers(&disk);
        assert!(
            kept.len() >= 8 && kept.iter().copied().eq(1..=kept.len().min(9) as u8),
            "{kept:?}"
        );
        assert_eq!(
            (loss(&disk), LocalDisk::evidence(data.0.path()).unwrap()),
            (Some(Loss::RolledBack), vec![data.path("damaged/1")])
        );
        assert!(
            found.iter().all(|(name, bytes)| data.read(&format!("damaged/1/{name}")) == *bytes)
        );
        put(&disk, 21, length);
        drop(disk);
        assert_eq!(numbers(&data.open(ALONE).unwrap()), [kept, vec![21]].concat());
    }
}

#[test]
fn a_torn_last_write_just_starts_unless_it_was_acknowledged() {
    for (first, tear) in [1, 20].into_iter().flat_map(|first| (0..3).map(move |tear| (first, tear)))
    {
        let data = Data::new(if first == 1 { 1000 } else { 20_000 });
        let before = data.read("high-water");
        put(&data.open(ALONE).unwrap(), 21, 20_000);
        let at = data.place(JOURNAL, 21);
        match tear {
            0 => data.file(JOURNAL).set_len(at + 100).unwrap(),
            1 => data.overwrite(JOURNAL, at, &SECTOR),
            _ => data.overwrite(JOURNAL, at - 35, &[0; 35]),
        }
        let torn = data.read(JOURNAL);
        assert!(matches!(data.open(ALONE), Err(StoreError::RolledBack { reached: 21, .. })));
        assert!(data.read(JOURNAL) == torn);

        fs::write(data.path("high-water"), before).unwrap();
        let disk = data.open(REPORTING).unwrap();
        assert_eq!((numbers(&disk), loss(&disk)), ((1..=20).collect(), None));
        assert!(!data.path("damaged").exists());
    }
}

#[test]
fn a_log_that_is_wiped_whole_needs_the_operators_consent_which_counts_once() {
    for ((log, length), is_zeroed) in LOGS.into_iter().flat_map(|log| [(log, true), (log, false)]) {
        let data = Data::new(length);
        let wiped = vec![0; if is_zeroed { data.read(log).len() } else { 0 }];
        fs::write(data.path(log), &wiped).unwrap();
        let refused = data.open(WITH_PEERS).map(drop);
        assert!(
            matches!(&refused, Err(StoreError::Wiped { file, .. }) if file.ends_with(log)),
            "{refused:?}"
        );
        assert!(data.read(log) == wiped && !data.path("damaged").exists());

        fs::write(data.path("accept-loss"), "").unwrap();
        assert!(data.open(REPORTING).is_err());
        let disk = data.open(ALONE).unwrap();
        assert_eq!((numbers(&disk), loss(&disk)), (vec![], Some(Loss::RolledBack)));
        assert!(!data.path("accept-loss").exists());
        drop(disk);
        data.open(REPORTING).unwrap();
    }
}

#[test]
fn front_records_from_after_a_rollback_never_come_back() {
    let data = Data::new(20_000);
    put(&data.open(ALONE).unwrap(), 99, 100);
    data.file(JOURNAL).set_len(data.place(JOURNAL, 5)).unwrap();
    // It lags, so the count will pass that of the stale record again.
    let early = Data(TempDir::new().unwrap());
    let disk = early.open(Opening::default()).unwrap();
    (1..=10).for_each(|number| put(&disk, number, 1));
    fs::write(data.path("high-water"), early.read("high-water")).unwrap();
    for number in 30..45 {
        let disk = data.open(WITH_PEERS).unwrap();
        assert!(!numbers(&disk).contains(&99));
        put(&disk, number, 20_000);
    }
}

#[test]
fn keyspaces_that_have_lost_different_transactions_are_refused_and_the_journal_is_put_back() {
    let data = Data::new(20_000);
    let disk = data.open(ALONE).unwrap();
    // It fills the memtable of its keyspace, which is then flushed alone.
    put(&disk, 21, 5 << 20);
    let tables = data.path("rows/keyspaces/1");
    let manifest = fs::read(tables.join("current")).unwrap();
    while manifest[0] == 0 && fs::read(tables.join("current")).unwrap() == manifest {
        std::thread::yield_now();
    }
    drop(disk);
    data.overwrite(JOURNAL, data.place(JOURNAL, 10), &SECTOR);
    data.file("high-water").set_len(0).unwrap();
    let files = || [JOURNAL, "front", "high-water"].map(|file| data.read(file));
    let before = files();
    let refused = data.open(WITH_PEERS).map(drop);
    assert!(
        matches!(&refused, Err(StoreError::Damaged(what)) if what.contains(JOURNAL)),
        "{refused:?}"
    );
    assert!(files() == before && !data.path("damaged").exists());
}

#[test]
fn damage_in_an_older_journal_or_to_a_sequence_number_or_a_manifest_is_refused_untouched() {
    let data = Data::new(20_000);
    fs::write(data.path("rows/1.jnl"), "").unwrap();
    data.overwrite(JOURNAL, data.place(JOURNAL, 20), &[0]);
    assert!(data.refusal(WITH_PEERS).contains("0.jnl (from byte"));

    let data = Data::new(20_000);
    // Before it are the key's table, the item's head, and the batch's sequence number.
    data.overwrite(JOURNAL, data.place(JOURNAL, 10) - 1 - 21 - 6, &[1]);
    assert!(data.refusal(ALONE).contains(JOURNAL));

    let data = Data::new(1000);
    data.overwrite("rows/keyspaces/1/v0", 0, &[9]);
    assert!(data.refusal(WITH_PEERS).contains("keyspaces/1/v0"));
}

#[test]
fn a_keyspace_that_is_missing_or_is_not_ours_is_refused_untouched() {
    let data = Data::new(20_000);
    for (name, wanted) in [
        ("aside", "keyspaces/3/current (it is missing)"),
        ("rows/keyspaces/3.copy", "keyspaces/3/"),
    ] {
        fs::rename(data.path("rows/keyspaces/3"), data.path(name)).unwrap();
        assert!(data.refusal(WITH_PEERS).contains(wanted));
        fs::rename(data.path(name), data.path("rows/keyspaces/3")).unwrap();
    }
    for name in ["rows/keyspaces/3.copy", "rows/keyspaces/9"] {
        fs::create_dir(data.path(name)).unwrap();
        for file in ["current", "v0"] {
            fs::copy(data.path("rows/keyspaces/3").join(file), data.path(name).join(file)).unwrap();
        }
        let refusal = data.refusal(WITH_PEERS);
        assert!(refusal.contains(name) && refusal.contains("move it out"), "{refusal}");
        fs::remove_dir_all(data.path(name)).unwrap();
    }
    assert_eq!(numbers(&data.open(ALONE).unwrap()).len(), 20);
}

#[test]
fn files_that_hold_nothing_of_value_may_be_removed() {
    let data = Data::new(20_000);
    ["rows/lock", "high-water"]
        .into_iter()
        .for_each(|file| fs::remove_file(data.path(file)).unwrap());
    assert_eq!(numbers(&data.open(ALONE).unwrap()).len(), 20);
}

#[test]
fn segments_are_kept_as_evidence_before_they_are_cut_until_the_loss_is_taken_up() {
    let data = Data::new(1000);
    data.overwrite("front", data.place("front", 10), &SECTOR);
    let disk = data.open(WITH_PEERS).unwrap();
    let copy = |number| fs::read(data.path("damaged/1").join(SegmentId(number).to_string())).ok();
    (1..=3).for_each(|number| disk.append(SegmentId(number), 0, b"head and tail").unwrap());
    disk.cut(SegmentId(1), 4).and_then(|()| disk.cut(SegmentId(2), 0)).unwrap();
    disk.commit(&Loss::RolledBack.as_rows().into_keys().map(|key| (key, None)).collect()).unwrap();
    disk.cut(SegmentId(3), 0).unwrap();
    assert_eq!(
        [copy(1), copy(2), copy(3)],
        [Some(b"head and tail".into()), Some(b"head and tail".into()), None]
    );
    assert_eq!(disk.segments().unwrap(), [(SegmentId(1), 4)]);
}

#[test]
fn a_directory_that_is_made_a_second_time_says_so() {
    for (opening, expected) in [(Opening::default(), None), (REPORTING, Some(Loss::Missing))] {
        let data = Data(TempDir::new().unwrap());
        drop(data.open(opening).unwrap());
        assert_eq!(loss(&data.open(WITH_PEERS).unwrap()), expected);
    }
}
