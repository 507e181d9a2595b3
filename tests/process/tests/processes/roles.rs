//! Tests with real processes of roles for applications, which are leases that one worker holds at a
//! time: `role run`, `role show` and `/v1/roles`. Two workers' commands must never run at once.

use std::fs;
use std::process::Command;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidepost_tests::process::{Ran, Running, Server, wait_until};

use crate::http::expect;
use crate::{alone, init, pair};

/// A lease that is long enough to be renewed on a busy machine, and short enough to wait for.
const SHORT: &str = "3s";
/// A lease that no test outlasts, so a role that passes on must have been released.
const LONG: &str = "1h";

/// A worker's script. It writes its epoch to a file again and again, from a child process, until it
/// is ended.
const NOTING: &str =
    r#"echo $TIDEPOST_EPOCH; (while echo $TIDEPOST_EPOCH >> "$NOTES"; do sleep 0.02; done); true"#;
const DEAF: &str = "trap '' TERM; ";

/// A server, and the file in which its workers note their epochs.
struct Site {
    server: Server,
    notes: String,
}

impl Site {
    fn new() -> Self {
        let server = alone();
        Self { notes: server.file("notes", ""), server }
    }

    fn command(&self, member: &str, lease: &str, script: &str) -> Command {
        let mut command = self.server.command(&[
            "role", "run", "job", "--member", member, "--lease", lease, "--", "sh", "-c", script,
        ]);
        command.env("NOTES", &self.notes);
        command
    }

    /// A worker that holds the role, and its epoch.
    fn holder(&self, member: &str, lease: &str, script: &str) -> (Running, u64) {
        let worker = Running::start(self.command(member, lease, script));
        let epoch = self.started(&worker);
        (worker, epoch)
    }

    fn standby(&self, member: &str, lease: &str) -> Running {
        let worker = Running::start(self.command(member, lease, NOTING));
        worker.wait_for_message("stands by for job");
        worker
    }

    /// Waits until the worker's next command has been at work for a while, and gives its epoch.
    #[track_caller]
    fn started(&self, worker: &Running) -> u64 {
        let epoch = worker.line().parse().unwrap();
        wait_until("some notes", || {
            self.epochs().iter().filter(|noted| **noted == epoch).count() >= 10
        });
        assert!(self.epochs().is_sorted(), "two commands ran at once: {:?}", self.epochs());
        epoch
    }

    fn epochs(&self) -> Vec<u64> {
        fs::read_to_string(&self.notes).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    fn role(&self) -> Value {
        self.server.json(&["role", "show", "job"])
    }
}

fn heartbeat(server: &Server, member: &str, query: &str, status: u16) -> Value {
    expect(server.request(Method::PUT, &format!("/v1/roles/job/members/{member}?{query}")), status)
        .json()
        .unwrap()
}

#[test]
fn one_worker_runs_at_a_time_and_one_that_is_terminated_releases_the_role() {
    let site = Site::new();
    let (a, first) = site.holder("a", LONG, NOTING);
    let (b, c) = (site.standby("b", LONG), site.standby("c", LONG));
    let role = site.role();
    assert_eq!(
        (&role["holder"], &role["epoch"], &role["lease_ms"]),
        (&json!("a"), &json!(first), &json!(3_600_000))
    );
    assert_eq!(
        role["members"],
        json!([{"name": "a", "rank": 0}, {"name": "b", "rank": 0}, {"name": "c", "rank": 1}])
    );
    let shown = site.server.ok(&["role", "show", "job"]);
    assert!(
        shown.starts_with("a holds job in epoch 1, on a lease of 1h")
            && shown.contains("c       standby  1"),
        "{shown}"
    );

    c.signal(Signal::INT);
    assert_eq!(c.finish().expect(0, "").text(), "");
    a.signal(Signal::TERM);
    a.finish().expect(143, "a holds job, in epoch 1");
    assert!(site.started(&b) > first);
    assert_eq!(site.role()["members"], json!([{"name": "b", "rank": 0}]));
}

#[test]
fn the_command_of_a_worker_that_is_killed_ends_before_another_starts() {
    let site = Site::new();
    let (a, first) = site.holder("a", SHORT, &[DEAF, NOTING].concat());
    let b = site.standby("b", SHORT);
    a.signal(Signal::KILL);
    assert!(site.started(&b) > first);
    assert_eq!(site.role()["members"], json!([{"name": "b", "rank": 0}]));
}

#[test]
#[cfg(target_os = "linux")]
fn the_guard_of_a_worker_that_is_killed_goes_with_the_command() {
    let site = Site::new();
    let worker =
        Running::start(site.command("a", LONG, "cut -d ' ' -f 5 /proc/self/stat; exec sleep 1000"));
    let guard = format!("/proc/{}/cmdline", worker.line());
    assert_eq!(fs::read_to_string(&guard).unwrap(), "tidepost\0role\0guard\0");
    worker.signal(Signal::KILL);
    wait_until("the guard to end", || fs::read(&guard).unwrap_or_default().is_empty());
}

#[test]
fn a_frozen_worker_loses_the_role_and_stands_by_again_when_it_wakes() {
    let site = Site::new();
    let (a, first) = site.holder("a", SHORT, &[DEAF, NOTING].concat());
    let b = site.standby("b", LONG);
    a.signal(Signal::STOP);
    let second = site.started(&b);
    a.signal(Signal::CONT);
    a.wait_for_message("a has lost job");
    a.wait_for_message("a stands by for job, which b holds");
    b.signal(Signal::TERM);
    assert!(first < second && second < site.started(&a));
}

#[test]
fn two_processes_of_one_name_take_turns() {
    let site = Site::new();
    let (one, first) = site.holder("a", LONG, NOTING);
    let (other, third) = (site.standby("a", LONG), site.standby("a", LONG));
    third.signal(Signal::TERM);
    third.finish().expect(0, "");
    assert_eq!(site.role()["epoch"], first);
    one.signal(Signal::TERM);
    assert!(site.started(&other) > first);
}

#[test]
fn a_command_that_exits_releases_the_role_and_gives_its_status() {
    let site = Site::new();
    let run = |script| Ran::of(site.command("a", LONG, script).spawn().unwrap());
    assert_eq!(
        run("echo $TIDEPOST_ROLE $TIDEPOST_MEMBER $TIDEPOST_EPOCH").expect(0, "").text(),
        "job a 1\n"
    );
    assert_eq!(run("echo $TIDEPOST_EPOCH; exit 7").expect(7, "").text(), "3\n");
    run("kill -9 $$").expect(137, "");
    // The command's output ends only once the process that it left behind has ended.
    run("sleep 1000 & exit 0").expect(0, "");
    let piped = site.server.pipe(&["role", "run", "job", "--member", "a", "--", "cat"], b"input");
    assert_eq!(piped.expect(0, "").text(), "input");

    site.server
        .run(&["role", "run", "job", "--member", "a", "--", "/missing"])
        .expect(1, "could not start /missing");
    assert_eq!((&site.role()["holder"], &site.role()["members"]), (&Value::Null, &json!([])));
}

#[test]
fn all_of_a_command_gets_time_to_finish_and_one_that_will_not_is_killed() {
    let site = Site::new();
    let tidy = r#"sh -c 'trap "sleep 0.3; echo tidied; exit" TERM; echo ready; while sleep 0.02; [ 1 ]; do :; done'; true"#;
    let worker = Running::start(site.command("a", LONG, tidy));
    assert_eq!(worker.line(), "ready");
    worker.signal(Signal::TERM);
    assert_eq!(worker.finish().expect(143, "").text(), "tidied\n");

    let (worker, _) = site.holder("a", SHORT, &[DEAF, NOTING].concat());
    worker.signal(Signal::TERM);
    worker.finish().expect(137, "");
}

#[test]
#[cfg(target_os = "linux")]
fn a_command_that_makes_a_group_of_its_own_is_ended_with_all_of_that() {
    let site = Site::new();
    for signal in [Signal::TERM, Signal::KILL] {
        let worker = Running::start(site.command(
            "a",
            SHORT,
            "exec timeout 1000 sh -c 'echo $$; exec sleep 1000'",
        ));
        let job = format!("/proc/{}/cmdline", worker.line());
        worker.wait_for_message("a holds job");
        worker.signal(signal);
        wait_until("the job to end", || fs::read(&job).unwrap_or_default().is_empty());
    }
}

#[test]
fn a_holder_that_cannot_reach_the_server_stops_its_command_and_starts_it_in_a_later_epoch() {
    let mut site = Site::new();
    let (a, first) = site.holder("a", SHORT, NOTING);
    site.server.kill();
    a.wait_for_message("a has lost job");
    assert_eq!(
        (&site.role()["holder"], &site.role()["expires_in_ms"]),
        (&json!("a"), &Value::Null)
    );
    site.server.start(&[]);
    assert!(site.started(&a) > first);
}

#[test]
fn a_lease_and_its_epoch_outlast_a_restart_of_the_server() {
    let mut north = alone();
    assert_eq!(heartbeat(&north, "a", "run=1&lease=1h", 200)["next_in_ms"], 900_000);
    north.kill();
    north.start(&[]);
    assert_eq!(heartbeat(&north, "b", "run=2", 200)["holds"], false);
    let renewed = heartbeat(&north, "a", "run=1&lease=1h", 200);
    assert_eq!((&renewed["holds"], &renewed["epoch"]), (&json!(true), &json!(1)));
}

#[test]
fn a_paused_server_grants_nothing_and_queues_one_page() {
    let north = alone();
    heartbeat(&north, "a", "run=1", 200);
    north.ok(&["queue", "pause"]);
    (0..3).for_each(|_| drop(heartbeat(&north, "a", "run=1", 503)));
    assert_eq!(north.json(&["queue", "list"]).as_array().unwrap().len(), 1);
    north.ok(&["queue", "resume"]);
    wait_until("the page", || north.version("roles/job") == 2);
    assert_eq!(heartbeat(&north, "a", "run=1", 200)["epoch"], 1);
}

#[test]
fn the_stream_of_a_role_stays_short_and_its_loss_frees_nothing() {
    let mut north = alone();
    (0..520).for_each(|_| drop(heartbeat(&north, "a", "run=1&lease=1h", 200)));
    wait_until("the trim", || north.get("/v1/records/roles/job?limit=0")["floor"] == 256);

    expect(north.request(Method::DELETE, "/v1/roles/job/members/a?run=1"), 200);
    north.ok(&["trim", "roles/job", "--before", "522"]);
    north.stop();
    north.start(&[]);
    assert_eq!(heartbeat(&north, "a", "run=2&lease=1h", 200)["epoch"], 522);
    north.ok(&["delete", "roles/job"]);
    let role = heartbeat(&north, "b", "run=3", 200);
    assert_eq!((&role["holds"], &role["epoch"]), (&json!(false), &json!(522)));
}

#[test]
fn a_token_needs_its_grants_on_the_stream_of_the_role() {
    let north = alone();
    let token = |name, flag| north.ok(&["token", "add", name, flag, "roles/job"]);
    let (reader, worker) = (token("reader", "--read"), token("worker", "--append"));
    let run = |token: &str, arguments: &[&str]| {
        let mut command = north.command(
            &[&["--url", &format!("http://{}", north.address("api"))], arguments].concat(),
        );
        Ran::of(command.env("TIDEPOST_TOKEN", token).spawn().unwrap())
    };
    run(&worker, &["role", "run", "job", "--member", "a", "--", "true"]).expect(0, "a holds job");
    run(&worker, &["role", "run", "other", "--member", "a", "--", "true"])
        .expect(1, "--append for roles/other@north");
    run(&reader, &["role", "run", "job", "--member", "a", "--", "true"])
        .expect(1, "--append for roles/job@north");
    assert_eq!(
        run(&reader, &["role", "show", "job"]).expect(0, "no members").text(),
        "nobody holds job\n"
    );
    run(&worker, &["role", "show", "job"]).expect(1, "--read");

    let mut open = Server::init(&crate::program(), "open", &["--no-auth"]);
    open.start(&[]);
    expect(open.anonymous(Method::GET, "api", "/v1/roles/job"), 401);
}

#[test]
fn bad_input_is_told_what_to_change() {
    let north = alone();
    let run = |arguments: &[&str]| north.run(&[&["role", "run"], arguments].concat());
    run(&["job", "--member", "a", "--lease", "999ms", "--", "true"]).expect(2, "from 1s to 24h");
    run(&["a/b", "--member", "a", "--", "true"]).expect(2, "role name");
    run(&["job", "--member", "a b", "--", "true"]).expect(2, "member name");
    run(&["job", "--member", "a"]).expect(2, "COMMAND");
    run(&[&"r".repeat(250), "--member", "a", "--", "true"]).expect(1, "at most 249");
    north.run(&["role", "guard"]).expect(2, "only `tidepost role run`");
    let nowhere = init("south");
    fs::remove_dir_all(nowhere.dir()).unwrap();
    nowhere.run(&["role", "run", "job", "--member", "a", "--", "true"]).expect(1, "tidepost init");

    let long = format!("run={}", "x".repeat(129));
    for query in ["", "run=", &long, "run=1&lease=25h", "run=1&lease=soon", "run=1&leas=1s"] {
        heartbeat(&north, "a", query, 400);
    }
    heartbeat(&north, "%1b", "run=1", 400);
    assert_eq!(north.json(&["streams"]), json!([]));

    (0..64).for_each(|n| drop(heartbeat(&north, &format!("m{n}"), "run=1&lease=1h", 200)));
    assert!(
        heartbeat(&north, "late", "run=1", 409)["detail"].as_str().unwrap().contains("64 members")
    );
    north.ok(&["append", "roles/taken", "--create", "1"]);
    north.run(&["role", "show", "taken"]).expect(1, "holds something else");
}

#[test]
fn heartbeats_leave_no_receipts_and_a_follower_trims_its_copy_of_them_and_of_nothing_else() {
    let (north, south, _proxy) = pair();
    (0..520).for_each(|_| drop(heartbeat(&north, "a", "run=1&lease=1h", 200)));
    let records = serde_json::to_string(&vec![json!({}); 600]).unwrap();
    north.ok(&["create", "roles/staff"]);
    assert_eq!(north.post_json("roles/staff", &records), 204);
    let page =
        |server: &Server, stream: &str| server.get(&format!("/v1/records/{stream}@north?limit=1"));
    wait_until("the copies", || {
        let copies = south.json(&["streams"]).to_string();
        copies.contains("roles/staff") && south.version("roles/staff@north") == 600
    });

    south.ok(&["retire"]);
    assert_eq!(
        ["roles/job", "roles/staff"].map(|stream| page(&south, stream)["floor"].clone()),
        [264, 0]
    );
    north.ok(&["retire"]);
    for (stream, status) in [("roles/job", 404), ("roles/staff", 200)] {
        let id = page(&north, stream)["records"][0]["id"].clone();
        let receipt = format!("/v1/receipts/{}", id.as_str().unwrap());
        expect(north.request(Method::GET, &receipt), status);
    }
}
