//! Sends an origin the outcomes of its deltas, in the order of its lanes, once they are committed.

use std::collections::VecDeque;

use tidepost_queues::{BatchReceipt, HostTables, Result, Store};
use tidepost_wire::{Batch, DeltaId, Frame, LaneId, LaneOffer, SealedOutcomes};

use crate::server::core::base::{ConnectionId, Effect, Effects, PeerError, ensure};
use crate::server::core::link::SendProgress;

/// Frames of outcomes that may be unacked.
const WINDOW: usize = 64;
/// A frame takes no more batches once it holds this many bytes, or this many batches.
const FRAME_TARGET: usize = 64 * 1024;
const FRAME_BATCHES: usize = 128;
/// Lanes whose outcomes may be owed on one connection.
const LANES: usize = 64 * 1024;
/// The deltas that become dead letters at their origin in one step, if their outcomes are lost.
const FORGOTTEN: u64 = 256;

struct Owed {
    lane: LaneId,
    told: u64,
    length: u64,
    /// How far it had entered the FIFO when the connection began. Only those receipts can be missing.
    held: u64,
}

/// What there is to tell of a lane.
enum News {
    /// And whether there may be more now.
    Outcomes(Vec<SealedOutcomes>, bool),
    /// The receipts through this number are lost.
    Forgotten(u64),
}

pub(crate) struct OutcomeSender {
    /// Oldest first. The newest stays, because it may grow.
    lanes: VecDeque<Owed>,
    first_offered: Option<LaneId>,
    /// For each frame that is not acked: its last delta, and its number of batches.
    unacked: SendProgress<(DeltaId, u64)>,
    /// Where the front of the FIFO stood when there was last nothing to tell.
    idle_at: Option<u64>,
}

impl OutcomeSender {
    pub(crate) fn new(tables: &mut HostTables, offers: &[LaneOffer], held: &[u64]) -> Self {
        // The last acks of an earlier connection may have been lost.
        offers
            .iter()
            .filter(|offer| offer.floor > 0)
            .for_each(|offer| tables.receipts().collected(offer.lane.delta(offer.floor), 0));
        let lanes = offers.iter().zip(held).map(|(offer, &held)| Owed {
            lane: offer.lane,
            told: offer.floor,
            length: offer.length,
            held,
        });
        let first_offered = offers.first().map(|offer| offer.lane);
        Self { lanes: lanes.collect(), first_offered, unacked: SendProgress::default(), idle_at: None }
    }

    pub(super) fn starts_with(&self, lane: LaneId) -> bool {
        self.first_offered == Some(lane)
    }

    /// Takes note that the origin is owed the outcomes of a batch that had come before, and so may have them already.
    pub(super) fn expect_again(&mut self, batch: &Batch) -> Result<(), PeerError> {
        self.idle_at = None;
        self.expect(batch)
    }

    /// The same for a new one. It has none until the front of the FIFO has moved.
    pub(super) fn expect(&mut self, batch: &Batch) -> Result<(), PeerError> {
        let last = batch.last();
        match self.lanes.iter_mut().rfind(|owed| owed.lane == last.lane) {
            Some(owed) => owed.length = owed.length.max(last.number),
            None => self.lanes.push_back(Owed {
                lane: last.lane,
                told: batch.first().number - 1,
                length: last.number,
                held: 0,
            }),
        }
        ensure(self.lanes.len() <= LANES, "too many lanes wait for their outcomes")
    }

    pub(crate) fn acked(&mut self, tables: &mut HostTables, frames: u64) -> Result<(), PeerError> {
        ensure(self.unacked.ack(frames).is_ok(), "an ack covers outcomes that were never sent")?;
        while let Some((last, batches)) = self.unacked.pop_acked() {
            tables.receipts().collected(last, batches);
        }
        Ok(())
    }

    pub(crate) fn send_due(&mut self, store: &Store, out: &mut Effects, connection: ConnectionId) -> Result<()> {
        let front = Some(store.host_fifo().start);
        while self.idle_at != front && self.unacked.len() < WINDOW {
            let (batches, more) = match self.next_news(store)? {
                News::Outcomes(batches, more) => (batches, more),
                News::Forgotten(last) => {
                    if let Some(owed) = self.lanes.front_mut().filter(|_| self.unacked.is_empty()) {
                        owed.told = last.min(owed.told + FORGOTTEN);
                        let through = owed.lane.delta(owed.told);
                        let number = self.unacked.end();
                        self.unacked.push(1, (through, 0));
                        out.after_sync(store, Effect::Send(connection, Frame::Forgotten { number, through }));
                    }
                    break;
                }
            };
            if let Some(owed) = self.lanes.front().filter(|_| !batches.is_empty()) {
                let number = self.unacked.end();
                self.unacked.push(1, (owed.lane.delta(owed.told), batches.len() as u64));
                out.after_sync(store, Effect::Send(connection, Frame::Outcomes { number, batches }));
            }
            if !more {
                self.idle_at = front;
            }
        }
        Ok(())
    }

    fn next_news(&mut self, store: &Store) -> Result<News> {
        while self.lanes.len() > 1 && self.lanes.pop_front_if(|owed| owed.told >= owed.length).is_some() {}
        let Some(owed) = self.lanes.front_mut().filter(|owed| owed.told < owed.length) else {
            return Ok(News::Outcomes(Vec::new(), false));
        };
        let (mut batches, mut bytes) = (Vec::new(), 0);
        let receipts = store.batch_receipts_from(owed.lane.delta(owed.told + 1), FRAME_BATCHES)?;
        if let Some(last) = owed.lost_before(receipts.first().map(|(_, receipt)| receipt))? {
            return Ok(News::Forgotten(last));
        }
        for (last, receipt) in receipts {
            if !batches.is_empty() && owed.lost_before(Some(&receipt))?.is_some() {
                return Ok(News::Outcomes(batches, true));
            }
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
        Ok(News::Outcomes(batches, more))
    }
}

impl Owed {
    /// The last of the deltas that are owed next and have no receipt, given the first receipt after those told.
    fn lost_before(&self, next: Option<&BatchReceipt>) -> Result<Option<u64>> {
        let first = match next {
            _ if self.told >= self.held => return Ok(None),
            Some(BatchReceipt::Settled(sealed)) => BatchReceipt::outcomes(sealed)?.first,
            Some(BatchReceipt::Waiting { spans, .. } | BatchReceipt::Abandoned(spans)) => {
                spans.first().map_or(1, |span| span.first)
            }
            None => u64::MAX,
        };
        Ok(Some((first - 1).min(self.held).min(self.length)).filter(|last| *last > self.told))
    }
}
