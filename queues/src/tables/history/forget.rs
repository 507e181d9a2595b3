//! Taking a stream's history back to an earlier point: to nothing when its copy is deleted, and to a fork when
//! its branch has lost. One transaction takes the rest out of sight, and later ones erase it, however long it is.
//! A row says so meanwhile, and a restart goes on from it.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Condition, Delta, IdempotencyKey, Incarnation, Place, ServerName, StreamRef, StreamState};

use super::apply_state::StateOf;
use super::commit_index::HistoryEntry;
use super::erasing::Budget;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::tables::dead_letters::DeadCause;

const END: Place = Place { since: u64::MAX, version: u64::MAX, index: u64::MAX };

#[derive(Serialize, Deserialize)]
struct Forgetting {
    stream: StreamRef,
    /// How far its runs and its other rows have been erased.
    place: Place,
    key: Vec<u8>,
    /// For a branch, the cause of the dead letters that its deltas become, and the incarnation that they were of.
    letters: Option<DeadCause>,
    life: Option<Incarnation>,
}

fn forgotten() -> Key<Forgetting> {
    Key::new(Table::Forgetting)
}

impl Rows {
    /// The streams whose history is being erased.
    pub fn forgetting(&self) -> Result<Vec<StreamRef>> {
        Ok(self.scan(forgotten().all(), usize::MAX)?.into_iter().map(|row| row.stream).collect())
    }

    pub fn is_forgetting(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.get(forgotten().stream(stream))?.is_some())
    }

    /// Whether one of them is hosted at `host`.
    pub fn is_forgetting_from(&self, host: &ServerName) -> Result<bool> {
        Ok(self.first(forgotten().server(host).all())?.is_some())
    }
}

impl HistoryTables<'_> {
    /// Nothing may be added to the stream until [`erase_some`](crate::Tables::erase_some) has finished.
    pub fn begin_forgetting(&mut self, stream: &StreamRef) -> Result<()> {
        self.unmark_broken(stream)?;
        self.delete_stream_state(stream);
        self.clear_lagging_state(stream);
        let row =
            Forgetting { stream: stream.clone(), place: Place::default(), key: Vec::new(), letters: None, life: None };
        self.put(forgotten().stream(stream), &row);
        self.cut_missing(stream, Place::default(), false)
    }

    /// The same for what comes after `common`, which is of the present incarnation or is the start of all history.
    /// An `Apply`'s state cannot be taken back, so it has to be made anew.
    pub fn begin_cutting(&mut self, stream: &StreamRef, common: StreamState, cause: DeadCause) -> Result<()> {
        let (place, life) = (common.mark.place, self.stream_state(stream)?.life.map(|life| life.incarnation));
        match common.life.as_ref().is_some_and(|life| life.apply.is_some()) {
            true => self.set_lagging_state(StateOf { stream, since: place.since }, 0),
            false => self.clear_lagging_state(stream),
        }
        if place.index == 0 {
            self.store.host().uncount_stream(stream)?;
        }
        self.set_stream_state(stream.clone(), common, 0)?;
        self.put(
            forgotten().stream(stream),
            &Forgetting { stream: stream.clone(), place, key: Vec::new(), letters: Some(cause), life },
        );
        self.store.meta.forks += 1;
        Ok(())
    }

    /// Takes a step, and tells whether it was the last.
    pub fn erase_some(&mut self, stream: &StreamRef) -> Result<bool> {
        let Some(mut row) = self.get(forgotten().stream(stream))? else {
            return Ok(true);
        };
        let (mut budget, missing, (letters, life)) =
            (Budget::new(), self.missing(stream)?, (row.letters.clone(), row.life));
        let mut is_done = self.erase_runs(stream, &mut row.place, END, &mut budget, |store, entry| {
            let cause = letters.as_ref().filter(|_| !missing.hides(&entry.run));
            cause.map_or(Ok(()), |cause| store.keep_as_letters(entry, life, cause))
        })?;
        is_done = is_done
            && self.erase_aside(stream, budget.left())? < budget.left()
            && self.erase_incarnations(stream, &[Table::State], None, &mut row.key, &mut budget)?;
        match is_done {
            true => self.delete(forgotten().stream(stream)),
            false => self.put(forgotten().stream(stream), &row),
        }
        if is_done && letters.is_some() {
            self.cut_missing(stream, self.stream_state(stream)?.mark.place, true)?;
        }
        Ok(is_done)
    }

    /// Every server that held the branch makes the same letters. So each gets an idempotency key, if it has none,
    /// and commits once wherever it is requeued. Its other conditions were for the branch.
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
        for (number, delta) in run.deltas() {
            let (id, stream, life) = (stored.placement.lane.delta(number), &stored.stream, life.unwrap_or_default());
            delta.idempotency_key().inspect(|key| self.store.host().clear_used_key(stream, life, *key));
            delta.producer().inspect(|producer| self.store.host().clear_last_write(stream, life, producer));
            let key = delta.idempotency_key().unwrap_or_else(|| IdempotencyKey::new(id.to_string().as_bytes()));
            let delta = Delta::new(delta.change().clone(), vec![Condition::Once(key)], delta.records().clone());
            if self.dead_letter(id)?.is_none() {
                self.store.dead().add_dead_letter(id, stream.clone(), &delta, cause.clone(), *time)?;
            }
        }
        Ok(())
    }
}
