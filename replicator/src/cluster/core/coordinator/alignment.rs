//! Compares a standby's journal (its log of replicated entries) with that of the cluster's leader,
//! the coordinator, when the two connect. It decides whether the standby resumes from an entry,
//! needs a snapshot, or must be given the lead. This is a pure function of what the two hold.
//!
//! Every entry has a log id: the *tenure* that numbered it, which is like Raft's term, and its
//! number. Two journals agree through the last log id that they share. What a standby has beyond
//! that may be overwritten only if it was never *cleared*, which is Raft's "committed": synced by
//! every in-sync member, and so perhaps acknowledged.
//!
//! The in-sync set says who has every cleared entry, but it is wrong if the role log that holds it
//! has been restored. So until it has cleared anything, a new coordinator also gives way to a
//! standby outside the set that holds more, as a candidate in Raft loses to a voter with a longer
//! log.

use tidepost_wire::{EpochIndex, LogId, MemberDisk, Tenure};

/// How far the coordinator has come in its tenure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Takeover {
    /// It has numbered no entry, and waits to hear from enough standbys.
    Electing,
    /// Its first entry is not cleared yet.
    Clearing,
    Done,
}

/// What the coordinator knows besides the two journals.
pub(super) struct Facts<'a> {
    /// Whether the in-sync set names the standby's disk.
    pub(super) is_standby_in_sync: bool,
    /// The epoch at which an operator last forced a member that was not in sync to take over, which
    /// may have lost entries. It is 0 if that never happened.
    pub(super) forced_at: u64,
    /// Some cleared entries of the cluster's history, which may lie before its journal.
    pub(super) landmarks: &'a [LogId],
    /// The last entry that the coordinator knows to be cleared.
    pub(super) cleared: LogId,
    pub(super) takeover: Takeover,
    /// Whether the coordinator has learned of no newly cleared entry since it started. It may then
    /// have lost its last write in a crash, or have missed one while it was stopped.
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
    /// The standby has entries that may be cleared, and that the coordinator lacks. The coordinator
    /// must hand the role to it.
    StandbyIsAhead,
    /// The standby has cleared entries that the coordinator lacks. The coordinator's disk or the
    /// role log has been rolled back, so it must hand the role over and give up its disk id.
    CoordinatorRolledBack,
}

/// Decides how to bring the standby that holds `theirs` into line with the journal `ours`.
pub(super) fn align(ours: &EpochIndex, theirs: &MemberDisk, facts: &Facts<'_>) -> Alignment {
    // A standby with no whole store has nothing to go on from.
    let Some(cleared) = theirs.committed else {
        return Alignment::Snapshot { has_diverged: false };
    };
    let common = ours.common(&theirs.epochs);
    // Our journal may have been trimmed past the standby's last cleared entry.
    let is_comparable = cleared.number >= ours.base().number;
    let has_diverged = match common {
        Some(common) => common.number < cleared.number,
        None => {
            let mut known = facts.landmarks.iter().copied().chain([ours.base()]);
            is_comparable
                || cleared.tenure.epoch <= facts.forced_at
                || known.any(|landmark| landmark.contradicts(cleared))
        }
    };
    let their_head = theirs.epochs.head();
    let may_take_over =
        facts.takeover != Takeover::Done && theirs.epochs.may_have_had(facts.cleared);
    // What an operator has given up by a forced recovery does not come back.
    let counts =
        facts.is_standby_in_sync || (may_take_over && their_head.tenure.epoch > facts.forced_at);
    if counts && has_diverged && is_comparable {
        return Alignment::CoordinatorRolledBack;
    }
    if counts && may_take_over && facts.may_have_lost_tail {
        let branches = common.and_then(|common| branches_after(common, &theirs.epochs, ours));
        let is_ahead = match branches {
            // Of two branches in the set, only the older can have been cleared. Both members agree
            // on which that is, so they do not hand the role back and forth.
            Some((theirs, ours)) if facts.is_standby_in_sync => theirs < ours,
            _ => facts.takeover == Takeover::Electing && their_head > ours.head(),
        };
        if is_ahead {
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

/// The tenures in which the two journals go on after `common`, if both do.
fn branches_after(
    common: LogId,
    theirs: &EpochIndex,
    ours: &EpochIndex,
) -> Option<(Tenure, Tenure)> {
    let next = common.number + 1;
    Some((theirs.log_id(next)?.tenure, ours.log_id(next)?.tenure))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::core::base::testing::*;

    const IN_SYNC: Facts = Facts {
        is_standby_in_sync: true,
        forced_at: 0,
        landmarks: &[],
        cleared: LogId { tenure: Tenure { epoch: 1, run: 7 }, number: 15 },
        takeover: Takeover::Done,
        may_have_lost_tail: false,
    };
    const OUT_OF_SYNC: Facts = Facts { is_standby_in_sync: false, ..IN_SYNC };

    /// Aligns a standby whose journal has epoch 1 through `head`. The coordinator keeps the entries
    /// after 10, with epoch 1 through 20 and epoch 4 through 25.
    fn aligned(head: u64, committed: Option<u64>, facts: &Facts<'_>) -> Alignment {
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
    fn a_coordinator_that_has_cleared_nothing_yields_to_cleared_entries_unless_it_was_forced() {
        let taking_over = Facts { takeover: Takeover::Clearing, ..OUT_OF_SYNC };
        assert_eq!(aligned(22, Some(21), &taking_over), Alignment::CoordinatorRolledBack);
        let forced = Facts { forced_at: 3, ..taking_over };
        assert_eq!(aligned(22, Some(21), &forced), Alignment::Snapshot { has_diverged: true });
    }

    #[test]
    fn a_landmark_shows_another_history_from_before_the_journal() {
        let ours = EpochIndex::after(log_id(6, 50));
        let landmarks = [log_id(1, 20), log_id(4, 21)];
        let facts = Facts { landmarks: &landmarks, ..OUT_OF_SYNC };
        for (cleared, has_diverged) in [(log_id(1, 20), false), (log_id(1, 21), true)] {
            let epochs = EpochIndex::after(cleared);
            let theirs = MemberDisk { disk: disk_id("b"), epochs, committed: Some(cleared) };
            assert_eq!(align(&ours, &theirs, &facts), Alignment::Snapshot { has_diverged });
        }
    }

    #[test]
    fn a_coordinator_that_may_have_lost_its_tail_yields_only_to_an_in_sync_standby_with_more() {
        let restarted = Facts { may_have_lost_tail: true, takeover: Takeover::Clearing, ..IN_SYNC };
        assert_eq!(aligned(21, Some(20), &restarted), Alignment::StandbyIsAhead);
        assert_eq!(aligned(20, Some(20), &restarted), Alignment::Resume { after: 20 });
        let outsider = Facts { is_standby_in_sync: false, ..restarted };
        assert_eq!(aligned(21, Some(20), &outsider), Alignment::Resume { after: 20 });
    }
}
