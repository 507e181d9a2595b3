//! Checks that an open data directory is still where the next start will look for it.
//!
//! Writes and syncs to an open file go on succeeding after it has been removed, renamed or replaced. So every commit
//! ends with a check. It surveys all the files only if a watch on their directories has seen a name change.
//!
//! A file that is overwritten in place keeps its name and inode, so only its bytes or its length can show that.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::database::{self, Database, KEYSPACES};
use super::watch::Watch;
use super::{directory, front, journal, segments};
use crate::base::error::{Result, StoreError};

/// Closing a watch takes milliseconds, so a short command is quicker with none.
const WATCH_AFTER_CHECKS: u64 = 16;

/// A file or directory by its inode. That number is stable on every file system only while the file is open.
pub(super) struct Identity {
    path: PathBuf,
    inode: (u64, u64),
}

impl Identity {
    pub(super) fn new(path: PathBuf, found: &Metadata) -> Self {
        Self { path, inode: (found.dev(), found.ino()) }
    }

    fn at(path: PathBuf) -> Result<Self> {
        metadata(&path).map(|found| Self::new(path, &found))
    }

    /// Fails unless its path still leads to it.
    pub(super) fn check(&self) -> Result<Metadata> {
        let found = metadata(&self.path)?;
        if (found.dev(), found.ino()) == self.inode {
            Ok(found)
        } else {
            Err(StoreError::Removed(self.path.clone()))
        }
    }
}

pub(super) fn metadata(path: &Path) -> Result<Metadata> {
    fs::metadata(path).map_err(|error| failed(path, error))
}

/// Fails unless an open file still has the bytes that were written at `at`.
pub(super) fn check_bytes<const N: usize>(
    file: &File,
    path: &Path,
    at: usize,
    written: [u8; N],
) -> Result<()> {
    let mut found = [0; N];
    match file.read_exact_at(&mut found, at as u64) {
        Ok(()) if found == written => Ok(()),
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(failed(path, error)),
        _ => Err(StoreError::Removed(path.to_owned())),
    }
}

fn failed(path: &Path, error: io::Error) -> StoreError {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            StoreError::Removed(path.to_owned())
        }
        _ => StoreError::io(format_args!("look at {}", path.display()), error),
    }
}

pub(super) struct Placement {
    root: Identity,
    /// Keeps the inode number of `root` stable.
    _open_root: File,
    front: Identity,
    /// The root, and every directory of the database.
    directories: Vec<PathBuf>,
    /// The other paths that a start needs, and whose names never change.
    needed: Vec<PathBuf>,
    state: Mutex<State>,
}

struct State {
    /// The journal to which the database was writing at the last survey.
    journal: Identity,
    /// The length that `journal` was last seen to have. It never shrinks until closing empties it, and is then `None`.
    journal_bytes: Option<u64>,
    checks: u64,
    /// Without one, as when the user has all the watches that the system allows, every check is a survey.
    watch: Option<Watch>,
    /// A survey has passed since the watch began and since its last event.
    is_surveyed: bool,
}

impl Placement {
    /// For a directory that has just been opened.
    pub(super) fn of(data: &Path) -> Result<Self> {
        let rows = data.join(database::DIRECTORY);
        let keyspaces = rows.join("keyspaces");
        let mut directories = vec![data.to_owned(), rows.clone(), keyspaces.clone()];
        let mut needed = vec![
            data.join(directory::FORMAT_FILE),
            data.join(segments::DIRECTORY),
            rows.join("version"),
        ];
        for keyspace in (0..=KEYSPACES.len()).map(|number| keyspaces.join(number.to_string())) {
            needed.extend([keyspace.join("current"), keyspace.join("tables")]);
            directories.extend([keyspace.clone(), keyspace.join("tables")]);
        }
        // fjall's own keyspace names the others, and does not change while they do not.
        for (own, prefix) in [(keyspaces.join("0"), "v"), (keyspaces.join("0/tables"), "")] {
            let is_numbered = |name: &str| {
                name.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u64>().is_ok())
            };
            let entries = fs::read_dir(&own).map_err(|error| failed(&own, error))?.flatten();
            let files = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_numbered));
            needed.extend(files.map(|entry| entry.path()));
        }
        let journal = Identity::at(journals(&rows)?.pop().ok_or(StoreError::Removed(rows))?)?;
        Ok(Self {
            _open_root: File::open(data).map_err(|error| failed(data, error))?,
            root: Identity::at(data.to_owned())?,
            front: Identity::at(data.join(front::FILE))?,
            directories,
            needed,
            state: State {
                journal,
                journal_bytes: Some(0),
                checks: 0,
                watch: None,
                is_surveyed: false,
            }
            .into(),
        })
    }

    /// To be called before a file is changed by its path, which must not hit a directory that has taken this one's place.
    pub(super) fn check_root(&self) -> Result<()> {
        self.root.check().map(drop)
    }

    /// Fails if a start would now miss something that has been written.
    pub(super) fn check(&self, database: &Database) -> Result<()> {
        self.check_root()?;
        let mut state = self.state();
        state.checks += 1;
        if state.checks == WATCH_AFTER_CHECKS {
            state.watch = Watch::start(&self.directories).ok();
            state.is_surveyed = false;
        }
        if state.watch.as_ref().is_some_and(Watch::is_quiet) && state.is_surveyed {
            return Ok(());
        }
        state.is_surveyed = false;
        self.front.check()?;
        let newest = self.check_journals(database, &state.journal)?;
        if newest.path != state.journal.path {
            state.journal_bytes = state.journal_bytes.and(Some(0));
        }
        state.journal = newest;
        self.needed.iter().try_for_each(|path| metadata(path).map(drop))?;
        database.check_tables()?;
        state.is_surveyed = true;
        Ok(())
    }

    /// Fails if the database's journal has become shorter.
    pub(super) fn check_journal_length(&self) -> Result<()> {
        let mut state = self.state();
        // The database removes old journals itself, so only a survey can judge one that is gone.
        let (Some(before), Ok(found)) = (state.journal_bytes, state.journal.check()) else {
            return Ok(());
        };
        if found.len() < before {
            return Err(StoreError::Removed(state.journal.path.clone()));
        }
        state.journal_bytes = Some(found.len());
        Ok(())
    }

    /// To be called before the database empties its journal.
    pub(super) fn forget_journal_length(&self) {
        self.state().journal_bytes = None;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the newest, which is `known` unless the database has begun a later one.
    fn check_journals(&self, database: &Database, known: &Identity) -> Result<Identity> {
        let rows = self.root.path.join(database::DIRECTORY);
        let (wanted, mut paths) = loop {
            let wanted = database.journal_count();
            let paths = journals(&rows)?;
            // Otherwise the database has begun or removed one meanwhile.
            if wanted == database.journal_count() {
                break (wanted, paths);
            }
        };
        let is_complete = paths.len() >= wanted;
        let newest = match paths.pop() {
            Some(newest) if journal::number_of(&newest) > journal::number_of(&known.path) => {
                Identity::at(newest)?
            }
            _ => Identity::new(known.path.clone(), &known.check()?),
        };
        if is_complete { Ok(newest) } else { Err(StoreError::Removed(rows.join("*.jnl"))) }
    }
}

fn journals(rows: &Path) -> Result<Vec<PathBuf>> {
    journal::list(rows).map_err(|error| failed(rows, error))
}
