//! Tests of the space that a real server's data takes, and of the account that it gives of that.

use std::fmt::Write;

use serde_json::Value;
use tidepost_tests::process::{Server, random_bytes, wait_for, wait_until};

use crate::{DRAIN, alone, stopped_pair};

const MB: u64 = 1_000_000;

/// Waits until the account agrees with `du` within a tenth, and `holds` of it. Gives the account.
fn wait_for_account(server: &Server, holds: impl Fn(&dyn Fn(&str) -> u64) -> bool) -> Value {
    wait_for("the account to agree with the files", || {
        let disk = server.status()["disk"].clone();
        let bytes = |purpose: &str| disk[format!("{purpose}_bytes")].as_u64().unwrap();
        let files = server.disk_use("");
        (bytes("used").abs_diff(files) <= files / 10 && holds(&bytes)).then(|| disk.clone())
    })
}

fn is_about(bytes: u64, expected: u64) -> bool {
    bytes.abs_diff(expected) <= expected / 10
}

#[test]
fn the_account_follows_records_from_the_queue_to_history_and_out() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.start(&[]);
    for n in 0..30 {
        let stream = if n < 20 { "a@north" } else { "own" };
        assert!(south.post_bytes(stream, random_bytes(n, MB as usize), false) < 300);
    }
    wait_for_account(&south, |bytes| {
        is_about(bytes("queued"), 20 * MB) && is_about(bytes("history"), 10 * MB)
    });
    assert!(south.ok(&["status"]).contains(" MiB queued, "));

    north.start(&[]);
    south.ok(DRAIN);
    let disk = wait_for_account(&south, |bytes| {
        bytes("queued") == 0 && is_about(bytes("kept") + bytes("history"), 50 * MB)
    });
    assert!(is_about(disk["kept_bytes"].as_u64().unwrap(), 20 * MB), "{disk}");
    assert!(is_about(south.stream("a@north")["bytes"].as_u64().unwrap(), 20 * MB));
    let history = south.metric("tidepost_disk_used_bytes{purpose=\"history\"}").unwrap();
    assert!(is_about(history as u64, 30 * MB));

    south.ok(&["delete", "own"]);
    wait_for_account(&south, |bytes| {
        is_about(bytes("history"), 20 * MB) && bytes("cleanable") < MB
    });
    south.stop();
    let stopped = south.json(&["status"])["disk"]["used_bytes"].as_u64().unwrap();
    assert!(is_about(stopped, south.disk_use("")));
}

#[test]
fn readings_take_under_a_third_of_their_size_once_retired() {
    let mut north = alone();
    let (mut rng, mut readings) = (fastrand::Rng::with_seed(1), String::new());
    for n in 0..60_000 {
        let (sensor, value) = (rng.u32(..200), rng.u32(..4000));
        let time = 1_800_000_000 + n;
        writeln!(
            readings,
            r#"{{"sensor":"pump-{sensor}","time":{time},"unit":"kPa","value":{value}}}"#
        )
        .unwrap();
    }
    north.pipe(&["append", "readings", "--create"], readings.as_bytes()).expect(0, "");
    north.ok(&["retire"]);
    let records = |server: &Server| server.disk_use("log") + server.disk_use("segments");
    wait_until("the compression", || records(&north) < readings.len() as u64 / 3);
    north.kill();
    assert!(north.ok(&["read", "readings"]) == readings);
}
