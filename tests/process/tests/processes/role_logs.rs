//! Tests of role logs: the registers with a conditional append in which a cluster records who holds
//! its lease. This file has the contract that every kind must keep, which `etcd.rs` also uses, and
//! the tests of a witness, which is a real Tidepost server that keeps such a log. A log that cannot
//! be read must never pass for an empty one.

use std::collections::BTreeSet;
use std::sync::Arc;

use reqwest::Method;
use tidepost::role_log::{self, Credentials};
use tidepost_replicator::{LogTail, Role, RoleLog, RoleLogError};
use tidepost_tests::process::{Server, wait_for, wait_until};
use tidepost_tests::proxy::Proxy;
use tidepost_wire::{Lease, RoleChange, RolePage, Tenure};
use tokio::runtime::Runtime;

use crate::{alone, init, pair};

/// A role log whose calls block.
pub(crate) struct Log(Arc<dyn RoleLog>, Runtime);

impl Log {
    pub(crate) fn open(url: &str, ca: Option<&str>, token: Option<String>) -> Self {
        Self::open_with(url, ca, Credentials { token, ..Credentials::default() })
    }

    pub(crate) fn open_with(url: &str, ca: Option<&str>, credentials: Credentials) -> Self {
        let log =
            role_log::open(&url.parse().unwrap(), ca.map(str::as_bytes), credentials).unwrap();
        Self(
            log,
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .unwrap(),
        )
    }

    pub(crate) fn read(&self) -> Result<(LogTail, RolePage), RoleLogError> {
        self.1.block_on(self.0.read())
    }

    pub(crate) fn append(
        &self,
        tail: &LogTail,
        page: &RolePage,
    ) -> Result<Option<LogTail>, RoleLogError> {
        self.1.block_on(self.0.append(tail, page))
    }

    /// Appends a page as a member would, retrying through passing errors, and returns its position.
    pub(crate) fn advance(&self, run: u64) -> u64 {
        wait_for("an append to be confirmed", || {
            let (tail, last) = self.read().ok()?;
            self.append(&tail, &page(last.position + 1, run)).ok()?.map(|_| last.position + 1)
        })
    }
}

/// A claim at this position. The run is too large for JSON that is read as floating point.
pub(crate) fn page(position: u64, run: u64) -> RolePage {
    let tenure = Tenure { epoch: position, run: u64::MAX - run };
    let lease = Lease { holder: "one".parse().unwrap(), tenure, millis: 1000 };
    let role = Role::fold("north".parse().unwrap(), []).advanced_to(position - 1);
    role.amended([RoleChange::Lease(Some(lease))]).page()
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(result: Result<T, RoleLogError>, words: &str) {
    let RoleLogError(error) = result.unwrap_err();
    assert!(error.contains(words), "wanted {words:?}, got: {error}");
}

/// `open` gives a new client of the log that has this name, and `wipe` takes a log away.
pub(crate) fn check_the_contract(open: &(dyn Fn(&str) -> Log + Sync), wipe: &dyn Fn(&str)) {
    appends_only_at_the_tail(&open("a"), &open("a"));
    assert_eq!(open("a/b").read(), Ok(Default::default()), "logs are apart");
    racers_never_share_a_position(open);
    a_wiped_log_is_empty_and_is_written_anew(&open("wiped"), || wipe("wiped"));
}

/// Requires that an append at an old tail is never confirmed. On a slow machine its result may be
/// unknown.
#[track_caller]
fn assert_conflicts(log: &Log, tail: &LogTail) {
    assert_eq!(wait_for("a verdict", || log.append(tail, &page(99, 99)).ok()), None);
}

fn appends_only_at_the_tail(one: &Log, other: &Log) {
    let empty = LogTail::default();
    assert_eq!(one.read(), Ok((empty.clone(), RolePage::default())));
    let first = one.append(&empty, &page(1, 1)).unwrap().unwrap();
    assert_conflicts(other, &empty);
    assert_eq!(other.read(), Ok((first.clone(), page(1, 1))));

    let second = other.append(&first, &page(2, 2)).unwrap().unwrap();
    assert_conflicts(one, &first);
    let third = other.append(&second, &page(3, 2)).unwrap().unwrap();
    assert_eq!(one.read(), Ok((third, page(3, 2))));
}

fn racers_never_share_a_position(open: &(dyn Fn(&str) -> Log + Sync)) {
    let race = |run| {
        let log = open("race");
        let won = (0..10).map(|_| log.advance(run)).inspect(|position| {
            assert!(
                wait_for("a read", || log.read().ok()).1.position >= *position,
                "a read was stale"
            );
        });
        won.collect::<Vec<_>>()
    };
    let won = std::thread::scope(|scope| {
        [1, 2, 3, 4]
            .map(|run| scope.spawn(move || race(run)))
            .map(|racer| racer.join().unwrap())
            .concat()
    });
    assert_eq!(won.iter().collect::<BTreeSet<_>>().len(), 40, "{won:?}");
}

fn a_wiped_log_is_empty_and_is_written_anew(log: &Log, wipe: impl Fn()) {
    log.advance(1);
    let (old, _) = log.read().unwrap();
    wipe();
    assert_conflicts(log, &old);
    assert_eq!(log.read(), Ok(Default::default()));
    let new = log.append(&LogTail::default(), &page(7, 1)).unwrap().unwrap();
    assert_conflicts(log, &old);
    assert_eq!(log.read(), Ok((new, page(7, 1))));
}

fn at(witness: &Server, stream: &str, token: String) -> Log {
    Log::open(&format!("http://{}/v1/stream/{stream}", witness.address("api")), None, Some(token))
}

fn token(witness: &Server, name: &str, grants: &[&str]) -> String {
    witness.ok(&[&["token", "add", name], grants].concat())
}

#[test]
fn a_witness_keeps_the_contract() {
    let witness = alone();
    let token = token(&witness, "cluster", &["--read", "*", "--append", "*"]);
    check_the_contract(&|name| at(&witness, name, token.clone()), &|name| {
        drop(witness.ok(&["delete", name]))
    });
}

#[test]
fn a_witness_that_restarts_keeps_its_log_and_one_that_lost_its_data_is_empty() {
    let mut witness = alone();
    let log = at(&witness, "log", witness.token());
    let tail = log.append(&LogTail::default(), &page(1, 1)).unwrap().unwrap();
    witness.kill();
    witness.start(&[]);
    assert_eq!(at(&witness, "log", witness.token()).read(), Ok((tail.clone(), page(1, 1))));

    let blank = alone();
    let log = at(&blank, "log", blank.token());
    assert_eq!((log.read(), log.append(&tail, &page(2, 1))), (Ok(Default::default()), Ok(None)));
    assert_eq!(log.advance(1), 1);
    assert_conflicts(&log, &tail);
}

#[test]
fn a_witness_serves_only_a_stream_that_it_hosts() {
    let (north, south, _proxy) = pair();
    at(&north, "log@north", north.token()).advance(1);
    wait_until("the copy", || south.version("log@north") == 1);
    let (tail, _) = at(&north, "log", north.token()).read().unwrap();

    let copy = at(&south, "log@north", south.token());
    assert_fails(copy.read(), "is not hosted here");
    assert_fails(copy.append(&tail, &page(2, 1)), "is not hosted here");
    assert_fails(at(&south, "log@nowhere", south.token()).read(), "is not hosted here");
    assert_eq!(south.json(&["queue", "list"]), serde_json::json!([]));
    assert_eq!(north.version("log"), 1);
}

#[test]
fn an_append_that_a_witness_has_not_decided_is_no_conflict() {
    let mut witness = init("north");
    witness.start(&["api.wait=100ms"]);
    let log = at(&witness, "log", witness.token());
    log.advance(1);
    let (tail, last) = log.read().unwrap();
    witness.ok(&["queue", "pause"]);
    let next = page(last.position + 1, 2);
    assert_fails(log.append(&tail, &next), "has not decided");
    witness.ok(&["queue", "resume"]);
    assert!(log.append(&tail, &next).unwrap().is_some() && log.read().unwrap().1 == next);
}

#[test]
fn a_witness_that_cannot_be_used_says_why_and_never_passes_for_empty() {
    let witness = alone();
    assert_fails(at(&witness, "log", "wrong".into()).read(), "TIDEPOST_ROLES_TOKEN");
    let reader = at(&witness, "log", token(&witness, "reader", &["--read", "*"]));
    assert_fails(reader.append(&LogTail::default(), &page(1, 1)), "--append");
    witness.ok(&["append", "notes", "--create", "1"]);
    assert_fails(at(&witness, "notes", witness.token()).read(), "a stream of its own");
    witness.ok(&["append", "later", "--create", r#"{"format": 2, "position": "far"}"#]);
    assert_fails(at(&witness, "later", witness.token()).read(), "run a newer release");

    let elsewhere = |url: String| Log::open(&url, None, Some(witness.token())).read();
    assert_fails(
        elsewhere(format!("http://{}/v1/stream/log", witness.address("metrics"))),
        "api.listen",
    );
    assert_fails(
        elsewhere(format!("http://{}/prefix/v1/stream/log", witness.address("api"))),
        "no such route",
    );
    assert_fails(
        elsewhere(format!("http://{}/v1/stream/log", Proxy::start(|| None).address())),
        "did not answer",
    );

    let log = at(&witness, "log", witness.token());
    log.advance(1);
    witness.ok(&["trim", "log", "--before", "2"]);
    assert_fails(log.read(), "no longer has the newest page");
}

#[test]
fn a_stream_that_was_created_for_it_is_an_empty_log() {
    let witness = alone();
    witness.ok(&["create", "log"]);
    assert_eq!(at(&witness, "log", witness.token()).advance(1), 1);
}

#[test]
fn a_witness_is_trimmed_as_it_grows_over_few_connections() {
    let witness = alone();
    let api = witness.address("api");
    let proxy = Proxy::start(move || Some(api));
    let log = Log::open(
        &format!("http://{}/v1/stream/log", proxy.address()),
        None,
        Some(witness.token()),
    );
    (0..520).for_each(|_| _ = log.advance(1));
    wait_until("the trim", || witness.get("/v1/records/log?limit=0")["floor"] == 256);
    assert_eq!(log.read().unwrap().1, page(520, 1));
    assert!(proxy.connections() < 100, "{} connections", proxy.connections());
}

#[test]
fn a_witness_keeps_no_old_page_or_its_receipt_even_for_a_token_that_may_not_trim() {
    let witness = alone();
    let token = witness.ok(&["token", "add", "cluster", "--read", "*", "--append", "*"]);
    let token = token.trim().to_owned();
    let floor =
        |stream: &str| witness.get(&format!("/v1/records/{stream}?limit=0"))["floor"].clone();

    // The second record of this log is an application's, so the trim stops before it.
    let mixed = at(&witness, "mixed", token.clone());
    mixed.advance(1);
    let pages = serde_json::to_string(&[page(2, 1)]).unwrap();
    assert_eq!([witness.post_json("mixed", "[{}]"), witness.post_json("mixed", &pages)], [204; 2]);
    let log = at(&witness, "log", token);
    for _ in 0..512 {
        mixed.advance(1);
        log.advance(1);
    }
    wait_until("the trims", || floor("log") == 256 && floor("mixed") == 1);

    let id = witness.get("/v1/records/log?limit=1")["records"][0]["id"].clone();
    let receipt = format!("/v1/receipts/{}", id.as_str().unwrap());
    witness.ok(&["retire"]);
    assert_eq!(witness.request(Method::GET, &receipt).send().unwrap().status(), 404);
}

#[test]
fn a_witness_is_reached_over_tls_with_its_own_authority() {
    let mut witness = init("north");
    let [made, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let (cert, key) = (
        witness.file("api.pem", made.cert.pem()),
        witness.file("api.key", made.signing_key.serialize_pem()),
    );
    witness.launch(&[&format!("api.cert={cert}"), &format!("api.key={key}")]);
    let url = format!("https://{}/v1/stream/log", witness.address("api"));
    assert_eq!(Log::open(&url, Some(&made.cert.pem()), Some(witness.token())).advance(1), 1);
    assert_fails(
        Log::open(&url, Some(&other.cert.pem()), Some(witness.token())).read(),
        "cannot be trusted",
    );

    let refusal = |url: &str, ca: &str| {
        role_log::open(&url.parse().unwrap(), Some(ca.as_bytes()), Credentials::default())
            .err()
            .unwrap()
    };
    assert!(refusal(&url, "no PEM").to_string().contains("give it as PEM"));
    assert!(
        refusal(&url.replace("https", "http"), &made.cert.pem())
            .to_string()
            .contains("write https://")
    );
}

#[test]
fn any_request_can_insist_on_the_host() {
    let north = alone();
    let put = |stream: &str| {
        let request = north
            .request(Method::PUT, &format!("/v1/stream/{stream}"))
            .header("tidepost-at-host", "true");
        request.send().unwrap().status().as_u16()
    };
    assert_eq!((put("a@north"), put("a@south")), (201, 421));
}
