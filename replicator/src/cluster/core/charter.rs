//! The two pages that name an in-sync set without the coordinator: a cluster's first, and that of a recovery by force.

use tidepost_wire::{Charter, PublicKey, RoleChange};

use super::work::StorageState;
use crate::{MemberSettings, Role};

/// A log that has been lost goes on this far beyond the last epoch known here, since other members may know later ones.
const LEAP: u64 = 1_000_000_000;

/// The role with this member alone in sync, and first in line for a lease that nobody holds.
fn chartered(
    role: &Role,
    settings: &MemberSettings,
    key: &PublicKey,
    opened: &StorageState,
    loss: (u64, bool),
) -> Role {
    let (name, (forced_at, has_untold_loss)) = (settings.member.clone(), loss);
    let (in_sync, successor) = ([(name.clone(), opened.journal.disk)].into(), Some(name.clone()));
    let charter = Charter { key: key.to_string(), in_sync, successor, forced_at, has_untold_loss };
    let is_seated = role.entry(&name).is_some_and(|entry| entry.seat == settings.entry.seat);
    let entry = (!is_seated).then(|| RoleChange::Member { name, entry: Some(settings.entry.clone()) });
    role.amended([RoleChange::Lease(None), RoleChange::Charter(charter)].into_iter().chain(entry))
}

/// The page after `role`, which has had no holder, that makes a cluster of this member.
pub fn founding_role(role: &Role, settings: &MemberSettings, key: &PublicKey, opened: &StorageState) -> Role {
    chartered(role, settings, key, opened, (0, false))
}

/// The page after `role` that hands the cluster to this member, and whether anything acknowledged may be lost by it.
pub fn forced_role(role: &Role, settings: &MemberSettings, key: &PublicKey, opened: &StorageState) -> ForcedRole {
    let promised = opened.journal.promised.epoch;
    let charter = role.charter().filter(|_| role.position() >= promised);
    let role = role.clone().advanced_to(if charter.is_some() { 0 } else { promised.saturating_add(LEAP) });
    let (loss, may_lose) =
        match charter.filter(|charter| charter.in_sync.get(&settings.member) == Some(&opened.journal.disk)) {
            Some(charter) => ((charter.forced_at, charter.has_untold_loss), false),
            None => ((role.next_position(), true), true),
        };
    ForcedRole { role: chartered(&role, settings, key, opened, loss), may_lose }
}

pub struct ForcedRole {
    pub role: Role,
    pub may_lose: bool,
}
