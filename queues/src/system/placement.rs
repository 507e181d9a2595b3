//! Checks that an open data directory is still where the next start will look for it.
//!
//! Writes and syncs to an open file go on succeeding after it has been removed, renamed or
//! replaced. So every commit ends with a check. It looks at each file only if a watch on their
//! directories has seen a name change, or the log has gone on to another file.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::watch::Watch;
use crate::base::error::{Result, StoreError};

/// Closing a watch takes milliseconds, so a short command is quicker with none.
const WATCH_AFTER_CHECKS: u64 = 16;

/// A device and an inode number on it. The number is stable on every file system only while the
/// file is open.
type Inode = (u64, u64);

fn inode(metadata: &Metadata) -> Inode {
    (metadata.dev(), metadata.ino())
}

fn failed(path: &Path, error: io::Error) -> StoreError {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            StoreError::Removed(path.to_owned())
        }
        _ => StoreError::io(format_args!("look at {}", path.display()), error),
    }
}

/// A file or directory that is held open, so that its path can be checked against it.
struct Known {
    path: PathBuf,
    inode: Inode,
    _open: File,
}

impl Known {
    fn at(path: PathBuf) -> Result<Self> {
        let open = File::open(&path).map_err(|error| failed(&path, error))?;
        let inode = inode(&open.metadata().map_err(|error| failed(&path, error))?);
        Ok(Self { path, inode, _open: open })
    }

    /// Fails unless the path still leads to it.
    fn check(&self) -> Result<()> {
        let found = fs::metadata(&self.path).map_err(|error| failed(&self.path, error))?;
        if inode(&found) == self.inode {
            Ok(())
        } else {
            Err(StoreError::Removed(self.path.clone()))
        }
    }
}

/// The guard of one data directory.
pub(super) struct Placement {
    root: Known,
    /// The directories in which a change of name matters.
    watched: [PathBuf; 2],
    /// The other paths that a start needs, and whose names never change.
    needed: Vec<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    checks: u64,
    /// Without a watch, as when the user has all that the system allows, every check is a survey.
    watch: Option<Watch>,
    /// The log files that the last survey passed, unless the watch has seen a change since.
    surveyed: Option<RangeInclusive<u64>>,
    /// The newest log file that a survey has seen, with its number.
    newest: Option<(u64, Known)>,
}

impl Placement {
    /// The guard for `data`, whose log files are in the directory `log`.
    pub(super) fn of(data: &Path, log: &Path, needed: Vec<PathBuf>) -> Result<Self> {
        Ok(Self {
            root: Known::at(data.to_owned())?,
            watched: [data.to_owned(), log.to_owned()],
            needed,
            state: Mutex::default(),
        })
    }

    /// Fails if another directory, or none, has taken this one's place.
    pub(super) fn check_root(&self) -> Result<()> {
        self.root.check()
    }

    /// Fails if a start would now miss something that has been written. It needs the log files with
    /// the numbers `logs`, of which the last is being written.
    pub(super) fn check(
        &self,
        logs: RangeInclusive<u64>,
        path_of: impl Fn(u64) -> PathBuf,
    ) -> Result<()> {
        self.check_root()?;
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.checks += 1;
        if state.checks == WATCH_AFTER_CHECKS {
            state.watch = Watch::start(&self.watched).ok();
            state.surveyed = None;
        }
        if state.watch.as_ref().is_some_and(Watch::is_quiet) && state.surveyed == Some(logs.clone())
        {
            return Ok(());
        }
        state.surveyed = None;
        for path in self.needed.iter().cloned().chain(logs.clone().map(&path_of)) {
            fs::metadata(&path).map_err(|error| failed(&path, error))?;
        }
        let last = *logs.end();
        match &state.newest {
            Some((number, known)) if *number >= last => known.check()?,
            _ => state.newest = Some((last, Known::at(path_of(last))?)),
        }
        state.surveyed = Some(logs);
        Ok(())
    }
}
