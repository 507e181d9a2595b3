//! Choosing what a neighbour is sent: each subject in turn, within a budget, and always at least one item.

use std::ops::Bound;

use bytes::Bytes;
use tidepost_queues::Result;
use tidepost_wire::{Answer, EnvelopeKind, Item, Pattern, Place, Run, ServerName, Subject, decode, limits};

use super::Here;
use super::channel::{Channel, Flight, Medium};
use super::needs::Need;
use super::relay_store::kind;
use super::stock::MeshState;
use crate::api::Exported;

/// What one subject sends before the next has its turn.
const TURN_BYTES: u64 = 64 << 10;
/// What one subject may have sent to a neighbour for one destination, and not yet have seen in its holdings.
const UNCONFIRMED_BYTES: u64 = 32 << 20;
/// An item's waybill and proofs take no more than this.
const ITEM_OVERHEAD: u64 = 1536;
/// Turns in one step, since most subjects have nothing to send.
const TURNS: usize = 4096;

/// The items of one message, or of one part of a bundle.
pub(super) struct Load {
    pub(super) items: Vec<Bytes>,
    pub(super) counts: Exported,
    room: u64,
    /// The first item may be larger than the room, up to this.
    largest: u64,
    is_full: bool,
}

impl Load {
    pub(super) fn new(room: u64, largest: u64) -> Self {
        Self { items: Vec::new(), counts: Exported::default(), room: room.min(largest), largest, is_full: false }
    }

    /// Whether something was left out for want of room.
    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }
}

/// One subject's turn in a load.
pub(super) struct Portion {
    /// The destination that it is for.
    pub(super) to: ServerName,
    /// The earliest place from which its items bring a copy on.
    from: Place,
    /// How far its items reach, and where it stops since the neighbour has what follows.
    pub(super) place: Place,
    pub(super) until: Place,
    pub(super) items: Vec<Bytes>,
    deltas: u64,
    /// The room for the next item, for all that follow it, and their number.
    next_bytes: u64,
    left_bytes: u64,
    left_items: usize,
    /// Where the items that it has agreed to take end, if they have not been pushed yet.
    promised: Place,
    is_short: bool,
    /// Whether its next item is damaged, so that it cannot go on.
    pub(super) met_damage: bool,
}

impl Portion {
    /// For one item of any size.
    pub(super) fn of_one(to: &ServerName, place: Place) -> Self {
        let (to, until, items, promised) = (to.clone(), Place::END, Vec::new(), place);
        Self {
            to,
            from: place,
            place,
            until,
            items,
            deltas: 0,
            next_bytes: u64::MAX,
            left_bytes: 0,
            left_items: 1,
            promised,
            is_short: false,
            met_damage: false,
        }
    }

    /// Whether an item with a payload of this length is wanted next. If so, it must be pushed.
    pub(super) fn takes(&mut self, bytes: u64) -> bool {
        if self.place.max(self.promised) >= self.until {
            return false;
        }
        self.is_short = self.left_items == 0 || bytes + ITEM_OVERHEAD > self.next_bytes;
        if !self.is_short {
            self.left_bytes = self.left_bytes.saturating_sub(bytes + ITEM_OVERHEAD / 4);
            (self.next_bytes, self.left_items) = (self.left_bytes, self.left_items - 1);
        }
        !self.is_short
    }

    /// The same for one that ends at `end`, and is pushed later.
    pub(super) fn takes_through(&mut self, end: Place, bytes: u64) -> bool {
        let is_taken = self.takes(bytes);
        self.promised = if is_taken { end } else { self.promised };
        is_taken
    }

    pub(super) fn push(&mut self, item: Bytes, (from, to): (Place, Place), deltas: u64) {
        (self.from, self.place, self.deltas) = (self.from.min(from), to, self.deltas + deltas);
        self.items.push(item);
    }
}

impl Channel {
    pub(super) fn fill(&mut self, here: &mut Here<'_>, stock: &mut MeshState, load: &mut Load) -> Result<()> {
        for _ in 0..TURNS {
            let later = self
                .pending
                .range((self.last_turn.as_ref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
            let Some(subject) = later.chain(&self.pending).next().cloned() else { return Ok(()) };
            let has_sent = self.offer(here, stock, &subject, load)?;
            // One that did not fit goes first in the next load, so that a large item is not passed over for ever.
            if load.is_full {
                return Ok(());
            } else if !has_sent {
                self.pending.remove(&subject);
            }
            self.last_turn = Some(subject);
        }
        here.out.work_again();
        Ok(())
    }

    /// The needs that may be met through this neighbour, the furthest first.
    fn needs(&self, here: &Here<'_>, stock: &MeshState, subject: &Subject) -> Result<Vec<Need>> {
        let (from, mut needs) = (subject.signer(), stock.needs(here, subject)?);
        let is_reply = matches!(subject, Subject::Envelopes(route) if route.kind != EnvelopeKind::Deltas);
        let is_granted = stock.stream_of(subject).is_none_or(|stream| stock.may_relay(&self.peer, from, stream));
        let is_held = |to| from == here.env.name() && here.peers.get(to).is_none_or(|peer| peer.is_closed());
        let is_passed = |to| stock.passes_to(here.env, (&self.peer, self.medium), (from, to), is_reply);
        let verdicts: Vec<_> = needs
            .iter()
            .map(|Need { to, .. }| (is_granted || *to == self.peer) && !is_held(to) && is_passed(to))
            .collect();
        let mut verdicts = verdicts.into_iter();
        needs.retain(|_| verdicts.next() == Some(true));
        if self.medium == (Medium::Bundle { all: true }) {
            needs.iter_mut().for_each(|need| need.place = stock.first_held(here, subject).unwrap_or(need.place));
        }
        needs.sort_by_key(|need| std::cmp::Reverse(need.place));
        Ok(needs)
    }

    /// A follower that is fed over this link is sent only what its copy lacks before its end.
    fn limit(&self, here: &Here<'_>, stock: &MeshState, subject: &Subject) -> Place {
        let link = here
            .peers
            .get(&self.peer)
            .and_then(|peer| peer.exchange())
            .filter(|_| matches!(self.medium, Medium::Link(_)));
        match (link, stock.stream_of(subject)) {
            (Some(link), Some(stream))
                if subject.signer() == here.env.name() && Pattern::any_matches(link.follow(), stream) =>
            {
                self.told.get(subject).map(|holding| holding.copied).unwrap_or_default()
            }
            _ => Place::END,
        }
    }

    /// Gives one subject its turn, and tells whether it sent anything.
    fn offer(
        &mut self,
        here: &mut Here<'_>,
        stock: &mut MeshState,
        subject: &Subject,
        load: &mut Load,
    ) -> Result<bool> {
        let (needs, limit) = (self.needs(here, stock, subject)?, self.limit(here, stock, subject));
        self.land(subject, needs.last().map_or(Place::END, |need| need.place));
        let covered = self.covered(subject);
        for Need { to, place: needed } in needs {
            let (place, unconfirmed) = (covered.reach(needed), self.unconfirmed_bytes(subject, needed));
            let budget = match (self.medium, &self.theirs) {
                (Medium::Link(_), Some(theirs)) if to != self.peer => theirs.room[kind(subject)].min(UNCONFIRMED_BYTES),
                (Medium::Link(_), _) => UNCONFIRMED_BYTES,
                (Medium::Bundle { .. }, _) => u64::MAX,
            };
            if place >= limit || (unconfirmed > 0 && unconfirmed >= budget) {
                continue;
            }
            let mut portion = Portion {
                until: covered.next_after(place).unwrap_or(limit).min(limit),
                next_bytes: if load.items.is_empty() { load.largest } else { load.room },
                left_bytes: TURN_BYTES.min(load.room).min(budget.saturating_sub(unconfirmed)),
                left_items: limits::BATCH_RUNS - load.items.len(),
                ..Portion::of_one(&to, place)
            };
            stock.fetch(here, subject, &mut portion)?;
            load.counts.met_damage |= portion.met_damage;
            if portion.items.is_empty() {
                load.is_full = portion.is_short;
                if load.is_full { break } else { continue }
            } else if to != self.peer
                && !portion.items.iter().all(|item| may_see_answer(stock, &self.peer, subject, item))
            {
                continue;
            }
            let bytes = portion.items.iter().map(|item| item.len() as u64).sum();
            self.fly(subject, Flight::new(portion.from, portion.place, bytes));
            load.room = load.room.saturating_sub(bytes);
            load.items.append(&mut portion.items);
            match subject {
                Subject::History(..) => load.counts.history += portion.deltas,
                Subject::Envelopes(route) if route.kind == EnvelopeKind::Deltas => load.counts.deltas += portion.deltas,
                Subject::Envelopes(route) if route.kind == EnvelopeKind::Outcomes => {
                    load.counts.outcomes += portion.deltas
                }
                Subject::Envelopes(_) => {}
            }
            return Ok(true);
        }
        Ok(false)
    }
}

impl MeshState {
    /// Where a subject starts here, for a bundle that ignores what its destination is known to have.
    fn first_held(&self, here: &Here<'_>, subject: &Subject) -> Option<Place> {
        match subject {
            _ if subject.signer() != here.env.name() => {
                self.holdings.get(subject)?.ranges.iter().next().map(|(from, _)| from)
            }
            Subject::History(..) => Some(Place::default()),
            Subject::Envelopes(route) if route.kind == EnvelopeKind::Deltas => {
                Some(Place::after(here.peers.get(&route.to)?.queues.outbox.cursors().settled.deltas))
            }
            Subject::Envelopes(_) => None,
        }
    }
}

/// History on its way back to a host that has lost it is still history, which a relay is sent only by that host's grant.
fn may_see_answer(stock: &MeshState, relay: &ServerName, subject: &Subject, item: &Bytes) -> bool {
    let Subject::Envelopes(route @ tidepost_wire::Route { kind: EnvelopeKind::Answer, .. }) = subject else {
        return true;
    };
    let Ok(Item::Envelope(envelope)) = decode(item) else { return false };
    let Ok(Answer::Runs(streams)) = decode(&envelope.body) else { return true };
    let mut runs = streams.iter().flat_map(|stream| &stream.runs).map(|run| Run::from_bytes(&run.applied.run));
    runs.all(|run| run.is_ok_and(|run| stock.may_relay(relay, &route.to, &run.stream)))
}
