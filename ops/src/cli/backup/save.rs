//! `tidepost backup`, which downloads a snapshot from the server into a file or a pipe.
//!
//! The bytes are checked as they pass, and the server's history is verified afterwards, so the
//! command succeeds only with a whole backup of sound data. A whole backup is still *doubtful* if
//! its history is damaged, or if the server is recovering lost data or has lost some since the
//! older backup at that path was made. It then never replaces the older one: it is written beside
//! that, and the command fails.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use axum::http::Method;
use bytes::{Buf, Bytes};
use clap::Args;
use futures_util::StreamExt;
use tidepost_replicator::{
    BackupError, BackupOutline, BackupReader, BackupRest, BackupSummary, ServerFiles,
};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::CONTENTS;
use crate::base::blocking::Blocking;
use crate::base::output::tell;
use crate::base::wording::size;
use crate::cli::common::files::{Destination, OlderFile};
use crate::cli::common::interruption::unless_interrupted;
use crate::cli::common::verification::verify;
use crate::client::{Call, Client, Download};
use crate::schema::StatusBody;

/// The arguments of `tidepost backup`.
#[derive(Debug, Args)]
pub(crate) struct BackupArgs {
    /// Where to write the backup, or - for standard output
    file: PathBuf,
}

/// A blocking reader of a download, which also writes every byte to a file before giving it out.
struct Tee {
    runtime: Handle,
    download: Download,
    /// What has been written to the file and not yet read.
    unread: Bytes,
    file: File,
}

impl Read for Tee {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(piece) = self.runtime.block_on(self.download.next()) else { return Ok(0) };
            self.unread = piece.map_err(|why| io::Error::other(format!("{why:#}")))?;
            Blocking(&self.file).write_all(&self.unread).map_err(|error| {
                io::Error::other(format!(
                    "it could not be written ({error}); check the free space, or the pipe's reader"
                ))
            })?;
        }
        (&mut self.unread).reader().read(buffer)
    }
}

/// The start of a backup, which tells whose it is and whether it continues another.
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

/// Why a backup that is whole should still not be relied on.
struct Doubt {
    /// The cause and the remedy.
    why: String,
    /// What is added to the new file's name, if there is an older backup that must not be replaced.
    suffix: &'static str,
}

pub(crate) async fn run(client: &mut Client, args: BackupArgs, json: bool) -> Result<()> {
    let mut destination = Destination::open(&args.file, "a backup is binary and holds the key")?;
    let file = destination.file.try_clone()?;
    let older = destination.older_file();
    let has_older = older.is_some();
    let saved = unless_interrupted(save_and_check(client, file, older)).await;
    let (BackupSummary { bytes, rows, segments, .. }, doubt) =
        saved.context("no backup was made")?;

    let mut path = args.file.to_string_lossy().into_owned();
    let mut spared = String::new();
    if has_older && let Some(doubt) = &doubt {
        spared = format!("{} is kept as it was, because ", destination.name);
        destination.add_suffix(doubt.suffix);
        path = destination.name.clone();
    }
    let name = destination.name.clone();
    let report_channel = destination.report_channel();
    destination.finish()?;

    tell!(
        "wrote a backup of {} to {name}; it holds {CONTENTS}, so keep it as secret as the key",
        size(bytes)
    );
    if json {
        report_channel.print(&serde_json::json!({
            "file": path, "bytes": bytes, "rows": rows, "segments": segments, "holds": CONTENTS,
        }))?;
    }
    if let Some(doubt) = doubt {
        bail!("{spared}{}", doubt.why);
    }
    Ok(())
}

/// Writes a backup to `file`, and gives the gravest doubt about it, if there is one.
async fn save_and_check(
    client: &mut Client,
    file: File,
    older: Option<OlderFile>,
) -> Result<(BackupSummary, Option<Doubt>)> {
    // The status is fetched first, since a recovery that was under way at the snapshot may have
    // ended by the end of the download.
    let status: StatusBody = client.get("/v1/admin/status").await?;
    let (summary, identity) = download(client, file).await?;
    let recovery = (older.is_some() && status.recovering.is_some()).then(|| Doubt {
        why: "the server is recovering, and may still lack what the older backup has; back up \
              again once it is ready"
            .into(),
        suffix: ".recovering",
    });
    let loss = spawn_blocking(move || look_for_loss(older?.readable?, &identity)).await?;
    let damage = look_for_damage(client).await;
    Ok((summary, damage.or(recovery).or(loss)))
}

/// Verifies the server's history, since a backup copies it as it is, with any damage. This runs
/// after the download, so that it also finds damage that came during the download.
async fn look_for_damage(client: &mut Client) -> Option<Doubt> {
    let why = match verify(client, None, |_| {}).await {
        Ok(verification) => format!(
            "what the new backup holds is damaged or broken: {}; `tidepost verify` says how to \
             mend that",
            verification.failure()?
        ),
        Err(error) => format!(
            "what the new backup holds could not be checked ({error:#}); run \
             `tidepost restore --check` on it"
        ),
    };
    Some(Doubt { why, suffix: ".damaged" })
}

/// Finds out whether the server has lost data since the older backup was made.
///
/// Such a server is ready again once its peers have given back what they have, which may be
/// nothing. The older backup may then be the only copy. An older file that cannot be read as a
/// backup raises no doubt.
fn look_for_loss(older: File, new: &Identity) -> Option<Doubt> {
    let (older, _) = Identity::read(BackupReader::start(older).ok()?).ok()?;
    // Either the key or the admin token may have been replaced since.
    let is_same_server = older.files.key == new.files.key || older.files.token == new.files.token;
    (is_same_server && !new.outline.continues(&older.outline)).then(|| Doubt {
        why: "the server has lost data since that was made, and may lack some of what it holds; \
              restore it, or if nothing is missing, move it away"
            .into(),
        suffix: ".after-loss",
    })
}

/// Downloads a backup into `file`, and checks on the way that it is whole.
async fn download(client: &mut Client, file: File) -> Result<(BackupSummary, Identity)> {
    let download = client.download(Call::new(Method::GET, "/v1/admin/backup?report=true")).await?;
    let tee = Tee { runtime: Handle::current(), download, unread: Bytes::new(), file };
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
