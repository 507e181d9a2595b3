//! Committed history: one commit index for the whole server, and an index into it for each stream.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Hash, HostWord, Mark, Pattern, Place, Placement, Position, Run, ServerName, StreamName, StreamRef, StreamState,
};

use crate::table::{Key, Table};
use crate::{Extent, Result, Rows, Store, StoreError, Tally};

/// An applied run whose bytes are on this server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRun {
    pub stream: StreamRef,
    pub placement: Placement,
    pub after: Mark,
    pub payload: Extent,
    /// The lane numbers in `payload` that did not commit.
    pub withheld: Vec<u64>,
}

impl StoredRun {
    pub fn tally(&self) -> Tally {
        Tally { deltas: self.after.place.index - self.placement.before.place.index, bytes: self.payload.length() }
    }
}

/// A committed run, with the host's word for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub run: StoredRun,
    pub notice: HostWord,
}

/// One position in the commit index.
#[derive(Serialize, Deserialize)]
struct Indexed {
    /// A hash of this server's commit index through here.
    digest: Hash,
    /// `None` once the copy of its stream has been forgotten.
    entry: Option<HistoryEntry>,
}

/// A stream's name and committed state.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StreamRow {
    pub stream: StreamRef,
    pub state: StreamState,
}

/// Why a copy takes nothing more.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Broken {
    pub stream: StreamRef,
    pub reason: String,
    /// The cause may be a wrong key in the settings here, so other settings get another try.
    pub awaits_key: bool,
}

/// The outbound queue to one follower: a place in the commit index.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FollowerCursor {
    /// The grants under which it came this far.
    pub read: Vec<Pattern>,
    /// What it last asked for.
    pub follow: Vec<Pattern>,
    pub committed: Position,
}

fn entry_key(position: Position) -> Key<Indexed> {
    Key::new(Table::History).number(position.0)
}

/// Keyed by the place after each run.
fn index_of(stream: &StreamRef) -> Key<Position> {
    Key::new(Table::HistoryIndex).stream(stream)
}

fn streams() -> Key<StreamRow> {
    Key::new(Table::Streams)
}

fn broken() -> Key<Broken> {
    Key::new(Table::Broken)
}

fn follower_key(follower: &ServerName) -> Key<FollowerCursor> {
    Key::new(Table::Followers).server(follower)
}

fn missing(position: Position) -> StoreError {
    StoreError::damaged(format_args!("entry {} of the commit index", position.0))
}

impl Rows {
    fn indexed(&self, position: Position) -> Result<Indexed> {
        self.get(entry_key(position))?.ok_or_else(|| missing(position))
    }

    /// The entry at a position that a stream's index gave.
    pub fn history_at(&self, position: Position) -> Result<HistoryEntry> {
        self.history_if_kept(position)?.ok_or_else(|| missing(position))
    }

    /// The entry at any position that the commit index has reached, unless it has been forgotten.
    pub fn history_if_kept(&self, position: Position) -> Result<Option<HistoryEntry>> {
        Ok(self.indexed(position)?.entry)
    }

    /// A hash of the commit index through a position that it has reached.
    pub fn digest_at(&self, position: Position) -> Result<Hash> {
        Ok(self.indexed(position)?.digest)
    }

    /// The positions of the first `limit` runs of `stream` that end after `place`.
    pub fn history_after(&self, stream: &StreamRef, place: Place, limit: usize) -> Result<Vec<Position>> {
        self.scan(index_of(stream).place(place).successor()..index_of(stream).end(), limit)
    }

    /// The run of `stream` that ends exactly at `place`.
    pub fn history_ending_at(&self, stream: &StreamRef, place: Place) -> Result<Option<HistoryEntry>> {
        self.get(index_of(stream).place(place))?.map(|position| self.history_at(position)).transpose()
    }

    /// The deltas of a run, without those that did not commit.
    pub fn read_run(&self, stored: &StoredRun) -> Result<Run> {
        let mut run = self.decoded(&stored.payload, |bytes| Run::from_bytes(&bytes))?;
        run.withhold(&stored.withheld);
        Ok(run)
    }

    /// The same as bytes, as a follower gets them.
    pub fn read_run_bytes(&self, stored: &StoredRun) -> Result<Bytes> {
        if stored.withheld.is_empty() { self.payload(&stored.payload) } else { Ok(self.read_run(stored)?.to_bytes()) }
    }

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

    pub fn follower_cursor(&self, follower: &ServerName) -> Result<Option<FollowerCursor>> {
        self.get(follower_key(follower))
    }
}

impl Store {
    /// The position of the newest entry.
    pub fn position(&self) -> Position {
        self.meta.position
    }

    /// Adds the next run of its stream. The stream's state is set apart, once for many runs.
    pub fn append_history(&mut self, run: StoredRun, notice: HostWord) {
        let before = self.meta.digest.map_or([0; 32], |digest| *digest.as_bytes());
        let digest = Hash::of([before, *run.after.hash.as_bytes()].as_flattened());
        let position = Position(self.meta.position.0 + 1);
        (self.meta.position, self.meta.digest) = (position, Some(digest));
        self.put(index_of(&run.stream).place(run.after.place), &position);
        self.put(entry_key(position), &Indexed { digest, entry: Some(HistoryEntry { run, notice }) });
    }

    /// Deletes a run that was copied here, and gives the place after it. Its position stays, since
    /// the cursors of this server's own followers may name it.
    pub(crate) fn erase_history(&mut self, position: Position) -> Result<Place> {
        let Indexed { digest, entry } = self.indexed(position)?;
        let run = entry.ok_or_else(|| missing(position))?.run;
        self.put(entry_key(position), &Indexed { digest, entry: None });
        self.delete(index_of(&run.stream).place(run.after.place));
        self.release_payload(&run.payload).map(|()| run.after.place)
    }

    pub(crate) fn delete_stream_state(&mut self, stream: &StreamRef) {
        self.delete(streams().stream(stream));
    }

    pub fn set_stream_state(&mut self, stream: StreamRef, state: StreamState) {
        self.put(streams().stream(&stream), &StreamRow { stream, state });
    }

    pub fn broken_count(&self) -> u64 {
        self.meta.broken
    }

    /// Marks a stream that is not broken yet.
    pub fn mark_broken(&mut self, row: &Broken) {
        self.meta.broken += 1;
        self.put(broken().stream(&row.stream), row);
    }

    /// Takes the mark from a stream that has one.
    pub fn unmark_broken(&mut self, stream: &StreamRef) {
        self.meta.broken -= 1;
        self.delete(broken().stream(stream));
    }

    pub fn set_follower_cursor(&mut self, follower: &ServerName, cursor: &FollowerCursor) {
        self.put_lazily(follower_key(follower), cursor);
    }
}
