//! The two operations that start a cluster which has no coordinator (leader): founding it from a
//! single server, and recovering it by force when its up-to-date members are gone.
//!
//! The *role log* is the external log that holds the lease and the *in-sync set*, the disks that
//! may claim the lease. Both operations put this member's disk in that set alone, by one
//! conditional append, so they fail if anyone else writes meanwhile. Founding also gives the data
//! directory a *journal*, the log of replicated entries, and so makes it a member's.

use std::path::Path;
use std::time::Duration;

use tidepost_queues::{Disk, Journal, LocalDisk, ServerFiles, StoreError, member_mark};
use tidepost_wire::{MemberName, RoleName};

use super::shared::{lock, random};
use super::{Cluster, ClusterOptions};
use crate::api::{Error, Forced};
use crate::cluster::core::{MemberStorage, StorageState, forced_role, founding_role};
use crate::cluster::lease::{LogTail, Role, RoleLogError};
use crate::server::runtime::blocking;

/// The time limit for each call to the role log while a cluster is founded.
const FOUNDING_TIMEOUT: Duration = Duration::from_secs(15);
/// A member that can claim the role has done so within this time after the lease has run out.
const CLAIM_TIME: Duration = Duration::from_secs(4);

impl Cluster {
    /// Makes a stopped server the first member of a cluster, and writes the role log, which must be
    /// empty. `files` are what the other members will be given.
    ///
    /// After a failure it is still a single server, and this can be tried again with the same key.
    pub async fn found(options: &ClusterOptions, files: ServerFiles) -> Result<(), Error> {
        let ClusterOptions { data, key, settings, log, .. } = options;
        let (tail, page) = with_founding_timeout(log.read()).await?;
        let role = Role::of_page(settings.role.clone(), page);
        // An earlier try may have written its page, and then failed or lost the answer.
        let is_earlier_try =
            role.charter().is_some_and(|charter| charter.key == key.public().to_string())
                && role.lease().is_none()
                && role.roster() == [&settings.member];
        if role.position() > 0 && !is_earlier_try {
            return Err(declined(
                "that role log is in use; give one that is empty, or does not exist yet",
            ));
        }
        let path = data.clone();
        // The open disk keeps the directory locked until the role log is written.
        let (storage, _disk) = blocking(move || start_journal(&path, files)).await?;
        let page = founding_role(&role, settings, &key.public(), &storage).page();
        let error = match with_founding_timeout(log.append(&tail, &page)).await {
            Ok(Some(_)) => return Ok(()),
            Ok(None) => {
                declined("another has written to that role log just now; give one that is empty")
            }
            Err(error) => error,
        };
        // Without its mark, the directory is a single server's again.
        let _ = member_mark::remove(data);
        Err(error)
    }

    /// Makes this member the only one in sync, so that it takes the role with whatever it has.
    ///
    /// It first waits out the lease, and declines if another member holds or takes the role. With
    /// `dry_run` it changes nothing, and only reports what would happen.
    pub async fn recover(&self, dry_run: bool) -> Result<Forced, Error> {
        let shared = self.shared();
        let settings = lock(&shared.settings).clone();
        // This first call only fails early, before the wait for the lease.
        self.storage_for_recovery()?;
        let (tail, before) = self.read_role(&settings.role).await?;
        if before.position() > 0
            && before.charter().is_none_or(|charter| !shared.keys.known().contains(&charter.key))
        {
            return Err(declined("the role log is another cluster's; correct cluster.roles"));
        }

        // A steady coordinator renews its lease in the log only when another has written there.
        if before.lease().is_some() {
            shared.append_log(&tail, &before.amended([]).page()).await.map_err(declined)?;
        }
        let lease =
            before.lease().map_or(Duration::ZERO, |lease| Duration::from_millis(lease.millis));
        tokio::time::sleep(lease + CLAIM_TIME.min(2 * settings.lease)).await;
        let (tail, role) = self.read_role(&settings.role).await?;
        let storage = self.storage_for_recovery()?;
        if let Some(holder) = role.holder()
            && role.lease_position() != before.lease_position()
        {
            return Err(coordinator_is_running(holder));
        }

        if let Some(charter) = role.charter() {
            shared.use_key(&charter.key);
        }
        let key = shared.keys.active().0.public();
        let forced = forced_role(&role, &settings, &key, &storage);
        if !dry_run
            && shared.append_log(&tail, &forced.role.page()).await.map_err(declined)?.is_none()
        {
            return Err(declined(
                "another member has written to the role log just now; see `tidepost cluster status`",
            ));
        }
        let was_in_sync = role
            .charter()
            .into_iter()
            .flat_map(|charter| charter.in_sync.keys().cloned())
            .collect();
        let head = storage.journal.outline.head();
        Ok(Forced {
            was_in_sync,
            may_lose: forced.may_lose,
            head: head.number,
            head_epoch: head.tenure.epoch,
        })
    }

    async fn read_role(&self, name: &RoleName) -> Result<(LogTail, Role), Error> {
        let (tail, page) = self.shared().read_log().await.map_err(declined)?;
        Ok((tail, Role::of_page(name.clone(), page)))
    }

    /// What this member's disk holds. It fails if a coordinator runs, or the store is not whole.
    fn storage_for_recovery(&self) -> Result<StorageState, Error> {
        self.shared().instance()?.with_member(|member| {
            let status = member.status();
            let storage = member.storage_state();
            if member.is_coordinator() {
                Err(declined(
                    "this member is the coordinator; to stop waiting for a member that is gone, \
                     run `tidepost cluster remove`",
                ))
            } else if let Some(holder) = status.coordinator.filter(|_| status.hears_coordinator) {
                Err(coordinator_is_running(&holder))
            } else if storage.applied.is_none() {
                Err(declined(
                    "this member has no whole copy of the data; run this on one that has, or restore a backup",
                ))
            } else {
                Ok(storage)
            }
        })
    }
}

/// Stores `files` in a server's data, and makes it the first member's of a new cluster. All entries
/// that it had from an earlier cluster are applied.
fn start_journal(data: &Path, files: ServerFiles) -> Result<(StorageState, LocalDisk), StoreError> {
    let disk = LocalDisk::open(data)?;
    Journal::leave(disk.storage())?;
    disk.commit(&files.to_transaction())?;
    let id = u64::from_be_bytes(random()?);
    let (_, state) = MemberStorage::open(disk.storage().clone(), id, false)?;
    member_mark::create(data)?;
    Ok((state, disk))
}

async fn with_founding_timeout<T>(
    answer: impl Future<Output = Result<T, RoleLogError>>,
) -> Result<T, Error> {
    match tokio::time::timeout(FOUNDING_TIMEOUT, answer).await {
        Ok(answer) => answer.map_err(declined),
        Err(_) => {
            Err(declined("the role log does not answer; check that it runs, and the way to it"))
        }
    }
}

fn declined(why: impl ToString) -> Error {
    Error::Declined(why.to_string())
}

fn coordinator_is_running(holder: &MemberName) -> Error {
    declined(format!(
        "{holder} is running as the coordinator, so nothing was done; see `tidepost cluster status` there"
    ))
}
