//! A test with real servers of a stream that has a time to live. The stream must not expire while a
//! peer that writes to it is away.

use reqwest::Method;
use serde_json::json;
use tidepost_tests::process::{Server, wait_until};

use crate::{DRAIN, numbers, pair};

/// Makes a JSON stream at north with this header.
pub(crate) fn create(server: &Server, name: &str, (header, value): (&str, &str)) {
    let request =
        server.request(Method::PUT, &format!("/v1/stream/{name}@north")).header(header, value);
    assert_eq!(request.header("content-type", "application/json").send().unwrap().status(), 201);
}

/// Whether the stream exists. Asking does not count as a read, which would renew the stream.
pub(crate) fn exists(server: &Server, name: &str) -> bool {
    server.request(Method::HEAD, &format!("/v1/stream/{name}@north")).send().unwrap().status()
        == 200
}

#[test]
fn a_stream_does_not_expire_while_its_writer_is_away() {
    let (north, south, _proxy) = pair();
    create(&south, "used", ("stream-ttl", "3"));
    south.ok(&["peer", "hold", "north"]);
    // This stream has the later deadline, and no user that is away.
    create(&north, "unused", ("stream-ttl", "4"));
    south.pipe(&["append", "used@north", "--no-wait"], numbers(0..5).as_bytes()).expect(0, "");
    wait_until("the unused stream to expire", || !exists(&north, "unused"));
    assert!(exists(&north, "used"));

    south.ok(&["peer", "release", "north"]);
    south.ok(DRAIN);
    assert_eq!(south.json(&["queue", "list"]), json!([]));
    wait_until("the used stream to expire", || !exists(&north, "used"));
}
