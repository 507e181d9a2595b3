//! The append log's rules: a pure function of a stream's state and a delta.

use tidepost_queues::UsedKey;
use tidepost_wire::{Change, Condition, Delta, Outcome, Rejection, StreamState};

/// The outcome of a delta that must not commit, or `None` if it may. `used` is what the stream has
/// under the delta's idempotency key.
pub(super) fn objection(state: &StreamState, delta: &Delta, used: Option<UsedKey>) -> Option<Outcome> {
    let reject = |rejection| Some(Outcome::Rejected(rejection));
    let (Some(life), Some(tail)) = (&state.life, state.tail()) else {
        return if delta.change().creates().is_some() { None } else { reject(Rejection::NoStream) };
    };
    match used {
        Some(used) if used.content == delta.content() => return Some(Outcome::Duplicate(used.tail)),
        Some(_) => return reject(Rejection::KeyReused),
        None => {}
    }
    let is_other =
        |condition: &Condition| matches!(condition, Condition::Incarnation(known) if *known != life.incarnation);
    if delta.conditions().iter().any(is_other) {
        return reject(Rejection::Replaced);
    }
    match delta.change() {
        Change::Create { content_type, close }
            if content_type.agrees_with(&life.content_type) && *close == life.closed =>
        {
            Some(Outcome::Duplicate(tail))
        }
        Change::Create { .. } => {
            reject(Rejection::Exists { content_type: life.content_type.clone(), closed: life.closed })
        }
        Change::Append { .. } if life.closed => reject(Rejection::Closed(tail)),
        Change::Append { content_type, .. } if !content_type.agrees_with(&life.content_type) => {
            reject(Rejection::WrongType { content_type: life.content_type.clone() })
        }
        Change::Close if life.closed => Some(Outcome::Duplicate(tail)),
        Change::Append { .. } | Change::Close | Change::Delete => None,
    }
}
