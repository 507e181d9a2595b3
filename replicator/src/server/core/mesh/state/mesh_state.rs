//! [`MeshState`], which holds the parts of the mesh and keeps them consistent with each other.
//!
//! The mesh replicates through relays and bundle files. Its parts are the routing, the endpoints
//! (the peers that this server reaches that way), the stored items of data, and a work list of
//! dirty subjects. A subject is one ordered sequence of items, such as a stream's history. Servers
//! report their routes and progress in signed statements, called announcements.
//!
//! The methods here carry a change from one part to the others: new settings to the routing, and a
//! commit to this server's announcements. Each change must mark the subjects that it affects as
//! dirty, or they stall. The methods write the open transaction and the endpoints' queues. They
//! deliver no item and send nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::{MeshTables, Result, Store};
use tidepost_wire::{AnnouncementBody, EnvelopeKind, Holding, Route, ServerName, Subject};

use super::dirty::DirtySubjects;
use crate::server::core::base::{Effects, Env};
use crate::server::core::mesh::endpoint::{Endpoint, ReviewChanges};
use crate::server::core::mesh::routing::{AnnouncementKey, Heartbeats, Routing};
use crate::server::core::mesh::storage::{CopyUpdate, ItemVerifier, LocalCopies, RelayStore};
use crate::server::core::peer::PresentPeers;

/// The changes that the channels, which each choose what to send to one neighbour, have yet to be
/// told of.
#[derive(Default)]
pub(crate) struct ChannelUpdates {
    /// The announcements that have been received or signed.
    pub(crate) announcements: BTreeSet<AnnouncementKey>,
    /// The subjects of which there may be something new to send.
    pub(crate) subjects: BTreeSet<Subject>,
    /// The subjects of which this server's holding has changed.
    pub(crate) holdings: BTreeSet<Subject>,
    /// Whether the routes have been recomputed, which may change what each neighbour may be given.
    pub(crate) has_new_routes: bool,
    /// The servers that are known to lack or to await something of `subjects`.
    pub(crate) destinations: BTreeSet<ServerName>,
}

impl ChannelUpdates {
    /// The servers that the updates are for, or whose items they report on. A name may repeat.
    pub(crate) fn concerned(&self) -> impl Iterator<Item = &ServerName> {
        let addressees = self.announcements.iter().filter_map(|key| key.topic.addressee());
        addressees.chain(self.holdings.iter().map(Subject::signer)).chain(&self.destinations)
    }

    /// Adds later updates to these.
    pub(crate) fn add(&mut self, later: Self) {
        self.announcements.extend(later.announcements);
        self.subjects.extend(later.subjects);
        self.holdings.extend(later.holdings);
        self.has_new_routes |= later.has_new_routes;
    }
}

/// All that this server knows and holds as part of a mesh, whichever neighbours are connected.
pub(crate) struct MeshState {
    pub(crate) routing: Routing,
    /// Whether a route card (a server's list of its relays and endpoints) has changed since the
    /// routes were computed. No item is sent or taken until they have been recomputed.
    pub(crate) routes_are_outdated: bool,
    /// How often the routes have been computed. When it rises, neighbours resend what was declined.
    pub(crate) route_generation: u64,
    pub(crate) heartbeats: Heartbeats,
    /// Exactly the servers that form a pair with this one in `routing`.
    pub(crate) endpoints: BTreeMap<ServerName, Endpoint>,
    pub(crate) copies: LocalCopies,
    pub(crate) relay_store: RelayStore,
    pub(crate) verifier: ItemVerifier,
    /// What this server tells neighbours that it has of each subject, as of that subject's last
    /// reconciliation. Empty holdings are left out.
    pub(crate) holdings: BTreeMap<Subject, Holding>,
    pub(crate) dirty: DirtySubjects,
    pub(crate) updates: ChannelUpdates,
}

impl MeshState {
    /// Loads what is on disk. The routes start as outdated.
    pub(crate) fn load(store: &Store, env: &Env) -> Result<Self> {
        Ok(Self {
            routing: Routing::load(store, env)?,
            routes_are_outdated: true,
            route_generation: 0,
            heartbeats: Heartbeats::default(),
            endpoints: BTreeMap::new(),
            copies: LocalCopies::default(),
            relay_store: RelayStore::load(store)?,
            verifier: ItemVerifier::default(),
            holdings: BTreeMap::new(),
            dirty: DirtySubjects::default(),
            updates: ChannelUpdates::default(),
        })
    }

    /// Whether this server has no part in a mesh, and nothing left to clean up.
    pub(crate) fn is_idle(&self) -> bool {
        self.routing.is_unused() && self.is_reconciled()
    }

    /// Whether there is no work that could be done at once.
    pub(crate) fn is_reconciled(&self) -> bool {
        !self.dirty.has_ready() && !self.routes_are_outdated && !self.relay_store.has_discarded()
    }

    /// When there is next work to do without any input, apart from heartbeats.
    pub(crate) fn due(&self) -> Option<Duration> {
        let signing = self.routing.announcements.due().filter(|_| !self.is_idle());
        self.endpoints
            .values()
            .map(Endpoint::due)
            .chain([self.dirty.due(), signing])
            .flatten()
            .min()
    }

    /// Works out again whom this server replicates with and relays for, and drops what no longer
    /// belongs here. It is needed after any change of settings, keys or route cards.
    pub(crate) fn recompute_routes(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
    ) -> Result<()> {
        self.routing.announcements.drop_untrusted(&mut store.mesh(), env, out);
        self.relay_store.discard_untrusted(&mut store.mesh(), env, out);
        self.routing.recompute(&mut store.mesh(), env)?;
        self.load_endpoints(store, env.name())?;
        self.copies.set_hosts(store, out, self.routing.pairs.endpoints().cloned().collect())?;
        for name in self.endpoints.keys() {
            for (id, copy) in self.copies.of_host(name) {
                self.routing.announcements.post_mark(name, id, Some(copy.copy_mark()));
            }
            self.routing.announcements.post_pair_settings(env, name);
        }
        for (name, peer) in peers.all_mut() {
            peer.queues.is_meshed = self.endpoints.contains_key(name);
            peer.queues.is_near_by_relay &= peer.queues.is_meshed;
        }
        self.verifier.clear();
        self.heartbeats.make_due();
        self.dirty.extend(self.subjects());
        self.routes_are_outdated = false;
        self.route_generation += 1;
        self.updates.has_new_routes = true;
        Ok(())
    }

    /// Makes `endpoints` match the pairs, and asks for a review of each.
    fn load_endpoints(&mut self, store: &Store, me: &ServerName) -> Result<()> {
        let pairs = &self.routing.pairs;
        self.endpoints.retain(|name, _| pairs.contains(me, name));
        for name in pairs.other_endpoints(me) {
            let mut endpoint = match self.endpoints.remove(name) {
                Some(endpoint) => endpoint,
                None => Endpoint::load(store, name)?,
            };
            endpoint.request_review();
            self.endpoints.insert(name.clone(), endpoint);
        }
        assert!(!self.endpoints.contains_key(me), "a server forms no pair with itself");
        Ok(())
    }

    /// Catches up with the rest of this server and with the endpoints' announcements. The caller
    /// must do this before it accepts items, because this is where a loss of data is detected.
    pub(crate) fn review(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
    ) -> Result<()> {
        let own_card = self.routing.announcements.route_card(env.name());
        // This server takes a new era, a random number, when it loses data or resolves a fork. Its
        // route card must then announce that era.
        if self.routes_are_outdated || own_card.is_none_or(|card| card.era != store.era()) {
            self.recompute_routes(store, env, out, peers)?;
        }
        for update in self.copies.refresh(store, out)? {
            self.apply_copy_update(env, update);
        }
        let names: Vec<_> = self.endpoints.keys().cloned().collect();
        for name in &names {
            let Some(peer) = peers.get_mut(name) else { continue };
            let Some(endpoint) = self.endpoints.get_mut(name) else { continue };
            let changes = endpoint.review(
                store,
                env,
                out,
                peer,
                &mut self.routing.announcements,
                &self.copies,
            )?;
            self.mark_reviewed(env.name(), name, changes);
        }
        Ok(())
    }

    /// Announces to a stream's host how far the copy here has come, and marks the stream's history
    /// dirty.
    fn apply_copy_update(&mut self, env: &Env, update: CopyUpdate) {
        let CopyUpdate { host, id, mark } = update;
        let announcements = &mut self.routing.announcements;
        if self.endpoints.contains_key(&host) {
            let is_new_page = announcements.post_mark(&host, id, mark);
            if is_new_page {
                announcements.post_pair_settings(env, &host);
            }
        }
        if host == *env.name()
            && let Some(hosted) = self.copies.find(&host, id)
        {
            for endpoint in self.endpoints.values_mut() {
                endpoint.note_hosted_commit(announcements, id, hosted);
            }
        }
        self.dirty.insert(Subject::History(host, id));
    }

    /// Notes that a neighbour holds some of `subject`, which matters if it is deltas for this host.
    pub(crate) fn note_in_transit(&mut self, subject: &Subject) {
        if let Subject::Envelopes(route) = subject
            && route.kind == EnvelopeKind::Deltas
            && route.to == *self.routing.announcements.me()
            && let Some(endpoint) = self.endpoints.get_mut(&route.from)
        {
            endpoint.note_series_in_transit(route.series);
        }
    }
}

/// Finding subjects, and marking them dirty.
impl MeshState {
    /// Every subject of which this server holds something, or that its own pairs use.
    pub(crate) fn subjects(&self) -> BTreeSet<Subject> {
        let held =
            self.holdings.keys().chain(self.relay_store.subjects()).chain(self.copies.subjects());
        let own = self.endpoints.keys().flat_map(|name| self.routes_with(name));
        held.cloned().chain(own).collect()
    }

    /// The routes in use between this server and an endpoint. Each side's pair status implies a
    /// route for its deltas, one for their outcomes, and one for the answer to any question.
    fn routes_with(&self, endpoint: &ServerName) -> Vec<Subject> {
        let me = self.routing.announcements.me();
        let route = |from: &ServerName, to: &ServerName, kind, series| {
            Subject::Envelopes(Route { from: from.clone(), to: to.clone(), kind, series })
        };
        let mut routes = Vec::new();
        for (author, other) in [(me, endpoint), (endpoint, me)] {
            let Some(status) = self.routing.announcements.pair_status(author, other) else {
                continue;
            };
            routes.push(route(author, other, EnvelopeKind::Deltas, status.series));
            routes.push(route(other, author, EnvelopeKind::Outcomes, status.series));
            if let Some((serial, _)) = &status.question {
                routes.push(route(other, author, EnvelopeKind::Answer, *serial));
            }
        }
        routes
    }

    /// Marks the subjects that the review of `endpoint` may have affected.
    fn mark_reviewed(&mut self, me: &ServerName, endpoint: &ServerName, changes: ReviewChanges) {
        if changes.has_applied
            && let Some(theirs) = self.routing.announcements.pair_status(endpoint, me)
        {
            let route = Route {
                from: me.clone(),
                to: endpoint.clone(),
                kind: EnvelopeKind::Outcomes,
                series: theirs.series,
            };
            self.dirty.insert(Subject::Envelopes(route));
        }
        if changes.has_link_changed || changes.has_new_starts {
            self.mark_history_dirty(me);
        }
        if changes.has_exchanged_status {
            self.mark_envelopes_dirty(me, endpoint);
            self.dirty.extend(self.routes_with(endpoint));
        }
    }

    /// Marks every route between the two servers of which something is held here.
    pub(crate) fn mark_envelopes_dirty(&mut self, one: &ServerName, other: &ServerName) {
        // Envelopes sort before history, so neither scan has to pass over the streams.
        let is_envelopes = |subject: &&Subject| matches!(subject, Subject::Envelopes(_));
        let held = self.holdings.keys().take_while(is_envelopes);
        let stored = self.relay_store.subjects().take_while(is_envelopes);
        for subject in held.chain(stored) {
            if let Subject::Envelopes(Route { from, to, .. }) = subject
                && ((from == one && to == other) || (from == other && to == one))
            {
                self.dirty.insert(subject.clone());
            }
        }
    }

    /// Marks every stream of `host` that is in the relay store or has a copy here.
    pub(crate) fn mark_history_dirty(&mut self, host: &ServerName) {
        let is_of_host =
            |subject: &&Subject| matches!(subject, Subject::History(of, _) if of == host);
        self.dirty.extend(self.relay_store.subjects().filter(is_of_host).cloned());
        self.dirty
            .extend(self.copies.of_host(host).map(|(id, _)| Subject::History(host.clone(), id)));
    }
}

/// This server's own announcements.
impl MeshState {
    /// When this server's next heartbeat is due. A server that is in no pair sends none.
    pub(crate) fn heartbeat_due(&self) -> Option<Duration> {
        (!self.routing.pairs.is_empty()).then_some(self.heartbeats.next_at())
    }

    pub(crate) fn post_heartbeat_if_due(&mut self, tables: &mut MeshTables, env: &Env) {
        let now = env.elapsed();
        if self.heartbeat_due().is_none_or(|due| due > now) {
            return;
        }
        let heartbeat =
            self.heartbeats.next_own(now, env.now.wall, || tables.next_serial(env.now.wall));
        self.routing.announcements.post_always(AnnouncementBody::Heartbeat(heartbeat));
        let age_ms = Some(0);
        self.heartbeats.record(now, env.name(), &heartbeat, age_ms);
        self.heartbeats.schedule(now, self.shortest_expiry(env));
    }

    /// The shortest `link.expire_after` that applies between this server and a member of its pairs.
    fn shortest_expiry(&self, env: &Env) -> Duration {
        let members =
            env.settings.peers.iter().filter(|(name, _)| self.routing.pairs.has_member(name));
        let ours = members.map(|(_, peer)| peer.link.expire_after);
        let announced = self
            .endpoints
            .keys()
            .filter_map(|name| self.routing.announcements.pair_settings(name, env.name()));
        let theirs = announced.map(|settings| Duration::from_millis(settings.expire_after_ms));
        ours.chain(theirs).min().unwrap_or(env.settings.link.expire_after)
    }

    /// Signs this server's changed announcements, and queues them for the channels.
    pub(crate) fn publish(&mut self, tables: &mut MeshTables, env: &Env, out: &mut Effects) {
        let published = self.routing.announcements.publish(tables, env, out);
        self.updates.announcements.extend(published);
    }
}
