//! Decides which standbys a write waits for, and what the cluster's *in-sync set* should be.
//!
//! The set is like Kafka's ISR. It names the disks that may take over as coordinator (leader), so
//! each must hold every *cleared* entry, which is every entry that may have been acknowledged. It
//! is kept in the external *role log*, where each append, a *page*, restates it.
//!
//! The coordinator therefore waits for a disk from before any page names it, until a later page
//! that leaves it out is confirmed. That also covers a page whose answer was lost, and that gets
//! into the log late. This file changes only its own lists, and the coordinator writes the pages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_wire::{DiskId, MemberName};

use super::entry_log::EntryLog;
use super::links::StandbyLinks;
use crate::cluster::core::base::{Env, RoleLogClient};
use crate::cluster::lease::Role;

/// Writes begin to wait for a standby once it lacks no more than this many entries.
const JOIN_WITHIN: u64 = 8;

/// The in-sync set of a page.
pub(super) fn listed_disks(role: &Role) -> BTreeSet<(MemberName, DiskId)> {
    role.charter().into_iter().flat_map(|charter| charter.in_sync.clone()).collect()
}

/// The disks that writes wait for. Together they are a superset of the set in the role log.
pub(super) struct InSyncTracker {
    /// Every disk that the log names as in sync, or may come to name by an unconfirmed page.
    maybe_listed: BTreeSet<(MemberName, DiskId)>,
    /// The disks that have nearly caught up, and are waited for so that a page can name them.
    joining: BTreeMap<MemberName, DiskId>,
}

impl InSyncTracker {
    /// Starts from the confirmed page that holds this member's claim.
    pub(super) fn new(claim: &Role) -> Self {
        Self { maybe_listed: listed_disks(claim), joining: BTreeMap::new() }
    }

    /// Begins to wait for the disks of a page that is, or may become, the log's newest.
    pub(super) fn page_may_be_in_log(&mut self, page: &Role) {
        self.maybe_listed.extend(listed_disks(page));
    }

    /// Stops waiting for the disks that a confirmed page leaves out, and returns whether there were
    /// any. Appends are conditional, so no earlier page can get in after it.
    pub(super) fn page_confirmed(&mut self, page: &Role) -> bool {
        let listed = listed_disks(page);
        assert!(
            listed.is_subset(&self.maybe_listed),
            "a disk is waited for before the log names it"
        );
        let has_shrunk = listed.len() < self.maybe_listed.len();
        self.maybe_listed = listed;
        has_shrunk
    }

    /// Whether no disk is waited for merely because of an unconfirmed page.
    pub(super) fn is_settled(&self, role: &Role) -> bool {
        self.maybe_listed == listed_disks(role)
    }

    /// The other members' disks that must have synced an entry before it is cleared.
    fn awaited<'a>(&'a self, me: &'a MemberName) -> impl Iterator<Item = (&'a MemberName, DiskId)> {
        let listed = self.maybe_listed.iter().map(|(name, disk)| (name, *disk));
        let joining = self.joining.iter().map(|(name, disk)| (name, *disk));
        listed.chain(joining).filter(move |(name, _)| *name != me)
    }

    /// The last entry that this member and every awaited disk have synced.
    pub(super) fn synced_everywhere(
        &self,
        me: &MemberName,
        links: &StandbyLinks,
        synced_here: u64,
    ) -> u64 {
        self.awaited(me).map(|(name, disk)| links.synced(name, disk)).fold(synced_here, u64::min)
    }

    /// The members that have failed and that writes still wait for, in the order of their names.
    pub(super) fn failed_members(&self, env: Env<'_>, links: &StandbyLinks) -> Vec<MemberName> {
        let failed =
            self.awaited(env.me()).filter(|(name, disk)| links.has_failed(env.now, name, *disk));
        let names: BTreeSet<_> = failed.map(|(name, _)| name.clone()).collect();
        names.into_iter().collect()
    }

    /// The last time at which every other member that could claim the role is known to have
    /// followed this coordinator. It is `None` if one has never shown that, and the present time if
    /// there is no such member.
    pub(super) fn followed_at(&self, env: Env<'_>, links: &StandbyLinks) -> Option<Duration> {
        let others = self.maybe_listed.iter().filter(|(name, _)| name != env.me());
        // `None` orders before every `Some`, so one member that has not answered decides.
        let earliest = others.map(|(name, _)| links.get(name)?.followed_at()).min();
        earliest.unwrap_or(Some(env.now))
    }

    /// Starts to wait for the standbys that have nearly caught up. It stops waiting for one that
    /// fails before any page has named it.
    pub(super) fn choose_joiners(
        &mut self,
        now: Duration,
        log: &RoleLogClient,
        links: &StandbyLinks,
        entries: &EntryLog,
    ) {
        self.joining.clear();
        // While the log is out of reach nobody can be named, so waiting would gain nothing.
        if log.error().is_some() {
            return;
        }
        for (name, link) in links.iter() {
            // A standby must have an entry of this coordinator, which shows that it is syncing
            // them.
            if let Some(progress) = link.live_progress(now)
                && log.in_sync_disk(name) != Some(progress.disk)
                && progress.synced >= entries.first()
                && progress.synced + JOIN_WITHIN >= entries.head()
            {
                self.joining.insert(name.clone(), progress.disk);
            }
        }
    }

    /// The set for the next page: `current`, with the joiners that hold the entries through
    /// `cleared`, and without as many failed members as `min_in_sync` allows.
    pub(super) fn next_set(
        &self,
        env: Env<'_>,
        links: &StandbyLinks,
        current: &BTreeMap<MemberName, DiskId>,
        cleared: u64,
    ) -> BTreeMap<MemberName, DiskId> {
        let mut set = current.clone();
        for (name, disk) in &self.joining {
            if links.synced(name, *disk) >= cleared {
                set.insert(name.clone(), *disk);
            }
        }
        let mut failed: Vec<_> = set
            .iter()
            .filter(|(name, disk)| *name != env.me() && links.has_failed(env.now, name, **disk))
            .map(|(name, _)| name.clone())
            .collect();
        // If some must stay, those that were heard last are the likeliest to come back.
        failed.sort_by_key(|name| links.get(name).and_then(|link| link.heard_at()));
        failed.truncate(set.len().saturating_sub(env.settings.min_in_sync));
        set.retain(|name, _| !failed.contains(name));
        let least = env.settings.min_in_sync.min(current.len());
        assert!(set.len() >= least, "the in-sync set never shrinks below min_in_sync by itself");
        set
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::RoleChange;

    use super::super::links::testing::{ack, entry_log, links_synced_to};
    use super::*;
    use crate::cluster::core::base::Effects;
    use crate::cluster::core::base::testing::*;
    use crate::cluster::lease::RoleLogError;

    const ALL: [&str; 3] = ["a", "b", "c"];

    fn page_with(in_sync: &[&str]) -> Role {
        role(&ALL).amended([RoleChange::Charter(charter(in_sync))])
    }

    /// What the coordinator `a` may clear, if it has itself synced everything.
    fn clearable(tracker: &InSyncTracker, links: &StandbyLinks) -> u64 {
        tracker.synced_everywhere(&name("a"), links, u64::MAX)
    }

    fn next_set(
        tracker: &InSyncTracker,
        now: u64,
        links: &StandbyLinks,
        current: &[&str],
        cleared: u64,
    ) -> Vec<String> {
        let set =
            tracker.next_set(at(now, &settings("a")), links, &charter(current).in_sync, cleared);
        set.keys().map(ToString::to_string).collect()
    }

    #[test]
    fn an_entry_is_cleared_only_when_every_listed_disk_has_synced_it() {
        let links = links_synced_to(&entry_log(30), &[("b", 30), ("c", 12)]);
        let tracker = InSyncTracker::new(&role(&ALL));
        assert_eq!(clearable(&tracker, &links), 12);
        assert_eq!(tracker.synced_everywhere(&name("a"), &links, 9), 9);
        assert_eq!(clearable(&InSyncTracker::new(&role(&["a", "b"])), &links), 30);
    }

    #[test]
    fn acks_from_another_disk_of_the_same_member_do_not_count() {
        let links = links_synced_to(&entry_log(30), &[("b", 30)]);
        let mut old_disk = charter(&["a"]);
        old_disk.in_sync.insert(name("b"), DiskId(1));
        let tracker = InSyncTracker::new(&role(&ALL).amended([RoleChange::Charter(old_disk)]));
        assert_eq!(clearable(&tracker, &links), 0);
        assert_eq!(tracker.failed_members(at(0, &settings("a")), &links), [name("b")]);
    }

    #[test]
    fn a_dropped_disk_is_waited_for_until_the_page_is_confirmed() {
        let links = links_synced_to(&entry_log(30), &[("b", 30), ("c", 12)]);
        let mut tracker = InSyncTracker::new(&role(&ALL));
        tracker.page_may_be_in_log(&page_with(&["a", "b"]));
        assert_eq!(clearable(&tracker, &links), 12);
        tracker.page_confirmed(&page_with(&["a", "b"]));
        assert_eq!(clearable(&tracker, &links), 30);
    }

    #[test]
    fn a_disk_in_an_unanswered_page_is_waited_for_until_a_later_page_is_confirmed() {
        let links = links_synced_to(&entry_log(30), &[("b", 30), ("c", 12)]);
        let without_c = role(&["a", "b"]);
        let mut tracker = InSyncTracker::new(&without_c);
        tracker.page_may_be_in_log(&page_with(&ALL));
        assert_eq!(clearable(&tracker, &links), 12);
        assert!(!tracker.is_settled(&without_c));

        tracker.page_confirmed(&page_with(&["a", "b"]));
        assert_eq!(clearable(&tracker, &links), 30);
        assert!(tracker.is_settled(&without_c));
    }

    #[test]
    fn a_standby_is_waited_for_once_it_is_near_and_named_once_it_has_all_that_is_cleared() {
        let entries = entry_log(30);
        let log = log_at(role(&["a", "b"]));
        let mut links = links_synced_to(&entries, &[("b", 30), ("c", 21)]);
        let mut tracker = InSyncTracker::new(log.role());
        tracker.choose_joiners(ms(0), &log, &links, &entries);
        assert_eq!(clearable(&tracker, &links), 30, "c lacks nine entries");

        ack(&mut links, &entries, "c", 0, 22);
        tracker.choose_joiners(ms(0), &log, &links, &entries);
        assert_eq!(clearable(&tracker, &links), 22);
        assert_eq!(next_set(&tracker, 0, &links, &["a", "b"], 23), ["a", "b"]);
        assert_eq!(next_set(&tracker, 0, &links, &["a", "b"], 22), ALL);
    }

    #[test]
    fn nobody_joins_while_the_role_log_is_down() {
        let entries = entry_log(30);
        let links = links_synced_to(&entries, &[("b", 30), ("c", 29)]);
        let mut log = log_at(role(&["a", "b"]));
        let mut tracker = InSyncTracker::new(log.role());
        tracker.choose_joiners(ms(0), &log, &links, &entries);
        assert_eq!(clearable(&tracker, &links), 29);

        log.finish_read(&mut Effects::default(), Err(RoleLogError("down".into())));
        tracker.choose_joiners(ms(0), &log, &links, &entries);
        assert_eq!(clearable(&tracker, &links), 30);
    }

    #[test]
    fn silent_members_are_dropped_down_to_the_minimum_and_the_last_heard_stays() {
        let entries = entry_log(30);
        let mut links = links_synced_to(&entries, &[("b", 30), ("c", 30)]);
        ack(&mut links, &entries, "b", 1000, 30);
        let tracker = InSyncTracker::new(&role(&ALL));
        assert_eq!(next_set(&tracker, 2999, &links, &ALL, 30), ALL);
        assert_eq!(next_set(&tracker, 3000, &links, &ALL, 30), ["a", "b"]);
        assert_eq!(next_set(&tracker, 4000, &links, &ALL, 30), ["a", "b"]);
        assert_eq!(
            tracker.failed_members(at(4000, &settings("a")), &links),
            [name("b"), name("c")]
        );
    }

    #[test]
    fn the_tenure_is_confirmed_as_of_the_oldest_echo_among_the_listed() {
        let entries = entry_log(30);
        let mut links = links_synced_to(&entries, &[("b", 30)]);
        ack(&mut links, &entries, "b", 700, 30);
        let followed_at = |links: &StandbyLinks, in_sync: &[&str]| {
            InSyncTracker::new(&role(in_sync)).followed_at(at(2000, &settings("a")), links)
        };
        assert_eq!(followed_at(&links, &["a", "b"]), Some(ms(700)));
        assert_eq!(followed_at(&links, &ALL), None, "c has never answered");
        assert_eq!(followed_at(&links, &["a"]), Some(ms(2000)));
    }
}
