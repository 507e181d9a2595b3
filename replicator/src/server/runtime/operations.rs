//! What an operator does to a node's queues and links. Each is on disk when it returns.

use tidepost_wire::{DeltaId, ServerName, StreamRef};

use super::{Error, Node};
use crate::server::core::{Input, Reply};
use crate::{Amended, Amendment};

/// The ids that are handed to the protocol at a time.
const IDS: usize = 8192;

impl Node {
    /// Stops or resumes applying, across restarts too. Queueing and acking go on.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::Pause(paused)).await
    }

    /// Closes a peer's link and keeps it closed, across restarts too, or ends that. Queueing goes on.
    pub async fn set_held(&self, peer: ServerName, held: bool) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::Hold(peer, held)).await
    }

    /// Takes note, across restarts too, that an operator has been told of the dead letters of one host or of all.
    /// `made` is the [`crate::Status::dead_letters_made`] from before they were listed.
    pub async fn mark_reported(&self, host: Option<ServerName>, made: u64) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::Reported(host, made)).await
    }

    /// Ends the wait for the next dial or resend, of one peer or of all.
    pub async fn retry(&self, peer: Option<ServerName>) -> Result<(), Error> {
        self.tell(Input::Retry(peer)).await
    }

    /// Drops or requeues these deltas in turn, and tells what became of each. The answer ends early
    /// after one that [stops the rest](Amended::stops_the_rest).
    pub async fn amend(&self, amendment: Amendment, ids: &[DeltaId], dry_run: bool) -> Result<Vec<Amended>, Error> {
        if !dry_run {
            self.check_writable().await?;
        }
        let mut results = Vec::with_capacity(ids.len());
        while results.len() < ids.len() && !results.last().is_some_and(Amended::stops_the_rest) {
            let ids = ids[results.len()..].iter().take(IDS).copied().collect();
            match self.ask(|ticket| Input::Amend { ticket, amendment, ids, dry_run }).await? {
                Reply::Amended(more) => results.extend(more),
                _ => return Err(Error::Stopped),
            }
        }
        Ok(results)
    }

    /// Deletes the copy of a stream. If its host still offers it and it is still followed, it is
    /// copied anew. For a stream that is hosted here, it does nothing.
    pub async fn forget(&self, stream: StreamRef) -> Result<(), Error> {
        self.check_writable().await?;
        self.ask(|ticket| Input::Forget(ticket, stream)).await.map(drop)
    }

    /// Gives up on a server that is no longer a peer. Its unsettled deltas become dead letters whose
    /// outcome is unknown. For one that is a peer, it does nothing.
    pub async fn abandon(&self, name: &ServerName) -> Result<(), Error> {
        self.check_writable().await?;
        while self.ask(|ticket| Input::Abandon(ticket, name.clone())).await? == Reply::Again {}
        Ok(())
    }

    pub(super) async fn check_writable(&self) -> Result<(), Error> {
        let cause = "it is full; free some space".into();
        if self.glance(|opened| Ok(opened.awaits_space)).await? {
            Err(Error::Unavailable { cause, disk_full: true })
        } else {
            Ok(())
        }
    }
}
