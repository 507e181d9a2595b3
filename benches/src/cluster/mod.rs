//! The `cluster` benchmark. A cluster is one Tidepost server that runs on several machines, called
//! members. One member, the coordinator, is the leader and serves all requests.
//!
//! - `failover` times how long writes stop when the coordinator is killed.
//! - `throughput` compares a cluster's rate of writes with a single server's.
//!
//! This file has the arguments, runs those two parts and prints their tables. Each round starts a
//! new cluster of three processes on loopback, so all members share one disk and no network delay
//! is measured. A round in which a record is lost or repeated panics, and gives no figure.

mod failover;
mod throughput;

use std::path::Path;

pub(crate) use self::throughput::share_of_single;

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

/// Runs the chosen parts. With `is_tiny`, each has one small round.
pub(crate) fn run(program: &Path, options: &Options, is_tiny: bool) {
    let rounds = if is_tiny { 1 } else { options.rounds };
    if options.only != Some(Part::Throughput) {
        println!("{}", failover::measure(program, rounds, is_tiny));
    }
    if options.only != Some(Part::Failover) {
        println!("{}", throughput::measure(program, rounds, is_tiny));
    }
}
