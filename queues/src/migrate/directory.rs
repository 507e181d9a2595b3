//! Converts a data directory of format 1 in place.
//!
//! The new log, checkpoint and index are written beside the old files, which stay whole until the
//! caller has raised the format. So a crash before that loses nothing, and the next opening begins
//! again. A cluster member's journal is folded into its rows, and the member keeps its disk id and
//! its promise.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use tidepost_wire::DiskId;

use super::backup::SegmentWriter;
use super::convert::{Converter, space_for};
use super::format1::{self, OldDirectory, Permit};
use crate::base::error::{Result, StoreError};
use crate::base::files::FileName;
use crate::storage::{Journal, Parts, Storage};
use crate::system::files::{LocalFiles, disk_space, failed};

/// What a conversion writes, and removes again if it fails or finds it left by a crash.
const NEW_PARTS: [&str; 4] = ["log", "checkpoint", "index", SCRATCH_HIGH_WATER];
/// The new high-water mark during a conversion. The old file must go on speaking of the old logs.
const SCRATCH_HIGH_WATER: &str = "high-water.new";
/// The space that a conversion needs besides that for the rows.
const SPARE_BYTES: u64 = 2 << 20;

/// Writes the new files of the locked directory `data`, on the `parts` that are made from them.
/// `permit` decides whether to go on if the old logs lack acknowledged transactions. `progress` is
/// called with the bytes that are left.
pub(crate) fn convert_directory(
    data: &Path,
    permit: Permit<'_>,
    parts: impl FnOnce(LocalFiles) -> Result<Parts>,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    // The old files are looked at first. Without them, the new ones may be the only copy.
    let old = OldDirectory::open(data, permit)?;
    let converted = remove(data, &NEW_PARTS).and_then(|()| convert(data, &old, parts, progress));
    if converted.is_err() {
        let _ = remove(data, &NEW_PARTS);
        old.put_back()?;
    }
    converted
}

fn convert(
    data: &Path,
    old: &OldDirectory,
    parts: impl FnOnce(LocalFiles) -> Result<Parts>,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let mut left = 0;
    for row in old.rows() {
        let (key, value) = row?;
        left += space_for(&key, &value);
    }
    let unapplied = || old.member.iter().flat_map(|member| &member.appends);
    let needed =
        left + unapplied().map(|piece| piece.bytes.len() as u64).sum::<u64>() + SPARE_BYTES;
    let free = disk_space(data)?.free;
    if free < needed {
        return Err(StoreError::NoRoomToMigrate { data: data.to_owned(), needed, free });
    }
    progress(left);

    // These bytes lie beyond all that the old rows refer to, so format 1 would cut them off again.
    let mut segments = SegmentWriter::new(data);
    for piece in unapplied() {
        segments.write(piece)?;
    }
    segments.sync()?;

    let files =
        LocalFiles::new(data, Vec::new())?.with_high_water_at(data.join(SCRATCH_HIGH_WATER));
    let parts = parts(files)?;
    let random = parts.random;
    let storage = Arc::new(Storage::create(parts)?);
    let mut converter = Converter::new(&storage);
    for row in old.rows() {
        let (key, value) = row?;
        left = left.saturating_sub(space_for(&key, &value));
        converter.add_row(key, value)?;
        progress(left);
    }
    converter.finish()?;
    if let Some(member) = &old.member {
        let disk = member.disk.unwrap_or(DiskId(random));
        Journal::open(storage.clone(), disk, member.head)?.promise(member.promised)?;
    }
    if let Some(evidence) = old.evidence_of_loss() {
        // The rows that referred to some of these bytes are lost, and this may be their only copy.
        for number in storage.segments_with_unused_ends() {
            evidence.keep(&data.join(FileName::Segment(number).to_string()))?;
        }
    }
    storage.flush()
}

/// Removes the files of format 1 from a directory that has been converted, and has since opened.
pub(crate) fn remove_old_files(data: &Path) -> Result<()> {
    if data.join(format1::ROWS).exists() {
        format1::empty_member_journal(data)?;
        // The rows go last, since they are what shows that anything is left.
        remove(data, &[SCRATCH_HIGH_WATER, format1::FRONT, format1::ROWS])?;
    }
    Ok(())
}

/// Removes those of these files and directories that exist.
fn remove(data: &Path, names: &[&str]) -> Result<()> {
    for path in names.iter().map(|name| data.join(name)) {
        let removed =
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        match removed {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(failed("remove", &path)(error));
            }
            _ => {}
        }
    }
    Ok(())
}
