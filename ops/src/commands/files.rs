//! The files that backups and bundles are written to and read from. `-` is standard output or input.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use crate::failure::WrongUsage;
use crate::home::Home;

fn is_standard(file: &Path) -> bool {
    file == Path::new("-")
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

/// Opens the `kind` of file that `command` writes, and gives what to call it too.
pub(super) fn open_input(path: &Path, kind: &str, command: &str) -> Result<(String, File)> {
    let (name, input) = match is_standard(path) {
        true => ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        false => (path.display().to_string(), File::open(path)),
    };
    let input = input.with_context(|| format!("could not read {name}; give a file that `{command}` wrote"))?;
    ensure!(!input.is_terminal(), WrongUsage(format!("a {kind} cannot be typed; give a file or a pipe")));
    Ok((name, input))
}

/// A regular file is written whole or not at all, and only its owner may read it.
pub(super) struct Destination {
    pub(super) name: String,
    pub(super) file: File,
    /// For a regular file: what is being written, which is removed if this is dropped, and the name that it gets.
    replaces: Option<(TempPath, PathBuf)>,
}

fn unwritable(name: &str) -> String {
    format!("could not write {name}; give a file in a directory that you may write to")
}

impl Destination {
    /// `nature` is why it cannot be a terminal.
    pub(super) fn open(path: &Path, nature: &str) -> Result<Self> {
        let name = if is_standard(path) { "standard output".into() } else { path.display().to_string() };
        let destination = Self::begin(path, name.clone()).with_context(|| unwritable(&name))?;
        ensure!(
            !destination.replaces.as_ref().is_some_and(|(_, path)| Home::owns(path)),
            WrongUsage(format!("{name} is one of a server's own files; give a file outside its directory"))
        );
        ensure!(
            !destination.file.is_terminal(),
            WrongUsage(format!("{nature}, so it does not go to a terminal; give a file or a pipe"))
        );
        Ok(destination)
    }

    fn begin(path: &Path, name: String) -> io::Result<Self> {
        if is_standard(path) {
            return Ok(Self { name, file: io::stdout().as_fd().try_clone_to_owned()?.into(), replaces: None });
        }
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Ok(Self { name, file: File::options().write(true).open(path)?, replaces: None });
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let (file, partial) =
            tempfile::Builder::new().prefix(".tidepost-partial-").tempfile_in(parent(&path))?.into_parts();
        Ok(Self { name, file, replaces: Some((partial, path)) })
    }

    /// Whether [`Destination::finish`] would replace a file that holds something.
    pub(super) fn would_overwrite(&self) -> bool {
        self.replaces.as_ref().is_some_and(|(_, path)| fs::metadata(path).is_ok_and(|old| old.len() > 0))
    }

    /// Makes a regular file go beside the one that was named, with `suffix` added to its name.
    pub(super) fn go_beside(&mut self, suffix: &str) {
        if let Some((_, path)) = &mut self.replaces {
            path.as_mut_os_string().push(suffix);
            self.name = path.display().to_string();
        }
    }

    /// Syncs it, and puts it in its place.
    pub(super) fn finish(self) -> Result<()> {
        let finish = || {
            if self.file.metadata()?.is_file() {
                self.file.sync_all()?;
            }
            let Some((partial, path)) = self.replaces else { return Ok(()) };
            partial.persist(&path)?;
            File::open(parent(&path))?.sync_all()
        };
        finish().with_context(|| unwritable(&self.name))
    }

    pub(super) fn is_standard_output(&self) -> bool {
        let id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        rustix::fs::fstat(&self.file).map(id) == rustix::fs::fstat(io::stdout()).map(id)
    }
}
