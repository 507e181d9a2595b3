//! The present peers, and which of them a turn of the core works on.
//!
//! With few peers, every turn works on all. With many, that would make each write cost as much as
//! there are peers. So a peer that has nothing to do *sleeps*, and is woken when it is borrowed for
//! a change, when its timer is due, and when there is new history that it may read.
//!
//! Whatever else may concern a peer, such as the disk's free space, reaches it in a *sweep*: a turn
//! that works on all peers. One follows every other turn within [`SWEEP_INTERVAL`], so a peer that
//! should have been woken is only delayed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::ops::Deref;
use std::time::Duration;

use tidepost_queues::Result;
use tidepost_wire::ServerName;

use super::Peer;
use crate::server::core::base::{ConnectionId, Env};

/// The longest time from a turn that leaves peers asleep to the next that works on all.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// The peers in the present settings, by name. This server is never among them.
#[derive(Default)]
pub(crate) struct PresentPeers {
    peers: BTreeMap<ServerName, Peer>,
    /// The peers that are awake, or `None` if all are.
    awake: Option<BTreeSet<ServerName>>,
    /// The timers of the sleeping peers. One that is out of date only wakes its peer for nothing.
    alarms: BTreeSet<(Duration, ServerName)>,
    /// When the last sweep began, on the monotonic clock.
    swept_at: Duration,
    /// Whether a turn has left peers asleep since then.
    owes_sweep: bool,
    /// The peer that each connection was last found at. It is a hint, which is checked at each use.
    by_connection: HashMap<ConnectionId, ServerName>,
}

/// What a peer needs after its step.
pub(crate) enum Rest {
    /// It waits for something that would not wake it, so it gets a step in the next turn too.
    Awake,
    /// It may sleep until its timer, if it has one.
    Until(Option<Duration>),
}

impl Deref for PresentPeers {
    type Target = BTreeMap<ServerName, Peer>;

    fn deref(&self) -> &Self::Target {
        &self.peers
    }
}

/// Borrowing peers for a change, which wakes them.
impl PresentPeers {
    pub(crate) fn get_mut(&mut self, name: &ServerName) -> Option<&mut Peer> {
        let peer = self.peers.get_mut(name)?;
        if let Some(awake) = &mut self.awake {
            awake.insert(name.clone());
        }
        Some(peer)
    }

    pub(crate) fn all_mut(&mut self) -> &mut BTreeMap<ServerName, Peer> {
        self.wake_all();
        &mut self.peers
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.all_mut().values_mut()
    }

    /// The peer that has this connection, as its current one or as a contender for that.
    pub(crate) fn owner_of(&mut self, connection: ConnectionId) -> Option<&mut Peer> {
        let owns =
            |peer: &Peer| peer.connection() == Some(connection) || peer.is_contender(connection);
        let hint = self.by_connection.get(&connection);
        if let Some(name) = hint.filter(|name| self.peers.get(*name).is_some_and(owns)).cloned() {
            return self.get_mut(&name);
        }
        let name = self.peers.iter().find(|(_, peer)| owns(peer))?.0.clone();
        if self.by_connection.len() > 2 * self.peers.len() {
            self.by_connection.clear();
        }
        self.by_connection.insert(connection, name.clone());
        self.get_mut(&name)
    }

    /// Changes every peer in a way that can wait for the next sweep to have its effect.
    pub(crate) fn values_mut_without_waking(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.values_mut()
    }

    /// Makes the present turn a sweep, or else the next.
    pub(crate) fn wake_all(&mut self) {
        self.awake = None;
    }
}

/// The turn.
impl PresentPeers {
    /// Whether there are so many peers that those with nothing to do sleep.
    pub(crate) fn may_sleep(&self, env: &Env) -> bool {
        self.peers.len() >= env.tuning.peers_for_sleeping
    }

    /// Wakes the peers whose time has come. A turn must begin with this.
    pub(crate) fn wake_due(&mut self, now: Duration) {
        if now >= self.swept_at + SWEEP_INTERVAL {
            self.wake_all();
        }
        while self.alarms.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, name)) = self.alarms.pop_first()
        {
            self.get_mut(&name);
        }
    }

    /// The names of the peers that are awake, or `None` if all are.
    pub(crate) fn awake(&self) -> Option<&BTreeSet<ServerName>> {
        self.awake.as_ref()
    }

    /// Calls `each` for the peers that are awake, and leaves them so.
    pub(crate) fn for_each_awake(
        &mut self,
        mut each: impl FnMut(&mut Peer) -> Result<()>,
    ) -> Result<()> {
        match &self.awake {
            Some(awake) => awake.iter().try_for_each(|name| {
                each(self.peers.get_mut(name).expect("a change of the peers wakes all"))
            }),
            None => self.peers.values_mut().try_for_each(each),
        }
    }

    /// Gives the peers that are awake their last step of the turn, which says how each may rest.
    pub(crate) fn step_awake(
        &mut self,
        env: &Env,
        mut step: impl FnMut(&mut Peer) -> Result<Rest>,
    ) -> Result<()> {
        self.owes_sweep = self.awake.is_some();
        if !self.owes_sweep {
            self.swept_at = env.elapsed();
            self.alarms.clear();
        }
        if !self.may_sleep(env) {
            return self.for_each_awake(|peer| step(peer).map(drop));
        }
        let mut alarms = mem::take(&mut self.alarms);
        let mut still_awake = BTreeSet::new();
        self.for_each_awake(|peer| {
            let rest = step(peer)?;
            let name = || peer.queues.peer.clone();
            match rest {
                Rest::Awake => still_awake.extend([name()]),
                Rest::Until(due) => alarms.extend(due.map(|due| (due, name()))),
            }
            Ok(())
        })?;
        self.alarms = alarms;
        self.awake = Some(still_awake);
        Ok(())
    }

    /// When a turn is next needed for the peers. `due` gives the timer of one.
    pub(crate) fn due(&self, due: impl Fn(&Peer) -> Option<Duration>) -> Option<Duration> {
        let sweep = self.owes_sweep.then_some(self.swept_at + SWEEP_INTERVAL);
        let alarm = self.alarms.first().map(|(due, _)| *due);
        let of_awake = match &self.awake {
            Some(awake) => awake.iter().filter_map(|name| due(&self.peers[name])).min(),
            None => self.peers.values().filter_map(due).min(),
        };
        [sweep, alarm, of_awake].into_iter().flatten().min()
    }
}
