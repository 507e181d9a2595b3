//! `tidepost queue shape`, which counts queued deltas (writes) by age, for each peer or stream, and
//! changes nothing. The server counts one stretch of its queues for each page, and this command
//! adds the pages up. Its memory is bounded however many streams have something queued.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use tidepost_wire::ServerName;

use super::filter::Filter;
use crate::base::listing::Listing;
use crate::base::output::{self, tell};
use crate::base::wording::count;
use crate::client::Client;
use crate::schema::{AGE_LIMITS_S, QueueState, ShapeRow, StatusBody};

/// The most rows that are counted apart. Any further streams share one row for each peer and queue.
const MAX_ROWS_COUNTED: usize = 200_000;
/// The most rows that the table shows with `--by-stream`.
const MAX_STREAMS_SHOWN: usize = 40;
/// What stands in place of a stream's name in a shared row.
const OTHER_STREAMS: &str = "(others)";

/// The arguments of `tidepost queue shape`.
#[derive(Debug, Args)]
pub(crate) struct ShapeArgs {
    #[command(flatten)]
    filter: Filter,
    /// Give each stream a row, the fullest first
    #[arg(long)]
    by_stream: bool,
}

/// What the deltas of one row have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey {
    peer: ServerName,
    state: QueueState,
    /// `None` without `--by-stream`.
    stream: Option<String>,
}

impl RowKey {
    fn of(row: &ShapeRow) -> Self {
        Self { peer: row.peer.clone(), state: row.state, stream: row.stream.clone() }
    }
}

pub(super) async fn run(client: &mut Client, args: ShapeArgs, json: bool) -> Result<()> {
    let ShapeArgs { filter, by_stream } = args;
    let mut sums = BTreeMap::new();
    let add_page = |page: Vec<ShapeRow>| {
        for row in page {
            add_row(&mut sums, row);
        }
        Ok(())
    };
    client
        .pages(&format!("/v1/admin/queue/shape?by_stream={by_stream}&{}", filter.query()), add_page)
        .await?;
    let mut rows: Vec<_> = sums.into_values().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.total));
    if json {
        return output::json(&serde_json::json!({ "age_limits_s": AGE_LIMITS_S, "rows": rows }));
    }

    let hidden =
        if by_stream { rows.split_off(MAX_STREAMS_SHOWN.min(rows.len())) } else { Vec::new() };
    let first = if by_stream { "STREAM" } else { "PEER" };
    let header =
        [first, "QUEUE", "TOTAL", "<10s", "<1m", "<10m", "<1h", "<6h", "<1d", "<7d", "OLDER"];
    let json = false;
    let mut listing = Listing::new(header, json);
    listing.page(&rows, |row| {
        std::array::from_fn(|column| match column {
            0 => row.stream.clone().unwrap_or_else(|| row.peer.to_string()),
            1 => row.state.word().into(),
            2 => row.total.to_string(),
            _ => row.ages[column - 3].to_string(),
        })
    })?;
    listing.finish(filter.empty_message())?;
    if !hidden.is_empty() {
        let deltas = count(hidden.iter().map(|row| row.total).sum(), "delta");
        tell!("and {deltas} in {}; --json gives them all", count(hidden.len() as u64, "more row"));
    }
    mention_follower_lag(client, filter.peer.as_ref()).await
}

/// Adds one page's row to the sum for its peer, queue and stream.
fn add_row(sums: &mut BTreeMap<RowKey, ShapeRow>, mut row: ShapeRow) {
    if sums.len() >= MAX_ROWS_COUNTED && !sums.contains_key(&RowKey::of(&row)) {
        row.stream = Some(OTHER_STREAMS.into());
    }
    let key = RowKey::of(&row);
    let Some(sum) = sums.get_mut(&key) else {
        sums.insert(key, row);
        return;
    };
    sum.total += row.total;
    sum.oldest_age_s = sum.oldest_age_s.max(row.oldest_age_s);
    for (sum, more) in sum.ages.iter_mut().zip(row.ages) {
        *sum += more;
    }
}

/// Tells what followers, the peers that copy this server's streams, have yet to get. That is sent
/// straight from the streams' history, so no queue shows it.
async fn mention_follower_lag(client: &mut Client, only: Option<&ServerName>) -> Result<()> {
    let status: StatusBody = client.get("/v1/admin/status").await?;
    for peer in &status.peers {
        if peer.follower_lag > 0 && only.is_none_or(|only| *only == peer.name) {
            let deltas = count(peer.follower_lag, "delta");
            tell!("besides, {} has yet to copy {deltas} of the streams hosted here", peer.name);
        }
    }
    Ok(())
}
