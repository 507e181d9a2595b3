//! The node's calls with which an operator looks after a server's stored records: *retiring* old
//! ones from the index to the archive, *trimming* (deleting) the oldest, repairing them from
//! another server, and ending a *recovery*, in which a server that lost data waits for its peers.
//!
//! Each method passes requests to the protocol's state machine, which does the work. A change is on
//! disk when the method returns, and is refused while the disk is too full for any write. Only a
//! repair may return early, if the records that it fetches stop coming.

use std::time::Duration;

use tidepost_queues::{Effort, Fault, Flaw};
use tidepost_wire::{Place, ServerName, StreamRef};
use tokio::time::{Instant, sleep, timeout};

use super::threads::blocking;
use super::{Node, disk_full};
use crate::api::{Error, RepairError, Retired, Trimmed};
use crate::server::core::{Input, Reply};

/// How long a repair waits for a link, which it may itself have closed, and then for each step of
/// refilling the stream.
const LINK_TIMEOUT: Duration = Duration::from_secs(15);
/// How often a repair asks again while it has no link.
const POLL: Duration = Duration::from_millis(25);

impl Node {
    /// Applies the retention rules, and moves all that has an outcome and is not recent to the
    /// archive.
    pub async fn retire(&self) -> Result<Retired, Error> {
        self.check_writable().await?;
        match self.request(Input::Retire).await? {
            Reply::Retired(retired) => {
                self.settle_storage(Effort::Compress).await.map(|()| retired)
            }
            Reply::Refused(full) => Err(disk_full(full)),
            _ => Err(Error::Stopped),
        }
    }

    /// Removes a stream's records below version `before`, on this server only, and frees their
    /// space. Unless it is forced, it removes nothing while a follower needs some of them. With
    /// `dry_run` it only reports.
    pub async fn trim(
        &self,
        stream: StreamRef,
        before: u64,
        force: bool,
        dry_run: bool,
    ) -> Result<Trimmed, Error> {
        if !dry_run {
            self.check_writable().await?;
        }
        let through = before.saturating_sub(1);
        match self.request(|ticket| Input::Trim { ticket, stream, through, force, dry_run }).await?
        {
            Reply::Trimmed(trimmed) if dry_run => Ok(trimmed),
            Reply::Trimmed(trimmed) => self.settle_storage(Effort::Reclaim).await.map(|()| trimmed),
            _ => Err(Error::Stopped),
        }
    }

    /// Waits until the storage has done all the cleaning that this effort finds.
    pub(super) async fn settle_storage(&self, effort: Effort) -> Result<(), Error> {
        let disk = self.read_unsynced(|data| Ok(data.disk.clone())).await?;
        blocking(move || disk.storage().settle(effort).and_then(|()| disk.storage().account()))
            .await?;
        self.0.scrub.look_again();
        Ok(())
    }

    /// Mends the `faults` that [`Node::verify`] found, with the records of the peer `from`, as far
    /// as that has them. If the stream is broken (it has two conflicting histories), it takes that
    /// peer's history. The writes of the local branch then become dead letters, for an operator to
    /// requeue or drop.
    ///
    /// If the peer is reached through relays or bundles and does not answer soon, this returns
    /// [`RepairError::Pending`], and the repair goes on, also after a restart.
    ///
    /// With no peer it accepts the loss: the faults become gaps, and a host goes on with its own
    /// branch.
    pub async fn repair(
        &self,
        stream: StreamRef,
        from: Option<ServerName>,
        mut faults: Vec<Fault>,
    ) -> Result<(), Error> {
        self.check_writable().await?;
        // The repair needs a link to the peer, so any backoff before the next dial is ended.
        self.retry(from.clone()).await?;
        let mut changes = self.changes(Some(stream.clone()));
        let mut deadline = Instant::now() + LINK_TIMEOUT;
        // Where the peer's history ends is kept from the round that cuts the local branch. The copy
        // may be sound after that, and the next round then learns nothing of the peer.
        let mut peer_end = Place::default();
        let end = loop {
            let repair = |ticket| Input::Repair {
                ticket,
                stream: stream.clone(),
                from: from.clone(),
                faults: faults.clone(),
            };
            match self.request(repair).await? {
                Reply::Repaired(Err(RepairError::NoLink(_))) if Instant::now() < deadline => {
                    sleep(POLL).await
                }
                Reply::Repaired(Err(RepairError::Pending(peer))) => {
                    self.await_stored_repair(&stream, peer).await?;
                    break peer_end;
                }
                Reply::Repaired(result) => break result?.max(peer_end),
                Reply::Refused(full) => return Err(disk_full(full)),
                Reply::Cut(theirs) => {
                    faults.clear();
                    peer_end = theirs;
                    deadline = Instant::now() + LINK_TIMEOUT;
                }
                _ => return Err(Error::Stopped),
            }
        };
        while self.head(stream.clone(), false).await?.committed.mark.place < end {
            // If the link has gone, the rest comes when it is back.
            let Ok(changed) = timeout(LINK_TIMEOUT, changes.next()).await else { break };
            changed?;
        }
        self.0.scrub.look_again();
        Ok(())
    }

    /// Waits a while for the end of a repair through relays. No bundle comes that soon.
    async fn await_stored_repair(&self, stream: &StreamRef, peer: ServerName) -> Result<(), Error> {
        let has_relay = self.settings().await?.via(&peer).next().is_some();
        let deadline = Instant::now() + LINK_TIMEOUT;
        loop {
            let from = peer.clone();
            let repairs = self.read_synced(move |core| Ok(core.repairs_from(&from))).await?;
            let Some(repair) = repairs.into_iter().find(|repair| repair.stream == *stream) else {
                return Ok(());
            };
            match repair.failure {
                Some(why) => return Err(RepairError::Failed(why).into()),
                None if has_relay && Instant::now() < deadline => sleep(POLL).await,
                None => return Err(RepairError::Pending(peer).into()),
            }
        }
    }

    /// Writes off the receipts and kept deltas among `flaws`, which [`Node::scrub`] could not read.
    pub async fn give_up(&self, flaws: Vec<Flaw>) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::GiveUp(flaws)).await?;
        self.0.scrub.look_again();
        Ok(())
    }

    /// Ends a recovery's wait for the peers that have no link. A peer that connects later is still
    /// compared with.
    pub async fn finish_recovery(&self) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::FinishRecovery).await
    }
}
