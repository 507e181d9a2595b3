//! Rows in fjall, with a guard against each way in which it can lose or hoard them.
//!
//! This module and its neighbours use parts of fjall and lsm-tree that they hide from their docs, and read their files.
//! So both are pinned to one version. `docs/disk-format.md` lists what to check before taking another.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{AbstractTree, CompressionType, Keyspace, KeyspaceCreateOptions, PersistMode};
use lsm_tree::Guard;

use super::tidying::Tidying;
use super::{journal, placement};
use crate::base::error::{Result, StoreError};
use crate::base::table::Space;

pub(super) const DIRECTORY: &str = "rows";
const MIB: u64 = 1024 * 1024;

/// Each [`Space`], with the size of its memtable. fjall's default is 64 MiB for each.
pub(super) const KEYSPACES: [(&str, u64); 5] = [
    ("state", 4 * MIB),
    ("log", 4 * MIB),
    ("payload", 16 * MIB),
    ("sent", 8 * MIB),
    ("index", 4 * MIB),
];

/// A row below every table, which counts the transactions. Every batch writes it in every keyspace.
/// They are flushed at different times, so only equal counts show that they hold the same transactions.
/// Besides, a keyspace left with only deletions would keep old journals for ever.
pub(super) const COUNT_KEY: &[u8] = &[0];
const FIRST_TABLE_KEY: &[u8] = &[1];

/// Under load fjall's own flushes give space back. Only the sent logs are tidied before this long a quiet.
const QUIET: Duration = Duration::from_secs(1);

/// A shorter journal is read in less time than it takes to flush it, and a flush is waited for this long.
const LONG_JOURNAL_BYTES: u64 = 64 << 10;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// Every row of one moment, in the order of their keys.
pub(super) type FrozenRows = Box<dyn Iterator<Item = Result<(Vec<u8>, Bytes)>> + Send>;

pub(super) struct Database {
    keyspaces: Vec<Keyspace>,
    database: fjall::Database,
    path: PathBuf,
    /// Of each keyspace.
    tidying: Vec<Tidying>,
    last_commit: Mutex<Instant>,
}

impl Database {
    pub(super) fn create(data: &Path) -> Result<()> {
        let path = data.join(DIRECTORY);
        let database = open_fjall(&path)?;
        keyspaces(&database)
            .and_then(|_| database.persist(PersistMode::SyncAll))
            .map_err(failed("create", &path))
    }

    /// fjall cuts and deletes what it does not understand, so the files must have been checked.
    pub(super) fn open(data: &Path) -> Result<Self> {
        let path = data.join(DIRECTORY);
        // fjall does not open without this empty file, which looks like one that may be removed after a crash.
        let lock = path.join("lock");
        if !lock.exists() {
            File::create(&lock).map_err(|error| {
                StoreError::io(format_args!("create {}", lock.display()), error)
            })?;
        }
        let database = open_fjall(&path)?;
        if let Some((name, _)) = KEYSPACES.iter().find(|(name, _)| !database.keyspace_exists(name))
        {
            return Err(StoreError::damaged(format_args!(
                "{} (its keyspace {name} is missing)",
                path.display()
            )));
        }
        let keyspaces = keyspaces(&database).map_err(failed("open", &path))?;
        // A process that was killed may have left a batch that reads back but is not yet synced.
        database.persist(PersistMode::SyncAll).map_err(failed("sync", &path))?;
        let tidying = keyspaces.iter().map(Tidying::of).collect();
        Ok(Self { keyspaces, database, path, tidying, last_commit: Instant::now().into() })
    }

    /// fjall panics at a key that is empty or too long, and those below the tables are the database's own.
    pub(super) fn check_key(key: &[u8]) -> Result<()> {
        let is_legal = key >= FIRST_TABLE_KEY && key.len() <= u16::MAX.into();
        is_legal
            .then_some(())
            .ok_or_else(|| StoreError::damaged("a transaction (it has a key that is in no table)"))
    }

    /// The transactions that it holds.
    pub(super) fn count(&self) -> Result<u64> {
        self.count_in(&self.keyspaces[Space::State as usize])
    }

    /// Whether every keyspace holds the same transactions.
    pub(super) fn is_consistent(&self) -> Result<bool> {
        let count = self.count()?;
        self.keyspaces
            .iter()
            .try_fold(true, |is, keyspace| Ok(is && self.count_in(keyspace)? == count))
    }

    fn count_in(&self, keyspace: &Keyspace) -> Result<u64> {
        let row = keyspace.get(COUNT_KEY).map_err(failed("read", &self.path))?;
        let row = row.map(|row| row[..].try_into().map_err(|_| StoreError::damaged("a count")));
        Ok(row.transpose()?.map_or(0, u64::from_be_bytes))
    }

    /// To be called between commits. It holds the tables and memtables of this moment and no others:
    /// an open fjall snapshot would also keep in memory every memtable that is filled after it.
    pub(super) fn freeze(&self) -> FrozenRows {
        let (snapshot, path) = (self.database.snapshot(), self.path.clone());
        let spaces = [Space::State, Space::Log, Space::Index, Space::Payload, Space::Sent];
        let rows = spaces.map(|space| {
            self.keyspaces[space as usize].tree.range(FIRST_TABLE_KEY.., snapshot.seqno(), None)
        });
        Box::new(rows.into_iter().flatten().map(move |row| {
            let (key, value) =
                row.into_inner().map_err(|error| failed("read", &path)(error.into()))?;
            Ok((key.to_vec(), value.into()))
        }))
    }

    /// The journals that it has, with the one that it is writing.
    pub(super) fn journal_count(&self) -> usize {
        self.database.journal_count()
    }

    /// Fails if a table that is in use is gone, or the manifest that names it.
    pub(super) fn check_tables(&self) -> Result<()> {
        for keyspace in &self.keyspaces {
            // A table's file stays for as long as a version that has it is held. A manifest goes once it is outdated.
            let version = keyspace.tree.current_version();
            version
                .iter_tables()
                .try_for_each(|table| placement::metadata(&table.path).map(drop))?;
            let manifest = placement::metadata(&keyspace.path().join(format!("v{}", version.id())));
            if keyspace.tree.current_version().id() == version.id() {
                manifest?;
            }
        }
        Ok(())
    }

    fn last_commit(&self) -> MutexGuard<'_, Instant> {
        self.last_commit.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keyspace(&self, key: &[u8]) -> &Keyspace {
        &self.keyspaces[Space::of(key) as usize]
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.keyspace(key).get(key).map_err(failed("read", &self.path))?.map(Bytes::from))
    }

    pub(super) fn scan(
        &self,
        keys: Range<&[u8]>,
    ) -> impl Iterator<Item = Result<(Vec<u8>, Bytes)>> {
        let rows = self.keyspace(keys.start).range(keys).map(|row| row.into_inner());
        rows.map(|row| {
            row.map(|(key, value)| (key.to_vec(), value.into())).map_err(failed("read", &self.path))
        })
    }

    /// Syncs the changes, each of another key, as one batch. With them it holds `count` transactions.
    pub(super) fn commit<'a>(
        &self,
        changes: impl Iterator<Item = (&'a Vec<u8>, &'a Option<Bytes>)>,
        count: u64,
    ) -> Result<()> {
        // Asked for on the batch: a separate `persist` would show readers rows that are not synced.
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(self.keyspace(key), &key[..], value.clone()),
                None => {
                    batch.remove(self.keyspace(key), &key[..]);
                    self.tidying[Space::of(key) as usize].note_deletion();
                }
            }
        }
        for keyspace in &self.keyspaces {
            batch.insert(keyspace, COUNT_KEY, &count.to_be_bytes()[..]);
        }
        *self.last_commit() = Instant::now();
        batch.commit().map_err(failed("write", &self.path))
    }

    /// Whether the journal is long, and there is ample room for the tables that would take its place.
    pub(super) fn is_worth_flushing(&self) -> Result<bool> {
        let journal_bytes =
            self.database.journal_disk_space().map_err(failed("measure", &self.path))?;
        let memtables_bytes: u64 = KEYSPACES.iter().map(|(_, bytes)| bytes).sum();
        Ok(journal_bytes >= LONG_JOURNAL_BYTES
            && super::LocalDisk::free_bytes(&self.path)? >= 4 * memtables_bytes)
    }

    /// fjall reads its whole journal at every opening, flushed or not, and replaces it only at 64 MB. This
    /// flushes every row into tables and then empties the journal, which leaves the files as they are
    /// after fjall has replaced one. Nothing may be committed afterwards, since fjall would write beyond the new end.
    pub(super) fn empty_journal(&self) -> Result<()> {
        let (failed_to_flush, began) = (|error| failed("flush", &self.path)(error), Instant::now());
        self.keyspaces
            .iter()
            .try_for_each(|keyspace| keyspace.rotate_memtable().map(drop))
            .map_err(failed_to_flush)?;
        while self.keyspaces.iter().any(|keyspace| keyspace.sealed_memtable_count() > 0) {
            if began.elapsed() > FLUSH_PATIENCE {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        // A crash before the sync leaves rows in the journal that the tables have too, as at any other time.
        let emptied = journal::list(&self.path).and_then(|journals| match &journals[..] {
            [only] => File::options()
                .write(true)
                .open(only)
                .and_then(|file| file.set_len(0).and_then(|()| file.sync_all())),
            _ => Ok(()),
        });
        emptied.map_err(|error| StoreError::io("empty the journal", error))
    }

    /// Takes a step towards giving back the space of deleted rows, in each keyspace that has many.
    pub(super) fn tidy(&self) -> Result<()> {
        for (space, (keyspace, tidying)) in self.keyspaces.iter().zip(&self.tidying).enumerate() {
            if space == Space::Sent as usize || self.last_commit().elapsed() >= QUIET {
                tidying
                    .step(&self.database, keyspace, &self.keyspaces)
                    .map_err(failed("tidy", &self.path))?;
            }
        }
        Ok(())
    }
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

fn failed(verb: &'static str, path: &Path) -> impl FnOnce(fjall::Error) -> StoreError {
    move |error| {
        let action = format_args!("{verb} {}", path.display());
        match error {
            fjall::Error::Locked => StoreError::Locked(path.to_owned()),
            fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => {
                match error.kind() {
                    ErrorKind::UnexpectedEof | ErrorKind::InvalidData | ErrorKind::InvalidInput => {
                        StoreError::damaged(format_args!("{} ({error})", path.display()))
                    }
                    _ => StoreError::io(action, error),
                }
            }
            fjall::Error::Poisoned => StoreError::io(action, "a write or a sync failed"),
            other => StoreError::damaged(format_args!(
                "the database {}, which no repair can mend ({other}),",
                path.display()
            )),
        }
    }
}
