//! Makes a new folder in `tests/fixtures` with today's program. It runs a small federation, and
//! stops it with something in every kind of queue. This is run by hand for a release that changes a
//! stored format; see `docs/formats.md`.

use std::fs::{self, File};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidepost_tests::process::{Ran, Server, wait_until};

use super::fixture::{Federation, Fixture, REPORTS, Report, Reports, SERVERS, ask, root};
use super::{CLOSED, DEAD_LETTER, KEYED, LOG, NOTES, ORDERS, write_once};
use crate::{DRAIN, numbers};

const PORTS: [&str; 6] =
    ["--listen", "127.0.0.1:0", "--api", "127.0.0.1:0", "--metrics", "127.0.0.1:0"];
const GRANTS: [&str; 4] = ["--read", "*", "--write", "*"];
/// Enough records that a batch is stored in a segment file, and not in its row.
const MANY: u64 = 15_000;
/// Fields that change with the clock, the machine or the wording.
const PASSING: [&str; 5] = ["age_s", "oldest_age_s", "reason", "link", "liveness"];

#[derive(Default)]
struct Maker(Reports);

impl Maker {
    /// Appends the stream's next numbers, with no wait for its host.
    fn send(&mut self, origin: &Server, stream: &str, count: u64) -> String {
        let sent = self.0.sent.entry(stream.into()).or_default();
        *sent += count;
        origin.queue(stream, &numbers(*sent - count..*sent))
    }

    /// Gives the ids of some deltas, whose receipts are archived.
    fn write_history(&mut self, north: &Server, south: &mut Server) -> Vec<String> {
        let ids = [MANY, 1, 3].map(|count| self.send(south, NOTES, count));
        south.ok(DRAIN);
        south.ok(&["key", "rotate"]);
        self.0.token = south
            .ok(&["token", "add", "app", "--read", "*@north", "--append", "*@north"])
            .trim()
            .into();
        south.ok(&["create", KEYED]);
        south.ok(DRAIN);
        write_once(south, &self.0.token);
        for record in ["one", "two", "three 🌊"] {
            north.ok(&["append", "text", "--create", "--content-type", "text/plain", record]);
        }
        let binary = ["append", "binary", "--create", "--content-type", "application/octet-stream"];
        north.pipe(&binary, &[0, 255, 10]).expect(0, "");
        for command in [
            "create again",
            "append again 1",
            "delete again",
            "append again --create 2",
            "create closed",
        ] {
            north.ok(&command.split(' ').collect::<Vec<_>>());
        }
        north.ok(&["close", CLOSED]);
        south.ok(DRAIN);
        south.ok(&["trim", "text@north", "--before", "2"]);
        for server in [north, &*south] {
            server.ok(&["retire"]);
            assert!(server.ok(&["read", NOTES]) == numbers(0..MANY + 4));
            assert!(server.metric("tidepost_archive_batch_reads_total") > Some(0.0));
        }
        south.queue(CLOSED, DEAD_LETTER);
        wait_until("the dead letter", || south.status()["dead_letters"] == 1);
        ids.into()
    }

    /// Leaves both members killed.
    fn run_cluster(&mut self, witness: &Server, a: &mut Server, b: &mut Server) {
        let token = witness.ok(&["token", "add", "west", "--read", "roles", "--append", "roles"]);
        let run = |member: &Server, arguments: &[&str]| {
            let mut command = member
                .command(&[&["cluster"], arguments, &["--cluster-listen", "127.0.0.1:0"]].concat());
            Ran::of(command.env("TIDEPOST_ROLES_TOKEN", token.trim()).spawn().unwrap())
                .expect(0, "");
        };
        let roles = format!("http://{}/v1/stream/roles", witness.address("api"));
        run(a, &["init", "--member", "a", "--lease", "3s", "--roles", &roles]);
        a.start(&[]);
        run(b, &[&["join", a.ok(&["cluster", "invite", "b"]).trim()], &PORTS[..]].concat());
        b.start(&[]);
        wait_until("b to be in sync", || {
            a.json(&["cluster", "status"])["in_sync"] == json!(["a", "b"])
        });
        for count in [MANY, 2] {
            self.send(a, ORDERS, count);
        }
        a.ok(DRAIN);
        b.kill();
        a.kill();
    }

    /// Freezes north at random moments, until one falls between its sending a delta and its notice.
    fn kill_with_a_tentative_delta(&mut self, north: &mut Server, south: &mut Server) {
        let sent = self.0.sent.get_mut(NOTES).unwrap();
        wait_until("a tentative delta", || {
            let request =
                south.request(Method::POST, &format!("/v1/stream/{NOTES}")).body(sent.to_string());
            let request = request
                .header("content-type", "application/json")
                .header("prefer", "respond-async");
            request.send().unwrap().error_for_status().unwrap();
            sleep(Duration::from_micros(fastrand::u64(..4000)));
            north.signal(Signal::STOP);
            sleep(Duration::from_millis(300));
            let page = south.get(&format!("/v1/records/{NOTES}?tentative=true&after={sent}"));
            *sent += 1;
            let is_caught = page["records"][0]["committed"] == false;
            if !is_caught {
                north.signal(Signal::CONT);
                wait_until("it to commit", || south.version(NOTES) == *sent);
            }
            is_caught
        });
        north.kill();
        south.kill();
    }
}

fn pack(federation: &Federation, path: &Path) {
    let mut archive =
        tar::Builder::new(GzEncoder::new(File::create(path).unwrap(), Compression::best()));
    federation
        .all()
        .iter()
        .for_each(|server| archive.append_dir_all(&server.name, server.dir()).unwrap());
    archive.into_inner().unwrap().finish().unwrap();
}

fn without_what_passes(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_what_passes).collect(),
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(field, _)| !PASSING.contains(&field.as_str()));
            kept.map(|(field, value)| (field, without_what_passes(value))).collect()
        }
        value => value,
    }
}

fn answers(federation: &Federation, ids: &[String]) -> Vec<Report> {
    let of_all = ["id", "queue list", "streams", "peer list", "token list"].map(String::from);
    let reads = ["text@north", "binary@north", "again@north", KEYED, "notes@north --after 14998"];
    let of_copies = reads.map(|read| format!("read {read}")).into_iter();
    let of_copies: Vec<_> = of_copies.chain(ids.iter().map(|id| format!("receipt {id}"))).collect();
    let questions = [
        (&federation.south, [&of_all[..], &of_copies].concat()),
        (&federation.north, [&of_all[..], &of_copies].concat()),
        (&federation.ship, of_all.into()),
    ];
    let report = |server: &Server, command: String| {
        let answer = without_what_passes(ask(server, &command));
        assert_eq!(answer["exit"], 0, "{command} at {}", server.name);
        Report { server: server.name.clone(), command, answer }
    };
    questions
        .into_iter()
        .flat_map(|(server, all)| all.into_iter().map(move |one| report(server, one)))
        .collect()
}

#[test]
#[ignore = "it writes into the source tree, once for a release"]
fn the_fixtures_of_this_release() {
    let folder = root().join(env!("CARGO_PKG_VERSION"));
    assert!(
        !folder.join(REPORTS).exists(),
        "a release's fixtures never change; raise the version first"
    );
    assert!(
        folder.join("tidepost.toml").exists(),
        "first write a configuration with every setting into {folder:?}"
    );
    let path = |name: &str| folder.join(name).to_str().unwrap().to_owned();

    let (mut maker, mut federation) = (Maker::default(), Federation::vacant());
    let Federation { north, south, ship, a, b } = &mut federation;
    for (server, name) in [(&*north, "north"), (south, "south"), (ship, "ship"), (a, "west")] {
        server.ok(&[&["init", "--name", name], &PORTS[..]].concat());
    }
    north.start(&["retention.keep_recent=2"]);
    south.start(&["retention.keep_recent=2", "api.wait=100s"]);
    let address = north.address("link").to_string();
    south.ok(&[
        "join",
        north.ok(&[&["invite", "south", "--address", &address], &GRANTS[..]].concat()).trim(),
    ]);
    let ids = maker.write_history(north, south);

    north.add_peer(ship, &[]);
    south.ok(&["peer", "set", "north", "--relay"]);
    south.add_peer(ship, &["--via", "north"]);
    ship.add_peer(north, &["--relay", "--read", "*"]);
    ship.add_peer(south, &[&["--via", "north"], &GRANTS[..]].concat());
    let relayed = maker.send(south, LOG, 20);
    wait_until("north to carry it", || south.receipt_state(&relayed) == "relayed");

    maker.run_cluster(north, a, b);
    maker.kill_with_a_tentative_delta(north, south);
    for (stream, count) in [(NOTES, 2), (NOTES, MANY), (LOG, 1), (NOTES, 1)] {
        maker.send(south, stream, count);
    }
    // By the time a test uses the fixture, that port may belong to anyone.
    south.edit_config(|text| text.replace(&format!("\"{address}\""), ""));
    south.ok(&["bundle", "export", "--for", "north", &path("south.bundle")]);
    south.ok(&["backup", &path("south.backup")]);
    pack(&federation, &folder.join(SERVERS));

    let mut fixture = Fixture { folder, reports: maker.0 };
    fixture.reports.answers = answers(&fixture.unpack(), &ids);
    fs::write(
        fixture.folder.join(REPORTS),
        serde_json::to_string_pretty(&fixture.reports).unwrap() + "\n",
    )
    .unwrap();
}
