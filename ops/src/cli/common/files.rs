//! The files that backups and bundles are written to and read from. A bundle carries replication
//! traffic to a peer that has no network connection. `-` means standard output or standard input.
//!
//! These files belong to the user who started the command. So they are opened with that user's
//! rights, even while root acts as the owner of the server's directory. A regular file is written
//! whole or not at all, and never over one of a server's own files.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tidepost_queues::filesystem::Replacement;

use crate::base::failure::WrongUsage;
use crate::base::home::Home;
use crate::base::output::{self, tell};
use crate::base::user::as_invoker;

fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

/// A backup or a bundle that is open for reading.
pub(crate) struct Input {
    /// What messages call it: its path, or "standard input".
    pub(crate) name: String,
    pub(crate) file: File,
}

impl Input {
    /// Opens `path`. Errors say that it should be a `kind` of file that `command` wrote.
    pub(crate) fn open(path: &Path, kind: &str, command: &str) -> Result<Self> {
        let (name, file) = if is_standard_stream(path) {
            ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
        } else {
            (path.display().to_string(), as_invoker(|| File::open(path)))
        };
        let file = file.with_context(|| {
            format!("could not read {name}; give a file that `{command}` wrote")
        })?;
        ensure!(
            !file.is_terminal(),
            WrongUsage(format!("a {kind} cannot be typed; give a file or a pipe"))
        );
        Ok(Self { name, file })
    }
}

/// Where a backup or a bundle is being written. A regular file appears under its name only at
/// [`Destination::finish`], and only its owner may read it.
pub(crate) struct Destination {
    /// What messages call it: its path, or "standard output".
    pub(crate) name: String,
    pub(crate) file: File,
    /// The temporary file and its final path. It is `None` for standard output, a pipe or a device,
    /// which are written in place.
    staged: Option<Staged>,
}

/// A regular file that is being written under a temporary name.
struct Staged {
    /// Dropping this removes the temporary file.
    partial: Replacement,
    /// The path that the file gets once it is whole.
    path: PathBuf,
}

/// A file with something in it, which [`Destination::finish`] would replace.
pub(crate) struct OlderFile {
    /// `None` if this user may not read it.
    pub(crate) readable: Option<File>,
}

fn unwritable(name: &str) -> String {
    format!("could not write {name}; give a file in a directory that you may write to")
}

impl Destination {
    /// Opens `path` for writing. `why_no_terminal` begins the error for a terminal, as in "a bundle
    /// is binary".
    pub(crate) fn open(path: &Path, why_no_terminal: &str) -> Result<Self> {
        let name = if is_standard_stream(path) {
            "standard output".into()
        } else {
            path.display().to_string()
        };
        let destination =
            as_invoker(|| Self::begin(path, name.clone())).with_context(|| unwritable(&name))?;
        if let Some(staged) = &destination.staged {
            let why =
                format!("{name} is one of a server's own files; give a file outside its directory");
            ensure!(!as_invoker(|| Home::owns(&staged.path)), WrongUsage(why));
        }
        let why =
            format!("{why_no_terminal}, so it does not go to a terminal; give a file or a pipe");
        ensure!(!destination.file.is_terminal(), WrongUsage(why));
        Ok(destination)
    }

    fn begin(path: &Path, name: String) -> io::Result<Self> {
        if is_standard_stream(path) {
            let file = io::stdout().as_fd().try_clone_to_owned()?.into();
            return Ok(Self { name, file, staged: None });
        }
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Ok(Self { name, file: File::options().write(true).open(path)?, staged: None });
        }
        let partial = Replacement::begin(path)?;
        let file = partial.file().try_clone()?;
        let path = partial.target().to_owned();
        Ok(Self { name, file, staged: Some(Staged { partial, path }) })
    }

    /// The file that [`Destination::finish`] would replace, unless there is none or it is empty.
    pub(crate) fn older_file(&self) -> Option<OlderFile> {
        let path = &self.staged.as_ref()?.path;
        as_invoker(|| {
            let has_content = fs::metadata(path).is_ok_and(|older| older.len() > 0);
            has_content.then(|| OlderFile { readable: File::open(path).ok() })
        })
    }

    /// Adds `suffix` to the name that a regular file will get, so that the older file is not
    /// replaced.
    pub(crate) fn add_suffix(&mut self, suffix: &str) {
        if let Some(staged) = &mut self.staged {
            staged.path.as_mut_os_string().push(suffix);
            self.name = staged.path.display().to_string();
        }
    }

    /// Syncs what was written, and gives a regular file its name.
    pub(crate) fn finish(mut self) -> Result<()> {
        let finished = match self.staged.take() {
            Some(Staged { partial, path }) => as_invoker(|| partial.finish_as(&path)),
            None => sync_if_regular(&self.file),
        };
        finished.with_context(|| unwritable(&self.name))
    }

    /// Where the command's `--json` report is to go, so that it does not end up within the file.
    pub(crate) fn report_channel(&self) -> ReportChannel {
        let id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        if rustix::fs::fstat(&self.file).map(id) == rustix::fs::fstat(io::stdout()).map(id) {
            ReportChannel::StandardError
        } else {
            ReportChannel::StandardOutput
        }
    }
}

/// Syncs standard output if it was redirected to a file. A pipe or a device cannot be synced.
fn sync_if_regular(file: &File) -> io::Result<()> {
    if file.metadata()?.is_file() { file.sync_all() } else { Ok(()) }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if let Some(unfinished) = self.staged.take() {
            as_invoker(|| drop(unfinished));
        }
    }
}

/// Where a `--json` report about a [`Destination`] goes.
#[derive(Clone, Copy)]
pub(crate) enum ReportChannel {
    StandardOutput,
    /// For when the file itself goes to standard output.
    StandardError,
}

impl ReportChannel {
    pub(crate) fn print(self, report: &serde_json::Value) -> Result<()> {
        match self {
            Self::StandardOutput => output::json(report)?,
            Self::StandardError => tell!("{report}"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn write_new(path: &Path) -> Destination {
        let mut destination = Destination::open(path, "it is binary").unwrap();
        destination.file.write_all(b"new").unwrap();
        destination
    }

    #[test]
    fn only_a_file_with_content_counts_as_an_older_one() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.backup");
        assert!(write_new(&path).older_file().is_none());
        fs::write(&path, "").unwrap();
        assert!(write_new(&path).older_file().is_none());
        fs::write(&path, "old").unwrap();
        let older = write_new(&path).older_file().unwrap();
        assert_eq!(io::read_to_string(older.readable.unwrap()).unwrap(), "old");
    }

    #[test]
    fn the_older_file_outlives_a_write_that_is_abandoned_or_goes_beside_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.backup");
        fs::write(&path, "old").unwrap();
        drop(write_new(&path));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        let mut beside = write_new(&path);
        beside.add_suffix(".damaged");
        beside.finish().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_to_string(dir.path().join("a.backup.damaged")).unwrap(), "new");
    }
}
