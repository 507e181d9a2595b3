//! The files that backups and bundles are written to and read from. `-` is standard output or input.
//!
//! They belong to the user who started the command, also when that is root acting as the server's user.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tidepost_queues::filesystem::Replacement;

use crate::base::failure::WrongUsage;
use crate::base::home::Home;
use crate::base::user::as_invoker;

fn is_standard(file: &Path) -> bool {
    file == Path::new("-")
}

/// Opens the `kind` of file that `command` writes, and gives what to call it too.
pub(crate) fn open_input(path: &Path, kind: &str, command: &str) -> Result<(String, File)> {
    let (name, input) = match is_standard(path) {
        true => ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        false => (path.display().to_string(), as_invoker(|| File::open(path))),
    };
    let input = input.with_context(|| format!("could not read {name}; give a file that `{command}` wrote"))?;
    ensure!(!input.is_terminal(), WrongUsage(format!("a {kind} cannot be typed; give a file or a pipe")));
    Ok((name, input))
}

/// A regular file is written whole or not at all, and only its owner may read it.
pub(crate) struct Destination {
    pub(crate) name: String,
    pub(crate) file: File,
    /// For a regular file: what is being written, which is removed if this is dropped, and the name that it gets.
    replaces: Option<(Replacement, PathBuf)>,
}

fn unwritable(name: &str) -> String {
    format!("could not write {name}; give a file in a directory that you may write to")
}

impl Destination {
    /// `nature` is why it cannot be a terminal.
    pub(crate) fn open(path: &Path, nature: &str) -> Result<Self> {
        let name = if is_standard(path) { "standard output".into() } else { path.display().to_string() };
        let destination = as_invoker(|| Self::begin(path, name.clone())).with_context(|| unwritable(&name))?;
        ensure!(
            !destination.replaces.as_ref().is_some_and(|(_, path)| as_invoker(|| Home::owns(path))),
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
        let partial = Replacement::begin(path)?;
        let (file, target) = (partial.file().try_clone()?, partial.target().to_owned());
        Ok(Self { name, file, replaces: Some((partial, target)) })
    }

    /// Whether [`Destination::finish`] would replace a file that holds something.
    pub(crate) fn would_overwrite(&self) -> bool {
        self.replaces.as_ref().is_some_and(|(_, path)| as_invoker(|| fs::metadata(path)).is_ok_and(|old| old.len() > 0))
    }

    /// The file that [`Destination::finish`] would replace, if it can be read.
    pub(crate) fn open_older(&self) -> Option<File> {
        as_invoker(|| File::open(&self.replaces.as_ref()?.1).ok())
    }

    /// Makes a regular file go beside the one that was named, with `suffix` added to its name.
    pub(crate) fn go_beside(&mut self, suffix: &str) {
        if let Some((_, path)) = &mut self.replaces {
            path.as_mut_os_string().push(suffix);
            self.name = path.display().to_string();
        }
    }

    /// Syncs it, and puts it in its place.
    pub(crate) fn finish(mut self) -> Result<()> {
        let mut finish = || match self.replaces.take() {
            Some((partial, path)) => as_invoker(|| partial.finish_as(&path)),
            None if self.file.metadata()?.is_file() => self.file.sync_all(),
            None => Ok(()),
        };
        finish().with_context(|| unwritable(&self.name))
    }

    pub(crate) fn is_standard_output(&self) -> bool {
        let id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        rustix::fs::fstat(&self.file).map(id) == rustix::fs::fstat(io::stdout()).map(id)
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if let Some(unfinished) = self.replaces.take() {
            as_invoker(|| drop(unfinished));
        }
    }
}
