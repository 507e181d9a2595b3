//! Tests of the role log, the record of who holds a cluster's lease, in a real etcd of three
//! members of which some die or freeze. An append must be confirmed only if etcd has a majority,
//! and a lost answer must never pass for a conflict. The tests run only with `--ignored`, by
//! `.ci/etcd`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use data_encoding::BASE64;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::blocking::Client;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidepost_replicator::LogTail;
use tidepost_tests::process::{Etcd, wait_for};

use crate::role_logs::{Log, assert_fails, check_the_contract, page};

fn call(etcd: &Etcd, call: &str, body: Value) {
    let http = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    http.post(format!("http://{}/v3/kv/{call}", etcd.address(0)))
        .json(&body)
        .send()
        .unwrap()
        .error_for_status()
        .unwrap();
}

fn key(name: &str) -> String {
    BASE64.encode(name.as_bytes())
}

#[test]
#[ignore = "needs etcd"]
fn etcd_keeps_the_contract() {
    let etcd = Etcd::start();
    let open = |name: &str| Log::open(&etcd.url(name), None, None);
    check_the_contract(&open, &|name| call(&etcd, "deleterange", json!({ "key": key(name) })));
    call(&etcd, "put", json!({ "key": key("taken"), "value": key("by another program") }));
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
    let authority = |name: &str| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    };
    let (ours, other, key) = (authority("ours"), authority("other"), KeyPair::generate().unwrap());
    let certificate =
        CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &ours).unwrap();
    let etcd = Etcd::start_with_tls(&ours.pem(), &certificate.pem(), &key.serialize_pem());

    let url = etcd.url("north");
    let log = Log::open(&url, Some(&ours.pem()), None);
    let position = log.advance(1);
    assert_eq!(log.read().unwrap().1, page(position, 1));
    assert_fails(Log::open(&url, Some(&other.pem()), None).read(), "cannot be trusted");
    assert_fails(Log::open(&url, None, None).read(), "TLS");
}
