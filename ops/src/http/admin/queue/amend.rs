//! `POST /v1/admin/queue/drop` and `/requeue`: an operator's changes to queued deltas (writes).
//!
//! A dead letter, a delta that did not commit, can be dropped or submitted again. An outbound
//! delta, one that waits to be acked by another server, can be dropped only if it was never sent.
//! The replicator decides for each delta, and the answer says what became of it. A request names
//! its deltas either by id or by a filter, and never by both.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use serde::Deserialize;
use tidepost_replicator::{Amendment, Queue};
use tidepost_wire::DeltaId;
use utoipa::IntoParams;

use super::filter::Filter;
use crate::base::wording::count;
use crate::http::request::body::Body;
use crate::http::request::parts::{self, Params, names_of};
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{AmendedEntry, Ids, Page, QueueState};

/// The most ids in one request.
pub(crate) const MOST_IDS: usize = 10_000;

/// The query of a drop or a requeue, besides its filter.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct AmendParams {
    /// In place of a body with ids: take the next page of all that the filters let through.
    #[serde(default)]
    all: bool,
    /// Change nothing, and tell what would become of each delta.
    #[serde(default)]
    dry_run: bool,
}

/// The query that only a requeue has.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RequeueParams {
    /// Also requeue the dead letters that close or delete a stream or may commit twice, and those
    /// whose condition can no longer hold.
    #[serde(default)]
    force: bool,
}

/// Discard dead letters, and deltas that were never sent.
#[utoipa::path(
    post, path = "/v1/admin/queue/drop", operation_id = "dropQueued",
    params(Filter, AmendParams),
    request_body = Option<Ids>,
    responses((status = 200, description = "What became of each delta", body = Page<AmendedEntry>)),
)]
pub(crate) async fn drop(
    State(server): State<Arc<Server>>,
    uri: Uri,
    Body(body, _memory): Body,
) -> Answer<Page<AmendedEntry>> {
    amend(&server, Amendment::Drop, &[Queue::Outbound, Queue::Dead], &uri, &body).await
}

/// Submit dead letters again.
#[utoipa::path(
    post, path = "/v1/admin/queue/requeue", operation_id = "requeueDead",
    params(Filter, AmendParams, RequeueParams),
    request_body = Option<Ids>,
    responses((status = 200, description = "What became of each delta", body = Page<AmendedEntry>)),
)]
pub(crate) async fn requeue(
    State(server): State<Arc<Server>>,
    uri: Uri,
    Params(RequeueParams { force }): Params<RequeueParams>,
    Body(body, _memory): Body,
) -> Answer<Page<AmendedEntry>> {
    amend(&server, Amendment::Requeue { force }, &[Queue::Dead], &uri, &body).await
}

/// Applies `amendment` to the deltas that the request names. A filter looks only `among` these
/// queues.
async fn amend(
    server: &Server,
    amendment: Amendment,
    among: &[Queue],
    uri: &Uri,
    body: &[u8],
) -> Answer<Page<AmendedEntry>> {
    let filter: Filter = parts::params(uri)?;
    let AmendParams { all, dry_run } = parts::params(uri)?;
    let (ids, next): (Vec<DeltaId>, _) = match (all, serde_json::from_slice(body)) {
        (true, _) if body.is_empty() => {
            let Page { items, next } = filter.page(server, Some(among)).await?;
            (items.iter().map(|delta| delta.id).collect(), next)
        }
        (false, Ok(Ids { ids })) if ids.len() <= MOST_IDS => {
            (ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?, None)
        }
        _ => {
            let detail = format!(
                "send either all=true, or a body {{\"ids\": [...]}} with at most {MOST_IDS} ids"
            );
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
    let items: Vec<_> =
        ids.iter().zip(&results).map(|(id, amended)| AmendedEntry::new(id, amended)).collect();
    if !dry_run {
        log_amended(amendment, &items);
    }
    let has_stopped = items.last().is_some_and(|last| last.stops);
    Ok(Json(Page { items, next: next.filter(|_| !has_stopped) }))
}

/// Writes one line to the log, if any delta was taken from its queue.
fn log_amended(amendment: Amendment, items: &[AmendedEntry]) {
    let taken = |from| items.iter().filter(|item| item.from == Some(from)).count() as u64;
    let dead_letters = taken(QueueState::Dead);
    let unsent = taken(QueueState::Outbound);
    if dead_letters + unsent > 0 {
        let verb = if amendment == Amendment::Drop { "dropped" } else { "requeued" };
        tracing::info!(
            dead_letters,
            unsent,
            "an operator {verb} {} ({dead_letters} dead, {unsent} unsent)",
            count(dead_letters + unsent, "delta")
        );
    }
}
