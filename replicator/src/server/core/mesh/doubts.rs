//! Finding out from another end's bulletins that something may have been lost here, and comparing with that end.
//!
//! As on a link, a claim costs only that end's own deltas some time, until it has shown our signature.

use std::collections::BTreeMap;
use std::mem;

use serde::{Deserialize, Serialize};
use tidepost_queues::{HostTables, MeshPeerState, Result, Store};
use tidepost_wire::{Answer, DeltaId, Era, LaneOffer, Mark, Question, Serial, StreamId, Subject, decode, encode};

use super::Here;
use super::end::Endpoint;
use super::intake::refuse;
use super::stock::MeshState;
use crate::server::core::base::{Effects, Env, PeerError};
use crate::server::core::host::{accept_lane_offers, lane_mark};
use crate::server::core::recovery::{Comparison, is_due_to_compare};

/// The copies at one end that are told that they have diverged.
const DIVERGED: usize = 4096;

/// A comparison that is on disk, since each of its questions may take days and many starts.
#[derive(Serialize, Deserialize)]
pub(super) struct Comparing {
    comparison: Comparison,
    /// It is void in any other, as after a restore.
    era: Era,
    question: Option<(Serial, Question)>,
    /// What was in doubt when it began.
    lane: Option<DeltaId>,
    marks: BTreeMap<StreamId, Mark>,
}

impl Comparing {
    pub(super) fn load(peer_state: &MeshPeerState) -> Option<Self> {
        decode(peer_state.inquiry.as_ref()?).ok()
    }
}

impl Endpoint {
    pub(crate) fn question(&self) -> Option<&(Serial, Question)> {
        self.comparing.as_ref()?.question.as_ref()
    }

    /// Whether a comparison is between two questions, or marks have come that may call for one.
    pub(crate) fn has_unchecked_news(&self) -> bool {
        self.comparing.is_some() || !self.unchecked.is_empty()
    }

    fn set_comparing(&mut self, comparing: Option<Comparing>) {
        self.peer_state.inquiry = comparing.as_ref().map(encode);
        (self.comparing, self.is_unsaved) = (comparing, true);
    }

    /// After a bad answer the comparison begins again.
    pub(crate) fn answered(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        answer: Result<Answer, PeerError>,
    ) -> Result<(), PeerError> {
        let Some(mut comparing) = self.comparing.take() else { return Ok(()) };
        let result = answer.and_then(|answer| comparing.comparison.take(&mut store.recovery(), env, out, answer));
        (comparing.question, comparing.era) = (None, store.era());
        self.unchecked.extend((0..=u8::MAX).filter(|_| result.is_err()));
        self.set_comparing(result.is_ok().then_some(comparing));
        self.record(&mut store.mesh(), |_| {});
        result
    }
}

impl MeshState {
    /// `settled` is the last of its deltas that it says has an outcome.
    pub(super) fn look_into_doubts(
        &mut self,
        here: &mut Here<'_>,
        end: &mut Endpoint,
        settled: Option<DeltaId>,
    ) -> Result<()> {
        let name = end.name.clone();
        // A link compares by itself, and faster.
        let is_linked = here.peers.get(&name).is_some_and(|peer| peer.exchange().is_some());
        if end.comparing.as_ref().is_some_and(|comparing| is_linked || comparing.era != here.store.era()) {
            end.set_comparing(None);
            end.unchecked.extend(0..=u8::MAX);
        }
        if is_linked {
            end.unchecked.clear();
            return Ok(());
        }
        if end.comparing.is_none()
            && (!here.store.pending_peers().contains_key(&name) || is_due_to_compare(here.store, here.env, &name))
        {
            let lane = settled.filter(|id| {
                lane_mark(here.store, here.env, &name, id.lane).is_ok_and(|admitted| admitted < id.number)
            });
            let marks = self.foreign_marks(here.store, here.env, end)?;
            if lane.is_some() || !marks.is_empty() || here.store.pending_peers().contains_key(&name) {
                let (comparison, era) = (Comparison::new(here.store, &name, false), here.store.era());
                end.set_comparing(Some(Comparing { comparison, era, question: None, lane, marks }));
            }
        }
        let Some(mut comparing) = end.comparing.take_if(|comparing| comparing.question.is_none()) else {
            return Ok(());
        };
        comparing.question = comparing
            .comparison
            .question(here.store, here.env)?
            .map(|question| (here.store.mesh().next_serial(here.env.now.wall), question));
        if comparing.question.is_some() {
            end.set_comparing(Some(comparing));
            return Ok(());
        }
        end.set_comparing(None);
        end.has_news = true;
        if comparing.comparison.end(&mut here.store.recovery(), here.out) {
            self.conclude(&mut here.store.host(), here.env, here.out, end, comparing)?;
        }
        Ok(())
    }

    fn is_foreign(&self, store: &Store, env: &Env, id: StreamId, mark: &Mark) -> Result<bool> {
        match self.copies.get(&Subject::History(env.name().clone(), id)) {
            _ if mark.place.index == 0 => Ok(false),
            Some(copy) if copy.mark == *mark => Ok(false),
            Some(copy) => Ok(store.passes_through(&copy.name.at(env.name()), mark)? == Some(false)),
            None => Ok(!self.copies.is_partial),
        }
    }

    /// Those on its unchecked pages that are not in our history, and that it has not been told so of.
    fn foreign_marks(&self, store: &Store, env: &Env, end: &mut Endpoint) -> Result<BTreeMap<StreamId, Mark>> {
        let (mut foreign, diverged) = (BTreeMap::new(), end.peer_state.diverged.len());
        for number in mem::take(&mut end.unchecked) {
            let page = self.board.page(&end.name, env.name(), number);
            let has =
                |id: &StreamId, mark: &Mark| page.and_then(|page| page.get(id)).is_some_and(|(has, _)| has == mark);
            end.peer_state.diverged.retain(|id, mark| id.page() != number || has(id, mark));
            for (id, (mark, is_broken)) in page.into_iter().flatten() {
                let is_new =
                    !is_broken && !end.peer_state.diverged.contains_key(id) && diverged + foreign.len() < DIVERGED;
                if is_new && self.is_foreign(store, env, *id, mark)? {
                    foreign.insert(*id, *mark);
                }
            }
        }
        end.is_unsaved |= end.peer_state.diverged.len() != diverged;
        Ok(foreign)
    }

    /// What the comparison has not brought back is gone: a lane goes on after a gap, and a copy has diverged.
    fn conclude(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        end: &mut Endpoint,
        Comparing { lane, marks, .. }: Comparing,
    ) -> Result<()> {
        let offer =
            lane.map(|DeltaId { lane, number }| LaneOffer { lane, floor: number, acked: number, length: number });
        accept_lane_offers(tables, env, out, &end.name, offer.as_slice())
            .map(drop)
            .or_else(|peer_error| refuse(out, &end.name, peer_error))?;
        for (id, mark) in marks {
            if self.is_foreign(tables, env, id, &mark)? {
                end.peer_state.diverged.insert(id, mark);
                out.report_refusal(
                    Some(&end.name),
                    "diverged",
                    "one of its copies is not part of the history here".into(),
                );
            }
        }
        Ok(())
    }
}
