//! The command line of Tidepost's benchmarks, with one subcommand for each benchmark.
//!
//! Each benchmark starts real servers on loopback, with their data under `TMPDIR`, and prints
//! Markdown tables. A server that fails, or a record that is read back wrong, causes a panic, while
//! a missed target is only marked in its table. The program under test is the `tidepost` that was
//! built beside this one, unless `--program` names another.
//!
//! `compare`, `scale`, `commands`, `cluster`, `history`, `link`, `queues`, `recovery` and `storage`
//! each hold the benchmark of that name. `link` also takes the samples that `plot` draws, and
//! `embedded` is a part of `commands`.
//! `systems` starts and drives the servers, and `base` has the records and the formatting.
//! `docs/performance.md` gives the methods and the results.

mod base;
mod cluster;
mod commands;
mod compare;
mod embedded;
mod history;
mod link;
mod plot;
mod queues;
mod recovery;
mod scale;
mod storage;
mod systems;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

// The comments on the fields and variants below are the text of `--help`.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// One round at a tiny size, which shows only that the benchmark runs
    #[arg(long, global = true)]
    tiny: bool,
    /// Another build to measure
    #[arg(long, global = true, env = "TIDEPOST_BIN")]
    program: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Throughput and latency beside NATS, RabbitMQ and Electric's Durable Streams server
    Compare(compare::Options),
    /// A long backlog, many peers, many streams, relays and idling, each also at a small size
    Scale(scale::Options),
    /// The rate of each command and each kind of read, at two sizes
    Commands,
    /// The time for a cluster to fail over, and its throughput beside a single server's
    Cluster(cluster::Options),
    /// Appends, starts, memory and pages with 1 and 10 million records of history, with retirement
    /// on and off
    History,
    /// The share of a slow or long link that is used, and the queueing delay that is added to it
    Link,
    /// The time of each queue command with a million deltas queued, and with a tenth of that
    Queues,
    /// The time and memory to recover a host's history, beside copying it to a new follower
    Recovery(recovery::Options),
    /// The fsyncs, the bytes written and the space that data costs, beside another build
    Storage(storage::Options),
    /// Plots the window and the ack delay while a link slows down and recovers
    Window { svg: PathBuf },
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the chosen benchmark. An error means that a program is missing or that the results of
/// `compare` could not be written.
fn run(Cli { benchmark, tiny, program }: Cli) -> Result<(), String> {
    let beside =
        || std::env::current_exe().expect("a program knows its path").with_file_name("tidepost");
    let program = program.unwrap_or_else(beside);
    if !program.is_file() {
        return Err(format!(
            "there is no {}; run `cargo build --release --workspace` first",
            program.display()
        ));
    }
    match benchmark {
        Benchmark::Compare(options) => {
            compare::run(&systems::Programs::find(program), &options, tiny)?
        }
        Benchmark::Scale(options) => scale::run(&program, &options, tiny),
        Benchmark::Commands => commands::run(&program, tiny),
        Benchmark::Cluster(options) => cluster::run(&program, &options, tiny),
        Benchmark::History => history::run(&program, tiny),
        Benchmark::Link => link::run(&program, tiny),
        Benchmark::Queues => queues::run(&program, tiny),
        Benchmark::Recovery(options) => recovery::run(&program, &options, tiny),
        Benchmark::Storage(options) => storage::run(&program, &options, tiny),
        Benchmark::Window { svg } => plot::draw(&link::slow_down_and_recover(&program), &svg),
    }
    Ok(())
}
