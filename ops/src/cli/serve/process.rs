//! The state and the background work of a `tidepost serve` process that are the same for a single
//! server and for a member of a cluster (one server on several machines): telling systemd and the
//! log how it fares, letting commands find it, and the parts of a reload that belong to the
//! process.
//!
//! A [`Process`] lasts from start to exit, and holds the lock on the data throughout. A member has
//! the server open only while it leads its cluster, so it may open and close it many times.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use sd_notify::NotifyState;
use tidepost_replicator::Observer;
use tokio::signal::unix::Signal;
use tokio::sync::Notify;
use tracing::{error, info, warn};

use super::systemd::Systemd;
use crate::base::home::{Addresses, Home, Lock};
use crate::base::memory;
use crate::cli::common::interruption::Interruptions;
use crate::config::{Config, Listen, Override};
use crate::http::listener::tls::Certificate;
use crate::http::state::server::Server;
use crate::monitor::{Monitor, log_backlog, set_log_format};

/// How often the process checks that `listening.json` is in place.
const ANNOUNCE_EVERY: Duration = Duration::from_millis(500);

/// What a serving process has, whether or not its server is open.
pub(super) struct Process {
    pub(super) home: Home,
    /// The lock on `listening.json`, by which commands know that this process runs. It is `None`
    /// while the file cannot be written. It is declared, and so dropped, before `lock`, so that
    /// whoever locks the data next does not take this process for running.
    pub(super) announcement: Mutex<Option<Lock>>,
    /// The lock on the data.
    pub(super) lock: Arc<Lock>,
    /// The `--set` flags, which apply again at every reload.
    pub(super) overrides: Vec<Override>,
    /// Where the listeners are bound.
    pub(super) addresses: Addresses,
    /// The API's certificate, if it has TLS.
    pub(super) certificate: Option<Certificate>,
    /// The log and the metrics.
    pub(super) monitor: Arc<Monitor>,
    /// The callback that gives the replicator's events to `monitor`.
    pub(super) observer: Observer,
    /// Notified whenever there may be a peer that has joined by invite or changed its key, and
    /// that only the data knows of.
    pub(super) peers_changed: Arc<Notify>,
    pub(super) systemd: Systemd,
}

/// The signals that a serving process acts on.
pub(super) struct Signals {
    /// SIGHUP, which asks for a reload.
    pub(super) hangups: Signal,
    pub(super) interruptions: Interruptions,
}

impl Process {
    fn describe_listeners(&self) -> String {
        let Addresses { link, api, metrics, cluster, .. } = self.addresses;
        let with_tls = if self.certificate.is_some() { " with TLS" } else { "" };
        let members = cluster.map_or(String::new(), |address| format!(", members on {address}"));
        format!(
            "links on {}, the API on {api}{with_tls}, metrics on {}{members}",
            Listen(link),
            Listen(metrics)
        )
    }

    /// Tells the log and systemd that `who` has started.
    pub(super) fn report_started(&self, who: &str) {
        let listeners = self.describe_listeners();
        info!("{who} has started, with tidepost {}: {listeners}", env!("CARGO_PKG_VERSION"));
        self.systemd.notify(&[NotifyState::Ready, NotifyState::Status(&listeners)]);
    }

    pub(super) fn report_stopping(&self) {
        self.systemd.notify(&[NotifyState::Stopping]);
    }

    /// The background work that goes on whether or not a server is open.
    pub(super) async fn run_upkeep(&self) -> Infallible {
        let (_, (), never) =
            tokio::join!(self.keep_announced(), self.monitor.upkeep(), memory::keep_releasing());
        never
    }

    /// Writes `listening.json` whenever it is missing, since commands find the server by it. A full
    /// disk may keep the first start from making it, and somebody may remove it later.
    async fn keep_announced(&self) -> Infallible {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(ANNOUNCE_EVERY).await;
            let mut announcement = self.announcement.lock().unwrap_or_else(PoisonError::into_inner);
            if announcement.is_some() && self.home.addresses_file().exists() {
                continue;
            }
            *announcement = None;
            match self.home.announce(&self.addresses) {
                Ok(lock) => {
                    *announcement = Some(lock);
                    has_warned = false;
                }
                Err(_) if has_warned => {}
                Err(why) => {
                    warn!("until this can be done, commands need --url: {why:#}");
                    has_warned = true;
                }
            }
        }
    }

    /// The background work for an open server: logging its backlog, and writing each peer that has
    /// joined by invite, and each new key, into the files outside `data/`. It never ends.
    pub(super) async fn run_server_upkeep(&self, server: &Server) {
        let record_peers = async {
            loop {
                if let Err(why) = server.adopt_revocations().await {
                    warn!("{why:#}; it stays revoked, so take it out of the file yourself");
                }
                if let Err(why) = server.adopt_guests().await {
                    warn!("{why:#}; mend that and reload, or add its table to the file yourself");
                }
                server.keep_keys().await;
                self.peers_changed.notified().await;
            }
        };
        let _: (_, Infallible) = tokio::join!(log_backlog(&server.node), record_peers);
    }

    /// Runs `reload`, which applies a new configuration to the server and gives it. This then
    /// applies the log format and the certificate, and tells the log and systemd the result.
    pub(super) async fn reload(&self, reload: impl Future<Output = Result<Arc<Config>>>) {
        let mut reloading = vec![NotifyState::Reloading];
        reloading.extend(NotifyState::monotonic_usec_now());
        self.systemd.notify(&reloading);
        let status = match reload.await {
            Ok(config) => {
                set_log_format(config.log_format);
                self.reload_certificate(&config)
            }
            Err(why) => {
                error!("kept the old configuration: {why:#}");
                "the last reload was refused, and the old configuration stays; run \
                 `tidepost config check`"
                    .into()
            }
        };
        self.systemd.notify(&[NotifyState::Ready, NotifyState::Status(&status)]);
        // If the file could not take a peer that had joined, it may have been mended now.
        self.peers_changed.notify_one();
    }

    /// Ends a reload that has succeeded so far, and gives the status line for systemd.
    fn reload_certificate(&self, config: &Config) -> String {
        if let Some(certificate) = &self.certificate
            && let Some(files) = &config.api.tls
            && let Err(why) = certificate.reload(files)
        {
            error!("reloaded the configuration, and kept the old certificate: {why:#}");
            return "the new certificate was refused, and the old one stays; run \
                    `tidepost config check`"
                .into();
        }
        info!("reloaded the configuration");
        self.describe_listeners()
    }
}
