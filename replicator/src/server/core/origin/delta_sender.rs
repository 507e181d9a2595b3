//! Step 1 on one connection: the sent log goes out in order, from where the host's welcome says, and its outcomes
//! come back in order.

use tidepost_queues::{OriginTables, Result, StoreError, Tally};
use tidepost_wire::Message;

use super::outbox::{OfferedLane, Outbox};
use crate::api::Event;
use crate::server::core::base::{Effects, Env, PeerError, ensure};

pub(crate) struct DeltaSender {
    /// The lanes of our hello, and after the host's welcome the point in the sent log to go on from.
    offers: Vec<OfferedLane>,
    shipped: Option<Tally>,
    /// Why no more deltas can be sent.
    damage: Option<String>,
    outcome_frames: u64,
}

impl DeltaSender {
    pub(crate) fn new(offers: Vec<OfferedLane>) -> Self {
        Self { offers, shipped: None, damage: None, outcome_frames: 0 }
    }

    /// `held` is the host's mark for each lane of our hello. A second welcome changes nothing.
    pub(crate) fn welcomed(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        outbox: &mut Outbox,
        held: &[u64],
    ) -> Result<(), PeerError> {
        if !self.is_welcomed() {
            ensure(held.len() == self.offers.len(), "a welcome does not answer our hello")?;
            self.shipped = Some(outbox.welcomed(tables, env, &self.offers, held).map_err(PeerError::unreadable)?);
        }
        Ok(())
    }

    pub(crate) fn damage(&self) -> Option<&String> {
        self.damage.as_ref()
    }

    pub(crate) fn clear_damage(&mut self) {
        self.damage = None;
    }

    pub(crate) fn is_welcomed(&self) -> bool {
        self.shipped.is_some()
    }

    /// How far the log has been sent, if more of it may be.
    pub(crate) fn sent_through(&self) -> Option<Tally> {
        self.shipped.filter(|_| self.damage.is_none())
    }

    /// The next message, of about `target` bytes, with the point in the log at which it ends.
    pub(crate) fn next(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        outbox: &mut Outbox,
        target: u64,
    ) -> Result<Option<(Message, Tally)>> {
        let Some(shipped) = self.shipped.as_mut().filter(|_| self.damage.is_none()) else {
            return Ok(None);
        };
        // Outcomes that came through a relay may have passed it.
        if shipped.deltas < outbox.cursors.settled.deltas {
            *shipped = outbox.cursors.settled;
        }
        match outbox.message_after(tables, env, shipped.deltas, target) {
            Ok(next) => Ok(next.inspect(|(_, end)| *shipped = *end)),
            // A lane keeps its order, so nothing behind the damage can go. All else on the link can.
            Err(error @ StoreError::Damaged(_)) => {
                outbox.retract(tables, *shipped);
                let stuck = tables.sent_batch_after(&outbox.host, shipped.deltas).ok();
                let first = stuck.and_then(|sent| outbox.deltas_of(tables, &sent).ok()?.into_iter().next());
                let at = first.map_or(String::new(), |(id, _)| format!(" at {id}"));
                let detail = format!("the outbound queue for {} is stuck{at}: {error}", outbox.host);
                self.damage = Some(detail.clone());
                out.report(Event::Unsendable { peer: outbox.host.clone(), detail });
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Has `settle` take the frame of outcomes with this number, unless it is a repeat.
    pub(crate) fn take_outcomes(
        &mut self,
        number: u64,
        settle: impl FnOnce() -> Result<(), PeerError>,
    ) -> Result<(), PeerError> {
        if number >= self.outcome_frames {
            ensure(number == self.outcome_frames && self.is_welcomed(), "outcomes came out of order")?;
            settle()?;
            self.outcome_frames += 1;
        }
        Ok(())
    }

    /// Those that have been taken.
    pub(crate) fn outcome_frames(&self) -> u64 {
        self.outcome_frames
    }
}
