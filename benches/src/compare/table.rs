//! Formats the results of `compare`, the benchmark of Tidepost beside other systems, as
//! Markdown tables. [`all`] joins the tables, which are made from the medians in [`Results`].
//! Nothing here measures or prints.
//!
//! A system that is not installed shows as "missing", and is never judged against a target. In the
//! titles, a delta is one write request, and the plain limit is the rate at which two files take
//! the same bytes with fsync and no server.

use super::alone;
use super::results::{Figure, Results};
use super::work::{LATENCY_TARGET, Timing, Work};
use crate::base::report::{median, rounded, table, verdict};
use crate::systems::System;

/// The versions of the systems, followed by every table.
pub(super) fn all(results: &Results) -> String {
    let versions = results.versions.iter().map(|(system, version)| match version {
        Ok(version) => format!("- {}: {version}\n", system.name()),
        Err(missing) => format!("- {}: missing, since {missing}\n", system.name()),
    });
    [
        versions.collect(),
        speeds(results),
        targets(results),
        costs(results),
        disk_bytes(results),
        ways(results),
        beside_electric(results),
    ]
    .join("\n")
}

/// A table with a row for each workload and a column for each system.
fn by_system(
    results: &Results,
    title: &str,
    rows: impl Iterator<Item = &'static Work>,
    cell: impl Fn(&Work, Figure<'_>) -> String,
) -> String {
    let rows = rows.map(|work| {
        let cells = System::PAIRS.map(|system| match results.of(work, system) {
            Some(figure) => cell(work, figure),
            None if results.is_missing(system) && work.beside.is_none() => "missing".into(),
            None => String::new(),
        });
        [work.name.into()].into_iter().chain(cells).collect()
    });
    table([title].into_iter().chain(System::PAIRS.map(System::name)), rows)
}

/// The rate of each system, or for a workload that times latency its p50 and p99.
fn speeds(results: &Results) -> String {
    by_system(results, "Records a second", results.works(), |work, figure| match work.timing {
        Timing::Latency => format!("{} µs", figure.latency_us().map(rounded).join(" / ")),
        Timing::Throughput | Timing::Drain => rounded(figure.per_s()),
    })
}

/// Each system's write amplification, at the workloads that all systems run.
fn disk_bytes(results: &Results) -> String {
    let works = results.works().filter(|work| work.beside.is_none());
    by_system(results, "Disk bytes for a payload byte", works, |_, figure| {
        known(figure.median_of(|round| round.disk_bytes))
    })
}

/// Formats a measure that not every platform gives.
fn known(value: Option<f64>) -> String {
    value.map_or("unknown".into(), rounded)
}

/// The ratios of Tidepost's figures to the other systems', beside their targets.
fn targets(results: &Results) -> String {
    let mut rows = Vec::new();
    for (work, ours) in
        results.works().filter_map(|work| Some((work, results.of(work, System::Tidepost)?)))
    {
        // `judged` is the ratio and whether it meets the target, or `None` if `peer` has no figure.
        let mut row = |name, peer: System, target: String, judged: Option<(f64, bool)>| {
            let absent = if results.is_missing(peer) { "missing" } else { "not run" };
            let (ratio, met) =
                judged.map_or((absent.into(), ""), |(ratio, met)| (rounded(ratio), verdict(met)));
            rows.push(vec![name, peer.name().into(), ratio, target, met.into()]);
        };
        for &(peer, least) in work.targets {
            let ratio = results.beside(work, peer).map(|theirs| ours.per_s() / theirs.per_s());
            row(
                work.name.into(),
                peer,
                format!("at least {least}"),
                ratio.map(|ratio| (ratio, ratio >= least)),
            );
        }
        let (peer, most) = LATENCY_TARGET;
        for (n, percentile) in
            ["p50", "p99"].into_iter().enumerate().filter(|_| work.timing == Timing::Latency)
        {
            let ratio = results
                .beside(work, peer)
                .map(|theirs| ours.latency_us()[n] / theirs.latency_us()[n]);
            let name = format!("{}, {percentile}", work.name);
            row(
                name,
                peer,
                format!("at most {}", most[n]),
                ratio.map(|ratio| (ratio, ratio <= most[n])),
            );
        }
    }
    table(["Work", "Against", "Ratio", "Target", ""], rows)
}

/// The spread of Tidepost's rounds, and its use of the disk and the link.
fn costs(results: &Results) -> String {
    let rows = results.works().filter_map(|work| {
        let ours = results.of(work, System::Tidepost)?;
        Some(vec![
            work.name.into(),
            ours.range_per_s().map(rounded).join(" to "),
            format!("{:.0}%", 100.0 * ours.per_s() / results.plain(work).per_s()),
            known(ours.median_of(|round| round.syncs)),
            known(ours.median_of(|round| round.disk_bytes)),
            rounded(results.link_bytes[work.id]),
        ])
    });
    table(
        [
            "Tidepost",
            "Slowest to fastest round",
            "Share of the plain limit",
            "Syncs a delta",
            "Disk bytes a byte",
            "Link bytes a byte",
        ],
        rows,
    )
}

/// The rate of each way to publish to NATS, and the way that the other tables count.
fn ways(results: &Results) -> String {
    let mut rows = Vec::new();
    for work in results.works() {
        for system in System::PAIRS.into_iter().filter(|system| work.ways(*system).len() > 1) {
            let rates = work.ways(system).iter().filter_map(|&way| {
                Some(rounded(
                    Figure { rounds: results.rounds.get(&(work.id, system, way))?, way }.per_s(),
                ))
            });
            if let Some(best) = results.of(work, system) {
                let name = [format!("{}, {}", work.name, system.name())];
                rows.push(name.into_iter().chain(rates).chain([best.way.name().into()]).collect());
            }
        }
    }
    table(["Ways to publish", "Pipelined", "Atomic batches", "Fast ingest", "Counted"], rows)
}

/// The rates of one Tidepost server and of Electric's, and their ratio beside its target.
fn beside_electric(results: &Results) -> String {
    let rows = alone::WORKS.iter().filter_map(|work| {
        let rate = |system| results.alone.get(&(work.id, system)).cloned().map(median);
        let ours = rate(System::Tidepost)?;
        let theirs = rate(System::Electric);
        let absent = if results.is_missing(System::Electric) { "missing" } else { "not run" };
        let ratio = theirs.map(|theirs| ours / theirs);
        Some(vec![
            work.name.into(),
            rounded(ours),
            theirs.map_or(absent.into(), rounded),
            ratio.map(rounded).unwrap_or_default(),
            format!("at least {}", work.target),
            ratio.map_or("", |ratio| verdict(ratio >= work.target)).into(),
        ])
    });
    table(["One server, a second", "Tidepost", "Electric", "Ratio", "Target", ""], rows)
}
