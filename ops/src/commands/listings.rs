//! The commands that list: `peer list`, `streams`, `queue list` and `verify`.

use anyhow::{Result, ensure};
use tidepost_wire::ServerName;

use crate::api::shapes::{PeerEntry, QueueEntry, StreamEntry, VerifyEntry};
use crate::client::{Client, escaped};
use crate::output::{Listing, age, count, tell};

/// The characters of a hash that a table shows.
const SHORT_HASH: usize = 16;

fn short(hash: &str) -> String {
    hash.chars().take(SHORT_HASH).collect()
}

fn joined(items: &[impl ToString]) -> String {
    if items.is_empty() { "-".into() } else { items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ") }
}

pub(super) async fn peers(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["PEER", "ADDRESS", "READ", "APPEND", "WRITE", "FOLLOW", "KEY"], json);
    listing.page(&client.get::<Vec<PeerEntry>>("/v1/admin/peers").await?, |peer| {
        let [read, append, write, follow] =
            [&peer.read, &peer.append, &peer.write, &peer.follow].map(|list| joined(list));
        [peer.name.to_string(), joined(&peer.address), read, append, write, follow, peer.key.clone()]
    })?;
    listing.finish("there are no peers; add one with `tidepost peer add`")
}

pub(super) async fn streams(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["STREAM", "VERSION", "STATE", "TYPE", "HASH"], json);
    let row = |entry: &StreamEntry| {
        let content_type = joined(entry.content_type.as_slice());
        [entry.stream.clone(), entry.version.to_string(), entry.state.clone(), content_type, short(&entry.hash)]
    };
    client.pages("/v1/admin/streams?", |page| listing.page(&page, row)).await?;
    listing.finish("there are no streams; make one with `tidepost create`")
}

pub(super) async fn queue(
    client: &mut Client,
    peer: Option<ServerName>,
    stream: Option<String>,
    dead: bool,
    json: bool,
) -> Result<()> {
    let mut path = format!("/v1/admin/queue?dead={dead}&");
    path.extend(peer.map(|peer| format!("peer={peer}&")));
    path.extend(stream.map(|pattern| format!("stream={}&", escaped(pattern))));
    let mut listing = Listing::new(["ID", "PEER", "STREAM", "STATE", "AGE", "REASON"], json);
    let row = |entry: &QueueEntry| {
        let (age, reason) = (age(entry.age_s as f64), entry.reason.clone().unwrap_or_default());
        [entry.id.clone(), entry.peer.to_string(), entry.stream.clone(), entry.state.clone(), age, reason]
    };
    client.pages(&path, |page| listing.page(&page, row)).await?;
    listing.finish(if dead { "there are no dead letters" } else { "nothing is queued" })
}

pub(super) async fn verify(client: &mut Client, stream: Option<String>, json: bool) -> Result<()> {
    let path =
        format!("/v1/admin/verify?{}", stream.map_or(String::new(), |stream| format!("stream={}&", escaped(stream))));
    let mut listing = Listing::new(["STREAM", "VERSION", "HASH", "RESULT"], json);
    let (mut streams, mut records, mut failed, mut first_failure) = (0, 0, 0, None);
    let row = |entry: &VerifyEntry| {
        let sound = if entry.signed { "ok" } else { "ok, but its host is no peer, so no signature was checked" };
        [
            entry.stream.clone(),
            entry.version.to_string(),
            short(&entry.hash),
            entry.error.clone().unwrap_or(sound.into()),
        ]
    };
    let each = |page: Vec<VerifyEntry>| {
        for entry in &page {
            (streams, records, failed) = (streams + 1, records + entry.records, failed + u64::from(!entry.ok));
            first_failure =
                first_failure.take().or_else(|| Some(format!("{}: {}", entry.stream, entry.error.as_ref()?)));
        }
        // The verdict is the exit status, so the check goes on even if nobody reads the table.
        let _ = listing.page(&page, row);
        Ok(())
    };
    client.pages(&path, each).await?;
    let finished = listing.finish("there are no streams");
    ensure!(
        failed == 0,
        "{failed} of {} failed, first {}",
        count(streams, "stream"),
        first_failure.unwrap_or_default()
    );
    tell!(
        "verified {} in {}: every checksum, hash and signature holds",
        count(records, "record"),
        count(streams, "stream")
    );
    finished
}
