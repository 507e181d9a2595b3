//! Computes which servers still lack part of a subject, and which parts this server has.
//!
//! A subject is one ordered sequence of the data that relays and bundle files carry. It is a
//! stream's history, or a route: the envelopes (signed batches of writes, or replies) from one
//! server to another. A [`Need`] is one destination's progress in a subject. Needs decide what is
//! sent, stored and dropped.
//!
//! This server's own need comes from its queues. Any other comes from what the destination and the
//! data's source have signed, so no relay can make data be dropped early. Everything here only
//! reads.

use std::collections::BTreeMap;

use tidepost_queues::{Result, Store};
use tidepost_wire::{
    EnvelopeKind, Holding, Pattern, Place, RangeSet, Route, SeriesProgress, ServerName, StreamId,
    StreamName, Subject,
};

use super::mesh_state::MeshState;
use crate::server::core::mesh::routing::CopyStart;
use crate::server::core::mesh::storage::VerifiedItem;
use crate::server::core::peer::Peer;

/// A destination of a subject, and the place after which it lacks that subject.
pub(crate) struct Need {
    pub(crate) to: ServerName,
    pub(crate) place: Place,
    /// Whether the destination has nothing before `place`, and wants nothing.
    is_chosen_start: bool,
}

impl MeshState {
    /// The name of the stream whose history `subject` is, if this server has any of that history.
    pub(crate) fn stream_of(&self, subject: &Subject) -> Option<&StreamName> {
        match self.copies.get(subject) {
            Some(copy) => Some(&copy.name),
            None => self.relay_store.get(subject)?.stream.as_ref(),
        }
    }

    /// The destinations of `subject`, which may include this server. If there are none, nothing of
    /// it has to be kept.
    pub(crate) fn needs(
        &self,
        store: &Store,
        peers: &BTreeMap<ServerName, Peer>,
        subject: &Subject,
    ) -> Result<Vec<Need>> {
        self.needs_given(store, peers, subject, self.stream_of(subject), Place::default())
    }

    /// The destinations of an arriving item's subject, which may be new to this server.
    pub(crate) fn needs_for_item(
        &self,
        store: &Store,
        peers: &BTreeMap<ServerName, Peer>,
        item: &VerifiedItem,
    ) -> Result<Vec<Need>> {
        self.needs_given(store, peers, &item.subject, item.stream(), item.settled_floor())
    }

    /// Finds the needs, given the name of a subject's stream or how far its envelopes are settled.
    fn needs_given(
        &self,
        store: &Store,
        peers: &BTreeMap<ServerName, Peer>,
        subject: &Subject,
        stream: Option<&StreamName>,
        floor: Place,
    ) -> Result<Vec<Need>> {
        match (subject, stream) {
            (Subject::Envelopes(route), _) => {
                let floor =
                    self.relay_store.get(subject).map_or(floor, |queue| queue.floor.max(floor));
                match self.offset_needed(peers, route, floor.index) {
                    Some(offset) if offset != SeriesProgress::TOMBSTONE.through => {
                        let place = Place::after(offset);
                        Ok(vec![Need { to: route.to.clone(), place, is_chosen_start: false }])
                    }
                    _ => Ok(Vec::new()),
                }
            }
            (Subject::History(host, id), Some(stream)) => {
                self.history_needs(store, peers, host, *id, stream)
            }
            (Subject::History(..), None) => Ok(Vec::new()),
        }
    }

    /// The offset after which a route's destination lacks its envelopes, or `None` if it wants
    /// none. `floor` is the offset through which, by the envelopes' own headers, the origin has the
    /// outcomes of its deltas.
    fn offset_needed(
        &self,
        peers: &BTreeMap<ServerName, Peer>,
        route: &Route,
        floor: u64,
    ) -> Option<u64> {
        let Route { from, to, kind, series } = route;
        if !self.routing.pairs.contains(from, to) {
            return None;
        }
        let announcements = &self.routing.announcements;
        // If this server is the destination, its own state is newer than what it has announced.
        let own_state = if to == announcements.me() { self.endpoints.get(from) } else { None };
        let announced = announcements.pair_status(to, from);
        match (kind, own_state) {
            (EnvelopeKind::Deltas, _) => {
                let taken = match own_state {
                    Some(endpoint) => endpoint.taken_through(*series),
                    None => announced
                        .and_then(|status| status.admitted.get(series))
                        .map_or(0, |taken| taken.through),
                };
                let settled = match announcements.pair_status(from, to) {
                    Some(origin) if origin.series == *series => origin.settled,
                    _ => floor,
                };
                Some(settled.max(taken))
            }
            (EnvelopeKind::Outcomes, Some(endpoint)) => {
                let settled = peers.get(from)?.queues.outbox.cursors().settled.deltas;
                (endpoint.row().series == *series).then_some(settled)
            }
            (EnvelopeKind::Outcomes, None) => {
                announced.filter(|status| status.series == *series).map(|status| status.settled)
            }
            (EnvelopeKind::Answer, _) => {
                let (asked, _) = match own_state {
                    Some(endpoint) => endpoint.question()?,
                    None => announced?.question.as_ref()?,
                };
                (asked == series).then_some(0)
            }
        }
    }

    /// Whether `subject` is the deltas of a series that their origin has left behind. They are
    /// still delivered, since the origin may have lost them. The old series may have the higher
    /// number, if the origin lost its data and its clock went back.
    pub(crate) fn is_orphaned(&self, subject: &Subject) -> bool {
        let Subject::Envelopes(route) = subject else { return false };
        let origin = self.routing.announcements.pair_status(&route.from, &route.to);
        route.kind == EnvelopeKind::Deltas
            && origin.is_some_and(|origin| origin.series != route.series)
    }

    /// The needs of a stream's followers: this server if it is one, and the others if this server
    /// may pass the stream on.
    fn history_needs(
        &self,
        store: &Store,
        peers: &BTreeMap<ServerName, Peer>,
        host: &ServerName,
        id: StreamId,
        stream: &StreamName,
    ) -> Result<Vec<Need>> {
        let announcements = &self.routing.announcements;
        let me = announcements.me();
        let may_pass_on = host == me || self.routing.may_relay(me, host, stream);
        let mut needs = Vec::new();
        for to in self.routing.pairs.other_endpoints(host).filter(|to| *to == me || may_pass_on) {
            let is_granted = announcements
                .pair_settings(host, to)
                .is_some_and(|settings| Pattern::any_matches(&settings.read, stream));
            // Until it says otherwise, a follower is taken to want all that it may read.
            let is_followed = announcements
                .pair_settings(to, host)
                .is_none_or(|settings| Pattern::any_matches(&settings.follow, stream));
            let announced = announcements.copy_mark(to, host, id);
            if !is_granted || !is_followed || announced.is_some_and(|copy| copy.is_broken) {
                continue;
            }
            let place = match peers.get(host) {
                Some(peer) if to == me => {
                    peer.queues.inbound.noticed_head(store, stream)?.mark.place
                }
                _ => announced.map(|copy| copy.mark.place).unwrap_or_default(),
            };
            let has_copy = place != Place::default();
            let start =
                if has_copy { CopyStart::Beginning } else { self.routing.copy_start(to, host, id) };
            let to = to.clone();
            match start {
                CopyStart::Beginning => needs.push(Need { to, place, is_chosen_start: false }),
                CopyStart::After(place) => needs.push(Need { to, place, is_chosen_start: true }),
                CopyStart::Unknown => {}
            }
        }
        Ok(needs)
    }

    /// The ranges of a stream's history that this server can pass on from its own copy.
    pub(crate) fn servable_from_copy(&self, subject: &Subject) -> RangeSet {
        let Some(copy) = self.copies.get(subject) else { return RangeSet::default() };
        let mut ranges = copy.stored.clone();
        if let Some(queue) = self.relay_store.get(subject) {
            ranges.remove(Place::default(), queue.unservable_through);
        }
        ranges
    }

    /// This server's holding of a subject with these needs: the ranges that neighbours need not
    /// send it. It is empty for a subject that nobody needs, or that originates here.
    pub(crate) fn holding(&self, subject: &Subject, needs: &[Need]) -> Holding {
        let me = self.routing.announcements.me();
        if needs.is_empty() || subject.signer() == me {
            return Holding::default();
        }
        let copy = self.copies.get(subject);
        let committed = copy.map(|copy| copy.mark.place).unwrap_or_default();
        let mut ranges = self.servable_from_copy(subject);
        if let Some(queue) = self.relay_store.get(subject) {
            for (from, to) in queue.ranges.iter() {
                ranges.add(from, to);
            }
        }
        if let Some(own) = needs.iter().find(|need| need.to == *me && !need.is_chosen_start) {
            // With nobody else to serve, a hole in the copy is no reason to be sent anything.
            let from = if needs.len() == 1 { Place::default() } else { committed };
            ranges.add(from, own.place);
        }
        let is_broken = copy.is_some_and(|copy| copy.is_broken);
        Holding { ranges: ranges.capped(), copied: if is_broken { Place::END } else { committed } }
    }
}
