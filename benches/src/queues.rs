//! How long an operator's commands take with a long queue, beside the same at a tenth of its length.

use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use reqwest::Method;
use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Ran, Server};

type Times = Vec<(&'static str, f64)>;

fn time(times: &mut Times, what: &'static str, work: impl FnOnce()) {
    let began = Instant::now();
    work();
    times.push((what, began.elapsed().as_secs_f64()));
}

fn command(times: &mut Times, server: &Server, line: &'static str, code: i32) {
    let arguments: Vec<_> = line.split(' ').collect();
    time(times, line, || {
        drop(Ran::of(server.command(&arguments).stdout(Stdio::null()).spawn().unwrap()).expect(code, ""))
    });
}

fn scrape(server: &Server) {
    server.anonymous(Method::GET, "metrics", "/metrics").send().unwrap().text().unwrap();
}

/// Each delta is a batch of its own, which is the most rows that a queue can take. Its stream is missing at first.
fn round(program: &Path, deltas: u64) -> (Times, u64) {
    let (mut north, mut south) = (Server::init(program, "north", &[]), Server::init(program, "south", &[]));
    let (proxy, mut times) = (north.proxy(), Times::new());
    north.add_peer(&south, &["--append", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    Backlog { deltas, in_batch: 1, streams: 10, create: false, ..Backlog::default() }.queue(&south, "north");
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
    command(&mut times, &south, "queue drain", 3);
    (1..10).for_each(|n| drop(north.ok(&["create", &format!("s{n}")])));
    command(&mut times, &south, "queue drop --all --dead --stream s1", 0);
    command(&mut times, &south, "queue requeue --all", 0);
    south.ok(&["queue", "drain"]);
    assert_eq!((1..10).map(|n| north.version(&format!("s{n}"))).sum::<u64>(), deltas / 10 * 8);
    (times, south.peak_memory())
}

fn with_streams(program: &Path, streams: u64) -> Times {
    let (mut north, south) = (Server::init(program, "north", &[]), Server::init(program, "south", &[]));
    let (proxy, mut times) = (north.proxy(), Times::new());
    north.add_peer(&south, &["--append", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    Backlog { deltas: streams, streams, ..Backlog::default() }.queue(&south, "north");
    north.start(&[]);
    south.ok(&["queue", "drain"]);
    time(&mut times, "100 scrapes, with a tenth as many streams", || (0..100).for_each(|_| scrape(&north)));
    times
}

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
