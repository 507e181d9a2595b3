//! What a cluster adds to the promises: one entry is cleared under each number, every disk that the role log names
//! holds it, and so does every later coordinator.

use tidepost_queues::JournalState;
use tidepost_wire::{LogId, ServerName};

use super::World;
use crate::checker::promise;

/// What lies before a journal is in its store, which is checked as it is applied.
fn has(journal: &JournalState, stamp: LogId) -> bool {
    journal.outline.holds(stamp) || journal.outline.base().number > stamp.number
}

impl World {
    fn last_cleared(&self) -> Option<LogId> {
        self.cluster.cleared.values().next_back().copied()
    }

    pub(super) fn check_cleared(&mut self, name: &ServerName, stamp: LogId) {
        self.check_applied(name, stamp);
        self.check_in_sync_set();
    }

    /// A store takes only what has been cleared.
    pub(super) fn check_applied(&mut self, name: &ServerName, stamp: LogId) {
        let journal = self.machine(name).journal.clone().unwrap();
        let known = self.cluster.cleared.range(journal.outline.base().number..=stamp.number).next_back();
        let agrees = journal.outline.holds(stamp) && known.is_none_or(|(_, known)| journal.outline.holds(*known));
        let later = self.cluster.cleared.range(stamp.number..).next();
        let is_ancestor = later.is_none_or(|(_, later)| later.tenure >= stamp.tenure);
        promise!(3, agrees && is_ancestor, "{name} has cleared {stamp:?}, and another {known:?} or {later:?}");
        self.cluster.cleared.insert(stamp.number, stamp);
    }

    pub(super) fn check_in_sync_set(&self) {
        let (Some(last), Some(role)) = (self.last_cleared(), self.cluster.role()) else { return };
        for (member, disk) in role.charter().into_iter().flat_map(|charter| &charter.in_sync) {
            let machine = self.servers[&member.as_str().parse().unwrap()].machine.as_ref().unwrap();
            let journal = machine.journal.as_ref().filter(|journal| journal.disk == *disk);
            let holds = journal.is_none_or(|journal| has(journal, last)) || self.cluster.has_old_disks;
            promise!(1, holds, "{member} is in sync, and has not synced {last:?}: {journal:?}");
        }
    }

    pub(super) fn check_takeover(&mut self, name: &ServerName, epoch: u64) {
        // One that opens late has been replaced already, and can clear nothing.
        if epoch > self.cluster.newest_epoch {
            self.cluster.newest_epoch = epoch;
            let (last, journal) = (self.last_cleared(), self.machine(name).journal.clone().unwrap());
            promise!(1, last.is_none_or(|last| has(&journal, last)), "{name} has taken over without {last:?}");
            self.audit(name);
        }
    }
}
