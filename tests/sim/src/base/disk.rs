//! One machine's disk: the real storage, with its log, recovery and cleaning, on simulated files.
//!
//! The storage is opened again after every crash, so there is always one to look at, and it shows
//! only what is synced. Its files are tiny, so that a short scenario flushes and cleans many times.
//! A test can damage one payload exactly, whichever file holds it, and plant a [`Sabotage`]. Clones
//! of a [`SimDisk`] are the same disk.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use fastrand::Rng;
use tidepost_queues::{
    Address, Disk, DiskSpace, FileName, Files, Parts, Result, Rollback, Sizes, Storage, StoreError,
    Transaction,
};

use super::contents::Contents;
use super::files::SimFiles;
use super::sabotage::Sabotage;

// The first bytes of the keys of the tables that a sabotage alters. See `docs/disk-format.md`.
const META: u8 = 0x01;
const LANES: u8 = 0x05;
const HOST_FIFO: u8 = 0x0e;
const USED_KEYS: u8 = 0x61;

/// The sizes of every simulated storage.
pub(crate) const SIZES: Sizes = Sizes { file_bytes: 64 << 10, reserve_bytes: 256 << 10 };

/// What a storage is opened on.
pub(crate) fn parts(files: &SimFiles, is_member: bool, random: u64) -> Parts {
    let index = Box::new(files.clone());
    Parts { files: Arc::new(files.clone()), index, sizes: SIZES, is_member, random }
}

/// All of a disk but its files.
#[derive(Clone)]
struct State {
    storage: Arc<Storage>,
    /// Whether the directory has the mark of a cluster's member.
    is_member: bool,
    /// The addresses of the payload bytes that read with a flipped bit.
    damaged: BTreeSet<Address>,
    /// The source of the disk's own randomness, so that it takes none of a scenario's.
    rng: Rng,
    /// The rows that the server has read. Reads by the checker do not count.
    rows_read: u64,
}

/// One view of a disk.
#[derive(Clone)]
pub(crate) struct SimDisk {
    files: SimFiles,
    state: Arc<Mutex<State>>,
    /// Whether this is the checker's view.
    is_checkers: bool,
}

impl Default for SimDisk {
    /// An empty disk.
    fn default() -> Self {
        let files = SimFiles::default();
        let mut rng = Rng::with_seed(1);
        let storage = Arc::new(Storage::create(parts(&files, false, rng.u64(..))).unwrap());
        let state =
            State { storage, is_member: false, damaged: BTreeSet::new(), rng, rows_read: 0 };
        Self { files, state: Arc::new(state.into()), is_checkers: false }
    }
}

impl SimDisk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn files(&self) -> &SimFiles {
        &self.files
    }

    /// The storage as it was last opened.
    pub(crate) fn storage(&self) -> Arc<Storage> {
        self.state().storage.clone()
    }

    /// Seeds the disk's own randomness.
    pub(crate) fn seed(&self, seed: u64) {
        self.state().rng = Rng::with_seed(seed);
    }

    /// Gives `choose` the disk's own randomness.
    pub(crate) fn random<T>(&self, choose: impl FnOnce(&mut Rng) -> T) -> T {
        choose(&mut self.state().rng)
    }

    /// Opens the storage again, as a new process does. Only a planted fault may have cost it an
    /// acknowledged record, and a cluster's member copes with that by itself.
    pub(crate) fn reopen(&self) {
        let mut state = self.state();
        let is_excused = state.is_member || self.files.sabotage().is_some();
        let permit = |rollback: &Rollback| {
            assert!(is_excused, "promise 1 is broken: a start finds {rollback:?}");
            Ok(())
        };
        let writes_left = self.files.writes_left();
        self.files.fail_after_writes(None);
        let parts = parts(&self.files, state.is_member, state.rng.u64(..));
        let opened = Storage::open(parts, &permit);
        state.storage = Arc::new(opened.unwrap_or_else(|error| {
            panic!("promise 4 is broken: the storage does not open: {error}")
        }));
        self.files.fail_after_writes(writes_left);
    }

    /// Sets or removes the mark of a cluster's member. It counts from the next opening.
    pub(crate) fn set_member(&self, is_member: bool) {
        self.state().is_member = is_member;
    }

    /// The checker's view, which must not be written. A storage shows only what is synced, and each
    /// crash checks that. Where a planted bug skips the syncs, the view is of what a power cut leaves.
    pub(crate) fn synced(&self) -> Self {
        if self.files.sabotage() != Some(Sabotage::AckBeforeSync) {
            return Self { is_checkers: true, ..self.clone() };
        }
        let copy = self.copy();
        copy.files.cut_power(&mut Rng::with_seed(self.files.used_bytes()));
        copy.reopen();
        Self { is_checkers: true, ..copy }
    }

    /// An independent disk with the same contents and faults.
    pub(crate) fn copy(&self) -> Self {
        let mut state = self.state();
        let copied = State { rng: state.rng.fork(), ..state.clone() };
        drop(state);
        let copy =
            Self { files: self.files.copy(), state: Arc::new(copied.into()), is_checkers: false };
        copy.reopen();
        copy
    }

    /// The rows and the live payloads.
    pub(crate) fn contents(&self) -> Contents {
        // Reading may rebuild the index, which must not use up the writes that a test has allowed.
        let writes_left = self.files.writes_left();
        self.files.fail_after_writes(None);
        let contents = Contents::of(&self.storage());
        self.files.fail_after_writes(writes_left);
        contents.unwrap_or_else(|error| panic!("promise 4 is broken: the storage fails: {error}"))
    }

    pub(crate) fn has_sabotage(&self, sabotage: Sabotage) -> bool {
        self.files.sabotage() == Some(sabotage)
    }

    /// Adds the used idempotency keys of another disk, for [`Sabotage::UsedKeysOutliveLoss`].
    pub(crate) fn copy_used_keys_from(&self, other: &Self) {
        let rows = other.contents().rows.into_iter().filter(|(key, _)| key[0] == USED_KEYS);
        let rows = rows.map(|(key, value)| (key, Some(value))).collect();
        self.commit(&Transaction::of_rows(rows)).unwrap();
    }

    /// The size and the free bytes, as a server measures them. An unlimited disk reports nearly the
    /// largest number.
    pub(crate) fn space(&self) -> DiskSpace {
        self.storage().space().unwrap()
    }

    pub(crate) fn rows_read(&self) -> u64 {
        self.state().rows_read
    }

    /// Flips a bit in the first live payload that holds `text`.
    pub(crate) fn damage(&self, text: &[u8]) {
        let found = self.contents().joined_payloads().into_iter().find_map(|(start, bytes)| {
            let bytes = self.with_damage(start, bytes.into());
            Some(start.plus(bytes.windows(text.len()).position(|bytes| bytes == text)? as u64))
        });
        let address = found.expect("a payload holds the text");
        let damaged = &mut self.state().damaged;
        if !damaged.insert(address) {
            damaged.remove(&address);
        }
    }

    /// Flips a bit of the payload that lies in `range`.
    pub(crate) fn damage_within(&self, range: Range<Address>) {
        let length = range.end.offset - range.start.offset;
        let address = range.start.plus(self.random(|rng| rng.u64(..length)));
        self.state().damaged.insert(address);
    }

    /// Flips a bit in every copy of `text` in the files, as a disk does while it is switched off.
    /// Returns whether there was one.
    pub(crate) fn rot(&self, text: &[u8]) -> bool {
        // A start would take a bad record among those that it replays for a lost end of the log.
        self.storage().flush().unwrap();
        let is_found = self.files.find(text).is_some();
        while let Some(name) = self.files.find(text) {
            self.files.alter(name, |bytes| {
                let at = bytes.windows(text.len()).position(|each| each == text).unwrap();
                bytes[at] ^= 1;
            });
        }
        self.reopen();
        is_found
    }

    /// Whether the storage has applied a payload that holds `text`, and reads that as it is.
    pub(crate) fn has_payload_with(&self, text: &[u8]) -> bool {
        let holds = |bytes: &[u8]| bytes.windows(text.len()).any(|each| each == text);
        self.contents().joined_payloads().iter().any(|(_, bytes)| holds(bytes))
    }

    /// Whether a test has damaged a payload.
    pub(crate) fn is_damaged(&self) -> bool {
        !self.state().damaged.is_empty()
    }

    fn with_damage(&self, start: Address, bytes: Bytes) -> Bytes {
        let state = self.state();
        let mut damaged = state.damaged.range(start.range(bytes.len() as u64)).peekable();
        if damaged.peek().is_none() {
            return bytes;
        }
        let mut bytes = bytes.to_vec();
        for address in damaged {
            bytes[(address.offset - start.offset) as usize] ^= 1;
        }
        bytes.into()
    }

    /// Garbles the end of the log's last record, and loses the high-water mark. A start then takes
    /// the record for a torn write.
    pub(crate) fn damage_the_end(&self) {
        let logs = self.files.list().unwrap().into_iter().rev().map(|(name, _)| name);
        let mut logs = logs.filter(|name| matches!(name, FileName::Log(_)));
        let is_written = |name: &FileName| {
            self.files.open(*name).unwrap().read(0, 4).unwrap().iter().any(|byte| *byte != 0)
        };
        self.files.alter(logs.find(is_written).unwrap(), |bytes| {
            let last = bytes.iter().rposition(|byte| *byte != 0).unwrap();
            bytes[last] ^= 0xff;
        });
        self.files.alter(FileName::HighWater, Vec::clear);
        self.reopen();
    }
}

impl Disk for SimDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.state().rows_read += u64::from(!self.is_checkers);
        if key[0] == LANES && self.has_sabotage(Sabotage::NoDuplicateCheck) {
            return Ok(None);
        }
        self.storage().get(key)
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let rows = self.storage().scan(keys, limit)?;
        self.state().rows_read += if self.is_checkers { 0 } else { rows.len() as u64 };
        Ok(rows)
    }

    fn read(&self, start: Address, length: u64) -> Result<Bytes> {
        Ok(self.with_damage(start, self.storage().read(start, length)?))
    }

    fn describe(&self, start: Address) -> String {
        self.storage().describe(start)
    }

    fn commit(&self, transaction: &Transaction) -> Result<()> {
        if self.is_checkers {
            return Err(StoreError::io("write", "the checker only reads"));
        }
        if !self.has_sabotage(Sabotage::DequeueApart) {
            return self.storage().commit(transaction);
        }
        // The other changes are synced first, so a crash can fall before the dequeue.
        let mut rest = transaction.clone();
        let dequeue =
            rest.rows.extract_if(.., |key, _| [META, HOST_FIFO].contains(&key[0])).collect();
        self.storage().commit(&rest)?;
        self.storage().commit(&Transaction::of_rows(dequeue))
    }

    fn apply_entries(&self, through: u64) -> Result<()> {
        self.storage().apply_entries(through)
    }

    fn set_least_free(&self, bytes: u64) {
        self.storage().set_least_free(bytes);
    }

    fn check_in_place(&self) -> Result<()> {
        self.storage().check_in_place()
    }

    fn syncs(&self) -> u64 {
        self.storage().syncs()
    }
}
