//! Rows in fjall, with a guard against each way in which it can lose or hoard them.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{CompressionType, Keyspace, KeyspaceCreateOptions, PersistMode};

use crate::table::Space;
use crate::{Result, StoreError};

pub(super) const DIRECTORY: &str = "rows";
const MIB: u64 = 1024 * 1024;

/// Each [`Space`], with the size of its memtable. fjall's default is 64 MiB for each.
const KEYSPACES: [(&str, u64); 5] =
    [("state", 4 * MIB), ("log", 4 * MIB), ("payload", 16 * MIB), ("sent", 8 * MIB), ("index", 4 * MIB)];

/// A row below every table, which counts the transactions. It is written in each keyspace that a batch
/// deletes from, because a keyspace left with only deletions keeps old journals for ever.
const COUNT_KEY: &[u8] = &[0];

/// A row that makes a memtable worth flushing.
const TIDY_KEY: &[u8] = &[0, 0];
/// Fewer deletions from the sent logs than this are not worth a compaction.
const TIDY_DELETIONS: u64 = 16;

/// A shorter journal is read in less time than it takes to flush it, and a flush is waited for this long.
const LONG_JOURNAL_BYTES: u64 = 64 << 10;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Database {
    keyspaces: Vec<Keyspace>,
    database: fjall::Database,
    path: PathBuf,
    /// From the sent logs, since they were last tidied.
    deletions: AtomicU64,
    tidy_step: AtomicU64,
}

impl Database {
    pub(super) fn create(data: &Path) -> Result<()> {
        let path = data.join(DIRECTORY);
        let database = open_fjall(&path)?;
        keyspaces(&database).and_then(|_| database.persist(PersistMode::SyncAll)).map_err(failed("create", &path))
    }

    pub(super) fn open(data: &Path) -> Result<Self> {
        Self::open_at(data.join(DIRECTORY))
    }

    /// Opens it again from the disk itself, for a batch that was never seen to be synced.
    pub(super) fn read_anew(self) -> Result<Self> {
        let path = self.path.clone();
        drop(self);
        forget_cached_journals(&path).map_err(|error| StoreError::io("read the journal anew", error))?;
        Self::open_at(path)
    }

    fn open_at(path: PathBuf) -> Result<Self> {
        check_whole(&path)?;
        let database = open_fjall(&path)?;
        if let Some((name, _)) = KEYSPACES.iter().find(|(name, _)| !database.keyspace_exists(name)) {
            return Err(StoreError::damaged(format_args!("{} (its keyspace {name} is missing)", path.display())));
        }
        let keyspaces = keyspaces(&database).map_err(failed("open", &path))?;
        // A process that was killed may have left a batch that reads back but is not yet synced.
        database.persist(PersistMode::SyncAll).map_err(failed("sync", &path))?;
        Ok(Self { keyspaces, database, path, deletions: 0.into(), tidy_step: 0.into() })
    }

    /// The transactions that it holds.
    pub(super) fn count(&self) -> Result<u64> {
        let row = self.get(COUNT_KEY)?.map(|row| row[..].try_into().map_err(|_| StoreError::damaged("a count")));
        Ok(row.transpose()?.map_or(0, u64::from_be_bytes))
    }

    fn keyspace(&self, key: &[u8]) -> &Keyspace {
        &self.keyspaces[Space::of(key) as usize]
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.keyspace(key).get(key).map_err(failed("read", &self.path))?.map(Bytes::from))
    }

    pub(super) fn scan(&self, keys: Range<&[u8]>) -> impl Iterator<Item = Result<(Vec<u8>, Bytes)>> {
        let rows = self.keyspace(keys.start).range(keys).map(|row| row.into_inner());
        rows.map(|row| row.map(|(key, value)| (key.to_vec(), value.into())).map_err(failed("read", &self.path)))
    }

    /// Syncs the changes, each of another key, as one batch. With them it holds `count` transactions.
    pub(super) fn commit<'a>(
        &self,
        changes: impl Iterator<Item = (&'a Vec<u8>, &'a Option<Bytes>)>,
        count: u64,
    ) -> Result<()> {
        // Asked for on the batch: a separate `persist` would show readers rows that are not synced.
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        let mut counts_in = [false; KEYSPACES.len()];
        counts_in[Space::State as usize] = true;
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(self.keyspace(key), &key[..], value.clone()),
                None => {
                    batch.remove(self.keyspace(key), &key[..]);
                    counts_in[Space::of(key) as usize] = true;
                    self.deletions.fetch_add(matches!(Space::of(key), Space::Sent).into(), Ordering::Relaxed);
                }
            }
        }
        for (keyspace, _) in self.keyspaces.iter().zip(counts_in).filter(|(_, counts)| *counts) {
            batch.insert(keyspace, COUNT_KEY, &count.to_be_bytes()[..]);
        }
        batch.commit().map_err(failed("write", &self.path))
    }

    /// Whether the journal is long, and there is ample room for the tables that would take its place.
    pub(super) fn is_worth_flushing(&self) -> Result<bool> {
        let journal_bytes = self.database.journal_disk_space().map_err(failed("measure", &self.path))?;
        let memtables_bytes: u64 = KEYSPACES.iter().map(|(_, bytes)| bytes).sum();
        Ok(journal_bytes >= LONG_JOURNAL_BYTES && super::LocalDisk::free_bytes(&self.path)? >= 4 * memtables_bytes)
    }

    /// fjall reads its whole journal at every opening, flushed or not, and replaces it only at 64 MB. This
    /// flushes every row into tables and then empties the journal, which leaves the files as they are
    /// after fjall has replaced one. Nothing may be committed afterwards, since fjall would write beyond the new end.
    pub(super) fn empty_journal(&self) -> Result<()> {
        let (failed_to_flush, began) = (|error| failed("flush", &self.path)(error), Instant::now());
        self.keyspaces.iter().try_for_each(|keyspace| keyspace.rotate_memtable().map(drop)).map_err(failed_to_flush)?;
        while self.keyspaces.iter().any(|keyspace| keyspace.sealed_memtable_count() > 0) {
            if began.elapsed() > FLUSH_PATIENCE {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        // A crash before the sync leaves rows in the journal that the tables have too, as at any other time.
        let emptied = journals(&self.path).and_then(|journals| match &journals[..] {
            [only] => {
                File::options().write(true).open(only).and_then(|file| file.set_len(0).and_then(|()| file.sync_all()))
            }
            _ => Ok(()),
        });
        emptied.map_err(|error| StoreError::io("empty the journal", error))
    }

    /// Left alone, fjall frees deleted rows only as later writes push them along. This flushes them,
    /// compacts them, and flushes again, which is when fjall removes old tables and journals. It starts
    /// only when a good part of the keyspace is deletions, so its cost stays in proportion to theirs.
    pub(super) fn tidy(&self) -> Result<()> {
        let (sent, deletions) = (&self.keyspaces[Space::Sent as usize], self.deletions.load(Ordering::Relaxed));
        let flush =
            |keyspace: &Keyspace| keyspace.insert(TIDY_KEY, []).and_then(|()| keyspace.rotate_memtable().map(drop));
        let step = self.tidy_step.load(Ordering::Relaxed);
        let done = match step {
            _ if sent.sealed_memtable_count() > 0 => return Ok(()),
            0 if deletions < TIDY_DELETIONS.max(sent.approximate_len() as u64 / 4) => return Ok(()),
            0 => {
                self.deletions.fetch_sub(deletions, Ordering::Relaxed);
                flush(sent)
            }
            1 => sent.major_compact(),
            2 => self.keyspaces.iter().try_for_each(flush),
            _ => flush(sent),
        };
        self.tidy_step.store((step + 1) % 4, Ordering::Relaxed);
        done.map_err(failed("tidy", &self.path))
    }
}

fn journals(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files: Vec<_> = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "jnl"));
    Ok(files)
}

fn forget_cached_journals(path: &Path) -> std::io::Result<()> {
    journals(path)?.iter().try_for_each(|journal| super::forget_cached(&File::open(journal)?))
}

fn open_fjall(path: &Path) -> Result<fjall::Database> {
    fjall::Database::builder(path)
        .cache_size(8 * MIB)
        .worker_threads(1)
        .max_journaling_size(64 * MIB)
        // Recovery checks compressed values by compressing them again, which another version may do differently.
        .journal_compression(CompressionType::None)
        .open()
        .map_err(failed("open", path))
}

fn keyspaces(database: &fjall::Database) -> fjall::Result<Vec<Keyspace>> {
    let options = |memtable_bytes| {
        KeyspaceCreateOptions::default()
            .max_memtable_size(memtable_bytes)
            .data_block_compression_policy(CompressionPolicy::disabled())
            // A large table's whole filter or index does not fit in the cache, and would be read anew for each row.
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
    };
    KEYSPACES.iter().map(|(name, bytes)| database.keyspace(name, || options(*bytes))).collect()
}

/// fjall would make a new database in place of a missing one, and delete a keyspace that has lost
/// its `current` file. Without a journal, even an empty one, it would rank new rows below old ones.
fn check_whole(path: &Path) -> Result<()> {
    let keyspaces = fs::read_dir(path.join("keyspaces")).into_iter().flatten().flatten();
    let currents = keyspaces.filter(|entry| entry.path().is_dir()).map(|entry| entry.path().join("current"));
    let journal = journals(path).is_ok_and(|journals| journals.is_empty()).then(|| path.join("0.jnl"));
    let mut files = [path.join("version"), path.join("keyspaces")].into_iter().chain(currents).chain(journal);
    match files.find(|file| !file.exists()) {
        Some(missing) => Err(StoreError::damaged(format_args!("{} (it is missing)", missing.display()))),
        None => Ok(()),
    }
}

fn failed(verb: &'static str, path: &Path) -> impl FnOnce(fjall::Error) -> StoreError {
    move |error| {
        let action = format_args!("{verb} {}", path.display());
        match error {
            fjall::Error::Locked => StoreError::Locked(path.to_owned()),
            fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => {
                StoreError::io(action, error)
            }
            fjall::Error::Poisoned => StoreError::io(action, "a write or a sync failed"),
            other => StoreError::damaged(format_args!("{} ({other})", path.display())),
        }
    }
}
