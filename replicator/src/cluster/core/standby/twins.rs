//! Detects a *twin*, which is a second running copy of this member's data directory, and decides
//! which of the two keeps the *seat*, the member's entry in the roster.
//!
//! Twins have the same name and *disk id*, the random number by which the cluster lists a disk as
//! having every acknowledged write. So both count as in that *in-sync set*, while the leader (the
//! coordinator) replicates to only one. The other could then take over without all writes.
//!
//! Twins notice each other in the *role log*, the external log with the lease and the roster,
//! because each writes its own addresses to the roster. Each then takes a new disk id, which only a
//! coordinator can put into the set, and only one goes on writing to the roster. This file only
//! decides. The standby's `Candidate` appends the *pages* (records of the role log) that it makes.

use fastrand::Rng;
use tidepost_wire::{DiskId, RoleChange};

use crate::api::MemberTwin;
use crate::cluster::core::base::{DiskState, Env, RoleLogClient};
use crate::cluster::lease::Role;

/// A lease in this member's name that is seen at this many positions is being renewed by a twin. An
/// earlier process of this directory can account for two: the page that was read first, and one
/// that was still on its way to the log.
const LEASE_SIGHTINGS: u32 = 3;

/// Whose addresses the roster has under this member's name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seat {
    /// The roster has not yet been seen with this process's addresses. Other addresses there prove
    /// nothing, because the member may have moved.
    Unconfirmed,
    /// The roster got this process's addresses at this position, so any later ones are a twin's.
    Ours { position: u64 },
    /// A twin with the disk id `shared` has taken the seat, and the next page takes it back.
    Reclaiming { shared: DiskId },
    /// The seat is left to a twin, with which this process shared the disk id `shared`.
    Yielded { shared: DiskId },
}

/// What this process has seen of twins in the role log.
pub(super) struct TwinDetector {
    /// The random number in this process's claims, which tells them from a twin's.
    nonce: u64,
    seat: Seat,
    /// The address of the last twin that was seen.
    twin_address: Option<String>,
    /// At how many positions another process's lease in this member's name has been seen.
    lease_sightings: u32,
    /// The last position at which such a lease was seen.
    last_sighting: u64,
}

impl TwinDetector {
    pub(super) fn new(nonce: u64) -> Self {
        Self {
            nonce,
            seat: Seat::Unconfirmed,
            twin_address: None,
            lease_sightings: 0,
            last_sighting: 0,
        }
    }

    /// The last twin that was seen. It may have stopped since.
    pub(super) fn twin(&self) -> Option<MemberTwin> {
        let address = self.twin_address.clone()?;
        Some(MemberTwin { address, has_the_seat: matches!(self.seat, Seat::Yielded { .. }) })
    }

    /// Whether a twin has the seat. This process must not claim the role meanwhile.
    pub(super) fn is_seat_disputed(&self) -> bool {
        matches!(self.seat, Seat::Reclaiming { .. } | Seat::Yielded { .. })
    }

    /// Whether the lease is in this member's name, by a claim that neither this process nor this
    /// disk knows of. That claim is a twin's, or that of an earlier process which ended before it
    /// could sync its promise.
    pub(super) fn may_twin_hold_lease(&self, env: Env<'_>, disk: &DiskState, role: &Role) -> bool {
        role.lease().is_some_and(|lease| {
            lease.holder == *env.me()
                && lease.tenure.run != self.nonce
                && lease.tenure > disk.promised()
        })
    }

    /// Looks at the role as it now stands. Returns a twin that has just been found, or that has
    /// just won the seat. The disk then needs a new id.
    pub(super) fn observe(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
    ) -> Option<MemberTwin> {
        if log.charter().is_none() || !log.has_seat(env.settings) {
            return None;
        }
        let role = log.role();
        let listed = role.entry(env.me())?;
        let listed_at = role.entry_position(env.me());
        self.count_lease_sighting(env, role);

        let is_in_sync = log.vouches_for(env.me(), disk);
        let may_twin_lead = self.may_twin_hold_lease(env, disk, role);
        self.seat = match self.seat {
            Seat::Yielded { shared } => {
                // No coordinator dials this copy, so only a recovery by force can have named its
                // new disk. The operator has then chosen this copy.
                if shared != disk.id() && is_in_sync {
                    *self = Self::new(self.nonce);
                }
                return None;
            }
            _ if self.lease_sightings >= LEASE_SIGHTINGS => Seat::Yielded { shared: disk.id() },
            _ if *listed == env.settings.entry => {
                self.seat = Seat::Ours { position: listed_at };
                return None;
            }
            Seat::Reclaiming { shared } if may_twin_lead => Seat::Yielded { shared },
            Seat::Ours { position } if listed_at > position => {
                // Reclaiming takes the shared id out of the in-sync set, so the twin will yield.
                if is_in_sync && !may_twin_lead {
                    Seat::Reclaiming { shared: disk.id() }
                } else {
                    Seat::Yielded { shared: disk.id() }
                }
            }
            Seat::Unconfirmed | Seat::Ours { .. } | Seat::Reclaiming { .. } => return None,
        };
        self.twin_address = Some(listed.address.clone());
        self.twin()
    }

    fn count_lease_sighting(&mut self, env: Env<'_>, role: &Role) {
        let is_another_process = role
            .lease()
            .is_some_and(|lease| lease.holder == *env.me() && lease.tenure.run != self.nonce);
        if is_another_process && role.lease_position() > self.last_sighting {
            self.lease_sightings += 1;
            self.last_sighting = role.lease_position();
        }
    }

    /// The page that corrects this member's addresses in the roster, or that registers it if the
    /// log has never heard of it. Returns `None` if no page is needed, or the seat is left to a
    /// twin.
    pub(super) fn registration(
        &self,
        env: Env<'_>,
        log: &RoleLogClient,
        rng: &mut Rng,
    ) -> Option<Role> {
        let me = env.me();
        let entry = &env.settings.entry;
        let is_needed = match log.role().entry(me) {
            Some(listed) => listed.seat == entry.seat && listed != entry,
            None => !log.role().has_removed(me),
        };
        if !is_needed || matches!(self.seat, Seat::Yielded { .. }) {
            return None;
        }
        let charter = log.charter()?;
        let mut changes = vec![RoleChange::Member { name: me.clone(), entry: Some(entry.clone()) }];
        if let Seat::Reclaiming { shared } = self.seat
            && charter.in_sync.get(me) == Some(&shared)
        {
            // Either copy may have missed entries. The name stays in the set, so that it still
            // counts towards `min_in_sync`, but under an id that no disk has.
            let mut charter = charter.clone();
            charter.in_sync.insert(me.clone(), DiskId(rng.u64(..)));
            changes.push(RoleChange::Charter(charter));
        }
        Some(log.role().amended(changes))
    }
}
