//! The state of a role (a named lock for leader election), folded from the records of its log.
//!
//! A role is a small map: one key for each member of the roster, one for the lease, and one for a
//! cluster's *charter*, which holds its key and its in-sync set (the members that have every
//! acknowledged write). For each key the record with the highest position in the log wins, so the
//! same records give the same role in any order. Each append is a *page* that restates the whole
//! role, so a reader needs only the newest. This is pure data, with no clock.

use std::collections::BTreeMap;

use tidepost_wire::{
    ClusterState, Lease, MemberName, RoleChange, RoleName, RolePage, RoleRecord, RosterEntry,
};

/// How many tombstones of removed members a page repeats. Older ones are forgotten.
const TOMBSTONES: usize = 64;

/// A value, with the position of the page that wrote it. Of two, the greater wins. If the positions
/// are equal the values decide, so that every reader gets the same result.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Versioned<T> {
    position: u64,
    value: T,
}

/// A role as of one page: its roster, its lease and, for a cluster, its charter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Role {
    name: RoleName,
    /// The position of the page. It is 0 for an empty log, and no record has a higher one.
    position: u64,
    /// The roster. A value of `None` is the tombstone of a member that was removed.
    members: BTreeMap<MemberName, Versioned<Option<RosterEntry>>>,
    /// A value of `None` means that the lease was released, or at position 0 never claimed.
    lease: Versioned<Option<Lease>>,
    charter: Option<Versioned<ClusterState>>,
}

impl Role {
    /// Folds records into a role. For each key the record with the highest position wins. Records
    /// of other roles are ignored.
    pub fn fold(name: RoleName, records: impl IntoIterator<Item = RoleRecord>) -> Self {
        let mut role = Self {
            name,
            position: 0,
            members: BTreeMap::new(),
            lease: Versioned::default(),
            charter: None,
        };
        for RoleRecord { role: name, position, change } in records {
            if name == role.name {
                role.merge(position, change);
            }
        }
        role
    }

    /// The role that a page states.
    pub fn of_page(name: RoleName, page: RolePage) -> Self {
        Self::fold(name, page.records).advanced_to(page.position)
    }

    fn merge(&mut self, position: u64, change: RoleChange) {
        fn keep_greater<T: Ord>(old: &mut T, new: T) {
            if new > *old {
                *old = new;
            }
        }
        self.position = self.position.max(position);
        match change {
            RoleChange::Member { name, entry } => keep_greater(
                self.members.entry(name).or_default(),
                Versioned { position, value: entry },
            ),
            RoleChange::Lease(lease) => {
                keep_greater(&mut self.lease, Versioned { position, value: lease })
            }
            RoleChange::Charter(charter) => {
                keep_greater(&mut self.charter, Some(Versioned { position, value: charter }))
            }
        }
    }

    /// Returns this role with its position raised to at least `position`.
    pub fn advanced_to(self, position: u64) -> Self {
        Self { position: self.position.max(position), ..self }
    }

    /// The role after one more page with these changes, each to another key. A claim among them has
    /// [`Role::next_position`] as its epoch.
    pub fn amended(&self, changes: impl IntoIterator<Item = RoleChange>) -> Self {
        let mut role = self.clone().advanced_to(self.next_position());
        for change in changes {
            role.merge(role.position, change);
        }
        let removed: Vec<_> =
            role.names_by_position(Option::is_none).into_iter().cloned().collect();
        for name in &removed[..removed.len().saturating_sub(TOMBSTONES)] {
            role.members.remove(name);
        }
        role
    }

    /// The page that states this role.
    pub fn page(&self) -> RolePage {
        let record = |position, change| RoleRecord { role: self.name.clone(), position, change };
        let mut records = Vec::new();
        for (name, entry) in &self.members {
            records.push(record(
                entry.position,
                RoleChange::Member { name: name.clone(), entry: entry.value.clone() },
            ));
        }
        if self.lease.position > 0 {
            records.push(record(self.lease.position, RoleChange::Lease(self.lease.value.clone())));
        }
        if let Some(charter) = &self.charter {
            records.push(record(charter.position, RoleChange::Charter(charter.value.clone())));
        }
        RolePage { position: self.position, records }
    }

    pub fn name(&self) -> &RoleName {
        &self.name
    }

    /// The position of this role's page, or 0 for an empty log.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The position of the next page, and so the epoch of a claim in it.
    pub fn next_position(&self) -> u64 {
        self.position.saturating_add(1)
    }

    /// The lease. It is still here after it has expired, until it is claimed or released.
    pub fn lease(&self) -> Option<&Lease> {
        self.lease.value.as_ref()
    }

    /// The position at which the lease was last claimed, renewed or released. A reader times the
    /// lease from when it first saw this position.
    pub fn lease_position(&self) -> u64 {
        self.lease.position
    }

    /// The member that has the lease, which may have expired.
    pub fn holder(&self) -> Option<&MemberName> {
        self.lease().map(|lease| &lease.holder)
    }

    /// The cluster's key and in-sync set. Only a cluster's role has a charter.
    pub fn charter(&self) -> Option<&ClusterState> {
        self.charter.as_ref().map(|charter| &charter.value)
    }

    /// The member's entry, if it is in the roster.
    pub fn entry(&self, member: &MemberName) -> Option<&RosterEntry> {
        self.members.get(member)?.value.as_ref()
    }

    /// The position at which the member's entry or tombstone was written, or 0 if it has neither.
    pub(crate) fn entry_position(&self, member: &MemberName) -> u64 {
        self.members.get(member).map_or(0, |entry| entry.position)
    }

    /// Whether the member has a tombstone.
    pub fn has_removed(&self, member: &MemberName) -> bool {
        self.members.get(member).is_some_and(|entry| entry.value.is_none())
    }

    /// The members, in the order in which their entries were written.
    pub fn roster(&self) -> Vec<&MemberName> {
        self.names_by_position(|entry| entry.is_some())
    }

    fn names_by_position(&self, wanted: impl Fn(&Option<RosterEntry>) -> bool) -> Vec<&MemberName> {
        let mut names: Vec<_> =
            self.members.keys().filter(|name| wanted(&self.members[*name].value)).collect();
        names.sort_by_key(|name| self.members[*name].position);
        names
    }

    /// The member's index in the roster without the holder, which sets its turn to claim. The
    /// holder has rank 0 too, and a member that is not in the roster has none.
    pub fn rank(&self, member: &MemberName) -> Option<usize> {
        if self.holder() == Some(member) {
            return Some(0);
        }
        self.roster()
            .into_iter()
            .filter(|name| Some(*name) != self.holder())
            .position(|name| name == member)
    }
}
