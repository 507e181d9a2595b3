//! Reads the log at an opening: replays the entries that the index lacks, and finds the log's end.
//!
//! Only a write that nobody was told of may be cut off. A record counts as acknowledged if the
//! high-water mark has passed it, or a later record says that it had been synced. If such a record
//! cannot be read, the log has *rolled back*, and the caller must decide whether to go on. Damage
//! to an acknowledged record's payloads loses no row, and is left for their readers to find.
//! Nothing here writes.

use super::checkpoint::Marker;
use super::entries::{Content, Entries};
use super::unflushed::Unflushed;
use crate::base::error::{Result, unless_damaged};
use crate::base::files::{FileName, Files};
use crate::log::entry::Changes;
use crate::log::high_water::Mark;
use crate::log::reader::{LogReader, Record};

/// Acknowledged records that are missing, or may be.
#[derive(Debug, Clone)]
pub struct Rollback {
    /// The number of records that the log had at least.
    pub reached: u64,
    /// The file in which the log now ends.
    pub file: FileName,
    /// What became of that file, if even its part before the last flush is gone. Nobody can then
    /// tell how much is missing.
    pub wiped: Option<&'static str>,
}

/// What the log holds beyond the index.
pub(super) struct Replayed {
    pub(super) entries: Entries,
    pub(super) unflushed: Unflushed,
    pub(super) rollback: Option<Rollback>,
    /// The places at which a flipped bit was corrected.
    pub(super) corrected: Vec<String>,
    /// The size of the torn write that follows the log's end, or 0 if there is none.
    pub(super) torn_bytes: u64,
}

/// Replays the log from the point in `marker`. `last_file` is the number of its last file.
pub(super) fn replay(
    files: &dyn Files,
    marker: &Marker,
    mark: Mark,
    last_file: u64,
) -> Result<Replayed> {
    let replayed = walk(files, marker, mark, last_file)?;
    let end = replayed.entries.end();
    if end.sequence <= mark.sequence {
        return Ok(replayed);
    }
    // The last records were never seen to be synced. After a failed sync, Linux keeps the pages in
    // its cache and calls them clean, so they count only if they can be read from the disk itself.
    if let Some(file) = unless_damaged(files.open(FileName::Log(end.file)))? {
        file.sync()?;
        file.uncache();
    }
    walk(files, marker, mark, last_file)
}

fn walk(files: &dyn Files, marker: &Marker, mark: Mark, last_file: u64) -> Result<Replayed> {
    let mut reader = LogReader::new(files, marker.salt);
    let mut entries = kept_entries(&mut reader, marker)?;
    let mut unflushed = Unflushed::default();
    let mut corrected = Vec::new();
    let mut synced = mark.sequence;
    loop {
        let end = entries.end();
        if end.sequence == mark.sequence {
            entries.apply_through(mark.applied, &mut unflushed);
        }
        let Some(record) = reader.next(&end)? else { break };
        if record.header.sequence > synced && reader.payloads(&record)?.is_none() {
            synced = synced.max(reader.synced_beyond(&end, last_file)?);
            if record.header.sequence > synced {
                break;
            }
        }
        let after = record.placed.after;
        if record.was_corrected {
            corrected.push(format!("{} at byte {}", FileName::Log(after.file), after.start));
        }
        // A count that has been capped says nothing.
        if record.header.unapplied < u32::MAX {
            let applied = end.state.head.number.saturating_sub(record.header.unapplied.into());
            entries.apply_through(applied, &mut unflushed);
        }
        entries.note(record.placed, content(&record)?, &mut unflushed);
    }

    let end = entries.end();
    let reached = synced.max(reader.synced_beyond(&end, last_file)?);
    let file = FileName::Log(end.file);
    let wiped = if end != marker.replay_from || reader.has_record_before(&end)? {
        None
    } else if unless_damaged(files.open(file))?.is_none() {
        Some("is missing")
    } else {
        Some("has lost its end")
    };
    let has_rolled_back = reached > end.sequence || wiped.is_some();
    let rollback = has_rolled_back.then_some(Rollback { reached, file, wiped });
    let torn_bytes = if has_rolled_back { 0 } else { reader.bytes_beyond(&end)? };
    Ok(Replayed { entries, unflushed, rollback, corrected, torn_bytes })
}

fn content(record: &Record) -> Result<Content<'static>> {
    Ok(match record.statement {
        Some(statement) => Content::Statement(statement),
        None => {
            Content::Entry(Changes::from_head(&record.head, record.header.payload_bytes.into())?)
        }
    })
}

/// The entries before the point from which the log is replayed, as far back as a member of a
/// cluster has kept them and they can be read with no gap.
fn kept_entries(reader: &mut LogReader<'_>, marker: &Marker) -> Result<Entries> {
    let target = marker.replay_from;
    let mut file = marker.first_kept_file;
    while target.state.replicates() && file <= target.file {
        if let Some(first) = reader.first(file)? {
            let mut entries = Entries::after(first.placed.after);
            while entries.end().sequence < target.sequence
                && let Some(record) = reader.next(&entries.end())?
            {
                entries.note_place(&record.placed, record.statement.map(|stated| stated.restarts));
            }
            if entries.end() == target {
                return Ok(entries);
            }
            file = entries.end().file;
        }
        file += 1;
    }
    Ok(Entries::after(target))
}
