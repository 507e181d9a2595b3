//! `tidepost backup`. It checks the bytes as they pass, so it succeeds only with a whole backup.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use axum::http::Method;
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use tidepost_replicator::{BackupError, BackupReader, BackupSummary};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::HOLDS;
use crate::client::{Call, Client, Download};
use crate::commands::files::Destination;
use crate::commands::interruption::unless_interrupted;
use crate::output::{self, size, tell};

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
    let destination = Destination::open(&path, "a backup is binary and holds the key")?;
    let (name, is_piped) = (destination.name.clone(), destination.is_standard_output());
    let copied = copy(client, destination.file.try_clone()?);
    let BackupSummary { bytes, rows, segments, .. } = unless_interrupted(copied).await.context("no backup was made")?;
    destination.finish()?;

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
    let download = client.download(Call::new(Method::GET, "/v1/admin/backup")).await?;
    let tee = Tee { runtime: Handle::current(), download, piece: Bytes::new(), file };
    spawn_blocking(|| BackupReader::start(tee)?.check()).await?.map_err(|error| match error {
        BackupError::Unreadable(_) | BackupError::Unfinished(_) => error.into(),
        BackupError::Cut(at) => {
            anyhow!("the server's answer ended early, at byte {at}; look at its log, and try again")
        }
        _ => anyhow::Error::from(error).context("the server's answer cannot be used"),
    })
}
