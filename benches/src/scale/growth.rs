//! The workloads of `scale` in which a backlog, the followers or the streams grow tenfold, and the
//! one in which a server idles.

use std::path::Path;
use std::time::{Duration, Instant};

use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Server, random_bytes, wait_until};

use super::figure::{Figure, Round, Target};
use crate::base::disk;
use crate::base::records::{Audit, Format, Records};
use crate::systems::{Link, Load, Pair, Route, Tidepost};

const MIB: f64 = 1024.0 * 1024.0;

/// The most memory that the server's process has had, in MiB.
fn peak_mib(server: &Server) -> f64 {
    server.peak_memory() as f64 / MIB
}

/// Queues `count` records at south while their host north is stopped. It then times two restarts of
/// south with that backlog, and the delivery once north runs again.
pub(super) fn backlog(Round { program, size: count, .. }: Round<'_>) -> Vec<Figure> {
    let records = Records::new(Format::Binary, 256, count);
    let load = Load::Batches { per_request: 1000 };
    let mut pair = Tidepost::start(program, Route::RemoteToHost, Format::Binary, Link::Direct);
    pair.stop_second();
    pair.write(&records, load);
    let queueing_mib = peak_mib(&pair.south);
    let [after_kill, after_stop] =
        [Server::kill, Server::stop].map(|end| pair.restart_remote(end).as_secs_f64() * 1e3);
    let began = Instant::now();
    pair.start_second();
    wait_until("the drain", || pair.readable() == count);
    let figures = vec![
        Figure::new(
            "Peak MiB at the origin",
            Target::Under(256.0),
            queueing_mib.max(peak_mib(&pair.south)),
        ),
        Figure::new("Peak MiB at the host", Target::Under(256.0), peak_mib(&pair.north)),
        Figure::new(
            "Records drained a second",
            Target::AtLeastTimes(0.9),
            count as f64 / began.elapsed().as_secs_f64(),
        ),
        Figure::new(
            "Restart until an append is accepted, ms",
            Target::AtMostTimes(3.0),
            after_stop,
        ),
        Figure::new("The same after `kill -9`", Target::AtMostTimes(3.0), after_kill),
    ];
    pair.read(&mut Audit::new(&records, 1));
    figures
}

/// Starts a host and `peers` servers that follow all its streams.
fn star(program: &Path, peers: usize) -> (Server, Vec<Server>) {
    let mut host = Server::init(program, "north", &[]);
    let mut peers: Vec<_> =
        (0..peers).map(|n| Server::init(program, &format!("peer{n}"), &[])).collect();
    for peer in peers.iter() {
        host.add_peer(peer, &["--read", "*"]);
    }
    host.start(&[]);
    for peer in &mut peers {
        peer.add_peer(&host, &["--address", &host.address("link").to_string()]);
        peer.start(&[]);
    }
    for peer in peers.iter() {
        peer.wait_for_peer("link", "up");
    }
    (host, peers)
}

/// Writes to a host with many followers. Each append waits for its commit, so the host signs each
/// as a batch of its own. It should need no more signatures for many followers than for few.
pub(super) fn followers(Round { program, size: peers, .. }: Round<'_>) -> Vec<Figure> {
    let batches = 2 * peers as u64;
    let batch_bytes = 64 * 1024;
    let (host, peers) = star(program, peers);
    let signatures = || host.metric("tidepost_signatures_total").unwrap();
    let signed = signatures();
    let began = Instant::now();
    for n in 0..batches {
        let waits_for_commit = true;
        assert_eq!(host.post_bytes("wide", random_bytes(n, batch_bytes), waits_for_commit), 204);
    }
    for peer in peers.iter() {
        wait_until("a follower", || peer.version("wide@north") == batches);
    }
    let took = began.elapsed();
    let all = (0..batches).flat_map(|n| random_bytes(n, batch_bytes)).collect::<Vec<_>>();
    let lacking = peers
        .iter()
        .filter(|peer| peer.run(&["read", "wide@north"]).expect(0, "").stdout != all)
        .count();
    vec![
        Figure::new("Followers that lack any of it", Target::Zero, lacking as f64),
        Figure::new(
            "Signatures for a batch",
            Target::AtMostTimes(1.0),
            (signatures() - signed) / batches as f64,
        ),
        Figure::new(
            "MB a second, to all followers together",
            Target::Free,
            (all.len() * peers.len()) as f64 / 1e6 / took.as_secs_f64(),
        ),
        Figure::new("Peak MiB at the host", Target::Free, peak_mib(&host)),
    ]
}

/// Measures the reconnect of a follower that has copied every stream, of which ten changed while it
/// was away. The bytes that this takes should not depend on the number of streams.
pub(super) fn streams(Round { program, size: count, .. }: Round<'_>) -> Vec<Figure> {
    let mut north = Server::init(program, "north", &[]);
    let mut south = Server::init(program, "south", &[]);
    let proxy = north.proxy();
    let count = count as u64;
    north.add_peer(&south, &["--read", "*", "--append", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    Backlog { deltas: count, streams: count, ..Backlog::default() }.queue(&south, "north");
    north.start(&[]);
    south.start(&[]);
    south.ok(&["queue", "drain"]);
    north.ok(&["queue", "drain"]);
    // The peak is read now, since it is lost when south's process ends.
    let copying_mib = peak_mib(&south);
    south.stop();

    let changed = (0..10).map(|n| format!("s{}@north", n * count / 10));
    let change = "\"changed\"";
    for stream in changed.clone() {
        north.ok(&["append", &stream, change]);
    }
    let moved = || proxy.bytes().iter().sum::<u64>();
    let before = moved();
    south.start(&[]);
    for stream in changed {
        wait_until("a change", || south.version(&stream) == 2);
    }
    north.ok(&["queue", "drain"]);
    vec![
        Figure::new(
            "KiB that the reconnect moves, with TLS and the changes",
            Target::Under(64.0),
            (moved() - before) as f64 / 1024.0,
        ),
        Figure::new("Peak MiB at the host", Target::Under(256.0), peak_mib(&north)),
        Figure::new(
            "Peak MiB at the follower",
            Target::Under(256.0),
            copying_mib.max(peak_mib(&south)),
        ),
    ]
}

/// Measures the memory, processor time and disk writes of a host that has replicated one record and
/// then has nothing to do but exchange heartbeats with its peers.
pub(super) fn idle(Round { program, size: peers, .. }: Round<'_>) -> Vec<Figure> {
    let watch = Duration::from_secs(10 + 2 * peers as u64);
    let (host, peers) = star(program, peers);
    let waits_for_commit = true;
    assert_eq!(host.post_bytes("quiet", random_bytes(0, 256), waits_for_commit), 204);
    for peer in peers.iter() {
        wait_until("a follower", || peer.version("quiet@north") == 1);
    }
    // A second later the host saves how far each follower has come, and that write must not count
    // as idle work.
    std::thread::sleep(Duration::from_secs(3));
    // The kernel does not count a write to a page that is dirty already, so all pages are synced
    // first.
    disk::settle();
    let before = host.usage();
    std::thread::sleep(watch);
    let after = host.usage();
    vec![
        Figure::new("Resident MiB", Target::Under(30.0), after.resident_bytes as f64 / MIB),
        Figure::new(
            "Per cent of a core",
            Target::Under(1.0),
            100.0 * (after.processor - before.processor).div_duration_f64(watch),
        ),
        Figure::new(
            "Bytes written to disk",
            Target::Zero,
            (after.written_bytes - before.written_bytes) as f64,
        ),
    ]
}
