//! The fixture for unit tests of one *part* (such as an outbox) of the *core*, the server's state
//! machine. The core does no I/O, and leaves that to a *driver*. The fixture stands in for both the
//! rest of the core and the driver, with a store in memory, an [`Env`] with default settings, and
//! the [`Effects`] that collect what a part sends.
//!
//! An effect that says that data is on disk is withheld until its commit is synced, and nothing is
//! synced until a test calls [`Fixture::sync`]. That returns [`Released`] values, which the core
//! would still have to handle: assert on those for withheld frames, acks and commits. Assert on
//! [`Fixture::actions`], the [`Action`]s for the driver, for replies, events and whatever is sent
//! at once. A withheld reply or event appears there only after the sync.
//!
//! Time passes only in [`Fixture::advance`]. The disk here never fails. Faults are the business of
//! the simulator, in `tests/sim`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{Disk, Files, Result, RowChanges, SegmentId, Store, Writer};
use tidepost_wire::{Hash, Instance, SecretKey, Timestamp};

use super::effects::{Effects, Released};
use super::env::Env;
use super::io::{Action, Now};
use super::random::Random;
use crate::api::{Applies, Settings};

/// The `store`, `env` and `out` that a part is given, and a private writer that syncs the store.
pub(crate) struct Fixture {
    pub(crate) store: Store,
    pub(crate) env: Env,
    pub(crate) out: Effects,
    writer: Writer,
}

/// The key of the server with this name, which is the same in every test.
pub(crate) fn key_of(name: &str) -> SecretKey {
    SecretKey::from_seed(*Hash::of(name.as_bytes()).as_bytes())
}

impl Fixture {
    /// A new server with default settings and no peers, whose monotonic clock stands at zero.
    pub(crate) fn new(name: &str) -> Self {
        let disk = Arc::new(MemoryDisk::default());
        let settings = Settings::new(name.parse().unwrap());
        let store = Store::open(disk.clone(), &settings.name).unwrap();
        let now = Now { elapsed: Duration::ZERO, wall: Timestamp(1_700_000_000_000), uptime: None };
        let instance = Instance { id: 1, started_at: now.wall };
        let env = Env::new(
            settings,
            key_of(name),
            instance,
            Applies::default(),
            &store,
            now,
            Random::with_seed(1),
        )
        .unwrap();
        Self { store, env, out: Effects::default(), writer: Writer::new(disk) }
    }

    /// Moves all clocks forward.
    pub(crate) fn advance(&mut self, time: Duration) {
        let now = self.env.now;
        self.env.set_time(Now { elapsed: now.elapsed + time, wall: now.wall.after(time), ..now });
    }

    /// Syncs the open transaction, and gives the effects that the core would now hand to its parts.
    pub(crate) fn sync(&mut self) -> Vec<Released> {
        if let Some(commit) = self.store.take_commit() {
            self.store.confirm(self.writer.write(&commit).unwrap());
        }
        std::iter::from_fn(|| self.out.release(&self.store)).collect()
    }

    /// Takes out all that the driver would have been asked to do so far.
    pub(crate) fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.out.next_action()).collect()
    }
}

#[derive(Default)]
struct MemoryDisk {
    rows: Mutex<BTreeMap<Vec<u8>, Bytes>>,
    segments: Mutex<BTreeMap<SegmentId, Vec<u8>>>,
}

impl Files for MemoryDisk {
    fn append(&self, segment: SegmentId, _at: u64, bytes: &[u8]) -> Result<()> {
        self.segments.lock().unwrap().entry(segment).or_default().extend_from_slice(bytes);
        Ok(())
    }

    fn sync(&self, _segment: SegmentId) -> Result<()> {
        Ok(())
    }

    fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        let segments = self.segments.lock().unwrap();
        Ok(Bytes::copy_from_slice(&segments[&segment][start as usize..][..length]))
    }

    fn cut(&self, segment: SegmentId, length: u64) -> Result<()> {
        let mut segments = self.segments.lock().unwrap();
        segments.entry(segment).or_default().truncate(length as usize);
        segments.retain(|_, bytes| !bytes.is_empty());
        Ok(())
    }

    fn segments(&self) -> Result<Vec<(SegmentId, u64)>> {
        let segments = self.segments.lock().unwrap();
        Ok(segments.iter().map(|(id, bytes)| (*id, bytes.len() as u64)).collect())
    }
}

impl Disk for MemoryDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.rows.lock().unwrap().get(key).cloned())
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let rows = self.rows.lock().unwrap();
        let found = rows.range(keys.start.to_vec()..keys.end.to_vec()).take(limit);
        Ok(found.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn commit(&self, changes: &RowChanges) -> Result<()> {
        let mut rows = self.rows.lock().unwrap();
        for (key, value) in changes {
            match value {
                Some(value) => rows.insert(key.clone(), value.clone()),
                None => rows.remove(key),
            };
        }
        Ok(())
    }
}
