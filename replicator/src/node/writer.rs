//! The threads that work on the disk: one writes commits, and one gives back space.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tidepost_queues::{Commit, LocalDisk, Result, StoreError, Writer};

use super::mailbox::{Mailbox, Message};

/// How often an idle writer measures the free space. A busy one does after each commit.
const MEASURE_EVERY: Duration = Duration::from_millis(200);
const TIDY_EVERY: Duration = Duration::from_millis(500);

pub(super) struct WriterThread {
    commits: Sender<Arc<Commit>>,
    thread: JoinHandle<()>,
    /// When it was given the commit that it has not answered.
    pub(super) busy_since: Option<Instant>,
}

impl WriterThread {
    pub(super) fn start(disk: &Arc<LocalDisk>, data: PathBuf, opening: u64, mailbox: Mailbox) -> Result<Self> {
        let (mut writer, (commits, to_write)) = (Writer::new(disk.clone()), mpsc::channel::<Arc<Commit>>());
        let thread = spawn("writer", move || {
            loop {
                let written = match to_write.recv_timeout(MEASURE_EVERY) {
                    Ok(commit) => {
                        let began = Instant::now();
                        // A panic in the database would otherwise leave the engine waiting for ever.
                        let result = catch_unwind(AssertUnwindSafe(|| writer.write(&commit)));
                        Some((
                            result.unwrap_or_else(|_| Err(StoreError::io("write", "the database failed"))),
                            began.elapsed(),
                        ))
                    }
                    Err(RecvTimeoutError::Timeout) => None,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                mailbox.post(Message::Writer { opening, free_bytes: LocalDisk::free_bytes(&data).ok(), written });
            }
        })?;
        Ok(Self { commits, thread, busy_since: None })
    }

    pub(super) fn write(&mut self, commit: Arc<Commit>) -> Result<()> {
        self.busy_since = Some(Instant::now());
        self.commits.send(commit).map_err(|_| StoreError::io("write", "the writer has ended"))
    }

    /// Waits until it has let go of the disk.
    pub(super) fn finish(self) {
        drop(self.commits);
        let _ = self.thread.join();
    }
}

/// Tidies the disk for as long as it is open.
pub(super) fn start_tidying(disk: Weak<LocalDisk>) -> Result<()> {
    let tidy = move || {
        while let Some(disk) = disk.upgrade() {
            // A failure that matters fails the next commit too. Otherwise only some space stays in use.
            let _ = disk.tidy();
            drop(disk);
            thread::sleep(TIDY_EVERY);
        }
    };
    spawn("tidier", tidy).map(drop)
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(|error| StoreError::io("start a thread", error))
}
