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
use tidepost_wire::{Pattern, Place, Position, ServerName, StreamId, StreamName};

use super::state::Endpoint;
use crate::server::core::base::Env;
use crate::server::core::mesh::routing::Announcements;
use crate::server::core::mesh::storage::LocalCopies;
use crate::server::core::peer::Peer;

/// A stream hosted here of which an endpoint lacks some history.
pub(crate) struct LaggingStream<'a> {
    pub(crate) name: &'a StreamName,
    /// How far the endpoint has committed the stream.
    place: Place,
}

/// The streams hosted here that `endpoint` follows, may read and has not fully copied. An endpoint
/// that has announced no settings yet is taken to follow everything. Broken copies, which have
/// forked and take no more history, are left out.
pub(crate) fn lagging_streams<'a>(
    announcements: &'a Announcements,
    copies: &'a LocalCopies,
    endpoint: &'a ServerName,
) -> impl Iterator<Item = LaggingStream<'a>> {
    let me = announcements.me();
    let ours = announcements.pair_settings(me, endpoint);
    let theirs = announcements.pair_settings(endpoint, me);
    copies.of_host(me).filter_map(move |(id, copy)| {
        let announced = announcements.copy_mark(endpoint, me, id);
        let place = announced.map(|theirs| theirs.mark.place).unwrap_or_default();
        let is_lagging = place < copy.mark.place
            && announced.is_none_or(|theirs| !theirs.is_broken)
            && ours.is_some_and(|settings| Pattern::any_matches(&settings.read, &copy.name))
            && theirs.is_none_or(|settings| Pattern::any_matches(&settings.follow, &copy.name));
        is_lagging.then_some(LaggingStream { name: &copy.name, place })
    })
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
    /// Notes that a stream hosted here has reached `place`. A new run normally adds to the lag. It
    /// does not if the endpoint's copy is broken, or already has a run that has come back after a
    /// loss, so in those cases the lag is measured again.
    pub(crate) fn note_hosted_commit(
        &mut self,
        announcements: &Announcements,
        id: StreamId,
        place: Place,
    ) {
        let announced = announcements.copy_mark(&self.name, announcements.me(), id);
        if announced.is_some_and(|theirs| theirs.mark.place >= place || theirs.is_broken) {
            self.lag_due = Some(Duration::ZERO);
        }
    }
}
