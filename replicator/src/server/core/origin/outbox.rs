//! The outbound queue to one host, and its unsettled deltas: two cursors over the sent log.

use std::time::Duration;

use tidepost_queues::{BatchReceipt, OriginTables, OutboxCursors, Result, SentBatch, Store, Tally};
use tidepost_wire::{Batch, LaneOffer, Message, Outcomes, ServerName, limits};

use super::gather::Loose;
use crate::api::{Event, Step};
use crate::server::core::base::{Effect, Effects, Env, Milestone, PeerError, SentLogMarks, ensure};

/// A lane that a hello listed, with the offset in the sent log at which it starts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OfferedLane {
    pub(crate) lane: LaneOffer,
    start: u64,
}

pub(crate) struct Outbox {
    pub(super) host: ServerName,
    pub(super) cursors: OutboxCursors,
    /// When the kept deltas are next looked at.
    pub(super) expire_at: Duration,
    pub(super) synced: SentLogMarks,
    /// How far into the log deltas are marked as sent. It is zero while the link does not move.
    pub(super) reach_bytes: u64,
    /// The outbound queue holds only no-ops before this offset, and whether it holds a delta just after it.
    pub(super) void_through: u64,
    pub(super) has_found_oldest: bool,
    pub(super) loose: Loose,
    end_at_start: u64,
    /// Since when the next outcome has been due.
    awaited_since: Duration,
}

impl Outbox {
    pub(crate) fn load(store: &Store, env: &Env, out: &mut Effects, host: &ServerName) -> Result<Self> {
        let cursors = store.outbox_cursors(host)?;
        let (expire_at, synced, reach_bytes, void_through, has_found_oldest, awaited_since) = Default::default();
        let mut outbox = Self {
            host: host.clone(),
            cursors,
            expire_at,
            synced,
            reach_bytes,
            void_through,
            has_found_oldest,
            loose: Loose::default(),
            end_at_start: cursors.end.deltas,
            awaited_since,
        };
        outbox.note_key(env);
        outbox.await_sync(store, out);
        Ok(outbox)
    }

    pub(super) fn await_sync(&self, store: &Store, out: &mut Effects) {
        let synced = SentLogMarks { end: self.cursors.end.deltas, exposed_bytes: self.cursors.exposed_bytes };
        out.after_sync(store, Effect::Reached(Milestone::Queued(self.host.clone(), synced)));
    }

    pub(crate) fn cursors(&self) -> &OutboxCursors {
        &self.cursors
    }

    /// Step 1. A crash before the sync loses the batch, and nobody has been told that it was queued.
    pub(crate) fn enqueue(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        batch: &Batch,
    ) -> Result<()> {
        self.gather_before(tables, env, batch)?;
        tables.enqueue_outbound(batch, env.steady(), &mut self.cursors)?;
        self.expose(tables);
        self.await_sync(tables, out);
        out.after_sync(tables, Effect::Report(Event::Step(Step::Queued)));
        Ok(())
    }

    pub(crate) fn synced(&mut self, synced: SentLogMarks) {
        // The mark may have been taken back while this was on its way to the disk.
        self.synced = SentLogMarks { exposed_bytes: synced.exposed_bytes.min(self.cursors.exposed_bytes), ..synced };
    }

    /// False just after it is loaded, until it knows that its unsettled batches are on disk.
    pub(crate) fn may_settle(&self) -> bool {
        self.synced.end >= self.end_at_start
    }

    /// The lanes for a hello, from that of the last settled delta on.
    pub(crate) fn offers(&self, store: &Store) -> Result<Vec<OfferedLane>> {
        let OutboxCursors { settled, acked, end, lane_start, .. } = self.cursors;
        let lanes = store.own_lanes(&self.host, lane_start, limits::HELLO_LANES + 1)?;
        let ends = lanes.iter().skip(1).map(|next| next.start).chain([end.deltas]);
        let offers = lanes.iter().zip(ends).take(limits::HELLO_LANES).map(|(own, end)| {
            let length = end - own.start;
            let [floor, acked] = [settled, acked].map(|cursor| cursor.deltas.saturating_sub(own.start).min(length));
            OfferedLane { lane: LaneOffer { lane: own.lane, floor, acked, length }, start: own.start }
        });
        Ok(offers.collect())
    }

    /// Takes the host's word for what it holds of each lane, and gives the point to send from.
    /// That is before what was once acked if the host has lost some of it.
    pub(super) fn welcomed(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        offers: &[OfferedLane],
        held: &[u64],
    ) -> Result<Tally> {
        self.awaited_since = env.elapsed();
        let mut offset = self.cursors.settled.deltas;
        for (offer, held) in offers.iter().zip(held) {
            offset = offset.max(offer.start + offer.lane.length.min(*held));
            if *held < offer.lane.length {
                break;
            }
        }
        let end = self.cursors.end;
        let acked = if offset < end.deltas { tables.sent_batch_after(&self.host, offset)?.start() } else { end };
        if acked.deltas < self.cursors.acked.deltas {
            self.cursors.dropped_acked -= self.dropped_between(tables, acked.deltas, self.cursors.acked.deltas)?;
            (self.cursors.acked, self.void_through, self.has_found_oldest) = (acked, 0, false);
            tables.set_outbox_cursors(&self.host, &self.cursors);
        }
        self.acked(tables, env, acked).map(|_| acked)
    }

    /// The next message after `offset`, of about `target` bytes, with the point in the log at which it ends.
    pub(super) fn message_after(
        &self,
        store: &Store,
        env: &Env,
        offset: u64,
        target: u64,
    ) -> Result<Option<(Message, Tally)>> {
        if offset >= self.synced.end {
            return Ok(None);
        }
        let first = store.sent_batch_after(&self.host, offset)?;
        let may_send = |batch: &SentBatch| batch.start().bytes < self.synced.exposed_bytes;
        if !may_send(&first) {
            return Ok(None);
        }
        let (start, mut end, mut batches) = (first.start(), first.end, vec![self.sealed(store, env, &first)?]);
        if (end - start).bytes < target / 2 {
            let following = store.sent_batches(&self.host, end.deltas, self.synced.end, 63)?;
            for batch in following.iter().take_while(|batch| (batch.end - start).bytes <= target && may_send(batch)) {
                // One that cannot be read is named when it is the first of its message.
                let Ok(bytes) = self.sealed(store, env, batch) else { break };
                batches.push(bytes);
                end = batch.end;
            }
        }
        Ok(Some((Message::Deltas(batches), end)))
    }

    /// Takes deltas out of the outbound queue, and gives their number.
    pub(crate) fn acked(&mut self, tables: &mut OriginTables, env: &Env, end: Tally) -> Result<u64> {
        let before = self.cursors.outbound();
        if self.cursors.acked == self.cursors.settled {
            self.awaited_since = env.elapsed();
        }
        if end.deltas > self.cursors.acked.deltas {
            self.cursors.dropped_acked += self.dropped_between(tables, self.cursors.acked.deltas, end.deltas)?;
            (self.cursors.acked, self.has_found_oldest) = (end, false);
            tables.set_outbox_cursors(&self.host, &self.cursors);
        }
        Ok((before - self.cursors.outbound()).deltas)
    }

    /// The oldest unsettled batch with its outcomes, if `outcomes` are one for each of its deltas.
    ///
    /// They are for several batches if this directory is a copy from before those were gathered, and may
    /// then go on beyond the end of their lane.
    pub(crate) fn batches_for(
        &self,
        store: &Store,
        mut outcomes: Outcomes,
    ) -> Result<Vec<(SentBatch, Outcomes)>, PeerError> {
        let unexpected = "outcomes came for deltas that are not the next to be settled";
        let (mut offset, mut parts) = (self.cursors.settled.deltas, Vec::new());
        while offset < self.synced.end && !outcomes.runs.is_empty() {
            let batch = store.sent_batch_after(&self.host, offset)?;
            if batch.last.lane != outcomes.lane {
                break;
            }
            let Some(BatchReceipt::Waiting { spans, .. }) = store.batch_receipt(batch.last)? else {
                return Err(PeerError::protocol(unexpected));
            };
            let part = outcomes.take_first(batch.deltas as usize);
            let ours = spans.iter().flat_map(|span| (span.first..=span.last).map(|number| (number, &span.stream)));
            ensure(ours.eq(part.iter().map(|(number, run, _)| (number, &run.stream))), unexpected)?;
            offset = batch.end.deltas;
            parts.push((batch, part));
        }
        // Only the lane of an earlier start can have been longer than it is here.
        let may_be_longer = self.cursors.newest.is_none_or(|newest| newest.lane != outcomes.lane)
            || self.cursors.end.deltas == self.end_at_start;
        ensure(!parts.is_empty() && (outcomes.runs.is_empty() || may_be_longer), unexpected).map(|()| parts)
    }

    /// Moves past the oldest unsettled batch. An outcome is an ack too; gives the deltas it acked.
    pub(crate) fn settled(&mut self, tables: &mut OriginTables, env: &Env, batch: &SentBatch) -> Result<u64> {
        let acked = self.acked(tables, env, batch.end)?;
        tables.settle_sent(&self.host, batch, env.steady(), &mut self.cursors);
        self.awaited_since = env.elapsed();
        Ok(acked)
    }

    /// How long the host has owed an outcome and given none.
    pub(crate) fn outcome_wait(&self, now: Duration) -> Option<Duration> {
        (self.cursors.unsettled().deltas > 0).then(|| now - self.awaited_since)
    }
}
