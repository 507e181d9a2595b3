//! Erasing what has been taken out of sight, in bounded steps. A row for each stream says how far that has come,
//! and a restart goes on from it.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Place, StreamRef};

use super::commit_index::{HistoryEntry, Indexed, entry_key, index_of};
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The tables with rows for each incarnation of a stream, rising.
const BY_INCARNATION: [Table; 5] =
    [Table::Producers, Table::Sequences, Table::State, Table::OwnProducers, Table::UsedKeys];
/// One step removes about this many rows. A run counts for one more with each so many of its bytes.
const ROWS: usize = 2048;
const BYTES_AS_A_ROW: u64 = 8192;

#[derive(Serialize, Deserialize)]
struct Erasing {
    stream: StreamRef,
    /// The runs through here are gone, and so are the rows of earlier incarnations before this key.
    place: Place,
    key: Vec<u8>,
}

fn erasing() -> Key<Erasing> {
    Key::new(Table::Erasing)
}

/// What one step may still do.
pub(crate) struct Budget(usize);

impl Budget {
    pub(crate) fn new() -> Self {
        Self(ROWS)
    }

    pub(crate) fn left(&self) -> usize {
        self.0
    }

    pub(crate) fn spend(&mut self, rows: usize, bytes: u64) {
        self.0 = self.0.saturating_sub(rows + (bytes / BYTES_AS_A_ROW) as usize);
    }
}

impl Rows {
    pub fn is_erasing(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.get(erasing().stream(stream))?.is_some())
    }
}

impl Store {
    /// False once there is known to be nothing to erase or to compact.
    pub fn has_chores(&self) -> bool {
        self.has_chores
    }

    pub fn chores_are_done(&mut self) {
        self.has_chores = false;
    }
}

impl HistoryTables<'_> {
    /// Its floor has risen.
    pub(crate) fn begin_erasing(&mut self, stream: &StreamRef) -> Result<()> {
        let place = self.get(erasing().stream(stream))?.map(|old| old.place).unwrap_or_default();
        self.put(erasing().stream(stream), &Erasing { stream: stream.clone(), place, key: Vec::new() });
        (self.store.has_chores, self.store.erasing_from) = (true, None);
        Ok(())
    }

    /// Takes a step, and tells whether there was anything to erase.
    pub fn erase_hidden(&mut self) -> Result<bool> {
        let mut budget = Budget::new();
        while budget.left() > 0 {
            let start = self.store.erasing_from.as_ref().map_or_else(erasing, |from| erasing().stream(from));
            let Some(Erasing { stream, mut place, mut key }) = self.first(start..erasing().end())? else { break };
            let (floor, state) = (self.missing(&stream)?.floor(), self.stream_state(&stream)?);
            let kept = state.life.map(|life| (state.mark.place.since, life.incarnation.0));
            let is_done = self.erase_runs(&stream, &mut place, floor, &mut budget, |_, _| Ok(()))?
                && self.erase_incarnations(&stream, &BY_INCARNATION, kept, &mut key, &mut budget)?;
            budget.spend(8, 0);
            self.store.erasing_from = Some(stream.clone());
            match is_done {
                true => self.delete(erasing().stream(&stream)),
                false => self.put(erasing().stream(&stream), &Erasing { stream, place, key }),
            }
        }
        Ok(budget.left() < ROWS)
    }

    /// Erases runs that end after `place` and at or before `through`, and moves `place` on. `each` sees them first,
    /// unless their section cannot be read. Tells whether they were the last.
    pub(crate) fn erase_runs(
        &mut self,
        stream: &StreamRef,
        place: &mut Place,
        through: Place,
        budget: &mut Budget,
        mut each: impl FnMut(&mut Self, &HistoryEntry) -> Result<()>,
    ) -> Result<bool> {
        self.store.rows.open.rearranges = true;
        while let Some(section) = self.sections_after(stream, *place, 1)?.pop() {
            if section.before >= through || budget.left() == 0 {
                return Ok(section.before >= through);
            }
            let is_whole = *place <= section.before && section.after.place <= through;
            let (mut kept, mut erased) = (Vec::new(), if is_whole { section.bytes } else { 0 });
            match self.read_section(&section) {
                Err(StoreError::Damaged(_)) if is_whole => self.replace_unreadable(stream, &section, &[])?,
                Err(StoreError::Damaged(_)) => {}
                runs => {
                    for run in runs?.iter() {
                        let stored = &run.entry.run;
                        if stored.after.place <= *place || stored.after.place > through {
                            kept.push(run.clone());
                            continue;
                        }
                        each(self, &run.entry.clone().with_payload(run.payload.clone()))?;
                        erased += if is_whole { 0 } else { stored.payload.length() };
                        if run.payload.is_none() {
                            self.release_payload(&stored.payload)?;
                        }
                    }
                    if (kept.len() as u64) < section.runs {
                        self.replace_section(stream, &section, &kept)?;
                    }
                }
            }
            self.take_stream_bytes(stream, erased)?;
            budget.spend(section.runs as usize, section.bytes);
            *place = section.after.place.min(through);
            if section.after.place >= through {
                return Ok(true);
            }
        }
        let (limit, mut erased) = (budget.left(), 0);
        let mut recent = self.recent_after(stream, *place, limit)?;
        recent.retain(|(_, after)| *after <= through);
        let mut is_done = recent.len() < limit;
        for (position, after) in recent {
            if budget.left() == 0 {
                is_done = false;
                break;
            }
            if let Some(Indexed { records, entry: Some(entry) }) = self.get(entry_key(position))? {
                each(self, &entry)?;
                // The position stays, since cursors name it.
                self.put(entry_key(position), &Indexed { records, entry: None });
                self.release_payload(&entry.run.payload)?;
                erased += entry.run.payload.length();
                budget.spend(1, entry.run.payload.length());
            }
            self.delete(index_of(stream).place(after));
            *place = after;
        }
        self.take_stream_bytes(stream, erased).map(|()| is_done)
    }

    /// Erases a stream's rows in `tables` from `key` on, and moves that. `kept` is the first index and the number
    /// of an incarnation whose rows stay. Tells whether they were the last.
    pub(crate) fn erase_incarnations(
        &mut self,
        stream: &StreamRef,
        tables: &[Table],
        kept: Option<(u64, u64)>,
        key: &mut Vec<u8>,
        budget: &mut Budget,
    ) -> Result<bool> {
        for table in tables {
            let rows = || Key::<()>::new(*table).stream(stream);
            let ranges = match kept.map(|(since, life)| if matches!(table, Table::State) { since } else { life }) {
                Some(kept) => vec![rows()..rows().number(kept), rows().number(kept).end()..rows().end()],
                None => vec![rows().all()],
            };
            for range in ranges {
                let (start, limit) = (Key::raw(range.start.into_bytes().max(key.clone())), budget.left());
                let keys = self.scan_with(start..range.end, limit, |key, _| Ok(key.to_vec()))?;
                budget.spend(keys.len(), 0);
                keys.last().inspect(|last| key.clone_from(last));
                keys.into_iter().for_each(|key| self.delete(Key::<()>::raw(key)));
                if budget.left() == 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
