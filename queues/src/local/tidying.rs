//! Left alone, fjall frees deleted rows only as later writes push them along. This flushes them,
//! compacts them, and flushes again, which is when fjall removes old tables and journals.

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use fjall::{AbstractTree, Database, Keyspace, PersistMode};

/// A row that makes a memtable worth flushing.
const TIDY_KEY: &[u8] = &[0, 0];
/// Fewer deletions than this are not worth a compaction.
const LEAST_DELETIONS: u64 = 16;

/// How far one keyspace is from giving back its space.
pub(super) struct Tidying {
    /// Since it was last tidied.
    deletions: AtomicU64,
    step: AtomicU64,
}

impl Tidying {
    /// It begins with the deletions that an earlier run left in the tables.
    pub(super) fn of(keyspace: &Keyspace) -> Self {
        Self { deletions: keyspace.tree.tombstone_count().into(), step: 0.into() }
    }

    pub(super) fn note_deletion(&self) {
        self.deletions.fetch_add(1, Ordering::Relaxed);
    }

    /// It starts only when a good part of the keyspace is deletions, so its cost stays in proportion to theirs.
    pub(super) fn step(
        &self,
        database: &Database,
        keyspace: &Keyspace,
        all: &[Keyspace],
    ) -> fjall::Result<()> {
        let (deletions, step) =
            (self.deletions.load(Ordering::Relaxed), self.step.load(Ordering::Relaxed));
        let done = match step {
            _ if keyspace.sealed_memtable_count() > 0 => return Ok(()),
            0 if deletions < LEAST_DELETIONS.max(keyspace.approximate_len() as u64 / 4) => {
                return Ok(());
            }
            0 => {
                self.deletions.fetch_sub(deletions, Ordering::Relaxed);
                flush(database, slice::from_ref(keyspace))
            }
            1 => keyspace.major_compact(),
            2 => flush(database, all),
            _ => flush(database, slice::from_ref(keyspace)),
        };
        self.step.store((step + 1) % 4, Ordering::Relaxed);
        done
    }
}

/// The batch is synced like any other. Otherwise a power cut could tear it and keep the next, which is how a start
/// knows a rollback.
fn flush(database: &Database, keyspaces: &[Keyspace]) -> fjall::Result<()> {
    let mut batch = database.batch().durability(Some(PersistMode::SyncData));
    keyspaces.iter().for_each(|keyspace| batch.insert(keyspace, TIDY_KEY, []));
    batch.commit()?;
    keyspaces.iter().try_for_each(|keyspace| keyspace.rotate_memtable().map(drop))
}
