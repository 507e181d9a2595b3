//! Creates private files and directories, and replaces files atomically.
//!
//! The data directory and the program's commands use these functions for keys, tokens,
//! configuration and backups. A private file is created with its final mode, so it is never
//! readable by others. A replacement is written under a temporary name, synced and renamed, so a
//! crash leaves the old file or the new one. [`replace`] lists the cases in which it has to write
//! in place instead.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{
    DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown,
};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// The mode of a file that only its owner may read or write.
pub const PRIVATE: u32 = 0o600;
/// The mode of a directory that only its owner may use.
const PRIVATE_DIR: u32 = 0o700;
/// The bits of a mode that give access to anyone but the owner.
const GROUP_AND_OTHERS: u32 = 0o077;
/// The start of the file name of every unfinished [`Replacement`].
pub const PARTIAL_PREFIX: &str = ".tidepost-partial-";

/// Options with which a file that has to be created is private.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(PRIVATE);
    options
}

/// Creates a private directory and any missing parents, and syncs their directory entries. A
/// directory that exists is left as it is.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.exists()).collect();
    DirBuilder::new().recursive(true).mode(PRIVATE_DIR).create(&path)?;
    for dir in missing {
        sync(parent(dir))?;
    }
    Ok(())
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

/// Writes a small file whole or not at all, and syncs it. An existing file keeps its mode, and its
/// owner and group as far as this process may set them. A new file gets `mode`.
///
/// The file is overwritten in place, which is not atomic, if it may be written but not replaced: it
/// is a mount point, or lies in a directory that this process may not write. The same is done if
/// the disk has no room for a copy and the file does not grow.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let old = metadata_if_any(path)?;
    let may_not_replace = |error: &io::Error| match error.kind() {
        ErrorKind::ResourceBusy | ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            true
        }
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
        new.file().set_permissions(
            old.as_ref().map_or(Permissions::from_mode(mode), Metadata::permissions),
        )?;
        new.file().write_all(content)?;
        new.finish()
    };
    match by_renaming() {
        Err(error) if old.is_some() && may_not_replace(&error) => overwrite(path, content),
        result => result,
    }
}

/// Writes `content` over an existing file in place, and syncs it.
fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    let old_length = file.metadata()?.len();
    let (head, growth) = content.split_at(content.len().min(old_length as usize));
    // The part that needs new space goes first, so that a full disk leaves the file as it was.
    if let Err(error) = file.write_all_at(growth, old_length) {
        let _ = file.set_len(old_length);
        return Err(error);
    }
    file.write_all_at(head, 0)?;
    file.set_len(content.len() as u64)?;
    file.sync_all()
}

/// A private temporary file that takes the place of another once it is finished. Dropping it before
/// that removes it.
pub struct Replacement {
    /// The temporary file, in the target's directory. It is locked while this process lives.
    partial: NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    /// Starts to replace `path`. If that is a symbolic link, the link stays and the file that it
    /// names is replaced.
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

    /// The temporary file, to which the caller writes the new content.
    pub fn file(&self) -> &File {
        self.partial.as_file()
    }

    /// The path that the file will have, with every link resolved.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Syncs the file, renames it over the target, and syncs the directory.
    pub fn finish(self) -> io::Result<()> {
        let target = self.target.clone();
        self.finish_as(&target)
    }

    /// Finishes as [`Self::finish`] does, but renames the file to `path`, which must be in the
    /// target's directory.
    pub fn finish_as(self, path: &Path) -> io::Result<()> {
        self.file().sync_all()?;
        self.partial.persist(path).map_err(|failed| match failed.error.kind() {
            ErrorKind::ResourceBusy => io::Error::new(
                ErrorKind::ResourceBusy,
                "it is a mount point, so it cannot be replaced",
            ),
            _ => failed.error,
        })?;
        sync(parent(&self.target))
    }
}

/// Removes the temporary files that killed processes have left. A live process locks its file
/// before it writes, so a file that has content and no lock is abandoned.
fn remove_abandoned(dir: &Path, prefix: &str) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes())
            && entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && OpenOptions::new()
                .write(true)
                .open(entry.path())
                .is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// The absolute path without links, also of a file that has yet to be made.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    // The kernel follows the links first, so it refuses a loop, and a link that another user has
    // planted in /tmp.
    if metadata_if_any(path)?.is_some() {
        return fs::canonicalize(path);
    }
    let path = std::path::absolute(path)?;
    match fs::read_link(&path) {
        Ok(named) => resolve(&parent(&path).join(named)),
        Err(_) => Ok(fs::canonicalize(parent(&path))?
            .join(path.file_name().ok_or(ErrorKind::InvalidFilename)?)),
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
        let link = dir.path().join("link");
        let real = dir.path().join("real");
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
