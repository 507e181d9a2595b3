//! The committed state of each stream, and the list of broken streams.
//!
//! A stream's row says where its history ends, with the hash there. The caller must update it in
//! the transaction that adds to that history. The row outlives a delete, because the history of the
//! name goes on, until the host replaces it with a tombstone. A stream is broken when its history
//! conflicts with another server's or fails verification, and it then commits nothing until it is
//! repaired. The store's count of broken streams always equals the number of their rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_wire::{ServerName, StreamName, StreamRef, StreamState};

use super::tombstones::{row_of_tombstone, tombstones};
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

/// The keys in `table` of the streams of `host` after the name `after`.
fn of_host<V>(
    table: fn() -> Key<V>,
    host: &ServerName,
    after: Option<&StreamName>,
) -> Range<Key<V>> {
    let start = match after {
        Some(name) => table().stream(&name.at(host)).successor(),
        None => table().server(host),
    };
    start..table().server(host).end()
}

/// The keys in `table` of the streams after `after`, of any host.
fn of_any_host<V>(table: fn() -> Key<V>, after: Option<&StreamRef>) -> Range<Key<V>> {
    after.map_or_else(table, |after| table().stream(after).successor())..table().end()
}

/// The first `limit` streams of two lists, in the order of their keys.
fn merged(mut rows: Vec<StreamRow>, folded: Vec<StreamRow>, limit: usize) -> Vec<StreamRow> {
    if !folded.is_empty() {
        rows.extend(folded);
        rows.sort_by(|a, b| {
            (&a.stream.host, &a.stream.name).cmp(&(&b.stream.host, &b.stream.name))
        });
        rows.truncate(limit);
    }
    rows
}

impl Rows {
    /// A stream's committed state, which for an unknown name is the state before any history.
    pub fn stream_state(&self, stream: &StreamRef) -> Result<StreamState> {
        Ok(self.stream_state_and_bytes(stream)?.0)
    }

    /// A stream's committed state, and the total size of its payloads here.
    pub fn stream_state_and_bytes(&self, stream: &StreamRef) -> Result<(StreamState, u64)> {
        if let Some(row) = self.get(streams().stream(stream))? {
            return Ok((row.state, row.bytes));
        }
        let tombstone = self.tombstone(stream)?;
        Ok((tombstone.map_or_else(|| StreamState::start(stream), |found| found.state()), 0))
    }

    /// The first `limit` streams after `after`, of any host and including deleted ones.
    pub fn streams_after(&self, after: Option<&StreamRef>, limit: usize) -> Result<Vec<StreamRow>> {
        let folded = self.scan_with(of_any_host(tombstones, after), limit, row_of_tombstone)?;
        Ok(merged(self.unfolded_streams_after(after, limit)?, folded, limit))
    }

    /// The first `limit` streams of `host` after the name `after`, including deleted ones.
    pub fn streams_of(
        &self,
        host: &ServerName,
        after: Option<&StreamName>,
        limit: usize,
    ) -> Result<Vec<StreamRow>> {
        let folded = self.scan_with(of_host(tombstones, host, after), limit, row_of_tombstone)?;
        Ok(merged(self.unfolded_streams_of(host, after, limit)?, folded, limit))
    }

    /// Like [`Self::streams_after`], without the streams of which only a tombstone is left.
    pub fn unfolded_streams_after(
        &self,
        after: Option<&StreamRef>,
        limit: usize,
    ) -> Result<Vec<StreamRow>> {
        self.scan(of_any_host(streams, after), limit)
    }

    /// Like [`Self::streams_of`], without the streams of which only a tombstone is left.
    pub fn unfolded_streams_of(
        &self,
        host: &ServerName,
        after: Option<&StreamName>,
        limit: usize,
    ) -> Result<Vec<StreamRow>> {
        self.scan(of_host(streams, host, after), limit)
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
            if old.is_none() && self.tombstone(&stream)?.is_some() {
                self.delete(tombstones().stream(&stream));
            }
        }
        let bytes = old.map_or(0, |old| old.bytes) + added;
        self.put(streams().stream(&stream), &StreamRow { stream, state, bytes });
        Ok(())
    }

    /// Changes a stream's size by the payload bytes that were `added` and `removed`.
    pub(crate) fn change_stream_bytes(
        &mut self,
        stream: &StreamRef,
        added: u64,
        removed: u64,
    ) -> Result<()> {
        if let Some(row) = self.get(streams().stream(stream))?.filter(|_| added != removed) {
            let bytes = (row.bytes + added).saturating_sub(removed);
            self.put(streams().stream(stream), &StreamRow { bytes, ..row });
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
