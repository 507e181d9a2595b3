//! The commands that list: `peer list`, `token list` and `streams`.

use std::time::Duration;

use anyhow::Result;

use crate::base::output::Listing;
use crate::client::Client;
use crate::config::duration_text;
use crate::schema::{FollowFrom, PeerEntry, StreamEntry, TokenEntry};

/// The characters of a hash that a table shows.
const SHORT_HASH: usize = 16;

pub(super) fn short(hash: &str) -> String {
    hash.chars().take(SHORT_HASH).collect()
}

fn joined(items: &[impl ToString]) -> String {
    if items.is_empty() { "-".into() } else { items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ") }
}

pub(super) async fn peers(client: &mut Client, json: bool) -> Result<()> {
    let header = ["PEER", "ADDRESS", "VIA", "RELAY", "READ", "APPEND", "WRITE", "FOLLOW", "OFFLINE", "KEY"];
    let mut listing = Listing::new(header, json);
    let row = |peer: &PeerEntry| {
        let [read, append, write, follow] =
            [&peer.read, &peer.append, &peer.write, &peer.follow].map(|list| joined(list));
        let follow = if peer.follow_from == FollowFrom::Now { format!("{follow} (from now)") } else { follow };
        let offline = Duration::try_from_secs_f64(peer.expect_offline_s).ok().filter(|time| !time.is_zero());
        let offline = offline.map_or("-".into(), duration_text);
        let (via, relay) = (joined(&peer.via), if peer.relay { "yes" } else { "-" }.into());
        [
            peer.name.to_string(),
            joined(&peer.address),
            via,
            relay,
            read,
            append,
            write,
            follow,
            offline,
            peer.key.clone(),
        ]
    };
    client.pages("/v1/admin/peers?", |page| listing.page(&page, row)).await?;
    listing.finish("there are no peers; add one with `tidepost peer add`")
}

pub(super) async fn tokens(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["TOKEN", "READ", "APPEND", "WRITE"], json);
    let row =
        |token: &TokenEntry| [token.name.to_string(), joined(&token.read), joined(&token.append), joined(&token.write)];
    client.pages("/v1/admin/tokens?", |page| listing.page(&page, row)).await?;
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
