//! The `recovery` benchmark: how long a host takes to get its history back from a follower, beside
//! how long that follower took to copy it.
//!
//! The host north is backed up while it is empty, and is then filled. A new follower, south, copies
//! the history. north then loses its directory, is restored from the backup, and recovers from
//! south. The two transfers move the same bytes between the same two servers, one after the other,
//! so that a noisy machine affects them alike. At most two copies are on the disk at any time.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;
use tidepost_tests::process::{Server, random_bytes};

use crate::base::disk;
use crate::base::report::{rounded, table, verdict};

const STREAM: &str = "bench@north";
const MIB: f64 = (1 << 20) as f64;
/// The size of each record, with the line feed that ends it.
const RECORD_BYTES: usize = 1000;
/// The size of each write, which is the unit of `--megabytes`.
const DELTA_BYTES: usize = 1_000_000;
const TINY_MEGABYTES: u64 = 20;
/// A write waits this long for its commit, so that a slow disk does not cause the answer 202.
const SETTINGS: [&str; 1] = ["api.wait=60s"];
/// The time between two looks at the receiver, which is also the precision of the timing.
const POLL: Duration = Duration::from_millis(100);
/// A transfer that commits nothing for this long has failed.
const STALL: Duration = Duration::from_secs(120);
/// The target for a recovery's time, as a multiple of the copy's.
const MOST_TIMES: f64 = 2.0;
/// The target for each server's peak memory during a recovery.
const MOST_MIB: f64 = 256.0;

/// The arguments of `recovery`.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// The size of the history. The disk needs room for twice as much.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    megabytes: u64,
}

/// What it cost to move the history from one server to the other.
struct Transfer {
    seconds: f64,
    receiver: Cost,
    sender: Cost,
    /// How many different values of `bytes_back` the receiver's status showed.
    progress_steps: usize,
}

/// What a server's process has used since its start.
struct Cost {
    processor_seconds: f64,
    peak_mib: f64,
}

impl Cost {
    fn of(server: &Server) -> Self {
        Self {
            processor_seconds: server.usage().processor.as_secs_f64(),
            peak_mib: server.peak_memory() as f64 / MIB,
        }
    }
}

pub(crate) fn run(program: &Path, options: &Options, is_tiny: bool) {
    let megabytes = if is_tiny { TINY_MEGABYTES } else { options.megabytes };
    let mut north = Server::init(program, "north", &[]);
    let mut south = Server::init(program, "south", &[]);
    north.add_peer(&south, &["--read", "*"]);
    south.add_peer(&north, &[]);
    let backup = north.file("north.backup", "");
    north.ok(&["backup", &backup]);
    let written = fill(&mut north, megabytes);

    let copy = transfer(&mut north, &mut south, &written);
    std::fs::remove_dir_all(north.dir()).unwrap();
    north.ok(&["restore", &backup]);
    let recovery = transfer(&mut south, &mut north, &written);
    north.ok(&["verify"]);

    println!("{}", report(megabytes, &copy, &recovery));
}

/// Appends random records at the host, and stops it. Gives the stream's entry in `streams`.
fn fill(host: &mut Server, megabytes: u64) -> Value {
    host.start(&SETTINGS);
    for seed in 0..megabytes {
        let mut body = random_bytes(seed, DELTA_BYTES);
        for record in body.chunks_mut(RECORD_BYTES) {
            for byte in record.iter_mut() {
                *byte = if *byte == b'\n' { 0 } else { *byte };
            }
            record[RECORD_BYTES - 1] = b'\n';
        }
        let path = format!("/v1/stream/{STREAM}?create=true&split=lines");
        let request = host.request(reqwest::Method::POST, &path).body(body);
        let response = request.header("content-type", "application/octet-stream").send().unwrap();
        assert!(matches!(response.status().as_u16(), 201 | 204), "a write got {response:?}");
    }
    let written = host.stream(STREAM);
    host.stop();
    written
}

/// Starts both servers, and times the receiver from its start until it is ready and has all that
/// was `written`. Both are then stopped, so that no process's usage covers two transfers.
fn transfer(sender: &mut Server, receiver: &mut Server, written: &Value) -> Transfer {
    sender.start(&SETTINGS);
    // The receiver dials, so that no backoff is timed.
    let address = sender.address("link").to_string();
    receiver.ok(&["peer", "set", &sender.name, "--address", &address]);
    disk::settle();

    let began = Instant::now();
    receiver.start(&SETTINGS);
    let mut progress = BTreeSet::new();
    let mut version = 0;
    let mut advanced_at = began;
    loop {
        let status = receiver.status();
        progress.extend(status["recovering"]["bytes_back"].as_u64());
        let latest = receiver.version(STREAM);
        if status["state"] == "ready" && written["version"] == latest {
            break;
        }
        if latest > version {
            version = latest;
            advanced_at = Instant::now();
        }
        assert!(advanced_at.elapsed() < STALL, "the transfer has stalled: {status}");
        std::thread::sleep(POLL);
    }
    let transfer = Transfer {
        seconds: began.elapsed().as_secs_f64(),
        receiver: Cost::of(receiver),
        sender: Cost::of(sender),
        progress_steps: progress.len(),
    };
    assert_eq!(receiver.stream(STREAM)["hash"], written["hash"], "the history has changed");
    receiver.stop();
    sender.stop();
    transfer
}

fn report(megabytes: u64, copy: &Transfer, recovery: &Transfer) -> String {
    let row = |name: &str, figure: fn(&Transfer) -> f64, target: Option<(String, bool)>| {
        let figures = [figure(copy), figure(recovery), figure(recovery) / figure(copy)];
        let (target, verdict) =
            target.map_or((String::new(), ""), |(target, is_met)| (target, verdict(is_met)));
        [name.into()].into_iter().chain(figures.map(rounded)).chain([target, verdict.into()])
    };
    let time = format!("at most {MOST_TIMES} times");
    let is_in_time = recovery.seconds <= MOST_TIMES * copy.seconds;
    let memory = |cost: &Cost| Some((format!("under {MOST_MIB}"), cost.peak_mib < MOST_MIB));
    let rows = [
        row("Seconds", |it| it.seconds, Some((time, is_in_time))),
        row("CPU seconds at the receiver", |it| it.receiver.processor_seconds, None),
        row("CPU seconds at the sender", |it| it.sender.processor_seconds, None),
        row("Peak MiB at the receiver", |it| it.receiver.peak_mib, memory(&recovery.receiver)),
        row("Peak MiB at the sender", |it| it.sender.peak_mib, memory(&recovery.sender)),
    ];
    let size = format!("{} MB", rounded(megabytes as f64));
    let titles = [&size, "Copy to a new follower", "Recovery", "Ratio", "Target", ""];
    let table = table(titles, rows.map(Vec::from_iter));
    format!("{table}\nThe status showed {} steps of progress.", recovery.progress_steps)
}
