//! The file `high-water` of format 1: the number of transactions in eight big-endian bytes, and
//! their CRC-32. It may lag behind the logs but never leads them.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::base::error::Result;
use crate::base::files::FileName;
use crate::system::files::failed;

/// The most bytes of the file that are read.
const MOST_BYTES: u64 = 64;

/// The open file.
pub(super) struct HighWater {
    file: File,
    path: PathBuf,
    /// What the file held when it was opened.
    found: Vec<u8>,
}

fn encode(count: u64) -> Vec<u8> {
    let count = count.to_be_bytes();
    [&count[..], &crc32fast::hash(&count).to_be_bytes()].concat()
}

impl HighWater {
    pub(super) fn open(data: &Path) -> Result<Self> {
        let path = data.join(FileName::HighWater.to_string());
        let file = OpenOptions::new().read(true).write(true).open(&path);
        let file = file.map_err(failed("open", &path))?;
        // A file that cannot be read says nothing.
        let mut found = Vec::new();
        let _ = (&file).take(MOST_BYTES).read_to_end(&mut found);
        Ok(Self { file, path, found })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// The number of transactions that there were at least, or 0 if the file is torn.
    pub(super) fn reached(&self) -> u64 {
        let count = self.found.first_chunk().map_or(0, |count| u64::from_be_bytes(*count));
        if self.found.starts_with(&encode(count)) { count } else { 0 }
    }

    /// Makes sure that the next start knows of `count`, though the log that told of it is cut.
    pub(super) fn raise(&self, count: u64) -> Result<()> {
        self.write(&encode(count.max(self.reached())))
    }

    /// Undoes [`HighWater::raise`].
    pub(super) fn put_back(&self) -> Result<()> {
        self.file.set_len(self.found.len() as u64).map_err(failed("write", &self.path))?;
        self.write(&self.found)
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        let written = self.file.write_all_at(bytes, 0).and_then(|()| self.file.sync_all());
        written.map_err(failed("write", &self.path))
    }
}
