//! The commands on whole streams: `tidepost create`, `close`, `delete`, `forget` and `streams`.
//!
//! The first three are writes, which go to the stream's host, the one server that orders it.
//! `forget` only deletes this server's copy of a stream that is hosted elsewhere. `streams` lists
//! the streams that this server has. Both `delete` and `forget` ask first on a terminal, and have a
//! dry run.

use anyhow::Result;
use axum::http::{Method, StatusCode};
use clap::Args;
use tidepost_replicator::Mode;
use tidepost_wire::ContentType;

use super::common::cells::{list_cell, short_hash};
use super::common::flags::{Discarding, parse_stream};
use super::common::prompt::confirm;
use super::common::writes::{StreamChange, change_stream};
use crate::base::listing::Listing;
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::base::wording::{count, size};
use crate::client::{Call, Client, parse_json};
use crate::schema::{Forgotten, Page, StreamEntry};

/// The arguments of `tidepost create`.
#[derive(Debug, Args)]
pub(super) struct CreateArgs {
    /// NAME@HOST, or NAME for a stream at the default host
    #[arg(value_parser = parse_stream)]
    stream: String,
    #[arg(long, value_name = "TYPE", default_value = "application/json")]
    content_type: ContentType,
}

/// The arguments of `tidepost close`.
#[derive(Debug, Args)]
pub(super) struct CloseArgs {
    #[arg(value_parser = parse_stream)]
    stream: String,
}

/// The arguments of `tidepost delete` and of `tidepost forget`.
#[derive(Debug, Args)]
pub(super) struct DiscardArgs {
    #[arg(value_parser = parse_stream)]
    stream: String,
    #[command(flatten)]
    discarding: Discarding,
}

pub(super) async fn create(client: &mut Client, args: CreateArgs, json: bool) -> Result<()> {
    change_stream(client, &args.stream, StreamChange::Create(&args.content_type), json).await
}

pub(super) async fn close(client: &mut Client, args: CloseArgs, json: bool) -> Result<()> {
    change_stream(client, &args.stream, StreamChange::Close, json).await
}

pub(super) async fn delete(client: &mut Client, args: DiscardArgs, json: bool) -> Result<()> {
    let DiscardArgs { stream, discarding } = args;
    if discarding.dry_run || discarding.asks() {
        let path = format!("/v1/admin/streams?stream={}", escaped(&stream));
        let response = client.send(Call::new(Method::GET, path)).await?;
        // Only admin.token may list streams, but other tokens may delete one.
        let is_forbidden = response.status() == StatusCode::FORBIDDEN;
        let copy = if is_forbidden || response.status() == StatusCode::NOT_FOUND {
            None
        } else {
            parse_json::<Page<StreamEntry>>(&response)?.items.pop()
        };
        let what = match &copy {
            Some(entry) => format!("{} and its {}", entry.stream, count(entry.version, "record")),
            None if is_forbidden => format!("{stream} if this token may"),
            None => format!("{stream}, of which there is no copy here"),
        };
        if discarding.dry_run && json {
            return output::json(
                &serde_json::json!({ "stream": stream, "dry_run": true, "copy": copy }),
            );
        } else if discarding.dry_run {
            return output::line(format_args!(
                "would delete {what}, at its host and at every follower"
            ));
        }
        confirm(client, &format!("delete {what}, at its host and at every follower?")).await?;
    }
    change_stream(client, &stream, StreamChange::Delete, json).await
}

pub(super) async fn forget(client: &mut Client, args: DiscardArgs, json: bool) -> Result<()> {
    let DiscardArgs { stream, discarding } = args;
    let path = |dry_run| format!("/v1/admin/forget?stream={}&dry_run={dry_run}", escaped(&stream));
    let dry_run = true;
    let mut forgotten: Forgotten = client.post(path(dry_run)).await?;
    if discarding.asks() {
        confirm(client, &format!("this deletes {}. Go on?", describe_copy(&forgotten))).await?;
    }
    if !discarding.dry_run {
        client.open_for(Mode::Offline).await?;
        let dry_run = false;
        forgotten = client.post(path(dry_run)).await?;
    }
    if json {
        output::json(&forgotten)?;
    } else if discarding.dry_run {
        output::line(format_args!("would delete {}", describe_copy(&forgotten)))?;
    } else {
        tell!("deleted {}", describe_copy(&forgotten));
    }
    Ok(())
}

/// Says what `forget` deletes, and whether the stream then comes back.
fn describe_copy(copy: &Forgotten) -> String {
    let afterwards = if !copy.followed {
        "it is no longer both followed and granted, so it does not come back"
    } else if copy.broken.is_some() {
        "its host's history takes its place, which may lack these records and give their versions \
         to others, so its readers here must start again"
    } else {
        "it is still followed, so it is copied anew unless `tidepost peer set --follow` leaves it \
         out"
    };
    format!("the copy of {}, with {}; {afterwards}", copy.stream, count(copy.records, "record"))
}

/// Prints a row for each stream that is hosted or copied here, for `tidepost streams`.
pub(super) async fn list(client: &mut Client, json: bool) -> Result<()> {
    let mut listing = Listing::new(["STREAM", "VERSION", "STATE", "TYPE", "HASH", "SIZE"], json);
    let row = |entry: &StreamEntry| {
        [
            entry.stream.clone(),
            entry.version.to_string(),
            entry.state.clone(),
            list_cell(entry.content_type.as_slice()),
            short_hash(&entry.hash),
            size(entry.bytes),
        ]
    };
    client.pages("/v1/admin/streams?", |page| listing.page(&page, row)).await?;
    listing.finish("there are no streams; make one with `tidepost create`")
}
