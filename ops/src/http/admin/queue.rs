//! `/v1/admin/queue`. Each answer is a bounded page, so a queue of any length costs little memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use data_encoding::BASE64URL_NOPAD;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use tidepost_replicator::{Amendment, OpenedDelta, Queue, QueueCursor, QueuedDelta, Selection};
use tidepost_wire::{Change, Condition, ContentType, Delta, DeltaId, ServerName, decode, encode};
use utoipa::IntoParams;

use super::peers::not_a_peer;
use crate::base::output::count;
use crate::http::request::body::Body;
use crate::http::request::parts::{self, Id, Params, names_of};
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::http::streams::records::Data;
use crate::schema::pattern::StreamPattern;
use crate::schema::{
    AGE_LIMITS_S, AmendedEntry, Content, Ids, Page, Paused, QueueDetail, QueueEntry, QueueState, ReceiptBody, Reported,
    ShapeRow, timestamp_of,
};

/// The ids in one request.
pub(crate) const MOST_IDS: usize = 10_000;

/// The parameters of all routes that choose deltas.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    after: Option<String>,
    #[param(value_type = Option<String>)]
    peer: Option<ServerName>,
    /// A pattern, which may end in `@HOST`.
    #[param(value_type = Option<String>)]
    stream: Option<StreamPattern>,
    #[param(inline)]
    state: Option<QueueState>,
    #[serde(default)]
    dead: bool,
    older_than: Option<String>,
    #[param(value_type = Option<String>)]
    as_of: Option<jiff::Timestamp>,
    #[serde(default)]
    dead_since: u64,
    dead_until: Option<u64>,
    /// Only the dead letters that no drain has reported.
    #[serde(default)]
    unreported: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ShapeParams {
    /// Give each stream a row.
    #[serde(default)]
    by_stream: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct AmendParams {
    /// In place of a body with ids: the next page of all that the filters let through.
    #[serde(default)]
    all: bool,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RequeueParams {
    /// Also those that close or delete or may commit twice, and those whose condition is spent.
    #[serde(default)]
    force: bool,
}

impl Filter {
    /// The next page of the chosen deltas that are in `among`, or else in any queue.
    async fn page(&self, server: &Server, among: Option<&[Queue]>) -> Result<Page<QueuedDelta>, Problem> {
        let mut selection = Selection::default();
        (selection.peer, selection.dead_made) =
            (self.peer.clone(), self.dead_since..self.dead_until.unwrap_or(u64::MAX));
        if let Some(peer) = self.peer.as_ref().filter(|_| self.after.is_none()) {
            check_is_known(server, peer).await?;
        }
        selection.min_age = parts::duration("older_than", self.older_than.as_deref())?;
        selection.only_unreported = self.unreported;
        selection.as_of = self.as_of.map(timestamp_of);
        selection.queues.retain(|queue| {
            among.is_none_or(|among| among.contains(queue))
                && self.state.is_none_or(|state| state == (*queue).into())
                && (!(self.dead || self.unreported) || *queue == Queue::Dead)
        });
        (selection.pattern, selection.host) = self.stream.clone().unwrap_or_else(StreamPattern::all).into_parts();
        let (items, next) = server.node.list_queues(&selection, self.cursor()?).await?;
        Ok(Page { items, next: next.map(|cursor| BASE64URL_NOPAD.encode(&encode(&cursor))) })
    }

    fn cursor(&self) -> Result<Option<QueueCursor>, Problem> {
        let parse = |after: &String| {
            let cursor = BASE64URL_NOPAD.decode(after.as_bytes()).ok().and_then(|bytes| decode(&bytes).ok());
            cursor.ok_or_else(|| Problem::bad_request("after is not the `next` of an earlier page"))
        };
        self.after.as_ref().map(parse).transpose()
    }
}

/// A misspelt name must not pass for a peer with empty queues.
async fn check_is_known(server: &Server, name: &ServerName) -> Result<(), Problem> {
    let status = server.node.status().await?;
    let peers = status.peers.iter().map(|peer| &peer.name).chain(status.former_peers.iter().map(|peer| &peer.name));
    let mut names = peers.chain(status.dead.iter().map(|dead| &dead.host)).chain(status.inbound_from.keys());
    let is_known = *name == status.name || !status.is_current || names.any(|known| known == name);
    is_known.then_some(()).ok_or_else(|| not_a_peer(name))
}

/// List queued deltas and dead letters.
#[utoipa::path(
    get, path = "/v1/admin/queue", operation_id = "listQueue",
    params(Filter),
    responses((status = 200, description = "A page", body = Page<QueueEntry>)),
)]
pub(crate) async fn list(
    State(server): State<Arc<Server>>,
    Params(filter): Params<Filter>,
) -> Answer<Page<QueueEntry>> {
    let Page { items, next } = filter.page(&server, None).await?;
    Ok(Json(Page { items: items.iter().map(QueueEntry::from).collect(), next }))
}

/// Count queued deltas by age.
///
/// The sums of one page. Those of all pages add up to the shape.
#[utoipa::path(
    get, path = "/v1/admin/queue/shape", operation_id = "shapeQueue",
    params(Filter, ShapeParams),
    responses((status = 200, description = "A page", body = Page<ShapeRow>)),
)]
pub(crate) async fn shape(
    State(server): State<Arc<Server>>,
    Params(filter): Params<Filter>,
    Params(ShapeParams { by_stream }): Params<ShapeParams>,
) -> Answer<Page<ShapeRow>> {
    let (Page { items, next }, mut rows) = (filter.page(&server, None).await?, BTreeMap::new());
    for QueuedDelta { peer, stream, queue, age, .. } in &items {
        let stream = by_stream.then_some(stream);
        let row = rows.entry((peer, queue, stream)).or_insert_with(|| {
            let (peer, state, stream) = (peer.clone(), (*queue).into(), stream.map(ToString::to_string));
            ShapeRow { peer, state, stream, total: 0, oldest_age_s: 0, ages: Default::default() }
        });
        (row.total, row.oldest_age_s) = (row.total + 1, row.oldest_age_s.max(age.as_secs()));
        row.ages[AGE_LIMITS_S.partition_point(|limit| *limit <= age.as_secs())] += 1;
    }
    Ok(Json(Page { items: rows.into_values().collect(), next }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ShowParams {
    #[serde(default)]
    payload: bool,
}

/// Show one queued delta.
#[utoipa::path(
    get, path = "/v1/admin/queue/{id}", operation_id = "showQueued",
    params(ShowParams),
    responses((status = 200, description = "The delta", body = QueueDetail)),
)]
pub(crate) async fn show(
    State(server): State<Arc<Server>>,
    Id(id): Id,
    Params(ShowParams { payload }): Params<ShowParams>,
) -> Answer<QueueDetail> {
    let Some(OpenedDelta { queued, delta, may_drop, .. }) = server.node.open_queued(id).await? else {
        let fate = match server.node.receipt(id, Default::default()).await? {
            Some(receipt) => format!("its receipt says: {}", ReceiptBody::from(&receipt).state),
            None => "`tidepost queue list` gives the ids".into(),
        };
        return Err(Problem::new(StatusCode::NOT_FOUND, format!("{id} is in no queue here; {fate}")));
    };
    Ok(Json(QueueDetail {
        entry: QueueEntry::from(&queued),
        may_drop,
        content: delta.as_ref().ok().map(content),
        payload: delta.as_ref().ok().filter(|_| payload).map(records),
        damage: delta.err().map(|error| error.to_string()),
    }))
}

fn content(delta: &Delta) -> Content {
    let (change, content_type) = match delta.change() {
        Change::Create { content_type, .. } => ("create", Some(content_type)),
        Change::Append { content_type, create: true, .. } => ("create if missing, append", Some(content_type)),
        Change::Append { content_type, .. } => ("append", Some(content_type)),
        Change::Close => ("close", None),
        Change::Delete => ("delete", None),
        _ => ("change", None),
    };
    let and_close = if content_type.is_some() && delta.change().ends_stream() { ", close" } else { "" };
    Content {
        change: format!("{change}{and_close}"),
        content_type: content_type.cloned(),
        records: delta.records().count(),
        bytes: delta.records().body().len() as u64,
        has_idempotency_key: delta.idempotency_key().is_some(),
        conditions: delta.conditions().iter().filter_map(condition_text).collect(),
    }
}

fn condition_text(condition: &Condition) -> Option<String> {
    match condition {
        Condition::AtTail { version, .. } => Some(format!("only at version {version}")),
        Condition::Producer(producer) => {
            Some(format!("as number {} of a producer's epoch {}", producer.seq, producer.epoch))
        }
        Condition::Sequence(sequence) => Some(format!("with the sequence {}", sequence.escape_ascii())),
        Condition::Expired { .. } => Some("for its expiry".into()),
        _ => None,
    }
}

/// A body that cannot be divided into records is given whole.
fn records(delta: &Delta) -> Vec<Box<RawValue>> {
    let (content_type, mut records) = (content(delta).content_type.unwrap_or_else(ContentType::binary), Vec::new());
    if delta.records().for_each(|record| records.push(Data::new(&content_type, record))).is_err() {
        records = vec![Data::new(&ContentType::binary(), delta.records().body())];
    }
    records.iter().map(|data| to_raw_value(data).expect("a record is text, or JSON that was checked")).collect()
}

/// Discard dead letters, and deltas that were never sent.
#[utoipa::path(
    post, path = "/v1/admin/queue/drop", operation_id = "dropQueued",
    params(Filter, AmendParams),
    request_body = Option<Ids>,
    responses((status = 200, description = "What became of each", body = Page<AmendedEntry>)),
)]
pub(crate) async fn drop(
    State(server): State<Arc<Server>>,
    uri: Uri,
    Body(body, _memory): Body,
) -> Answer<Page<AmendedEntry>> {
    amend(&server, (Amendment::Drop, &[Queue::Outbound, Queue::Dead]), &uri, &body).await
}

/// Submit dead letters again.
#[utoipa::path(
    post, path = "/v1/admin/queue/requeue", operation_id = "requeueDead",
    params(Filter, AmendParams, RequeueParams),
    request_body = Option<Ids>,
    responses((status = 200, description = "What became of each", body = Page<AmendedEntry>)),
)]
pub(crate) async fn requeue(
    State(server): State<Arc<Server>>,
    uri: Uri,
    Params(RequeueParams { force }): Params<RequeueParams>,
    Body(body, _memory): Body,
) -> Answer<Page<AmendedEntry>> {
    amend(&server, (Amendment::Requeue { force }, &[Queue::Dead]), &uri, &body).await
}

async fn amend(
    server: &Server,
    (amendment, among): (Amendment, &[Queue]),
    uri: &Uri,
    body: &[u8],
) -> Answer<Page<AmendedEntry>> {
    let (filter, AmendParams { all, dry_run }): (Filter, _) = (parts::params(uri)?, parts::params(uri)?);
    let (ids, next): (Vec<DeltaId>, _) = match (all, serde_json::from_slice(body)) {
        (true, _) if body.is_empty() => {
            let Page { items, next } = filter.page(server, Some(among)).await?;
            (items.iter().map(|delta| delta.id).collect(), next)
        }
        (false, Ok(Ids { ids })) if ids.len() <= MOST_IDS => {
            (ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?, None)
        }
        _ => {
            let detail = format!("send either all=true, or a body {{\"ids\": [...]}} with at most {MOST_IDS} ids");
            return Err(Problem::bad_request(detail));
        }
    };
    let given: BTreeMap<String, String> = parts::params(uri)?;
    if !all && let Some(name) = names_of::<Filter>().iter().find(|name| given.contains_key(*name)) {
        return Err(Problem::bad_request(format!(
            "leave out {name}; no filter holds back a delta that is named by its id"
        )));
    }
    let results = server.node.amend(amendment, &ids, dry_run).await?;
    let items: Vec<_> = ids.iter().zip(&results).map(|(id, amended)| AmendedEntry::new(id, amended)).collect();
    let taken = |from| items.iter().filter(|item| item.from == Some(from) && !dry_run).count() as u64;
    let (dead_letters, unsent) = (taken(QueueState::Dead), taken(QueueState::Outbound));
    if dead_letters + unsent > 0 {
        let verb = if amendment == Amendment::Drop { "dropped" } else { "requeued" };
        tracing::info!(
            dead_letters,
            unsent,
            "an operator {verb} {} ({dead_letters} dead, {unsent} unsent)",
            count(dead_letters + unsent, "delta")
        );
    }
    Ok(Json(Page { next: next.filter(|_| items.last().is_none_or(|last| !last.stops)), items }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ReportedParams {
    /// Only those for this host.
    #[param(value_type = Option<String>)]
    peer: Option<ServerName>,
    /// The `dead_letters_made` of the status from before they were listed.
    dead_until: u64,
}

/// Take note that dead letters have been reported, so that they fail no later drain.
#[utoipa::path(
    post, path = "/v1/admin/queue/reported", operation_id = "markReported",
    params(ReportedParams),
    responses((status = 200, description = "It is on disk", body = Reported)),
)]
pub(crate) async fn reported(
    State(server): State<Arc<Server>>,
    Params(ReportedParams { peer, dead_until }): Params<ReportedParams>,
) -> Answer<Reported> {
    if let Some(peer) = &peer {
        check_is_known(&server, peer).await?;
    }
    server.node.mark_reported(peer, dead_until).await?;
    Ok(Json(Reported { dead_until }))
}

/// Stop applying. Queueing and acking go on.
#[utoipa::path(
    post, path = "/v1/admin/queue/pause", operation_id = "pauseQueue",
    responses((status = 200, description = "It is on disk", body = Paused)),
)]
pub(crate) async fn pause(State(server): State<Arc<Server>>) -> Answer<Paused> {
    server.node.set_paused(true).await?;
    tracing::info!("an operator paused applying");
    Ok(Json(Paused { paused: true }))
}

/// Start applying again.
#[utoipa::path(
    post, path = "/v1/admin/queue/resume", operation_id = "resumeQueue",
    responses((status = 200, description = "It is on disk", body = Paused)),
)]
pub(crate) async fn resume(State(server): State<Arc<Server>>) -> Answer<Paused> {
    server.node.set_paused(false).await?;
    tracing::info!("an operator resumed applying");
    Ok(Json(Paused { paused: false }))
}
