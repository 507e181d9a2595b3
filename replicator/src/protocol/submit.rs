//! Requests from applications: accepting a delta, and telling how far one has come.

use std::time::Duration;

use tidepost_queues::{BatchReceipt, Result, Unpinned, UnsettledKey};
use tidepost_wire::{Change, Condition, Delta, DeltaId, ServerName, StreamRef};

use super::origin::{Waiter, pin};
use super::peer::Peer;
use super::{Core, Mode, Reply, Ticket};
use crate::{Event, LinkState, Progress, Receipt, Refusal, Submission};

impl Core {
    pub(super) fn submit(&mut self, ticket: Ticket, submission: Submission) -> Result<()> {
        let Submission { stream, change, records, key, wait } = submission;
        let mut conditions: Vec<_> = key.map(Condition::Once).into_iter().collect();
        if self.mode != Mode::Inspect
            && self.peers.get(&stream.host).is_some_and(|host| host.queues.copies(&stream.name))
        {
            conditions.extend(pin(&mut self.cx, &stream, &change)?);
        }
        let delta = Delta::new(change, conditions, records);
        let unsettled = key.map(|key| self.cx.store.unsettled_key(&stream, key)).transpose()?.flatten();
        let (id, made_it) = match unsettled {
            Some(first) if first.records == delta.records().hash() => {
                self.cx.report(Event::Duplicates { from: self.cx.name().clone(), deltas: 1 });
                self.shared.waiters.joined(first.id);
                (first.id, false)
            }
            Some(_) => return self.refuse(ticket, Refusal::KeyReused),
            None => match self.refusal(&stream, &delta)? {
                Some(refusal) => return self.refuse(ticket, refusal),
                None => (self.accept(&stream, delta)?, true),
            },
        };
        let (progress, outcome_is_near) = match self.peers.get(&stream.host) {
            Some(host) => (Progress::Queued, self.mode == Mode::Serve && host.is_near()),
            None => (Progress::Acked, !self.cx.store.paused()),
        };
        let receipt = Receipt { id, stream, progress };
        if outcome_is_near && !wait.is_zero() {
            let deadline = self.cx.elapsed().saturating_add(wait);
            self.shared.waiters.add(ticket, Waiter { receipt, deadline, is_write: true, made_it });
        } else {
            self.cx.reply(ticket, Reply::Receipt(receipt));
        }
        Ok(())
    }

    fn refuse(&mut self, ticket: Ticket, refusal: Refusal) -> Result<()> {
        let reason = match &refusal {
            Refusal::NotAPeer(_) => "not_a_peer",
            Refusal::NotGranted(_) | Refusal::Unwelcome(_) => "not_granted",
            Refusal::TooLarge { .. } => "too_large",
            Refusal::QueueFull { .. } => "queue_full",
            Refusal::KeyReused => "key_reused",
            Refusal::Incoherent => "malformed",
            Refusal::NotWriting => "not_writing",
        };
        self.cx.report(Event::Refused { peer: None, reason, detail: format!("a write: {refusal}") });
        self.cx.act(super::Action::Reply(ticket, Reply::Refused(refusal)));
        Ok(())
    }

    fn refusal(&self, stream: &StreamRef, delta: &Delta) -> Result<Option<Refusal>> {
        let (host, settings) = (&stream.host, &self.cx.settings);
        let waiting = match self.peers.get(host) {
            _ if self.mode == Mode::Inspect || self.stopping => return Ok(Some(Refusal::NotWriting)),
            _ if !delta.is_coherent() => return Ok(Some(Refusal::Incoherent)),
            Some(peer) => match refusal_by(peer, stream, delta) {
                Some(refusal) => return Ok(Some(refusal)),
                None => (peer.queues.outbox.cursors().end - peer.queues.outbox.cursors().settled).bytes,
            },
            None if host != self.cx.name() => return Ok(Some(Refusal::NotAPeer(host.clone()))),
            None => {
                let (records, limit) = (delta.records(), settings.max_delta);
                // The body holds separators too, so only a long one has to be measured.
                let bytes = if records.body().len() as u64 > limit { records.check().unwrap_or(0) as u64 } else { 0 };
                if bytes > limit {
                    return Ok(Some(Refusal::TooLarge { bytes, limit }));
                }
                self.cx.store.host_fifo_share(host)
            }
        };
        // Whatever its size, so that a small delta never slips in behind a large one that was refused.
        let bytes = waiting + self.lanes.unsealed_bytes(host) + self.cx.store.dead_tally(host)?.bytes;
        let limit = settings.outbound_bytes;
        Ok((bytes >= limit).then(|| Refusal::QueueFull { host: host.clone(), bytes, limit }))
    }

    fn accept(&mut self, stream: &StreamRef, delta: Delta) -> Result<DeltaId> {
        if self.lanes.is_full(&stream.host, &delta) {
            self.seal(&stream.host)?;
        }
        let key = delta.idempotency_key().map(|key| (key, delta.records().hash()));
        let reshapes = delta.change().creates().is_some() || *delta.change() == Change::Delete;
        let id = self.lanes.add(&mut self.cx, stream, delta);
        if let Some((key, records)) = key {
            self.cx.store.set_unsettled_key(stream, key, &UnsettledKey { records, id });
        }
        if reshapes && stream.host != *self.cx.name() {
            self.cx.store.set_unpinned(stream, Some(Unpinned::UntilSettled(id)));
        }
        Ok(id)
    }

    pub(super) fn seal_all(&mut self) -> Result<()> {
        self.lanes.unsealed().iter().try_for_each(|host| self.seal(host))
    }

    /// Deltas for a stream hosted here go straight into the FIFO, like any others that arrive.
    fn seal(&mut self, host: &ServerName) -> Result<()> {
        let Some(batch) = self.lanes.seal(&self.cx, host)? else {
            return Ok(());
        };
        match self.peers.get_mut(host) {
            Some(peer) => peer.queues.outbox.enqueue(&mut self.cx, &batch),
            None => {
                self.cx.store.set_batch_receipt(batch.last(), BatchReceipt::submitted(&batch, None));
                self.shared.fifo.enqueue(&mut self.cx, batch, Vec::new())
            }
        }
    }

    pub(super) fn watch(&mut self, ticket: Ticket, id: DeltaId, wait: Duration) -> Result<()> {
        match self.receipt(id)? {
            Some(receipt) if wait.is_zero() || self.stopping || matches!(receipt.progress, Progress::Settled(_)) => {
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
                let span = spans.into_iter().find(|span| (span.first..=span.last).contains(&id.number));
                span.map(|span| (span.stream, progress))
            }
            BatchReceipt::Settled(sealed) => {
                let outcomes = BatchReceipt::outcomes(&sealed)?;
                let found = outcomes.iter().find(|(number, ..)| *number == id.number);
                found.map(|(_, run, outcome)| (run.stream.clone(), Progress::Settled(outcome.clone())))
            }
        };
        Ok(found.map(|(stream, progress)| Receipt { id, stream: stream.at(&lane.host), progress }))
    }
}

/// A write is refused only on the host's word. While that is not known, it is queued.
fn refusal_by(host: &Peer, stream: &StreamRef, delta: &Delta) -> Option<Refusal> {
    match host.exchange() {
        Some(exchange) => {
            (!exchange.grants().may_submit(&stream.name, delta)).then(|| Refusal::NotGranted(stream.clone()))
        }
        None => (host.state() == LinkState::Refused).then(|| Refusal::Unwelcome(stream.host.clone())),
    }
}
