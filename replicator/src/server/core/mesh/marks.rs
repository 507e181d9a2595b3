//! What the two ends' bulletins say of copies: grants, how far a follower lags, divergence, and reads.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use tidepost_queues::{HostTables, Result};
use tidepost_wire::{Body, PairStatus, Pattern, Place, Position, ServerName, StreamId, StreamRef, Subject};

use super::Here;
use super::copies::LocalCopy;
use super::end::Endpoint;
use super::stock::MeshState;
use crate::server::core::base::Env;
use crate::server::core::host::note_read;

/// A read is told for one or two such periods, since a bulletin may be replaced before it arrives.
const READ_PERIOD: Duration = Duration::from_secs(5);
const READS: usize = 4096;

impl MeshState {
    pub(super) fn heed_as_follower(
        &mut self,
        here: &mut Here<'_>,
        host: &ServerName,
        theirs: &PairStatus,
    ) -> Result<()> {
        let Some(peer) = here.peers.get_mut(host) else { return Ok(()) };
        // A link has the host's latest word.
        if peer.exchange().is_some() {
            return Ok(());
        }
        if let Some(terms) = self.board.terms(host, here.env.name()) {
            peer.queues.our_former_keys = terms.former_keys.clone();
            peer.queues.inbound.granted(&mut here.store.follower(), &terms.read, terms.max_delta);
        }
        for (id, mark) in &theirs.diverged {
            if let Some(copy) = self.copies.get(&Subject::History(host.clone(), *id))
                && !copy.is_broken
                && here.store.stream_state(&copy.name.at(host))?.mark == *mark
            {
                peer.queues.inbound.diverged(&mut here.store.follower(), here.out, &copy.name)?;
            }
        }
        Ok(())
    }

    /// A stream hosted here has reached `place`. If it has come back after a loss, a follower may have that already.
    pub(crate) fn note_recovered(&mut self, id: StreamId, place: Place) {
        for (name, end) in &mut self.ends {
            let mark = self.board.page(name, self.board.me(), id.page()).and_then(|page| page.get(&id));
            if mark.is_some_and(|(mark, is_broken)| mark.place >= place || *is_broken) {
                end.lag_at = Some(Duration::ZERO);
            }
        }
    }

    /// The streams hosted here of which an end wants more and may have it, each with how far it has come.
    pub(crate) fn lacking(&self, end: &ServerName) -> impl Iterator<Item = (&LocalCopy, Place)> {
        let me = self.board.me();
        let (ours, theirs) = (self.board.terms(me, end), self.board.terms(end, me));
        self.copies.of(me).filter_map(move |(id, copy)| {
            let mark = self.board.page(end, me, id.page()).and_then(|page| page.get(&id));
            let (place, is_broken) = mark.map(|(mark, is_broken)| (mark.place, *is_broken)).unwrap_or_default();
            let is_wanted = || {
                ours.is_some_and(|terms| Pattern::any_matches(&terms.read, &copy.name))
                    && theirs.is_none_or(|terms| Pattern::any_matches(&terms.follow, &copy.name))
            };
            (place < copy.mark.place && !is_broken && is_wanted()).then_some((copy, place))
        })
    }

    /// Moves its cursor in the commit index to just before the first run that it lacks.
    pub(super) fn measure_lag(&self, here: &mut Here<'_>, end: &mut Endpoint) -> Result<()> {
        let me = self.board.me();
        let is_due = end.lag_at.take_if(|at| *at <= here.env.elapsed()).is_some();
        let peer = here.peers.get_mut(&end.name).filter(|peer| is_due && peer.exchange().is_none());
        let (Some(peer), Some(terms)) = (peer, self.board.terms(&end.name, me)) else { return Ok(()) };
        let mut through = here.env.committed();
        for (copy, place) in self.lacking(&end.name) {
            let stream = copy.name.at(me);
            let next = here.store.history_after(&stream, here.store.missing(&stream)?.skip(place), 1)?.pop();
            through = next.map_or(through, |next| through.min(Position(next.0 - 1)));
        }
        peer.queues.lag.move_to(&mut here.store.host(), here.env, &terms.follow, through)
    }

    pub(crate) fn renew(&mut self, env: &Env, stream: &StreamRef) {
        let Some(([lately, before], period_end)) = self.ends.get_mut(&stream.host).map(|end| &mut end.reads) else {
            return;
        };
        if *period_end <= env.elapsed() {
            *before = Some(mem::take(lately)).filter(|_| env.elapsed() < *period_end + READ_PERIOD).unwrap_or_default();
            *period_end = env.elapsed() + READ_PERIOD;
        }
        if lately.len() < READS {
            lately.insert(StreamId::of(&stream.name));
        }
        self.board.post_again(Body::Reads(stream.host.clone(), lately.union(before).copied().collect()));
    }

    pub(crate) fn renew_for(
        &self,
        tables: &mut HostTables,
        env: &Env,
        reader: &ServerName,
        streams: BTreeSet<StreamId>,
    ) -> Result<()> {
        for id in streams {
            let name = self.copies.get(&Subject::History(env.name().clone(), id)).map(|copy| &copy.name);
            if let Some(name) =
                name.filter(|name| env.settings.peers.get(reader).is_some_and(|peer| peer.grants.may_read(name)))
            {
                note_read(tables, env, name, reader)?;
            }
        }
        Ok(())
    }
}
