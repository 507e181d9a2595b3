//! `tidepost bundle`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::http::Method;
use bytes::Bytes;
use futures_util::StreamExt;
use tidepost_replicator::Mode;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::args::{BundleCommand, Export};
use super::common::files::{Destination, open_input};
use super::common::interruption::unless_interrupted;
use crate::base::blocking::Blocking;
use crate::base::failure::NotDone;
use crate::base::output::{self, count, listed, size, tell};
use crate::client::{Call, Client, parsed, succeeded};
use crate::schema::{ExportReport, Exported, Imported, ProblemBody};

/// A bundle is read in pieces of this size, and this many ahead of the server.
const PIECE_BYTES: usize = 256 << 10;
const PIECES_AHEAD: usize = 4;
const POLL: Duration = Duration::from_millis(10);

pub(super) async fn run(client: &mut Client, command: BundleCommand, json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    match command {
        BundleCommand::Export(options) => export(client, options, json).await,
        BundleCommand::Import { file } => import(client, &file, json).await,
    }
}

/// "2 deltas and 5 outcomes", unless there is nothing.
fn contents(deltas: u64, outcomes: u64, history: u64) -> Option<String> {
    let parts = [
        (deltas, count(deltas, "delta")),
        (outcomes, count(outcomes, "outcome")),
        (history, format!("{} of history", count(history, "delta"))),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|(number, _)| *number > 0).map(|(_, words)| words).collect();
    (!parts.is_empty()).then(|| listed(&parts))
}

async fn export(client: &mut Client, Export { peer, file, max_bytes, all }: Export, json: bool) -> Result<()> {
    let destination = Destination::open(&file, "a bundle is binary")?;
    let (name, is_piped) = (destination.name.clone(), destination.is_standard_output());
    let limit = max_bytes.map_or(String::new(), |bytes| format!("&max_bytes={bytes}"));
    let call = Call::new(Method::POST, format!("/v1/admin/bundle/export?peer={peer}&all={all}&report=true{limit}"));
    let copied = copy(client, call, Arc::new(destination.file.try_clone()?));
    let exported = unless_interrupted(copied).await.context("no bundle was made")?;
    destination.finish()?;

    let Exported { deltas, outcomes, history, bytes, partial, damaged } = exported;
    let holds = contents(deltas, outcomes, history).unwrap_or("only this server's marks".into());
    tell!("wrote a bundle of {} for {peer} to {name}, with {holds}", size(bytes));
    if partial {
        tell!(
            "--max-bytes left some out; export the next part, without --all, once a bundle from {peer} has come back"
        );
    }
    let mut report = serde_json::to_value(exported)?;
    (report["for"], report["file"]) = (peer.as_str().into(), file.to_string_lossy().into());
    match json {
        true if is_piped => tell!("{report}"),
        true => output::json(&report)?,
        false => {}
    }
    ensure!(
        !damaged,
        "the bundle lacks what is damaged here, and what waits behind that; `tidepost verify` says how to mend it"
    );
    Ok(())
}

/// Writes all of the answer but the report at its end.
async fn copy(client: &mut Client, call: Call, file: Arc<File>) -> Result<Exported> {
    let (mut download, mut held) = (client.download(call).await?, Vec::new());
    while let Some(piece) = download.next().await {
        held.extend_from_slice(&piece?);
        let tail = held.split_off(held.len().saturating_sub(ExportReport::BYTES));
        let (file, ready) = (file.clone(), std::mem::replace(&mut held, tail));
        let written = spawn_blocking(move || Blocking(file).write_all(&ready)).await?;
        written.context("it could not be written; check the free space or the pipe's reader, or give --max-bytes")?;
    }
    match serde_json::from_slice(&held).context("the server's answer ended early; look at its log, and try again")? {
        ExportReport::Exported(exported) => Ok(exported),
        ExportReport::Error(cause) => bail!(cause),
    }
}

async fn import(client: &mut Client, path: &Path, json: bool) -> Result<()> {
    let (name, input) = open_input(path, "bundle", "tidepost bundle export")?;
    let ((sender, pieces), unreadable) = (mpsc::channel(PIECES_AHEAD), Arc::new(OnceLock::new()));
    let failure = unreadable.clone();
    // To the server, a failure to read is a cut. The sender outlives the note of it, so that is there by the answer.
    std::thread::spawn(move || send_pieces(Blocking(input), &sender).map_err(|error| failure.set(error)));
    let call = Call::new(Method::POST, "/v1/admin/bundle/import").header("content-type", "application/octet-stream");
    let upload = async {
        // A pipe may be silent for any time at its start, and must not keep a stopped server's data open meanwhile.
        while pieces.is_empty() && !pieces.is_closed() {
            tokio::time::sleep(POLL).await;
        }
        client.upload(call, pieces).await
    };
    let response = unless_interrupted(upload).await?;

    let (imported, result) = match succeeded(&response) {
        Ok(()) => (Some(parsed(&response)?), Ok(())),
        failed => (serde_json::from_slice(response.body()).ok().and_then(|body: ProblemBody| body.imported), failed),
    };
    let result = match unreadable.get() {
        Some(error) => Err(anyhow::anyhow!("it could not be read ({error}); use another copy")),
        None => result,
    };
    if let Some(imported) = &imported {
        describe(imported, result.is_ok());
        if json {
            let mut report = serde_json::to_value(imported)?;
            report["error"] = result.as_ref().err().map(|why| format!("{why:#}")).into();
            output::json(&report)?;
        }
    }
    let is_begun = imported.as_ref().is_some_and(|imported| imported.from.is_some());
    result.with_context(|| format!("{name} was not imported{}", if is_begun { " to its end" } else { "" }))?;
    match imported.map_or(0, |imported| imported.left + imported.refused) {
        0 => Ok(()),
        untaken => Err(NotDone(format!("{name} was imported but for {}", count(untaken, "delta"))).into()),
    }
}

fn send_pieces(mut input: impl Read, pieces: &mpsc::Sender<Bytes>) -> io::Result<()> {
    let mut buffer = vec![0; PIECE_BYTES];
    loop {
        match input.read(&mut buffer) {
            Ok(length) if length > 0 && pieces.blocking_send(Bytes::copy_from_slice(&buffer[..length])).is_ok() => {}
            ended => return ended.map(drop),
        }
    }
}

fn describe(imported: &Imported, is_whole: bool) {
    let Imported {
        from: Some(from),
        deltas,
        outcomes,
        history,
        carried,
        waiting,
        known,
        left,
        stale,
        refused,
        reason,
        answered,
        old,
    } = imported
    else {
        return;
    };
    let new = match contents(*deltas, *outcomes, *history) {
        Some(new) => format!("; new here: {new}"),
        None if [carried, waiting, left, stale, refused] == [&0; 5] && !answered => "; nothing was new".into(),
        None => String::new(),
    };
    let what = if is_whole { "a bundle" } else { "the start of a bundle" };
    tell!("imported {what} from {from}{new}");
    if *old {
        tell!("it is no newer than one that was imported before");
    }
    if *answered {
        tell!(
            "it answers a question about what was lost here; until `tidepost status` is clear, export for {from} again"
        );
    }
    let refusal = format!("refused: {}", output::plain_line(reason.as_deref().unwrap_or_default()));
    let rest = [
        (carried, "kept for other servers"),
        (waiting, "kept until they can be taken, as when a gap before them is filled"),
        (known, "here already, or no longer needed"),
        (left, "left for want of room; run `tidepost status`, and import it again later"),
        (stale, "sent before their host lost data; they come again once a bundle from here has reached their sender"),
        (refused, &refusal),
    ];
    for (deltas, fate) in rest.into_iter().filter(|(deltas, _)| **deltas > 0) {
        tell!("  {}: {fate}", count(*deltas, "delta"));
    }
}
