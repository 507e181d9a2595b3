//! Sends the writes (*deltas*) that were accepted here to their streams' host over one connection,
//! and takes the host's outcomes for them in order.
//!
//! The deltas wait in signed batches in the *sent log*, the stored queue for that host. The
//! connection's `Exchange` owns a [`DeltaSender`], and asks it for a message whenever there is
//! room. Nothing is sent before the host's *welcome*, its answer to this server's hello, has said
//! where to resume. From there the batches leave in the log's order with none left out. A batch
//! leaves only once it is on disk, and so is the mark that says it may have been sent (see
//! `send_mark`). A damaged batch therefore stops all deltas behind it.

use tidepost_queues::{OriginTables, Result, Store, StoreError, Tally};
use tidepost_wire::Message;

use super::delete_search::DeleteSearch;
use super::outbox::Outbox;
use super::sent_log::OfferedLane;
use crate::api::Event;
use crate::server::core::base::{Effects, Env, PeerError, ensure};

/// The most batches in one message.
const MESSAGE_BATCHES: usize = 64;

/// What the host takes next.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    /// It takes any batches, in a message of about `target` bytes.
    Any { target: u64 },
    /// Its disk is full. It takes a delete with the batches before it, if they fit into `room`.
    TowardsDelete { room: u64 },
}

/// The progress of one connection through the sent log.
pub(crate) struct DeltaSender {
    /// The lanes that this server's hello listed, each of which is the numbered deltas of one start
    /// of this server. The welcome answers them in the same order.
    offers: Vec<OfferedLane>,
    /// The point in the sent log from which the next message starts, or `None` before the welcome.
    position: Option<Tally>,
    /// The description of the damaged batch at which sending has stopped, if it has.
    damage: Option<String>,
    /// How many frames of outcomes have been recorded, which is also the number of the next one.
    outcome_frames: u64,
    delete_search: DeleteSearch,
}

impl DeltaSender {
    pub(crate) fn new(offers: Vec<OfferedLane>) -> Self {
        let delete_search = DeleteSearch::default();
        Self { offers, position: None, damage: None, outcome_frames: 0, delete_search }
    }

    /// Takes the host's welcome, which says how many deltas it has admitted of each offered lane.
    /// A second welcome changes nothing.
    pub(crate) fn welcomed(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        outbox: &mut Outbox,
        admitted: &[u64],
    ) -> Result<(), PeerError> {
        if self.is_welcomed() {
            return Ok(());
        }
        ensure(admitted.len() == self.offers.len(), "a welcome does not answer our hello")?;
        let resume = outbox.welcomed(tables, env, &self.offers, admitted);
        self.position = Some(resume.map_err(PeerError::unreadable)?);
        Ok(())
    }

    pub(crate) fn is_welcomed(&self) -> bool {
        self.position.is_some()
    }

    /// Why no more deltas can be sent, if a damaged batch is in the way.
    pub(crate) fn damage(&self) -> Option<&String> {
        self.damage.as_ref()
    }

    /// Lets sending try again, because the damaged batch may have been replaced.
    pub(crate) fn clear_damage(&mut self) {
        self.damage = None;
    }

    /// How far the log has been sent, or `None` before the welcome and while damage stops it.
    pub(crate) fn sent_through(&self) -> Option<Tally> {
        self.position.filter(|_| self.damage.is_none())
    }

    /// Takes the next message, with the point in the log at which it ends.
    pub(crate) fn next(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        outbox: &mut Outbox,
        wanted: Wanted,
    ) -> Result<Option<(Message, Tally)>> {
        let Some(mut position) = self.sent_through() else {
            return Ok(None);
        };
        // Outcomes that came through a relay may have settled batches that this link has not sent.
        if position.deltas < outbox.cursors.settled.deltas {
            position = outbox.cursors.settled;
            self.position = Some(position);
        }
        let target = match wanted {
            Wanted::Any { target } => target,
            Wanted::TowardsDelete { room } => {
                let search = &mut self.delete_search;
                if !search.leads_to_delete(tables, out, outbox, position.deltas, room)? {
                    return Ok(None);
                }
                // Each batch goes alone, so that none beyond the delete is sent.
                0
            }
        };
        match message_after(outbox, tables, env, position.deltas, target) {
            Ok(Some((message, end))) => {
                self.position = Some(end);
                Ok(Some((message, end)))
            }
            Ok(None) => Ok(None),
            // Only the deltas stop. The link stays up for history, acks and outcomes.
            Err(error @ StoreError::Damaged(_)) => {
                outbox.sending_stuck_at(tables, position);
                let detail = describe_damage(outbox, tables, position.deltas, &error);
                self.damage = Some(detail.clone());
                out.report(Event::Unsendable { peer: outbox.host.clone(), detail });
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Calls `settle` for the frame of outcomes with this number if it is the next one. A repeated
    /// frame is ignored, and one that skips ahead is a protocol error.
    pub(crate) fn take_outcomes(
        &mut self,
        number: u64,
        settle: impl FnOnce() -> Result<(), PeerError>,
    ) -> Result<(), PeerError> {
        if number < self.outcome_frames {
            return Ok(());
        }
        ensure(number == self.outcome_frames && self.is_welcomed(), "outcomes came out of order")?;
        settle()?;
        self.outcome_frames += 1;
        Ok(())
    }

    /// The number of frames of outcomes that have been recorded on this connection.
    pub(crate) fn outcome_frames(&self) -> u64 {
        self.outcome_frames
    }
}

/// Reads the batches after `offset` that may be sent, as a message of about `target` bytes. Returns
/// it with the point in the log at which it ends.
fn message_after(
    outbox: &Outbox,
    store: &Store,
    env: &Env,
    offset: u64,
    target: u64,
) -> Result<Option<(Message, Tally)>> {
    let mark = outbox.send_mark();
    if offset >= mark.synced_end() {
        return Ok(None);
    }
    let first = store.sent_batch_after(&outbox.host, offset)?;
    if !mark.covers(&first) {
        return Ok(None);
    }
    let start = first.start();
    let mut end = first.end;
    let mut batches = vec![outbox.sealed_bytes(store, env, &first)?];
    // A first batch of half the target goes alone, which saves a scan of the log.
    if (end - start).bytes < target / 2 {
        for batch in
            store.sent_batches(&outbox.host, end.deltas, mark.synced_end(), MESSAGE_BATCHES - 1)?
        {
            if (batch.end - start).bytes > target || !mark.covers(&batch) {
                break;
            }
            // An unreadable batch ends the message, and is reported when it is the first of one.
            let Ok(bytes) = outbox.sealed_bytes(store, env, &batch) else { break };
            batches.push(bytes);
            end = batch.end;
        }
    }
    Ok(Some((Message::Deltas(batches), end)))
}

/// Says that the queue is stuck after `offset`, and at which delta if that can still be read.
fn describe_damage(outbox: &Outbox, store: &Store, offset: u64, error: &StoreError) -> String {
    let stuck = store.sent_batch_after(&outbox.host, offset);
    // The id only improves the message, so a failure to read it is ignored.
    let deltas = stuck.and_then(|sent| outbox.deltas_of(store, &sent)).unwrap_or_default();
    let at = deltas.first().map_or(String::new(), |(id, _)| format!(" at {id}"));
    format!("the outbound queue for {} is stuck{at}: {error}", outbox.host)
}
