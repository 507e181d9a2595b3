//! Times one system at one workload, once, on a pair of servers that the caller has started.
//! Records are written at the pair's first server and read at its second. The pair must hold no
//! records yet.
//!
//! A round also counts fsyncs and disk bytes. It panics unless every record can be read back once,
//! unchanged and in order; for throughput, that check is outside the timed part.

use std::time::{Duration, Instant};

use tidepost_tests::process::wait_until;

use super::work::{BATCHES, Timing, Work};
use crate::base::disk;
use crate::base::records::{Audit, Records};
use crate::systems::{Load, Pair, System};

/// The measurements of one round.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Round {
    /// Records a second.
    pub(crate) per_s: f64,
    /// The p50 and p99 in microseconds, or zeros if the workload does not time latency.
    pub(super) latency_us: [f64; 2],
    /// The bytes written to the device for each payload byte, if the platform reports them.
    pub(crate) disk_bytes: Option<f64>,
    /// The fsyncs of both servers for each write request, if the system reports them.
    pub(super) syncs: Option<f64>,
}

impl Round {
    fn of_rate(records: &Records, took: Duration) -> Self {
        Self { per_s: records.count() as f64 / took.as_secs_f64(), ..Self::default() }
    }

    /// A round from the latency of each record. The records went one after another, so the sum of
    /// `times` gives the rate.
    fn of_latencies(records: &Records, mut times: Vec<Duration>) -> Self {
        times.sort();
        let latency_us =
            [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6);
        Self { latency_us, ..Self::of_rate(records, times.iter().sum()) }
    }

    /// Times the same bytes with no server: a write and an fsync for each of two copies.
    pub(super) fn plain(work: &Work, records: &Records) -> Self {
        disk::settle();
        match work.timing {
            Timing::Latency => Self::of_latencies(records, disk::plain_latencies(records)),
            Timing::Throughput => {
                Self::of_rate(records, disk::plain_copies(records, work.load.in_flight()))
            }
            // A backlog can be sent in large batches, however it was written.
            Timing::Drain => {
                Self::of_rate(records, disk::plain_copies(records, BATCHES.load.in_flight()))
            }
        }
    }

    /// Writes `records` to `pair` as `work` says, and times that. `system` is the one that `pair`
    /// runs.
    pub(crate) fn run(work: &Work, system: System, pair: &mut dyn Pair, records: &Records) -> Self {
        disk::settle();
        let written = disk::written_bytes();
        let syncs = pair.syncs();
        let mut round = match work.timing {
            Timing::Latency => Self::of_latencies(records, pair.one_at_a_time(records)),
            Timing::Drain => Self::of_rate(records, drain(system, pair, records, work.load)),
            Timing::Throughput => {
                let began = Instant::now();
                pair.write(records, work.load);
                wait_until("the last record", || pair.readable() >= records.count());
                Self::of_rate(records, began.elapsed())
            }
        };
        // Each of Tidepost's write requests becomes one delta, which is its unit of an atomic
        // write.
        let deltas = match work.load {
            Load::Batches { per_request } => records.count().div_ceil(per_request),
            Load::Singles { .. } => records.count(),
        };
        // A restart resets a server's count, which loses only the fsyncs that created the stream.
        round.syncs = syncs
            .zip(pair.syncs())
            .map(|(before, after)| (after - before).max(0.0) / deltas as f64);
        disk::settle();
        round.disk_bytes = written
            .zip(disk::written_bytes())
            .map(|(before, after)| (after - before) as f64 / records.payload_bytes() as f64);
        // A latency round has already checked each record as it read it.
        if work.timing != Timing::Latency {
            assert_eq!(
                pair.readable(),
                records.count(),
                "there are more records than were written"
            );
            pair.read(&mut Audit::new(records, work.load.writers()));
        }
        round
    }
}

/// Queues the records while the second server is stopped, and times their delivery once it returns.
///
/// Tidepost is timed from the start of its process. Another system is timed only from its first
/// record, since its start and its reconnection timers would otherwise be most of the figure.
fn drain(system: System, pair: &mut dyn Pair, records: &Records, load: Load) -> Duration {
    pair.stop_second();
    pair.write(records, load);
    disk::settle();
    let mut began = Instant::now();
    pair.start_second();
    if system != System::Tidepost {
        // The clock restarts at each look, so it runs from the look that finds a record.
        wait_until("the first record", || {
            began = Instant::now();
            pair.readable() > 0
        });
    }
    wait_until("the last record", || pair.readable() >= records.count());
    began.elapsed()
}
