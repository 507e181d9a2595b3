//! The tests that run real `tidepost` processes on loopback, and the setups that they share. By
//! convention north is the host, the server that orders a stream, and south is its peer. A delta is
//! one write, and a remote is any server but the host. Tests that need root or outside programs are
//! marked `#[ignore]`, and the scripts in `.ci/` run them. `TIDEPOST_BIN` names another build to
//! test.

mod backups;
mod browsers;
mod bundles;
mod clients;
#[cfg(target_os = "linux")]
mod clocks;
mod clusters;
mod commands;
mod configuration;
mod crashes;
mod damage;
mod disk_use;
mod erasure;
mod etcd;
mod expiry;
mod following;
mod http;
mod invites;
mod keys;
mod lamport;
mod last_release;
mod limits;
mod links;
mod live;
#[cfg(target_os = "linux")]
mod machine;
mod manual;
mod monitoring;
mod offline_writes;
mod offsets;
mod outcomes;
mod page;
mod peers;
mod prometheus;
mod queues;
mod recovery;
mod relays;
mod releases;
mod repair;
mod replacement;
mod requests;
mod retention;
mod retirement;
mod revocations;
mod role_logs;
mod roles;
#[cfg(target_os = "linux")]
mod soak;
mod surface;
#[cfg(target_os = "linux")]
mod system;
#[cfg(target_os = "linux")]
mod terminal;
mod tls;
mod tokens;
mod twins;
mod versions;
mod whole_reads;
mod writers;

use std::path::PathBuf;

use tidepost_tests::process::Server;
use tidepost_tests::proxy::Proxy;
use tidepost_tests::trace::Trace;

fn program() -> PathBuf {
    std::env::var_os("TIDEPOST_BIN")
        .unwrap_or(env!("CARGO_BIN_EXE_tidepost-under-test").into())
        .into()
}

fn init(name: &str) -> Server {
    Server::init(&program(), name, &[])
}

/// One running server, with no peers.
fn alone() -> Server {
    let mut server = init("north");
    server.start(&[]);
    server
}

/// Two stopped servers, north and south. south dials north through the proxy, and is granted
/// everything there.
fn stopped_pair() -> (Server, Server, Proxy) {
    peered(init("north"), init("south"))
}

fn peered(north: Server, south: Server) -> (Server, Server, Proxy) {
    let proxy = north.proxy();
    north.add_peer(&south, &["--read", "*", "--write", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    (north, south, proxy)
}

/// The servers of [`stopped_pair`], running and with their link up.
fn pair() -> (Server, Server, Proxy) {
    let (mut north, mut south, proxy) = stopped_pair();
    north.start(&["api.wait=100s"]);
    south.start(&["api.wait=100s"]);
    south.wait_for_peer("link", "up");
    (north, south, proxy)
}

/// Three running servers. south and east each dial north through a proxy, and are granted
/// everything there.
fn trio() -> ([Server; 3], [Proxy; 2]) {
    let (north, south, to_south) = pair();
    let (north, mut east, to_east) = peered(north, init("east"));
    east.start(&["api.wait=100s"]);
    east.wait_for_peer("link", "up");
    ([north, south, east], [to_south, to_east])
}

/// The numbers of the range, each on a line.
fn numbers(range: std::ops::Range<u64>) -> String {
    range.map(|n| format!("{n}\n")).collect()
}

fn lines(records: &[String]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

/// Requires that the server's copy of the stream is exactly the trace, and that nothing is left in
/// a queue.
fn assert_holds(server: &Server, stream: &str, trace: &Trace) {
    let text = server.ok(&["read", stream]);
    assert!(
        text.lines().eq(trace.records()),
        "{} has a record missing, repeated or moved",
        server.name
    );
    assert!(trace.rebuild(text.lines()) == trace.end_content);
    server.ok(&["verify"]);
    assert_eq!(server.json(&["queue", "list"]), serde_json::json!([]));
}

/// Drains the servers, and requires that their copies are whole and alike.
#[track_caller]
fn assert_agree(servers: &[&Server]) {
    servers.iter().chain(servers).for_each(|server| drop(server.ok(DRAIN)));
    for server in servers {
        server.ok(&["verify"]);
        assert_eq!(server.json(&["streams"]), servers[0].json(&["streams"]), "at {}", server.name);
        assert_eq!(
            server.json(&["status"])["broken_streams"],
            serde_json::json!([]),
            "at {}",
            server.name
        );
    }
}

const DRAIN: &[&str] = &["queue", "drain", "--timeout", "100s"];
