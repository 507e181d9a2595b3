//! The `cluster` benchmark, for one server that runs on three machines with a leader, called the
//! coordinator. This file holds the arguments and runs the two parts: the time to fail over, and
//! the throughput beside a single server's.

mod failover;
mod throughput;

use std::path::Path;

/// The arguments of `cluster`.
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only this part
    #[arg(long)]
    only: Option<Part>,
}

/// A part of the benchmark, for `--only`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Failover,
    Throughput,
}

pub(crate) fn run(program: &Path, options: &Options, is_tiny: bool) {
    let rounds = if is_tiny { 1 } else { options.rounds };
    if options.only != Some(Part::Throughput) {
        println!("{}", failover::measure(program, rounds, is_tiny));
    }
    if options.only != Some(Part::Failover) {
        println!("{}", throughput::measure(program, rounds, is_tiny));
    }
}
