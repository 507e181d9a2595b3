//! Read-only queries about replication through relays and bundle files. They serve the status
//! report, the wait for empty queues (a drain), and the decision on which history may be trimmed.
//!
//! Most are about an endpoint: a peer that is reached that way. The answers come from the
//! endpoint's signed announcements of its progress, and from the unsigned reports of neighbours,
//! the servers that are connected to this one. Both may be out of date. [`Mesh::has_copied`], on
//! which trimming relies, uses only what the endpoint has signed.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::{
    EnvelopeKind, Position, Route, ServerName, StreamId, StreamName, StreamRef, Subject, Topic,
};

use super::Mesh;
use crate::api::{Depth, RepeatedFault};
use crate::server::core::base::Env;
use crate::server::core::mesh::endpoint::{has_lagging_copy, lagging_streams};
use crate::server::core::peer::Peer;

impl Mesh {
    /// What the relay store holds. Envelopes for other servers count under their destination.
    /// History, and envelopes that wait for this server, count under the server that signed them.
    pub(crate) fn relay_depths(&self, env: &Env) -> BTreeMap<ServerName, Depth> {
        let mut depths = BTreeMap::<_, Depth>::new();
        for queue in self.state.relay_store.queues().filter(|queue| queue.tally.bytes > 0) {
            let name = match &queue.subject {
                Subject::Envelopes(route) if route.to != *env.name() => &route.to,
                subject => subject.signer(),
            };
            let oldest = Some(env.steady().since(queue.oldest));
            let depth = depths.entry(name.clone()).or_default();
            *depth =
                *depth + Depth { deltas: queue.tally.deltas, bytes: queue.tally.bytes, oldest };
        }
        depths
    }

    /// The most bytes that the relay store may hold now.
    pub(crate) fn relay_limit(&self, store: &Store, env: &Env) -> u64 {
        self.state.relay_store.limit(store, env)
    }

    /// The size of an item that cannot be relayed because it exceeds that limit, if there is one.
    pub(crate) fn relay_oversize(&self, store: &Store, env: &Env) -> Option<u64> {
        self.state.relay_store.oversize(store, env)
    }

    /// The servers that are known to replicate with `server` through relays or bundles. One may be
    /// given twice.
    pub(crate) fn partners_of(&self, server: &ServerName) -> impl Iterator<Item = &ServerName> {
        self.state.routing.announcements.keys().filter_map(move |key| match &key.topic {
            Topic::PairSettings(to) if to == server => Some(&key.author),
            Topic::PairSettings(to) if key.author == *server => Some(to),
            _ => None,
        })
    }

    /// The time since a heartbeat last showed `server` to be running.
    pub(crate) fn heartbeat_age(&self, env: &Env, server: &ServerName) -> Option<Duration> {
        self.state.heartbeats.age(env.elapsed(), server)
    }

    /// Whether this server or a neighbour holds deltas from `origin` that are not yet admitted.
    pub(crate) fn has_backlog(&self, env: &Env, origin: &ServerName) -> bool {
        let Some(endpoint) = self.state.endpoints.get(origin) else { return false };
        let Some(theirs) = self.state.routing.announcements.pair_status(origin, env.name()) else {
            return false;
        };
        let taken = endpoint.taken_through(theirs.series).max(theirs.settled);
        let subject = Subject::Envelopes(Route {
            from: origin.clone(),
            to: env.name().clone(),
            kind: EnvelopeKind::Deltas,
            series: theirs.series,
        });
        let at_neighbours = self.channels.values().filter_map(|channel| channel.holding(&subject));
        let holdings = at_neighbours.chain(self.state.holdings.get(&subject));
        holdings.flat_map(|holding| holding.ranges.iter()).any(|(_, to)| to.index > taken)
    }

    /// Whether a bundle has ever been exported for the peer or imported from it.
    pub(crate) fn is_bundled(&self, name: &ServerName) -> bool {
        self.state.endpoints.get(name).is_some_and(|endpoint| endpoint.row().is_bundled)
    }

    /// The last report of damaged data here that could not be sent to the peer.
    pub(crate) fn damage(&self, name: &ServerName) -> Option<&String> {
        self.state.endpoints.get(name)?.damage.as_ref()
    }

    /// The fault in which the last comparisons with an endpoint have all ended, if they have.
    pub(crate) fn repeated_fault(&self, now: Duration, name: &ServerName) -> Option<RepeatedFault> {
        self.state.endpoints.get(name)?.faults.status(now)
    }

    /// A stream hosted here that `endpoint` lacks, and that none of its relays may read. It is
    /// `None` for an endpoint without relays.
    pub(crate) fn uncarried(&self, env: &Env, endpoint: &ServerName) -> Option<StreamName> {
        env.settings.via(endpoint).next()?;
        let routing = &self.state.routing;
        let has_relay = |stream: &StreamName| {
            env.settings.via(endpoint).any(|relay| routing.may_relay(relay, env.name(), stream))
        };
        let mut lagging = lagging_streams(&routing.announcements, &self.state.copies, endpoint);
        lagging.find(|stream| !has_relay(stream.name)).map(|stream| stream.name.clone())
    }

    /// Whether any endpoint has announced a copy of this stream, which is hosted here, that is
    /// behind.
    pub(crate) fn has_lagging_copy(&self, stream: &StreamName) -> bool {
        let state = &self.state;
        state.endpoints.keys().any(|endpoint| {
            has_lagging_copy(&state.routing.announcements, &state.copies, endpoint, stream)
        })
    }

    /// Whether a drain has to wait, because mesh traffic for the peer `name` may be about to pass.
    /// That traffic goes to the peer's relays or, if this server relays for it, to the peer itself.
    pub(crate) fn is_behind(
        &self,
        env: &Env,
        peers: &BTreeMap<ServerName, Peer>,
        name: &ServerName,
    ) -> bool {
        let pairs = &self.state.routing.pairs;
        let is_relayed_for =
            pairs.relayed_endpoints().iter().any(|endpoint| pairs.share_a_pair(endpoint, name));
        let is_expected =
            |peer: &Peer| if is_relayed_for { peer.may_dial_in() } else { peer.may_prove_an_end() };
        if peers.get(name).is_some_and(is_expected) {
            return true;
        }
        let has_work =
            self.state.routing.announcements.has_unsigned() || !self.state.is_reconciled();
        let mut neighbours = env.settings.via(name).chain(is_relayed_for.then_some(name));
        neighbours.any(|neighbour| match self.channels.get(neighbour) {
            Some(channel) => has_work || !channel.is_quiet(),
            None => peers.get(neighbour).is_some_and(Peer::is_near),
        })
    }

    /// Whether `endpoint` has announced that its copy of a stream hosted here goes through
    /// `position` of the commit index, this server's log of all that it has committed.
    pub(crate) fn has_copied(
        &self,
        store: &Store,
        env: &Env,
        endpoint: &ServerName,
        stream: &StreamRef,
        position: Position,
    ) -> bool {
        let id = StreamId::of(&stream.name);
        let Some(copy) = self.state.routing.announcements.copy_mark(endpoint, env.name(), id)
        else {
            return false;
        };
        let first_lacked = store.history_after(stream, copy.mark.place, 1);
        // If the history cannot be read, the safe answer is that the run has not been copied.
        first_lacked.is_ok_and(|first_lacked| first_lacked.iter().all(|lacked| *lacked > position))
    }
}
