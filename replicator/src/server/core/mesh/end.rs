//! Our side of one pair: what the other end's bulletins mean for the queues here, and what we say in return.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use tidepost_queues::{MeshPeerState, MeshTables, OutboxCursors, PendingPeer, Result, Store};
use tidepost_wire::{
    Body, DeltaId, EnvelopeKind, Holding, PairStatus, Place, Route, Serial, ServerName, StreamId, Subject, Taken,
};

use super::Here;
use super::doubts::Comparing;
use super::stock::MeshState;
use crate::server::core::base::Env;

/// The series of one origin that are remembered. If an older one comes again, its lanes' marks still find it out.
const SERIES: usize = 64;
/// Parcels whose outcomes stop being owed in one step.
const OWED: usize = 1024;

/// All of the rest of the server that a review depends on: the sent log, the recovery, and whether there is a link.
type Circumstances = (OutboxCursors, Option<PendingPeer>, usize, bool, bool);

pub(crate) struct Endpoint {
    pub(super) name: ServerName,
    pub(super) peer_state: MeshPeerState,
    /// Whether `peer_state` has to be stored, and whether there is anything else for the next review.
    pub(super) is_unsaved: bool,
    pub(super) has_news: bool,
    seen: Option<Circumstances>,
    /// Where the host's FIFO stood when outcomes were last looked for.
    applied: (u64, u64),
    /// Its earlier series that a neighbour has held in this run. Only of those is the end told.
    shown: BTreeSet<Serial>,
    /// Nothing is owed through this series and offset.
    cleared: (Serial, u64),
    pub(super) comparing: Option<Comparing>,
    /// Its pages of marks that have not been compared with our history, and when its lag is next worked out.
    pub(super) unchecked: BTreeSet<u8>,
    pub(super) lag_at: Option<Duration>,
    /// Its streams that were read here in this period and the one before, and when this one ends.
    pub(super) reads: ([BTreeSet<StreamId>; 2], Duration),
    /// Why something cannot be sent to it.
    pub(super) damage: Option<String>,
}

impl Endpoint {
    pub(super) fn load(store: &Store, name: &ServerName) -> Result<Self> {
        let peer_state = store.peer_state(name)?;
        let (is_unsaved, has_news, seen, applied, shown, cleared, reads, damage) = Default::default();
        let (comparing, unchecked, lag_at) =
            (Comparing::load(&peer_state), (0..=u8::MAX).collect(), Some(Duration::ZERO));
        Ok(Self {
            name: name.clone(),
            peer_state,
            is_unsaved,
            has_news,
            seen,
            applied,
            shown,
            cleared,
            comparing,
            unchecked,
            lag_at,
            reads,
            damage,
        })
    }

    pub(super) fn with_news(self) -> Self {
        Self { has_news: true, lag_at: Some(Duration::ZERO), ..self }
    }

    pub(super) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(super) fn due(&self) -> Option<Duration> {
        self.lag_at
    }

    /// It has said something new to this server.
    pub(super) fn hear(&mut self, env: &Env, body: &Body) {
        self.has_news = true;
        match body {
            Body::Page(_, page, _) => drop(self.unchecked.insert(*page)),
            Body::PairSettings(..) => self.unchecked.extend(0..=u8::MAX),
            _ => return,
        }
        self.lag_at.get_or_insert(env.elapsed());
    }

    /// Changes what is on record, in the open transaction.
    pub(super) fn record(&mut self, tables: &mut MeshTables, change: impl FnOnce(&mut MeshPeerState)) {
        change(&mut self.peer_state);
        tables.set_peer_state(&self.name, &self.peer_state);
        (self.is_unsaved, self.has_news) = (false, true);
    }

    /// All that is unsettled is sent again under the new one. The host knows by their lanes which deltas it has.
    pub(super) fn begin_series(&mut self, tables: &mut MeshTables, env: &Env) {
        let series = tables.next_serial(env.now.wall);
        self.record(tables, |peer_state| peer_state.series = series);
    }

    /// A parcel of its deltas that began at `start` has been dealt with.
    pub(super) fn took(&mut self, tables: &mut MeshTables, series: Serial, start: u64, taken: Taken) {
        self.shown.insert(series);
        self.record(tables, |peer_state| {
            peer_state.taken.entry(series).or_insert((taken, start)).0 = taken;
            if peer_state.taken.len() > SERIES {
                peer_state.taken.pop_first();
            }
        });
    }

    /// As an origin: takes the host's word for how much it has, if that is of this sent log.
    fn heed_as_origin(&mut self, here: &mut Here<'_>, theirs: &PairStatus) -> Result<()> {
        let Some(queues) = here.peers.get_mut(&self.name).map(|peer| &mut peer.queues) else { return Ok(()) };
        let taken = theirs
            .taken
            .get(&self.peer_state.series)
            .filter(|taken| taken.through > queues.outbox.cursors().settled.deltas);
        let Some(taken) = taken else { return Ok(()) };
        match queues.outbox.batch_ending(here.store, taken.through)?.filter(|sent| Some(sent.last) == taken.last) {
            Some(sent) => queues
                .drained
                .add(here.env.elapsed(), queues.outbox.acked(&mut here.store.origin(), here.env, sent.end)?),
            None => self.begin_series(&mut here.store.mesh(), here.env),
        }
        Ok(())
    }

    /// As a host: lets go of the outcomes that the origin has. If it has gone back on that, its series is given up.
    fn heed_as_host(&mut self, store: &mut Store, theirs: &PairStatus) -> Result<()> {
        let point = (theirs.series, theirs.settled);
        // A later series has a lower number if the origin has lost its data, and its clock has gone back.
        if theirs.series < self.cleared.0 {
            self.cleared = (theirs.series, 0);
        }
        if self.cleared < point {
            let rows = store.mesh().clear_owed(&self.name, [self.cleared, point], OWED)?;
            rows.iter().for_each(|owed| store.receipts().collected(owed.last, 1));
            self.cleared = rows.get(OWED - 1).map_or(point, |last| (last.series, last.end));
            self.has_news |= self.cleared < point;
        }
        if let Some((taken, floor)) =
            self.peer_state.taken.get_mut(&theirs.series).filter(|(_, floor)| *floor != theirs.settled)
        {
            *taken = if theirs.settled < *floor { Taken::TOMBSTONE } else { *taken };
            (*floor, self.is_unsaved) = (theirs.settled, true);
        }
        Ok(())
    }

    fn standing(&self, present: Serial, settled: u64, last_settled: Option<DeltaId>) -> PairStatus {
        let told =
            self.peer_state.taken.iter().filter(|(series, _)| **series >= present || self.shown.contains(series));
        let taken: BTreeMap<_, _> = told.map(|(series, (taken, _))| (*series, *taken)).collect();
        let (question, diverged) = (self.question().cloned(), self.peer_state.diverged.clone());
        PairStatus { series: self.peer_state.series, settled, last_settled, taken, question, diverged }
    }
}

impl MeshState {
    /// The routes to and from one of our own ends that are in use.
    pub(super) fn routes_with(&self, name: &ServerName) -> Vec<Route> {
        let me = self.board.me();
        let mut routes = Vec::new();
        for (one, other) in [(me, name), (name, me)] {
            let Some(standing) = self.board.standing(one, other) else { continue };
            let route = |from: &ServerName, to: &ServerName, kind, series| Route {
                from: from.clone(),
                to: to.clone(),
                kind,
                series,
            };
            routes.extend([
                route(one, other, EnvelopeKind::Deltas, standing.series),
                route(other, one, EnvelopeKind::Outcomes, standing.series),
            ]);
            routes
                .extend(standing.question.as_ref().map(|(serial, _)| route(other, one, EnvelopeKind::Answer, *serial)));
        }
        routes
    }

    pub(super) fn review_end(&mut self, here: &mut Here<'_>, name: &ServerName) -> Result<()> {
        let (Some(peer), Some(end)) = (here.peers.get(name), self.ends.get_mut(name)) else { return Ok(()) };
        let (me, is_linked) = (here.env.name().clone(), peer.exchange().is_some());
        let awaited =
            here.store.pending_peers().values().filter(|pending_peers| **pending_peers == PendingPeer::Awaited).count();
        let now = Some((
            *peer.queues.outbox.cursors(),
            here.store.pending_peers().get(name).copied(),
            awaited,
            is_linked,
            peer.is_closed(),
        ));
        let (was, applied) = (mem::replace(&mut end.seen, now), (here.store.host_fifo().start, here.store.staged()));
        if mem::replace(&mut end.applied, applied) != applied
            && let Some(theirs) = self.board.standing(name, &me)
        {
            let route =
                Route { from: me.clone(), to: name.clone(), kind: EnvelopeKind::Outcomes, series: theirs.series };
            self.stale.insert(Subject::Envelopes(route));
        }
        if was.is_some_and(|(.., was_linked, was_closed)| (was_linked, was_closed) != (is_linked, peer.is_closed())) {
            end.lag_at.get_or_insert(here.env.elapsed());
            self.stir_history(&me);
        }
        let Some(mut end) = self.ends.remove(name) else { return Ok(()) };
        let result = if mem::take(&mut end.has_news) || was != now { self.heed_end(here, &mut end) } else { Ok(()) };
        let result = result.and_then(|()| self.measure_lag(here, &mut end));
        self.ends.insert(name.clone(), end);
        result
    }

    fn heed_end(&mut self, here: &mut Here<'_>, end: &mut Endpoint) -> Result<()> {
        let (me, name) = (here.env.name().clone(), end.name.clone());
        let eras = [self.board.card(&name).map_or(end.peer_state.eras[0], |card| card.era), here.store.era()];
        if end.peer_state.series == Serial::default() || end.peer_state.eras != eras {
            end.peer_state.eras = eras;
            end.begin_series(&mut here.store.mesh(), here.env);
        }
        let theirs = self.board.standing(&name, &me).cloned().unwrap_or_default();
        end.heed_as_origin(here, &theirs)?;
        end.has_news = false;
        end.heed_as_host(here.store, &theirs)?;
        self.heed_as_follower(here, &name, &theirs)?;
        self.look_into_doubts(here, end, theirs.last_settled)?;
        if mem::take(&mut end.is_unsaved) {
            here.store.mesh().set_peer_state(&name, &end.peer_state);
        }
        let Some(outbox) = here.peers.get(&name).map(|peer| &peer.queues.outbox) else { return Ok(()) };
        let settled = outbox.cursors().settled.deltas;
        let last_settled = match self.board.standing(&me, &name).filter(|ours| ours.settled == settled) {
            Some(ours) => ours.last_settled,
            None => outbox.last_settled(here.store)?,
        };
        self.board.post(Body::PairStatus(name.clone(), end.standing(theirs.series, settled, last_settled).into()));
        self.stir_envelopes(&me, &name);
        self.stale.extend(self.routes_with(&name).into_iter().map(Subject::Envelopes));
        Ok(())
    }

    /// A neighbour holds something of this subject. If that is a series that has ended here, it is told how far.
    pub(super) fn note_shown(&mut self, env: &Env, subject: &Subject) {
        if let Subject::Envelopes(route @ Route { kind: EnvelopeKind::Deltas, .. }) = subject
            && let Some(end) = self.ends.get_mut(&route.from).filter(|_| route.to == *env.name())
            && end.peer_state.taken.contains_key(&route.series)
        {
            end.has_news |= end.shown.insert(route.series);
        }
    }

    /// The same, and if it is a relay that holds our own deltas, their receipts say so.
    pub(super) fn note_holding(
        &mut self,
        here: &mut Here<'_>,
        neighbour: &ServerName,
        subject: &Subject,
        holding: &Holding,
    ) -> Result<()> {
        if !holding.ranges.is_empty() {
            self.note_shown(here.env, subject);
        }
        if let Subject::Envelopes(route @ Route { kind: EnvelopeKind::Deltas, .. }) = subject
            && route.from == *here.env.name()
            && here.env.settings.via(&route.to).any(|relay| relay == neighbour)
            && self.ends.get(&route.to).is_some_and(|end| end.peer_state.series == route.series)
            && let Some(need) = self.needs(here, subject)?.pop()
            && let Some(peer) = here.peers.get_mut(&route.to)
        {
            let reach: Place = holding.ranges.reach(need.place);
            peer.queues.outbox.relayed(&mut here.store.origin(), reach.index)?;
        }
        Ok(())
    }
}
