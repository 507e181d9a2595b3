//! Accepting or refusing a group of writes, and arranging each one's answer.
//!
//! The core calls [`submit_group`] for an application's writes. Every write of the group is checked
//! before any is queued, so a group is accepted whole or refused whole. An accepted write is
//! answered after the next sync, or waits longer for its outcome if the host can be reached.
//!
//! This file writes the origin's tables itself. Through [`WritePath`] it may also seal a batch.

use tidepost_queues::{Result, Store};
use tidepost_wire::{Condition, Delta, DeltaId};

use super::path::WritePath;
use super::refusal::{KeyUse, WriteChecks, key_use};
use crate::api::{Event, Progress, Receipt, Refusal, Submission};
use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::origin::{KnownProducer, Waiter, incarnation_pin};

/// Submissions that are accepted together and in order, or refused together.
pub(crate) type WriteGroup = Vec<(Ticket, Submission)>;

/// The size of the records of all the writes in a group.
pub(super) fn bytes_of(group: &WriteGroup) -> u64 {
    group.iter().map(|(_, submission)| submission.records.body().len() as u64).sum()
}

/// The delta that stands for a submission in the queues.
struct Entered {
    id: DeltaId,
    /// Whether the submission repeated a delta that was queued already, so nothing new was queued.
    joined: bool,
}

/// Queues all the writes of a group, or refuses them all with the first refusal that is found.
pub(crate) fn submit_group(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    path: &mut WritePath<'_>,
    group: WriteGroup,
) -> Result<()> {
    let group_bytes = bytes_of(&group);
    let deltas: Vec<_> = group.iter().map(|(_, submission)| delta_of(submission, None)).collect();
    let checks = path.checks(store, env);
    for ((_, submission), delta) in group.iter().zip(&deltas) {
        if let Some(refusal) = checks.refusal(submission, delta, group_bytes)? {
            out.report_refusal(None, metric_label(&refusal), format!("a write: {refusal}"));
            for (ticket, _) in &group {
                out.refuse_write(*ticket, refusal.clone());
            }
            return Ok(());
        }
    }
    for ((ticket, submission), delta) in group.into_iter().zip(deltas) {
        accept(store, env, out, path, ticket, submission, delta)?;
    }
    Ok(())
}

/// Why a dead letter cannot be queued again as this submission, if it cannot.
pub(crate) fn refusal_of_requeue(
    checks: &WriteChecks<'_>,
    submission: &Submission,
) -> Result<Option<Refusal>> {
    checks.refusal_ignoring_host(&submission.stream, &delta_of(submission, None))
}

/// Queues a dead letter's contents as a new delta, for the incarnation of its stream that is known
/// now. [`refusal_of_requeue`] must have found nothing against it.
pub(crate) fn submit_requeued(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    path: &mut WritePath<'_>,
    submission: &Submission,
) -> Result<DeltaId> {
    let entered = enter(store, env, out, path, submission, delta_of(submission, None))?;
    Ok(entered.id)
}

/// Queues a write that has passed its checks, and answers it or makes it wait for its outcome.
fn accept(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    path: &mut WritePath<'_>,
    ticket: Ticket,
    submission: Submission,
    delta: Delta,
) -> Result<()> {
    let producer_write = delta.producer().copied();
    let Entered { id, joined } = enter(store, env, out, path, &submission, delta)?;

    let mut last_seq = None;
    let mut is_doubted = false;
    if let Some(write) = producer_write {
        let known = KnownProducer::load(store, &submission.stream, write)?;
        is_doubted = known.predicted_rejection().is_some();
        if is_doubted {
            // The host decides, so the number counts for the producer only if the write commits.
            path.waiters.track_doubted_write(id, write);
        } else {
            last_seq = known.accept(&mut store.origin());
        }
    }

    let host = &submission.stream.host;
    let progress = if host == env.name() { Progress::Acked } else { Progress::Queued };
    let stored_by = (host == env.name()).then(|| store.barrier());
    let waits = path.checks(store, env).outcome_is_near(host) && !submission.wait.is_zero();
    let receipt =
        Receipt { joined, last_seq, is_doubted, ..Receipt::new(id, submission.stream, progress) };
    if waits {
        let deadline = env.elapsed().saturating_add(submission.wait);
        path.waiters.add(
            ticket,
            Waiter { receipt, deadline, stored_by, is_write: true, is_submitter: !joined },
        );
    } else {
        out.reply(store, ticket, Reply::Receipt(receipt));
    }
    Ok(())
}

/// Adds the submission's `delta` to its lane, unless it repeats a delta that is still unsettled.
fn enter(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    path: &mut WritePath<'_>,
    submission: &Submission,
    mut delta: Delta,
) -> Result<Entered> {
    let stream = &submission.stream;
    if let KeyUse::Repeats(id) = key_use(store, stream, &delta)? {
        out.report(Event::Duplicates { from: env.name().clone(), deltas: 1 });
        path.waiters.joined(id);
        return Ok(Entered { id, joined: true });
    }
    if path.peers.is_copied(stream)
        && let Some(incarnation) = incarnation_pin(&mut store.origin(), stream, delta.change())?
    {
        delta = delta_of(submission, Some(incarnation));
    }
    let id = path.add(store, env, out, stream, delta)?;
    if submission.has_transient_receipt && stream.host == *env.name() {
        store.receipts().mark_transient(id);
    }
    Ok(Entered { id, joined: false })
}

/// The delta for a submission. `incarnation` binds it to one lifetime of its stream.
fn delta_of(submission: &Submission, incarnation: Option<Condition>) -> Delta {
    let key = submission.key.map(Condition::Once);
    let given = submission.conditions.iter().cloned();
    let conditions = key.into_iter().chain(given).chain(incarnation).collect();
    Delta::new(submission.change.clone(), conditions, submission.records.clone())
}

/// The label under which the metrics and the status count a refusal.
fn metric_label(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::NotAPeer(_) => "not_a_peer",
        Refusal::NotGranted(_) | Refusal::Unwelcome(_) => "not_granted",
        Refusal::Twin { .. } => "twin",
        Refusal::TooLarge { .. } => "too_large",
        Refusal::QueueFull { .. } => "queue_full",
        Refusal::StreamFull { .. } | Refusal::StreamFullAtHost(_) => "stream_full",
        Refusal::DiskFull { .. } => "disk_full",
        Refusal::KeyReused => "key_reused",
        Refusal::Incoherent => "malformed",
        Refusal::NotWriting => "not_writing",
        Refusal::HostAway(_) => "host_away",
        Refusal::Foreseen(_) => "producer",
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tidepost_wire::{Change, IdempotencyKey, Records, StreamName, limits};

    use super::*;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::base::{Action, Mode};
    use crate::server::core::host::HostFifo;
    use crate::server::core::origin::{Lanes, Waiters};
    use crate::server::core::peer::{Peers, Shared};

    /// The server `north`, which has no peers.
    struct Server {
        fixture: Fixture,
        lanes: Lanes,
        peers: Peers,
        shared: Shared,
    }

    impl Server {
        fn new() -> Self {
            let fixture = Fixture::new("north");
            let shared =
                Shared { fifo: HostFifo::load(&fixture.store), waiters: Waiters::default() };
            Self { fixture, lanes: Lanes::new([7; 32]), peers: Peers::default(), shared }
        }

        /// Submits a group, syncs it, and gives the replies.
        fn submit(&mut self, group: Vec<Submission>) -> Vec<Reply> {
            let Fixture { store, env, out, .. } = &mut self.fixture;
            let mut path = WritePath::new(&mut self.lanes, &mut self.peers, &mut self.shared);
            submit_group(store, env, out, &mut path, (0..).map(Ticket).zip(group).collect())
                .unwrap();
            path.seal_all(store, env, out).unwrap();
            self.fixture.sync();
            let replies = self.fixture.actions().into_iter().filter_map(|action| match action {
                Action::Reply(_, reply) => Some(reply),
                _ => None,
            });
            replies.collect()
        }

        fn answer(&mut self, submission: Submission) -> Result<Receipt, Refusal> {
            match self.submit(vec![submission]).pop() {
                Some(Reply::Receipt(receipt)) => Ok(receipt),
                Some(Reply::Refused(refusal)) => Err(refusal),
                other => panic!("a write got the reply {other:?}"),
            }
        }
    }

    fn append(host: &str, record: &'static str) -> Submission {
        let stream = "orders".parse::<StreamName>().unwrap().at(&host.parse().unwrap());
        let change = Change::Append {
            content_type: "text/plain".parse().unwrap(),
            create: true,
            close: false,
        };
        let mut submission =
            Submission::new(stream, change, Records::whole(record.into()).unwrap());
        submission.wait = Duration::ZERO;
        submission
    }

    #[test]
    fn one_refused_write_refuses_its_group_and_nothing_is_stored() {
        let mut server = Server::new();
        let refused = Reply::Refused(Refusal::NotAPeer("south".parse().unwrap()));
        assert_eq!(
            server.submit(vec![append("north", "a"), append("south", "b")]),
            [refused.clone(), refused]
        );
        assert!(server.fixture.store.host_fifo().is_empty());
        assert_eq!(server.fixture.out.refusals()[0].reason, "not_a_peer");
        assert_eq!(server.answer(append("north", "a")).unwrap().id.number, 1);
    }

    #[test]
    fn a_repeated_key_joins_the_first_write_only_with_the_same_records() {
        let mut server = Server::new();
        let keyed = |record| Submission {
            key: Some(IdempotencyKey::new(b"order-1")),
            ..append("north", record)
        };
        let first = server.answer(keyed("a")).unwrap();
        let repeat = server.answer(keyed("a")).unwrap();
        assert_eq!((first.joined, repeat.joined, repeat.id), (false, true, first.id));
        assert_eq!(server.answer(keyed("b")), Err(Refusal::KeyReused));
    }

    #[test]
    fn only_the_last_write_passes_the_quota() {
        let mut server = Server::new();
        server.fixture.env.settings.outbound_bytes = 1;
        assert!(server.answer(append("north", "longer than the quota")).is_ok());
        assert!(matches!(
            server.answer(append("north", "a")),
            Err(Refusal::QueueFull { limit: 1, .. })
        ));
    }

    #[test]
    fn a_client_may_not_give_the_servers_own_conditions_or_an_overlong_sequence() {
        let mut server = Server::new();
        let with = |condition| Submission { conditions: vec![condition], ..append("north", "a") };
        let sequence = |length| Condition::Sequence(vec![b'a'; length].into());
        assert_eq!(
            server.answer(with(Condition::Incarnation(Default::default()))),
            Err(Refusal::Incoherent)
        );
        assert_eq!(
            server.answer(with(sequence(limits::SEQUENCE_BYTES + 1))),
            Err(Refusal::Incoherent)
        );
        assert!(server.answer(with(sequence(limits::SEQUENCE_BYTES))).is_ok());
    }

    #[test]
    fn a_full_disk_is_reported_before_a_read_only_server_and_that_before_a_bad_write() {
        let mut server = Server::new();
        server.fixture.env.settings.max_delta = 1;
        assert_eq!(
            server.answer(append("north", "abc")),
            Err(Refusal::TooLarge { bytes: 3, limit: 1 })
        );
        server.fixture.env.mode = Mode::Inspect;
        assert_eq!(server.answer(append("north", "abc")), Err(Refusal::NotWriting));
        server.fixture.env.disk.free = 0;
        assert!(matches!(server.answer(append("north", "abc")), Err(Refusal::DiskFull { .. })));
    }
}
