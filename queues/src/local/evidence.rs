//! `damaged/N/`: files as they were before a start went on without part of them. Only the operator removes them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::sync;
use crate::base::error::{Result, StoreError};
use crate::base::filesystem;

const DIRECTORY: &str = "damaged";

pub(super) struct Evidence(PathBuf);

/// Each directory with its number, oldest first.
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
    pub(super) fn list(data: &Path) -> Result<Vec<PathBuf>> {
        Ok(numbered(data)?.into_iter().map(|(_, path)| path).collect())
    }

    /// A new directory with synced copies of these files, or none at all.
    pub(super) fn of(data: &Path, files: &[PathBuf]) -> Result<Self> {
        let (parent, last) =
            (data.join(DIRECTORY), numbered(data)?.pop().map_or(0, |(number, _)| number));
        let evidence = Self(parent.join(last.saturating_add(1).to_string()));
        let made = filesystem::create_private_dir(&evidence.0);
        let made = made.map_err(|error| {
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

    pub(super) fn newest(data: &Path) -> Result<Self> {
        numbered(data)?.pop().map_or_else(|| Self::of(data, &[]), |(_, path)| Ok(Self(path)))
    }

    pub(super) fn copy_of(&self, file: &Path) -> PathBuf {
        self.0.join(file.file_name().unwrap_or_default())
    }

    /// Copies a file, unless it is missing or was copied before. A crash leaves the copy whole or not at all.
    pub(super) fn keep(&self, file: &Path) -> Result<()> {
        let (copy, partial) = (self.copy_of(file), self.0.join("partial"));
        if copy.exists() || !file.exists() {
            return Ok(());
        }
        let copied = fs::copy(file, &partial)
            .and_then(|_| sync(&partial))
            .and_then(|()| fs::rename(&partial, &copy));
        copied.and_then(|()| sync(&self.0)).map_err(|error| {
            let _ = fs::remove_file(&partial);
            StoreError::io(format_args!("copy {} to {}", file.display(), self.0.display()), error)
        })
    }

    /// For copies of files that were put back, or that lacked nothing. If this fails, only space is lost.
    pub(super) fn discard(self) {
        let _ = fs::remove_dir_all(&self.0);
        let _ = self.0.parent().map(fs::remove_dir);
    }
}
