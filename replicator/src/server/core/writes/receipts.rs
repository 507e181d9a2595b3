//! Telling how far a delta has come.

use std::time::Duration;

use tidepost_queues::{BatchReceipt, Result, Rows, Span, Waits};
use tidepost_wire::{DeltaId, Outcome, Rejection, StreamName};

use crate::api::{Progress, Receipt};
use crate::server::core::Core;
use crate::server::core::base::{Reply, Ticket};
use crate::server::core::origin::Waiter;

impl Core {
    pub(crate) fn watch(&mut self, ticket: Ticket, id: DeltaId, wait: Duration) -> Result<()> {
        if self.store.is_retired(id)? {
            self.out.reply(&self.store, ticket, Reply::Archived);
            return Ok(());
        }
        match read_receipt(&self.store, id)? {
            Some(receipt)
                if wait.is_zero()
                    || self.stopping
                    || matches!(receipt.progress, Progress::Settled(_) | Progress::Unknown) =>
            {
                self.out.reply(&self.store, ticket, Reply::Receipt(receipt));
            }
            Some(receipt) => {
                let deadline = self.env.elapsed().saturating_add(wait);
                self.shared.waiters.add(ticket, Waiter { receipt, deadline, is_write: false, is_submitter: false });
            }
            None => self.out.reply(&self.store, ticket, Reply::Unknown),
        }
        Ok(())
    }

    /// Answers the waiters whose time is up at `now`.
    pub(crate) fn expire_waiters(&mut self, now: Duration) -> Result<()> {
        while let Some((ticket, known)) = self.shared.waiters.expired(now) {
            let is_settled = matches!(known.progress, Progress::Settled(_));
            let latest = if is_settled { None } else { read_receipt(&self.store, known.id)? };
            let receipt = Receipt { progress: latest.map_or(known.progress, |latest| latest.progress), ..known };
            self.out.reply(&self.store, ticket, Reply::Receipt(receipt));
        }
        Ok(())
    }
}

pub fn read_receipt(store: &Rows, id: DeltaId) -> Result<Option<Receipt>> {
    let (Some(lane), Some((_, batch))) = (store.lane(id.lane)?, store.batch_receipts_from(id, 1)?.pop()) else {
        return Ok(None);
    };
    let found = match batch {
        BatchReceipt::Waiting { spans, waits, .. } => {
            let cursors = store.outbox_cursors(&lane.host)?;
            let progress = match waits {
                Waits::Sent(end) if end > cursors.acked.deltas.max(cursors.relayed) => Progress::Queued,
                Waits::Sent(end) if end > cursors.acked.deltas => Progress::Relayed,
                _ => Progress::Acked,
            };
            unless_dropped(spans, id, progress)
        }
        BatchReceipt::Abandoned(spans) => unless_dropped(spans, id, Progress::Unknown),
        BatchReceipt::Settled(sealed) => {
            let outcomes = BatchReceipt::outcomes(&sealed)?;
            let found = outcomes.iter().find(|(number, ..)| *number == id.number);
            let untaken = store.untaken(id)?.map(Outcome::Rejected);
            found.map(|(_, run, outcome)| (run.stream.clone(), Progress::Settled(untaken.unwrap_or(outcome.clone()))))
        }
    };
    Ok(found.map(|(stream, progress)| Receipt::new(id, stream.at(&lane.host), progress)))
}

fn unless_dropped(spans: Vec<Span>, id: DeltaId, progress: Progress) -> Option<(StreamName, Progress)> {
    let span = spans.into_iter().find(|span| span.holds(id.number))?;
    let progress =
        if span.is_dropped(id.number) { Progress::Settled(Outcome::Rejected(Rejection::Dropped)) } else { progress };
    Some((span.stream, progress))
}
