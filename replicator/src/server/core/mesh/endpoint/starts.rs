//! Following from "now" through relays or bundle files: new copies that go without the records
//! which their streams held before a *cut-off*.
//!
//! Runs that travel that way are shared by all followers, so none can tell one follower to skip
//! history, as on a link. Instead the follower announces its wish. The host takes the end of its
//! commit index at that moment as the cut-off, stores it with the follower's cursor, and announces
//! to that follower where each copy begins. Until then, nobody sends or takes history for a new
//! copy.

use std::collections::BTreeMap;

use tidepost_queues::{HostTables, Result, Store, unless_damaged};
use tidepost_wire::{
    AnnouncementBody, CopyStarts, Place, Position, ServerName, StreamId, StreamRef,
};

use super::lag::copied_by;
use crate::server::core::base::Env;
use crate::server::core::mesh::routing::Announcements;
use crate::server::core::mesh::storage::LocalCopies;
use crate::server::core::peer::Peer;

/// The most streams in one announcement of starts, which keeps that below its limit of 1 MiB.
const MAX_STARTS: usize = 16_384;

/// As a follower, announces whether new copies of `peer`'s streams go without old records.
pub(super) fn announce_wish(announcements: &mut Announcements, peer: &Peer) {
    let host = &peer.queues.peer;
    let me = announcements.me();
    let from_now = peer.queues.settings.follow_from_now;
    // An earlier wish may still be in circulation. A host that has it answers with starts.
    let has_wished = announcements.follows_from_now(me, host).is_some()
        || announcements.copy_starts(host, me).is_some();
    if has_wished || (from_now && !announcements.is_first_release(host)) {
        announcements.post(AnnouncementBody::FromNow(host.clone(), from_now));
    }
}

/// As a host, where the copies of one endpoint begin.
#[derive(Default)]
pub(super) struct Starts {
    /// The cut-off for which `places` have been looked up, if they are still valid.
    cut_off: Option<Position>,
    /// The start of each stream that had records before the cut-off. There is at most one for each
    /// entry of [`LocalCopies`].
    places: BTreeMap<StreamId, Place>,
    /// Whether the endpoint has announced another wish since the last step.
    has_new_wish: bool,
    /// Whether the announcement may be out of date although `places` are not.
    is_due: bool,
}

impl Starts {
    /// Has the places looked up again, because the history or the era may have changed.
    pub(super) fn invalidate(&mut self) {
        self.cut_off = None;
    }

    /// Notes a changed announcement that the endpoint has addressed to this server.
    pub(super) fn note_announcement(&mut self, body: &AnnouncementBody) {
        match body {
            AnnouncementBody::FromNow(..) => {
                self.has_new_wish = true;
                self.is_due = true;
            }
            AnnouncementBody::PairSettings(..) => self.is_due = true,
            AnnouncementBody::Page(..) => self.is_due |= self.places.len() > MAX_STARTS,
            _ => {}
        }
    }

    /// Follows the wish of `peer`, and returns whether other starts have been posted for it.
    pub(super) fn step(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        peer: &mut Peer,
        announcements: &mut Announcements,
        copies: &LocalCopies,
    ) -> Result<bool> {
        let is_linked = peer.exchange().is_some();
        let queues = &mut peer.queues;
        let follower = &queues.peer;
        let Some(from_now) = announcements.follows_from_now(follower, env.name()) else {
            return Ok(false);
        };
        // History that a recovery has yet to take back is old too.
        if !tables.is_ordering() {
            return Ok(false);
        }
        // A link's hello is newer than any announcement, so an old "no" must not undo its cut-off.
        if !is_linked && (from_now || self.has_new_wish) {
            queues.lag.choose_start(tables, env, from_now);
        }
        self.has_new_wish = false;
        let Some(cut_off) = queues.lag.follows_from().filter(|_| from_now) else {
            *self = Self::default();
            return Ok(false);
        };
        if self.cut_off != Some(cut_off) {
            self.look_up(tables, env, copies, cut_off)?;
        } else if !self.is_due {
            return Ok(false);
        }
        self.is_due = false;
        let starts = self.compose(tables, follower, announcements, copies);
        let is_new = announcements.copy_starts(env.name(), follower) != Some(&starts);
        announcements.post(AnnouncementBody::Starts(follower.clone(), starts));
        Ok(is_new)
    }

    fn look_up(
        &mut self,
        store: &Store,
        env: &Env,
        copies: &LocalCopies,
        cut_off: Position,
    ) -> Result<()> {
        self.places.clear();
        for (id, copy) in copies.of_host(env.name()).filter(|(_, copy)| !copy.is_deleted) {
            let found = unless_damaged(start_of(store, &copy.name.at(env.name()), cut_off))?;
            self.places.extend(found.flatten().map(|place| (id, place)));
        }
        self.cut_off = Some(cut_off);
        Ok(())
    }

    /// The starts of the streams that `follower` copies. If those are too many, the copies that
    /// have begun make room for the next ones.
    fn compose(
        &self,
        store: &Store,
        follower: &ServerName,
        announcements: &Announcements,
        copies: &LocalCopies,
    ) -> CopyStarts {
        let me = announcements.me();
        let is_copied = copied_by(announcements, follower);
        let is_wanted = |id: StreamId| {
            let makes_room = self.places.len() > MAX_STARTS
                && announcements.copy_mark(follower, me, id).is_some();
            !makes_room && copies.find(me, id).is_some_and(|copy| is_copied(&copy.name))
        };
        let mut wanted = self.places.iter().filter(|(id, _)| is_wanted(**id));
        let places: BTreeMap<_, _> =
            wanted.by_ref().take(MAX_STARTS).map(|(id, place)| (*id, *place)).collect();
        let last = wanted.next().and(places.keys().next_back());
        CopyStarts { era: store.era(), through: last.copied().unwrap_or(StreamId::LAST), places }
    }
}

/// The place before the last run of `stream` that is not beyond `cut_off`, if it has one.
fn start_of(store: &Store, stream: &StreamRef, cut_off: Position) -> Result<Option<Place>> {
    let floor = store.missing(stream)?.floor();
    let Some(position) = store.last_run_through(stream, floor, cut_off)? else { return Ok(None) };
    Ok(store.history_entry(position)?.map(|entry| entry.run.placement.before.place))
}
