//! Requests that wait for a delta's outcome, or for the local copy to show it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::{DeltaId, Hash, Mark, Outcome, Producer, ServerName, StreamRef};

use crate::api::{Progress, Receipt};
use crate::server::core::base::{Effects, Reply, Ticket};

/// How the history on this server stands to an outcome.
#[derive(Clone, Copy)]
pub(crate) enum Visibility {
    /// It shows the outcome or never will, so the answer is due now. The hash is that after the delta's run, if known.
    Now(Option<Hash>),
    /// The copy here shows the outcome once it has reached this index.
    AtIndex(u64),
}

pub(crate) struct Waiter {
    /// The answer if the wait ends now.
    pub(crate) receipt: Receipt,
    pub(crate) deadline: Duration,
    /// A write is answered as soon as its host is away. A request for a receipt waits on.
    pub(crate) is_write: bool,
    /// Whether this is the request that made the delta, and so holds its records.
    pub(crate) is_submitter: bool,
}

#[derive(Default)]
pub(crate) struct Waiters {
    /// Each with the index that it waits for the local copy to reach, once it has its outcome.
    all: BTreeMap<Ticket, (Waiter, Option<u64>)>,
    by_deadline: BTreeSet<(Duration, Ticket)>,
    by_delta: BTreeSet<(DeltaId, Ticket)>,
    by_index: BTreeSet<(StreamRef, u64, Ticket)>,
    /// Producers' writes that were queued despite an objection here. Each counts for its producer once it commits.
    doubted: BTreeMap<DeltaId, Producer>,
}

/// A write beyond these is forgotten, and its producer's next one is then doubted too.
const DOUBTED: usize = 4096;
const FIRST: Ticket = Ticket(0);
const LAST: Ticket = Ticket(u64::MAX);

impl Waiters {
    pub(crate) fn add(&mut self, ticket: Ticket, waiter: Waiter) {
        self.by_delta.insert((waiter.receipt.id, ticket));
        self.by_deadline.insert((waiter.deadline, ticket));
        self.all.insert(ticket, (waiter, None));
    }

    pub(crate) fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let (waiter, index) = self.all.remove(&ticket)?;
        self.by_deadline.remove(&(waiter.deadline, ticket));
        match index {
            Some(index) => self.by_index.remove(&(waiter.receipt.stream.clone(), index, ticket)),
            None => self.by_delta.remove(&(waiter.receipt.id, ticket)),
        };
        Some(waiter)
    }

    /// A repeat has joined the delta and may be told "queued", so a rejection must be kept for it.
    pub(crate) fn joined(&mut self, id: DeltaId) {
        for (_, ticket) in self.by_delta.range((id, FIRST)..=(id, LAST)) {
            self.all.entry(*ticket).and_modify(|(waiter, _)| waiter.is_submitter = false);
        }
    }

    pub(crate) fn track_doubted_write(&mut self, id: DeltaId, write: Producer) {
        if self.doubted.len() >= DOUBTED {
            self.doubted.clear();
        }
        self.doubted.insert(id, write);
    }

    /// The producer's write that a delta is, if it was [doubted](Self::doubt).
    pub(crate) fn end_doubt(&mut self, id: DeltaId) -> Option<Producer> {
        self.doubted.remove(&id)
    }

    /// Whether the request that made the delta still waits, and so will hear its outcome.
    pub(crate) fn maker_waits(&self, id: DeltaId) -> bool {
        self.by_delta.range((id, FIRST)..=(id, LAST)).any(|(_, ticket)| self.all[ticket].0.is_submitter)
    }

    /// Gives `outcome` to those who wait for it, as soon as it is `shown`.
    pub(crate) fn settle(
        &mut self,
        store: &Store,
        out: &mut Effects,
        id: DeltaId,
        outcome: &Outcome,
        shown: Visibility,
    ) {
        while let Some(&(_, ticket)) = self.by_delta.range((id, FIRST)..=(id, LAST)).next()
            && let Some(mut waiter) = self.remove(ticket)
        {
            waiter.receipt.progress = Progress::Settled(outcome.clone());
            match shown {
                Visibility::Now(hash) => reply(store, out, ticket, waiter.receipt, hash),
                Visibility::AtIndex(index) => {
                    self.by_index.insert((waiter.receipt.stream.clone(), index, ticket));
                    self.by_deadline.insert((waiter.deadline, ticket));
                    self.all.insert(ticket, (waiter, Some(index)));
                }
            }
        }
    }

    /// The local copy of `stream` has committed a run that ends at `end`.
    pub(crate) fn copied(&mut self, store: &Store, out: &mut Effects, stream: &StreamRef, end: Mark) {
        let reached = self.by_index.range((stream.clone(), 0, FIRST)..=(stream.clone(), end.place.index, LAST));
        for (index, ticket) in reached.map(|(_, index, ticket)| (*index, *ticket)).collect::<Vec<_>>() {
            let waiter = self.remove(ticket).expect("every ticket in an index has its waiter");
            reply(store, out, ticket, waiter.receipt, (index == end.place.index).then_some(end.hash));
        }
    }

    /// Answers the writes that wait for `host`, since no outcome is coming soon.
    pub(crate) fn host_is_away(&mut self, store: &Store, out: &mut Effects, host: &ServerName) {
        let writes = self.all.iter().filter(|(_, (waiter, _))| waiter.is_write && waiter.receipt.stream.host == *host);
        self.answer(store, out, writes.map(|(ticket, _)| *ticket).collect());
    }

    fn answer(&mut self, store: &Store, out: &mut Effects, tickets: Vec<Ticket>) {
        for ticket in tickets {
            if let Some(waiter) = self.remove(ticket) {
                out.reply(store, ticket, Reply::Receipt(waiter.receipt));
            }
        }
    }

    pub(crate) fn due(&self) -> Option<Duration> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    /// Takes out the next waiter whose time is up at `now`.
    pub(crate) fn expired(&mut self, now: Duration) -> Option<(Ticket, Receipt)> {
        let &(_, ticket) = self.by_deadline.first().filter(|(deadline, _)| *deadline <= now)?;
        Some((ticket, self.remove(ticket)?.receipt))
    }
}

fn reply(store: &Store, out: &mut Effects, ticket: Ticket, mut receipt: Receipt, hash_after_run: Option<Hash>) {
    receipt.history_hash =
        hash_after_run.filter(|_| matches!(receipt.progress, Progress::Settled(Outcome::Committed(_))));
    out.reply(store, ticket, Reply::Receipt(receipt));
}
