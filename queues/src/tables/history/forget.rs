//! Takes a stream's history back to an earlier point: to nothing when an operator *forgets*
//! (deletes) this server's copy, or to the point of a *fork* when a repair *cuts* off this server's
//! branch. A fork is two conflicting histories of one stream.
//!
//! One transaction resets the stream's state, and later ones erase the history beyond it in bounded
//! steps. A row records the progress, so a restart resumes, and nothing may be added to the stream
//! while that row exists. The deltas (writes) of a branch had been acknowledged, so they are kept
//! as dead letters that an operator can requeue.

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Condition, Delta, IdempotencyKey, Incarnation, Place, ServerName, StreamRef, StreamState,
};

use super::apply_state::StateId;
use super::commit_index::{HistoryEntry, StoredRun};
use super::erasing::Budget;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::tables::dead_letters::DeadCause;

/// The progress of taking one stream back. The row exists only while there is work left.
#[derive(Serialize, Deserialize)]
struct Forgetting {
    stream: StreamRef,
    /// The runs from the new end of the history through this place are gone.
    place: Place,
    /// The rows of the `Apply`'s state that sort before this key are gone.
    key: Vec<u8>,
    /// For a branch, the cause of the dead letters that its deltas become. `None` for a forgotten
    /// copy, whose deltas are not kept.
    letters: Option<DeadCause>,
    /// For a branch, the incarnation whose idempotency keys and producers must be freed.
    life: Option<Incarnation>,
}

fn forgotten() -> Key<Forgetting> {
    Key::new(Table::Forgetting)
}

impl Rows {
    /// The streams whose history is being taken back.
    pub fn forgetting(&self) -> Result<Vec<StreamRef>> {
        Ok(self.scan(forgotten().all(), usize::MAX)?.into_iter().map(|row| row.stream).collect())
    }

    /// Whether this stream's history is being taken back.
    pub fn is_forgetting(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.get(forgotten().stream(stream))?.is_some())
    }

    /// Whether the history of any stream that is hosted at `host` is being taken back.
    pub fn is_forgetting_from(&self, host: &ServerName) -> Result<bool> {
        Ok(self.first(forgotten().server(host).all())?.is_some())
    }
}

impl HistoryTables<'_> {
    /// Starts to remove all of a stream. Nothing may be added to it until [`Self::forget_step`] has
    /// finished.
    pub fn begin_forgetting(&mut self, stream: &StreamRef) -> Result<()> {
        self.unmark_broken(stream)?;
        self.delete_stream_state(stream);
        self.clear_lagging_state(stream);
        let row = Forgetting {
            stream: stream.clone(),
            place: Place::default(),
            key: Vec::new(),
            letters: None,
            life: None,
        };
        self.put(forgotten().stream(stream), &row);
        self.cut_missing(stream, Place::default())
    }

    /// Starts to remove the history after `common`, and to keep its deltas as dead letters with
    /// this cause. Nothing may be added to the stream until [`Self::forget_step`] has finished.
    ///
    /// `common` must be in the present incarnation, or be the start of all history. An `Apply`'s
    /// state cannot be taken back, so it is erased and later rebuilt.
    pub fn begin_cutting(
        &mut self,
        stream: &StreamRef,
        common: StreamState,
        cause: DeadCause,
    ) -> Result<()> {
        let place = common.mark.place;
        let life = self.stream_state(stream)?.life.map(|life| life.incarnation);
        if common.life.as_ref().is_some_and(|life| life.apply.is_some()) {
            self.set_lagging_state(StateId { stream, since: place.since }, 0);
        } else {
            self.clear_lagging_state(stream);
        }
        if let Some(life) = life {
            self.store.host().restart_key_ages(stream, life)?;
        }
        if place.index == 0 {
            self.store.host().uncount_stream(stream)?;
        }
        self.set_stream_state(stream.clone(), common, 0)?;
        self.put(
            forgotten().stream(stream),
            &Forgetting {
                stream: stream.clone(),
                place,
                key: Vec::new(),
                letters: Some(cause),
                life,
            },
        );
        self.store.meta.forks += 1;
        Ok(())
    }

    /// Takes one step of forgetting or cutting a stream. Returns whether the work is finished.
    pub fn forget_step(&mut self, stream: &StreamRef) -> Result<bool> {
        let Some(mut row) = self.get(forgotten().stream(stream))? else {
            return Ok(true);
        };
        let mut budget = Budget::new();
        let missing = self.missing(stream)?;
        let letters = row.letters.clone();
        let life = row.life;
        let mut is_done =
            self.erase_runs(stream, &mut row.place, Place::END, &mut budget, |tables, entries| {
                let Some(cause) = &letters else { return Ok(()) };
                let mut shown = entries.iter().filter(|entry| !missing.hides(&entry.run));
                shown.try_for_each(|entry| tables.keep_as_letters(entry, life, cause))
            })?;
        is_done = is_done
            && self.erase_aside(stream, budget.left())? < budget.left()
            && self.erase_incarnations(stream, &[Table::State], None, &mut row.key, &mut budget)?;
        if is_done {
            self.delete(forgotten().stream(stream));
        } else {
            self.put(forgotten().stream(stream), &row);
        }
        if is_done && letters.is_some() {
            self.cut_missing(stream, self.stream_state(stream)?.mark.place)?;
            self.note_cut(stream)?;
        }
        Ok(is_done)
    }

    /// The number of records at the start of a run that have been trimmed here.
    fn trimmed_records_of(&self, run: &StoredRun) -> Result<u64> {
        let missing = self.missing(&run.stream)?;
        let (before, after) = (run.placement.before.place, run.after.place);
        let start = if before.since == after.since { before.version } else { 0 };
        let is_trim = missing.versions().next().is_some_and(|range| !range.is_gap);
        let floor = missing.floor();
        Ok(if is_trim && floor.since == after.since {
            floor.version.saturating_sub(start)
        } else {
            0
        })
    }

    /// Turns the deltas of one run into dead letters, and frees their idempotency keys and producer
    /// numbers. A damaged run is skipped, and no letter has records that were trimmed or erased.
    ///
    /// Every server that had the branch makes the same letters. So each letter gets an idempotency
    /// key if it has none, and commits once wherever it is requeued. Its other conditions applied
    /// to the lost branch, and are dropped.
    fn keep_as_letters(
        &mut self,
        HistoryEntry { run: stored, time, .. }: &HistoryEntry,
        life: Option<Incarnation>,
        cause: &DeadCause,
    ) -> Result<()> {
        let run = match self.read_run(stored) {
            Err(StoreError::Damaged(_)) => return Ok(()),
            run => run?,
        };
        let mut trimmed_left = self.trimmed_records_of(stored)?;
        for (number, delta) in run.deltas() {
            let id = stored.placement.lane.delta(number);
            let stream = &stored.stream;
            let count = u64::from(delta.records().count());
            let trimmed = trimmed_left.min(count);
            trimmed_left -= trimmed;
            let life = life.unwrap_or_default();
            if let Some(key) = delta.idempotency_key() {
                self.store.host().clear_used_key(stream, life, key)?;
            }
            if let Some(producer) = delta.producer() {
                self.store.host().clear_last_write(stream, life, producer);
            }
            if delta.records().is_erased() || (trimmed > 0 && trimmed == count) {
                continue;
            }
            let records = delta.records().without_first(trimmed);
            let records = records.map_err(|_| StoreError::damaged(stored.payload))?;
            let key =
                delta.idempotency_key().unwrap_or_else(|| IdempotencyKey::for_dead_letter(id));
            let delta = Delta::new(delta.change().clone(), vec![Condition::Once(key)], records);
            if self.dead_letter(id)?.is_none() {
                self.store.dead().add_dead_letter(
                    id,
                    stream.clone(),
                    &delta,
                    cause.clone(),
                    *time,
                )?;
            }
        }
        Ok(())
    }
}
