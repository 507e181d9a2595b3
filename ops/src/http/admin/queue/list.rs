//! `GET /v1/admin/queue` and `/queue/shape`: lists the queued deltas (writes) that pass a filter,
//! or counts them by age.
//!
//! Both only read, and both cover one page of deltas for each request. A shape is a histogram of
//! the deltas' ages for each server and queue, and the client adds up its pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use tidepost_replicator::QueuedDelta;
use utoipa::IntoParams;

use super::filter::Filter;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::state::server::Server;
use crate::schema::{AGE_LIMITS_S, Page, QueueEntry, ShapeRow};

/// The query of a shape, besides its filter.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ShapeParams {
    /// Give each stream a row.
    #[serde(default)]
    by_stream: bool,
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
    let any_queue = None;
    let Page { items, next } = filter.page(&server, any_queue).await?;
    Ok(Json(Page { items: items.iter().map(QueueEntry::from).collect(), next }))
}

/// Count queued deltas by age.
///
/// Each answer counts one page of deltas. Add up all pages to get the shape of the queues.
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
    let any_queue = None;
    let Page { items, next } = filter.page(&server, any_queue).await?;
    let mut rows = BTreeMap::new();
    for QueuedDelta { peer, stream, queue, age, .. } in &items {
        let stream = by_stream.then_some(stream);
        let row = rows.entry((peer, queue, stream)).or_insert_with(|| ShapeRow {
            peer: peer.clone(),
            state: (*queue).into(),
            stream: stream.map(ToString::to_string),
            total: 0,
            oldest_age_s: 0,
            ages: Default::default(),
        });
        row.total += 1;
        row.oldest_age_s = row.oldest_age_s.max(age.as_secs());
        row.ages[AGE_LIMITS_S.partition_point(|limit| *limit <= age.as_secs())] += 1;
    }
    Ok(Json(Page { items: rows.into_values().collect(), next }))
}
