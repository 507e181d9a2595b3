//! Holds the servers to their promises at every step. It lives outside them, so it remembers across
//! their restarts, and it believes only what is synced on their disks.
//!
//! 1. Acknowledged means synced. 2. Exactly one outcome. 3. One order. 4. No silent divergence.
//! 7. Once faults stop, every queue drains.

mod balances;
mod conditions;
mod durability;
mod history;
mod outcomes;
mod retention;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_replicator::protocol::{ConnectionId, Reply, Ticket};
use tidepost_replicator::{Amendment, Head, Submission};
use tidepost_wire::{Delta, DeltaId, Frame, Message, ServerName, StreamRef};

use self::balances::Balances;
pub(crate) use self::balances::stored_balances;
use self::conditions::Conditions;
use self::durability::Durability;
pub(crate) use self::history::Seen;
use self::history::{Histories, Turn};
use self::outcomes::Fates;
pub(crate) use self::retention::AGE_ERROR;
use self::retention::Retention;
use crate::base::disk::SimDisk;

/// Panics, naming the promise, unless the condition holds.
macro_rules! promise {
    ($number:literal, $holds:expr, $($what:tt)+) => {
        assert!($holds, "promise {} is broken: {}", $number, format_args!($($what)+))
    };
}
pub(crate) use promise;

#[derive(Default)]
pub(crate) struct Checker {
    durability: Durability,
    histories: Histories,
    fates: Fates,
    conditions: Conditions,
    balances: Balances,
    retention: Retention,
}

/// The store as a power cut would leave it.
pub(crate) fn synced(name: &ServerName, disk: &SimDisk) -> Store {
    Store::open(Arc::new(disk.synced()), name).expect("a synced store opens")
}

impl Checker {
    pub(crate) fn submitted(&mut self, ticket: Ticket, submission: &Submission, now: Duration) {
        self.fates.submitted(ticket, submission, now);
    }

    /// Notes how long the origin must keep its settled deltas from now on.
    pub(crate) fn set_retention(&mut self, origin: &ServerName, now: Duration, keeps_for: Duration) {
        self.retention.set(origin, now, keeps_for);
    }

    pub(crate) fn replied(&mut self, name: &ServerName, disk: &SimDisk, ticket: Ticket, reply: &Reply) {
        if let Reply::Receipt(receipt) = reply {
            durability::receipt(name, &synced(name, disk), receipt);
            self.fates.accepted(name, ticket, receipt);
        }
    }

    /// An operator has asked for this. A crash may undo it, or only keep its reply from coming.
    pub(crate) fn amending(&mut self, amendment: Amendment, id: DeltaId, delta: Option<&Delta>) {
        self.fates.amending(amendment, id, delta);
    }

    pub(crate) fn rewinding(&mut self, name: &ServerName, stream: &StreamRef) {
        self.histories.rewinding(name, stream);
        if stream.host == *name {
            self.fates.repairing(stream);
        }
    }

    /// Notes that an operator has asked a server to remove the records through this version.
    pub(crate) fn trimming(&mut self, name: &ServerName, stream: &StreamRef, through: u64) {
        if stream.host == *name {
            self.fates.trimming(stream, through);
        }
    }

    /// Gives the message that the frame ends, if it ends one.
    pub(crate) fn sent(
        &mut self,
        name: &ServerName,
        disk: &SimDisk,
        from: ConnectionId,
        frame: &Frame,
    ) -> Option<Message> {
        self.durability.sent(name, &synced(name, disk), from, frame)
    }

    pub(crate) fn told_readers(&self, name: &ServerName, disk: &SimDisk, head: &Head) {
        durability::head(name, &synced(name, disk), head);
    }

    /// Looks at a disk that may have changed.
    pub(crate) fn audit(&mut self, name: &ServerName, disk: &SimDisk, now: Duration) {
        let store = synced(name, disk);
        outcomes::fifo_is_unsettled(name, &store);
        self.histories.audit(name, &store, |turn| {
            self.fates.turned(&turn);
            if let Turn::Committed(stored, run) = turn {
                // What had committed commits again, even if the deltas that its conditions counted on are lost.
                if !self.fates.has_lost(name) {
                    self.conditions.committed(stored, run);
                }
                self.balances.committed(stored, run);
            }
        });
        self.balances.audit(name, &store);
        self.retention.audit(name, &store, now);
    }

    pub(crate) fn seen(&self, name: &ServerName) -> Seen {
        self.histories.seen(name)
    }

    /// The server has lost all that it wrote after it had been `seen`. Only if it is unaware of that may it fork.
    pub(crate) fn put_back(&mut self, name: &ServerName, seen: Seen, is_unaware: bool) {
        self.histories.put_back(name, seen, is_unaware);
        self.fates.lost(name, is_unaware);
        self.retention.lost(name);
    }

    /// Once all has drained: every accepted delta has had its one outcome.
    pub(crate) fn settled<'a>(&mut self, disks: impl Iterator<Item = (&'a ServerName, &'a SimDisk)>) {
        let stores = disks.map(|(name, disk)| (name.clone(), synced(name, disk))).collect::<BTreeMap<_, _>>();
        stores.iter().for_each(|(name, store)| self.histories.settle(name, store, |turn| self.fates.turned(&turn)));
        stores.keys().for_each(|name| self.fates.settled(name, &stores, &self.retention));
    }
}
