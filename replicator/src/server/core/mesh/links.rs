//! Carries the traffic of the mesh, which replicates through relays, over this server's links (its
//! connections to peers).
//!
//! Each connected peer that has a part in the mesh is a neighbour, and gets a [`Channel`], which
//! chooses what to send to it. This file opens and closes channels as connections come and go, and
//! sends what they choose. It hands arriving gossip (reports of routes, progress and stored ranges)
//! to `gossip`, and arriving items (the data) to `intake`. Everything that it sends waits for a
//! sync, because gossip, an ack or an item may claim that data is on this server's disk.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Frame, ServerName};

use super::gossip::GossipIntake;
use super::intake::take_items;
use super::{LocalQueues, Mesh};
use crate::server::core::base::{ConnectionId, Effect, Effects, Env, Milestone};
use crate::server::core::mesh::channel::{Channel, ItemMessage};
use crate::server::core::mesh::routing::Medium;
use crate::server::core::peer::{Arrival, Peer, PresentPeers};

/// A path of more links than this counts as down. That ends the count to infinity round a cycle.
const MAX_HOPS: u8 = 16;

/// What one read from a link has brought for the mesh.
pub(crate) struct LinkTraffic {
    pub(crate) neighbour: ServerName,
    pub(crate) connection: ConnectionId,
    pub(crate) arrivals: Vec<Arrival>,
}

impl Mesh {
    /// Takes gossip, acks of gossip and items from a neighbour. Bad input is reported and dropped.
    pub(crate) fn receive(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
        traffic: LinkTraffic,
    ) -> Result<()> {
        let LinkTraffic { neighbour, connection, arrivals } = traffic;
        self.ensure_channel(env, &neighbour, connection);
        let Some(channel) = self.channels.get_mut(&neighbour) else { return Ok(()) };
        for arrival in arrivals {
            match arrival {
                Arrival::Gossip(number, gossip) => {
                    if channel.accept_gossip_frame(number) {
                        out.after_sync(store, Effect::Send(connection, Frame::GossipAck(number)));
                        let mut intake = GossipIntake {
                            state: &mut self.state,
                            peers: queues.peers,
                            neighbour: &neighbour,
                        };
                        intake.take_frame(store, env, out, channel, *gossip)?;
                    }
                }
                Arrival::GossipAck(number) => channel.take_gossip_ack(number),
                Arrival::Items(items) => {
                    let report =
                        take_items(&mut self.state, store, env, out, queues, &neighbour, items)?;
                    channel.note_message_received(report.ranges);
                }
            }
        }
        Ok(())
    }

    /// Opens a channel on `connection`, in place of any to that peer on an earlier connection.
    fn ensure_channel(&mut self, env: &Env, neighbour: &ServerName, connection: ConnectionId) {
        let medium = Medium::Link(connection);
        if self.channels.get(neighbour).is_none_or(|channel| channel.medium() != medium)
            && let Some(settings) = env.settings.peers.get(neighbour)
        {
            let channel = Channel::new(&self.state, neighbour, &settings.link, medium);
            self.channels.insert(neighbour.clone(), channel);
        }
    }

    /// Whether one of the peers in `names` has no channel on its link and needs one, or has a channel
    /// on a connection that has ended.
    pub(super) fn has_link_changed(
        &self,
        peers: &PresentPeers,
        names: &BTreeSet<ServerName>,
    ) -> bool {
        names.iter().any(|name| {
            let peer = &peers[name];
            match self.channels.get(name) {
                Some(channel) => peer.link().map(Medium::Link) != Some(channel.medium()),
                None => peer.link().is_some() && self.needs_channel(name, peer),
            }
        })
    }

    fn needs_channel(&self, name: &ServerName, peer: &Peer) -> bool {
        peer.queues.settings.relay || self.state.routing.pairs.may_include(name)
    }

    /// Drops the channels whose connection has ended, and opens one to each connected peer that
    /// may have a part in the mesh.
    pub(super) fn match_channels_to_links(
        &mut self,
        env: &Env,
        peers: &BTreeMap<ServerName, Peer>,
    ) {
        self.channels.retain(|name, channel| {
            let connection = peers.get(name).and_then(Peer::link);
            connection.map(Medium::Link) == Some(channel.medium())
        });
        for (name, peer) in peers {
            if let Some(connection) = peer.link()
                && self.needs_channel(name, peer)
            {
                self.ensure_channel(env, name, connection);
            }
        }
    }

    /// Records for each endpoint (a peer that is reached through relays) whether one of its relays
    /// has a path to it. A write waits for its outcome only while the host can be reached, so
    /// losing the last path answers such writes.
    pub(super) fn update_reachability(
        &self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
    ) {
        for name in self.state.endpoints.keys() {
            let Some(peer) = queues.peers.get_mut(name) else { continue };
            let has_path = |relay| {
                self.channels.get(relay).is_some_and(|channel| channel.hops_to(name).is_some())
            };
            let is_reachable = !peer.is_closed() && env.settings.via(name).any(has_path);
            let was_reachable = mem::replace(&mut peer.queues.is_near_by_relay, is_reachable);
            if was_reachable && !is_reachable && !peer.is_near() {
                queues.shared.waiters.host_is_away(store, out, name);
            }
        }
    }

    /// The number of links to each endpoint that this server relays for and has a path to.
    pub(super) fn hops_to_relayed_endpoints(&self) -> BTreeMap<ServerName, u8> {
        let mut all = BTreeMap::new();
        for endpoint in self.state.routing.pairs.relayed_endpoints() {
            let from_neighbour = if self.channels.contains_key(endpoint) {
                Some(0)
            } else {
                self.channels.values().filter_map(|channel| channel.hops_to(endpoint)).min()
            };
            if let Some(hops) = from_neighbour.filter(|hops| *hops < MAX_HOPS) {
                all.insert(endpoint.clone(), hops + 1);
            }
        }
        all
    }

    /// Gives the link to each of `neighbours` at most one message of items and one frame of gossip.
    pub(super) fn send_on_links(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
        neighbours: Vec<ServerName>,
    ) -> Result<()> {
        for name in &neighbours {
            let Some(channel) = self.channels.get_mut(name) else { continue };
            let Medium::Link(connection) = channel.medium() else { continue };
            let Some(exchange) = peers.get(name).and_then(Peer::exchange) else { continue };
            channel.set_neighbour_full(&self.state, exchange.sender().delete_room().is_some());
            channel.retry_if_due(env, out, &self.state);
            if let Some(target_bytes) = exchange.room_to_carry()
                && channel.may_send_items(&self.state)
            {
                // The first item may be of any size, or a large one could never be sent.
                let first_item_bytes = u64::MAX;
                let mut message = ItemMessage::new(target_bytes, first_item_bytes);
                channel.fill(&mut self.state, store, env, out, peers, &mut message)?;
                if !message.items.is_empty() {
                    channel.note_message_sent();
                    if let Some(exchange) = peers.get_mut(name).and_then(Peer::exchange_mut) {
                        exchange.expect_load();
                    }
                    // The sync also covers the record that these deltas may have been sent.
                    out.after_sync(
                        store,
                        Effect::Reached(Milestone::ItemsReady(connection, message.items)),
                    );
                    out.work_again();
                }
            }
            if let Some(frame) = channel.next_gossip_frame(store, env, &self.state, &self.hops) {
                out.after_sync(store, Effect::Send(connection, frame));
            }
        }
        Ok(())
    }
}
