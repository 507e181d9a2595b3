//! Whom writes wait for. A member is waited for before the role log names it, and until the log has ceased to.
//! So whoever may claim the role holds all that was cleared.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{DiskId, MemberName};

use super::Leader;
use crate::cluster::core::context::Context;

/// A member that lacks no more entries than this is waited for from then on.
const NEAR: u64 = 8;

impl Leader {
    /// The other members' disks that must have synced an entry before it is cleared.
    pub(super) fn awaited<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = (&'a MemberName, DiskId)> {
        let listed = self.tenancy.maybe_in_sync.iter().map(|(name, disk)| (name, *disk));
        listed.chain(self.joining.iter().map(|(name, disk)| (name, *disk))).filter(|(name, _)| *name != cx.me())
    }

    /// How far this disk has synced the journal, as far as it has said in this tenure.
    pub(super) fn synced(&self, name: &MemberName, disk: DiskId) -> u64 {
        let synced = self.feeds.get(name).and_then(|feed| feed.synced);
        synced.filter(|(own, _)| *own == disk).map_or(0, |(_, number)| number)
    }

    /// Moves `cleared` on.
    pub(super) fn clear(&mut self, cx: &mut Context) {
        let Some(ledger) = &self.ledger else { return };
        let others = self.awaited(cx).map(|(name, disk)| self.synced(name, disk));
        let everywhere = others.fold(cx.journal.outline.head().number, u64::min);
        if everywhere >= ledger.first {
            cx.cleared = cx.cleared.max(everywhere);
        }
    }

    /// Starts to wait for the members that have nearly caught up, and stops for those that failed before they were named.
    pub(super) fn choose_joiners(&mut self, cx: &Context) {
        let Some(ledger) = &self.ledger else { return };
        // With the log out of reach, nobody can be named.
        let is_near = |synced: u64| synced >= ledger.first && synced + NEAR >= ledger.head() && cx.log_error.is_none();
        for (name, feed) in &self.feeds {
            let is_named = |disk| cx.charter().is_some_and(|charter| charter.in_sync.get(name) == Some(&disk));
            match feed.progress(cx).filter(|(disk, synced)| !is_named(*disk) && is_near(*synced)) {
                Some((disk, _)) => drop(self.joining.insert(name.clone(), disk)),
                None => drop(self.joining.remove(name)),
            }
        }
        self.joining.retain(|name, _| self.feeds.contains_key(name));
    }

    /// The set as it should be.
    pub(super) fn wanted_set(
        &self,
        cx: &Context,
        mut set: BTreeMap<MemberName, DiskId>,
    ) -> BTreeMap<MemberName, DiskId> {
        let has_all = |(name, disk): &(&MemberName, &DiskId)| self.synced(name, **disk) >= cx.cleared;
        set.extend(self.joining.iter().filter(has_all).map(|(name, disk)| (name.clone(), *disk)));
        let has_failed = |name: &MemberName, disk| self.feeds.get(name).is_none_or(|feed| feed.has_failed(cx, disk));
        let failed = set.iter().filter(|(name, disk)| *name != cx.me() && has_failed(name, **disk));
        let mut failed: Vec<_> = failed.map(|(name, _)| name.clone()).collect();
        // Of those that have to stay, the last to have been heard is the likeliest to come back.
        failed.sort_by_key(|name| self.feeds.get(name).and_then(|feed| feed.heard_at));
        failed.truncate(set.len().saturating_sub(cx.settings.min_in_sync));
        set.retain(|name, _| !failed.contains(name));
        set
    }

    /// When all that are waited for were last known to follow this tenure. If nobody is, nobody else can claim.
    pub(super) fn loyal_at(&self, cx: &Context) -> Option<Duration> {
        let listed = self.tenancy.maybe_in_sync.iter().filter(|(name, _)| name != cx.me());
        listed.map(|(name, _)| self.feeds.get(name)?.loyal_at).min().unwrap_or(Some(cx.now))
    }
}
