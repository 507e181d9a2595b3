//! The ids of the entries in a cluster's journal, and how two members find the last entry that they
//! share.
//!
//! The journal is the replicated log of the cluster's transactions. A tenure is the time in office
//! of one coordinator (leader), like a term in Raft. An [`EpochIndex`] keeps only the last entry of
//! each tenure, like Kafka's leader epoch cache, so a member can send it whole when a coordinator
//! connects. An index may come from another member, so no method panics on one that is out of
//! order.

use serde::{Deserialize, Serialize};

/// One unbroken period in which a member holds a role, like a term in Raft.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Tenure {
    /// The position in the role log of the claim. It rises with each claim, and serves as the
    /// fencing token.
    pub epoch: u64,
    /// The claimant's random number. It tells apart two processes with one name, and two logs that
    /// gave out the same epoch.
    pub run: u64,
}

/// The id of one journal entry. A coordinator gives each number once, so two journals that hold the
/// same id agree up to it.
/// Ids are ordered as Raft orders the ends of two logs: by tenure, and then by number.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct LogId {
    /// The tenure of the coordinator that numbered the entry.
    pub tenure: Tenure,
    /// The entry's number. Numbers are consecutive through all tenures.
    pub number: u64,
}

impl LogId {
    /// Whether no journal can have had both entries. Along one journal, epochs rise with numbers.
    pub fn contradicts(self, other: Self) -> bool {
        let by_epoch = self.tenure.epoch.cmp(&other.tenure.epoch);
        self.tenure != other.tenure
            && (by_epoch.is_eq() || by_epoch != self.number.cmp(&other.number))
    }
}

/// The ids of all the entries in a journal, in compact form.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochIndex {
    /// The entry just before the first one that the journal keeps.
    base: LogId,
    /// The last entry of each tenure after `base`, with rising numbers.
    ends: Vec<LogId>,
}

impl EpochIndex {
    /// The index of an empty journal whose next entry follows `base`.
    pub fn after(base: LogId) -> Self {
        Self { base, ends: Vec::new() }
    }

    /// The entry just before the first one that the journal keeps.
    pub fn base(&self) -> LogId {
        self.base
    }

    /// The last entry, or the base if the journal is empty.
    pub fn head(&self) -> LogId {
        self.ends.last().copied().unwrap_or(self.base)
    }

    /// The base, and then the last entry of each tenure.
    fn boundaries(&self) -> impl DoubleEndedIterator<Item = LogId> {
        [self.base].into_iter().chain(self.ends.iter().copied())
    }

    /// The id of the entry with this number, if it lies from the base through the head.
    pub fn log_id(&self, number: u64) -> Option<LogId> {
        let end = self
            .boundaries()
            .find(|end| end.number >= number)
            .filter(|_| number >= self.base.number)?;
        Some(LogId { number, ..end })
    }

    /// Whether `id` is the base or one of the journal's entries.
    pub fn contains(&self, id: LogId) -> bool {
        self.log_id(id.number) == Some(id)
    }

    /// Whether the journal has this entry, or may have had it before its base.
    pub fn may_have_had(&self, id: LogId) -> bool {
        self.contains(id) || (id.number < self.base.number && !self.base.contradicts(id))
    }

    /// The last entry that the journal itself shows to be committed, or else the base. A
    /// coordinator numbers an entry only after its previous one has committed.
    pub fn last_shown_committed(&self) -> LogId {
        let before = |end: &LogId| LogId { number: end.number.saturating_sub(1), ..*end };
        self.ends.iter().rev().map(before).find(|id| self.contains(*id)).unwrap_or(self.base)
    }

    /// Adds the entries after the head and through `end`, all in the tenure of `end`. Does nothing
    /// if `end` is not after the head.
    pub fn extend(&mut self, end: LogId) {
        if end.number > self.head().number {
            self.ends.pop_if(|last| last.tenure == end.tenure);
            self.ends.push(end);
        }
    }

    /// The last entry that both journals are known to have had, or `None` if they share no tenure.
    /// It may lie before the base of either.
    pub fn common(&self, other: &Self) -> Option<LogId> {
        self.boundaries().rev().find_map(|ours| {
            let theirs = other.boundaries().rfind(|theirs| theirs.tenure == ours.tenure)?;
            Some(LogId { number: ours.number.min(theirs.number), ..ours })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(epoch: u64, number: u64) -> LogId {
        LogId { tenure: Tenure { epoch, run: 7 }, number }
    }

    /// An index from pairs of epoch and number, of which the first is the base.
    fn index(ids: &[(u64, u64)]) -> EpochIndex {
        let mut index = EpochIndex::after(id(ids[0].0, ids[0].1));
        for (epoch, number) in &ids[1..] {
            index.extend(id(*epoch, *number));
        }
        index
    }

    #[test]
    fn two_journals_part_where_the_shorter_of_their_last_shared_tenure_ends() {
        let coordinator = index(&[(1, 5), (1, 10), (4, 20)]);
        for (member, common) in [
            (index(&[(1, 0), (1, 8)]), Some(id(1, 8))),
            (index(&[(1, 0), (1, 12)]), Some(id(1, 10))),
            (index(&[(1, 9), (3, 30)]), Some(id(1, 9))),
            (index(&[(1, 2)]), Some(id(1, 2))),
            (index(&[(4, 15), (4, 17)]), Some(id(4, 17))),
            (index(&[(3, 12), (3, 14)]), None),
        ] {
            assert_eq!(coordinator.common(&member), common);
            assert_eq!(member.common(&coordinator), common);
        }
    }

    #[test]
    fn an_empty_journal_knows_only_its_base() {
        let empty = index(&[(2, 5)]);
        assert_eq!(empty.base(), id(2, 5));
        assert_eq!(empty.head(), id(2, 5));
        assert_eq!([4, 5, 6].map(|number| empty.log_id(number)), [None, Some(id(2, 5)), None]);
    }

    #[test]
    fn each_number_belongs_to_the_tenure_that_wrote_it() {
        let index = index(&[(1, 5), (1, 10), (4, 20)]);
        let ids = [4, 5, 10, 11, 20, 21].map(|number| index.log_id(number));
        assert_eq!(
            ids,
            [None, Some(id(1, 5)), Some(id(1, 10)), Some(id(4, 11)), Some(id(4, 20)), None]
        );
        assert!(index.contains(id(4, 11)));
        assert!(!index.contains(id(1, 11)));
    }

    #[test]
    fn extending_keeps_one_end_for_each_tenure_and_never_goes_back() {
        let index = index(&[(1, 0), (1, 3), (1, 6), (2, 6), (1, 4), (2, 7), (2, 9)]);
        assert_eq!(index.ends, [id(1, 6), id(2, 9)]);
        assert_eq!(index.head(), id(2, 9));
    }

    #[test]
    fn an_entry_is_shown_committed_only_by_a_later_one_of_its_own_tenure() {
        assert_eq!(index(&[(1, 5), (1, 8), (3, 9), (4, 10)]).last_shown_committed(), id(1, 7));
        assert_eq!(index(&[(1, 5), (1, 8), (3, 10)]).last_shown_committed(), id(3, 9));
        assert_eq!(index(&[(1, 5), (3, 6)]).last_shown_committed(), id(1, 5));
    }

    #[test]
    fn entries_contradict_each_other_unless_the_later_epoch_has_the_higher_number() {
        let others = [id(3, 9), id(4, 99), id(5, 11), id(3, 10), id(3, 11), id(5, 10), id(5, 9)];
        let verdicts = others.map(|other| other.contradicts(id(4, 10)));
        assert_eq!(verdicts, [false, false, false, true, true, true, true]);
    }

    #[test]
    fn two_claimants_of_one_epoch_share_nothing() {
        let rival = LogId { tenure: Tenure { epoch: 1, run: 8 }, number: 5 };
        let ours = index(&[(1, 0), (1, 5)]);
        assert!(!ours.contains(rival));
        assert_eq!(ours.common(&EpochIndex::after(rival)), None);
    }
}
