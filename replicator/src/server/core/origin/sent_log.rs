//! A batch in the sent log whose bytes are damaged. Its receipt still says what it held, so each of
//! its deltas can be named, and its bytes stay on disk for whoever can mend them.

use tidepost_queues::{BatchReceipt, DeadCause, OriginTables, Result, SentBatch, Span, Store, StoreError};
use tidepost_wire::{Batch, BatchHeader, DeltaId, Run, Slot, StreamRef};

use super::outbox::Outbox;
use crate::server::core::base::Env;

impl Outbox {
    pub(super) fn spans(&self, store: &Store, sent: &SentBatch) -> Result<Vec<Span>> {
        match store.batch_receipt(sent.last)? {
            Some(BatchReceipt::Waiting { spans, .. }) => Ok(spans),
            _ => Err(StoreError::Damaged(format!("the receipt of {}", sent.last))),
        }
    }

    /// The deltas of an unsettled batch that were not dropped.
    pub(crate) fn deltas_of(&self, store: &Store, sent: &SentBatch) -> Result<Vec<(DeltaId, StreamRef)>> {
        let spans = self.spans(store, sent)?;
        let each = spans.iter().flat_map(|span| (span.first..=span.last).map(move |number| (number, span)));
        let kept = each.filter(|(number, span)| !span.is_dropped(*number));
        Ok(kept.map(|(number, span)| (sent.last.lane.delta(number), span.stream.at(&self.host))).collect())
    }

    /// Makes dead letters of these deltas, which point at the damaged bytes. Gives the batch as it is
    /// to be stored from now on, so that those bytes are never removed.
    pub(crate) fn keep_damaged(
        tables: &mut OriginTables,
        sent: &SentBatch,
        deltas: impl IntoIterator<Item = (DeltaId, StreamRef)>,
        cause: &DeadCause,
    ) -> Result<SentBatch> {
        for (id, stream) in deltas {
            tables.dead().add_damaged_letter(id, stream, sent.payload, cause.clone(), sent.time_of(id.number))?;
        }
        Ok(sent.with_payload_kept())
    }

    /// A batch of no-ops that can stand in the place of `sent`.
    pub(crate) fn no_op_batch(&self, store: &Store, env: &Env, sent: &SentBatch) -> Result<Batch> {
        let runs = self.spans(store, sent)?.into_iter().map(|Span { stream, first, last, .. }| Run {
            stream,
            first,
            slots: vec![Slot::Dropped; (last - first + 1) as usize],
        });
        // A lane before this one that has left the log is settled, and need not be waited for.
        let start = sent.start().deltas;
        let before = (sent.last.number == sent.deltas && start > self.cursors.floor.deltas)
            .then(|| store.sent_batch_ending(&self.host, start));
        let (origin, follows) = (env.name().clone(), before.transpose()?.map(|before| before.last));
        let header = BatchHeader { origin, host: self.host.clone(), lane: sent.last.lane, follows, lamport: 0 };
        Ok(Batch::seal(header, runs.collect(), &env.key))
    }
}
