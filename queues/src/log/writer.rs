//! Appends records to the log, with one write and one sync for any number of them.
//!
//! Nothing that has been synced is ever overwritten with other bytes. A write is padded with zeros
//! to the end of its last page, so that the kernel need not read that page first. A record that
//! fits in a page never straddles two, so a small commit costs the disk one page.

use std::sync::Arc;

use tidepost_wire::encode;
use xxhash_rust::xxh3::xxh3_64;

use super::cursor::Cursor;
use super::next_file::NextFile;
use super::record::{HEADER_BYTES, Header, Kind, Seed, Statement, payload_hash};
use crate::base::error::{Result, StoreError};
use crate::base::files::{File, PAGE_BYTES};

/// A write counts as small below this size. Only small writes gain much from a prepared file.
const SMALL_BYTES: u64 = 32 << 10;
/// The number of small writes to a file after which the next one is filled with zeros.
const MANY_WRITES: u64 = 64;
/// The size of the first file of zeros. Each further one is twice as large as the last.
const FIRST_READY_BYTES: u64 = 256 << 10;
/// The size of the largest file of zeros.
const MOST_READY_BYTES: u64 = 2 << 20;
/// Padding, of which a write takes less than a page at a time.
static PADDING: [u8; PAGE_BYTES as usize] = [0; PAGE_BYTES as usize];

/// A record to be written.
pub(crate) enum NewRecord<'a> {
    Statement(Statement),
    Entry { head: &'a [u8], payloads: Vec<&'a [u8]> },
}

/// Where a record lies in the log.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Placed {
    /// The point after the record before, which may be in the file before.
    pub(crate) before: Cursor,
    pub(crate) after: Cursor,
}

/// How the file that is being written has been used, from which the background prepares the next.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Usage {
    /// The number of small writes to the file since the opening.
    small_writes: u64,
    /// The bytes of the records that have been written to the file since the opening.
    used_bytes: u64,
    /// The bytes of the file that were filled with zeros before it was begun.
    ready_bytes: u64,
}

impl Usage {
    /// The bytes of zeros that the next file should have. It needs some if records take less than a
    /// page each, and the zeros of this file are running out. Larger records would be written twice
    /// for little gain.
    pub(crate) fn wanted_zeros(&self) -> Option<u64> {
        let is_wanted = self.small_writes >= MANY_WRITES
            && self.used_bytes < self.small_writes * PAGE_BYTES
            && self.used_bytes >= self.ready_bytes / 2;
        is_wanted.then(|| (2 * self.ready_bytes).clamp(FIRST_READY_BYTES, MOST_READY_BYTES))
    }
}

/// The end of the log.
pub(crate) struct LogWriter {
    salt: u64,
    /// A file takes no more records once it has this many bytes.
    file_bytes: u64,
    /// The file of `end`, or `None` if the next record must begin a new one.
    file: Option<Arc<dyn File>>,
    end: Cursor,
    /// The header of the last record, if this writer wrote that.
    last_header: Option<[u8; HEADER_BYTES as usize]>,
    usage: Usage,
}

/// Records that have been laid out for one write.
pub(crate) struct Batch<'a> {
    file: Arc<dyn File>,
    /// The offset at which the write begins.
    at: u64,
    records: Vec<Encoded<'a>>,
}

/// One record of a [`Batch`].
struct Encoded<'a> {
    placed: Placed,
    header: [u8; HEADER_BYTES as usize],
    record: &'a NewRecord<'a>,
    /// The head, if the record is a statement.
    statement: bytes::Bytes,
}

impl LogWriter {
    /// A writer that goes on from `end`. `file` is that of `end`, and must hold nothing beyond it.
    pub(crate) fn new(
        salt: u64,
        file_bytes: u64,
        file: Option<Arc<dyn File>>,
        end: Cursor,
    ) -> Self {
        Self { salt, file_bytes, file, end, last_header: None, usage: Usage::default() }
    }

    pub(crate) fn end(&self) -> Cursor {
        self.end
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    /// Makes the next record's sequence number follow `sequence`, which must not be lower than the
    /// last. This is for a log that has lost the records in between.
    pub(crate) fn skip_to(&mut self, sequence: u64) {
        assert!(sequence >= self.end.sequence, "sequence numbers only rise");
        self.end.sequence = sequence;
    }

    /// Makes the next record begin a new file.
    pub(crate) fn seal(&mut self) {
        self.file = None;
    }

    /// Whether a write of this many bytes must begin a new file, with a statement.
    pub(crate) fn needs_new_file(&self, bytes: u64, next: &NextFile) -> bool {
        let has_used_up_ready_bytes = self.end.offset + bytes > self.usage.ready_bytes;
        self.file.is_none()
            || self.end.offset >= self.file_bytes
            || (has_used_up_ready_bytes && bytes < SMALL_BYTES && next.ready_bytes() > Some(0))
    }

    /// Whether the file still holds the last record's header. It does not if an older copy has been
    /// written over it.
    pub(crate) fn is_intact(&self) -> Result<bool> {
        let (Some(file), Some(header)) = (&self.file, &self.last_header) else {
            return Ok(true);
        };
        Ok(file.read(self.end.start, HEADER_BYTES)? == header[..])
    }

    /// Lays records out after the end of the log, in the file of `new_file` if that is given. The
    /// first must then be a statement. `applied` is the number of the last applied entry.
    pub(crate) fn lay_out<'a>(
        &mut self,
        records: &'a [NewRecord<'a>],
        new_file: Option<&NextFile>,
        applied: u64,
    ) -> Result<Batch<'a>> {
        let mut before = self.end;
        let mut number = before.file;
        let mut offset = before.offset;
        if let Some(next) = new_file {
            assert!(matches!(records[0], NewRecord::Statement(_)), "a statement begins each file");
            let prepared;
            (number, prepared) = next.take()?;
            offset = 0;
            self.file = Some(prepared.file);
            self.usage = Usage { ready_bytes: prepared.ready_bytes, ..Usage::default() };
        }
        let seed = Seed::new(self.salt, number);
        let mut encoded = Vec::with_capacity(records.len());
        for (unsynced, record) in (0..).zip(records) {
            let (header, statement) = header_of(record, &before, unsynced, applied)?;
            let start = start_of(offset, header.record_bytes());
            offset = start + header.record_bytes();
            let (bytes, checksum) = header.encode(seed);
            let state = match record {
                NewRecord::Statement(statement) => statement.state,
                NewRecord::Entry { .. } => before.state.after_entry(),
            };
            let sequence = header.sequence;
            let after = Cursor { file: number, start, offset, sequence, checksum, state };
            let placed = Placed { before, after };
            encoded.push(Encoded { placed, header: bytes, record, statement });
            before = after;
        }
        let file = self.file.clone().expect("a sealed log is given a new file");
        Ok(Batch { file, at: encoded[0].placed.after.start, records: encoded })
    }

    /// Syncs a batch that has been written, and moves the end of the log past it. Returns where its
    /// records lie.
    pub(crate) fn sync(&mut self, batch: Batch<'_>) -> Result<Vec<Placed>> {
        batch.file.sync()?;
        let last = batch.records.last().expect("a batch has a record");
        self.end = last.placed.after;
        self.last_header = Some(last.header);
        let first = batch.records[0].placed;
        let from = if first.before.file == first.after.file { first.before.offset } else { 0 };
        self.usage.used_bytes += self.end.offset - from;
        self.usage.small_writes += u64::from(self.end.offset - batch.at < SMALL_BYTES);
        Ok(batch.records.iter().map(|record| record.placed).collect())
    }
}

impl Batch<'_> {
    /// Writes the records without syncing them. If that fails for lack of space, it may be done
    /// again.
    pub(crate) fn write(&self) -> Result<()> {
        let mut parts = Vec::new();
        let mut offset = self.at;
        for Encoded { placed, header, record, statement } in &self.records {
            parts.push(&PADDING[..(placed.after.start - offset) as usize]);
            parts.push(header);
            match record {
                NewRecord::Statement(_) => parts.push(statement),
                NewRecord::Entry { head, payloads } => {
                    parts.push(head);
                    parts.extend(payloads);
                }
            }
            offset = placed.after.offset;
        }
        parts.push(&PADDING[..(offset.next_multiple_of(PAGE_BYTES) - offset) as usize]);
        self.file.write(self.at, &parts)
    }
}

impl NewRecord<'_> {
    /// The size of the record without its header, roughly if it is a statement.
    pub(crate) fn bytes(&self) -> u64 {
        match self {
            Self::Statement(_) => 0,
            Self::Entry { head, payloads } => {
                (head.len() + payloads.iter().map(|part| part.len()).sum::<usize>()) as u64
            }
        }
    }
}

/// The header of a record that follows `before`, and its head if it is a statement.
fn header_of(
    record: &NewRecord<'_>,
    before: &Cursor,
    unsynced: u32,
    applied: u64,
) -> Result<(Header, bytes::Bytes)> {
    let mut encoded_statement = bytes::Bytes::new();
    let (kind, head, payloads) = match record {
        NewRecord::Statement(statement) => {
            encoded_statement = encode(statement);
            (Kind::Statement, &encoded_statement[..], &[][..])
        }
        NewRecord::Entry { head, payloads } => (Kind::Entry, *head, &payloads[..]),
    };
    let too_large = |_| StoreError::io("write the log", "a transaction is larger than 4 GiB");
    let payload_bytes: usize = payloads.iter().map(|part| part.len()).sum();
    let header = Header {
        kind,
        previous: before.checksum as u32,
        sequence: before.sequence + 1,
        unsynced,
        unapplied: before.state.head.number.saturating_sub(applied).try_into().unwrap_or(u32::MAX),
        head_bytes: head.len().try_into().map_err(too_large)?,
        payload_bytes: payload_bytes.try_into().map_err(too_large)?,
        head_crc: crc32fast::hash(head),
        head_hash: xxh3_64(head),
        payload_hash: payload_hash(payloads),
    };
    Ok((header, encoded_statement))
}

/// The offset at which a record of this size begins, if the one before it ends at `end`.
fn start_of(end: u64, bytes: u64) -> u64 {
    let next_page = end.next_multiple_of(PAGE_BYTES);
    if bytes <= PAGE_BYTES && end + bytes > next_page { next_page } else { end }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_record_that_fits_in_a_page_moves_to_the_next() {
        assert_eq!(start_of(100, 3996), 100);
        assert_eq!(start_of(100, 3997), 4096);
        assert_eq!(start_of(4096, 4096), 4096);
        assert_eq!(start_of(100, 4097), 100);
    }
}
