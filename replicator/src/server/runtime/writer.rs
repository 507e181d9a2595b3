//! The writer thread, which writes and syncs the protocol's commits (database transactions), one at
//! a time.
//!
//! The engine, which runs the protocol's state machine, hands this thread a commit, and the thread
//! posts back the proof that the commit is durable. Nothing is acknowledged without that proof.
//! Between commits the thread runs the engine itself, which saves a switch of threads for each. It
//! also measures the disk's free space. In a cluster each commit is replicated before readers
//! see it.

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tidepost_queues::{Commit, LocalDisk, Result, StoreError, Writer};

use super::engine::SharedEngine;
use super::mailbox::{Mailbox, Message, Written};
use super::term::{Coordinator, write_replicated};
use super::threads::{catch_database_panic, spawn};
use super::wakeups::{Wakeups, WriterTask};

/// The longest time between two measurements of the free space.
const MEASURE_EVERY: Duration = Duration::from_millis(200);
/// The free space is also measured whenever this much has been written.
const MEASURE_BYTES: u64 = 32 << 10;

/// All that the writer thread owns.
pub(super) struct WriterState {
    pub(super) writer: Writer,
    /// The cluster member that replicates each commit, if the server is in a cluster.
    pub(super) coordinator: Option<Arc<dyn Coordinator>>,
    /// The data directory, whose free space is measured.
    pub(super) disk: Arc<LocalDisk>,
    /// Which opening of the data this writer belongs to. Its messages carry the number.
    pub(super) opening: u64,
    pub(super) mailbox: Mailbox,
    pub(super) engine: Weak<SharedEngine>,
}

impl WriterState {
    fn run(mut self) {
        let _guard = NotifyProtocolOnExit(self.mailbox.wakeups.clone());
        let mut measured_at = Instant::now();
        let mut unmeasured_bytes = 0;
        loop {
            let written = match self.mailbox.wakeups.wait_as_writer(MEASURE_EVERY) {
                WriterTask::Write(commit) => {
                    unmeasured_bytes += commit.bytes();
                    let written = self.write(&commit);
                    self.mailbox.wakeups.finish_write();
                    Some(written)
                }
                WriterTask::Step if measured_at.elapsed() >= MEASURE_EVERY => self.check_log(),
                WriterTask::Step => None,
                WriterTask::End => return,
            };
            let mut space = None;
            if unmeasured_bytes >= MEASURE_BYTES || measured_at.elapsed() >= MEASURE_EVERY {
                space = self.disk.storage().space().ok();
                measured_at = Instant::now();
                unmeasured_bytes = 0;
            }
            self.mailbox.post_without_waking(Message::Writer {
                opening: self.opening,
                space,
                written,
            });
            let is_handled = self.engine.upgrade().is_some_and(|engine| engine.try_step());
            if !is_handled {
                self.mailbox.wakeups.notify_protocol();
            }
        }
    }

    fn write(&mut self, commit: &Commit) -> Written {
        let began = Instant::now();
        let result = catch_database_panic(|| match &self.coordinator {
            Some(coordinator) => write_replicated(coordinator.as_ref(), &mut self.writer, commit),
            None => self.writer.write(commit),
        });
        Written { result, took: began.elapsed() }
    }

    /// Reports a failed write if the data files have been removed, or if the storage's background
    /// work could not write the log. An idle server would not notice either before its next commit.
    fn check_log(&self) -> Option<Written> {
        let error = match self.writer.check_in_place() {
            Err(error @ StoreError::Removed(_)) => error,
            _ => self.disk.storage().failed_write()?,
        };
        Some(Written { result: Err(error), took: Duration::ZERO })
    }
}

/// Wakes the protocol thread when the writer thread ends. New messages wake only an idle writer, so
/// if that had panicked in the engine, nobody would notice.
struct NotifyProtocolOnExit(Arc<Wakeups>);

impl Drop for NotifyProtocolOnExit {
    fn drop(&mut self) {
        self.0.notify_protocol();
    }
}

/// The engine's handle to the writer thread. Dropping it tells the thread to end.
pub(super) struct WriterThread {
    wakeups: Arc<Wakeups>,
    /// The thread, which is `None` only within [`Self::join`].
    thread: Option<JoinHandle<()>>,
    /// When the thread was given the commit whose result the engine has not seen yet.
    busy_since: Option<Instant>,
}

impl WriterThread {
    pub(super) fn start(state: WriterState) -> Result<Self> {
        let wakeups = state.mailbox.wakeups.clone();
        wakeups.reset_writer();
        let thread = spawn("writer", move || state.run())?;
        Ok(Self { wakeups, thread: Some(thread), busy_since: None })
    }

    /// When the commit in progress was handed over, or `None` if the writer is free.
    pub(super) fn busy_since(&self) -> Option<Instant> {
        self.busy_since
    }

    /// Hands a commit to the thread, which must be free.
    pub(super) fn write(&mut self, commit: Arc<Commit>) {
        assert!(self.busy_since.is_none(), "commits are written one at a time");
        self.busy_since = Some(Instant::now());
        self.wakeups.start_write(commit);
    }

    /// Records that the result of the commit in progress has arrived.
    pub(super) fn mark_free(&mut self) {
        self.busy_since = None;
    }

    /// Ends the thread, and waits until it has let go of the disk.
    pub(super) fn join(mut self) {
        let thread = self.thread.take();
        drop(self);
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        self.wakeups.end_writer();
    }
}
