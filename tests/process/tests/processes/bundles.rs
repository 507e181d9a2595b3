//! Tests of `bundle export` and `bundle import`, by which real servers with no network between them
//! exchange their traffic in files. Bundles may be lost, repeated, swapped, cut or altered, and
//! every write must still commit once.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tidepost_tests::process::{Ran, Server, random_bytes, wait_until};
use tidepost_tests::trace::Trace;

use crate::{assert_holds, init, lines, numbers};

const STREAM: &str = "doc@port";

/// Two stopped servers, ship and port, with no address for each other. port grants ship everything.
pub(crate) fn apart() -> (Server, Server) {
    let (ship, port) = (init("ship"), init("port"));
    ship.add_peer(&port, &[]);
    port.add_peer(&ship, &["--read", "*", "--write", "*"]);
    (ship, port)
}

fn import(server: &Server, file: &str) -> Value {
    server.json(&["bundle", "import", file])
}

/// Queues this many deltas of 400 kB, each in a batch of its own, and gives all their bytes.
fn queue_blobs(ship: &Server, count: u64) -> Vec<u8> {
    let append =
        ["append", STREAM, "--create", "--no-wait", "--content-type", "application/octet-stream"];
    let blobs: Vec<_> = (0..count).map(|n| random_bytes(n, 400_000)).collect();
    blobs.iter().for_each(|blob| drop(ship.pipe(&append, blob).expect(0, "queued")));
    blobs.concat()
}

#[test]
fn a_trace_crosses_by_bundles_of_which_one_is_lost_one_comes_twice_and_two_are_swapped() {
    let (trace, (ship, port)) = (Trace::load("rustcode"), apart());
    let (records, mut ids, mut bundles) = (trace.records(), Vec::new(), Vec::new());
    for (n, part) in records.chunks(records.len().div_ceil(4)).enumerate() {
        ids.push(ship.queue(STREAM, &lines(part)));
        bundles.push(ship.bundle_for(&port, &format!("{n}.bundle")));
    }
    let [_lost, twice, earlier, later] = &bundles[..] else { panic!("there are four") };
    assert!(import(&port, twice)["deltas"].as_u64() > Some(0));
    let halfway = port.bundle_for(&ship, "halfway.bundle");
    port.run(&["bundle", "import", twice]).expect(0, "nothing was new");
    assert_eq!(import(&port, later)["old"], false);
    let late = import(&port, earlier);
    assert_eq!(
        ["old", "deltas", "from"].map(|field| &late[field]),
        [&json!(true), &json!(0), &json!("ship")]
    );
    assert_holds(&port, STREAM, &trace);
    assert!(ids.iter().all(|id| ship.receipt_state(id) == "queued"), "an export settles nothing");

    ship.run(&["bundle", "import", &port.bundle_for(&ship, "all.bundle")]).expect(0, "new here: ");
    ship.run(&["bundle", "import", &halfway]).expect(0, "no newer than");
    assert!(ids.iter().all(|id| ship.receipt_state(id) == "committed"));
    assert_holds(&ship, STREAM, &trace);
    assert_eq!(ship.json(&["streams"]), port.json(&["streams"]));

    ship.carry_to(&port);
    let export = |flags: &[&str]| {
        port.json(&[&["bundle", "export", "--for", "ship", &halfway], flags].concat())
    };
    assert!(export(&[])["history"] == 0 && export(&["--all"])["history"].as_u64() > Some(0));
    assert_eq!(port.peer("ship")["follower_lag"], 0);
}

#[test]
fn a_trace_crosses_a_relay_that_is_itself_reached_by_bundles() {
    let (trace, ([a, b, c], _proxy)) = (Trace::load("json-crdt-blog-post"), crate::relays::line());
    let id = a.queue("doc@c", &lines(&trace.records()));
    assert!(a.carry_to(&b)["carried"].as_u64() > Some(0));
    b.carry_to(&c);
    assert_holds(&c, "doc@c", &trace);
    c.carry_to(&b);
    b.carry_to(&a);
    assert_eq!(a.receipt_state(&id), "committed");
    assert_holds(&a, "doc@c", &trace);
}

#[test]
fn a_cut_or_altered_bundle_is_named_and_what_verified_before_is_kept() {
    let (ship, port) = apart();
    let (blobs, file) = (queue_blobs(&ship, 12), ship.bundle_for(&port, "whole"));
    let whole = fs::read(&file).unwrap();
    let kept = || port.run(&["read", STREAM]).stdout;

    let ran =
        port.run(&["bundle", "import", "--json", &ship.file("cut", &whole[..whole.len() / 2])]);
    let report: Value =
        serde_json::from_slice(&ran.expect(1, "cut").expect(1, "new here").stdout).unwrap();
    let after_cut = kept();
    assert!(report["deltas"].as_u64() > Some(0) && report["error"].is_string());
    assert!(
        !after_cut.is_empty() && after_cut.len() < blobs.len() && blobs.starts_with(&after_cut)
    );

    let mut altered = whole.clone();
    altered[whole.len() * 9 / 10] ^= 1;
    port.run(&["bundle", "import", &ship.file("altered", altered)]).expect(1, "altered");
    assert!(kept().len() < blobs.len() && blobs.starts_with(&kept()));
    for length in [0, 5, 100, whole.len() - 1] {
        port.pipe(&["bundle", "import", "-"], &whole[..length]).expect(1, "not imported");
    }
    port.run(&["bundle", "import", &ship.file("noise", random_bytes(99, 5000))])
        .expect(1, "bundle");
    port.run(&["bundle", "import", ship.dir().to_str().unwrap()]).expect(1, "could not be read");
    import(&port, &file);
    assert!(kept() == blobs);
}

#[test]
fn a_bundle_is_taken_only_by_its_addressee_and_only_from_a_peer() {
    let ((ship, mut port), mut depot, impostor) = (apart(), init("depot"), init("ship"));
    depot.add_peer(&ship, &["--write", "*"]);
    queue_blobs(&ship, 20);
    let file = ship.bundle_for(&port, "for-port");
    depot.run(&["bundle", "import", &file]).expect(1, "for port");
    // A running server answers while most of the file has yet to be sent.
    depot.start(&[]);
    depot.run(&["bundle", "import", &file]).expect(1, "for port");
    ship.run(&["bundle", "import", &file]).expect(1, "for port");

    port.start(&[]);
    impostor.add_peer(&port, &[]);
    impostor.queue(STREAM, "1");
    port.run(&["bundle", "import", &impostor.bundle_for(&port, "forged")]).expect(1, "key");
    assert_eq!((port.json(&["streams"]), depot.json(&["streams"])), (json!([]), json!([])));
    assert_ne!(port.status()["refused"], json!([]));
}

#[test]
fn bundles_go_through_pipes_between_running_servers_and_need_no_link() {
    let ((mut ship, mut port), elsewhere) = (apart(), init("elsewhere"));
    ship.start(&[]);
    port.start(&[]);
    let id = ship.queue(STREAM, &numbers(0..1000));
    let carry = |from: &Server, to: &Server| {
        let by_url = |server: &Server, arguments: &[&str]| {
            let mut command = elsewhere.command(arguments);
            command
                .args(["--url", &format!("http://{}", server.address("api"))])
                .env("TIDEPOST_TOKEN", server.token());
            command
        };
        let mut export =
            by_url(from, &["bundle", "export", "--for", &to.name, "-", "--json"]).spawn().unwrap();
        let import = by_url(to, &["bundle", "import", "-"])
            .stdin(export.stdout.take().unwrap())
            .spawn()
            .unwrap();
        Ran::of(import).expect(0, "new here");
        Ran::of(export).expect(0, "\"bytes\":");
    };
    carry(&ship, &port);
    ship.wait_for_finding(
        "note",
        &["port is reached by bundle", "tidepost bundle export --for port"],
    );
    ship.run(&["queue", "drain", "--timeout", "100ms"]).expect(3, "reached by bundle");
    wait_until("the commit", || port.version(STREAM) == 1000);
    carry(&port, &ship);
    ship.ok(&["receipt", &id, "--wait", "100s"]);
    wait_until("the history", || ship.version(STREAM) == 1000);
    assert_eq!(
        (&ship.peer("port")["route"], &ship.status()["findings"]),
        (&json!("bundle"), &json!([]))
    );
}

#[test]
fn a_size_limit_divides_a_backlog_over_round_trips() {
    let (ship, port) = apart();
    port.ok(&["peer", "set", "ship", "--clear", "read"]);
    let (blobs, file) = (queue_blobs(&ship, 10), ship.file("part", ""));
    let parts = (1..=10).find(|_| {
        let exported =
            ship.json(&["bundle", "export", "--for", "port", &file, "--max-bytes", "1 MB"]);
        assert!(
            exported["bytes"] == fs::metadata(&file).unwrap().len()
                && exported["bytes"].as_u64() <= Some(1_000_000)
        );
        import(&port, &file);
        port.carry_to(&ship);
        exported["partial"] == false
    });
    assert!(parts >= Some(4) && port.run(&["read", STREAM]).stdout == blobs);
}

#[test]
fn an_export_is_private_and_replaces_a_file_only_when_it_succeeds() {
    let (ship, port) = apart();
    let (file, key) = (ship.file("bundle", "an older one"), ship.key());
    ship.run(&["bundle", "export", "--for", "nobody", &file]).expect(1, "nobody");
    assert_eq!(fs::read_to_string(&file).unwrap(), "an older one");
    let own = ship.dir().join("server.key");
    ship.run(&["bundle", "export", "--for", "port", own.to_str().unwrap()]).expect(2, "own files");
    ship.run(&["bundle", "export", "--for", "port", &file, "--max-bytes", "much"])
        .expect(2, "write a size");
    ship.run(&["bundle", "export", "--for", "port", &file]).expect(0, "wrote a bundle");
    assert_eq!(
        (fs::metadata(&file).unwrap().permissions().mode() & 0o777, ship.key()),
        (0o600, key)
    );
    port.run(&["bundle", "import", &file]).expect(0, "nothing was new");
}

#[test]
fn a_fork_is_repaired_by_bundles_between_stopped_servers() {
    let (ship, port) = apart();
    let exchange_until = |what: &str, is_done: &dyn Fn() -> bool| {
        wait_until(what, || {
            port.carry_to(&ship);
            ship.carry_to(&port);
            is_done()
        })
    };
    let is_broken = |server: &Server| server.json(&["status"])["broken_streams"] != json!([]);
    port.queue(STREAM, &numbers(0..10));
    let before = port.snapshot();
    port.queue(STREAM, &numbers(10..20));
    exchange_until("the copy", &|| ship.run(&["read", STREAM]).text() == numbers(0..20));
    port.roll_back(&before);
    port.queue(STREAM, "100");
    exchange_until("the fork to show", &|| is_broken(&ship) && is_broken(&port));

    port.ok(&["repair", STREAM, "--accept-loss"]);
    ship.run(&["repair", STREAM, "--from", "port"]).expect(1, "goes on by itself");
    assert!(ship.run(&["status"]).text().contains("waits for an answer from port"));
    exchange_until("the repair", &|| !is_broken(&ship));
    ship.ok(&["queue", "requeue", "--all"]);
    let merged = numbers(0..10) + "100\n" + &numbers(10..20);
    exchange_until("the requeued records", &|| ship.ok(&["read", STREAM]) == merged);
    assert_eq!(port.ok(&["read", STREAM]), merged);
}

#[test]
fn a_stopped_follower_from_now_gets_by_bundle_only_what_comes_after_its_first() {
    let (ship, port) = apart();
    port.queue(STREAM, &numbers(0..10));
    ship.ok(&["peer", "set", "port", "--follow-from", "now"]);
    ship.carry_to(&port);
    port.queue(STREAM, &numbers(10..20));
    port.carry_to(&ship);
    assert_eq!(ship.ok(&["read", STREAM]), numbers(10..20));
    assert_eq!(ship.json(&["status"])["findings"], json!([]));
}
