//! The one place where private files and directories are made, and where a file is replaced whole.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// The mode of a file that only its owner may read or write.
pub const PRIVATE: u32 = 0o600;
const PRIVATE_DIR: u32 = 0o700;
const GROUP_AND_OTHERS: u32 = 0o077;
/// How the name of every unfinished [`Replacement`] begins.
pub const PARTIAL_PREFIX: &str = ".tidepost-partial-";

/// Options with which a file that has to be created is private.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(PRIVATE);
    options
}

/// Makes a private directory, and any parent that is missing, and syncs their names. One that exists is left as it is.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.exists()).collect();
    DirBuilder::new().recursive(true).mode(PRIVATE_DIR).create(&path)?;
    missing.into_iter().try_for_each(|dir| sync(parent(dir)))
}

/// Takes away all access of the group and of others. A path that is missing is no error.
pub fn make_private(path: &Path) -> io::Result<()> {
    match metadata_if_any(path)? {
        Some(found) if found.mode() & GROUP_AND_OTHERS != 0 => {
            fs::set_permissions(path, Permissions::from_mode(found.mode() & !GROUP_AND_OTHERS))
        }
        _ => Ok(()),
    }
}

/// Syncs a file, or the names in a directory.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Writes a small file whole or not at all, and syncs it. One that exists keeps its mode, and its owner and group as
/// far as this process may give them. A new one gets `mode`.
///
/// A file that may be written but not replaced is written over in place: one that is a mount point, or that lies in a
/// directory which this process may not write. So is one that does not grow, if the disk has no room for a copy.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let old = metadata_if_any(path)?;
    let may_not_replace = |error: &io::Error| match error.kind() {
        ErrorKind::ResourceBusy | ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => true,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            old.as_ref().is_some_and(|old| content.len() as u64 <= old.len())
        }
        _ => false,
    };
    let by_renaming = || {
        let new = Replacement::begin(path)?;
        if let Some(old) = &old {
            // Only root may give a file away, but its owner may choose among its own groups.
            let _ = fchown(new.file(), Some(old.uid()), None);
            let _ = fchown(new.file(), None, Some(old.gid()));
        }
        new.file().set_permissions(old.as_ref().map_or(Permissions::from_mode(mode), Metadata::permissions))?;
        new.file().write_all(content)?;
        new.finish()
    };
    match by_renaming() {
        Err(error) if old.is_some() && may_not_replace(&error) => overwrite(path, content),
        result => result,
    }
}

fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    let old_length = file.metadata()?.len();
    let (head, growth) = content.split_at(content.len().min(old_length as usize));
    // The part that needs new space goes first, so that a full disk leaves the file as it was.
    file.write_all_at(growth, old_length).inspect_err(|_| drop(file.set_len(old_length)))?;
    file.write_all_at(head, 0)?;
    file.set_len(content.len() as u64)?;
    file.sync_all()
}

/// A private file that takes the place of another once it is finished. If it is dropped before that, it is removed.
pub struct Replacement {
    partial: NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    /// If `path` is a symbolic link, the link stays and the file that it names is replaced.
    pub fn begin(path: &Path) -> io::Result<Self> {
        let target = resolve(path)?;
        let name = target.file_name().unwrap_or_default();
        let prefix = format!("{PARTIAL_PREFIX}{:08x}-", crc32fast::hash(name.as_bytes()));
        remove_abandoned(parent(&target), &prefix);
        let partial = tempfile::Builder::new().prefix(&prefix).tempfile_in(parent(&target))?;
        // On a file system with no locks, `remove_abandoned` gets none either.
        let _ = partial.as_file().lock();
        Ok(Self { partial, target })
    }

    pub fn file(&self) -> &File {
        self.partial.as_file()
    }

    /// The path that it will have, with every link resolved.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Syncs it, puts it in its place, and syncs its name.
    pub fn finish(self) -> io::Result<()> {
        let target = self.target.clone();
        self.finish_as(&target)
    }

    /// The same under another name in the target's directory.
    pub fn finish_as(self, path: &Path) -> io::Result<()> {
        self.file().sync_all()?;
        self.partial.persist(path).map_err(|failed| match failed.error.kind() {
            ErrorKind::ResourceBusy => {
                io::Error::new(ErrorKind::ResourceBusy, "it is a mount point, so it cannot be replaced")
            }
            _ => failed.error,
        })?;
        sync(parent(&self.target))
    }
}

/// Removes what processes that were killed have left of their replacements. A live one is locked before it is written to.
fn remove_abandoned(dir: &Path, prefix: &str) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes())
            && entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && OpenOptions::new().write(true).open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// The absolute path without links, also of a file that has yet to be made.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    // The kernel follows the links first, so it refuses a loop, and a link that another user has planted in /tmp.
    if metadata_if_any(path)?.is_some() {
        return fs::canonicalize(path);
    }
    let path = std::path::absolute(path)?;
    match fs::read_link(&path) {
        Ok(named) => resolve(&parent(&path).join(named)),
        Err(_) => Ok(fs::canonicalize(parent(&path))?.join(path.file_name().ok_or(ErrorKind::InvalidFilename)?)),
    }
}

fn metadata_if_any(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn parent(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o777
    }

    #[test]
    fn a_file_that_is_replaced_keeps_its_mode_and_the_link_to_it() {
        let dir = TempDir::new().unwrap();
        let (link, real) = (dir.path().join("link"), dir.path().join("real"));
        symlink("real", &link).unwrap();
        replace(&link, b"first", PRIVATE).unwrap();
        assert_eq!(mode(&real), PRIVATE);
        fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
        replace(&link, b"second", PRIVATE).unwrap();
        assert_eq!((fs::read(&real).unwrap(), mode(&real)), (b"second".into(), 0o640));
        assert!(link.is_symlink());
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    }

    #[test]
    fn a_file_that_is_written_over_may_grow_or_shrink() {
        let file = NamedTempFile::new().unwrap();
        for content in ["some", "some more", "less", ""] {
            overwrite(file.path(), content.as_bytes()).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), content);
        }
    }

    #[test]
    fn what_a_killed_process_left_is_removed_and_what_a_live_one_writes_is_not() {
        let dir = TempDir::new().unwrap();
        let path = dir.path().join("backup");
        let [killed, live] = [(); 2].map(|()| Replacement::begin(&path).unwrap());
        killed.file().write_all(b"killed").unwrap();
        live.file().write_all(b"live").unwrap();
        let (_, left) = killed.partial.keep().unwrap();
        replace(&path, b"next", PRIVATE).unwrap();
        assert!(!left.exists());
        live.finish().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"live");
    }
}
