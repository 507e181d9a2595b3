//! The threads that do a cluster member's disk work: one for its *journal* (its log of replicated
//! entries), one for its *store* (the server's database), one that checks the store for damage, and
//! one that reads snapshots of it for other members.
//!
//! Each thread runs its jobs in order, and gives each result to the `MemberInstance`, which runs
//! the member's state machine. A journal or store job that fails ends the instance. A snapshot that
//! cannot be read ends only its connection.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, mpsc};

use tidepost_queues::{LocalDisk, Result, Snapshot, StoreError};
use tidepost_wire::{SnapshotId, encode};

use super::diverged;
use super::instance::MemberInstance;
use crate::api::ClusterEvent;
use crate::cluster::core::{
    CheckJob, Input, JobResult, JournalJob, MemberStorage, SnapshotRead, StoreJob,
};
use crate::server::runtime::{catch_database_panic, spawn};

/// A token that is held by everything that may touch an instance's disk. The next instance starts
/// only when every clone has been dropped.
#[derive(Clone)]
pub(super) struct ShutdownGuard {
    _sender: tokio::sync::mpsc::Sender<()>,
}

/// Waits for the clones of one [`ShutdownGuard`].
pub(super) struct ShutdownWaiter(tokio::sync::mpsc::Receiver<()>);

impl ShutdownGuard {
    pub(super) fn new() -> (Self, ShutdownWaiter) {
        let (sender, receiver) = tokio::sync::mpsc::channel(1);
        (Self { _sender: sender }, ShutdownWaiter(receiver))
    }
}

impl ShutdownWaiter {
    /// Returns once no guard is left. It is safe to cancel.
    pub(super) async fn wait(&mut self) {
        self.0.recv().await;
    }
}

/// A snapshot that is being read for one standby.
struct OutgoingSnapshot {
    chunks: Snapshot,
    /// Keeps the directory locked. It is the last field, and so is dropped last.
    _disk: Arc<LocalDisk>,
}

/// The snapshots that are being read, by their ids.
type Snapshots = HashMap<SnapshotId, OutgoingSnapshot>;
/// A job for a thread that owns the state `S`.
type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// The queues of the threads. Dropping this ends them, once they have done their jobs.
pub(super) struct DiskWorkers {
    journal: mpsc::Sender<Job<Arc<MemberStorage>>>,
    store: mpsc::Sender<Job<Arc<MemberStorage>>>,
    scrub: mpsc::Sender<Job<Arc<MemberStorage>>>,
    snapshots: mpsc::Sender<Job<Snapshots>>,
}

impl DiskWorkers {
    pub(super) fn start(storage: MemberStorage, guard: &ShutdownGuard) -> Result<Self> {
        let storage = Arc::new(storage);
        Ok(Self {
            journal: start_worker("journal", storage.clone(), guard.clone())?,
            scrub: start_worker("scrub", storage.clone(), guard.clone())?,
            store: start_worker("replica", storage, guard.clone())?,
            snapshots: start_worker("snapshots", Snapshots::new(), guard.clone())?,
        })
    }

    pub(super) fn run_journal_job(&self, instance: Arc<MemberInstance>, job: JournalJob) {
        let _ = self
            .journal
            .send(Box::new(move |storage| run_job(&instance, || storage.journal_job(job))));
    }

    pub(super) fn run_store_job(&self, instance: Arc<MemberInstance>, job: StoreJob) {
        let _ = self.store.send(Box::new(move |storage| {
            run_job(&instance, || store_job(&instance, storage, job))
        }));
    }

    pub(super) fn run_check(&self, instance: Arc<MemberInstance>, job: CheckJob) {
        let _ = self
            .scrub
            .send(Box::new(move |storage| run_job(&instance, || Ok(storage.check_job(job)))));
    }

    /// Reads the next chunk of a snapshot, which the first call takes.
    pub(super) fn read_snapshot(&self, instance: Arc<MemberInstance>, id: SnapshotId) {
        let job = move |snapshots: &mut Snapshots| {
            let read = next_chunk(&instance, snapshots, id)
                .unwrap_or_else(|error| SnapshotRead::Unreadable(error.to_string()));
            if !matches!(read, SnapshotRead::Chunk(_)) {
                snapshots.remove(&id);
            }
            instance.handle(Input::JobDone(JobResult::SnapshotChunk(id, read)));
        };
        let _ = self.snapshots.send(Box::new(job));
    }

    /// Releases a snapshot, if it is open.
    pub(super) fn drop_snapshot(&self, id: SnapshotId) {
        let _ = self.snapshots.send(Box::new(move |snapshots| {
            snapshots.remove(&id);
        }));
    }
}

/// Starts a thread that owns `state`, and runs jobs on it until the returned queue is dropped.
fn start_worker<S: Send + 'static>(
    name: &str,
    mut state: S,
    guard: ShutdownGuard,
) -> Result<mpsc::Sender<Job<S>>> {
    let (sender, jobs) = mpsc::channel::<Job<S>>();
    spawn(name, move || {
        for job in jobs {
            job(&mut state);
        }
        // The state holds the disk open, so it goes before the guard.
        drop(state);
        drop(guard);
    })?;
    Ok(sender)
}

/// Runs a job, and gives the instance its result or its failure.
fn run_job(instance: &Arc<MemberInstance>, job: impl FnOnce() -> Result<JobResult>) {
    match catch_database_panic(job) {
        Ok(result) => instance.handle(Input::JobDone(result)),
        Err(error) => instance.fail(error),
    }
}

/// Runs a store job, with the steps around it that only a real disk needs.
fn store_job(
    instance: &MemberInstance,
    storage: &MemberStorage,
    job: StoreJob,
) -> Result<JobResult> {
    let data = &instance.shared.data;
    match job {
        StoreJob::Erase { has_diverged: true, disk } => {
            storage.apply_everything(disk)?;
            if let Some(path) = diverged::keep_aside(instance.disk()?, data)? {
                instance.shared.report(ClusterEvent::KeptAside(path));
            }
        }
        StoreJob::FinishSnapshot { .. } => diverged::name_lost_streams(instance.disk()?, data)?,
        _ => {}
    }
    let result = storage.store_job(job)?;
    if !matches!(result, JobResult::Installed) {
        instance.shared.publish_files(&*instance.disk()?)?;
    }
    Ok(result)
}

fn next_chunk(
    instance: &MemberInstance,
    snapshots: &mut Snapshots,
    id: SnapshotId,
) -> Result<SnapshotRead> {
    let snapshot = match snapshots.entry(id) {
        Entry::Occupied(begun) => begun.into_mut(),
        Entry::Vacant(vacant) => {
            let disk = instance.disk()?;
            let chunks = Snapshot::for_member(disk.storage().clone())?;
            vacant.insert(OutgoingSnapshot { chunks, _disk: disk })
        }
    };
    match snapshot.chunks.next_chunk()? {
        Some(chunk) => Ok(SnapshotRead::Chunk(encode(&chunk))),
        None => snapshot.chunks.applied().map(SnapshotRead::End).ok_or(StoreError::Closed),
    }
}
