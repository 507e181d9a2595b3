//! Builds and signs the envelopes that this server sends to an endpoint: a peer that it reaches
//! through relays or bundle files.
//!
//! An envelope is a body under a signed header. The body is a batch of deltas (writes) from this
//! server's log of sent deltas, the outcomes of one of the endpoint's batches, or the answer to a
//! question that the endpoint asked in a recovery
//! or a repair. The header gives the route (sender, addressee and kind) and the offsets in a
//! series, which numbers one server's deltas for the other.
//!
//! Envelopes are not stored here: each is built again when it is resent, and so is always under the
//! present key. The outbox records which deltas may have been sent, so the caller must sync before
//! it sends them.

use bytes::Bytes;
use tidepost_queues::{BatchReceipt, FollowerTables, OriginTables, PendingOutcomes, Result, Store};
use tidepost_wire::{
    CommitProof, Envelope, EnvelopeHeader, EnvelopeKind, EnvelopeOutcomes, Era, Item, Place,
    Question, Route, Statement, Subject, encode,
};

use super::chunk::{ItemChunk, ROWS_PER_CHUNK};
use crate::server::core::base::{Effects, Env};
use crate::server::core::host::signed_outcomes;
use crate::server::core::mesh::endpoint::Endpoint;
use crate::server::core::mesh::routing::Announcements;
use crate::server::core::mesh::state::DirtySubjects;
use crate::server::core::peer::Peer;
use crate::server::core::recovery::{Answering, answer_when_ready};

/// The target size of an answer. It is larger than on a link, since a round trip may take days.
const ANSWER_BYTES: u64 = 8 << 20;

/// The body of an envelope that covers the offsets after `start` and through `end`.
struct EnvelopeBody {
    start: u64,
    end: u64,
    bytes: Bytes,
}

/// What the envelopes for one endpoint are made from.
pub(super) struct EnvelopeSource<'a> {
    pub(super) route: &'a Route,
    /// The route's destination. Its outbox records which deltas may have been sent.
    pub(super) peer: &'a mut Peer,
    pub(super) endpoint: &'a Endpoint,
    pub(super) announcements: &'a Announcements,
    /// The route is put back on this list if its answer is not ready.
    pub(super) dirty: &'a mut DirtySubjects,
}

impl EnvelopeSource<'_> {
    /// Adds the route's next envelopes to `chunk`. One signature covers all their headers.
    pub(super) fn fetch(
        mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        chunk: &mut ItemChunk,
    ) -> Result<()> {
        let route = self.route;
        assert!(route.from == *env.name(), "a server signs only its own envelopes");
        // Only envelopes of deltas carry the host's era, which it changes when it loses data, and a
        // floor, the offset through which this server has the outcomes.
        let mut era = Era::default();
        let mut floor = 0;
        let bodies = match route.kind {
            EnvelopeKind::Deltas if route.series == self.endpoint.row().series => {
                era = self.endpoint.host_era();
                floor = self.peer.queues.outbox.cursors().settled.deltas;
                self.delta_bodies(&mut store.origin(), env, out, chunk)?
            }
            // The deltas of an earlier series that have no outcome go under the present series.
            EnvelopeKind::Deltas => Vec::new(),
            EnvelopeKind::Outcomes => outcome_bodies(store, env, route, chunk)?,
            EnvelopeKind::Answer => {
                Vec::from_iter(self.answer_body(&mut store.follower(), env, out, chunk)?)
            }
        };
        let header_of = |body: &EnvelopeBody| EnvelopeHeader {
            route: route.clone(),
            era,
            floor,
            start: body.start,
            end: body.end,
        };
        let statements: Vec<_> =
            bodies.iter().map(|body| Statement::envelope(&header_of(body), &body.bytes)).collect();
        let proofs = CommitProof::seal(env.name(), &env.key, &statements);
        for (body, proof) in bodies.into_iter().zip(proofs) {
            let header = header_of(&body);
            let EnvelopeBody { start, end, bytes } = body;
            let item = Item::Envelope(Envelope { header, body: bytes, proof }.into());
            chunk.push(encode(&item), Place::after(start), Place::after(end), end - start);
        }
        Ok(())
    }

    /// The next batches of the sent log that fit `chunk`.
    fn delta_bodies(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        chunk: &mut ItemChunk,
    ) -> Result<Vec<EnvelopeBody>> {
        let offset = chunk.end.index;
        let reserve = |end, bytes| chunk.reserve_through(Place::after(end), bytes);
        let batches = self.peer.queues.outbox.export_batches(
            tables,
            env,
            out,
            offset,
            ROWS_PER_CHUNK,
            reserve,
        )?;
        Ok(batches
            .into_iter()
            .map(|batch| EnvelopeBody { start: batch.start, end: batch.end, bytes: batch.bytes })
            .collect())
    }

    /// The answer to the endpoint's open question, if this route is for it, and it is ready and
    /// fits.
    fn answer_body(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        chunk: &mut ItemChunk,
    ) -> Result<Option<EnvelopeBody>> {
        let route = self.route;
        let status = self.announcements.pair_status(&route.to, env.name());
        let Some((serial, question)) = status.and_then(|status| status.question.as_ref()) else {
            return Ok(None);
        };
        // The other questions are a comparison's, which a link makes by itself.
        let is_for_link =
            self.peer.exchange().is_some() && !matches!(question, Question::Runs { .. });
        let is_already_sent = chunk.end.index != 0;
        if is_for_link || *serial != route.series || is_already_sent {
            return Ok(None);
        }
        let asker = self.peer.queues.as_asker();
        let answer = match answer_when_ready(tables, env, asker, question, ANSWER_BYTES)? {
            Answering::Ready(answer, _) => answer,
            Answering::NotYet => {
                self.dirty.insert_delayed(env.elapsed(), Subject::Envelopes(route.clone()));
                return Ok(None);
            }
            Answering::NeedsUpgrade(detail) => {
                out.report_refusal(Some(&route.to), "needs_upgrade", detail);
                return Ok(None);
            }
        };
        let bytes = encode(&answer);
        let fits = chunk.reserve(bytes.len() as u64);
        Ok(fits.then_some(EnvelopeBody { start: 0, end: 1, bytes }))
    }
}

/// The outcomes of the next envelopes whose deltas have all been applied, as far as they fit.
fn outcome_bodies(
    store: &Store,
    env: &Env,
    route: &Route,
    chunk: &mut ItemChunk,
) -> Result<Vec<EnvelopeBody>> {
    let mut offset = chunk.end.index;
    let mut bodies = Vec::new();
    for owed in store.pending_outcomes_after(&route.to, route.series, offset, ROWS_PER_CHUNK)? {
        if owed.start > offset {
            break;
        }
        let Some(receipts) = receipts_of(store, &owed)? else { break };
        let batches = signed_outcomes(env, &route.to, receipts);
        let bytes = encode(&EnvelopeOutcomes { last: owed.last, batches });
        if !chunk.reserve_through(Place::after(owed.end), bytes.len() as u64) {
            break;
        }
        offset = owed.end;
        bodies.push(EnvelopeBody { start: owed.start, end: owed.end, bytes });
    }
    Ok(bodies)
}

/// The outcomes of one envelope of deltas, or `None` if they are not all known yet. The list is
/// empty if some of its receipts (stored outcomes) have been lost, which tells the origin to give
/// the batch up.
fn receipts_of(store: &Store, owed: &PendingOutcomes) -> Result<Option<Vec<BatchReceipt>>> {
    let last = owed.last;
    let mut next = last.number + 1 - (owed.end - owed.start);
    let mut batches = Vec::new();
    while next <= last.number {
        match store.batch_receipts_from(last.lane.delta(next), 1)?.pop() {
            Some((through, receipt @ (BatchReceipt::Settled(_) | BatchReceipt::Folded(_))))
                if receipt.first()? <= next =>
            {
                next = through + 1;
                batches.push(receipt);
            }
            Some((_, BatchReceipt::Waiting { .. })) => return Ok(None),
            _ => {
                // A recovery may still bring the receipt back, until it has ended and has applied
                // again all the batches that it got back (the staged ones).
                let is_lost = store.is_past_recovery();
                return Ok(is_lost.then(Vec::new));
            }
        }
    }
    Ok(Some(batches))
}
