//! The `queues` benchmark: how long an operator's commands take when a server has a million deltas
//! (writes) queued for an absent peer, and a tenth of that.
//!
//! South queues the deltas for north, the host of their streams, which accepts or rejects each.
//! South keeps a rejected delta as a *dead letter*, which an operator can drop or requeue. The
//! backlog is written straight into the stopped server's data. The commands are the real ones, so
//! each time includes the start of a process. Each must exit with the expected status, and in the
//! end north must hold as many records as were not dropped.

use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use reqwest::Method;
use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Ran, Server};

/// The name and the seconds of each step, in the order of the table.
type Times = Vec<(&'static str, f64)>;

/// Runs `work`, and adds its duration to `times` under the name `what`.
fn time(times: &mut Times, what: &'static str, work: impl FnOnce()) {
    let began = Instant::now();
    work();
    times.push((what, began.elapsed().as_secs_f64()));
}

/// Times the command `line`, which must exit with `code`.
fn command(times: &mut Times, server: &Server, line: &'static str, code: i32) {
    let arguments: Vec<_> = line.split(' ').collect();
    time(times, line, || {
        drop(
            Ran::of(server.command(&arguments).stdout(Stdio::null()).spawn().unwrap())
                .expect(code, ""),
        )
    });
}

/// Fetches the server's metrics, as Prometheus would.
fn scrape(server: &Server) {
    server.anonymous(Method::GET, "metrics", "/metrics").send().unwrap().text().unwrap();
}

/// Times each command on a backlog of `deltas`, and also returns south's peak memory in bytes.
///
/// Each delta is signed and stored as a batch of its own, which makes the most database rows. The
/// streams do not exist at first, so the host rejects every delta, and the later commands work on
/// dead letters.
fn round(program: &Path, deltas: u64) -> (Times, u64) {
    let mut north = Server::init(program, "north", &[]);
    let mut south = Server::init(program, "south", &[]);
    let proxy = north.proxy();
    let mut times = Times::new();
    north.add_peer(&south, &["--append", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    Backlog { deltas, in_batch: 1, streams: 10, create: false, ..Backlog::default() }
        .queue(&south, "north");
    time(&mut times, "status, stopped", || drop(south.ok(&["status"])));
    time(&mut times, "start, until /healthz", || {
        south.launch(&[]);
        south.anonymous(Method::GET, "metrics", "/healthz").send().unwrap();
    });
    time(&mut times, "then until ready", || drop(south.status()));
    time(&mut times, "a scrape", || scrape(&south));
    for line in [
        "status",
        "queue list --limit 20",
        "queue list --dead",
        "queue shape",
        "queue list",
        "queue drop --all --stream s0",
    ] {
        command(&mut times, &south, line, 0);
    }
    north.start(&[]);
    // The exit status is 3, because the drain produces dead letters.
    command(&mut times, &south, "queue drain", 3);
    for n in 1..10 {
        north.ok(&["create", &format!("s{n}")]);
    }
    command(&mut times, &south, "queue drop --all --dead --stream s1", 0);
    command(&mut times, &south, "queue requeue --all", 0);
    south.ok(&["queue", "drain"]);
    // The deltas of two of the ten streams, s0 and s1, were dropped.
    assert_eq!((1..10).map(|n| north.version(&format!("s{n}"))).sum::<u64>(), deltas / 10 * 8);
    (times, south.peak_memory())
}

/// Times scrapes of the metrics at a server that hosts this many streams.
fn with_streams(program: &Path, streams: u64) -> Times {
    let mut north = Server::init(program, "north", &[]);
    let south = Server::init(program, "south", &[]);
    let proxy = north.proxy();
    let mut times = Times::new();
    north.add_peer(&south, &["--append", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    Backlog { deltas: streams, streams, ..Backlog::default() }.queue(&south, "north");
    north.start(&[]);
    south.ok(&["queue", "drain"]);
    time(&mut times, "100 scrapes, with a tenth as many streams", || {
        for _ in 0..100 {
            scrape(&north);
        }
    });
    times
}

/// Times every step at both sizes, and prints the table.
pub(crate) fn run(program: &Path, is_tiny: bool) {
    let sizes = if is_tiny { [100, 1000] } else { [100_000, 1_000_000] };
    let [(small, small_memory), (large, large_memory)] = sizes.map(|deltas| {
        let (mut times, memory) = round(program, deltas);
        times.extend(with_streams(program, deltas / 10));
        (times, memory >> 20)
    });
    println!("| Work | {} deltas | {} deltas | Ratio |\n|---|---|---|---|", sizes[0], sizes[1]);
    for ((what, small), (_, large)) in small.iter().zip(large) {
        println!("| {what} | {small:.3} s | {large:.3} s | {:.1} |", large / small);
    }
    println!(
        "| Peak memory | {small_memory} MiB | {large_memory} MiB | {:.1} |",
        large_memory as f64 / small_memory as f64
    );
}
