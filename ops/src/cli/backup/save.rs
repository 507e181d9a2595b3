//! `tidepost backup`. It checks the bytes as they pass, and then the history, so it succeeds only with a
//! whole backup of sound data.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use axum::http::Method;
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use tidepost_replicator::{BackupError, BackupOutline, BackupReader, BackupRest, BackupSummary, ServerFiles};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::HOLDS;
use crate::base::blocking::Blocking;
use crate::base::output::{self, size, tell};
use crate::cli::common::files::Destination;
use crate::cli::common::interruption::unless_interrupted;
use crate::cli::verify;
use crate::client::{Call, Client, Download};
use crate::schema::StatusBody;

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
            Blocking(&self.file).write_all(&self.piece).map_err(|error| io::Error::other(failed(error)))?;
        }
        (&mut self.piece).reader().read(buffer)
    }
}

/// What it takes to compare two backups.
struct Identity {
    files: ServerFiles,
    outline: BackupOutline,
}

impl Identity {
    fn read<R: Read>(backup: BackupReader<R>) -> Result<(Self, BackupRest<R>), BackupError> {
        let files = backup.files().clone();
        let (outline, rest) = backup.outline()?;
        Ok((Self { files, outline }, rest))
    }
}

/// Why a whole backup is not one to rely on.
struct Doubt {
    /// The cause and the remedy.
    why: String,
    /// What is added to the file's name, to spare an older backup.
    suffix: &'static str,
}

pub(in crate::cli) async fn run(client: &mut Client, path: PathBuf, json: bool) -> Result<()> {
    let mut destination = Destination::open(&path, "a backup is binary and holds the key")?;
    let (file, would_overwrite) = (destination.file.try_clone()?, destination.would_overwrite());
    let older = destination.open_older();
    let work = async {
        // Asked first, since a recovery may end after the backup's moment.
        let status: StatusBody = client.get("/v1/admin/status").await?;
        let (summary, identity) = copy(client, file).await?;
        let recovery = (would_overwrite && status.recovering.is_some()).then(|| Doubt {
            why:
                "the server is recovering, and may still lack what the older backup has; back up again once it is ready"
                    .into(),
            suffix: ".recovering",
        });
        let loss = spawn_blocking(move || look_for_loss(older?, &identity)).await?;
        Ok((summary, look_for_damage(client).await.or(recovery).or(loss)))
    };
    let (BackupSummary { bytes, rows, segments, .. }, doubt) =
        unless_interrupted(work).await.context("no backup was made")?;
    let mut kept = String::new();
    if let Some(doubt) = doubt.as_ref().filter(|_| would_overwrite) {
        kept = format!("{} is kept as it was, because ", destination.name);
        destination.go_beside(doubt.suffix);
    }
    let (name, is_piped) = (destination.name.clone(), destination.is_standard_output());
    destination.finish()?;

    tell!("wrote a backup of {} to {name}; it holds {HOLDS}, so keep it as secret as the key", size(bytes));
    let file = if kept.is_empty() { path.to_string_lossy() } else { name.into() };
    let report =
        serde_json::json!({ "file": file, "bytes": bytes, "rows": rows, "segments": segments, "holds": HOLDS });
    match json {
        true if is_piped => tell!("{report}"),
        true => output::json(&report)?,
        false => {}
    }
    doubt.map_or(Ok(()), |doubt| Err(anyhow!("{kept}{}", doubt.why)))
}

/// History is copied as it is, so the backup has whatever damage the server had. This is checked after the copy,
/// which misses none that came meanwhile.
async fn look_for_damage(client: &mut Client) -> Option<Doubt> {
    let why = match verify::check(client, None, |_| {}).await {
        Ok(verdict) => format!(
            "what the new backup holds is damaged or broken: {}; `tidepost verify` says how to mend that",
            verdict.trouble()?
        ),
        Err(error) => {
            format!("what the new backup holds could not be checked ({error:#}); run `tidepost restore --check` on it")
        }
    };
    Some(Doubt { why, suffix: ".damaged" })
}

/// A server that has lost its data is ready again once its peers have given back what they have, which may be nothing.
/// Then the older backup may be the only copy.
fn look_for_loss(older: File, new: &Identity) -> Option<Doubt> {
    let (older, _) = Identity::read(BackupReader::start(older).ok()?).ok()?;
    // Either may have been changed since.
    let is_same_server = older.files.key == new.files.key || older.files.token == new.files.token;
    (is_same_server && !new.outline.continues(&older.outline)).then(|| Doubt {
        why: "the server has lost data since that was made, and may lack some of what it holds; restore it, or if nothing is missing, move it away".into(),
        suffix: ".after-loss",
    })
}

async fn copy(client: &mut Client, file: File) -> Result<(BackupSummary, Identity)> {
    let download = client.download(Call::new(Method::GET, "/v1/admin/backup?report=true")).await?;
    let tee = Tee { runtime: Handle::current(), download, piece: Bytes::new(), file };
    let check = || {
        let (identity, rest) = Identity::read(BackupReader::start(tee)?)?;
        Ok((rest.check()?, identity))
    };
    spawn_blocking(check).await?.map_err(|error| match error {
        BackupError::Unreadable(_) | BackupError::Unfinished(_) => error.into(),
        BackupError::Cut(at) => {
            anyhow!("the server's answer ended early, at byte {at}; look at its log, and try again")
        }
        _ => anyhow::Error::from(error).context("the server's answer cannot be used"),
    })
}
