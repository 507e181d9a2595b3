//! What the mesh adds to a node's status.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::{EnvelopeKind, Position, Route, ServerName, StreamId, StreamName, StreamRef, Subject};

use super::Mesh;
use crate::api::Depth;
use crate::server::core::base::Env;
use crate::server::core::peer::Peer;

impl Mesh {
    /// The relay store, by the server that each thing is on its way to. History counts under its host.
    pub(crate) fn relay_depths(&self, env: &Env) -> BTreeMap<ServerName, Depth> {
        let mut depths = BTreeMap::<_, Depth>::new();
        for relay_queue in self.stock.relay_store.iter().filter(|relay_queue| relay_queue.tally.bytes > 0) {
            let name = match &relay_queue.subject {
                Subject::Envelopes(route) if route.to != *env.name() => &route.to,
                subject => subject.signer(),
            };
            let (depth, oldest) =
                (depths.entry(name.clone()).or_default(), Some(env.steady().since(relay_queue.oldest)));
            *depth = *depth + Depth { deltas: relay_queue.tally.deltas, bytes: relay_queue.tally.bytes, oldest };
        }
        depths
    }

    /// The time since a server's newest beat.
    pub(crate) fn heartbeat_age(&self, env: &Env, server: &ServerName) -> Option<Duration> {
        self.stock.beats.age(env, server)
    }

    /// Whether this server or a neighbour holds deltas from `origin` for this server that it has not taken yet.
    pub(crate) fn has_backlog(&self, env: &Env, origin: &ServerName) -> bool {
        let (Some(end), Some(theirs)) = (self.stock.ends.get(origin), self.stock.board.standing(origin, env.name()))
        else {
            return false;
        };
        let taken = end.peer_state.taken.get(&theirs.series).map_or(0, |(taken, _)| taken.through).max(theirs.settled);
        let route =
            Route { from: origin.clone(), to: env.name().clone(), kind: EnvelopeKind::Deltas, series: theirs.series };
        let subject = Subject::Envelopes(route);
        let holdings = self.channels.values().map(|channel| &channel.told).chain([&self.stock.holdings]);
        let mut ranges = holdings.filter_map(|all| all.get(&subject)).flat_map(|holding| holding.ranges.iter());
        ranges.any(|(_, to)| to.index > taken)
    }

    pub(crate) fn is_bundled(&self, name: &ServerName) -> bool {
        self.stock.ends.get(name).is_some_and(|end| end.peer_state.is_bundled)
    }

    pub(crate) fn damage(&self, name: &ServerName) -> Option<&String> {
        self.stock.ends.get(name)?.damage.as_ref()
    }

    /// A stream hosted here that an end lacks, if it has relays and none of them may be sent that.
    pub(crate) fn uncarried(&self, env: &Env, end: &ServerName) -> Option<StreamName> {
        env.settings.via(end).next()?;
        let mut lacking = self.stock.lacking(end).map(|(copy, _)| &copy.name);
        lacking
            .find(|stream| !env.settings.via(end).any(|relay| self.stock.may_relay(relay, env.name(), stream)))
            .cloned()
    }

    /// Whether something may be about to pass between this server and a relay to `name`, or `name` itself if this
    /// server carries for it.
    pub(crate) fn is_behind(&self, env: &Env, peers: &BTreeMap<ServerName, Peer>, name: &ServerName) -> bool {
        let pairs = &self.stock.pairs;
        let is_served = pairs.carried_ends().any(|end| pairs.are_fellows(end, name));
        let is_awaited = |peer: &Peer| if is_served { peer.may_dial_in() } else { peer.may_prove_an_end() };
        if peers.get(name).is_some_and(is_awaited) {
            return true;
        }
        env.settings.via(name).chain(is_served.then_some(name)).any(|neighbour| match self.channels.get(neighbour) {
            Some(channel) => !channel.is_quiet() || self.stock.board.has_unsigned() || !self.stock.is_settled(),
            None => peers.get(neighbour).is_some_and(Peer::is_near),
        })
    }

    /// Whether an end's marks show that it has a stream hosted here through the run at `position`.
    pub(crate) fn has_copied(
        &self,
        store: &Store,
        env: &Env,
        end: &ServerName,
        stream: &StreamRef,
        position: Position,
    ) -> bool {
        let id = StreamId::of(&stream.name);
        let mark = self.stock.board.page(end, env.name(), id.page()).and_then(|page| page.get(&id));
        let next = mark.and_then(|(mark, _)| store.history_after(stream, mark.place, 1).ok());
        next.is_some_and(|next| next.iter().all(|next| *next > position))
    }
}
