//! `tidepost cluster handover`, which has a cluster's coordinator, the member that serves, pass
//! that role to a standby, which is one of the other members. The command waits for the new
//! coordinator, and exits 3 if that takes too long or if another member than the chosen one has
//! taken the role.

use anyhow::{Result, ensure};
use axum::http::Method;
use tidepost_wire::MemberName;

use super::{CLUSTER_PATH, POLL, TAKEOVER_TIMEOUT};
use crate::base::failure::NotDone;
use crate::base::output::{self, tell};
use crate::client::{Call, Client, OutOfReach, check_success};
use crate::schema::{ClusterBody, HandedOver};

/// Hands the role to `to`, or with `None` to a standby that the coordinator chooses.
pub(super) async fn run(client: &mut Client, to: Option<MemberName>, json: bool) -> Result<()> {
    let query = to.map_or(String::new(), |member| format!("?member={member}"));
    let handed: HandedOver = client.post(format!("{CLUSTER_PATH}/handover{query}")).await?;
    let HandedOver { from, coordinator: chosen } = &handed;
    let Ok(successor) = tokio::time::timeout(TAKEOVER_TIMEOUT, wait_for_successor(client)).await
    else {
        let why = format!(
            "{from} has given the role to {chosen}, which does not serve yet; see \
             `tidepost cluster status`"
        );
        return Err(NotDone(why).into());
    };
    let successor = successor?;
    ensure!(
        successor == *chosen,
        NotDone(format!(
            "{chosen} did not take the role, and {successor} has; see `tidepost cluster status` on \
             {chosen}"
        ))
    );
    if json {
        return output::json(&handed);
    }
    tell!("{chosen} is the coordinator, and {from} a standby");
    Ok(())
}

/// Waits until the member that gave the role up has heard from the next coordinator, and until that
/// one answers requests.
async fn wait_for_successor(client: &mut Client) -> Result<MemberName> {
    // The member that the command was pointed at is asked itself, since there may be no coordinator
    // to redirect to yet.
    client.follows_coordinator = false;
    let successor = loop {
        let status: ClusterBody = client.get(CLUSTER_PATH).await?;
        match status.coordinator {
            Some(successor) if status.hears_coordinator => break successor,
            _ => tokio::time::sleep(POLL).await,
        }
    };
    client.follows_coordinator = true;
    match client.send_retrying(Call::new(Method::GET, "/v1/admin/status")).await {
        Err(error) if error.is::<OutOfReach>() => {
            tell!("{successor} has the role; whether it serves yet cannot be seen from here");
        }
        answer => check_success(&answer?)?,
    }
    Ok(successor)
}
