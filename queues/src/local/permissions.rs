//! Keeps other users out of a data directory, and tells a file that this user may not open from a damaged one.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use super::{database, directory, front, high_water, journal_files, segments};
use crate::base::error::StoreError;
use crate::base::filesystem;

/// What an opening reads and writes.
const PARTS: [&str; 6] = [
    directory::FORMAT_FILE,
    front::FILE,
    high_water::FILE,
    database::DIRECTORY,
    segments::DIRECTORY,
    journal_files::DIRECTORY,
];

/// The parts are made private too, because the directory may be a volume that belongs to root, whose mode must stay.
/// Some file systems have no modes at all, so a failure is not an error here, and `serve` warns of what is left open.
pub(super) fn make_private(data: &Path) {
    let _ = filesystem::make_private(data);
    for entry in fs::read_dir(data).into_iter().flatten().flatten() {
        let _ = filesystem::make_private(&entry.path());
    }
}

/// The cause of an opening's failure. fjall reports some files that it may not open as damaged or as missing.
pub(super) fn explain(data: &Path, error: StoreError) -> StoreError {
    if !matches!(error, StoreError::Io { .. } | StoreError::Damaged(_)) {
        return error;
    }
    let denied = match is_denied(data) {
        true => Some(data.to_owned()),
        false => PARTS.iter().find_map(|part| first_denied(data.join(part))),
    };
    denied.map_or(error, StoreError::Denied)
}

fn first_denied(path: PathBuf) -> Option<PathBuf> {
    if is_denied(&path) {
        return Some(path);
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter(|entry| !entry.path().is_symlink()).find_map(|entry| first_denied(entry.path()))
}

fn is_denied(path: &Path) -> bool {
    let search = if path.is_dir() { Access::EXEC_OK } else { Access::empty() };
    accessat(CWD, path, Access::READ_OK | Access::WRITE_OK | search, AtFlags::EACCESS)
        == Err(Errno::ACCESS)
}
