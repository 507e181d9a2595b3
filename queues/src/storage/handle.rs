//! [`Storage`], the one object through which everything else uses this folder.
//!
//! It owns the two long-held locks: the appender's, through a write and its sync, and that of the
//! background work, through one step. Whoever needs both takes the background's first. A reader
//! takes neither, unless it finds the index damaged: the index is then rebuilt, and the read made
//! again, so no caller sees that damage.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;

use super::account::{Account, account};
use super::appender::{Appended, Appender, entry, mark_high_water};
use super::catalog::Edit;
use super::check::{CheckCursor, check_some};
use super::maintenance::{Effort, Maintenance, is_flush_due};
use super::open::{self, Opened, Parts};
use super::pieces::Piece;
use super::replay::Rollback;
use super::shared::{Shared, lock};
use super::view::{ReadError, Recent};
use crate::base::address::{Address, Purpose};
use crate::base::disk::{Disk, Suspect};
use crate::base::error::{Result, StoreError};
use crate::base::files::FileName;
use crate::base::index::{Compaction, Index};
use crate::base::space::DiskSpace;
use crate::base::transaction::{Transaction, check_keys};
use crate::log::cursor::LogState;
use crate::log::entry::Changes;

/// A write waits for a flush once this many times as much has gathered as makes one due.
const BACKLOG: u64 = 4;

/// The most payloads that are remembered as unreadable. A scrub finds any others.
const SUSPECTS: usize = 64;

/// What a storage has done and found since it was opened.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StorageReport {
    /// The number of times that damage was found and mended.
    pub mended: u64,
    /// The last such damage, in words for an operator.
    pub last_mended: Option<String>,
    /// The file and the size of the unacknowledged write that a crash had left half done.
    pub torn: Option<(FileName, u64)>,
    /// Why the last step of the background work failed, if it did.
    pub failure: Option<String>,
    /// The bytes of payload that cleaning has written again.
    pub moved_bytes: u64,
    /// Whether records that were deleted have yet to be wiped from some file.
    pub is_erasing: bool,
    /// The disk space that the storage took at the last call of [`Storage::account`].
    pub account: Account,
}

/// Payload bytes that lie in a segment file which something else has written.
pub(crate) struct Adopted {
    pub(crate) start: Address,
    pub(crate) length: u64,
    pub(crate) purpose: Purpose,
    pub(crate) segment: u64,
    /// The offset of the first byte in the segment's file.
    pub(crate) position: u64,
}

/// The rows and payloads of one data directory.
pub struct Storage {
    pub(super) shared: Shared,
    pub(super) appender: Mutex<Appender>,
    pub(super) maintenance: Mutex<Maintenance>,
    report: Mutex<StorageReport>,
    /// The payloads that readers could not read, since they were last taken.
    suspects: Mutex<Vec<Suspect>>,
    /// Tells whoever runs [`Storage::maintain`] that a step is due.
    wake: OnceLock<Box<dyn Fn() + Send + Sync>>,
    syncs: AtomicU64,
    /// The size of the records that have been written since the opening.
    written_bytes: AtomicU64,
    /// The part of `written_bytes` from which cleaning has freed all that it can.
    cleaned_bytes: AtomicU64,
    /// The time of the last step of background work, in milliseconds.
    last_step_ms: AtomicU64,
    /// A copy of [`Maintenance::wanted_through`], which can be read during a step.
    pub(super) wanted_through: AtomicU64,
    /// The bytes that were free for new data at the last step, beyond those that must stay free.
    pub(super) spare_bytes: AtomicU64,
    /// The number of times that the index has been rebuilt since the opening.
    rebuilds: AtomicU64,
    /// Whether the storage is about to be closed, so that no snapshot or step may keep it open.
    is_ending: AtomicBool,
}

impl Storage {
    /// Writes an empty storage and opens it. The caller must make sure that a crash before this
    /// returns leads to its being called again, on a directory with no files of the storage.
    pub fn create(mut parts: Parts) -> Result<Self> {
        open::create(&mut parts)?;
        Self::open(parts, &|_| Err(StoreError::damaged("the new log")))
    }

    /// Opens a storage, and mends what it can. If acknowledged records are missing from its log,
    /// it goes on only if `permit` agrees.
    pub fn open(parts: Parts, permit: &dyn Fn(&Rollback) -> Result<()>) -> Result<Self> {
        let Opened { shared, appender, saver, mut mended, torn } = open::open(parts, permit)?;
        let report = StorageReport {
            mended: mended.len() as u64,
            last_mended: mended.pop(),
            torn,
            ..StorageReport::default()
        };
        Ok(Self {
            maintenance: Maintenance::new(&shared, saver).into(),
            shared,
            appender: appender.into(),
            report: report.into(),
            suspects: Mutex::default(),
            wake: OnceLock::new(),
            syncs: 0.into(),
            written_bytes: 0.into(),
            cleaned_bytes: 0.into(),
            last_step_ms: 0.into(),
            wanted_through: 0.into(),
            spare_bytes: u64::MAX.into(),
            rebuilds: 0.into(),
            is_ending: false.into(),
        })
    }

    /// Has `wake` called whenever a write makes a step of background work due. Only the first call
    /// counts.
    pub fn wake_with(&self, wake: impl Fn() + Send + Sync + 'static) {
        let _ = self.wake.set(Box::new(wake));
    }

    fn wake(&self) {
        if let Some(wake) = self.wake.get() {
            wake();
        }
    }

    /// Takes one step of background work, and returns whether there was any. It should be called
    /// until there is none, and then a few times a second. `now` is on a monotonic clock.
    pub fn maintain(&self, now: Duration) -> Result<bool> {
        self.last_step_ms.store(now.as_millis() as u64, Ordering::Relaxed);
        self.step(Effort::Routine)
    }

    /// The error of a write to the log that has failed, which may have been one of the background
    /// work's. Nothing more can then be written until the storage has been opened again.
    pub fn failed_write(&self) -> Option<StoreError> {
        let appender = lock(&self.appender);
        appender.failure().filter(|error| matches!(error, StoreError::Io { .. })).cloned()
    }

    /// Whether a later step may find work although nothing more is written.
    pub fn has_timed_work(&self) -> bool {
        lock(&self.maintenance).is_waiting(&self.shared)
            || self.space().is_ok_and(|space| space.is_cleaning)
    }

    /// Takes steps of background work until this effort finds none, or for at most as long as it
    /// could take to clean every file twice.
    ///
    /// Other writers may make garbage as fast as it is reclaimed. Reclaiming then ends with the
    /// erasure that is under way, which covers all that had been released before this call.
    pub fn settle(&self, effort: Effort) -> Result<()> {
        let most_steps = 8 * self.shared.catalog().files().len() + 256;
        let written_bytes = || self.written_bytes.load(Ordering::Relaxed);
        let busy_from = written_bytes() + self.shared.sizes.worth_tidying();
        for _ in 0..most_steps {
            if !self.step(effort)? {
                break;
            }
            if effort == Effort::Reclaim && written_bytes() >= busy_from {
                return self.finish_erasure(most_steps);
            }
        }
        Ok(())
    }

    /// Takes routine steps until the erasure that is under way has ended, or cannot go on.
    fn finish_erasure(&self, most_steps: usize) -> Result<()> {
        let erasure = || lock(&self.maintenance).erasing;
        let Some(awaited) = erasure() else { return Ok(()) };
        for _ in 0..most_steps {
            if erasure() != Some(awaited) || !self.step(Effort::Routine)? {
                break;
            }
        }
        Ok(())
    }

    fn step(&self, effort: Effort) -> Result<bool> {
        if self.has_ended() {
            return Err(StoreError::Closed);
        }
        let stepped = self.with_maintenance(|maintenance| {
            let now = Duration::from_millis(self.last_step_ms.load(Ordering::Relaxed));
            let written_bytes = self.written_bytes.load(Ordering::Relaxed);
            let stepped =
                maintenance.step(&self.shared, &self.appender, now, written_bytes, effort);
            self.wanted_through.store(maintenance.wanted_through(), Ordering::Relaxed);
            // Nobody should wait for cleaning that fails.
            let cleaned = if stepped.is_ok() { maintenance.cleaned_bytes } else { written_bytes };
            self.cleaned_bytes.store(cleaned, Ordering::SeqCst);
            if let Ok(spare_bytes) = self.shared.spare_bytes() {
                self.spare_bytes.store(spare_bytes, Ordering::Relaxed);
            }
            let mut report = lock(&self.report);
            report.moved_bytes = maintenance.cleaner.moved_bytes();
            report.is_erasing = maintenance.saver.erase_through.is_some();
            stepped
        });
        lock(&self.report).failure = stepped.as_ref().err().map(StoreError::to_string);
        stepped
    }

    /// Runs `work` with the background's lock. If it finds the index damaged, that is rebuilt, and
    /// it is run again.
    pub(super) fn with_maintenance<T>(
        &self,
        mut work: impl FnMut(&mut Maintenance) -> Result<T>,
    ) -> Result<T> {
        let mut maintenance = lock(&self.maintenance);
        match work(&mut maintenance) {
            Err(StoreError::Damaged(cause)) => {
                self.rebuild_index(&mut maintenance, &cause)?;
                work(&mut maintenance)
            }
            result => result,
        }
    }

    /// Runs a read of the index. If that finds damage, the index is rebuilt, and it is run again.
    fn mending<T>(&self, read: impl Fn() -> Result<T>) -> Result<T> {
        let rebuilds = self.rebuilds.load(Ordering::SeqCst);
        match read() {
            Err(StoreError::Damaged(cause)) => {
                let mut maintenance = lock(&self.maintenance);
                if self.rebuilds.load(Ordering::SeqCst) == rebuilds {
                    self.rebuild_index(&mut maintenance, &cause)?;
                }
                drop(maintenance);
                read()
            }
            result => result,
        }
    }

    fn rebuild_index(&self, maintenance: &mut Maintenance, cause: &str) -> Result<()> {
        self.shared.check_in_place()?;
        self.shared.interrupt_snapshots();
        maintenance.saver.rebuild_index(&self.shared, cause)?;
        self.rebuilds.fetch_add(1, Ordering::SeqCst);
        self.note_mended(format!(
            "{cause} was damaged, and the index was rebuilt from the checkpoint"
        ));
        Ok(())
    }

    fn note_mended(&self, what: String) {
        let mut report = lock(&self.report);
        report.mended += 1;
        report.last_mended = Some(what);
    }

    /// Takes one step in reading the index and the checkpoint, and mends either from the other.
    /// Returns about how many bytes it read.
    pub fn check_some(&self, cursor: &mut CheckCursor) -> Result<u64> {
        let checked = self.with_maintenance(|maintenance| {
            check_some(&self.shared, &mut maintenance.saver, cursor)
        })?;
        if checked.is_checkpoint_damaged {
            self.note_mended("checkpoint/ was damaged, and is made again from the index".into());
            self.wake();
        }
        Ok(checked.bytes)
    }

    /// Takes the payloads that readers could not read.
    pub(crate) fn take_suspects(&self) -> Vec<Suspect> {
        std::mem::take(&mut lock(&self.suspects))
    }

    /// Whether the storage has a place for every byte in `range`. It may still have one for bytes
    /// that were released since the last flush.
    pub(crate) fn holds(&self, range: Range<Address>) -> Result<bool> {
        let mut from = range.start;
        while from < range.end {
            match self.mending(|| self.shared.view.piece_from(from))? {
                Some(piece) => from = from.plus(piece.length),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Gives the live bytes from `start` a new place that holds `sound`. The log is not written, so
    /// this changes nothing that another member of a cluster would have to follow.
    pub(crate) fn replace_payload(&self, start: Address, sound: &[u8]) -> Result<()> {
        let place = self.describe(start);
        self.with_maintenance(|maintenance| {
            // After this no start replays the entry that put the bytes in their old place.
            maintenance.saver.flush(&self.shared)?;
            maintenance.cleaner.rewrite(&self.shared, &mut maintenance.saver, start, sound)
        })?;
        self.note_mended(format!("{place} was damaged, and was mended from another member"));
        Ok(())
    }

    /// Makes the writer wait until there is memory and disk space for more entries.
    pub(super) fn make_room(&self) -> Result<()> {
        let shared = &self.shared;
        // On a disk so full that the reserve is in use, each write first frees what it can.
        // If that fails, the write may still succeed.
        if shared.reserve.is_in_use() {
            let _ = self.settle(Effort::Reclaim);
        }
        if is_flush_due(shared.view.recent().unflushed.totals, shared.sizes, BACKLOG) {
            self.with_maintenance(|maintenance| {
                if is_flush_due(shared.view.recent().unflushed.totals, shared.sizes, 1) {
                    maintenance.saver.flush(shared)?;
                    shared.view.index().compact(shared.files.free_bytes()?, Compaction::Routine)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Syncs the records that `make` gives for the log's present state.
    pub(super) fn append<'a>(
        &self,
        make: impl FnOnce(LogState) -> Result<Vec<Appended<'a>>>,
    ) -> Result<()> {
        let mut appender = lock(&self.appender);
        let before = appender.end(&self.shared)?;
        let had_enough_zeros = appender.usage().wanted_zeros().is_none();
        let records = make(before.state)?;
        let bytes = records.iter().map(|(record, _)| record.bytes()).sum();
        appender.append(&self.shared, records)?;
        self.syncs.fetch_add(1, Ordering::Relaxed);
        self.written_bytes.fetch_add(bytes, Ordering::Relaxed);
        let wants_zeros = had_enough_zeros && appender.usage().wanted_zeros().is_some();
        if wants_zeros || appender.end(&self.shared)?.file != before.file {
            self.wake();
        }
        self.wake_if_flush_is_due();
        Ok(())
    }

    fn wake_if_flush_is_due(&self) {
        let recent = self.shared.view.recent();
        if recent.flushing.is_none() && is_flush_due(recent.unflushed.totals, self.shared.sizes, 1)
        {
            self.wake();
        }
    }

    /// Applies a member's entries through this number, and returns their size.
    pub(super) fn apply_through(&self, number: u64) -> Result<u64> {
        self.make_room()?;
        let bytes = {
            let Recent { entries, unflushed, .. } = &mut *self.shared.view.recent_mut();
            entries.apply_through(number, unflushed)
        };
        mark_high_water(&self.shared)?;
        self.wake_if_flush_is_due();
        Ok(bytes)
    }

    /// Makes bytes that already lie in segment files live, which must not be cleaned before this.
    /// All else in those files is garbage, and may hold records.
    pub(crate) fn adopt(&self, payloads: &[Adopted]) -> Result<()> {
        self.with_maintenance(|maintenance| {
            maintenance.saver.finish(&self.shared)?;
            let catalog = self.shared.catalog();
            let mut edit = Edit::new(&catalog);
            for &Adopted { start, length, purpose, segment, position } in payloads {
                let file = FileName::Segment(segment);
                edit.add(start, &Piece { length, purpose, file, position, block: None });
                edit.file(file).has_dead_records = true;
            }
            let edited = edit.finish();
            drop(catalog);
            maintenance.saver.save_edit(&self.shared, edited)
        })
    }

    /// The numbers of the segment files that have bytes beyond their last live payload.
    pub(crate) fn segments_with_unused_ends(&self) -> Vec<u64> {
        let catalog = self.shared.catalog();
        let unused = catalog.files().iter().filter(|(_, file)| file.size.length > file.row.length);
        let number =
            |name: &FileName| if let FileName::Segment(n) = name { Some(*n) } else { None };
        unused.filter_map(|(name, _)| number(name)).collect()
    }

    /// Gives the index all that has been applied, so that the next opening has nothing to replay.
    pub fn flush(&self) -> Result<()> {
        lock(&self.appender).end(&self.shared)?;
        self.shared.check_in_place()?;
        self.with_maintenance(|maintenance| maintenance.saver.flush(&self.shared))?;
        Ok(())
    }

    /// Finishes any erasure and flushes, if anything has been written. Every later write fails.
    pub fn close(&self) -> Result<()> {
        self.is_ending.store(false, Ordering::SeqCst);
        self.shared.interrupt_snapshots();
        let is_writing = lock(&self.appender).is_writing();
        let closed = if is_writing {
            self.settle(Effort::Erase).and_then(|()| self.flush())
        } else {
            Ok(())
        };
        self.end();
        let _maintenance = lock(&self.maintenance);
        lock(&self.appender).fail(StoreError::Closed);
        closed
    }

    /// Makes every snapshot and every step of background work fail from now on, so that none keeps
    /// the directory open.
    pub fn end(&self) {
        self.is_ending.store(true, Ordering::SeqCst);
        self.shared.interrupt_snapshots();
    }

    /// Whether [`Storage::end`] has been called.
    pub fn has_ended(&self) -> bool {
        self.is_ending.load(Ordering::SeqCst)
    }

    /// The size of the disk, and the bytes that are free for new data.
    pub fn space(&self) -> Result<DiskSpace> {
        // This is read before the measurement, which then shows all that the cleaning has freed.
        let cleaned_bytes = self.cleaned_bytes.load(Ordering::SeqCst);
        let is_behind = self.written_bytes.load(Ordering::Relaxed)
            >= cleaned_bytes + self.shared.sizes.worth_tidying();
        let space = self.shared.space()?;
        Ok(DiskSpace { is_cleaning: is_behind && self.shared.is_short_with(space.free), ..space })
    }

    /// Whether so little is free that cleaning takes all garbage, and compresses all that it can.
    pub fn is_short_of_space(&self) -> Result<bool> {
        self.shared.is_short_of_space()
    }

    /// Whether there is room, with the log's part of the reserve file, for a small transaction.
    pub fn can_write(&self) -> Result<bool> {
        Ok(self.shared.room_for_the_log()? >= self.shared.sizes.reserve_bytes / 4)
    }

    /// Measures the disk space that the storage takes, and keeps the result for the report.
    pub fn account(&self) -> Result<Account> {
        let account = account(&self.shared)?;
        lock(&self.report).account = account;
        Ok(account)
    }

    pub fn report(&self) -> StorageReport {
        let mut report = lock(&self.report).clone();
        report.is_erasing |= self.shared.view.recent().unflushed.erases;
        report
    }
}

impl Disk for Storage {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.mending(|| self.shared.view.get(key))
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        self.mending(|| self.shared.view.scan(keys.clone(), limit))
    }

    fn read(&self, start: Address, length: u64) -> Result<Bytes> {
        let read = self.mending(|| match self.shared.view.read(start, length) {
            Err(ReadError::Index(error)) => Err(error),
            Err(ReadError::Payload(error)) => Ok(Err(error)),
            Ok(bytes) => Ok(Ok(bytes)),
        })?;
        // A file is not damaged if it is missing because the whole directory has gone.
        read.or_else(|error| self.shared.files.check_directory().and(Err(error)))
    }

    fn describe(&self, start: Address) -> String {
        match self.shared.view.piece_from(start) {
            Ok(Some(piece)) => format!("{} at byte {}", piece.file, piece.position),
            _ => "a payload".into(),
        }
    }

    fn commit(&self, transaction: &Transaction) -> Result<()> {
        // This comes before the log, from which such a key would come back at every start.
        check_keys(&transaction.rows)?;
        self.make_room()?;
        let changes = Changes::of(transaction);
        let head = changes.to_head(0);
        let payloads = transaction.payloads.values().map(|payload| &payload.bytes[..]).collect();
        self.append(|state| {
            if state.replicates() {
                return Err(StoreError::io("write", "only its cluster may change a member's data"));
            }
            Ok(vec![entry(&head, payloads, changes)])
        })
    }

    fn apply_entries(&self, through: u64) -> Result<()> {
        self.apply_through(through)?;
        Ok(())
    }

    fn suspect(&self, payload: Suspect) {
        let mut suspects = lock(&self.suspects);
        if suspects.len() < SUSPECTS && !suspects.contains(&payload) {
            suspects.push(payload);
        }
    }

    fn set_least_free(&self, bytes: u64) {
        self.shared.least_free.store(bytes, Ordering::Relaxed);
    }

    fn check_in_place(&self) -> Result<()> {
        self.shared.check_in_place()?;
        lock(&self.appender).check_contents(&self.shared)
    }

    fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}
