//! Tests of the role log, the record of who holds a cluster's lease, in a real etcd of three
//! members of which some die or freeze. An append must be confirmed only if etcd has a majority,
//! and a lost answer must never pass for a conflict. The tests run only with `--ignored`, by
//! `.ci/etcd`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use data_encoding::BASE64;
use rustix::process::Signal;
use serde_json::json;
use tidepost::role_log::{Credentials, User};
use tidepost_replicator::LogTail;
use tidepost_tests::process::{Authority, Etcd, wait_for};

use crate::role_logs::{Log, assert_fails, check_the_contract, page};

fn key(name: &str) -> String {
    BASE64.encode(name.as_bytes())
}

#[test]
#[ignore = "needs etcd"]
fn etcd_keeps_the_contract() {
    let etcd = Etcd::start();
    let open = |name: &str| Log::open(&etcd.url(name), None, None);
    check_the_contract(&open, &|name| _ = etcd.call("kv/deleterange", json!({ "key": key(name) })));
    etcd.call("kv/put", json!({ "key": key("taken"), "value": key("by another program") }));
    assert_fails(open("taken").read(), "a key of its own");
}

#[test]
#[ignore = "needs etcd"]
fn the_log_outlives_one_member_and_confirms_nothing_without_two() {
    let mut etcd = Etcd::start();
    let log = Log::open(&etcd.url("north"), None, None);
    let before = log.advance(1);
    etcd.kill(0);
    let after = log.advance(1);
    assert!(after > before);

    let (tail, _) = wait_for("a read", || log.read().ok());
    etcd.kill(1);
    assert_fails(log.append(&tail, &page(after + 1, 1)), "its other members failed too");
}

#[test]
#[ignore = "needs etcd"]
fn a_frozen_member_is_passed_over_whichever_it_is() {
    let etcd = Etcd::start();
    let (log, mut position) = (Log::open(&etcd.url("north"), None, None), 0);
    for member in 0..3 {
        etcd.signal(member, Signal::STOP);
        let next = log.advance(1);
        assert!(next > std::mem::replace(&mut position, next));
        etcd.signal(member, Signal::CONT);
    }
}

/// Starts a stand-in for an etcd member. It hands one request to a real member, and hangs up once
/// that has answered and `meanwhile` has returned.
fn losing_the_answer(etcd: &Etcd, meanwhile: impl FnOnce() + Send, client: impl FnOnce(Log)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("etcd://{},{}/north", listener.local_addr().unwrap(), etcd.address(1));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut near, _) = listener.accept().unwrap();
            let mut far = TcpStream::connect(etcd.address(0)).unwrap();
            let (mut request, mut piece) = (Vec::new(), [0; 4096]);
            while !request.ends_with(b"}") {
                let length = near.read(&mut piece).unwrap();
                assert!(length > 0, "the request was cut short");
                request.extend_from_slice(&piece[..length]);
            }
            far.write_all(&request).unwrap();
            assert!(BufReader::new(far).lines().next().unwrap().unwrap().contains("200"));
            meanwhile();
        });
        client(Log::open(&url, None, None));
    });
}

#[test]
#[ignore = "needs etcd"]
fn an_append_whose_answer_is_lost_is_never_taken_for_a_conflict() {
    let etcd = Etcd::start();
    let direct = Log::open(&etcd.url("north"), None, None);
    losing_the_answer(
        &etcd,
        || (),
        |log| {
            let tail = log.append(&LogTail::default(), &page(1, 1)).unwrap().unwrap();
            assert_eq!(direct.read(), Ok((tail, page(1, 1))));
        },
    );
    // This time the page is overwritten before the retry arrives, unless the machine is so slow
    // that the retry comes first.
    let (tail, _) = direct.read().unwrap();
    losing_the_answer(
        &etcd,
        || _ = direct.advance(2),
        |log| assert_ne!(log.append(&tail, &page(2, 1)), Ok(None)),
    );
    assert_eq!(direct.read().unwrap().1, page(3, 2));
}

#[test]
#[ignore = "needs etcd"]
fn a_ca_turns_on_tls_and_only_that_ca_is_trusted() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let etcd = Etcd::start_with_tls(&ours);

    let url = etcd.url("north");
    let log = Log::open(&url, Some(&ours.pem()), None);
    let position = log.advance(1);
    assert_eq!(log.read().unwrap().1, page(position, 1));
    assert_fails(Log::open(&url, Some(&other.pem()), None).read(), "cannot be trusted");
    assert_fails(Log::open(&url, None, None).read(), "TLS");
}

#[test]
#[ignore = "needs etcd"]
fn a_tail_still_counts_after_a_compaction_and_an_election() {
    let mut etcd = Etcd::start();
    let log = Log::open(&etcd.url("north"), None, None);
    log.advance(1);
    let (stale, _) = log.read().unwrap();
    let position = log.advance(1);
    let (tail, newest) = log.read().unwrap();
    etcd.call("kv/put", json!({ "key": key("another"), "value": key("program") }));
    etcd.compact();
    etcd.kill(etcd.leader());

    assert_eq!(wait_for("a read", || log.read().ok()), (tail.clone(), newest));
    let next = page(position + 1, 2);
    assert_eq!(wait_for("a conflict", || log.append(&stale, &next).ok()), None);
    assert_ne!(log.append(&tail, &next), Ok(None));
}

#[test]
#[ignore = "needs etcd"]
fn a_user_logs_in_again_when_its_token_has_ended_and_each_refusal_names_its_remedy() {
    let authority = Authority::new("ours");
    let mut etcd = Etcd::start_for_certified_clients(&authority);
    let urls = [etcd.url("north"), etcd.url("south")];
    let open = |url: &str, (certificate, key): (String, String)| {
        let user = Some(User { name: "tide".into(), password: "secret".into() });
        let credentials = Credentials { token: None, user, certificate: Some(certificate + &key) };
        Log::open_with(url, Some(&authority.pem()), credentials)
    };
    let log = open(&urls[0], authority.certify(None));
    assert_fails(log.read(), "leave out cluster.roles_user");
    etcd.require_user("tide", "secret", "north");
    let position = log.advance(1);

    // Setting a password ends the user's tokens.
    etcd.call("auth/user/changepw", json!({ "name": "tide", "password": "secret" }));
    assert_eq!(log.read().unwrap().1, page(position, 1));

    assert_fails(open(&urls[1], authority.certify(None)).read(), "grant-permission");
    assert_fails(open(&urls[0], authority.certify(Some("tide"))).read(), "no common name");
    assert_fails(
        open(&urls[0], Authority::new("other").certify(None)).read(),
        "client certificate",
    );
}

#[test]
#[ignore = "needs etcd"]
fn a_tail_does_not_count_in_an_etcd_that_has_given_its_revision_out_again() {
    let mut etcd = Etcd::start();
    let log = Log::open(&etcd.url("north"), None, None);
    log.advance(1);
    let snapshot = etcd.save_snapshot();
    let position = log.advance(1);
    let (stale, _) = wait_for("a read", || log.read().ok());
    let revision = etcd.revision();

    etcd.restore(&snapshot);
    assert_eq!((log.advance(2), etcd.revision()), (position, revision));
    let next = page(position + 1, 1);
    assert_eq!(wait_for("a conflict", || log.append(&stale, &next).ok()), None);
}
