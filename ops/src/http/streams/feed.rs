//! `/v1/feed`: the committed records of all streams, in the order in which they committed here or by Lamport stamp.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use tidepost_replicator::{Changes, Enough, FeedCursor, FeedRun};
use tidepost_wire::StreamRef;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};
use utoipa::{IntoParams, ToSchema};

use super::records::{Record, enough, size_of};
use crate::http::request::access::Access;
use crate::http::request::parts::{self, Params};
use crate::http::response::json::{json_answer, json_bytes};
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::pattern::StreamPattern;
use crate::schema::{FeedBody, FeedGap, FeedOrder, Gap};

/// What is encoded at a time of an answer with `all`.
const PART: Enough = Enough { records: 4096, bytes: 1 << 20 };

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct FeedParams {
    /// The `cursor` of a page or of a record. Without one, the feed starts at its beginning.
    after: Option<String>,
    /// A pattern, which may end in `@HOST`.
    #[serde(rename = "match")]
    #[param(value_type = Option<String>)]
    streams: Option<StreamPattern>,
    /// 1,000 by default, and at most 100,000.
    limit: Option<u64>,
    /// How long to wait for a record, such as `20s`. At most 5 minutes.
    wait: Option<String>,
    /// `arrival` by default. `lamport` is the same at all servers, and takes no `after`.
    #[param(inline)]
    order: Option<FeedOrder>,
    /// With `order=lamport`: every record in one answer, as JSON Lines. It takes no `limit` or `wait`.
    #[serde(default)]
    all: bool,
}

#[derive(Serialize, ToSchema)]
struct FeedRecord<'a> {
    stream: &'a str,
    #[serde(flatten)]
    record: Record<'a>,
    /// The place just after this record. Null with `order=lamport`.
    cursor: Option<String>,
    /// Only on the first record after a gap: the versions of its stream that this server lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    gap: Option<Gap>,
}

/// Read the records of all streams that the token may read, in the order in which they committed here or by Lamport stamp.
#[utoipa::path(
    get, path = "/v1/feed", operation_id = "readFeed",
    params(FeedParams),
    responses((
        status = 200, description = "A page, or with `all` a record on each line",
        content((FeedBody<FeedRecord> = "application/json"), (String = "application/x-ndjson")),
    )),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    access: Access,
    Params(params): Params<FeedParams>,
) -> Result<Response, Problem> {
    let after = params.after.filter(|after| !after.is_empty()).map(|after| after.parse::<FeedCursor>());
    let is_by_lamport = params.order == Some(FeedOrder::Lamport);
    if is_by_lamport && after.is_some() {
        return Err(Problem::bad_request(
            "order=lamport cannot be resumed, since a late arrival may sort anywhere in it; leave out after, or order",
        ));
    }
    if params.all && (!is_by_lamport || params.limit.is_some() || params.wait.is_some()) {
        return Err(Problem::bad_request(
            "all=true is for order=lamport, with no limit or wait; leave it out, or those",
        ));
    }
    let mut cursor = after.transpose().map_err(Problem::bad_request)?.unwrap_or_default();
    let (streams, enough) = (params.streams.unwrap_or_else(StreamPattern::all), enough(params.limit));
    let wanted = move |stream: &StreamRef| streams.matches(stream) && access.may_read(stream);
    if params.all {
        return all_by_lamport(server, wanted).await;
    }
    let (deadline, mut changes) = (Instant::now() + parts::wait(params.wait.as_deref())?, server.node.changes(None));
    if is_by_lamport {
        return by_lamport(&server, wanted, enough, (deadline, changes)).await;
    }
    loop {
        let turn = server.answers.turn().await;
        let page = server.node.feed(cursor, wanted.clone(), turn.enough(enough)).await?;
        if !page.runs.is_empty() || enough.records == 0 {
            let read = size_of(page.runs.iter().flat_map(FeedRun::deltas));
            return Ok(json_answer(
                turn.encode(read, || encoded(&page.runs, Some(page.cursor), page.is_up_to_date)).await?,
            ));
        }
        drop(turn);
        cursor = page.cursor;
        if page.is_up_to_date && !matches!(timeout_at(deadline, changes.next()).await, Ok(Ok(()))) {
            return Ok(json_answer(encoded(&[], Some(cursor), true)?.into()));
        }
    }
}

/// The page is not shortened under load, since all servers must give the same one.
async fn by_lamport(
    server: &Server,
    wanted: impl Fn(&StreamRef) -> bool + Clone,
    enough: Enough,
    (deadline, mut changes): (Instant, Changes),
) -> Result<Response, Problem> {
    loop {
        let turn = server.answers.turn().await;
        let page = server.node.feed_by_lamport(wanted.clone(), enough).await?;
        if !page.runs.is_empty() || enough.records == 0 {
            let read = size_of(page.runs.iter().flat_map(FeedRun::deltas));
            return Ok(json_answer(turn.encode(read, || encoded(&page.runs, None, page.is_whole)).await?));
        }
        drop(turn);
        if !matches!(timeout_at(deadline, changes.next()).await, Ok(Ok(()))) {
            return Ok(json_answer(encoded(&[], None, page.is_whole)?.into()));
        }
    }
}

/// A failure on the way cuts the connection, so that no client takes part of the order for all.
async fn all_by_lamport(
    server: Arc<Server>,
    wanted: impl Fn(&StreamRef) -> bool + Clone + Send + Sync + 'static,
) -> Result<Response, Problem> {
    let place = server.answers.place_for_merge()?;
    let merge = server.node.merge_by_lamport(wanted.clone()).await?;
    let parts = stream::try_unfold(Some((merge, place)), move |state| {
        let wanted = wanted.clone();
        async move {
            let Some((mut merge, place)) = state else { return Ok(None) };
            let page = merge.next_page(PART).await?;
            if !page.runs.iter().all(|run| wanted(&run.stream)) {
                return Err(Problem::new(StatusCode::FORBIDDEN, "the token has lost its grant"));
            }
            let lines = block_in_place(|| as_lines(&page.runs))?;
            Ok(Some((lines, (!page.is_whole).then_some((merge, place)))))
        }
    });
    let headers = [(header::CACHE_CONTROL, "no-store"), (header::CONTENT_TYPE, "application/x-ndjson")];
    Ok((headers, Body::from_stream(parts)).into_response())
}

fn as_lines(runs: &[FeedRun]) -> Result<Vec<u8>, Problem> {
    let (names, mut lines) = (names_of(runs), Vec::new());
    for record in records_of(runs, &names, false)? {
        // A line break can only stand between the tokens of a JSON record, so dropping it changes no value.
        lines.extend(json_bytes(&record).into_iter().filter(|byte| !b"\r\n".contains(byte)));
        lines.push(b'\n');
    }
    Ok(lines)
}

/// A page with no cursor has records with none.
fn encoded(runs: &[FeedRun], cursor: Option<FeedCursor>, up_to_date: bool) -> Result<Vec<u8>, Problem> {
    let names = names_of(runs);
    let records = records_of(runs, &names, cursor.is_some())?;
    let gaps = runs
        .iter()
        .zip(&names)
        .filter_map(|(run, stream)| Some(FeedGap { stream: stream.clone(), gap: run.gap.as_ref().map(Gap::of)? }));
    let cursor = cursor.map(|cursor| cursor.to_string());
    Ok(json_bytes(&FeedBody { records, gaps: gaps.collect(), cursor, up_to_date }))
}

fn names_of(runs: &[FeedRun]) -> Vec<String> {
    runs.iter().map(|run| run.stream.to_string()).collect()
}

fn records_of<'a>(
    runs: &'a [FeedRun],
    names: &'a [String],
    with_cursors: bool,
) -> Result<Vec<FeedRecord<'a>>, Problem> {
    let mut records = Vec::new();
    for (run, stream) in runs.iter().zip(names) {
        let mislabelled = |_| {
            let detail = format!("the host committed records to {stream} that are not what it says; ask its operator");
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail)
        };
        let mut gap = run.gap.as_ref().map(Gap::of);
        for tidepost_replicator::FeedRecord { delta, version, data, .. } in run.records().map_err(mislabelled)? {
            let record = Record::new(delta, version, &run.content_type, data);
            let cursor = with_cursors.then(|| run.cursor_after(version).to_string());
            records.push(FeedRecord { stream, record, cursor, gap: gap.take() });
        }
    }
    Ok(records)
}
