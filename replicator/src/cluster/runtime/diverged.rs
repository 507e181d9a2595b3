//! Keeps aside the store of a member that has *diverged*: it holds acknowledged writes that its
//! cluster lacks, and is about to be replaced by a snapshot of the coordinator's (the leader's).
//!
//! The store becomes `diverged-TIME.backup`, and the end of each of its streams is noted in
//! `diverged-TIME.ends`. Once the snapshot is in, the streams whose history does not pass through
//! those ends are named in `diverged-TIME.streams`. The store's thread calls both steps, and after
//! a crash either is done again.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use data_encoding::HEXLOWER;
use tidepost_queues::filesystem::Replacement;
use tidepost_queues::{Backup, LocalDisk, Result, Rows, ServerFiles, StoreError};
use tidepost_wire::{Mark, StreamRef, decode, encode};

/// The number of streams that are read at a time.
const PAGE: usize = 256;

/// Writes the backup and the ends, and returns the backup's path. If this fails, nothing may be
/// erased.
pub(super) fn keep_aside(disk: Arc<LocalDisk>, data: &Path) -> Result<Option<PathBuf>> {
    let Some(files) = ServerFiles::shared_in(&*disk)? else { return Ok(None) };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let path = data.join(format!("diverged-{}.backup", now.as_millis()));
    let backup = Backup::start(disk.clone(), &files)?;
    write_whole(&path, |file| backup.into_iter().try_for_each(|piece| file.write_all(&piece)))?;
    write_whole(&path.with_extension("ends"), |file| write_ends(&Rows::new(disk), file))?;
    Ok(Some(path))
}

fn write_ends(rows: &Rows, file: &mut dyn Write) -> io::Result<()> {
    let mut after = None;
    loop {
        let page = rows.streams_after(after.as_ref(), PAGE).map_err(io::Error::other)?;
        let Some(last) = page.last() else { return Ok(()) };
        after = Some(last.stream.clone());
        for row in page {
            writeln!(file, "{}", HEXLOWER.encode(&encode(&(row.stream, row.state.mark))))?;
        }
    }
}

/// Turns each file of ends into the list of streams that the store, which must hold a whole
/// snapshot, is not known to continue.
pub(super) fn name_lost_streams(disk: Arc<LocalDisk>, data: &Path) -> Result<()> {
    let rows = Rows::new(disk);
    let listed = fs::read_dir(data).map_err(|error| StoreError::io("list the data", error))?;
    for entry in listed.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("diverged-") && name.ends_with(".ends") {
            let ends = entry.path();
            write_whole(&ends.with_extension("streams"), |file| write_lost(&rows, &ends, file))?;
            // A file that stays is only compared again after the next snapshot.
            let _ = fs::remove_file(ends);
        }
    }
    Ok(())
}

fn write_lost(rows: &Rows, ends: &Path, file: &mut dyn Write) -> io::Result<()> {
    for line in BufReader::new(File::open(ends)?).split(b'\n') {
        let bytes = HEXLOWER.decode(&line?).unwrap_or_default();
        let Ok((stream, end)) = decode::<(StreamRef, Mark)>(&bytes) else { continue };
        if rows.passes_through(&stream, &end).map_err(io::Error::other)? != Some(true) {
            writeln!(file, "{stream}")?;
        }
    }
    Ok(())
}

/// Writes a file whole or not at all.
fn write_whole(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        // Every try uses one temporary name, so that it removes what a crash left of the last.
        let replacement = Replacement::begin(&path.with_file_name("diverged.backup"))?;
        let mut file = BufWriter::new(replacement.file());
        write(&mut file)?;
        file.flush()?;
        drop(file);
        replacement.finish_as(path)
    };
    attempt().map_err(|error| {
        StoreError::io(
            format_args!("keep this member's diverged data as {}", path.display()),
            error,
        )
    })
}
