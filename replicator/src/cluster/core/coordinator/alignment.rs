//! Compares a standby's journal (its log of replicated entries) with that of the cluster's leader,
//! the coordinator, when the two connect. It decides whether the standby resumes from an entry,
//! needs a snapshot, or must be given the lead. This is a pure function of what the two hold.
//!
//! Every entry has a log id: the *tenure* that numbered it, which is like Raft's term, and its
//! number. Two journals agree through the last log id that they share. What a standby has beyond
//! that may be overwritten only if it was never *cleared*, which is Raft's "committed": synced by
//! every in-sync member, and so perhaps acknowledged.

use tidepost_wire::{EpochIndex, LogId, MemberDisk};

/// What the coordinator knows besides the two journals.
pub(super) struct Facts {
    /// Whether the in-sync set names the standby's disk.
    pub(super) is_standby_in_sync: bool,
    /// The epoch at which an operator last forced a member that was not in sync to take over, which
    /// may have lost entries. It is 0 if that never happened.
    pub(super) forced_at: u64,
    /// Whether the coordinator may have lost its last write in a crash, and has cleared nothing
    /// since.
    pub(super) may_have_lost_tail: bool,
}

/// How a standby is brought into line.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Alignment {
    /// The standby is sent the entries after this number, which void any others that it has there.
    Resume { after: u64 },
    /// The standby is sent a snapshot. If it has diverged, it holds cleared entries of another
    /// history.
    Snapshot { has_diverged: bool },
    /// The standby is in sync, and has entries that the coordinator may have lost in a crash. The
    /// coordinator must hand the role to it.
    StandbyIsAhead,
    /// The standby is in sync, and has cleared entries that the coordinator lacks. The
    /// coordinator's disk has been rolled back, so it must hand the role over and give up its disk
    /// id.
    CoordinatorRolledBack,
}

/// Decides how to bring the standby that holds `theirs` into line with the journal `ours`.
pub(super) fn align(ours: &EpochIndex, theirs: &MemberDisk, facts: &Facts) -> Alignment {
    // A standby with no whole store has nothing to go on from.
    let Some(cleared) = theirs.committed else {
        return Alignment::Snapshot { has_diverged: false };
    };
    let common = ours.common(&theirs.epochs);
    // Our journal may have been trimmed past the standby's last cleared entry.
    let is_comparable = cleared.number >= ours.base().number;
    let has_diverged = match common {
        Some(common) => common.number < cleared.number,
        // What lies before our journal is another history only if a forced recovery came after it.
        None => is_comparable || cleared.tenure.epoch <= facts.forced_at,
    };
    if facts.is_standby_in_sync {
        if has_diverged && is_comparable {
            return Alignment::CoordinatorRolledBack;
        }
        if facts.may_have_lost_tail
            && common.is_some_and(|common| has_older_branch(&theirs.epochs, ours, common))
        {
            return Alignment::StandbyIsAhead;
        }
    }
    match common {
        Some(common)
            if !has_diverged && ours.contains(common) && theirs.epochs.contains(common) =>
        {
            Alignment::Resume { after: common.number }
        }
        _ => Alignment::Snapshot { has_diverged },
    }
}

/// Whether both journals go on after `common`, and `theirs` with the older tenure. Of two branches
/// only the older can have been cleared. Both members agree on which that is, so they do not hand
/// the role back and forth.
fn has_older_branch(theirs: &EpochIndex, ours: &EpochIndex, common: LogId) -> bool {
    let next = common.number + 1;
    theirs
        .log_id(next)
        .zip(ours.log_id(next))
        .is_some_and(|(theirs, ours)| theirs.tenure < ours.tenure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::core::base::testing::*;

    const IN_SYNC: Facts =
        Facts { is_standby_in_sync: true, forced_at: 0, may_have_lost_tail: false };
    const OUT_OF_SYNC: Facts = Facts { is_standby_in_sync: false, ..IN_SYNC };

    /// Aligns a standby whose journal has epoch 1 through `head`. The coordinator keeps the entries
    /// after 10, with epoch 1 through 20 and epoch 4 through 25.
    fn aligned(head: u64, committed: Option<u64>, facts: &Facts) -> Alignment {
        let mut ours = EpochIndex::after(log_id(1, 10));
        ours.extend(log_id(1, 20));
        ours.extend(log_id(4, 25));
        let mut index = EpochIndex::after(log_id(1, 0));
        index.extend(log_id(1, head));
        let committed = committed.map(|number| log_id(1, number));
        align(&ours, &MemberDisk { disk: disk_id("b"), epochs: index, committed }, facts)
    }

    #[test]
    fn a_standby_resumes_from_the_last_shared_entry() {
        assert_eq!(aligned(15, Some(15), &OUT_OF_SYNC), Alignment::Resume { after: 15 });
        assert_eq!(aligned(22, Some(20), &IN_SYNC), Alignment::Resume { after: 20 });
    }

    #[test]
    fn a_standby_that_is_empty_or_behind_the_journal_gets_a_snapshot() {
        let snapshot = Alignment::Snapshot { has_diverged: false };
        assert_eq!(aligned(15, None, &IN_SYNC), snapshot);
        assert_eq!(aligned(9, Some(9), &OUT_OF_SYNC), snapshot);
    }

    #[test]
    fn cleared_entries_that_the_coordinator_lacks_are_never_just_voided() {
        assert_eq!(aligned(22, Some(21), &OUT_OF_SYNC), Alignment::Snapshot { has_diverged: true });
        assert_eq!(aligned(22, Some(21), &IN_SYNC), Alignment::CoordinatorRolledBack);
    }

    #[test]
    fn a_coordinator_that_may_have_lost_its_tail_yields_only_to_an_in_sync_standby_with_more() {
        let restarted = Facts { may_have_lost_tail: true, ..IN_SYNC };
        assert_eq!(aligned(21, Some(20), &restarted), Alignment::StandbyIsAhead);
        assert_eq!(aligned(20, Some(20), &restarted), Alignment::Resume { after: 20 });
        let outsider = Facts { is_standby_in_sync: false, ..restarted };
        assert_eq!(aligned(21, Some(20), &outsider), Alignment::Resume { after: 20 });
    }
}
