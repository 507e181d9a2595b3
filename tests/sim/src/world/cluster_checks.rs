//! Checks that a simulated cluster never loses or replaces a replicated commit. A violation panics,
//! with the number of a promise from "Guarantees" in `docs/concepts.md`.
//!
//! The coordinator (the leader) writes each commit as a numbered entry to every member's journal,
//! its log on disk. The entry is cleared (committed, in Raft's terms) once all in-sync members have
//! it, and only then may a member apply it to its store. The role log is the outside register that
//! names the coordinator and the in-sync members.
//!
//! Only one entry may be cleared under each number. Every disk that the role log lists as in sync
//! must hold it, and so must every later coordinator.

use tidepost_queues::JournalState;
use tidepost_wire::{LogId, ServerName};

use super::World;
use crate::checker::promise;

/// Whether a member has the entry. What lies before its journal is in its store, which is checked
/// as it is applied.
fn has(journal: &JournalState, log_id: LogId) -> bool {
    journal.outline.contains(log_id) || journal.outline.base().number > log_id.number
}

impl World {
    fn last_cleared(&self) -> Option<LogId> {
        self.cluster.cleared.values().next_back().copied()
    }

    /// Checks an entry that the coordinator has just cleared.
    pub(super) fn check_cleared(&mut self, name: &ServerName, log_id: LogId) {
        self.check_applied(name, log_id);
        self.check_in_sync_set();
    }

    /// Requires that an entry which a store takes agrees with all that were cleared before, and
    /// records it.
    pub(super) fn check_applied(&mut self, name: &ServerName, log_id: LogId) {
        let journal = self.machine(name).journal.clone().unwrap();
        let known =
            self.cluster.cleared.range(journal.outline.base().number..=log_id.number).next_back();
        let agrees = journal.outline.contains(log_id)
            && known.is_none_or(|(_, known)| journal.outline.contains(*known));
        let later = self.cluster.cleared.range(log_id.number..).next();
        // A tenure is one coordinator's time in office. Tenures never fall along one log.
        let is_ancestor = later.is_none_or(|(_, later)| later.tenure >= log_id.tenure);
        promise!(
            3,
            agrees && is_ancestor,
            "{name} has cleared {log_id:?}, and another {known:?} or {later:?}"
        );
        self.cluster.cleared.insert(log_id.number, log_id);
    }

    /// Requires that each running member which the role log lists as in sync has the latest cleared
    /// entry.
    pub(super) fn check_in_sync_set(&mut self) {
        let (Some(last), Some(role)) = (self.last_cleared(), self.cluster.role()) else { return };
        let mut is_proven = true;
        for (member, disk) in role.charter().into_iter().flat_map(|charter| &charter.in_sync) {
            let machine = self.servers[&member.as_str().parse().unwrap()].machine.as_ref().unwrap();
            let journal = machine.journal.as_ref().filter(|journal| journal.disk == *disk);
            // A member that is stopped or has a new disk is not checked. Nor is any member once a
            // test has rolled a disk back or damaged it, because the role log cannot know of that.
            let is_excused = self.cluster.has_old_disks || self.cluster.is_log_restored;
            let holds = journal.is_none_or(|journal| has(journal, last)) || is_excused;
            promise!(1, holds, "{member} is in sync, and has not synced {last:?}: {journal:?}");
            is_proven &= journal.is_some_and(|journal| has(journal, last));
        }
        // A restored set is not waited for by a coordinator that has yet to read it.
        let is_current = role.lease().is_some_and(|lease| lease.tenure == last.tenure)
            && role.lease_position() > self.cluster.restored_from;
        self.cluster.is_log_restored &= !(is_proven && is_current);
    }

    /// Requires that a new coordinator has the latest cleared entry.
    pub(super) fn check_takeover(&mut self, name: &ServerName, epoch: u64) {
        let is_new = self.cluster.served_epochs.insert(epoch);
        promise!(3, is_new, "{name} serves in epoch {epoch}, which has been used before");
        // A coordinator that opens under an older epoch has been replaced already, and can clear
        // nothing.
        if epoch > self.cluster.newest_epoch {
            self.cluster.newest_epoch = epoch;
            let last = self.last_cleared();
            let journal = self.machine(name).journal.clone().unwrap();
            promise!(
                1,
                last.is_none_or(|last| has(&journal, last)),
                "{name} has taken over without {last:?}"
            );
            self.audit(name);
        }
    }
}
