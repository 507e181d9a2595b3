//! The arithmetic of `limits.relay_bytes`, the quota of the relay store, where items wait to be
//! forwarded to other servers.
//!
//! The store holds two kinds of item: stream history, and envelopes, which carry writes and replies
//! from one server to another. Envelopes may fill seven eighths of the quota, evicting history to
//! do so. History may fill whatever envelopes leave, so an eighth is kept for it. This file only
//! counts bytes, and `eviction` enforces the quota.

use tidepost_queues::RelayQueue;
use tidepost_wire::{GossipSummary, Subject};

use crate::api::Settings;
use crate::server::core::base::Space;

/// The two kinds of item that compete for the quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ItemKind {
    Envelopes,
    History,
}

impl ItemKind {
    pub(crate) fn of(subject: &Subject) -> Self {
        match subject {
            Subject::Envelopes(_) => Self::Envelopes,
            Subject::History(..) => Self::History,
        }
    }
}

/// The most bytes that the relay store may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Quota {
    pub(super) total: u64,
    /// The part of `total` that envelopes may fill.
    envelopes: u64,
}

impl Quota {
    fn of(total: u64) -> Self {
        Self { total, envelopes: total - total / 8 }
    }

    /// The quota that `setting` stands for. The default is half of the space that the store could
    /// take. When other data fills the disk, the default stops the store from growing, but never
    /// falls below what it holds.
    pub(super) fn new(setting: u64, space: Space, usage: &QuotaUsage) -> Self {
        if let Some(total) = Settings::chosen(setting) {
            return Self::of(total);
        }
        let half = Self::of(usage.total().saturating_add(space.available_bytes()) / 2);
        Self {
            total: half.total.max(usage.total()),
            envelopes: half.envelopes.max(usage.envelopes),
        }
    }
}

/// The bytes of each kind that a relay store can take before it evicts items of that same kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RelayRoom {
    /// What is left of the envelopes' share. History may have to be evicted to use it.
    pub(crate) envelopes: u64,
    /// What is left of the whole quota.
    pub(crate) history: u64,
}

impl RelayRoom {
    /// The room that a neighbour reports in its summary.
    pub(crate) fn reported_in(summary: &GossipSummary) -> Self {
        Self { envelopes: summary.room.envelope_bytes, history: summary.room.history_bytes }
    }

    pub(crate) fn for_kind(self, kind: ItemKind) -> u64 {
        match kind {
            ItemKind::Envelopes => self.envelopes,
            ItemKind::History => self.history,
        }
    }

    /// Whether an item fits without evicting anything at all.
    pub(super) fn fits(self, kind: ItemKind, cost: u64) -> bool {
        cost <= self.for_kind(kind) && cost <= self.history
    }
}

/// The bytes that the relay store's queues take. Discarded queues do not count.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct QuotaUsage {
    pub(super) envelopes: u64,
    pub(super) history: u64,
    /// The part of the other two that was stored before any destination could be given it.
    pub(super) waiting: u64,
}

impl QuotaUsage {
    fn of_kind(&mut self, kind: ItemKind) -> &mut u64 {
        match kind {
            ItemKind::Envelopes => &mut self.envelopes,
            ItemKind::History => &mut self.history,
        }
    }

    pub(super) fn add(&mut self, queue: &RelayQueue) {
        *self.of_kind(ItemKind::of(&queue.subject)) += queue.tally.bytes;
        self.waiting += queue.waiting_bytes;
    }

    /// Takes back an earlier [`Self::add`]. The queue must not have changed in between.
    pub(super) fn subtract(&mut self, queue: &RelayQueue) {
        let used = self.of_kind(ItemKind::of(&queue.subject));
        assert!(*used >= queue.tally.bytes, "a queue's bytes are counted in the usage");
        *used -= queue.tally.bytes;
        assert!(self.waiting >= queue.waiting_bytes, "a queue's waiting bytes are counted");
        self.waiting -= queue.waiting_bytes;
    }

    pub(super) fn total(&self) -> u64 {
        self.envelopes + self.history
    }

    /// What is left of `quota`. Nothing is left of one that has been lowered below the usage.
    pub(super) fn room(&self, quota: Quota) -> RelayRoom {
        RelayRoom {
            envelopes: quota.envelopes.saturating_sub(self.envelopes),
            history: quota.total.saturating_sub(self.total()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn envelopes_leave_history_an_eighth() {
        let room = QuotaUsage { envelopes: 700, history: 0, waiting: 0 }.room(Quota::of(800));
        assert!(!room.fits(ItemKind::Envelopes, 1));
        assert!(room.fits(ItemKind::History, 100));
        assert!(!room.fits(ItemKind::History, 101));
    }

    #[test]
    fn history_does_not_shrink_the_share_of_envelopes_but_must_be_evicted_for_them() {
        let room = QuotaUsage { envelopes: 0, history: 900, waiting: 0 }.room(Quota::of(800));
        assert_eq!(room, RelayRoom { envelopes: 700, history: 0 });
        assert!(!room.fits(ItemKind::Envelopes, 1));
    }
}
