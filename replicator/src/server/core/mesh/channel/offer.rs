//! Fills a message for a neighbour, the next server on a relayed path, with signed items of data.
//!
//! Items belong to subjects. A subject is a stream's history, or the envelopes (writes or replies)
//! from one server to another. The subjects take turns. In its turn, a subject sends the first
//! range that some destination lacks and that the neighbour neither holds nor has been sent. A turn
//! has a size budget, so a busy subject cannot starve the others. An empty message takes an item of
//! any size, so a large item cannot block its subject. The exception is a bundle file with a size
//! limit, where only the file's first item may be of any size.
//!
//! `source` reads the items, and may write the open transaction as it does. The caller sends the
//! message after a sync.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;
use tidepost_queues::{Result, Store};
use tidepost_wire::{
    Answer, EnvelopeKind, Item, Pattern, Place, Question, RangeSet, Route, Run, ServerName,
    Subject, decode, limits,
};

use super::coverage::SentRange;
use super::neighbour::Channel;
use crate::api::Exported;
use crate::server::core::base::{Effects, Env};
use crate::server::core::mesh::routing::{Medium, Routing};
use crate::server::core::mesh::source::{ChunkBudget, FetchRequest, ItemChunk, fetch_items};
use crate::server::core::mesh::state::{MeshState, Need};
use crate::server::core::mesh::storage::{ItemKind, RelayRoom};
use crate::server::core::peer::{Peer, PresentPeers, frees_space};

/// The bytes that one subject sends before the next has its turn.
const TURN_BYTES: u64 = 64 << 10;
/// The most bytes of one subject that are in flight to a neighbour for one destination.
const MAX_IN_FLIGHT_BYTES: u64 = 32 << 20;
/// The most turns in one call. Most subjects have nothing to send, so size alone is no bound.
const MAX_TURNS: usize = 4096;

/// The items of one message on a link, or of one part of a bundle.
pub(crate) struct ItemMessage {
    /// The encoded items. There are at most [`limits::BATCH_RUNS`].
    pub(crate) items: Vec<Bytes>,
    /// The deltas in the items, by kind, as an export reports them.
    pub(crate) counts: Exported,
    /// The bytes that are left of the target size.
    room: u64,
    /// The limit for the first item, which may exceed the target size.
    first_item_bytes: u64,
    is_full: bool,
}

impl ItemMessage {
    pub(crate) fn new(target_bytes: u64, first_item_bytes: u64) -> Self {
        Self {
            items: Vec::new(),
            counts: Exported::default(),
            room: target_bytes.min(first_item_bytes),
            first_item_bytes,
            is_full: false,
        }
    }

    /// Whether an item was left out for lack of room.
    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    /// The budget for one subject's turn, when it may have `window_bytes` more in flight.
    fn turn_budget(&self, window_bytes: u64) -> ChunkBudget {
        ChunkBudget {
            next_item_bytes: if self.items.is_empty() { self.first_item_bytes } else { self.room },
            total_bytes: TURN_BYTES.min(self.room).min(window_bytes),
            items: limits::BATCH_RUNS - self.items.len(),
        }
    }

    /// Adds the items of a turn, and returns their size.
    fn append(&mut self, subject: &Subject, items: Vec<Bytes>, deltas: u64) -> u64 {
        let bytes = items.iter().map(|item| item.len() as u64).sum();
        self.room = self.room.saturating_sub(bytes);
        self.items.extend(items);
        assert!(self.items.len() <= limits::BATCH_RUNS, "a message has no more items than allowed");
        match subject {
            Subject::History(..) => self.counts.history += deltas,
            Subject::Envelopes(route) => match route.kind {
                EnvelopeKind::Deltas => self.counts.deltas += deltas,
                EnvelopeKind::Outcomes => self.counts.outcomes += deltas,
                EnvelopeKind::Answer => {}
            },
        }
        bytes
    }
}

/// What a subject's turn may send, before any item is read.
struct TurnPlan {
    subject: Subject,
    /// The needs that may be met through this neighbour, the furthest first.
    needs: Vec<Need>,
    /// Nothing from this place on is sent.
    limit: Place,
}

impl Channel {
    /// Adds items to `message` until it is full or no subject has any, and records them as in
    /// flight. If that takes too many turns, it stops early and asks for another step.
    pub(crate) fn fill(
        &mut self,
        state: &mut MeshState,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peers: &mut PresentPeers,
        message: &mut ItemMessage,
    ) -> Result<()> {
        for _ in 0..MAX_TURNS {
            let Some(subject) = self.next_pending() else { return Ok(()) };
            let plan = self.plan_turn(state, store, env, peers, subject)?;
            let passed = plan.needs.last().map_or(Place::END, |need| need.place);
            self.coverage.forget_confirmed(&plan.subject, passed);
            let covered = self.coverage.covered(&plan.subject);

            let mut has_sent = false;
            for need in &plan.needs {
                let Some(mut chunk) = self.empty_chunk(&plan, &covered, need, message) else {
                    continue;
                };
                let request = FetchRequest { subject: &plan.subject, destination: &need.to };
                fetch_items(state, store, env, out, peers, request, &mut chunk)?;
                has_sent = self.add_chunk(&state.routing, request, chunk, message);
                if has_sent || message.is_full {
                    break;
                }
            }
            // A subject that did not fit keeps its turn, so that a large item is not starved.
            if message.is_full {
                return Ok(());
            }
            if !has_sent {
                self.pending.remove(&plan.subject);
            }
            self.last_turn = Some(plan.subject);
        }
        out.work_again();
        Ok(())
    }

    /// The pending subject after the one that had the last turn, wrapping round at the end.
    fn next_pending(&self) -> Option<Subject> {
        let after = self.last_turn.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let mut later = self.pending.range((after, Bound::Unbounded));
        later.next().or(self.pending.first()).cloned()
    }

    fn plan_turn(
        &self,
        state: &MeshState,
        store: &Store,
        env: &Env,
        peers: &BTreeMap<ServerName, Peer>,
        subject: Subject,
    ) -> Result<TurnPlan> {
        let from = subject.signer();
        let is_ours = from == env.name();
        let stream = state.stream_of(&subject);
        let may_relay =
            stream.is_none_or(|stream| state.routing.may_relay(&self.neighbour, from, stream));

        let mut needs = state.needs(store, peers, &subject)?;
        needs.retain(|Need { to, .. }| {
            // Closing the link to a peer also stops what this server sends it through relays.
            let is_closed = is_ours && peers.get(to).is_none_or(|peer| peer.is_closed());
            (*to == self.neighbour || (may_relay && !self.is_neighbour_full))
                && !is_closed
                && state.routing.is_next_hop(
                    &env.settings,
                    &self.neighbour,
                    self.medium,
                    &subject,
                    to,
                )
        });
        if self.medium == (Medium::Bundle { all: true })
            && let Some(first) = first_available(state, env.name(), peers, &subject)
        {
            for need in &mut needs {
                need.place = first;
            }
        }
        // A host says how much it has of an old series only once a neighbour holds some of it. So
        // such deltas are passed on even if they seem to lie beyond a gap.
        if state.is_orphaned(&subject)
            && let Some(queue) = state.relay_store.get(&subject)
            && let Some((first, _)) = queue.ranges.iter().next()
        {
            for need in &mut needs {
                need.place = need.place.max(first);
            }
        }
        needs.sort_by_key(|need| Reverse(need.place));

        // If the link itself feeds the neighbour this stream, the mesh only fills holes.
        let mut limit = Place::END;
        if let Some(exchange) = peers.get(&self.neighbour).and_then(Peer::exchange)
            && let Some(copy) = state.copies.get(&subject)
            && is_ours
            && self.medium.is_link()
            && Pattern::any_matches(exchange.follow(), &copy.name)
        {
            let copied = self.holding(&subject).map(|holding| holding.copied).unwrap_or_default();
            // The link may leave out the delete of a stream that the neighbour never had.
            let is_left_out = copy.is_deleted
                && copied == Place::default()
                && !exchange.is_sure_to_send_delete(
                    store.position_through(&copy.name.at(from), copy.mark.place)?,
                );
            if !is_left_out {
                limit = copied;
            }
        }
        Ok(TurnPlan { subject, needs, limit })
    }

    /// A chunk for the first uncovered range after `need`, or `None` if nothing may be sent for it.
    fn empty_chunk(
        &self,
        plan: &TurnPlan,
        covered: &RangeSet,
        need: &Need,
        message: &ItemMessage,
    ) -> Option<ItemChunk> {
        let place = covered.contiguous_end(need.place);
        let in_flight = self.coverage.bytes_in_flight(&plan.subject, need.place);
        let window = self.window_bytes(&plan.subject, &need.to);
        // With nothing in flight, one item is offered even to a neighbour that has no room.
        if place >= plan.limit || (in_flight > 0 && in_flight >= window) {
            return None;
        }
        let until = covered.next_after(place).map_or(plan.limit, |next| next.min(plan.limit));
        Some(ItemChunk::new(place, until, message.turn_budget(window.saturating_sub(in_flight))))
    }

    /// The most bytes of `subject` that may be in flight for `destination`. A neighbour that would
    /// have to relay them is sent no more than it has room for.
    fn window_bytes(&self, subject: &Subject, destination: &ServerName) -> u64 {
        match &self.their_summary {
            _ if !self.medium.is_link() => u64::MAX,
            Some(summary) if *destination != self.neighbour => RelayRoom::reported_in(summary)
                .for_kind(ItemKind::of(subject))
                .min(MAX_IN_FLIGHT_BYTES),
            _ => MAX_IN_FLIGHT_BYTES,
        }
    }

    /// Moves a fetched chunk into `message` and records it as in flight. Returns `false` if the
    /// chunk is empty, or the neighbour may not see it or has no room for it.
    fn add_chunk(
        &mut self,
        routing: &Routing,
        request: FetchRequest<'_>,
        chunk: ItemChunk,
        message: &mut ItemMessage,
    ) -> bool {
        let FetchRequest { subject, destination } = request;
        message.counts.met_damage |= chunk.met_damage;
        if chunk.items.is_empty() {
            message.is_full = chunk.is_over_budget;
            return false;
        }
        if self.is_neighbour_full && !chunk.items.iter().any(frees_space) {
            return false;
        }
        if let Subject::Envelopes(route) = subject
            && route.kind == EnvelopeKind::Answer
            && *destination != self.neighbour
            && !chunk
                .items
                .iter()
                .all(|item| may_relay_answer(routing, &self.neighbour, route, item))
        {
            return false;
        }
        let bytes = message.append(subject, chunk.items, chunk.deltas);
        let sent =
            SentRange { from: chunk.start, to: chunk.end, bytes, message: self.messages.end() + 1 };
        self.coverage.record_sent(subject, sent);
        true
    }
}

/// Where a subject starts on this server, for a bundle that ignores what its destination is known
/// to have. It is `None` if the destination's own need is the only sensible start.
fn first_available(
    state: &MeshState,
    me: &ServerName,
    peers: &BTreeMap<ServerName, Peer>,
    subject: &Subject,
) -> Option<Place> {
    if subject.signer() != me {
        let (from, _) = state.holdings.get(subject)?.ranges.iter().next()?;
        return Some(from);
    }
    match subject {
        Subject::History(..) => Some(Place::default()),
        Subject::Envelopes(route) if route.kind == EnvelopeKind::Deltas => {
            Some(Place::after(peers.get(&route.to)?.queues.outbox.cursors().settled.deltas))
        }
        Subject::Envelopes(_) => None,
    }
}

/// Whether `relay` may be sent an answer on `route`. History in an answer is still history, so the
/// relay needs the grant of the host that the question names, for every stream in it.
fn may_relay_answer(routing: &Routing, relay: &ServerName, route: &Route, item: &Bytes) -> bool {
    let asker = routing.announcements.pair_status(&route.to, &route.from);
    let host = match asker.and_then(|status| status.question.as_ref()) {
        Some((_, Question::Runs { host, .. })) => host,
        _ => &route.to,
    };
    let Ok(Item::Envelope(envelope)) = decode(item) else { return false };
    let Ok(Answer::Runs(streams)) = decode(&envelope.body) else { return true };
    let mut runs = streams.iter().flat_map(|stream| &stream.runs);
    runs.all(|noticed| {
        Run::from_bytes(&noticed.applied.run)
            .is_ok_and(|run| routing.may_relay(relay, host, &run.stream))
    })
}

#[cfg(test)]
mod tests {
    use tidepost_wire::StreamId;

    use super::*;

    #[test]
    fn only_an_empty_message_takes_an_item_above_its_target() {
        let mut message = ItemMessage::new(1000, u64::MAX);
        assert_eq!(message.turn_budget(u64::MAX).next_item_bytes, u64::MAX);

        let subject = Subject::History("hq".parse().unwrap(), StreamId::FIRST);
        message.append(&subject, vec![Bytes::from(vec![0; 400])], 3);
        let budget = message.turn_budget(u64::MAX);
        assert_eq!(budget.next_item_bytes, 600);
        assert_eq!(budget.items, limits::BATCH_RUNS - 1);
        assert_eq!(message.counts.history, 3);
    }

    #[test]
    fn a_turn_is_limited_by_its_share_and_by_the_window() {
        let message = ItemMessage::new(1 << 20, u64::MAX);
        assert_eq!(message.turn_budget(u64::MAX).total_bytes, TURN_BYTES);
        assert_eq!(message.turn_budget(500).total_bytes, 500);
    }
}
