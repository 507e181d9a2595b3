//! `tidepost backup`. It checks the bytes as they pass, so it succeeds only with a whole backup.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use tempfile::TempPath;
use tidepost_replicator::{BackupError, BackupReader, BackupSummary};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::{HOLDS, is_standard};
use crate::client::{Client, Download};
use crate::commands::interruption::unless_interrupted;
use crate::failure::WrongUsage;
use crate::home::Home;
use crate::output::{self, size, tell};

/// Where a backup goes.
struct Destination {
    file: File,
    /// For a regular file: what is being written, which is removed if this is dropped, and the name that it gets.
    replaces: Option<(TempPath, PathBuf)>,
}

impl Destination {
    fn open(path: &Path) -> io::Result<Self> {
        if is_standard(path) {
            return Ok(Self { file: io::stdout().as_fd().try_clone_to_owned()?.into(), replaces: None });
        }
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Ok(Self { file: File::options().write(true).open(path)?, replaces: None });
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        // Only its owner may read it.
        let (file, partial) =
            tempfile::Builder::new().prefix(".tidepost-backup-").tempfile_in(parent(&path))?.into_parts();
        Ok(Self { file, replaces: Some((partial, path)) })
    }

    fn finish(self) -> io::Result<()> {
        if self.file.metadata()?.is_file() {
            self.file.sync_all()?;
        }
        let Some((partial, path)) = self.replaces else { return Ok(()) };
        partial.persist(&path)?;
        File::open(parent(&path))?.sync_all()
    }

    fn is_standard_output(&self) -> bool {
        let id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        rustix::fs::fstat(&self.file).map(id) == rustix::fs::fstat(io::stdout()).map(id)
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

/// Writes out each piece of a download before it is read.
struct Tee {
    runtime: Handle,
    download: Download,
    piece: Bytes,
    file: File,
}

impl Read for Tee {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(piece) = self.runtime.block_on(self.download.next()) else { return Ok(0) };
            self.piece = piece.map_err(|why| io::Error::other(format!("{why:#}")))?;
            let failed =
                |error| format!("it could not be written ({error}); check the free space, or the pipe's reader");
            self.file.write_all(&self.piece).map_err(|error| io::Error::other(failed(error)))?;
        }
        (&mut self.piece).reader().read(buffer)
    }
}

pub(in crate::commands) async fn run(client: &mut Client, path: PathBuf, json: bool) -> Result<()> {
    let name = if is_standard(&path) { "standard output".into() } else { path.display().to_string() };
    let failed = || format!("could not write {name}; give a file in a directory that you may write to");
    let destination = Destination::open(&path).with_context(failed)?;
    ensure!(
        !destination.replaces.as_ref().is_some_and(|(_, path)| Home::owns(path)),
        WrongUsage(format!("{name} is one of a server's own files; give a file outside its directory"))
    );
    ensure!(
        !destination.file.is_terminal(),
        WrongUsage(
            "a backup is binary and holds the key, so it does not go to a terminal; give a file or a pipe".into()
        )
    );
    let (is_piped, copied) = (destination.is_standard_output(), copy(client, destination.file.try_clone()?));
    let BackupSummary { bytes, rows, segments, .. } = unless_interrupted(copied).await.context("no backup was made")?;
    destination.finish().with_context(failed)?;

    tell!("wrote a backup of {} to {name}; it holds {HOLDS}, so keep it as secret as the key", size(bytes));
    let report = serde_json::json!({ "file": path.to_string_lossy(), "bytes": bytes, "rows": rows, "segments": segments, "holds": HOLDS });
    match json {
        true if is_piped => tell!("{report}"),
        true => output::json(&report)?,
        false => {}
    }
    Ok(())
}

async fn copy(client: &mut Client, file: File) -> Result<BackupSummary> {
    let download = client.download("/v1/admin/backup").await?;
    let tee = Tee { runtime: Handle::current(), download, piece: Bytes::new(), file };
    spawn_blocking(|| BackupReader::start(tee)?.check()).await?.map_err(|error| match error {
        BackupError::Unreadable(_) | BackupError::Unfinished(_) => error.into(),
        BackupError::Cut(at) => {
            anyhow!("the server's answer ended early, at byte {at}; look at its log, and try again")
        }
        _ => anyhow::Error::from(error).context("the server's answer cannot be used"),
    })
}
