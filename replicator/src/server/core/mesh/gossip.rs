//! Takes in gossip, the control traffic of relays and bundle files, from a neighbour: the server at
//! the other end of the connection, or the one that made the bundle.
//!
//! Gossip has two parts. An announcement is a server's signed statement about its own routes,
//! progress or liveness. It is written to the open transaction if its author's present key verifies
//! it and it is the newest on its topic. The subjects (ordered sequences of data) that it affects
//! are then marked dirty, for `reconcile` to look at. One that fails a check changes nothing.
//!
//! A holding is the neighbour's unsigned claim of which data it has. It decides what the neighbour
//! is sent, and can make a write's receipt say `relayed`. It never counts as an ack or an outcome.

use std::ops::Range;

use tidepost_queues::{HostTables, MeshTables, OriginTables, Result, Store};
use tidepost_wire::{
    Announcement, AnnouncementBody, EnvelopeKind, Gossip, Holding, MarkPage, PublicKey, Serial,
    ServerName, Subject,
};

use crate::server::core::base::{Effects, Env, PeerError};
use crate::server::core::mesh::channel::Channel;
use crate::server::core::mesh::endpoint::apply_announced_reads;
use crate::server::core::mesh::routing::AnnouncementKey;
use crate::server::core::mesh::state::MeshState;
use crate::server::core::mesh::storage::report_refused_input;
use crate::server::core::peer::PresentPeers;

/// How far the serial numbers of this server's announcements jump at a start, and past one that it
/// had lost. That is far more than a server gives out between two commits, and about a minute of the
/// wall clock that they follow.
pub(crate) const SERIAL_LEAP: Range<u64> = 1 << 20..1 << 26;

/// What gossip from one neighbour may change.
pub(super) struct GossipIntake<'a> {
    pub(super) state: &'a mut MeshState,
    /// Only the peers' mesh flags and their `relayed` receipts are changed.
    pub(super) peers: &'a mut PresentPeers,
    pub(super) neighbour: &'a ServerName,
}

impl GossipIntake<'_> {
    /// Takes a frame from a link, and tells the neighbour's `channel` what the neighbour has.
    pub(super) fn take_frame(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        channel: &mut Channel,
        gossip: Gossip,
    ) -> Result<()> {
        for (announcement, age_ms) in gossip.announcements {
            let serial = announcement.serial;
            if let Some(key) = self.take_announcement(store, env, out, announcement, age_ms)? {
                channel.note_announcement(key, serial);
            }
        }
        for (subject, holding) in gossip.holdings {
            self.note_holding(&mut store.origin(), env, &subject, &holding)?;
            channel.set_holding(subject, holding);
        }
        if let Some(summary) = gossip.summary {
            channel.take_summary(self.state, summary);
        }
        Ok(())
    }

    /// Verifies and stores an announcement. Returns its key, even if old, unless it is refused
    /// or does not concern this server. `age_ms` is the neighbour's claim of a heartbeat's age.
    pub(super) fn take_announcement(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        announcement: Announcement,
        age_ms: Option<u64>,
    ) -> Result<Option<AnnouncementKey>> {
        let author = announcement.author.clone();
        let Some(author_key) = env.present_key(&author) else { return Ok(None) };
        let body = match verify_announcement(env, author_key, &announcement) {
            Ok(Some(body)) => body,
            Ok(None) => return Ok(None),
            Err(error) => {
                report_refused_input(out, self.neighbour, error)?;
                return Ok(None);
            }
        };
        // An earlier route card in the same frame may have made the pair that this belongs to.
        if self.state.routes_are_outdated && !matches!(body, AnnouncementBody::RouteCard(_)) {
            self.state.recompute_routes(store, env, out, self.peers)?;
        }

        let state = &mut *self.state;
        let key = AnnouncementKey { topic: body.topic(), author };
        let serial = announcement.serial;
        let held = state.routing.announcements.signed(env, &key).map(|held| held.serial);
        if key.author == *env.name() {
            // What has yet to be signed will get a serial above the last.
            if held.unwrap_or(store.mesh().last_serial()) < serial {
                overtake_lost_serial(state, &mut store.mesh(), env, serial);
            }
        } else if key
            .topic
            .addressee()
            .is_some_and(|to| !state.routing.pairs.contains(&key.author, to))
        {
            return Ok(None);
        } else if held < Some(serial) {
            let signer = author_key.fingerprint();
            let old = state.routing.announcements.insert(
                &mut store.mesh(),
                announcement,
                body.clone(),
                signer,
            );
            state.updates.announcements.insert(key.clone());
            apply_announcement(state, &mut store.host(), env, &key.author, old, body, age_ms)?;
        } else if let AnnouncementBody::Heartbeat(heartbeat) = &body
            && held == Some(serial)
        {
            state.heartbeats.record_duplicate(env.elapsed(), &key.author, heartbeat, age_ms);
        }
        Ok(Some(key))
    }

    /// Notes what the neighbour holds of `subject`. If that is this server's own deltas, and the
    /// neighbour is a relay chosen for their host, their receipts say `relayed` from now on.
    pub(super) fn note_holding(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        subject: &Subject,
        holding: &Holding,
    ) -> Result<()> {
        if !holding.ranges.is_empty() {
            self.state.note_in_transit(subject);
        }
        let Subject::Envelopes(route) = subject else { return Ok(()) };
        let is_ours_at_relay = route.kind == EnvelopeKind::Deltas
            && route.from == *env.name()
            && env.settings.via(&route.to).any(|relay| relay == self.neighbour)
            && self
                .state
                .endpoints
                .get(&route.to)
                .is_some_and(|host| host.row().series == route.series);
        if is_ours_at_relay
            && let Some(need) = self.state.needs(tables, self.peers, subject)?.pop()
            && let Some(host) = self.peers.get_mut(&route.to)
        {
            host.queues.outbox.relayed(tables, holding.ranges.contiguous_end(need.place).index)?;
        }
        Ok(())
    }
}

/// Verifies an announcement under its author's present key, and decodes it. Returns `None` for one
/// that was signed before a key rotation, which is expected and is not reported.
fn verify_announcement(
    env: &Env,
    present_key: &PublicKey,
    announcement: &Announcement,
) -> Result<Option<AnnouncementBody>, PeerError> {
    let error = match announcement.verify(present_key) {
        Ok(()) => match announcement.body() {
            Ok(body) => return Ok(Some(body)),
            Err(malformed) => PeerError::from(malformed),
        },
        Err(bad_signature) => PeerError::from(bad_signature),
    };
    let author = &announcement.author;
    let mut former_keys = env.keys.of(author).iter().skip(1);
    match former_keys.find(|key| announcement.verify(key).is_ok()) {
        Some(key) if author == env.name() || env.keys.is_superseded(author, key) => Ok(None),
        Some(_) => Err(PeerError::Link {
            reason: "removed_key",
            detail: format!("it is under a former key of {author}"),
        }),
        None => Err(error),
    }
}

/// Handles an announcement of our own with a higher serial number than the one that we have now. It
/// is from before a loss of data, with a clock that has since gone back. Neighbours would ignore
/// all lower serials, so everything is signed again above it.
fn overtake_lost_serial(state: &mut MeshState, tables: &mut MeshTables, env: &Env, serial: Serial) {
    // An earlier start may have overtaken the same serial, and then have been lost too.
    tables.raise_serial(Serial(serial.0.saturating_add(env.random.within(SERIAL_LEAP))));
    tables.request_commit();
    state.routing.announcements.sign_all_again();
    for endpoint in state.endpoints.values_mut() {
        endpoint.begin_series(tables, env.now.wall);
    }
}

/// Acts on an announcement of another server that has just replaced `old`.
fn apply_announcement(
    state: &mut MeshState,
    tables: &mut HostTables,
    env: &Env,
    author: &ServerName,
    old: Option<AnnouncementBody>,
    new: AnnouncementBody,
    age_ms: Option<u64>,
) -> Result<()> {
    let me = env.name();
    let has_changed = old.as_ref() != Some(&new);
    if has_changed
        && new.topic().addressee() == Some(me)
        && let Some(endpoint) = state.endpoints.get_mut(author)
    {
        endpoint.note_announcement(env.elapsed(), &new);
    }
    match new {
        AnnouncementBody::Heartbeat(heartbeat) => {
            state.heartbeats.record(env.elapsed(), author, &heartbeat, age_ms)
        }
        AnnouncementBody::Reads(host, streams) => {
            if host == *me {
                apply_announced_reads(tables, env, &state.copies, author, streams)?;
            }
        }
        // The other kinds describe a state, so one that is only signed again changes nothing.
        _ if !has_changed => {}
        // The review of the endpoint acts on these.
        AnnouncementBody::Erase(..) | AnnouncementBody::Erased(..) => {}
        AnnouncementBody::RouteCard(_) => state.routes_are_outdated = true,
        AnnouncementBody::PairSettings(to, _) => {
            state.mark_history_dirty(author);
            state.mark_history_dirty(&to);
            state.heartbeats.make_due();
        }
        AnnouncementBody::FromNow(host, _) => state.mark_history_dirty(&host),
        AnnouncementBody::Starts(..) => state.mark_history_dirty(author),
        AnnouncementBody::PairStatus(to, _) => state.mark_envelopes_dirty(author, &to),
        AnnouncementBody::Page(host, _, marks) => {
            let old_marks = match old {
                Some(AnnouncementBody::Page(.., marks)) => marks,
                _ => MarkPage::new(),
            };
            let all = marks.keys().chain(old_marks.keys());
            let changed = all.filter(|id| marks.get(id) != old_marks.get(id));
            state.dirty.extend(changed.map(|id| Subject::History(host.clone(), *id)));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::Random;
    use crate::server::core::base::testing::Fixture;

    #[test]
    fn two_starts_that_overtake_the_same_lost_serial_go_on_with_different_ones() {
        let lost = Serial(1 << 60);
        let [first, second] = [1, 2].map(|seed| {
            let Fixture { mut store, mut env, .. } = Fixture::new("north");
            env.random = Random::with_seed(seed);
            let mut state = MeshState::load(&store, &env).unwrap();
            overtake_lost_serial(&mut state, &mut store.mesh(), &env, lost);
            store.mesh().next_serial(env.now.wall)
        });
        assert!(first > lost && second > lost && first != second);
    }
}
