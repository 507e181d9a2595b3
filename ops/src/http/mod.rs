//! The HTTP API. Commands use the same routes, so they work alike on a running and a stopped server.

pub(crate) mod admin;
pub(crate) mod listener;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod routing;
pub(crate) mod state;
pub(crate) mod streams;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::admin::{backup, bundles, cluster, invites, key, peers, queue, recovery, retention, status, tokens, verify};
use self::response::problem::Problem;
use self::routing::openapi;
use self::state::server::Server;
use self::streams::{feed, keyed_write, read, receipts, records, roles, write};

type Answer<T> = Result<axum::Json<T>, Problem>;

/// The id of a write's delta, on every answer that has one.
pub(crate) const RECEIPT_HEADER: &str = "tidepost-receipt";
/// `queued`, on the answer to a write that is on the disk here and has no outcome yet.
const STATE_HEADER: &str = "tidepost-state";
/// The most record bytes that the stream's host admits in one delta, where that is known.
pub(crate) const MAX_DELTA_HEADER: &str = "tidepost-max-delta";
/// The stream's content type, on the refusal of a `HEAD` to a token that may append and not read.
pub(crate) const CONTENT_TYPE_HEADER: &str = "tidepost-content-type";
/// On a request that only the stream's host may answer.
pub(crate) const AT_HOST_HEADER: &str = "tidepost-at-host";
/// The `Apply` that a stream is created with.
const APPLY_HEADER: &str = "tidepost-apply";
/// The detail of the one 404 that is not about a thing that is missing. Members of other releases compare a witness's
/// answer with it, so its words must stay.
pub(crate) const NO_ROUTE: &str = "there is no such route; streams are at /v1/stream/NAME@HOST";
/// On an answer that has changed nothing, the name of the member that gave it and is not serving.
pub(crate) const STANDBY_HEADER: &str = "tidepost-standby";
/// With that, the name of the coordinator and the URL of its API, if they are known.
pub(crate) const COORDINATOR_HEADER: &str = "tidepost-coordinator";
pub(crate) const COORDINATOR_URL_HEADER: &str = "tidepost-coordinator-url";
/// On the requests of a command that follows the coordinator. Only that one then gives the status.
pub(crate) const FOLLOW_HEADER: &str = "tidepost-follow";
/// In answer to those, for each member the hash of its proof and its URL.
pub(crate) const MEMBERS_HEADER: &str = "tidepost-member";
/// In answer to such an `OPTIONS`, the proof of the member that holds the role.
pub(crate) const PROOF_HEADER: &str = "tidepost-proof";
/// Records in one request that makes a delta of each.
pub(crate) const KEYED_RECORDS: usize = 4096;

fn described_routes() -> OpenApiRouter<Arc<Server>> {
    OpenApiRouter::with_openapi(openapi::outline())
        .routes(routes!(read::get, read::head, write::put, write::post, write::delete))
        .routes(routes!(records::get, keyed_write::post))
        .routes(routes!(receipts::get))
        .routes(routes!(feed::get))
        .routes(routes!(roles::show))
        .routes(routes!(roles::heartbeat, roles::leave))
        .routes(routes!(openapi::get))
        .routes(routes!(status::status))
        .routes(routes!(status::streams))
        .routes(routes!(verify::get))
        .routes(routes!(recovery::repair))
        .routes(routes!(recovery::finish))
        .routes(routes!(retention::retire))
        .routes(routes!(retention::trim))
        .routes(routes!(status::forget))
        .routes(routes!(backup::get))
        .routes(routes!(queue::list))
        .routes(routes!(queue::shape))
        .routes(routes!(queue::show))
        .routes(routes!(queue::drop))
        .routes(routes!(queue::requeue))
        .routes(routes!(queue::reported))
        .routes(routes!(queue::pause))
        .routes(routes!(queue::resume))
        .routes(routes!(peers::retry))
        .routes(routes!(peers::list, peers::add, peers::set, peers::remove))
        .routes(routes!(peers::hold))
        .routes(routes!(peers::release))
        .routes(routes!(invites::invite))
        .routes(routes!(invites::join))
        .routes(routes!(key::rotate))
        .routes(routes!(bundles::export))
        .routes(routes!(bundles::import))
        .routes(routes!(tokens::list, tokens::add, tokens::remove))
        .merge(cluster::routes())
}

/// The routes, with no check of who asks.
fn router(server: Arc<Server>) -> Router {
    with_fallbacks(described_routes().into()).with_state(server)
}

fn with_fallbacks<S: Clone + Send + Sync + 'static>(routes: Router<S>) -> Router<S> {
    routes.fallback(async || Problem::new(StatusCode::NOT_FOUND, NO_ROUTE)).method_not_allowed_fallback(async || {
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method; see the Allow header")
    })
}
