//! Takes in a message of items from a neighbour: the server at the other end of a connection, or
//! the one that made a bundle file.
//!
//! An item is a signed envelope (of writes, their outcomes or an answer to a recovering server) or
//! a committed run (consecutive writes to one stream). Each is verified, and then delivered to this
//! server's queues if it is the next that this server lacks. It is put in the relay store, to be
//! forwarded or delivered later, if any destination still lacks it. So it may be delivered, stored,
//! both or neither, all in the open transaction. An item that fails a check is counted and dropped,
//! and the rest of the message is still processed.

use bytes::Bytes;
use tidepost_queues::{Result, Store};
use tidepost_wire::{EnvelopeKind, Place, RangeSet, ServerName, Subject};

use super::LocalQueues;
use super::deliver::{Delivery, deliver_item};
use crate::api::Imported;
use crate::server::core::base::{Effects, Env, PeerError};
use crate::server::core::mesh::channel::ReceivedRange;
use crate::server::core::mesh::state::{MeshState, Need};
use crate::server::core::mesh::storage::{
    DestinationProgress, RelayPriority, VerifiedItem, report_refused_input,
};

/// What became of one message of items.
#[derive(Default)]
pub(super) struct IntakeReport {
    pub(super) counts: Imported,
    /// The ranges of the valid items, which their sender evidently has.
    pub(super) ranges: Vec<ReceivedRange>,
}

/// What became of one verified item.
enum Disposition {
    /// It has entered this server's own queues, and may also have been stored for others.
    Delivered,
    /// It is for this server, and is stored until it can be delivered.
    Waiting,
    /// It is stored for other servers.
    Relayed,
    /// It is here already, or nobody needs it.
    Known,
    /// It is needed, but the relay store has no room.
    NoRoom,
    /// It is from another era of its host: from before a loss of data.
    Stale,
    Refused(PeerError),
}

/// Takes the items that `neighbour` has sent, and marks their subjects dirty.
pub(super) fn take_items(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    queues: &mut LocalQueues<'_>,
    neighbour: &ServerName,
    items: Vec<Bytes>,
) -> Result<IntakeReport> {
    state.review(store, env, out, queues.peers)?;
    let mut report = IntakeReport::default();
    for bytes in &items {
        let item = match verify_arrival(state, env, neighbour, bytes) {
            Ok(item) => item,
            Err(error) => {
                // Nothing that an invalid item says of its deltas is believed, so it counts as one.
                report.count_refusal(out, neighbour, error, 1)?;
                continue;
            }
        };
        report.add_range(&item);
        state.note_in_transit(&item.subject);
        let disposition = take_item(state, store, env, out, queues, &item, bytes)?;
        report.count(out, neighbour, &item, disposition)?;
        state.dirty.insert(item.subject);
    }
    state.dirty.extend(state.relay_store.take_evicted());
    let left = report.counts.left;
    if left > 0 {
        let detail = format!(
            "{left} deltas from {neighbour}, which keeps them until there is room; see limits.relay_bytes"
        );
        out.report_refusal(Some(neighbour), "relay_full", detail);
    }
    Ok(report)
}

/// Verifies an item, and checks that `neighbour` may bring it. An endpoint takes items from their
/// signer and from its own relays. A relay takes the items of its pairs from any peer.
fn verify_arrival(
    state: &mut MeshState,
    env: &Env,
    neighbour: &ServerName,
    bytes: &Bytes,
) -> Result<VerifiedItem, PeerError> {
    let item = state.verifier.verify(env, bytes)?;
    let pairs = &state.routing.pairs;
    let me = env.name();
    let from = item.subject.signer();
    let is_of_a_pair = match &item.subject {
        Subject::Envelopes(route) => pairs.contains(from, &route.to),
        Subject::History(..) => pairs.other_endpoints(from).next().is_some(),
    };
    if !is_of_a_pair || from == me {
        let detail = format!(
            "it is from {from}, and neither end has named this server with --relay, or one is no peer here"
        );
        return Err(PeerError::Link { reason: "not_carried", detail });
    }
    let is_only_for_us = match &item.subject {
        Subject::Envelopes(route) => route.to == *me,
        Subject::History(..) => pairs.other_endpoints(from).all(|to| to == me),
    };
    let is_our_relay = env.settings.peers.get(neighbour).is_some_and(|peer| peer.relay);
    if is_only_for_us && neighbour != from && !is_our_relay {
        let detail = format!(
            "it is from {from}; if it may bring that, run `tidepost peer set {neighbour} --relay`"
        );
        return Err(PeerError::Link { reason: "not_a_relay", detail });
    }
    Ok(item)
}

/// Delivers a verified item if it is next for this server, and stores it if anyone still lacks it.
fn take_item(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    queues: &mut LocalQueues<'_>,
    item: &VerifiedItem,
    encoded: &Bytes,
) -> Result<Disposition> {
    let subject = &item.subject;
    if state.routing.required_era(subject).is_some_and(|era| era != item.era) {
        return Ok(Disposition::Stale);
    }
    state.relay_store.discard_other_era(&mut store.mesh(), subject, item.era);
    // Deleted records go at once, also if there is no room for the delete itself.
    state.relay_store.discard_replaced(&mut store.mesh(), subject, item.to.since);

    let mut needs = state.needs_for_item(store, queues.peers, item)?;
    let own_need = needs.iter().find(|need| need.to == *env.name() && need.place < item.to);
    let own_use = match own_need.map(|need| need.place) {
        None => OwnUse::NotNeeded,
        Some(place) if place < item.from => OwnUse::Later,
        Some(place) => match deliver_item(state, store, env, out, queues, item, place)? {
            Delivery::Done => OwnUse::Delivered,
            Delivery::Blocked => OwnUse::Later,
            Delivery::Refused(error) => return Ok(Disposition::Refused(error)),
        },
    };
    if own_use == OwnUse::Delivered {
        needs = state.needs_for_item(store, queues.peers, item)?;
    }

    let held = state.holding(subject, &needs).ranges;
    let was_stored = match storage_priority(env.name(), item, own_use, &needs, &held) {
        Some(priority) => {
            Some(state.relay_store.insert(&mut store.mesh(), env, item, encoded, priority)?)
        }
        None => None,
    };
    Ok(match (own_use, was_stored) {
        (OwnUse::Delivered, _) => Disposition::Delivered,
        (_, None) => Disposition::Known,
        (_, Some(false)) => Disposition::NoRoom,
        (OwnUse::Later, Some(true)) => Disposition::Waiting,
        (OwnUse::NotNeeded, Some(true)) => Disposition::Relayed,
    })
}

/// What this server, as a destination, has done with an item.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OwnUse {
    NotNeeded,
    Delivered,
    /// The item is needed, but lies beyond a gap or cannot be taken yet.
    Later,
}

/// The priority with which an item goes into the relay store, or `None` if it need not be stored.
/// `held` is what this server has of the item's subject, including anything just delivered.
fn storage_priority(
    me: &ServerName,
    item: &VerifiedItem,
    own_use: OwnUse,
    needs: &[Need],
    held: &RangeSet,
) -> Option<RelayPriority> {
    // A delivered run can be served from the copy here, but its host's signed skip cannot.
    let must_keep_skip = own_use == OwnUse::Delivered && item.has_skip();
    let can_serve_from = |place: Place| held.contiguous_end(place) >= item.to && !must_keep_skip;
    if can_serve_from(item.from) {
        return None;
    }
    let others = needs.iter().filter(|need| need.to != *me).map(|need| need.place);
    let mut lacking = others.filter(|place| *place < item.to && !can_serve_from(*place));
    if let Some(needed_at) =
        lacking.clone().filter(|place| item.from <= held.contiguous_end(*place)).max()
    {
        let deliverable_through =
            needs.iter().map(|need| held.contiguous_end(need.place)).max().unwrap_or_default();
        return Some(RelayPriority::Deliverable(DestinationProgress {
            needed_at,
            deliverable_through,
        }));
    }
    let is_needed_later = own_use == OwnUse::Later || lacking.next().is_some();
    is_needed_later.then_some(RelayPriority::Waiting)
}

impl IntakeReport {
    fn add_range(&mut self, item: &VerifiedItem) {
        match self.ranges.last_mut() {
            Some(last) if last.subject == item.subject && last.to == item.from => last.to = item.to,
            _ => self.ranges.push(ReceivedRange {
                subject: item.subject.clone(),
                from: item.from,
                to: item.to,
            }),
        }
    }

    /// Adds an item's deltas to the count for its disposition, and reports a refusal.
    fn count(
        &mut self,
        out: &mut Effects,
        neighbour: &ServerName,
        item: &VerifiedItem,
        disposition: Disposition,
    ) -> Result<()> {
        let counts = &mut self.counts;
        let count = match disposition {
            Disposition::Delivered => match &item.subject {
                Subject::History(..) => &mut counts.history,
                Subject::Envelopes(route) => match route.kind {
                    EnvelopeKind::Deltas => &mut counts.deltas,
                    EnvelopeKind::Outcomes => &mut counts.outcomes,
                    EnvelopeKind::Answer => {
                        counts.has_answer = true;
                        &mut counts.known
                    }
                },
            },
            Disposition::Waiting => &mut counts.waiting,
            Disposition::Relayed => &mut counts.carried,
            Disposition::Known => &mut counts.known,
            Disposition::NoRoom => &mut counts.left,
            Disposition::Stale => &mut counts.stale,
            Disposition::Refused(error) => {
                return self.count_refusal(out, neighbour, error, item.deltas);
            }
        };
        *count += item.deltas;
        Ok(())
    }

    fn count_refusal(
        &mut self,
        out: &mut Effects,
        neighbour: &ServerName,
        error: PeerError,
        deltas: u64,
    ) -> Result<()> {
        self.counts.refused += deltas;
        if let PeerError::Link { detail, .. } = &error {
            self.counts.reason = Some(detail.clone());
        }
        report_refused_input(out, neighbour, error)
    }
}
