//! The append log's rules: whether a write (a *delta*) may commit, given the state of its stream.
//!
//! The stream's *host*, the one server that orders it, asks [`check_append_rules`] about each
//! delta. That is a pure function, so a replay after a crash gives the same answers. It covers the
//! kind of change (create, append, close or delete) and the delta's conditions, such as an
//! idempotency key, a producer's epoch and number, or an expected end. The order of the checks
//! decides which rejection a client sees. [`record_conditions`] stores what later checks need, in
//! the transaction that commits the delta.
//!
//! An *incarnation* is one lifetime of a stream's name, from a create to a delete. A state's `life`
//! describes the present one, and its *tail* is where that ends. Both are `None` if there is no
//! stream.

use bytes::Bytes;
use tidepost_queues::{HostTables, LastWrite, MissingVersions, Result, Store, UsedKey};
use tidepost_wire::{
    Change, Condition, Delta, Outcome, Producer, Rejection, StreamRef, StreamState, Tail,
};

/// What the present incarnation of a stream has stored under one delta's conditions.
#[derive(Default)]
pub(super) struct ConditionState {
    /// The earlier commit under the delta's idempotency key.
    used_key: Option<UsedKey>,
    /// The last committed write of the delta's producer.
    last_write: Option<LastWrite>,
    /// The last value of the client's `Stream-Seq` header that committed, which must rise with each
    /// write. It is loaded only if the delta has one.
    last_sequence: Option<Bytes>,
}

impl ConditionState {
    pub(super) fn load(
        store: &Store,
        stream: &StreamRef,
        state: &StreamState,
        delta: &Delta,
    ) -> Result<Self> {
        let mut stored = Self::default();
        let Some(incarnation) = state.life.as_ref().map(|life| life.incarnation) else {
            return Ok(stored);
        };
        stored.used_key = store.used_key(stream, incarnation, delta)?;
        if let Some(producer) = delta.producer() {
            stored.last_write = store.last_write(stream, incarnation, producer)?;
        }
        if delta.sequence().is_some() {
            stored.last_sequence = store.last_sequence(stream, incarnation)?;
        }
        Ok(stored)
    }
}

/// Stores the key, producer and sequence of a delta that has brought its stream to `tail`.
pub(crate) fn record_conditions(
    tables: &mut HostTables,
    stream: &StreamRef,
    tail: Tail,
    delta: &Delta,
) {
    tables.set_used_key(stream, delta, tail);
    if let Some(producer) = delta.producer() {
        tables.set_last_write(stream, tail.incarnation, producer, tail.closed);
    }
    if let Some(sequence) = delta.sequence() {
        tables.set_last_sequence(stream, tail.incarnation, sequence);
    }
}

/// Stores the key of a delta that once brought its stream to `tail`, if that version is missing from
/// the stream at `state`. A later delta that has used the key since keeps it.
pub(super) fn record_key_if_missing(
    tables: &mut HostTables,
    stream: &StreamRef,
    state: &StreamState,
    tail: Tail,
    delta: &Delta,
) -> Result<()> {
    let is_same_incarnation =
        state.life.as_ref().is_some_and(|life| life.incarnation == tail.incarnation);
    let has_tail =
        |range: MissingVersions| range.after < tail.version && tail.version <= range.through;
    if is_same_incarnation
        && tables.missing(stream)?.versions().any(has_tail)
        && ConditionState::load(tables, stream, state, delta)?.used_key.is_none()
    {
        tables.set_used_key(stream, delta, tail);
    }
    Ok(())
}

/// Returns the outcome of a delta that must not commit, or `None` if it may.
pub(super) fn check_append_rules(
    state: &StreamState,
    delta: &Delta,
    stored: &ConditionState,
) -> Option<Outcome> {
    let tail = state.tail();
    if is_outdated_expiry(state, delta) {
        return Some(Outcome::Duplicate(tail.unwrap_or_default()));
    }
    if let Some(used) = &stored.used_key {
        return if used.is_same_content {
            Some(Outcome::Duplicate(used.tail))
        } else {
            reject(Rejection::KeyReused)
        };
    }
    if tail.is_none() && delta.change().creates().is_none() && !repeats_delete(state, delta) {
        return reject(Rejection::NoStream);
    }
    if let Some(outcome) = check_change(state, delta, stored.last_write) {
        return Some(outcome);
    }
    if let Some(producer) = delta.producer()
        && let Some(outcome) = check_producer(producer, stored.last_write, tail.unwrap_or_default())
    {
        return Some(outcome);
    }
    if let (Some(sequence), Some(last)) = (delta.sequence(), &stored.last_sequence)
        && sequence <= last
    {
        return reject(Rejection::SequenceNotLater);
    }
    if expects_other_tail(state, delta) {
        return reject(Rejection::NotAtTail(tail));
    }
    None
}

fn reject(rejection: Rejection) -> Option<Outcome> {
    Some(Outcome::Rejected(rejection))
}

/// Whether the delta is the host's delete of an expired stream that has since been written to or
/// made anew.
fn is_outdated_expiry(state: &StreamState, delta: &Delta) -> bool {
    let place = state.mark.place;
    delta.conditions().iter().any(|condition| match condition {
        Condition::Expired { since, through } => *since != place.since || *through < place.index,
        _ => false,
    })
}

/// Whether the delta is the host's second delete of a deleted stream, which takes the place of the
/// first for a follower that missed it. Its guard must have been found to be up to date.
fn repeats_delete(state: &StreamState, delta: &Delta) -> bool {
    let is_guard = |condition: &Condition| matches!(condition, Condition::Expired { .. });
    state.mark.place.index > 0 && delta.conditions().iter().any(is_guard)
}

/// Whether the delta demands that the stream end somewhere other than where it does.
fn expects_other_tail(state: &StreamState, delta: &Delta) -> bool {
    delta.conditions().iter().any(|condition| {
        let Condition::AtTail { incarnation, version } = condition else { return false };
        let Some(tail) = state.tail() else { return true };
        // In place of the incarnation, a client may give the start of the history hash at the end.
        let names_this_history = incarnation.0.to_be_bytes() == state.mark.hash.prefix();
        tail.version != *version || (tail.incarnation != *incarnation && !names_this_history)
    })
}

/// Checks the kind of change against a stream that exists. `last_write` is that of the delta's
/// producer. Returns `None` if the delta passes, or if there is no stream.
fn check_change(
    state: &StreamState,
    delta: &Delta,
    last_write: Option<LastWrite>,
) -> Option<Outcome> {
    let life = state.life.as_ref()?;
    let tail = state.tail()?;
    let pins_other_incarnation = |condition: &Condition| matches!(condition, Condition::Incarnation(pinned) if *pinned != life.incarnation);
    if delta.conditions().iter().any(pins_other_incarnation) {
        return reject(Rejection::Replaced);
    }
    match delta.change() {
        Change::Create { content_type, close, expiry, apply } => {
            // A client that knows nothing of the stream's `Apply` (an embedding program's rules)
            // may still make sure that the stream exists.
            let is_alike = content_type.agrees_with(&life.content_type)
                && *close == life.closed
                && *expiry == life.expiry
                && (apply.is_none() || *apply == life.apply);
            if is_alike {
                Some(Outcome::Duplicate(tail))
            } else {
                reject(Rejection::Exists(life.clone()))
            }
        }
        Change::Delete => None,
        _ if life.closed => Some(outcome_on_closed_stream(delta, last_write, tail)),
        Change::Append { content_type, .. } if !content_type.agrees_with(&life.content_type) => {
            reject(Rejection::WrongType { content_type: life.content_type.clone() })
        }
        Change::Append { .. } | Change::Close => None,
        // A new kind of change commits only once it has been given its rules here.
        _ => reject(Rejection::Malformed),
    }
}

/// The outcome of an append or a close on a stream that was closed at `tail`.
fn outcome_on_closed_stream(delta: &Delta, last_write: Option<LastWrite>, tail: Tail) -> Outcome {
    match (delta.producer(), last_write) {
        // A producer with an older epoch still learns that it is fenced.
        (Some(producer), Some(last)) if producer.epoch < last.epoch => {
            Outcome::Rejected(Rejection::StaleEpoch { epoch: last.epoch })
        }
        // Of a producer's writes, only the one that closed the stream counts as a repeat.
        (Some(producer), Some(last))
            if last.closed && last.epoch == producer.epoch && last.seq == producer.seq =>
        {
            Outcome::Resent { tail, last_seq: last.seq }
        }
        (None, _) if *delta.change() == Change::Close => Outcome::Duplicate(tail),
        _ => Outcome::Rejected(Rejection::Closed(tail)),
    }
}

/// Checks that a write is its producer's next after `last`. Each epoch numbers its writes from 0.
fn check_producer(write: &Producer, last: Option<LastWrite>, tail: Tail) -> Option<Outcome> {
    let expected = match last {
        Some(last) if write.epoch < last.epoch => {
            return reject(Rejection::StaleEpoch { epoch: last.epoch });
        }
        Some(last) if write.epoch > last.epoch && write.seq > 0 => {
            return reject(Rejection::EpochNotFromZero);
        }
        Some(last) if write.epoch == last.epoch && write.seq <= last.seq => {
            return Some(Outcome::Resent { tail, last_seq: last.seq });
        }
        Some(last) if write.epoch == last.epoch => last.seq + 1,
        _ => 0,
    };
    if write.seq == expected { None } else { reject(Rejection::ProducerGap { expected }) }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{ContentType, IdempotencyKey, Incarnation, Life, Place, Records};

    use super::*;

    const OPEN: Tail = Tail { incarnation: Incarnation(9), version: 3, closed: false };
    const CLOSED: Tail = Tail { closed: true, ..OPEN };

    /// A binary stream that ends at `tail` after four deltas, or no stream.
    fn state(tail: Option<Tail>) -> StreamState {
        let mut state = StreamState::start(&"a@north".parse().unwrap());
        if let Some(Tail { incarnation, version, closed }) = tail {
            state.mark.place = Place { since: 1, version, index: 4 };
            state.life = Some(Life {
                incarnation,
                content_type: ContentType::binary(),
                closed,
                expiry: None,
                apply: None,
            });
        }
        state
    }

    fn append() -> Change {
        Change::Append { content_type: ContentType::binary(), create: false, close: false }
    }

    fn create(content_type: ContentType) -> Change {
        Change::Create { content_type, close: false, expiry: None, apply: None }
    }

    fn check(
        tail: Option<Tail>,
        change: Change,
        conditions: &[Condition],
        stored: &ConditionState,
    ) -> Option<Outcome> {
        check_append_rules(
            &state(tail),
            &Delta::new(change, conditions.to_vec(), Records::none()),
            stored,
        )
    }

    #[test]
    fn each_kind_of_change_suits_only_some_states() {
        let creating =
            Change::Append { content_type: ContentType::binary(), create: true, close: false };
        let json =
            Change::Append { content_type: ContentType::json(), create: false, close: false };
        let exists = |tail| reject(Rejection::Exists(state(Some(tail)).life.unwrap()));
        let cases = [
            (None, append(), reject(Rejection::NoStream)),
            (None, Change::Delete, reject(Rejection::NoStream)),
            (None, creating, None),
            (None, create(ContentType::json()), None),
            (Some(OPEN), append(), None),
            (
                Some(OPEN),
                json,
                reject(Rejection::WrongType { content_type: ContentType::binary() }),
            ),
            (Some(OPEN), create(ContentType::binary()), Some(Outcome::Duplicate(OPEN))),
            (Some(OPEN), create(ContentType::json()), exists(OPEN)),
            (Some(OPEN), Change::Close, None),
            (Some(CLOSED), append(), reject(Rejection::Closed(CLOSED))),
            (Some(CLOSED), create(ContentType::binary()), exists(CLOSED)),
            (Some(CLOSED), Change::Close, Some(Outcome::Duplicate(CLOSED))),
            (Some(CLOSED), Change::Delete, None),
        ];
        for (tail, change, expected) in cases {
            assert_eq!(
                check(tail, change.clone(), &[], &ConditionState::default()),
                expected,
                "{change:?} at {tail:?}"
            );
        }
    }

    #[test]
    fn each_condition_is_checked_against_the_stream() {
        let at_tail = |incarnation, version| Condition::AtTail {
            incarnation: Incarnation(incarnation),
            version,
        };
        let hash_start = u64::from_be_bytes(state(Some(OPEN)).mark.hash.prefix());
        let cases = [
            (Condition::Incarnation(Incarnation(9)), None),
            (Condition::Incarnation(Incarnation(8)), reject(Rejection::Replaced)),
            (at_tail(9, 3), None),
            (at_tail(hash_start, 3), None),
            (at_tail(9, 2), reject(Rejection::NotAtTail(Some(OPEN)))),
            (at_tail(8, 3), reject(Rejection::NotAtTail(Some(OPEN)))),
            (Condition::Sequence("n".into()), None),
            (Condition::Sequence("m".into()), reject(Rejection::SequenceNotLater)),
            (Condition::Expired { since: 1, through: 4 }, None),
            (Condition::Expired { since: 1, through: 3 }, Some(Outcome::Duplicate(OPEN))),
            (Condition::Expired { since: 0, through: 4 }, Some(Outcome::Duplicate(OPEN))),
        ];
        let stored =
            ConditionState { last_sequence: Some("m".into()), ..ConditionState::default() };
        for (condition, expected) in cases {
            let change = if matches!(condition, Condition::Expired { .. }) {
                Change::Delete
            } else {
                append()
            };
            assert_eq!(
                check(Some(OPEN), change, std::slice::from_ref(&condition), &stored),
                expected,
                "{condition:?}"
            );
        }
    }

    #[test]
    fn a_producer_commits_each_number_once_and_in_order() {
        let cases = [
            (OPEN, 5, 3, None),
            (OPEN, 5, 1, Some(Outcome::Resent { tail: OPEN, last_seq: 2 })),
            (OPEN, 5, 2, Some(Outcome::Resent { tail: OPEN, last_seq: 2 })),
            (OPEN, 5, 4, reject(Rejection::ProducerGap { expected: 3 })),
            (OPEN, 4, 3, reject(Rejection::StaleEpoch { epoch: 5 })),
            (OPEN, 6, 0, None),
            (OPEN, 6, 1, reject(Rejection::EpochNotFromZero)),
            (CLOSED, 5, 2, Some(Outcome::Resent { tail: CLOSED, last_seq: 2 })),
            (CLOSED, 5, 1, reject(Rejection::Closed(CLOSED))),
            (CLOSED, 4, 2, reject(Rejection::StaleEpoch { epoch: 5 })),
        ];
        for (tail, epoch, seq, expected) in cases {
            let last_write = Some(LastWrite { epoch: 5, seq: 2, closed: tail.closed });
            let stored = ConditionState { last_write, ..ConditionState::default() };
            let write = [Condition::Producer(Producer::new(b"p", epoch, seq))];
            assert_eq!(
                check(Some(tail), append(), &write, &stored),
                expected,
                "{epoch}/{seq} at {tail:?}"
            );
        }
    }

    #[test]
    fn a_used_key_gives_the_first_answer_even_after_a_close() {
        let once = vec![Condition::Once(IdempotencyKey::new(b"k"))];
        let delta = Delta::new(append(), once, Records::whole("x".into()).unwrap());
        let outcome = |is_same_content| {
            let used_key = Some(UsedKey { is_same_content, tail: OPEN });
            let stored = ConditionState { used_key, ..ConditionState::default() };
            check_append_rules(&state(Some(CLOSED)), &delta, &stored)
        };
        assert_eq!(outcome(true), Some(Outcome::Duplicate(OPEN)));
        assert_eq!(outcome(false), reject(Rejection::KeyReused));
    }
}
