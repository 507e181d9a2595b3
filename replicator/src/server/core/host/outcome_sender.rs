//! Sends another server the outcomes of its writes (*deltas*) over one connection: committed,
//! duplicate or rejected.
//!
//! That server is the deltas' *origin*, and this one is their streams' *host*. The host signed each
//! batch's outcomes when it applied the batch, and stored them as its *receipt*. The origin records
//! outcomes strictly in order, so they leave lane by lane and in each lane's order. (A *lane* is
//! the numbered deltas from one start of the origin.) Every frame waits for the sync of what was
//! written before it. If receipts are missing because the host has lost data, the origin is told so
//! instead. The only write here marks the receipts that the origin has acked, which may then be
//! folded into runs of numbers.

use std::collections::VecDeque;

use tidepost_queues::{BatchReceipt, HostTables, Result, Store};
use tidepost_wire::{Batch, DeltaId, Frame, LaneId, LaneOffer, ServerName, encode};

use super::signed_outcomes::signed_outcomes;
use crate::server::core::base::{ConnectionId, Effect, Effects, Env, PeerError, ensure};
use crate::server::core::link::SendProgress;

/// The most frames of outcomes that may be unacked.
const WINDOW: usize = 64;
/// A frame takes no more batches once their outcomes take this many bytes.
const FRAME_TARGET: usize = 64 * 1024;
/// The most batches whose outcomes one frame holds.
const FRAME_BATCHES: usize = 128;
/// The most lanes that may wait for outcomes on one connection, so a peer cannot exhaust memory.
const LANES: usize = 64 * 1024;
/// The most deltas that one frame reports as lost, which bounds the origin's work on dead letters.
const LOST_PER_FRAME: u64 = 256;

/// One lane of the origin, and how far its outcomes have been sent. All three counts are numbers of
/// deltas within the lane.
struct PendingLane {
    lane: LaneId,
    /// The origin has the outcomes through this number, or they are on their way.
    sent: u64,
    /// The origin awaits outcomes through this number.
    length: u64,
    /// The lane had entered the FIFO, the host's inbound queue, through this number when the
    /// connection began. Only the receipts of those deltas can have been lost.
    admitted_at_start: u64,
}

/// What there is to send next for the oldest lane.
enum NextFrame {
    /// The next outcomes, which may be none. `may_have_more` says to look again at once.
    Outcomes { batches: Vec<BatchReceipt>, may_have_more: bool },
    /// The next receipts are lost, up to and including the delta with this number.
    Lost { through: u64 },
}

/// A frame that the origin has not acked.
struct UnackedFrame {
    /// The last delta whose outcome, or its loss, the frame reports.
    last: DeltaId,
    /// The number of receipts in the frame.
    batches: u64,
}

/// The outcomes that one connection still has to carry.
pub(crate) struct OutcomeSender {
    /// The lanes in the origin's order. The newest is never removed, because it may still grow.
    lanes: VecDeque<PendingLane>,
    /// The first lane that the origin's hello listed.
    first_offered: Option<LaneId>,
    unacked: SendProgress<UnackedFrame>,
    /// The number of the FIFO's front entry when there was last nothing to send. New outcomes come
    /// only with a dequeue, so the store is not read again until the front has moved.
    idle_at: Option<u64>,
}

impl OutcomeSender {
    /// Starts from the lanes of the origin's hello. `admitted` says how many deltas of each have
    /// entered the FIFO.
    pub(crate) fn new(tables: &mut HostTables, offers: &[LaneOffer], admitted: &[u64]) -> Self {
        // An offer's floor says which outcomes the origin has recorded, even if the acks for it
        // were lost.
        for offer in offers.iter().filter(|offer| offer.floor > 0) {
            tables.receipts().mark_retirable(offer.lane.delta(offer.floor), 0);
        }
        let lanes = offers.iter().zip(admitted).map(|(offer, &admitted_at_start)| PendingLane {
            lane: offer.lane,
            sent: offer.floor,
            length: offer.length,
            admitted_at_start,
        });
        Self {
            lanes: lanes.collect(),
            first_offered: offers.first().map(|offer| offer.lane),
            unacked: SendProgress::default(),
            idle_at: None,
        }
    }

    /// Whether `lane` was the first in the origin's hello, which has then settled all earlier ones.
    pub(super) fn is_first_offered(&self, lane: LaneId) -> bool {
        self.first_offered == Some(lane)
    }

    /// Takes note that the origin awaits the outcomes of a batch that is about to enter the FIFO.
    pub(super) fn expect(&mut self, batch: &Batch) -> Result<(), PeerError> {
        let last = batch.last();
        match self.lanes.iter_mut().rfind(|pending| pending.lane == last.lane) {
            Some(pending) => pending.length = pending.length.max(last.number),
            None => self.lanes.push_back(PendingLane {
                lane: last.lane,
                sent: batch.first().number - 1,
                length: last.number,
                admitted_at_start: 0,
            }),
        }
        ensure(self.lanes.len() <= LANES, "too many lanes wait for their outcomes")
    }

    /// Takes note that the origin awaits the outcomes of a resent batch, which may be stored
    /// already.
    pub(super) fn expect_again(&mut self, batch: &Batch) -> Result<(), PeerError> {
        self.idle_at = None;
        self.expect(batch)
    }

    /// Takes the origin's ack, which says that it has recorded this many frames on its disk.
    pub(crate) fn acked(&mut self, tables: &mut HostTables, frames: u64) -> Result<(), PeerError> {
        ensure(self.unacked.ack(frames).is_ok(), "an ack covers outcomes that were never sent")?;
        while let Some(frame) = self.unacked.pop_acked() {
            tables.receipts().mark_retirable(frame.last, frame.batches);
        }
        Ok(())
    }

    /// Queues all frames that the window has room for. They leave after the next sync.
    pub(crate) fn send_due(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        origin: &ServerName,
        connection: ConnectionId,
    ) -> Result<()> {
        let front = Some(store.host_fifo().start);
        while self.idle_at != front && self.unacked.len() < WINDOW {
            match self.next_frame(store)? {
                NextFrame::Outcomes { batches, may_have_more } => {
                    if let Some(pending) = self.lanes.front().filter(|_| !batches.is_empty()) {
                        let number = self.unacked.end();
                        let last = pending.lane.delta(pending.sent);
                        self.unacked.push(1, UnackedFrame { last, batches: batches.len() as u64 });
                        let batches = signed_outcomes(env, origin, batches);
                        out.after_sync(
                            store,
                            Effect::Send(connection, Frame::Outcomes { number, batches }),
                        );
                    }
                    if !may_have_more {
                        self.idle_at = front;
                    }
                }
                NextFrame::Lost { through } => {
                    // Such a frame is costly for the origin, so it waits until all others are
                    // acked.
                    if let Some(pending) =
                        self.lanes.front_mut().filter(|_| self.unacked.is_empty())
                    {
                        pending.sent = through.min(pending.sent + LOST_PER_FRAME);
                        let number = self.unacked.end();
                        let last = pending.lane.delta(pending.sent);
                        self.unacked.push(1, UnackedFrame { last, batches: 0 });
                        out.after_sync(
                            store,
                            Effect::Send(connection, Frame::OutcomesLost { number, through: last }),
                        );
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    /// Reads the next receipts of the oldest unfinished lane, and counts those returned as sent.
    fn next_frame(&mut self, store: &Store) -> Result<NextFrame> {
        while self.lanes.len() > 1 && self.lanes[0].is_finished() {
            self.lanes.pop_front();
        }
        let mut batches = Vec::new();
        let Some(pending) = self.lanes.front_mut().filter(|pending| !pending.is_finished()) else {
            return Ok(NextFrame::Outcomes { batches, may_have_more: false });
        };
        let receipts =
            store.batch_receipts_from(pending.lane.delta(pending.sent + 1), FRAME_BATCHES)?;
        if let Some(through) = pending.lost_before(receipts.first().map(|(_, receipt)| receipt))? {
            return Ok(NextFrame::Lost { through });
        }
        let mut bytes = 0;
        for (last, receipt) in receipts {
            if !batches.is_empty() && pending.lost_before(Some(&receipt))?.is_some() {
                return Ok(NextFrame::Outcomes { batches, may_have_more: true });
            }
            let size = match &receipt {
                BatchReceipt::Settled(sealed) => sealed.encoded.len(),
                BatchReceipt::Folded(outcomes) => encode(outcomes).len(),
                BatchReceipt::Waiting { .. } | BatchReceipt::Abandoned(_) => break,
            };
            if pending.is_finished() || bytes >= FRAME_TARGET {
                break;
            }
            bytes += size;
            // This may pass `length`, if the origin was restored to before it merged this batch.
            pending.sent = last;
            batches.push(receipt);
        }
        let may_have_more =
            bytes >= FRAME_TARGET || batches.len() == FRAME_BATCHES || pending.is_finished();
        Ok(NextFrame::Outcomes { batches, may_have_more })
    }
}

impl PendingLane {
    fn is_finished(&self) -> bool {
        self.sent >= self.length
    }

    /// If the deltas just after `sent` have lost their receipts, returns the last of those deltas.
    /// `next` is the first stored receipt after `sent`, if there is one.
    fn lost_before(&self, next: Option<&BatchReceipt>) -> Result<Option<u64>> {
        if self.sent >= self.admitted_at_start {
            return Ok(None);
        }
        let mut last_lost = self.admitted_at_start.min(self.length);
        if let Some(next) = next {
            last_lost = last_lost.min(next.first()? - 1);
        }
        Ok((last_lost > self.sent).then_some(last_lost))
    }
}
