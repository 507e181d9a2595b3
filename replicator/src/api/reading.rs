//! Reading a stream, up to a head that is known to be on disk.

use std::sync::Arc;

use tidepost_queues::{Missing, Result, Rows, StoreError, StoredRun};
use tidepost_wire::{
    Delta, DeltaId, Hash, Place, Placement, Records, Run, ServerName, StreamRef, StreamState, Timestamp,
};

/// Runs that are looked up at a time.
const RUNS: u64 = 2048;
/// A page ends early rather than read more batches of the archive.
pub(crate) const ARCHIVE_BATCHES: u64 = 2;
/// What a delta counts for besides its records, so that a page of tiny ones is bounded too.
const DELTA_COST: usize = 32;

/// Where a stream stands on this server.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Head {
    pub stream: StreamRef,
    pub committed: StreamState,
    /// The state with the tentative deltas too, if they were asked for.
    pub state: StreamState,
    /// Why the stream is broken, if it is.
    pub broken: Option<String>,
    /// The most record bytes that its host admits in one delta, if that is known.
    pub max_delta: Option<u64>,
    /// Whether it is hosted by a peer that last said that it grants it, and is followed here.
    pub is_copied: bool,
    pub(crate) missing: Missing,
    pub(crate) tentative: Vec<StoredRun>,
    /// The last committed deltas, if they are at hand.
    pub(crate) newest: Arc<[StoredDelta]>,
}

impl Head {
    /// One that knows only the committed state.
    pub(crate) fn of(stream: StreamRef, state: StreamState) -> Self {
        let (committed, tentative) = (state.clone(), Vec::new());
        Self {
            stream,
            committed,
            state,
            broken: None,
            max_delta: None,
            is_copied: false,
            missing: Missing::default(),
            tentative,
            newest: Arc::default(),
        }
    }

    /// The version after which the first record that is kept here comes.
    pub fn floor(&self) -> u64 {
        self.missing.versions().fold(0, |floor, (after, through, _)| if after <= floor { through } else { floor })
    }

    /// The versions that never came or were lost, and that no trim here has passed.
    pub fn gaps(&self) -> Vec<std::ops::RangeInclusive<u64>> {
        self.missing.gaps().collect()
    }

    /// What [`Node::history_hash`](crate::Node::history_hash) gives for the end of `state`, if that needs no look at the disk.
    pub fn hash_at_end(&self) -> Option<Hash> {
        hash_at_end(&self.state)
    }
}

/// A delta's records, with their place.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StoredDelta {
    pub id: DeltaId,
    pub origin: ServerName,
    /// The host's clock when it took the delta in.
    pub time: Timestamp,
    pub lamport: u64,
    /// The version of its first record.
    pub version: u64,
    pub committed: bool,
    pub records: Records,
    /// It is absent for a delta that is being applied.
    hashes: Option<Hashes>,
}

/// The history hashes just before a delta's first record, and after the run that it is in.
#[derive(Debug, Clone, Copy)]
struct Hashes {
    before: Hash,
    after: Hash,
}

impl StoredDelta {
    /// The version of its last record.
    pub fn last_version(&self) -> u64 {
        self.version + u64::from(self.records.count()) - 1
    }

    /// What [`Node::history_hash`](crate::Node::history_hash) gives for one of its versions, or for the one before.
    pub fn history_hash(&self, version: u64) -> Option<Hash> {
        let hashes = self.hashes.filter(|_| (self.version - 1..=self.last_version()).contains(&version))?;
        Some(if version < self.version { hashes.before } else { hashes.after })
    }

    /// The delta with this lane number of a run, whose first record has this version.
    pub(crate) fn placed(placement: &Placement, run: &Run, (number, delta): (u64, &Delta), version: u64) -> Self {
        Self {
            id: placement.lane.delta(number),
            origin: placement.origin.clone(),
            time: placement.time,
            lamport: placement.stamp(run, number),
            version,
            committed: true,
            records: delta.records().clone(),
            hashes: None,
        }
    }
}

/// When a read has enough. It returns whole deltas, so it may pass these by one.
#[derive(Debug, Clone, Copy)]
pub struct Enough {
    pub records: u64,
    pub bytes: usize,
}

/// The deltas of the stream's present incarnation that hold records after version `after`. If
/// damage lies beyond the first of them, it returns those before it, and the next read names it. So does a gap.
pub fn read(rows: &Rows, head: &Head, after: u64, enough: Enough) -> Result<Vec<StoredDelta>> {
    // Whoever asks for no record asks only where the stream stands.
    let through = if enough.records == 0 { after } else { head.missing.readable_through(&head.stream, after)? };
    let mut page = Page { deltas: Vec::new(), after, through, left: enough };
    match page.fill(rows, head) {
        Err(error) if page.deltas.is_empty() => Err(error),
        _ => Ok(page.deltas),
    }
}

/// The same, if it takes no look at the disk.
pub(crate) fn read_at_hand(head: &Head, after: u64, enough: Enough) -> Option<Vec<StoredDelta>> {
    let through = head.missing.readable_through(&head.stream, after).ok()?;
    let mut page = Page { deltas: Vec::new(), after, through, left: enough };
    if head.newest.first().is_some_and(|first| first.version - 1 <= after) {
        page.take(head.newest.iter().cloned());
    }
    (page.is_full() || page.after >= head.state.mark.place.version).then_some(page.deltas)
}

struct Page {
    deltas: Vec<StoredDelta>,
    after: u64,
    /// The version at which the next gap begins.
    through: u64,
    left: Enough,
}

impl Page {
    fn is_full(&self) -> bool {
        self.left.records == 0 || self.left.bytes == 0 || self.after >= self.through
    }

    fn fill(&mut self, rows: &Rows, head: &Head) -> Result<()> {
        let (end, committed, read_before) = (head.state.mark.place, head.committed.mark.place, rows.batches_read());
        while end.since == committed.since && self.after < committed.version && !self.is_full() {
            let from = Place { since: end.since, version: self.after, index: u64::MAX };
            if rows.batches_read() - read_before >= ARCHIVE_BATCHES
                && !rows.sections_after(&head.stream, from, 1)?.is_empty()
            {
                return Ok(());
            }
            for position in rows.history_after(&head.stream, from, self.left.records.min(RUNS) as usize)? {
                if self.after < committed.version && !self.is_full() {
                    let entry = rows.load_history(position)?.ok_or_else(|| missing(&head.stream, self.after))?;
                    self.add(rows, &entry.run, true)?;
                }
            }
            if self.after == from.version {
                return Err(missing(&head.stream, self.after));
            }
        }
        for run in head.tentative.iter().filter(|run| run.after.place.since == end.since) {
            // One that cannot be read may have committed and been retired since. The next read finds it there.
            if self.after < run.after.place.version && !self.is_full() && self.add(rows, run, false).is_err() {
                break;
            }
        }
        Ok(())
    }

    fn add(&mut self, rows: &Rows, stored: &StoredRun, committed: bool) -> Result<()> {
        let deltas = deltas_of(rows, stored, committed)?;
        if deltas.first().is_none_or(|first| first.version > self.after + 1) && stored.after.place.version > self.after
        {
            return Err(missing(&stored.stream, self.after));
        }
        self.take(deltas);
        Ok(())
    }

    /// There must be no gap before them.
    fn take(&mut self, deltas: impl IntoIterator<Item = StoredDelta>) {
        for delta in deltas {
            let end = delta.last_version();
            if end > self.after && !self.is_full() {
                self.left.records = self.left.records.saturating_sub(end - self.after);
                self.left.bytes = self.left.bytes.saturating_sub(delta.records.body().len() + DELTA_COST);
                self.after = end;
                self.deltas.push(delta);
            }
        }
    }
}

/// The deltas of a run that hold records, if its stream is not deleted at its end.
pub(crate) fn deltas_of(rows: &Rows, stored: &StoredRun, committed: bool) -> Result<Vec<StoredDelta>> {
    let (run, placement, end) = (rows.read_run(stored)?, &stored.placement, stored.after.place.version);
    let records: u64 = run.deltas().map(|(_, delta)| u64::from(delta.records().count())).sum();
    let mut next = end.checked_sub(records).ok_or_else(|| missing(&stored.stream, end))? + 1;
    let mut hashes = Hashes { before: placement.before.hash, after: stored.after.hash };
    let deltas = run.deltas().filter(|(_, delta)| delta.records().count() > 0).map(|numbered| {
        let delta =
            StoredDelta { committed, hashes: Some(hashes), ..StoredDelta::placed(placement, &run, numbered, next) };
        next = delta.last_version() + 1;
        hashes.before = hashes.after;
        delta
    });
    Ok(deltas.collect())
}

/// The hash after the run with a stream's last record. In an open stream that is the last run. A close may follow it.
pub(crate) fn hash_at_end(state: &StreamState) -> Option<Hash> {
    state.life.as_ref().filter(|life| !life.closed).map(|_| state.mark.hash)
}

/// The hash after the run that holds `version`, in the incarnation that began at the index `since`.
pub(crate) fn history_hash(rows: &Rows, stream: &StreamRef, since: u64, version: u64) -> Result<Option<Hash>> {
    let Some(before) = version.checked_sub(1) else { return Ok(None) };
    let run = match rows.run_after(stream, Place { since, version: before, index: u64::MAX }) {
        Ok(Some(entry)) if entry.run.after.place.since == since => entry.run,
        Ok(_) | Err(StoreError::Damaged(_)) => return Ok(None),
        Err(error) => return Err(error),
    };
    let start = run.placement.before;
    Ok(match start.place.since == since && start.place.version >= version {
        // The run that holds it has been trimmed. The next one goes on from the same hash.
        true => (start.place.version == version).then_some(start.hash),
        false => Some(run.after.hash),
    })
}

fn missing(stream: &StreamRef, after: u64) -> StoreError {
    StoreError::Damaged(format!("the history of {stream} after version {after} (a run is missing)"))
}
