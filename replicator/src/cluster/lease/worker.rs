//! A role whose members are an application's workers. They only send heartbeats. The server that has the role's log
//! times the lease, and decides here what each heartbeat changes.
//!
//! The server starts a lease when it sees the page, and the worker when it sent the heartbeat. So the worker's ends first.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Lease, MemberName, RoleChange, RosterEntry, Tenure};

use super::Role;

/// What each rank adds to a standby's wait.
const STAGGER: Duration = Duration::from_secs(1);
/// How often a standby should ask, so that it does not miss its turn.
const POLL: Duration = Duration::from_millis(250);
const RENEWALS_IN_LEASE: u32 = 4;
/// A standby that has been silent for this long is dropped from the roster.
const SILENCE: Duration = Duration::from_secs(60);
const MOST_MEMBERS: usize = 64;

/// One process that wants a role.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Worker {
    pub member: MemberName,
    /// Its random number, which tells it from another process of the same name.
    pub run: u64,
}

impl Worker {
    pub fn holds(&self, role: &Role) -> bool {
        role.lease().is_some_and(|lease| lease.holder == self.member && lease.tenure.run == self.run)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "the role has {MOST_MEMBERS} members, which is the limit; stop one, or wait {SILENCE:?} for those that are gone to be dropped"
)]
pub struct RosterFull;

/// A role, and what one server's clock knows of it. Times count from any fixed moment.
#[derive(Debug, Clone)]
pub struct Election {
    role: Role,
    /// When the lease was first seen as it is.
    seen_at: Duration,
    /// The last heartbeat of each member of the roster, or when it was first seen there.
    heard_at: BTreeMap<MemberName, Duration>,
}

impl Election {
    /// A lease that it finds may have been renewed just now, so all of it is waited out.
    pub fn new(now: Duration, role: Role) -> Self {
        let heard_at = role.roster().into_iter().map(|name| (name.clone(), now)).collect();
        Self { role, seen_at: now, heard_at }
    }

    pub fn role(&self) -> &Role {
        &self.role
    }

    /// Takes the newest page of the log. A log that has gone back is not believed, and the next page puts it right.
    pub fn observe(&mut self, now: Duration, role: Role) {
        if role.position() <= self.role.position() {
            return;
        }
        if (role.lease_position(), role.lease()) != (self.role.lease_position(), self.role.lease()) {
            self.seen_at = now;
        }
        let heard = |name: &MemberName| (name.clone(), self.heard_at.get(name).copied().unwrap_or(now));
        self.heard_at = role.roster().into_iter().map(heard).collect();
        self.role = role;
    }

    /// What is left of the lease, if there is one.
    pub fn expires_in(&self, now: Duration) -> Option<Duration> {
        self.role.lease().map(|_| self.free_at().saturating_sub(now))
    }

    fn free_at(&self) -> Duration {
        self.seen_at.saturating_add(Duration::from_millis(self.role.lease().map_or(0, |lease| lease.millis)))
    }

    fn turn(&self, rank: usize) -> Duration {
        self.free_at().saturating_add(STAGGER * rank as u32)
    }

    /// How soon the worker should send its next heartbeat.
    pub fn next_heartbeat_in(&self, now: Duration, worker: &Worker) -> Duration {
        match self.role.lease().filter(|_| worker.holds(&self.role)) {
            Some(lease) => Duration::from_millis(lease.millis) / RENEWALS_IN_LEASE,
            None => self.role.rank(&worker.member).map_or(POLL, |rank| self.turn(rank).saturating_sub(now).min(POLL)),
        }
    }

    /// The page that a heartbeat calls for, if any: it registers, renews, or claims when the member's turn has come.
    /// A worker may be told that it holds the role only once such a page is in the log, straight after the last.
    pub fn heartbeat(&mut self, now: Duration, worker: &Worker, lease: Duration) -> Result<Option<Role>, RosterFull> {
        let (role, holder, me) = (&self.role, self.role.holder(), &worker.member);
        if let Some(heard_at) = self.heard_at.get_mut(me) {
            *heard_at = now;
        }
        let standbys: Vec<_> = role.roster().into_iter().filter(|name| Some(*name) != holder).collect();
        let is_silent = |name: &&MemberName| now.saturating_sub(self.heard_at[*name]) >= SILENCE;
        let mut dropped: Vec<_> = standbys.iter().copied().filter(is_silent).collect();
        let (rank, millis) = (role.rank(me).unwrap_or(standbys.len()), lease.as_millis() as u64);

        let lease = match role.lease() {
            // It never shrinks, since the worker may not hear of this renewal and go by the last.
            Some(held) if worker.holds(role) => Some(Lease { millis: held.millis.max(millis), ..held.clone() }),
            _ if now >= self.turn(rank) => {
                // They let their turn pass, and would delay every later claim. One that lives registers again.
                dropped.extend(standbys[..rank].iter().copied().chain(holder.filter(|holder| *holder != me)));
                let tenure = Tenure { epoch: role.next_position(), run: worker.run };
                Some(Lease { holder: me.clone(), tenure, millis })
            }
            _ => None,
        };
        let mut changes: Vec<_> = dropped.into_iter().map(tombstone).collect();
        changes.extend(lease.map(|lease| RoleChange::Lease(Some(lease))));
        if role.entry(me).is_none() {
            changes.push(RoleChange::Member { name: me.clone(), entry: Some(RosterEntry::default()) });
        }
        match (!changes.is_empty()).then(|| role.amended(changes)) {
            Some(next) if next.roster().len() > MOST_MEMBERS.max(role.roster().len()) => Err(RosterFull),
            next => Ok(next),
        }
    }

    /// The page by which a worker leaves, and gives up the role if it holds it. It cannot give up another process's.
    pub fn leave(&self, worker: &Worker) -> Option<Role> {
        let (role, me) = (&self.role, &worker.member);
        if worker.holds(role) {
            return Some(role.amended([tombstone(me), RoleChange::Lease(None)]));
        }
        (role.entry(me).is_some() && role.holder() != Some(me)).then(|| role.amended([tombstone(me)]))
    }
}

fn tombstone(member: &MemberName) -> RoleChange {
    RoleChange::Member { name: member.clone(), entry: None }
}
