//! The index in fjall, an LSM tree.
//!
//! Rows reach it only as sorted tables, so fjall's own journal stays empty. It has no threads of
//! its own either: the storage calls for each compaction, when the disk has room, and gets its
//! error. That needs a few items which fjall hides from its docs, so fjall and lsm-tree are pinned
//! to one version. `docs/disk-format.md` lists what to check before taking another.

use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{AbstractTree, Database, Keyspace, KeyspaceCreateOptions};
use lsm_tree::compaction::Leveled;
use lsm_tree::{Guard, SeqNo};
use rustix::io::Errno;

use super::files::failed;
use super::index_checksums::Checksums;
use crate::base::error::{Result, StoreError};
use crate::base::filesystem;
use crate::base::index::{Compaction, Index, RowIter};
use crate::base::transaction::RowChanges;

/// The index's directory within a data directory.
pub(crate) const DIRECTORY: &str = "index";
/// The name of fjall's directory in that, and of its one keyspace.
const ROWS: &str = "rows";
/// The memory for fjall's cache of blocks.
const CACHE_BYTES: u64 = 8 << 20;
/// The most tables that are kept open.
const OPEN_TABLES: usize = 64;
/// An index is rewritten whole once one row in this many is a deletion.
const DELETED_SHARE: u64 = 8;
/// Fewer deletions than this are not worth that.
const LEAST_DELETIONS: u64 = 256;
/// Less growth than this is not worth that either, even when an operator asks.
const LEAST_GROWTH: u64 = 64 << 10;
/// A compaction is taken to write at most this many tables.
const TABLES_IN_A_COMPACTION: u64 = 16;

/// An open database. The keyspace comes first, so that it is dropped first.
struct Open {
    keyspace: Keyspace,
    _database: Database,
}

/// What only the thread that changes the index uses.
struct Changing {
    checksums: Checksums,
    /// Whether a table has been added since a compaction last found nothing to do.
    may_need_compaction: bool,
    /// The size of the tables after they were last rewritten whole, or 0 if they have not been.
    rewritten_bytes: u64,
}

/// The index of one data directory.
pub(crate) struct FjallIndex {
    /// fjall's directory.
    path: PathBuf,
    /// The size of the tables that compactions write.
    table_bytes: u64,
    /// The database, or the damage for which it could not be opened.
    open: Result<Open>,
    changing: Mutex<Changing>,
    was_interrupted: bool,
}

impl FjallIndex {
    /// Opens the index in `data`. One that is missing or damaged reports that at each use, until it
    /// is cleared.
    pub(crate) fn open(data: &Path, table_bytes: u64) -> Result<Self> {
        let path = data.join(DIRECTORY).join(ROWS);
        let mut checksums = Checksums::of(&path);
        let open = match checksums.check().and_then(|()| open(&path)) {
            Err(error) if !matches!(error, StoreError::Damaged(_)) => return Err(error),
            open => open,
        };
        let was_interrupted = checksums.is_noted_as_changing();
        let changing = Changing { checksums, may_need_compaction: true, rewritten_bytes: 0 }.into();
        Ok(Self { path, table_bytes, open, changing, was_interrupted })
    }

    fn keyspace(&self) -> Result<&Keyspace> {
        self.open.as_ref().map(|open| &open.keyspace).map_err(Clone::clone)
    }

    /// Frees the space that a failed change has taken, and gives its error.
    fn abandon(&self, verb: &str, error: fjall::Error) -> StoreError {
        self.changing().checksums.remove_unrecorded();
        explain(verb, &self.path, error)
    }

    fn changing(&self) -> MutexGuard<'_, Changing> {
        self.changing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Opens the database, and makes it first if it is missing.
fn open(path: &Path) -> Result<Open> {
    let open = || {
        let database = Database::builder(path)
            .cache_size(CACHE_BYTES)
            .max_cached_files(Some(OPEN_TABLES))
            .worker_threads_unchecked(0)
            .open()?;
        let options = || {
            KeyspaceCreateOptions::default()
                .data_block_compression_policy(CompressionPolicy::disabled())
                // A large table's whole filter or index does not fit in the cache, and would be
                // read anew for each row.
                .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
                .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        };
        Ok(Open { keyspace: database.keyspace(ROWS, options)?, _database: database })
    };
    // fjall panics at some stray files.
    let opened = catch_unwind(open).map_err(|_| StoreError::damaged(path.display()))?;
    opened.map_err(|error| explain("open", path, error))
}

/// Tells damage, which a rebuild mends, from a failure of the disk or the system.
pub(crate) fn explain(verb: &str, path: &Path, error: fjall::Error) -> StoreError {
    let damaged = |how: &dyn std::fmt::Display| {
        StoreError::damaged(format_args!("{} ({how})", path.display()))
    };
    match error {
        fjall::Error::Locked => StoreError::Locked(path.to_owned()),
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => {
            let is_unreadable = verb == "read" && Errno::from_io_error(&error) == Some(Errno::IO);
            match error.kind() {
                ErrorKind::UnexpectedEof
                | ErrorKind::InvalidData
                | ErrorKind::InvalidInput
                | ErrorKind::NotFound
                // fjall takes a keyspace that lacks a file for a new one, and makes it again.
                | ErrorKind::AlreadyExists => damaged(&error),
                _ if is_unreadable => damaged(&error),
                _ => failed(verb, path)(error),
            }
        }
        fjall::Error::Storage(fjall::LsmError::ChecksumMismatch { .. }) => {
            damaged(&"a table does not match its checksum")
        }
        other => damaged(&other),
    }
}

/// Syncs a directory and all that is in it.
fn sync_tree(directory: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            sync_tree(&entry.path())?;
        } else {
            filesystem::sync(&entry.path())?;
        }
    }
    filesystem::sync(directory)
}

impl Index for FjallIndex {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let value =
            self.keyspace()?.get(key).map_err(|error| explain("read", &self.path, error))?;
        Ok(value.map(Bytes::from))
    }

    fn range(&self, keys: Range<&[u8]>) -> RowIter {
        let keyspace = match self.keyspace() {
            Ok(keyspace) => keyspace,
            Err(error) => return Box::new([Err(error)].into_iter()),
        };
        let path = self.path.clone();
        // The iterator holds the tables of this moment, and needs no snapshot of fjall's.
        Box::new(keyspace.tree.range(keys, SeqNo::MAX, None).map(move |row| {
            let (key, value) =
                row.into_inner().map_err(|error| explain("read", &path, error.into()))?;
            Ok((key.to_vec(), value.into()))
        }))
    }

    fn ingest(&self, parts: &[&RowChanges]) -> Result<()> {
        let keyspace = self.keyspace()?;
        let ingest = || {
            let mut ingestion = keyspace.start_ingestion()?;
            for (key, value) in parts.iter().copied().flatten() {
                match value {
                    Some(value) => ingestion.write(&key[..], value.clone())?,
                    None => ingestion.write_tombstone(&key[..])?,
                }
            }
            ingestion.finish()
        };
        self.changing().checksums.note_changing(true);
        ingest().map_err(|error| self.abandon("write", error))?;
        let mut changing = self.changing();
        changing.may_need_compaction = true;
        changing.checksums.record()
    }

    fn compact(&self, room: u64, compaction: Compaction) -> Result<bool> {
        let tree = &self.keyspace()?.tree;
        let bytes = tree.disk_space();
        let least_deletions = LEAST_DELETIONS.max(tree.approximate_len() as u64 / DELETED_SHARE);
        let before = tree.current_version().id();
        let is_largely_deleted = tree.tombstone_count() >= least_deletions;
        let rewritten_bytes = self.changing().rewritten_bytes;
        let has_grown = bytes > rewritten_bytes + rewritten_bytes / 32 + LEAST_GROWTH;
        let rewrites = bytes < room
            && match compaction {
                Compaction::Routine => false,
                Compaction::Tidy => is_largely_deleted,
                Compaction::Complete => is_largely_deleted || has_grown,
            };
        // No reader needs an older version of a row than the newest, so all older ones may go.
        let compacted = if rewrites {
            self.changing().checksums.note_changing(true);
            tree.major_compact(self.table_bytes, SeqNo::MAX)
        } else if self.changing().may_need_compaction
            && bytes.min(TABLES_IN_A_COMPACTION * self.table_bytes) < room
        {
            let strategy = Leveled::default().with_table_target_size(self.table_bytes);
            self.changing().checksums.note_changing(true);
            tree.compact(Arc::new(strategy), SeqNo::MAX)
        } else {
            return Ok(false);
        };
        compacted.map_err(|error| self.abandon("compact", error.into()))?;
        let mut changing = self.changing();
        if rewrites {
            changing.rewritten_bytes = tree.disk_space();
        }
        changing.may_need_compaction = tree.current_version().id() != before;
        if changing.may_need_compaction {
            changing.checksums.record()?;
        } else {
            changing.checksums.note_changing(false);
        }
        Ok(changing.may_need_compaction)
    }

    fn clear(&mut self) -> Result<()> {
        self.open = Err(StoreError::damaged(self.path.display()));
        let directory = self.path.parent().expect("the index has a directory of its own");
        match fs::remove_dir_all(directory) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(failed("remove", directory)(error));
            }
            _ => filesystem::create_private_dir(directory).map_err(failed("create", directory))?,
        }
        // A new database has a long journal of zeros, which its next opening cuts off.
        drop(open(&self.path)?);
        self.open = Ok(open(&self.path)?);
        let mut checksums = Checksums::of(&self.path);
        checksums.record()?;
        *self.changing() = Changing { checksums, may_need_compaction: false, rewritten_bytes: 0 };
        // fjall does not sync all the directories that it makes.
        sync_tree(directory).map_err(failed("sync", directory))
    }

    fn bytes(&self) -> u64 {
        self.changing().checksums.allocated_bytes()
    }

    fn was_interrupted(&self) -> bool {
        self.was_interrupted
    }

    fn accept_interrupted(&mut self) -> Result<()> {
        if self.open.is_err() {
            self.open = Ok(open(&self.path)?);
        }
        self.changing().checksums.record()
    }
}
