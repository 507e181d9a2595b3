//! Checks promises 2 and 3 of "Guarantees" in `docs/concepts.md`: an accepted delta commits once,
//! in the order accepted, or is visibly rejected. A violation panics, and no store is changed.
//!
//! A delta is one write. Its origin is the server that accepted it, and its host is the server that
//! orders its stream and decides its outcome: committed, duplicate or rejected. A receipt is the
//! origin's reply to the client, with the delta's id and any outcome so far. A dead letter is a
//! delta that did not commit, and that a server keeps for its operator to drop or requeue.
//!
//! [`Outcomes`] follows each delta from its submission through its receipt to the host's history,
//! and at the end of a scenario compares all three with the outcome on the origin's disk.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidepost_queues::{BatchReceipt, DeadCause, Store, StoredRun};
use tidepost_replicator::protocol::Ticket;
use tidepost_replicator::{Amendment, Progress, Receipt, RetentionRule, Submission};
use tidepost_wire::{
    Change, Condition, Delta, DeltaId, Hash, Outcome, Records, Rejection, Run, ServerName,
    StreamRef,
};

use super::erasure::Erasures;
use super::history::RunEvent;
use super::promise;
use super::retention::{AGE_ERROR, Retention};

/// The bytes of an idempotency key, or of the key that stands for a producer's number.
type Key = [u8; 16];

/// What a client submitted under one ticket, the number that pairs a request with its reply.
/// Tickets rise in the order of submission.
struct Submitted {
    /// The hash of its records.
    records: Hash,
    /// Those records themselves, if there are several, since a trim may then cut them.
    divisible: Option<Records>,
    /// Whether an earlier submission had the same key, so that this one may be answered with the id
    /// of that one.
    is_repeat: bool,
    /// The idempotency key or producer number, under which the host takes only one delta.
    key: Option<Key>,
    /// The time of the submission, or of the first submission with the same key.
    first_at: Duration,
    /// Whether it is a create with records, which the host does not take if the stream exists.
    creates_with_records: bool,
}

/// A delta for which its origin has given a receipt.
struct Accepted {
    origin: ServerName,
    ticket: Ticket,
    stream: StreamRef,
    /// The outcome in the receipt, if the delta had one by then.
    told: Option<Outcome>,
}

/// A delta that is in its host's history.
struct Committed {
    /// The number of this commit among all commits of the simulation.
    order: usize,
    stream: StreamRef,
    records: Hash,
    key: Option<Key>,
}

/// How often deltas with the same records were submitted, and how often they are in a history.
#[derive(Default)]
struct Counts {
    submitted: usize,
    committed: usize,
    /// Whether they have been in a history, which a host may have lost since.
    has_ever_committed: bool,
    /// Whether a client gave the records a key or a producer's number.
    is_repeatable: bool,
    /// The keys under which they have committed. A requeue gives a key to records that have none.
    keys: BTreeSet<Key>,
}

/// One dead letter.
struct Letter {
    records: Hash,
    cause: DeadCause,
}

/// The dead letters of one server.
type Letters = BTreeMap<DeltaId, Letter>;

/// What the last checks of a scenario look at.
struct Ending<'a> {
    /// What is synced on each server's disk.
    stores: &'a BTreeMap<ServerName, Store>,
    letters: BTreeMap<&'a ServerName, Letters>,
    retention: &'a Retention,
    erasures: &'a Erasures,
}

/// What has become of every delta so far.
#[derive(Default)]
pub(super) struct Outcomes {
    submitted: BTreeMap<Ticket, Submitted>,
    /// Every key that was submitted, with the time of its first use.
    submitted_keys: BTreeMap<Key, Duration>,
    /// The deltas with receipts, without those whose receipts a loss of data has voided.
    accepted: BTreeMap<DeltaId, Accepted>,
    /// The deltas in the hosts' histories, without those that a host has lost and gone on without.
    committed: BTreeMap<DeltaId, Committed>,
    /// The idempotency keys in use, each with its stream and the index at which that incarnation
    /// began.
    committed_keys: BTreeSet<(StreamRef, u64, Key)>,
    /// Those of the keys that were used in a gap, each with the delta that used it.
    skipped_keys: BTreeMap<(StreamRef, u64, Key), DeltaId>,
    /// Every retention rule that each host has had.
    rules: BTreeMap<ServerName, Vec<RetentionRule>>,
    /// The time of the latest audit of a disk.
    audited_at: Duration,
    /// For each origin and host, the `order` of each commit, in the order of submission.
    orders: BTreeMap<(ServerName, ServerName), BTreeMap<Ticket, usize>>,
    /// The counts for each hash of records. A requeued delta has a new id, so it is followed by its
    /// records.
    contents: BTreeMap<Hash, Counts>,
    /// The deltas that an operator has asked to drop.
    dropped: BTreeSet<DeltaId>,
    /// The hashes of the records of the `dropped` deltas.
    dropped_contents: BTreeSet<Hash>,
    /// The deltas that an operator has asked to requeue.
    requeued: BTreeSet<DeltaId>,
    /// The number of commits so far.
    commits: usize,
    /// The deltas that have left their stream's history in a loss, and how far each has come since.
    strays: BTreeMap<StreamRef, BTreeMap<DeltaId, Stray>>,
    /// The servers that have lost data.
    losers: BTreeSet<ServerName>,
    /// For each stream, the highest version through which an operator has asked its host to trim.
    trimmed: BTreeMap<StreamRef, u64>,
    /// The entry of `trimmed` at the time when an operator last asked the host to repair the
    /// stream.
    trimmed_before_repair: BTreeMap<StreamRef, u64>,
}

impl Outcomes {
    /// Notes what a client is about to submit.
    pub(super) fn submitted(&mut self, ticket: Ticket, submission: &Submission, now: Duration) {
        let conditions = submission
            .key
            .map(Condition::Once)
            .into_iter()
            .chain(submission.conditions.clone())
            .collect();
        let key = repeat_key(&Delta::new(submission.change.clone(), conditions, Records::none()));
        let is_repeat = key.is_some_and(|key| self.submitted_keys.contains_key(&key));
        let first_at = match key {
            Some(key) => *self.submitted_keys.entry(key).or_insert(now),
            None => now,
        };
        let creates_with_records =
            matches!(submission.change, Change::Create { .. }) && submission.records.count() > 0;
        let records = submission.records.hash();
        let divisible = Some(submission.records.clone()).filter(|records| records.count() > 1);
        self.submitted.insert(
            ticket,
            Submitted { records, divisible, is_repeat, key, first_at, creates_with_records },
        );
        let counts = self.contents.entry(records).or_default();
        counts.submitted += 1;
        counts.is_repeatable |= key.is_some();
    }

    /// Notes the retention rules that a host has now.
    pub(super) fn note_rules(&mut self, host: &ServerName, rules: &[RetentionRule]) {
        let known = self.rules.entry(host.clone()).or_default();
        for rule in rules {
            if !known.contains(rule) {
                known.push(rule.clone());
            }
        }
    }

    fn rules_of(&self, host: &ServerName) -> impl Iterator<Item = &RetentionRule> {
        self.rules.get(host).into_iter().flatten()
    }

    /// Whether a rule of its host's may have removed a delta that was submitted at `submitted_at`
    /// and committed at `version`. A limit on size always leaves the newest records.
    fn may_be_past_rule(
        &self,
        stream: &StreamRef,
        submitted_at: Duration,
        version: u64,
        end: &Ending<'_>,
    ) -> bool {
        let head = end.stores[&stream.host].stream_state(stream).unwrap().mark.place;
        let has_later_records = head.version > version || head.since > 1;
        self.rules_of(&stream.host).filter(|rule| rule.pattern.matches(&stream.name)).any(|rule| {
            rule.max_age.is_some_and(|age| submitted_at + age <= self.audited_at + AGE_ERROR)
                || (rule.max_bytes.is_some() && has_later_records)
        })
    }

    /// Notes the time at which the next runs are found on a disk.
    pub(super) fn begin_audit(&mut self, now: Duration) {
        self.audited_at = now;
    }

    /// Whether a host may have forgotten a key by now.
    fn may_have_expired(&self, host: &ServerName, key: &Key) -> bool {
        let first_used = self.submitted_keys.get(key).copied().unwrap_or_default();
        let mut key_ages = self.rules_of(host).filter_map(|rule| rule.key_age);
        key_ages.any(|age| first_used + age <= self.audited_at + AGE_ERROR)
    }

    /// Notes that an operator has asked to drop or requeue a delta.
    pub(super) fn amending(&mut self, amendment: Amendment, id: DeltaId, delta: Option<&Delta>) {
        if amendment == Amendment::Drop {
            self.dropped.insert(id);
            self.dropped_contents.extend(delta.map(|delta| delta.records().hash()));
        } else {
            self.requeued.insert(id);
        }
    }

    /// Notes that an operator has asked the host to remove the records through this version.
    pub(super) fn trimming(&mut self, stream: &StreamRef, through: u64) {
        let trimmed = self.trimmed.entry(stream.clone()).or_default();
        *trimmed = through.max(*trimmed);
    }

    /// Notes that an operator has asked the host to repair the stream. If the stream has forked
    /// into two histories, the repair may discard the host's.
    pub(super) fn repairing(&mut self, stream: &StreamRef) {
        if let Some(through) = self.trimmed.get(stream) {
            self.trimmed_before_repair.insert(stream.clone(), *through);
        }
    }

    /// Notes a receipt, and requires that no two different deltas get one id.
    pub(super) fn accepted(&mut self, origin: &ServerName, ticket: Ticket, receipt: &Receipt) {
        // A receipt may also answer a query about an earlier delta, which submits nothing.
        let Some(submitted) = self.submitted.get(&ticket) else { return };
        let told = if let Progress::Settled(outcome) = &receipt.progress {
            Some(outcome.clone())
        } else {
            None
        };
        if let Some(first) = self.accepted.get(&receipt.id) {
            let is_repeat = submitted.is_repeat || self.submitted[&first.ticket].is_repeat;
            promise!(2, is_repeat, "two deltas were given the id {}", receipt.id);
            if told.is_some() {
                return;
            }
        }
        self.accepted.insert(
            receipt.id,
            Accepted { origin: origin.clone(), ticket, stream: receipt.stream.clone(), told },
        );
        self.compare(receipt.id);
    }

    /// Notes that a run (consecutive deltas for one stream) has entered or left its host's history.
    pub(super) fn note_run(&mut self, event: &RunEvent<'_>) {
        match event {
            RunEvent::Committed(stored, run) => self.committed(stored, run),
            RunEvent::Lost(stored, run) => {
                for (number, delta) in run.deltas() {
                    let id = stored.placement.lane.delta(number);
                    self.committed.remove(&id);
                    self.strays.entry(stored.stream.clone()).or_default().insert(id, Stray::Lost);
                    if let Some(counts) = self.contents.get_mut(&delta.records().hash()) {
                        counts.committed = counts.committed.saturating_sub(1);
                    }
                }
                self.forget_keys(stored, run);
            }
            RunEvent::Returned(..) => {}
            RunEvent::Skipped(stored, run) => {
                for (number, delta) in run.deltas() {
                    let Some(key) = delta.idempotency_key() else { continue };
                    let key = (stored.stream.clone(), stored.after.place.since, *key.as_bytes());
                    self.skipped_keys.insert(key, stored.placement.lane.delta(number));
                }
            }
            RunEvent::Vanished(stored, run) => self.forget_keys(stored, run),
        }
    }

    /// Frees the idempotency keys in a gap at `host` whose origins were allowed to discard their
    /// deltas. No disk has a trace of those.
    pub(super) fn forget_discarded_keys(&mut self, host: &ServerName, retention: &Retention) {
        let is_discarded = |(stream, ..): &(StreamRef, u64, Key), id: &mut DeltaId| {
            stream.host == *host
                && self.accepted.get(id).is_some_and(|accepted| {
                    let submitted_at = self.submitted[&accepted.ticket].first_at;
                    !retention.is_recovering(host)
                        && retention.allowed_discarding(&accepted.origin, host, submitted_at)
                })
        };
        for (key, _) in self.skipped_keys.extract_if(.., is_discarded) {
            self.committed_keys.remove(&key);
        }
    }

    /// Frees the idempotency keys of a run that the host has lost.
    fn forget_keys(&mut self, stored: &StoredRun, run: &Run) {
        for key in run.deltas().filter_map(|(_, delta)| delta.idempotency_key()) {
            self.committed_keys.remove(&(
                stored.stream.clone(),
                stored.after.place.since,
                *key.as_bytes(),
            ));
        }
    }

    /// Notes the deltas of a newly committed run, and requires that none is a repeat.
    fn committed(&mut self, stored: &StoredRun, run: &Run) {
        let stream = &stored.stream;
        for (number, delta) in run.deltas() {
            let id = stored.placement.lane.delta(number);
            self.commits += 1;
            let committed = Committed {
                order: self.commits,
                stream: stream.clone(),
                records: delta.records().hash(),
                key: repeat_key(delta),
            };
            promise!(2, self.committed.insert(id, committed).is_none(), "{id} was committed twice");
            if delta.records().count() > 0 {
                let counts = self.contents.entry(delta.records().hash()).or_default();
                counts.committed += 1;
                counts.has_ever_committed = true;
                // Whether a key may be used again is checked below.
                let has_same_key = repeat_key(delta).is_some_and(|key| !counts.keys.insert(key));
                // What a trim has left of a dead letter was never submitted in that form.
                let is_first_of_a_part = counts.submitted == 0 && counts.committed == 1;
                promise!(
                    2,
                    counts.committed <= counts.submitted
                        || counts.is_repeatable
                        || has_same_key
                        || (is_first_of_a_part && delta.repeat_key().is_some()),
                    "{id} repeats records that were committed"
                );
            }
            if let Some(key) = delta.idempotency_key().filter(|_| stored.after.place.version > 0) {
                let is_new = self.committed_keys.insert((
                    stream.clone(),
                    stored.after.place.since,
                    *key.as_bytes(),
                ));
                promise!(
                    2,
                    is_new || self.may_have_expired(&stream.host, key.as_bytes()),
                    "{id} was committed under an idempotency key that was used"
                );
            }
            self.compare(id);
            if *delta.change() == Change::Delete {
                for stray in self.strays.get_mut(stream).into_iter().flat_map(BTreeMap::values_mut)
                {
                    *stray = Stray::Deleted.max(*stray);
                }
            }
        }
    }

    /// Checks a delta's content and order, once it is known to be both accepted and committed.
    fn compare(&mut self, id: DeltaId) {
        let (Some(accepted), Some(committed)) = (self.accepted.get(&id), self.committed.get(&id))
        else {
            return;
        };
        let submitted = &self.submitted[&accepted.ticket];
        let is_same =
            (submitted.records, &accepted.stream) == (committed.records, &committed.stream);
        promise!(2, is_same, "{id} was committed as something else than was submitted");
        // A repeat may have the id of an earlier submission, so its ticket says nothing of the
        // order. After a loss at the host, only `check_order_in_streams` applies.
        if !submitted.is_repeat && !self.losers.contains(&accepted.stream.host) {
            let orders = self
                .orders
                .entry((accepted.origin.clone(), accepted.stream.host.clone()))
                .or_default();
            orders.insert(accepted.ticket, committed.order);
            let before = orders.range(..accepted.ticket).next_back();
            let after = orders.range(accepted.ticket..).nth(1);
            let around = [
                before.map(|(_, order)| *order),
                Some(committed.order),
                after.map(|(_, order)| *order),
            ];
            promise!(
                3,
                around.into_iter().flatten().is_sorted(),
                "{id} was committed out of order"
            );
        }
    }

    /// Forgets the receipts that a server's loss of data has voided. Those are its own and, if it
    /// is unaware of the loss and so may fork its streams, those of other origins for its streams.
    pub(super) fn lost(&mut self, name: &ServerName, is_unaware: bool) {
        self.accepted.retain(|_, accepted| accepted.origin != *name);
        if is_unaware {
            self.may_fork(name);
        }
        self.losers.insert(name.clone());
        let hosted = self.strays.iter_mut().filter(|(stream, _)| stream.host == *name);
        for stray in hosted.flat_map(|(_, strays)| strays.values_mut()) {
            if *stray == Stray::Deleted {
                *stray = Stray::Untraceable;
            }
        }
    }

    /// Forgets the receipts for a host's streams, since it may go on without their history.
    pub(super) fn may_fork(&mut self, host: &ServerName) {
        self.accepted.retain(|_, accepted| accepted.stream.host != *host);
    }

    /// Whether the host lost the delta, deleted its stream, and then lost data again.
    pub(super) fn is_untraceable(&self, stream: &StreamRef, id: DeltaId) -> bool {
        self.strays.get(stream).and_then(|strays| strays.get(&id)) == Some(&Stray::Untraceable)
    }

    pub(super) fn has_lost(&self, name: &ServerName) -> bool {
        self.losers.contains(name)
    }

    /// Checks the order of an origin's deltas within each stream. History comes back to a host
    /// stream by stream, so this is the order that holds even after a loss.
    fn check_order_in_streams(&self, origin: &ServerName) {
        let own = self.accepted.iter().filter(|(_, accepted)| {
            accepted.origin == *origin && !self.submitted[&accepted.ticket].is_repeat
        });
        let orders = own.filter_map(|(id, accepted)| {
            Some(((&accepted.stream, accepted.ticket), (self.committed.get(id)?.order, id)))
        });
        let orders: Vec<_> = orders.collect::<BTreeMap<_, _>>().into_iter().collect();
        for (((stream, _), (order, id)), ((next_stream, _), (next_order, _))) in
            orders.iter().zip(orders.iter().skip(1))
        {
            promise!(
                3,
                stream != next_stream || order < next_order,
                "{id} was committed out of order"
            );
        }
    }

    /// Checks, once all has drained, that every delta which `origin` accepted has had its one
    /// outcome.
    pub(super) fn settled(
        &self,
        origin: &ServerName,
        stores: &BTreeMap<ServerName, Store>,
        retention: &Retention,
        erasures: &Erasures,
    ) {
        self.check_order_in_streams(origin);
        let end = Ending {
            stores,
            retention,
            erasures,
            letters: stores.iter().map(|(name, store)| (name, dead_letters(store))).collect(),
        };
        for (id, accepted) in
            self.accepted.iter().filter(|(_, accepted)| accepted.origin == *origin)
        {
            let outcome = outcome(&stores[origin], *id);
            promise!(
                2,
                accepted.told.is_none() || accepted.told == outcome,
                "{id} has had two outcomes"
            );
            match outcome {
                Some(outcome) => {
                    self.check_against_history(*id, accepted, &outcome, &end);
                    self.check_against_letters(*id, accepted, &outcome, &end);
                }
                None => self.check_abandoned(*id, accepted, &end),
            }
        }
    }

    /// Requires that a delta with no outcome was abandoned, because its host was removed as a peer
    /// or lost the outcome, and that it is kept as a dead letter.
    fn check_abandoned(&self, id: DeltaId, accepted: &Accepted, end: &Ending<'_>) {
        let receipts = end.stores[&accepted.origin].batch_receipts_from(id, 1).unwrap();
        let is_given_up = matches!(receipts[..], [(_, BatchReceipt::Abandoned(_))]);
        promise!(2, is_given_up, "{id} was accepted and has no outcome");
        let letters = &end.letters[&accepted.origin];
        promise!(
            2,
            self.is_kept_as_letter(id, accepted, letters),
            "{id} was given up, and is not kept as it was"
        );
        let unsent = DeadCause::Abandoned { may_have_been_sent: false };
        let is_called_unsent = letters.get(&id).is_some_and(|letter| letter.cause == unsent);
        promise!(
            2,
            !(is_called_unsent && self.committed.contains_key(&id)),
            "{id} is said never to have been sent, and committed"
        );
    }

    /// Requires that a delta is in its stream's history exactly if its outcome says so.
    fn check_against_history(
        &self,
        id: DeltaId,
        accepted: &Accepted,
        outcome: &Outcome,
        end: &Ending<'_>,
    ) {
        let is_committed = self.committed.contains_key(&id);
        let host_has_lost = self.has_lost(&accepted.stream.host);
        match outcome {
            Outcome::Committed(tail) if !is_committed && host_has_lost => {
                let is_accounted_for = self.is_accounted_for(id, accepted, tail.version, end);
                promise!(
                    2,
                    is_accounted_for,
                    "{id} had committed, and did not come back after a loss"
                );
            }
            // This outcome says that the delta may have committed in a part of the history that is
            // gone.
            Outcome::Rejected(Rejection::Overtaken) => {}
            // A host that has lost the history with this delta in it may still know its key or its
            // producer's number. It is then right to say that the write has committed before.
            Outcome::Duplicate(_) if host_has_lost && self.has_committed_as_retry(id, accepted) => {
            }
            Outcome::Resent { .. } if host_has_lost && is_committed => {}
            _ => {
                let should_be_committed = matches!(outcome, Outcome::Committed(_));
                promise!(
                    2,
                    is_committed == should_be_committed,
                    "the history belies {outcome:?} for {id}"
                );
            }
        }
    }

    /// Requires that records which the host did not take are a dead letter at their origin, unless
    /// the client was told.
    fn check_against_letters(
        &self,
        id: DeltaId,
        accepted: &Accepted,
        outcome: &Outcome,
        end: &Ending<'_>,
    ) {
        let letters = &end.letters[&accepted.origin];
        let was_told = accepted.told.is_some();
        match outcome {
            Outcome::Rejected(Rejection::Dropped) => {
                promise!(2, self.dropped.contains(&id), "{id} was dropped unasked");
            }
            Outcome::Rejected(_) => {
                let is_kept = self.is_kept_as_letter(id, accepted, letters);
                promise!(2, is_kept || was_told, "{id} was rejected, and its records are lost");
            }
            Outcome::Duplicate(_) if self.submitted[&accepted.ticket].creates_with_records => {
                promise!(2, was_told, "{id} was called a duplicate, and its records are lost");
            }
            _ => {
                let is_expected = letters.get(&id).is_none_or(|letter| letter.cause.is_of_a_fork());
                promise!(2, is_expected, "{id} is a dead letter, and was not rejected");
            }
        }
    }

    /// Whether a delta is among one server's dead letters with its records unchanged, or an
    /// operator has dropped it, or has requeued it and its records have turned up again.
    fn is_kept_as_letter(&self, id: DeltaId, accepted: &Accepted, letters: &Letters) -> bool {
        let records = self.submitted[&accepted.ticket].records;
        if let Some(letter) = letters.get(&id) {
            return letter.records == records;
        }
        // What became of a requeued change with no records cannot be told from another's.
        let has_turned_up = || {
            records == Records::none().hash()
                || self.contents[&records].has_ever_committed
                || letters.values().any(|letter| letter.records == records)
                || self.dropped_contents.contains(&records)
        };
        self.dropped.contains(&id) || (self.requeued.contains(&id) && has_turned_up())
    }

    /// Whether a delta that had ended at `version` is a dead letter at its host with exactly the
    /// records that an operator's trim had left of it.
    fn is_kept_as_cut_letter(
        &self,
        id: DeltaId,
        accepted: &Accepted,
        version: u64,
        letters: &Letters,
    ) -> bool {
        let Some(records) = &self.submitted[&accepted.ticket].divisible else { return false };
        let through = self.trimmed.get(&accepted.stream).copied().unwrap_or(0);
        let cut = (through + u64::from(records.count())).saturating_sub(version);
        let left = records.without_first(cut).unwrap();
        letters.get(&id).is_some_and(|letter| letter.records == left.hash())
    }

    /// Whether another delta has committed the same records under the same key.
    fn has_committed_as_retry(&self, id: DeltaId, accepted: &Accepted) -> bool {
        let submitted = &self.submitted[&accepted.ticket];
        submitted.key.is_some()
            && self.committed.iter().any(|(other_id, other)| {
                *other_id != id
                    && other.key == submitted.key
                    && other.stream == accepted.stream
                    && other.records == submitted.records
            })
    }

    /// Whether the promises allow a delta that had committed at `version` to be missing from the
    /// history of a host that has lost data.
    fn is_accounted_for(
        &self,
        id: DeltaId,
        accepted: &Accepted,
        version: u64,
        end: &Ending<'_>,
    ) -> bool {
        let Accepted { origin, stream, ticket, .. } = accepted;
        let submitted = &self.submitted[ticket];
        let has_no_records = submitted.records == Records::none().hash();
        let letters = &end.letters[&stream.host];
        let is_dead_letter = self.is_kept_as_letter(id, accepted, letters)
            || self.is_kept_as_cut_letter(id, accepted, version, letters);
        // The repair of a fork makes its letters at the server that gives up its branch.
        let is_dead_letter = is_dead_letter
            || end.letters.values().any(|letters| {
                letters.get(&id).is_some_and(|letter| {
                    matches!(letter.cause, DeadCause::Forked | DeadCause::PerhapsForked)
                        && letter.records == submitted.records
                })
            });
        let has_committed_as_retry = self.has_committed_as_retry(id, accepted);
        // A repair makes dead letters of the branch that it cuts off, but not of what was trimmed.
        let was_trimmed =
            self.trimmed_before_repair.get(stream).is_some_and(|through| version <= *through);
        // An origin keeps committed deltas for a time, in case the host loses them. The loss is
        // excused only if the origin was allowed to discard this delta, and did.
        let kept =
            end.stores[origin].sent_batches(&stream.host, 0, u64::MAX - 1, usize::MAX).unwrap();
        let was_discarded =
            end.retention.allowed_discarding(origin, &stream.host, submitted.first_at)
                && !kept.iter().any(|batch| batch.contains(id));
        // Once the host has trimmed or deleted a delta, its origin erases it too.
        let was_erased = end.erasures.was_hidden(id);
        has_no_records
            || was_erased
            || self.is_untraceable(stream, id)
            || is_dead_letter
            || has_committed_as_retry
            || was_trimmed
            || self.may_be_past_rule(stream, submitted.first_at, version, end)
            || was_discarded
    }
}

/// What has happened since a committed delta left its stream's history in a loss.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stray {
    /// Nothing yet. It must commit again, or be a dead letter at the host.
    Lost,
    /// A client has deleted the stream. The dead letter stays all the same.
    Deleted,
    /// The host has then lost data again, with the dead letter. It cannot tell the delta from those
    /// that the delete removed.
    Untraceable,
}

fn dead_letters(store: &Store) -> Letters {
    let mut letters = Letters::new();
    for queue in store.dead_queues().unwrap() {
        for letter in store.dead_letters(&queue.host, 0..u64::MAX, usize::MAX).unwrap() {
            let records = store.read_dead_letter(&letter).unwrap().records().hash();
            letters.insert(letter.id, Letter { records, cause: letter.cause });
        }
    }
    letters
}

fn repeat_key(delta: &Delta) -> Option<Key> {
    delta.repeat_key().map(|key| *key.as_bytes())
}

/// The outcome that a server's store has on record for a delta.
pub(super) fn outcome(store: &Store, id: DeltaId) -> Option<Outcome> {
    // The host called this create a duplicate and ignored its records, so the origin treats it as
    // rejected.
    if let Some(why) = store.ignored_create(id).unwrap() {
        return Some(Outcome::Rejected(why));
    }
    match store.batch_receipts_from(id, 1).unwrap().pop()?.1 {
        settled @ (BatchReceipt::Settled(_) | BatchReceipt::Folded(_)) => {
            let outcomes = settled.into_outcomes().unwrap()?;
            outcomes
                .iter()
                .find(|(number, ..)| *number == id.number)
                .map(|(.., outcome)| outcome.clone())
        }
        BatchReceipt::Waiting { spans, .. } | BatchReceipt::Abandoned(spans) => spans
            .iter()
            .any(|span| span.is_dropped(id.number))
            .then_some(Outcome::Rejected(Rejection::Dropped)),
    }
}

/// Requires that the front of a host's FIFO (its inbound queue on disk) has no outcome yet, since a
/// restart would apply it again and give it a second one.
pub(super) fn check_fifo_is_unsettled(name: &ServerName, store: &Store) {
    if let Some(front) = store.host_fifo().next() {
        let id = store.host_entry(front).unwrap().last;
        promise!(
            2,
            !super::durability::is_settled(store, id),
            "{id} has an outcome and is still in the FIFO of {name}"
        );
    }
}
