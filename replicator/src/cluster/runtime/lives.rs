//! Keeps a member going. Each time that it loses the role or its disk fails, all that is in memory is dropped, and it
//! starts afresh from its disk, as it would after a crash.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{JournalFiles, LocalDisk, Result, StandbyStore};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::lanes::Lanes;
use super::life::{Ending, Grip, Life};
use super::{Hub, lock, random};
use crate::cluster::core::{Candidacy, EndReason, Input, Member, MemberStorage};
use crate::server::runtime::{blocking, start_tidying};
use crate::{ClusterEvent, ClusterStatus, Error, MemberState};

/// The wait before a disk that has failed is opened again.
const REOPEN_AFTER: Duration = Duration::from_secs(1);
/// If the last life's work has not ended by then, the status says so.
const LETTING_GO: Duration = Duration::from_secs(5);

/// A life, and the end of a channel that closes when it has let go of the disk.
pub(super) struct Begun(Arc<Life>, mpsc::Receiver<()>);

pub(super) struct Lives {
    hub: Arc<Hub>,
    /// It stays open from one life to the next, unless it has failed.
    disk: Option<Arc<LocalDisk>>,
    candidacy: Candidacy,
    needs_new_disk_id: bool,
}

impl Hub {
    pub(super) fn publish_files(&self, disk: &LocalDisk) -> Result<()> {
        let replica = StandbyStore(disk);
        if let Some(files) = replica.applied()?.and(replica.files()?) {
            self.files.send_if_modified(|known| known.replace(files.clone()) != Some(files));
        }
        Ok(())
    }
}

impl Lives {
    pub(super) fn new(hub: Arc<Hub>, is_passive: bool) -> Self {
        Self {
            hub,
            disk: None,
            candidacy: if is_passive { Candidacy::Passive } else { Candidacy::Normal },
            needs_new_disk_id: false,
        }
    }

    pub(super) async fn begin(&mut self) -> Result<Begun, Error> {
        let (hub, disk, candidacy, needs_new_disk_id) =
            (self.hub.clone(), self.disk.take(), self.candidacy, self.needs_new_disk_id);
        let (grip, let_go) = mpsc::channel(1);
        let life = blocking(move || {
            let disk = disk.map_or_else(|| open_disk(&hub), Ok)?;
            let (files, [id, seed]) =
                (Arc::new(JournalFiles::open(&hub.data)?), [random()?, random()?].map(u64::from_be_bytes));
            let (storage, opened) = MemberStorage::open(disk.clone(), files, id, needs_new_disk_id)?;
            hub.publish_files(&disk)?;
            let settings = lock(&hub.settings).clone();
            let (member, grip) =
                (Member::new(settings, &hub.key.public(), opened, candidacy, seed, Duration::ZERO), Grip(grip));
            let lanes = Lanes::start(storage, &grip)?;
            Ok((Arc::new(Life::new(hub, Arc::downgrade(&disk), member, lanes, grip)), disk))
        });
        let (life, disk) = life.await?;
        (self.disk, self.needs_new_disk_id) = (Some(disk), false);
        *lock(&self.hub.life) = Some(life.clone());
        Ok(Begun(life, let_go))
    }

    pub(super) async fn run(mut self, first: Begun, listening: Option<JoinHandle<()>>) {
        let (mut begun, mut is_stopping) = (Ok::<_, Error>(first), self.hub.is_stopping.subscribe());
        loop {
            match begun {
                Ok(begun) => self.live(begun).await,
                Err(error) => self.hub.fail(error.to_string()),
            }
            let pause = if self.disk.is_some() { Duration::ZERO } else { REOPEN_AFTER };
            if timeout(pause, is_stopping.wait_for(|is_stopping| *is_stopping)).await.is_ok() {
                break;
            }
            begun = self.begin().await;
        }
        if let Some(listening) = listening {
            listening.abort();
            let _ = listening.await;
        }
        if let Some(disk) = self.disk.take() {
            disk.end_backups();
            // If this fails, the next start only has more to read.
            let _ = blocking(move || disk.close()).await;
        }
        self.hub.has_stopped.send_replace(true);
    }

    async fn live(&mut self, Begun(life, mut let_go): Begun) {
        let (hub, mut is_stopping) = (&self.hub, self.hub.is_stopping.subscribe());
        let stop = async {
            drop(is_stopping.wait_for(|is_stopping| *is_stopping).await);
            life.tell(Input::Stop);
            std::future::pending().await
        };
        let ending = tokio::select! {
            ending = life.run() => ending,
            never = stop => never,
        };
        let (status, has_led) = life.look(|member| (member.status(), member.is_coordinator()));
        *lock(&hub.last_status) =
            ClusterStatus { state: MemberState::Standby, coordinator: None, hears_coordinator: false, ..status };
        *lock(&hub.life) = None;
        let untaken = lock(&hub.term).take();
        drop(untaken);
        if has_led {
            hub.report(ClusterEvent::SteppedDown(cause(&ending)));
        }
        if timeout(LETTING_GO, let_go.recv()).await.is_err() {
            hub.fail(format!("the disk has not finished its work in {LETTING_GO:?}"));
            let_go.recv().await;
        }
        let ending = life.ending().unwrap_or(ending);
        if self.candidacy != Candidacy::Passive {
            let has_failed = matches!(ending, Ending::DiskFailed(_) | Ending::Ended(EndReason::ServerFailed));
            self.candidacy = if has_failed && has_led { Candidacy::Deferred } else { Candidacy::Normal };
        }
        match ending {
            Ending::Ended(end) => self.needs_new_disk_id = matches!(end, EndReason::RolledBack(_)),
            Ending::DiskFailed(error) => {
                self.disk.take().inspect(|disk| disk.end_backups());
                hub.fail(error.to_string());
            }
        }
    }
}

fn open_disk(hub: &Hub) -> Result<Arc<LocalDisk>> {
    let disk = Arc::new(LocalDisk::open(&hub.data)?);
    // The journal is written before any row is, so this cannot wait for the first commit.
    disk.raise_format()?;
    start_tidying(Arc::downgrade(&disk)).map(|()| disk)
}

fn cause(ending: &Ending) -> String {
    match ending {
        Ending::Ended(EndReason::Deposed(why)) => why.clone(),
        Ending::Ended(EndReason::Resigned) => "it has given the role up".into(),
        Ending::Ended(EndReason::ServerFailed) => "its server has ended, or its disk does not answer".into(),
        Ending::Ended(EndReason::RolledBack(other)) => {
            format!(
                "{other} holds acknowledged data that this member lacks, as if an old copy of its disk had been put back"
            )
        }
        Ending::DiskFailed(error) => error.to_string(),
    }
}
