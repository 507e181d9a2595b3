//! Access to a server's files from outside the server: finding records in its segments (the
//! append-only files of large payloads), copying its directory, and putting a copy back. Tests use
//! these to measure disk use, and to stage damage or a rollback. The caller must stop the server
//! before it copies or replaces the directory.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::Server;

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

    /// The paths of the segment files, oldest first.
    pub fn segments(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = fs::read_dir(self.dir.join("data/segments"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        paths.sort();
        paths
    }

    pub fn segment_bytes(&self) -> u64 {
        self.segments()
            .iter()
            .filter_map(|path| fs::metadata(path).ok())
            .map(|file| file.len())
            .sum()
    }

    /// The oldest segment that holds this text, and the text's byte offset in it.
    pub fn find_in_segments(&self, text: &str) -> Option<(PathBuf, usize)> {
        let place = |path: &Path| {
            fs::read(path).ok()?.windows(text.len()).position(|part| part == text.as_bytes())
        };
        self.segments().into_iter().find_map(|path| place(&path).map(|at| (path, at)))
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
