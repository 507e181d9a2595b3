//! Tests with outside clients against real servers: the conformance suite and the JavaScript and
//! Python clients of the Durable Streams protocol, and the examples in `clients/`. Each client must
//! work unchanged, also at a server that forwards its writes to another. The tests run only with
//! `--ignored`, and `.ci/clients` installs what they need.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tidepost_tests::process::{Ran, Running, Server, wait_until};
use tidepost_tests::trace::Trace;

use crate::{DRAIN, alone, init, numbers, pair, peered, program, trio};

/// The command for a program in `clients/`, with a token for `server`.
fn client(server: &Server, runner: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(runner);
    command
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../clients"))
        .args(arguments);
    command
        .env("TIDEPOST_TOKEN", server.token())
        .env("no_proxy", "127.0.0.1")
        .env("PYTHONDONTWRITEBYTECODE", "1");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(command: &mut Command) -> Ran {
    Ran::of(command.spawn().unwrap())
}

fn url(server: &Server, path: &str) -> String {
    format!("http://{}{path}", server.address("api"))
}

const FOR_THE_SUITE: [&str; 3] =
    ["api.cors_origins=*", "api.long_poll=500ms", "api.default_host=north"];

fn assert_conforms(server: &Server) {
    let report = server.file("report.json", "");
    let arguments = [
        "node_modules/vitest/vitest.mjs",
        "run",
        "--no-cache",
        "--reporter=json",
        "--outputFile",
        &report,
    ];
    let ran = run(client(server, "node", &arguments)
        .args(["-t", "^(?!Fork - )"])
        .env("TIDEPOST_URL", url(server, "")));
    let report: Value = serde_json::from_reader(File::open(report).unwrap()).expect(&ran.stderr);
    let is_left_out = |test: &Value| {
        let group = test["ancestorTitles"][0].as_str().unwrap();
        group.starts_with("Fork - ") || group == "Reserved subscription APIs"
    };
    let tests = report["testResults"][0]["assertionResults"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|test| !is_left_out(test));
    let (passed, others): (Vec<_>, Vec<_>) = tests.partition(|test| test["status"] == "passed");
    let others: Vec<_> = others
        .iter()
        .map(|test| format!("{}: {}", test["fullName"], test["failureMessages"][0]))
        .collect();
    assert!(others.is_empty(), "{}", others.join("\n"));
    assert_eq!(passed.len(), 250);
    ran.expect(0, "");
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_conformance_suite_passes_at_a_host() {
    let mut north = Server::init(&program(), "north", &["--no-auth"]);
    north.start(&FOR_THE_SUITE);
    assert_conforms(&north);
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_conformance_suite_passes_at_a_remote() {
    let (mut north, mut south, _proxy) =
        peered(init("north"), Server::init(&program(), "south", &["--no-auth"]));
    north.start(&[]);
    south.start(&FOR_THE_SUITE);
    south.wait_for_peer("link", "up");
    assert_conforms(&south);
    let streams = north.json(&["streams"]);
    assert!(streams.as_array().unwrap().len() > 200 && !streams.to_string().contains("@south"));
}

/// Runs a client that writes a trace at south, and tails it at east in both live modes. north is
/// the host.
fn assert_replays(runner: &str, script: &str, trace: &str) {
    let (([north, south, east], _proxies), trace) = (trio(), Trace::load(trace));
    let (records, path) = (trace.records(), "/v1/stream/doc@north");
    north.ok(&["create", "doc"]);
    wait_until("the copy", || east.json(&["streams"]) != json!([]));
    let tails = ["sse", "long-poll"].map(|mode| {
        Running::start(client(
            &east,
            runner,
            &[script, "tail", &url(&east, path), mode, &records.len().to_string()],
        ))
    });
    tails.iter().for_each(|tail| assert_eq!(tail.line(), "live"));
    let input = File::open(south.file("trace.jsonl", records.join("\n"))).unwrap();
    run(client(&south, runner, &[script, "write", &url(&south, path)]).stdin(input)).expect(0, "");
    for tail in tails {
        let text = tail.finish().expect(0, "").text();
        assert_eq!(text.lines().count(), records.len());
        assert!(trace.rebuild(text.lines()) == trace.end_content);
    }
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_javascript_client_writes_a_document_at_one_server_and_tails_it_at_another() {
    assert_replays("node", "checks/replay.js", "rustcode");
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_javascript_producer_outlasts_a_host_that_is_away() {
    let ((mut north, south, _proxy), trace) = (pair(), Trace::load("sveltecomponent"));
    south.ok(&["create", "doc@north"]);
    north.kill();
    let mut write = client(
        &south,
        "node",
        &["checks/replay.js", "write", &url(&south, "/v1/stream/doc@north")],
    );
    write.stdin(File::open(south.file("trace.jsonl", trace.records().join("\n"))).unwrap());
    run(&mut write).expect(0, "");
    north.start(&[]);
    south.ok(DRAIN);
    assert!(trace.rebuild(north.ok(&["read", "doc"]).lines()) == trace.end_content);
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_python_client_writes_a_document_at_one_server_and_tails_it_at_another() {
    assert_replays("python3", "checks/replay.py", "json-crdt-blog-post");
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_examples_run_at_a_remote_and_also_while_the_host_is_away() {
    let (mut north, south, _proxy) = pair();
    let token = south.ok(&["token", "add", "app", "--read", "*@north", "--append", "*@north"]);
    let examples = [
        ("sh", "examples/notes.sh"),
        ("node", "examples/notes.js"),
        ("python3", "examples/notes.py"),
    ];
    let read_by = |(runner, example): (&str, &str)| {
        let stream = url(&south, &format!("/v1/stream/{runner}@north"));
        let ran =
            run(client(&south, runner, &[example, &stream]).env("TIDEPOST_TOKEN", token.trim()));
        let text = ran.expect(0, "").text();
        // curl prints the receipts of what is queued first.
        serde_json::Deserializer::from_str(&text).into_iter::<Value>().last().unwrap().unwrap()
    };
    let tides = json!(["high tide", "low tide"]);
    examples.into_iter().for_each(|example| assert_eq!(read_by(example), tides));
    north.kill();
    south.wait_for_peer("link", "down");
    examples.into_iter().for_each(|example| assert_eq!(read_by(example), tides));
    north.start(&[]);
    south.ok(DRAIN);
    assert_eq!(examples.map(|(runner, _)| north.version(runner)), [2, 4, 4]);
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn every_operation_answers_as_the_description_says() {
    let north = alone();
    run(&mut client(
        &north,
        "python3",
        &["checks/described.py", &url(&north, ""), &init("away").key()],
    ))
    .expect(0, "");
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn one_read_of_either_client_gives_all_of_a_long_stream() {
    let north = alone();
    (0..10).for_each(|n| {
        assert_eq!(north.post_json("a", &json!(vec![format!("{n:01000}"); 1000]).to_string()), 204)
    });
    for (runner, script) in [("node", "checks/plain.js"), ("python3", "checks/plain.py")] {
        let ran = run(&mut client(&north, runner, &[script, "read", &url(&north, "/v1/stream/a")]));
        assert_eq!(ran.expect(0, "").text(), "10000\n");
    }
}

/// Runs the JavaScript producer for 30 writes, and for 30 more after `between`. Gives the errors
/// that it has counted after each part.
fn errors_of_a_producer(server: &Server, between: impl FnOnce()) -> [String; 2] {
    let arguments = ["checks/plain.js", "produce", &url(server, "/v1/stream/a@north"), "30"];
    let mut producer = client(server, "node", &arguments).stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, mut lines) =
        (producer.stdin.take().unwrap(), BufReader::new(producer.stdout.take().unwrap()).lines());
    let first = lines.next().unwrap().unwrap();
    between();
    writeln!(input).unwrap();
    drop(input);
    wait_until("the producer to end", || producer.try_wait().unwrap().is_some());
    [first, lines.next().unwrap().unwrap()]
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_javascript_producer_writes_while_the_host_is_away_and_goes_on_when_it_is_back() {
    let (mut north, south, _proxy) = pair();
    south.ok(&["create", "a@north"]);
    north.kill();
    assert_eq!(errors_of_a_producer(&south, || north.start(&[])), ["0", "0"]);
    south.ok(DRAIN);
    assert_eq!(north.ok(&["read", "a"]), numbers(0..60));
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_javascript_producer_fails_and_does_not_loop_on_a_closed_stream() {
    let (north, south, _proxy) = pair();
    south.ok(&["create", "a@north"]);
    let mut syncs = None;
    let close = || {
        south.ok(&["close", "a@north"]);
        syncs = south.metric("tidepost_syncs_total");
    };
    assert_eq!(errors_of_a_producer(&south, close), ["0", "30"]);
    assert!(south.metric("tidepost_syncs_total").unwrap() < syncs.unwrap() + 10.0);
    assert_eq!(errors_of_a_producer(&north, || {}), ["30", "60"]);
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_javascript_producer_fails_and_does_not_hang_once_its_queued_writes_are_dead_letters() {
    let (mut north, south, _proxy) = pair();
    north.kill();
    let reject_all = || {
        north.start(&[]);
        wait_until("the dead letters", || south.status()["dead_letters"] == 30);
        south.ok(&["create", "a@north"]);
    };
    assert_eq!(errors_of_a_producer(&south, reject_all), ["0", "30"]);
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_python_client_creates_a_text_stream_and_appends_while_the_host_is_away() {
    let (mut north, south, _proxy) = pair();
    north.kill();
    run(&mut client(
        &south,
        "python3",
        &["checks/plain.py", "create", &url(&south, "/v1/stream/a@north")],
    ))
    .expect(0, "");
    north.start(&[]);
    south.ok(DRAIN);
    assert_eq!(north.ok(&["read", "a"]), "high tide\n");
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn an_event_source_resumes_after_a_cut_and_stops_at_the_close() {
    let mut north = Server::init(&program(), "north", &["--no-auth"]);
    north.start(&[]);
    north.ok(&["append", "a", "--create", "1"]);
    let proxy = north.proxy_to("api");
    let url = format!("http://{}/v1/stream/a", proxy.address());
    let events = Running::start(client(
        &north,
        "node",
        &["--experimental-eventsource", "checks/plain.js", "listen", &url],
    ));
    assert_eq!(events.line(), "[1]");
    north.stop();
    north.start(&[]);
    north.ok(&["append", "a", "2"]);
    assert_eq!(events.line(), "[2]");
    north.ok(&["close", "a"]);
    assert_eq!(events.finish().expect(0, "").text(), "");
}

#[test]
#[ignore = "needs the packages that .ci/clients installs"]
fn the_python_clients_events_go_on_past_a_minute_and_end_with_an_error_if_the_server_stops() {
    let mut north = alone();
    north.ok(&["append", "a", "--create", "1"]);
    let events = Running::start(client(
        &north,
        "python3",
        &["checks/plain.py", "listen", &url(&north, "/v1/stream/a")],
    ));
    assert_eq!(events.line(), "1");
    // The protocol suggests that a server end the answer after a minute.
    std::thread::sleep(Duration::from_secs(65));
    north.ok(&["append", "a", "2"]);
    assert_eq!(events.line(), "2");
    north.stop();
    events.finish().expect(1, "httpx.");
}
