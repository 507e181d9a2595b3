//! Tests that send an editing trace (a document's edits, one to a record) between real servers
//! while each is killed with SIGKILL or loses its data. The document must come out whole, with no
//! record lost, repeated or reordered.
//!
//! A prefix such as `f4_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use tidepost_tests::process::{Ran, wait_until};
use tidepost_tests::proxy::Line;
use tidepost_tests::trace::Trace;

use crate::{DRAIN, assert_holds, lines, numbers, pair, stopped_pair};

const STREAM: &str = "doc@north";

#[test]
fn a_document_survives_kill_9_of_each_side_in_mid_flow() {
    const KILLS: usize = 10;
    let (trace, (mut north, mut south, proxy)) = (Trace::load("rustcode"), stopped_pair());
    let records = trace.records();
    let (while_down, while_up) = records.split_at(records.len() / 4);
    south.start(&[]);
    let file = south.file("start.jsonl", lines(while_down));
    south
        .run(&["append", STREAM, "--create", "--id", "start", "--file", &file])
        .expect(0, "queued");

    // A slow line, so that every kill finds deltas on their way.
    proxy.set(Line {
        delay: Duration::from_millis(10),
        bits_per_s: Some(4_000_000),
        ..Line::default()
    });
    north.start(&[]);
    let mut append =
        south.command(&["append", STREAM, "--no-wait"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut pipe, mut written, mut kills_in_flow) =
        (append.stdin.take().unwrap(), while_down.len() as u64, 0);
    for (n, part) in while_up.chunks(while_up.len().div_ceil(KILLS)).enumerate() {
        let (before, at_south) = (north.version(STREAM), south.version(STREAM));
        pipe.write_all(lines(part).as_bytes()).unwrap();
        written += part.len() as u64;
        wait_until("the host to commit more", || north.version(STREAM) > before);
        kills_in_flow += usize::from(at_south.max(south.version(STREAM)) < written);
        let victim = if n % 2 == 0 { &mut north } else { &mut south };
        victim.kill();
        victim.start(&[]);
        assert_eq!(victim.status()["last_exit"], "crash");
    }
    drop(pipe);
    Ran::of(append).expect(0, "queued");
    assert!(kills_in_flow >= KILLS / 2, "only {kills_in_flow} kills came in mid-flow");

    proxy.set(Line::default());
    south.ok(DRAIN);
    north.ok(DRAIN);
    assert_holds(&north, STREAM, &trace);
    assert_holds(&south, STREAM, &trace);
    assert_eq!(north.json(&["streams"]), south.json(&["streams"]));
}

#[test]
fn an_append_with_an_id_that_is_killed_and_run_again_adds_only_what_is_missing() {
    let (trace, (north, south, _proxy)) = (Trace::load("json-crdt-blog-post"), pair());
    let (records, append) = (trace.records(), ["append", STREAM, "--create", "--id", "post"]);
    let mut first = south.command(&append).stdin(Stdio::piped()).spawn().unwrap();
    first.stdin.as_mut().unwrap().write_all(lines(&records[..7001]).as_bytes()).unwrap();
    wait_until("some of it", || north.version(STREAM) > 0);
    first.kill().unwrap();
    first.wait().unwrap();

    // The second attempt is at the other server and reads a file, so the records are divided into
    // other requests.
    let file = north.file("post.jsonl", lines(&records));
    north.run(&[&append[..], &["--file", &file]].concat()).expect(0, "were there already");
    south.ok(DRAIN);
    assert_holds(&north, STREAM, &trace);
    assert_holds(&south, STREAM, &trace);
}

#[test]
fn f4_a_remote_that_lost_its_data_directory_goes_on() {
    let (north, mut south, _proxy) = pair();
    south
        .pipe(&["append", STREAM, "--create", "--id", "a"], numbers(0..1000).as_bytes())
        .expect(0, "committed");
    south.kill();
    std::fs::remove_dir_all(south.dir().join("data")).unwrap();
    south.start(&[]);
    south
        .pipe(&["append", STREAM, "--id", "b"], numbers(1000..1080).as_bytes())
        .expect(0, "80 records");
    south.ok(DRAIN);
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..1080));
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..1080));
}

#[test]
fn a_flipped_bit_is_named_by_verify_and_never_served() {
    let north = crate::init("north");
    north.ok(&["append", "doc", "--create", "\"first\""]);
    north.ok(&["append", "doc", "\"second\""]);
    let file = north.flip_a_bit_in("second");
    north.run(&["verify"]).expect(1, file.file_name().unwrap().to_str().unwrap());
    assert_eq!(north.run(&["read", "doc"]).expect(1, "is damaged").text(), "\"first\"\n");
}
