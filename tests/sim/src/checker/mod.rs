//! The checker, which panics as soon as a simulated server breaks a promise. The promises are the
//! numbered list under "Guarantees" in `docs/concepts.md`, and the panic gives the number.
//!
//! The event loop shows it every submission, reply and frame, and a server's disk after each write.
//! It lives outside the servers, so it remembers across their restarts, and it reads only what is
//! synced. It changes no server and draws no random numbers. A delta is one write, its origin is
//! the server that accepted it, and its host is the server that orders its stream.
//!
//! - `durability` checks promise 1: what is acknowledged is synced.
//! - `outcomes` and `conditions` check promise 2: each accepted delta has exactly one outcome.
//! - `history` checks promises 3 and 4: all copies have one order, and none diverges in silence.
//! - `balances` checks promise 4 for an application's state.
//! - `erasure` checks promise 8: trimmed and deleted records are erased, and no others.
//! - `retention` tells `outcomes` whether an origin was allowed to discard a delta.
//!
//! Promise 7, that every queue drains once faults stop, is checked in `control/settle.rs`.

mod balances;
mod conditions;
mod durability;
mod erasure;
mod history;
mod outcomes;
mod retention;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_replicator::protocol::{ConnectionId, Reply, Ticket};
use tidepost_replicator::{Amendment, Head, RetentionRule, Submission};
use tidepost_wire::{Delta, DeltaId, Frame, Message, ServerName, StreamRef};

use self::balances::Balances;
pub(crate) use self::balances::stored_balances;
use self::conditions::Conditions;
use self::durability::Durability;
use self::erasure::Erasures;
pub(crate) use self::history::Seen;
use self::history::{Histories, RunEvent};
use self::outcomes::Outcomes;
pub(crate) use self::retention::AGE_ERROR;
use self::retention::Retention;
use crate::base::disk::SimDisk;
use crate::base::trace::trace;

/// Panics, naming the promise, unless the condition holds.
macro_rules! promise {
    ($number:literal, $holds:expr, $($what:tt)+) => {
        assert!($holds, "promise {} is broken: {}", $number, format_args!($($what)+))
    };
}
pub(crate) use promise;

/// All that the checker remembers, with one part for each kind of check.
#[derive(Default)]
pub(crate) struct Checker {
    durability: Durability,
    histories: Histories,
    outcomes: Outcomes,
    conditions: Conditions,
    balances: Balances,
    retention: Retention,
    erasures: Erasures,
}

/// Opens the store as a power cut would leave it.
pub(crate) fn synced(name: &ServerName, disk: &SimDisk) -> Store {
    Store::open(Arc::new(disk.synced()), name).expect("a synced store opens")
}

impl Checker {
    /// Notes what a client is about to submit.
    pub(crate) fn submitted(&mut self, ticket: Ticket, submission: &Submission, now: Duration) {
        self.outcomes.submitted(ticket, submission, now);
    }

    /// Notes how long, from now on, the origin must keep each delta that has an outcome.
    pub(crate) fn set_retention(
        &mut self,
        origin: &ServerName,
        now: Duration,
        keeps_for: Duration,
    ) {
        self.retention.set(origin, now, keeps_for);
    }

    /// Notes the retention rules that a host has been given.
    pub(crate) fn note_rules(&mut self, host: &ServerName, rules: &[RetentionRule]) {
        self.outcomes.note_rules(host, rules);
    }

    /// Checks a reply that a server gives to a client.
    pub(crate) fn replied(
        &mut self,
        name: &ServerName,
        disk: &SimDisk,
        ticket: Ticket,
        reply: &Reply,
    ) {
        if let Reply::Receipt(receipt) = reply {
            durability::check_receipt(name, &synced(name, disk), receipt);
            self.outcomes.accepted(name, ticket, receipt);
        }
    }

    /// Notes that an operator has asked to drop or requeue a delta. The request is noted and not
    /// the reply, because a crash may undo the change, or keep the change and lose the reply.
    pub(crate) fn amending(&mut self, amendment: Amendment, id: DeltaId, delta: Option<&Delta>) {
        self.outcomes.amending(amendment, id, delta);
    }

    /// Notes that an operator has asked a server to forget or repair a stream, so that its copy may
    /// go back.
    pub(crate) fn rewinding(&mut self, name: &ServerName, stream: &StreamRef) {
        trace!("rewind {name} {stream}");
        self.histories.rewinding(name, stream);
        if stream.host == *name {
            self.outcomes.repairing(stream);
        }
    }

    /// Notes that an operator has asked a server to remove the records through this version.
    pub(crate) fn trimming(&mut self, name: &ServerName, stream: &StreamRef, through: u64) {
        trace!("trim {name} {stream} through {through}");
        if stream.host == *name {
            self.outcomes.trimming(stream, through);
        }
    }

    /// Records and checks a frame that a server sends from the connection end `from`. Returns the
    /// message that the frame completes, if any.
    pub(crate) fn sent(
        &mut self,
        name: &ServerName,
        disk: &SimDisk,
        from: ConnectionId,
        frame: &Frame,
    ) -> Option<Message> {
        trace!("frame {name} {from:?} {frame:?}");
        self.durability.sent(name, &synced(name, disk), from, frame)
    }

    /// Checks the end of a stream that a server shows to its live readers.
    pub(crate) fn told_readers(&self, name: &ServerName, disk: &SimDisk, head: &Head) {
        durability::check_head(name, &synced(name, disk), head);
    }

    /// Checks whatever is new on a disk.
    pub(crate) fn audit(&mut self, name: &ServerName, disk: &SimDisk, now: Duration) {
        let store = synced(name, disk);
        outcomes::check_fifo_is_unsettled(name, &store);
        self.outcomes.begin_audit(now);
        self.histories.audit(name, &store, |event| {
            self.outcomes.forget_discarded_keys(name, &self.retention);
            self.outcomes.note_run(&event);
            self.erasures.note_run(&event);
            if let RunEvent::Committed(stored, run) = event {
                // After a loss a delta commits again even if the deltas that its conditions counted
                // on are gone, so conditions are no longer checked at that host.
                if !self.outcomes.has_lost(name) {
                    self.conditions.committed(stored, run);
                }
                self.balances.committed(stored, run);
            }
        });
        self.balances.audit(name, &store);
        self.retention.audit(name, &store, now);
        self.erasures.audit(name, &store, now);
    }

    /// What has been seen on a server's disk so far, to be stored with a snapshot of that disk.
    pub(crate) fn seen(&self, name: &ServerName) -> Seen {
        self.histories.seen(name)
    }

    /// Notes that a server has lost all that it wrote after it had been `seen`. Only if it is
    /// unaware of the loss may it fork its streams, which is to write a second history of them.
    pub(crate) fn put_back(&mut self, name: &ServerName, seen: Seen, is_unaware: bool) {
        self.histories.put_back(name, seen, is_unaware);
        self.outcomes.lost(name, is_unaware);
        self.retention.lost(name);
    }

    /// Notes that an operator has let a server's recovery end without one of its peers.
    pub(crate) fn going_on_without_a_peer(&mut self, name: &ServerName) {
        trace!("{name} may fork");
        if self.histories.allow_fork(name) {
            self.outcomes.may_fork(name);
            self.erasures.note_fork(name);
        }
    }

    /// Whether a host has ever been left to go on without history that a peer may hold.
    pub(crate) fn may_have_forked(&self, host: &ServerName) -> bool {
        self.histories.may_have_forked(host)
    }

    /// Checks, once all has drained, that every accepted delta has had its one outcome.
    pub(crate) fn settled<'a>(
        &mut self,
        disks: impl Iterator<Item = (&'a ServerName, &'a SimDisk)>,
    ) {
        let stores = disks
            .map(|(name, disk)| (name.clone(), synced(name, disk)))
            .collect::<BTreeMap<_, _>>();
        for (name, store) in stores.iter() {
            self.histories.settle(name, store, |event| self.outcomes.note_run(&event));
        }
        for name in stores.keys() {
            self.outcomes.settled(name, &stores, &self.retention, &self.erasures);
        }
    }

    /// Whether a host that lost data has got back deleted records of this stream only as hashes.
    pub(crate) fn came_back_erased(&self, stream: &StreamRef) -> bool {
        self.erasures.came_back_erased(stream)
    }

    /// Checks, once all has drained, that a server has erased what it must and nothing else.
    /// `is_told_by` says whether a host can ask it to erase the deltas that it keeps.
    pub(crate) fn check_erasure(
        &self,
        name: &ServerName,
        disk: &SimDisk,
        now: Duration,
        is_told_by: impl Fn(&ServerName) -> bool,
    ) {
        let store = synced(name, disk);
        erasure::check_history(name, &store);
        for (host, _) in store.outboxes().unwrap() {
            // A backup brings back what its server had erased, and loses what it had yet to tell.
            let has_lost = self.outcomes.has_lost(name) || self.outcomes.has_lost(&host);
            self.erasures.check_kept(
                name,
                &store,
                &host,
                is_told_by(&host) && !has_lost,
                &self.outcomes,
                now,
            );
        }
    }
}
