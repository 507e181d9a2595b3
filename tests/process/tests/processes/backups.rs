//! Tests of `backup` and `restore` with real servers, running and stopped, through files and pipes.
//! A backup must restore to the data and the queues as they were at one moment, and a refused
//! restore must change nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tidepost_queues::{LocalDisk, Loss, Rows};
use tidepost_tests::process::{Ran, Server, random_bytes, wait_until};

use crate::{DRAIN, alone, init, numbers, pair};

/// A server whose directory has yet to be made.
fn vacant(name: &str) -> Server {
    let server = init(name);
    fs::remove_dir_all(server.dir()).unwrap();
    server
}

fn new_loss(server: &Server) -> Option<Loss> {
    Rows::new(Arc::new(LocalDisk::open(&server.dir().join("data")).unwrap())).new_loss().unwrap()
}

fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// A running server with history both in database rows and in a segment file.
fn with_history() -> Server {
    let north = alone();
    north.pipe(&["append", "notes", "--create"], numbers(0..100).as_bytes()).expect(0, "");
    assert!(north.post_bytes("blob", random_bytes(1, 300_000), true) < 300);
    north
}

fn queued(server: &Server, flags: &[&str]) -> Vec<[Value; 3]> {
    let entries = server.json(&[&["queue", "list"], flags].concat());
    entries
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| ["id", "stream", "reason"].map(|field| entry[field].clone()))
        .collect()
}

#[test]
fn a_backup_under_load_restores_to_a_true_prefix_with_its_queues_and_dead_letters() {
    let (mut north, south, _proxy) = pair();
    south.ok(&["append", "missing@north", "--no-wait", "\"dead\""]);
    south.run(DRAIN);
    north.stop();
    south.ok(&["append", "later@north", "--create", "--no-wait", "\"waits\""]);
    assert!(south.post_bytes("blob@north", random_bytes(1, 200_000), false) < 300);
    let (waiting, dead) = (queued(&south, &[]), queued(&south, &["--dead"]));
    assert!(waiting.len() >= 2 && dead.len() == 1);

    let (file, is_done) = (south.file("backup", "an older one"), AtomicBool::new(false));
    let record = |n: u64| format!("\"{n}{}\"", "x".repeat([1, 30_000, 1, 90_000][n as usize % 4]));
    let acknowledged = std::thread::scope(|scope| {
        scope.spawn(|| {
            for n in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let request =
                    south.request(Method::POST, "/v1/stream/load?create=true").body(record(n));
                assert!(
                    request
                        .header("content-type", "application/json")
                        .send()
                        .unwrap()
                        .status()
                        .is_success()
                );
            }
        });
        wait_until("some load", || south.version("load") >= 100);
        let (acknowledged, ran) = (south.version("load"), south.run(&["backup", &file]));
        is_done.store(true, Ordering::Relaxed);
        ran.expect(0, "holds the key, the configuration, the tokens, the queues and all history");
        acknowledged
    });
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let copy = vacant("south");
    assert_eq!(copy.json(&["restore", &file])["name"], "south");
    assert_eq!(
        names(copy.dir()),
        ["admin.token", "data", "data.made", "server.key", "tidepost.toml"]
    );
    assert_eq!(
        (new_loss(&copy), copy.key(), copy.token()),
        (Some(Loss::Restored), south.key(), south.token())
    );
    let text = copy.ok(&["read", "load"]);
    let length = text.lines().count() as u64;
    assert!(length >= acknowledged && text.lines().eq((0..length).map(record)));
    let without_load = |mut entries: Vec<[Value; 3]>| {
        entries.retain(|[_, stream, _]| stream != "load@south");
        entries
    };
    assert_eq!(
        (without_load(queued(&copy, &[])), queued(&copy, &["--dead"])),
        (waiting.clone(), dead.clone())
    );
    for [id, ..] in waiting.iter().chain(&dead) {
        let show = ["queue", "show", id.as_str().unwrap(), "--payload"];
        assert!(copy.run(&show).expect(0, "").stdout == south.run(&show).stdout);
    }
}

#[test]
fn a_backup_goes_through_a_pipe_from_a_url_and_through_a_fifo_from_a_stopped_server() {
    let (mut north, copy) = (with_history(), vacant("north"));
    let mut backup = copy.command(&[
        "backup",
        "-",
        "--json",
        "--url",
        &format!("http://{}", north.address("api")),
    ]);
    let mut backup = backup.env("TIDEPOST_TOKEN", north.token()).spawn().unwrap();
    fs::create_dir_all(copy.dir().join("lost+found")).unwrap();
    let restore =
        copy.command(&["restore", "-"]).stdin(backup.stdout.take().unwrap()).spawn().unwrap();
    Ran::of(restore).expect(0, "restored north");
    Ran::of(backup).expect(0, "\"bytes\":");
    assert_eq!(copy.json(&["streams"]), north.json(&["streams"]));
    assert_eq!(
        north.anonymous(Method::GET, "api", "/v1/admin/backup").send().unwrap().status(),
        401
    );

    north.kill();
    let (fifo, copy) = (north.file("unused", "") + ".fifo", vacant("north"));
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let backup = north.command(&["backup", &fifo]).spawn().unwrap();
    copy.ok(&["restore", &fifo]);
    Ran::of(backup).expect(0, "");
    assert_eq!(copy.ok(&["read", "notes"]), numbers(0..100));
    assert_eq!((&north.json(&["status"])["last_exit"], new_loss(&north)), (&"crash".into(), None));
}

#[test]
fn a_refused_restore_leaves_the_directory_as_it_was() {
    let (north, copy) = (with_history(), vacant("north"));
    let good = north.run(&["backup", "-"]).expect(0, "").stdout;
    let altered = |at: usize| [&good[..at], &[good[at] ^ 4], &good[at + 1..]].concat();
    let cases = [
        (good[..good.len() - 1].to_vec(), "cut short"),
        (good[..good.len() / 2].to_vec(), "cut short"),
        (altered(good.len() - 1000), "altered"),
        (altered(19), "newer release"),
        ([&good[..], b"more"].concat(), "follow its end"),
        (random_bytes(1, 1000), "not a Tidepost backup"),
        (Vec::new(), "not a Tidepost backup"),
    ];
    let deep = copy.dir().join("a/b");
    for (bytes, words) in &cases {
        let file = north.file("bad", bytes);
        copy.run(&["restore", &file, "--check"]).expect(1, words);
        copy.run(&["restore", &file, "--dir", deep.to_str().unwrap()]).expect(1, words);
        assert!(!copy.dir().exists());
    }
    fs::create_dir(copy.dir()).unwrap();
    copy.pipe(&["restore", "-"], &cases[0].0).expect(1, "nothing was changed");
    assert!(names(copy.dir()).is_empty());

    let mut restore = copy.command(&["restore", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut pipe = restore.stdin.take().unwrap();
    std::io::Write::write_all(&mut pipe, &cases[0].0).unwrap();
    kill_process(Pid::from_child(&restore), Signal::INT).unwrap();
    Ran::of(restore).expect(1, "interrupted");
    assert!(names(copy.dir()).is_empty());

    let before = names(north.dir());
    north.run(&["restore", &north.file("good", &good)]).expect(1, "is not empty");
    assert_eq!(names(north.dir()), before);
}

#[test]
fn a_check_touches_nothing_and_names_damage_that_does_not_stop_a_restore() {
    let (mut north, scratch) = (with_history(), TempDir::new().unwrap());
    let file = north.file("backup", "");
    let check = |server: &Server| {
        let ran = Ran::of(
            server
                .command(&["restore", &file, "--check"])
                .env("TMPDIR", scratch.path())
                .spawn()
                .unwrap(),
        );
        assert!(
            ran.stderr.contains(scratch.path().to_str().unwrap())
                && names(scratch.path()).is_empty(),
            "{ran:?}"
        );
        ran
    };
    north.ok(&["backup", &file]);
    let before = names(north.dir());
    check(&north).expect(0, "101 records in 2 streams");
    assert_eq!(names(north.dir()), before);

    north.stop();
    let largest = north.files("log").into_iter().max_by_key(|log| log.metadata().unwrap().len());
    let mut bytes = fs::read(largest.as_ref().unwrap()).unwrap();
    bytes[150_000] ^= 1;
    fs::write(largest.unwrap(), bytes).unwrap();
    fs::remove_file(&file).unwrap();
    north.run(&["backup", &file]).expect(1, "blob@north");
    let copy = vacant("north");
    check(&copy).expect(1, "blob@north");
    assert!(!copy.dir().exists());
    copy.run(&["restore", &file]).expect(1, "the backup is intact");
    assert_eq!(copy.ok(&["read", "notes"]), numbers(0..100));
}

#[test]
fn a_backup_that_fails_leaves_the_older_one_and_nothing_else() {
    let (north, dir) = (with_history(), TempDir::new().unwrap());
    let file = dir.path().join("backup");
    fs::write(&file, "older").unwrap();
    let fails = |words| {
        north.run(&["backup", file.to_str().unwrap()]).expect(1, words);
        assert_eq!(
            (names(dir.path()), fs::read(&file).unwrap()),
            (vec!["backup".into()], b"older".into())
        );
    };
    for own in ["server.key", "data/high-water"] {
        north.run(&["backup", north.dir().join(own).to_str().unwrap()]).expect(2, "own files");
    }
    fs::copy(init("other").dir().join("server.key"), north.dir().join("server.key")).unwrap();
    fails("put its own key back");
    north.edit_config(|text| text + "\n[nonsense]\n");
    fails("nonsense");

    let mut backup = alone();
    backup.stop();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    Ran::of(backup.command(&["backup", "-"]).stdout(writer).spawn().unwrap())
        .expect(1, "could not be written");
}

#[test]
fn data_that_has_gone_after_a_first_run_is_on_record_even_if_a_report_makes_it_anew() {
    let mut north = alone();
    north.stop();
    assert_eq!(new_loss(&north), None);
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.ok(&["streams"]);
    assert_eq!(new_loss(&north), Some(Loss::Missing));
}
