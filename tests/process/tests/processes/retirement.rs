//! Tests of retirement, which moves a real server's old history out of the database into archive
//! files. Readers and writers must see no difference, even if the server is killed meanwhile.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use reqwest::Method;
use serde_json::Value;
use tidepost_tests::process::{Server, wait_until};

use crate::{DRAIN, assert_agree, init, numbers, peered, stopped_pair};

const STREAM: &str = "log@north";
const FEW_RECENT: &[&str] = &["retention.keep_recent=10", "api.wait=100s"];

/// Sets its flag when it is dropped, also when a test fails, so that the threads of its scope end.
struct Ends<'a>(&'a AtomicBool);

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The records of the battery's write number `n`. Some are large enough for a segment.
fn records_of(n: u64) -> Vec<String> {
    let padding = "x".repeat(if n.is_multiple_of(23) { 30_000 } else { 10 });
    (0..=n % 7).map(|part| format!("\"{n}.{part}{padding}\"")).collect()
}

#[test]
fn kill_9_during_retirement_loses_repeats_and_moves_nothing() {
    const KILLS: usize = 36;
    let (mut north, mut south, _proxy) = stopped_pair();
    north.start(FEW_RECENT);
    south.start(FEW_RECENT);
    let (servers, is_done) = ([north, south].map(RwLock::new), AtomicBool::new(false));
    let (written, retired, cut_short) =
        (AtomicU64::new(0), [0, 0].map(AtomicU64::new), AtomicU64::new(0));
    // A server is locked for writing from before its kill until it runs again, so these find it
    // listening.
    let request = |at: usize, path: &str| servers[at].read().unwrap().request(Method::POST, path);
    let receipts = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        let _ends = Ends(&is_done);
        scope.spawn(|| {
            for n in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let body = format!("[{}]", records_of(n).join(","));
                wait_until("a write to be accepted", || {
                    let write =
                        request(1, &format!("/v1/stream/{STREAM}?create=true")).body(body.clone());
                    let write = write
                        .header("content-type", "application/json")
                        .header("idempotency-key", n);
                    let answer = write.header("prefer", "respond-async").send().ok();
                    let id = answer
                        .filter(|answer| answer.status() == 202)
                        .and_then(|answer| answer.json::<Value>().ok());
                    id.map(|receipt| receipts.lock().unwrap().push(receipt["id"].clone())).is_some()
                });
                written.store(n + 1, Ordering::Relaxed);
            }
        });
        for (at, retired) in retired.iter().enumerate() {
            let (request, is_done, cut_short) = (&request, &is_done, &cut_short);
            scope.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    match request(at, "/v1/admin/retire")
                        .send()
                        .and_then(|answer| answer.json::<Value>())
                    {
                        Ok(done) => retired
                            .fetch_add(done["records"].as_u64().unwrap_or(0), Ordering::Relaxed),
                        Err(_) => cut_short.fetch_add(1, Ordering::Relaxed),
                    };
                }
            });
        }
        let mut rng = fastrand::Rng::with_seed(7);
        for at in (0..KILLS).map(|kill| kill % 2) {
            let before = retired[at].load(Ordering::Relaxed);
            wait_until("more to be retired", || retired[at].load(Ordering::Relaxed) > before);
            std::thread::sleep(Duration::from_micros(rng.u64(..30_000)));
            let mut victim = servers[at].write().unwrap();
            victim.kill();
            victim.start(FEW_RECENT);
        }
    });
    let ([north, south], cut_short) =
        (servers.map(|server| server.into_inner().unwrap()), cut_short.into_inner());
    assert!(cut_short >= KILLS as u64 / 2, "only {cut_short} kills came during a retirement");
    assert_agree(&[&south, &north]);
    let expected: Vec<_> = (0..written.into_inner()).flat_map(records_of).collect();
    for server in [&north, &south] {
        assert!(
            server.ok(&["read", STREAM]).lines().eq(&expected),
            "{} has a record missing, repeated or moved",
            server.name
        );
        assert_eq!(server.json(&["queue", "list"]), serde_json::json!([]));
        for id in receipts.lock().unwrap().iter().step_by(16) {
            let receipt = server.get(&format!("/v1/receipts/{}", id.as_str().unwrap()));
            assert!(receipt["version"].is_u64(), "{receipt} at {}", server.name);
        }
    }
}

#[test]
fn a_retired_receipt_is_found_and_a_retired_key_is_a_duplicate_after_a_restart() {
    let (mut north, mut south, _proxy) = stopped_pair();
    let settings = [FEW_RECENT, &["retention.keep_sent=0"]].concat();
    north.start(&settings);
    south.start(&settings);
    let keyed = |server: &Server, record: &str| {
        let request = server
            .request(Method::POST, &format!("/v1/stream/{STREAM}?create=true"))
            .body(record.to_owned());
        let answer = request
            .header("content-type", "application/json")
            .header("idempotency-key", "first")
            .send()
            .unwrap();
        (
            answer.status().as_u16(),
            answer.headers().get("tidepost-receipt").map(|id| id.to_str().unwrap().to_owned()),
        )
    };
    south.wait_for_peer("link", "up");
    let id = keyed(&south, "0").1.unwrap();
    (1..50).for_each(|n| assert_eq!(south.post_json(STREAM, &n.to_string()), 204));
    for server in [&mut south, &mut north] {
        server.ok(DRAIN);
        wait_until("receipts to be retired", || {
            server.json(&["retire"])["receipts"].as_u64() > Some(0)
        });
        assert!(server.status()["recent_records"].as_u64() <= Some(10));
        server.kill();
        server.start(&settings);
    }
    south.wait_for_peer("link", "up");
    for server in [&north, &south] {
        let (before, receipt) = (batch_reads(server), server.json(&["receipt", &id]));
        assert_eq!((&receipt["state"], &receipt["version"]), (&"committed".into(), &1.into()));
        assert!(
            batch_reads(server) > before,
            "the receipt at {} was not in the archive",
            server.name
        );
    }
    for server in [&north, &south] {
        let (status, repeat) = keyed(server, "0");
        let repeat = server.json(&["receipt", &repeat.unwrap()]);
        assert_eq!(
            (status / 100, &repeat["state"], &repeat["version"]),
            (2, &"duplicate".into(), &1.into())
        );
        assert_eq!(keyed(server, "\"other\"").0, 422);
    }
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..50));
}

fn batch_reads(server: &Server) -> u64 {
    server.metric("tidepost_archive_batch_reads_total").unwrap() as u64
}

#[test]
fn a_recent_page_reads_no_archive_batch_and_an_old_one_at_most_two() {
    let mut north = init("north");
    north.start(&["retention.keep_recent=100"]);
    for batch in 0..12 {
        north
            .pipe(
                &["append", STREAM, "--create"],
                numbers(batch * 100..batch * 100 + 100).as_bytes(),
            )
            .expect(0, "");
        north.ok(&["retire"]);
    }
    north.stop();
    north.start(&["retention.keep_recent=100"]);
    assert_eq!(batch_reads(&north), 0, "a start reads no archive");
    assert_eq!(
        north.request(Method::POST, "/v1/admin/retire?dry_run=true").send().unwrap().status(),
        400
    );
    let trim = north.request(Method::POST, &format!("/v1/admin/trim?stream={STREAM}&before=2"));
    assert_eq!(trim.body(r#"{"dry_run": true}"#).send().unwrap().status(), 400);
    let page = |after: u64| {
        let (before, page) =
            (batch_reads(&north), north.get(&format!("/v1/records/{STREAM}?after={after}")));
        let data = page["records"]
            .as_array()
            .unwrap()
            .iter()
            .map(|record| record["data"].as_u64().unwrap());
        assert!(data.len() > 0 && data.clone().eq(after..after + data.len() as u64));
        batch_reads(&north) - before
    };
    assert_eq!(page(1100), 0);
    for after in [0, 350, 799] {
        assert!((1..=2).contains(&page(after)), "after {after}");
    }

    // Each of these ways to read crosses from the archive to the recent rows.
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..1200));
    let fed = north.ok(&["feed"]);
    assert!(
        fed.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["data"].as_u64().unwrap())
            .eq(0..1200)
    );
    let (north, mut south, _proxy) = peered(north, init("south"));
    south.start(&[]);
    assert_agree(&[&north, &south]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..1200));
}
