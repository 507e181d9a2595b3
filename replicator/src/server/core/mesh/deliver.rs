//! Delivers an item that came through a relay or in a bundle file into this server's own queues.
//!
//! An item is a run (committed writes to one stream), or an envelope from one server to another. A
//! run goes to the follower's inbound FIFO. An envelope holds deltas (writes) for the host's
//! inbound FIFO, outcomes for the outbox of deltas that were sent, or an answer for a recovery from
//! lost data. Each goes through the same functions and checks as on a direct link, in the open
//! transaction.
//!
//! The caller must pass only a verified item that follows without a gap on what this server has of
//! that stream or sequence of envelopes. A delivery is made on behalf of the peer that signed the
//! item, and touches no other peer's queues.

use std::collections::BTreeMap;

use tidepost_queues::{FollowerTables, OriginTables, PendingOutcomes, Result, Store};
use tidepost_wire::{
    Batch, DeltaId, Envelope, EnvelopeHeader, EnvelopeKind, EnvelopeOutcomes, Pattern, Place,
    ResumePoint, SeriesProgress, ServerName, StreamId, StreamName, Subject, decode,
};

use super::LocalQueues;
use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::history::{Fit, SignedRun};
use crate::server::core::host::{BatchSource, admit};
use crate::server::core::link::inbound_limit;
use crate::server::core::mesh::endpoint::Endpoint;
use crate::server::core::mesh::routing::{Announcements, CopyStart};
use crate::server::core::mesh::state::MeshState;
use crate::server::core::mesh::storage::{ItemContent, VerifiedItem};
use crate::server::core::peer::{Peer, Shared};

/// The result of trying to deliver an item.
pub(super) enum Delivery {
    Done,
    /// The item cannot be taken now, and may be tried again.
    Blocked,
    /// The item will never fit. This is never [`PeerError::Store`].
    Refused(PeerError),
}

/// Whether the items of `subject` that are in the relay store must stay there, because delivering
/// them would copy them on a full disk. An item that is only arriving has been given room already.
pub(super) fn lacks_room_to_copy(store: &Store, env: &Env, subject: &Subject) -> bool {
    let is_reply =
        matches!(subject, Subject::Envelopes(route) if route.kind != EnvelopeKind::Deltas);
    !is_reply && env.space(store).spare_bytes() == 0
}

/// Whether no item of `subject` can be delivered now.
pub(super) fn is_delivery_blocked(
    state: &MeshState,
    store: &Store,
    env: &Env,
    peers: &BTreeMap<ServerName, Peer>,
    subject: &Subject,
) -> bool {
    let from = subject.signer();
    let Some(peer) = peers.get(from).filter(|peer| !peer.is_closed()) else { return true };
    let Some(endpoint) = state.endpoints.get(from) else { return true };
    let space = env.space(store);
    let Subject::Envelopes(route) = subject else {
        return peer.queues.inbound.cost() >= inbound_limit(env, space);
    };
    match route.kind {
        EnvelopeKind::Deltas => {
            // The origin's status could reveal a loss here, so it must be seen before its deltas.
            let status = state.routing.announcements.pair_status(from, env.name());
            let is_announced = status.is_some_and(|status| route.series <= status.series);
            let may_have_lost_data = store.pending_peers().contains_key(from)
                || endpoint.may_reveal_loss()
                || peer.exchange().is_some_and(|exchange| !exchange.is_hosting());
            // Staged batches are those that a recovery has got back. They are applied again in
            // their old order, before any new delta.
            let is_recovering = !store.is_past_recovery();
            let is_full = store.host_fifo_share(from) >= inbound_limit(env, space);
            !is_announced || may_have_lost_data || is_recovering || is_full
        }
        EnvelopeKind::Outcomes => !peer.queues.outbox.may_settle(),
        EnvelopeKind::Answer => false,
    }
}

/// Delivers `item`, which covers what lies just after `place`, this server's place in its subject.
pub(super) fn deliver_item(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    queues: &mut LocalQueues<'_>,
    item: &VerifiedItem,
    place: Place,
) -> Result<Delivery> {
    if is_delivery_blocked(state, store, env, queues.peers, &item.subject) {
        return Ok(Delivery::Blocked);
    }
    let from = item.subject.signer();
    let peer = queues.peers.get_mut(from).expect("items from an unknown peer are blocked");
    let endpoint = state.endpoints.get_mut(from).expect("items from outside our pairs are blocked");
    let result = match &item.content {
        ItemContent::Run { run, skip_floor } => {
            let start = state.routing.copy_start(env.name(), from, StreamId::of(&run.stream.name));
            deliver_run(&mut store.follower(), env, out, peer, run, *skip_floor, start)
        }
        ItemContent::Envelope(envelope) => {
            let announcements = &state.routing.announcements;
            let mut delivery = EnvelopeDelivery {
                envelope,
                offset: place.index,
                announcements,
                endpoint,
                peer,
                shared: queues.shared,
            };
            delivery.deliver(store, env, out).map(|()| Delivery::Done)
        }
    };
    match result {
        Ok(delivery) => Ok(delivery),
        Err(PeerError::Store(error)) => Err(error),
        Err(error) => Ok(Delivery::Refused(error)),
    }
}

/// One envelope, and what its delivery may touch.
struct EnvelopeDelivery<'a> {
    envelope: &'a Envelope,
    /// How far this server has come in the envelope's series, the numbering of its origin's deltas.
    offset: u64,
    announcements: &'a Announcements,
    /// The mesh's state for the envelope's sender.
    endpoint: &'a mut Endpoint,
    /// The queues for the envelope's sender.
    peer: &'a mut Peer,
    shared: &'a mut Shared,
}

impl EnvelopeDelivery<'_> {
    /// Delivers the envelope. If it is next and yet does not fit, its series means something else
    /// at the other endpoint, as after a restore of an old copy. That series is then given up.
    fn deliver(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
    ) -> Result<(), PeerError> {
        let route = &self.envelope.header.route;
        match route.kind {
            EnvelopeKind::Deltas => {
                let result = self.admit_deltas(store, env, out);
                let taken = match result {
                    Ok(last) => {
                        SeriesProgress { through: self.envelope.header.end, last: Some(last) }
                    }
                    Err(_) => SeriesProgress::TOMBSTONE,
                };
                let unkept_through =
                    (!self.is_of_announced_series()).then_some(self.envelope.header.end);
                self.endpoint.record_taken(
                    &mut store.mesh(),
                    route.series,
                    self.offset,
                    taken,
                    unkept_through,
                );
                result?;
                Ok(())
            }
            EnvelopeKind::Outcomes => {
                let result = self.settle_outcomes(&mut store.origin(), env, out);
                if result.is_err() {
                    self.endpoint.begin_series(&mut store.mesh(), env.now.wall);
                }
                result
            }
            EnvelopeKind::Answer => self.endpoint.take_answer(store, env, out, &self.envelope.body),
        }
    }

    /// Whether the envelope is of the series that its origin's latest pair status names.
    fn is_of_announced_series(&self) -> bool {
        let route = &self.envelope.header.route;
        let status = self.announcements.pair_status(&route.from, &route.to);
        status.is_some_and(|status| status.series == route.series)
    }

    fn ensure_aligned(&self) -> Result<(), PeerError> {
        ensure(
            self.envelope.header.start == self.offset,
            "a parcel begins within one that has been taken",
        )
    }

    /// Admits a batch to the host's FIFO, and returns the id of its last delta.
    fn admit_deltas(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
    ) -> Result<DeltaId, PeerError> {
        self.ensure_aligned()?;
        let EnvelopeHeader { route, start, end, .. } = &self.envelope.header;
        let batch = Batch::from_bytes(self.envelope.body.clone())?;
        ensure(batch.delta_count() == end - start, "a batch is not what its waybill says")?;
        let last = batch.last();
        let source =
            BatchSource { origin: &route.from, settings: &self.peer.queues.settings, link: None };
        admit(&mut store.host(), env, out, &mut self.shared.fifo, source, batch)?;
        // An origin takes outcomes only under its present series, so none are kept for another.
        if self.is_of_announced_series() {
            store.mesh().add_pending_outcomes(
                &route.from,
                &PendingOutcomes { series: route.series, start: *start, end: *end, last },
            );
        }
        Ok(last)
    }

    /// Records the envelope's outcomes for the batch that this server sent, which settles that
    /// batch.
    fn settle_outcomes(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
    ) -> Result<(), PeerError> {
        self.ensure_aligned()?;
        let header = &self.envelope.header;
        let EnvelopeOutcomes { last, batches } = decode(&self.envelope.body)?;
        let queues = &mut self.peer.queues;
        let sent = queues.outbox.batch_ending(tables, header.end)?;
        let Some(sent) =
            sent.filter(|sent| sent.last == last && sent.start().deltas == header.start)
        else {
            return Err(PeerError::protocol(
                "outcomes are for other deltas than those queued here",
            ));
        };
        if batches.is_empty() {
            // The host has lost these outcomes.
            queues.outbox.give_up(tables, env, &sent)?;
        }
        // A write waits for the copy here to show it only if some relay may bring that stream.
        let host_card = self.announcements.route_card(&header.route.from);
        let may_be_relayed = |stream: &StreamName| {
            host_card.is_some_and(|card| {
                card.relays.values().any(|granted| Pattern::any_matches(granted, stream))
            })
        };
        for sealed in batches {
            queues.settle(tables, env, out, &mut self.shared.waiters, sealed, may_be_relayed)?;
        }
        ensure(
            queues.outbox.cursors().settled.deltas >= sent.end.deltas,
            "outcomes are missing from a parcel",
        )
    }
}

/// Puts a run, with its commit notice, in the follower's FIFO for its `host`. `skip_floor` is the
/// version through which the host has signed that records are gone, if it has. `copy_start` counts
/// only if there is no copy yet.
///
/// A run that does not fit the copy is refused, but does not mark the copy as broken (forked). A
/// relay could be replaying a branch that the host has given up, so only the host's present status
/// can do that.
fn deliver_run(
    tables: &mut FollowerTables,
    env: &Env,
    out: &mut Effects,
    host: &mut Peer,
    run: &SignedRun,
    skip_floor: Option<u64>,
    copy_start: CopyStart,
) -> Result<Delivery, PeerError> {
    let stream = &run.stream;
    let is_linked = host.exchange().is_some();
    let inbound = &mut host.queues.inbound;
    let head = inbound.noticed_head(tables, &stream.name)?.mark;
    // The caller passes a run beyond the head only if the host has signed a skip to it or named it
    // as the start of this copy, or if it creates or deletes the stream.
    let may_skip = true;
    let fit = run.classify(tables, &head, may_skip)?;
    if !matches!(fit, Fit::Next | Fit::AfterGap) || tables.is_broken(stream)? {
        let detail = format!(
            "it does not go on from the copy of {stream} here, at version {}",
            head.place.version
        );
        return Err(PeerError::Link { reason: "diverged", detail });
    }
    let has_gap = fit == Fit::AfterGap;
    // A link is feeding the same copy, and must not find it past what the link has yet to bring.
    // It may never bring the delete of a stream that is unknown here, and no record outlives that.
    let is_unknown_delete = head.place == Place::default() && run.after.life.is_none();
    if is_linked && ((has_gap && !is_unknown_delete) || inbound.contradicts(run)) {
        return Ok(Delivery::Blocked);
    }
    if !is_linked {
        inbound.forget_cursor(tables);
    }
    let before = run.placement.before.place;
    let is_create_or_delete = before.since != run.after.mark.place.since;
    let is_chosen = head.place == Place::default() && copy_start == CopyStart::After(before);
    let floor = if is_chosen {
        Some(run.after.mark.place.version)
    } else if has_gap {
        Some(skip_floor.unwrap_or(0))
    } else {
        skip_floor.filter(|floor| *floor > before.version || is_create_or_delete)
    };
    let start = floor.map(|floor| ResumePoint { life: run.life_before(), floor, is_chosen });
    inbound.enqueue_committed(tables, env, out, run, start)?;
    Ok(Delivery::Done)
}
