//! Tests that every route of a real server's HTTP API either honours or refuses each parameter and
//! header that Tidepost knows, so that none is silently ignored.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use tidepost_tests::process::Server;

use crate::http::{expect, header, post};
use crate::{alone, pair};

fn text(server: &Server, method: Method, path: &str) -> RequestBuilder {
    server.request(method, &format!("/v1/stream/{path}")).header("content-type", "text/plain")
}

fn data(server: &Server, stream: &str) -> Value {
    let page = server.get(&format!("/v1/records/{stream}"));
    page["records"].as_array().unwrap().iter().map(|record| record["data"].clone()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The names of an operation's parameters in the `query` or the `header`.
fn names(operation: &Value, place: &str) -> BTreeSet<String> {
    let parameters = operation["parameters"].as_array().into_iter().flatten();
    parameters
        .filter(|found| found["in"] == place)
        .map(|found| found["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn every_route_refuses_each_known_parameter_and_header_that_it_does_not_take() {
    let north = alone();
    expect(post(&north, "a?create=true", "1"), 204);
    let api = north.get("/v1/openapi.json");
    let mut operations = Vec::new();
    for (path, item) in api["paths"].as_object().unwrap() {
        let path = regex_lite::Regex::new(r"\{\w+\}").unwrap().replace_all(path, "a").into_owned();
        for (method, operation) in
            item.as_object().unwrap().iter().filter(|(method, _)| *method != "parameters")
        {
            operations.push((
                method.to_uppercase().parse::<Method>().unwrap(),
                path.clone(),
                operation,
            ));
        }
    }
    let all = |place| {
        operations
            .iter()
            .flat_map(|(.., operation)| names(operation, place))
            .collect::<BTreeSet<_>>()
    };
    let (params, mut headers) = (all("query"), all("header"));
    headers.remove("Prefer");
    headers.extend(["If-Unmodified-Since".into(), "Content-Range".into()]);
    assert!(
        operations.len() > 40 && params.contains("dry_run") && headers.contains("Idempotency-Key")
    );

    let assert_refused = |request: RequestBuilder, method: &Method, name: &str| {
        let answer =
            expect(request, if name == "Content-Encoding" { 415 } else { 400 }).text().unwrap();
        assert!(
            method == Method::HEAD || answer.to_lowercase().contains(&name.to_lowercase()),
            "{name}: {answer}"
        );
    };
    for (method, path, operation) in &operations {
        let misspelt = if path.starts_with("/v1/stream/") { "dryRun" } else { "ordr" };
        for name in
            params.difference(&names(operation, "query")).map(String::as_str).chain([misspelt])
        {
            assert_refused(
                north.request(method.clone(), &format!("{path}?{name}=true")),
                method,
                name,
            );
        }
        for name in headers.difference(&names(operation, "header")) {
            assert_refused(north.request(method.clone(), path).header(name, "gzip"), method, name);
        }
        if operation["requestBody"].is_null() && !method.is_safe() {
            assert_refused(
                north.request(method.clone(), path).body(r#"{"dry_run": true}"#),
                method,
                "no body",
            );
        }
    }
    assert_eq!(north.get("/v1/stream/a?the_clients_own=1"), json!([1]));
    expect(
        post(&north, "a", "2").header("idempotency-key", "one").header("idempotency-key", "two"),
        400,
    );
    expect(post(&north, "a", "2").header("tidepost-at-host", "1"), 400);
    assert_eq!(data(&north, "a"), json!([1]));
}

#[test]
fn a_dry_run_of_a_delete_deletes_nothing() {
    let (north, south, _proxy) = pair();
    expect(post(&south, "a@north?create=true", "[1, 2]"), 204);
    let dry_run = |server: &Server, stream| {
        server.request(Method::DELETE, &format!("/v1/stream/{stream}?dry_run=true"))
    };
    for server in [&north, &south] {
        let answer: Value = expect(dry_run(server, "a@north"), 200).json().unwrap();
        assert_eq!(answer, json!({"stream": "a@north", "dry_run": true, "records": 2}));
    }
    expect(dry_run(&north, "missing"), 404);
    assert_eq!(north.version("a"), 2);
}

#[test]
fn the_conditions_of_http_hold_at_a_host_and_at_a_remote() {
    let (north, south, _proxy) = pair();
    for server in [&north, &south] {
        let stream = &format!("{}@north", server.name);
        let create = || text(server, Method::PUT, stream).header("if-none-match", "*").body("a");
        let append = |condition: &str| {
            text(server, Method::POST, &format!("{stream}?create=true"))
                .header("if-match", condition)
                .body("b")
        };
        expect(append("*"), 412);
        expect(create(), 201);
        expect(create(), 412);
        expect(create().header("stream-ttl", 60), 412);
        let tag = header(&expect(text(server, Method::GET, stream), 200), "etag");
        expect(append(&tag), 204);
        expect(append(&tag), 412);
        expect(append("*"), 204);
        expect(text(server, Method::POST, stream).header("stream-closed", "true"), 204);
        let tag = header(&expect(text(server, Method::GET, stream), 200), "etag");
        assert_eq!(data(&north, stream), json!(["a", "b", "b"]));
        expect(text(server, Method::DELETE, stream).header("if-match", format!("W/{tag}")), 204);
        expect(text(server, Method::DELETE, stream).header("if-match", "*"), 412);
    }
}

#[test]
fn lines_are_the_same_records_with_or_without_the_marks_of_windows_on_put_and_post() {
    let north = alone();
    expect(text(&north, Method::PUT, "a?split=lines").body("\u{feff}one\r\n\r\ntwo\n"), 201);
    expect(text(&north, Method::POST, "a?split=lines").body("th\rree\r\nfour\r"), 204);
    assert_eq!(data(&north, "a"), json!(["one", "", "two", "th\rree", "four"]));
    expect(post(&north, "b?create=true", "\u{feff}[1]\r\n"), 204);
    assert_eq!(data(&north, "b"), json!([1]));
}

#[test]
fn a_compressed_body_is_unpacked_within_the_limit_and_another_coding_is_refused() {
    let north = alone();
    let send = |coding, body: Vec<u8>| {
        text(&north, Method::POST, "a?create=true").header("content-encoding", coding).body(body)
    };
    expect(send("gzip", gzip(b"one")), 204);
    expect(send("GZIP", [gzip(b"t"), gzip(b"wo")].concat()), 204);
    expect(send("identity", b"three".into()), 204);
    expect(send("gzip", b"plain".into()), 400);
    expect(send("gzip", gzip(b"cut short")[..15].into()), 400);
    expect(send("gzip", gzip(&[b'x'; 1 << 20]).repeat(1000)), 413);
    for coding in ["br", "gzip, gzip"] {
        assert_eq!(header(&expect(send(coding, gzip(b"four")), 415), "accept-encoding"), "gzip");
    }
    expect(send("identity", gzip(b"five")).header("transfer-encoding", "gzip, chunked"), 501);
    assert_eq!(data(&north, "a"), json!(["one", "two", "three"]));
}

#[test]
fn an_answer_is_compressed_only_for_a_client_that_accepts_that() {
    let north = alone();
    (0..5).for_each(|_| {
        drop(expect(text(&north, Method::POST, "a?create=true").body("tide ".repeat(200_000)), 204))
    });
    for path in ["/v1/stream/a", "/v1/records/a", "/v1/feed", "/v1/feed?order=lamport&all=true"] {
        let get = |accepted| {
            expect(north.request(Method::GET, path).header("accept-encoding", accepted), 200)
        };
        let (plain, packed) = (get("gzip;q=0, br"), get("br, gzip"));
        assert_eq!(
            [&plain, &packed].map(|answer| header(answer, "content-encoding")),
            ["", "gzip"]
        );
        assert!(packed.headers().get_all("vary").iter().any(|value| value == "accept-encoding"));
        let (packed, mut unpacked) = (packed.bytes().unwrap(), Vec::new());
        GzDecoder::new(&packed[..]).read_to_end(&mut unpacked).unwrap();
        assert!(unpacked == plain.bytes().unwrap() && packed.len() < unpacked.len() / 10, "{path}");
    }
}

#[test]
fn a_tokens_bare_pattern_covers_only_the_default_host() {
    let (_north, mut south, _proxy) = pair();
    let [bare, all] = [("bare", "sales/*"), ("all", "sales/*@*")].map(|(name, pattern)| {
        south.ok(&["token", "add", name, "--read", pattern, "--append", pattern])
    });
    let streams = ["sales/a@south", "sales/a@north"];
    streams.iter().for_each(|stream| drop(south.ok(&["append", stream, "--create", "1"])));
    let allowed = |south: &Server, token: &str| {
        let ask =
            |method, path: &str| south.anonymous(method, "api", path).bearer_auth(token.trim());
        let feed = ask(Method::GET, "/v1/feed").send().unwrap().text().unwrap();
        streams.map(|stream| {
            let statuses = [Method::GET, Method::PUT].map(|method| {
                let request = ask(method, &format!("/v1/stream/{stream}"))
                    .header("content-type", "application/json");
                request.send().unwrap().status().as_u16()
            });
            assert_eq!(statuses, if feed.contains(stream) { [200, 200] } else { [403, 403] });
            feed.contains(stream)
        })
    };
    assert_eq!([allowed(&south, &bare), allowed(&south, &all)], [[true, false], [true, true]]);
    let warnings = south.json(&["config", "check"])["warnings"].to_string();
    assert!(
        warnings.contains("token bare")
            && warnings.contains("sales/*@*")
            && !warnings.contains("token all")
    );
    south.stop();
    south.start(&["api.default_host=north"]);
    assert_eq!(allowed(&south, &bare), [false, true]);
}
