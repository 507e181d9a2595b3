//! Which process holds a member's seat, when its directory has been copied and both copies run.
//!
//! Such twins have the same seat and the same disk id, so the in-sync set vouches for both while the coordinator feeds
//! only one. They learn of each other from the role log. Each then takes a new disk id, which only a coordinator can
//! put into the set, and only one goes on writing its address to the roster.

use tidepost_wire::{DiskId, RoleChange};

use super::context::Context;
use crate::{ClusterEvent, MemberTwin, Role};

/// A lease in this member's name that is seen at this many positions is being renewed by another process. An earlier
/// process of this directory accounts for two: the page that was read first, and one that was still on its way.
const LEASE_SIGHTINGS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// The roster has not been seen with this process's addresses. Those in it may be from before a move.
    Arriving,
    /// The roster had this process's addresses at this position, so any later ones are a twin's.
    Seated { at: u64 },
    /// A twin has taken the seat, and the next page takes it back. Both had the disk id `shared`.
    Reclaiming { shared: DiskId },
    /// The seat is left to a twin, with which this process had the disk id `shared`.
    Yielded { shared: DiskId },
}

pub(super) struct Seat {
    standing: Standing,
    /// The address of the last twin that was seen.
    twin: Option<String>,
    /// How often another process's lease in this member's name has been seen to advance, and where it last stood.
    lease_sightings: u32,
    lease_seen_at: u64,
}

impl Seat {
    pub(super) fn new() -> Self {
        Self { standing: Standing::Arriving, twin: None, lease_sightings: 0, lease_seen_at: 0 }
    }

    pub(super) fn twin(&self) -> Option<MemberTwin> {
        Some(MemberTwin {
            address: self.twin.clone()?,
            has_the_seat: matches!(self.standing, Standing::Yielded { .. }),
        })
    }

    /// While the seat is a twin's, this process must not claim the role.
    pub(super) fn is_disputed(&self) -> bool {
        matches!(self.standing, Standing::Reclaiming { .. } | Standing::Yielded { .. })
    }

    /// Takes note of the role as it now stands. `run` is that of this process's claims. Tells whether a twin has come
    /// to light, in which case the disk needs a new id.
    pub(super) fn observe(&mut self, cx: &mut Context, run: u64) -> bool {
        let Some(listed) = cx.role.entry(cx.me()).filter(|_| cx.charter().is_some() && cx.is_seated()).cloned() else {
            return false;
        };
        let (listed_at, is_ours) = (cx.role.entry_position(cx.me()), listed == cx.settings.entry);
        let is_leased_to_another =
            cx.role.lease().is_some_and(|lease| lease.holder == *cx.me() && lease.tenure.run != run);
        if is_leased_to_another && cx.role.lease_position() > self.lease_seen_at {
            (self.lease_sightings, self.lease_seen_at) = (self.lease_sightings + 1, cx.role.lease_position());
        }

        let shared = cx.journal.disk;
        self.standing = match self.standing {
            // Only a recovery by force names a disk that no coordinator dials.
            Standing::Yielded { shared: old } if old != shared && cx.is_in_sync() => {
                *self = Self::new();
                return false;
            }
            Standing::Yielded { .. } => return false,
            _ if self.lease_sightings >= LEASE_SIGHTINGS => Standing::Yielded { shared },
            _ if is_ours => {
                self.standing = Standing::Seated { at: listed_at };
                return false;
            }
            Standing::Reclaiming { shared } if may_be_led_by_twin(cx, run) => Standing::Yielded { shared },
            // Reclaiming takes the shared disk id out of the in-sync set, so the twin comes to the next arm and yields.
            Standing::Seated { at } if listed_at > at && cx.is_in_sync() && !may_be_led_by_twin(cx, run) => {
                Standing::Reclaiming { shared }
            }
            Standing::Seated { at } if listed_at > at => Standing::Yielded { shared },
            Standing::Arriving | Standing::Seated { .. } | Standing::Reclaiming { .. } => return false,
        };
        self.twin = Some(listed.address);
        if let Some(twin) = self.twin() {
            cx.report(ClusterEvent::Twin(twin));
        }
        true
    }

    /// A page that puts this member's addresses right, or that registers it if the log has never heard of it.
    pub(super) fn registration(&self, cx: &mut Context) -> Option<Role> {
        let (name, entry) = (cx.me().clone(), cx.settings.entry.clone());
        let is_due = match cx.role.entry(&name) {
            Some(listed) => listed.seat == entry.seat && *listed != entry,
            None => !cx.role.has_removed(&name),
        };
        let charter = cx.charter().filter(|_| is_due)?;
        let mut changes = vec![RoleChange::Member { name: name.clone(), entry: Some(entry) }];
        match self.standing {
            Standing::Yielded { .. } => return None,
            // Either copy may have missed entries. The name stays in the set, so that it still counts towards
            // `min_in_sync`, under an id that no disk has.
            Standing::Reclaiming { shared } if charter.in_sync.get(&name) == Some(&shared) => {
                let mut charter = charter.clone();
                charter.in_sync.insert(name, cx.new_disk_id());
                changes.push(RoleChange::Charter(charter));
            }
            _ => {}
        }
        Some(cx.role.amended(changes))
    }
}

/// Whether the lease is in this member's name, by a claim that neither this process nor this disk knows of. It is a
/// twin's, or else that of an earlier process which ended before it could promise itself.
pub(super) fn may_be_led_by_twin(cx: &Context, run: u64) -> bool {
    let lease = cx.role.lease().filter(|lease| lease.holder == *cx.me());
    lease.is_some_and(|lease| lease.tenure.run != run && lease.tenure > cx.journal.promised)
}
