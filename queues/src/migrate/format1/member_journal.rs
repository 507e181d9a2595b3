//! Reads the journal of a cluster's member of format 1, in the files `journal/N.seg`.
//!
//! A file is a header of 4,096 bytes and then records, each one transaction. The header names the
//! entry that the file's records follow, and whatever older files hold after that is void. The
//! entries that the store lacks are all taken as applied. Any of them may have been acknowledged.
//! One that was not can at worst make this member differ from the others, and be rebuilt from them.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use serde::Deserialize;
use tidepost_wire::{DiskId, LogId, Tenure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::segment::SegmentPiece;
use crate::base::error::Result;
use crate::base::format::{self, decode_versioned};
use crate::base::transaction::RowChanges;
use crate::system::files::failed;

const DIRECTORY: &str = "journal";
const HEADER_BYTES: usize = 4096;
/// The first bytes of a header. Two digits follow, which are its format.
const MAGIC: &[u8] = b"tpjrnl";
/// The bytes of a header that its checksum covers.
const CHECKED_BYTES: usize = 72;
/// A record's checksum (8), number (8) and length (4), and a byte that is 1 if all before it had
/// been synced when it was written.
const RECORD_HEAD_BYTES: usize = 21;

/// What a member's journal says of it.
pub(crate) struct OldMember {
    /// The disk id, or `None` if the journal may have lost something.
    pub(crate) disk: Option<DiskId>,
    pub(crate) promised: Tenure,
    /// The last entry, or `None` if the store is not a whole copy.
    pub(crate) head: Option<LogId>,
    /// The bytes that the entries which the store lacked add to its segment files.
    pub(crate) appends: Vec<SegmentPiece>,
}

/// The body of a record.
#[derive(Deserialize)]
struct Entry {
    /// Each append's segment, offset and bytes.
    appends: Vec<(u64, u64, Bytes)>,
    rows: RowChanges,
    /// The segments that are no longer used. Cleaning finds those by itself.
    _unused: Vec<u64>,
}

/// A file's header.
#[derive(Clone, Copy)]
struct Header {
    disk: DiskId,
    promised: Tenure,
    /// The entry before the file's first.
    after: LogId,
    /// The tenure of all the file's entries.
    tenure: Tenure,
}

impl Header {
    fn read(file: &[u8]) -> Option<Self> {
        let (checked, mut checksum) = file.get(..HEADER_BYTES)?.split_at(CHECKED_BYTES);
        let mut fields = checked.strip_prefix(MAGIC)?.get(2..)?;
        if xxh3_64(checked) != checksum.get_u64() {
            return None;
        }
        let disk = DiskId(fields.get_u64());
        let [promised, before, tenure] =
            [(); 3].map(|()| Tenure { epoch: fields.get_u64(), run: fields.get_u64() });
        Some(Self {
            disk,
            promised,
            after: LogId { tenure: before, number: fields.get_u64() },
            tenure,
        })
    }

    /// The length of the record with this number at the start of `bytes`, if it is there and sound.
    fn record_length(&self, bytes: &[u8], number: u64) -> Option<usize> {
        let mut head = bytes.get(..RECORD_HEAD_BYTES)?;
        let checksum = head.get_u64();
        if head.get_u64() != number {
            return None;
        }
        let length = RECORD_HEAD_BYTES + head.get_u32() as usize;
        let seed = self.disk.0 ^ self.tenure.run;
        (checksum == xxh3_64_with_seed(bytes.get(8..length)?, seed)).then_some(length)
    }

    /// Whether `tail`, which should start with the record `number` and does not, holds a later one
    /// that was written after a sync. It is then damaged, and not just torn.
    fn was_synced(&self, tail: &[u8], number: u64) -> bool {
        let possible = number + 1..=number + (tail.len() / RECORD_HEAD_BYTES) as u64;
        (1..tail.len().saturating_sub(RECORD_HEAD_BYTES - 1)).map(|at| &tail[at..]).any(|rest| {
            let later = (&rest[8..]).get_u64();
            possible.contains(&later)
                && self.record_length(rest, later).is_some()
                && rest[RECORD_HEAD_BYTES - 1] == 1
        })
    }
}

/// The journal's files in order, or `None` if the directory is not a member's.
fn files(data: &Path) -> Result<Option<Vec<PathBuf>>> {
    let directory = data.join(DIRECTORY);
    let entries = match fs::read_dir(&directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        entries => entries.map_err(failed("list", &directory))?,
    };
    let is_file = |name: &str| {
        name.strip_suffix(".seg")
            .is_some_and(|digits| digits.len() == 12 && digits.parse::<u64>().is_ok())
    };
    let mut paths = Vec::new();
    for entry in entries {
        let entry = entry.map_err(failed("list", &directory))?;
        paths.extend(entry.file_name().to_str().is_some_and(is_file).then(|| entry.path()));
    }
    paths.sort();
    Ok(Some(paths))
}

/// Fails if a file of the journal has a format that this release does not know.
pub(super) fn refuse_newer(data: &Path) -> Result<()> {
    for path in files(data)?.unwrap_or_default() {
        let mut start = Vec::new();
        let read = File::open(&path)
            .and_then(|file| file.take(HEADER_BYTES as u64).read_to_end(&mut start));
        read.map_err(failed("read", &path))?;
        if Header::read(&start).is_some() {
            let digits = str::from_utf8(&start[MAGIC.len()..MAGIC.len() + 2]).ok();
            format::check(digits.and_then(|digits| digits.parse().ok()), path.display())?;
        }
    }
    Ok(())
}

/// Reads the journal of a store that has `applied` an entry, and adds the row changes of all later
/// entries to `rows`. Returns `None` if the directory is not a member's, or must count as new to
/// its cluster.
pub(super) fn read(
    data: &Path,
    applied: Option<LogId>,
    rows: &mut RowChanges,
) -> Result<Option<OldMember>> {
    let Some(paths) = files(data)? else { return Ok(None) };
    let mut last_header: Option<Header> = None;
    // The entries that are not void, after the one that they follow. Only those that the store
    // lacks have their bodies.
    let mut entries: Vec<(LogId, Option<Bytes>)> = Vec::new();
    let mut is_damaged = false;
    for path in paths {
        let bytes = Bytes::from(fs::read(&path).map_err(failed("read", &path))?);
        let Some(header) = Header::read(&bytes) else {
            // Nothing followed a header until it was synced, so one that is alone may be torn.
            is_damaged |= bytes.len() > HEADER_BYTES;
            continue;
        };
        let is_same_disk = last_header.is_some_and(|last| last.disk == header.disk);
        match entries.iter().rposition(|(id, _)| *id == header.after).filter(|_| is_same_disk) {
            Some(at) => entries.truncate(at + 1),
            None => entries = vec![(header.after, None)],
        }
        last_header = Some(header);
        let mut rest = bytes.slice(HEADER_BYTES..);
        let mut number = header.after.number + 1;
        while let Some(length) = header.record_length(&rest, number) {
            let body = rest.split_to(length).slice(RECORD_HEAD_BYTES..);
            let is_lacking = applied.is_some_and(|applied| number > applied.number);
            entries.push((LogId { tenure: header.tenure, number }, is_lacking.then_some(body)));
            number += 1;
        }
        // Damage to an older file shows as a journal that starts later.
        is_damaged = header.was_synced(&rest, number);
    }

    let promised = last_header.map(|header| header.promised).unwrap_or_default();
    let mut member = OldMember { disk: None, promised, head: applied, appends: Vec::new() };
    let Some(header) = last_header else {
        // With no journal the store may have run as a single server, so its log id proves nothing.
        return Ok(applied.is_none().then_some(member));
    };
    let at = entries.iter().position(|(id, _)| Some(*id) == applied);
    let Some(at) = at.filter(|_| !is_damaged) else { return Ok(Some(member)) };
    member.disk = Some(header.disk);
    for (id, body) in entries.split_off(at + 1) {
        let entry: Entry = decode_versioned(&body.unwrap_or_default(), "an entry of the journal")?;
        rows.extend(entry.rows);
        let pieces = entry.appends.into_iter();
        member.appends.extend(pieces.map(|(segment, at, bytes)| SegmentPiece {
            segment,
            at,
            bytes,
        }));
        member.head = Some(id);
    }
    Ok(Some(member))
}

/// Removes the journal's files. Its directory stays, as the mark of a member.
pub(crate) fn empty_member_journal(data: &Path) -> Result<()> {
    for path in files(data)?.unwrap_or_default() {
        fs::remove_file(&path).map_err(failed("remove", &path))?;
    }
    Ok(())
}
