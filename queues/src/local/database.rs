//! Rows in fjall, with a guard against each way in which it can lose or hoard them.

use std::fs::{self, File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{CompressionType, Keyspace, KeyspaceCreateOptions, PersistMode};

use crate::table::Space;
use crate::{Result, RowChanges, StoreError};

pub(super) const DIRECTORY: &str = "rows";
const MIB: u64 = 1024 * 1024;

/// Each [`Space`], with the size of its memtable. fjall's default is 64 MiB for each.
const KEYSPACES: [(&str, u64); 4] = [("state", 4 * MIB), ("log", 4 * MIB), ("payload", 16 * MIB), ("sent", 8 * MIB)];

/// A row below every table, which counts the batches. It is written in each keyspace that a batch
/// deletes from, because a keyspace left with only deletions keeps old journals for ever.
const BATCHES_KEY: &[u8] = &[0];

/// The same count outside fjall, which silently drops all that follows a hole in its journal. The
/// file is written after the batch and never synced, so it can lag but cannot lead.
const HIGH_WATER_FILE: &str = "high-water";

/// A row that makes a memtable worth flushing.
const TIDY_KEY: &[u8] = &[0, 0];
/// Fewer deletions from the sent logs than this are not worth a compaction.
const TIDY_DELETIONS: u64 = 16;

pub(super) struct Database {
    keyspaces: Vec<Keyspace>,
    database: fjall::Database,
    path: PathBuf,
    batches: AtomicU64,
    high_water: File,
    /// From the sent logs, since they were last tidied.
    deletions: AtomicU64,
    tidy_step: AtomicU64,
}

impl Database {
    pub(super) fn create(data: &Path) -> Result<()> {
        let path = data.join(DIRECTORY);
        let database = open_fjall(&path)?;
        keyspaces(&database).and_then(|_| database.persist(PersistMode::SyncAll)).map_err(failed("create", &path))?;
        fs::write(data.join(HIGH_WATER_FILE), []).map_err(|error| StoreError::io("create the high-water file", error))
    }

    pub(super) fn open(data: &Path) -> Result<Self> {
        let (database, in_doubt) = Self::open_once(data)?;
        if !in_doubt {
            return Ok(database);
        }
        // After a failed sync, Linux keeps the pages in its cache and calls them clean. So a batch
        // that was never seen to be synced counts only if it can be read from the disk itself.
        drop(database);
        forget_cached_journals(&data.join(DIRECTORY))
            .map_err(|error| StoreError::io("read the journal anew", error))?;
        Ok(Self::open_once(data)?.0)
    }

    /// Tells too whether it holds a batch beyond the high-water mark.
    fn open_once(data: &Path) -> Result<(Self, bool)> {
        let path = data.join(DIRECTORY);
        check_whole(&path)?;
        let database = open_fjall(&path)?;
        if let Some((name, _)) = KEYSPACES.iter().find(|(name, _)| !database.keyspace_exists(name)) {
            return Err(StoreError::damaged(format_args!("{} (its keyspace {name} is missing)", path.display())));
        }
        let keyspaces = keyspaces(&database).map_err(failed("open", &path))?;
        // A process that was killed may have left a batch that reads back but is not yet synced.
        database.persist(PersistMode::SyncAll).map_err(failed("sync", &path))?;

        let counted = keyspaces[Space::State as usize].get(BATCHES_KEY).map_err(failed("read", &path))?;
        let found = counted.and_then(|row| decode_count(&row)).unwrap_or(0);
        let file = data.join(HIGH_WATER_FILE);
        let reached = fs::read(&file).ok().and_then(|mark| decode_count(&mark)).unwrap_or(0);
        if reached > found {
            return Err(StoreError::RolledBack { path, reached, found });
        }
        let high_water = OpenOptions::new().write(true).create(true).truncate(false).open(&file);
        let high_water = high_water.map_err(|error| StoreError::io(format_args!("open {}", file.display()), error))?;
        let (batches, deletions, tidy_step) = (found.into(), 0.into(), 0.into());
        Ok((Self { keyspaces, database, path, batches, high_water, deletions, tidy_step }, found > reached))
    }

    fn keyspace(&self, key: &[u8]) -> &Keyspace {
        &self.keyspaces[Space::of(key) as usize]
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.keyspace(key).get(key).map_err(failed("read", &self.path))?.map(Bytes::from))
    }

    pub(super) fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let rows = self.keyspace(keys.start).range(keys).take(limit).map(|row| row.into_inner());
        let rows = rows.map(|row| row.map(|(key, value)| (key.to_vec(), value.into())));
        rows.collect::<fjall::Result<_>>().map_err(failed("read", &self.path))
    }

    pub(super) fn commit(&self, changes: &RowChanges) -> Result<()> {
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
        let count = encode_count(self.batches.fetch_add(1, Ordering::Relaxed) + 1);
        for (keyspace, _) in self.keyspaces.iter().zip(counts_in).filter(|(_, counts)| *counts) {
            batch.insert(keyspace, BATCHES_KEY, &count[..]);
        }
        batch.commit().map_err(failed("write", &self.path))?;
        self.high_water.write_all_at(&count, 0).map_err(|error| StoreError::io("write the high-water file", error))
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

fn forget_cached_journals(path: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(path)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "jnl") {
            let journal = File::open(path)?;
            journal.sync_all()?;
            #[cfg(target_os = "linux")]
            rustix::fs::fadvise(&journal, 0, None, rustix::fs::Advice::DontNeed)?;
        }
    }
    Ok(())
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
/// its `current` file.
fn check_whole(path: &Path) -> Result<()> {
    let keyspaces = fs::read_dir(path.join("keyspaces")).into_iter().flatten().flatten();
    let currents = keyspaces.filter(|entry| entry.path().is_dir()).map(|entry| entry.path().join("current"));
    match [path.join("version"), path.join("keyspaces")].into_iter().chain(currents).find(|file| !file.exists()) {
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

/// With a checksum, so that a torn file is taken as saying nothing.
fn encode_count(count: u64) -> Vec<u8> {
    let count = count.to_be_bytes();
    [&count[..], &crc32fast::hash(&count).to_be_bytes()].concat()
}

fn decode_count(bytes: &[u8]) -> Option<u64> {
    let count = u64::from_be_bytes(*bytes.first_chunk()?);
    (encode_count(count) == bytes).then_some(count)
}
