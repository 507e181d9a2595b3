//! Places in a cluster's journal, and how two members find the last one that they share.

use serde::{Deserialize, Serialize};

use super::role::Tenure;

/// Names one entry. A coordinator gives each number once, so two journals with the same stamp agree up to it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LogId {
    /// Of the coordinator that numbered it.
    pub tenure: Tenure,
    pub number: u64,
}

/// The stamps of a journal, without its entries.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochIndex {
    /// The entry before the first that is kept.
    base: LogId,
    /// The last entry of each tenure after that, oldest first.
    ends: Vec<LogId>,
}

impl EpochIndex {
    /// Of a journal that keeps nothing, and goes on after `base`.
    pub fn after(base: LogId) -> Self {
        Self { base, ends: Vec::new() }
    }

    pub fn base(&self) -> LogId {
        self.base
    }

    pub fn head(&self) -> LogId {
        self.ends.last().copied().unwrap_or(self.base)
    }

    fn stamps(&self) -> impl DoubleEndedIterator<Item = LogId> {
        [self.base].into_iter().chain(self.ends.iter().copied())
    }

    /// From the base through the head.
    pub fn stamp(&self, number: u64) -> Option<LogId> {
        let end = self.stamps().find(|end| end.number >= number).filter(|_| number >= self.base.number)?;
        Some(LogId { number, ..end })
    }

    pub fn holds(&self, stamp: LogId) -> bool {
        self.stamp(stamp.number) == Some(stamp)
    }

    /// Adds the entries after the head and through `end`, all of its tenure.
    pub fn extend(&mut self, end: LogId) {
        if end.number > self.head().number {
            self.ends.pop_if(|last| last.tenure == end.tenure);
            self.ends.push(end);
        }
    }

    /// The last entry that both are known to have had. It may lie before the base of either.
    pub fn common(&self, other: &Self) -> Option<LogId> {
        self.stamps().rev().find_map(|ours| {
            let theirs = other.stamps().rfind(|theirs| theirs.tenure == ours.tenure)?;
            Some(LogId { number: ours.number.min(theirs.number), ..ours })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(epoch: u64, number: u64) -> LogId {
        LogId { tenure: Tenure { epoch, run: 7 }, number }
    }

    fn outline(stamps: &[(u64, u64)]) -> EpochIndex {
        let mut outline = EpochIndex::after(stamp(stamps[0].0, stamps[0].1));
        stamps[1..].iter().for_each(|(epoch, number)| outline.extend(stamp(*epoch, *number)));
        outline
    }

    #[test]
    fn two_journals_part_where_the_shorter_of_their_last_shared_tenure_ends() {
        let coordinator = outline(&[(1, 5), (1, 10), (4, 20)]);
        for (member, common) in [
            (outline(&[(1, 0), (1, 8)]), Some(stamp(1, 8))),
            (outline(&[(1, 0), (1, 12)]), Some(stamp(1, 10))),
            (outline(&[(1, 9), (3, 30)]), Some(stamp(1, 9))),
            (outline(&[(1, 2)]), Some(stamp(1, 2))),
            (outline(&[(4, 15), (4, 17)]), Some(stamp(4, 17))),
            (outline(&[(3, 12), (3, 14)]), None),
        ] {
            assert_eq!((coordinator.common(&member), member.common(&coordinator)), (common, common));
        }
        let stamps = [4, 5, 11, 21].map(|number| coordinator.stamp(number));
        assert_eq!(stamps, [None, Some(stamp(1, 5)), Some(stamp(4, 11)), None]);
    }
}
