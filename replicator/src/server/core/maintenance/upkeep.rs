//! Erasing, compacting and retiring in the background, and for whoever asks.
//!
//! It takes one bounded step at the start of a transaction. So it never holds up more than one commit, and it erases
//! nothing that was still in sight in the commit before.

use std::mem;
use std::time::Duration;

use tidepost_queues::Result;
use tidepost_wire::Position;

use crate::api::Retired;
use crate::server::core::Core;
use crate::server::core::base::{Reply, Ticket};

/// History is retired at once when it passes `keep_recent` by as much again, within these numbers of records.
/// Less than that waits for the pause, so that batches are not tiny.
const FEWEST: u64 = 1024;
const PLENTY: u64 = 16 * 1024;
const RETIRE_PAUSE: Duration = Duration::from_secs(1);
/// Between two compactions, and before the next look when the disk has no room for one.
const COMPACT_PAUSE: Duration = Duration::from_millis(100);
const NO_ROOM_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Upkeep {
    retire_at: Duration,
    compact_at: Duration,
    /// Whether the last step left receipts to retire.
    has_receipts: bool,
    retiring: Vec<Retiring>,
    /// What is answered once all that is out of sight has been erased, and its space given back.
    after_chores: Vec<(Ticket, Reply)>,
}

/// A request to retire all that had committed through a position.
struct Retiring {
    ticket: Ticket,
    through: Position,
    /// The passes of the retention rules that must have ended.
    sweeps: u64,
    has_receipts: bool,
    done: Retired,
}

impl Core {
    pub(crate) fn retire(&mut self, ticket: Ticket) {
        if !self.may_write() {
            return self.out.reply(&self.store, ticket, Reply::Unknown);
        }
        let (through, sweeps) = (self.store.position(), self.sweep.restart());
        self.upkeep.retiring.push(Retiring { ticket, through, sweeps, has_receipts: true, done: Retired::default() });
    }

    pub(crate) fn reply_after_chores(&mut self, ticket: Ticket, reply: Reply) {
        self.upkeep.after_chores.push((ticket, reply));
    }

    /// What was promised is on disk, and the rest goes on at the next start.
    pub(crate) fn abandon_upkeep(&mut self) {
        let Upkeep { retiring, after_chores, .. } = mem::take(&mut self.upkeep);
        retiring.into_iter().for_each(|asked| self.out.reply(&self.store, asked.ticket, Reply::Unknown));
        after_chores.into_iter().for_each(|(ticket, reply)| self.out.reply(&self.store, ticket, reply));
    }

    pub(crate) fn keep_up(&mut self) -> Result<()> {
        if !self.do_chores()? {
            mem::take(&mut self.upkeep.after_chores)
                .into_iter()
                .for_each(|(ticket, reply)| self.out.reply(&self.store, ticket, reply));
        }
        if self.upkeep.retiring.is_empty() { self.retire_unasked() } else { self.retire_as_asked() }
    }

    /// Tells whether there are more that can be done.
    fn do_chores(&mut self) -> Result<bool> {
        let upkeep = &mut self.upkeep;
        if !self.store.has_chores() || self.store.history().erase_hidden()? {
            return Ok(self.store.has_chores());
        }
        let Some((segment, bytes)) = self.store.next_sparse()? else {
            self.store.chores_are_done();
            return Ok(false);
        };
        if !self.env.space(&self.store).has_room_to_rewrite(bytes) {
            upkeep.compact_at = self.env.elapsed() + NO_ROOM_PAUSE;
            return Ok(false);
        }
        if upkeep.compact_at <= self.env.elapsed() || !upkeep.after_chores.is_empty() {
            self.store.stop_filling(segment);
            self.store.is_written(segment)?.then(|| self.store.compact(segment)).transpose()?;
            upkeep.compact_at = self.env.elapsed() + COMPACT_PAUSE;
        }
        Ok(true)
    }

    /// The records beyond those that stay recent, if they are enough for a batch at some time.
    fn excess(&self) -> Option<u64> {
        let keep = self.env.settings.keep_recent;
        let excess = self.store.recent_records().saturating_sub(keep);
        (excess >= keep.clamp(1, PLENTY) && self.env.space(&self.store).spare_bytes() > 0).then_some(excess)
    }

    fn retire_unasked(&mut self) -> Result<()> {
        let (keep, now) = (self.env.settings.keep_recent, self.env.elapsed());
        if self.excess().is_some_and(|excess| excess >= FEWEST || self.upkeep.retire_at <= now) {
            self.store.history().retire_history(self.env.committed(), keep)?;
            self.upkeep.retire_at = now + RETIRE_PAUSE;
        }
        if (self.upkeep.has_receipts || self.store.receipts_due() >= keep.max(FEWEST))
            && self.env.space(&self.store).spare_bytes() > 0
        {
            self.upkeep.has_receipts = self.store.receipts().retire_receipts()?.1;
        }
        Ok(())
    }

    /// Takes a step for the oldest request.
    fn retire_as_asked(&mut self) -> Result<()> {
        let asked = &mut self.upkeep.retiring[0];
        if self.env.space(&self.store).spare_bytes() == 0 {
            let refusal = Reply::Refused(self.env.space(&self.store).refusal());
            mem::take(&mut self.upkeep.retiring)
                .into_iter()
                .for_each(|asked| self.out.reply(&self.store, asked.ticket, refusal.clone()));
            return Ok(());
        }
        let records = self
            .store
            .history()
            .retire_history(asked.through.min(self.env.committed()), self.env.settings.keep_recent)?;
        let (receipts, more) = if asked.has_receipts { self.store.receipts().retire_receipts()? } else { (0, false) };
        (asked.done.records, asked.done.receipts) = (asked.done.records + records, asked.done.receipts + receipts);
        asked.has_receipts = more;
        let is_done = records == 0 && !more && self.env.committed() >= asked.through;
        let sweeps = asked.sweeps;
        if is_done && self.has_swept(sweeps) {
            let Retiring { ticket, done, .. } = self.upkeep.retiring.remove(0);
            self.reply_after_chores(ticket, Reply::Retired(done));
            self.out.work_again();
        }
        Ok(())
    }

    /// While a commit is due or on its way, its end brings the next step.
    pub(crate) fn upkeep_due(&self) -> Option<Duration> {
        let (upkeep, store) = (&self.upkeep, &self.store);
        let is_asked = !upkeep.retiring.is_empty() || !upkeep.after_chores.is_empty();
        let due = [
            is_asked.then_some(Duration::ZERO),
            store.has_chores().then_some(upkeep.compact_at),
            self.excess().map(|_| upkeep.retire_at),
        ];
        due.into_iter().flatten().min().filter(|_| store.is_synced())
    }
}
