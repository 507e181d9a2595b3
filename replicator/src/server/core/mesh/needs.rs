//! Who needs a subject, and from where. That rests on what the ends have signed, and on nobody else's word.

use tidepost_queues::Result;
use tidepost_wire::{
    EnvelopeKind, Era, Holding, Pattern, Place, RangeSet, Route, ServerName, StreamId, StreamName, Subject,
};

use super::Here;
use super::stock::MeshState;

/// A destination, and the place after which it lacks a subject.
#[derive(Clone)]
pub(super) struct Need {
    pub(super) to: ServerName,
    pub(super) place: Place,
}

impl MeshState {
    pub(super) fn stream_of(&self, subject: &Subject) -> Option<&StreamName> {
        self.copies.get(subject).map(|copy| &copy.name).or_else(|| self.relay_store.get(subject)?.stream.as_ref())
    }

    /// The era that an item of this subject must have, if that matters and is known.
    pub(super) fn era_of(&self, subject: &Subject) -> Option<Era> {
        let host = match subject {
            Subject::Envelopes(Route { kind: EnvelopeKind::Deltas, to, .. }) => to,
            Subject::Envelopes(_) => return None,
            Subject::History(host, _) => host,
        };
        self.board.card(host).map(|card| card.era)
    }

    pub(super) fn needs(&self, here: &Here<'_>, subject: &Subject) -> Result<Vec<Need>> {
        self.needs_given(here, subject, self.stream_of(subject), Place::default())
    }

    /// The same, with what an item that has just come tells of its subject.
    pub(super) fn needs_given(
        &self,
        here: &Here<'_>,
        subject: &Subject,
        stream: Option<&StreamName>,
        floor: Place,
    ) -> Result<Vec<Need>> {
        match (subject, stream) {
            (Subject::Envelopes(route), _) => {
                let floor = self.relay_store.get(subject).map_or(floor, |relay_queue| relay_queue.floor.max(floor));
                let offset = self.offset_needed(here, route, floor.index).filter(|offset| *offset < u64::MAX);
                Ok(offset
                    .map(|offset| Need { to: route.to.clone(), place: Place::after(offset) })
                    .into_iter()
                    .collect())
            }
            (Subject::History(host, id), Some(stream)) => self.history_needed(here, host, *id, stream),
            (Subject::History(..), None) => Ok(Vec::new()),
        }
    }

    fn offset_needed(&self, here: &Here<'_>, Route { from, to, kind, series }: &Route, floor: u64) -> Option<u64> {
        let own = (to == here.env.name()).then(|| self.ends.get(from)).flatten();
        let theirs = self.board.standing(to, from);
        match (kind, own) {
            _ if !self.pairs.has(from, to) => None,
            (EnvelopeKind::Deltas, _) => {
                let taken = match own {
                    Some(end) => end.peer_state.taken.get(series).map(|(taken, _)| taken),
                    None => theirs.and_then(|standing| standing.taken.get(series)),
                };
                let present = self.board.standing(from, to).filter(|standing| standing.series == *series);
                Some(present.map_or(floor, |standing| standing.settled).max(taken.map_or(0, |taken| taken.through)))
            }
            (EnvelopeKind::Outcomes, Some(end)) if end.peer_state.series == *series => {
                Some(here.peers.get(from)?.queues.outbox.cursors().settled.deltas)
            }
            (EnvelopeKind::Outcomes, None) => {
                theirs.filter(|standing| standing.series == *series).map(|standing| standing.settled)
            }
            (EnvelopeKind::Answer, Some(end)) => (end.question()?.0 == *series).then_some(0),
            (EnvelopeKind::Answer, None) => (theirs?.question.as_ref()?.0 == *series).then_some(0),
            (EnvelopeKind::Outcomes, Some(_)) => None,
        }
    }

    fn history_needed(
        &self,
        here: &Here<'_>,
        host: &ServerName,
        id: StreamId,
        stream: &StreamName,
    ) -> Result<Vec<Need>> {
        let (me, mut needs) = (here.env.name(), Vec::new());
        let may_pass_on = host == me || self.may_relay(me, host, stream);
        for to in self.pairs.other_ends(host).filter(|to| *to == me || may_pass_on) {
            let is_granted = self.board.terms(host, to).is_some_and(|terms| Pattern::any_matches(&terms.read, stream));
            // Until it says otherwise, a follower is taken to want all that it may have.
            let is_followed =
                self.board.terms(to, host).is_none_or(|terms| Pattern::any_matches(&terms.follow, stream));
            let mark = self.board.page(to, host, id.page()).and_then(|page| page.get(&id));
            if is_granted && is_followed && mark.is_none_or(|(_, is_broken)| !is_broken) {
                let place = match here.peers.get(host).filter(|_| to == me) {
                    Some(host) => host.queues.inbound.noticed_head(here.store, stream)?.mark.place,
                    None => mark.map(|(mark, _)| mark.place).unwrap_or_default(),
                };
                needs.push(Need { to: to.clone(), place });
            }
        }
        Ok(needs)
    }

    /// What our own copy can give others.
    pub(super) fn servable(&self, subject: &Subject) -> RangeSet {
        let mut kept = self.copies.get(subject).map(|copy| copy.kept.clone()).unwrap_or_default();
        self.relay_store.get(subject).inspect(|relay_queue| kept.remove(Place::default(), relay_queue.spoiled));
        kept
    }

    /// What we hold of a subject that has these needs.
    pub(super) fn holding(&self, here: &Here<'_>, subject: &Subject, needs: &[Need]) -> Holding {
        let (me, copy) = (here.env.name(), self.copies.get(subject));
        if needs.is_empty() || subject.signer() == me {
            return Holding::default();
        }
        let (mut ranges, committed) = (self.servable(subject), copy.map(|copy| copy.mark.place).unwrap_or_default());
        self.relay_store
            .get(subject)
            .iter()
            .flat_map(|relay_queue| relay_queue.ranges.iter())
            .for_each(|(from, to)| ranges.add(from, to));
        if let Some(own) = needs.iter().find(|need| need.to == *me) {
            // With nobody else to serve, a hole in the copy is no reason to be sent anything.
            ranges.add(if needs.len() == 1 { Place::default() } else { committed }, own.place);
        }
        Holding {
            ranges: ranges.capped(),
            copied: if copy.is_some_and(|copy| copy.is_broken) { Place::END } else { committed },
        }
    }
}
