//! Promises 2 and 3: an accepted delta commits once, in the order accepted, or is visibly rejected.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_queues::{BatchReceipt, DeadCause, Store, StoredRun};
use tidepost_replicator::protocol::Ticket;
use tidepost_replicator::{Amendment, Progress, Receipt, Submission};
use tidepost_wire::{Change, Condition, Delta, DeltaId, Hash, Outcome, Records, Rejection, Run, ServerName, StreamRef};

use super::history::Turn;
use super::promise;

struct Submitted {
    records: Hash,
    /// An earlier submission had the same idempotency key or producer number, so this one may stand for that one.
    is_repeat: bool,
    /// Another may stand for this one.
    has_key: bool,
    /// It is a create with records, which the host does not take if the stream exists.
    creates_with_records: bool,
}

struct Accepted {
    origin: ServerName,
    ticket: Ticket,
    stream: StreamRef,
    /// The outcome that the client was handed, if it was.
    told: Option<Outcome>,
}

struct Committed {
    /// Its place among all commits.
    turn: usize,
    stream: StreamRef,
    records: Hash,
}

#[derive(Default)]
pub(super) struct Fates {
    submitted: BTreeMap<Ticket, Submitted>,
    submitted_keys: BTreeSet<[u8; 16]>,
    accepted: BTreeMap<DeltaId, Accepted>,
    committed: BTreeMap<DeltaId, Committed>,
    /// Each with its stream, and the index at which that incarnation began.
    committed_keys: BTreeSet<(StreamRef, u64, [u8; 16])>,
    /// For each origin and host: the turns of its commits, in the order of submission.
    turns: BTreeMap<(ServerName, ServerName), BTreeMap<Ticket, usize>>,
    /// A requeued delta has a new id, so it is followed by its records: how often they were submitted, and committed.
    contents: BTreeMap<Hash, (usize, usize)>,
    /// What an operator has asked to drop, or to requeue.
    dropped: BTreeSet<DeltaId>,
    dropped_contents: BTreeSet<Hash>,
    requeued: BTreeSet<DeltaId>,
    commits: usize,
    /// The servers that have lost data.
    losers: BTreeSet<ServerName>,
}

impl Fates {
    pub(super) fn submitted(&mut self, ticket: Ticket, submission: &Submission) {
        let conditions = submission.key.map(Condition::Once).into_iter().chain(submission.conditions.clone()).collect();
        let key = Delta::new(submission.change.clone(), conditions, Records::none()).repeat_key();
        let is_repeat = key.is_some_and(|key| !self.submitted_keys.insert(*key.as_bytes()));
        let creates_with_records = matches!(submission.change, Change::Create { .. }) && submission.records.count() > 0;
        let records = submission.records.hash();
        self.submitted.insert(ticket, Submitted { records, is_repeat, has_key: key.is_some(), creates_with_records });
        self.contents.entry(submission.records.hash()).or_default().0 += 1;
    }

    pub(super) fn amending(&mut self, amendment: Amendment, id: DeltaId, delta: Option<&Delta>) {
        if amendment == Amendment::Drop {
            self.dropped.insert(id);
            self.dropped_contents.extend(delta.map(|delta| delta.records().hash()));
        } else {
            self.requeued.insert(id);
        }
    }

    pub(super) fn accepted(&mut self, origin: &ServerName, ticket: Ticket, receipt: &Receipt) {
        let Some(submitted) = self.submitted.get(&ticket) else { return };
        let told = if let Progress::Settled(outcome) = &receipt.progress { Some(outcome.clone()) } else { None };
        if let Some(first) = self.accepted.get(&receipt.id) {
            let is_repeat = submitted.is_repeat || self.submitted[&first.ticket].is_repeat;
            promise!(2, is_repeat, "two deltas were given the id {}", receipt.id);
            if told.is_some() {
                return;
            }
        }
        self.accepted
            .insert(receipt.id, Accepted { origin: origin.clone(), ticket, stream: receipt.stream.clone(), told });
        self.compare(receipt.id);
    }

    pub(super) fn turned(&mut self, turn: &Turn<'_>) {
        match turn {
            Turn::Committed(stored, run) => self.committed(stored, run),
            Turn::Lost(stored, run) => {
                for (number, delta) in run.deltas() {
                    self.committed.remove(&stored.placement.lane.delta(number));
                    self.contents
                        .entry(delta.records().hash())
                        .and_modify(|(_, times)| *times = times.saturating_sub(1));
                }
                self.forget_keys(stored, run);
            }
            Turn::Vanished(stored, run) => self.forget_keys(stored, run),
        }
    }

    fn forget_keys(&mut self, stored: &StoredRun, run: &Run) {
        for key in run.deltas().filter_map(|(_, delta)| delta.idempotency_key()) {
            self.committed_keys.remove(&(stored.stream.clone(), stored.after.place.since, *key.as_bytes()));
        }
    }

    fn committed(&mut self, stored: &StoredRun, run: &Run) {
        let stream = &stored.stream;
        for (number, delta) in run.deltas() {
            let id = stored.placement.lane.delta(number);
            self.commits += 1;
            let committed = Committed { turn: self.commits, stream: stream.clone(), records: delta.records().hash() };
            promise!(2, self.committed.insert(id, committed).is_none(), "{id} was committed twice");
            if delta.records().count() > 0 {
                let (submitted, committed) = self.contents.entry(delta.records().hash()).or_default();
                *committed += 1;
                promise!(
                    2,
                    committed <= submitted || delta.repeat_key().is_some(),
                    "{id} repeats records that were committed"
                );
            }
            if let Some(key) = delta.idempotency_key().filter(|_| stored.after.place.version > 0) {
                let is_new = self.committed_keys.insert((stream.clone(), stored.after.place.since, *key.as_bytes()));
                promise!(2, is_new, "{id} was committed under an idempotency key that was used");
            }
            self.compare(id);
        }
    }

    /// Once a delta is known to be both accepted and committed, it is checked against its submission.
    fn compare(&mut self, id: DeltaId) {
        let (Some(accepted), Some(committed)) = (self.accepted.get(&id), self.committed.get(&id)) else { return };
        let submitted = &self.submitted[&accepted.ticket];
        let is_same = (submitted.records, &accepted.stream) == (committed.records, &committed.stream);
        promise!(2, is_same, "{id} was committed as something else than was submitted");
        if !submitted.is_repeat && !self.losers.contains(&accepted.stream.host) {
            let turns = self.turns.entry((accepted.origin.clone(), accepted.stream.host.clone())).or_default();
            turns.insert(accepted.ticket, committed.turn);
            let (before, after) = (turns.range(..accepted.ticket).next_back(), turns.range(accepted.ticket..).nth(1));
            let around = [before.map(|(_, turn)| *turn), Some(committed.turn), after.map(|(_, turn)| *turn)];
            promise!(3, around.into_iter().flatten().is_sorted(), "{id} was committed out of order");
        }
    }

    /// A server's receipts go with its data. Those of others for its streams stay, unless it may fork.
    pub(super) fn lost(&mut self, name: &ServerName, is_unaware: bool) {
        self.accepted.retain(|_, accepted| accepted.origin != *name && !(is_unaware && accepted.stream.host == *name));
        self.losers.insert(name.clone());
    }

    pub(super) fn has_lost(&self, name: &ServerName) -> bool {
        self.losers.contains(name)
    }

    /// History comes back to a host stream by stream, so after a loss the order holds within each.
    fn check_order_in_streams(&self, origin: &ServerName) {
        let own = self
            .accepted
            .iter()
            .filter(|(_, accepted)| accepted.origin == *origin && !self.submitted[&accepted.ticket].is_repeat);
        let turns = own.filter_map(|(id, accepted)| {
            Some(((&accepted.stream, accepted.ticket), (self.committed.get(id)?.turn, id)))
        });
        let turns: Vec<_> = turns.collect::<BTreeMap<_, _>>().into_iter().collect();
        for (((stream, _), (turn, id)), ((next_stream, _), (next_turn, _))) in turns.iter().zip(turns.iter().skip(1)) {
            promise!(3, stream != next_stream || turn < next_turn, "{id} was committed out of order");
        }
    }

    /// Whether a delta that had committed and is not in the history is accounted for: its host has it as a dead letter,
    /// or it may be a repeat now, or its origin had stopped keeping it.
    fn is_accounted_for(&self, id: DeltaId, accepted: &Accepted, stores: &BTreeMap<ServerName, Store>) -> bool {
        let (submitted, host, store) =
            (&self.submitted[&accepted.ticket], &accepted.stream.host, &stores[&accepted.origin]);
        let kept = store.sent_batches(host, 0, u64::MAX - 1, usize::MAX).unwrap();
        stores[host].dead_letter(id).unwrap().is_some()
            || self.dropped.contains(&id)
            || submitted.has_key
            || submitted.records == Records::none().hash()
            || !kept.iter().any(|batch| batch.holds(id))
    }

    pub(super) fn settled(&self, origin: &ServerName, stores: &BTreeMap<ServerName, Store>) {
        let store = &stores[origin];
        self.check_order_in_streams(origin);
        let hosts = store.dead_queues().unwrap();
        let letters = hosts.iter().flat_map(|queue| store.dead_letters(&queue.host, 0..u64::MAX, usize::MAX).unwrap());
        let letters: BTreeMap<_, _> = letters
            .map(|letter| (letter.id, (store.read_dead_letter(&letter).unwrap().records().hash(), letter.cause)))
            .collect();
        let dead_contents: BTreeSet<_> = letters.values().map(|(records, _)| *records).collect();
        for (id, accepted) in self.accepted.iter().filter(|(_, accepted)| accepted.origin == *origin) {
            let (outcome, letter, records) =
                (outcome(store, *id), letters.get(id), self.submitted[&accepted.ticket].records);
            let is_committed = self.committed.contains_key(id);
            // What became of a requeued change with no records cannot be told from another's.
            let has_moved_on = records == Records::none().hash()
                || self.contents[&records].1 > 0
                || dead_contents.contains(&records)
                || self.dropped_contents.contains(&records);
            let is_kept = match letter {
                Some((kept, _)) => *kept == records,
                None => self.dropped.contains(id) || (self.requeued.contains(id) && has_moved_on),
            };
            promise!(2, accepted.told.is_none() || accepted.told == outcome, "{id} has had two outcomes");
            let Some(outcome) = outcome else {
                let is_given_up =
                    matches!(store.batch_receipts_from(*id, 1).unwrap()[..], [(_, BatchReceipt::Abandoned(_))]);
                promise!(2, is_given_up, "{id} was accepted and has no outcome");
                promise!(2, is_kept, "{id} was given up, and is not kept as it was");
                let is_called_unsent = matches!(letter, Some((_, DeadCause::Abandoned { may_have_been_sent: false })));
                promise!(2, !(is_called_unsent && is_committed), "{id} is said never to have been sent, and committed");
                continue;
            };
            let agrees = match outcome {
                Outcome::Committed(_) if !is_committed => {
                    self.has_lost(&accepted.stream.host) && self.is_accounted_for(*id, accepted, stores)
                }
                // It says that the delta may have committed in a stretch that is gone.
                Outcome::Committed(_) | Outcome::Rejected(Rejection::Overtaken) => true,
                _ => !is_committed,
            };
            promise!(2, agrees, "the history belies {outcome:?} for {id}");
            match outcome {
                Outcome::Rejected(Rejection::Dropped) => {
                    promise!(2, self.dropped.contains(id), "{id} was dropped unasked")
                }
                Outcome::Rejected(_) => {
                    promise!(2, is_kept || accepted.told.is_some(), "{id} was rejected, and its records are lost")
                }
                Outcome::Duplicate(_) if self.submitted[&accepted.ticket].creates_with_records => {
                    promise!(2, accepted.told.is_some(), "{id} was called a duplicate, and its records are lost")
                }
                _ => promise!(
                    2,
                    letter.is_none_or(|(_, cause)| cause.is_of_a_fork()),
                    "{id} is a dead letter, and was not rejected"
                ),
            }
        }
    }
}

pub(super) fn outcome(store: &Store, id: DeltaId) -> Option<Outcome> {
    if let Some(why) = store.untaken(id).unwrap() {
        return Some(Outcome::Rejected(why));
    }
    match store.batch_receipts_from(id, 1).unwrap().pop()?.1 {
        BatchReceipt::Settled(sealed) => {
            let outcomes = BatchReceipt::outcomes(&sealed).unwrap();
            outcomes.iter().find(|(number, ..)| *number == id.number).map(|(.., outcome)| outcome.clone())
        }
        BatchReceipt::Waiting { spans, .. } | BatchReceipt::Abandoned(spans) => {
            spans.iter().any(|span| span.is_dropped(id.number)).then_some(Outcome::Rejected(Rejection::Dropped))
        }
    }
}

/// What has an outcome has left the FIFO, or a restart would give it a second one.
pub(super) fn fifo_is_unsettled(name: &ServerName, store: &Store) {
    if let Some(front) = store.host_fifo().next() {
        let id = store.host_entry(front).unwrap().last;
        promise!(
            2,
            !super::durability::is_settled(store, id),
            "{id} has an outcome and is still in the FIFO of {name}"
        );
    }
}
