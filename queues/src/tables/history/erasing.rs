//! Deletes stored history that readers can no longer see, and frees its space. A *trim* (the
//! removal of a stream's oldest records) or the deletion of a stream only hides history, in one
//! transaction.
//!
//! The history may be huge, so it is erased in bounded steps that the replicator takes in the
//! background. A row for each stream records how far that has come, and a restart resumes from it.
//! Readers see no change. `forget` uses the same steps.
//!
//! Erasing removes the rows of a stream's earlier *incarnations* (lifetimes), and its *runs*
//! (consecutive writes) up to its *floor*, the point at which its hidden start ends. A recent run
//! is a row, and an old one is in a *section*, one block of the archive's files. `hidden_deltas`
//! then erases the hidden records of the first run that stays.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Incarnation, Place, StreamRef, encode};

use super::archive::Section;
use super::commit_index::{HistoryEntry, IndexRow, entry_key, index_of};
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::payload::Extent;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The tables that have rows for each incarnation of a stream. They must be listed by rising
/// number, because one key records the progress through them all.
const BY_INCARNATION: [Table; 7] = [
    Table::Producers,
    Table::Sequences,
    Table::State,
    Table::KeySets,
    Table::OwnProducers,
    Table::UsedKeys,
    Table::PackedKeys,
];
/// The budget of one step, in rows removed.
const ROWS: usize = 2048;
/// Freeing this many bytes of payload is charged as one row.
const BYTES_AS_A_ROW: u64 = 8192;
/// The rows that are charged for visiting a stream, whether or not it has anything to erase.
const ROWS_FOR_A_STREAM: usize = 8;

/// The progress of erasing one stream. The row exists only while there is work left.
#[derive(Serialize, Deserialize)]
struct Erasing {
    stream: StreamRef,
    /// The runs that end at or before this place are gone.
    place: Place,
    /// The rows of earlier incarnations that sort before this key are gone.
    key: Vec<u8>,
}

fn erasing() -> Key<Erasing> {
    Key::new(Table::Erasing)
}

/// The work that one step may still do, in rows.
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

/// The incarnation whose rows stay, by both of the numbers with which tables key it.
#[derive(Clone, Copy)]
pub(crate) struct LiveIncarnation {
    /// The index of the delta that created the incarnation, which keys an `Apply`'s state.
    since: u64,
    /// The id that keys the rows of all other tables.
    id: Incarnation,
}

/// The runs that one step has taken out of a stream's history.
#[derive(Default)]
struct Removed {
    /// The runs whose entries could be read, oldest first.
    entries: Vec<HistoryEntry>,
    /// The payloads that are still to be released. Those of `entries` can be read until then.
    payloads: Vec<Extent>,
    /// The size of all the runs.
    bytes: u64,
}

/// The key and the value of a row that schedules a stream for erasing, from its start.
pub(crate) fn erasing_row(stream: &StreamRef) -> (Vec<u8>, Bytes) {
    let row = Erasing { stream: stream.clone(), place: Place::default(), key: Vec::new() };
    (erasing().stream(stream).into_bytes(), encode(&row))
}

impl Rows {
    /// Whether the stream has hidden history that is still to be erased.
    pub fn is_erasing(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.get(erasing().stream(stream))?.is_some())
    }
}

impl Store {
    /// Whether there may be history to erase.
    pub fn may_have_garbage(&self) -> bool {
        self.may_have_garbage
    }

    /// Records that nothing is left to erase, until a later write makes more.
    pub fn mark_garbage_collected(&mut self) {
        self.may_have_garbage = false;
    }
}

impl HistoryTables<'_> {
    /// Schedules a stream for erasing, because its floor has risen.
    pub(crate) fn begin_erasing(&mut self, stream: &StreamRef) -> Result<()> {
        let place = self.get(erasing().stream(stream))?.map(|old| old.place).unwrap_or_default();
        self.put(
            erasing().stream(stream),
            &Erasing { stream: stream.clone(), place, key: Vec::new() },
        );
        self.store.may_have_garbage = true;
        self.store.erasing_from = None;
        Ok(())
    }

    /// Takes one step of erasing, over as many streams as the budget allows. Returns whether more
    /// may be left.
    pub fn erase_hidden(&mut self) -> Result<bool> {
        let mut budget = Budget::new();
        while budget.left() > 0 {
            let start = self
                .store
                .erasing_from
                .as_ref()
                .map_or_else(erasing, |from| erasing().stream(from));
            let Some(Erasing { stream, mut place, mut key }) =
                self.first(start..erasing().end())?
            else {
                break;
            };
            let floor = self.missing(&stream)?.floor();
            let state = self.stream_state(&stream)?;
            let kept = state.life.map(|life| LiveIncarnation {
                since: state.mark.place.since,
                id: life.incarnation,
            });
            let is_done =
                self.erase_runs(&stream, &mut place, floor, &mut budget, Self::tell_origins)?
                    && self.erase_aside_below(&stream, floor, &mut budget)?
                    && self.erase_incarnations(
                        &stream,
                        &BY_INCARNATION,
                        kept,
                        &mut key,
                        &mut budget,
                    )?;
            budget.spend(ROWS_FOR_A_STREAM, 0);
            self.store.erasing_from = Some(stream.clone());
            if is_done {
                self.erase_hidden_deltas(&stream, floor, &mut budget)?;
                self.delete(erasing().stream(&stream));
                self.store.deletes_erased += u64::from(kept.is_none());
            } else {
                self.put(erasing().stream(&stream), &Erasing { stream, place, key });
            }
        }
        Ok(budget.left() == 0)
    }

    /// Erases the runs that end after `place` and at or before `through`, as far as the budget
    /// allows, and advances `place` past them. Returns whether none is left.
    ///
    /// `last_look` is called with the runs before their payloads are released, without those whose
    /// archive section cannot be read.
    pub(crate) fn erase_runs(
        &mut self,
        stream: &StreamRef,
        place: &mut Place,
        through: Place,
        budget: &mut Budget,
        last_look: impl FnOnce(&mut Self, &[HistoryEntry]) -> Result<()>,
    ) -> Result<bool> {
        self.store.rows.open.rearranges = true;
        self.store.request_erasure();
        let mut removed = Removed::default();
        let is_done = self.remove_runs(stream, place, through, budget, &mut removed)?;
        last_look(self, &removed.entries)?;
        for payload in &removed.payloads {
            self.release_payload(payload)?;
        }
        self.change_stream_bytes(stream, 0, removed.bytes)?;
        Ok(is_done)
    }

    /// Takes the runs that [`Self::erase_runs`] erases out of the archive and the rows.
    fn remove_runs(
        &mut self,
        stream: &StreamRef,
        place: &mut Place,
        through: Place,
        budget: &mut Budget,
        removed: &mut Removed,
    ) -> Result<bool> {
        while let Some(section) = self.sections_after(stream, *place, 1)?.pop() {
            if section.before >= through || budget.left() == 0 {
                return Ok(section.before >= through);
            }
            self.remove_from_section(stream, &section, *place, through, removed)?;
            budget.spend(section.runs as usize, section.bytes);
            *place = section.after.place.min(through);
            if section.after.place >= through {
                return Ok(true);
            }
        }
        self.remove_recent(stream, place, through, budget, removed)
    }

    /// Removes the runs of one archive section that end after `from` and at or before `through`.
    ///
    /// A section that cannot be read is removed only if all of it lies in that range.
    fn remove_from_section(
        &mut self,
        stream: &StreamRef,
        section: &Section,
        from: Place,
        through: Place,
        removed: &mut Removed,
    ) -> Result<()> {
        let is_whole = from <= section.before && section.after.place <= through;
        let runs = match self.read_section(section) {
            Err(StoreError::Damaged(_)) if is_whole => {
                removed.bytes += section.bytes;
                return self.replace_unreadable(stream, section, &[]);
            }
            Err(StoreError::Damaged(_)) => return Ok(()),
            runs => runs?,
        };
        let mut kept = Vec::new();
        for run in runs.iter() {
            let stored = &run.entry.run;
            if stored.after.place <= from || stored.after.place > through {
                kept.push(run.clone());
                continue;
            }
            removed.entries.push(run.entry.clone().with_payload(run.payload.clone()));
            removed.bytes += stored.payload.length();
            if run.payload.is_none() {
                removed.payloads.push(stored.payload);
            }
        }
        if (kept.len() as u64) < section.runs {
            self.replace_section(stream, section, &kept)?;
        }
        Ok(())
    }

    /// Does the work of [`Self::remove_runs`] for the runs that are still rows.
    fn remove_recent(
        &mut self,
        stream: &StreamRef,
        place: &mut Place,
        through: Place,
        budget: &mut Budget,
        removed: &mut Removed,
    ) -> Result<bool> {
        let limit = budget.left();
        let mut recent = self.recent_after(stream, *place, limit)?;
        recent.retain(|(_, after)| *after <= through);
        let is_last_page = recent.len() < limit;
        for (position, after) in recent {
            if budget.left() == 0 {
                return Ok(false);
            }
            if let Some(IndexRow { records, entry: Some(entry) }) = self.get(entry_key(position))? {
                // The position stays, since cursors name it.
                self.put(entry_key(position), &IndexRow { records, entry: None });
                let payload = entry.run.payload;
                budget.spend(1, payload.length());
                removed.bytes += payload.length();
                removed.payloads.push(payload);
                removed.entries.push(entry);
            }
            self.delete(index_of(stream).place(after));
            *place = after;
        }
        Ok(is_last_page)
    }

    /// Erases a stream's rows in `tables`, except those of the incarnation `kept`, as far as the
    /// budget allows. Starts at `key` and advances it. Returns whether none is left.
    pub(crate) fn erase_incarnations(
        &mut self,
        stream: &StreamRef,
        tables: &[Table],
        kept: Option<LiveIncarnation>,
        key: &mut Vec<u8>,
        budget: &mut Budget,
    ) -> Result<bool> {
        debug_assert!(
            tables.is_sorted_by_key(|table| *table as u8),
            "tables are erased in key order"
        );
        for table in tables {
            let rows = || Key::<()>::new(*table).stream(stream);
            let ranges = match kept {
                Some(kept) => {
                    let kept = if matches!(table, Table::State) { kept.since } else { kept.id.0 };
                    vec![rows()..rows().number(kept), rows().number(kept).end()..rows().end()]
                }
                None => vec![rows().all()],
            };
            for range in ranges {
                let start = Key::raw(range.start.into_bytes().max(key.clone()));
                let keys =
                    self.scan_with(start..range.end, budget.left(), |key, _| Ok(key.to_vec()))?;
                budget.spend(keys.len(), 0);
                if let Some(last) = keys.last() {
                    key.clone_from(last);
                }
                for key in keys {
                    self.delete(Key::<()>::raw(key));
                }
                if budget.left() == 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
