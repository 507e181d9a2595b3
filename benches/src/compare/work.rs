//! The workloads of `compare`, as data: the records, how they are written, what is timed, and the
//! ratio to the other systems that Tidepost should reach. The `cluster` benchmark reuses them.
//!
//! Each workload runs on two servers. For Tidepost these are the stream's *host*, which orders its
//! writes, and a *remote*, which forwards writes to the host and as a *follower* also keeps a copy.
//! Nothing here runs anything. Every `id` must be unique, since the results are kept by it.

use crate::base::records::Format;
use crate::systems::{Load, Publishing, Route, System};

/// The interval that a workload times.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// From the first write until the last record can be read.
    Throughput,
    /// From each write until that record can be read.
    Latency,
    /// From the second server's return until the last of a backlog can be read.
    Drain,
}

/// One workload, which is one row of the tables.
pub(crate) struct Work {
    /// The name that `--only` takes.
    pub(super) id: &'static str,
    /// The label in tables and charts.
    pub(crate) name: &'static str,
    pub(crate) timing: Timing,
    /// Which of Tidepost's servers is written to and which is read. NATS heeds only
    /// [`Route::AtHost`], and RabbitMQ none.
    pub(crate) route: Route,
    pub(crate) format: Format,
    pub(crate) record_bytes: usize,
    /// How many writers there are, and how many records go in a request.
    pub(super) load: Load,
    /// The number of records for each of [`System::PAIRS`], in that order, chosen so that each system
    /// runs for a few seconds. A system with 0 skips the workload.
    counts: [usize; 4],
    /// For a workload that only Tidepost runs, the id of the workload whose figures for the other
    /// systems it is compared with.
    pub(super) beside: Option<&'static str>,
    /// The least ratio of Tidepost's rate to each other system's.
    pub(super) targets: &'static [(System, f64)],
}

/// The system that latency is compared with, and the highest ratios of Tidepost's p50 and p99 to
/// that system's.
pub(super) const LATENCY_TARGET: (System, [f64; 2]) = (System::NatsAlways, [1.0, 1.25]);

/// The base workload, from which the others differ in a few fields.
pub(super) const BATCHES: Work = Work {
    id: "batches",
    name: "256 B in batches",
    timing: Timing::Throughput,
    route: Route::HostToFollower,
    format: Format::Binary,
    record_bytes: 256,
    load: Load::Batches { per_request: 1000 },
    counts: [3_000_000, 400_000, 20_000, 60_000],
    beside: None,
    targets: &[(System::Nats, 10.0), (System::NatsAlways, 75.0), (System::Rabbitmq, 25.0)],
};
/// A backlog that is queued in batches at the remote while the stream's host is stopped, and is
/// delivered when the host starts again.
const DRAIN: Work = Work {
    id: "drain",
    name: "Drain, queued in batches",
    timing: Timing::Drain,
    route: Route::RemoteToHost,
    counts: [200_000, 200_000, 10_000, 40_000],
    targets: &[(System::Nats, 3.0)],
    ..BATCHES
};

/// Every workload, in the order of the tables.
pub(crate) const WORKS: [Work; 9] = [
    BATCHES,
    Work {
        id: "source",
        name: "Batches with no second copy",
        route: Route::AtHost,
        counts: [3_000_000, 400_000, 20_000, 0],
        targets: &[(System::Nats, 1.0), (System::NatsAlways, 1.0)],
        ..BATCHES
    },
    Work {
        id: "json",
        name: "Batches as JSON",
        format: Format::Json,
        counts: [3_000_000, 0, 0, 0],
        beside: Some(BATCHES.id),
        ..BATCHES
    },
    Work {
        id: "remote",
        name: "Batches at the remote, and back",
        route: Route::ThereAndBack,
        counts: [2_000_000, 0, 0, 0],
        beside: Some(BATCHES.id),
        targets: &[(System::Nats, 5.0)],
        ..BATCHES
    },
    Work {
        id: "large",
        name: "4 KiB in batches",
        record_bytes: 4096,
        load: Load::Batches { per_request: 64 },
        counts: [192_000, 96_000, 8_000, 30_000],
        targets: &[(System::Nats, 2.0)],
        ..BATCHES
    },
    Work {
        id: "singles",
        name: "One a request, 256 writers",
        load: Load::Singles { writers: 256 },
        counts: [150_000, 100_000, 12_000, 40_000],
        targets: &[(System::Nats, 1.3), (System::NatsAlways, 6.0)],
        ..BATCHES
    },
    DRAIN,
    Work {
        id: "drain-singles",
        name: "Drain, queued one at a time",
        load: Load::Singles { writers: 1 },
        counts: [100_000, 0, 0, 0],
        beside: Some(DRAIN.id),
        ..DRAIN
    },
    Work {
        id: "latency",
        name: "One at a time",
        timing: Timing::Latency,
        load: Load::Singles { writers: 1 },
        counts: [3000, 3000, 3000, 1000],
        targets: &[],
        ..BATCHES
    },
];

impl Work {
    /// The workload with this id, which must be one of [`WORKS`].
    pub(crate) fn with_id(id: &str) -> &'static Self {
        WORKS.iter().find(|work| work.id == id).expect("a workload has this id")
    }

    /// The ways to publish that are tried, of which the fastest counts.
    pub(super) fn ways(&self, system: System) -> &'static [Publishing] {
        match (system, self.timing, self.load) {
            (System::Nats | System::NatsAlways, Timing::Throughput, Load::Batches { .. }) => {
                &Publishing::ALL
            }
            _ => &[Publishing::Pipelined],
        }
    }

    /// The number of records that the system is given.
    pub(crate) fn count(&self, system: System, is_tiny: bool) -> usize {
        let count = self.counts[system as usize];
        if is_tiny { count.div_ceil(100).min(3000) } else { count }
    }
}
