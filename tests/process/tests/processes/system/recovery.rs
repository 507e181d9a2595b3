//! Tests of a real host on a file system of 96 MiB, which has passed 200 MiB under a retention rule
//! of 10 MiB and is then restored. It must recover in the room that it ran in.

use std::fs;

use tidepost_tests::process::{Server, random_bytes, wait_until};

use super::{Volume, assert_holds, init_on};
use crate::{DRAIN, init, peered};

const RULE: &str = "retention.rules=[{match = 'logs', max_bytes = '10 MiB'}]";
const RECORDS: u64 = 400;

/// The record with this number, which takes half a MiB and does not compress.
fn record(number: u64) -> Vec<u8> {
    random_bytes(number, 1 << 19)
}

/// Appends every record at `writer`, as fast as the host's disk lets it.
fn write_all(writer: &Server) {
    for number in 0..RECORDS {
        wait_until("room for a record", || {
            writer.post_bytes("logs@north", record(number), true) < 300
        });
    }
}

/// Restores north, and requires that it ends as it was, with nothing stuck.
fn restore(north: &mut Server, backup: &str) {
    let hash = north.stream("logs")["hash"].clone();
    north.kill();
    fs::remove_dir_all(north.dir()).unwrap();
    north.ok(&["restore", backup]);
    north.start(&[RULE]);
    wait_until("every record", || north.version("logs") == RECORDS);
    north.wait_for_state("ready");
    assert_eq!(north.stream("logs")["hash"], hash);
    assert_eq!(north.status()["dead_letters"], 0);
    wait_until("room for a record", || north.post_bytes("logs", vec![1], true) == 204);
}

#[test]
#[ignore = "needs root"]
fn a_host_takes_twice_its_disk_back_from_a_follower() {
    let volume = Volume::tmpfs();
    let (mut north, mut south, _proxy) = peered(init_on(&volume, "north"), init("south"));
    let backup = south.file("backup", "");
    north.ok(&["backup", &backup]);
    north.start(&[RULE]);
    south.start(&[]);
    write_all(&north);
    north.ok(DRAIN);
    restore(&mut north, &backup);
    north.ok(DRAIN);
    assert_holds(&south, "logs@north", (0..RECORDS).map(record).chain([vec![1]]));
}

#[test]
#[ignore = "needs root"]
fn a_host_takes_twice_its_disk_back_from_the_deltas_that_an_origin_has_kept() {
    let volume = Volume::tmpfs();
    let (mut north, mut south, _proxy) = peered(init_on(&volume, "north"), init("south"));
    south.ok(&["peer", "set", "north", "--clear", "follow"]);
    let backup = south.file("backup", "");
    north.ok(&["backup", &backup]);
    north.start(&[RULE]);
    south.start(&["api.wait=100s"]);
    write_all(&south);
    south.ok(DRAIN);
    restore(&mut north, &backup);
}
