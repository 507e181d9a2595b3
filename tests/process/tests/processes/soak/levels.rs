//! Samples the memory, open files and threads of each process of the soak test, to find leaks.
//!
//! The run is divided into quarters, and a quarter's level is the 90th percentile of its samples.
//! The last quarter may exceed the second only by a margin. The first is left out, because the
//! caches fill in it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use tidepost_tests::process::Usage;

use super::federation::{Federation, Process};

const EVERY: Duration = Duration::from_millis(500);

struct Gauge {
    name: &'static str,
    read: fn(&Usage) -> u64,
    /// By how much the last quarter may exceed the second.
    margin: u64,
}

const GAUGES: [Gauge; 3] = [
    // The store's largest table in memory fills to this size before it is written out.
    Gauge { name: "resident MiB", read: |usage| usage.resident_bytes >> 20, margin: 16 },
    Gauge { name: "open files", read: |usage| usage.open_files, margin: 8 },
    Gauge { name: "threads", read: |usage| usage.threads, margin: 4 },
];

struct Sample {
    at: Duration,
    pid: u32,
    usage: Usage,
}

#[derive(Default)]
pub(super) struct Levels {
    samples: BTreeMap<Process, Vec<Sample>>,
    last_at: Duration,
}

impl Levels {
    /// Takes a sample of each process that runs, if it is time. `at` counts from the start of the
    /// run.
    pub(super) fn sample(&mut self, federation: &Federation, at: Duration) {
        if at >= self.last_at + EVERY {
            for process in Process::all().filter(|process| federation[*process].is_running()) {
                let (pid, usage) = (federation[process].pid(), federation[process].usage());
                self.samples.entry(process).or_default().push(Sample { at, pid, usage });
            }
            self.last_at = at;
        }
    }

    /// The level of each quarter of the run. A quarter with no sample has 0.
    fn quarters(&self, process: Process, gauge: &Gauge) -> [u64; 4] {
        [0, 1, 2, 3].map(|quarter| {
            let span = self.last_at * quarter / 4..=self.last_at * (quarter + 1) / 4;
            let within = self.samples[&process].iter().filter(|sample| span.contains(&sample.at));
            let mut values: Vec<_> = within.map(|sample| (gauge.read)(&sample.usage)).collect();
            values.sort_unstable();
            values.get(values.len() * 9 / 10).copied().unwrap_or(0)
        })
    }

    /// What has grown by more than its margin, in these processes.
    pub(super) fn growth(&self, processes: &[Process]) -> Vec<String> {
        let grown = |process: Process, gauge: &Gauge| {
            let [_, settled, _, last] = self.quarters(process, gauge);
            (last > settled + gauge.margin)
                .then(|| format!("{} of {}: {settled} to {last}", gauge.name, process.name()))
        };
        processes
            .iter()
            .flat_map(|process| GAUGES.iter().filter_map(|gauge| grown(*process, gauge)))
            .collect()
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:10}{:>6}{:>7}", "by quarter", "lives", "cores")?;
        GAUGES.iter().try_for_each(|gauge| write!(f, "{:>20}", gauge.name))?;
        for (process, samples) in &self.samples {
            let lives = samples.chunk_by(|one, next| one.pid == next.pid);
            let processor: Duration =
                lives.clone().filter_map(<[_]>::last).map(|last| last.usage.processor).sum();
            let cores = processor.div_duration_f64(self.last_at);
            write!(f, "\n{:10}{:6}{cores:7.2}", process.name(), lives.count())?;
            for gauge in &GAUGES {
                write!(
                    f,
                    "{:>20}",
                    self.quarters(*process, gauge).map(|level| format!("{level:4}")).concat()
                )?;
            }
        }
        Ok(())
    }
}

#[test]
fn a_leak_is_growth_and_filling_caches_or_a_spike_are_not() {
    let growth = |level_at: fn(u64) -> u64| {
        let sample = |second| {
            let (level, processor) = (level_at(second), Duration::ZERO);
            let usage = Usage {
                resident_bytes: level << 20,
                open_files: level,
                threads: level,
                processor,
                written_bytes: 0,
            };
            Sample { at: Duration::from_secs(second), pid: 1, usage }
        };
        let samples = [(Process::Relay, (0..=400).map(sample).collect())].into();
        Levels { samples, last_at: Duration::from_secs(400) }.growth(&[Process::Relay])
    };
    assert_eq!(growth(|second| second.min(100)), [""; 0]);
    assert_eq!(growth(|second| if second == 390 { 500 } else { 20 }), [""; 0]);
    assert_eq!(growth(|second| second / 40), ["threads of relay: 4 to 9"]);
    assert_eq!(growth(|second| second / 10).len(), GAUGES.len());
}
