//! Submitting a dead letter again, for an operator.
//!
//! A *dead letter* is an accepted write (a *delta*) that did not commit. Requeueing removes it and
//! queues its contents as a new delta, in one transaction. Without `force`, a letter stays where it
//! is if requeueing could surprise the operator: a condition would have to be left out, the delta
//! could commit twice, or it would close or delete whichever stream has its name now.
//!
//! A restore brings back letters that have been requeued since the backup. So the new delta gets a
//! key from its letter's id, by which the host recognises a second requeue.
//!
//! The quota on what is queued for the stream's *host*, the server that orders it, does not stop a
//! requeue, since the letter counts against it already. Nor do the permissions that the host has
//! granted: if the host rejects the delta, it becomes a dead letter again.

use tidepost_queues::{DeadCause, DeadLetter, Result, Store, StoreError};
use tidepost_wire::{Change, Condition, Delta, IdempotencyKey, Rejection};

use crate::api::{Amended, Obstacle, Submission};
use crate::server::core::base::{Effects, Env};
use crate::server::core::writes::{WritePath, refusal_of_requeue, submit_requeued};

/// A request to requeue one dead letter.
pub(super) struct Requeue {
    pub(super) letter: DeadLetter,
    /// Whether the operator accepts the risks that would otherwise leave the letter in place.
    pub(super) force: bool,
    /// Whether only to report what would be done.
    pub(super) dry_run: bool,
}

impl Requeue {
    pub(super) fn run(
        self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        path: &mut WritePath<'_>,
    ) -> Result<Amended> {
        let Self { letter, force, dry_run } = self;
        let delta = match store.read_dead_letter(&letter) {
            Ok(delta) => delta,
            Err(error @ StoreError::Damaged(_)) => {
                return Ok(Amended::Left(Obstacle::Unreadable(error.to_string())));
            }
            Err(error) => return Err(error),
        };
        let stream_exists = store.stream_state(&letter.stream)?.life.is_some();
        let change = change_for_requeue(&delta, stream_exists);
        let (left_out, conditions): (Vec<_>, Vec<_>) = delta
            .given_conditions()
            .cloned()
            .partition(|condition| must_leave_out(condition, &letter.cause));
        if may_commit_twice(&delta, &letter.cause) && !force {
            return Ok(Amended::Left(Obstacle::InDoubt));
        }
        if !left_out.is_empty() && !force {
            return Ok(Amended::Left(Obstacle::Conditional));
        }
        let mut submission =
            Submission::new(letter.stream.clone(), change, delta.records().clone());
        let is_recognised = |condition: &Condition| {
            matches!(condition, Condition::Once(_) | Condition::Producer(_))
        };
        if delta.records().count() > 0 && !conditions.iter().any(is_recognised) {
            submission.key = Some(IdempotencyKey::for_dead_letter(letter.id));
        }
        submission.conditions = conditions;
        if let Some(refusal) = refusal_of_requeue(&path.checks(store, env), &submission)? {
            return Ok(Amended::Left(Obstacle::Refused(refusal)));
        }
        if delta.change().ends_stream() && !force {
            return Ok(Amended::Left(Obstacle::EndsStream));
        }
        if dry_run {
            return Ok(Amended::Requeued(None));
        }
        store.dead().remove_dead_letter(&letter)?;
        let id = submit_requeued(store, env, out, path, &submission)?;
        Ok(Amended::Requeued(Some(id)))
    }
}

/// The change with which a letter's records are submitted again.
///
/// A create's records are ignored if its stream exists, so they go as an append. An append cannot
/// make a stream with an expiry or an `Apply`, so such a create stays one unless the stream exists.
fn change_for_requeue(delta: &Delta, stream_exists: bool) -> Change {
    let Change::Create { content_type, close, expiry, apply } = delta.change() else {
        return delta.change().clone();
    };
    let is_plain = expiry.is_none() && apply.is_none();
    if delta.records().count() == 0 || !(is_plain || stream_exists) {
        return delta.change().clone();
    }
    Change::Append { content_type: content_type.clone(), create: is_plain, close: *close }
}

/// Whether a letter that died of `cause` cannot be sent again with `condition`.
fn must_leave_out(condition: &Condition, cause: &DeadCause) -> bool {
    let DeadCause::Rejected(rejection) = cause else {
        // A stranded delta has used its key and its numbers, and would pass for a repeat of itself.
        return *cause == DeadCause::Stranded
            && !matches!(condition, Condition::Incarnation(_) | Condition::Expired { .. });
    };
    match condition {
        // A producer's rejected sequence number is free for other records. The letter could then
        // pass for a repeat of those, and vanish.
        Condition::Producer(_) => true,
        // After a fork or a loss, the tail's version may stand for other records.
        Condition::AtTail { .. } => {
            matches!(rejection, Rejection::NotAtTail(_) | Rejection::Broken | Rejection::Overtaken)
        }
        Condition::Sequence(_) => matches!(rejection, Rejection::SequenceNotLater),
        Condition::Once(_) => matches!(rejection, Rejection::KeyReused),
        _ => false,
    }
}

/// Whether the delta may have committed already, in a way that its host could not recognise.
fn may_commit_twice(delta: &Delta, cause: &DeadCause) -> bool {
    match cause {
        DeadCause::Abandoned { may_have_been_sent } => {
            *may_have_been_sent && delta.repeat_key().is_none()
        }
        // The key that the repair gave the letter was not on the delta that may have committed.
        DeadCause::PerhapsForked => true,
        // The delta has committed once, and readers may have had it.
        DeadCause::Stranded => true,
        // The delta may have committed in history that did not come back, and its key with it.
        DeadCause::Rejected(Rejection::Overtaken) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{Expiry, Incarnation, Producer, Records};

    use super::*;

    fn create(expiry: Option<Expiry>) -> Change {
        Change::Create {
            content_type: "text/plain".parse().unwrap(),
            close: false,
            expiry,
            apply: None,
        }
    }

    fn append(create: bool) -> Change {
        Change::Append { content_type: "text/plain".parse().unwrap(), create, close: false }
    }

    fn with_a_record(change: Change, conditions: Vec<Condition>) -> Delta {
        Delta::new(change, conditions, Records::whole("a record".into()).unwrap())
    }

    fn producer() -> Condition {
        Condition::Producer(Producer::new(b"till", 1, 0))
    }

    #[test]
    fn a_create_with_records_is_requeued_as_an_append() {
        let delta = with_a_record(create(None), Vec::new());
        assert_eq!(change_for_requeue(&delta, false), append(true));
        assert_eq!(change_for_requeue(&delta, true), append(true));
        let empty = Delta::new(create(None), Vec::new(), Records::none());
        assert_eq!(change_for_requeue(&empty, true), create(None));
    }

    #[test]
    fn a_create_keeps_its_expiry_unless_the_stream_exists() {
        let expiring = create(Some(Expiry::Idle { seconds: 5 }));
        let delta = with_a_record(expiring.clone(), Vec::new());
        assert_eq!(change_for_requeue(&delta, false), expiring);
        assert_eq!(change_for_requeue(&delta, true), append(false));
    }

    #[test]
    fn a_condition_is_left_out_only_after_a_rejection_that_concerns_it() {
        let tail = Condition::AtTail { incarnation: Incarnation::default(), version: 3 };
        let sequence = Condition::Sequence("b".into());
        assert!(must_leave_out(&tail, &DeadCause::Rejected(Rejection::NotAtTail(None))));
        assert!(must_leave_out(&tail, &DeadCause::Rejected(Rejection::Broken)));
        assert!(!must_leave_out(&tail, &DeadCause::Rejected(Rejection::NotGranted)));
        assert!(must_leave_out(&sequence, &DeadCause::Rejected(Rejection::SequenceNotLater)));
        assert!(!must_leave_out(&sequence, &DeadCause::Rejected(Rejection::Broken)));
    }

    #[test]
    fn a_producers_number_is_left_out_after_any_rejection() {
        assert!(must_leave_out(&producer(), &DeadCause::Rejected(Rejection::NotGranted)));
        assert!(!must_leave_out(&producer(), &DeadCause::Abandoned { may_have_been_sent: true }));
    }

    #[test]
    fn a_letter_that_may_have_committed_is_safe_only_with_its_original_key() {
        let plain = with_a_record(append(false), Vec::new());
        let keyed = with_a_record(append(false), vec![producer()]);
        let sent = DeadCause::Abandoned { may_have_been_sent: true };
        assert!(may_commit_twice(&plain, &sent));
        assert!(!may_commit_twice(&keyed, &sent));
        assert!(!may_commit_twice(&plain, &DeadCause::Abandoned { may_have_been_sent: false }));
        assert!(may_commit_twice(&keyed, &DeadCause::PerhapsForked));
        assert!(!may_commit_twice(&keyed, &DeadCause::Forked));
    }
}
