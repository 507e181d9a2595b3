//! Chooses the channels that a step of the mesh works on.
//!
//! A *channel* carries the relayed traffic with one neighbour. While many peers sleep, so do their
//! channels, or each write through a relay would cost as much as it has pairs of neighbours. A
//! channel wakes with its peer, at its timer, and for news that is on the way to or from its
//! neighbour. All other news waits for the next *sweep*, a step that works on every channel.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidepost_wire::ServerName;

use super::channel::Channel;
use super::state::{ChannelUpdates, MeshState};
use crate::server::core::base::Env;

/// Which channels are awake, and what the others have missed.
#[derive(Default)]
pub(super) struct Waking {
    /// The channels that have been woken since the last sweep. They have been given every update.
    awake: BTreeSet<ServerName>,
    /// The updates since the last sweep.
    missed: ChannelUpdates,
}

impl Waking {
    /// Gives the updates in `state`, and those that they have missed, to all channels.
    pub(super) fn sweep(
        &mut self,
        state: &mut MeshState,
        channels: &mut BTreeMap<ServerName, Channel>,
    ) {
        let Self { awake, missed } = mem::take(self);
        let updates = mem::take(&mut state.updates);
        for (name, channel) in channels {
            if !awake.contains(name) {
                channel.queue_updates(state, &missed);
            }
            channel.queue_updates(state, &updates);
        }
    }

    /// Wakes the channels of `awake_peers` and those that have something to do, and gives them the
    /// updates in `state`. Returns the names of all that are awake.
    pub(super) fn wake_concerned(
        &mut self,
        env: &Env,
        state: &mut MeshState,
        channels: &mut BTreeMap<ServerName, Channel>,
        awake_peers: &BTreeSet<ServerName>,
    ) -> &BTreeSet<ServerName> {
        let updates = mem::take(&mut state.updates);
        let concerned: BTreeSet<_> =
            updates.concerned().filter(|name| *name != env.name()).collect();
        let (near, far): (Vec<_>, Vec<_>) =
            concerned.into_iter().partition(|name| channels.contains_key(*name));
        let mut woken: Vec<_> = near.into_iter().chain(awake_peers).cloned().collect();
        for (name, channel) in channels.iter() {
            let is_on_the_way = far.iter().any(|endpoint| {
                channel.hops_to(endpoint).is_some()
                    || env.settings.via(endpoint).any(|via| via == name)
            });
            if is_on_the_way || channel.due().is_some_and(|due| due <= env.elapsed()) {
                woken.push(name.clone());
            }
        }
        for name in woken {
            if let Some(channel) = channels.get_mut(&name)
                && self.awake.insert(name)
            {
                channel.queue_updates(state, &self.missed);
            }
        }
        self.awake.retain(|name| {
            channels.get_mut(name).map(|channel| channel.queue_updates(state, &updates)).is_some()
        });
        self.missed.add(updates);
        &self.awake
    }
}
