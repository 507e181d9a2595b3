//! A *sweep* of one stream's idempotency keys: it packs the loose ones, which have rows of their
//! own, into pages, and removes those that have expired.
//!
//! A sweep goes in bounded steps, each of which leaves every key that counts where a lookup finds
//! it. Its progress is only in memory, so after a restart it begins again. The replicator decides
//! which streams are swept, and this file decides when a sweep is worth its writes.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Incarnation, StreamRef, StreamState};

use super::packed_keys::{
    AgeSample, Expiry, Fingerprint, KeySalt, KeyScope, KeySet, PackedKey, StreamEnd,
};
use super::used_keys::{LooseKey, loose_keys};
use crate::base::error::{Result, StoreError};
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HostTables;
use crate::engine::rows::decode_row;

/// The most loose keys that one step packs.
const STEP_KEYS: usize = 1024;
/// The most pages that one step searches for expired keys.
const STEP_PAGES: usize = 256;
/// Fewer new deltas than this are not worth a sweep.
const FEWEST_DELTAS: u64 = 256;
/// A busy stream is swept once it has one new delta for this many packed keys. A sweep may rewrite
/// every page, so this bounds the packed keys that are rewritten for each new one.
const PACKED_PER_DELTA: u64 = 16;
/// A stream's end is sampled this many times within its `key_age`. A key outlives that age by up to
/// the time between two samples.
const SAMPLES_PER_AGE: u32 = 8;

/// How readily loose keys are packed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    /// Only once they are a fair share of the stream's keys, as suits a busy server.
    Thrifty,
    /// As soon as there are more than a few.
    Eager,
    /// However few there are.
    Complete,
}

/// The terms on which a stream's keys are looked after.
#[derive(Clone, Copy)]
pub struct KeyPolicy {
    pub packing: Packing,
    /// How long a key is kept, or `None` for ever.
    pub key_age: Option<Duration>,
    pub now: SteadyTime,
    /// The salt for a stream that has no packed keys yet.
    pub salt: KeySalt,
}

/// A sweep that is under way.
pub struct KeySweep {
    stream: StreamRef,
    life: Incarnation,
    /// The stream's index when the sweep began.
    index: u64,
    /// The expiry whose keys this sweep removes.
    expiry: Option<Expiry>,
    phase: Phase,
}

enum Phase {
    /// Packing the loose keys that sort after these bytes.
    Loose {
        after: Vec<u8>,
    },
    /// Removing expired keys, from the page to which this fingerprint belongs.
    Pages {
        from: Fingerprint,
    },
    Done,
}

impl HostTables<'_> {
    /// Ages the keys of a stream in this `state`, and begins a sweep if one is due.
    pub fn begin_key_sweep(
        &mut self,
        stream: &StreamRef,
        state: &StreamState,
        policy: KeyPolicy,
    ) -> Result<Option<KeySweep>> {
        let Some(tail) = state.tail() else { return Ok(None) };
        let scope = KeyScope { stream, life: tail.incarnation };
        let index = state.mark.place.index;
        let stored = self.key_set(scope)?;
        let is_new = stored.is_none();
        let mut set = stored.unwrap_or_else(|| KeySet {
            salt: policy.salt,
            packed: 0,
            swept_index: state.mark.place.since,
            samples: Vec::new(),
            aged_through: None,
            expiry: None,
        });
        let fewest_deltas = match policy.packing {
            Packing::Thrifty => FEWEST_DELTAS.max(set.packed / PACKED_PER_DELTA),
            Packing::Eager => FEWEST_DELTAS,
            Packing::Complete => 0,
        };
        // A repair may have cut the stream back to before the last sweep.
        let may_pack = index.abs_diff(set.swept_index) >= fewest_deltas;
        let may_begin_ageing = is_new && policy.key_age.is_some();
        let has_loose =
            (may_pack || may_begin_ageing) && self.first(loose_keys(scope).all())?.is_some();
        if (is_new && !has_loose) || self.is_broken(stream)? {
            return Ok(None);
        }
        let next_entry = self.host_fifo().end;
        let has_aged = set.age(StreamEnd::of(tail), policy, next_entry);
        if is_new || has_aged {
            self.put(scope.set_key(), &set);
        }
        // Expired keys stay until the entries to which they still apply have left the FIFO.
        let expiry = set.expiry.filter(|expiry| self.host_fifo().start >= expiry.from_entry);
        let is_due = (may_pack && has_loose) || expiry.is_some();
        Ok(is_due.then(|| KeySweep {
            stream: stream.clone(),
            life: tail.incarnation,
            index,
            expiry,
            phase: Phase::Loose { after: Vec::new() },
        }))
    }

    /// Takes one step of a sweep. Returns whether it needs another.
    pub fn sweep_keys(&mut self, sweep: &mut KeySweep) -> Result<bool> {
        let scope = KeyScope { stream: &sweep.stream, life: sweep.life };
        // The stream may have been deleted, or cut back by a repair, since the last step.
        let life = self.stream_state(scope.stream)?.life.map(|life| life.incarnation);
        let set = self.key_set(scope)?.filter(|set| {
            life == Some(scope.life) && (sweep.expiry.is_none() || sweep.expiry == set.expiry)
        });
        let Some(mut set) = set else { return Ok(false) };
        let expired = sweep.expiry.map(|expiry| expiry.through);
        sweep.phase = match &sweep.phase {
            Phase::Loose { after } => self.pack_loose(scope, &mut set, after, expired)?,
            Phase::Pages { from } => self.remove_expired(scope, &mut set, *from, expired)?,
            Phase::Done => Phase::Done,
        };
        let is_done = matches!(sweep.phase, Phase::Done);
        if is_done {
            set.swept_index = sweep.index;
            set.expiry.take_if(|expiry| Some(*expiry) == sweep.expiry);
        }
        self.put(scope.set_key(), &set);
        Ok(!is_done)
    }

    /// Forgets the ages of a stream's keys, because a repair gives its later versions to other
    /// deltas. The keys that remain count as new.
    pub(crate) fn restart_key_ages(&mut self, stream: &StreamRef, life: Incarnation) -> Result<()> {
        let scope = KeyScope { stream, life };
        if let Some(set) = self.key_set(scope)? {
            self.put(
                scope.set_key(),
                &KeySet { samples: Vec::new(), aged_through: None, expiry: None, ..set },
            );
        }
        Ok(())
    }

    /// Packs the next loose keys, except those through `expired`, which are only deleted.
    fn pack_loose(
        &mut self,
        scope: KeyScope<'_>,
        set: &mut KeySet,
        after: &[u8],
        expired: Option<StreamEnd>,
    ) -> Result<Phase> {
        let rows = loose_keys(scope).bytes(after).successor()..loose_keys(scope).end();
        let loose = self.scan_with(rows, STEP_KEYS, |row_key, value| {
            let key =
                row_key.last_chunk::<16>().ok_or_else(|| StoreError::damaged("a used key"))?;
            Ok((*key, decode_row::<LooseKey>(row_key, value)?))
        })?;
        let mut packed = BTreeMap::new();
        for (key, LooseKey { content_hash, tail }) in &loose {
            self.delete(loose_keys(scope).bytes(key));
            let end = StreamEnd::of(*tail);
            if Some(end) > expired {
                let content = set.salt.content_check(key, content_hash);
                packed.insert(set.salt.fingerprint(key), PackedKey { content, end });
            }
        }
        set.packed += packed.len() as u64;
        scope.pages().insert(self.store, packed)?;
        Ok(match loose.get(STEP_KEYS - 1) {
            Some((last, _)) => Phase::Loose { after: last.to_vec() },
            None if expired.is_some() => Phase::Pages { from: Fingerprint::default() },
            None => Phase::Done,
        })
    }

    /// Removes the keys through `expired` from the next pages.
    fn remove_expired(
        &mut self,
        scope: KeyScope<'_>,
        set: &mut KeySet,
        mut from: Fingerprint,
        expired: Option<StreamEnd>,
    ) -> Result<Phase> {
        for _ in 0..STEP_PAGES {
            let next = scope.pages().retain(self.store, &from, |_, packed| {
                let keeps = Some(packed.end) > expired;
                set.packed = set.packed.saturating_sub(u64::from(!keeps));
                keeps
            })?;
            let Some(next) = next else { return Ok(Phase::Done) };
            from = next;
        }
        Ok(Phase::Pages { from })
    }
}

impl KeySet {
    /// Samples the stream's `end` if that is due, and lets the keys of the samples that are old
    /// enough expire for the FIFO's entries from `next_entry` on. Returns whether anything changed.
    fn age(&mut self, end: StreamEnd, policy: KeyPolicy, next_entry: u64) -> bool {
        let KeyPolicy { key_age: Some(key_age), now, .. } = policy else { return false };
        let is_sample_due = self
            .samples
            .last()
            .is_none_or(|last| last.end < end && now.since(last.time) >= key_age / SAMPLES_PER_AGE);
        let is_all_expired = self.samples.is_empty() && self.aged_through == Some(end);
        let is_sampled = is_sample_due && !is_all_expired;
        if is_sampled {
            self.samples.push(AgeSample { end, time: now });
        }
        let old = self.samples.partition_point(|sample| now.since(sample.time) >= key_age);
        if old == 0 || self.expiry.is_some() {
            return is_sampled;
        }
        let through = self.samples[old - 1].end;
        self.samples.drain(..old);
        self.aged_through = Some(through);
        self.expiry = Some(Expiry { through, from_entry: next_entry });
        true
    }
}
