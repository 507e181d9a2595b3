//! A server's data directory: the storage on real files, with all that surrounds its opening.
//!
//! - `directory` makes the directory, and reads and raises its format.
//! - `opening` decides whether a start goes on after a loss.
//! - `member_mark` says whether the directory is that of a cluster's member.
//! - `permissions` keeps other users out, and explains a refusal.
//!
//! An opening takes the directory's lock before it reads anything but the format, and migrates a
//! directory of format 1.

mod directory;
pub mod member_mark;
mod opening;
mod permissions;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

pub use self::opening::Opening;
use crate::base::address::Address;
use crate::base::disk::{Disk, Suspect};
use crate::base::error::Result;
use crate::base::loss::Loss;
use crate::base::transaction::Transaction;
use crate::migrate;
use crate::storage::{Parts, Rollback, Sizes, Storage};
use crate::system::evidence::Evidence;
use crate::system::files::{LocalFiles, disk_space};
use crate::system::index::FjallIndex;
use crate::system::lock::DirectoryLock;

/// An open data directory.
pub struct LocalDisk {
    storage: Arc<Storage>,
    /// The last field, so that the lock is lifted after the storage has closed.
    _lock: DirectoryLock,
}

impl LocalDisk {
    /// Opens the directory, and makes it first if it is missing or empty.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_as(path, Opening::default())
    }

    /// Opens the directory for a server that may be able to repair a loss.
    pub fn open_as(path: &Path, opening: Opening) -> Result<Self> {
        let disk =
            Self::try_open(path, opening).map_err(|error| permissions::explain(path, error))?;
        permissions::make_private(path);
        Ok(disk)
    }

    /// Whether the directory has an earlier format, so that opening it would convert it.
    pub fn needs_migration(path: &Path) -> Result<bool> {
        let is_older =
            || directory::is_older(path).map_err(|error| permissions::explain(path, error));
        Ok(directory::is_made(path) && is_older()?)
    }

    /// Converts a directory of format 1, and does nothing to any other. An opening does that too,
    /// but this calls `progress` with the bytes that are left.
    pub fn migrate(path: &Path, opening: Opening, progress: &mut dyn FnMut(u64)) -> Result<()> {
        if Self::needs_migration(path)? {
            let migrated =
                DirectoryLock::take(path).and_then(|_lock| upgrade(path, opening, progress));
            migrated.map_err(|error| permissions::explain(path, error))?;
        }
        Ok(())
    }

    fn try_open(path: &Path, opening: Opening) -> Result<Self> {
        directory::ensure_made(path, || {
            let storage = Storage::create(parts(path, LocalFiles::new(path, Vec::new())?)?)?;
            if opening.was_made {
                storage.commit(&Transaction::of_rows(Loss::Missing.as_rows()))?;
            }
            Ok(())
        })?;
        // A newer format is refused before even the lock's file is made.
        directory::is_older(path)?;
        let lock = DirectoryLock::take(path)?;
        upgrade(path, opening, &mut |_| {})?;

        let parts = parts(path, LocalFiles::new(path, vec![directory::format_file(path)])?)?;
        let is_member = parts.is_member;
        let permit = |Rollback { reached, file, wiped }: &Rollback| {
            // A member only takes a new disk id, and the others then send it what it lacks.
            if is_member && wiped.is_none() {
                return Ok(());
            }
            opening.permit(
                path,
                &path.join(file.to_string()).display().to_string(),
                *reached,
                *wiped,
            )
        };
        let storage = Arc::new(Storage::open(parts, &permit)?);
        opening.use_up_consent(path)?;
        migrate::remove_old_files(path)?;
        Ok(Self { storage, _lock: lock })
    }

    /// The storage. Whoever keeps a copy of it must keep this directory open too.
    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// The directories within a data directory that hold what was set aside after a rollback,
    /// oldest first.
    pub fn evidence(path: &Path) -> Result<Vec<PathBuf>> {
        Evidence::list(path)
    }

    /// The bytes that any user may still write where a data directory is, or would be made.
    pub fn free_bytes(path: &Path) -> Result<u64> {
        Ok(disk_space(path)?.free)
    }
}

/// What the storage in `path` is opened on.
fn parts(path: &Path, files: LocalFiles) -> Result<Parts> {
    let sizes = Sizes::for_disk(disk_space(path)?.size);
    Ok(Parts {
        files: Arc::new(files),
        index: Box::new(FjallIndex::open(path, sizes.file_bytes / 2)?),
        sizes,
        is_member: member_mark::exists(path),
        random: RandomState::new().hash_one(()),
    })
}

/// Converts the directory if it has format 1. It must be locked.
fn upgrade(path: &Path, opening: Opening, progress: &mut dyn FnMut(u64)) -> Result<()> {
    if !directory::is_older(path)? {
        return Ok(());
    }
    let permit = |file: &str, reached, wiped| opening.permit(path, file, reached, wiped);
    migrate::convert_directory(path, &permit, |files| parts(path, files), progress)?;
    // Until this, the directory is whole in format 1, and the next opening begins again.
    directory::raise_format(path)
}

impl Disk for LocalDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.storage.get(key)
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        self.storage.scan(keys, limit)
    }

    fn read(&self, start: Address, length: u64) -> Result<Bytes> {
        self.storage.read(start, length)
    }

    fn describe(&self, start: Address) -> String {
        self.storage.describe(start)
    }

    fn commit(&self, transaction: &Transaction) -> Result<()> {
        self.storage.commit(transaction)
    }

    fn apply_entries(&self, through: u64) -> Result<()> {
        self.storage.apply_entries(through)
    }

    fn suspect(&self, payload: Suspect) {
        self.storage.suspect(payload);
    }

    fn set_least_free(&self, bytes: u64) {
        self.storage.set_least_free(bytes);
    }

    fn check_in_place(&self) -> Result<()> {
        self.storage.check_in_place()
    }

    fn syncs(&self) -> u64 {
        self.storage.syncs()
    }
}
