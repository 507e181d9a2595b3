//! The threads that work on the disk: one writes commits, and one gives back space.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tidepost_queues::{Commit, CommitNumber, Durable, LocalDisk, Result, StoreError, Writer};

use super::bells::{Bells, Call};
use super::engine::Seat;
use super::mailbox::{Mailbox, Message};
use crate::cluster::runtime::Replication;

/// The free space is measured this often, and whenever this much has been written.
const MEASURE_EVERY: Duration = Duration::from_millis(200);
const MEASURE_BYTES: u64 = 32 << 10;
const TIDY_EVERY: Duration = Duration::from_millis(500);

pub(super) struct WriterThread {
    bells: Arc<Bells>,
    thread: Option<JoinHandle<()>>,
    /// When it was given the commit that it has not answered.
    pub(super) busy_since: Option<Instant>,
}

impl WriterThread {
    /// What it has to tell goes to the mailbox under the number of this opening of the data.
    pub(super) fn start(
        (mut writer, replication): (Writer, Option<Replication>),
        data: PathBuf,
        (opening, mailbox): (u64, Mailbox),
        seat: Weak<Seat>,
    ) -> Result<Self> {
        let bells = mailbox.bells.clone();
        let (mut measured_at, mut unmeasured_bytes) = (Instant::now(), 0);
        bells.let_writer_end(false);
        let thread = spawn("writer", move || {
            let _farewell = Farewell(mailbox.bells.clone());
            loop {
                let written = match mailbox.bells.wait_as_writer(MEASURE_EVERY) {
                    Call::Write(commit) => {
                        unmeasured_bytes += commit.bytes();
                        let written = timed_write(&mut writer, replication.as_ref(), &commit);
                        mailbox.bells.written();
                        Some(written)
                    }
                    // A server whose files have been removed says so with no write to find it out.
                    Call::Step if measured_at.elapsed() >= MEASURE_EVERY => match writer.check_in_place() {
                        Err(error @ StoreError::Removed(_)) => Some((Err(error), Duration::ZERO)),
                        _ => None,
                    },
                    Call::Step => None,
                    Call::End => return,
                };
                let mut free_bytes = None;
                if unmeasured_bytes >= MEASURE_BYTES || measured_at.elapsed() >= MEASURE_EVERY {
                    (free_bytes, measured_at, unmeasured_bytes) =
                        (LocalDisk::free_bytes(&data).ok(), Instant::now(), 0);
                }
                mailbox.post_silently(Message::Writer { opening, free_bytes, written });
                if !seat.upgrade().is_some_and(|seat| seat.step_in()) {
                    mailbox.bells.ring_for_protocol();
                }
            }
        })?;
        Ok(Self { bells, thread: Some(thread), busy_since: None })
    }

    pub(super) fn write(&mut self, commit: Arc<Commit>) {
        self.busy_since = Some(Instant::now());
        self.bells.hand_over(commit);
    }

    /// Waits until it has let go of the disk.
    pub(super) fn finish(mut self) {
        let thread = self.thread.take();
        drop(self);
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        self.bells.let_writer_end(true);
    }
}

/// News is rung to the writer, so if that panics in the engine the protocol's thread must be told.
struct Farewell(Arc<Bells>);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.ring_for_protocol();
    }
}

fn timed_write(
    writer: &mut Writer,
    replication: Option<&Replication>,
    commit: &Commit,
) -> (Result<Durable<CommitNumber>>, Duration) {
    let began = Instant::now();
    // A panic in the database would otherwise leave the engine waiting for ever.
    let result = catch_unwind(AssertUnwindSafe(|| match replication {
        Some(replication) => replication.write(writer, commit),
        None => writer.write(commit),
    }));
    (result.unwrap_or_else(|_| Err(StoreError::io("write", "the database failed"))), began.elapsed())
}

/// Tidies the disk for as long as it is open.
pub(crate) fn start_tidying(disk: Weak<LocalDisk>) -> Result<()> {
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

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(|error| StoreError::io("start a thread", error))
}
