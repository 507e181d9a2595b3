//! The key-value state that an `Apply` keeps for a stream, and the record of which `Apply`s the
//! server runs with.
//!
//! An `Apply` is an embedding program's rules for a stream: it validates each write, and folds the
//! records into state. That state is written in the same transaction as the history, and belongs to
//! one incarnation (lifetime) of the stream. Where it trails the records, a row says at which
//! version it stands, so that it can catch up later.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{ApplyName, StreamRef};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// Names the state of one incarnation of a stream.
#[derive(Debug, Clone, Copy)]
pub struct StateId<'a> {
    pub stream: &'a StreamRef,
    /// The index of the delta that created the incarnation.
    pub since: u64,
}

/// One key of an `Apply`'s state. The value repeats the key, so that a scan can return it.
#[derive(Serialize, Deserialize)]
struct StateRow {
    since: u64,
    key: Bytes,
    value: Bytes,
}

/// The record that a stream's state does not yet reflect all its records.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaggingState {
    pub stream: StreamRef,
    /// The index of the delta that created the incarnation to which this applies.
    pub since: u64,
    /// The state reflects the records through this version.
    pub version: u64,
}

fn states_of(stream: &StreamRef) -> Key<StateRow> {
    Key::new(Table::State).stream(stream)
}

fn rows_of(of: StateId<'_>) -> Key<StateRow> {
    states_of(of.stream).number(of.since)
}

fn lagging_state() -> Key<LaggingState> {
    Key::new(Table::LaggingState)
}

impl Rows {
    pub fn state_value(&self, of: StateId<'_>, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.get(rows_of(of).bytes(key))?.map(|row| row.value))
    }

    /// The first `limit` keys from `from` on, with their values.
    pub fn state_from(
        &self,
        of: StateId<'_>,
        from: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        let rows = self.scan(rows_of(of).bytes(from)..rows_of(of).end(), limit)?;
        Ok(rows.into_iter().map(|row| (row.key, row.value)).collect())
    }

    /// The version at which a state stands, or `None` if it is level with its stream.
    pub fn lagging_version(&self, of: StateId<'_>) -> Result<Option<u64>> {
        Ok(self
            .get(lagging_state().stream(of.stream))?
            .filter(|row| row.since == of.since)
            .map(|row| row.version))
    }

    /// The first stream after `after` whose state trails its records.
    pub fn next_lagging_state(&self, after: Option<&StreamRef>) -> Result<Option<LaggingState>> {
        self.first(
            after.map_or_else(lagging_state, |after| lagging_state().stream(after).successor())
                ..lagging_state().end(),
        )
    }
}

impl Store {
    /// The work that `Apply`s have done on received history in the open transaction.
    pub fn apply_cost(&self) -> u64 {
        self.apply_cost
    }

    /// Records the `Apply`s with which the server runs from now on.
    ///
    /// Replaying the inbound queue of the streams that this server orders (the host's FIFO) must
    /// give the same outcomes as the first attempt. So entries that are already queued are not
    /// judged by a new `Apply`, and this fails if one that they need is absent.
    pub fn set_applies(&mut self, applies: &[&ApplyName]) -> Result<()> {
        let fifo = self.host_fifo();
        let known = &mut self.meta.applies;
        let is_needed = |since: u64| fifo.end > since.max(fifo.start);
        if let Some((name, _)) =
            known.iter().find(|(name, since)| !applies.contains(name) && is_needed(**since))
        {
            return Err(StoreError::NeedsApply(name.clone()));
        }
        *known = applies
            .iter()
            .map(|&name| (name.clone(), known.get(name).copied().unwrap_or(fifo.end)))
            .collect();
        Ok(())
    }

    /// Whether the server ran with this `Apply` when the host's FIFO took entry `number`.
    pub fn had_apply(&self, name: &ApplyName, number: u64) -> bool {
        self.meta.applies.get(name).is_some_and(|since| *since <= number)
    }
}

impl HistoryTables<'_> {
    /// Writes one key of a state, or deletes it if `value` is `None`.
    pub fn set_state_value(&mut self, of: StateId<'_>, key: Bytes, value: Option<Bytes>) {
        match value {
            Some(value) => {
                self.put(rows_of(of).bytes(&key), &StateRow { since: of.since, key, value })
            }
            None => self.delete(rows_of(of).bytes(&key)),
        }
    }

    /// Adds to [`Store::apply_cost`].
    pub fn add_apply_cost(&mut self, cost: u64) {
        self.store.apply_cost += cost;
    }

    /// Records that a state reflects only the records through `version`.
    pub fn set_lagging_state(&mut self, of: StateId<'_>, version: u64) {
        self.put(
            lagging_state().stream(of.stream),
            &LaggingState { stream: of.stream.clone(), since: of.since, version },
        );
    }

    /// Records that a stream's state is level with its records.
    pub fn clear_lagging_state(&mut self, stream: &StreamRef) {
        self.delete(lagging_state().stream(stream));
    }
}
