//! `tidepost feed`.

use anyhow::Result;
use serde_json::value::RawValue;
use tidepost_replicator::FeedCursor;

use super::follow::Pages;
use super::read::{PAGE, write_json};
use crate::api::shapes::FeedBody;
use crate::client::{Client, escaped, parsed};
use crate::output;
use crate::pattern::StreamPattern;

pub(super) async fn run(client: &mut Client, streams: StreamPattern, after: FeedCursor, follows: bool) -> Result<()> {
    let (mut pages, mut cursor) = (Pages::new(follows), after.to_string());
    while follows || !pages.is_up_to_date {
        let path = format!("/v1/feed?after={}&match={}&limit={PAGE}", escaped(&cursor), escaped(&streams));
        let response = pages.next(client, &path).await?;
        let (page, mut text): (FeedBody<&RawValue>, _) =
            (parsed(&response)?, Vec::with_capacity(response.body().len()));
        page.records.iter().for_each(|record| write_json(&mut text, record));
        output::records(&text)?;
        (cursor, pages.is_up_to_date) = (page.cursor, page.up_to_date);
    }
    Ok(())
}
