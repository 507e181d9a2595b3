//! Measures a failover: the time from `kill -9` of a cluster's coordinator (its leader) until
//! another member has acknowledged a write.
//!
//! The coordinator holds a lease, which it renews while it runs. The other members, the standbys,
//! may take over only once that lease has run out, so several lengths of lease are tried. Each
//! round starts a new cluster of three on loopback, and checks afterwards that no acknowledged
//! record was lost or repeated.

use std::path::Path;
use std::time::{Duration, Instant};

use reqwest::Method;
use tidepost_tests::process::{Server, wait_for};

use crate::base::report::median;
use crate::base::report::{table, verdict};
use crate::systems::Cluster;

/// The leases that are tried, in seconds.
const LEASES_S: [u64; 3] = [1, 3, 10];
/// The seconds that a failover may take beyond the lease.
const TARGET_S: f64 = 2.0;
const STREAM: &str = "bench";

/// Returns the table, with a row for each lease.
pub(super) fn measure(program: &Path, rounds: u32, is_tiny: bool) -> String {
    let rows = LEASES_S[..if is_tiny { 1 } else { LEASES_S.len() }].iter().map(|&lease_s| {
        let lease = Duration::from_secs(lease_s);
        // A failover's time depends on how long ago the lease was renewed. So each round writes for
        // a different time, from a quarter to a half of the lease, before its kill.
        let times = (0..rounds)
            .map(|round| fail_over(program, lease, lease / 4 + lease / 4 * round / rounds));
        let mut times: Vec<_> = times.map(|time| time.as_secs_f64()).collect();
        eprintln!("a lease of {lease_s} s: {times:.2?}");
        times.sort_by(f64::total_cmp);
        let slowest = times[times.len() - 1];
        let target = lease_s as f64 + TARGET_S;
        let figures = [times[0], median(times), slowest].map(|time| format!("{time:.2} s"));
        [
            &[format!("{lease_s} s")][..],
            &figures,
            &[format!("at most {target} s"), verdict(slowest <= target).into()],
        ]
        .concat()
    });
    table(["Lease", "Fastest", "Median", "Slowest", "Target", ""], rows)
}

/// Writes for the time `writing`, kills the coordinator, and returns the time from the kill until a
/// standby has committed a write.
fn fail_over(program: &Path, lease: Duration, writing: Duration) -> Duration {
    let mut first = Server::init(program, "north", &[]);
    let cluster = Cluster::around(&mut first, program, lease, &[]);
    first.ok(&["create", STREAM]);
    let began = Instant::now();
    let mut written = 0;
    while began.elapsed() < writing {
        assert!(commits(&first, written), "the coordinator did not take a write");
        written += 1;
    }
    let killed = Instant::now();
    first.kill();
    let next = wait_for("a new coordinator", || {
        cluster.standbys.iter().find(|member| commits(member, written))
    });
    let took = killed.elapsed();
    let records = next.ok(&["read", STREAM]);
    assert!(
        records.lines().eq((0..=written).map(|n| n.to_string())),
        "a record is lost, repeated or out of order"
    );
    took
}

/// Posts a record, and returns whether the member committed it. Its idempotency key makes a retry
/// safe.
fn commits(member: &Server, number: u64) -> bool {
    let request = member
        .request(Method::POST, &format!("/v1/stream/{STREAM}"))
        .header("idempotency-key", number);
    request.json(&[number]).send().is_ok_and(|answer| answer.status() == 204)
}
