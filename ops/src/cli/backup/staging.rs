//! The staging directory into which `tidepost restore` unpacks a backup, and the move from there
//! into the server's directory.
//!
//! A restore that fails leaves the server's directory as it found it, missing or empty. One that is
//! killed leaves no configuration there, so no server can start on half of the files.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use data_encoding::HEXLOWER;
use tidepost_queues::filesystem;

use crate::base::home::Home;
use crate::base::random::random_bytes;
use crate::base::text;

/// The name of the staging directory. It lies within the server's directory, since that may be a
/// file system of its own, and a rename cannot cross from another.
const STAGING_NAME: &str = ".restoring";
/// How often removal is tried. After a signal, a thread may still be making files in the directory.
const REMOVAL_TRIES: usize = 5;
/// What is moved into the server's directory, in this order. The configuration is written after.
const MOVED_PARTS: [fn(&Home) -> PathBuf; 4] =
    [Home::data, Home::made_file, Home::token_file, Home::key_file];

/// A staging directory. Dropping this removes all that it made, unless that was moved into place.
pub(super) struct Staging {
    /// The staging directory, as the home of the server that is being restored.
    pub(super) home: Home,
    /// Whether the staging directory is this process's to remove, and not another restore's.
    is_owned: bool,
    /// The directories that were made on the way to the staging directory, innermost first.
    made_dirs: Vec<PathBuf>,
    /// The lock on the server's directory, which keeps out other commands that write there.
    lock: Option<File>,
}

impl Staging {
    fn at(dir: PathBuf) -> Self {
        Self { home: Home::new(dir, None), is_owned: false, made_dirs: Vec::new(), lock: None }
    }

    /// Makes a private staging directory under TMPDIR.
    pub(super) fn for_rehearsal() -> Result<Self> {
        let name = format!("tidepost-check-{}", HEXLOWER.encode(&random_bytes::<8>()?));
        let mut staging = Self::at(std::env::temp_dir().join(name));
        let dir = &staging.home.dir;
        DirBuilder::new().mode(0o700).create(dir).with_context(|| {
            format!(
                "could not make {}; set TMPDIR to a directory with room for the data",
                dir.display()
            )
        })?;
        staging.is_owned = true;
        Ok(staging)
    }

    /// Makes a staging directory within `home`, which must be missing or empty.
    pub(super) fn within(home: &Home) -> Result<Self> {
        let dir = home.dir.display();
        let mut staging = Self::at(home.dir.join(STAGING_NAME));
        let absolute =
            std::path::absolute(&home.dir).with_context(|| format!("could not use {dir}"))?;
        staging.made_dirs =
            absolute.ancestors().take_while(|dir| !dir.exists()).map(Path::to_owned).collect();
        home.make_dir()?;
        let lock = staging
            .lock
            .insert(File::open(&home.dir).with_context(|| format!("could not open {dir}"))?);
        ensure!(
            lock.try_lock().is_ok(),
            "another tidepost command is at work in {dir}; wait for it"
        );
        home.check_is_empty(&[STAGING_NAME])?;
        // With the lock held, a staging directory that exists was left by a restore that was
        // killed.
        staging.is_owned = true;
        staging.remove();
        staging.home.make_dir()?;
        Ok(staging)
    }

    /// Moves the restored server into `home`, or on a failure moves it all back out. A
    /// configuration that `--config` keeps elsewhere is never replaced, and must be the backup's.
    pub(super) fn move_to(mut self, home: &Home) -> Result<()> {
        let config = text::read_file(&self.home.config)?;
        let has_config = home.has_config();
        ensure!(
            !has_config || home.read_config()? == config,
            "{} exists, and is not the backup's configuration; move it aside, or leave out \
             --config",
            home.config.display()
        );
        let mut result =
            self.move_parts(home).with_context(|| format!("could not fill {}", home.dir.display()));
        if result.is_ok() && !has_config {
            result = home.write_config(&config);
        }
        if result.is_ok() {
            self.made_dirs.clear();
        } else {
            for part in MOVED_PARTS {
                let _ = fs::rename(part(home), part(&self.home));
            }
        }
        result
    }

    fn move_parts(&self, home: &Home) -> std::io::Result<()> {
        for part in MOVED_PARTS {
            fs::rename(part(&self.home), part(home))?;
        }
        filesystem::sync(&home.dir)
    }

    /// Removes the staging directory if it is this process's. Errors are ignored, since this also
    /// runs in `drop`.
    fn remove(&self) {
        for _ in 0..REMOVAL_TRIES {
            if self.is_owned && self.home.dir.exists() {
                let _ = fs::remove_dir_all(&self.home.dir);
            }
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.remove();
        for dir in &self.made_dirs {
            let _ = fs::remove_dir(dir);
        }
    }
}
