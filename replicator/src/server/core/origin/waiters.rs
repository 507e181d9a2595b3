//! The client requests that wait for the outcome of a write (a *delta*): whether its stream's
//! *host*, the server that orders the stream, has committed it. Each is answered with a
//! [`Receipt`].
//!
//! A request waits first for the host's outcome. If this server follows the stream, it then waits
//! until the local copy has the delta, so that the client can read its own write. The wait ends
//! early at the request's deadline. Each request is answered at most once, and only after the sync
//! of all that was written before. Nothing here is stored: after a restart the client asks again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::{CommitNumber, Store};
use tidepost_wire::{DeltaId, Hash, Mark, Outcome, Producer, ServerName, StreamRef};

use crate::api::{Progress, Receipt};
use crate::server::core::base::{Effects, Reply, Ticket};

/// The most doubted writes (see `Waiters::doubted`) that are tracked. At this number all are
/// forgotten, which only means that the next write of each of their producers is doubted too.
const DOUBTED_WRITES: usize = 4096;
/// How much longer a request waits each time that its deadline finds its delta unsynced.
const POSTPONED_BY: Duration = Duration::from_secs(1);
/// The lower bound of a range over all tickets in an index.
const MIN_TICKET: Ticket = Ticket(0);
/// The upper bound of a range over all tickets in an index.
const MAX_TICKET: Ticket = Ticket(u64::MAX);

/// When a reader of this server can see the result of a delta that has its outcome.
#[derive(Clone, Copy)]
pub(crate) enum Visibility {
    /// The result is visible already or never will be, so the answer is due now. The hash, which
    /// goes into the receipt, is that of the stream's history after the delta's run (the
    /// consecutive deltas for that stream in its batch). It is `None` if it is not known.
    Now(Option<Hash>),
    /// The result is visible once the local copy of the stream has this many deltas.
    AtIndex(u64),
}

/// One waiting request.
pub(crate) struct Waiter {
    /// The answer if the wait ends now.
    pub(crate) receipt: Receipt,
    /// When the wait ends at the latest, on the monotonic clock.
    pub(crate) deadline: Duration,
    /// The commit that stores the delta at its host, if that is this server. No answer can leave
    /// before that is synced, and the outcome follows at once, so the wait outlasts it.
    pub(crate) stored_by: Option<CommitNumber>,
    /// Whether the request is a write, which is answered as soon as its host is unreachable. A
    /// request for a receipt waits on.
    pub(crate) is_write: bool,
    /// Whether this request submitted the delta, and no retry of the same write has joined it. Its
    /// client still has the records, so after a rejection they need not be kept as a dead letter.
    pub(crate) is_submitter: bool,
}

/// What a request waits for, which decides the index that lists it.
#[derive(Clone, Copy)]
enum WaitsFor {
    Outcome,
    /// The request has its outcome, and waits for the local copy to reach this index.
    Copy(u64),
}

/// All waiting requests, with an index for each event that can end a wait.
#[derive(Default)]
pub(crate) struct Waiters {
    all: BTreeMap<Ticket, (Waiter, WaitsFor)>,
    /// Lists every request in `all`.
    by_deadline: BTreeSet<(Duration, Ticket)>,
    /// Lists exactly the requests that wait for an outcome.
    by_delta: BTreeSet<(DeltaId, Ticket)>,
    /// Lists exactly the requests that wait for a copy, by its stream and the index to reach.
    by_index: BTreeSet<(StreamRef, u64, Ticket)>,
    /// Idempotent producers' writes that were queued although this server expected the host to
    /// reject them. Such a write advances its producer here only once it has committed.
    doubted: BTreeMap<DeltaId, Producer>,
}

impl Waiters {
    /// Lets a request wait for the outcome of the delta that its receipt names.
    pub(crate) fn add(&mut self, ticket: Ticket, waiter: Waiter) {
        self.insert(ticket, waiter, WaitsFor::Outcome);
    }

    fn insert(&mut self, ticket: Ticket, waiter: Waiter, waits_for: WaitsFor) {
        match waits_for {
            WaitsFor::Outcome => self.by_delta.insert((waiter.receipt.id, ticket)),
            WaitsFor::Copy(index) => {
                self.by_index.insert((waiter.receipt.stream.clone(), index, ticket))
            }
        };
        self.by_deadline.insert((waiter.deadline, ticket));
        self.all.insert(ticket, (waiter, waits_for));
        self.check_indexes();
    }

    /// Takes a request out without answering it, if it still waits.
    pub(crate) fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let (waiter, waits_for) = self.all.remove(&ticket)?;
        self.by_deadline.remove(&(waiter.deadline, ticket));
        match waits_for {
            WaitsFor::Outcome => self.by_delta.remove(&(waiter.receipt.id, ticket)),
            WaitsFor::Copy(index) => {
                self.by_index.remove(&(waiter.receipt.stream.clone(), index, ticket))
            }
        };
        self.check_indexes();
        Some(waiter)
    }

    fn check_indexes(&self) {
        assert_eq!(self.by_deadline.len(), self.all.len(), "each waiter has one deadline");
        let listed = self.by_delta.len() + self.by_index.len();
        assert_eq!(listed, self.all.len(), "each waiter waits either for an outcome or for a copy");
    }

    /// Takes note that a repeated submission has joined the delta. Its client may be answered
    /// "queued" and forget the records, so a rejection must now leave a dead letter.
    pub(crate) fn joined(&mut self, id: DeltaId) {
        for ticket in tickets_for(&self.by_delta, id) {
            if let Some((waiter, _)) = self.all.get_mut(&ticket) {
                waiter.is_submitter = false;
            }
        }
    }

    /// Whether the request that submitted the delta still waits, and so will be told its outcome.
    pub(super) fn submitter_waits(&self, id: DeltaId) -> bool {
        tickets_for(&self.by_delta, id).any(|ticket| self.all[&ticket].0.is_submitter)
    }

    /// Remembers that the delta is a producer's write which this server expects to be rejected.
    pub(crate) fn track_doubted_write(&mut self, id: DeltaId, write: Producer) {
        if self.doubted.len() >= DOUBTED_WRITES {
            self.doubted.clear();
        }
        self.doubted.insert(id, write);
    }

    /// Forgets and returns the producer's write that the delta is, if it was tracked as doubted.
    pub(super) fn take_doubted_write(&mut self, id: DeltaId) -> Option<Producer> {
        self.doubted.remove(&id)
    }

    /// Gives `outcome` to the requests that wait for the delta, as soon as its result is visible.
    pub(crate) fn settle(
        &mut self,
        store: &Store,
        out: &mut Effects,
        id: DeltaId,
        outcome: &Outcome,
        visibility: Visibility,
    ) {
        loop {
            let Some(ticket) = tickets_for(&self.by_delta, id).next() else { return };
            let mut waiter = self.remove_listed(ticket);
            waiter.receipt.progress = Progress::Settled(outcome.clone());
            match visibility {
                Visibility::Now(hash) => reply_settled(store, out, ticket, waiter.receipt, hash),
                Visibility::AtIndex(index) => self.insert(ticket, waiter, WaitsFor::Copy(index)),
            }
        }
    }

    /// Answers the requests whose deltas the local copy of `stream` shows, now that it has
    /// committed a run that ends at `end`.
    pub(crate) fn copied(
        &mut self,
        store: &Store,
        out: &mut Effects,
        stream: &StreamRef,
        end: Mark,
    ) {
        let range = (stream.clone(), 0, MIN_TICKET)..=(stream.clone(), end.place.index, MAX_TICKET);
        let reached: Vec<_> =
            self.by_index.range(range).map(|(_, index, ticket)| (*index, *ticket)).collect();
        for (index, ticket) in reached {
            let waiter = self.remove_listed(ticket);
            let hash = (index == end.place.index).then_some(end.hash);
            reply_settled(store, out, ticket, waiter.receipt, hash);
        }
    }

    /// Answers the writes that wait for `host` with what is known, since no more is coming soon.
    pub(crate) fn host_is_away(&mut self, store: &Store, out: &mut Effects, host: &ServerName) {
        let writes = self
            .all
            .iter()
            .filter(|(_, (waiter, _))| waiter.is_write && waiter.receipt.stream.host == *host);
        let tickets: Vec<_> = writes.map(|(ticket, _)| *ticket).collect();
        for ticket in tickets {
            let waiter = self.remove_listed(ticket);
            out.reply(store, ticket, Reply::Receipt(waiter.receipt));
        }
    }

    /// The earliest deadline, on the monotonic clock.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    /// Moves the deadlines that have come for deltas which are not stored yet, as when a cluster
    /// waits for a member.
    pub(crate) fn postpone_unsynced(&mut self, store: &Store, now: Duration) {
        let due: Vec<_> = self.by_deadline.range(..=(now, MAX_TICKET)).copied().collect();
        for (deadline, ticket) in due {
            if let Some((waiter, _)) = self.all.get_mut(&ticket)
                && waiter.stored_by.is_some_and(|commit| commit > store.durable())
            {
                waiter.deadline = now + POSTPONED_BY;
                self.by_deadline.remove(&(deadline, ticket));
                self.by_deadline.insert((waiter.deadline, ticket));
            }
        }
    }

    /// Takes out the next request whose time is up at `now`, for the caller to answer.
    pub(crate) fn expired(&mut self, now: Duration) -> Option<(Ticket, Receipt)> {
        let &(deadline, ticket) = self.by_deadline.first()?;
        if deadline > now {
            return None;
        }
        Some((ticket, self.remove_listed(ticket).receipt))
    }

    /// Takes out a request whose ticket was just found in an index.
    fn remove_listed(&mut self, ticket: Ticket) -> Waiter {
        self.remove(ticket).expect("every ticket in an index has its waiter")
    }
}

/// The tickets of the requests that wait for the outcome of `id`.
fn tickets_for(
    by_delta: &BTreeSet<(DeltaId, Ticket)>,
    id: DeltaId,
) -> impl Iterator<Item = Ticket> {
    by_delta.range((id, MIN_TICKET)..=(id, MAX_TICKET)).map(|(_, ticket)| *ticket)
}

/// Answers a request that has its outcome. Only a committed delta's receipt carries the hash.
fn reply_settled(
    store: &Store,
    out: &mut Effects,
    ticket: Ticket,
    mut receipt: Receipt,
    hash_after_run: Option<Hash>,
) {
    let has_committed = matches!(receipt.progress, Progress::Settled(Outcome::Committed(_)));
    receipt.history_hash = hash_after_run.filter(|_| has_committed);
    out.reply(store, ticket, Reply::Receipt(receipt));
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{LaneId, Place, Tail};

    use super::*;
    use crate::server::core::base::Action;
    use crate::server::core::base::testing::Fixture;

    fn id(number: u64) -> DeltaId {
        LaneId(7).delta(number)
    }

    fn stream() -> StreamRef {
        "a@north".parse().unwrap()
    }

    fn committed() -> Outcome {
        Outcome::Committed(Tail::default())
    }

    /// The write that submitted the delta with this number, and that waits for as many seconds.
    fn write(number: u64) -> Waiter {
        let receipt = Receipt::new(id(number), stream(), Progress::Queued);
        Waiter {
            receipt,
            deadline: Duration::from_secs(number),
            stored_by: None,
            is_write: true,
            is_submitter: true,
        }
    }

    /// Syncs, and returns the receipts that have been sent, by ticket.
    fn answers(server: &mut Fixture) -> Vec<(u64, Receipt)> {
        server.sync();
        let answer = |action| match action {
            Action::Reply(Ticket(ticket), Reply::Receipt(receipt)) => (ticket, receipt),
            _ => panic!("waiters only send receipts"),
        };
        server.actions().into_iter().map(answer).collect()
    }

    fn tickets(answers: &[(u64, Receipt)]) -> Vec<u64> {
        answers.iter().map(|(ticket, _)| *ticket).collect()
    }

    #[test]
    fn an_outcome_answers_all_who_wait_for_that_delta_and_no_others() {
        let mut server = Fixture::new("south");
        let mut waiters = Waiters::default();
        for (ticket, number) in [(10, 1), (11, 1), (12, 2)] {
            waiters.add(Ticket(ticket), write(number));
        }
        waiters.settle(&server.store, &mut server.out, id(1), &committed(), Visibility::Now(None));
        let answers = answers(&mut server);
        assert_eq!(tickets(&answers), [10, 11]);
        assert_eq!(answers[0].1.progress, Progress::Settled(committed()));
        assert_eq!(waiters.due(), Some(Duration::from_secs(2)));
    }

    #[test]
    fn a_write_to_a_followed_stream_waits_until_the_copy_shows_it() {
        let mut server = Fixture::new("south");
        let mut waiters = Waiters::default();
        for number in 1..=3 {
            waiters.add(Ticket(number), write(number));
            waiters.settle(
                &server.store,
                &mut server.out,
                id(number),
                &committed(),
                Visibility::AtIndex(number),
            );
        }
        assert!(answers(&mut server).is_empty());

        let end = Mark { place: Place { index: 2, ..Place::default() }, hash: Hash::of(b"end") };
        waiters.copied(&server.store, &mut server.out, &stream(), end);
        let answers = answers(&mut server);
        assert_eq!(tickets(&answers), [1, 2]);
        assert_eq!([answers[0].1.history_hash, answers[1].1.history_hash], [None, Some(end.hash)]);

        assert!(waiters.expired(Duration::from_secs(2)).is_none());
        let (ticket, receipt) = waiters.expired(Duration::from_secs(3)).unwrap();
        assert_eq!((ticket, receipt.progress), (Ticket(3), Progress::Settled(committed())));
        assert_eq!(waiters.due(), None);
    }

    #[test]
    fn an_absent_host_ends_its_writes_but_not_requests_for_receipts() {
        let mut server = Fixture::new("south");
        let mut waiters = Waiters::default();
        waiters.add(Ticket(1), write(1));
        waiters.add(Ticket(2), Waiter { is_write: false, ..write(1) });
        waiters.host_is_away(&server.store, &mut server.out, &"east".parse().unwrap());
        assert!(answers(&mut server).is_empty());
        waiters.host_is_away(&server.store, &mut server.out, &stream().host);
        assert_eq!(tickets(&answers(&mut server)), [1]);
    }

    #[test]
    fn a_submitter_stops_counting_once_it_leaves_or_is_joined() {
        let mut waiters = Waiters::default();
        for number in 1..=3 {
            waiters.add(Ticket(number), write(number));
        }
        waiters.remove(Ticket(1));
        waiters.joined(id(2));
        assert_eq!(
            [1, 2, 3].map(|number| waiters.submitter_waits(id(number))),
            [false, false, true]
        );
    }
}
