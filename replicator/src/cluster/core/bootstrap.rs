//! Computes what is appended to the role log when a cluster has no coordinator (leader) to write
//! it: at the cluster's founding, and when an operator recovers it by force.
//!
//! The *role log* is the external log that holds the lease, the roster and the *in-sync set*: the
//! disks that hold every acknowledged write, which alone may claim the lease. Each append, a
//! *page*, restates all three. A page made here puts one member's disk in the set alone, and leaves
//! the lease free with that member first in line. Nothing here does I/O: the runtime appends the
//! page.

use tidepost_wire::{ClusterState, PublicKey, RoleChange};

use super::base::StorageState;
use crate::api::MemberSettings;
use crate::cluster::lease::Role;

/// A role log that has been lost restarts this far beyond the last epoch known here. Other members
/// may have promised later epochs, and would refuse a coordinator with a lower one.
const EPOCH_LEAP: u64 = 1_000_000_000;

/// The page of a recovery by force.
pub struct ForcedRole {
    pub role: Role,
    /// Whether acknowledged writes may be lost, because this member's disk was not in sync.
    pub may_lose: bool,
}

/// What a page records about lost writes. The fields are those of [`ClusterState`].
#[derive(Default)]
struct RecordedLoss {
    forced_at: u64,
    has_untold_loss: bool,
}

/// The page after `role` that makes a new cluster of this member. `key` is the cluster's.
pub fn founding_role(
    role: &Role,
    settings: &MemberSettings,
    key: &PublicKey,
    storage: &StorageState,
) -> Role {
    with_sole_member(role, settings, key, storage, RecordedLoss::default())
}

/// The page after `role` that hands the cluster to this member, with whatever its disk holds.
pub fn forced_role(
    role: &Role,
    settings: &MemberSettings,
    key: &PublicKey,
    storage: &StorageState,
) -> ForcedRole {
    // A log that stands before this member's promise has lost pages, so its set proves nothing.
    let promised = storage.journal.promised.epoch;
    let charter = role.charter().filter(|_| role.position() >= promised);
    let role = match charter {
        Some(_) => role.clone(),
        None => role.clone().advanced_to(promised.saturating_add(EPOCH_LEAP)),
    };
    let vouching = charter
        .filter(|charter| charter.in_sync.get(&settings.member) == Some(&storage.journal.disk));
    // A disk that was in sync has lost nothing, so the record of any earlier loss stays as it is.
    let loss = match vouching {
        Some(charter) => {
            RecordedLoss { forced_at: charter.forced_at, has_untold_loss: charter.has_untold_loss }
        }
        None => RecordedLoss { forced_at: role.next_position(), has_untold_loss: true },
    };
    ForcedRole {
        role: with_sole_member(&role, settings, key, storage, loss),
        may_lose: vouching.is_none(),
    }
}

/// The page after `role` with this member in the roster, alone in sync, and the successor to a
/// lease that nobody holds.
fn with_sole_member(
    role: &Role,
    settings: &MemberSettings,
    key: &PublicKey,
    storage: &StorageState,
    loss: RecordedLoss,
) -> Role {
    let name = &settings.member;
    let charter = ClusterState {
        key: key.to_string(),
        in_sync: [(name.clone(), storage.journal.disk)].into(),
        successor: Some(name.clone()),
        forced_at: loss.forced_at,
        has_untold_loss: loss.has_untold_loss,
        landmarks: Vec::new(),
        needs_new_key: role.charter().is_some_and(|charter| charter.needs_new_key),
        former_keys: role.charter().map(|charter| charter.former_keys.clone()).unwrap_or_default(),
    };
    let mut changes = vec![RoleChange::Lease(None), RoleChange::Charter(charter)];
    if role.entry(name).is_none_or(|entry| entry.seat != settings.entry.seat) {
        changes
            .push(RoleChange::Member { name: name.clone(), entry: Some(settings.entry.clone()) });
    }
    role.amended(changes)
}
