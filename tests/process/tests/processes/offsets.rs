//! Tests of the offsets by which HTTP clients resume a read at real servers. Unlike in Kafka, an
//! offset includes part of a hash of the stream's history, so it means the same at every server,
//! and is refused once a restore has lost that history.

use std::fs;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use rustix::process::Signal;
use serde_json::json;
use tidepost_tests::process::{Running, Server, wait_until};

use crate::http::{expect, header, post};
use crate::{DRAIN, alone, init, pair, peered};

const NEXT: &str = "stream-next-offset";

fn get(server: &Server, query: &str) -> RequestBuilder {
    server.request(Method::GET, &format!("/v1/stream/a@north?{query}"))
}

fn append(server: &Server, records: &str) -> String {
    header(&expect(post(server, "a@north?create=true", records), 204), NEXT)
}

fn append_at(server: &Server, offset: &str) -> RequestBuilder {
    post(server, "a@north", "0").header("if-match", format!("\"{offset}\""))
}

/// The form that release 0.1 gave out.
fn without_hash(offset: &str) -> &str {
    &offset[..37]
}

/// Runs `lost`, and then restores the server to how it was before.
fn lose<T>(server: &mut Server, lost: impl FnOnce(&Server) -> T) -> T {
    let backup = server.file("backup", "");
    server.ok(&["backup", &backup]);
    let result = lost(server);
    server.stop();
    fs::remove_dir_all(server.dir()).unwrap();
    server.ok(&["restore", &backup]);
    server.start(&["api.wait=100s"]);
    server.wait_for_state("ready");
    result
}

#[test]
fn an_offset_or_a_tag_of_a_history_that_a_restore_has_lost_is_refused() {
    let mut north = alone();
    let kept = append(&north, "[1, 2]");
    let (lost, tag) = lose(&mut north, |north| {
        (append(north, "[3, 4, 5]"), header(&expect(get(north, ""), 200), "etag"))
    });
    let assert_gone = || {
        for live in ["", "&live=long-poll", "&live=sse", "&max_bytes=1"] {
            expect(get(&north, &format!("offset={lost}{live}")), 410);
        }
    };
    assert_gone();
    append(&north, "[6, 7, 8]");
    assert_gone();
    expect(get(&north, "").header("if-none-match", &tag), 200);
    expect(append_at(&north, &lost), 412);
    expect(post(&north, "a", "0").header("if-match", &tag), 412);
    append(&north, "9");
    assert_gone();
    north.ok(&["trim", "a", "--before", "6"]);
    assert_gone();
    expect(get(&north, &format!("offset={kept}")), 410);
}

#[test]
fn the_host_compares_the_history_for_a_remote_that_keeps_no_copy() {
    let (mut north, mut south, _proxy) = peered(init("north"), init("south"));
    north.ok(&["peer", "set", "south", "--clear", "read"]);
    north.start(&[]);
    south.start(&["api.wait=100s"]);
    append(&north, "1");
    let lost = lose(&mut north, |north| append(north, "2"));
    let end = append(&north, "3");
    south.wait_for_peer("link", "up");
    expect(append_at(&south, &lost), 412);
    expect(append_at(&south, &end), 204);
}

#[test]
fn writes_reads_and_heads_give_the_same_offsets_at_every_server() {
    let (mut north, south, _proxy) = pair();
    let written = [append(&north, "[1, 2]"), append(&south, "3"), append(&north, "4")];
    let keyed =
        || header(&expect(post(&south, "a@north", "5").header("idempotency-key", "k"), 204), NEXT);
    let end = keyed();
    assert_eq!(
        header(&expect(post(&south, "a@north", "").header("stream-closed", "true"), 204), NEXT),
        end
    );
    assert_eq!(keyed(), end);
    assert!(written.is_sorted() && written.iter().all(|offset| offset != without_hash(offset)));
    south.ok(DRAIN);
    north.stop();
    north.start(&["retention.keep_recent=0"]);
    north.ok(&["retire"]);
    for server in [&north, &south] {
        let mut offset = "-1".to_owned();
        let pages = [(); 5].map(|()| {
            offset =
                header(&expect(get(server, &format!("offset={offset}&max_bytes=1")), 200), NEXT);
            offset.clone()
        });
        assert_eq!((&pages[1..4], &pages[4]), (&written[..], &end));
        assert_eq!(
            header(&expect(server.request(Method::HEAD, "/v1/stream/a@north"), 200), NEXT),
            end
        );
        assert_eq!(
            server.get(&format!("/v1/stream/a@north?offset={}", without_hash(&written[0]))),
            json!([3, 4, 5])
        );
    }
}

#[test]
fn a_copy_that_was_behind_an_offset_checks_it_once_it_has_come_that_far() {
    let (north, south, _proxy) = pair();
    append(&south, "1");
    south.ok(&["peer", "hold", "north"]);
    let real = append(&north, "2");
    let other = format!("{}_{}", without_hash(&real), "0".repeat(16));
    assert_eq!(header(&expect(get(&south, &format!("offset={other}")), 200), NEXT), other);
    append(&north, "3");
    south.ok(&["peer", "release", "north"]);
    wait_until("the copy", || south.version("a@north") == 3);
    expect(get(&south, &format!("offset={other}")), 410);
    assert_eq!(south.get(&format!("/v1/stream/a@north?offset={real}")), json!([3]));
}

#[test]
fn a_member_of_the_last_release_gets_offsets_that_it_can_read_from_its_witness() {
    let north = alone();
    let end = append(&north, "1");
    let as_member = || get(&north, "offset=now").header("tidepost-at-host", "true");
    assert_eq!(header(&expect(as_member(), 200), NEXT), without_hash(&end));
    assert_eq!(header(&expect(as_member().header("user-agent", "tidepost"), 200), NEXT), end);
    expect(append_at(&north, without_hash(&end)), 204);
}

#[test]
fn a_command_that_follows_a_stream_does_not_go_on_in_another_history() {
    let mut north = alone();
    append(&north, "1");
    let proxy = north.proxy_to("api");
    let mut follow =
        north.command(&["--url", &format!("http://{}", proxy.address()), "read", "a", "--follow"]);
    follow.env("TIDEPOST_TOKEN", north.token());
    let reader = Running::start(follow);
    lose(&mut north, |north| {
        append(north, "2");
        assert_eq!([reader.line(), reader.line()], ["1", "2"]);
        reader.signal(Signal::STOP);
    });
    append(&north, "[3, 4]");
    north.ok(&["close", "a"]);
    reader.signal(Signal::CONT);
    assert_eq!(reader.finish().expect(1, "a history that this server does not have").text(), "");
}
