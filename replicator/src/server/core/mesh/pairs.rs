//! Whose traffic this server has a part in, and to whom each thing may be passed. It all follows from signed cards,
//! so a neighbour cannot make itself a relay.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_wire::{Pattern, ServerName, StreamName, Topic};

use super::board::{Announcements, Heading};
use super::channel::Medium;
use super::stock::MeshState;
use crate::server::core::base::Env;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Pairs {
    /// For each end, its other ends, and the relays that either of the two has named. Each pair is there both ways round.
    relays: BTreeMap<ServerName, BTreeMap<ServerName, BTreeSet<ServerName>>>,
    /// For each server, those with which it has a part in some pair.
    fellows: BTreeMap<ServerName, BTreeSet<ServerName>>,
    carried_ends: BTreeSet<ServerName>,
}

impl Pairs {
    /// Those of which this server is an end, or a relay that has both ends as peers.
    pub(super) fn of(env: &Env, board: &Announcements) -> Self {
        let (mut pairs, me) = (Self::default(), env.name());
        for (author, card) in board.cards() {
            for end in card.ends.iter().filter(|end| *end != author && env.present_key(end).is_some()) {
                let named = card.relays.keys().chain(board.card(end).into_iter().flat_map(|card| card.relays.keys()));
                let relays: BTreeSet<_> = named.filter(|relay| *relay != author && *relay != end).cloned().collect();
                if relays.contains(me) {
                    pairs.carried_ends.extend([author.clone(), end.clone()]);
                } else if me != author && me != end {
                    continue;
                }
                let members =
                    || relays.iter().chain([author, end]).filter(|name| env.present_key(name).is_some()).cloned();
                members().for_each(|member| pairs.fellows.entry(member).or_default().extend(members()));
                for (one, other) in [(author, end), (end, author)] {
                    pairs.relays.entry(one.clone()).or_default().insert(other.clone(), relays.clone());
                }
            }
        }
        pairs
    }

    pub(super) fn is_empty(&self) -> bool {
        self.relays.is_empty()
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = &ServerName> {
        self.relays.keys()
    }

    pub(super) fn carried_ends(&self) -> impl Iterator<Item = &ServerName> {
        self.carried_ends.iter()
    }

    pub(super) fn other_ends(&self, end: &ServerName) -> impl Iterator<Item = &ServerName> {
        self.relays.get(end).into_iter().flat_map(BTreeMap::keys)
    }

    pub(super) fn has(&self, one: &ServerName, other: &ServerName) -> bool {
        self.relays.get(one).is_some_and(|ends| ends.contains_key(other))
    }

    fn is_relay(&self, name: &ServerName, one: &ServerName, other: &ServerName) -> bool {
        self.relays.get(one).and_then(|ends| ends.get(other)).is_some_and(|relays| relays.contains(name))
    }

    pub(super) fn is_member(&self, name: &ServerName, one: &ServerName, other: &ServerName) -> bool {
        ((name == one || name == other) && self.has(one, other)) || self.is_relay(name, one, other)
    }

    pub(super) fn are_fellows(&self, one: &ServerName, other: &ServerName) -> bool {
        self.fellows.get(one).is_some_and(|fellows| fellows.contains(other))
    }

    pub(super) fn has_member(&self, name: &ServerName) -> bool {
        self.fellows.contains_key(name)
    }

    /// Whether a peer may have a part. At a relay any may, since only the other end's card might name it.
    pub(super) fn concerns(&self, name: &ServerName) -> bool {
        self.has_member(name) || !self.carried_ends.is_empty()
    }
}

impl MeshState {
    fn has_named(&self, end: &ServerName, relay: &ServerName) -> bool {
        self.board.card(end).is_some_and(|card| card.relays.contains_key(relay))
    }

    /// Whether the host's card lets this relay be sent the stream.
    pub(super) fn may_relay(&self, relay: &ServerName, host: &ServerName, stream: &StreamName) -> bool {
        let granted = self.board.card(host).and_then(|card| card.relays.get(relay));
        granted.is_some_and(|patterns| Pattern::any_matches(patterns, stream))
    }

    /// Whether `neighbour` is given a bulletin that another has signed, or we have.
    pub(super) fn may_know(&self, env: &Env, neighbour: &ServerName, (topic, author): &Heading) -> bool {
        let me = env.name();
        match topic {
            Topic::RouteCard if author == me => true,
            // Two relays that are each named by one end can find each other in no other way.
            Topic::RouteCard if self.pairs.carried_ends.contains(author) && !self.has_named(neighbour, me) => true,
            Topic::RouteCard | Topic::Heartbeat => self.pairs.are_fellows(author, neighbour),
            _ => topic.addressee().is_some_and(|to| self.pairs.is_member(neighbour, author, to)),
        }
    }

    /// Whether items from `from` for `to` are given to `neighbour`. The two ends of a link use the link's own
    /// protocol. A reply may take any of our relays, and all else only those that the settings choose for it.
    pub(super) fn passes_to(
        &self,
        env: &Env,
        (neighbour, medium): (&ServerName, Medium),
        (from, to): (&ServerName, &ServerName),
        is_reply: bool,
    ) -> bool {
        let me = env.name();
        match (from == me, neighbour == to) {
            _ if to == me || neighbour == from => false,
            (true, true) => matches!(medium, Medium::Bundle { .. }),
            (true, false) if is_reply => self.has_named(me, neighbour),
            (true, false) => env.settings.via(to).any(|relay| relay == neighbour),
            // The first bundle leaves before its addressee has said who its relays are.
            (false, true) => self.has_named(to, me) || self.board.card(to).is_none(),
            (false, false) => self.pairs.is_relay(neighbour, from, to),
        }
    }
}
