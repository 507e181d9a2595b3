//! Sends an origin the outcomes of its deltas, in the order of its lanes, once they are committed.

use std::collections::VecDeque;

use tidepost_queues::{BatchReceipt, Result};
use tidepost_wire::{Batch, Frame, LaneId, LaneOffer, SealedOutcomes};

use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Effect, Trouble, ensure};

/// Frames of outcomes that may be unacked.
const WINDOW: u64 = 64;
/// A frame takes no more batches once it holds this many bytes, or this many batches.
const FRAME_TARGET: usize = 64 * 1024;
const FRAME_BATCHES: usize = 128;
/// Lanes whose outcomes may be owed on one connection.
const LANES: usize = 64 * 1024;

struct Owed {
    lane: LaneId,
    told: u64,
    length: u64,
}

pub(crate) struct Teller {
    /// Oldest first. The newest stays, because it may grow.
    lanes: VecDeque<Owed>,
    first_offered: Option<LaneId>,
    frames: u64,
    acked: u64,
    /// Where the front of the FIFO stood when there was last nothing to tell.
    idle_at: Option<u64>,
}

impl Teller {
    pub(crate) fn new(offers: &[LaneOffer]) -> Self {
        let lanes = offers.iter().map(|offer| Owed { lane: offer.lane, told: offer.floor, length: offer.length });
        let first_offered = offers.first().map(|offer| offer.lane);
        Self { lanes: lanes.collect(), first_offered, frames: 0, acked: 0, idle_at: None }
    }

    pub(super) fn starts_with(&self, lane: LaneId) -> bool {
        self.first_offered == Some(lane)
    }

    /// Takes note that the origin is owed the outcomes of this batch.
    pub(super) fn expect(&mut self, batch: &Batch) -> Result<(), Trouble> {
        let last = batch.last();
        self.idle_at = None;
        match self.lanes.iter_mut().rfind(|owed| owed.lane == last.lane) {
            Some(owed) => owed.length = owed.length.max(last.number),
            None => self.lanes.push_back(Owed { lane: last.lane, told: batch.first().number - 1, length: last.number }),
        }
        ensure(self.lanes.len() <= LANES, "too many lanes wait for their outcomes")
    }

    pub(crate) fn acked(&mut self, frames: u64) -> Result<(), Trouble> {
        self.acked = self.acked.max(frames);
        ensure(frames <= self.frames, "an ack covers outcomes that were never sent")
    }

    pub(crate) fn tell(&mut self, cx: &mut Context, connection: ConnectionId) -> Result<()> {
        let front = Some(cx.store.host_fifo().start);
        while self.idle_at != front && self.frames - self.acked < WINDOW {
            let (batches, more) = self.next_batches(cx)?;
            if !batches.is_empty() {
                cx.after_sync(Effect::Say(connection, Frame::Outcomes { number: self.frames, batches }));
                self.frames += 1;
            }
            if !more {
                self.idle_at = front;
            }
        }
        Ok(())
    }

    /// The next outcomes of one lane, and whether there may be more now.
    fn next_batches(&mut self, cx: &Context) -> Result<(Vec<SealedOutcomes>, bool)> {
        while self.lanes.len() > 1 && self.lanes.pop_front_if(|owed| owed.told >= owed.length).is_some() {}
        let Some(owed) = self.lanes.front_mut().filter(|owed| owed.told < owed.length) else {
            return Ok((Vec::new(), false));
        };
        let (mut batches, mut bytes) = (Vec::new(), 0);
        for (last, receipt) in cx.store.batch_receipts_from(owed.lane.delta(owed.told + 1), FRAME_BATCHES)? {
            match receipt {
                // It may reach beyond the lane of an origin that was copied before this batch was gathered.
                BatchReceipt::Settled(sealed) if owed.told < owed.length && bytes < FRAME_TARGET => {
                    bytes += sealed.encoded.len();
                    owed.told = last;
                    batches.push(sealed);
                }
                _ => break,
            }
        }
        let more = bytes >= FRAME_TARGET || batches.len() == FRAME_BATCHES || owed.told >= owed.length;
        Ok((batches, more))
    }
}
