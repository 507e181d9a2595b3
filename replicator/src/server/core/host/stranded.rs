//! Deciding whether a *stranded* delta (write) is worth a dead letter.
//!
//! Such a delta has come back from the server where it was submitted after its host lost data. It
//! had committed at versions that no follower has any more, and cannot commit there again. It is
//! kept for an operator, unless an operator had trimmed it, or the host's retention rule would have
//! removed it by now.
//!
//! That decides no outcome and no history, so it may depend on the settings and the clock. This
//! file only reads.

use tidepost_queues::{Result, SteadyTime, Store};
use tidepost_wire::{Delta, StreamRef, Tail, TrimmedPart};

use crate::server::core::base::Env;

/// The part of a delta that is worth a dead letter, if any is. It had committed at `committed_at` or
/// earlier, in a batch with this Lamport stamp, and had brought the stream to `tail`.
pub(super) fn part_to_keep(
    store: &Store,
    env: &Env,
    stream: &StreamRef,
    delta: &Delta,
    tail: Tail,
    committed_at: SteadyTime,
    stamp: u64,
) -> Result<Option<Delta>> {
    let page = store.revocation_page(TrimmedPart::page_of(stream))?;
    // After an earlier loss, later deltas may have the versions of trimmed ones.
    let part = page
        .trimmed_part(stream)
        .filter(|part| part.incarnation == tail.incarnation && stamp <= part.stamp);
    let through = part.map_or(0, |part| part.through);
    let is_trimmed = through > 0 && through >= tail.version;
    if is_trimmed || rule_would_remove(store, env, stream, delta, tail, committed_at)? {
        return Ok(None);
    }
    let start = tail.version.saturating_sub(delta.records().count().into());
    let records = delta.records().without_first(through.saturating_sub(start));
    let records = records.unwrap_or_else(|_| delta.records().clone());
    Ok(Some(Delta::new(delta.change().clone(), delta.conditions().to_vec(), records)))
}

/// Whether the stream's rule leaves no room for the delta.
fn rule_would_remove(
    store: &Store,
    env: &Env,
    stream: &StreamRef,
    delta: &Delta,
    tail: Tail,
    committed_at: SteadyTime,
) -> Result<bool> {
    let Some(rule) = env.settings.rule_for(stream) else {
        return Ok(false);
    };
    if rule.max_age.is_some_and(|most| env.steady().since(committed_at) > most) {
        return Ok(true);
    }
    let Some(most) = rule.max_bytes else { return Ok(false) };
    Ok(bytes_from(store, stream, delta, tail)? > most)
}

/// An estimate of the stream's size from the delta that ended at `tail` on. Each later record counts
/// as the average of those that are stored. A missing one counts as no more than the delta's own.
fn bytes_from(store: &Store, stream: &StreamRef, delta: &Delta, tail: Tail) -> Result<u64> {
    let (state, stored_bytes) = store.stream_state_and_bytes(stream)?;
    let Some(head) = state.tail().filter(|head| head.incarnation == tail.incarnation) else {
        return Ok(0);
    };
    let mut stored = head.version;
    let mut missing_later = 0;
    for range in store.missing(stream)?.versions() {
        stored -= range.through - range.after;
        missing_later += range.through.saturating_sub(range.after.max(tail.version));
    }
    let stored_later = head.version.saturating_sub(tail.version + missing_later);
    // A limit on size always leaves the newest run.
    if stored_later == 0 {
        return Ok(0);
    }
    let per_record = |bytes: u64, records: u64| bytes as f64 / records.max(1) as f64;
    let average = per_record(stored_bytes, stored);
    let own_bytes = delta.size() as u64;
    let own = per_record(own_bytes, delta.records().count().into());
    let later_bytes = stored_later as f64 * average + missing_later as f64 * average.min(own);
    Ok(own_bytes.saturating_add(later_bytes as u64))
}
