//! Bringing one subject up to date: delivering what has waited, dropping what nobody needs, and noting what is held.

use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, StoreError};
use tidepost_wire::{EnvelopeKind, Holding, Place, Subject};

use super::Here;
use super::deliver::Delivery;
use super::intake::refuse;
use super::relay_store::SWEEP;
use super::stock::MeshState;
use crate::server::core::base::PeerError;

/// One step delivers this many items, or stops after this many bytes.
const ITEMS: usize = 64;
const BYTES: u64 = 4 << 20;
/// How long deltas wait beyond a gap that their origin will not fill, since it has begun another series.
const ORPHAN_WAIT: Duration = Duration::from_secs(600);

impl MeshState {
    pub(super) fn tend(&mut self, here: &mut Here<'_>, subject: &Subject) -> Result<()> {
        if self
            .relay_store
            .get(subject)
            .is_some_and(|relay_queue| self.era_of(subject).is_some_and(|era| era != relay_queue.era))
        {
            self.relay_store.condemn(&mut here.store.mesh(), subject);
        }
        self.deliver_shelved(here, subject)?;
        let needs = self.needs(here, subject)?;
        match needs.iter().map(|need| need.place).min() {
            Some(least) => self.sweep(here, subject, least)?,
            None => self.relay_store.condemn(&mut here.store.mesh(), subject),
        }
        let me = here.env.name().clone();
        needs
            .iter()
            .filter(|need| need.to != me)
            .try_for_each(|need| self.test_copy(&mut here.store.mesh(), here.env, subject, need.place))?;
        self.relay_store.evicted.remove(subject);
        let holding = self.holding(here, subject, &needs);
        let old = match holding == Holding::default() {
            true => self.holdings.remove(subject),
            false => self.holdings.insert(subject.clone(), holding.clone()),
        };
        if old.unwrap_or_default() != holding {
            self.news.holdings.insert(subject.clone());
        }
        self.news.subjects.insert(subject.clone());
        self.stale.append(&mut mem::take(&mut self.relay_store.evicted));
        Ok(())
    }

    fn deliver_shelved(&mut self, here: &mut Here<'_>, subject: &Subject) -> Result<()> {
        let mut bytes = 0;
        for _ in 0..ITEMS {
            let Some(relay_queue) = self.relay_store.get(subject).filter(|relay_queue| !relay_queue.ranges.is_empty())
            else {
                return Ok(());
            };
            let own = self.needs(here, subject)?.into_iter().find(|need| need.to == *here.env.name());
            let Some(place) = own.map(|need| need.place).filter(|place| relay_queue.ranges.reach(*place) > *place)
            else {
                return Ok(());
            };
            if self.is_blocked(here, subject) {
                self.stir_later(here.env, subject);
                return Ok(());
            }
            let next = here.store.relay_items_after(relay_queue, relay_queue.serves_from(place), 1)?.pop();
            let Some(row) = next.filter(|row| row.from <= place) else {
                self.relay_store.condemn(&mut here.store.mesh(), subject);
                return Ok(());
            };
            let delivery = match here.store.payload(&row.payload).map(|bytes| self.check(here.env, &bytes)) {
                Ok(Ok(item)) => self.deliver(here, &item, place)?,
                Ok(Err(peer_error)) => Delivery::Refused(peer_error),
                Err(error @ StoreError::Damaged(_)) => Delivery::Refused(PeerError::unreadable(error)),
                Err(error) => return Err(error),
            };
            match delivery {
                Delivery::Done => bytes += row.payload.length(),
                Delivery::Blocked => {
                    self.stir_later(here.env, subject);
                    return Ok(());
                }
                Delivery::Refused(peer_error) => {
                    refuse(here.out, subject.signer(), peer_error)?;
                    return self.relay_store.remove(&mut here.store.mesh(), subject, &row);
                }
            }
            if bytes >= BYTES {
                break;
            }
        }
        self.stale.insert(subject.clone());
        Ok(())
    }

    /// Drops what every destination has. `least` is how far the last of them has come.
    fn sweep(&mut self, here: &mut Here<'_>, subject: &Subject, least: Place) -> Result<()> {
        let Some(relay_queue) = self.relay_store.get(subject) else { return Ok(()) };
        if self.is_orphan(subject) && relay_queue.ranges.iter().next_back().is_some_and(|(from, _)| from > least) {
            if relay_queue.ranges.reach(least) == least && here.env.steady().since(relay_queue.newest) >= ORPHAN_WAIT {
                self.relay_store.condemn(&mut here.store.mesh(), subject);
                return Ok(());
            }
            self.stir_later(here.env, subject);
        }
        let Some(relay_queue) = self.relay_store.get(subject) else { return Ok(()) };
        let (through, is_spent) =
            (relay_queue.serves_from(least), Place::default() < relay_queue.spoiled && relay_queue.spoiled <= least);
        if through == least
            && !is_spent
            && relay_queue.ranges.iter().next().map_or(relay_queue.tally.bytes == 0, |(from, _)| from >= least)
        {
            return Ok(());
        }
        let is_done = self.relay_store.change(&mut here.store.mesh(), subject, |tables, relay_queue| {
            let is_done = tables.sweep_relay_queue(relay_queue, through, SWEEP)?;
            // Until it is done, the stretches show that there is more to drop. What they then claim is not asked for.
            if is_done {
                relay_queue.ranges.remove(Place::default(), least);
            }
            relay_queue.floor = least;
            relay_queue.spoiled = if is_spent { Place::default() } else { relay_queue.spoiled };
            Ok(is_done)
        })?;
        if is_done == Some(false) {
            self.stale.insert(subject.clone());
        }
        Ok(())
    }

    /// Whether it is the deltas of a series that their origin has left behind. They are still delivered, since it may
    /// have lost them. That series may have the higher number, if the origin lost its data and its clock went back.
    fn is_orphan(&self, subject: &Subject) -> bool {
        matches!(subject, Subject::Envelopes(route) if route.kind == EnvelopeKind::Deltas
            && self.board.standing(&route.from, &route.to).is_some_and(|standing| route.series != standing.series))
    }
}
