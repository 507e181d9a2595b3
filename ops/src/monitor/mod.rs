//! What an operator's tools see: the log, and the listener with `/metrics`, the probes and the status page.

mod backlog;
mod cluster;
mod gauges;
mod log;
mod metrics;
mod page;
mod process;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use tidepost_replicator::{Event, Status};
use tidepost_wire::ServerName;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

pub(crate) use self::backlog::log_backlog;
use self::log::Log;
pub(crate) use self::log::{set_log_format, start_logging};
use self::metrics::Metrics;
use crate::base::url::is_loopback;
use crate::cluster::Member;
use crate::http::response::browser::PROTECTIONS;
use crate::http::state::server::Server;
use crate::schema::{self, StatusBody};

/// Just after a start, a scrape waits this long for the queues to be read, and then leaves out what is not known.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(2);
const SCRAPE_POLL: Duration = Duration::from_millis(20);

pub(crate) struct Monitor {
    name: ServerName,
    metrics: Metrics,
    log: Log,
    /// `None` while the data is being opened, and on a standby.
    server: watch::Sender<Option<Weak<Server>>>,
    member: OnceLock<Weak<Member>>,
}

impl Monitor {
    pub(crate) fn new(name: ServerName) -> Self {
        Self {
            name,
            metrics: Metrics::default(),
            log: Log::default(),
            server: watch::Sender::default(),
            member: OnceLock::new(),
        }
    }

    pub(crate) fn observe(&self, event: &Event) {
        self.metrics.record(event);
        self.log.write(event);
    }

    pub(crate) fn opened(&self, server: Option<&Arc<Server>>) {
        self.server.send_replace(server.map(Arc::downgrade));
    }

    pub(crate) fn joined(&self, member: &Arc<Member>) {
        self.member.get_or_init(|| Arc::downgrade(member));
    }

    fn member(&self) -> Option<Arc<Member>> {
        self.member.get()?.upgrade()
    }

    /// Runs for ever. Without it, histograms that nobody scrapes would grow.
    pub(crate) async fn upkeep(&self) {
        self.metrics.upkeep().await;
    }

    /// These need no token, and show no payload.
    pub(crate) fn router(self: Arc<Self>, listens_on_loopback: bool) -> Router {
        let routes = Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/status.json", get(status))
            .merge(page::routes())
            .with_state(self.clone());
        match listens_on_loopback {
            true => routes.layer(middleware::from_fn_with_state(self, refuse_foreign_host)),
            false => routes,
        }
    }

    /// The server and its status, or else the state in which it has none.
    async fn look(&self) -> Result<(Arc<Server>, Status), schema::State> {
        let seen = self.look_at_server().await;
        match self.member() {
            Some(member) => seen.ok().filter(|(server, _)| server.node.is_serving()).ok_or_else(|| member.state()),
            None => seen,
        }
    }

    async fn look_at_server(&self) -> Result<(Arc<Server>, Status), schema::State> {
        let server = self.server.borrow().clone().ok_or(schema::State::Starting)?;
        let server = server.upgrade().ok_or(schema::State::Stopped)?;
        let status = server.node.status().await.map_err(|_| schema::State::Stopped)?;
        Ok((server, status))
    }
}

/// A web page can point its own name at 127.0.0.1 (DNS rebinding), and then read a loopback listener through its
/// visitor's browser. Such a request has the page's name as its `Host`. One with no `Host` is not a browser's.
async fn refuse_foreign_host(State(monitor): State<Arc<Monitor>>, request: Request, next: Next) -> Response {
    let is_local = |host: &[u8]| Authority::try_from(host).is_ok_and(|authority| is_loopback(authority.host()));
    if request.headers().get_all(header::HOST).iter().all(|host| is_local(host.as_bytes())) {
        return next.run(request).await;
    }
    let detail = "a request to metrics.listen, whose Host is not localhost or a loopback address".into();
    monitor.observe(&Event::Refused { peer: None, reason: "unauthorized", detail });
    let remedy = "this port is on loopback, so it serves only requests to localhost or a loopback address; \
                  use one of those, or have your proxy send one as Host\n";
    (StatusCode::FORBIDDEN, PROTECTIONS, remedy).into_response()
}

fn state_of(seen: &Result<(Arc<Server>, Status), schema::State>) -> schema::State {
    seen.as_ref().map_or_else(|state| *state, |(_, status)| (&status.health).into())
}

async fn scrape(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let deadline = Instant::now() + SCRAPE_PATIENCE;
    if monitor.member().is_none() {
        let _ = timeout_at(deadline, monitor.server.subscribe().wait_for(Option::is_some)).await;
    }
    let mut seen = monitor.look().await;
    let is_counting = |status: &Status| status.is_current && status.peers.iter().any(|peer| !peer.lag_known);
    while seen.as_ref().is_ok_and(|(_, status)| is_counting(status)) && Instant::now() < deadline {
        sleep(SCRAPE_POLL).await;
        seen = monitor.look().await;
    }
    let status = seen.as_ref().ok().map(|(_, status)| status);
    let config = seen.as_ref().ok().map(|(server, _)| server.config());
    let gauges = gauges::render(state_of(&seen), status.zip(config.as_ref().map(|config| &config.node)));
    let cluster = monitor.member().map(|member| cluster::render(&member.cluster.status())).unwrap_or_default();
    let text = gauges + &cluster + &monitor.metrics.render(status) + &process::render();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn ready(State(monitor): State<Arc<Monitor>>) -> (StatusCode, String) {
    let state = state_of(&monitor.look().await);
    let code = if state == schema::State::Ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, format!("{}\n", state.word()))
}

async fn status(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let body = match (monitor.look().await, monitor.member()) {
        (Ok((server, status)), _) => server.describe(&status),
        (Err(_), Some(member)) => member.status(),
        (Err(state), None) => StatusBody { state, ..StatusBody::starting(monitor.name.clone()) },
    };
    ([(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], Json(body))
}
