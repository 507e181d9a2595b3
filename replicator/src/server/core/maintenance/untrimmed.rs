//! Counting the history that the retention rules would trim and cannot, because a follower has yet
//! to copy it or it lies behind damaged records.
//!
//! Each pass of `retention` reports the streams hosted here whose trim is blocked. This file keeps
//! a count for each, and sums them by the follower that they wait for. `base::full_streams` says
//! what follows from the sums. The counts are only in memory, and the first pass after a start
//! makes them again. Nothing here writes to the store.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, Store, StoreError, StreamRow};
use tidepost_wire::{Place, ServerName, StreamName, StreamRef};

use crate::api::RetentionRule;
use crate::server::core::base::{Env, UntrimmedGroup};

/// The most streams that are counted, which bounds memory.
const MAX_STREAMS: usize = 200_000;

/// A stream that a pass could not trim as far as its rule asks.
pub(super) struct BlockedTrim<'a> {
    /// The stream as it was before the pass trimmed it.
    pub(super) row: &'a StreamRow,
    pub(super) rule: &'a RetentionRule,
    /// The follower that the trim waits for, or `None` if it waits for a repair.
    pub(super) follower: Option<ServerName>,
    /// Where the stream's visible history began before the pass trimmed it.
    pub(super) old_floor: Place,
    /// The size of the runs that the pass could trim.
    pub(super) trimmed_bytes: u64,
}

/// The oldest runs of a stream, as far as they are known to be past its rule's `max_age`. Each pass
/// counts on from the last, so that a run is read once however long its follower is gone.
#[derive(Clone, Copy)]
struct Overdue {
    max_age: Duration,
    /// The stream's floor, after which the count begins.
    floor: Place,
    /// The end of the last run that has been counted.
    through: Place,
    bytes: u64,
}

impl Overdue {
    /// Carries the `last` count over to the stream's present `floor`, or else starts anew there.
    fn resume(last: Option<Self>, trim: &BlockedTrim<'_>, max_age: Duration, floor: Place) -> Self {
        let is_valid = |last: &Self| {
            last.max_age == max_age && last.floor == trim.old_floor && last.through > floor
        };
        match last.filter(is_valid) {
            Some(last) => {
                Self { floor, bytes: last.bytes.saturating_sub(trim.trimmed_bytes), ..last }
            }
            None => Self { max_age, floor, through: floor, bytes: 0 },
        }
    }

    /// Counts the runs that have become too old since, and takes them off `runs_left`. The count
    /// stops at a run that cannot be read.
    fn advance(
        &mut self,
        store: &Store,
        env: &Env,
        stream: &StreamRef,
        runs_left: &mut usize,
    ) -> Result<()> {
        let max_age = self.max_age;
        let is_too_old = |time| env.steady().since(time) > max_age;
        if !store.oldest_after(stream, self.through)?.is_some_and(|(_, time)| is_too_old(time)) {
            return Ok(());
        }
        for position in store.history_after(stream, self.through, *runs_left)? {
            let entry = match store.history_entry(position) {
                Ok(Some(entry)) if is_too_old(entry.time) => entry,
                Ok(_) | Err(StoreError::Damaged(_)) => break,
                Err(error) => return Err(error),
            };
            self.through = entry.run.after.place;
            self.bytes += entry.run.payload.length();
            *runs_left -= 1;
        }
        Ok(())
    }
}

/// The count for one stream.
struct Count {
    follower: Option<ServerName>,
    /// What the stream's rule would trim.
    bytes: u64,
    /// Present if the rule limits age.
    overdue: Option<Overdue>,
    /// Whether the current pass has reported the stream.
    is_reported: bool,
}

/// The counts for all streams hosted here whose trim is blocked.
#[derive(Default)]
pub(super) struct Untrimmed {
    by_stream: BTreeMap<StreamName, Count>,
}

impl Untrimmed {
    /// Counts what is left of a stream beyond its rule. Runs that are read come off `runs_left`.
    pub(super) fn count(
        &mut self,
        store: &Store,
        env: &Env,
        trim: BlockedTrim<'_>,
        runs_left: &mut usize,
    ) -> Result<()> {
        let stream = &trim.row.stream;
        if stream.host != *env.name() {
            return Ok(());
        }
        let last = self.by_stream.remove(&stream.name);
        if self.by_stream.len() >= MAX_STREAMS {
            return Ok(());
        }
        let mut overdue = None;
        if let Some(max_age) = trim.rule.max_age {
            let floor = store.missing(stream)?.floor();
            let last = last.and_then(|last| last.overdue);
            let resumed = overdue.insert(Overdue::resume(last, &trim, max_age, floor));
            resumed.advance(store, env, stream, runs_left)?;
        }
        let size = trim.row.bytes.saturating_sub(trim.trimmed_bytes);
        let over_size = trim.rule.max_bytes.map_or(0, |most| size.saturating_sub(most));
        let bytes = over_size.max(overdue.map_or(0, |overdue| overdue.bytes));
        let count = Count { follower: trim.follower, bytes, overdue, is_reported: true };
        self.by_stream.insert(stream.name.clone(), count);
        Ok(())
    }

    /// Lets the last count of a stream stand, because the current pass cannot make another.
    pub(super) fn keep(&mut self, env: &Env, stream: &StreamRef) {
        if stream.host == *env.name()
            && let Some(count) = self.by_stream.get_mut(&stream.name)
        {
            count.is_reported = true;
        }
    }

    /// Forgets the streams that the pass has not reported, and sums the others.
    pub(super) fn end_pass(&mut self) -> Vec<UntrimmedGroup> {
        self.by_stream.retain(|_, count| mem::take(&mut count.is_reported));
        let mut groups = BTreeMap::new();
        for (name, count) in &self.by_stream {
            let group = groups.entry(&count.follower).or_insert_with(|| UntrimmedGroup {
                follower: count.follower.clone(),
                ..UntrimmedGroup::default()
            });
            group.streams.insert(name.clone());
            group.bytes += count.bytes;
        }
        groups.into_values().collect()
    }
}
