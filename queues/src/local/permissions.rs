//! Keeps other users out of a data directory, and tells a file that this user may not open from a
//! damaged one.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use crate::base::error::StoreError;
use crate::base::filesystem;

/// The names in a data directory that an opening does not use, and need not be able to open.
const UNUSED: [&str; 2] = ["lost+found", "damaged"];

/// Makes the directory and each of its parts private. The directory may be a volume that belongs to
/// root, whose mode must stay, and some file systems have no modes at all. So a failure is not an
/// error here, and `serve` warns of what is left open.
pub(super) fn make_private(data: &Path) {
    let _ = filesystem::make_private(data);
    for entry in fs::read_dir(data).into_iter().flatten().flatten() {
        let _ = filesystem::make_private(&entry.path());
    }
}

/// The cause of an opening's failure. fjall reports some files that it may not open as damaged or
/// as missing.
pub(super) fn explain(data: &Path, error: StoreError) -> StoreError {
    if !matches!(error, StoreError::Io { .. } | StoreError::Damaged(_)) {
        return error;
    }
    first_denied(data.to_owned()).map_or(error, StoreError::Denied)
}

/// The first path at or below `path` that this user may not read and write.
fn first_denied(path: PathBuf) -> Option<PathBuf> {
    if is_denied(&path) {
        return Some(path);
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let is_used = |entry: &fs::DirEntry| {
        !entry.path().is_symlink() && !UNUSED.iter().any(|name| entry.file_name() == *name)
    };
    entries.filter(is_used).find_map(|entry| first_denied(entry.path()))
}

fn is_denied(path: &Path) -> bool {
    let search = if path.is_dir() { Access::EXEC_OK } else { Access::empty() };
    accessat(CWD, path, Access::READ_OK | Access::WRITE_OK | search, AtFlags::EACCESS)
        == Err(Errno::ACCESS)
}
