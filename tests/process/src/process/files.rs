//! What tests do to a server's files: measure, copy, put back and damage them.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::Server;

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

impl Server {
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Runs its commands, and its next start, with another program.
    pub fn set_program(&mut self, program: &Path) {
        self.program = program.into();
    }

    /// Oldest first.
    pub fn segments(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> =
            fs::read_dir(self.dir.join("data/segments")).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths
    }

    pub fn segment_bytes(&self) -> u64 {
        self.segments().iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum()
    }

    /// The oldest segment that holds this text, and where.
    pub fn find_in_segments(&self, text: &str) -> Option<(PathBuf, usize)> {
        let place = |path: &Path| fs::read(path).ok()?.windows(text.len()).position(|part| part == text.as_bytes());
        self.segments().into_iter().find_map(|path| place(&path).map(|at| (path, at)))
    }

    /// A copy of a stopped server's directory, as a snapshot of its machine would hold it.
    pub fn snapshot(&self) -> TempDir {
        let snapshot = TempDir::new().unwrap();
        copy_tree(&self.dir, snapshot.path());
        snapshot
    }

    /// Leaves its directory and its log behind when it is dropped, and tells where.
    pub fn keep_files(&mut self) -> &Path {
        self.scratch.disable_cleanup(true);
        self.scratch.path()
    }

    pub fn roll_back(&self, snapshot: &TempDir) {
        fs::remove_dir_all(&self.dir).unwrap();
        copy_tree(snapshot.path(), &self.dir);
    }
}
