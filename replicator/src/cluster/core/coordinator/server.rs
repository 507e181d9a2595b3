//! Tracks the server that a cluster's leader, the coordinator, runs on its *store* (its database):
//! whether the server is open, and how far its one transaction in flight has come. This file only
//! queues actions, and the runtime opens and stops the server.
//!
//! Each transaction is an *entry* of the replicated log. An entry is *cleared*, which is Raft's
//! "committed", once every in-sync member has synced it. The server opens only when this
//! coordinator's first entry is cleared and applied, so it starts from all that was ever
//! acknowledged. Each transaction is then proposed, cleared and stored, in that order, before the
//! next is proposed.

use std::time::Duration;

use bytes::Bytes;

use super::entry_log::EntryLog;
use crate::cluster::core::base::{Action, DiskState, Effects};

/// A server only moves forward through these, and may skip `Open`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unopened,
    Open,
    Ended,
}

/// The state of this member's server during one tenure.
#[derive(Default)]
pub(super) struct LocalServer {
    stage: Stage,
    /// The number of the server's transaction that is not cleared yet.
    proposed: Option<u64>,
    /// When the server was told to store a cleared transaction, if it has not finished.
    storing_since: Option<Duration>,
}

impl LocalServer {
    pub(super) fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub(super) fn has_ended(&self) -> bool {
        self.stage == Stage::Ended
    }

    pub(super) fn storing_since(&self) -> Option<Duration> {
        self.storing_since
    }

    /// Numbers a transaction of the server as the next entry, unless the server has ended.
    pub(super) fn propose(&mut self, entries: &mut EntryLog, body: Bytes) {
        if self.is_open() {
            assert!(self.proposed.is_none(), "the server proposes one transaction at a time");
            entries.push(body);
            self.proposed = Some(entries.head());
        }
    }

    /// Records that the cleared transaction is in the store.
    pub(super) fn stored(&mut self) {
        self.storing_since = None;
    }

    /// Records that the server has let go of the store.
    pub(super) fn ended(&mut self) {
        self.stage = Stage::Ended;
        self.storing_since = None;
    }

    /// Asks an open server to stop. A server that has not opened never will.
    pub(super) fn stop(&mut self, out: &mut Effects) {
        if self.is_open() {
            out.push(Action::StopServer);
        } else {
            self.stage = Stage::Ended;
        }
    }

    /// Brings the store up to date and opens the server, or tells it that its proposal is cleared.
    pub(super) fn work(
        &mut self,
        now: Duration,
        entries: &EntryLog,
        disk: &mut DiskState,
        out: &mut Effects,
    ) {
        if self.stage == Stage::Unopened {
            disk.apply_cleared(out);
            if disk.applied_number() == entries.first() {
                assert!(
                    disk.cleared() >= entries.first(),
                    "the server opens only on cleared entries"
                );
                self.stage = Stage::Open;
                out.push(Action::Serve { epoch: entries.tenure().epoch });
            }
        } else if let Some(number) = self.proposed.take_if(|number| *number <= disk.cleared()) {
            self.storing_since = Some(now);
            out.push(Action::Cleared(entries.log_id(number)));
        }
    }
}
