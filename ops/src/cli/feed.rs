//! `tidepost feed`, which prints the committed records of many streams as lines of JSON. It changes
//! nothing.
//!
//! In the order of arrival at this server, the feed comes in pages, and a cursor can resume it. In
//! the order of the records' Lamport timestamps, which all servers agree on, it comes as one
//! download that cannot be resumed, since a record that arrives late may sort anywhere.

use anyhow::{Context, Result, ensure};
use axum::http::Method;
use clap::Args;
use futures_util::StreamExt;
use serde_json::value::RawValue;
use tidepost_replicator::FeedCursor;
use tokio::task::spawn_blocking;
use tokio::try_join;

use super::common::follow::Pager;
use super::common::records::write_json;
use crate::base::failure::WrongUsage;
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::client::{Call, Client, parse_json};
use crate::schema::pattern::StreamPattern;
use crate::schema::{FeedBody, FeedGap, FeedOrder};

/// The most records in one page. Each has much metadata, and small pages stay in the CPU's cache.
const PAGE_RECORDS: u64 = 4096;

/// The arguments of `tidepost feed`.
#[derive(Debug, Args)]
pub(super) struct FeedArgs {
    /// Only the streams that match this pattern, which may end in @HOST
    #[arg(long = "match", value_name = "PATTERN")]
    streams: Option<StreamPattern>,
    /// Start after the record that has this cursor
    #[arg(long, value_name = "CURSOR")]
    after: Option<FeedCursor>,
    /// Keep printing records as they commit
    #[arg(long, short)]
    follow: bool,
    #[arg(long, default_value = "arrival")]
    order: FeedOrder,
}

pub(super) async fn run(client: &mut Client, args: FeedArgs) -> Result<()> {
    let FeedArgs { streams, after, follow, order } = args;
    let pattern = escaped(streams.unwrap_or_else(StreamPattern::all));
    if order == FeedOrder::Lamport {
        let why = "a late arrival may sort anywhere in the Lamport order, so it cannot be resumed \
                   or followed; leave out --after and --follow, or --order";
        ensure!(after.is_none() && !follow, WrongUsage(why.into()));
        return print_in_lamport_order(client, &pattern).await;
    }
    let mut pager = Pager::new(follow);
    let mut cursor = after.unwrap_or_default().to_string();
    let mut last_page = Printable::default();
    while follow || !pager.is_up_to_date {
        let path =
            format!("/v1/feed?after={}&match={pattern}&limit={PAGE_RECORDS}", escaped(&cursor));
        // The server makes the next page while the last is printed. A failure of the printing ends
        // the wait for the server, and a failure of the server does not cut the printing short.
        let printing = async { spawn_blocking(move || last_page.print()).await? };
        let ((), response) = try_join!(printing, async { Ok(pager.next(client, &path).await) })?;
        let response = response?;
        let page: FeedBody<&RawValue> = parse_json(&response)?;
        let mut text = Vec::with_capacity(response.body().len());
        page.records.iter().for_each(|record| write_json(&mut text, record));
        last_page = Printable { text, gaps: page.gaps };
        cursor = page.cursor.unwrap_or(cursor);
        pager.is_up_to_date = page.up_to_date;
    }
    last_page.print()
}

/// Prints the whole feed in Lamport order. `pattern` must already be escaped for a URL.
async fn print_in_lamport_order(client: &mut Client, pattern: &str) -> Result<()> {
    let path = format!("/v1/feed?order=lamport&all=true&match={pattern}");
    let mut download = client.download(Call::new(Method::GET, path)).await?;
    // Only whole lines are printed, so that a terminal is never given part of a character.
    let mut unprinted = Vec::new();
    while let Some(piece) = download.next().await {
        let piece = piece.context("only the start of the order was printed; run it again")?;
        unprinted.extend_from_slice(&piece);
        let whole = unprinted.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        output::records(&unprinted[..whole])?;
        unprinted.drain(..whole);
    }
    ensure!(
        unprinted.is_empty(),
        "the server's answer ends within a line; upgrade it if it is of release 0.1"
    );
    Ok(())
}

/// What there is to print of one page.
#[derive(Default)]
struct Printable {
    text: Vec<u8>,
    /// The ranges of records that this server lacks for good.
    gaps: Vec<FeedGap>,
}

impl Printable {
    fn print(self) -> Result<()> {
        output::records(&self.text)?;
        for FeedGap { stream, gap } in &self.gaps {
            tell!("warning: {stream} lacks {gap} here, so the feed goes on without that");
        }
        Ok(())
    }
}
