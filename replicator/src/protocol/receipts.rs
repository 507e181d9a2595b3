//! Telling how far a delta has come.

use std::time::Duration;

use tidepost_queues::{BatchReceipt, Result, Span};
use tidepost_wire::{DeltaId, StreamName};

use super::origin::Waiter;
use super::{Core, Reply, Ticket};
use crate::{Progress, Receipt};

impl Core {
    pub(super) fn watch(&mut self, ticket: Ticket, id: DeltaId, wait: Duration) -> Result<()> {
        match self.receipt(id)? {
            Some(receipt)
                if wait.is_zero()
                    || self.stopping
                    || matches!(receipt.progress, Progress::Settled(_) | Progress::Unknown) =>
            {
                self.cx.reply(ticket, Reply::Receipt(receipt));
            }
            Some(receipt) => {
                let deadline = self.cx.elapsed().saturating_add(wait);
                self.shared.waiters.add(ticket, Waiter { receipt, deadline, is_write: false, made_it: false });
            }
            None => self.cx.reply(ticket, Reply::Unknown),
        }
        Ok(())
    }

    /// Answers the waiters whose time is up at `now`.
    pub(super) fn expire_waiters(&mut self, now: Duration) -> Result<()> {
        while let Some((ticket, known)) = self.shared.waiters.expired(now) {
            let receipt = self.receipt(known.id)?.unwrap_or(known);
            self.cx.reply(ticket, Reply::Receipt(receipt));
        }
        Ok(())
    }

    fn receipt(&self, id: DeltaId) -> Result<Option<Receipt>> {
        let store = &self.cx.store;
        let (Some(lane), Some((_, batch))) = (store.lane(id.lane)?, store.batch_receipts_from(id, 1)?.pop()) else {
            return Ok(None);
        };
        let found = match batch {
            BatchReceipt::Waiting { spans, sent_end, .. } => {
                let acked = store.outbox_cursors(&lane.host)?.acked.deltas;
                let progress = if sent_end.is_some_and(|end| end > acked) { Progress::Queued } else { Progress::Acked };
                stream_of(spans, id).map(|stream| (stream, progress))
            }
            BatchReceipt::Abandoned(spans) => stream_of(spans, id).map(|stream| (stream, Progress::Unknown)),
            BatchReceipt::Settled(sealed) => {
                let outcomes = BatchReceipt::outcomes(&sealed)?;
                let found = outcomes.iter().find(|(number, ..)| *number == id.number);
                found.map(|(_, run, outcome)| (run.stream.clone(), Progress::Settled(outcome.clone())))
            }
        };
        Ok(found.map(|(stream, progress)| Receipt { id, stream: stream.at(&lane.host), progress }))
    }
}

fn stream_of(spans: Vec<Span>, id: DeltaId) -> Option<StreamName> {
    spans.into_iter().find(|span| (span.first..=span.last).contains(&id.number)).map(|span| span.stream)
}
