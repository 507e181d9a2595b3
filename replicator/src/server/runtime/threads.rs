//! Helpers that run blocking disk work away from tokio's workers, for a server and for a cluster
//! member alike: on tokio's blocking pool, on a named thread, or on the thread that compacts the
//! database.
//!
//! `blocking` and `catch_database_panic` turn a panic into an ordinary `StoreError`, so that no
//! caller waits for ever. `spawn` catches no panic, and the compacting thread ignores its errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tidepost_queues::{LocalDisk, Result, StoreError};

use crate::api::Error;

/// The pause between two rounds of flushing and compacting the database.
const TIDY_EVERY: Duration = Duration::from_millis(500);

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

/// Starts the thread that flushes and compacts the database. It ends when the disk is closed.
pub(crate) fn start_tidying(disk: Weak<LocalDisk>) -> Result<()> {
    spawn("tidier", move || {
        while let Some(disk) = disk.upgrade() {
            // A failure that matters fails the next commit too. Any other only leaves space in use.
            let _ = disk.tidy();
            drop(disk);
            thread::sleep(TIDY_EVERY);
        }
    })?;
    Ok(())
}
