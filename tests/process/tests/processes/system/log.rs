//! Tests of the log on a small file system: its size under a retention rule, and the migration of
//! an earlier release's directory with too little room or with power cuts.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tidepost_tests::process::{Server, random_bytes};

use super::{RESERVE, Volume, init_on, run};
use crate::program;
use crate::releases::released_servers;

#[test]
#[ignore = "needs root"]
fn a_server_that_takes_ten_times_its_disk_under_a_retention_rule_stays_level() {
    const DISK: u64 = 96 << 20;
    let volume = Volume::tmpfs();
    let mut north = init_on(&volume, "north");
    north.edit_config(|text| text + "\n[[retention.rules]]\nmatch = '*'\nmax_bytes = '2 MiB'\n");
    north.start(&[RESERVE]);
    // A stream that lives on between the others' records keeps every file partly in use.
    let streams = [("large", 1_000_000), ("medium", 60_000), ("small", 300), ("slow", 20)];
    let mut written = 0;
    let mut after_each_disk = Vec::new();
    for n in 0.. {
        for (stream, length) in streams {
            // A write may be refused while the rule and the cleaning catch up.
            let post = || north.post_bytes(stream, random_bytes(n, length), true);
            tidepost_tests::process::wait_until("room for a write", || post() == 204);
            written += length as u64;
        }
        if written / DISK > after_each_disk.len() as u64 {
            north.ok(&["retire"]);
            after_each_disk.push(north.disk_use(""));
        }
        if after_each_disk.len() == 10 {
            break;
        }
    }
    // Only the streams that have yet to reach their limit grow, by less than 1 MiB in all.
    let (first, last) = (after_each_disk[0], after_each_disk[9]);
    assert!(last < first + (2 << 20) && last < DISK / 6, "{after_each_disk:?}");
    north.kill();
    north.ok(&["verify"]);
}

/// A copy of a stopped server on the volume, all of which has reached the device.
fn copy_to(volume: &Volume, server: &Server) -> Server {
    let copy = Server::vacant(Some(&volume.path()), &program(), &server.name);
    fs::create_dir_all(copy.dir()).unwrap();
    copy.roll_back(&server.snapshot());
    run("sync", &["--file-system", &volume.at("mount")]);
    copy
}

#[test]
#[ignore = "needs root"]
fn a_migration_with_too_little_room_says_how_much_it_needs_and_loses_nothing() {
    for (released, stream) in released_servers() {
        let volume = Volume::tmpfs();
        let server = copy_to(&volume, &released);
        let segments = |server: &Server| -> BTreeMap<PathBuf, Vec<u8>> {
            let read = |path: PathBuf| (path.clone(), fs::read(path).unwrap());
            server.files("segments").into_iter().map(read).collect()
        };
        let before = segments(&server);
        let ballast = volume.path().join("ballast");
        fs::write(&ballast, vec![1; 1 << 20]).unwrap();
        let filler = volume.fill();
        fs::remove_file(ballast).unwrap();

        server.run(&["read", stream]).expect(1, "MiB of free space, of which the disk has 1 MiB");
        let format = fs::read_to_string(server.dir().join("data/format")).unwrap();
        assert!(format == "tidepost data 1\n" && server.files("log").is_empty());
        assert!(segments(&server) == before);
        fs::remove_file(filler).unwrap();
        assert!(server.ok(&["read", stream]) == released.ok(&["read", stream]));
    }
}

#[test]
#[ignore = "needs root"]
fn a_power_cut_at_any_sync_of_a_migration_loses_nothing() {
    let volume = Volume::ext4();
    for (released, stream) in released_servers() {
        let state = |server: &Server| {
            server.ok(&["verify"]);
            (server.ok(&["read", stream]), server.json(&["streams"]))
        };
        let expected = state(&copy_to(&volume, &released));
        for call in ["fsync", "fdatasync"] {
            let is_cut_at = |number: &u32| {
                let server = copy_to(&volume, &released);
                let injection = format!("inject={call}:signal=KILL:when={number}");
                let mut strace = Command::new("strace");
                strace.args(["-f", "-o", "/dev/null", "-e", &format!("trace={call}")]);
                strace.args(["-e", &injection]).arg(program()).arg("--dir").arg(server.dir());
                let has_ended = strace.arg("streams").output().unwrap().status.success();
                volume.cut_power();
                assert!(state(&server) == expected, "after {call} number {number}");
                !has_ended
            };
            let cuts = (1..).take_while(is_cut_at).count();
            assert!(cuts >= 3, "only {cuts} calls of {call}");
        }
    }
}
