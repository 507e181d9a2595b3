//! The threads that work on a member's disk: one on the journal, one on the store, and one that reads snapshots.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use tidepost_queues::filesystem::Replacement;
use tidepost_queues::{Backup, Parts, Result, StandbyStore, StoreError};
use tidepost_wire::{LogId, encode};

use super::life::{Grip, Life};
use crate::ClusterEvent;
use crate::cluster::core::{Input, JobResult, JournalJob, MemberStorage, SnapshotRead, StoreJob};
use crate::server::core::ConnectionId;
use crate::server::runtime::spawn;

/// Each with the stamp at which it stands, once that has been read.
type Snapshots = HashMap<ConnectionId, (Parts, Option<LogId>)>;
type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Dropping it ends the threads, once they have done what they were given.
pub(super) struct Lanes {
    journal: mpsc::Sender<Job<Arc<MemberStorage>>>,
    store: mpsc::Sender<Job<Arc<MemberStorage>>>,
    snapshots: mpsc::Sender<Job<Snapshots>>,
}

fn lane<S: Send + 'static>(name: &str, mut state: S, grip: Grip) -> Result<mpsc::Sender<Job<S>>> {
    let (sender, jobs) = mpsc::channel::<Job<S>>();
    let work = move || {
        jobs.into_iter().for_each(|job| job(&mut state));
        drop((state, grip));
    };
    spawn(name, work).map(|_| sender)
}

fn finish(life: &Arc<Life>, job: impl FnOnce() -> Result<JobResult>) {
    // A panic in the database would otherwise leave the member waiting for ever.
    match catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|_| Err(StoreError::io("write", "the database failed"))) {
        Ok(done) => life.tell(Input::JobDone(done)),
        Err(error) => life.fail(error),
    }
}

impl Lanes {
    pub(super) fn start(storage: MemberStorage, grip: &Grip) -> Result<Self> {
        let storage = Arc::new(storage);
        Ok(Self {
            journal: lane("journal", storage.clone(), grip.clone())?,
            store: lane("replica", storage, grip.clone())?,
            snapshots: lane("snapshots", Snapshots::new(), grip.clone())?,
        })
    }

    pub(super) fn journal(&self, life: Arc<Life>, job: JournalJob) {
        let _ = self.journal.send(Box::new(move |storage| finish(&life, || storage.journal_job(job))));
    }

    pub(super) fn store(&self, life: Arc<Life>, job: StoreJob) {
        let _ = self.store.send(Box::new(move |storage| finish(&life, || store_job(&life, storage, job))));
    }

    pub(super) fn read_part(&self, life: Arc<Life>, connection: ConnectionId) {
        let read = move |snapshots: &mut Snapshots| {
            let part = next_part(&life, snapshots, connection);
            let part = part.unwrap_or_else(|error| SnapshotRead::Unreadable(error.to_string()));
            if !matches!(part, SnapshotRead::Chunk(_)) {
                snapshots.remove(&connection);
            }
            life.tell(Input::JobDone(JobResult::SnapshotChunk(connection, part)));
        };
        let _ = self.snapshots.send(Box::new(read));
    }

    pub(super) fn drop_snapshot(&self, connection: ConnectionId) {
        let _ = self.snapshots.send(Box::new(move |snapshots| drop(snapshots.remove(&connection))));
    }
}

fn store_job(life: &Life, storage: &MemberStorage, job: StoreJob) -> Result<JobResult> {
    if let StoreJob::Erase { has_diverged, .. } = job {
        life.disk()?.interrupt_backups();
        has_diverged.then(|| keep_aside(life)).transpose()?;
    }
    let done = storage.store_job(job)?;
    if !matches!(done, JobResult::Installed) {
        life.hub.publish_files(&*life.disk()?)?;
    }
    Ok(done)
}

/// If this fails, nothing is erased.
fn keep_aside(life: &Life) -> Result<()> {
    let Some(files) = StandbyStore(&*life.disk()?).files()? else { return Ok(()) };
    let (data, now) = (&life.hub.data, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let path = data.join(format!("diverged-{}.backup", now.as_millis()));
    let mut backup = Backup::start(life.disk()?, &files)?;
    let mut write = || {
        // Under one name at every try, so that what a crash left of the last try is removed.
        let kept = Replacement::begin(&data.join("diverged.backup"))?;
        backup.try_for_each(|piece| kept.file().write_all(&piece))?;
        kept.finish_as(&path)
    };
    write().map_err(|error| {
        StoreError::io(format_args!("keep this member's diverged data as {}", path.display()), error)
    })?;
    life.hub.report(ClusterEvent::KeptAside(path));
    Ok(())
}

fn next_part(life: &Life, snapshots: &mut Snapshots, connection: ConnectionId) -> Result<SnapshotRead> {
    let (parts, stamp) = match snapshots.entry(connection) {
        Entry::Occupied(begun) => begun.into_mut(),
        Entry::Vacant(place) => place.insert((Parts::of(life.disk()?)?, None)),
    };
    match parts.next_part()? {
        Some(mut part) => {
            *stamp = stamp.or(part.take_log_id());
            Ok(SnapshotRead::Chunk(encode(&part)))
        }
        None => stamp.map(SnapshotRead::End).ok_or(StoreError::Closed),
    }
}
