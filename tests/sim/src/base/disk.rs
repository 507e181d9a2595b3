//! A disk in memory that loses or tears whatever was not synced when its power is cut.
//!
//! It implements the `Disk` trait under the real queue code: sorted rows that change atomically,
//! and append-only files called segments. It can also fill up, fail after a chosen number of
//! writes, and carry a [`Sabotage`], which is a planted bug that the simulator's checker must find.
//! Every write goes to shared state, so clones of a [`SimDisk`] are the same disk. The checker
//! reads it through [`SimDisk::synced`], which must show nothing that a power cut could lose.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use tidepost_queues::{Disk, Files, Result, RowChanges, SegmentId, SnapshotChunk, StoreError};

// The first bytes of the keys of the tables that a sabotage alters. See `docs/disk-format.md`.
const META: u8 = 0x01;
const LANES: u8 = 0x05;
const HOST_FIFO: u8 = 0x0e;
const USED_KEYS: u8 = 0x61;

/// A bug put under the real code, to show that the checker finds it.
///
/// A delta is one write. Its origin is the server that accepted it, and its host is the server that
/// orders its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sabotage {
    /// A commit is called synced one commit too soon.
    AckBeforeSync,
    /// The host removes a delta from its inbound queue (the FIFO) in a transaction of its own,
    /// after the commit.
    DequeueApart,
    /// The host never finds its record of which of an origin's deltas it has, so a resend looks
    /// new.
    NoDuplicateCheck,
    /// A cluster's journals sync nothing but their headers.
    JournalUnsynced,
    /// The role log, which records who holds a cluster's lease, accepts a conditional append even
    /// if another append has come first.
    LogIgnoresTail,
    /// An origin discards each delta as soon as it has an outcome, whatever `keep_sent` says.
    SettledDeltasDiscarded,
    /// A host that loses data still has the idempotency keys of what it lost, so it takes those
    /// deltas for repeats.
    UsedKeysOutliveLoss,
}

/// One segment.
#[derive(Clone, Default)]
struct File {
    bytes: Vec<u8>,
    /// The length that is synced, or `None` before the first sync, when a power cut may lose the
    /// whole file.
    synced: Option<usize>,
}

/// The contents of a disk, and the faults that are set on it.
#[derive(Clone, Default)]
struct State {
    synced_rows: BTreeMap<Vec<u8>, Bytes>,
    /// The changes that a power cut would lose. Only [`Sabotage::AckBeforeSync`] leaves any.
    unsynced_rows: RowChanges,
    files: BTreeMap<SegmentId, File>,
    /// The writes and syncs that still succeed before the power goes, or `None` for no limit.
    writes_left: Option<u32>,
    sabotage: Option<Sabotage>,
    /// The bytes that the disk can hold, or `None` for no limit.
    capacity: Option<u64>,
    /// The rows that the server has read. Reads by the checker do not count.
    rows_read: u64,
}

impl State {
    /// Counts one write or sync, and fails if the power has gone.
    fn count_write(&mut self) -> Result<()> {
        match &mut self.writes_left {
            Some(0) => return Err(StoreError::io("write", "the power is off")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    fn sync_rows(&mut self, changes: RowChanges) -> Result<()> {
        self.count_write()?;
        for (key, value) in changes {
            match value {
                Some(value) => self.synced_rows.insert(key, value),
                None => self.synced_rows.remove(&key),
            };
        }
        Ok(())
    }
}

/// One view of a disk. The server's view shows all that was written, and the checker's view only
/// what is synced.
#[derive(Clone, Default)]
pub(crate) struct SimDisk {
    state: Arc<Mutex<State>>,
    /// Whether this is the checker's view.
    only_synced: bool,
}

impl SimDisk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A view of what would be left if the power went now. It must not be written.
    pub(crate) fn synced(&self) -> Self {
        Self { state: self.state.clone(), only_synced: true }
    }

    /// An independent disk with the same contents and faults.
    pub(crate) fn copy(&self) -> Self {
        Self { state: Arc::new(self.state().clone().into()), only_synced: false }
    }

    /// The rows and segments, for comparison with another disk.
    pub(crate) fn contents(&self) -> impl PartialEq + use<> {
        let state = self.state();
        (
            state.synced_rows.clone(),
            state.files.iter().map(|(id, file)| (*id, file.bytes.clone())).collect::<Vec<_>>(),
        )
    }

    /// The rows and segments as a snapshot for another cluster member, in many small chunks.
    pub(crate) fn snapshot_chunks(&self) -> VecDeque<SnapshotChunk> {
        const PIECE_BYTES: usize = 50_000;
        let state = self.state();
        let rows: Vec<_> = state
            .synced_rows
            .iter()
            .map(|(key, value)| (key.clone(), Some(value.clone())))
            .collect();
        let pieces = state.files.iter().flat_map(|(&segment, file)| {
            let pieces = (0..).step_by(PIECE_BYTES).zip(file.bytes.chunks(PIECE_BYTES));
            pieces.map(move |(at, bytes)| SnapshotChunk::Piece {
                segment,
                at,
                bytes: Bytes::copy_from_slice(bytes),
            })
        });
        rows.chunks(40)
            .map(|rows| SnapshotChunk::Rows(rows.iter().cloned().collect()))
            .chain(pieces)
            .collect()
    }

    pub(crate) fn sabotage(&self, sabotage: Sabotage) {
        self.state().sabotage = Some(sabotage);
    }

    pub(crate) fn has_sabotage(&self, sabotage: Sabotage) -> bool {
        self.state().sabotage == Some(sabotage)
    }

    /// Adds the used idempotency keys of another disk, for [`Sabotage::UsedKeysOutliveLoss`].
    pub(crate) fn copy_used_keys_from(&self, other: &Self) {
        let mut rows = other.state().synced_rows.clone();
        rows.retain(|key, _| key[0] == USED_KEYS);
        self.state().synced_rows.extend(rows);
    }

    /// Lets this many more writes and syncs succeed, or with `None` any number.
    pub(crate) fn fail_after_writes(&self, writes: Option<u32>) {
        self.state().writes_left = writes;
    }

    /// Whether the writes that were allowed are used up.
    pub(crate) fn is_out_of_writes(&self) -> bool {
        self.state().writes_left == Some(0)
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        let state = self.state();
        let rows = state.synced_rows.iter().map(|(key, value)| key.len() + value.len());
        rows.chain(state.files.values().map(|file| file.bytes.len())).sum::<usize>() as u64
    }

    /// Limits the disk so that this many bytes are free now, or with `None` lifts the limit.
    pub(crate) fn set_free_bytes(&self, free: Option<u64>) {
        let capacity = free.map(|free| free + self.used_bytes());
        self.state().capacity = capacity;
    }

    /// Whether a test has limited the space.
    pub(crate) fn is_limited(&self) -> bool {
        self.state().capacity.is_some()
    }

    /// The free bytes, as a server measures them. An unlimited disk reports the largest number.
    pub(crate) fn free_bytes(&self) -> u64 {
        let capacity = self.state().capacity;
        capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    pub(crate) fn rows_read(&self) -> u64 {
        self.state().rows_read
    }

    /// Flips a bit in the first segment that holds `text`.
    pub(crate) fn damage(&self, text: &[u8]) {
        let mut state = self.state();
        let mut files = state.files.values_mut();
        let found = files.find_map(|file| {
            Some((file.bytes.windows(text.len()).position(|bytes| bytes == text)?, file))
        });
        let (at, file) = found.expect("a segment holds the text");
        file.bytes[at] ^= 1;
    }

    /// Flips a bit in the last byte of the newest segment.
    pub(crate) fn damage_the_end(&self) {
        let mut state = self.state();
        if let Some(byte) =
            state.files.values_mut().next_back().and_then(|file| file.bytes.last_mut())
        {
            *byte ^= 1;
        }
    }

    /// Applies a power cut. Of each unsynced tail, a random part is lost, a part is kept and a part
    /// is garbled.
    pub(crate) fn cut_power(&self, rng: &mut fastrand::Rng) {
        let mut state = self.state();
        state.unsynced_rows.clear();
        state.files.retain(|_, file| file.synced.is_some() || rng.bool());
        for file in state.files.values_mut() {
            let synced = file.synced.unwrap_or(0);
            file.bytes.truncate(rng.usize(synced..=file.bytes.len()));
            let torn = rng.usize(synced..=file.bytes.len());
            file.bytes[torn..].fill(rng.u8(..));
            file.synced = Some(file.bytes.len());
        }
    }
}

impl Disk for SimDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let mut state = self.state();
        state.rows_read += u64::from(!self.only_synced);
        Ok(match state.unsynced_rows.get(key) {
            _ if state.sabotage == Some(Sabotage::NoDuplicateCheck) && key[0] == LANES => None,
            Some(value) if !self.only_synced => value.clone(),
            _ => state.synced_rows.get(key).cloned(),
        })
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let mut state = self.state();
        let keys = keys.start.to_vec()..keys.end.to_vec();
        let synced = state
            .synced_rows
            .range(keys.clone())
            .take(limit.saturating_add(state.unsynced_rows.len()));
        let mut rows: RowChanges =
            synced.map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
        if !self.only_synced {
            rows.extend(
                state.unsynced_rows.range(keys).map(|(key, value)| (key.clone(), value.clone())),
            );
            state.rows_read += rows.len() as u64;
        }
        Ok(rows.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit).collect())
    }

    fn commit(&self, changes: &RowChanges) -> Result<()> {
        let mut state = self.state();
        let mut changes = changes.clone();
        match state.sabotage {
            // The previous commit's rows are synced now, and this commit's wait for the next.
            Some(Sabotage::AckBeforeSync) => {
                changes = std::mem::replace(&mut state.unsynced_rows, changes)
            }
            Some(Sabotage::DequeueApart) => {
                // The other rows are synced first, so a crash can fall before the dequeue.
                let rest =
                    changes.extract_if(.., |key, _| ![META, HOST_FIFO].contains(&key[0])).collect();
                state.sync_rows(rest)?;
            }
            _ => {}
        }
        state.sync_rows(changes)
    }
}

impl Files for SimDisk {
    fn append(&self, segment: SegmentId, at: u64, bytes: &[u8]) -> Result<()> {
        let mut state = self.state();
        state.count_write()?;
        let file = state.files.entry(segment).or_default();
        assert_eq!(file.bytes.len() as u64, at, "a write to {segment} is not at its end");
        file.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn sync(&self, segment: SegmentId) -> Result<()> {
        let mut state = self.state();
        state.count_write()?;
        // The sabotage spares a file's first sync, which covers a journal's header.
        let is_skipped = state.sabotage == Some(Sabotage::JournalUnsynced);
        let file =
            state.files.get_mut(&segment).filter(|file| !is_skipped || file.synced.is_none());
        if let Some(file) = file {
            file.synced = Some(file.bytes.len());
        }
        Ok(())
    }

    fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        let state = self.state();
        let file = state.files.get(&segment);
        let readable = file.map(|file| {
            if self.only_synced { &file.bytes[..file.synced.unwrap_or(0)] } else { &file.bytes }
        });
        let bytes = readable.and_then(|bytes| bytes.get(start as usize..start as usize + length));
        bytes.map(Bytes::copy_from_slice).ok_or_else(|| StoreError::Damaged(segment.to_string()))
    }

    fn cut(&self, segment: SegmentId, length: u64) -> Result<()> {
        let mut state = self.state();
        state.count_write()?;
        if length == 0 {
            state.files.remove(&segment);
        } else if let Some(file) = state.files.get_mut(&segment) {
            file.bytes.truncate(length as usize);
            file.synced = file.synced.map(|synced| synced.min(length as usize));
        }
        Ok(())
    }

    fn segments(&self) -> Result<Vec<(SegmentId, u64)>> {
        let state = self.state();
        // The checker's view lists no segments, so that opening a store on it cuts no tails.
        let files = state.files.iter().filter(|_| !self.only_synced);
        Ok(files.map(|(segment, file)| (*segment, file.bytes.len() as u64)).collect())
    }
}
