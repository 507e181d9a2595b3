//! Tidepost's benchmarks. They run the `tidepost` that was built beside this program.

mod link;
mod plot;
mod queues;
mod throughput;

use clap::Parser;

#[derive(Parser)]
enum Benchmark {
    /// Records a second, from an HTTP client to a committed copy at the follower
    Throughput(throughput::Options),
    /// The share of a slow or long link that is used, and the queueing delay that is added to it
    Link,
    /// The time of each queue command with a million deltas queued, and with a tenth of that
    Queues,
    /// Plots the window and the ack delay while a link slows down and recovers
    Window { svg: std::path::PathBuf },
}

fn main() {
    let program = std::env::current_exe().expect("a program knows its path").with_file_name("tidepost");
    assert!(program.exists(), "there is no {}; run `cargo build --release --workspace` first", program.display());
    match Benchmark::parse() {
        Benchmark::Throughput(options) => throughput::run(&program, &options),
        Benchmark::Link => link::run(&program),
        Benchmark::Queues => queues::run(&program),
        Benchmark::Window { svg } => plot::draw(&link::slow_down_and_recover(&program), &svg),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Text that does not compress, as far as JSON allows.
fn noise(rng: &mut fastrand::Rng, length: usize) -> String {
    std::iter::repeat_with(|| rng.char(' '..='~')).filter(|c| !matches!(c, '"' | '\\')).take(length).collect()
}
