//! The routes on `metrics.listen`: `/metrics`, the probes `/healthz` and `/readyz`, and the status
//! page with its `/status.json`.
//!
//! They need no token, so they only read and show no payload and no secret. They answer in every
//! state, also while the data is being opened and on a cluster's standby, which is a member that is
//! not serving.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use tidepost_replicator::{Event, Status};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Monitor, Snapshot, cluster, gauges, page, process};
use crate::base::url::is_loopback;
use crate::http::response::browser::PROTECTIONS;
use crate::schema::{self, StatusBody};

/// Just after a start, a scrape waits this long for the queues to be read, and then leaves out what
/// is not known.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(2);
/// How often a scrape that waits looks again.
const SCRAPE_POLL: Duration = Duration::from_millis(20);

impl Monitor {
    /// The router for `metrics.listen`. On loopback it serves only requests that name this machine.
    pub(crate) fn router(self: Arc<Self>, listens_on_loopback: bool) -> Router {
        let routes = Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/status.json", get(status))
            .merge(page::routes())
            .with_state(self.clone());
        if listens_on_loopback {
            routes.layer(middleware::from_fn_with_state(self, refuse_foreign_host))
        } else {
            routes
        }
    }
}

/// Refuses a request whose `Host` is not this machine. A web page can point its own name at
/// 127.0.0.1 (DNS rebinding), and then read a loopback listener through its visitor's browser. A
/// request with no `Host` is not a browser's, and passes.
async fn refuse_foreign_host(
    State(monitor): State<Arc<Monitor>>,
    request: Request,
    next: Next,
) -> Response {
    let is_local = |host: &[u8]| {
        Authority::try_from(host).is_ok_and(|authority| is_loopback(authority.host()))
    };
    if request.headers().get_all(header::HOST).iter().all(|host| is_local(host.as_bytes())) {
        return next.run(request).await;
    }
    let detail =
        "a request to metrics.listen, whose Host is not localhost or a loopback address".into();
    monitor.observe(&Event::Refused { peer: None, reason: "unauthorized", detail });
    let remedy = "this port is on loopback, so it serves only requests to localhost or a loopback address; \
                  use one of those, or have your proxy send one as Host\n";
    (StatusCode::FORBIDDEN, PROTECTIONS, remedy).into_response()
}

fn state_of(seen: &Result<Snapshot, schema::State>) -> schema::State {
    seen.as_ref().map_or_else(|state| *state, |seen| (&seen.status.health).into())
}

/// `/metrics`, in Prometheus's text format.
async fn scrape(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let deadline = Instant::now() + SCRAPE_PATIENCE;
    // A single server is about to open its data, so the scrape waits for that. A member of a
    // cluster may stay a standby for ever. After a timeout the scrape gives what is known.
    if monitor.member().is_none() {
        let _ = timeout_at(deadline, monitor.server.subscribe().wait_for(Option::is_some)).await;
    }
    let mut seen = monitor.snapshot().await;
    let is_counting =
        |status: &Status| status.is_current && status.peers.iter().any(|peer| !peer.lag_known);
    while seen.as_ref().is_ok_and(|seen| is_counting(&seen.status)) && Instant::now() < deadline {
        sleep(SCRAPE_POLL).await;
        seen = monitor.snapshot().await;
    }
    let status = seen.as_ref().ok().map(|seen| &seen.status);
    let config = seen.as_ref().ok().map(|seen| seen.server.config());
    let gauges =
        gauges::render(state_of(&seen), status.zip(config.as_ref().map(|config| &config.node)));
    let cluster = monitor
        .member()
        .map(|member| cluster::render(&member.cluster.status()))
        .unwrap_or_default();
    let text = gauges + &cluster + &monitor.metrics.render(status) + &process::render();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

/// `/readyz`: the server's state, with 200 only if that is `ready`. A cluster's coordinator whose
/// writes wait for another member is `blocked`.
async fn ready(State(monitor): State<Arc<Monitor>>) -> (StatusCode, String) {
    let state = state_of(&monitor.snapshot().await);
    if monitor.member().is_some_and(|member| !member.cluster.status().waits_for.is_empty()) {
        return (StatusCode::SERVICE_UNAVAILABLE, "blocked\n".into());
    }
    let code = if state == schema::State::Ready {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (code, format!("{}\n", state.word()))
}

/// `/status.json`: what `tidepost status --json` prints.
async fn status(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let body = match (monitor.snapshot().await, monitor.member()) {
        (Ok(Snapshot { server, status }), _) => server.describe(&status),
        (Err(_), Some(member)) => member.status(),
        (Err(state), None) => StatusBody { state, ..StatusBody::starting(monitor.name.clone()) },
    };
    ([(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], Json(body))
}
