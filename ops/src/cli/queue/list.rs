//! `tidepost queue list`, which prints a row for each queued delta (one write) and changes nothing.
//! A queue may be of any length, so each page is printed as it comes and none is kept.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use axum::http::Method;
use clap::Args;

use super::filter::Filter;
use crate::base::listing::Listing;
use crate::base::wording::age;
use crate::client::Client;
use crate::schema::QueueEntry;

/// The arguments of `tidepost queue list`.
#[derive(Debug, Args)]
pub(crate) struct ListArgs {
    #[command(flatten)]
    filter: Filter,
    /// Stop after this many deltas
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
}

pub(super) async fn run(client: &mut Client, args: ListArgs, json: bool) -> Result<()> {
    let mut listing = Listing::new(["ID", "PEER", "STREAM", "STATE", "AGE", "REASON"], json);
    let row = |entry: &QueueEntry| {
        [
            entry.id.clone(),
            entry.peer.to_string(),
            entry.stream.clone(),
            entry.state.word().into(),
            age(Duration::from_secs(entry.age_s)),
            entry.reason.clone().unwrap_or_default(),
        ]
    };
    let mut room = args.limit.map_or(usize::MAX, NonZeroUsize::get);
    let print_page = |mut page: Vec<QueueEntry>| {
        page.truncate(room);
        room -= page.len();
        listing.page(&page, row)?;
        Ok(if room == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    let path = format!("/v1/admin/queue?{}", args.filter.query());
    client.pages_until(Method::GET, &path, print_page).await?;
    listing.finish(args.filter.empty_message())
}
