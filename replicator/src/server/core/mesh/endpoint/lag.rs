//! Measures how far an endpoint's copies of the streams hosted here are behind. An endpoint is a
//! peer that is reached through relays or bundle files.
//!
//! Over a direct link, a follower reports one cursor in the commit index, which is this server's
//! log of all the runs (groups of writes) that it has committed. An endpoint only announces a mark,
//! the end of its copy, for each stream. So this file derives the cursor from those marks, and
//! writes it to the same lag counter that a link uses. The cursor must stay before the first run
//! that the endpoint lacks and can still be sent.

use std::time::Duration;

use tidepost_queues::{HostTables, Result};
use tidepost_wire::{CopyMark, Pattern, Place, Position, ServerName, StreamId, StreamName};

use super::state::Endpoint;
use crate::server::core::base::{DeferredTask, Effects, Env};
use crate::server::core::mesh::routing::{Announcements, CopyStart};
use crate::server::core::mesh::storage::{LocalCopies, LocalCopy};
use crate::server::core::peer::Peer;

/// The most deletes that are repeated for an endpoint at one time.
const REPEATS_PER_REVIEW: usize = 4096;

/// A stream hosted here of which an endpoint lacks some history.
pub(crate) struct LaggingStream<'a> {
    pub(crate) name: &'a StreamName,
    /// How far the endpoint has committed the stream, or where it is to begin its copy.
    place: Place,
    /// Whether the stream is deleted, and the run with its delete is gone.
    lacks_its_delete: bool,
}

/// The streams hosted here that `endpoint` follows, may read and has not fully copied. An endpoint
/// that has announced no settings yet is taken to follow everything. Broken copies, which have
/// forked and take no more history, are left out.
pub(crate) fn lagging_streams<'a>(
    announcements: &'a Announcements,
    copies: &'a LocalCopies,
    endpoint: &'a ServerName,
) -> impl Iterator<Item = LaggingStream<'a>> {
    let is_copied = copied_by(announcements, endpoint);
    copies.of_host(announcements.me()).filter_map(move |(id, copy)| {
        let announced = announcements.copy_mark(endpoint, announcements.me(), id);
        // An endpoint that never had a folded stream is sent nothing of it.
        let is_lagging = announced.map_or(!copy.lacks_its_delete, |theirs| is_behind(theirs, copy));
        let place = match announced {
            Some(theirs) => theirs.mark.place,
            None => match announcements.copy_start(endpoint, announcements.me(), id) {
                CopyStart::After(place) => place,
                CopyStart::Beginning | CopyStart::Unknown => Place::default(),
            },
        };
        (is_lagging && copy.mark.place.index > 0 && is_copied(&copy.name)).then_some(
            LaggingStream { name: &copy.name, place, lacks_its_delete: copy.lacks_its_delete },
        )
    })
}

/// Whether `endpoint` has announced a copy of a stream hosted here, which it is to keep up to date
/// and which is behind.
pub(crate) fn has_lagging_copy(
    announcements: &Announcements,
    copies: &LocalCopies,
    endpoint: &ServerName,
    stream: &StreamName,
) -> bool {
    let me = announcements.me();
    let id = StreamId::of(stream);
    let both = announcements.copy_mark(endpoint, me, id).zip(copies.find(me, id));
    both.is_some_and(|(theirs, ours)| is_behind(theirs, ours))
        && copied_by(announcements, endpoint)(stream)
}

fn is_behind(theirs: CopyMark, ours: &LocalCopy) -> bool {
    theirs.mark.place < ours.mark.place && !theirs.is_broken
}

/// A test of whether `endpoint` follows and may read a stream hosted here.
pub(super) fn copied_by<'a>(
    announcements: &'a Announcements,
    endpoint: &ServerName,
) -> impl Fn(&StreamName) -> bool + use<'a> {
    let ours = announcements.pair_settings(announcements.me(), endpoint);
    let theirs = announcements.pair_settings(endpoint, announcements.me());
    move |stream| {
        ours.is_some_and(|settings| Pattern::any_matches(&settings.read, stream))
            && theirs.is_none_or(|settings| Pattern::any_matches(&settings.follow, stream))
    }
}

/// Has some of the folded streams deleted once more, of which `endpoint` still has a copy. Its
/// marks move when it gets those deletes, which brings the next call.
pub(super) fn repeat_missed_deletes(
    out: &mut Effects,
    endpoint: &ServerName,
    announcements: &Announcements,
    copies: &LocalCopies,
) {
    let lagging = lagging_streams(announcements, copies, endpoint);
    for missed in lagging.filter(|stream| stream.lacks_its_delete).take(REPEATS_PER_REVIEW) {
        out.defer(DeferredTask::RepeatDelete(missed.name.at(announcements.me())));
    }
}

/// Moves the cursor of `peer`, whose name is `endpoint`, to just before the first run that it
/// lacks. Nothing is done while it has a link, which moves the cursor itself.
pub(super) fn measure_endpoint_lag(
    tables: &mut HostTables,
    env: &Env,
    endpoint: &ServerName,
    peer: &mut Peer,
    announcements: &Announcements,
    copies: &LocalCopies,
) -> Result<()> {
    if peer.exchange().is_some() {
        return Ok(());
    }
    let Some(theirs) = announcements.pair_settings(endpoint, env.name()) else { return Ok(()) };
    let mut through = env.committed();
    for lagging in lagging_streams(announcements, copies, endpoint) {
        let stream = lagging.name.at(env.name());
        let place = tables.missing(&stream)?.skip(lagging.place);
        if let Some(first_lacked) = tables.history_after(&stream, place, 1)?.pop() {
            through = through.min(Position(first_lacked.0 - 1));
        }
    }
    peer.queues.lag.move_to(tables, env, &theirs.follow, through)
}

impl Endpoint {
    /// Notes that a stream hosted here has changed. A new run normally adds to the lag. It does not
    /// if the endpoint's copy is broken, or already has a run that has come back after a loss, and a
    /// folded stream may leave it. In those cases the lag is measured again.
    pub(crate) fn note_hosted_commit(
        &mut self,
        announcements: &Announcements,
        id: StreamId,
        hosted: &LocalCopy,
    ) {
        let announced = announcements.copy_mark(&self.name, announcements.me(), id);
        if hosted.lacks_its_delete || announced.is_some_and(|theirs| !is_behind(theirs, hosted)) {
            self.lag_due = Some(Duration::ZERO);
        }
    }
}
