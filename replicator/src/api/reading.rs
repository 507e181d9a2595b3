//! Reads one stream's records from the store, up to a [`Head`] that is known to be on disk.
//!
//! A head is a snapshot of where the stream stands, and the protocol makes it. The functions here
//! only read, and may run on any thread. History is stored in *runs*, which are consecutive deltas
//! (atomic writes) of one stream.
//!
//! A *version* is a record's sequence number in its stream. A *tentative* run is one that a
//! follower has on disk, and that the stream's host is not yet known to have committed. A page of
//! deltas never skips a version: it ends before a gap or damage, and the next read reports that as
//! an error.

use std::sync::Arc;

use tidepost_queues::{Missing, Result, Rows, StoreError, StoredRun};
use tidepost_wire::{
    Delta, DeltaId, Hash, Place, Placement, Records, Run, ServerName, StreamRef, StreamState,
    Timestamp,
};

/// The most runs that are loaded at a time. A commit that moves history waits for one such load.
const RUNS: u64 = 512;
/// No further run joins a load once it has this many bytes.
const RUNS_BYTES: u64 = 1 << 20;
/// A page ends early rather than read more than this many batches of the archive, the files to
/// which old history is moved.
pub(crate) const ARCHIVE_BATCHES: u64 = 2;
/// The bytes that a delta counts for besides its records, so that a page of tiny ones is bounded
/// too.
const DELTA_COST: usize = 32;

/// Where a stream stands on this server.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Head {
    /// The stream's name and host.
    pub stream: StreamRef,
    /// The stream's state after its last committed delta.
    pub committed: StreamState,
    /// The stream's state after its tentative deltas, if they were asked for. Otherwise it equals
    /// `committed`.
    pub state: StreamState,
    /// Why the stream is broken, if it is. A broken stream has two conflicting histories, and
    /// commits nothing until it is repaired.
    pub broken: Option<String>,
    /// The most bytes of records that the stream's host admits in one delta, if that is known.
    pub max_delta: Option<u64>,
    /// Whether this server follows the stream, and its host last said that this server may read it.
    pub is_copied: bool,
    /// The size of the stream's history here, before compression. A retention rule's `max_bytes`
    /// limits this.
    pub bytes: u64,
    /// The versions that are trimmed or lost here.
    pub(crate) missing: Missing,
    /// The runs that lead from `committed` to `state`.
    pub(crate) tentative: Vec<StoredRun>,
    /// The last committed deltas, if they were in memory. A live reader then needs no disk.
    pub(crate) newest: Arc<[StoredDelta]>,
}

impl Head {
    /// A head that knows only the committed state.
    pub(crate) fn of(stream: StreamRef, state: StreamState) -> Self {
        Self {
            stream,
            committed: state.clone(),
            state,
            broken: None,
            max_delta: None,
            is_copied: false,
            bytes: 0,
            missing: Missing::default(),
            tentative: Vec::new(),
            newest: Arc::default(),
        }
    }

    /// The last version before the first record that is kept here. It is 0 if nothing was trimmed
    /// or lost at the start.
    pub fn floor(&self) -> u64 {
        self.missing
            .versions()
            .fold(0, |floor, range| if range.after <= floor { range.through } else { floor })
    }

    /// The ranges of versions that never came or were lost, and that no trim here has passed.
    pub fn gaps(&self) -> Vec<std::ops::RangeInclusive<u64>> {
        self.missing.gaps().collect()
    }

    /// What [`Node::history_hash`](crate::Node::history_hash) returns for the end of `state`, if
    /// that is known without reading the disk.
    pub fn hash_at_end(&self) -> Option<Hash> {
        hash_at_end(&self.state)
    }
}

/// A delta's records, with their versions in the stream.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StoredDelta {
    /// The delta's id, as its receipt has it.
    pub id: DeltaId,
    /// The server where the delta was submitted.
    pub origin: ServerName,
    /// The time on the host's clock when the host queued the delta.
    pub time: Timestamp,
    /// The delta's Lamport stamp, which is greater than every stamp that its origin and its host
    /// had seen.
    pub lamport: u64,
    /// The version of the delta's first record.
    pub version: u64,
    /// Whether the delta is committed here. Otherwise it is tentative.
    pub committed: bool,
    /// The delta's records.
    pub records: Records,
    /// The history hashes around the delta. They are not known yet while it is being applied.
    hashes: Option<Hashes>,
}

/// The history hashes just before a delta's first record, and after the run that it is in.
#[derive(Debug, Clone, Copy)]
struct Hashes {
    before: Hash,
    after: Hash,
}

impl StoredDelta {
    /// The version of the delta's last record.
    pub fn last_version(&self) -> u64 {
        self.version + u64::from(self.records.count()) - 1
    }

    /// What [`Node::history_hash`](crate::Node::history_hash) returns for one of this delta's
    /// versions, or for the version just before them.
    pub fn history_hash(&self, version: u64) -> Option<Hash> {
        let hashes =
            self.hashes.filter(|_| (self.version - 1..=self.last_version()).contains(&version))?;
        Some(if version < self.version { hashes.before } else { hashes.after })
    }

    /// This delta with its records in a buffer of their own. One that is kept for long must not
    /// keep alive the whole buffer that it was read in.
    pub(crate) fn copied(&self) -> Self {
        Self { records: self.records.copied(), origin: self.origin.clone(), ..*self }
    }

    /// The memory that a [copy](Self::copied) of the delta takes.
    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.records.body().len()
    }

    /// Builds the stored form of one delta of a run, from its number in its lane and the `version`
    /// of its first record. It counts as committed, and has no hashes.
    pub(crate) fn placed(
        placement: &Placement,
        run: &Run,
        (number, delta): (u64, &Delta),
        version: u64,
    ) -> Self {
        Self {
            id: placement.lane.delta(number),
            origin: placement.origin.clone(),
            time: placement.time,
            lamport: placement.lamport_of(run, number),
            version,
            committed: true,
            records: delta.records().clone(),
            hashes: None,
        }
    }
}

/// The size at which a read stops. A read returns whole deltas, so it may pass these by one delta.
#[derive(Debug, Clone, Copy)]
pub struct Enough {
    /// The number of records.
    pub records: u64,
    /// The bytes of records.
    pub bytes: usize,
}

/// Reads the deltas of the stream's present incarnation that hold records after version `after`. If
/// damage or a gap lies beyond the first of them, it returns those before that, and the next read
/// fails.
pub fn read(rows: &Rows, head: &Head, after: u64, enough: Enough) -> Result<Vec<StoredDelta>> {
    // A caller that asks for no record only wants to know where the stream stands, so no gap fails
    // it.
    let through = if enough.records == 0 {
        after
    } else {
        head.missing.readable_through(&head.stream, after)?
    };
    let mut page = Page { deltas: Vec::new(), after, through, left: enough };
    match page.fill(rows, head) {
        Err(error) if page.deltas.is_empty() => Err(error),
        _ => Ok(page.deltas),
    }
}

/// Does what [`read`] does from the deltas that `head` has in memory, or returns `None` if that
/// needs the disk.
pub(crate) fn read_cached(head: &Head, after: u64, enough: Enough) -> Option<Vec<StoredDelta>> {
    let through = head.missing.readable_through(&head.stream, after).ok()?;
    let mut page = Page { deltas: Vec::new(), after, through, left: enough };
    if head.newest.first().is_some_and(|first| first.version - 1 <= after) {
        page.take(head.newest.iter().cloned());
    }
    (page.is_full() || page.after >= head.state.mark.place.version).then_some(page.deltas)
}

/// A page of deltas that is being filled.
struct Page {
    deltas: Vec<StoredDelta>,
    /// The version of the last record so far. The next delta must follow it with no gap.
    after: u64,
    /// The last version before the next gap.
    through: u64,
    /// The room that is left.
    left: Enough,
}

impl Page {
    fn is_full(&self) -> bool {
        self.left.records == 0 || self.left.bytes == 0 || self.after >= self.through
    }

    /// Adds committed runs and then tentative ones, until the page is full or reaches `head`.
    fn fill(&mut self, rows: &Rows, head: &Head) -> Result<()> {
        let end = head.state.mark.place;
        let committed = head.committed.mark.place;
        let read_before = rows.batches_read();
        while end.since == committed.since && self.after < committed.version && !self.is_full() {
            // The highest index sorts after every run that ends at this version.
            let from = Place { since: end.since, version: self.after, index: u64::MAX };
            if rows.batches_read() - read_before >= ARCHIVE_BATCHES
                && !rows.sections_after(&head.stream, from, 1)?.is_empty()
            {
                return Ok(());
            }
            let runs = self.left.records.min(committed.version - self.after).min(RUNS) as usize;
            let bytes = (self.left.bytes as u64).min(RUNS_BYTES);
            for entry in rows.load_runs_after(&head.stream, from, runs, bytes)? {
                if self.after < committed.version && !self.is_full() {
                    self.add(rows, &entry.run, true)?;
                }
            }
            if self.after == from.version {
                return Err(missing(&head.stream, self.after));
            }
        }
        for run in head.tentative.iter().filter(|run| run.after.place.since == end.since) {
            // A tentative run that cannot be read may have committed and been retired since. The
            // next read finds it in the history.
            if self.after < run.after.place.version
                && !self.is_full()
                && self.add(rows, run, false).is_err()
            {
                break;
            }
        }
        Ok(())
    }

    /// Adds the deltas of a run. It fails if records are missing before them.
    fn add(&mut self, rows: &Rows, stored: &StoredRun, committed: bool) -> Result<()> {
        let deltas = deltas_of(rows, stored, committed)?;
        if deltas.first().is_none_or(|first| first.version > self.after + 1)
            && stored.after.place.version > self.after
        {
            return Err(missing(&stored.stream, self.after));
        }
        self.take(deltas);
        Ok(())
    }

    /// Adds the deltas that bring new records, while there is room. There must be no gap before
    /// them.
    fn take(&mut self, deltas: impl IntoIterator<Item = StoredDelta>) {
        for delta in deltas {
            let end = delta.last_version();
            if end > self.after && !self.is_full() {
                self.left.records = self.left.records.saturating_sub(end - self.after);
                self.left.bytes =
                    self.left.bytes.saturating_sub(delta.records.body().len() + DELTA_COST);
                self.after = end;
                self.deltas.push(delta);
            }
        }
    }
}

/// The deltas of a run that hold records and are not erased. The stream must not be deleted at the
/// run's end, because their versions are counted back from there.
pub(crate) fn deltas_of(
    rows: &Rows,
    stored: &StoredRun,
    committed: bool,
) -> Result<Vec<StoredDelta>> {
    let run = rows.read_run(stored)?;
    let placement = &stored.placement;
    let end = stored.after.place.version;
    let records: u64 = run.deltas().map(|(_, delta)| u64::from(delta.records().count())).sum();
    let mut next = end.checked_sub(records).ok_or_else(|| missing(&stored.stream, end))? + 1;
    let mut hashes = Hashes { before: placement.before.hash, after: stored.after.hash };
    let mut deltas = Vec::new();
    for numbered in run.deltas().filter(|(_, delta)| delta.records().count() > 0) {
        let delta = StoredDelta {
            committed,
            hashes: Some(hashes),
            ..StoredDelta::placed(placement, &run, numbered, next)
        };
        next = delta.last_version() + 1;
        // Hashes are kept only between runs, so a later delta of the run starts from the run's own.
        hashes.before = hashes.after;
        if !delta.records.is_erased() {
            deltas.push(delta);
        }
    }
    Ok(deltas)
}

/// The hash after the run with a stream's last record, if the stream is open. In a closed one, a
/// run with only the close may have changed the hash since.
pub(crate) fn hash_at_end(state: &StreamState) -> Option<Hash> {
    state.life.as_ref().filter(|life| !life.closed).map(|_| state.mark.hash)
}

/// The hash after the run that holds `version`, in the incarnation (one lifetime of the stream,
/// from a create to a delete) that began at the index `since`.
pub(crate) fn history_hash(
    rows: &Rows,
    stream: &StreamRef,
    since: u64,
    version: u64,
) -> Result<Option<Hash>> {
    let Some(before) = version.checked_sub(1) else { return Ok(None) };
    let run = match rows.run_after(stream, Place { since, version: before, index: u64::MAX }) {
        Ok(Some(entry)) if entry.run.after.place.since == since => entry.run,
        Ok(_) | Err(StoreError::Damaged(_)) => return Ok(None),
        Err(error) => return Err(error),
    };
    let start = run.placement.before;
    if start.place.since == since && start.place.version >= version {
        // The run that holds the version has been trimmed. The next run starts from the same hash.
        return Ok((start.place.version == version).then_some(start.hash));
    }
    Ok(Some(run.after.hash))
}

fn missing(stream: &StreamRef, after: u64) -> StoreError {
    StoreError::Damaged(format!("the history of {stream} after version {after} (a run is missing)"))
}
