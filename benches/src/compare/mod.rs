//! The `compare` benchmark: Tidepost beside NATS JetStream, RabbitMQ and Electric's Durable
//! Streams server.
//!
//! In every round each system runs each workload (a [`Work`]) in turn, on two new servers. This
//! file holds the arguments and that loop, and writes `compare.md` and `compare.svg`. A system that
//! is not installed is reported as missing, which is an error only if `--systems` asks for it.
//!
//! - `alone` has the workloads that one server runs beside Electric, which does not replicate.
//! - `work` lists the workloads and their targets.
//! - `round` times one system at one workload, and panics unless every record is read back intact.
//! - `results` collects the rounds, and reduces them to medians.
//! - `table` and `chart` format the results as Markdown and as SVG, and measure nothing.

mod alone;
mod chart;
mod results;
mod round;
mod table;
mod work;

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::PossibleValuesParser;

use self::results::Results;
pub(crate) use self::round::Round;
pub(crate) use self::work::{Timing, WORKS, Work};
use crate::base::records::Records;
use crate::systems::{Link, Programs, System, Tidepost};

/// The arguments of `compare`.
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only these works
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(work_ids()))]
    only: Vec<String>,
    /// Run only these systems, and fail if one is missing
    #[arg(long, value_delimiter = ',')]
    systems: Vec<System>,
    /// Where compare.md and compare.svg are written
    #[arg(long, default_value = "target/benches")]
    out: PathBuf,
}

impl Options {
    fn wants(&self, work: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|id| id == work)
    }
}

fn work_ids() -> Vec<&'static str> {
    WORKS.iter().map(|work| work.id).chain(alone::WORKS.iter().map(|work| work.id)).collect()
}

/// Runs all rounds, prints the tables and writes both files. With `is_tiny` there is one small
/// round.
pub(crate) fn run(programs: &Programs, options: &Options, is_tiny: bool) -> Result<(), String> {
    let mut results = Results::default();
    for &system in System::value_variants()
        .iter()
        .filter(|system| options.systems.is_empty() || options.systems.contains(system))
    {
        let version = programs.version(system);
        if let Err(missing) = &version
            && !options.systems.is_empty()
        {
            return Err(format!("{} cannot run, since {missing}", system.name()));
        }
        results.versions.insert(system, version);
    }
    let out = |name| options.out.join(name);
    let unwritable =
        |error| format!("cannot write to {}: {error}; give another --out", options.out.display());
    std::fs::create_dir_all(&options.out).map_err(unwritable)?;
    for round in 1..=if is_tiny { 1 } else { options.rounds } {
        for work in WORKS.iter().filter(|work| options.wants(work.id)) {
            eprintln!("round {round}: {}", work.name);
            run_work(programs, work, is_tiny, &mut results);
        }
        for work in alone::WORKS.iter().filter(|work| options.wants(work.id)) {
            eprintln!("round {round}: {}", work.name);
            for system in results.present_of(&System::ALONE) {
                let per_s = work.run(&programs.start_alone(system).target(), is_tiny);
                eprintln!("  {}: {per_s:.0} a second", system.name());
                results.alone.entry((work.id, system)).or_default().push(per_s);
            }
        }
    }
    let tables = table::all(&results);
    print!("{tables}");
    std::fs::write(out("compare.md"), tables).map_err(unwritable)?;
    std::fs::write(out("compare.svg"), chart::draw(&results)).map_err(unwritable)
}

/// Runs one round of a workload on every system that is installed, once for each of its ways to
/// publish. Beside Tidepost it also measures plain file writes of the same records.
fn run_work(programs: &Programs, work: &Work, is_tiny: bool, results: &mut Results) {
    let count = |system| work.count(system, is_tiny);
    let all = Records::new(
        work.format,
        work.record_bytes,
        System::PAIRS.map(count).into_iter().max().unwrap_or(0),
    );
    for system in results.present_of(&System::PAIRS).into_iter().filter(|system| count(*system) > 0)
    {
        let records = all.first(count(system));
        for &way in work.ways(system) {
            let round = Round::run(
                work,
                system,
                &mut *programs.start(system, way, work.route, work.format),
                &records,
            );
            eprintln!("  {}, {}: {:.0} a second", system.name(), way.name(), round.per_s);
            results.rounds.entry((work.id, system, way)).or_default().push(round);
        }
        if system == System::Tidepost {
            results.plain.entry(work.id).or_default().push(Round::plain(work, &records));
            results
                .link_bytes
                .entry(work.id)
                .or_insert_with(|| link_bytes(programs, work, &records));
        }
    }
}

/// The bytes on the connection between Tidepost's two servers for each payload byte. The proxy that
/// counts them is slow, so this is a separate, untimed round with a tenth of the records.
fn link_bytes(programs: &Programs, work: &Work, all: &Records) -> f64 {
    let mut pair = Tidepost::start(programs.tidepost(), work.route, work.format, Link::Counted);
    let records = all.first(all.count().div_ceil(10));
    let before = pair.link_bytes();
    Round::run(work, System::Tidepost, &mut pair, &records);
    (pair.link_bytes() - before) as f64 / records.payload_bytes() as f64
}
