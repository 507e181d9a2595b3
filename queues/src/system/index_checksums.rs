//! Checksums over the index's files, which are checked before fjall opens them.
//!
//! fjall checks the blocks of its tables, but trusts the small files that list those tables, and
//! the end of each table. A flipped bit there could hide rows or bring old ones back. So after each
//! change, every file's length is recorded with a hash of its last bytes. The files are taken as
//! plain bytes, and nothing here depends on what fjall puts in them.
//!
//! A recorded file may have gone and others may have come, as they do during a compaction. A crash
//! between a change and its record looks like damage, and only costs a rebuild of the index.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tidepost_wire::{decode, encode};
use xxhash_rust::xxh3::xxh3_64;

use super::files::{failed, missing};
use crate::base::error::{Result, StoreError};
use crate::base::filesystem;

/// The name of the record, beside the directory whose files it lists.
const FILE: &str = "checksums";
/// The name of the empty file that exists from the start of a change until its record.
const CHANGING: &str = "changing";
/// A file of up to this size is hashed whole, each time.
const WHOLE_BYTES: u64 = 256 << 10;
/// The bytes at the end of a larger file that are hashed. Such a file never changes.
const END_BYTES: u64 = 4096;

/// Each file's length and hash, by its path within the directory.
type Record = BTreeMap<PathBuf, (u64, u64)>;

/// The record of the files in one directory.
pub(super) struct Checksums {
    directory: PathBuf,
    path: PathBuf,
    last: Record,
    /// The disk space that the files took when they were last looked at.
    allocated: u64,
}

fn hash(path: &Path) -> io::Result<(u64, u64)> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let mut bytes = vec![0; if length <= WHOLE_BYTES { length } else { END_BYTES } as usize];
    let at = length - bytes.len() as u64;
    file.read_exact_at(&mut bytes, at)?;
    Ok((length, xxh3_64(&bytes)))
}

/// The result, or `None` if its file has gone.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Checksums {
    pub(super) fn of(directory: &Path) -> Self {
        let path = directory.with_file_name(FILE);
        Self { directory: directory.to_owned(), path, last: Record::new(), allocated: 0 }
    }

    pub(super) fn allocated_bytes(&self) -> u64 {
        self.allocated
    }

    /// Fails as damaged unless every recorded file that still exists is as it was.
    pub(super) fn check(&mut self) -> Result<()> {
        let damaged = |path: &Path| StoreError::damaged(path.display());
        let bytes = unless_gone(fs::read(&self.path)).map_err(failed("read", &self.path))?;
        let bytes = bytes.ok_or_else(|| missing(&self.path))?;
        // The file is overwritten in place, so older bytes may follow the record.
        let (stated, body): (u64, &[u8]) =
            postcard::take_from_bytes(&bytes).map_err(|_| damaged(&self.path))?.0;
        if stated != xxh3_64(body) {
            return Err(damaged(&self.path));
        }
        self.last = decode(body).map_err(|_| damaged(&self.path))?;
        for (name, recorded) in &self.last {
            let path = self.directory.join(name);
            match unless_gone(hash(&path)) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(failed("read", &path)(error));
                }
                Ok(None) => {}
                Ok(Some(found)) if found == *recorded => {}
                _ => return Err(damaged(&path)),
            }
        }
        self.allocated = self.last.values().map(|(length, _)| length).sum();
        Ok(())
    }

    /// Notes whether a change is under way. The note only keeps a crash from being reported as
    /// damage, so it is not synced, and a failure is no error.
    pub(super) fn note_changing(&self, is_changing: bool) {
        let note = self.path.with_file_name(CHANGING);
        let _ = if is_changing {
            filesystem::private_file().write(true).create(true).open(note).map(drop)
        } else {
            fs::remove_file(note)
        };
    }

    pub(super) fn is_noted_as_changing(&self) -> bool {
        self.path.with_file_name(CHANGING).exists()
    }

    /// Records the files as they are now, and syncs the record.
    pub(super) fn record(&mut self) -> Result<()> {
        let mut record = Record::new();
        self.allocated = 0;
        self.walk(Path::new(""), &mut record).map_err(failed("read", &self.directory))?;
        let body = encode(&record);
        let write = || {
            let file = filesystem::private_file().write(true).create(true).open(&self.path)?;
            file.write_all_at(&encode(&(xxh3_64(&body), &body[..])), 0)?;
            file.sync_data()
        };
        write().map_err(failed("write", &self.path))?;
        self.last = record;
        self.note_changing(false);
        Ok(())
    }

    /// Removes the files that have come since the last record, which a failed change has left. If
    /// one was needed after all, the index is found damaged, and is rebuilt.
    pub(super) fn remove_unrecorded(&mut self) {
        let mut found = Record::new();
        self.allocated = 0;
        if self.walk(Path::new(""), &mut found).is_ok() {
            for name in found.keys().filter(|name| !self.last.contains_key(*name)) {
                let _ = fs::remove_file(self.directory.join(name));
            }
        }
    }

    fn walk(&mut self, within: &Path, record: &mut Record) -> io::Result<()> {
        for entry in fs::read_dir(self.directory.join(within))? {
            let entry = entry?;
            let name = within.join(entry.file_name());
            let Some(metadata) = unless_gone(entry.metadata())? else { continue };
            self.allocated += metadata.blocks() * 512;
            let known = self.last.get(&name).filter(|(length, _)| *length == metadata.len());
            if metadata.is_dir() {
                self.walk(&name, record)?;
            } else if let Some(known) = known.filter(|_| metadata.len() > WHOLE_BYTES) {
                record.insert(name, *known);
            } else if name.to_str().is_some() {
                record.extend(unless_gone(hash(&entry.path()))?.map(|hashed| (name, hashed)));
            }
        }
        Ok(())
    }
}
