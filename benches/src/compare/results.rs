//! The rounds of a run, and the medians that stand for them.

use std::collections::BTreeMap;

use super::round::Round;
use super::work::{WORKS, Work};
use crate::median;
use crate::systems::{Publishing, System};

#[derive(Default)]
pub(super) struct Results {
    /// Each system that was asked for, with its version or the programs that are missing.
    pub(super) versions: BTreeMap<System, Result<String, &'static str>>,
    /// All by the id of the work.
    pub(super) rounds: BTreeMap<(&'static str, System, Publishing), Vec<Round>>,
    pub(super) plain: BTreeMap<&'static str, Vec<Round>>,
    pub(super) link_bytes: BTreeMap<&'static str, f64>,
}

/// The rounds of one system at one work.
#[derive(Clone, Copy)]
pub(super) struct Figure<'a> {
    pub(super) rounds: &'a [Round],
    pub(super) way: Publishing,
}

impl Figure<'_> {
    pub(super) fn per_s(self) -> f64 {
        median(self.rounds.iter().map(|round| round.per_s).collect())
    }

    /// Of the p50s and the p99s.
    pub(super) fn latency_us(self) -> [f64; 2] {
        [0, 1].map(|n| median(self.rounds.iter().map(|round| round.latency_us[n]).collect()))
    }

    pub(super) fn median_of(self, measure: impl Fn(&Round) -> Option<f64>) -> Option<f64> {
        self.rounds.iter().map(measure).collect::<Option<_>>().map(median)
    }

    /// The slowest round and the fastest.
    pub(super) fn range_per_s(self) -> [f64; 2] {
        let rates = || self.rounds.iter().map(|round| round.per_s);
        [rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max)]
    }
}

impl Results {
    pub(super) fn present(&self) -> Vec<System> {
        self.versions.iter().filter(|(_, version)| version.is_ok()).map(|(system, _)| *system).collect()
    }

    pub(super) fn is_missing(&self, system: System) -> bool {
        self.versions.get(&system).is_some_and(Result::is_err)
    }

    /// Those that were run.
    pub(super) fn works(&self) -> impl Iterator<Item = &'static Work> {
        WORKS.iter().filter(|work| self.rounds.keys().any(|(id, ..)| *id == work.id))
    }

    /// That of the system's fastest way.
    fn of_id(&self, id: &str, system: System) -> Option<Figure<'_>> {
        let ways = self.rounds.iter().filter(|((work, of, _), _)| (*work, *of) == (id, system));
        ways.map(|((.., way), rounds)| Figure { rounds, way: *way }).max_by(|a, b| a.per_s().total_cmp(&b.per_s()))
    }

    pub(super) fn of(&self, work: &Work, system: System) -> Option<Figure<'_>> {
        self.of_id(work.id, system)
    }

    /// The peer's figure that Tidepost's at this work is set beside.
    pub(super) fn beside(&self, work: &Work, peer: System) -> Option<Figure<'_>> {
        self.of_id(work.beside.unwrap_or(work.id), peer)
    }

    pub(super) fn plain(&self, work: &Work) -> Figure<'_> {
        Figure { rounds: &self.plain[work.id], way: Publishing::Pipelined }
    }
}
