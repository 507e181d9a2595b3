//! `tidepost bundle export` and `import`. A bundle is a file that carries replication traffic to
//! one peer, for servers that have no network between them. It holds deltas (writes) for that peer
//! to order, the outcomes of the peer's own deltas, and history for it to copy.
//!
//! The server makes and checks bundles. These commands only stream the bytes between the server and
//! a file or a pipe, and print the server's report. An export that fails leaves no file. An import
//! that fails keeps what it had already stored, and either can be repeated without harm.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::{Method, Response};
use bytes::Bytes;
use clap::{Args, Subcommand};
use futures_util::StreamExt;
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::common::files::{Destination, Input};
use super::common::interruption::unless_interrupted;
use crate::base::blocking::Blocking;
use crate::base::failure::NotDone;
use crate::base::output::{self, tell};
use crate::base::wording::{count, listed, size};
use crate::client::{Call, Client, check_success, parse_json};
use crate::config::parse_size;
use crate::schema::{ExportReport, Exported, Imported, ProblemBody};

/// An import reads the bundle in pieces of at most this size.
const PIECE_BYTES: usize = 256 << 10;
/// The most pieces that have been read and not yet sent to the server.
const PIECES_AHEAD: usize = 4;
/// How often an import looks whether its input has begun.
const POLL: Duration = Duration::from_millis(10);

/// The subcommands of `tidepost bundle`.
#[derive(Debug, Subcommand)]
pub(super) enum BundleCommand {
    /// Write everything that a peer is not known to have. Nothing leaves the queues, so it can be
    /// repeated
    Export(ExportArgs),
    /// Read a bundle that a peer wrote for this server
    Import {
        /// The bundle, or - for standard input
        file: PathBuf,
    },
}

/// The arguments of `tidepost bundle export`.
#[derive(Debug, Args)]
pub(super) struct ExportArgs {
    /// The peer that is to import the bundle
    #[arg(long = "for", value_name = "NAME")]
    peer: ServerName,
    /// Where to write the bundle, or - for standard output
    file: PathBuf,
    /// Stop at about this size. The rest can be exported once a bundle has come back from the peer
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<u64>,
    /// Also include what the peer is known to have
    #[arg(long)]
    all: bool,
}

pub(super) async fn run(client: &mut Client, command: BundleCommand, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    match command {
        BundleCommand::Export(args) => export(client, args, json).await,
        BundleCommand::Import { file } => import(client, &file, json).await,
    }
}

/// Words the counts that are not zero, as in "2 deltas and 5 outcomes", unless all are.
fn describe_contents(deltas: u64, outcomes: u64, history: u64) -> Option<String> {
    let mut parts = Vec::new();
    if deltas > 0 {
        parts.push(count(deltas, "delta"));
    }
    if outcomes > 0 {
        parts.push(count(outcomes, "outcome"));
    }
    if history > 0 {
        parts.push(format!("{} of history", count(history, "delta")));
    }
    (!parts.is_empty()).then(|| listed(&parts))
}

async fn export(client: &mut Client, args: ExportArgs, json: bool) -> Result<()> {
    let ExportArgs { peer, file, max_bytes, all } = args;
    let destination = Destination::open(&file, "a bundle is binary")?;
    let name = destination.name.clone();
    let report_channel = destination.report_channel();
    let limit = max_bytes.map_or(String::new(), |bytes| format!("&max_bytes={bytes}"));
    let call = Call::new(
        Method::POST,
        format!("/v1/admin/bundle/export?peer={peer}&all={all}&report=true{limit}"),
    );
    let download = download_bundle(client, call, Arc::new(destination.file.try_clone()?));
    let exported = unless_interrupted(download).await.context("no bundle was made")?;
    destination.finish()?;

    let contents = describe_contents(exported.deltas, exported.outcomes, exported.history);
    let contents = contents.unwrap_or("only this server's marks".into());
    tell!("wrote a bundle of {} for {peer} to {name}, with {contents}", size(exported.bytes));
    if exported.partial {
        tell!(
            "--max-bytes left some out; export the next part, without --all, once a bundle from \
             {peer} has come back"
        );
    }
    if json {
        let mut report = serde_json::to_value(&exported)?;
        report["for"] = peer.as_str().into();
        report["file"] = file.to_string_lossy().into();
        report_channel.print(&report)?;
    }
    ensure!(
        !exported.damaged,
        "the bundle lacks what is damaged here, and what waits behind that; `tidepost verify` says \
         how to mend it"
    );
    Ok(())
}

/// Writes the server's answer to `file`, but for the report of fixed size that ends it.
async fn download_bundle(client: &mut Client, call: Call, file: Arc<File>) -> Result<Exported> {
    let mut download = client.download(call).await?;
    // The newest bytes, which are held back since they may turn out to be the report.
    let mut tail = Vec::new();
    while let Some(piece) = download.next().await {
        let mut bytes = tail;
        bytes.extend_from_slice(&piece?);
        tail = bytes.split_off(bytes.len().saturating_sub(ExportReport::BYTES));
        let file = file.clone();
        spawn_blocking(move || Blocking(file).write_all(&bytes)).await?.context(
            "it could not be written; check the free space or the pipe's reader, or give \
             --max-bytes",
        )?;
    }
    let report = serde_json::from_slice(&tail);
    match report.context("the server's answer ended early; look at its log, and try again")? {
        ExportReport::Exported(exported) => Ok(exported),
        ExportReport::Error(cause) => bail!(cause),
    }
}

async fn import(client: &mut Client, path: &Path, json: bool) -> Result<()> {
    let Input { name, file } = Input::open(path, "bundle", "tidepost bundle export")?;
    let read_error = Arc::new(OnceLock::new());
    let response = unless_interrupted(upload_bundle(client, file, read_error.clone())).await?;

    let mut result = check_success(&response);
    let imported: Option<Imported> = if result.is_ok() {
        Some(parse_json(&response)?)
    } else {
        // A failed import says what it had stored until then.
        serde_json::from_slice(response.body()).ok().and_then(|body: ProblemBody| body.imported)
    };
    if let Some(error) = read_error.get() {
        result = Err(anyhow!("it could not be read ({error}); use another copy"));
    }
    if let Some(imported) = &imported {
        describe_import(
            imported,
            if result.is_ok() { "a bundle" } else { "the start of a bundle" },
        );
        if json {
            let mut report = serde_json::to_value(imported)?;
            report["error"] = result.as_ref().err().map(|why| format!("{why:#}")).into();
            output::json(&report)?;
        }
    }
    let is_begun = imported.as_ref().is_some_and(|imported| imported.from.is_some());
    let how_far = if is_begun { " to its end" } else { "" };
    result.with_context(|| format!("{name} was not imported{how_far}"))?;
    let untaken = imported.map_or(0, |imported| imported.left + imported.refused);
    ensure!(
        untaken == 0,
        NotDone(format!("{name} was imported but for {}", count(untaken, "delta")))
    );
    Ok(())
}

/// Streams `file` to the server, and gives its answer. A failure to read the file looks to the
/// server like a bundle that was cut short, so that failure is put into `read_error`.
async fn upload_bundle(
    client: &mut Client,
    file: File,
    read_error: Arc<OnceLock<io::Error>>,
) -> Result<Response<Bytes>> {
    let (sender, pieces) = mpsc::channel(PIECES_AHEAD);
    std::thread::spawn(move || {
        // The body ends only when `sender` is dropped, so the error is set before the answer comes.
        if let Err(error) = send_pieces(Blocking(file), &sender) {
            let _ = read_error.set(error);
        }
    });
    // A pipe may be silent for any time at its start, and must not keep a stopped server's data
    // open meanwhile.
    while pieces.is_empty() && !pieces.is_closed() {
        tokio::time::sleep(POLL).await;
    }
    let call = Call::new(Method::POST, "/v1/admin/bundle/import")
        .header("content-type", "application/octet-stream");
    client.upload(call, pieces).await
}

/// Reads `input` into the channel, until it ends or the server takes no more.
fn send_pieces(mut input: impl Read, pieces: &mpsc::Sender<Bytes>) -> io::Result<()> {
    let mut buffer = vec![0; PIECE_BYTES];
    loop {
        let length = input.read(&mut buffer)?;
        if length == 0 || pieces.blocking_send(Bytes::copy_from_slice(&buffer[..length])).is_err() {
            return Ok(());
        }
    }
}

/// Tells the user what became of the imported deltas. `what` is "a bundle" or "the start of a
/// bundle". Nothing is said of a bundle that did not get as far as proving who wrote it.
fn describe_import(imported: &Imported, what: &str) {
    let Some(from) = &imported.from else { return };
    let pending =
        [imported.carried, imported.waiting, imported.left, imported.stale, imported.refused];
    let new = match describe_contents(imported.deltas, imported.outcomes, imported.history) {
        Some(new) => format!("; new here: {new}"),
        None if pending.iter().all(|deltas| *deltas == 0) && !imported.answered => {
            "; nothing was new".into()
        }
        None => String::new(),
    };
    tell!("imported {what} from {from}{new}");
    if imported.old {
        tell!("it is no newer than one that was imported before");
    }
    if imported.answered {
        tell!(
            "it answers a question about what was lost here; until `tidepost status` is clear, \
             export for {from} again"
        );
    }
    let refusal =
        format!("refused: {}", output::plain_line(imported.reason.as_deref().unwrap_or_default()));
    let fates = [
        (imported.carried, "kept for other servers"),
        (imported.waiting, "kept until they can be taken, as when a gap before them is filled"),
        (imported.known, "here already, or no longer needed"),
        (imported.left, "left for want of room; run `tidepost status`, and import it again later"),
        (
            imported.stale,
            "sent before their host lost data; they come again once a bundle from here has reached \
             their sender",
        ),
        (imported.refused, &refusal),
    ];
    for (deltas, fate) in fates {
        if deltas > 0 {
            tell!("  {}: {fate}", count(deltas, "delta"));
        }
    }
}
