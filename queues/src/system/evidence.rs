//! `damaged/N/`: copies of files as they were before a start went on without a part of them. Only
//! the operator removes them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::base::error::{Result, StoreError};
use crate::base::filesystem::{create_private_dir, sync};

const DIRECTORY: &str = "damaged";

/// One directory of copies.
pub(crate) struct Evidence(PathBuf);

/// Each directory of copies with its number, oldest first.
fn numbered(data: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let parent = data.join(DIRECTORY);
    let entries = match fs::read_dir(&parent).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries
            .map_err(|error| StoreError::io(format_args!("list {}", parent.display()), error))?,
    };
    let mut all: Vec<_> = entries
        .iter()
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect();
    all.sort();
    Ok(all)
}

impl Evidence {
    /// The directories of copies within `data`, oldest first.
    pub(crate) fn list(data: &Path) -> Result<Vec<PathBuf>> {
        Ok(numbered(data)?.into_iter().map(|(_, path)| path).collect())
    }

    /// Makes a new directory with synced copies of those `files` that exist. After a failure there
    /// is none.
    pub(crate) fn of(data: &Path, files: &[PathBuf]) -> Result<Self> {
        let last = numbered(data)?.pop().map_or(0, |(number, _)| number);
        let evidence = Self(data.join(DIRECTORY).join(last.saturating_add(1).to_string()));
        let made = create_private_dir(&evidence.0).map_err(|error| {
            StoreError::io(format_args!("create {}", evidence.0.display()), error)
        });
        match made.and_then(|()| files.iter().try_for_each(|file| evidence.keep(file))) {
            Ok(()) => Ok(evidence),
            Err(error) => {
                evidence.discard();
                Err(error)
            }
        }
    }

    /// The path of the copy of `file`.
    pub(crate) fn copy_of(&self, file: &Path) -> PathBuf {
        self.0.join(file.file_name().unwrap_or_default())
    }

    /// Copies a file, unless it is missing. A crash leaves the copy whole or not at all.
    pub(crate) fn keep(&self, file: &Path) -> Result<()> {
        if !file.exists() {
            return Ok(());
        }
        let partial = self.0.join("partial");
        let copied = fs::copy(file, &partial)
            .and_then(|_| sync(&partial))
            .and_then(|()| fs::rename(&partial, self.copy_of(file)));
        copied.and_then(|()| sync(&self.0)).map_err(|error| {
            let _ = fs::remove_file(&partial);
            StoreError::io(format_args!("copy {} to {}", file.display(), self.0.display()), error)
        })
    }

    /// Removes the copies, because the files were put back or lacked nothing. If this fails, only
    /// space is lost.
    pub(crate) fn discard(self) {
        let _ = fs::remove_dir_all(&self.0);
        let _ = self.0.parent().map(fs::remove_dir);
    }
}
