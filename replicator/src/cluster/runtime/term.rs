//! Connects a server to the cluster member that runs it, for one *term*: the period in which that
//! member is the leader (the coordinator). It implements the server's `Coordinator` trait.
//!
//! The server's writer thread calls in here for every commit, and each call becomes an input of the
//! member's state machine. The writer then blocks until the commit is *cleared*, which means that
//! every in-sync member has synced it. If the member ends first the wait fails, so the server never
//! acknowledges a commit that was not replicated.

use std::sync::{Arc, Mutex, mpsc};

use bytes::Bytes;
use tidepost_queues::{Result, StoreError};
use tidepost_wire::LogId;

use super::instance::MemberInstance;
use super::shared::lock;
use crate::cluster::core::Input;
use crate::server::runtime::Coordinator;

/// Connects a server to the instance whose term it was opened with.
pub(super) struct TermLink {
    instance: Arc<MemberInstance>,
    /// The log id of each proposal, once every in-sync member has synced it. The channel closes
    /// when the instance ends.
    cleared: Mutex<mpsc::Receiver<LogId>>,
}

impl TermLink {
    pub(super) fn new(instance: Arc<MemberInstance>, cleared: mpsc::Receiver<LogId>) -> Self {
        Self { instance, cleared: Mutex::new(cleared) }
    }
}

impl Coordinator for TermLink {
    fn propose(&self, entry: Bytes) {
        self.instance.handle(Input::Propose(entry));
    }

    fn wait_until_cleared(&self) -> Result<LogId> {
        lock(&self.cleared).recv().map_err(|_| StoreError::Closed)
    }

    fn stored(&self, number: u64) {
        self.instance.handle(Input::Stored(number));
    }

    fn disk_failed(&self, error: StoreError) {
        self.instance.fail(error);
    }

    fn server_ended(&self) {
        self.instance.handle(Input::ServerEnded);
    }

    fn is_serving(&self) -> bool {
        self.instance.is_serving()
    }
}
