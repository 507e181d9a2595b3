//! `tidepost feed`.

use anyhow::{Result, ensure};
use axum::http::Response;
use bytes::Bytes;
use serde_json::value::RawValue;

use super::follow::Pages;
use super::read::{PAGE, write_json};
use crate::api::MOST_RECORDS;
use crate::api::shapes::{FeedBody, FeedOrder};
use crate::cli::Feed;
use crate::client::{Client, escaped, parsed};
use crate::failure::WrongUsage;
use crate::output::{self, count, tell};
use crate::pattern::StreamPattern;

pub(super) async fn run(client: &mut Client, Feed { streams, after, follow, order }: Feed) -> Result<()> {
    let (streams, mut pages) = (escaped(streams.unwrap_or_else(StreamPattern::all)), Pages::new(follow));
    if order == FeedOrder::Lamport {
        let why = "a late arrival may sort anywhere in the Lamport order, so it cannot be resumed or followed; \
                   leave out --after and --follow, or --order";
        ensure!(after.is_none() && !follow, WrongUsage(why.into()));
        let response =
            pages.next(client, &format!("/v1/feed?order=lamport&match={streams}&limit={MOST_RECORDS}")).await?;
        let page = print(&response)?;
        if !page.up_to_date {
            let first = count(page.records.len() as u64, "record");
            tell!("warning: this order is cut short after its first {first}; choose fewer streams with --match");
        }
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
    output::records(&text).map(|()| page)
}
