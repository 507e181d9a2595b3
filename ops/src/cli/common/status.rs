//! Fetches a server's status for the commands that report on it, or that wait for it to change.
//!
//! The status is that of the server that the command was pointed at, even if that is a standby in a
//! cluster, whose other requests go to the leader, called the coordinator. A server that is still
//! opening its data, and a stopped member of a cluster that has no data yet, cannot answer through
//! the API. Each still gets a status that says so.

use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::client::Client;
use crate::cluster::files::{NoCopy, kept_aside};
use crate::config::Config;
use crate::findings;
use crate::schema::{State, StatusBody};

/// How long a running server has to give its status.
pub(crate) const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// After the API has been silent for this long, the metrics listener is asked whether the server is
/// still opening its data.
const STARTING_CHECK_DELAY: Duration = Duration::from_secs(3);

/// The server's status. A frozen server makes this fail rather than hang. The client stops
/// following a cluster's coordinator, for its later requests too.
pub(crate) async fn fetch_status(client: &mut Client) -> Result<StatusBody> {
    // Opening a stopped server's data may take any time.
    let limit = if client.seems_running() { STATUS_TIMEOUT } else { Duration::MAX };
    let status = tokio::time::timeout(limit, fetch_without_timeout(client)).await;
    status.map_err(|_| {
        anyhow!("the server gave no answer in {limit:?}; it may be frozen or overloaded")
    })?
}

async fn fetch_without_timeout(client: &mut Client) -> Result<StatusBody> {
    client.follows_coordinator = false;
    let starting = client.status_while_starting(STARTING_CHECK_DELAY);
    let status = tokio::select! {
        status = client.get("/v1/admin/status") => status,
        Some(status) = starting => Ok(status),
    };
    match (status, client.home()) {
        (Err(error), Some(home)) if error.is::<NoCopy>() => {
            let name = Config::load(home, &[])?.node.name;
            let findings = findings::of_stopped_member(kept_aside(home)).collect();
            Ok(StatusBody { state: State::Stopped, findings, ..StatusBody::starting(name) })
        }
        (status, _) => status,
    }
}
