//! `tidepost feed`.

use anyhow::{Context, Result, ensure};
use axum::http::{Method, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::value::RawValue;

use super::args::Feed;
use super::common::follow::Pages;
use super::read::{PAGE, write_json};
use crate::base::failure::WrongUsage;
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::client::{Call, Client, parsed};
use crate::schema::pattern::StreamPattern;
use crate::schema::{FeedBody, FeedGap, FeedOrder};

pub(super) async fn run(client: &mut Client, Feed { streams, after, follow, order }: Feed) -> Result<()> {
    let (streams, mut pages) = (escaped(streams.unwrap_or_else(StreamPattern::all)), Pages::new(follow));
    if order == FeedOrder::Lamport {
        let why = "a late arrival may sort anywhere in the Lamport order, so it cannot be resumed or followed; \
                   leave out --after and --follow, or --order";
        ensure!(after.is_none() && !follow, WrongUsage(why.into()));
        let mut lines =
            client.download(Call::new(Method::GET, format!("/v1/feed?order=lamport&all=true&match={streams}"))).await?;
        // Only whole lines are printed, so that a terminal is never given part of a character.
        let mut unprinted = Vec::new();
        while let Some(piece) = lines.next().await {
            unprinted.extend_from_slice(&piece.context("only the start of the order was printed; run it again")?);
            let whole = unprinted.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            output::records(&unprinted[..whole])?;
            unprinted.drain(..whole);
        }
        ensure!(unprinted.is_empty(), "the server's answer ends within a line; upgrade it if it is of release 0.1");
        return Ok(());
    }
    let mut cursor = after.unwrap_or_default().to_string();
    while follow || !pages.is_up_to_date {
        let path = format!("/v1/feed?after={}&match={streams}&limit={PAGE}", escaped(&cursor));
        let response = pages.next(client, &path).await?;
        let page = print(&response)?;
        (cursor, pages.is_up_to_date) = (page.cursor.unwrap_or(cursor), page.up_to_date);
    }
    Ok(())
}

fn print(response: &Response<Bytes>) -> Result<FeedBody<&RawValue>> {
    let (page, mut text): (FeedBody<&RawValue>, _) = (parsed(response)?, Vec::with_capacity(response.body().len()));
    page.records.iter().for_each(|record| write_json(&mut text, record));
    output::records(&text)?;
    for FeedGap { stream, gap } in &page.gaps {
        tell!("warning: {stream} lacks {gap} here, so the feed goes on without that");
    }
    Ok(page)
}
