//! Detects from an endpoint's reports that this server may have lost data, and gets the data back.
//!
//! An endpoint is a peer that is reached through relays or bundle files. It reports the last of its
//! deltas (writes) for which it has our outcome, and a mark (a position and a history hash) for
//! each copy of a stream hosted here. If this server lacks either, it runs the recovery's
//! [`Comparison`], a series of questions about what the endpoint has. Each question travels in our
//! signed status, and each answer in a signed envelope. The progress is stored, since a round trip
//! may take days.
//!
//! A report alone proves nothing, so it affects only that endpoint, whose deltas wait meanwhile.
//! History is taken back only if it carries this server's own signature.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_queues::{HostTables, MeshPeerState, Result, Store};
use tidepost_wire::{
    Ages, CopyMark, DeltaId, Era, LaneOffer, Mark, Question, Serial, ServerName, StreamId, decode,
    encode,
};

use super::state::Endpoint;
use crate::server::core::base::{Effects, Env, PeerError};
use crate::server::core::host::{accept_lane_offers, lane_mark};
use crate::server::core::mesh::routing::Announcements;
use crate::server::core::mesh::storage::{LocalCopies, report_refused_input};
use crate::server::core::recovery::{Comparison, is_due_to_compare};

/// The most copies that one endpoint is told have diverged, which bounds our pair status.
const MAX_DIVERGED: usize = 4096;

/// A comparison that is kept on disk, since each question may take days and outlast many starts.
/// The order of the fields is part of the disk format.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredComparison {
    comparison: Comparison,
    /// This server's era, a random number that it changes when it loses data, at the last step. In
    /// any other era the comparison is void.
    era: Era,
    /// The question that waits for its answer, with the serial that the answer must carry.
    question: Option<(Serial, Question)>,
    /// The delta that the endpoint called settled, if this host had not admitted it.
    unknown_delta: Option<DeltaId>,
    /// The endpoint's marks that were not in this host's history when the comparison began.
    unknown_marks: BTreeMap<StreamId, Mark>,
}

impl StoredComparison {
    /// Decodes the comparison in `row`. One that cannot be decoded counts as none.
    pub(super) fn load(row: &MeshPeerState) -> Option<Self> {
        decode(row.comparison.as_ref()?).ok()
    }
}

impl Endpoint {
    /// The question that the endpoint has yet to answer, with its serial.
    pub(crate) fn question(&self) -> Option<&(Serial, Question)> {
        match &self.comparison {
            Some(stored) => stored.question.as_ref(),
            None => self.repairs.question(),
        }
    }

    /// Whether a comparison is under way, or marks have come that may call for one.
    pub(crate) fn may_reveal_loss(&self) -> bool {
        self.comparison.is_some() || !self.unchecked_pages.is_empty()
    }

    fn set_comparison(&mut self, comparison: Option<StoredComparison>) {
        if comparison.is_some() {
            self.repairs.withdraw_question();
        }
        self.row.comparison = comparison.as_ref().map(encode);
        self.comparison = comparison;
        self.is_unsaved = true;
    }

    /// Takes the encoded answer to the open question. After a bad one the comparison starts over,
    /// and after several in a row it pauses first.
    pub(crate) fn take_answer(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        encoded: &Bytes,
    ) -> Result<(), PeerError> {
        let Some(mut stored) = self.comparison.take() else {
            self.needs_review = true;
            return Ok(self.repairs.take_answer(store, env, out, &self.name, encoded)?);
        };
        let result = match decode(encoded) {
            Ok(answer) => {
                stored.comparison.take(&mut store.recovery(), env, out, answer, Ages::default())
            }
            Err(malformed) => Err(PeerError::from(malformed)),
        };
        if result.is_ok() {
            stored.question = None;
            stored.era = store.era();
            self.set_comparison(Some(stored));
        } else {
            self.recheck_all_pages();
            self.set_comparison(None);
        }
        if let Err(PeerError::Link { detail, .. }) = &result {
            self.faults.record(env.elapsed(), env.elapsed(), detail);
            self.paused_until = self.faults.paused_until();
        }
        self.save(&mut store.mesh());
        result
    }

    /// Drops any comparison and unchecked marks, because a direct link compares by itself.
    pub(super) fn leave_comparison_to_link(&mut self) {
        if self.comparison.is_some() {
            self.set_comparison(None);
        }
        self.unchecked_pages.clear();
        self.faults.clear();
        self.paused_until = None;
    }

    /// Begins a comparison if one is called for, and takes its next step unless it waits for an
    /// answer. `last_settled` is the last of the endpoint's deltas that it says has an outcome.
    pub(super) fn check_for_loss(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        announcements: &Announcements,
        copies: &LocalCopies,
        last_settled: Option<DeltaId>,
    ) -> Result<()> {
        if self.comparison.as_ref().is_some_and(|stored| stored.era != store.era()) {
            self.set_comparison(None);
            self.recheck_all_pages();
        }
        if self.comparison.is_none() && self.paused_until.is_none() {
            self.begin_comparison_if_needed(store, env, announcements, copies, last_settled)?;
            if self.comparison.is_none() {
                // The last comparison has ended well, or what it failed on is wanted no more.
                self.faults.clear();
            }
        }
        let may_ask = |stored: &mut StoredComparison| {
            stored.question.is_none() && !stored.comparison.waits_for_room(store, env)
        };
        let Some(mut stored) = self.comparison.take_if(may_ask) else {
            return Ok(());
        };
        if let Some(question) = stored.comparison.question(store, env)? {
            let serial = store.mesh().next_serial(env.now.wall);
            stored.question = Some((serial, question));
            self.set_comparison(Some(stored));
            return Ok(());
        }
        self.set_comparison(None);
        self.needs_review = true;
        if stored.comparison.end(&mut store.recovery(), out) {
            self.accept_losses(&mut store.host(), env, out, copies, stored)?;
        }
        Ok(())
    }

    /// Begins a comparison if this server's recovery is ready to ask the endpoint or, outside a
    /// recovery, if the endpoint claims something that this host lacks.
    fn begin_comparison_if_needed(
        &mut self,
        store: &Store,
        env: &Env,
        announcements: &Announcements,
        copies: &LocalCopies,
        last_settled: Option<DeltaId>,
    ) -> Result<()> {
        let is_pending = store.pending_peers().contains_key(&self.name);
        if is_pending && !is_due_to_compare(store, env, &self.name) {
            return Ok(());
        }
        let unknown_delta = match last_settled {
            Some(id) if lacks_delta(store, env, &self.name, id)? => Some(id),
            _ => None,
        };
        let unknown_marks = self.check_pages(store, env, announcements, copies)?;
        if is_pending || unknown_delta.is_some() || !unknown_marks.is_empty() {
            // Only a link's handshake can show that the peer has commit notices which are not on
            // record here.
            let is_ahead = false;
            self.set_comparison(Some(StoredComparison {
                comparison: Comparison::new(store, &self.name, is_ahead),
                era: store.era(),
                question: None,
                unknown_delta,
                unknown_marks,
            }));
        }
        Ok(())
    }

    /// Checks the unchecked pages of the endpoint's marks. Returns the marks that are not in this
    /// host's history and not yet reported as diverged, and stops reporting any that have moved
    /// or that the history now passes through.
    fn check_pages(
        &mut self,
        store: &Store,
        env: &Env,
        announcements: &Announcements,
        copies: &LocalCopies,
    ) -> Result<BTreeMap<StreamId, Mark>> {
        let diverged = &mut self.row.diverged;
        let diverged_before = diverged.len();
        let mut unknown = BTreeMap::new();
        for number in mem::take(&mut self.unchecked_pages) {
            let page = announcements.mark_page(&self.name, env.name(), number);
            let announced = |id: &StreamId| page?.get(id).map(|copy| copy.mark);
            diverged.retain(|id, mark| id.page() != number || announced(id) == Some(*mark));
            for (id, CopyMark { mark, is_broken }) in page.into_iter().flatten() {
                if diverged.contains_key(id)
                    && is_in_history(store, env, copies, *id, mark)? == Some(true)
                {
                    diverged.remove(id);
                }
                let has_room = diverged_before + unknown.len() < MAX_DIVERGED;
                if has_room
                    && !is_broken
                    && !diverged.contains_key(id)
                    && is_in_history(store, env, copies, *id, mark)? == Some(false)
                {
                    unknown.insert(*id, *mark);
                }
            }
        }
        self.is_unsaved |= diverged.len() != diverged_before;
        Ok(unknown)
    }

    /// Accepts that what a finished comparison did not bring back is gone: the numbering of the
    /// endpoint's deltas goes on after a gap, and its copies with unknown marks have diverged.
    fn accept_losses(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        copies: &LocalCopies,
        finished: StoredComparison,
    ) -> Result<()> {
        let offer = finished.unknown_delta.map(|DeltaId { lane, number }| LaneOffer {
            lane,
            floor: number,
            acked: number,
            length: number,
        });
        if let Err(error) = accept_lane_offers(tables, env, out, &self.name, offer.as_slice()) {
            report_refused_input(out, &self.name, error)?;
        }
        for (id, mark) in finished.unknown_marks {
            if is_in_history(tables, env, copies, id, &mark)? == Some(false) {
                self.row.diverged.insert(id, mark);
                let detail = "one of its copies is not part of the history here";
                out.report_refusal(Some(&self.name), "diverged", detail.into());
            }
        }
        Ok(())
    }
}

/// Whether this host has yet to admit the delta `id` of `origin`. A claim about another server's
/// lane (the numbered deltas from one start of an origin) is ignored.
fn lacks_delta(store: &Store, env: &Env, origin: &ServerName, id: DeltaId) -> Result<bool> {
    match lane_mark(store, env, origin, id.lane) {
        Ok(admitted) => Ok(admitted < id.number),
        Err(PeerError::Store(error)) => Err(error),
        Err(_) => Ok(false),
    }
}

/// Whether a follower's mark for a stream hosted here lies on that stream's history. Returns `None`
/// if that is not known, as for a mark in trimmed history.
fn is_in_history(
    store: &Store,
    env: &Env,
    copies: &LocalCopies,
    id: StreamId,
    mark: &Mark,
) -> Result<Option<bool>> {
    if mark.place.index == 0 {
        return Ok(Some(true));
    }
    match copies.find(env.name(), id) {
        Some(copy) if copy.mark == *mark => Ok(Some(true)),
        Some(copy) => store.passes_through(&copy.name.at(env.name()), mark),
        None if copies.is_partial() => Ok(None),
        None => Ok(Some(false)),
    }
}
