//! The interface between a server and the cluster (several machines that act as that one server) in
//! which it may run.
//!
//! A cluster member that becomes the leader, called the coordinator, hands out a [`Term`], and the
//! server is opened with it. The server then knows the cluster only as a [`Coordinator`], through
//! which its writer thread passes every commit (one database transaction). A commit is applied
//! only once it is *cleared*: synced to the journal of every member that could take
//! over. So a commit that is reported as durable survives a failover, and the protocol need not
//! know about clusters.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_queues::{Commit, CommitNumber, Durable, LocalDisk, Result, StoreError, Writer};
use tidepost_wire::{LogId, MemberFrame};
use tokio::sync::{Notify, watch};

use crate::server::core::Input;

/// The largest commit that can be replicated. It leaves room in a frame for what is sent with it.
const ENTRY_BYTES: usize = MemberFrame::BYTES / 2;

/// The cluster member that runs this server, during one term.
pub(crate) trait Coordinator: Send + Sync {
    /// Begins to replicate a commit. Only one may be under way.
    fn propose(&self, entry: Bytes);

    /// Blocks until every in-sync member has synced the proposal, and returns its log id. It fails
    /// with [`StoreError::Closed`] if the term ends first.
    fn wait_until_cleared(&self) -> Result<LogId>;

    /// Reports that the cleared entry with this number is in the store.
    fn stored(&self, number: u64);

    /// Reports a failure of the disk, which ends the term.
    fn disk_failed(&self, error: StoreError);

    /// Reports that the server has let go of the store, or will never be opened.
    fn server_ended(&self);

    /// Whether the member is still sure that no other has the role.
    fn is_serving(&self) -> bool;
}

/// How far a term has come. It only moves forward, and may skip `Stopping`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TermStage {
    Serving,
    /// The server should stop cleanly. Its commits are still replicated.
    Stopping,
    /// No more commits are replicated, so the server must end at once.
    Over,
}

/// How the member tells its server what to do.
#[derive(Clone)]
pub(crate) struct TermOrders {
    pub(crate) stage: watch::Receiver<TermStage>,
    /// The server should commit, even if it has nothing to write.
    pub(crate) commit_wanted: Arc<Notify>,
}

/// The right to open the server, for as long as this member is its cluster's coordinator.
///
/// Put it in [`Options::term`](crate::Options::term). That node ends when the term does. Dropping
/// the term gives the role up.
pub struct Term {
    epoch: u64,
    coordinator: Arc<dyn Coordinator>,
    orders: TermOrders,
    disk: Arc<LocalDisk>,
    /// Keeps the member from using the disk again. It is the last field, and so is dropped last.
    _disk_guard: Box<dyn Send + Sync>,
}

impl Term {
    pub(crate) fn new(
        epoch: u64,
        coordinator: Arc<dyn Coordinator>,
        orders: TermOrders,
        disk: Arc<LocalDisk>,
        disk_guard: impl Send + Sync + 'static,
    ) -> Self {
        Self { epoch, coordinator, orders, disk, _disk_guard: Box::new(disk_guard) }
    }

    /// The epoch of this term. Each new coordinator of a cluster has a higher one.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn disk(&self) -> Arc<LocalDisk> {
        self.disk.clone()
    }

    pub(super) fn coordinator(&self) -> Arc<dyn Coordinator> {
        self.coordinator.clone()
    }

    pub(super) fn is_over(&self) -> bool {
        *self.orders.stage.borrow() == TermStage::Over
    }

    /// Returns a task that passes the member's orders to `post` until the term is over. A stop is
    /// posted again then, which wakes a server that has not finished stopping, so that it sees that.
    pub(super) fn relay_orders<F: Fn(Input) + Send + 'static>(
        &self,
        post: F,
    ) -> impl Future<Output = ()> + Send + use<F> {
        let TermOrders { mut stage, commit_wanted } = self.orders.clone();
        async move {
            for awaited in [TermStage::Stopping, TermStage::Over] {
                loop {
                    tokio::select! {
                        // An error means that the member is gone, which also ends the term.
                        _ = stage.wait_for(|stage| *stage >= awaited) => break,
                        () = commit_wanted.notified() => post(Input::CommitNow),
                    }
                }
                post(Input::Stop);
            }
        }
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.coordinator.server_ended();
    }
}

/// Replicates a commit, and applies it to the store once it is cleared. It fails with
/// [`StoreError::Closed`] if the term ends first. The next coordinator may then still keep the
/// commit.
pub(super) fn write_replicated(
    coordinator: &dyn Coordinator,
    writer: &mut Writer,
    commit: &Commit,
) -> Result<Durable<CommitNumber>> {
    let entry = commit.transaction().to_entry();
    if entry.len() > ENTRY_BYTES {
        return Err(StoreError::io("add to the journal", "a transaction is larger than 512 MiB"));
    }
    coordinator.propose(entry);
    let mut number = 0;
    let written = writer.apply_entry(commit, || {
        let log_id = coordinator.wait_until_cleared()?;
        number = log_id.number;
        Ok(log_id)
    });
    match &written {
        Ok(_) => coordinator.stored(number),
        Err(StoreError::Closed) => {}
        Err(error) => coordinator.disk_failed(error.clone()),
    }
    written
}
