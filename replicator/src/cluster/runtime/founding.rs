//! Naming an in-sync set from nothing: for a new cluster, and by force for one whose in-sync members are gone.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{JournalFiles, LocalDisk, ServerFiles, StandbyStore};
use tidepost_wire::RolePage;

use super::{Cluster, ClusterOptions, lock, random};
use crate::cluster::core::{MemberStorage, first_log_id, forced_role, founding_role};
use crate::server::runtime::blocking;
use crate::{Error, Forced, LogTail, Role, RoleLogError};

/// For the role log's answers to a new cluster.
const PATIENCE: Duration = Duration::from_secs(15);
/// Beyond the lease, the time in which a member that can claim has done so.
const CLAIMING: Duration = Duration::from_secs(4);

fn declined(why: impl ToString) -> Error {
    Error::Declined(why.to_string())
}

async fn in_time<T>(answer: impl Future<Output = Result<T, RoleLogError>>) -> Result<T, Error> {
    let answer = tokio::time::timeout(PATIENCE, answer).await;
    answer
        .map_err(|_| declined("the role log does not answer; check that it runs, and the way to it"))?
        .map_err(declined)
}

impl Cluster {
    /// Makes a stopped server the first member of a cluster, and writes the role log, which must be empty.
    /// After a failure it is still a server of its own, and this can be tried again with the same key.
    pub async fn found(options: &ClusterOptions, files: ServerFiles) -> Result<(), Error> {
        let ClusterOptions { data, key, settings, log, .. } = options;
        let (tail, page) = in_time(log.read()).await?;
        let role = Role::of_page(settings.role.clone(), page);
        let is_ours = role.charter().is_some_and(|charter| charter.key == key.public().to_string());
        if role.position() > 0 && !(is_ours && role.lease().is_none() && role.roster() == [&settings.member]) {
            return Err(declined("that role log is in use; give one that is empty, or does not exist yet"));
        }
        let path = data.clone();
        let prepared = blocking(move || {
            let (disk, id) = (Arc::new(LocalDisk::open(&path)?), u64::from_be_bytes(random()?));
            let open = || MemberStorage::open(disk.clone(), Arc::new(JournalFiles::open(&path)?), id, false);
            if JournalFiles::exist(&path) {
                let (_, old) = open()?;
                if old.applied != Some(old.journal.outline.head()) {
                    return Ok(None);
                }
                JournalFiles::remove(&path)?;
            }
            StandbyStore(&*disk).found(first_log_id(id), files)?;
            Ok(Some((open()?.1, disk)))
        });
        let unapplied =
            "data/journal holds entries that the store lacks; start it as a member of its old cluster first";
        let (opened, _open) = prepared.await?.ok_or_else(|| declined(unapplied))?;
        let written = in_time(log.append(&tail, &founding_role(&role, settings, &key.public(), &opened).page())).await;
        let taken = || declined("another has written to that role log just now; give one that is empty");
        written.and_then(|tail| tail.map(drop).ok_or_else(taken)).inspect_err(|_| _ = JournalFiles::remove(data))
    }

    /// Makes this member the only one in sync, so that it takes the role with what it has. It first waits out the
    /// lease, and declines if another member holds or takes the role.
    pub async fn recover(&self, dry_run: bool) -> Result<Forced, Error> {
        let (hub, settings) = (self.hub(), lock(&self.hub().settings).clone());
        let role_of = |(tail, page): (LogTail, RolePage)| (tail, Role::of_page(settings.role.clone(), page));
        let fit_disk = || {
            let (opened, is_coordinator, status) =
                hub.life()?.look(|member| (member.storage_state(), member.is_coordinator(), member.status()));
            match status.coordinator {
                _ if is_coordinator => Err(declined(
                    "this member is the coordinator; to stop waiting for a member that is gone, run `tidepost cluster remove`",
                )),
                Some(holder) if status.hears_coordinator => Err(is_alive(&holder)),
                _ if opened.applied.is_none() => Err(declined(
                    "this member has no whole copy of the data; run this on one that has, or restore a backup",
                )),
                _ => Ok(opened),
            }
        };
        fit_disk()?;
        let (_, before) = role_of(hub.in_time(hub.log.read()).await.map_err(declined)?);
        if before.position() > 0 && before.charter().is_none_or(|charter| charter.key != hub.key.public().to_string()) {
            return Err(declined("the role log is another cluster's; correct cluster.roles"));
        }
        let lease = before.lease().map_or(Duration::ZERO, |lease| Duration::from_millis(lease.millis));
        tokio::time::sleep(lease + CLAIMING.min(2 * settings.lease)).await;
        let (tail, role) = role_of(hub.in_time(hub.log.read()).await.map_err(declined)?);
        let opened = fit_disk()?;
        if let Some(holder) = role.holder().filter(|_| role.lease_position() != before.lease_position()) {
            return Err(is_alive(holder));
        }
        let crate::cluster::core::ForcedRole { role: next, may_lose } =
            forced_role(&role, &settings, &hub.key.public(), &opened);
        if !dry_run && hub.in_time(hub.log.append(&tail, &next.page())).await.map_err(declined)?.is_none() {
            return Err(declined("another member has written to the role log just now; see `tidepost cluster status`"));
        }
        let was_in_sync = role.charter().into_iter().flat_map(|charter| charter.in_sync.keys().cloned()).collect();
        let head = opened.journal.outline.head();
        Ok(Forced { was_in_sync, may_lose, head: head.number, head_epoch: head.tenure.epoch })
    }
}

fn is_alive(holder: &tidepost_wire::MemberName) -> Error {
    declined(format!(
        "{holder} is running as the coordinator, so nothing was done; see `tidepost cluster status` there"
    ))
}
