//! The node's calls with which an operator controls a server's queues of *deltas* (atomic writes)
//! and its links to other servers: pausing, closing a link, redialling, and dropping or requeueing.
//! A *dead letter* is an accepted delta that did not commit, and a stream's *host* is the server
//! that orders its writes.
//!
//! Each method only passes a request to the protocol's state machine, which does the work. A change
//! is on disk when the method returns, and is refused while the disk is too full for any write.
//! `retry` and a dry run store nothing, and so are not refused for that.

use tidepost_queues::Effort;
use tidepost_wire::{DeltaId, ServerName, StreamRef};

use super::Node;
use crate::api::{Amended, Amendment, Error};
use crate::server::core::{Input, Reply};

/// The most ids that are handed to the protocol at a time, so that other work gets a turn.
const IDS_PER_REQUEST: usize = 8192;

impl Node {
    /// Stops or resumes the applying of deltas. A pause outlasts restarts. Queueing and acking go
    /// on.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::Pause(paused)).await
    }

    /// Closes a peer's link and keeps it closed, or releases it. A hold outlasts restarts. Queueing
    /// goes on.
    pub async fn set_held(&self, peer: ServerName, held: bool) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::Hold(peer, held)).await
    }

    /// Records that an operator has been told of the dead letters of one host, or with `None` of
    /// all. `made` is the [`Status::dead_letters_made`](crate::Status::dead_letters_made) from
    /// before they were listed.
    pub async fn mark_reported(&self, host: Option<ServerName>, made: u64) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::Reported(host, made)).await
    }

    /// Ends the backoff before the next dial or resend, for one peer or with `None` for all.
    pub async fn retry(&self, peer: Option<ServerName>) -> Result<(), Error> {
        self.apply(Input::Retry(peer)).await
    }

    /// Drops or requeues these deltas in order, and returns what became of each. The list ends
    /// early after one that [stops the rest](Amended::stops_the_rest). With `dry_run` nothing
    /// changes.
    pub async fn amend(
        &self,
        amendment: Amendment,
        ids: &[DeltaId],
        dry_run: bool,
    ) -> Result<Vec<Amended>, Error> {
        if !dry_run {
            self.check_writable().await?;
        }
        let mut results = Vec::with_capacity(ids.len());
        while results.len() < ids.len() && !results.last().is_some_and(Amended::stops_the_rest) {
            let ids = ids[results.len()..].iter().take(IDS_PER_REQUEST).copied().collect();
            match self.request(|ticket| Input::Amend { ticket, amendment, ids, dry_run }).await? {
                Reply::Amended(more) => results.extend(more),
                _ => return Err(Error::Stopped),
            }
        }
        Ok(results)
    }

    /// Deletes this server's copy of a stream. If its host still offers it and it is still
    /// followed, it is copied anew. This does nothing to a stream that is hosted here.
    pub async fn forget(&self, stream: StreamRef) -> Result<(), Error> {
        self.check_writable().await?;
        self.request(|ticket| Input::Forget(ticket, stream)).await?;
        self.settle_storage(Effort::Reclaim).await
    }

    /// Gives up on a server that is no longer a peer. The deltas for it that have no outcome become
    /// dead letters whose outcome is unknown. This does nothing if the server is still a peer.
    pub async fn abandon(&self, name: &ServerName) -> Result<(), Error> {
        self.check_writable().await?;
        // Each request does a bounded part of the work, and `Again` means that more is left.
        while self.request(|ticket| Input::Abandon(ticket, name.clone())).await? == Reply::Again {}
        Ok(())
    }
}
