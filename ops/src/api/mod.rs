//! The HTTP API. Commands use the same routes, so they work alike on a running and a stopped server.

mod access;
mod admin;
mod auth;
mod body;
mod browser;
mod offset;
mod peers;
mod problem;
mod queue;
mod records;
mod request;
pub(crate) mod shapes;
mod stream_read;
mod stream_write;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};

pub(crate) use self::auth::{guarded, trusted};
pub(crate) use self::body::BODIES_BYTES;
pub(crate) use self::browser::PROTECTIONS;
use self::problem::Problem;
pub(crate) use self::queue::MOST_IDS;
use crate::server::Server;

type Answer<T> = Result<axum::Json<T>, Problem>;

/// The id of a write's delta, on every answer that has one.
pub(crate) const RECEIPT_HEADER: &str = "tidepost-receipt";
/// The most record bytes that the stream's host admits in one delta, where that is known.
pub(crate) const MAX_DELTA_HEADER: &str = "tidepost-max-delta";
/// The stream's content type, on the refusal of a `HEAD` to a token that may append and not read.
pub(crate) const CONTENT_TYPE_HEADER: &str = "tidepost-content-type";
/// Records in one request that makes a delta of each.
pub(crate) const KEYED_RECORDS: usize = 4096;

/// The routes, with no check of who asks.
fn router(server: Arc<Server>) -> Router {
    let stream = get(stream_read::get)
        .head(stream_read::head)
        .put(stream_write::put)
        .post(stream_write::post)
        .delete(stream_write::delete);
    Router::new()
        .route("/v1/stream/{*stream}", stream)
        .route("/v1/records/{*stream}", get(records::get).post(stream_write::post_each))
        .route("/v1/receipts/{id}", get(records::receipt))
        .route("/v1/admin/status", get(admin::status))
        .route("/v1/admin/streams", get(admin::streams))
        .route("/v1/admin/verify", get(admin::verify))
        .route("/v1/admin/forget", post(admin::forget))
        .route("/v1/admin/queue", get(queue::list))
        .route("/v1/admin/queue/shape", get(queue::shape))
        .route("/v1/admin/queue/{id}", get(queue::show))
        .route("/v1/admin/queue/drop", post(queue::drop))
        .route("/v1/admin/queue/requeue", post(queue::requeue))
        .route("/v1/admin/queue/pause", post(queue::pause))
        .route("/v1/admin/queue/resume", post(queue::resume))
        .route("/v1/admin/retry", post(peers::retry))
        .route("/v1/admin/peers", get(peers::list).post(peers::add).patch(peers::set).delete(peers::remove))
        .route("/v1/admin/peers/hold", post(peers::hold))
        .route("/v1/admin/peers/release", post(peers::release))
        .route("/v1/admin/tokens", get(tokens::list).post(tokens::add).delete(tokens::remove))
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "there is no such route; streams are at /v1/stream/NAME@HOST")
        })
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method; see the Allow header")
        })
        .with_state(server)
}
