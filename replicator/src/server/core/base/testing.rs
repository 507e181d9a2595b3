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

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{Address, Disk, Result, Store, Transaction, Writer};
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

/// All transactions so far, merged into one. No payload is ever freed.
#[derive(Default)]
struct MemoryDisk(Mutex<Transaction>);

impl Disk for MemoryDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.0.lock().unwrap().rows.get(key).cloned().flatten())
    }

    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let stored = self.0.lock().unwrap();
        let found = stored.rows.range(keys.start.to_vec()..keys.end.to_vec());
        let found = found.filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
        Ok(found.take(limit).collect())
    }

    fn read(&self, start: Address, length: u64) -> Result<Bytes> {
        Ok(self.0.lock().unwrap().payload_bytes(start, length).expect("the payload was stored"))
    }

    fn describe(&self, _: Address) -> String {
        "a payload".into()
    }

    fn commit(&self, transaction: &Transaction) -> Result<()> {
        let mut stored = self.0.lock().unwrap();
        stored.rows.extend(transaction.rows.clone());
        stored.payloads.extend(transaction.payloads.clone());
        Ok(())
    }

    fn apply_entries(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn check_in_place(&self) -> Result<()> {
        Ok(())
    }

    fn syncs(&self) -> u64 {
        0
    }
}
