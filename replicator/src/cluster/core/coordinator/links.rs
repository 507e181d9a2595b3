//! The table of links at a cluster's leader, the coordinator: one [`StandbyLink`] for each other
//! member in the roster.
//!
//! The table adds and drops links as the roster changes, and finds the link that a connection
//! belongs to. It tells the coordinator how many journal entries each standby has synced, whether a
//! standby has failed, and which entries none of them still needs. A member with no link has synced
//! nothing, and counts as failed. Nothing here does I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::Needed;
use tidepost_wire::{DiskId, MemberName, SnapshotId};

use super::entry_log::EntryLog;
use super::link::{StandbyLink, Yield};
use crate::cluster::core::base::{DiskState, Effects, Env};
use crate::cluster::lease::Role;
use crate::server::core::ConnectionId;

/// The links, by member name. That order makes the coordinator's actions repeatable.
#[derive(Default)]
pub(super) struct StandbyLinks(BTreeMap<MemberName, StandbyLink>);

impl StandbyLinks {
    pub(super) fn get(&self, name: &MemberName) -> Option<&StandbyLink> {
        self.0.get(name)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&MemberName, &StandbyLink)> {
        self.0.iter()
    }

    /// The link to `name`, if it waits for the result of a dial.
    pub(super) fn dialling(&mut self, name: &MemberName) -> Option<&mut StandbyLink> {
        self.0.get_mut(name).filter(|link| link.is_dialling())
    }

    /// The link that uses this connection.
    pub(super) fn on(&mut self, connection: ConnectionId) -> Option<&mut StandbyLink> {
        self.0.values_mut().find(|link| link.connection() == Some(connection))
    }

    /// Begins the snapshots that have waited for a check of the store which began at this time.
    pub(super) fn store_checked(&mut self, out: &mut Effects, checked_from: Duration) {
        for link in self.0.values_mut() {
            link.store_checked(out, checked_from);
        }
    }

    /// The link that sends this snapshot.
    pub(super) fn sending(&mut self, snapshot: SnapshotId) -> Option<&mut StandbyLink> {
        self.0.values_mut().find(|link| link.snapshot() == Some(snapshot))
    }

    /// The last entry that this disk of the member is known to have synced in this tenure, or 0.
    pub(super) fn synced(&self, name: &MemberName, disk: DiskId) -> u64 {
        let progress = self.get(name).and_then(StandbyLink::progress);
        progress.filter(|progress| progress.disk == disk).map_or(0, |progress| progress.synced)
    }

    /// Whether this disk of the member should be dropped from the in-sync set.
    pub(super) fn has_failed(&self, now: Duration, name: &MemberName, disk: DiskId) -> bool {
        self.get(name).is_none_or(|link| link.has_failed(now, disk))
    }

    /// The entries that the standbys still need. Those after `applied` are needed in any case.
    pub(super) fn needed(&self, applied: u64) -> Needed {
        let connected = self.0.values().filter(|link| link.is_receiving());
        Needed {
            by_any: self.0.values().map(StandbyLink::needs_after).fold(applied, u64::min),
            by_connected: connected.map(StandbyLink::needs_after).fold(applied, u64::min),
        }
    }

    /// A standby that must become the coordinator, because it holds entries that this member lacks.
    pub(super) fn better_claimant(&self) -> Option<(&MemberName, &Yield)> {
        self.iter().find_map(|(name, link)| Some((name, link.must_yield()?)))
    }

    /// How many standbys have promised to follow this tenure, and hold nothing that must be kept.
    pub(super) fn votes(&self) -> usize {
        self.0.values().filter(|link| link.has_voted()).count()
    }

    /// Drops the links whose roster entry has changed or gone, and makes those that are missing.
    pub(super) fn match_roster(&mut self, env: Env<'_>, role: &Role, out: &mut Effects) {
        for (_, link) in self.0.extract_if(.., |name, link| role.entry(name) != Some(link.entry()))
        {
            link.close(out);
        }
        for name in role.roster() {
            if name != env.me()
                && !self.0.contains_key(name)
                && let Some(entry) = role.entry(name)
            {
                self.0.insert(name.clone(), StandbyLink::new(env, name.clone(), entry.clone()));
            }
        }
    }

    /// Lets each link dial and send. No member needs the entries through `spare`.
    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        entries: &EntryLog,
        out: &mut Effects,
        spare: u64,
    ) {
        for link in self.0.values_mut() {
            link.work(env, disk, entries, out, spare);
        }
    }

    /// The earliest timer of any link.
    pub(super) fn due(&self, now: Duration) -> Option<Duration> {
        self.0.values().filter_map(|link| link.due(now)).min()
    }
}

/// Builds the links of the coordinator `a` for unit tests, by the frames that real standbys send.
#[cfg(test)]
pub(super) mod testing {
    use bytes::Bytes;
    use tidepost_wire::{MemberDisk, MemberFrame};

    use super::*;
    use crate::cluster::core::base::testing::*;

    /// A log of epoch 2 with the entries from 6 through `head`.
    pub(in super::super) fn entry_log(head: u64) -> EntryLog {
        let mut entries = EntryLog::new(tenure(2), log_id(1, 5));
        while entries.head() < head {
            entries.push(Bytes::new());
        }
        entries
    }

    /// Links on which, at time 0, each of these members has been sent all entries and has acked
    /// those through its number. Any other member has not answered its dial.
    pub(in super::super) fn links_synced_to(
        entries: &EntryLog,
        members: &[(&str, u64)],
    ) -> StandbyLinks {
        let settings = settings("a");
        let env = at(0, &settings);
        let mut own_disk = disk("a", tenure(2));
        let mut out = Effects::default();
        let mut links = StandbyLinks::default();
        links.match_roster(env, &role(&[]), &mut out);
        links.work(env, &mut own_disk, entries, &mut out, 0);
        for (member, synced) in members {
            let connection = ConnectionId(disk_id(member).0);
            links.dialling(&name(member)).unwrap().connected(env, &mut out, connection, tenure(2));
            let index = disk(member, tenure(2)).index().clone();
            let held =
                MemberDisk { disk: disk_id(member), committed: Some(index.head()), epochs: index };
            receive(&mut links, entries, member, 0, MemberFrame::Follow(held));
            links.work(env, &mut own_disk, entries, &mut out, 0);
            ack(&mut links, entries, member, 0, *synced);
        }
        links
    }

    /// Delivers an ack that echoes a heartbeat of this very moment.
    pub(in super::super) fn ack(
        links: &mut StandbyLinks,
        entries: &EntryLog,
        member: &str,
        now: u64,
        synced: u64,
    ) {
        receive(
            links,
            entries,
            member,
            now,
            MemberFrame::Ack { synced, chunks: 0, clock_us: Some(now * 1000) },
        );
    }

    fn receive(
        links: &mut StandbyLinks,
        entries: &EntryLog,
        member: &str,
        now: u64,
        frame: MemberFrame,
    ) {
        let link = links.on(ConnectionId(disk_id(member).0)).unwrap();
        let own_disk = disk("a", tenure(2));
        link.received(
            at(now, &settings("a")),
            &own_disk,
            &unread_log(),
            entries,
            &mut Effects::default(),
            vec![frame],
        );
    }
}
