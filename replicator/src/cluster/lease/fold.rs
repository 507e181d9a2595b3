//! The fold: the same records give the same role, in whatever order they are read.

use std::collections::BTreeMap;

use tidepost_wire::{Charter, Lease, MemberName, RoleChange, RoleName, RolePage, RoleRecord, RosterEntry};

/// The newest tombstones of members, which a page repeats.
const TOMBSTONES: usize = 64;

/// A value, after the position that wrote it. The greater of two wins, so a tie falls the same way for every reader.
type Placed<T> = (u64, T);

/// A roster, a lease and, for a cluster, a charter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Role {
    name: RoleName,
    position: u64,
    members: BTreeMap<MemberName, Placed<Option<RosterEntry>>>,
    lease: Placed<Option<Lease>>,
    charter: Option<Placed<Charter>>,
}

impl Role {
    /// For each key the record with the highest position wins. Those of other roles are ignored.
    pub fn fold(name: RoleName, records: impl IntoIterator<Item = RoleRecord>) -> Self {
        let mut role = Self { name, position: 0, members: BTreeMap::new(), lease: (0, None), charter: None };
        for RoleRecord { role: name, position, change } in records {
            if name == role.name {
                role.take(position, change);
            }
        }
        role
    }

    pub fn of_page(name: RoleName, page: RolePage) -> Self {
        Self::fold(name, page.records).advanced_to(page.position)
    }

    fn take(&mut self, position: u64, change: RoleChange) {
        fn keep_greater<T: Ord>(old: &mut T, new: T) {
            if new > *old {
                *old = new;
            }
        }
        self.position = self.position.max(position);
        match change {
            RoleChange::Member { name, entry } => {
                keep_greater(self.members.entry(name).or_default(), (position, entry))
            }
            RoleChange::Lease(lease) => keep_greater(&mut self.lease, (position, lease)),
            RoleChange::Charter(charter) => keep_greater(&mut self.charter, Some((position, charter))),
        }
    }

    /// The same, with its next page after this position at the earliest.
    pub fn advanced_to(self, position: u64) -> Self {
        Self { position: self.position.max(position), ..self }
    }

    /// The role after one more page with these changes, each to another key. A claim among them has
    /// [`Role::next_position`] as its epoch.
    pub fn amended(&self, changes: impl IntoIterator<Item = RoleChange>) -> Self {
        let mut role = self.clone().advanced_to(self.next_position());
        changes.into_iter().for_each(|change| role.take(role.position, change));
        let mut tombstones = role.placed(|entry| entry.is_none()).into_iter().cloned().collect::<Vec<_>>();
        tombstones.truncate(tombstones.len().saturating_sub(TOMBSTONES));
        tombstones.iter().for_each(|name| drop(role.members.remove(name)));
        role
    }

    /// The page that gives this role.
    pub fn page(&self) -> RolePage {
        let members = self.members.iter().map(|(name, (position, entry))| {
            (*position, RoleChange::Member { name: name.clone(), entry: entry.clone() })
        });
        let lease = Some((self.lease.0, RoleChange::Lease(self.lease.1.clone()))).filter(|(position, _)| *position > 0);
        let charter = self.charter.clone().map(|(position, charter)| (position, RoleChange::Charter(charter)));
        let record = |(position, change)| RoleRecord { role: self.name.clone(), position, change };
        RolePage { position: self.position, records: members.chain(lease).chain(charter).map(record).collect() }
    }

    pub fn name(&self) -> &RoleName {
        &self.name
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn next_position(&self) -> u64 {
        self.position.saturating_add(1)
    }

    /// It stays after it has expired, until it is claimed or given up.
    pub fn lease(&self) -> Option<&Lease> {
        self.lease.1.as_ref()
    }

    /// Where the lease was last claimed, renewed or given up. A reader times it from when it first saw this.
    pub fn lease_position(&self) -> u64 {
        self.lease.0
    }

    pub fn holder(&self) -> Option<&MemberName> {
        self.lease().map(|lease| &lease.holder)
    }

    pub fn charter(&self) -> Option<&Charter> {
        self.charter.as_ref().map(|(_, charter)| charter)
    }

    pub fn entry(&self, member: &MemberName) -> Option<&RosterEntry> {
        self.members.get(member)?.1.as_ref()
    }

    /// Where the member's entry or tombstone was written, or 0.
    pub(crate) fn entry_position(&self, member: &MemberName) -> u64 {
        self.members.get(member).map_or(0, |(position, _)| *position)
    }

    /// Whether the member has a tombstone.
    pub fn has_removed(&self, member: &MemberName) -> bool {
        self.members.get(member).is_some_and(|(_, entry)| entry.is_none())
    }

    /// In the order of registration.
    pub fn roster(&self) -> Vec<&MemberName> {
        self.placed(|entry| entry.is_some())
    }

    fn placed(&self, wanted: impl Fn(&Option<RosterEntry>) -> bool) -> Vec<&MemberName> {
        let mut names: Vec<_> = self.members.keys().filter(|name| wanted(&self.members[*name].1)).collect();
        names.sort_by_key(|name| self.members[*name].0);
        names
    }

    /// The member's place in the roster without the holder. The holder has 0, and a stranger none.
    pub fn rank(&self, member: &MemberName) -> Option<usize> {
        if self.holder() == Some(member) {
            return Some(0);
        }
        self.roster().into_iter().filter(|name| Some(*name) != self.holder()).position(|name| name == member)
    }
}
