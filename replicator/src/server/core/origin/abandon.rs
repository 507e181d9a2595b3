//! Giving up writes (*deltas*) that were accepted here and will never have an outcome, because
//! their stream's *host*, which decides outcomes, has lost its decision or is no longer a peer.
//!
//! Each such delta becomes a *dead letter*, which an operator can requeue or drop. Its batch then
//! counts as *settled*, as if it had its outcomes, because batches settle in order and it would
//! block those behind it. The dead letters, the batch's receipt (the row from which clients learn
//! its fate) and the settled cursor are written in one transaction, so a crash never loses a delta
//! in between. These methods of the [`Outbox`] have no state of their own.

use tidepost_queues::{DeadCause, OriginTables, Result, SentBatch, StoreError};
use tidepost_wire::{DeltaId, Run, StreamRef};

use super::outbox::{Outbox, UNEXPECTED_OUTCOMES};
use crate::server::core::base::{Env, PeerError, ensure};

/// The most batches that one report of lost outcomes gives up, which bounds its transaction.
const BATCHES_PER_REPORT: usize = 1024;

impl Outbox {
    /// Gives up `sent`, which must be the oldest batch without an outcome.
    pub(crate) fn give_up(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        sent: &SentBatch,
    ) -> Result<()> {
        let cause = DeadCause::Abandoned { may_have_been_sent: self.cursors.may_have_sent(sent) };
        let deltas = self.deltas_of(tables, sent)?;
        // After a create or delete, writes are not tied to an incarnation of the stream until its
        // outcome comes. None will come for this batch, so that note is removed.
        for span in self.spans(tables, sent)? {
            tables.set_incarnation_unknown(&span.stream.at(&self.host), None);
        }
        let sent = match tables.read_batch(&sent.payload) {
            Ok(batch) => {
                let contents = batch.runs().iter().flat_map(Run::deltas);
                for ((id, stream), (_, delta)) in deltas.into_iter().zip(contents) {
                    let accepted_at = sent.time_of(id.number);
                    tables.dead().add_dead_letter(id, stream, delta, cause.clone(), accepted_at)?;
                }
                sent.clone()
            }
            Err(StoreError::Damaged(_)) => Self::keep_damaged(tables, sent, deltas, &cause)?,
            Err(error) => return Err(error),
        };
        // A receipt without outcomes marks the batch as abandoned.
        tables.receipts().settle_batch(&self.host, sent.last, None)?;
        self.settled(tables, env, &sent)?;
        Ok(())
    }

    /// Takes the host's report that it has lost the outcomes of the next deltas, up to and
    /// including `through`. Only batches that the host has acked are given up.
    pub(crate) fn give_up_through(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        through: DeltaId,
    ) -> Result<(), PeerError> {
        if self.has_settled(tables, env, through)? {
            return Ok(());
        }
        let unsettled = self.cursors.settled.deltas..self.cursors.acked.deltas;
        let batches =
            tables.sent_batches(&self.host, unsettled.start, unsettled.end, BATCHES_PER_REPORT)?;
        let is_next = batches.first().is_some_and(|next| next.last.lane == through.lane);
        ensure(is_next, UNEXPECTED_OUTCOMES)?;
        for sent in &batches {
            if sent.last.lane != through.lane || sent.last.number > through.number {
                break;
            }
            self.give_up(tables, env, sent)?;
        }
        Ok(())
    }

    /// Makes dead letters for `deltas` of a damaged batch, each of which points at its bytes.
    ///
    /// Returns the batch as it is to be stored from now on, so that those bytes are never removed:
    /// somebody may still be able to mend them.
    pub(crate) fn keep_damaged(
        tables: &mut OriginTables,
        sent: &SentBatch,
        deltas: impl IntoIterator<Item = (DeltaId, StreamRef)>,
        cause: &DeadCause,
    ) -> Result<SentBatch> {
        for (id, stream) in deltas {
            let accepted_at = sent.time_of(id.number);
            tables.dead().add_damaged_letter(
                id,
                stream,
                sent.payload,
                cause.clone(),
                accepted_at,
            )?;
        }
        Ok(sent.with_payload_kept())
    }
}
