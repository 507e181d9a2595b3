//! Tests of what an opening does when the log has lost something. A loss of acknowledged commits
//! must be reported, and never passed over in silence.
//!
//! The tests overwrite or truncate files in a real temporary directory, and open it again. The file
//! `high-water` records how many commits were acknowledged, and `accept-loss` is an operator's
//! consent to go on without some.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use tempfile::TempDir;
use tidepost_queues::{LocalDisk, Loss, Opening, Result, Rows, StoreError};

use crate::{FIRST_LOG, numbers, overwrite, place_of, put, tree};

pub(crate) const SECTOR: [u8; 512] = [0; 512];

pub(crate) const WITH_PEERS: Opening = Opening { was_made: true, serves: true, has_peers: true };
pub(crate) const ALONE: Opening = Opening { has_peers: false, ..WITH_PEERS };
pub(crate) const REPORTING: Opening = Opening { serves: false, ..WITH_PEERS };

/// A temporary data directory.
pub(crate) struct Data(pub(crate) TempDir);

pub(crate) fn loss(disk: &Arc<LocalDisk>) -> Option<Loss> {
    Rows::new(disk.clone()).new_loss().unwrap()
}

impl Data {
    /// A directory with the rows 1 to 20, each from a transaction of its own.
    fn new(length: usize) -> Self {
        let data = Self(TempDir::new().unwrap());
        let disk = LocalDisk::open(data.0.path()).unwrap();
        for number in 1..=20 {
            put(&disk, number, length).unwrap();
        }
        data
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub(crate) fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub(crate) fn truncate(&self, file: &str, length: u64) {
        File::options().write(true).open(self.path(file)).unwrap().set_len(length).unwrap();
    }

    pub(crate) fn open(&self, opening: Opening) -> Result<Arc<LocalDisk>> {
        LocalDisk::open_as(self.0.path(), opening).map(Arc::new)
    }

    /// Returns the message with which an opening is refused, and asserts that no file has changed.
    /// The index does not count, since it is only a copy.
    #[track_caller]
    pub(crate) fn refusal(&self, opening: Opening) -> String {
        let files = || {
            let mut files = tree(self.0.path());
            files.retain(|path, _| !path.starts_with(self.path("index")));
            files
        };
        let before = files();
        let error = self.open(opening).map(drop).unwrap_err().to_string();
        assert!(files() == before && !self.path("damaged").exists(), "{error}");
        error
    }
}

#[test]
fn a_hole_is_refused_untouched_unless_a_server_with_peers_can_repair_it() {
    // The holes lie within a value and over a header, with and without a high-water mark.
    for (length, before, knows) in [(1000, 0, true), (1000, 100, false), (20_000, 100, false)] {
        let data = Data::new(length);
        let log = data.path(FIRST_LOG);
        overwrite(&log, place_of(&log, 10) - before, &SECTOR);
        if !knows {
            data.truncate("high-water", 0);
        }
        let alone = data.refusal(ALONE);
        let words = [FIRST_LOG, "tidepost restore", "aside", "accept-loss"];
        assert!(words.iter().all(|word| alone.contains(word)), "{alone}");
        let reporting = data.refusal(REPORTING);
        assert!(reporting.contains("start `tidepost serve`, which"), "{reporting}");

        let damaged = data.read(FIRST_LOG);
        let disk = data.open(WITH_PEERS).unwrap();
        let kept = numbers(&*disk);
        assert!(
            kept.len() >= 8 && kept.iter().copied().eq(1..=kept.len().min(9) as u8),
            "{kept:?}"
        );
        assert_eq!(loss(&disk), Some(Loss::RolledBack));
        assert_eq!(LocalDisk::evidence(data.0.path()).unwrap(), [data.path("damaged/1")]);
        assert!(data.read("damaged/1/000000000001.log") == damaged);
        put(&*disk, 21, length).unwrap();
        drop(disk);
        assert_eq!(numbers(&*data.open(ALONE).unwrap()), [kept, vec![21]].concat());
    }
}

#[test]
fn a_torn_last_write_just_starts_unless_it_was_acknowledged() {
    for tear in 0..3 {
        let data = Data::new(1000);
        let before = data.read("high-water");
        put(&*data.open(ALONE).unwrap(), 21, 20_000).unwrap();
        let log = data.path(FIRST_LOG);
        let at = place_of(&log, 21);
        match tear {
            0 => data.truncate(FIRST_LOG, at + 100),
            1 => overwrite(&log, at, &SECTOR),
            _ => overwrite(&log, at - 35, &[0; 35]),
        }
        assert!(data.refusal(ALONE).contains("commits that were acknowledged here are missing"));

        fs::write(data.path("high-water"), before).unwrap();
        let disk = data.open(REPORTING).unwrap();
        assert_eq!((numbers(&*disk), loss(&disk)), ((1..=20).collect(), None));
        assert!(disk.storage().report().torn.is_some() && !data.path("damaged").exists());
        put(&*disk, 22, 1).unwrap();
        drop(disk);
        assert!(numbers(&*data.open(ALONE).unwrap()).into_iter().eq((1..=20).chain([22])));
    }
}

#[test]
fn a_log_file_that_is_wiped_whole_needs_the_operators_consent_which_counts_once() {
    for how in ["zeroed", "emptied", "removed"] {
        let data = Data::new(1000);
        let log = data.path(FIRST_LOG);
        match how {
            "zeroed" => fs::write(&log, vec![0; data.read(FIRST_LOG).len()]).unwrap(),
            "emptied" => fs::write(&log, "").unwrap(),
            _ => fs::remove_file(&log).unwrap(),
        }
        data.refusal(WITH_PEERS);
        let refused = data.open(WITH_PEERS).map(drop);
        assert!(
            matches!(&refused, Err(StoreError::Wiped { file, .. }) if file.ends_with(FIRST_LOG)),
            "{refused:?}"
        );

        fs::write(data.path("accept-loss"), "").unwrap();
        assert!(data.open(REPORTING).is_err());
        let disk = data.open(ALONE).unwrap();
        assert_eq!((numbers(&*disk), loss(&disk)), (vec![], Some(Loss::RolledBack)));
        assert!(!data.path("accept-loss").exists());
        put(&*disk, 1, 1).unwrap();
        drop(disk);
        assert_eq!(numbers(&*data.open(REPORTING).unwrap()), [1]);
    }
}

#[test]
fn the_loss_of_the_newest_file_is_seen_and_its_records_never_come_back() {
    let data = Data::new(1 << 20);
    let second = "log/000000000002.log";
    let lost = data.read(second);
    fs::remove_file(data.path(second)).unwrap();
    data.refusal(ALONE);
    let kept = numbers(&*data.open(WITH_PEERS).unwrap());
    assert!(kept.len() < 20);
    fs::write(data.path("log/000000000003.log"), lost).unwrap();
    assert_eq!(numbers(&*data.open(ALONE).unwrap()), kept);
}

#[test]
fn files_that_can_be_made_again_may_be_removed() {
    for gone in ["high-water", "index", "index/rows/lock", "index/rows/keyspaces/1", "checkpoint"] {
        let data = Data::new(1000);
        let disk = data.open(ALONE).unwrap();
        put(&*disk, 21, 1).unwrap();
        disk.storage().close().unwrap();
        drop(disk);
        let path = data.path(gone);
        fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).unwrap();
        let disk = data.open(ALONE).unwrap();
        assert_eq!((numbers(&*disk).len(), loss(&disk)), (21, None), "without {gone}");
    }
}

#[test]
fn a_directory_that_is_made_a_second_time_says_so() {
    for (opening, expected) in [(Opening::default(), None), (REPORTING, Some(Loss::Missing))] {
        let data = Data(TempDir::new().unwrap());
        drop(data.open(opening).unwrap());
        assert_eq!(loss(&data.open(WITH_PEERS).unwrap()), expected);
    }
}

#[test]
fn a_crash_just_after_the_loss_of_a_whole_file_was_accepted_does_not_stop_later_starts() {
    let data = Data::new(1000);
    fs::remove_file(data.path(FIRST_LOG)).unwrap();
    fs::write(data.path("accept-loss"), "").unwrap();
    let checkpoint = tree(&data.path("checkpoint"));
    drop(data.open(ALONE).unwrap());
    // The loss is on record in the log, and the flush that follows has not happened.
    checkpoint.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    fs::remove_dir_all(data.path("index")).unwrap();
    data.truncate("high-water", 0);
    let disk = data.open(ALONE).unwrap();
    put(&*disk, 1, 1).unwrap();
    assert_eq!((numbers(&*disk), loss(&disk)), (vec![1], Some(Loss::RolledBack)));
}
