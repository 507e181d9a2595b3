//! Tests that remove, rename or replace files under a real, running server. It must notice, and
//! acknowledge no write that went to a file which is gone.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use reqwest::Method;
use rustix::process::Signal;
use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::alone;
use crate::clusters::{Cluster, NAMES, SHORT, Witness};

const WHY: &str = "was removed, renamed or replaced";

#[track_caller]
fn assert_fails_and_says_why(server: &Server, path: &Path) {
    let write = server
        .request(Method::POST, "/v1/stream/a")
        .header("content-type", "application/json")
        .body("2");
    let answer = write.send().unwrap();
    assert_eq!(answer.status(), 503, "without {}", path.display());
    let detail = answer.text().unwrap();
    assert!(detail.contains(WHY) && detail.contains(path.to_str().unwrap()), "{detail}");
}

#[test]
fn no_write_is_acknowledged_once_the_data_has_been_removed() {
    let mut north = alone();
    assert_eq!(north.post_json("a", "1"), 204);
    let data = north.dir().join("data");
    fs::remove_dir_all(&data).unwrap();
    (0..20).for_each(|_| assert_fails_and_says_why(&north, &data));
    assert_eq!(north.run(&["health"]).expect(1, "").text(), "failed\n");
    north.wait_for_finding("error", &[WHY]);
    north.wait_for_log(WHY);
    north.signal(Signal::TERM);
    assert_eq!(north.wait().code(), Some(1));
    assert!(!data.exists());
}

#[test]
fn an_idle_server_notices_a_rename_and_has_lost_nothing_once_that_is_undone() {
    for name in ["data", "data/log", "data/checkpoint", "data/log/000000000001.log"] {
        let mut north = alone();
        assert_eq!(north.post_json("a", "1"), 204);
        let (path, aside) = (north.dir().join(name), north.dir().join("aside"));
        fs::rename(&path, &aside).unwrap();
        wait_until("the failure", || north.log().contains(WHY));
        assert_fails_and_says_why(&north, &path);
        north.kill();
        fs::rename(&aside, &path).unwrap();
        assert_eq!(north.ok(&["read", "a"]), "1\n");
    }
}

#[test]
fn no_write_is_acknowledged_once_an_older_copy_has_been_written_over_the_data() {
    let mut north = alone();
    assert_eq!(north.post_json("a", "1"), 204);
    north.stop();
    let (snapshot, data) = (tempfile::TempDir::new().unwrap(), north.dir().join("data"));
    let copy = |from: &Path, to: &Path| {
        assert!(
            Command::new("cp").arg("-a").arg(from.join(".")).arg(to).status().unwrap().success()
        );
    };
    copy(&data, snapshot.path());
    north.start(&[]);
    assert_eq!(north.post_json("a", "3"), 204);
    copy(snapshot.path(), &data);
    assert_fails_and_says_why(&north, &data);
    north.wait_for_state("failed");
}

#[test]
fn commands_find_a_server_again_whose_lock_files_have_been_removed() {
    let north = alone();
    ["lock", "lock.waiting", "listening.json"]
        .iter()
        .for_each(|name| fs::remove_file(north.dir().join(name)).unwrap());
    wait_until("the server to be found", || north.run(&["health"]).code == Some(0));
    north.run(&["append", "a", "--create", "1"]).expect(0, "committed");
}

#[test]
fn no_write_goes_to_a_log_file_that_has_been_removed() {
    let north = alone();
    assert_eq!(north.post_bytes("a", random_bytes(1, 100_000), true), 204);
    let log = north.last_log();
    fs::remove_file(&log).unwrap();
    assert_eq!(north.post_bytes("b", random_bytes(2, 100_000), true), 503);
    north.wait_for_log(log.to_str().unwrap());
}

#[test]
fn a_backup_whose_reader_has_paused_lets_go_of_a_disk_that_has_failed() {
    let north = alone();
    (0..3).for_each(|seed| {
        assert_eq!(north.post_bytes("a", random_bytes(seed, 15 << 20), true), 204)
    });
    let is_backing_up = || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", north.pid())).unwrap().flatten();
        threads.any(|thread| {
            fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "backup\n")
        })
    };
    let _unread = north
        .request(Method::GET, "/v1/admin/backup")
        .timeout(Duration::from_secs(600))
        .send()
        .unwrap();
    wait_until("the backup to begin", is_backing_up);
    fs::rename(north.last_log(), north.dir().join("aside")).unwrap();
    wait_until("the backup to end", || !is_backing_up());
}

#[test]
fn a_member_whose_data_is_removed_vouches_for_nothing_until_it_has_copied_it_again() {
    let witness = Witness::start();
    let cluster = Cluster::of(3, &witness.roles, SHORT);
    let append = |record: &str| cluster[0].ok(&["append", "a", "--create", "--id", record, record]);
    append("0");
    for (record, is_coordinator) in [("1", false), ("2", true)] {
        let member = &cluster[(cluster.coordinator() + usize::from(!is_coordinator)) % 3];
        fs::rename(member.dir().join("data"), member.dir().join(format!("aside-{record}")))
            .unwrap();
        append(record);
        member.wait_for_log(WHY);
        wait_until("a new copy", || {
            member.log().split_once(WHY).unwrap().1.contains("has a whole copy")
        });
        cluster.wait_for_in_sync(&NAMES[..3]);
    }
    assert_eq!(cluster[cluster.coordinator()].ok(&["read", "a"]), "0\n1\n2\n");
}
