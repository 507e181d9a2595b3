//! Tests of real commands whose output is closed, full or not read for a long time. A blocked
//! command must not block the server or other commands, and must print everything once its reader
//! returns.

use std::io::Read;
use std::process::Child;
use std::time::Duration;

use serde_json::json;
use tidepost_tests::process::{Ran, Server, random_bytes, wait_until};

use super::run_unread;
use crate::{DRAIN, alone, init, numbers, pair, stopped_pair};

/// The size of the stream: more than one page of records, and more than the buffers of a socket
/// hold.
const MEGABYTES: u64 = 24;

/// A running north with a large stream, and a south that has yet to copy it.
fn with_much_to_print() -> (Server, Server) {
    let (mut north, south, _proxy) = stopped_pair();
    north.start(&[]);
    north.carry_to(&south);
    south.carry_to(&north);
    (0..MEGABYTES)
        .for_each(|n| assert_eq!(north.post_bytes("blob", random_bytes(n, 1 << 20), true), 204));
    (north, south)
}

fn blob() -> Vec<u8> {
    (0..MEGABYTES).flat_map(|n| random_bytes(n, 1 << 20)).collect()
}

const PRINTERS: [&[&str]; 5] = [
    &["read", "blob"],
    &["feed"],
    &["feed", "--order", "lamport"],
    &["backup", "-"],
    &["bundle", "export", "--for", "south", "-"],
];

/// A command that has begun to print, and whose reader has then paused.
struct Paused {
    child: Child,
    first: [u8; 1],
}

impl Paused {
    fn start(server: &Server, arguments: &[&str]) -> Self {
        let (mut child, mut first) = (server.command(arguments).spawn().unwrap(), [0]);
        child.stdout.as_mut().unwrap().read_exact(&mut first).unwrap();
        Self { child, first }
    }

    fn finish(self) -> Vec<u8> {
        [&self.first, &Ran::of(self.child).expect(0, "").stdout[..]].concat()
    }
}

/// Checks what the [`PRINTERS`] have printed.
fn assert_whole(south: &Server, [read, feed, sorted_feed, backup, bundle]: [Vec<u8>; 5]) {
    assert!(read == blob());
    for feed in [feed, sorted_feed] {
        assert_eq!(feed.iter().filter(|byte| **byte == b'\n').count() as u64, MEGABYTES);
    }
    south.pipe(&["restore", "-", "--check"], &backup).expect(0, "24 records");
    south.pipe(&["bundle", "import", "-"], &bundle).expect(0, "");
    assert!(south.run(&["read", "blob@north"]).stdout == blob());
}

#[test]
fn commands_that_are_blocked_on_their_output_let_others_and_the_server_in() {
    let (mut north, south) = with_much_to_print();
    north.stop();
    let paused = PRINTERS.map(|arguments| Paused::start(&north, arguments));
    north.start(&[]);
    assert_whole(&south, paused.map(Paused::finish));
}

#[test]
#[ignore = "sits out 45 s"]
fn slow_a_reader_may_pause_for_longer_than_the_server_waits_for_a_client() {
    let (north, south) = with_much_to_print();
    let paused = PRINTERS.map(|arguments| Paused::start(&north, arguments));
    std::thread::sleep(Duration::from_secs(45));
    assert_whole(&south, paused.map(Paused::finish));
}

#[test]
fn a_read_goes_on_through_a_restart() {
    let (mut north, _south) = with_much_to_print();
    let read = Paused::start(&north, &["read", "blob"]);
    north.kill();
    north.start(&[]);
    assert!(read.finish() == blob());
}

#[test]
fn a_pipe_in_non_blocking_mode_may_be_slow_at_either_end() {
    let (north, input) = (alone(), numbers(0..100_000));
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&reader, true).unwrap();
    let append = north.command(&["append", "a", "--create"]).stdin(reader).spawn().unwrap();
    std::io::Write::write_all(&mut writer, input.as_bytes()).unwrap();
    wait_until("all that has been written", || north.version("a") == 100_000);
    drop(writer);
    Ran::of(append).expect(0, "");

    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let read = north.command(&["read", "a"]).stdout(writer).spawn().unwrap();
    // A byte at a time, so that the pipe fills.
    let printed: Vec<u8> = std::iter::from_fn(|| {
        let mut byte = [0];
        ((&reader).read(&mut byte).unwrap() == 1).then_some(byte[0])
    })
    .collect();
    Ran::of(read).expect(0, "");
    assert!(printed == input.as_bytes());
}

#[test]
fn a_closed_pipe_hides_no_failure() {
    let (_north, south, _proxy) = stopped_pair();
    let id = south.queue("a@north", "1");
    let unread = |arguments: &[&str]| run_unread(south.command(arguments));
    unread(&["health"]).expect(1, "not ready");
    unread(&["receipt", &id, "--wait", "1s"]).expect(3, "no outcome");
    unread(&["queue", "drain", "--timeout", "100ms", "--json"]).expect(3, "have not drained");
    unread(&["queue", "requeue", &id, "--json"]).expect(1, "left alone");
    unread(&["bundle", "import", &south.file("junk", "junk"), "--json"]).expect(1, "not imported");
    unread(&["bundle", "export", "--for", "north", "-"]).expect(1, "no bundle was made");
    unread(&["backup", "-"]).expect(1, "no backup was made");
    unread(&["status", "--watch", "--json"]).expect(0, "");
}

#[test]
fn a_secret_that_nobody_reads_is_a_failure_and_leaves_no_token() {
    let north = init("north");
    for flags in [&[][..], &["--json"]] {
        run_unread(north.command(&[&["token", "add", "app"], flags].concat()))
            .expect(1, "was not added");
        let invite = ["invite", "east", "--address", "127.0.0.1:7400"];
        run_unread(north.command(&[&invite, flags].concat())).expect(1, "could not be printed");
    }
    assert_eq!(north.json(&["token", "list"]), json!([]));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_under_the_output_is_a_failure() {
    let north = alone();
    north.ok(&["append", "a", "--create", "1"]);
    for arguments in
        [&["verify"][..], &["read", "a"], &["feed"], &["streams"], &["status"], &["backup", "-"]]
    {
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        Ran::of(north.command(arguments).stdout(full).spawn().unwrap()).expect(1, "No space left");
    }
}

#[test]
fn a_read_of_a_broken_stream_gives_the_records_and_fails() {
    let (mut north, mut south, _proxy) = pair();
    north.ok(&["append", "a", "--create", "1"]);
    north.stop();
    let snapshot = north.snapshot();
    north.ok(&["append", "a", "2"]);
    north.start(&[]);
    north.ok(DRAIN);
    north.stop();
    south.stop();
    north.roll_back(&snapshot);
    north.ok(&["append", "a", "3", "4"]);
    north.start(&[]);
    south.start(&[]);
    wait_until("the stream to break", || south.stream("a@north")["state"] == "broken");
    assert_eq!(south.run(&["read", "a@north"]).expect(1, "is broken").text(), "1\n2\n");
    run_unread(south.command(&["read", "a@north"])).expect(1, "is broken");
}
