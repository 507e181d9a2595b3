//! The works of `compare`, at a single server and at a cluster in turn.

use std::path::Path;
use std::time::Duration;

use crate::compare::{Round, Timing, WORKS, Work};
use crate::median;
use crate::records::Records;
use crate::report::{rounded, table, verdict};
use crate::systems::{Route, System, Tidepost, in_sync};

/// The least share of a single server's rate.
const TARGET: f64 = 0.4;
const LEASE: Duration = Duration::from_secs(10);

pub(super) fn measure(program: &Path, rounds: u32, is_tiny: bool) -> String {
    let rows = WORKS.iter().filter(|work| work.timing != Timing::Drain).map(|work| {
        let records = Records::new(work.format, work.record_bytes, work.count(System::Tidepost, is_tiny));
        let rates: Vec<_> =
            (0..rounds).map(|_| [None, Some(LEASE)].map(|lease| rate(program, work, &records, lease))).collect();
        eprintln!("{}: {rates:.0?}", work.name);
        let [single, cluster] = [0, 1].map(|n| median(rates.iter().map(|round| round[n]).collect()));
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

/// With a lease, the host is a cluster.
fn rate(program: &Path, work: &Work, records: &Records, lease: Option<Duration>) -> f64 {
    // A follower would cost both the same, and so flatter the cluster.
    let route = if work.route == Route::HostToFollower { Route::AtHost } else { work.route };
    let mut host = Tidepost::start_as(program, route, work.format, false, lease);
    let epoch = |host: &Tidepost| lease.map(|_| host.north.json(&["cluster", "status"])["epoch"].clone());
    let (before, round) = (epoch(&host), Round::run(work, System::Tidepost, &mut host, records));
    assert!(
        before == epoch(&host) && lease.is_none_or(|_| in_sync(&host.north) == 3),
        "the cluster did not stay whole"
    );
    round.per_s
}
