//! Holds the servers to their promises at every step. It lives outside them, so it remembers across
//! their restarts, and it believes only what is synced on their disks.
//!
//! 1. Acknowledged means synced. 2. Exactly one outcome. 3. One order. 4. No silent divergence.
//! 7. Once faults stop, every queue drains.

mod balances;
mod conditions;
mod history;
mod outcomes;
mod vouching;

use std::sync::Arc;

use tidepost_queues::Store;
use tidepost_replicator::protocol::{ConnectionId, Reply, Ticket};
use tidepost_replicator::{Amendment, Head, Submission};
use tidepost_wire::{Delta, DeltaId, Frame, ServerName, StreamRef};

use self::balances::Balances;
pub(super) use self::balances::stored_balances;
use self::conditions::Conditions;
use self::history::Histories;
use self::outcomes::Fates;
use self::vouching::Vouching;
use super::disk::SimDisk;

/// Panics, naming the promise, unless the condition holds.
macro_rules! promise {
    ($number:literal, $holds:expr, $($what:tt)+) => {
        assert!($holds, "promise {} is broken: {}", $number, format_args!($($what)+))
    };
}
pub(super) use promise;

#[derive(Default)]
pub(super) struct Checker {
    vouching: Vouching,
    histories: Histories,
    fates: Fates,
    conditions: Conditions,
    balances: Balances,
}

/// The store as a power cut would leave it.
pub(super) fn synced(name: &ServerName, disk: &SimDisk) -> Store {
    Store::open(Arc::new(disk.synced()), name).expect("a synced store opens")
}

impl Checker {
    pub(super) fn submitted(&mut self, ticket: Ticket, submission: &Submission) {
        self.fates.submitted(ticket, submission);
    }

    pub(super) fn replied(&mut self, name: &ServerName, disk: &SimDisk, ticket: Ticket, reply: &Reply) {
        if let Reply::Receipt(receipt) = reply {
            vouching::receipt(name, &synced(name, disk), receipt);
            self.fates.accepted(name, ticket, receipt);
        }
    }

    /// An operator has asked for this. A crash may undo it, or only keep its reply from coming.
    pub(super) fn amending(&mut self, amendment: Amendment, id: DeltaId, delta: Option<&Delta>) {
        self.fates.amending(amendment, id, delta);
    }

    pub(super) fn forgetting(&mut self, name: &ServerName, stream: &StreamRef) {
        self.histories.forgetting(name, stream);
    }

    pub(super) fn sent(&mut self, name: &ServerName, disk: &SimDisk, from: ConnectionId, frame: &Frame) {
        self.vouching.sent(name, &synced(name, disk), from, frame);
    }

    pub(super) fn told_readers(&self, name: &ServerName, disk: &SimDisk, head: &Head) {
        vouching::head(name, &synced(name, disk), head);
    }

    /// Looks at a disk that may have changed.
    pub(super) fn audit(&mut self, name: &ServerName, disk: &SimDisk) {
        let store = synced(name, disk);
        outcomes::fifo_is_unsettled(name, &store);
        self.histories.audit(name, &store, |stored, run| {
            self.fates.committed(stored, run);
            self.conditions.committed(stored, run);
            self.balances.committed(stored, run);
        });
        self.balances.audit(name, &store);
    }

    /// The server has lost its disk, and with it what only it held.
    pub(super) fn wiped(&mut self, name: &ServerName) {
        self.histories.wiped(name);
        self.fates.wiped(name);
    }

    /// Once all has drained: every accepted delta of this origin has had its one outcome.
    pub(super) fn settled(&self, name: &ServerName, disk: &SimDisk) {
        self.fates.settled(name, &synced(name, disk));
    }
}
