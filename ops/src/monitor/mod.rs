//! What an operator's tools see of a running server: its log, its metrics, its probes and its
//! status page.
//!
//! `tidepost serve` makes one [`Monitor`] before it opens the data, and gives it every `Event` that
//! the replicator reports, such as a link that went down.
//!
//! - `log` and `metrics` turn those events into log lines, and into counters and histograms.
//! - `gauges` and `process` make metrics at each scrape, from the server's status and from `/proc`.
//! - `cluster` has the log lines and gauges of a member of a cluster.
//! - `backlog` logs what was queued at the start, and when it has drained.
//! - `routes` serves the metrics and probes, and `page` the status page.
//!
//! The monitor only observes, and changes no data or setting. It refers to the server and the
//! cluster member weakly, so it never keeps the data open after they have been dropped.

mod backlog;
mod cluster;
mod gauges;
mod log;
mod metrics;
mod page;
mod process;
mod routes;

use std::sync::{Arc, OnceLock, Weak};

use tidepost_replicator::{Event, Status};
use tidepost_wire::ServerName;
use tokio::sync::watch;

pub(crate) use self::backlog::log_backlog;
use self::log::Log;
pub(crate) use self::log::{set_log_format, start_logging};
use self::metrics::Metrics;
use crate::cluster::Member;
use crate::http::state::server::Server;
use crate::schema::State;

/// The log and the metrics of one process.
pub(crate) struct Monitor {
    name: ServerName,
    metrics: Metrics,
    log: Log,
    /// The open server. `None` while the data is being opened, and on a standby.
    server: watch::Sender<Option<Weak<Server>>>,
    /// Is set if this process is a member of a cluster.
    member: OnceLock<Weak<Member>>,
}

/// An open server, and its status at one moment.
struct Snapshot {
    server: Arc<Server>,
    status: Status,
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

    /// Counts and logs an event. It may be called from any thread, and never waits for the log's
    /// reader.
    pub(crate) fn observe(&self, event: &Event) {
        self.metrics.record(event);
        self.log.write(event);
    }

    /// Notes that the server has been opened, or with `None` that it has been closed.
    pub(crate) fn opened(&self, server: Option<&Arc<Server>>) {
        self.server.send_replace(server.map(Arc::downgrade));
    }

    /// Notes that this process is a member of a cluster.
    pub(crate) fn joined(&self, member: &Arc<Member>) {
        self.member.get_or_init(|| Arc::downgrade(member));
    }

    fn member(&self) -> Option<Arc<Member>> {
        self.member.get()?.upgrade()
    }

    /// Folds the histograms' samples at intervals, for ever. Without that they would grow while
    /// nobody scrapes.
    pub(crate) async fn upkeep(&self) {
        self.metrics.upkeep().await;
    }

    /// The server and its status, or else the state in which there is none to show. A member shows
    /// its server only while it is sure to be the coordinator.
    async fn snapshot(&self) -> Result<Snapshot, State> {
        let seen = self.snapshot_of_server().await;
        match self.member() {
            Some(member) => {
                seen.ok().filter(|seen| seen.server.node.is_serving()).ok_or_else(|| member.state())
            }
            None => seen,
        }
    }

    async fn snapshot_of_server(&self) -> Result<Snapshot, State> {
        let server = self.server.borrow().clone().ok_or(State::Starting)?;
        let server = server.upgrade().ok_or(State::Stopped)?;
        let status = server.node.status().await.map_err(|_| State::Stopped)?;
        Ok(Snapshot { server, status })
    }
}
