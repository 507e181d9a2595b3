//! Leader election for an application's workers, which are processes that compete for a *role* (a
//! named lock with a lease) by sending heartbeats to a server.
//!
//! That server keeps the role's log and times the lease. An `Election` decides what each heartbeat
//! appends to that log: nothing, or a *page* that restates the whole roster and the lease. The
//! caller appends it and reports back with `observe`, so nothing here does I/O. The server counts a
//! lease from when it saw the page, and the worker from when it sent the heartbeat. So the lease
//! ends first for the worker, and no two hold it at once.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Lease, MemberName, RoleChange, RosterEntry, Tenure};

use super::fold::Role;

/// How much longer each standby waits before it may claim than the one before it in the roster. A
/// standby's place in that order is its rank.
const STAGGER: Duration = Duration::from_secs(1);
/// How often a standby should send a heartbeat, so that it does not miss its turn.
const POLL: Duration = Duration::from_millis(250);
/// How many times the holder should renew within one lease.
const RENEWALS_IN_LEASE: u32 = 4;
/// A standby that has been silent for this long is dropped from the roster.
const SILENCE: Duration = Duration::from_secs(60);
/// The most members that a role's roster may have.
const MOST_MEMBERS: usize = 64;

/// One process that wants a role.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Worker {
    /// The worker's name in the roster.
    pub member: MemberName,
    /// The process's random number, which tells it from another process of the same name.
    pub run: u64,
}

impl Worker {
    /// Whether the lease is this very process's. It may have expired.
    pub fn holds(&self, role: &Role) -> bool {
        role.lease()
            .is_some_and(|lease| lease.holder == self.member && lease.tenure.run == self.run)
    }
}

/// A new worker cannot register, because the roster is at its limit.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "the role has {MOST_MEMBERS} members, which is the limit; stop one, or wait {SILENCE:?} for those that are gone to be dropped"
)]
pub struct RosterFull;

/// A role, with the times that one server has observed for it. They count from any fixed moment.
#[derive(Debug, Clone)]
pub struct Election {
    role: Role,
    /// When the lease was first seen as it is now. It runs from here.
    seen_at: Duration,
    /// When each member last sent a heartbeat, or was first seen. Its keys are exactly the roster.
    heard_at: BTreeMap<MemberName, Duration>,
}

impl Election {
    /// Starts from the log's newest page. A lease in it may have been renewed just now, so all of
    /// it is waited out.
    pub fn new(now: Duration, role: Role) -> Self {
        let heard_at = role.roster().into_iter().map(|name| (name.clone(), now)).collect();
        Self { role, seen_at: now, heard_at }
    }

    /// The role as of the newest page that was observed.
    pub fn role(&self) -> &Role {
        &self.role
    }

    /// Takes in the log's newest page. One that is no newer than the last is ignored, because the
    /// log may have lost pages. The next append then restates the whole role.
    pub fn observe(&mut self, now: Duration, role: Role) {
        if role.position() <= self.role.position() {
            return;
        }
        if (role.lease_position(), role.lease()) != (self.role.lease_position(), self.role.lease())
        {
            self.seen_at = now;
        }
        let heard =
            |name: &MemberName| (name.clone(), self.heard_at.get(name).copied().unwrap_or(now));
        self.heard_at = role.roster().into_iter().map(heard).collect();
        self.role = role;
    }

    /// What is left of the lease, if there is one.
    pub fn expires_in(&self, now: Duration) -> Option<Duration> {
        self.role.lease().map(|_| self.free_at().saturating_sub(now))
    }

    /// When the lease runs out, or when it was seen to be released.
    fn free_at(&self) -> Duration {
        self.seen_at.saturating_add(Duration::from_millis(
            self.role.lease().map_or(0, |lease| lease.millis),
        ))
    }

    /// When a member of this rank may claim.
    fn turn(&self, rank: usize) -> Duration {
        self.free_at().saturating_add(STAGGER * rank as u32)
    }

    /// How soon the worker should send its next heartbeat.
    pub fn next_heartbeat_in(&self, now: Duration, worker: &Worker) -> Duration {
        match self.role.lease().filter(|_| worker.holds(&self.role)) {
            Some(lease) => Duration::from_millis(lease.millis) / RENEWALS_IN_LEASE,
            None => self
                .role
                .rank(&worker.member)
                .map_or(POLL, |rank| self.turn(rank).saturating_sub(now).min(POLL)),
        }
    }

    /// Returns the page that a heartbeat calls for, if any. It registers the worker, renews its
    /// lease, or claims when its turn has come.
    ///
    /// The worker may be told that it holds the role only once that page is in the log, directly
    /// after the last one that was observed.
    pub fn heartbeat(
        &mut self,
        now: Duration,
        worker: &Worker,
        lease: Duration,
    ) -> Result<Option<Role>, RosterFull> {
        let role = &self.role;
        let holder = role.holder();
        let me = &worker.member;
        if let Some(heard_at) = self.heard_at.get_mut(me) {
            *heard_at = now;
        }
        let standbys: Vec<_> =
            role.roster().into_iter().filter(|name| Some(*name) != holder).collect();
        let is_silent = |name: &&MemberName| now.saturating_sub(self.heard_at[*name]) >= SILENCE;
        let mut dropped: Vec<_> = standbys.iter().copied().filter(is_silent).collect();
        // A worker that is not in the roster yet ranks last.
        let rank = role.rank(me).unwrap_or(standbys.len());
        let millis = lease.as_millis() as u64;

        let lease = match role.lease() {
            // A lease never shrinks, because the worker may miss this answer and go by the last.
            Some(held) if worker.holds(role) => {
                Some(Lease { millis: held.millis.max(millis), ..held.clone() })
            }
            _ if now >= self.turn(rank) => {
                // The holder and the standbys ahead let their turn pass, and would delay every
                // later claim. Any of them that is alive registers again.
                dropped.extend(
                    standbys[..rank].iter().copied().chain(holder.filter(|holder| *holder != me)),
                );
                let tenure = Tenure { epoch: role.next_position(), run: worker.run };
                Some(Lease { holder: me.clone(), tenure, millis })
            }
            _ => None,
        };
        let mut changes: Vec<_> = dropped.into_iter().map(tombstone).collect();
        changes.extend(lease.map(|lease| RoleChange::Lease(Some(lease))));
        if role.entry(me).is_none() {
            changes
                .push(RoleChange::Member { name: me.clone(), entry: Some(RosterEntry::default()) });
        }
        if changes.is_empty() {
            return Ok(None);
        }
        let next = role.amended(changes);
        if next.roster().len() > MOST_MEMBERS.max(role.roster().len()) {
            return Err(RosterFull);
        }
        Ok(Some(next))
    }

    /// Returns the page by which a worker leaves the roster, and releases the lease if it holds it.
    /// A worker cannot release the lease of another process of its name.
    pub fn leave(&self, worker: &Worker) -> Option<Role> {
        let role = &self.role;
        let me = &worker.member;
        if worker.holds(role) {
            return Some(role.amended([tombstone(me), RoleChange::Lease(None)]));
        }
        (role.entry(me).is_some() && role.holder() != Some(me))
            .then(|| role.amended([tombstone(me)]))
    }
}

fn tombstone(member: &MemberName) -> RoleChange {
    RoleChange::Member { name: member.clone(), entry: None }
}
