//! The real disk: a directory with a fjall database and its front log for rows, and plain files for segments.

mod database;
mod directory;
mod evidence;
mod front;
mod guard;
mod high_water;
mod journal;
mod journal_files;
mod manifests;
mod parts;
mod permissions;
mod placement;
mod segments;
mod tidying;
mod transactions;
mod watch;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;

use self::evidence::Evidence;
pub use self::journal_files::JournalFiles;
pub(crate) use self::parts::PART_BYTES;
pub use self::parts::Parts;
use self::placement::Placement;
use self::segments::Segments;
use self::transactions::Transactions;
use crate::base::disk::{Disk, Files, RowChanges, SegmentId};
use crate::base::error::{Result, StoreError};
use crate::base::filesystem::sync;
use crate::base::loss::Loss;

/// What decides how a data directory that has lost something is opened. The default refuses every rollback.
#[derive(Debug, Clone, Copy, Default)]
pub struct Opening {
    /// It was made before. If it must be made anew, [`Loss::Missing`] goes on record.
    pub was_made: bool,
    /// It is opened to serve. Only then can a rollback go on record, as [`Loss::RolledBack`].
    pub serves: bool,
    /// There is a peer to repair a rollback from. Otherwise that takes the operator's consent.
    pub has_peers: bool,
}

/// A data directory.
pub struct LocalDisk {
    path: PathBuf,
    rows: Transactions,
    segments: Segments,
    /// The directory still has an older release's format. It keeps that until the first commit, so that the older
    /// release can open it again after a command that only reads.
    has_old_format: AtomicBool,
    placement: Placement,
    syncs: AtomicU64,
    ends_backups: AtomicBool,
    interruptions: AtomicU64,
}

impl LocalDisk {
    /// Opens the directory, and makes it first if it is missing or empty.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_as(path, Opening::default())
    }

    /// The same, for a server that may be able to repair a loss.
    pub fn open_as(path: &Path, opening: Opening) -> Result<Self> {
        let disk =
            Self::try_open(path, opening).map_err(|error| permissions::explain(path, error))?;
        permissions::make_private(path);
        Ok(disk)
    }

    fn try_open(path: &Path, opening: Opening) -> Result<Self> {
        directory::ensure_made(path, opening.was_made.then_some(Loss::Missing))?;
        let has_old_format = directory::check_format(path)?.into();
        let (rows, segments) =
            (Transactions::open(path, opening)?, Segments::new(path.join(segments::DIRECTORY)));
        Ok(Self {
            path: path.to_owned(),
            rows,
            segments,
            has_old_format,
            placement: Placement::of(path)?,
            syncs: 0.into(),
            ends_backups: false.into(),
            interruptions: 0.into(),
        })
    }

    /// Makes older releases refuse the directory. Every commit does this first.
    pub fn raise_format(&self) -> Result<()> {
        if self.has_old_format.load(Ordering::Acquire) {
            self.placement.check_root()?;
            directory::raise_format(&self.path)?;
            self.has_old_format.store(false, Ordering::Release);
        }
        Ok(())
    }

    /// The directories within a data directory that hold what was set aside after a rollback, oldest first.
    pub fn evidence(path: &Path) -> Result<Vec<PathBuf>> {
        Evidence::list(path)
    }

    /// Whether [`LocalDisk::end_backups`] has been called.
    pub fn has_ended_backups(&self) -> bool {
        self.ends_backups.load(Ordering::Relaxed)
    }

    /// Makes every backup fail at its next step, so that none keeps the directory open.
    pub fn end_backups(&self) {
        self.ends_backups.store(true, Ordering::Relaxed);
    }

    /// The same for the backups that are under way, and for no later one.
    pub fn interrupt_backups(&self) {
        self.interruptions.fetch_add(1, Ordering::SeqCst);
    }

    /// Whether [`Loss::RolledBack`] is on record, and the protocol has not taken it up.
    fn is_rolled_back(&self) -> Result<bool> {
        Loss::RolledBack
            .as_rows()
            .iter()
            .try_fold(true, |is, (key, value)| Ok(is && self.get(key)? == *value))
    }

    /// The bytes that any user may still write where a data directory is, or would be made.
    pub fn free_bytes(path: &Path) -> Result<u64> {
        let space = rustix::fs::statvfs(
            path.ancestors().find(|path| path.exists()).unwrap_or(Path::new(".")),
        );
        let space = space.map_err(|error| StoreError::io("measure free space", error))?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// Puts the rows in order for a quick start. It takes no commit after this, even if this fails.
    pub fn close(&self) -> Result<()> {
        self.check_in_place()?;
        self.placement.forget_journal_length();
        self.rows.close()
    }

    /// Fails if a file that commits write to was overwritten or emptied in place.
    fn check_contents(&self) -> Result<()> {
        self.rows.check_contents()?;
        self.placement.check_journal_length()
    }

    /// Takes a step towards giving back the space of deleted rows. To be called every second or so,
    /// away from the writer's thread.
    pub fn tidy(&self) -> Result<()> {
        self.placement.check_root()?;
        self.rows.database.tidy()
    }
}

fn missing(path: &Path) -> StoreError {
    StoreError::damaged(format_args!("{} (it is missing)", path.display()))
}

/// After a failed sync, Linux keeps the pages in its cache and calls them clean. So what was never
/// seen to be synced counts only if it can be read from the disk itself.
fn forget_cached(file: &File) -> io::Result<()> {
    file.sync_all().and_then(|()| drop_clean_pages(file))
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn drop_clean_pages(file: &File) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(())
}

impl Disk for LocalDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.rows.get(key)
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        self.rows.scan(keys, limit)
    }

    fn commit(&self, changes: &RowChanges) -> Result<()> {
        // Before the write too, which would cover up the signs and spoil the files that were put there.
        self.check_contents()?;
        self.raise_format()?;
        self.syncs.fetch_add(1, Ordering::Relaxed);
        let committed = self.rows.commit(changes);
        // After the sync, so that a removal at any earlier moment is seen. It also explains a write that has failed.
        self.check_in_place().and(committed)
    }

    fn check_in_place(&self) -> Result<()> {
        self.placement.check(&self.rows.database)?;
        self.check_contents()
    }

    fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}

impl Files for LocalDisk {
    fn append(&self, segment: SegmentId, at: u64, bytes: &[u8]) -> Result<()> {
        self.placement.check_root()?;
        self.segments.append(segment, at, bytes)
    }

    fn sync(&self, segment: SegmentId) -> Result<()> {
        self.syncs.fetch_add(self.segments.sync(segment)?, Ordering::Relaxed);
        Ok(())
    }

    fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        self.segments
            .read(segment, start, length)
            .or_else(|error| self.placement.check_root().and(Err(error)))
    }

    fn cut(&self, segment: SegmentId, length: u64) -> Result<()> {
        self.placement.check_root()?;
        // The rows that referred to these bytes may be among the lost, and this their only copy.
        if self.is_rolled_back()? {
            Evidence::newest(&self.path)?.keep(&self.segments.path(segment))?;
        }
        self.segments.cut(segment, length)
    }

    fn segments(&self) -> Result<Vec<(SegmentId, u64)>> {
        self.segments.list()
    }
}
