//! The pairs whose traffic this server takes part in, computed from route cards.
//!
//! A pair is two servers, its endpoints, that replicate through relays (servers that store and
//! forward) or bundles (files). A route card is a server's signed list of its relays and of the
//! other endpoints of its pairs. A pair exists once either endpoint's card names the other, and its
//! relays are those that either card names. So no server can make itself a relay.
//!
//! This file is pure computation, and checks no signature. The caller must pass only this server's
//! own card and cards that have been verified, as the mesh's `gossip` does when they arrive.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_wire::{RouteCard, ServerName};

/// The pairs of which this server is an endpoint or a relay. The members of a pair are its two
/// endpoints and its relays.
#[derive(Debug, Default)]
pub(crate) struct Pairs {
    /// The relays of each pair, by one endpoint and then the other. Each pair is in both orders.
    relays: BTreeMap<ServerName, BTreeMap<ServerName, BTreeSet<ServerName>>>,
    /// For each member whose key is known, the members of all its pairs, including itself.
    co_members: BTreeMap<ServerName, BTreeSet<ServerName>>,
    /// The endpoints of the pairs for which this server is a relay.
    relayed_endpoints: BTreeSet<ServerName>,
}

impl Pairs {
    /// Finds the pairs of which `me` is a member. `has_key` tells whether a server's key is known
    /// here. Nothing from an endpoint without one could be verified, so its pairs are left out.
    pub(super) fn from_cards(
        me: &ServerName,
        cards: &BTreeMap<&ServerName, &RouteCard>,
        has_key: impl Fn(&ServerName) -> bool,
    ) -> Self {
        let mut pairs = Self::default();
        for (&author, card) in cards {
            for other in card.endpoints.iter().filter(|other| *other != author && has_key(other)) {
                let named_by_other =
                    cards.get(other).into_iter().flat_map(|card| card.relays.keys());
                let named = card.relays.keys().chain(named_by_other);
                let relays: BTreeSet<_> =
                    named.filter(|relay| *relay != author && *relay != other).cloned().collect();
                if relays.contains(me) {
                    pairs.relayed_endpoints.extend([author.clone(), other.clone()]);
                } else if me != author && me != other {
                    continue;
                }
                // A relay whose key is not known here stays in `relays`, but is left out of
                // `co_members`.
                let members: Vec<_> = relays
                    .iter()
                    .chain([author, other])
                    .filter(|name| has_key(name))
                    .cloned()
                    .collect();
                for member in &members {
                    pairs
                        .co_members
                        .entry(member.clone())
                        .or_default()
                        .extend(members.iter().cloned());
                }
                for (from, to) in [(author, other), (other, author)] {
                    pairs
                        .relays
                        .entry(from.clone())
                        .or_default()
                        .insert(to.clone(), relays.clone());
                }
            }
        }
        debug_assert!(
            pairs
                .endpoints()
                .all(|one| pairs.other_endpoints(one).all(|other| pairs.contains(other, one))),
            "each pair is recorded in both orders"
        );
        pairs
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.relays.is_empty()
    }

    /// The endpoints of all pairs, including this server if it is one.
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &ServerName> {
        self.relays.keys()
    }

    /// The endpoints of the pairs for which this server is a relay.
    pub(crate) fn relayed_endpoints(&self) -> &BTreeSet<ServerName> {
        &self.relayed_endpoints
    }

    /// The servers that form a pair with `endpoint`.
    pub(crate) fn other_endpoints(
        &self,
        endpoint: &ServerName,
    ) -> impl Iterator<Item = &ServerName> {
        self.relays.get(endpoint).into_iter().flat_map(BTreeMap::keys)
    }

    /// Whether the two servers are a pair, in either order.
    pub(crate) fn contains(&self, one: &ServerName, other: &ServerName) -> bool {
        self.relays.get(one).is_some_and(|others| others.contains_key(other))
    }

    /// The relays of the pair of `one` and `other`.
    pub(super) fn relays_of(
        &self,
        one: &ServerName,
        other: &ServerName,
    ) -> impl Iterator<Item = &ServerName> {
        self.relays.get(one).and_then(|others| others.get(other)).into_iter().flatten()
    }

    /// Whether `name` is a relay of the pair of `one` and `other`.
    pub(super) fn is_relay(&self, name: &ServerName, one: &ServerName, other: &ServerName) -> bool {
        let relays = self.relays.get(one).and_then(|others| others.get(other));
        relays.is_some_and(|relays| relays.contains(name))
    }

    /// Whether `name` is an endpoint or a relay of the pair of `one` and `other`. A relay counts
    /// even if its key is not known here.
    pub(crate) fn is_member(
        &self,
        name: &ServerName,
        one: &ServerName,
        other: &ServerName,
    ) -> bool {
        let is_endpoint = (name == one || name == other) && self.contains(one, other);
        is_endpoint || self.is_relay(name, one, other)
    }

    /// Whether some pair has both servers as members, and both their keys are known here.
    pub(crate) fn share_a_pair(&self, one: &ServerName, other: &ServerName) -> bool {
        self.co_members.get(one).is_some_and(|members| members.contains(other))
    }

    /// Whether `name` is a member of any pair, and its key is known here. Unlike
    /// [`Self::is_member`], this is false for a relay whose key is not known.
    pub(crate) fn has_member(&self, name: &ServerName) -> bool {
        self.co_members.contains_key(name)
    }

    /// Whether `name` is or may turn out to be a member of a pair, so that it is worth exchanging
    /// route cards with it. If this server is a relay, any server may, because the card that names
    /// it may not have arrived yet.
    pub(crate) fn may_include(&self, name: &ServerName) -> bool {
        self.has_member(name) || !self.relayed_endpoints.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> ServerName {
        text.parse().unwrap()
    }

    fn card(endpoints: &[&str], relays: &[&str]) -> RouteCard {
        RouteCard {
            endpoints: endpoints.iter().map(|text| name(text)).collect(),
            relays: relays.iter().map(|text| (name(text), Vec::new())).collect(),
            ..RouteCard::default()
        }
    }

    /// The pairs at `me`, which has the key of every server but "stranger".
    fn pairs_at(me: &str, cards: &[(&str, RouteCard)]) -> Pairs {
        let authors: Vec<_> = cards.iter().map(|(author, _)| name(author)).collect();
        let cards = authors.iter().zip(cards.iter().map(|(_, card)| card)).collect();
        Pairs::from_cards(&name(me), &cards, |server| *server != name("stranger"))
    }

    #[test]
    fn one_card_makes_a_pair_and_both_cards_name_its_relays() {
        let cards = [("ship", card(&["hq"], &["port"])), ("hq", card(&[], &["depot"]))];
        let pairs = pairs_at("depot", &cards);
        assert!(pairs.contains(&name("hq"), &name("ship")));
        assert!(pairs.is_relay(&name("port"), &name("hq"), &name("ship")));
        assert!(pairs.share_a_pair(&name("port"), &name("depot")));
        assert_eq!(*pairs.relayed_endpoints(), BTreeSet::from([name("hq"), name("ship")]));
    }

    #[test]
    fn a_server_cannot_make_itself_a_relay() {
        let cards = [("ship", card(&["hq"], &["port"])), ("rogue", card(&[], &["rogue", "ship"]))];
        let pairs = pairs_at("ship", &cards);
        assert!(pairs.is_member(&name("port"), &name("ship"), &name("hq")));
        assert!(!pairs.may_include(&name("rogue")));
        assert!(pairs_at("rogue", &cards).is_empty());
    }

    #[test]
    fn a_pair_needs_two_different_endpoints_with_known_keys() {
        assert!(pairs_at("port", &[("ship", card(&["ship", "stranger"], &["port"]))]).is_empty());
    }

    #[test]
    fn an_endpoint_is_not_a_relay_of_its_own_pair() {
        let pairs = pairs_at("hq", &[("ship", card(&["hq"], &["hq"]))]);
        assert!(pairs.contains(&name("ship"), &name("hq")));
        assert!(pairs.relayed_endpoints().is_empty());
    }
}
