//! Reads the rows of format 1 from its fjall database. fjall gets no thread, so it neither flushes
//! nor compacts, and the files stay as they are.

use std::fs::File;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use fjall::{CompressionType, Keyspace, KeyspaceCreateOptions};

use super::ROWS;
use crate::base::error::{Result, StoreError};
use crate::system::files::failed;
use crate::system::index::explain;

/// The keyspaces, in the order of the keys that they hold.
pub(super) const KEYSPACES: [&str; 5] = ["state", "log", "index", "payload", "sent"];
/// The key under which each keyspace has the number of transactions that it holds.
pub(super) const COUNT_KEY: &[u8] = &[0];
/// The keys before this one are the database's own.
const FIRST_TABLE_KEY: &[u8] = &[1];
/// The memory for fjall's cache of blocks.
const CACHE_BYTES: u64 = 4 << 20;

/// An open database. The keyspaces come first, so that they are dropped first.
pub(super) struct Database {
    keyspaces: Vec<Keyspace>,
    _database: fjall::Database,
    path: PathBuf,
}

impl Database {
    /// Opens the database. fjall cuts and deletes what it does not understand, so its files must
    /// have been checked.
    pub(super) fn open(data: &Path) -> Result<Self> {
        let path = data.join(ROWS);
        // fjall needs this empty file, which looks like one that may be removed after a crash.
        let lock = path.join("lock");
        if !lock.exists() {
            File::create(&lock).map_err(failed("create", &lock))?;
        }
        let unopened = |error| explain("open", &path, error);
        let database = fjall::Database::builder(&path)
            .cache_size(CACHE_BYTES)
            .worker_threads_unchecked(0)
            .journal_compression(CompressionType::None)
            .open()
            .map_err(unopened)?;
        let mut keyspaces = Vec::new();
        for name in KEYSPACES {
            if !database.keyspace_exists(name) {
                let path = path.display();
                return Err(StoreError::damaged(format_args!(
                    "{path} (its keyspace {name} is missing)"
                )));
            }
            keyspaces
                .push(database.keyspace(name, KeyspaceCreateOptions::default).map_err(unopened)?);
        }
        Ok(Self { keyspaces, _database: database, path })
    }

    fn get_in(&self, keyspace: &Keyspace, key: &[u8]) -> Result<Option<Bytes>> {
        let value = keyspace.get(key).map_err(|error| explain("read", &self.path, error))?;
        Ok(value.map(Bytes::from))
    }

    /// A row of the first keyspace.
    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_in(&self.keyspaces[0], key)
    }

    /// The number of transactions that each keyspace holds. They are equal unless some are lost.
    pub(super) fn counts(&self) -> Result<Vec<u64>> {
        let count = |keyspace| {
            let Some(row) = self.get_in(keyspace, COUNT_KEY)? else { return Ok(0) };
            let bytes = row[..].try_into().map_err(|_| StoreError::damaged("a count"))?;
            Ok(u64::from_be_bytes(bytes))
        };
        self.keyspaces.iter().map(count).collect()
    }

    /// Every row, in the order of their keys.
    pub(super) fn rows(&self) -> impl Iterator<Item = Result<(Vec<u8>, Bytes)>> {
        let rows = self.keyspaces.iter().flat_map(|keyspace| keyspace.range(FIRST_TABLE_KEY..));
        rows.map(|row| {
            let (key, value) =
                row.into_inner().map_err(|error| explain("read", &self.path, error))?;
            Ok((key.to_vec(), value.into()))
        })
    }
}
