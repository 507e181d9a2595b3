//! The commands that list: `peer list`, `token list`, `streams` and `verify`.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::api::shapes::{PeerEntry, StreamEntry, TokenEntry, VerifyEntry};
use crate::client::{Client, escaped};
use crate::config::duration_text;
use crate::output::{Listing, count, tell};

/// The characters of a hash that a table shows.
const SHORT_HASH: usize = 16;

fn short(hash: &str) -> String {
    hash.chars().take(SHORT_HASH).collect()
}

fn joined(items: &[impl ToString]) -> String {
    if items.is_empty() { "-".into() } else { items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ") }
}

pub(super) async fn peers(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["PEER", "ADDRESS", "READ", "APPEND", "WRITE", "FOLLOW", "OFFLINE", "KEY"], json);
    listing.page(&client.get::<Vec<PeerEntry>>("/v1/admin/peers").await?, |peer| {
        let [read, append, write, follow] =
            [&peer.read, &peer.append, &peer.write, &peer.follow].map(|list| joined(list));
        let offline = Duration::try_from_secs_f64(peer.expect_offline_s).ok().filter(|time| !time.is_zero());
        let offline = offline.map_or("-".into(), duration_text);
        [peer.name.to_string(), joined(&peer.address), read, append, write, follow, offline, peer.key.clone()]
    })?;
    listing.finish("there are no peers; add one with `tidepost peer add`")
}

pub(super) async fn tokens(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["TOKEN", "READ", "APPEND", "WRITE"], json);
    listing.page(&client.get::<Vec<TokenEntry>>("/v1/admin/tokens").await?, |token| {
        [token.name.to_string(), joined(&token.read), joined(&token.append), joined(&token.write)]
    })?;
    listing.finish("there are no tokens but admin.token; add one with `tidepost token add`")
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

/// What a check of the history found.
pub(super) struct Verdict {
    pub(super) streams: u64,
    pub(super) records: u64,
    /// How many streams failed, and why the first did.
    pub(super) damage: Option<String>,
}

/// The check of `verify`, which `restore` runs too. It prints nothing, and shows each page to `show`.
pub(super) async fn check_history(
    client: &mut Client,
    stream: Option<String>,
    mut show: impl FnMut(&[VerifyEntry]),
) -> Result<Verdict> {
    let path =
        format!("/v1/admin/verify?{}", stream.map_or(String::new(), |stream| format!("stream={}&", escaped(stream))));
    let (mut streams, mut records, mut failed, mut first_failure) = (0, 0, 0, None);
    let each = |page: Vec<VerifyEntry>| {
        for entry in &page {
            (streams, records, failed) = (streams + 1, records + entry.records, failed + u64::from(!entry.ok));
            first_failure =
                first_failure.take().or_else(|| Some(format!("{}: {}", entry.stream, entry.error.as_ref()?)));
        }
        show(&page);
        Ok(())
    };
    client.pages(&path, each).await?;
    let damage = (failed > 0).then(|| {
        format!("{failed} of {} failed, first {}", count(streams, "stream"), first_failure.unwrap_or_default())
    });
    Ok(Verdict { streams, records, damage })
}

pub(super) async fn verify(client: &mut Client, stream: Option<String>, json: bool) -> Result<()> {
    let mut listing = Listing::new(["STREAM", "VERSION", "HASH", "RESULT"], json);
    let row = |entry: &VerifyEntry| {
        let sound = if entry.signed { "ok" } else { "ok, but its host is no peer, so no signature was checked" };
        [
            entry.stream.clone(),
            entry.version.to_string(),
            short(&entry.hash),
            entry.error.clone().unwrap_or(sound.into()),
        ]
    };
    // The verdict is the exit status, so the check goes on even if nobody reads the table.
    let Verdict { streams, records, damage } =
        check_history(client, stream, |page| drop(listing.page(page, row))).await?;
    let finished = listing.finish("there are no streams");
    if let Some(damage) = damage {
        bail!(damage);
    }
    tell!(
        "verified {} in {}: every checksum, hash and signature holds",
        count(records, "record"),
        count(streams, "stream")
    );
    finished
}
