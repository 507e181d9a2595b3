//! Tests of the HTTP API and the metrics listener of real servers: writes and reads at a stream's
//! host (the server that orders it) and at a peer, the receipts that say what became of queued
//! writes, and errors. A peer must answer as the host would, and a bad request must change nothing.

use reqwest::Method;
use reqwest::blocking::{RequestBuilder, Response};
use serde_json::{Value, json};
use tidepost_tests::process::{Server, wait_until};

use crate::{alone, pair, program, stopped_pair};

pub(crate) fn post(server: &Server, path: &str, body: &str) -> RequestBuilder {
    server
        .request(Method::POST, &format!("/v1/stream/{path}"))
        .header("content-type", "application/json")
        .body(body.to_owned())
}

#[track_caller]
pub(crate) fn expect(request: RequestBuilder, status: u16) -> Response {
    let response = request.send().unwrap();
    assert_eq!(response.status().as_u16(), status, "{}", response.text().unwrap());
    if status >= 400 {
        assert_eq!(header(&response, "content-type"), "application/problem+json");
    }
    response
}

pub(crate) fn header(response: &Response, name: &str) -> String {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap()).into()
}

#[test]
fn a_remote_answers_as_the_host_would_and_reads_its_own_writes() {
    let (_north, south, _proxy) = pair();
    let path = "/v1/stream/a%20b/c@north";
    let create = || south.request(Method::PUT, path).header("content-type", "application/json");
    expect(post(&south, "a%20b/c@north", "1"), 404);
    assert!(header(&expect(create(), 201), "location").ends_with(path));
    expect(create(), 200);
    let first =
        header(&expect(post(&south, "a%20b/c@north", "[1, [2]]"), 204), "stream-next-offset");
    let second = header(
        &expect(post(&south, "a%20b/c@north", "{\"n\":3}").header("stream-closed", "true"), 204),
        "stream-next-offset",
    );
    assert!(first < second);

    let all = expect(south.request(Method::GET, &format!("{path}?offset=-1")), 200);
    assert_eq!(
        ["stream-next-offset", "stream-up-to-date", "stream-closed"].map(|name| header(&all, name)),
        [&second, "true", "true"]
    );
    assert_eq!(all.text().unwrap(), "[1,[2],{\"n\":3}]");
    assert_eq!(
        expect(south.request(Method::GET, &format!("{path}?offset={first}")), 200).text().unwrap(),
        "[{\"n\":3}]"
    );
    assert_eq!(header(&expect(post(&south, "a%20b/c@north", "4"), 409), "stream-closed"), "true");

    expect(south.request(Method::DELETE, path), 204);
    expect(south.request(Method::GET, path), 404);
    expect(create(), 201);
    expect(south.request(Method::GET, &format!("{path}?offset={first}")), 410);
}

#[test]
fn a_write_for_a_host_that_is_away_gets_202_and_a_receipt_to_follow() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.start(&[]);
    let keyed =
        |body| post(&south, "notes@north?create=true", body).header("idempotency-key", "order 7");
    let location = header(&expect(keyed("[1, 2]"), 202), "location");
    assert_eq!(
        header(&expect(keyed("[1, 2]"), 202), "location"),
        location,
        "a repeat joins the first"
    );
    let start = header(&expect(keyed("[1, 2]"), 202), "stream-next-offset");
    assert!(
        !["", "-1", "now"].contains(&start.as_str()),
        "clients need an offset, and these are reserved"
    );
    expect(keyed("[1, 3]"), 422);
    assert_eq!(south.get(&location)["state"], "queued");
    assert_eq!(south.metric(r#"tidepost_queue_depth{peer="north",queue="outbound"}"#), Some(1.0));
    assert_eq!(south.metric(r#"tidepost_link_up{peer="north"}"#), Some(0.0));

    north.start(&["api.wait=100s"]);
    let receipt = south.get(&format!("{location}?wait=100s"));
    assert_eq!(
        (&receipt["state"], &receipt["version"], &receipt["stream"]),
        (&json!("committed"), &json!(2), &json!("notes@north"))
    );
    expect(post(&north, "notes", "[1, 2]").header("idempotency-key", "order 7"), 204);
    expect(post(&north, "notes", "3").header("idempotency-key", "order 7"), 422);
    expect(post(&north, "notes", "3").header("prefer", "respond-async"), 202);
    wait_until("the copy", || south.version("notes@north") == 3);
    let all =
        expect(south.request(Method::GET, &format!("/v1/stream/notes@north?offset={start}")), 200);
    assert!(start < header(&all, "stream-next-offset"));
    assert_eq!(all.text().unwrap(), "[1,2,3]");
    expect(post(&north, "notes", "4").header("if-match", format!("\"{start}\"")), 412);

    let page = south.get("/v1/records/notes@north?after=1&limit=1&tentative=true");
    let record = &page["records"][0];
    assert_eq!(page["records"].as_array().unwrap().len(), 1);
    assert_eq!(
        [&record["version"], &record["data"], &record["committed"], &record["id"]],
        [&json!(2), &json!(2), &json!(true), &receipt["id"]]
    );
    assert_eq!(page["hash"], north.get("/v1/records/notes")["hash"]);
    assert_eq!(south.metric(r#"tidepost_queue_depth{peer="north",queue="outbound"}"#), Some(0.0));
    assert!(south.metric(r#"tidepost_ack_latency_seconds_count{peer="north"}"#) >= Some(1.0));
    assert_eq!(south.metric("tidepost_committed_records_total"), Some(3.0));
}

#[test]
fn bad_requests_get_a_problem_and_change_nothing() {
    let north = alone();
    expect(post(&north, "a?create=true", "1"), 204);
    for (path, body) in [
        ("a", ""),
        ("a", "[]"),
        ("a", "{"),
        ("a", "1 2"),
        ("a?create=maybe", "1"),
        ("a%00", "1"),
        ("%ff", "1"),
    ] {
        expect(post(&north, path, body), 400);
    }
    expect(post(&north, "a", &format!("[{}{}]", "[".repeat(129), "]".repeat(129))), 400);
    expect(post(&north, "a", &format!("[{}0]", "0,".repeat(100_000))), 413);
    expect(post(&north, "a", &format!("\"{}\"", "x".repeat(16 << 20))), 413);
    expect(post(&north, "a@nowhere", "1"), 404);
    expect(post(&north, "a", "1").header("if-match", "\"0\""), 400);
    expect(north.request(Method::POST, "/v1/stream/a").body("1"), 400);
    expect(
        north.request(Method::POST, "/v1/stream/a").header("content-type", "text/plain").body("1"),
        409,
    );
    for path in [
        "/v1/stream/a?offset=7",
        "/v1/records/a?after=-1",
        "/v1/receipts/x",
        "/v1/admin/queue?after=x",
    ] {
        expect(north.request(Method::GET, path), 400);
    }
    expect(north.request(Method::GET, "/v2"), 404);
    expect(north.request(Method::PATCH, "/v1/stream/a"), 405);
    assert_eq!(north.get(&format!("/v1/records/a?after={}", u64::MAX))["records"], json!([]));
    assert_eq!(north.ok(&["read", "a"]), "1\n");
    assert_eq!(north.status()["dead_letters"], 0);
}

#[test]
fn the_api_needs_the_token_and_the_metrics_listener_does_not() {
    let north = alone();
    for path in ["/v1/stream/a", "/v1/records/a", "/v1/admin/status", "/nothing"] {
        expect(north.anonymous(Method::GET, "api", path), 401);
        expect(north.anonymous(Method::GET, "api", path).bearer_auth(north.token() + "x"), 401);
    }
    for path in ["/metrics", "/healthz", "/readyz"] {
        expect(north.anonymous(Method::GET, "metrics", path), 200);
    }
}

#[test]
fn no_auth_opens_the_streams_to_local_programs_only() {
    let mut north = Server::init(&program(), "north", &["--no-auth"]);
    north.start(&[]);
    let create = || north.anonymous(Method::PUT, "api", "/v1/stream/a");
    expect(create().header("host", "rebound.example"), 403);
    expect(create().header("origin", "https://page.example"), 403);
    expect(create(), 201);
    expect(north.anonymous(Method::GET, "api", "/v1/admin/status"), 401);
}

#[test]
fn binary_records_come_as_base64_and_no_browser_runs_a_stream() {
    let north = alone();
    let append = |path: &str, kind| {
        north
            .request(Method::POST, &format!("/v1/stream/{path}?create=true"))
            .header("content-type", kind)
    };
    expect(append("blob", "application/octet-stream").body(vec![0, 255]), 204);
    expect(append("page", "text/html").body("<script>"), 204);
    let record = |path| north.get(&format!("/v1/records/{path}"))["records"][0].clone();
    assert_eq!(
        (&record("blob")["data_base64"], &record("blob")["data"]),
        (&json!("AP8="), &Value::Null)
    );
    assert_eq!(record("page")["data"], "<script>");
    assert!(
        header(
            &expect(north.request(Method::GET, "/v1/stream/page"), 200),
            "content-security-policy"
        )
        .contains("sandbox")
    );
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let north = alone();
    let detail =
        |request, status| expect(request, status).json::<Value>().unwrap()["detail"].to_string();
    let create = || north.request(Method::PUT, "/v1/stream/a");
    assert!(detail(create().header("stream-forked-from", "/v1/stream/b"), 501).contains("forks"));
    assert!(
        detail(north.request(Method::PUT, "/v1/stream/__ds/subscriptions/a"), 501)
            .contains("subscriptions")
    );
    assert!(
        detail(create().header("tidepost-apply", "stock"), 409).contains("no Apply named stock")
    );
    expect(north.request(Method::PUT, "/v1/stream/__ds"), 501);
    expect(north.request(Method::POST, "/v1/records/__ds/a?id=a&create=true"), 501);
    assert!(
        detail(post(&north, "a?create=true", "1").header("stream-ttl", 5), 400)
            .contains("only PUT")
    );
    assert!(
        detail(north.request(Method::DELETE, "/v1/stream/a").header("idempotency-key", "k"), 400)
            .contains("If-Match")
    );
    assert_eq!(north.json(&["streams"]), json!([]));
    expect(create().header("stream-expires-at", "9999-12-31T23:59:59Z"), 201);
}

#[test]
fn the_api_describes_itself_to_any_token() {
    let north = alone();
    let request = || north.anonymous(Method::GET, "api", "/v1/openapi.json");
    expect(request(), 401);
    let api: Value = expect(request().bearer_auth(north.ok(&["token", "add", "app"]).trim()), 200)
        .json()
        .unwrap();
    assert!(api["paths"]["/v1/stream/{stream}"]["post"]["responses"]["202"].is_object());
    let names = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(
        names(&api["components"]["schemas"]["StatusBody"]["properties"]),
        names(&north.status())
    );
}

#[test]
fn a_read_from_now_of_a_closed_stream_says_so_in_its_headers_in_every_mode() {
    let north = alone();
    let closed = expect(post(&north, "a?create=true", "1").header("stream-closed", "true"), 204);
    for (live, status) in [("", 200), ("&live=long-poll", 204), ("&live=sse", 200)] {
        let answer =
            expect(north.request(Method::GET, &format!("/v1/stream/a?offset=now{live}")), status);
        assert_eq!(
            ["stream-closed", "stream-up-to-date", "stream-next-offset"]
                .map(|name| header(&answer, name)),
            ["true", "true", &header(&closed, "stream-next-offset")],
            "{live}"
        );
    }
}
