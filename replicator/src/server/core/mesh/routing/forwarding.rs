//! The forwarding rules: what each neighbour, a server that is reached directly by a connection or
//! a bundle file, may be given.
//!
//! The rules cover announcements, which servers sign about themselves, and items, which are the
//! replicated data. [`Routing`] owns the announcements and the pairs (two endpoint servers and
//! their relays) that follow from them. Every rule rests on this server's settings or on a route
//! card, the announcement that lists a server's relays and endpoints. None rests on what a
//! neighbour merely claims. The rules only read; [`Routing::recompute`] also deletes stale
//! announcements.

use tidepost_queues::{MeshTables, Result, Store};
use tidepost_wire::{
    AnnouncementBody, EnvelopeKind, Era, Pattern, Route, RouteCard, ServerName, StreamId,
    StreamName, Subject, Topic,
};

use super::announcements::{AnnouncementKey, Announcements, CopyStart};
use super::pairs::Pairs;
use crate::api::Settings;
use crate::server::core::base::{ConnectionId, Env};

/// How traffic reaches a neighbour.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Link(ConnectionId),
    Bundle {
        /// Whether to ignore what the neighbour and the destinations are known to have.
        all: bool,
    },
}

impl Medium {
    pub(crate) fn is_link(self) -> bool {
        matches!(self, Self::Link(_))
    }
}

/// The announcements that this server has, and the pairs that it takes part in.
pub(crate) struct Routing {
    pub(crate) announcements: Announcements,
    /// The pairs as of the last [`Self::recompute`]. A newer route card may have arrived since.
    pub(crate) pairs: Pairs,
    /// Whether this server's settings name any relay.
    has_relays: bool,
    /// The fingerprint of this server's key at the last recomputation, or 0 before the first.
    own_fingerprint: u128,
}

impl Routing {
    /// Loads the stored announcements. There are no pairs until [`Self::recompute`] is called.
    pub(crate) fn load(store: &Store, env: &Env) -> Result<Self> {
        let announcements = Announcements::load(store, env)?;
        Ok(Self { announcements, pairs: Pairs::default(), has_relays: false, own_fingerprint: 0 })
    }

    /// Whether this server is in no pair and has no relay.
    pub(crate) fn is_unused(&self) -> bool {
        self.pairs.is_empty() && !self.has_relays
    }

    /// Posts this server's route card, computes the pairs from all cards, and drops the
    /// announcements of pairs that no longer exist.
    pub(crate) fn recompute(&mut self, tables: &mut MeshTables, env: &Env) -> Result<()> {
        let card = own_route_card(tables, env)?;
        self.has_relays = !card.relays.is_empty();
        self.announcements.post(AnnouncementBody::RouteCard(card));

        let fingerprint = env.key.public().fingerprint();
        if fingerprint != self.own_fingerprint {
            self.own_fingerprint = fingerprint;
            self.announcements.sign_all_again();
        }

        let cards = self.announcements.route_cards().collect();
        self.pairs = Pairs::from_cards(env.name(), &cards, |name| env.present_key(name).is_some());
        self.announcements.retain_pairs(tables, &self.pairs);
        Ok(())
    }

    /// The era that an item of `subject` must have, if that matters and is known. An era is a
    /// random number that a stream's host changes when it loses data, which voids its history and
    /// the deltas in transit to it.
    pub(crate) fn required_era(&self, subject: &Subject) -> Option<Era> {
        let host = match subject {
            Subject::Envelopes(Route { kind: EnvelopeKind::Deltas, to, .. }) => to,
            Subject::Envelopes(_) => return None,
            Subject::History(host, _) => host,
        };
        self.announcements.route_card(host).map(|card| card.era)
    }

    fn names_relay(&self, endpoint: &ServerName, relay: &ServerName) -> bool {
        self.announcements.route_card(endpoint).is_some_and(|card| card.relays.contains_key(relay))
    }

    /// Whether the host's route card lets `relay` be sent the history of `stream`.
    pub(crate) fn may_relay(
        &self,
        relay: &ServerName,
        host: &ServerName,
        stream: &StreamName,
    ) -> bool {
        let granted = self.announcements.route_card(host).and_then(|card| card.relays.get(relay));
        granted.is_some_and(|patterns| Pattern::any_matches(patterns, stream))
    }

    /// Where `follower` begins a copy of one of `host`'s streams. Release 0.1.0 neither makes nor
    /// passes on the announcements that say so, so with that on the way none is waited for.
    pub(crate) fn copy_start(
        &self,
        follower: &ServerName,
        host: &ServerName,
        id: StreamId,
    ) -> CopyStart {
        let start = self.announcements.copy_start(follower, host, id);
        let may_never_be_known = || {
            let mut on_the_way = self.pairs.relays_of(follower, host).chain([host]);
            on_the_way.any(|server| self.announcements.is_first_release(server))
        };
        if start == CopyStart::Unknown && may_never_be_known() {
            CopyStart::Beginning
        } else {
            start
        }
    }

    /// Whether `neighbour` may be given an announcement of which it is not the author.
    pub(crate) fn may_announce_to(&self, neighbour: &ServerName, key: &AnnouncementKey) -> bool {
        let me = self.announcements.me();
        let author = &key.author;
        match &key.topic {
            Topic::RouteCard if author == me => true,
            // Two relays that are each named by one endpoint can find each other in no other way.
            Topic::RouteCard
                if self.pairs.relayed_endpoints().contains(author)
                    && !self.names_relay(neighbour, me) =>
            {
                true
            }
            Topic::RouteCard | Topic::Heartbeat => self.pairs.share_a_pair(author, neighbour),
            topic => {
                topic.addressee().is_some_and(|to| self.pairs.is_member(neighbour, author, to))
            }
        }
    }

    /// Whether items of `subject` that are bound for `to` are sent by way of `neighbour`.
    pub(crate) fn is_next_hop(
        &self,
        settings: &Settings,
        neighbour: &ServerName,
        medium: Medium,
        subject: &Subject,
        to: &ServerName,
    ) -> bool {
        let me = self.announcements.me();
        let from = subject.signer();
        if to == me || neighbour == from {
            return false;
        }
        if from != me {
            if neighbour != to {
                return self.pairs.is_relay(neighbour, from, to);
            }
            // The first bundle leaves before its addressee has said who its relays are.
            return self.names_relay(to, me) || self.announcements.route_card(to).is_none();
        }
        if neighbour == to {
            // Two endpoints that have a link use the link's own protocol.
            return !medium.is_link();
        }
        // Outcomes and answers may take any of our relays. All else takes only those of `--via`.
        let is_reply =
            matches!(subject, Subject::Envelopes(route) if route.kind != EnvelopeKind::Deltas);
        if is_reply {
            self.names_relay(me, neighbour)
        } else {
            settings.via(to).any(|relay| relay == neighbour)
        }
    }
}

/// This server's route card: its relays, and the peers that it reaches by relay or by bundle.
fn own_route_card(store: &Store, env: &Env) -> Result<RouteCard> {
    let mut card = RouteCard { era: store.era(), ..RouteCard::default() };
    for (name, peer) in &env.settings.peers {
        if peer.relay {
            card.relays.insert(name.clone(), peer.grants.read.clone());
        }
        if env.settings.via(name).next().is_some() || store.peer_state(name)?.is_bundled {
            card.endpoints.insert(name.clone());
        }
    }
    Ok(card)
}
