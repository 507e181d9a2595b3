//! The committed state of each stream, and the list of broken streams.
//!
//! A stream's row says where its history ends, with the hash there. The caller must update it in
//! the transaction that adds to that history. The row outlives a delete, because the history of the
//! name goes on. A stream is broken when its history conflicts with another server's or fails
//! verification, and it then commits nothing until it is repaired. The store's count of broken
//! streams always equals the number of their rows.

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
    /// The total size of the stream's payloads on this server.
    pub bytes: u64,
}

/// The record that a stream is broken, and commits nothing more.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Broken {
    pub stream: StreamRef,
    /// The cause, in words for the operator.
    pub reason: String,
    pub until: BrokenUntil,
}

/// What mends a broken stream, besides a repair.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BrokenUntil {
    /// Only a repair mends the stream.
    Repaired,
    /// The cause may be a wrong key in the settings here, so other settings get another try.
    Reconfigured,
    /// This peer has another history. The stream is mended if the peer is repaired from this
    /// server.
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
        Ok(self.stream_state_and_bytes(stream)?.0)
    }

    /// A stream's committed state, and the total size of its payloads here.
    pub fn stream_state_and_bytes(&self, stream: &StreamRef) -> Result<(StreamState, u64)> {
        Ok(self
            .get(streams().stream(stream))?
            .map_or_else(|| (StreamState::start(stream), 0), |row| (row.state, row.bytes)))
    }

    /// The first `limit` streams after `after`, of any host and including deleted ones.
    pub fn streams_after(&self, after: Option<&StreamRef>, limit: usize) -> Result<Vec<StreamRow>> {
        self.scan(
            after.map_or_else(streams, |after| streams().stream(after).successor())
                ..streams().end(),
            limit,
        )
    }

    /// The first `limit` streams of `host` after the name `after`, including deleted ones.
    pub fn streams_of(
        &self,
        host: &ServerName,
        after: Option<&StreamName>,
        limit: usize,
    ) -> Result<Vec<StreamRow>> {
        let start = match after {
            Some(name) => streams().stream(&name.at(host)).successor(),
            None => streams().server(host),
        };
        self.scan(start..streams().server(host).end(), limit)
    }

    /// Why a stream is broken, or `None` if it is not.
    pub fn broken(&self, stream: &StreamRef) -> Result<Option<Broken>> {
        self.get(broken().stream(stream))
    }

    /// The first `limit` broken streams after `after`.
    pub fn broken_after(&self, after: Option<&StreamRef>, limit: usize) -> Result<Vec<Broken>> {
        self.scan(
            after.map_or_else(broken, |after| broken().stream(after).successor())..broken().end(),
            limit,
        )
    }
}

impl Store {
    pub fn broken_count(&self) -> u64 {
        self.meta.broken
    }

    /// Whether a stream is broken. This reads no row while no stream is.
    pub fn is_broken(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.meta.broken > 0 && self.broken(stream)?.is_some())
    }
}

impl HistoryTables<'_> {
    pub(crate) fn delete_stream_state(&mut self, stream: &StreamRef) {
        self.delete(streams().stream(stream));
    }

    /// Stores a stream's new state. `added` is the payload bytes of the runs that led to it. If
    /// those runs deleted or created the stream, all earlier history is hidden, to be erased later.
    pub fn set_stream_state(
        &mut self,
        stream: StreamRef,
        state: StreamState,
        added: u64,
    ) -> Result<()> {
        let old = self.get(streams().stream(&stream))?;
        let since = state.mark.place.since;
        if since > 1 && old.as_ref().is_none_or(|old| old.state.mark.place.since != since) {
            self.hide_earlier_incarnations(&stream, since)?;
        }
        let bytes = old.map_or(0, |old| old.bytes) + added;
        self.put(streams().stream(&stream), &StreamRow { stream, state, bytes });
        Ok(())
    }

    /// Subtracts erased payload bytes from a stream's size.
    pub(crate) fn subtract_stream_bytes(&mut self, stream: &StreamRef, erased: u64) -> Result<()> {
        if let Some(row) = self.get(streams().stream(stream))?.filter(|_| erased > 0) {
            self.put(
                streams().stream(stream),
                &StreamRow { bytes: row.bytes.saturating_sub(erased), ..row },
            );
        }
        Ok(())
    }

    /// Marks a stream as broken, unless it is already. Returns whether it was newly marked.
    pub fn mark_broken(&mut self, row: &Broken) -> Result<bool> {
        let is_new = !self.is_broken(&row.stream)?;
        if is_new {
            self.store.meta.broken += 1;
            self.put(broken().stream(&row.stream), row);
            // The stream gets a row, so that it is listed even if nothing of it has committed.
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
