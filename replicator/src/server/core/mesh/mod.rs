//! Reaching servers through relays and bundles, and being a relay.
//!
//! The two **ends** of a **pair** sign bulletins, which say what each needs, and items, which meet those needs.
//! Neighbours tell each other which stretches they hold, and send what lies between a need and the end of that.
//! Nothing that a relay says can make an end commit, settle or skip anything.
//!
//! [`MeshState`] is what this server knows and holds. A [`Channel`] is its traffic with one neighbour.

mod beats;
mod board;
mod bundles;
mod channel;
mod check;
mod copies;
mod deliver;
mod doubts;
mod end;
mod intake;
mod marks;
mod needs;
mod offer;
mod pairs;
mod relay_store;
mod source;
mod status;
mod stock;
mod tend;

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Frame, ServerName, StreamRef};

use self::bundles::Export;
use self::channel::{Channel, Medium};
use self::offer::Load;
use self::stock::MeshState;
use crate::server::core::base::{Changed, ConnectionId, Effect, Effects, Env, Milestone, Ticket};
use crate::server::core::peer::{Arrival, Peer, Shared};

/// A path of more links than this does not count as one that is up. That ends a count round a cycle.
const MOST_HOPS: u8 = 16;

/// The rest of the server, as the mesh works on it.
struct Here<'a> {
    pub(crate) store: &'a mut Store,
    pub(crate) env: &'a Env,
    pub(crate) out: &'a mut Effects,
    pub(super) shared: Option<&'a mut Shared>,
    pub(super) peers: &'a mut BTreeMap<ServerName, Peer>,
}

/// The queues of this server to which the mesh delivers items.
pub(crate) struct LocalQueues<'a> {
    pub(crate) peers: &'a mut BTreeMap<ServerName, Peer>,
    pub(crate) shared: &'a mut Shared,
}

/// What one read from a link has brought for the mesh.
pub(crate) struct LinkTraffic {
    pub(crate) neighbour: ServerName,
    pub(crate) connection: ConnectionId,
    pub(crate) arrivals: Vec<Arrival>,
}

/// What an operator has asked of a bundle.
pub(crate) struct ExportRequest {
    pub(crate) peer: ServerName,
    pub(crate) all: bool,
    pub(crate) max_bytes: u64,
}

pub(crate) struct Mesh {
    stock: MeshState,
    channels: BTreeMap<ServerName, Channel>,
    exports: BTreeMap<Ticket, Export>,
}

impl Mesh {
    pub(super) fn load(store: &Store, env: &Env) -> Result<Self> {
        Ok(Self { stock: MeshState::load(store, env)?, channels: BTreeMap::new(), exports: BTreeMap::new() })
    }

    /// Applies the settings and the keys to all that is held.
    pub(super) fn configure(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut BTreeMap<ServerName, Peer>,
    ) -> Result<()> {
        let here = &mut Here { store, env, out, peers, shared: None };
        self.stock.rethink(here)
    }

    pub(super) fn changed(&mut self, changes: &[Changed]) {
        changes.iter().for_each(|change| self.stock.copies.changed(&change.stream));
    }

    /// A stream that expires when idle has been read here.
    pub(super) fn renew(&mut self, env: &Env, stream: &StreamRef) {
        self.stock.renew(env, stream);
    }

    pub(super) fn receive(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
        traffic: LinkTraffic,
    ) -> Result<()> {
        let here = &mut Here { store, env, out, peers: queues.peers, shared: Some(queues.shared) };
        let LinkTraffic { neighbour, connection, arrivals } = traffic;
        let peer = &neighbour;
        self.open(here.env, peer, connection);
        let Some(channel) = self.channels.get_mut(peer) else { return Ok(()) };
        for arrival in arrivals {
            match arrival {
                Arrival::Gossip(number, gossip) if channel.is_next(number) => {
                    here.out.after_sync(here.store, Effect::Send(connection, Frame::GossipAck(number)));
                    channel.hear(here, &mut self.stock, *gossip)?;
                }
                Arrival::Gossip(..) => {}
                Arrival::GossipAck(number) => channel.was_heard(number),
                Arrival::Items(items) => {
                    let taken = self.stock.take_items(here, peer, items)?;
                    channel.took(taken.shown);
                }
            }
        }
        Ok(())
    }

    fn open(&mut self, env: &Env, peer: &ServerName, connection: ConnectionId) {
        if self.channels.get(peer).is_none_or(|channel| channel.medium != Medium::Link(connection))
            && let Some(settings) = env.settings.peers.get(peer)
        {
            let channel = Channel::new(&self.stock, peer, &settings.link, Medium::Link(connection));
            self.channels.insert(peer.clone(), channel);
        }
    }

    /// A server that has no part in a mesh does no work for it, so it must have no timer either.
    fn is_idle(&self) -> bool {
        self.channels.is_empty() && self.stock.is_idle()
    }

    /// Takes a bounded step.
    pub(super) fn work(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
    ) -> Result<()> {
        let here = &mut Here { store, env, out, peers: queues.peers, shared: Some(queues.shared) };
        if self.is_idle() {
            return Ok(());
        }
        self.follow_links(here);
        self.stock.settle(here)?;
        if !self.channels.is_empty() {
            self.stock.beat_if_due(&mut here.store.mesh(), here.env);
        }
        self.stock.publish_if_due(&mut here.store.mesh(), here.env, here.out);
        let news = mem::take(&mut self.stock.news);
        self.channels.values_mut().for_each(|channel| channel.learn(&self.stock, &news));
        let hops = self.hops(here);
        for (name, channel) in &mut self.channels {
            let (Medium::Link(connection), Some(exchange)) =
                (channel.medium, here.peers.get_mut(name).and_then(Peer::exchange_mut))
            else {
                continue;
            };
            channel.retry_if_due(here.env, here.out, &self.stock);
            if let Some(target) = exchange.room_to_carry().filter(|_| channel.may_send(&self.stock)) {
                let mut load = Load::new(target, u64::MAX);
                channel.fill(here, &mut self.stock, &mut load)?;
                if !load.items.is_empty() {
                    channel.count_message();
                    here.peers
                        .get_mut(name)
                        .and_then(Peer::exchange_mut)
                        .into_iter()
                        .for_each(|exchange| exchange.expect_load());
                    // Whatever the items vouch for is on disk by then, and so is the mark that they may have been sent.
                    here.out.after_sync(here.store, Effect::Reached(Milestone::ItemsReady(connection, load.items)));
                    here.out.work_again();
                }
            }
            if let Some((number, gossip)) = channel.next_gossip(here.env, &self.stock, &hops) {
                here.out.after_sync(here.store, Effect::Send(connection, Frame::Gossip(number, gossip.into())));
            }
        }
        here.out.work_again_if(!self.stock.is_settled());
        Ok(())
    }

    /// A channel ends with its connection, and one is opened to each peer that may have a part.
    fn follow_links(&mut self, here: &mut Here<'_>) {
        self.channels.retain(|name, channel| {
            here.peers.get(name).and_then(Peer::link).map(Medium::Link) == Some(channel.medium)
        });
        for (name, peer) in here.peers.iter() {
            if let Some(connection) =
                peer.link().filter(|_| peer.queues.settings.relay || self.stock.pairs.concerns(name))
            {
                self.open(here.env, name, connection);
            }
        }
    }

    /// The links to each end that this server carries for, over those that are up. It also tells each of our own ends
    /// whether a relay has such a path, since only then does a write wait for its outcome.
    fn hops(&self, here: &mut Here<'_>) -> BTreeMap<ServerName, u8> {
        for name in self.stock.ends.keys() {
            let Some(peer) = here.peers.get_mut(name) else { continue };
            let has_path = |relay| self.channels.get(relay).is_some_and(|channel| channel.hops_to(name).is_some());
            let is_near = !peer.is_closed() && here.env.settings.via(name).any(has_path);
            if mem::replace(&mut peer.queues.is_near_by_relay, is_near) && !is_near && !peer.is_near() {
                here.shared.as_mut().expect("a step has the queues").waiters.host_is_away(here.store, here.out, name);
            }
        }
        let hops_to = |end: &ServerName| match self.channels.contains_key(end) {
            true => Some(1),
            false => Some(self.channels.values().filter_map(|channel| channel.hops_to(end)).min()?.saturating_add(1)),
        };
        let all = self.stock.pairs.carried_ends().filter_map(|end| Some((end.clone(), hops_to(end)?)));
        all.filter(|(_, hops)| *hops <= MOST_HOPS).collect()
    }

    pub(super) fn due(&self) -> Option<Duration> {
        let beat = self.stock.beat_due().filter(|_| !self.channels.is_empty());
        self.channels
            .values()
            .map(Channel::due)
            .chain([beat, self.stock.due()])
            .flatten()
            .min()
            .filter(|_| !self.is_idle())
    }
}
