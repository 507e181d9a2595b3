//! The mesh: replication between servers that need no direct connection. Their traffic goes through
//! relays, which are servers that store and forward it, or in bundles, which are files.
//!
//! Two servers that replicate this way are a **pair**, and each is an **endpoint** of it. Endpoints
//! sign **items**, which carry deltas (writes), their outcomes and stream history, and
//! **announcements**, which say how far each endpoint has come. A **subject** is one ordered
//! sequence of items, such as one stream's history. **Neighbours**, which are servers that share a
//! connection or exchange bundles, tell each other their **holdings**: the ranges that they have of
//! each subject. Each sends the other what a destination lacks and the other does not hold.
//!
//! Nothing that a relay says can make an endpoint commit a delta, accept an outcome or skip
//! history. docs/mesh-protocol.md has the design. The rest of the server calls only [`Mesh`].
//!
//! Each folder imports only those above it in this list:
//!
//! - `routing` keeps the announcements, and decides what each neighbour may be given.
//! - `storage` verifies items, and keeps them until their destinations have them.
//! - `endpoint` tracks the progress of this server's own pairs.
//! - `state` joins those three, and works out what each destination lacks.
//! - `source` reads or builds the items to send.
//! - `channel` chooses what to send to one neighbour.
//!
//! The files beside this one drive the folders. `links`, `export` and `import` move the traffic,
//! `gossip` and `intake` check what arrives, `reconcile` updates what is stored, `repair` takes an
//! operator's repairs, `waking` lets idle channels sleep, and `status` answers queries. Only
//! `deliver` puts an item into the server's own queues, the [`LocalQueues`].

mod channel;
mod deliver;
mod endpoint;
mod export;
mod gossip;
mod import;
mod intake;
mod links;
mod reconcile;
mod repair;
mod routing;
mod source;
mod state;
mod status;
mod storage;
mod waking;

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{Result, Store};
use tidepost_wire::{AnnouncementBody, ServerName, StreamId, StreamRef};

use self::channel::Channel;
use self::export::BundleExport;
pub(crate) use self::export::ExportRequest;
pub(crate) use self::gossip::SERIAL_LEAP;
pub(crate) use self::links::LinkTraffic;
use self::reconcile::reconcile_step;
use self::state::MeshState;
use self::waking::Waking;
use crate::server::core::base::{Changed, Effects, Env, Ticket};
use crate::server::core::peer::{PresentPeers, Shared};

/// The queues of this server to which the mesh delivers items.
pub(crate) struct LocalQueues<'a> {
    /// Each peer's outbox, which takes outcomes, and follower FIFO, which takes history.
    pub(crate) peers: &'a mut PresentPeers,
    /// The host's FIFO, which takes deltas, and the writes that wait for an outcome.
    pub(crate) shared: &'a mut Shared,
}

/// This server's part in a mesh.
pub(crate) struct Mesh {
    state: MeshState,
    /// The channels over links, by neighbour. Each ends with its connection.
    channels: BTreeMap<ServerName, Channel>,
    waking: Waking,
    /// The number of links to each endpoint that this server relays for, as of the last sweep.
    hops: BTreeMap<ServerName, u8>,
    /// The bundles that are being exported, by the ticket of the request that began each.
    exports: BTreeMap<Ticket, BundleExport>,
}

impl Mesh {
    pub(super) fn load(store: &Store, env: &Env) -> Result<Self> {
        Ok(Self {
            state: MeshState::load(store, env)?,
            channels: BTreeMap::new(),
            waking: Waking::default(),
            hops: BTreeMap::new(),
            exports: BTreeMap::new(),
        })
    }

    /// Applies new settings and keys to the routes and to all that is stored.
    pub(super) fn configure(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
    ) -> Result<()> {
        self.state.recompute_routes(store, env, out, peers)
    }

    /// Notes the streams whose changes have reached the disk.
    pub(super) fn changed(&mut self, changes: &[Changed]) {
        for change in changes {
            self.state.copies.note_change(&change.stream);
        }
    }

    /// Announces to the host of `stream`, which expires when idle, that it has been read here.
    pub(super) fn renew(&mut self, env: &Env, stream: &StreamRef) {
        let Some(endpoint) = self.state.endpoints.get_mut(&stream.host) else { return };
        let streams = endpoint.reads.record(env.elapsed(), StreamId::of(&stream.name));
        self.state
            .routing
            .announcements
            .post_always(AnnouncementBody::Reads(stream.host.clone(), streams));
    }

    /// Ends any pause before the next comparison with the peer `name`.
    pub(super) fn retry(&mut self, name: &ServerName) {
        if let Some(endpoint) = self.state.endpoints.get_mut(name) {
            endpoint.retry();
        }
    }

    /// Whether this server has no part in a mesh. It then does no work for one, and has no timer.
    fn is_idle(&self) -> bool {
        self.channels.is_empty() && self.state.is_idle()
    }

    /// Takes one bounded step: delivers or drops stored items, signs announcements, and sends.
    pub(super) fn work(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        queues: &mut LocalQueues<'_>,
    ) -> Result<()> {
        if self.is_idle() {
            return Ok(());
        }
        // A peer's link begins and ends only while it is awake, and that is rare.
        if queues.peers.awake().is_some_and(|awake| self.has_link_changed(queues.peers, awake)) {
            queues.peers.wake_all();
        }
        if queues.peers.awake().is_none() {
            self.match_channels_to_links(env, queues.peers);
        }
        reconcile_step(&mut self.state, store, env, out, queues)?;
        if !self.channels.is_empty() {
            self.state.post_heartbeat_if_due(&mut store.mesh(), env);
        }
        if self.state.routing.announcements.due().is_some_and(|due| due <= env.elapsed()) {
            self.state.publish(&mut store.mesh(), env, out);
        }
        let awake = match queues.peers.awake().filter(|_| !self.state.updates.has_new_routes) {
            Some(peers) => {
                let awake =
                    self.waking.wake_concerned(env, &mut self.state, &mut self.channels, peers);
                awake.iter().cloned().collect()
            }
            None => {
                self.waking.sweep(&mut self.state, &mut self.channels);
                self.hops = self.hops_to_relayed_endpoints();
                self.channels.keys().cloned().collect()
            }
        };
        self.update_reachability(store, env, out, queues);
        self.send_on_links(store, env, out, queues.peers, awake)?;
        out.work_again_if(!self.state.is_reconciled());
        Ok(())
    }

    /// The monotonic time at which [`Self::work`] next has something to do without any input.
    pub(super) fn due(&self) -> Option<Duration> {
        if self.is_idle() {
            return None;
        }
        let heartbeat = self.state.heartbeat_due().filter(|_| !self.channels.is_empty());
        let retries = self.channels.values().map(Channel::due);
        retries.chain([heartbeat, self.state.due()]).flatten().min()
    }
}
