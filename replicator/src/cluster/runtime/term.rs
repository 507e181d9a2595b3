//! The tie between a coordinator and its server. Each transaction is in every in-sync member's journal before it is
//! in the store, so a [`Durable`] means all that it does on a single server, and more.

use std::sync::{Arc, Mutex, mpsc};

use tidepost_queues::{Commit, CommitNumber, Durable, LocalDisk, Result, StoreError, Writer};
use tidepost_wire::{LogId, MemberFrame};

use super::life::{Call, Grip, Life};
use super::lock;
use crate::cluster::core::Input;

/// Leaves room for what a frame has besides.
const ENTRY_BYTES: usize = MemberFrame::BYTES / 2;

/// The right to open the server, for as long as this member is the coordinator. It goes into
/// [`Options::term`](crate::Options::term), and that node ends with it. Dropping it gives the role up.
pub struct Term {
    epoch: u64,
    replication: Replication,
    disk: Arc<LocalDisk>,
    _grip: Grip,
}

/// The writer's part of a term.
#[derive(Clone)]
pub(crate) struct Replication {
    life: Arc<Life>,
    cleared: Arc<Mutex<mpsc::Receiver<LogId>>>,
}

/// Tells how a term stands.
pub(crate) struct Standing(Arc<Life>);

impl Term {
    pub(super) fn new(
        life: Arc<Life>,
        disk: Arc<LocalDisk>,
        epoch: u64,
        cleared: mpsc::Receiver<LogId>,
        grip: Grip,
    ) -> Self {
        Self { epoch, replication: Replication { life, cleared: Arc::new(cleared.into()) }, disk, _grip: grip }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn disk(&self) -> Arc<LocalDisk> {
        self.disk.clone()
    }

    pub(crate) fn replication(&self) -> Replication {
        self.replication.clone()
    }

    pub(crate) fn standing(&self) -> Standing {
        Standing(self.replication.life.clone())
    }

    pub(crate) fn is_over(&self) -> bool {
        *self.replication.life.call.borrow() == Call::Abandon
    }

    /// Calls `stop` when the server is to stop, and again when it has no more time for that.
    pub(crate) fn on_ending<F: Fn() + Send + 'static>(&self, stop: F) -> impl Future<Output = ()> + Send + use<F> {
        let mut call = self.replication.life.call.subscribe();
        async move {
            for earlier in [&[Call::Serve][..], &[Call::Serve, Call::WindDown]] {
                drop(call.wait_for(|call| !earlier.contains(call)).await);
                stop();
            }
        }
    }

    /// The server has met a failure of the disk.
    pub(crate) fn fail(&self, error: StoreError) {
        self.replication.life.fail(error);
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.replication.life.tell(Input::ServerEnded);
    }
}

impl Standing {
    pub(crate) fn is_serving(&self) -> bool {
        self.0.is_serving()
    }
}

impl Replication {
    /// It gives [`StoreError::Closed`] if the term ends first. The commit may then still be kept by the next.
    pub(crate) fn write(&self, writer: &mut Writer, commit: &Commit) -> Result<Durable<CommitNumber>> {
        let body = commit.to_entry();
        if body.len() > ENTRY_BYTES {
            return Err(StoreError::io("add to the journal", "a transaction is larger than 512 MiB"));
        }
        self.life.tell(Input::Propose(body));
        let mut number = 0;
        let cleared =
            || lock(&self.cleared).recv().inspect(|stamp| number = stamp.number).map_err(|_| StoreError::Closed);
        let durable = writer.write_entry(commit, cleared).inspect_err(|error| {
            if !matches!(error, StoreError::Closed) {
                self.life.fail(error.clone());
            }
        })?;
        self.life.tell(Input::Stored(number));
        Ok(durable)
    }
}
