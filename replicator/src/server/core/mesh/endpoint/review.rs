//! The review of one endpoint, a peer that is reached through relays or bundle files: applying its
//! reported progress to the queues for that peer.
//!
//! Each of the two servers signs a pair status, which does the work of a connection's acks. A
//! review reads the endpoint's status in three roles: as the origin of deltas (writes) for it, as
//! the host that orders its deltas, and as a follower that copies its streams. It then posts this
//! server's own status, to be signed and sent later.
//!
//! A review runs on every step of the mesh, so it does that work only if something has changed. It
//! writes the open transaction, and touches no other peer's queues. The caller must have verified
//! the endpoint's status.

use std::mem;

use tidepost_queues::{FollowerTables, OutboxCursors, PendingPeer, Result, Store};
use tidepost_wire::{AnnouncementBody, PairStatus, Serial, ServerName};

use super::lag::{measure_endpoint_lag, repeat_missed_deletes};
use super::starts::announce_wish;
use super::state::Endpoint;
use crate::server::core::base::{Effects, Env};
use crate::server::core::mesh::routing::Announcements;
use crate::server::core::mesh::storage::LocalCopies;
use crate::server::core::peer::Peer;
use crate::server::core::recovery::is_too_far_ahead;

/// What the last review saw of the rest of this server, so that the next can tell what changed.
#[derive(Default)]
pub(super) struct LastReview {
    /// `None` before the first review.
    inputs: Option<ReviewInputs>,
    host_progress: HostProgress,
}

/// The state outside the mesh on which our pair status depends.
#[derive(Clone, Copy, PartialEq)]
struct ReviewInputs {
    outbox: OutboxCursors,
    /// The endpoint's part in this server's recovery, if it has one.
    recovery: Option<PendingPeer>,
    /// The number of peers that the recovery still waits for.
    awaited_peers: usize,
    /// Whether the recovery has no room for more of the batches that the endpoint has kept.
    is_too_far_ahead: bool,
    is_linked: bool,
    is_closed: bool,
    /// Whether the endpoint's release can decode erased deltas, for which an answer may wait.
    knows_erasing: bool,
}

impl ReviewInputs {
    fn read(
        store: &Store,
        env: &Env,
        name: &ServerName,
        peer: &Peer,
        announcements: &Announcements,
    ) -> Self {
        let pending = store.pending_peers();
        Self {
            outbox: *peer.queues.outbox.cursors(),
            knows_erasing: announcements.knows_erasing(name),
            recovery: pending.get(name).copied(),
            awaited_peers: pending.values().filter(|peer| peer.is_awaited()).count(),
            is_too_far_ahead: is_too_far_ahead(store, env, name),
            is_linked: peer.exchange().is_some(),
            is_closed: peer.is_closed(),
        }
    }
}

/// How far this server has applied its FIFO as a host. When it moves, there may be new outcomes.
#[derive(Clone, Copy, Default, PartialEq)]
struct HostProgress {
    fifo_start: u64,
    /// The batches that a recovery has got back and has yet to apply again.
    staged: u64,
}

/// What a review found, from which the caller knows what there may now be to send or to drop.
pub(crate) struct ReviewChanges {
    /// This server has applied more deltas, so the endpoint may have new outcomes.
    pub(crate) has_applied: bool,
    /// The direct link has come up, gone down, been closed or been released.
    pub(crate) has_link_changed: bool,
    /// The endpoint's status has been applied, and ours has been posted.
    pub(crate) has_exchanged_status: bool,
    /// The endpoint's new copies of the streams hosted here are to begin elsewhere.
    pub(crate) has_new_starts: bool,
}

impl Endpoint {
    /// Brings `peer`, which is this endpoint, and our pair status up to date with each other.
    pub(crate) fn review(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peer: &mut Peer,
        announcements: &mut Announcements,
        copies: &LocalCopies,
    ) -> Result<ReviewChanges> {
        if self.paused_until.is_some_and(|until| until <= env.elapsed()) {
            self.retry();
        }
        if self.comparison.is_none() {
            self.needs_review |= self.repairs.step(store, env, out, &self.name)?;
        }
        let inputs = ReviewInputs::read(store, env, &self.name, peer, announcements);
        let host_progress =
            HostProgress { fifo_start: store.host_fifo().start, staged: store.staged_count() };
        let last =
            mem::replace(&mut self.last_review, LastReview { inputs: Some(inputs), host_progress });
        let has_new_starts =
            self.starts.step(&mut store.host(), env, peer, announcements, copies)?;
        let changes = ReviewChanges {
            has_applied: last.host_progress != host_progress,
            has_link_changed: last.inputs.is_some_and(|last| {
                last.is_linked != inputs.is_linked || last.is_closed != inputs.is_closed
            }),
            has_exchanged_status: self.needs_review || last.inputs != Some(inputs),
            has_new_starts,
        };
        if changes.has_link_changed || has_new_starts {
            self.lag_due.get_or_insert(env.elapsed());
        }
        if changes.has_exchanged_status {
            self.exchange_status(store, env, out, peer, announcements, copies)?;
        }
        if self.lag_due.is_some_and(|due| due <= env.elapsed()) {
            self.lag_due = None;
            repeat_missed_deletes(out, &self.name, announcements, copies);
            measure_endpoint_lag(&mut store.host(), env, &self.name, peer, announcements, copies)?;
        }
        self.erasures.step(store, env, out, peer, announcements)?;
        Ok(changes)
    }

    /// Applies the endpoint's pair status in each of this server's roles, and posts our own.
    fn exchange_status(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        peer: &mut Peer,
        announcements: &mut Announcements,
        copies: &LocalCopies,
    ) -> Result<()> {
        // A server changes its era when it has lost data, and then old offsets mean nothing.
        let their_era =
            announcements.route_card(&self.name).map_or(self.host_era(), |card| card.era);
        let our_era = store.era();
        let has_new_era = self.row.their_era != their_era || self.row.our_era != our_era;
        if self.row.series == Serial::default() || has_new_era {
            self.row.their_era = their_era;
            self.row.our_era = our_era;
            self.begin_series(&mut store.mesh(), env.now.wall);
        }
        let theirs = announcements.pair_status(&self.name, env.name()).cloned().unwrap_or_default();
        self.apply_as_origin(store, env, peer, &theirs)?;

        // The status that is posted below covers all changes so far. The steps from here on ask
        // for another review if they leave work undone.
        self.needs_review = false;
        announce_wish(announcements, peer);
        self.release_outcomes(store, &theirs)?;
        self.record_settled(&theirs);
        if peer.exchange().is_some() {
            // A link has newer information than any announcement, and compares by itself.
            self.leave_comparison_to_link();
        } else {
            self.apply_as_follower(
                &mut store.follower(),
                out,
                peer,
                announcements,
                copies,
                &theirs,
            )?;
            self.check_for_loss(store, env, out, announcements, copies, theirs.last_settled)?;
        }
        if self.is_unsaved {
            self.is_unsaved = false;
            store.mesh().set_peer_state(&self.name, &self.row);
        }

        let outbox = &peer.queues.outbox;
        let settled = outbox.cursors().settled.deltas;
        let last_settled = match announcements.pair_status(env.name(), &self.name) {
            Some(ours) if ours.settled == settled => ours.last_settled,
            _ => outbox.last_settled(store)?,
        };
        let ours = self.own_status(theirs.series, settled, last_settled);
        announcements.post(AnnouncementBody::PairStatus(self.name.clone(), ours.into()));
        Ok(())
    }

    /// Treats the host's report of how many of our deltas it has as an ack. If the report does not
    /// match our log of sent deltas, as after a restore of an old copy, the deltas are numbered
    /// again in a new series.
    fn apply_as_origin(
        &mut self,
        store: &mut Store,
        env: &Env,
        peer: &mut Peer,
        theirs: &PairStatus,
    ) -> Result<()> {
        let queues = &mut peer.queues;
        let Some(taken) = theirs.admitted.get(&self.row.series) else { return Ok(()) };
        if taken.through <= queues.outbox.cursors().settled.deltas {
            return Ok(());
        }
        match queues.outbox.batch_ending(store, taken.through)? {
            Some(sent) if Some(sent.last) == taken.last => {
                let acked = queues.outbox.acked(&mut store.origin(), env, sent.end)?;
                queues.drained.add(env.elapsed(), acked);
            }
            _ => self.begin_series(&mut store.mesh(), env.now.wall),
        }
        Ok(())
    }

    /// Records what the host lets this server read. Marks a copy as broken, so that it takes no
    /// more history, if the host says that the copy's exact end is not in the host's history.
    fn apply_as_follower(
        &self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        peer: &mut Peer,
        announcements: &Announcements,
        copies: &LocalCopies,
        theirs: &PairStatus,
    ) -> Result<()> {
        let host = &self.name;
        if let Some(settings) = announcements.pair_settings(host, announcements.me()) {
            peer.queues.our_former_keys = settings.former_keys.clone();
            peer.queues.inbound.granted(tables, &settings.read, settings.max_delta);
        }
        for (id, mark) in &theirs.diverged {
            if let Some(copy) = copies.find(host, *id)
                && !copy.is_broken
                && tables.stream_state(&copy.name.at(host))?.mark == *mark
            {
                peer.queues.inbound.diverged(tables, out, &copy.name)?;
            }
        }
        Ok(())
    }
}
