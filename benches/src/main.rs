//! Tidepost's benchmarks. They run the `tidepost` that was built beside this program.

mod throughput;

use clap::Parser;

#[derive(Parser)]
enum Benchmark {
    /// Records a second, from an HTTP client to a committed copy at the follower
    Throughput(throughput::Options),
}

fn main() {
    let program = std::env::current_exe().expect("a program knows its path").with_file_name("tidepost");
    assert!(program.exists(), "there is no {}; run `cargo build --release --workspace` first", program.display());
    match Benchmark::parse() {
        Benchmark::Throughput(options) => throughput::run(&program, &options),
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
