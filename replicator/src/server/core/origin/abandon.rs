//! Deltas that will never have an outcome become dead letters that say so.

use tidepost_queues::{DeadCause, Result, SentBatch, StoreError};
use tidepost_wire::{DeltaId, Run};

use super::outbox::Outbox;
use crate::server::core::base::{Context, PeerError, ensure};

/// The batches that a host may give up with one word.
const BATCHES: usize = 1024;

impl Outbox {
    /// Gives up the oldest unsettled batch.
    pub(crate) fn give_up(&mut self, cx: &mut Context, sent: &SentBatch) -> Result<()> {
        let cause = DeadCause::Abandoned { may_have_been_sent: self.cursors.may_have_sent(sent) };
        let deltas = self.deltas_of(cx, sent)?;
        self.spans(cx, sent)?.iter().for_each(|span| cx.store.set_unpinned(&span.stream.at(&self.host), None));
        let sent = match cx.store.read_batch(&sent.payload) {
            Ok(batch) => {
                for ((id, stream), (_, delta)) in deltas.into_iter().zip(batch.runs().iter().flat_map(Run::deltas)) {
                    cx.store.add_dead_letter(id, stream, delta, cause.clone(), sent.time_of(id.number))?;
                }
                sent.clone()
            }
            Err(StoreError::Damaged(_)) => Self::keep_damaged(cx, sent, deltas, &cause)?,
            Err(error) => return Err(error),
        };
        cx.store.settle_batch(&self.host, sent.last, None)?;
        self.settled(cx, &sent).map(drop)
    }

    /// The host has lost the outcomes of the next deltas, through this one.
    pub(crate) fn give_up_through(&mut self, cx: &mut Context, through: DeltaId) -> Result<(), PeerError> {
        if self.has_settled(cx, through)? {
            return Ok(());
        }
        let acked =
            cx.store.sent_batches(&self.host, self.cursors.settled.deltas, self.cursors.acked.deltas, BATCHES)?;
        let is_next = acked.first().is_some_and(|next| next.last.lane == through.lane);
        ensure(is_next, "outcomes came for deltas that are not the next to be settled")?;
        let mut lost =
            acked.iter().take_while(|sent| sent.last.lane == through.lane && sent.last.number <= through.number);
        Ok(lost.try_for_each(|sent| self.give_up(cx, sent))?)
    }
}
