//! Tests of the tokens with which applications use a real server's HTTP API. A token allows what
//! its grants (permissions on streams) name and no more, works from when it is added until it is
//! removed, and is stored only as a hash.

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use tidepost_tests::process::{Ran, Server};

use crate::{alone, init, stopped_pair};

fn add(server: &Server, name: &str, grants: &[&str]) -> String {
    let printed = server.ok(&[&["token", "add", name], grants].concat());
    assert_eq!(printed.split_whitespace().count(), 1);
    printed.trim().into()
}

fn ask(server: &Server, token: &str, method: Method, path: &str) -> RequestBuilder {
    let body = if method == Method::POST { "1" } else { "" };
    server
        .anonymous(method, "api", path)
        .bearer_auth(token)
        .header("content-type", "application/json")
        .body(body)
}

fn status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

/// Runs a command that has only the address and the token.
fn run(server: &Server, token: &str, arguments: &[&str]) -> Ran {
    let url = format!("http://{}", server.address("api"));
    let mut command =
        server.command(&[&["--dir", "/nonexistent", "--url", &url], arguments].concat());
    Ran::of(command.env("TIDEPOST_TOKEN", token).spawn().unwrap())
}

fn config(server: &Server) -> String {
    std::fs::read_to_string(server.dir().join("tidepost.toml")).unwrap()
}

#[test]
fn each_grant_allows_what_it_names_and_no_more() {
    let north = alone();
    let tokens = ["read", "append", "write"]
        .map(|grant| add(&north, grant, &[&format!("--{grant}"), "app/*"]));
    north.ok(&["create", "app/a"]);
    let cases = [
        (Method::GET, "/v1/stream/app/a", false, [200, 403, 403]),
        (Method::HEAD, "/v1/stream/app/a", false, [200, 403, 403]),
        (Method::GET, "/v1/records/app/a", false, [200, 403, 403]),
        (Method::PUT, "/v1/stream/app/b", false, [403, 201, 200]),
        (Method::PUT, "/v1/stream/app/c", true, [403, 403, 201]),
        (Method::POST, "/v1/stream/app/a", false, [403, 204, 204]),
        (Method::POST, "/v1/records/app/a?id=x", false, [403, 200, 200]),
        (Method::POST, "/v1/stream/app/a", true, [403, 403, 204]),
        (Method::DELETE, "/v1/stream/app/a", false, [403, 403, 204]),
        (Method::GET, "/v1/stream/other", false, [403; 3]),
        (Method::POST, "/v1/stream/other?create=true", false, [403; 3]),
        (Method::GET, "/v1/admin/status", false, [403; 3]),
        (Method::POST, "/v1/admin/tokens", false, [403; 3]),
    ];
    for (method, path, closes, expected) in cases {
        let statuses = tokens.each_ref().map(|token| {
            let request = ask(&north, token, method.clone(), path);
            status(if closes { request.header("stream-closed", "TRUE") } else { request })
        });
        assert_eq!(statuses, expected, "{method} {path}");
    }
    assert_eq!(
        status(
            ask(&north, &tokens[0], Method::POST, "/v1/stream/app/b").header("producer-id", "p")
        ),
        404
    );
    assert_eq!(north.version("app/b"), 0);
}

#[test]
fn a_grant_is_checked_on_the_stream_that_the_path_comes_to() {
    let (_north, mut south, _proxy) = stopped_pair();
    south.start(&["api.default_host=north"]);
    let here = add(&south, "here", &["--append", "a/*@SOUTH"]);
    let anywhere = add(&south, "any", &["--append", "a/*@*"]);
    for (stream, expected) in [
        ("a/1@south", [202, 202]),
        ("%61%2F2%40South", [202, 202]),
        ("a/3", [403, 202]),
        ("a/4%40north", [403, 202]),
        ("a%252F5@south", [403, 403]),
        ("a%2F..%2Fb@south", [400, 400]),
    ] {
        let create =
            |token: &String| ask(&south, token, Method::PUT, &format!("/v1/stream/{stream}"));
        assert_eq!(
            [&here, &anywhere].map(|token| status(create(token).header("prefer", "respond-async"))),
            expected,
            "{stream}"
        );
    }
}

#[test]
fn a_token_lasts_from_its_adding_to_its_removal_and_only_its_hash_is_kept() {
    let mut north = init("north");
    north.ok(&["create", "a"]);
    let before = config(&north);
    let early = add(&north, "early.app", &["--read", "a@north"]);
    north.start(&[]);
    let late = add(&north, "late", &["--read", "*"]);
    let reads = |north: &Server| {
        [&early, &late].map(|token| status(ask(north, token, Method::GET, "/v1/stream/a")))
    };
    north.run(&["token", "add", "late"]).expect(1, "exists already");
    assert_eq!(
        north.ok(&["token", "remove", "late", "--dry-run"]),
        "would remove the token late\n"
    );
    assert_eq!(reads(&north), [200, 200]);
    north.kill();
    north.start(&[]);
    assert_eq!(reads(&north), [200, 200]);
    let listed = north.json(&["token", "list"]);
    assert_eq!(
        listed[0],
        json!({ "name": "early.app", "read": ["a@north"], "append": [], "write": [] })
    );
    let kept = [config(&north), north.log(), north.ok(&["token", "list"])].concat();
    assert!(!kept.contains(&early[4..]) && !kept.contains(&late[4..]));

    north.ok(&["token", "remove", "late"]);
    assert_eq!(reads(&north), [200, 401]);
    north.stop();
    north.ok(&["token", "remove", "early.app"]);
    north.run(&["token", "remove", "early.app"]).expect(1, "there is no token");
    north.start(&[]);
    assert_eq!(reads(&north), [401, 401]);
    assert_eq!(config(&north), before);
}

#[test]
fn a_bad_token_is_refused_with_its_line_and_a_failed_change_leaves_the_file_alone() {
    let north = alone();
    north.run(&["token", "add", "a b"]).expect(2, "a token's name");
    north.run(&["token", "add", "a", "--read", "x@"]).expect(2, "--read");
    let (secret, good) = (add(&north, "app", &[]), config(&north));
    for (table, words) in [
        ("read = ['*']".into(), "the token b has no hash"),
        ("raed = ['*']".into(), "did you mean read?"),
        (format!("hash = '{secret}'"), "tokens.b.hash"),
        (good.lines().find(|line| line.starts_with("hash")).unwrap().into(), "have the same hash"),
    ] {
        north.edit_config(|_| format!("{good}[tokens.b]\n{table}\n"));
        let refused = north.run(&["config", "check"]).expect(1, words);
        assert!(refused.stderr.contains(", line ") && !refused.stderr.contains(&secret));
    }
    let renamed = good.replace("\"north\"", "\"south\"");
    north.edit_config(|_| renamed.clone());
    north.run(&["token", "add", "b"]).expect(1, "the token was not added");
    north.run(&["token", "remove", "app"]).expect(1, "the token still works");
    assert_eq!(config(&north), renamed);
}

#[test]
fn the_commands_work_with_a_granted_token() {
    let mut north = init("north");
    north.start(&["limits.max_delta=1000"]);
    let [reader, appender, writer] = ["read", "append", "write"]
        .map(|grant| add(&north, grant, &[&format!("--{grant}"), "log"]));
    let stranger = add(&north, "stranger", &["--read", "other", "--write", "other"]);
    run(&north, &appender, &["create", "log", "--content-type", "text/plain"])
        .expect(0, "created log@north");
    // Text, and more than one delta holds: the command has to learn both without reading the
    // stream.
    let lines = "not JSON\n".repeat(500);
    let appended =
        run(&north, &appender, &["append", "log", "--json", "--file", &north.file("in", &lines)]);
    let appended: Value = serde_json::from_str(&appended.expect(0, "").text()).unwrap();
    assert_eq!(run(&north, &reader, &["read", "log"]).expect(0, "").text(), lines);
    run(&north, &appender, &["read", "log"]).expect(1, "--read");
    run(&north, &reader, &["append", "log", "1"]).expect(1, "--append");
    let refused = ask(&north, &stranger, Method::HEAD, "/v1/stream/log").send().unwrap();
    assert!(refused.headers().keys().all(|name| !name.as_str().starts_with("tidepost")));

    let receipt = ["receipt", appended["id"].as_str().unwrap()];
    for token in [&reader, &appender, &writer] {
        assert!(run(&north, token, &receipt).expect(0, "").text().contains("committed"));
    }
    assert!(!run(&north, &stranger, &receipt).expect(1, "no grant").stderr.contains("log@north"));

    run(&north, &appender, &["close", "log"]).expect(1, "--write");
    run(&north, &writer, &["close", "log"]).expect(0, "closed");
    assert!(
        run(&north, &writer, &["delete", "log", "--dry-run"])
            .expect(0, "")
            .text()
            .contains("would delete log")
    );
    run(&north, &writer, &["delete", "log"]).expect(0, "deleted");
    run(&north, &writer, &["status"]).expect(1, "admin.token");
}
