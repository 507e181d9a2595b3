//! Holds every round that `compare` has measured, and reduces rounds to medians for the tables and
//! the chart. A round is one timed run of one system at one workload. Nothing here measures or
//! prints.
//!
//! NATS has several ways to publish in bulk. Where a system was tried with more than one, its
//! fastest way counts, so that no comparison gains from a poor choice for the other system.

use std::collections::BTreeMap;

use super::round::Round;
use super::work::{WORKS, Work};
use crate::base::report::median;
use crate::systems::{Publishing, System};

/// All measurements so far. The `&str` in a key is the id of a workload.
#[derive(Default)]
pub(super) struct Results {
    /// Each system that was asked for, with its version or the reason that it cannot run.
    pub(super) versions: BTreeMap<System, Result<String, &'static str>>,
    /// The rounds of each workload, system and way to publish.
    pub(super) rounds: BTreeMap<(&'static str, System, Publishing), Vec<Round>>,
    /// The rate in each round of a workload that one server runs alone.
    pub(super) alone: BTreeMap<(&'static str, System), Vec<f64>>,
    /// The rounds of plain file writes with no server, which show the limit of the disk.
    pub(super) plain: BTreeMap<&'static str, Vec<Round>>,
    /// The bytes on Tidepost's link for each payload byte.
    pub(super) link_bytes: BTreeMap<&'static str, f64>,
}

/// The rounds of one system at one workload, with one way to publish. There is at least one round.
#[derive(Clone, Copy)]
pub(super) struct Figure<'a> {
    pub(super) rounds: &'a [Round],
    pub(super) way: Publishing,
}

impl Figure<'_> {
    /// The median rate, in records a second.
    pub(super) fn per_s(self) -> f64 {
        median(self.rounds.iter().map(|round| round.per_s).collect())
    }

    /// The medians of the rounds' p50 and p99 latencies, in microseconds.
    pub(super) fn latency_us(self) -> [f64; 2] {
        [0, 1].map(|n| median(self.rounds.iter().map(|round| round.latency_us[n]).collect()))
    }

    /// The median of a measure, or `None` if any round lacks it.
    pub(super) fn median_of(self, measure: impl Fn(&Round) -> Option<f64>) -> Option<f64> {
        self.rounds.iter().map(measure).collect::<Option<_>>().map(median)
    }

    /// The rates of the slowest round and the fastest.
    pub(super) fn range_per_s(self) -> [f64; 2] {
        let rates = || self.rounds.iter().map(|round| round.per_s);
        [rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max)]
    }
}

impl Results {
    /// Those of `systems` that can run.
    pub(super) fn present_of(&self, systems: &[System]) -> Vec<System> {
        let can_run = |system: &System| self.versions.get(system).is_some_and(Result::is_ok);
        systems.iter().copied().filter(can_run).collect()
    }

    /// Whether the system was wanted and cannot run. One that `--systems` left out is not missing.
    pub(super) fn is_missing(&self, system: System) -> bool {
        self.versions.get(&system).is_some_and(Result::is_err)
    }

    /// The workloads that were run.
    pub(super) fn works(&self) -> impl Iterator<Item = &'static Work> {
        WORKS.iter().filter(|work| self.rounds.keys().any(|(id, ..)| *id == work.id))
    }

    /// The figure of the system's fastest way to publish at the workload `id`, or `None` if the
    /// system did not run it.
    fn of_id(&self, id: &str, system: System) -> Option<Figure<'_>> {
        let ways = self.rounds.iter().filter(|((work, of, _), _)| (*work, *of) == (id, system));
        ways.map(|((.., way), rounds)| Figure { rounds, way: *way })
            .max_by(|a, b| a.per_s().total_cmp(&b.per_s()))
    }

    /// The figure that the tables show for this system at this workload.
    pub(super) fn of(&self, work: &Work, system: System) -> Option<Figure<'_>> {
        self.of_id(work.id, system)
    }

    /// The figure of the system `peer` with which Tidepost's at this workload is compared. For a
    /// workload that only Tidepost runs, it comes from the one that `work.beside` names.
    pub(super) fn beside(&self, work: &Work, peer: System) -> Option<Figure<'_>> {
        self.of_id(work.beside.unwrap_or(work.id), peer)
    }

    /// The figure of plain file writes, whose `way` means nothing. This panics unless Tidepost has
    /// run the workload.
    pub(super) fn plain(&self, work: &Work) -> Figure<'_> {
        Figure { rounds: &self.plain[work.id], way: Publishing::Pipelined }
    }
}
