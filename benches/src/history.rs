//! The `history` benchmark: whether a long stream makes appends, starts, reads or memory costlier.
//!
//! Four real servers on loopback each hold one stream, which is short or long and has retirement on
//! or off. Retirement moves old history out of the database into archive files. The servers take
//! turns at each measurement, so that changes in the disk's speed affect all alike. With retirement
//! on, a stream that is ten times as long should cost at most a quarter more. A missed target is
//! only marked in the table.

use std::path::Path;
use std::time::Instant;

use futures_util::future::join_all;
use tidepost_tests::process::Server;

use crate::base::disk;
use crate::base::report::median;
use crate::base::report::{rounded, table, verdict};
use crate::systems::{Poster, runtime};

/// The records in each append, which the server stores as one write, called a delta. Small appends
/// make the most database rows for a number of records.
const IN_DELTA: u64 = 10;
/// The concurrent connections that fill a stream.
const WRITERS: u64 = 64;
/// The records in each page that is read.
const PAGE: u64 = 1000;
const MIB: f64 = 1024.0 * 1024.0;
/// The largest ratio of the long stream to the short one at which a figure counts as flat.
const FLAT: f64 = 1.25;

/// What a figure should be with retirement on.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    /// The figure is only reported.
    Free,
    /// The median grows by at most [`FLAT`] from the short stream to the long one.
    Flat,
    /// No sample exceeds this value.
    AtMost(f64),
}

/// A running server with one long stream, and what has been measured at it.
struct Host {
    server: Server,
    /// The `--set` value that turns retirement on or off.
    setting: &'static str,
    figures: Vec<Figure>,
}

/// One row of the table, as measured at one host.
struct Figure {
    name: &'static str,
    target: Target,
    /// A value for each time that the figure was measured.
    samples: Vec<f64>,
}

/// A JSON record of about 100 bytes.
fn record(number: u64) -> String {
    let mut rng = fastrand::Rng::with_seed(number);
    let text: String = std::iter::repeat_with(|| rng.alphanumeric()).take(75).collect();
    format!("{{\"n\":{number},\"text\":\"{text}\"}}")
}

impl Host {
    /// Starts a server and fills its stream with this many `records`, measuring as it goes. It then
    /// retires what is due, and times a start after `kill -9`.
    fn filled(program: &Path, setting: &'static str, records: u64) -> Self {
        let mut host =
            Self { server: Server::init(program, "north", &[]), setting, figures: Vec::new() };
        host.server.start(&[setting, "api.wait=60s"]);
        let server = &host.server;
        let began = Instant::now();
        runtime().block_on(join_all((0..WRITERS).map(|writer| async move {
            let mut poster = poster(server).await;
            for delta in (writer..records / IN_DELTA).step_by(WRITERS as usize) {
                let records: Vec<_> =
                    (delta * IN_DELTA..(delta + 1) * IN_DELTA).map(record).collect();
                poster.post("", format!("[{}]", records.join(",")).as_bytes()).await;
            }
        })));
        assert_eq!(host.server.version("long"), records);
        host.note(
            "Records a second while it fills",
            Target::Free,
            records as f64 / began.elapsed().as_secs_f64(),
        );
        host.note("Peak MiB while it fills", Target::Flat, host.server.peak_memory() as f64 / MIB);
        host.server.ok(&["retire"]);
        host.restart("Start after `kill -9` at the end of that, ms", Target::Free, Server::kill);
        host
    }

    /// Adds a sample to the figure of this name.
    fn note(&mut self, name: &'static str, target: Target, value: f64) {
        match self.figures.iter_mut().find(|figure| figure.name == name) {
            Some(figure) => figure.samples.push(value),
            None => self.figures.push(Figure { name, target, samples: vec![value] }),
        }
    }

    /// Stops the server with `end`, and notes the time from the start of its next process until an
    /// append has committed.
    fn restart(&mut self, name: &'static str, target: Target, end: fn(&mut Server)) {
        end(&mut self.server);
        disk::settle();
        let began = Instant::now();
        self.server.launch(&[self.setting, "api.wait=60s"]);
        runtime()
            .block_on(async { poster(&self.server).await.post("", record(0).as_bytes()).await });
        self.note(name, target, began.elapsed().as_secs_f64() * 1e3);
    }

    /// Reads the page after the version `after`, which is a record's sequence number. Gives the
    /// number of batches that the server read from its archive files, and the milliseconds that the
    /// request took.
    fn page(&self, after: u64) -> (f64, f64) {
        let batches = || self.server.metric("tidepost_archive_batch_reads_total").unwrap();
        let before = batches();
        let began = Instant::now();
        let page = self.server.get(&format!("/v1/records/long?after={after}&limit={PAGE}"));
        let took = began.elapsed().as_secs_f64() * 1e3;
        assert_eq!(page["records"][0]["version"], after + 1);
        (batches() - before, took)
    }

    /// Measures a read of the newest page, and of `count` pages at random places in the stream.
    fn read_pages(&mut self, count: usize, rng: &mut fastrand::Rng) {
        let version = self.server.version("long");
        let (batches, took) = self.page(version - PAGE);
        self.note("Archive batches for the newest page", Target::AtMost(0.0), batches);
        self.note("The newest page, ms", Target::Free, took);
        for _ in 0..count {
            let (batches, took) = self.page(rng.u64(..version - PAGE));
            self.note("Archive batches for an old page, at most", Target::AtMost(2.0), batches);
            self.note("An old page, ms", Target::Free, took);
        }
    }
}

/// Opens a connection for appends to the stream `long`, which the first append creates.
async fn poster(server: &Server) -> Poster {
    Poster::to(server, "/v1/stream/long?create=true", "content-type: application/json\r\n").await
}

/// Measures append latency. The hosts take one append each in turn, so that changes in the disk's
/// speed affect all alike.
fn append_in_turn(hosts: &mut [Host], appends: usize) {
    let mut times = vec![Vec::new(); hosts.len()];
    runtime().block_on(async {
        let mut posters = join_all(hosts.iter().map(|host| poster(&host.server))).await;
        for body in (0..appends as u64).map(record) {
            for (poster, times) in posters.iter_mut().zip(&mut times) {
                let began = Instant::now();
                poster.post("", body.as_bytes()).await;
                times.push(began.elapsed().as_secs_f64() * 1e6);
            }
        }
    });
    for (host, mut times) in hosts.iter_mut().zip(times) {
        times.sort_by(f64::total_cmp);
        host.note("Append p50, µs", Target::Flat, times[appends / 2]);
        host.note("Append p95, µs", Target::Flat, times[appends * 95 / 100]);
    }
}

/// Fills the four servers, measures them in rounds, and prints the table.
pub(crate) fn run(program: &Path, is_tiny: bool) {
    let sizes = if is_tiny { [2000, 20_000] } else { [1_000_000, 10_000_000] };
    let rounds = if is_tiny { 1 } else { 9 };
    let appends = if is_tiny { 20 } else { 3000 };
    let pages = if is_tiny { 2 } else { 20 };
    // `keep_recent` is how many of the newest records stay in the database. No stream reaches the
    // second value, so that turns retirement off.
    let settings = ["retention.keep_recent=10000", "retention.keep_recent=1000000000000"];
    let hosts =
        settings.iter().flat_map(|setting| sizes.map(|size| Host::filled(program, setting, size)));
    let mut hosts: Vec<_> = hosts.collect();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..rounds {
        for host in hosts.iter_mut() {
            host.restart("Start after a stop, ms", Target::Flat, Server::stop);
        }
        append_in_turn(&mut hosts, appends);
        for host in &mut hosts {
            host.read_pages(pages, &mut rng);
            host.note(
                "Resident MiB",
                Target::Flat,
                host.server.usage().resident_bytes as f64 / MIB,
            );
            host.restart("Start after `kill -9`, ms", Target::Flat, Server::kill);
        }
    }
    print_table(&hosts, sizes);
}

/// Prints the figures of the four hosts: small and large with retirement on, and then with it off.
fn print_table(hosts: &[Host], sizes: [u64; 2]) {
    let rows = hosts[0].figures.iter().enumerate().map(|(n, &Figure { name, target, .. })| {
        let [small, large, small_off, large_off] = [0, 1, 2, 3].map(|host| {
            let samples = hosts[host].figures[n].samples.clone();
            if let Target::AtMost(_) = target {
                samples.into_iter().fold(0.0, f64::max)
            } else {
                median(samples)
            }
        });
        let ratio = |small: f64, large: f64| {
            if let Target::AtMost(_) = target {
                String::new()
            } else {
                format!("{:.2}", large / small)
            }
        };
        let verdict = match target {
            Target::Free => "",
            Target::Flat => verdict(large <= FLAT * small),
            Target::AtMost(most) => verdict(small.max(large) <= most),
        };
        vec![
            name.into(),
            rounded(small),
            rounded(large),
            ratio(small, large),
            verdict.into(),
            rounded(small_off),
            rounded(large_off),
            ratio(small_off, large_off),
        ]
    });
    let [small, large] = sizes.map(|size| rounded(size as f64));
    let titles = [
        format!("On, {small}"),
        format!("On, {large}"),
        format!("Off, {small}"),
        format!("Off, {large}"),
    ];
    println!(
        "{}",
        table(
            [
                "Retirement and records",
                &titles[0],
                &titles[1],
                "Ratio",
                "",
                &titles[2],
                &titles[3],
                "Ratio"
            ],
            rows
        )
    );
}
