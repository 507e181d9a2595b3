//! Giving disk space back, and keeping the database small.
//!
//! [`Upkeep`] does two kinds of work. The store's *chores* are erasing history that a trim or a
//! delete has hidden, after which the storage frees its space. *Retiring* moves old history and
//! *receipts* (the stored outcomes of writes) out of the rows into the *archive*, where they can
//! still be read, and reduces old receipts, lanes and idempotency keys to a few bytes each. Both
//! run in the background, and an operator's request can hurry them and wait for their end.
//!
//! The `Core` calls [`Upkeep::step`] only at the start of a transaction. So upkeep never delays
//! more than one commit, and it erases nothing that was still visible in the commit before.

use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, Store};
use tidepost_wire::Position;

use super::keys::KeyUpkeep;
use super::lanes::LaneUpkeep;
use super::retention::Retention;
use crate::api::Retired;
use crate::server::core::base::{Effects, Env, Reply, Ticket};

/// The number of records or receipts that is worth retiring without a pause. Fewer records wait for
/// [`RETIRE_PAUSE`], so that the archive's batches are not tiny.
const FULL_BATCH: u64 = 1024;
/// Retiring starts once the records exceed `keep_recent` by as many again, or by this many.
const LARGEST_EXCESS: u64 = 16 * 1024;
/// The pause after retiring history, unless a full batch is waiting.
const RETIRE_PAUSE: Duration = Duration::from_secs(1);

/// The job that erases and retires. Its state is only in memory.
#[derive(Default)]
pub(crate) struct Upkeep {
    /// When less than a full batch of history may next be retired, on the monotonic clock.
    retire_at: Duration,
    /// Whether the last background step left receipts to retire.
    has_receipts: bool,
    lanes: LaneUpkeep,
    keys: KeyUpkeep,
    /// Operators' requests to retire, oldest first. Background retiring waits while there are any.
    requests: Vec<RetireRequest>,
    /// The replies to give once no chore is left that can be done.
    after_chores: Vec<(Ticket, Reply)>,
}

/// An operator's request to retire all that may be retired.
struct RetireRequest {
    ticket: Ticket,
    /// The end of the commit index, the list of all committed history, when the request came. Later
    /// history is left alone.
    through: Position,
    /// The count of complete retention passes that the request waits for.
    passes: u64,
    /// Whether there may be more receipts to retire.
    has_receipts: bool,
    /// What has been retired for this request so far.
    retired: Retired,
}

impl Upkeep {
    /// `seed` must be secret.
    pub(crate) fn new(seed: &[u8; 32]) -> Self {
        Self { keys: KeyUpkeep::new(seed), ..Self::default() }
    }

    /// Takes on an operator's request to apply the retention rules and retire all that may be.
    pub(crate) fn request_retire(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        retention: &mut Retention,
        ticket: Ticket,
    ) {
        if !env.may_write() {
            out.reply(store, ticket, Reply::Unknown);
            return;
        }
        let passes = retention.restart();
        let through = store.position();
        self.requests.push(RetireRequest {
            ticket,
            through,
            passes,
            has_receipts: true,
            retired: Retired::default(),
        });
    }

    /// Delays a reply until what is hidden now has been erased.
    pub(crate) fn reply_after_chores(&mut self, ticket: Ticket, reply: Reply) {
        self.after_chores.push((ticket, reply));
    }

    /// Answers every request, because the server is stopping. The chores resume at the next start.
    pub(crate) fn stop(&mut self, store: &Store, out: &mut Effects) {
        let Self { requests, after_chores, .. } = mem::take(self);
        for request in requests {
            out.reply(store, request.ticket, Reply::Unknown);
        }
        for (ticket, reply) in after_chores {
            out.reply(store, ticket, reply);
        }
    }

    /// When [`Upkeep::step`] next has something to do. While a commit is due or on its way, there
    /// is no timer, since the end of that commit brings the next step.
    pub(crate) fn due(&self, store: &Store, env: &Env) -> Option<Duration> {
        let is_awaited = !self.requests.is_empty() || !self.after_chores.is_empty();
        let due = [
            is_awaited.then_some(Duration::ZERO),
            store.may_have_garbage().then_some(Duration::ZERO),
            records_to_retire(store, env).map(|_| self.retire_at),
        ];
        let has_room = env.space(store).spare_bytes() > 0;
        let passes = [self.lanes.due(), self.keys.due(env)].into_iter().filter(|_| has_room);
        due.into_iter().chain(passes).flatten().min().filter(|_| store.is_synced())
    }

    /// Does one bounded chore and one bounded piece of retiring.
    pub(crate) fn step(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        retention: &Retention,
    ) -> Result<()> {
        assert!(env.may_write(), "a server that is stopping or read-only does no upkeep");
        let has_more_chores = erase_some(store)?;
        if !has_more_chores {
            for (ticket, reply) in mem::take(&mut self.after_chores) {
                out.reply(store, ticket, reply);
            }
        }
        if self.requests.is_empty() {
            self.retire_in_background(store, env)
        } else {
            self.retire_for_oldest_request(store, env, out, retention)
        }
    }

    fn retire_in_background(&mut self, store: &mut Store, env: &Env) -> Result<()> {
        let keep = env.settings.keep_recent;
        let now = env.elapsed();
        if records_to_retire(store, env)
            .is_some_and(|records| records >= FULL_BATCH || self.retire_at <= now)
        {
            store.history().retire_history(env.committed(), keep)?;
            self.retire_at = now + RETIRE_PAUSE;
        }
        if env.space(store).spare_bytes() == 0 {
            return Ok(());
        }
        if self.has_receipts || store.receipts_due() >= FULL_BATCH {
            self.has_receipts = store.receipts().retire_receipts()?.has_more;
        }
        self.lanes.step(store, env)?;
        self.keys.step(&mut store.host(), env)
    }

    fn retire_for_oldest_request(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        retention: &Retention,
    ) -> Result<()> {
        let space = env.space(store);
        if space.spare_bytes() == 0 {
            for request in mem::take(&mut self.requests) {
                out.reply(store, request.ticket, Reply::Refused(space.refusal()));
            }
            return Ok(());
        }
        let request = &mut self.requests[0];
        // Only history that is on disk may be retired.
        let through = request.through.min(env.committed());
        let records = store.history().retire_history(through, env.settings.keep_recent)?;
        request.retired.records += records;
        if request.has_receipts {
            let receipts = store.receipts().retire_receipts()?;
            request.retired.receipts += receipts.count;
            request.has_receipts = receipts.has_more;
            if !request.has_receipts {
                self.lanes.request(store)?;
                self.keys.request();
            }
        } else if self.lanes.is_in_a_pass() {
            self.lanes.step(store, env)?;
        } else if self.keys.is_in_a_pass() {
            self.keys.step(&mut store.host(), env)?;
        }
        let is_folding = self.lanes.is_in_a_pass() || self.keys.is_in_a_pass();
        let is_all_retired =
            records == 0 && !request.has_receipts && !is_folding && through == request.through;
        if is_all_retired && retention.has_completed(env, request.passes) {
            let RetireRequest { ticket, retired, .. } = self.requests.remove(0);
            self.reply_after_chores(ticket, Reply::Retired(retired));
            out.work_again();
        }
        Ok(())
    }
}

/// Erases some hidden history, and tells whether there may be more.
fn erase_some(store: &mut Store) -> Result<bool> {
    if store.may_have_garbage() && !store.history().erase_hidden()? {
        store.mark_garbage_collected();
    }
    Ok(store.may_have_garbage())
}

/// The records in the database beyond `keep_recent`, if they are enough to retire and the disk has
/// room to do so.
fn records_to_retire(store: &Store, env: &Env) -> Option<u64> {
    excess_records(store.recent_records(), env.settings.keep_recent)
        .filter(|_| env.space(store).spare_bytes() > 0)
}

/// By how many `recent` records exceed `keep`, if that is enough for retiring to start.
fn excess_records(recent: u64, keep: u64) -> Option<u64> {
    let excess = recent.saturating_sub(keep);
    (excess >= keep.clamp(1, LARGEST_EXCESS)).then_some(excess)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retiring_starts_at_twice_what_is_kept_or_at_the_largest_excess() {
        assert_eq!(excess_records(199, 100), None);
        assert_eq!(excess_records(200, 100), Some(100));
        assert_eq!(excess_records(1_000_000 + LARGEST_EXCESS - 1, 1_000_000), None);
        assert_eq!(excess_records(1_000_000 + LARGEST_EXCESS, 1_000_000), Some(LARGEST_EXCESS));
    }

    #[test]
    fn with_nothing_kept_any_record_is_retired() {
        assert_eq!(excess_records(0, 0), None);
        assert_eq!(excess_records(1, 0), Some(1));
    }
}
