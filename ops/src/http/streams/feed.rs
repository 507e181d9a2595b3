//! `GET /v1/feed`: the committed records of all streams that the token may read, merged into one
//! order.
//!
//! The arrival order is that in which records committed on this server, and a cursor resumes it.
//! The Lamport order sorts by a logical timestamp and is the same on all servers, but cannot be
//! resumed, because a late record may sort anywhere. The replicator does the merging, and returns
//! runs: consecutive deltas (writes) of one stream. This module filters, waits and encodes. It
//! changes nothing, and must give no record of a stream that the token may not read.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::{Deserialize, Serialize, Serializer};
use tidepost_replicator::{Changes, Enough, FeedCursor, FeedRun};
use tidepost_wire::StreamRef;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};
use utoipa::{IntoParams, ToSchema};

use super::chunk::size_of;
use super::records::{Data, DeltaTexts, Record, enough};
use crate::base::json_lines::end_json_line;
use crate::http::request::access::Access;
use crate::http::request::parts::{self, Params};
use crate::http::response::json::{json_answer, json_bytes};
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::pattern::StreamPattern;
use crate::schema::{FeedBody, FeedGap, FeedOrder, Gap};

/// How much of an answer with `all=true` is read and encoded at a time.
const PART: Enough = Enough { records: 4096, bytes: 1 << 20 };

/// The query of `GET /v1/feed`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct FeedParams {
    /// The `cursor` of a page or of a record. Without one, the feed starts at its beginning.
    after: Option<String>,
    /// Only the streams that match this pattern, which may end in `@HOST`.
    #[serde(rename = "match")]
    #[param(value_type = Option<String>)]
    streams: Option<StreamPattern>,
    /// The most records to give: 1,000 by default, and at most 100,000.
    limit: Option<u64>,
    /// How long to wait for a record, such as `20s`. At most 5 minutes.
    wait: Option<String>,
    /// `arrival` by default. `lamport` is the same at all servers, and takes no `after`.
    #[param(inline)]
    order: Option<FeedOrder>,
    /// With `order=lamport`: every record in one answer, as JSON Lines. It takes no `limit` or
    /// `wait`.
    #[serde(default)]
    all: bool,
}

/// One record of the feed.
#[derive(Serialize, ToSchema)]
struct FeedRecord<'a> {
    stream: &'a str,
    #[serde(flatten)]
    record: Record<'a>,
    /// The cursor just after this record. Null with `order=lamport`.
    #[schema(value_type = Option<String>)]
    cursor: Option<CursorText>,
    /// Only on the first record after a gap: the versions of its stream that this server lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    gap: Option<Gap>,
}

/// A cursor that is written as text, with no string in between.
struct CursorText(FeedCursor);

impl Serialize for CursorText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// Read the records of all streams that the token may read.
///
/// They come in the order in which they committed here, or by Lamport stamp.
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
    let after =
        params.after.filter(|after| !after.is_empty()).map(|after| after.parse::<FeedCursor>());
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
    let cursor = after.transpose().map_err(Problem::bad_request)?.unwrap_or_default();
    let streams = params.streams.unwrap_or_else(StreamPattern::all);
    let enough = enough(params.limit);
    let wanted = move |stream: &StreamRef| streams.matches(stream) && access.may_read(stream);
    if params.all {
        return all_by_lamport(server, wanted).await;
    }
    let deadline = Instant::now() + parts::wait(params.wait.as_deref())?;
    let all_streams = None;
    let wait = Wait { deadline, changes: server.node.changes(all_streams) };
    if is_by_lamport {
        by_lamport(&server, wanted, enough, wait).await
    } else {
        by_arrival(&server, wanted, enough, wait, cursor).await
    }
}

/// A request's wait for records. It subscribes before the first read, so that it misses no commit.
struct Wait {
    deadline: Instant,
    changes: Changes,
}

impl Wait {
    /// Waits for any stream to change. Returns false at the deadline, or if the node has stopped.
    async fn for_change(&mut self) -> bool {
        matches!(timeout_at(self.deadline, self.changes.next()).await, Ok(Ok(())))
    }
}

/// The first page after `cursor` that has anything `wanted`, or an empty page once the wait is
/// over.
async fn by_arrival(
    server: &Server,
    wanted: impl Fn(&StreamRef) -> bool + Clone + Send + Sync + 'static,
    enough: Enough,
    mut wait: Wait,
    mut cursor: FeedCursor,
) -> Result<Response, Problem> {
    loop {
        let permit = server.read_budget.begin_read().await;
        let page = server.node.feed(cursor, wanted.clone(), permit.enough(enough)).await?;
        if !page.runs.is_empty() || enough.records == 0 {
            let read = size_of(page.runs.iter().flat_map(FeedRun::deltas));
            return Ok(json_answer(
                permit
                    .encode(read, || encoded(&page.runs, Some(page.cursor), page.is_up_to_date))
                    .await?,
            ));
        }
        drop(permit);
        cursor = page.cursor;
        if page.is_up_to_date && !wait.for_change().await {
            return Ok(json_answer(encoded(&[], Some(cursor), true)?.into()));
        }
    }
}

/// The first page of the Lamport order. It is not shortened under load, since all servers must give
/// the same one.
async fn by_lamport(
    server: &Server,
    wanted: impl Fn(&StreamRef) -> bool + Clone,
    enough: Enough,
    mut wait: Wait,
) -> Result<Response, Problem> {
    loop {
        let permit = server.read_budget.begin_read().await;
        let page = server.node.feed_by_lamport(wanted.clone(), enough).await?;
        if !page.runs.is_empty() || enough.records == 0 {
            let read = size_of(page.runs.iter().flat_map(FeedRun::deltas));
            return Ok(json_answer(
                permit.encode(read, || encoded(&page.runs, None, page.is_whole)).await?,
            ));
        }
        drop(permit);
        if !wait.for_change().await {
            return Ok(json_answer(encoded(&[], None, page.is_whole)?.into()));
        }
    }
}

/// The whole Lamport order, streamed as JSON Lines. A failure on the way, or the loss of a grant,
/// cuts the connection, so that no client takes a part of the order for the whole.
async fn all_by_lamport(
    server: Arc<Server>,
    wanted: impl Fn(&StreamRef) -> bool + Clone + Send + Sync + 'static,
) -> Result<Response, Problem> {
    let permit = server.read_budget.begin_merge()?;
    let merge = server.node.merge_by_lamport(wanted.clone()).await?;
    let parts = stream::try_unfold(Some((merge, permit)), move |state| {
        let wanted = wanted.clone();
        async move {
            let Some((mut merge, permit)) = state else { return Ok(None) };
            let page = merge.next_page(PART).await?;
            if !page.runs.iter().all(|run| wanted(&run.stream)) {
                return Err(Problem::new(StatusCode::FORBIDDEN, "the token has lost its grant"));
            }
            let lines = block_in_place(|| as_lines(&page.runs))?;
            Ok(Some((lines, (!page.is_whole).then_some((merge, permit)))))
        }
    });
    let headers =
        [(header::CACHE_CONTROL, "no-store"), (header::CONTENT_TYPE, "application/x-ndjson")];
    Ok((headers, Body::from_stream(parts)).into_response())
}

fn as_lines(runs: &[FeedRun]) -> Result<Vec<u8>, Problem> {
    let texts = texts_of(runs);
    let mut lines = Vec::new();
    let with_cursors = false;
    for record in records_of(runs, &texts, with_cursors)? {
        let start = lines.len();
        serde_json::to_writer(&mut lines, &record).expect("a record can be written as JSON");
        end_json_line(&mut lines, start);
    }
    Ok(lines)
}

/// Encodes a page. If the page has no `cursor`, its records have none either.
fn encoded(
    runs: &[FeedRun],
    cursor: Option<FeedCursor>,
    up_to_date: bool,
) -> Result<Vec<u8>, Problem> {
    let texts = texts_of(runs);
    let records = records_of(runs, &texts, cursor.is_some())?;
    let gaps = runs.iter().zip(&texts).filter_map(|(run, RunTexts { stream, .. })| {
        Some(FeedGap { stream: stream.clone(), gap: run.gap.as_ref().map(Gap::of)? })
    });
    let cursor = cursor.map(|cursor| cursor.to_string());
    Ok(json_bytes(&FeedBody { records, gaps: gaps.collect(), cursor, up_to_date }))
}

/// The texts that the records of one run show, written once so that each can borrow them.
struct RunTexts {
    stream: String,
    deltas: Vec<DeltaTexts>,
}

fn texts_of(runs: &[FeedRun]) -> Vec<RunTexts> {
    let texts = |run: &FeedRun| RunTexts {
        stream: run.stream.to_string(),
        deltas: run.deltas().iter().map(DeltaTexts::of).collect(),
    };
    runs.iter().map(texts).collect()
}

/// The records of all runs. `texts` comes from [`texts_of`].
fn records_of<'a>(
    runs: &'a [FeedRun],
    texts: &'a [RunTexts],
    with_cursors: bool,
) -> Result<Vec<FeedRecord<'a>>, Problem> {
    let mut records = Vec::new();
    for (run, RunTexts { stream, deltas }) in runs.iter().zip(texts) {
        let mut gap = run.gap.as_ref().map(Gap::of);
        for (delta, texts) in run.deltas().iter().zip(deltas) {
            let all = Data::of_each(&run.content_type, delta)?;
            for (version, data) in all.filter(|(version, _)| run.versions().contains(version)) {
                let record = Record::new(delta, texts, version, data);
                let cursor = with_cursors.then(|| CursorText(run.cursor_after(version)));
                records.push(FeedRecord { stream, record, cursor, gap: gap.take() });
            }
        }
    }
    Ok(records)
}
