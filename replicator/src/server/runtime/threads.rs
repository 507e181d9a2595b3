//! Helpers that run blocking disk work away from tokio's workers, for a server and for a cluster
//! member alike: on tokio's blocking pool, on a named thread, or on the thread that does the
//! storage's background work.
//!
//! `blocking` and `catch_database_panic` turn a panic into an ordinary `StoreError`, so that no
//! caller waits for ever. `spawn` catches no panic, and the storage reports its own errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tidepost_queues::{Disk, LocalDisk, Result, Storage, StoreError};

use crate::api::Error;

/// The longest pause in the storage's background work.
const MAINTAIN_EVERY: Duration = Duration::from_millis(500);
/// Measuring the disk space takes at most one part in this many of the time.
const MEASURING_SHARE: u32 = 100;

/// Runs `work` on tokio's blocking pool, and waits for it.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, Error> {
    let joined = tokio::task::spawn_blocking(work).await;
    Ok(joined.map_err(|error| StoreError::io("read the data directory", error))??)
}

/// Starts a named thread.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(|error| StoreError::io("start a thread", error))
}

/// Turns a panic in `work` into an error. Otherwise whoever waits for its result would wait for
/// ever.
pub(crate) fn catch_database_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(StoreError::io("write", "the database failed")))
}

/// Decides when the storage's disk space is measured, which takes a look at every file.
#[derive(Default)]
struct Measuring {
    /// The time before which no measurement is made.
    not_before: Duration,
    /// The storage's count of syncs at the last measurement, unless it has done other work since.
    measured_at: Option<u64>,
}

impl Measuring {
    fn measure_if_due(&mut self, storage: &Storage, now: Duration, has_worked: bool) {
        if has_worked {
            self.measured_at = None;
        }
        let syncs = storage.syncs();
        if now >= self.not_before && self.measured_at != Some(syncs) {
            let began = Instant::now();
            // After a failure the last figures stay.
            self.measured_at = storage.account().ok().map(|_| syncs);
            self.not_before = now + MAINTAIN_EVERY.max(began.elapsed() * MEASURING_SHARE);
        }
    }
}

/// Starts the thread that flushes, cleans and erases. It ends when the disk is closed.
pub(crate) fn start_maintenance(disk: &Arc<LocalDisk>) -> Result<()> {
    let weak = Arc::downgrade(disk);
    let thread = spawn("cleaner", move || {
        let began = Instant::now();
        let mut measuring = Measuring::default();
        while let Some(disk) = weak.upgrade().filter(|disk| !disk.storage().has_ended()) {
            // The step is tried again after a failure. One that lasts fails the commits too, once
            // too much waits for a flush.
            let stepped = catch_database_panic(|| disk.storage().maintain(began.elapsed()));
            measuring.measure_if_due(disk.storage(), began.elapsed(), matches!(stepped, Ok(true)));
            drop(disk);
            match stepped {
                Ok(true) => {}
                Ok(false) => thread::park_timeout(MAINTAIN_EVERY),
                Err(_) => thread::sleep(MAINTAIN_EVERY),
            }
        }
    })?;
    disk.storage().wake_with(move || thread.thread().unpark());
    Ok(())
}
