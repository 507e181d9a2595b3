//! Tests of what stays on a small disk for ever, once records have been trimmed or deleted. Each
//! measures the growth of a whole data directory, with its index and its checkpoint.

use std::ops::Range;
use std::thread;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use tidepost_tests::process::{Server, wait_for_ok};

use super::{RESERVE, Volume, init_on};
use crate::{DRAIN, peered};

const WRITERS: usize = 16;

/// Sends the request for each number, from several threads.
fn send_each(numbers: Range<u64>, request: impl Fn(u64) -> RequestBuilder + Sync) {
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            let (numbers, request) = (numbers.clone(), &request);
            scope.spawn(move || {
                for number in numbers.skip(writer).step_by(WRITERS) {
                    request(number).send().unwrap().error_for_status().unwrap();
                }
            });
        }
    });
}

fn append(server: &Server, stream: &str) -> RequestBuilder {
    let request = server.request(Method::POST, &format!("/v1/stream/{stream}?create=true"));
    request.header("content-type", "application/json").body("\"a reading\"")
}

fn bytes_at_rest(server: &Server) -> u64 {
    server.ok(&["retire"]);
    server.disk_use("")
}

/// Waits until the server has grown from `before` by less than `most` bytes for each of `count`.
fn assert_leaves(server: &Server, before: u64, count: u64, most: f64) {
    wait_for_ok(|| {
        let each = bytes_at_rest(server).saturating_sub(before) as f64 / count as f64;
        let found = format!("each leaves {each:.1} bytes at {}", server.name);
        println!("{found}");
        (each < most).then_some(()).ok_or(found)
    });
}

#[test]
#[ignore = "needs root"]
fn an_append_under_a_rule_leaves_under_5_bytes_and_under_40_with_a_key() {
    const COUNT: u64 = 120_000;
    for (has_keys, most) in [(false, 5.0), (true, 40.0)] {
        let volumes = [Volume::tmpfs(), Volume::tmpfs()];
        let (mut north, mut south, _proxy) =
            peered(init_on(&volumes[0], "north"), init_on(&volumes[1], "south"));
        for server in [&mut north, &mut south] {
            server.edit_config(|text| {
                text + "\n[[retention.rules]]\nmatch = '*'\nmax_bytes = '64 KiB'\n"
            });
            server.start(&[RESERVE, "retention.keep_sent=0s", "api.wait=100s"]);
        }
        let write = |numbers| {
            send_each(numbers, |number| match append(&south, "a@north") {
                request if has_keys => request.header("idempotency-key", number),
                request => request,
            });
            south.ok(DRAIN);
        };
        write(COUNT..COUNT + 5000);
        let before = [&north, &south].map(bytes_at_rest);
        write(0..COUNT);
        assert_leaves(&north, before[0], COUNT, most);
        assert_leaves(&south, before[1], COUNT, 5.0);
    }
}

#[test]
#[ignore = "needs root"]
fn a_deleted_stream_leaves_about_100_bytes_at_its_host() {
    const COUNT: u64 = 45_000;
    let volume = Volume::tmpfs();
    let mut north = init_on(&volume, "north");
    north.start(&[RESERVE]);
    let before = bytes_at_rest(&north);
    for first in (0..COUNT).step_by(5000) {
        send_each(first..first + 5000, |number| append(&north, &format!("session/{number}")));
        send_each(first..first + 5000, |number| {
            north.request(Method::DELETE, &format!("/v1/stream/session/{number}"))
        });
    }
    assert_leaves(&north, before, COUNT, 105.0);
}
