//! The scratch directory in which a server is restored, and the move from there into its own.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use data_encoding::HEXLOWER;
use tidepost_queues::filesystem;

use crate::base::home::Home;
use crate::base::random::random_bytes;
use crate::base::text;

/// Within the server's directory, since that may be a file system of its own.
const SCRATCH: &str = ".restoring";
/// After a signal, a thread may still be making files there.
const REMOVAL_TRIES: usize = 5;

/// Dropping it takes away all that it made, unless that was moved into place.
pub(super) struct Site {
    pub(super) scratch: Home,
    /// Whether the scratch directory is ours to remove.
    is_claimed: bool,
    /// The directories that were made on the way to it, innermost first.
    made: Vec<PathBuf>,
    lock: Option<File>,
}

impl Site {
    fn at(scratch: PathBuf) -> Self {
        Self { scratch: Home::new(scratch, None), is_claimed: false, made: Vec::new(), lock: None }
    }

    pub(super) fn for_rehearsal() -> Result<Self> {
        let name = format!("tidepost-check-{}", HEXLOWER.encode(&random_bytes::<8>()?));
        let mut site = Self::at(std::env::temp_dir().join(name));
        let (dir, made) = (site.scratch.dir.display(), DirBuilder::new().mode(0o700).create(&site.scratch.dir));
        made.with_context(|| format!("could not make {dir}; set TMPDIR to a directory with room for the data"))?;
        site.is_claimed = true;
        Ok(site)
    }

    /// For a directory that is missing or empty.
    pub(super) fn within(home: &Home) -> Result<Self> {
        let (mut site, dir) = (Self::at(home.dir.join(SCRATCH)), home.dir.display());
        let whole = std::path::absolute(&home.dir).with_context(|| format!("could not use {dir}"))?;
        site.made = whole.ancestors().take_while(|dir| !dir.exists()).map(Path::to_owned).collect();
        home.make_dir()?;
        let lock = site.lock.insert(File::open(&home.dir).with_context(|| format!("could not open {dir}"))?);
        ensure!(lock.try_lock().is_ok(), "another tidepost command is at work in {dir}; wait for it");
        home.check_is_empty(&[SCRATCH])?;
        // A restore that was killed leaves one.
        site.is_claimed = true;
        site.clear();
        site.scratch.make_dir()?;
        Ok(site)
    }

    /// The configuration goes last, and no server starts without it. One that is kept elsewhere is never replaced.
    pub(super) fn move_to(mut self, home: &Home) -> Result<()> {
        let config = text::read_file(&self.scratch.config)?;
        let has_config = home.has_config();
        ensure!(
            !has_config || home.read_config()? == config,
            "{} exists, and is not the backup's configuration; move it aside, or leave out --config",
            home.config.display()
        );
        let parts = [Home::data, Home::made_file, Home::token_file, Home::key_file];
        let moved = parts.iter().try_for_each(|part| fs::rename(part(&self.scratch), part(home)));
        let moved = moved
            .and_then(|()| filesystem::sync(&home.dir))
            .with_context(|| format!("could not fill {}", home.dir.display()));
        let done = moved.and_then(|()| if has_config { Ok(()) } else { home.write_config(&config) });
        match &done {
            Ok(()) => self.made.clear(),
            Err(_) => parts.iter().for_each(|part| drop(fs::rename(part(home), part(&self.scratch)))),
        }
        done
    }

    fn clear(&self) {
        for _ in 0..REMOVAL_TRIES {
            if self.is_claimed && self.scratch.dir.exists() {
                let _ = fs::remove_dir_all(&self.scratch.dir);
            }
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.clear();
        self.made.iter().for_each(|dir| drop(fs::remove_dir(dir)));
    }
}
