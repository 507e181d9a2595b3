//! Making a data directory, and knowing one of a newer release before anything in it is touched.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::transactions::Transactions;
use super::{JournalFiles, Opening, database, missing, segments, sync};
use crate::base::error::{Result, StoreError};
use crate::base::format::FORMAT;
use crate::base::loss::Loss;
use crate::base::{filesystem, format};

pub(super) const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "tidepost data ";

/// Makes the directory unless it has been made, with `loss` on record.
///
/// The format file is written last, and marks the directory as made. Until then a crash leaves only
/// a marker and files that hold nothing, so the next start begins again. (A fjall database whose
/// creation was cut short never opens.)
pub(super) fn ensure_made(path: &Path, loss: Option<Loss>) -> Result<()> {
    let failed = |error| StoreError::io(format_args!("create {}", path.display()), error);
    let (format, marker) = (path.join(FORMAT_FILE), path.join("format.new"));
    if format.exists() {
        return Ok(());
    }
    // Another opening must not take this one's marker for a crash's, and remove what this one has made.
    let lock =
        filesystem::create_private_dir(path).and_then(|()| File::open(path)).map_err(failed)?;
    if lock.lock().and_then(|()| format.try_exists()).map_err(failed)? {
        return Ok(());
    }
    let parts = [path.join(database::DIRECTORY), path.join(segments::DIRECTORY)];
    if parts.iter().any(|part| part.exists()) && !marker.exists() {
        return Err(missing(&format));
    }
    fs::write(&marker, format!("{FORMAT_PREFIX}{FORMAT}\n"))
        .and_then(|()| sync(path))
        .map_err(failed)?;
    for part in parts.iter().filter(|part| part.exists()) {
        fs::remove_dir_all(part).map_err(failed)?;
    }
    fs::create_dir(path.join(segments::DIRECTORY)).map_err(failed)?;
    Transactions::create(path)?;
    if let Some(loss) = loss {
        Transactions::open(path, Opening::default())?.commit(&loss.as_rows())?;
    }
    // fjall does not sync all the directories that it makes.
    sync_tree(path).map_err(failed)?;
    fs::rename(&marker, format).map_err(failed)?;
    sync(path).and_then(|()| sync(&path.join(".."))).map_err(failed)
}

/// Refuses a newer format, and tells whether the directory has an older one. A later format may say more after its number.
pub(super) fn check_format(path: &Path) -> Result<bool> {
    let file = path.join(FORMAT_FILE);
    let text = fs::read(&file)
        .map_err(|error| StoreError::io(format_args!("read {}", file.display()), error))?;
    let text = String::from_utf8_lossy(&text);
    let found = text
        .strip_prefix(FORMAT_PREFIX)
        .and_then(|rest| rest.split_whitespace().next()?.parse().ok());
    format::check(found, file.display())?;
    JournalFiles::refuse_newer(path)?;
    Ok(found != Some(FORMAT))
}

/// Gives the directory this release's format, so that older releases refuse it. A crash leaves the old number or the new.
pub(super) fn raise_format(path: &Path) -> Result<()> {
    let file = path.join(FORMAT_FILE);
    let raised = filesystem::replace(
        &file,
        format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes(),
        filesystem::PRIVATE,
    );
    raised.map_err(|error| StoreError::io(format_args!("write {}", file.display()), error))
}

fn sync_tree(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        // A file system mounted here has a directory that only root may open.
        if entry.file_name() != "lost+found" {
            if entry.file_type()?.is_dir() {
                sync_tree(&entry.path())?
            } else {
                sync(&entry.path())?
            }
        }
    }
    sync(directory)
}
