//! Deltas that will never have an outcome become dead letters that say so.

use tidepost_queues::{DeadCause, OriginTables, Result, SentBatch, StoreError};
use tidepost_wire::{DeltaId, Run};

use super::outbox::Outbox;
use crate::server::core::base::{Env, PeerError, ensure};

/// The batches that a host may give up with one word.
const BATCHES: usize = 1024;

impl Outbox {
    /// Gives up the oldest unsettled batch.
    pub(crate) fn give_up(&mut self, tables: &mut OriginTables, env: &Env, sent: &SentBatch) -> Result<()> {
        let cause = DeadCause::Abandoned { may_have_been_sent: self.cursors.may_have_sent(sent) };
        let deltas = self.deltas_of(tables, sent)?;
        self.spans(tables, sent)?.iter().for_each(|span| tables.set_unpinned(&span.stream.at(&self.host), None));
        let sent = match tables.read_batch(&sent.payload) {
            Ok(batch) => {
                for ((id, stream), (_, delta)) in deltas.into_iter().zip(batch.runs().iter().flat_map(Run::deltas)) {
                    tables.dead().add_dead_letter(id, stream, delta, cause.clone(), sent.time_of(id.number))?;
                }
                sent.clone()
            }
            Err(StoreError::Damaged(_)) => Self::keep_damaged(tables, sent, deltas, &cause)?,
            Err(error) => return Err(error),
        };
        tables.receipts().settle_batch(&self.host, sent.last, None)?;
        self.settled(tables, env, &sent).map(drop)
    }

    /// The host has lost the outcomes of the next deltas, through this one.
    pub(crate) fn give_up_through(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        through: DeltaId,
    ) -> Result<(), PeerError> {
        if self.has_settled(tables, env, through)? {
            return Ok(());
        }
        let acked = tables.sent_batches(&self.host, self.cursors.settled.deltas, self.cursors.acked.deltas, BATCHES)?;
        let is_next = acked.first().is_some_and(|next| next.last.lane == through.lane);
        ensure(is_next, "outcomes came for deltas that are not the next to be settled")?;
        let mut lost =
            acked.iter().take_while(|sent| sent.last.lane == through.lane && sent.last.number <= through.number);
        Ok(lost.try_for_each(|sent| self.give_up(tables, env, sent))?)
    }
}
