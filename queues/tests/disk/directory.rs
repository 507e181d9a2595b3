//! Tests of a `Store` on a real temporary directory, with no server.
//!
//! An opening must refuse a directory that is locked, incomplete or another server's. The `Gate`, at
//! which acks wait, must release nothing before its commit is on disk.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{Extent, Gate, LocalDisk, PayloadOwner, Result, Store, StoreError, Writer};

struct Opened {
    store: Store,
    disk: Arc<LocalDisk>,
}

impl Opened {
    fn at(path: &Path) -> Result<Self> {
        let disk = Arc::new(LocalDisk::open(path)?);
        Ok(Self { store: Store::open(disk.clone(), &"north".parse().unwrap())?, disk })
    }

    fn commit(&mut self) {
        let commit = self.store.take_commit().unwrap();
        self.store.confirm(Writer::new(self.disk.clone()).write(&commit).unwrap());
    }

    fn put(&mut self, length: usize) -> Extent {
        self.store
            .history()
            .put_payload(PayloadOwner::History, &Bytes::from(vec![7; length]))
            .unwrap()
    }
}

#[test]
fn the_gate_opens_only_for_the_commit_that_holds_the_write() {
    let dir = TempDir::new().unwrap();
    let mut gate = Gate::default();
    let mut opened = Opened::at(dir.path()).unwrap();
    opened.put(10);
    gate.hold(&opened.store, "first");
    let first = opened.store.take_commit().unwrap();
    opened.put(10);
    gate.hold(&opened.store, "second");
    assert!(gate.release(&opened.store).is_none());
    opened.store.confirm(Writer::new(opened.disk.clone()).write(&first).unwrap());
    assert_eq!(gate.release(&opened.store).unwrap().into_inner(), "first");
    assert!(gate.release(&opened.store).is_none());
    opened.commit();
    assert_eq!(gate.release(&opened.store).unwrap().into_inner(), "second");
}

#[test]
fn a_payload_reads_alike_before_its_commit_after_it_and_after_a_restart() {
    let dir = TempDir::new().unwrap();
    let mut opened = Opened::at(dir.path()).unwrap();
    let extents = [10, 100_000].map(|length| opened.put(length));
    let lengths =
        |opened: &Opened| extents.map(|extent| opened.store.payload(&extent).unwrap().len());
    assert_eq!(lengths(&opened), [10, 100_000]);
    opened.commit();
    assert_eq!(lengths(&opened), [10, 100_000]);
    drop(opened);
    let mut opened = Opened::at(dir.path()).unwrap();
    assert_ne!(opened.put(10), extents[0], "no address is given out twice");
    assert_eq!(lengths(&opened), [10, 100_000]);
}

#[test]
fn a_creation_that_was_cut_short_starts_again_but_lost_files_are_named() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("format.new"), "").unwrap();
    fs::create_dir_all(dir.path().join("index/rows/keyspaces")).unwrap();
    drop(Opened::at(dir.path()).unwrap());
    for file in ["format", crate::FIRST_LOG].map(|file| dir.path().join(file)) {
        let aside = dir.path().join("aside");
        fs::rename(&file, &aside).unwrap();
        assert!(
            matches!(Opened::at(dir.path()), Err(error) if error.to_string().contains("is missing"))
        );
        fs::rename(&aside, &file).unwrap();
    }
    Opened::at(dir.path()).unwrap();
}

#[test]
fn another_servers_data_or_a_second_opening_is_refused() {
    let dir = TempDir::new().unwrap();
    let mut opened = Opened::at(dir.path()).unwrap();
    opened.put(1);
    opened.commit();
    assert!(matches!(
        Store::open(opened.disk.clone(), &"south".parse().unwrap()),
        Err(StoreError::OtherServer { .. })
    ));
    assert!(matches!(Opened::at(dir.path()), Err(StoreError::Locked(_))));
}

#[test]
fn of_two_that_make_a_directory_at_once_one_gets_it_whole() {
    let dir = TempDir::new().unwrap();
    let both = std::thread::scope(|scope| {
        let first = scope.spawn(|| Opened::at(dir.path()).map(|opened| opened.disk));
        while !dir.path().join("log").exists() && !first.is_finished() {
            std::thread::yield_now();
        }
        [Opened::at(dir.path()).map(|opened| opened.disk), first.join().unwrap()]
    });
    let errors: Vec<_> = both.iter().filter_map(|opened| opened.as_ref().err()).collect();
    assert!(matches!(errors[..], [StoreError::Locked(_)]), "{errors:?}");
    drop(both);
    Opened::at(dir.path()).unwrap();
}
