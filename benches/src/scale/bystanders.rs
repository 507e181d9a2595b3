//! The workloads of `scale` that do the same work beside more or fewer other peers, streams and
//! relays. A write should cost only what it concerns.
//!
//! A *hub* is a host that many sites dial, each with streams of its own there. A *relay* stores and
//! forwards the traffic of servers that have no link to each other.

use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use tidepost_tests::process::{Server, wait_until};

use super::figure::{Figure, Round, Target};
use crate::base::disk;
use crate::base::records::{Audit, Format, Records};
use crate::systems::{self, Connection, SETTINGS, in_turn, runtime};

/// Times single appends by 256 writers at a server that is not the host, over `size` streams.
pub(super) fn spread(Round { program, size, is_tiny }: Round<'_>) -> Vec<Figure> {
    let records = Records::new(Format::Json, 256, if is_tiny { 500 } else { 100_000 });
    let mut host = Server::init(program, "hub", &[]);
    let mut site = Server::init(program, "site", &[]);
    host.add_peer(&site, &["--write", "*"]);
    host.start(&SETTINGS);
    site.add_peer(&host, &["--address", &host.address("link").to_string()]);
    site.start(&SETTINGS);
    site.wait_for_peer("link", "up");
    let paths: Vec<_> = (0..size).map(|n| format!("/v1/stream/device{n}@hub")).collect();
    let took = runtime().block_on(async {
        let target = systems::Target::of(&site);
        let create = async |connection: &mut Connection, stream: usize| {
            connection.send("PUT", &paths[stream], "", &[]).await;
        };
        in_turn(&target, 256, size, create).await;
        let append = async |connection: &mut Connection, number: usize| {
            connection.send("POST", &paths[number % size], "", &records.get(number)).await;
        };
        in_turn(&target, 256, records.count(), append).await
    });
    check_streams(&host, &paths, &records);
    let rate = records.count() as f64 / took.as_secs_f64();
    vec![Figure::new("Appends a second at a remote", Target::AtLeastTimes(0.6), rate)]
}

/// Measures a hub's processor time for one site's appends, beside `size` other sites that idle.
pub(super) fn hub(Round { program, size, is_tiny }: Round<'_>) -> Vec<Figure> {
    let mut hub = Server::init(program, "hub", &[]);
    let mut sites = init_sites(program, size + 1);
    for site in &sites {
        let own = format!("{}/*", site.name);
        hub.add_peer(site, &["--write", &own, "--read", &own]);
    }
    hub.start(&SETTINGS);
    for site in &mut sites {
        site.add_peer(&hub, &["--address", &hub.address("link").to_string()]);
        site.start(&SETTINGS);
    }
    greet(&sites, &hub);
    let cost = cost_of_an_append(&sites[0], &hub, &hub, is_tiny);
    vec![Figure::new("CPU µs at the hub for an append", Target::AtMostTimes(1.2), cost)]
}

/// Measures a relay's processor time for one site's appends, beside `size` other sites that idle.
pub(super) fn relay(Round { program, size, is_tiny }: Round<'_>) -> Vec<Figure> {
    let mut sites = init_sites(program, size + 1);
    let [mut host, relay] = behind_a_relay(program, &sites);
    host.start(&SETTINGS);
    sites.iter_mut().for_each(|site| site.start(&SETTINGS));
    greet(&sites, &host);
    let cost = cost_of_an_append(&sites[0], &host, &relay, is_tiny);
    vec![Figure::new("CPU µs at the relay for an append", Target::AtMostTimes(1.5), cost)]
}

/// Times the drain of a backlog from a site to its host, through `size` relays, which is 0 or 1.
/// The timing runs from the start of the site's process.
pub(super) fn relayed(Round { program, size, is_tiny }: Round<'_>) -> Vec<Figure> {
    let records = Records::new(Format::Json, 256, if is_tiny { 5_000 } else { 1_000_000 });
    let mut sites = init_sites(program, 1);
    let (mut host, _relay) = if size == 0 {
        let host = Server::init(program, "hub", &[]);
        host.add_peer(&sites[0], &["--write", "*"]);
        sites[0].add_peer(&host, &[]);
        (host, None)
    } else {
        let [host, relay] = behind_a_relay(program, &sites);
        host.ok(&["peer", "set", "site0", "--clear", "read"]);
        (host, Some(relay))
    };
    host.start(&SETTINGS);
    let site = &mut sites[0];
    if size == 0 {
        site.ok(&["peer", "set", "hub", "--address", &host.address("link").to_string()]);
    }
    // The site is stopped, so the command only queues the records.
    let file = site.file("backlog", records.as_lines());
    site.ok(&["append", "site0/log@hub", "--create", "--no-wait", "--file", &file]);
    disk::settle();
    let began = Instant::now();
    site.launch(&SETTINGS);
    wait_until("the drain", || host.version("site0/log") == records.count() as u64);
    let rate = records.count() as f64 / began.elapsed().as_secs_f64();
    check_streams(&host, &["/v1/stream/site0/log".into()], &records);
    vec![Figure::new("Records drained a second", Target::AtLeastTimes(0.5), rate)]
}

fn init_sites(program: &Path, count: usize) -> Vec<Server> {
    (0..count).map(|n| Server::init(program, &format!("site{n}"), &[])).collect()
}

/// Has each site write to a stream of its own at `host`, and waits until it has its copy.
fn greet(sites: &[Server], host: &Server) {
    let stream_of = |site: &Server| format!("{}/hello@{}", site.name, host.name);
    for site in sites {
        let waits_for_commit = false;
        assert_eq!(site.post_bytes(&stream_of(site), b"hello".into(), waits_for_commit), 202);
    }
    for site in sites {
        wait_until("a site's first record", || site.version(&stream_of(site)) == 1);
    }
}

/// Sets up a host that `sites` reach through a relay, and returns the host and the relay. Only the
/// relay is started. It keeps no copy of any stream.
fn behind_a_relay(program: &Path, sites: &[Server]) -> [Server; 2] {
    let host = Server::init(program, "hub", &[]);
    let mut relay = Server::init(program, "relay", &[]);
    relay.add_peer(&host, &[]);
    relay.ok(&["peer", "set", "hub", "--clear", "follow"]);
    sites.iter().for_each(|site| relay.add_peer(site, &[]));
    relay.start(&SETTINGS);
    let address = relay.address("link").to_string();
    host.add_peer(&relay, &["--relay", "--address", &address, "--read", "*"]);
    for site in sites {
        let own = format!("{}/*", site.name);
        host.add_peer(site, &["--via", "relay", "--write", &own, "--read", &own]);
        site.add_peer(&relay, &["--relay", "--address", &address]);
        site.add_peer(&host, &["--via", "relay"]);
    }
    [host, relay]
}

/// The microseconds of processor time that `measured` takes for each of `site`'s appends, which go
/// to `host` one at a time.
fn cost_of_an_append(site: &Server, host: &Server, measured: &Server, is_tiny: bool) -> f64 {
    let records = Records::new(Format::Json, 256, if is_tiny { 20 } else { 10_000 });
    let stream = format!("{}/log@hub", site.name);
    site.ok(&["create", &stream]);
    let path = format!("/v1/stream/{stream}");
    let before = measured.usage().processor;
    let append = async |connection: &mut Connection, number: usize| {
        connection.send("POST", &path, "", &records.get(number)).await;
    };
    runtime().block_on(in_turn(&systems::Target::of(site), 1, records.count(), append));
    wait_until("the last append", || host.version(&stream) == records.count() as u64);
    let used = measured.usage().processor - before;
    check_streams(host, &[path], &records);
    used.as_secs_f64() * 1e6 / records.count() as f64
}

/// Panics unless the streams at `paths` together have each of `records` once.
fn check_streams(server: &Server, paths: &[String], records: &Records) {
    let mut audit = Audit::unordered(records);
    let target = systems::Target::of(server);
    runtime().block_on(async {
        for path in paths {
            target.read_stream(path, |body: Bytes| audit.take_array(&body)).await;
        }
    });
    assert!(audit.is_whole(), "records are missing");
}
