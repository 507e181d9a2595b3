//! [`Channel`], the state of the relayed traffic with one neighbour: a server that is reached
//! directly, by a connection or a bundle file.
//!
//! A channel lasts for one connection or one exported bundle, and decides when to resend. It counts
//! two things in each direction: messages of items, which are the data, and frames of gossip.
//! Gossip is signed announcements of routes and progress, and holdings, which are the ranges of
//! items that a server has. A side that has no more gossip adds a summary, which acks the messages.
//!
//! One frame of gossip is in flight at a time, outside flow control, so that a full relay still
//! learns what it may drop. An item is resent only if the neighbour has declined it: it has acked
//! the message and still does not hold the item. The methods in this file change only the channel,
//! and the caller does the sending.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::{
    Announcement, AnnouncementBody, Frame, Gossip, GossipSummary, Holding, Place, Room, Serial,
    ServerName, Subject, limits,
};

use super::coverage::{Coverage, MAX_HOLDINGS};
use super::gossip_queue::GossipQueue;
use crate::api::{Event, LinkSettings};
use crate::server::core::base::{Effects, Env};
use crate::server::core::link::{RetryTimer, SendProgress};
use crate::server::core::mesh::routing::{AnnouncementKey, Announcements, Medium};
use crate::server::core::mesh::state::{ChannelUpdates, MeshState};
use crate::server::core::mesh::storage::RelayRoom;

/// The most subjects that a neighbour's holdings can make pending, which bounds memory.
const MAX_PENDING: usize = 2 * MAX_HOLDINGS;
/// The wait before a declined item is resent grows to no more than this many `link.redial_max`.
const RETRY_MAX_REDIALS: u32 = 20;

/// A range of a subject that a neighbour has sent here, and therefore has.
pub(crate) struct ReceivedRange {
    pub(crate) subject: Subject,
    pub(crate) from: Place,
    pub(crate) to: Place,
}

/// What is remembered of a frame of gossip until its ack.
struct SentGossip {
    /// Whether the frame had a holding, or an announcement other than a heartbeat.
    has_changes: bool,
}

/// The mesh's traffic with one neighbour.
pub(crate) struct Channel {
    pub(super) neighbour: ServerName,
    pub(super) medium: Medium,
    pub(super) coverage: Coverage,
    /// The subjects (ordered sequences of items, such as a stream's history) of which there may be
    /// something to send.
    pub(super) pending: BTreeSet<Subject>,
    /// The subject that had the last turn. The next turn goes to the pending subject after it.
    pub(super) last_turn: Option<Subject>,
    /// Our messages of items. The neighbour's summary acks those that its holdings account for.
    pub(super) messages: SendProgress<()>,
    /// The neighbour's messages of items that have been processed here.
    messages_received: u64,
    gossip_queue: GossipQueue,
    /// Our frames of gossip, of which at most one is in flight.
    gossip_frames: SendProgress<SentGossip>,
    /// The neighbour's frames of gossip that have been taken, and so the number of its next.
    gossip_received: u64,
    /// The neighbour's last summary. A side sends one when it has no other gossip left to send.
    pub(super) their_summary: Option<GossipSummary>,
    /// The last summary that was sent to the neighbour.
    our_summary: Option<GossipSummary>,
    /// The timer for resending. It is set while the neighbour has declined something.
    retry: RetryTimer,
    /// Whether the neighbour's disk is full, so that it takes only items that free space there.
    pub(super) is_neighbour_full: bool,
}

impl Channel {
    /// A channel to a neighbour of which nothing is known yet.
    pub(crate) fn new(
        state: &MeshState,
        neighbour: &ServerName,
        settings: &LinkSettings,
        medium: Medium,
    ) -> Self {
        let longest_wait = settings.retry_max.min(settings.redial_max * RETRY_MAX_REDIALS);
        let mut channel = Self {
            neighbour: neighbour.clone(),
            medium,
            coverage: Coverage::default(),
            pending: BTreeSet::new(),
            last_turn: None,
            messages: SendProgress::default(),
            messages_received: 0,
            gossip_queue: GossipQueue::default(),
            gossip_frames: SendProgress::default(),
            gossip_received: 0,
            their_summary: None,
            our_summary: None,
            retry: RetryTimer::new(settings.stall_after, longest_wait),
            is_neighbour_full: false,
        };
        channel.queue_everything(state);
        channel
    }

    fn queue_everything(&mut self, state: &MeshState) {
        self.gossip_queue.push_all(state);
        self.pending.extend(state.subjects());
    }

    /// Queues whatever `updates` may give this channel to send.
    pub(crate) fn queue_updates(&mut self, state: &MeshState, updates: &ChannelUpdates) {
        if updates.has_new_routes {
            self.queue_everything(state);
        }
        self.gossip_queue.push_updates(updates);
        self.pending.extend(updates.subjects.iter().cloned());
    }

    /// Makes a bundle include the newest announcement that its addressee has signed. An addressee
    /// that has lost its data learns from it which serials it has already used.
    pub(crate) fn echo_newest_announcement(&mut self, env: &Env, announcements: &Announcements) {
        self.gossip_queue.echo_newest(env, announcements, &self.neighbour);
    }

    pub(crate) fn medium(&self) -> Medium {
        self.medium
    }

    /// What the neighbour says that it has of `subject`.
    pub(crate) fn holding(&self, subject: &Subject) -> Option<&Holding> {
        self.coverage.holding(subject)
    }

    /// The number of links from the neighbour to `endpoint`, if it reports a path that is up.
    pub(crate) fn hops_to(&self, endpoint: &ServerName) -> Option<u8> {
        let near = &self.their_summary.as_ref()?.hops;
        near.iter().find(|(name, _)| name == endpoint).map(|(_, hops)| *hops)
    }

    pub(crate) fn has_gossip(&self) -> bool {
        !self.gossip_queue.is_empty()
    }

    /// Whether some subject may have items to send.
    pub(crate) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether each side has sent all that it can, and the other has it. Heartbeats do not count.
    pub(crate) fn is_quiet(&self) -> bool {
        let has_received_all = self
            .their_summary
            .as_ref()
            .is_some_and(|theirs| theirs.messages_sent == Some(self.messages_received));
        let has_sent_all = self
            .our_summary
            .as_ref()
            .is_some_and(|ours| ours.messages_sent == Some(self.messages.end()));
        let has_changes_in_flight = self.gossip_frames.items().any(|frame| frame.has_changes);
        has_received_all && has_sent_all && !has_changes_in_flight && !self.has_gossip()
    }

    /// When declined items are next resent.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.retry.due()
    }
}

/// What the neighbour sends. None of it is trusted, and none of it can cause an error.
impl Channel {
    /// Counts a frame of gossip if it is the next, and returns whether it is.
    pub(crate) fn accept_gossip_frame(&mut self, number: u64) -> bool {
        let is_next = number == self.gossip_received;
        if is_next {
            self.gossip_received += 1;
        }
        is_next
    }

    /// Takes the ack of our frame of gossip with this number. Any other number is ignored.
    pub(crate) fn take_gossip_ack(&mut self, number: u64) {
        if self.gossip_frames.ack(number.saturating_add(1)).is_ok() {
            self.gossip_frames.pop_acked();
        }
    }

    /// Notes that the neighbour has the announcement with this key and serial.
    pub(crate) fn note_announcement(&mut self, key: AnnouncementKey, serial: Serial) {
        self.gossip_queue.note_received(key, serial);
    }

    /// Takes the neighbour's report of what it has of a subject.
    pub(crate) fn set_holding(&mut self, subject: Subject, holding: Holding) {
        self.coverage.set_holding(&subject, holding);
        if self.pending.len() < MAX_PENDING {
            self.pending.insert(subject);
        }
    }

    /// Takes the neighbour's summary, and resends what it may now accept.
    pub(crate) fn take_summary(&mut self, state: &MeshState, new: GossipSummary) {
        // A count of more messages than were sent is read as a count of all of them.
        let received = new.messages_received.min(self.messages.end());
        self.messages.ack(received).expect("the count is at most what was sent");
        if let Some(old) = self.their_summary.take() {
            let has_new_routes = new.routes_version != old.routes_version;
            if has_new_routes {
                self.gossip_queue.forget_known(&self.neighbour);
                self.queue_everything(state);
            }
            if has_new_routes || new.room_version != old.room_version {
                self.resend_declined();
                self.retry.reset();
            }
            let new_room = RelayRoom::reported_in(&new);
            let old_room = RelayRoom::reported_in(&old);
            if new_room.envelopes > old_room.envelopes || new_room.history > old_room.history {
                self.pending.extend(self.coverage.subjects_in_flight().cloned());
            }
        }
        self.their_summary = Some(new);
    }

    /// Counts a message of items from the neighbour, and makes sure that none is sent back to it.
    pub(crate) fn note_message_received(&mut self, ranges: Vec<ReceivedRange>) {
        self.messages_received += 1;
        for ReceivedRange { subject, from, to } in ranges {
            // Items are never sent to their signer, so it needs no holding.
            if *subject.signer() != self.neighbour {
                let mut holding = self.holding(&subject).cloned().unwrap_or_default();
                holding.ranges.add(from, to);
                self.set_holding(subject, holding);
            }
        }
    }
}

/// What is sent to the neighbour.
impl Channel {
    /// Whether a message of items may be filled now. Items wait until each side has sent its first
    /// summary, and until the neighbour has been sent the routes by which it will judge them.
    pub(crate) fn may_send_items(&self, state: &MeshState) -> bool {
        self.their_summary.is_some()
            && self.our_summary.is_some()
            && self.has_pending()
            && !self.gossip_queue.has_routing_changes()
            && !state.routes_are_outdated
    }

    /// Counts the message that [`Self::fill`] has just filled as sent.
    pub(crate) fn note_message_sent(&mut self) {
        self.messages.count_one();
    }

    fn resend_declined(&mut self) {
        self.pending.extend(self.coverage.subjects_in_flight().cloned());
        self.coverage.forget_declined(self.messages.acked());
    }

    /// Takes note of whether the neighbour's disk is full. Once it has room, all is offered again.
    pub(crate) fn set_neighbour_full(&mut self, state: &MeshState, is_full: bool) {
        if self.is_neighbour_full && !is_full {
            self.pending.extend(state.subjects());
            self.resend_declined();
            self.retry.reset();
        }
        self.is_neighbour_full = is_full;
    }

    /// Offers again what the neighbour has declined, after waits that double.
    pub(crate) fn retry_if_due(&mut self, env: &Env, out: &mut Effects, state: &MeshState) {
        let is_timer_set = self.retry.due().is_some();
        if !self.coverage.has_declined(self.messages.acked()) {
            // Just after a resend the wait must stay long, in case the items are declined again.
            let has_nothing_left =
                !self.coverage.is_any_in_flight() && !self.has_pending() && state.is_reconciled();
            if is_timer_set || has_nothing_left {
                self.retry.reset();
            }
        } else if self.retry.is_due(env.elapsed()) {
            out.report(Event::Retransmitted { peer: self.neighbour.clone() });
            self.resend_declined();
            self.retry.clear();
        } else if !is_timer_set {
            self.retry.wait(env.elapsed(), &env.random);
        }
    }

    /// Takes one frame's worth of queued announcements and holdings, without a summary.
    pub(crate) fn pop_gossip(&mut self, env: &Env, state: &MeshState) -> Gossip {
        self.gossip_queue.pop_frame(env, state, &self.neighbour, self.medium)
    }

    /// The next frame of gossip for a link, if the last has been acked and there is something to
    /// say. `hops` is the number of links to each reachable endpoint that this server relays for.
    pub(crate) fn next_gossip_frame(
        &mut self,
        store: &Store,
        env: &Env,
        state: &MeshState,
        hops: &BTreeMap<ServerName, u8>,
    ) -> Option<Frame> {
        if !self.gossip_frames.is_empty() {
            return None;
        }
        let mut gossip = self.pop_gossip(env, state);
        // A summary says that our holdings account for all messages received, so it has to wait
        // until they have all been reconciled and sent.
        if !self.has_gossip() && !state.dirty.has_ready() {
            let summary = self.summary(store, env, state, hops);
            // A change of room alone is not worth a frame.
            let has_changed = self
                .our_summary
                .as_ref()
                .is_none_or(|last| GossipSummary { room: summary.room, ..last.clone() } != summary);
            if has_changed || gossip != Gossip::default() {
                self.our_summary = Some(summary.clone());
                gossip.summary = Some(summary);
            }
        }
        if gossip == Gossip::default() {
            return None;
        }
        let is_heartbeat = |announcement: &Announcement| {
            matches!(announcement.body(), Ok(AnnouncementBody::Heartbeat(_)))
        };
        let has_changes = !gossip.holdings.is_empty()
            || !gossip.announcements.iter().all(|(announcement, _)| is_heartbeat(announcement));
        let number = self.gossip_frames.end();
        assert_eq!(
            number,
            self.gossip_frames.acked(),
            "one frame of gossip is in flight at a time"
        );
        self.gossip_frames.push(1, SentGossip { has_changes });
        Some(Frame::Gossip(number, gossip.into()))
    }

    fn summary(
        &self,
        store: &Store,
        env: &Env,
        state: &MeshState,
        hops: &BTreeMap<ServerName, u8>,
    ) -> GossipSummary {
        let has_sent_all = self.their_summary.is_some()
            && !self.has_pending()
            && !self.coverage.has_unprocessed(self.messages.acked());
        let is_of_interest = |endpoint: &ServerName| {
            *endpoint != self.neighbour
                && state.routing.pairs.share_a_pair(endpoint, &self.neighbour)
        };
        let near = hops
            .iter()
            .filter(|(endpoint, _)| is_of_interest(endpoint))
            .take(limits::GOSSIP_ENTRIES);
        let room = state.relay_store.room(store, env);
        GossipSummary {
            messages_received: self.messages_received,
            messages_sent: has_sent_all.then_some(self.messages.end()),
            room: Room { envelope_bytes: room.envelopes, history_bytes: room.history },
            routes_version: state.route_generation,
            room_version: state.relay_store.times_freed(),
            hops: near.map(|(endpoint, hops)| (endpoint.clone(), *hops)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::ConnectionId;
    use crate::server::core::base::testing::Fixture;

    fn open(fixture: &Fixture) -> (MeshState, Channel) {
        let state = MeshState::load(&fixture.store, &fixture.env).unwrap();
        let medium = Medium::Link(ConnectionId(1));
        let channel =
            Channel::new(&state, &"port".parse().unwrap(), &LinkSettings::default(), medium);
        (state, channel)
    }

    #[test]
    fn only_its_own_ack_lets_the_next_frame_of_gossip_leave() {
        let fixture = Fixture::new("ship");
        let (state, mut channel) = open(&fixture);
        let next = |channel: &mut Channel| {
            channel.next_gossip_frame(&fixture.store, &fixture.env, &state, &BTreeMap::new())
        };
        assert!(matches!(next(&mut channel), Some(Frame::Gossip(0, _))));

        channel.note_message_received(Vec::new());
        for impossible in [1, u64::MAX] {
            channel.take_gossip_ack(impossible);
            assert!(next(&mut channel).is_none());
        }
        channel.take_gossip_ack(0);
        assert!(matches!(next(&mut channel), Some(Frame::Gossip(1, _))));
    }

    #[test]
    fn an_impossible_count_acks_only_the_messages_that_were_sent() {
        let fixture = Fixture::new("ship");
        let (state, mut channel) = open(&fixture);
        channel.note_message_sent();
        channel.take_summary(
            &state,
            GossipSummary { messages_received: u64::MAX, ..GossipSummary::default() },
        );
        channel.note_message_sent();
        assert_eq!(channel.messages.acked(), 1);
        assert_eq!(channel.messages.end(), 2);
        assert!(channel.messages.is_empty(), "an unacked message takes no memory");
    }

    #[test]
    fn a_repeated_frame_of_gossip_is_taken_once() {
        let (_, mut channel) = open(&Fixture::new("ship"));
        let taken = [0, 0, 2, 1].map(|number| channel.accept_gossip_frame(number));
        assert_eq!(taken, [true, false, false, true]);
    }
}
