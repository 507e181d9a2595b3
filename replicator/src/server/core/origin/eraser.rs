//! Erases the *kept* deltas (writes) that their host has trimmed or deleted. Kept deltas have their
//! outcomes, and stay in the *sent log*, the stored queue for that host, in case it loses them.
//!
//! The host sends a list of erasures, over a link or as an announcement through relays. A
//! [`KeptEraser`] works through one list at a time in bounded steps, and then gives it back for the
//! caller to confirm. Nothing of that is stored, because the host repeats a list until it has the
//! confirmation. Only deltas that have their outcomes are erased, so no host can take away a write
//! that has yet to be delivered.

use std::mem;
use std::time::Duration;

use tidepost_queues::{OriginTables, Result};
use tidepost_wire::Erasure;

use super::outbox::Outbox;
use crate::server::core::base::{Effects, Env};

/// No step starts while this many bytes wait for the disk. The sync brings the next turn.
const UNWRITTEN_BYTES: u64 = 4 << 20;
/// A step that writes less than this needs no pause, however full the disk is.
const SMALL_STEP_BYTES: u64 = 16 << 10;
/// The pause after a step that has used its share of the free space, in which the old copies go.
const PAUSE: Duration = Duration::from_secs(1);

/// The work on one host's lists of erasures.
#[derive(Default)]
pub(crate) struct KeptEraser {
    /// The list that is being carried out. It is empty if there is none.
    list: Vec<Erasure>,
    /// The erasures of `list` that are not finished.
    left: Vec<Erasure>,
    /// The newest list that has come since, or an empty one.
    next: Vec<Erasure>,
    /// When the pause ends, on the monotonic clock, if there is one.
    resumes_at: Option<Duration>,
}

impl KeptEraser {
    /// Takes a list from the host. It replaces an earlier one on which work has not begun.
    pub(crate) fn asked(&mut self, list: Vec<Erasure>) {
        self.next = list;
    }

    /// When [`Self::step`] next has something to do without any input.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.resumes_at
    }

    /// Takes one step. Returns a list once all of it is erased in the open transaction.
    pub(crate) fn step(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        outbox: &mut Outbox,
    ) -> Result<Option<Vec<Erasure>>> {
        if self.list.is_empty() {
            self.list = mem::take(&mut self.next);
            self.left.clone_from(&self.list);
        }
        self.resumes_at.take_if(|at| *at <= env.elapsed());
        let must_wait = self.resumes_at.is_some() || tables.unwritten_bytes() >= UNWRITTEN_BYTES;
        if self.list.is_empty() || !env.may_write() || must_wait {
            return Ok(None);
        }
        let is_indexed = outbox.index_kept(tables)?;
        if !is_indexed {
            out.work_again();
            return Ok(None);
        }
        // A rewritten batch takes its space twice for a while, and must not push out other batches.
        let room = env.space(tables).spare_bytes() / 8;
        let unwritten_before = tables.unwritten_bytes();
        let finished = outbox.erase_kept(tables, &self.left, room)?;
        let unreached = self.left.split_off(finished);
        if tables.unwritten_bytes().saturating_sub(unwritten_before) > room.max(SMALL_STEP_BYTES) {
            self.resumes_at = Some(env.elapsed() + PAUSE);
        }
        out.work_again_if(!unreached.is_empty());

        // An erasure can overtake the outcomes of its deltas, and is then repeated when they come.
        let offers = outbox.offers(tables)?;
        let mut overtaking = mem::replace(&mut self.left, unreached);
        overtaking.retain(|Erasure { through, .. }| {
            offers.iter().any(|offer| {
                offer.lane.lane == through.lane
                    && offer.lane.floor < through.number.min(offer.lane.length)
            })
        });
        self.left.append(&mut overtaking);
        if !self.left.is_empty() {
            return Ok(None);
        }
        out.work_again_if(!self.next.is_empty());
        Ok(Some(mem::take(&mut self.list)))
    }
}
