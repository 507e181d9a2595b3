//! Keeps a cluster member going, by running one instance of its state machine after another.
//!
//! Each time that the member ceases to be the leader (the coordinator) or its disk fails, all that
//! is in memory is dropped, and a new instance starts from the disk, as it would after a crash. The
//! next instance never starts before the last one's disk threads and server have let go of the
//! disk. This file opens and closes the member's data, whose log is its *journal* of replicated
//! entries.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{LocalDisk, Result, member_mark};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::instance::{Ending, MemberInstance};
use super::shared::{Shared, lock, random};
use super::workers::{DiskWorkers, ShutdownGuard, ShutdownWaiter};
use crate::api::{ClusterEvent, ClusterStatus, Error, MemberState};
use crate::cluster::core::{Candidacy, EndReason, Input, Member, MemberStorage};
use crate::server::runtime::{blocking, start_maintenance};

/// The wait before a disk that has failed is opened again.
const REOPEN_AFTER: Duration = Duration::from_secs(1);
/// If an instance's disk work goes on for this long after its end, the status shows a failure.
const SHUTDOWN_WARNING: Duration = Duration::from_secs(5);

/// An instance that has been started, and the means to wait until it has let go of the disk.
pub(super) struct Started {
    instance: Arc<MemberInstance>,
    shutdown: ShutdownWaiter,
}

/// Starts each instance, and keeps what the next one must know of how the last one ended.
pub(super) struct MemberSupervisor {
    shared: Arc<Shared>,
    /// The store. It stays open from one instance to the next, unless it has failed.
    disk: Option<Arc<LocalDisk>>,
    candidacy: Candidacy,
    /// Whether the disk was found to lack acknowledged entries, and so must leave the in-sync set.
    needs_new_disk_id: bool,
}

impl MemberSupervisor {
    pub(super) fn new(shared: Arc<Shared>, candidacy: Candidacy) -> Self {
        Self { shared, disk: None, candidacy, needs_new_disk_id: false }
    }

    /// Opens the journal, and the store if it is not open, and makes a new instance the running
    /// one.
    pub(super) async fn start_instance(&mut self) -> Result<Started, Error> {
        let shared = self.shared.clone();
        let open_disk = self.disk.take();
        let candidacy = self.candidacy;
        let needs_new_disk_id = self.needs_new_disk_id;
        let (guard, shutdown) = ShutdownGuard::new();
        let start = move || {
            let disk = match open_disk {
                Some(disk) => disk,
                None => open_store(&shared)?,
            };
            let disk_id = u64::from_be_bytes(random()?);
            let seed = u64::from_be_bytes(random()?);
            let (storage, state) =
                MemberStorage::open(disk.storage().clone(), disk_id, needs_new_disk_id)?;
            member_mark::create(&shared.data)?;
            shared.publish_files(&disk)?;
            let settings = lock(&shared.settings).clone();
            let member =
                Member::new(settings, shared.keys.known(), state, candidacy, seed, Duration::ZERO);
            let workers = DiskWorkers::start(storage, &guard)?;
            let instance =
                MemberInstance::new(shared, Arc::downgrade(&disk), member, workers, guard);
            Ok((Arc::new(instance), disk))
        };
        let (instance, disk) = blocking(start).await?;
        self.disk = Some(disk);
        self.needs_new_disk_id = false;
        *lock(&self.shared.instance) = Some(instance.clone());
        Ok(Started { instance, shutdown })
    }

    /// Runs `first` and its successors until the member is stopped. It then ends the `listening`
    /// task and closes the disk.
    pub(super) async fn run(mut self, first: Started, listening: Option<JoinHandle<()>>) {
        let mut started = Ok::<_, Error>(first);
        let mut is_stopping = self.shared.is_stopping.subscribe();
        loop {
            match started {
                Ok(started) => self.run_instance(started).await,
                Err(error) => self.shared.show_failure(error.to_string()),
            }
            // The store is still open unless it has failed, and only a failed one needs a pause.
            let pause = if self.disk.is_some() { Duration::ZERO } else { REOPEN_AFTER };
            if timeout(pause, is_stopping.wait_for(|is_stopping| *is_stopping)).await.is_ok() {
                break;
            }
            started = self.start_instance().await;
        }
        if let Some(listening) = listening {
            listening.abort();
            let _ = listening.await;
        }
        if let Some(disk) = self.disk.take() {
            // If this fails, the next start only has more to read.
            let _ = blocking(move || disk.storage().close()).await;
        }
        self.shared.has_stopped.send_replace(true);
    }

    /// Runs an instance until it has ended and has let go of the disk.
    async fn run_instance(&mut self, started: Started) {
        let Started { instance, mut shutdown } = started;
        let shared = &self.shared;
        let mut is_stopping = shared.is_stopping.subscribe();
        let forward_stop = async {
            let _ = is_stopping.wait_for(|is_stopping| *is_stopping).await;
            instance.handle(Input::Stop);
            std::future::pending().await
        };
        let ending = tokio::select! {
            ending = instance.run() => ending,
            never = forward_stop => never,
        };

        let (status, was_coordinator) =
            instance.with_member(|member| (member.status(), member.is_coordinator()));
        *lock(&shared.last_status) = ClusterStatus {
            state: MemberState::Standby,
            coordinator: None,
            hears_coordinator: false,
            ..status
        };
        *lock(&shared.instance) = None;
        // A term that nobody took holds the disk too.
        drop(shared.take_term());
        if was_coordinator {
            shared.report(ClusterEvent::SteppedDown(cause(&ending)));
        }
        if timeout(SHUTDOWN_WARNING, shutdown.wait()).await.is_err() {
            shared.show_failure(format!(
                "the disk has not finished its work in {SHUTDOWN_WARNING:?}"
            ));
            shutdown.wait().await;
        }
        // One of the last disk jobs may have failed meanwhile.
        self.prepare_next(instance.ending().unwrap_or(ending), was_coordinator);
    }

    /// Decides how the next instance starts, from how the last one ended.
    fn prepare_next(&mut self, ending: Ending, was_coordinator: bool) {
        if self.candidacy != Candidacy::Passive {
            let has_failed = match &ending {
                Ending::Ended(reason) => reason.defers_next_claim(),
                Ending::DiskFailed(_) => true,
            };
            self.candidacy =
                if has_failed && was_coordinator { Candidacy::Deferred } else { Candidacy::Normal };
        }
        match ending {
            Ending::Ended(reason) => {
                self.needs_new_disk_id = matches!(reason, EndReason::RolledBack(_))
            }
            Ending::DiskFailed(error) => {
                if let Some(disk) = self.disk.take() {
                    disk.storage().end();
                }
                self.shared.show_failure(error.to_string());
            }
        }
    }
}

fn open_store(shared: &Shared) -> Result<Arc<LocalDisk>> {
    let disk = Arc::new(LocalDisk::open(&shared.data)?);
    start_maintenance(&disk)?;
    Ok(disk)
}

/// Why a coordinator stepped down, for the operator.
fn cause(ending: &Ending) -> String {
    match ending {
        Ending::Ended(EndReason::Deposed(why)) => why.clone(),
        Ending::Ended(EndReason::Resigned) => "it has given the role up".into(),
        Ending::Ended(EndReason::ServerFailed) => {
            "its server has ended, or its disk does not answer".into()
        }
        Ending::Ended(EndReason::RolledBack(other)) => format!(
            "{other} holds acknowledged data that this member lacks, as if an old copy of its disk \
             or of the role log had been put back"
        ),
        Ending::Ended(EndReason::CutOff(other)) => {
            format!("writes waited for {other}, which runs and cannot be reached from here")
        }
        Ending::DiskFailed(error) => error.to_string(),
    }
}
