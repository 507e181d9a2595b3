//! A cluster's journal: numbered transactions, in segment files of about 10 MB.
//!
//! Nothing in it is ever overwritten. A promise, a rewind and a reset each start a segment, whose header is synced
//! before anything follows it. So a crash can tear only the last header or the last records, of which nobody was told.

mod format;
mod index;

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_wire::{DiskId, Entries, EpochIndex, LogId, Tenure};

use self::format::{HEADER_BYTES, Header, RECORD_HEAD_BYTES};
use self::index::Index;
use crate::base::disk::{Files, SegmentId};
use crate::base::error::{Result, StoreError};

/// A segment takes no more once it is this long.
const SEGMENT_BYTES: u64 = 10_000_000;
/// Beyond this many, segments are dropped as they are beyond the cap in bytes.
const SEGMENTS: usize = 1024;

/// What a journal has synced.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JournalState {
    pub disk: DiskId,
    /// Its member takes nothing from an older tenure.
    pub promised: Tenure,
    pub outline: EpochIndex,
    pub bytes: u64,
}

/// One thread writes to it while any number read. After an error it must be opened again.
pub struct Journal {
    files: Arc<dyn Files>,
    index: Mutex<Index>,
}

/// A segment that is not understood would pass for a damaged one, and be removed. It only looks, and leaves what cannot
/// be read to [`Journal::open`].
pub(crate) fn refuse_newer(files: &dyn Files) -> Result<()> {
    for (id, length) in files.segments().unwrap_or_default() {
        let start =
            files.read(id, 0, length.min(HEADER_BYTES as u64 + 1) as usize).unwrap_or_default();
        if let Some(found) = Header::newer_format(&start) {
            return crate::base::format::check(Some(found), format_args!("journal/{id}"));
        }
    }
    Ok(())
}

impl Journal {
    /// `fresh` must be random. If there is no journal, or one that may have lost something that it had synced, the
    /// disk has that id from now on.
    pub fn open(files: Arc<dyn Files>, fresh: DiskId) -> Result<Self> {
        refuse_newer(&*files)?;
        let (mut segments, mut index, mut is_damaged) =
            (files.segments()?, Index::default(), false);
        segments.sort();
        // Nothing follows a header until that is synced, so one that is alone may just be torn.
        while let Some(&(id, length)) = segments.last()
            && length <= HEADER_BYTES as u64
            && Header::read(&files.read(id, 0, length as usize)?).is_none()
        {
            files.cut(id, 0)?;
            segments.pop();
        }
        let newest = segments.last().map(|(id, _)| *id);
        for (id, length) in segments {
            let bytes = files.read(id, 0, length as usize)?;
            let Some(header) = Header::read(&bytes) else {
                is_damaged = true;
                index.void.push(id);
                continue;
            };
            let segment = index.begin(id, header);
            while let Some(length) =
                header.record_length(&bytes[segment.length as usize..], segment.last + 1)
            {
                segment.note(length);
            }
            // Damage to an older one shows as a journal that starts later.
            is_damaged = Some(id) == newest
                && header.was_synced(&bytes[segment.length as usize..], segment.last + 1);
            if Some(id) == newest && !is_damaged {
                // The last process may have ended before its sync.
                files.cut(id, segment.length)?;
                files.append(id, segment.length, &[])?;
                files.sync(id)?;
            }
        }
        let (is_new, journal) = (index.segments.is_empty(), Self { files, index: index.into() });
        if is_new || is_damaged {
            journal.reset(fresh, LogId::default())?;
        }
        Ok(journal)
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn header(&self) -> Header {
        let none = Tenure::default();
        let first =
            Header { disk: DiskId(0), promised: none, after: LogId::default(), tenure: none };
        self.index().segments.back().map_or(first, |segment| segment.header)
    }

    pub fn state(&self) -> JournalState {
        let (Header { disk, promised, .. }, index) = (self.header(), self.index());
        JournalState { disk, promised, outline: index.outline(), bytes: index.bytes() }
    }

    fn begin(&self, header: Header) -> Result<()> {
        let id =
            SegmentId(self.files.segments()?.iter().map(|(id, _)| id.0).max().unwrap_or(0) + 1);
        self.files.append(id, 0, &header.to_bytes())?;
        self.files.sync(id)?;
        self.index().begin(id, header);
        self.remove_void()
    }

    /// A crash here leaves segments that the next start finds void again, or that hold entries which are spare.
    fn remove_void(&self) -> Result<()> {
        let void = mem::take(&mut self.index().void);
        void.into_iter().try_for_each(|id| self.files.cut(id, 0))
    }

    /// Empties it. It keeps its promise.
    pub fn reset(&self, disk: DiskId, after: LogId) -> Result<()> {
        self.begin(Header { disk, after, ..self.header() })
    }

    pub fn promise(&self, tenure: Tenure) -> Result<()> {
        let after = self.index().outline().head();
        self.begin(Header { promised: tenure, after, tenure, ..self.header() })
    }

    /// Syncs the entries. Each batch must follow an entry that is here, and voids what followed that.
    pub fn append(&self, batches: &[Entries]) -> Result<()> {
        let mut rest = batches;
        while let Some(first) = rest.first() {
            let is_next = |pair: &[Entries]| {
                pair[1].after == pair[0].last() && pair[1].tenure == first.tenure
            };
            let (run, later) =
                rest.split_at(1 + rest.windows(2).take_while(|pair| is_next(pair)).count());
            self.make_room(first)?;
            self.write(run)?;
            rest = later;
        }
        Ok(())
    }

    fn make_room(&self, Entries { after, tenure, .. }: &Entries) -> Result<()> {
        let (header, index) = (self.header(), self.index());
        let (outline, is_full) = (
            index.outline(),
            index.segments.back().is_none_or(|last| last.length >= SEGMENT_BYTES),
        );
        drop(index);
        if !outline.contains(*after) {
            return Err(StoreError::io(
                "add to the journal",
                format_args!("it has no entry {}", after.number),
            ));
        } else if is_full || outline.head() != *after || header.tenure != *tenure {
            self.begin(Header { after: *after, tenure: *tenure, ..header })?;
        }
        Ok(())
    }

    fn write(&self, run: &[Entries]) -> Result<()> {
        let last = self
            .index()
            .segments
            .back()
            .map(|last| (last.id, last.header, last.length, last.last + 1));
        let (id, header, at, first) = last.expect("room has been made");
        let bodies = || run.iter().flat_map(|entries| &entries.bodies);
        let mut records =
            Vec::with_capacity(bodies().map(|body| RECORD_HEAD_BYTES + body.len()).sum());
        for (number, body) in (first..).zip(bodies()) {
            header.write_record(&mut records, number, number == first, body);
        }
        self.files.append(id, at, &records)?;
        self.files.sync(id)?;
        if let Some(segment) = self.index().segments.back_mut() {
            bodies().for_each(|body| segment.note(RECORD_HEAD_BYTES + body.len()));
        }
        Ok(())
    }

    /// The entries after `after`: at least one, none beyond `through`, and about `bytes` of them at most.
    pub fn read(&self, after: u64, through: u64, bytes: u64) -> Result<Entries> {
        let index = self.index();
        let found = index.holding(after + 1).zip(index.outline().log_id(after));
        let (segment, after) = found
            .ok_or_else(|| StoreError::damaged(format_args!("journal entry {}", after + 1)))?;
        let (id, header, through) = (segment.id, segment.header, through.min(segment.last));
        let (mut number, span) = segment.span(after.number + 1, bytes);
        drop(index);
        let (mut records, mut bodies) =
            (self.files.read(id, span.start, (span.end - span.start) as usize)?, Vec::new());
        while number <= through && !records.is_empty() {
            let length = header.record_length(&records, number);
            let record = records
                .split_to(length.ok_or_else(|| StoreError::damaged(format_args!("journal/{id}")))?);
            bodies.extend((number > after.number).then(|| record.slice(RECORD_HEAD_BYTES..)));
            number += 1;
        }
        Ok(Entries { after, tenure: header.tenure, bodies })
    }

    /// Removes the segments that end by `spare`, and beyond the cap those that end by `applied`.
    pub fn trim(&self, spare: u64, applied: u64, cap_bytes: u64) -> Result<()> {
        let mut index = self.index();
        while index.segments.len() > 1 {
            let is_over = index.bytes() > cap_bytes || index.segments.len() > SEGMENTS;
            if index.segments[0].last > if is_over { applied } else { spare.min(applied) } {
                break;
            }
            index.drop_first();
        }
        drop(index);
        self.remove_void()
    }
}
