//! Retiring, trimming, repairing and recovering, as an operator asks for them. Each is on disk when it returns.

use std::time::Duration;

use tidepost_queues::{Fault, Flaw};
use tidepost_wire::{Place, ServerName, StreamRef};
use tokio::time::{Instant, sleep, timeout};

use super::{Error, Node};
use crate::server::core::{Input, Reply};
use crate::{RepairError, Retired, Trimmed};

/// A repair waits this long for a link, which it may itself have closed, and for each step of a copy's filling.
const LINK_PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(25);

impl Node {
    /// Applies the retention rules, and moves all that is settled and not recent to the archive.
    pub async fn retire(&self) -> Result<Retired, Error> {
        self.check_writable().await?;
        match self.ask(Input::Retire).await? {
            Reply::Retired(retired) => Ok(retired),
            Reply::Refused(full) => Err(Error::Unavailable { cause: full.to_string(), disk_full: true }),
            _ => Err(Error::Stopped),
        }
    }

    /// Removes a stream's records below version `before`, on this server only, and gives back their space.
    /// Unless it is forced, it removes nothing while a follower needs some of them.
    pub async fn trim(&self, stream: StreamRef, before: u64, force: bool, dry_run: bool) -> Result<Trimmed, Error> {
        if !dry_run {
            self.check_writable().await?;
        }
        match self
            .ask(|ticket| Input::Trim { ticket, stream, through: before.saturating_sub(1), force, dry_run })
            .await?
        {
            Reply::Trimmed(trimmed) => Ok(trimmed),
            _ => Err(Error::Stopped),
        }
    }

    /// Mends the `faults` that [`Node::verify`] found with the runs of a peer, as far as it has them. If the stream is
    /// broken it takes that peer's history, and the deltas of the branch here become dead letters.
    ///
    /// With no peer it gives up: the faults become gaps, and a host goes on with its own branch.
    pub async fn repair(
        &self,
        stream: StreamRef,
        from: Option<ServerName>,
        mut faults: Vec<Fault>,
    ) -> Result<(), Error> {
        self.check_writable().await?;
        self.retry(from.clone()).await?;
        let (mut changes, mut deadline) = (self.changes(Some(stream.clone())), Instant::now() + LINK_PATIENCE);
        // A copy may be sound as soon as its branch is cut, and the next round then learns nothing of the peer.
        let mut end = Place::default();
        end = loop {
            let repair =
                |ticket| Input::Repair { ticket, stream: stream.clone(), from: from.clone(), faults: faults.clone() };
            match self.ask(repair).await? {
                Reply::Repaired(Err(RepairError::NoLink(_))) if Instant::now() < deadline => sleep(POLL).await,
                Reply::Repaired(result) => break result?.max(end),
                Reply::Refused(full) => return Err(Error::Unavailable { cause: full.to_string(), disk_full: true }),
                Reply::Cut(theirs) => (faults, end, deadline) = (Vec::new(), theirs, Instant::now() + LINK_PATIENCE),
                _ => return Err(Error::Stopped),
            }
        };
        while self.head(stream.clone(), false).await?.committed.mark.place < end {
            // If the link has gone, the rest comes when it is back.
            let Ok(changed) = timeout(LINK_PATIENCE, changes.next()).await else { break };
            changed?;
        }
        Ok(())
    }

    /// Stops counting on the receipts and kept deltas among these, which [`Node::scrub`] could not read.
    pub async fn give_up(&self, flaws: Vec<Flaw>) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::GiveUp(flaws)).await
    }

    /// Ends a recovery's wait for the peers that have no link. One that comes later is still compared with.
    pub async fn finish_recovery(&self) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::FinishRecovery).await
    }
}
