//! What an operator's tools see: the log, and the listener with `/metrics`, `/healthz` and `/readyz`.

mod log;
mod metrics;

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tidepost_replicator::{Event, Node};

use self::log::Log;
pub(crate) use self::log::start_logging;
use self::metrics::Metrics;
use crate::api::shapes::state_word;

#[derive(Default)]
pub(crate) struct Monitor {
    metrics: Metrics,
    log: Log,
    /// Unset while the data directory is being opened.
    node: OnceLock<Node>,
}

impl Monitor {
    pub(crate) fn observe(&self, event: &Event) {
        self.metrics.record(event);
        self.log.write(event);
    }

    pub(crate) fn opened(&self, node: Node) {
        self.node.get_or_init(|| node);
    }

    /// Runs for ever. Without it, histograms that nobody scrapes would grow.
    pub(crate) async fn upkeep(&self) {
        self.metrics.upkeep().await;
    }

    /// These need no token, and show no payload.
    pub(crate) fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .with_state(self)
    }
}

async fn scrape(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let (status, free_bytes) = match monitor.node.get() {
        Some(node) => (node.status().await.ok().filter(|status| status.is_current), node.free_bytes().await.ok()),
        None => (None, None),
    };
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        monitor.metrics.render(status.as_ref(), free_bytes),
    )
}

async fn ready(State(monitor): State<Arc<Monitor>>) -> (StatusCode, String) {
    let state = match monitor.node.get() {
        Some(node) => node.status().await.map_or("stopped", |status| state_word(&status.health)),
        None => "starting",
    };
    (if state == "ready" { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, format!("{state}\n"))
}
