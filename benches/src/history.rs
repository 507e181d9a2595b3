//! What a long history costs: four hosts, with retirement on and off and at two sizes, take turns at each measurement.

use std::path::Path;
use std::time::Instant;

use futures_util::future::join_all;
use tidepost_tests::process::Server;

use crate::report::{rounded, table, verdict};
use crate::systems::{Poster, runtime};
use crate::{disk, median};

/// Small deltas are the most rows for a number of records.
const IN_DELTA: u64 = 10;
const WRITERS: u64 = 64;
const PAGE: u64 = 1000;
const MIB: f64 = 1024.0 * 1024.0;
const FLAT: f64 = 1.25;

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Free,
    Flat,
    AtMost(f64),
}

struct Host {
    server: Server,
    setting: &'static str,
    /// Each figure with its samples.
    figures: Vec<(&'static str, Target, Vec<f64>)>,
}

/// A line of about 100 bytes.
fn record(number: u64) -> String {
    let mut rng = fastrand::Rng::with_seed(number);
    let text: String = std::iter::repeat_with(|| rng.alphanumeric()).take(75).collect();
    format!("{{\"n\":{number},\"text\":\"{text}\"}}")
}

impl Host {
    fn filled(program: &Path, setting: &'static str, records: u64) -> Self {
        let mut host = Self { server: Server::init(program, "north", &[]), setting, figures: Vec::new() };
        host.server.start(&[setting, "api.wait=60s"]);
        let (server, began) = (&host.server, Instant::now());
        runtime().block_on(join_all((0..WRITERS).map(|writer| async move {
            let mut poster = poster(server).await;
            for delta in (writer..records / IN_DELTA).step_by(WRITERS as usize) {
                let records: Vec<_> = (delta * IN_DELTA..(delta + 1) * IN_DELTA).map(record).collect();
                poster.post("", format!("[{}]", records.join(",")).as_bytes()).await;
            }
        })));
        assert_eq!(host.server.version("long"), records);
        host.note("Records a second while it fills", Target::Free, records as f64 / began.elapsed().as_secs_f64());
        host.note("Peak MiB while it fills", Target::Flat, host.server.peak_memory() as f64 / MIB);
        host.server.ok(&["retire"]);
        host.restart("Start after `kill -9` at the end of that, ms", Target::Free, Server::kill);
        host
    }

    fn note(&mut self, name: &'static str, target: Target, value: f64) {
        match self.figures.iter_mut().find(|(known, ..)| *known == name) {
            Some((.., samples)) => samples.push(value),
            None => self.figures.push((name, target, vec![value])),
        }
    }

    /// The time from the start of its process until an append has committed.
    fn restart(&mut self, name: &'static str, target: Target, end: fn(&mut Server)) {
        end(&mut self.server);
        disk::settle();
        let began = Instant::now();
        self.server.launch(&[self.setting, "api.wait=60s"]);
        runtime().block_on(async { poster(&self.server).await.post("", record(0).as_bytes()).await });
        self.note(name, target, began.elapsed().as_secs_f64() * 1e3);
    }

    /// Reads the page after a version, and gives the archive batches and the milliseconds that this took.
    fn page(&self, after: u64) -> (f64, f64) {
        let batches = || self.server.metric("tidepost_archive_batch_reads_total").unwrap();
        let (before, began) = (batches(), Instant::now());
        let page = self.server.get(&format!("/v1/records/long?after={after}&limit={PAGE}"));
        let took = began.elapsed().as_secs_f64() * 1e3;
        assert_eq!(page["records"][0]["version"], after + 1);
        (batches() - before, took)
    }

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

async fn poster(server: &Server) -> Poster {
    Poster::to(server, "/v1/stream/long?create=true", "content-type: application/json\r\n").await
}

/// The hosts take one append each in turn, so that the disk's moods fall on all alike.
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

pub(crate) fn run(program: &Path, is_tiny: bool) {
    let (sizes, rounds, appends, pages) =
        if is_tiny { ([2000, 20_000], 1, 20, 2) } else { ([1_000_000, 10_000_000], 9, 3000, 20) };
    let settings = ["retention.keep_recent=10000", "retention.keep_recent=1000000000000"];
    let hosts = settings.iter().flat_map(|setting| sizes.map(|size| Host::filled(program, setting, size)));
    let (mut hosts, mut rng): (Vec<_>, _) = (hosts.collect(), fastrand::Rng::with_seed(1));
    for _ in 0..rounds {
        hosts.iter_mut().for_each(|host| host.restart("Start after a stop, ms", Target::Flat, Server::stop));
        append_in_turn(&mut hosts, appends);
        for host in &mut hosts {
            host.read_pages(pages, &mut rng);
            host.note("Resident MiB", Target::Flat, host.server.usage().resident_bytes as f64 / MIB);
            host.restart("Start after `kill -9`, ms", Target::Flat, Server::kill);
        }
    }
    let rows = hosts[0].figures.iter().enumerate().map(|(n, &(name, target, _))| {
        let [small, large, small_off, large_off] = [0, 1, 2, 3].map(|host| {
            let samples = hosts[host].figures[n].2.clone();
            if let Target::AtMost(_) = target { samples.into_iter().fold(0.0, f64::max) } else { median(samples) }
        });
        let ratio = |small: f64, large: f64| {
            if let Target::AtMost(_) = target { String::new() } else { format!("{:.2}", large / small) }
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
    let titles = [format!("On, {small}"), format!("On, {large}"), format!("Off, {small}"), format!("Off, {large}")];
    println!(
        "{}",
        table(["Retirement and records", &titles[0], &titles[1], "Ratio", "", &titles[2], &titles[3], "Ratio"], rows)
    );
}
