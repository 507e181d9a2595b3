//! The one list of the API's routes.
//!
//! The router, `/v1/openapi.json` and the table of what each route takes are all made from it, so
//! they cannot disagree. A new handler must be added here. Nothing in this file checks a token.

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi;
use crate::http::admin::{
    backup, bundles, cluster, invites, join, key, links, peers, queue, recovery, retention, status,
    streams, tokens, verify,
};
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::http::streams::{feed, keyed_write, read, receipts, records, roles, write};
use crate::schema::contract::NO_ROUTE;

/// Every route with its OpenAPI description. Handlers in one `routes!` share a path.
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
        .routes(routes!(streams::list))
        .routes(routes!(verify::get))
        .routes(routes!(recovery::repair))
        .routes(routes!(recovery::finish))
        .routes(routes!(retention::retire))
        .routes(routes!(retention::trim))
        .routes(routes!(streams::forget))
        .routes(routes!(backup::get))
        .routes(routes!(queue::list::list))
        .routes(routes!(queue::list::shape))
        .routes(routes!(queue::show::show))
        .routes(routes!(queue::amend::drop))
        .routes(routes!(queue::amend::requeue))
        .routes(routes!(queue::control::reported))
        .routes(routes!(queue::control::pause))
        .routes(routes!(queue::control::resume))
        .routes(routes!(links::retry))
        .routes(routes!(peers::list, peers::add, peers::set, peers::remove))
        .routes(routes!(links::hold))
        .routes(routes!(links::release))
        .routes(routes!(invites::invite))
        .routes(routes!(join::join))
        .routes(routes!(key::rotate))
        .routes(routes!(bundles::export))
        .routes(routes!(bundles::import))
        .routes(routes!(tokens::list, tokens::add, tokens::remove))
        .merge(cluster::routes())
}

/// The router over an open server. Its caller must attach an `Access` to each request.
pub(super) fn router(server: Arc<Server>) -> Router {
    with_fallbacks(described_routes().into()).with_state(server)
}

/// Answers an unknown path or method with a problem, like any other error.
pub(super) fn with_fallbacks<S: Clone + Send + Sync + 'static>(routes: Router<S>) -> Router<S> {
    routes
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, NO_ROUTE))
        .method_not_allowed_fallback(async || {
            Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route does not take that method; see the Allow header",
            )
        })
}
