//! `tidepost serve` for a server that is no member of a cluster. It opens the data, serves the API,
//! reloads at each SIGHUP, and stops at SIGTERM or Ctrl-C, or when its node, the replication
//! engine, has ended by itself.
//!
//! A stop takes a bounded time even if the disk hangs. Cutting it short loses nothing, since all
//! that was acknowledged has been synced.

use std::time::Duration;

use anyhow::{Context, Result};
use tidepost_replicator::Mode;
use tracing::info;

use super::listeners::Listeners;
use super::process::{Process, Signals};
use crate::config::Config;
use crate::http::routing::guard::Guard;
use crate::http::state::server::{Opening, Server};

/// How long a stop waits for the disk.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn run(
    process: Process,
    config: Config,
    admin_token: &str,
    listeners: Listeners,
    signals: Signals,
) -> Result<()> {
    let Signals { mut hangups, mut interruptions } = signals;
    let server = Server::open(Opening {
        overrides: process.overrides.clone(),
        listener: listeners.link,
        observer: process.observer.clone(),
        ..Opening::for_command(process.home.clone(), process.lock.clone(), config, Mode::Serve)
    })
    .await?;
    process.monitor.opened(Some(&server));
    let guard = Guard::new(server.clone(), admin_token);
    let api = listeners.api.serve(guard.clone().handler());
    process.report_started(server.config().node.name.as_str());

    let reloads = async {
        while hangups.recv().await.is_some() {
            let reload = async {
                // The token is read first, so that a bad file changes nothing.
                let token = process.home.token()?;
                server.reload().await?;
                guard.replace_admin_token(&token);
                Ok(server.config())
            };
            process.reload(reload).await;
        }
    };
    let background =
        async { tokio::join!(process.run_server_upkeep(&server), reloads, process.run_upkeep()) };
    tokio::select! {
        biased;
        _ = background => {}
        () = interruptions.next() => {}
        _ = server.node.ended() => {}
    }

    process.report_stopping();
    // No new request is taken, and those that wait for the node are answered as it stops.
    let last_answers = api.stop();
    let stopped = tokio::time::timeout(STOP_TIMEOUT, server.node.stop()).await;
    last_answers.await;
    stopped
        .context("the disk did not answer while stopping; all that was acknowledged is on it")??;
    info!("stopped");
    Ok(())
}
