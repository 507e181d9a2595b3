//! Access to a server's files from outside the server: finding records in them, measuring them,
//! copying its directory, and putting a copy back. Tests use these to stage damage or a rollback.
//! The caller must stop the server before it copies or replaces the directory.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::Server;

/// The bytes with which every block that zstd has compressed begins.
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// The paths of all files within a directory, at any depth, in order.
fn files_within(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = entries
        .flat_map(|path| if path.is_dir() { files_within(&path) } else { vec![path] })
        .collect();
    paths.sort();
    paths
}

/// Where these bytes of a file hold the text: the text itself, or else a compressed block of it.
fn place_of(text: &[u8], bytes: &[u8]) -> Option<Range<usize>> {
    let find = |within: &[u8]| within.windows(text.len()).position(|part| part == text);
    let block_at = |at: usize| {
        let block = at..at + zstd::zstd_safe::find_frame_compressed_size(&bytes[at..]).ok()?;
        find(&zstd::decode_all(&bytes[block.clone()]).ok()?).map(|_| block)
    };
    let starts = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(&ZSTD_MAGIC));
    find(bytes).map(|at| at..at + text.len()).or_else(|| starts.filter_map(block_at).next())
}

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            copy_tree(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

impl Server {
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Runs the server's commands, and its next start, with another build.
    pub fn set_program(&mut self, program: &Path) {
        self.program = program.into();
    }

    /// The paths of the files within this part of the data directory, such as `log`, in order.
    pub fn files(&self, part: &str) -> Vec<PathBuf> {
        files_within(&self.dir.join("data").join(part))
    }

    /// The log file that was last written. A later one may be ready, with only zeros.
    pub fn last_log(&self) -> PathBuf {
        let is_written =
            |path: &PathBuf| fs::read(path).is_ok_and(|log| log.iter().any(|byte| *byte != 0));
        self.files("log").into_iter().rfind(is_written).expect("a log has a file")
    }

    /// The disk space that this part of the data directory takes, as `du` counts it.
    pub fn disk_use(&self, part: &str) -> u64 {
        let files = self.files(part).into_iter().filter_map(|path| fs::metadata(path).ok());
        files.map(|file| file.blocks() * 512).sum()
    }

    /// Every file of the data directory that holds this text, even compressed, with the place.
    pub fn find_in_files(&self, text: &str) -> Vec<(PathBuf, Range<usize>)> {
        let place = |path: &Path| place_of(text.as_bytes(), &fs::read(path).ok()?);
        self.files("").into_iter().filter_map(|path| place(&path).map(|at| (path, at))).collect()
    }

    /// Flips a bit in each stored copy of this text, and returns the last file that it has changed.
    pub fn flip_a_bit_in(&self, text: &str) -> PathBuf {
        let mut places = self.find_in_files(text);
        for (path, place) in &places {
            let file = fs::File::options().read(true).write(true).open(path).unwrap();
            let middle = place.start.midpoint(place.end) as u64;
            let mut byte = [0];
            file.read_exact_at(&mut byte, middle).unwrap();
            file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
        }
        places.pop().expect("some file holds the text").0
    }

    /// A copy of a stopped server's directory, as a snapshot of its machine would hold it.
    pub fn snapshot(&self) -> TempDir {
        let snapshot = TempDir::new().unwrap();
        copy_tree(&self.dir, snapshot.path());
        snapshot
    }

    /// Keeps the server's directory and log after it is dropped, and returns where they are.
    pub fn keep_files(&mut self) -> &Path {
        self.scratch.disable_cleanup(true);
        self.scratch.path()
    }

    /// Replaces a stopped server's directory with a snapshot. Nothing tells the server of it.
    pub fn roll_back(&self, snapshot: &TempDir) {
        fs::remove_dir_all(&self.dir).unwrap();
        copy_tree(snapshot.path(), &self.dir);
    }
}
