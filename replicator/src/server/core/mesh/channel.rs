//! The traffic with one neighbour: what it has been told, what it has said that it holds, and what is on its way.
//!
//! Tidings are control traffic, so that a full relay still learns what it may drop. One frame of them is on its way
//! at a time. An item is sent again only if the neighbour has taken account of it and still does not hold it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::Result;
use tidepost_wire::{Body, Gossip, Holding, Place, RangeSet, Serial, ServerName, Subject, Summary, Topic, limits};

use super::Here;
use super::board::Heading;
use super::copies::STREAMS;
use super::stock::{MeshState, News};
use crate::api::{Event, LinkSettings};
use crate::server::core::base::{ConnectionId, Effects, Env};
use crate::server::core::link::Retry;

/// A frame of tidings takes no more once it holds this much.
const GOSSIP_BYTES: usize = 64 << 10;
/// The subjects of which a neighbour's holdings are remembered.
const TOLD: usize = 2 * STREAMS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Medium {
    Link(ConnectionId),
    /// With `all`, nothing is taken as known of the neighbour or of any destination.
    Bundle {
        all: bool,
    },
}

/// Items of one subject that were sent in one message.
pub(super) struct Flight {
    from: Place,
    to: Place,
    bytes: u64,
    message: u64,
}

impl Flight {
    pub(super) fn new(from: Place, to: Place, bytes: u64) -> Self {
        Self { from, to, bytes, message: 0 }
    }
}

pub(super) struct Channel {
    pub(super) peer: ServerName,
    pub(super) medium: Medium,
    /// The newest bulletins that it is known to have, and those that it may lack.
    has: BTreeMap<Heading, Serial>,
    unsent: BTreeSet<Heading>,
    /// Its holdings, and those of ours that it may not know.
    pub(super) told: BTreeMap<Subject, Holding>,
    untold: BTreeSet<Subject>,
    /// Those of which it was last told that we hold something. It is told when that ends, whatever else has changed.
    claimed: BTreeSet<Subject>,
    /// The subjects of which there may be something to send.
    pub(super) pending: BTreeSet<Subject>,
    pub(super) last_turn: Option<Subject>,
    flights: BTreeMap<Subject, Vec<Flight>>,
    /// Messages of items.
    sent: u64,
    taken: u64,
    /// The last summary from it, and to it.
    pub(super) theirs: Option<Summary>,
    ours: Option<Summary>,
    /// Our frames of tidings that have been sent and that have been heard, and its frames.
    frames: [u64; 3],
    /// Our frames through the last that had more than beats.
    news_frames: u64,
    /// Set while it has declined something.
    retry: Retry,
}

impl Channel {
    pub(super) fn new(stock: &MeshState, peer: &ServerName, settings: &LinkSettings, medium: Medium) -> Self {
        let (has, unsent, told, untold, pending, last_turn, flights, sent, taken, theirs, ours, frames) =
            Default::default();
        let (peer, retry) =
            (peer.clone(), Retry::new(settings.stall_after, settings.retry_max.min(settings.redial_max * 20)));
        let mut channel = Self {
            peer,
            medium,
            has,
            unsent,
            told,
            untold,
            claimed: BTreeSet::new(),
            pending,
            last_turn,
            flights,
            sent,
            taken,
            theirs,
            ours,
            frames,
            news_frames: 0,
            retry,
        };
        channel.reconsider_all(stock);
        channel
    }

    fn reconsider_all(&mut self, stock: &MeshState) {
        self.unsent.extend(stock.board.headings().cloned());
        self.untold.extend(stock.holdings.keys().chain(&self.claimed).cloned());
        self.pending.extend(stock.subjects());
    }

    pub(super) fn learn(&mut self, stock: &MeshState, news: &News) {
        if news.is_rethought {
            self.reconsider_all(stock);
        }
        self.unsent.extend(news.announcements.iter().cloned());
        self.untold.extend(news.holdings.iter().cloned());
        self.pending.extend(news.subjects.iter().cloned());
    }

    /// Makes a bundle hold the newest thing that its addressee has signed, in case that has lost its count.
    pub(super) fn echo(&mut self, env: &Env, stock: &MeshState) {
        let own = stock.board.headings().filter(|(topic, author)| *author == self.peer && *topic != Topic::Heartbeat);
        let newest =
            own.max_by_key(|heading| stock.board.announcement(env, heading).map(|announcement| announcement.serial));
        self.has.extend(newest.map(|heading| (heading.clone(), Serial::default())));
    }

    /// Counts the frame, if it is not a repeat.
    pub(super) fn is_next(&mut self, number: u64) -> bool {
        let is_next = number == self.frames[2];
        self.frames[2] += u64::from(is_next);
        is_next
    }

    pub(super) fn was_heard(&mut self, number: u64) {
        self.frames[1] += u64::from(number == self.frames[1] && number < self.frames[0]);
    }

    pub(super) fn hear(&mut self, here: &mut Here<'_>, stock: &mut MeshState, gossip: Gossip) -> Result<()> {
        for (announcement, age_ms) in gossip.announcements {
            let serial = announcement.serial;
            if let Some(heading) = stock.take_announcement(here, &self.peer, announcement, age_ms)? {
                let has = self.has.entry(heading.clone()).or_default();
                *has = serial.max(*has);
                self.unsent.insert(heading);
            }
        }
        for (subject, holding) in gossip.holdings {
            stock.note_holding(here, &self.peer, &subject, &holding)?;
            self.hold(subject, holding);
        }
        let Some(new) = gossip.summary else { return Ok(()) };
        let old = self.theirs.replace(new.clone()).unwrap_or_else(|| new.clone());
        if new.rethought != old.rethought {
            self.has.retain(|(_, author), _| *author == self.peer);
            self.reconsider_all(stock);
        }
        if (new.rethought, new.freed) != (old.rethought, old.freed) {
            self.forget_declined();
            self.retry.reset();
        }
        if new.room > old.room || new.room[1] > old.room[1] {
            self.pending.extend(self.flights.keys().cloned());
        }
        Ok(())
    }

    /// Takes its word for what it holds.
    pub(super) fn hold(&mut self, subject: Subject, holding: Holding) {
        if holding == Holding::default() {
            self.told.remove(&subject);
        } else if self.told.len() < TOLD || self.told.contains_key(&subject) {
            self.told.insert(subject.clone(), Holding { ranges: holding.ranges.capped(), ..holding });
        }
        self.land(&subject, Place::default());
        if self.pending.len() < 2 * TOLD {
            self.pending.insert(subject);
        }
    }

    /// A message of its items has been dealt with. None of them is sent back to it.
    pub(super) fn took(&mut self, shown: Vec<(Subject, Place, Place)>) {
        self.taken += 1;
        for (subject, from, to) in
            shown.into_iter().filter(|(subject, ..)| *subject.signer() != self.peer).collect::<Vec<_>>()
        {
            let mut holding = self.told.get(&subject).cloned().unwrap_or_default();
            holding.ranges.add(from, to);
            self.hold(subject, holding);
        }
    }

    /// What it holds of a subject, or has been sent.
    pub(super) fn covered(&self, subject: &Subject) -> RangeSet {
        let told = self.told.get(subject).into_iter().flat_map(|holding| holding.ranges.iter());
        let flying = self.flights.get(subject).into_iter().flatten().map(|flight| (flight.from, flight.to));
        told.chain(flying).collect::<Vec<_>>().into()
    }

    /// Of what lies beyond a destination's place.
    pub(super) fn unconfirmed_bytes(&self, subject: &Subject, place: Place) -> u64 {
        self.flights
            .get(subject)
            .into_iter()
            .flatten()
            .filter(|flight| flight.to > place)
            .map(|flight| flight.bytes)
            .sum()
    }

    pub(super) fn fly(&mut self, subject: &Subject, flight: Flight) {
        let (flights, message) = (self.flights.entry(subject.clone()).or_default(), self.sent + 1);
        match flights.last_mut().filter(|last| last.message == message && last.to == flight.from) {
            Some(last) => (last.to, last.bytes) = (flight.to, last.bytes + flight.bytes),
            None => flights.push(Flight { message, ..flight }),
        }
    }

    /// Forgets the flights that it holds, and those that no destination beyond `least` needs.
    pub(super) fn land(&mut self, subject: &Subject, least: Place) {
        let (Some(flights), told) = (self.flights.get_mut(subject), self.told.get(subject)) else { return };
        let reach = |from: Place| told.map_or(from, |holding| holding.ranges.reach(from));
        flights.retain(|flight| reach(flight.from.max(least)) < flight.to);
        if flights.is_empty() {
            self.flights.remove(subject);
        }
    }

    pub(super) fn count_message(&mut self) {
        self.sent += 1;
    }

    fn accounted_for(&self) -> u64 {
        self.theirs.as_ref().map_or(0, |theirs| theirs.taken)
    }

    fn forget_declined(&mut self) {
        let accounted_for = self.accounted_for();
        self.pending.extend(self.flights.keys().cloned());
        self.flights.retain(|_, flights| {
            flights.retain(|flight| flight.message > accounted_for);
            !flights.is_empty()
        });
    }

    /// Offers again what it has declined, after waits that double.
    pub(super) fn retry_if_due(&mut self, env: &Env, out: &mut Effects, stock: &MeshState) {
        let accounted_for = self.accounted_for();
        let has_declined = self.flights.values().any(|flights| flights[0].message <= accounted_for);
        if self.retry.is_due(env.elapsed()) && has_declined {
            out.report(Event::Retransmitted { peer: self.peer.clone() });
            self.forget_declined();
            self.retry.clear();
        } else if has_declined && self.retry.due().is_none() {
            self.retry.wait(env.elapsed(), &env.random);
        } else if !has_declined
            && (self.retry.due().is_some()
                || (self.flights.is_empty() && self.pending.is_empty() && stock.is_settled()))
        {
            self.retry.reset();
        }
    }

    pub(super) fn due(&self) -> Option<Duration> {
        self.retry.due()
    }

    /// Items wait until each side has told the other all that it knew, and while our cards or terms are untold.
    pub(super) fn may_send(&self, stock: &MeshState) -> bool {
        let is_untold = self.unsent.iter().any(|(topic, _)| matches!(topic, Topic::RouteCard | Topic::PairSettings(_)));
        self.theirs.is_some() && self.ours.is_some() && !self.pending.is_empty() && !is_untold && !stock.must_rethink
    }

    pub(super) fn hops_to(&self, end: &ServerName) -> Option<u8> {
        self.theirs.as_ref()?.near.iter().find(|(name, _)| name == end).map(|(_, hops)| *hops)
    }

    /// Whether each side has sent all that it can, and the other has that. Beats do not count.
    pub(super) fn is_quiet(&self) -> bool {
        let has_all = self.theirs.as_ref().is_some_and(|theirs| theirs.sent == Some(self.taken));
        let has_sent_all = self.ours.as_ref().is_some_and(|ours| ours.sent == Some(self.sent));
        has_all && has_sent_all && self.frames[1] >= self.news_frames && !self.has_gossip()
    }

    pub(super) fn has_gossip(&self) -> bool {
        !self.unsent.is_empty() || !self.untold.is_empty()
    }

    /// Bulletins go first, since they are why a holding shrinks.
    pub(super) fn gossip(&mut self, env: &Env, stock: &MeshState) -> Gossip {
        let (mut gossip, mut bytes) = (Gossip::default(), 0);
        while bytes < GOSSIP_BYTES
            && let Some(heading) = self.unsent.pop_first()
        {
            let has = self.has.get(&heading).copied();
            // An author is given its own only when it has shown an older one.
            let is_wanted =
                if heading.1 == self.peer { has.is_some() } else { stock.may_know(env, &self.peer, &heading) };
            let is_timely = heading.0 != Topic::Heartbeat || matches!(self.medium, Medium::Link(_));
            if let Some(announcement) = stock
                .board
                .announcement(env, &heading)
                .filter(|announcement| is_wanted && is_timely && has < Some(announcement.serial))
            {
                let age = stock.beats.age(env, &heading.1).filter(|_| heading.0 == Topic::Heartbeat);
                bytes += announcement.encoded.len() + 128;
                gossip
                    .announcements
                    .push((announcement.clone(), age.map(|age| age.as_millis().try_into().unwrap_or(u64::MAX))));
                self.has.insert(heading, announcement.serial);
            }
        }
        while bytes < GOSSIP_BYTES
            && gossip.holdings.len() < limits::GOSSIP_ENTRIES
            && let Some(subject) = self.untold.pop_first()
        {
            let (may_hear, holding) = (self.may_hear_of(stock, &subject), stock.holdings.get(&subject));
            let holding = holding.filter(|_| may_hear).cloned();
            let was_claimed =
                if holding.is_some() { !self.claimed.insert(subject.clone()) } else { self.claimed.remove(&subject) };
            if may_hear || was_claimed {
                let holding = holding.unwrap_or_default();
                bytes += holding.weight();
                gossip.holdings.push((subject, holding));
            }
        }
        gossip
    }

    fn may_hear_of(&self, stock: &MeshState, subject: &Subject) -> bool {
        match subject {
            Subject::Envelopes(route) => stock.pairs.is_member(&self.peer, &route.from, &route.to),
            Subject::History(host, _) => {
                let may_have = |stream| *host == self.peer || stock.may_relay(&self.peer, host, stream);
                stock.pairs.are_fellows(host, &self.peer) && stock.stream_of(subject).is_none_or(may_have)
            }
        }
    }

    /// The next frame, if the last has been heard and there is something to say. `hops` is to the ends that we carry for.
    pub(super) fn next_gossip(
        &mut self,
        env: &Env,
        stock: &MeshState,
        hops: &BTreeMap<ServerName, u8>,
    ) -> Option<(u64, Gossip)> {
        if self.frames[0] > self.frames[1] {
            return None;
        }
        let mut gossip = self.gossip(env, stock);
        let has_news = !gossip.holdings.is_empty()
            || gossip.announcements.iter().any(|(each, _)| !matches!(each.body(), Ok(Body::Heartbeat(_))));
        if !self.has_gossip() && stock.stale.is_empty() {
            let near = hops.iter().filter(|(end, _)| **end != self.peer && stock.pairs.are_fellows(end, &self.peer));
            let summary = Summary {
                taken: self.taken,
                sent: (self.theirs.is_some()
                    && self.pending.is_empty()
                    && self.flights.values().flatten().all(|flight| flight.message <= self.accounted_for()))
                .then_some(self.sent),
                room: stock.relay_store.room(env),
                rethought: stock.rethought,
                freed: stock.relay_store.freed,
                near: near.map(|(end, hops)| (end.clone(), *hops)).take(limits::GOSSIP_ENTRIES).collect(),
            };
            // A change of room alone is no news.
            let is_news =
                self.ours.as_ref().is_none_or(|ours| Summary { room: summary.room, ..ours.clone() } != summary);
            if is_news || gossip != Gossip::default() {
                (self.ours, gossip.summary) = (Some(summary.clone()), Some(summary));
            }
        }
        (gossip != Gossip::default()).then(|| {
            self.frames[0] += 1;
            self.news_frames = if has_news { self.frames[0] } else { self.news_frames };
            (self.frames[1], gossip)
        })
    }
}
