//! Each stream's committed state, and why one is broken.

use serde::{Deserialize, Serialize};
use tidepost_wire::{ServerName, StreamName, StreamRef, StreamState};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// A stream's name and committed state.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StreamRow {
    pub stream: StreamRef,
    pub state: StreamState,
    /// Of the payloads that it has here.
    pub bytes: u64,
}

/// Why a stream takes nothing more.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Broken {
    pub stream: StreamRef,
    pub reason: String,
    pub until: Until,
}

/// What mends a broken stream, besides a repair.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    Repaired,
    /// The cause may be a wrong key in the settings here, so other settings get another try.
    Reconfigured,
    /// This peer has another history, and may be repaired from ours.
    Agrees(ServerName),
}

fn streams() -> Key<StreamRow> {
    Key::new(Table::Streams)
}

fn broken() -> Key<Broken> {
    Key::new(Table::Broken)
}

impl Rows {
    /// A stream's committed state, which for an unknown name is the state before any history.
    pub fn stream_state(&self, stream: &StreamRef) -> Result<StreamState> {
        Ok(self.get(streams().stream(stream))?.map_or_else(|| StreamState::start(stream), |row| row.state))
    }

    /// The next `limit` streams of any host, deleted ones included.
    pub fn streams_after(&self, after: Option<&StreamRef>, limit: usize) -> Result<Vec<StreamRow>> {
        self.scan(after.map_or_else(streams, |after| streams().stream(after).successor())..streams().end(), limit)
    }

    /// The same for one host.
    pub fn streams_of(&self, host: &ServerName, after: Option<&StreamName>, limit: usize) -> Result<Vec<StreamRow>> {
        let start = match after {
            Some(name) => streams().stream(&name.at(host)).successor(),
            None => streams().server(host),
        };
        self.scan(start..streams().server(host).end(), limit)
    }

    pub fn broken(&self, stream: &StreamRef) -> Result<Option<Broken>> {
        self.get(broken().stream(stream))
    }

    /// The next `limit` broken streams.
    pub fn broken_after(&self, after: Option<&StreamRef>, limit: usize) -> Result<Vec<Broken>> {
        self.scan(after.map_or_else(broken, |after| broken().stream(after).successor())..broken().end(), limit)
    }
}

impl Store {
    pub fn broken_count(&self) -> u64 {
        self.meta.broken
    }

    pub fn is_broken(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.meta.broken > 0 && self.broken(stream)?.is_some())
    }
}

impl HistoryTables<'_> {
    pub(crate) fn delete_stream_state(&mut self, stream: &StreamRef) {
        self.delete(streams().stream(stream));
    }

    /// `added` is the bytes of the runs that led to it. What came before a delete or a create is then erased.
    pub fn set_stream_state(&mut self, stream: StreamRef, state: StreamState, added: u64) -> Result<()> {
        let (old, since) = (self.get(streams().stream(&stream))?, state.mark.place.since);
        if since > 1 && old.as_ref().is_none_or(|old| old.state.mark.place.since != since) {
            self.bury(&stream, since)?;
        }
        let bytes = old.map_or(0, |old| old.bytes) + added;
        self.put(streams().stream(&stream), &StreamRow { stream, state, bytes });
        Ok(())
    }

    pub(crate) fn take_stream_bytes(&mut self, stream: &StreamRef, erased: u64) -> Result<()> {
        if let Some(row) = self.get(streams().stream(stream))?.filter(|_| erased > 0) {
            self.put(streams().stream(stream), &StreamRow { bytes: row.bytes.saturating_sub(erased), ..row });
        }
        Ok(())
    }

    /// Marks a stream, unless it is broken already. Tells whether it did.
    pub fn mark_broken(&mut self, row: &Broken) -> Result<bool> {
        let is_new = !self.is_broken(&row.stream)?;
        if is_new {
            self.store.meta.broken += 1;
            self.put(broken().stream(&row.stream), row);
            // So that it is listed even if nothing of it had committed.
            self.set_stream_state(row.stream.clone(), self.stream_state(&row.stream)?, 0)?;
        }
        Ok(is_new)
    }

    pub fn unmark_broken(&mut self, stream: &StreamRef) -> Result<()> {
        if self.is_broken(stream)? {
            self.store.meta.broken -= 1;
            self.delete(broken().stream(stream));
        }
        Ok(())
    }
}
