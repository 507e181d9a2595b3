//! Files and an index in memory, under the real storage code. They fail as cheap flash does.
//!
//! A power cut keeps, loses or garbles each unsynced sector by itself, and may bring removed files
//! back. The disk can fill up, rot, lose its power after a chosen number of writes, lack holes, and
//! carry a [`Sabotage`]. Clones of a [`SimFiles`] are the same disk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range, RangeInclusive};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use fastrand::Rng;
use tidepost_queues::{
    Compaction, DiskSpace, File, FileName, FileSize, Files, Index, PAGE_BYTES, Result, RowChanges,
    RowIter, StoreError,
};

use super::sabotage::Sabotage;

/// The unit that a power cut keeps or loses.
const SECTOR_BYTES: usize = 512;

/// The contents of one file.
#[derive(Clone, Default)]
struct Inode {
    bytes: Vec<u8>,
    /// The bytes as of the last sync.
    synced: Vec<u8>,
    /// The ranges that have been written since.
    dirty: Vec<Range<usize>>,
    /// The pages that take no space.
    holes: BTreeSet<u64>,
    /// The length that was allocated and never written.
    reserved: u64,
}

impl Inode {
    fn size(&self) -> FileSize {
        let length = self.reserved.max(self.bytes.len() as u64);
        let pages = length.div_ceil(PAGE_BYTES);
        let holes = self.holes.range(..pages).count() as u64;
        FileSize { length, allocated: (pages - holes) * PAGE_BYTES }
    }

    fn sync(&mut self) {
        self.synced.resize(self.bytes.len(), 0);
        for Range { start, end } in self.dirty.drain(..) {
            let range = start.min(self.bytes.len())..end.min(self.bytes.len());
            self.synced[range.clone()].copy_from_slice(&self.bytes[range]);
        }
    }

    fn cut_power(&mut self, rng: &mut Rng) {
        if self.dirty.is_empty() {
            return;
        }
        let lengths = [self.synced.len(), self.bytes.len()];
        let between = rng.usize(lengths[0].min(lengths[1])..=lengths[0].max(lengths[1]));
        let length = [lengths[0], lengths[1], lengths[1], between][rng.usize(..4)];
        let mut left = std::mem::take(&mut self.synced);
        left.resize(length, 0);
        let intact = [0.0, 0.5, 0.95, 1.0][rng.usize(..4)];
        for Range { mut start, end } in self.dirty.drain(..) {
            let end = end.min(length).min(self.bytes.len());
            while start < end {
                let sector = start..end.min((start + 1).next_multiple_of(SECTOR_BYTES));
                if rng.f64() < intact {
                    left[sector.clone()].copy_from_slice(&self.bytes[sector.clone()]);
                } else if rng.bool() {
                    left[sector.clone()].fill(rng.u8(..));
                }
                start = sector.end;
            }
        }
        self.bytes.clone_from(&left);
        self.synced = left;
    }
}

/// The contents of a disk, and the faults that are set on it.
#[derive(Clone, Default)]
struct State {
    /// Each file's number in `inodes`. A number is never reused.
    names: BTreeMap<FileName, u64>,
    inodes: BTreeMap<u64, Inode>,
    last_inode: u64,
    /// The files whose removal a power cut may undo. They take no space.
    removed: Vec<(FileName, Inode)>,
    rows: Arc<BTreeMap<Vec<u8>, Bytes>>,
    row_bytes: u64,
    /// The keys that the index cannot read, until it is cleared.
    rotten_rows: Option<Range<Vec<u8>>>,
    /// The writes and syncs that still succeed before the power goes, or `None` for no limit.
    writes_left: Option<u32>,
    /// The bytes that the disk can hold, or `None` for no limit.
    capacity: Option<u64>,
    lacks_holes: bool,
    sabotage: Option<Sabotage>,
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

    fn used_bytes(&self) -> u64 {
        self.row_bytes + self.inodes.values().map(|inode| inode.size().allocated).sum::<u64>()
    }

    fn free_bytes(&self) -> u64 {
        self.capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    fn take_space(&self, bytes: u64) -> Result<()> {
        if bytes > 0 && bytes > self.free_bytes() {
            return Err(StoreError::io("write", "No space left on device"));
        }
        Ok(())
    }

    /// Makes the removals in the directory of `name` permanent.
    fn sync_directory(&mut self, name: FileName) {
        let directory =
            |name: FileName| name.to_string().split_once('/').map(|(d, _)| d.to_owned());
        self.removed.retain(|(removed, _)| directory(*removed) != directory(name));
    }

    fn check_rows(&self, key: &[u8]) -> Result<()> {
        match &self.rotten_rows {
            Some(rotten) if rotten.start[..] <= *key && *key < rotten.end[..] => {
                Err(StoreError::Damaged("a table".into()))
            }
            _ => Ok(()),
        }
    }
}

/// One disk, as the files of a data directory and as its index.
#[derive(Clone, Default)]
pub(crate) struct SimFiles(Arc<Mutex<State>>);

impl SimFiles {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// An independent disk with the same contents and faults.
    pub(crate) fn copy(&self) -> Self {
        Self(Arc::new(self.state().clone().into()))
    }

    pub(crate) fn sabotage(&self) -> Option<Sabotage> {
        self.state().sabotage
    }

    pub(crate) fn set_sabotage(&self, sabotage: Option<Sabotage>) {
        self.state().sabotage = sabotage;
    }

    /// Makes erasing write zeros and free nothing, as on FAT.
    pub(crate) fn set_lacks_holes(&self, lacks_holes: bool) {
        self.state().lacks_holes = lacks_holes;
    }

    /// Lets this many more writes and syncs succeed, or with `None` any number.
    pub(crate) fn fail_after_writes(&self, writes: Option<u32>) {
        self.state().writes_left = writes;
    }

    pub(crate) fn writes_left(&self) -> Option<u32> {
        self.state().writes_left
    }

    /// The space that the files and the index take.
    pub(crate) fn used_bytes(&self) -> u64 {
        self.state().used_bytes()
    }

    /// Limits the disk so that this many bytes are free now, or with `None` lifts the limit.
    pub(crate) fn set_free_bytes(&self, free: Option<u64>) {
        let mut state = self.state();
        state.capacity = free.map(|free| free + state.used_bytes());
    }

    /// The size of the disk, if a test has limited it.
    pub(crate) fn capacity(&self) -> Option<u64> {
        self.state().capacity
    }

    /// Applies a power cut.
    pub(crate) fn cut_power(&self, rng: &mut Rng) {
        let mut state = self.state();
        for (name, inode) in std::mem::take(&mut state.removed) {
            if rng.bool() && !state.names.contains_key(&name) {
                state.last_inode += 1;
                let number = state.last_inode;
                state.names.insert(name, number);
                state.inodes.insert(number, inode);
            }
        }
        for inode in state.inodes.values_mut() {
            inode.cut_power(rng);
        }
    }

    /// Changes the bytes of a file on the disk itself, behind the storage's back.
    pub(crate) fn alter(&self, name: FileName, change: impl Fn(&mut Vec<u8>)) {
        let mut state = self.state();
        let number = state.names[&name];
        let inode = state.inodes.get_mut(&number).unwrap();
        inode.sync();
        change(&mut inode.bytes);
        inode.synced.clone_from(&inode.bytes);
    }

    /// Makes a random range of the index's keys unreadable.
    pub(crate) fn rot_index(&self, rng: &mut Rng) {
        let mut state = self.state();
        let mut keys = state.rows.keys().skip(rng.usize(..=state.rows.len())).cloned();
        let start = keys.next().unwrap_or_default();
        let end = keys.nth(rng.usize(..8)).unwrap_or(vec![u8::MAX]);
        state.rotten_rows = Some(start..end);
    }

    /// Ends any rot of the index that no read has found.
    pub(crate) fn end_index_rot(&self) {
        self.state().rotten_rows = None;
    }

    /// A file that holds these bytes, if any does.
    pub(crate) fn find(&self, wanted: &[u8]) -> Option<FileName> {
        let state = self.state();
        let holds = |number: &u64| {
            state.inodes[number].bytes.windows(wanted.len()).any(|bytes| bytes == wanted)
        };
        state.names.iter().find(|(_, number)| holds(number)).map(|(name, _)| *name)
    }
}

impl Files for SimFiles {
    fn create(&self, name: FileName) -> Result<Arc<dyn File>> {
        let mut state = self.state();
        state.count_write()?;
        state.sync_directory(name);
        state.last_inode += 1;
        let number = state.last_inode;
        if let Some(old) = state.names.insert(name, number) {
            state.inodes.remove(&old);
        }
        state.inodes.insert(number, Inode::default());
        Ok(Arc::new(SimFile { disk: self.clone(), number }))
    }

    fn open(&self, name: FileName) -> Result<Arc<dyn File>> {
        let missing = || StoreError::Damaged(format!("{name} (it is missing)"));
        let number = *self.state().names.get(&name).ok_or_else(missing)?;
        Ok(Arc::new(SimFile { disk: self.clone(), number }))
    }

    fn rename(&self, from: FileName, to: FileName) -> Result<()> {
        let mut state = self.state();
        state.count_write()?;
        state.sync_directory(to);
        let number = state.names.remove(&from).expect("a file that is renamed exists");
        if let Some(old) = state.names.insert(to, number) {
            state.inodes.remove(&old);
        }
        Ok(())
    }

    fn remove(&self, name: FileName) -> Result<()> {
        let mut state = self.state();
        state.count_write()?;
        if let Some(number) = state.names.remove(&name) {
            let inode = state.inodes.remove(&number).unwrap();
            state.removed.push((name, inode));
        }
        Ok(())
    }

    fn list(&self) -> Result<Vec<(FileName, FileSize)>> {
        let state = self.state();
        Ok(state.names.iter().map(|(name, number)| (*name, state.inodes[number].size())).collect())
    }

    fn space(&self) -> Result<DiskSpace> {
        let state = self.state();
        Ok(DiskSpace::new(state.free_bytes(), state.capacity.unwrap_or(u64::MAX)))
    }

    /// Nothing in the simulator reads evidence, so none is kept.
    fn keep_as_evidence(&self, _: &[FileName]) -> Result<()> {
        self.state().count_write()
    }

    fn check_directory(&self) -> Result<()> {
        Ok(())
    }

    fn check_in_place(&self, logs: RangeInclusive<u64>) -> Result<()> {
        let state = self.state();
        match logs.map(FileName::Log).find(|name| !state.names.contains_key(name)) {
            Some(name) => Err(StoreError::Removed(self.path(name))),
            None => Ok(()),
        }
    }

    fn path(&self, name: FileName) -> PathBuf {
        name.to_string().into()
    }
}

/// An open file. Once it has been removed, it reads as empty and must not be written.
struct SimFile {
    disk: SimFiles,
    number: u64,
}

impl SimFile {
    /// Counts a write, and applies it to the file.
    fn change(&self, change: impl FnOnce(&mut Inode)) -> Result<()> {
        let mut state = self.disk.state();
        state.count_write()?;
        change(state.inodes.get_mut(&self.number).expect("a removed file is not written"));
        Ok(())
    }
}

impl File for SimFile {
    fn read(&self, at: u64, length: u64) -> Result<Bytes> {
        let state = self.disk.state();
        let bytes = state.inodes.get(&self.number).map_or(&[][..], |inode| &inode.bytes);
        let rest = bytes.get(at as usize..).unwrap_or_default();
        Ok(Bytes::copy_from_slice(&rest[..rest.len().min(length as usize)]))
    }

    fn write(&self, at: u64, parts: &[&[u8]]) -> Result<()> {
        let bytes = parts.concat();
        let range = at as usize..at as usize + bytes.len();
        let pages = at / PAGE_BYTES..(range.end as u64).div_ceil(PAGE_BYTES);
        {
            let state = self.disk.state();
            let inode = &state.inodes[&self.number];
            let added = pages.end.saturating_sub(inode.size().length.div_ceil(PAGE_BYTES));
            let filled = inode.holes.range(pages.clone()).count() as u64;
            state.take_space((added + filled) * PAGE_BYTES)?;
        }
        self.change(|inode| {
            inode.dirty.push(inode.bytes.len().min(range.start)..range.end);
            inode.bytes.resize(inode.bytes.len().max(range.end), 0);
            inode.bytes[range].copy_from_slice(&bytes);
            inode.holes.retain(|page| !pages.contains(page));
        })
    }

    fn sync(&self) -> Result<()> {
        let state = self.disk.state();
        let name = state.names.iter().find(|(_, number)| **number == self.number);
        let has_been_synced = !state.inodes[&self.number].synced.is_empty();
        let is_skipped = match (state.sabotage, name.map(|(name, _)| name)) {
            (Some(Sabotage::AckBeforeSync | Sabotage::JournalUnsynced), Some(FileName::Log(_))) => {
                has_been_synced
            }
            (Some(Sabotage::SegmentUnsynced), Some(FileName::Segment(_))) => true,
            (Some(Sabotage::CheckpointUnsynced), Some(FileName::Checkpoint(_))) => true,
            _ => false,
        };
        drop(state);
        self.change(|inode| {
            if !is_skipped {
                inode.sync();
            }
        })
    }

    fn size(&self) -> Result<FileSize> {
        Ok(self.disk.state().inodes.get(&self.number).map(Inode::size).unwrap_or_default())
    }

    fn truncate(&self, length: u64) -> Result<()> {
        self.change(|inode| {
            inode.dirty.push(length as usize..inode.bytes.len().max(length as usize));
            inode.bytes.truncate(length as usize);
            inode.reserved = inode.reserved.min(length);
            inode.holes.retain(|page| page * PAGE_BYTES < length);
        })
    }

    fn allocate(&self, length: u64) -> Result<()> {
        let more = length.saturating_sub(self.size()?.allocated);
        self.disk.state().take_space(more)?;
        self.change(|inode| inode.reserved = length)
    }

    fn erase(&self, mut range: Range<u64>) -> Result<()> {
        let lacks_holes = self.disk.state().lacks_holes;
        match self.disk.sabotage() {
            Some(Sabotage::WipeTooMuch) => range.end = self.size()?.length.min(range.end + 1),
            Some(Sabotage::WipeNothing) => return Ok(()),
            _ => {}
        }
        self.change(|inode| {
            let bytes = range.start as usize..range.end as usize;
            inode.bytes[bytes.clone()].fill(0);
            inode.dirty.push(bytes);
            if !lacks_holes {
                inode.holes.extend(range.start.div_ceil(PAGE_BYTES)..range.end / PAGE_BYTES);
            }
        })
    }

    fn uncache(&self) {}
}

impl Index for SimFiles {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let state = self.state();
        state.check_rows(key)?;
        Ok(state.rows.get(key).cloned())
    }

    fn range(&self, keys: Range<&[u8]>) -> RowIter {
        let rows = self.state().rows.clone();
        let disk = self.clone();
        let mut from = Bound::Included(keys.start.to_vec());
        let end = keys.end.to_vec();
        Box::new(std::iter::from_fn(move || {
            let next = rows.range::<Vec<u8>, _>((from.as_ref(), Bound::Unbounded)).next();
            let (key, value) = next.filter(|(key, _)| **key < end)?;
            from = Bound::Excluded(key.clone());
            Some(disk.state().check_rows(key).map(|()| (key.clone(), value.clone())))
        }))
    }

    fn ingest(&self, parts: &[&RowChanges]) -> Result<()> {
        let changes = || parts.iter().copied().flatten();
        assert!(changes().is_sorted_by(|a, b| a.0 < b.0), "the index is given rising keys");
        let bytes = |key: &[u8], value: Option<&Bytes>| {
            value.map_or(0, |value| (key.len() + value.len()) as u64)
        };
        let state = &mut *self.state();
        state.take_space(changes().map(|(key, value)| bytes(key, value.as_ref())).sum())?;
        state.count_write()?;
        let rows = Arc::make_mut(&mut state.rows);
        for (key, value) in changes() {
            let old = match value {
                Some(value) => rows.insert(key.clone(), value.clone()),
                None if key[0] > 0 && state.sabotage == Some(Sabotage::ReplayFromTooLate) => None,
                None => rows.remove(key),
            };
            state.row_bytes =
                state.row_bytes + bytes(key, value.as_ref()) - bytes(key, old.as_ref());
        }
        // The power may also go once the change is on disk, before its caller hears so.
        state.count_write()
    }

    fn compact(&self, _: u64, _: Compaction) -> Result<bool> {
        Ok(false)
    }

    fn clear(&mut self) -> Result<()> {
        let mut state = self.state();
        state.count_write()?;
        state.rows = Arc::default();
        state.row_bytes = 0;
        state.rotten_rows = None;
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.state().row_bytes
    }
}
