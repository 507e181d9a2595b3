//! Measures what replication inside a cluster costs. A cluster is one server on several machines,
//! whose coordinator (its leader) acknowledges a write only once every in-sync member has it on
//! disk.
//!
//! The workloads of `compare`, apart from those that drain a backlog, run at a single server and at
//! a cluster of three in turn. A round panics if the cluster changed its coordinator meanwhile, or
//! ends with a member out of sync, since its rate would not be that of three copies.

use std::path::Path;
use std::time::Duration;

use crate::base::records::Records;
use crate::base::report::median;
use crate::base::report::{rounded, table, verdict};
use crate::compare::{Round, Timing, WORKS, Work};
use crate::systems::{Link, Route, System, Tidepost, in_sync};

/// The least share of a single server's rate that a cluster should reach.
const TARGET: f64 = 0.4;
/// A lease long enough that load causes no failover.
const LEASE: Duration = Duration::from_secs(10);

/// Returns the table, with a row for each workload.
pub(super) fn measure(program: &Path, rounds: u32, is_tiny: bool) -> String {
    let rows = WORKS.iter().filter(|work| work.timing != Timing::Drain).map(|work| {
        let records =
            Records::new(work.format, work.record_bytes, work.count(System::Tidepost, is_tiny));
        let rates: Vec<_> = (0..rounds)
            .map(|_| [None, Some(LEASE)].map(|lease| rate(program, work, &records, lease)))
            .collect();
        eprintln!("{}: {rates:.0?}", work.name);
        let [single, cluster] =
            [0, 1].map(|n| median(rates.iter().map(|round| round[n]).collect()));
        let share = cluster / single;
        vec![
            work.name.into(),
            rounded(single),
            rounded(cluster),
            format!("{:.0}%", 100.0 * share),
            verdict(share >= TARGET).into(),
        ]
    });
    table(["Records a second", "A single server", "Three members", "Share", ""], rows)
}

/// Runs one round of each, and returns a cluster's rate as a share of a single server's.
pub(crate) fn share_of_single(program: &Path, work: &Work, is_tiny: bool) -> f64 {
    let records =
        Records::new(work.format, work.record_bytes, work.count(System::Tidepost, is_tiny));
    let [single, cluster] = [None, Some(LEASE)].map(|lease| rate(program, work, &records, lease));
    cluster / single
}

/// Runs one round, and returns its records a second. With a `lease`, the stream's host (the server
/// that orders its writes) is a cluster, and with `None` a single server.
fn rate(program: &Path, work: &Work, records: &Records, lease: Option<Duration>) -> f64 {
    // The records are read at the host. Copying them to a second server would slow the single
    // server and the cluster equally, and so make the cluster look better than it is.
    let route = if work.route == Route::HostToFollower { Route::AtHost } else { work.route };
    let mut host = Tidepost::start_as(program, route, work.format, Link::Direct, lease);
    // The epoch rises whenever a member becomes the coordinator.
    let epoch =
        |host: &Tidepost| lease.map(|_| host.north.json(&["cluster", "status"])["epoch"].clone());
    let before = epoch(&host);
    let round = Round::run(work, System::Tidepost, &mut host, records);
    assert!(
        before == epoch(&host) && lease.is_none_or(|_| in_sync(&host.north) == 3),
        "the cluster did not stay whole"
    );
    round.per_s
}
