//! Walks the records of the log from a cursor, and tells a torn end from a hole.
//!
//! The next record is at the cursor, at the start of the next page, or at the start of the next
//! file, and must repeat the checksum of the one before. One flipped bit in a header or a head is
//! corrected. The reader changes nothing, and reads payloads only when it is asked to.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_wire::decode;

use super::cursor::Cursor;
use super::record::{HEADER_BYTES, Header, Kind, Seed, Statement, payload_hash};
use super::writer::Placed;
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::files::{File, FileName, Files, PAGE_BYTES};

/// The bytes that are read ahead.
const WINDOW_BYTES: u64 = 32 << 10;
/// The bytes that are searched at a time for records beyond a hole.
const SEARCH_BYTES: u64 = 1 << 20;

/// A record whose header and head are sound.
pub(crate) struct Record {
    pub(crate) placed: Placed,
    pub(crate) header: Header,
    pub(crate) head: Bytes,
    /// The decoded head, if the record is a statement.
    pub(crate) statement: Option<Statement>,
    /// Whether a flipped bit was corrected.
    pub(crate) was_corrected: bool,
}

/// The file that is being read, and the bytes of it that were read last.
struct Window {
    number: u64,
    file: Arc<dyn File>,
    at: u64,
    bytes: Bytes,
}

/// A reader of one log.
pub(crate) struct LogReader<'a> {
    files: &'a dyn Files,
    salt: u64,
    window: Option<Window>,
}

impl<'a> LogReader<'a> {
    pub(crate) fn new(files: &'a dyn Files, salt: u64) -> Self {
        Self { files, salt, window: None }
    }

    /// Reads bytes of a log file. It gives fewer, or none, if the file ends or cannot be read.
    fn read(&mut self, number: u64, at: u64, length: u64) -> Result<Bytes> {
        if self.window.as_ref().is_none_or(|window| window.number != number) {
            let file = unless_damaged(self.files.open(FileName::Log(number)))?;
            self.window = file.map(|file| Window { number, file, at: 0, bytes: Bytes::new() });
        }
        let Some(window) = &mut self.window else { return Ok(Bytes::new()) };
        if at < window.at || at + length > window.at + window.bytes.len() as u64 {
            window.at = at;
            window.bytes = match unless_damaged(window.file.read(at, length.max(WINDOW_BYTES)))? {
                Some(bytes) => bytes,
                // The unreadable part may lie beyond what is wanted.
                None => unless_damaged(window.file.read(at, length))?.unwrap_or_default(),
            };
        }
        let from = (at - window.at) as usize;
        Ok(window.bytes.slice(from..window.bytes.len().min(from + length as usize)))
    }

    /// The record after `cursor`, unless the log ends there or has a hole.
    pub(crate) fn next(&mut self, cursor: &Cursor) -> Result<Option<Record>> {
        let places = [
            (cursor.file, cursor.offset),
            (cursor.file, cursor.offset.next_multiple_of(PAGE_BYTES)),
            (cursor.file + 1, 0),
        ];
        for corrects in [false, true] {
            for (file, start) in places {
                if let Some((header, checksum)) = self.header_at(file, start, corrects)?
                    && header.previous == cursor.checksum as u32
                    && header.sequence > cursor.sequence
                {
                    let offset = start + header.record_bytes();
                    let sequence = header.sequence;
                    let after = Cursor { file, start, offset, sequence, checksum, ..*cursor };
                    return self.record(Placed { before: *cursor, after }, header, corrects);
                }
            }
        }
        Ok(None)
    }

    /// The statement with which a file begins, without regard to what came before it.
    pub(crate) fn first(&mut self, file: u64) -> Result<Option<Record>> {
        let Some((header, checksum)) = self.header_at(file, 0, false)? else { return Ok(None) };
        let before = Cursor::origin();
        let offset = header.record_bytes();
        let after = Cursor { file, offset, sequence: header.sequence, checksum, ..before };
        let record = self.record(Placed { before, after }, header, false)?;
        Ok(record.filter(|record| record.statement.is_some()))
    }

    /// Whether the header of the record before `cursor` is still in its place.
    pub(crate) fn has_record_before(&mut self, cursor: &Cursor) -> Result<bool> {
        for corrects in [false, true] {
            if let Some((_, checksum)) = self.header_at(cursor.file, cursor.start, corrects)? {
                return Ok(checksum == cursor.checksum);
            }
        }
        Ok(false)
    }

    fn header_at(&mut self, file: u64, at: u64, corrects: bool) -> Result<Option<(Header, u64)>> {
        let bytes = self.read(file, at, HEADER_BYTES)?;
        let decode = if corrects { Header::decode_corrected } else { Header::decode };
        Ok(decode(&bytes, Seed::new(self.salt, file)))
    }

    /// Reads the head that follows a sound header, and completes the state in `placed`.
    fn record(
        &mut self,
        mut placed: Placed,
        header: Header,
        mut was_corrected: bool,
    ) -> Result<Option<Record>> {
        let at = placed.after.start + HEADER_BYTES;
        let mut head = self.read(placed.after.file, at, header.head_bytes.into())?;
        if !header.is_head(&head) {
            let Some(corrected) = header.correct_head(&head) else { return Ok(None) };
            head = corrected.into();
            was_corrected = true;
        }
        let statement = match header.kind {
            Kind::Entry => None,
            Kind::Statement => {
                let damaged = |_| StoreError::damaged(FileName::Log(placed.after.file));
                Some(decode::<Statement>(&head).map_err(damaged)?)
            }
        };
        placed.after.state =
            statement.map_or_else(|| placed.before.state.after_entry(), |stated| stated.state);
        Ok(Some(Record { placed, header, head, statement, was_corrected }))
    }

    /// The bytes of a record's payloads, unless they are torn or damaged.
    pub(crate) fn payloads(&mut self, record: &Record) -> Result<Option<Bytes>> {
        let length = u64::from(record.header.payload_bytes);
        let end = record.placed.after;
        let bytes = self.read(end.file, end.offset - length, length)?;
        Ok((payload_hash(&[&bytes]) == record.header.payload_hash).then_some(bytes))
    }

    /// The number of bytes after `cursor` in its file, as far as the last that is not zero.
    pub(crate) fn bytes_beyond(&mut self, cursor: &Cursor) -> Result<u64> {
        let mut beyond = 0;
        for skipped in (0..).step_by(SEARCH_BYTES as usize) {
            let bytes = self.read(cursor.file, cursor.offset + skipped, SEARCH_BYTES)?;
            if let Some(last) = bytes.iter().rposition(|byte| *byte != 0) {
                beyond = skipped + last as u64 + 1;
            }
            if (bytes.len() as u64) < SEARCH_BYTES {
                break;
            }
        }
        Ok(beyond)
    }

    /// The highest sequence number that had been synced, by the word of any sound header after
    /// `cursor`. `last_file` is the number of the log's last file.
    pub(crate) fn synced_beyond(&mut self, cursor: &Cursor, last_file: u64) -> Result<u64> {
        let mut synced = 0;
        for file in cursor.file..=last_file {
            let seed = Seed::new(self.salt, file);
            let mut at = if file == cursor.file { cursor.offset } else { 0 };
            loop {
                let bytes = self.read(file, at, SEARCH_BYTES + HEADER_BYTES)?;
                for start in memchr::memmem::find_iter(&bytes, &seed.tag()) {
                    if let Some((header, _)) = Header::decode(&bytes[start..], seed) {
                        synced = synced.max(header.synced());
                    }
                }
                if bytes.len() as u64 <= SEARCH_BYTES {
                    break;
                }
                at += SEARCH_BYTES;
            }
        }
        Ok(synced)
    }
}
