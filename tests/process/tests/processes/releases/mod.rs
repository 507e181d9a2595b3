//! Tests that today's program opens all that each earlier release stored, and loses none of it.
//! `tests/fixtures` has a folder of stopped servers' directories for each release. [`make`] writes
//! such a folder, and `fixture` unpacks copies of one, on which real servers run.
//!
//! In each fixture, north orders streams, forwards between south and ship, and keeps the lease of
//! the cluster west. south copies north's streams, and has writes queued for north and ship. Each
//! stream in `sent` gets the numbers from 0, so it shows any loss or repeat.

mod fixture;
mod make;

use reqwest::Method;
use serde_json::{Value, json};
use tidepost_tests::process::{Server, wait_until};

use self::fixture::{Federation, Fixture};
use crate::clusters::{hand_over, view};
use crate::{DRAIN, numbers, program};

const NOTES: &str = "notes@north";
const LOG: &str = "log@ship";
const ORDERS: &str = "orders@west";
const CLOSED: &str = "closed@north";
const KEYED: &str = "keyed@north";
const DEAD_LETTER: &str = "\"too late\"";

/// From each release, a stopped server that has history and queues, and a member of a cluster. Each
/// comes with a stream that it hosts.
pub(crate) fn released_servers() -> Vec<(Server, &'static str)> {
    let of = |fixture: Fixture| {
        let Federation { north, a, .. } = fixture.unpack();
        [(north, NOTES), (a, ORDERS)]
    };
    Fixture::all().into_iter().flat_map(of).collect()
}

/// Whether today's answer has all that the release's answer had. A later release may add fields,
/// and change nothing else.
fn still_holds(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => then
            .iter()
            .all(|(field, then)| now.get(field).is_some_and(|now| still_holds(now, then))),
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len()
                && now.iter().zip(then).all(|(now, then)| still_holds(now, then))
        }
        _ => now == then,
    }
}

/// Two writes that commit only the first time: one under an idempotency key, and one of a producer.
fn write_once(server: &Server, token: &str) {
    let producer = [("producer-id", "p"), ("producer-epoch", "0"), ("producer-seq", "0")];
    for (record, headers) in [("0", &[("idempotency-key", "k")][..]), ("1", &producer)] {
        let request = server
            .anonymous(Method::POST, "api", &format!("/v1/stream/{KEYED}"))
            .bearer_auth(token);
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request
            .header("content-type", "application/json")
            .body(record)
            .send()
            .unwrap()
            .error_for_status()
            .unwrap();
    }
    assert_eq!(server.ok(&["read", KEYED]), numbers(0..2));
}

/// Starts the three, and checks what each holds once all is delivered.
fn deliver(fixture: &Fixture, [north, south, ship]: [&mut Server; 3]) {
    let proxy = north.proxy();
    north.start(&[]);
    for dialler in [&mut *south, &mut *ship] {
        dialler.ok(&["peer", "set", "north", "--address", &proxy.address()]);
        dialler.start(&["api.wait=100s"]);
    }
    south.wait_for_state("ready");
    south.run(DRAIN).expect(3, "1 dead letter").expect(3, "closed@north");
    south.ok(DRAIN);
    for (stream, host) in [(NOTES, &*north), (LOG, &*ship)] {
        wait_until("south to have its copy", || south.version(stream) >= fixture.sent(stream));
        for server in [host, south] {
            assert!(
                server.ok(&["read", stream]) == numbers(0..fixture.sent(stream)),
                "{stream} at {}",
                server.name
            );
        }
        assert_eq!(south.stream(stream), host.stream(stream));
    }
    write_once(south, fixture.token());

    let queued = south.json(&["queue", "list"]);
    let [dead] = &queued.as_array().unwrap()[..] else {
        panic!("only the dead letter should be left: {queued}")
    };
    assert!(
        south
            .ok(&["queue", "show", dead["id"].as_str().unwrap(), "--payload"])
            .contains(DEAD_LETTER)
    );
    for server in [north, south, ship] {
        server.ok(&["verify"]);
        assert_eq!(server.status()["broken_streams"], json!([]), "at {}", server.name);
    }
}

#[test]
fn commands_say_of_each_releases_directories_what_that_release_said() {
    for fixture in Fixture::all() {
        let federation = fixture.unpack();
        for report in &fixture.reports.answers {
            let now = fixture::ask(federation.named(&report.server), &report.command);
            assert!(
                still_holds(&now, &report.answer),
                "{}: {report:?} is now {now}",
                fixture.folder.display()
            );
        }
    }
}

#[test]
fn a_directory_keeps_its_format_until_it_is_opened() {
    let format =
        |server: &Server| std::fs::read_to_string(server.dir().join("data/format")).unwrap();
    for fixture in Fixture::all() {
        let Federation { mut north, south, .. } = fixture.unpack();
        let released = format(&south);
        south.ok(&["config", "check"]);
        south.ok(&["restore", "--check", &fixture.file("south.backup")]);
        assert_eq!(format(&south), released);

        south.ok(&["read", NOTES]);
        north.start(&[]);
        assert_eq!([format(&south), format(&north)], ["tidepost data 2\n"; 2]);
    }
}

#[test]
fn all_that_each_release_had_queued_commits_once_and_in_order() {
    for fixture in Fixture::all() {
        let Federation { mut north, mut south, mut ship, .. } = fixture.unpack();
        south.start(&[]);
        let page = south
            .get(&format!("/v1/records/{NOTES}?tentative=true&after={}", south.version(NOTES)));
        assert_eq!(page["records"][0]["committed"], false);
        south.stop();
        deliver(&fixture, [&mut north, &mut south, &mut ship]);
        assert_eq!(north.json(&["status"])["last_exit"], "crash");
    }
}

#[test]
fn each_releases_backup_restores_with_its_queues() {
    for fixture in Fixture::all() {
        let Federation { mut north, mut ship, .. } = fixture.unpack();
        let mut south = Server::vacant(None, &program(), "south");
        south.ok(&["restore", &fixture.file("south.backup")]);
        // ship is behind the relay, and a recovery would wait to meet it.
        south.ok(&["restore", "--finish"]);
        deliver(&fixture, [&mut north, &mut south, &mut ship]);
    }
}

#[test]
fn each_releases_bundle_imports() {
    for fixture in Fixture::all() {
        let north = fixture.unpack().north;
        assert_eq!(north.json(&["bundle", "import", &fixture.file("south.bundle")])["refused"], 0);
        assert!(north.ok(&["read", NOTES]) == numbers(0..fixture.sent(NOTES)));
    }
}

#[test]
fn each_releases_configuration_is_valid() {
    for fixture in Fixture::all() {
        let nobody = Server::vacant(None, &program(), "nobody");
        let checked = nobody.json(&["config", "check", "--config", &fixture.file("tidepost.toml")]);
        assert_eq!((&checked["name"], &checked["peers"]), (&json!("north.example"), &json!(2)));
    }
}

#[test]
fn each_releases_cluster_takes_up_its_journal_and_its_role_log() {
    for fixture in Fixture::all() {
        let Federation { mut north, mut a, mut b, .. } = fixture.unpack();
        north.start(&[]);
        let roles = format!("cluster.roles=http://{}/v1/stream/roles", north.address("api"));
        b.start(&[&roles]);
        a.start(&[&roles]);
        let sent = fixture.sent(ORDERS);
        a.ok(&["append", ORDERS, &sent.to_string()]);
        for (name, member, other) in [("a", &a, &b), ("b", &b, &a)] {
            if view(other)["state"] == "coordinator" {
                hand_over(other, name);
            }
            assert!(member.ok(&["read", ORDERS]) == numbers(0..sent + 1), "at {name}");
            member.ok(&["verify"]);
            assert!(
                !member.log().contains("taking a whole copy"),
                "{name} was rebuilt: {}",
                member.log()
            );
        }
    }
}
