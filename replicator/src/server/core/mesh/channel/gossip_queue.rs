//! The gossip that has yet to be sent to one neighbour, the next server on a relayed path, and the
//! choice of what goes in the next frame.
//!
//! Gossip is announcements, which servers sign about their own routes and progress, and this
//! server's holdings: the ranges that it has of each subject (an ordered sequence of data, such as
//! a stream's history). The queue keeps only keys, and reads each value when it is sent, so a slow
//! neighbour gets only the newest. The rules on what the neighbour may be told are applied at that
//! time too. The queue is in memory, and only reads the rest of the mesh's state.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_wire::{Gossip, Holding, Serial, ServerName, Subject, Topic, limits};

use crate::server::core::base::Env;
use crate::server::core::mesh::routing::{AnnouncementKey, Announcements, Medium};
use crate::server::core::mesh::state::{ChannelUpdates, MeshState};

/// A frame of gossip takes no further entry once it has this many bytes.
const GOSSIP_FRAME_BYTES: usize = 64 << 10;
/// The bytes that are counted for an announcement's author, serial and signature.
const ANNOUNCEMENT_OVERHEAD: usize = 128;

/// The announcements and holdings that a neighbour may lack.
#[derive(Default)]
pub(super) struct GossipQueue {
    /// The highest serial under each key that the neighbour has sent or been sent.
    known_serials: BTreeMap<AnnouncementKey, Serial>,
    announcements: BTreeSet<AnnouncementKey>,
    holdings: BTreeSet<Subject>,
    /// The subjects of which the neighbour was last told that we hold something. It is told when
    /// that ends, even if it may no longer hear of the subject.
    claimed: BTreeSet<Subject>,
}

impl GossipQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.announcements.is_empty() && self.holdings.is_empty()
    }

    /// Whether a route card or pair settings are queued, without which items could be refused.
    pub(super) fn has_routing_changes(&self) -> bool {
        self.announcements
            .iter()
            .any(|key| matches!(key.topic, Topic::RouteCard | Topic::PairSettings(_)))
    }

    pub(super) fn push_updates(&mut self, updates: &ChannelUpdates) {
        self.announcements.extend(updates.announcements.iter().cloned());
        self.holdings.extend(updates.holdings.iter().cloned());
    }

    /// Queues every announcement and holding.
    pub(super) fn push_all(&mut self, state: &MeshState) {
        self.announcements.extend(state.routing.announcements.keys().cloned());
        self.holdings.extend(state.holdings.keys().chain(&self.claimed).cloned());
    }

    /// Notes that the neighbour has an announcement, and queues ours in case that is newer.
    pub(super) fn note_received(&mut self, key: AnnouncementKey, serial: Serial) {
        let known = self.known_serials.entry(key.clone()).or_default();
        *known = serial.max(*known);
        self.announcements.insert(key);
    }

    /// Forgets which announcements the neighbour has of others, since it may have dropped some.
    pub(super) fn forget_known(&mut self, neighbour: &ServerName) {
        self.known_serials.retain(|key, _| key.author == *neighbour);
    }

    /// Arranges to send the neighbour its own newest announcement, other than a heartbeat.
    pub(super) fn echo_newest(
        &mut self,
        env: &Env,
        announcements: &Announcements,
        neighbour: &ServerName,
    ) {
        let own = announcements
            .keys()
            .filter(|key| key.author == *neighbour && key.topic != Topic::Heartbeat);
        let newest =
            own.max_by_key(|key| announcements.signed(env, key).map(|signed| signed.serial));
        if let Some(key) = newest {
            self.known_serials.insert(key.clone(), Serial::default());
        }
    }

    /// Takes one frame's worth off the queue. Announcements go first, because they explain why a
    /// holding has shrunk. The other way round, the neighbour would resend what nobody needs.
    pub(super) fn pop_frame(
        &mut self,
        env: &Env,
        state: &MeshState,
        neighbour: &ServerName,
        medium: Medium,
    ) -> Gossip {
        let mut gossip = Gossip::default();
        let mut bytes = 0;
        while bytes < GOSSIP_FRAME_BYTES
            && let Some(key) = self.announcements.pop_first()
        {
            let known = self.known_serials.get(&key).copied();
            let is_wanted = if key.author == *neighbour {
                // An author is given its own announcement only if it has shown an older one.
                known.is_some()
            } else {
                state.routing.may_announce_to(neighbour, &key)
            };
            // A heartbeat in a bundle would say nothing about the time at which it is imported.
            let is_heartbeat = key.topic == Topic::Heartbeat;
            if !is_wanted || (is_heartbeat && !medium.is_link()) {
                continue;
            }
            let Some(announcement) = state.routing.announcements.signed(env, &key) else {
                continue;
            };
            if known >= Some(announcement.serial) {
                continue;
            }
            let age =
                if is_heartbeat { state.heartbeats.age(env.elapsed(), &key.author) } else { None };
            let age_ms = age.map(|age| u64::try_from(age.as_millis()).unwrap_or(u64::MAX));
            bytes += announcement.encoded.len() + ANNOUNCEMENT_OVERHEAD;
            gossip.announcements.push((announcement.clone(), age_ms));
            self.known_serials.insert(key, announcement.serial);
        }
        while bytes < GOSSIP_FRAME_BYTES
            && gossip.holdings.len() < limits::GOSSIP_ENTRIES
            && let Some(subject) = self.holdings.pop_first()
        {
            if let Some(holding) = self.holding_to_send(state, neighbour, &subject) {
                bytes += holding.estimated_bytes();
                gossip.holdings.push((subject, holding));
            }
        }
        gossip
    }

    /// What the neighbour is to be told of `subject`, if anything. Records it in `claimed`.
    fn holding_to_send(
        &mut self,
        state: &MeshState,
        neighbour: &ServerName,
        subject: &Subject,
    ) -> Option<Holding> {
        let may_hear = may_hear_of(state, neighbour, subject);
        if may_hear && let Some(holding) = state.holdings.get(subject) {
            self.claimed.insert(subject.clone());
            return Some(holding.clone());
        }
        let was_claimed = self.claimed.remove(subject);
        (may_hear || was_claimed).then(Holding::default)
    }
}

/// Whether `neighbour` could have items of `subject` to send, and so is told our holding of it.
fn may_hear_of(state: &MeshState, neighbour: &ServerName, subject: &Subject) -> bool {
    let routing = &state.routing;
    match subject {
        Subject::Envelopes(route) => routing.pairs.is_member(neighbour, &route.from, &route.to),
        Subject::History(host, _) => {
            let may_have = |stream| host == neighbour || routing.may_relay(neighbour, host, stream);
            routing.pairs.share_a_pair(host, neighbour)
                && state.stream_of(subject).is_none_or(may_have)
        }
    }
}
