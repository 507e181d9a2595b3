//! Two real servers over TLS on loopback, written to through the HTTP API. The clock stops when the
//! last record is committed at the follower, and every record is then read back there and compared.
//!
//! Disks and machines differ, so each figure stands beside a bare loop, run in the same round, that
//! writes and syncs the same requests once, to one file.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use bytes::Bytes;
use reqwest::Method;
use serde_json::value::RawValue;
use tidepost_tests::process::{Server, wait_until};

use crate::{median, noise};

const STREAM: &str = "bench@north";
/// A record is `"NUMBER noise"`, with a number of this many digits.
const DIGITS: usize = 9;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Run only the cases whose name holds this text
    #[arg(long, default_value = "")]
    only: String,
}

struct Case {
    name: &'static str,
    at_remote: bool,
    record_bytes: usize,
    per_request: usize,
    requests: usize,
    writers: usize,
}

const CASES: [Case; 5] = [
    Case {
        name: "256 B in batches",
        at_remote: false,
        record_bytes: 256,
        per_request: 1000,
        requests: 1500,
        writers: 16,
    },
    Case {
        name: "256 B in batches, at the remote",
        at_remote: true,
        record_bytes: 256,
        per_request: 1000,
        requests: 1000,
        writers: 16,
    },
    Case {
        name: "4 KiB in batches",
        at_remote: false,
        record_bytes: 4096,
        per_request: 64,
        requests: 1500,
        writers: 16,
    },
    Case {
        name: "one a request, 256 writers",
        at_remote: false,
        record_bytes: 256,
        per_request: 1,
        requests: 60_000,
        writers: 256,
    },
    Case { name: "one at a time", at_remote: false, record_bytes: 256, per_request: 1, requests: 2000, writers: 1 },
];

pub(crate) fn run(program: &Path, options: &Options) {
    println!("| Work | Records a second | MB a second | Against write and sync alone |\n|---|---|---|---|");
    for case in CASES.iter().filter(|case| case.name.contains(&options.only)) {
        let bodies = case.bodies();
        let rounds: Vec<_> =
            (0..options.rounds).map(|_| (case.replicate(program, &bodies), bare_loop(&bodies))).collect();
        let rate = (case.requests * case.per_request) as f64 / median(rounds.iter().map(|(ours, _)| *ours).collect());
        let ratio = median(rounds.iter().map(|(ours, bare)| bare * case.requests as f64 / ours).collect());
        println!("| {} | {rate:.0} | {:.1} | {ratio:.2} |", case.name, rate * case.record_bytes as f64 / 1e6);
    }
}

/// The seconds that it takes to write and sync one request.
fn bare_loop(bodies: &[Bytes]) -> f64 {
    let (mut file, bodies, began) = (tempfile::tempfile().unwrap(), &bodies[..bodies.len().min(2000)], Instant::now());
    bodies.iter().for_each(|body| file.write_all(body).and_then(|()| file.sync_data()).unwrap());
    began.elapsed().as_secs_f64() / bodies.len() as f64
}

impl Case {
    fn bodies(&self) -> Vec<Bytes> {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut record = |number| format!("\"{number:0DIGITS$}{}\"", noise(&mut rng, self.record_bytes - DIGITS - 2));
        let mut body = |first| (first..first + self.per_request).map(&mut record).collect::<Vec<_>>().join(",");
        (0..self.requests).map(|request| format!("[{}]", body(request * self.per_request)).into()).collect()
    }

    /// Gives the seconds that it took.
    fn replicate(&self, program: &Path, bodies: &[Bytes]) -> f64 {
        let (mut north, mut south) = (Server::init(program, "north", &[]), Server::init(program, "south", &[]));
        north.add_peer(&south, &["--read", "*", "--append", "*"]);
        north.start(&["api.wait=60s"]);
        south.add_peer(&north, &["--address", &north.address("link").to_string()]);
        south.start(&["api.wait=60s"]);
        south.ok(&["create", STREAM]);

        let began = Instant::now();
        self.write(if self.at_remote { &south } else { &north }, bodies);
        wait_until("the follower", || south.version(STREAM) == (self.requests * self.per_request) as u64);
        let took = began.elapsed().as_secs_f64();
        self.check(&south, bodies);
        took
    }

    /// Each writer waits for the commit of one request before it sends its next.
    fn write(&self, server: &Server, bodies: &[Bytes]) {
        let (url, token) = (format!("http://{}/v1/stream/{STREAM}", server.address("api")), server.token());
        let (client, next) =
            (reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap(), AtomicUsize::new(0));
        let template = client.post(url).bearer_auth(token).header("content-type", "application/json");
        let writers = (0..self.writers).map(|_| async {
            while let Some(body) = bodies.get(next.fetch_add(1, Ordering::Relaxed)) {
                assert_eq!(template.try_clone().unwrap().body(body.clone()).send().await.unwrap().status(), 204);
            }
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(futures_util::future::join_all(writers));
    }

    /// Every request is there once and whole. Writers race, so requests may be in any order.
    fn check(&self, follower: &Server, bodies: &[Bytes]) {
        let (mut seen, mut offset) = (vec![false; self.requests], "-1".to_owned());
        while seen.contains(&false) {
            let response =
                follower.request(Method::GET, &format!("/v1/stream/{STREAM}?offset={offset}")).send().unwrap();
            offset = response.headers()["stream-next-offset"].to_str().unwrap().into();
            let text = response.text().unwrap();
            let records: Vec<_> =
                serde_json::from_str::<Vec<&RawValue>>(&text).unwrap().iter().map(|record| record.get()).collect();
            assert!(!records.is_empty(), "records are missing");
            for records in records.chunks(self.per_request) {
                let request = records[0][1..=DIGITS].parse::<usize>().unwrap() / self.per_request;
                assert!(format!("[{}]", records.join(",")) == bodies[request], "a request came back changed");
                assert!(!std::mem::replace(&mut seen[request], true), "a request came back twice");
            }
        }
    }
}
