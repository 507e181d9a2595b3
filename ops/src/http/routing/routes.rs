//! The list of all routes.

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi;
use crate::http::admin::{
    backup, bundles, cluster, invites, key, peers, queue, recovery, retention, status, tokens, verify,
};
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::http::streams::{feed, keyed_write, read, receipts, records, roles, write};
use crate::schema::contract::NO_ROUTE;

pub(super) fn described_routes() -> OpenApiRouter<Arc<Server>> {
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
pub(super) fn router(server: Arc<Server>) -> Router {
    with_fallbacks(described_routes().into()).with_state(server)
}

pub(super) fn with_fallbacks<S: Clone + Send + Sync + 'static>(routes: Router<S>) -> Router<S> {
    routes.fallback(async || Problem::new(StatusCode::NOT_FOUND, NO_ROUTE)).method_not_allowed_fallback(async || {
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method; see the Allow header")
    })
}
