//! The append log's rules: a pure function of a stream's state and a delta.

use bytes::Bytes;
use tidepost_queues::{HostTables, LastWrite, Result, Rows, UsedKey};
use tidepost_wire::{Change, Condition, Delta, Outcome, Place, Producer, Rejection, StreamRef, StreamState, Tail};

/// What a stream has on record under a delta's conditions.
#[derive(Default)]
pub(crate) struct Record {
    used: Option<UsedKey>,
    last_write: Option<LastWrite>,
    last_sequence: Option<Bytes>,
}

impl Record {
    pub(super) fn load(rows: &Rows, stream: &StreamRef, state: &StreamState, delta: &Delta) -> Result<Self> {
        let mut record = Self::default();
        let Some(life) = state.life.as_ref().map(|life| life.incarnation) else {
            return Ok(record);
        };
        if let Some(key) = delta.idempotency_key() {
            record.used = rows.used_key(stream, life, key)?;
        }
        if let Some(producer) = delta.producer() {
            record.last_write = rows.last_write(stream, life, producer)?;
        }
        if delta.sequence().is_some() {
            record.last_sequence = rows.last_sequence(stream, life)?;
        }
        Ok(record)
    }
}

/// Puts on record a delta that has committed, and has brought its stream to `tail`.
pub(crate) fn record_conditions(tables: &mut HostTables, stream: &StreamRef, tail: Tail, delta: &Delta) {
    if let Some(key) = delta.idempotency_key() {
        tables.set_used_key(stream, key, &UsedKey { content: delta.content(), tail });
    }
    if let Some(producer) = delta.producer() {
        tables.set_last_write(stream, tail.incarnation, producer, tail.closed);
    }
    if let Some(sequence) = delta.sequence() {
        tables.set_last_sequence(stream, tail.incarnation, sequence);
    }
}

fn reject(rejection: Rejection) -> Option<Outcome> {
    Some(Outcome::Rejected(rejection))
}

/// The outcome of a delta that must not commit, or `None` if it may.
pub(super) fn check_append_rules(state: &StreamState, delta: &Delta, record: &Record) -> Option<Outcome> {
    let (tail, has) = (state.tail(), |fails: &dyn Fn(&Condition) -> bool| delta.conditions().iter().any(fails));
    let Place { since: began, index, .. } = state.mark.place;
    if has(
        &|condition| matches!(condition, Condition::Expired { since, through } if *since != began || *through < index),
    ) {
        return Some(Outcome::Duplicate(tail.unwrap_or_default()));
    }
    match (&record.used, tail) {
        (Some(used), _) if used.content == delta.content() => return Some(Outcome::Duplicate(used.tail)),
        (Some(_), _) => return reject(Rejection::KeyReused),
        (None, None) if delta.change().creates().is_none() => return reject(Rejection::NoStream),
        (None, _) => {}
    }
    let is_elsewhere = |condition: &Condition| match condition {
        Condition::AtTail { incarnation, version } => {
            let names_this_history = incarnation.0.to_be_bytes() == state.mark.hash.start();
            tail.is_none_or(|tail| {
                tail.version != *version || (tail.incarnation != *incarnation && !names_this_history)
            })
        }
        _ => false,
    };
    let is_early = delta.sequence().zip(record.last_sequence.as_ref()).is_some_and(|(new, last)| new <= last);
    against_the_stream(state, delta, record)
        .or_else(|| against_the_producer(delta.producer()?, record.last_write, tail.unwrap_or_default()))
        .or_else(|| is_early.then_some(Outcome::Rejected(Rejection::SequenceNotLater)))
        .or_else(|| has(&is_elsewhere).then_some(Outcome::Rejected(Rejection::NotAtTail(tail))))
}

fn against_the_stream(state: &StreamState, delta: &Delta, record: &Record) -> Option<Outcome> {
    let (life, tail) = (state.life.as_ref()?, state.tail()?);
    let is_other =
        |condition: &Condition| matches!(condition, Condition::Incarnation(known) if *known != life.incarnation);
    if delta.conditions().iter().any(is_other) {
        return reject(Rejection::Replaced);
    }
    match (delta.change(), delta.producer()) {
        // A client that knows nothing of an `Apply` may still make sure that the stream exists.
        (Change::Create { content_type, close, expiry, apply }, _)
            if content_type.agrees_with(&life.content_type)
                && (*close, *expiry) == (life.closed, life.expiry)
                && (apply.is_none() || *apply == life.apply) =>
        {
            Some(Outcome::Duplicate(tail))
        }
        (Change::Create { .. }, _) => reject(Rejection::Exists(life.clone())),
        (Change::Delete, _) => None,
        // Only the write that closed it is a repeat. An older epoch still learns that it is fenced.
        (_, Some(producer)) if life.closed => match record.last_write {
            Some(last) if producer.epoch < last.epoch => reject(Rejection::StaleEpoch { epoch: last.epoch }),
            Some(last) if last.closed && (last.epoch, last.seq) == (producer.epoch, producer.seq) => {
                Some(Outcome::Resent { tail, last_seq: last.seq })
            }
            _ => reject(Rejection::Closed(tail)),
        },
        (Change::Close, None) if life.closed => Some(Outcome::Duplicate(tail)),
        (_, None) if life.closed => reject(Rejection::Closed(tail)),
        (Change::Append { content_type, .. }, _) if !content_type.agrees_with(&life.content_type) => {
            reject(Rejection::WrongType { content_type: life.content_type.clone() })
        }
        (Change::Append { .. } | Change::Close, _) => None,
        // A kind of change commits only once it has been given its rules here.
        _ => reject(Rejection::Malformed),
    }
}

fn against_the_producer(
    &Producer { epoch, seq, .. }: &Producer,
    last: Option<LastWrite>,
    tail: Tail,
) -> Option<Outcome> {
    let expected = match last {
        Some(last) if epoch < last.epoch => return reject(Rejection::StaleEpoch { epoch: last.epoch }),
        Some(last) if epoch > last.epoch && seq > 0 => return reject(Rejection::EpochNotFromZero),
        Some(last) if epoch == last.epoch && seq <= last.seq => {
            return Some(Outcome::Resent { tail, last_seq: last.seq });
        }
        Some(last) if epoch == last.epoch => last.seq + 1,
        _ => 0,
    };
    (seq != expected).then_some(Outcome::Rejected(Rejection::ProducerGap { expected }))
}
