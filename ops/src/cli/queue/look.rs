//! `tidepost queue list`, `show` and `shape`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::http::Method;
use tidepost_wire::{ContentType, DeltaId};

use super::query;
use crate::base::output::{self, Listing, age, count, size, tell};
use crate::cli::args::Filter;
use crate::cli::read::write_data;
use crate::client::Client;
use crate::schema::{AGE_LIMITS_S, Content, QueueDetail, QueueEntry, QueueState, ShapeRow, StatusBody};

/// The streams that a shape counts apart. Any more share a row for each queue.
const STREAMS_COUNTED: usize = 200_000;
/// The rows by stream that a table shows.
const STREAMS_SHOWN: usize = 40;
const OTHER_STREAMS: &str = "(others)";

fn seconds(seconds: u64) -> String {
    age(Duration::from_secs(seconds))
}

fn nothing(filter: &Filter) -> &'static str {
    match query(filter).as_str() {
        "" => "nothing is queued",
        "dead=true&" => "there are no dead letters",
        _ => "nothing that is queued passes these filters",
    }
}

pub(super) async fn list(client: &mut Client, filter: &Filter, limit: Option<usize>, json: bool) -> Result<()> {
    let mut listing = Listing::new(["ID", "PEER", "STREAM", "STATE", "AGE", "REASON"], json);
    let row = |entry: &QueueEntry| {
        let (state, reason) = (entry.state.word().into(), entry.reason.clone().unwrap_or_default());
        [entry.id.clone(), entry.peer.to_string(), entry.stream.clone(), state, seconds(entry.age_s), reason]
    };
    let mut room = limit.unwrap_or(usize::MAX);
    let each = |mut page: Vec<QueueEntry>| {
        page.truncate(room);
        room -= page.len();
        listing.page(&page, row)?;
        Ok(if room == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    client.pages_until(Method::GET, &format!("/v1/admin/queue?{}", query(filter)), each).await?;
    listing.finish(nothing(filter))
}

pub(super) async fn show(client: &mut Client, id: DeltaId, payload: bool, json: bool) -> Result<()> {
    let detail: QueueDetail = client.get(format!("/v1/admin/queue/{id}?payload={payload}")).await?;
    if let (true, Some(damage)) = (payload, &detail.damage) {
        bail!("the records of {id} cannot be read: {damage}");
    }
    if json {
        return output::json(&detail);
    }
    let Some(records) = &detail.payload else {
        return describe(&client.get("/v1/admin/status").await?, &detail);
    };
    let content_type = detail.content.and_then(|content| content.content_type).unwrap_or_else(ContentType::binary);
    let mut text = Vec::new();
    records.iter().try_for_each(|record| write_data(&mut text, record, &content_type))?;
    output::records(&text)
}

fn describe(status: &StatusBody, QueueDetail { entry, may_drop, content, damage, .. }: &QueueDetail) -> Result<()> {
    let QueueEntry { id, peer, stream, state, age_s, reason } = entry;
    let mut lines = vec![("id", id.clone()), ("stream", stream.clone())];
    let place = match state {
        QueueState::Outbound => {
            format!("outbound to {peer}, {}", if *may_drop { "never sent" } else { "perhaps sent" })
        }
        QueueState::Unsettled => format!("unsettled: on the disk of {peer}, with no outcome yet"),
        QueueState::Inbound => format!("inbound from {peer}, not yet committed"),
        QueueState::Dead => "dead".into(),
    };
    lines.extend([("state", place), ("age", seconds(*age_s))]);
    if let Some(Content { change, content_type, records, bytes, has_idempotency_key, conditions }) = content {
        let key = has_idempotency_key.then_some("with an idempotency key");
        let terms: Vec<_> = [change].into_iter().chain(conditions).map(String::as_str).chain(key).collect();
        lines.push(("change", terms.join(", ")));
        let records = |kind| format!("{} of {kind}, {}", count((*records).into(), "record"), size(*bytes));
        lines.extend(content_type.as_ref().map(|kind| ("holds", records(kind))));
    }
    lines.extend(damage.clone().map(|damage| ("damage", damage)));
    lines.extend(reason.clone().map(|reason| ("reason", reason)));
    if damage.is_some() && *may_drop {
        lines.push(("next", format!("submit it again from its source, and run `tidepost queue drop {id}`")));
    } else if reason.is_some() {
        lines.push((
            "next",
            format!("mend the cause and run `tidepost queue requeue {id}`, or `tidepost queue drop {id}`"),
        ));
    } else {
        for finding in status.findings.iter().filter(|finding| finding.blocks && finding.is_about(Some(peer))) {
            lines.extend([("reason", finding.what.clone()), ("next", finding.next.clone())]);
        }
    }
    lines.iter().try_for_each(|(name, value)| output::line(format_args!("{name:<8}{value}")))
}

pub(super) async fn shape(client: &mut Client, filter: &Filter, by_stream: bool, json: bool) -> Result<()> {
    let mut sums = BTreeMap::<_, ShapeRow>::new();
    let add = |page: Vec<ShapeRow>| {
        for mut row in page {
            let mut key = (row.peer.clone(), row.state, row.stream.clone());
            if sums.len() >= STREAMS_COUNTED && !sums.contains_key(&key) {
                (key.2, row.stream) = (Some(OTHER_STREAMS.into()), Some(OTHER_STREAMS.into()));
            }
            let Some(sum) = sums.get_mut(&key) else {
                sums.insert(key, row);
                continue;
            };
            (sum.total, sum.oldest_age_s) = (sum.total + row.total, sum.oldest_age_s.max(row.oldest_age_s));
            sum.ages.iter_mut().zip(row.ages).for_each(|(sum, more)| *sum += more);
        }
        Ok(())
    };
    client.pages(&format!("/v1/admin/queue/shape?by_stream={by_stream}&{}", query(filter)), add).await?;
    let mut rows: Vec<_> = sums.into_values().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.total));
    if json {
        return output::json(&serde_json::json!({ "age_limits_s": AGE_LIMITS_S, "rows": rows }));
    }
    let hidden = if by_stream { rows.split_off(STREAMS_SHOWN.min(rows.len())) } else { Vec::new() };
    let first = if by_stream { "STREAM" } else { "PEER" };
    let header = [first, "QUEUE", "TOTAL", "<10s", "<1m", "<10m", "<1h", "<6h", "<1d", "<7d", "OLDER"];
    let mut listing = Listing::new(header, false);
    listing.page(&rows, |row| {
        std::array::from_fn(|column| match column {
            0 => row.stream.clone().unwrap_or_else(|| row.peer.to_string()),
            1 => row.state.word().into(),
            2 => row.total.to_string(),
            _ => row.ages[column - 3].to_string(),
        })
    })?;
    listing.finish(nothing(filter))?;
    if !hidden.is_empty() {
        let deltas = count(hidden.iter().map(|row| row.total).sum(), "delta");
        tell!("and {deltas} in {}; --json gives them all", count(hidden.len() as u64, "more row"));
    }
    let status: StatusBody = client.get("/v1/admin/status").await?;
    let is_chosen = |name| filter.peer.as_ref().is_none_or(|peer| peer == name);
    for peer in status.peers.iter().filter(|peer| peer.follower_lag > 0 && is_chosen(&peer.name)) {
        tell!(
            "besides, {} has yet to copy {} of the streams hosted here",
            peer.name,
            count(peer.follower_lag, "delta")
        );
    }
    Ok(())
}
