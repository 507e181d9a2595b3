//! The `link` and `window` benchmarks: how well flow control uses a slow or long link.
//!
//! A link is the one TLS connection between two servers. Here it goes through a proxy on loopback
//! that throttles and delays, and has a very long buffer. A backlog of random bytes is queued
//! first, and the clock starts when the link comes up. The backlog is either deltas (writes) on
//! their way to the stream's host, the server that orders them, or the ordered history on its way
//! from the host to a follower, which keeps a copy.
//!
//! The sender should fill the link without filling that buffer, so `link` reports both the
//! bandwidth used and the queueing delay. It panics unless the records arrive unchanged. `window`
//! only samples the sender's window, which limits the bytes that are sent and not yet acknowledged.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tidepost_tests::process::{Server, random_bytes};
use tidepost_tests::proxy::{Line, Proxy};

use crate::base::report::median;

const STREAM: &str = "bench@north";
/// The size of each record of the backlog.
const RECORD_BYTES: usize = 16 * 1024;
/// How often progress and delay are polled.
const SAMPLE_EVERY: Duration = Duration::from_millis(50);

/// The host `north` and its peer `south`, with a backlog between them.
struct Rig {
    north: Server,
    south: Server,
    proxy: Proxy,
    /// Whether the backlog is history for south. Otherwise it is deltas for north.
    is_history: bool,
    /// The number of records in the backlog.
    records: u64,
}

/// The settings with which the proxy imitates a link of this speed and round-trip time.
fn line(mbit_per_s: u64, round_trip: Duration) -> Line {
    Line { delay: round_trip / 2, bits_per_s: Some(mbit_per_s * 1_000_000), ..Line::default() }
}

impl Rig {
    /// Queues `bytes` while the proxy refuses connections, and returns once the link is up on
    /// `line`.
    fn new(program: &Path, bytes: u64, is_history: bool, line: Line) -> Self {
        let mut north = Server::init(program, "north", &[]);
        let mut south = Server::init(program, "south", &[]);
        let proxy = north.proxy();
        proxy.set(Line { refuses: true, ..line });
        north.add_peer(&south, &[if is_history { "--read" } else { "--append" }, "*"]);
        south.add_peer(&north, &["--address", &proxy.address()]);
        north.start(&[]);
        south.start(&[]);
        let rig = Self { north, south, proxy, is_history, records: bytes / RECORD_BYTES as u64 };
        for n in 0..rig.records {
            let waits_for_commit = false;
            assert_eq!(
                rig.sender().post_bytes(STREAM, random_bytes(n, RECORD_BYTES), waits_for_commit),
                202
            );
        }
        rig.proxy.set(line);
        rig.sender().wait_for_peer("link", "up");
        rig
    }

    fn sender(&self) -> &Server {
        if self.is_history { &self.north } else { &self.south }
    }

    fn receiver(&self) -> &Server {
        if self.is_history { &self.south } else { &self.north }
    }

    /// The time that the backlog's bytes now wait in the proxy's buffer. The proxy gives the
    /// direction from south, which dials, and then the direction to it.
    fn queueing(&self) -> Duration {
        self.proxy.queueing()[usize::from(self.is_history)]
    }
}

/// Prints a row for each link and each kind of backlog.
pub(crate) fn run(program: &Path, is_tiny: bool) {
    println!(
        "| Link | Traffic | Bandwidth used by records | Queueing delay, median | Queueing delay, most |\n|---|---|---|---|---|"
    );
    for (mbit_per_s, round_trip_ms, seconds) in [(100, 100, 20), (1, 600, 40)] {
        for is_history in [false, true] {
            // The backlog fills the link for `seconds`. One Mbit/s is 125,000 bytes a second.
            let bytes = if is_tiny { RECORD_BYTES as u64 } else { mbit_per_s * 125_000 * seconds };
            let rig = Rig::new(
                program,
                bytes,
                is_history,
                line(mbit_per_s, Duration::from_millis(round_trip_ms)),
            );
            let began = Instant::now();
            let mut queueing = vec![0.0];
            while rig.receiver().version(STREAM) < rig.records {
                queueing.push(rig.queueing().as_secs_f64() * 1000.0);
                sleep(SAMPLE_EVERY);
            }
            let used = (rig.records * RECORD_BYTES as u64) as f64
                / (mbit_per_s * 125_000) as f64
                / began.elapsed().as_secs_f64();
            let sent: Vec<_> =
                (0..rig.records).flat_map(|n| random_bytes(n, RECORD_BYTES)).collect();
            assert!(
                rig.receiver().run(&["read", STREAM]).stdout == sent,
                "the records came out changed"
            );
            let most = queueing.iter().copied().fold(0.0, f64::max);
            let traffic = if is_history { "history" } else { "deltas" };
            let used = used * 100.0;
            let median = median(queueing);
            println!(
                "| {mbit_per_s} Mbit/s, {round_trip_ms} ms | {traffic} | {used:.0}% | {median:.0} ms | {most:.0} ms |"
            );
        }
    }
}

/// The link's speed and the sender's flow control at one moment.
pub(crate) struct Sample {
    /// The time since the link came up.
    pub(crate) seconds: f64,
    /// The speed to which the proxy is set.
    pub(crate) link_mbit_per_s: f64,
    /// The most that the sender may have in flight.
    pub(crate) window_kib: f64,
    /// The time from sending to the acknowledgement, as the sender's status gives it.
    pub(crate) ack_delay_ms: f64,
}

/// Samples the sender while the link goes from 20 to 4 Mbit/s and back.
pub(crate) fn slow_down_and_recover(program: &Path) -> Vec<Sample> {
    let round_trip = Duration::from_millis(100);
    let is_history = false;
    let rig = Rig::new(program, 70_000_000, is_history, line(20, round_trip));
    let began = Instant::now();
    let mut samples = Vec::new();
    for (mbit_per_s, until_s) in [(20, 8), (4, 16), (20, 24)] {
        rig.proxy.set(line(mbit_per_s, round_trip));
        while began.elapsed().as_secs() < until_s {
            let peer = &rig.sender().status()["peers"][0];
            // A status that lacks either figure gives no sample.
            if let (Some(window), Some(ack_delay_ms)) =
                (peer["window_bytes"].as_f64(), peer["ack_delay_ms"].as_f64())
            {
                let seconds = began.elapsed().as_secs_f64();
                let link_mbit_per_s = mbit_per_s as f64;
                samples.push(Sample {
                    seconds,
                    link_mbit_per_s,
                    window_kib: window / 1024.0,
                    ack_delay_ms,
                });
            }
            sleep(SAMPLE_EVERY);
        }
    }
    samples
}
