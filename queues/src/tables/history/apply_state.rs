//! The keys and values that an `Apply` keeps for a stream, and which ones the server runs with.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{ApplyName, StreamRef};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The state of one incarnation of a stream, which began at the index `since`.
#[derive(Debug, Clone, Copy)]
pub struct StateOf<'a> {
    pub stream: &'a StreamRef,
    pub since: u64,
}

#[derive(Serialize, Deserialize)]
struct StateRow {
    since: u64,
    key: Bytes,
    value: Bytes,
}

/// A copy whose state stands at `version`, and not at the end of its records.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaggingState {
    pub stream: StreamRef,
    pub since: u64,
    pub version: u64,
}

fn states_of(stream: &StreamRef) -> Key<StateRow> {
    Key::new(Table::State).stream(stream)
}

fn rows_of(of: StateOf<'_>) -> Key<StateRow> {
    states_of(of.stream).number(of.since)
}

fn lagging_state() -> Key<LaggingState> {
    Key::new(Table::LaggingState)
}

impl Rows {
    pub fn state_value(&self, of: StateOf<'_>, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.get(rows_of(of).bytes(key))?.map(|row| row.value))
    }

    /// The first `limit` keys from `from` on, with their values.
    pub fn state_from(&self, of: StateOf<'_>, from: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>> {
        let rows = self.scan(rows_of(of).bytes(from)..rows_of(of).end(), limit)?;
        Ok(rows.into_iter().map(|row| (row.key, row.value)).collect())
    }

    /// The version at which a state stands, if that is not its stream's.
    pub fn folded_through(&self, of: StateOf<'_>) -> Result<Option<u64>> {
        Ok(self.get(lagging_state().stream(of.stream))?.filter(|row| row.since == of.since).map(|row| row.version))
    }

    pub fn next_lagging_state(&self, after: Option<&StreamRef>) -> Result<Option<LaggingState>> {
        self.first(
            after.map_or_else(lagging_state, |after| lagging_state().stream(after).successor())..lagging_state().end(),
        )
    }
}

impl Store {
    /// What running an `Apply` on received history has cost in the open transaction.
    pub fn apply_cost(&self) -> u64 {
        self.apply_cost
    }

    /// Puts on record what the server runs with. A replay must judge as the first try did, so what is
    /// queued already does not get a new one, and must not lose an old one.
    pub fn run_with(&mut self, applies: &[&ApplyName]) -> Result<()> {
        let (fifo, known) = (self.host_fifo(), &mut self.meta.applies);
        let is_needed = |since: u64| fifo.end > since.max(fifo.start);
        if let Some((name, _)) = known.iter().find(|(name, since)| !applies.contains(name) && is_needed(**since)) {
            return Err(StoreError::NeedsApply(name.clone()));
        }
        *known = applies.iter().map(|&name| (name.clone(), known.get(name).copied().unwrap_or(fifo.end))).collect();
        Ok(())
    }

    /// Whether the server ran with this `Apply` when the host's FIFO took entry `number`.
    pub fn had_apply(&self, name: &ApplyName, number: u64) -> bool {
        self.meta.applies.get(name).is_some_and(|since| *since <= number)
    }
}

impl HistoryTables<'_> {
    pub fn set_state_value(&mut self, of: StateOf<'_>, key: Bytes, value: Option<Bytes>) {
        match value {
            Some(value) => self.put(rows_of(of).bytes(&key), &StateRow { since: of.since, key, value }),
            None => self.delete(rows_of(of).bytes(&key)),
        }
    }

    /// Adds to [`Store::apply_cost`].
    pub fn add_apply_cost(&mut self, cost: u64) {
        self.store.apply_cost += cost;
    }

    pub fn set_lagging_state(&mut self, of: StateOf<'_>, version: u64) {
        self.put(
            lagging_state().stream(of.stream),
            &LaggingState { stream: of.stream.clone(), since: of.since, version },
        );
    }

    pub fn clear_lagging_state(&mut self, stream: &StreamRef) {
        self.delete(lagging_state().stream(stream));
    }
}
