//! How Tidepost's costs grow: each work at its full size, and at a tenth of that.

use std::path::Path;
use std::time::{Duration, Instant};

use clap::builder::PossibleValuesParser;
use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::records::{Audit, Format, Records};
use crate::report::{rounded, table, verdict};
use crate::systems::{Load, Pair, Route, Tidepost};
use crate::{disk, median};

const MIB: f64 = 1024.0 * 1024.0;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only these works
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(WORKS.map(|work| work.id)))]
    only: Vec<String>,
}

/// What a figure must be at the full size.
#[derive(Clone, Copy)]
enum Target {
    Free,
    Under(f64),
    Zero,
    /// As ratios to the figure at a tenth.
    AtLeastTimes(f64),
    AtMostTimes(f64),
}

type Figures = Vec<(&'static str, Target, f64)>;

struct Work {
    id: &'static str,
    name: &'static str,
    size: usize,
    tiny_size: usize,
    run: fn(&Path, usize) -> Figures,
}

const WORKS: [Work; 4] = [
    Work { id: "backlog", name: "10 million records queued", size: 10_000_000, tiny_size: 20_000, run: backlog },
    Work { id: "followers", name: "100 followers", size: 100, tiny_size: 10, run: followers },
    Work { id: "streams", name: "100,000 streams, ten changed", size: 100_000, tiny_size: 200, run: streams },
    Work { id: "idle", name: "Idle with 10 peers", size: 10, tiny_size: 2, run: idle },
];

pub(crate) fn run(program: &Path, options: &Options, is_tiny: bool) {
    for work in WORKS.iter().filter(|work| options.only.is_empty() || options.only.iter().any(|id| id == work.id)) {
        let (size, rounds) = if is_tiny { (work.tiny_size, 1) } else { (work.size, options.rounds) };
        let rounds: Vec<_> =
            (0..rounds).map(|_| [size.div_ceil(10), size].map(|size| (work.run)(program, size))).collect();
        let rows = rounds[0][0].iter().enumerate().map(|(n, &(name, target, _))| {
            let [tenth, full] = [0, 1].map(|size| median(rounds.iter().map(|round| round[size][n].2).collect()));
            let (target, is_met) = match target {
                Target::Free => (String::new(), None),
                Target::Under(limit) => (format!("under {limit}"), Some(full < limit)),
                Target::Zero => ("0".into(), Some(full == 0.0)),
                Target::AtLeastTimes(times) => (format!("at least {times} times"), Some(full >= times * tenth)),
                Target::AtMostTimes(times) => (format!("at most {times} times"), Some(full <= times * tenth)),
            };
            vec![name.into(), rounded(tenth), rounded(full), target, is_met.map_or("", verdict).into()]
        });
        println!("{}", table([work.name, "At a tenth", "In full", "Target", ""], rows));
    }
}

fn peak_mib(server: &Server) -> f64 {
    server.peak_memory() as f64 / MIB
}

/// Records are queued for a host that is away. Their origin restarts, and then the host returns.
fn backlog(program: &Path, count: usize) -> Figures {
    let (records, load) = (Records::new(Format::Binary, 256, count), Load::Batches { per_request: 1000 });
    let mut pair = Tidepost::start(program, Route::RemoteToHost, Format::Binary, false);
    pair.stop_second();
    pair.write(&records, load);
    let queueing_mib = peak_mib(&pair.south);
    let [after_kill, after_stop] = [Server::kill, Server::stop].map(|end| pair.restart_remote(end).as_secs_f64() * 1e3);
    let began = Instant::now();
    pair.start_second();
    wait_until("the drain", || pair.readable() == count);
    let figures = vec![
        ("Peak MiB at the origin", Target::Under(256.0), queueing_mib.max(peak_mib(&pair.south))),
        ("Peak MiB at the host", Target::Under(256.0), peak_mib(&pair.north)),
        ("Records drained a second", Target::AtLeastTimes(0.8), count as f64 / began.elapsed().as_secs_f64()),
        ("Restart until an append is accepted, ms", Target::AtMostTimes(3.0), after_stop),
        ("The same after `kill -9`", Target::AtMostTimes(3.0), after_kill),
    ];
    pair.read(&mut Audit::new(&records, 1));
    figures
}

/// A host, and peers that follow all that it has.
fn star(program: &Path, peers: usize) -> (Server, Vec<Server>) {
    let mut host = Server::init(program, "north", &[]);
    let mut peers: Vec<_> = (0..peers).map(|n| Server::init(program, &format!("peer{n}"), &[])).collect();
    peers.iter().for_each(|peer| host.add_peer(peer, &["--read", "*"]));
    host.start(&[]);
    for peer in &mut peers {
        peer.add_peer(&host, &["--address", &host.address("link").to_string()]);
        peer.start(&[]);
    }
    peers.iter().for_each(|peer| peer.wait_for_peer("link", "up"));
    (host, peers)
}

/// Each append waits for its commit, so each is a batch of its own.
fn followers(program: &Path, peers: usize) -> Figures {
    let ((host, peers), batches, batch_bytes) = (star(program, peers), 2 * peers as u64, 64 * 1024);
    let signatures = || host.metric("tidepost_signatures_total").unwrap();
    let (signed, began) = (signatures(), Instant::now());
    (0..batches).for_each(|n| assert_eq!(host.post_bytes("wide", random_bytes(n, batch_bytes), true), 204));
    peers.iter().for_each(|peer| wait_until("a follower", || peer.version("wide@north") == batches));
    let (took, all) = (began.elapsed(), (0..batches).flat_map(|n| random_bytes(n, batch_bytes)).collect::<Vec<_>>());
    let lacking = peers.iter().filter(|peer| peer.run(&["read", "wide@north"]).expect(0, "").stdout != all).count();
    vec![
        ("Followers that lack any of it", Target::Zero, lacking as f64),
        ("Signatures for a batch", Target::AtMostTimes(1.0), (signatures() - signed) / batches as f64),
        (
            "MB a second, to all followers together",
            Target::Free,
            (all.len() * peers.len()) as f64 / 1e6 / took.as_secs_f64(),
        ),
        ("Peak MiB at the host", Target::Free, peak_mib(&host)),
    ]
}

/// A follower has copied every stream. Ten change while it is away.
fn streams(program: &Path, count: usize) -> Figures {
    let (mut north, mut south) = (Server::init(program, "north", &[]), Server::init(program, "south", &[]));
    let (proxy, count) = (north.proxy(), count as u64);
    north.add_peer(&south, &["--read", "*", "--append", "*"]);
    south.add_peer(&north, &["--address", &proxy.address()]);
    Backlog { deltas: count, streams: count, ..Backlog::default() }.queue(&south, "north");
    north.start(&[]);
    south.start(&[]);
    south.ok(&["queue", "drain"]);
    north.ok(&["queue", "drain"]);
    let copying_mib = peak_mib(&south);
    south.stop();

    let (changed, change) = ((0..10).map(|n| format!("s{}@north", n * count / 10)), "\"changed\"");
    changed.clone().for_each(|stream| drop(north.ok(&["append", &stream, change])));
    let moved = || proxy.bytes().iter().sum::<u64>();
    let before = moved();
    south.start(&[]);
    changed.for_each(|stream| wait_until("a change", || south.version(&stream) == 2));
    north.ok(&["queue", "drain"]);
    vec![
        (
            "KiB that the reconnect moves, with TLS and the changes",
            Target::Under(64.0),
            (moved() - before) as f64 / 1024.0,
        ),
        ("Peak MiB at the host", Target::Under(256.0), peak_mib(&north)),
        ("Peak MiB at the follower", Target::Under(256.0), copying_mib.max(peak_mib(&south))),
    ]
}

/// The host has replicated a little, and is then watched for several heartbeats.
fn idle(program: &Path, peers: usize) -> Figures {
    let ((host, peers), watch) = (star(program, peers), Duration::from_secs(10 + 2 * peers as u64));
    assert_eq!(host.post_bytes("quiet", random_bytes(0, 256), true), 204);
    peers.iter().for_each(|peer| wait_until("a follower", || peer.version("quiet@north") == 1));
    // The followers' cursors are written a second later.
    std::thread::sleep(Duration::from_secs(3));
    // A write to a page that is dirty already would not be counted.
    disk::settle();
    let before = host.usage();
    std::thread::sleep(watch);
    let after = host.usage();
    vec![
        ("Resident MiB", Target::Under(30.0), after.resident_bytes as f64 / MIB),
        (
            "Per cent of a core",
            Target::Under(1.0),
            100.0 * (after.processor - before.processor).div_duration_f64(watch),
        ),
        ("Bytes written to disk", Target::Zero, (after.written_bytes - before.written_bytes) as f64),
    ]
}
