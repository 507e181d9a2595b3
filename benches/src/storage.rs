//! The `storage` benchmark: what a server's data costs in fsyncs, in bytes written and in space.
//!
//! With `--beside`, another build takes turns with this one in every round, so that the two can be
//! compared. Bytes written are counted at the device. Those that cleaning writes are part of them,
//! and are also given in a row of their own.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use tidepost_tests::process::{Server, random_bytes};

use crate::base::records::Records;
use crate::base::report::{median, rounded, table, verdict};
use crate::cluster::share_of_single;
use crate::compare::{Round, Work};
use crate::systems::{Link, System, Tidepost};

const MIB: f64 = (1 << 20) as f64;
/// The size of the JSON readings whose space is measured.
const READINGS_BYTES: usize = 87 << 20;

/// The arguments of `storage`.
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Another build to compare with, such as the last release
    #[arg(long, value_name = "PROGRAM")]
    beside: Option<PathBuf>,
}

/// What a row's figure should be.
#[derive(Clone, Copy)]
enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
}

/// The rows of the table, in the order in which [`measure`] gives their figures.
const ROWS: [(&str, Target); 8] = [
    ("Fsyncs for a transaction of 1 MiB", Target::AtMost(1.0)),
    ("Disk bytes for a payload byte, 256 writers", Target::AtMost(4.0)),
    ("Of those, written by cleaning", Target::None),
    ("Disk bytes for a payload byte, one at a time", Target::AtMost(70.0)),
    ("Of those, written by cleaning", Target::None),
    ("MiB that 87 MiB of JSON readings take, once retired", Target::AtMost(25.0)),
    ("A cluster of three, per cent of one server: batches", Target::AtLeast(40.0)),
    ("The same, one at a time", Target::AtLeast(45.0)),
];

pub(crate) fn run(program: &Path, options: &Options, is_tiny: bool) {
    let programs: Vec<_> = options.beside.iter().map(PathBuf::as_path).chain([program]).collect();
    let mut figures = vec![Vec::new(); programs.len()];
    for _ in 0..if is_tiny { 1 } else { options.rounds } {
        for (program, rounds) in programs.iter().zip(&mut figures) {
            let round = measure(program, is_tiny);
            eprintln!("{}: {round:.2?}", program.display());
            rounds.push(round);
        }
    }
    let rows = ROWS.iter().enumerate().map(|(row, (name, target))| {
        let of_row = |rounds: &Vec<[f64; 8]>| median(rounds.iter().map(|all| all[row]).collect());
        let medians: Vec<_> = figures.iter().map(of_row).collect();
        let own = medians[medians.len() - 1];
        let (target, verdict) = match *target {
            Target::None => (String::new(), ""),
            Target::AtMost(most) => (format!("at most {most}"), verdict(own <= most)),
            Target::AtLeast(least) => (format!("at least {least}"), verdict(own >= least)),
        };
        let figures = medians.into_iter().map(rounded);
        [name.to_string()].into_iter().chain(figures).chain([target, verdict.into()]).collect()
    });
    let other = options.beside.as_ref().map(|_| "The other build");
    println!("{}", table([""].into_iter().chain(other).chain(["This build", "Target", ""]), rows));
}

/// One round of every row. A figure that the platform does not report is NaN.
fn measure(program: &Path, is_tiny: bool) -> [f64; 8] {
    let [many, many_cleaning] = disk_bytes(program, Work::with_id("singles"), is_tiny);
    let [one, one_cleaning] = disk_bytes(program, Work::with_id("latency"), is_tiny);
    let share = |id| 100.0 * share_of_single(program, Work::with_id(id), is_tiny);
    [
        syncs_for_a_transaction(program),
        many,
        many_cleaning,
        one,
        one_cleaning,
        retired_readings(program, is_tiny),
        share("batches"),
        share("latency"),
    ]
}

fn syncs_for_a_transaction(program: &Path) -> f64 {
    // A queued write is one transaction, while one to a stream that is hosted here is two.
    let mut server = Server::init(program, "north", &[]);
    server.add_peer(&Server::init(program, "south", &[]), &[]);
    server.start(&[]);
    let counts = || {
        ["tidepost_syncs_total", "tidepost_sync_duration_seconds_count"]
            .map(|series| server.metric(series).unwrap_or(0.0))
    };
    let before = counts();
    for seed in 0..20 {
        assert_eq!(server.post_bytes("a@south", random_bytes(seed, 1 << 20), false), 202);
    }
    let after = counts();
    (after[0] - before[0]) / (after[1] - before[1])
}

/// The bytes that a host and its follower write for each payload byte, and cleaning's part of that.
fn disk_bytes(program: &Path, work: &Work, is_tiny: bool) -> [f64; 2] {
    let records =
        Records::new(work.format, work.record_bytes, work.count(System::Tidepost, is_tiny));
    let mut pair = Tidepost::start(program, work.route, work.format, Link::Direct);
    let written = Round::run(work, System::Tidepost, &mut pair, &records).disk_bytes;
    let cleaned = |server: &Server| server.metric("tidepost_cleaned_bytes_total").unwrap_or(0.0);
    let cleaned = cleaned(&pair.north) + cleaned(&pair.south);
    [written.unwrap_or(f64::NAN), cleaned / records.payload_bytes() as f64]
}

/// The size of a whole data directory, in MiB, that holds the readings of 200 sensors.
fn retired_readings(program: &Path, is_tiny: bool) -> f64 {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut readings = String::new();
    let mut time = 1_800_000_000_000_u64;
    while readings.len() < if is_tiny { READINGS_BYTES / 100 } else { READINGS_BYTES } {
        time += rng.u64(..50);
        let sensor = rng.u32(..200);
        let [pressure, temperature] = [400.0, 90.0].map(|most| rng.f64() * most);
        writeln!(
            readings,
            r#"{{"sensor":"pump-{sensor:03}","time":{time},"pressure":{pressure:.2},"temperature":{temperature:.1},"status":"ok"}}"#
        )
        .expect("a string takes any text");
    }
    let mut server = Server::init(program, "north", &[]);
    server.start(&["api.wait=60s"]);
    server.ok(&["append", "readings", "--create", "--file", &server.file("readings", &readings)]);
    server.ok(&["retire"]);
    server.stop();
    assert!(server.ok(&["read", "readings"]) == readings, "the readings have changed");
    server.disk_use("") as f64 / MIB
}
