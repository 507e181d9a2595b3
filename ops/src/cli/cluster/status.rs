//! `tidepost cluster status`, which prints a cluster as one member sees it, and changes nothing. A
//! cluster is one server on several machines, called members, of which the coordinator is the
//! leader.
//!
//! A stopped member is opened in this process, just long enough to read the role log, the external
//! store that lists the members and says which is the coordinator. Only the coordinator knows the
//! others' lag.

use std::time::Duration;

use anyhow::{Result, bail};
use tidepost_replicator::MemberState;

use super::stopped::open_if_stopped;
use super::{CLUSTER_PATH, POLL};
use crate::base::listing::Listing;
use crate::base::output;
use crate::base::wording::{age, listed, size};
use crate::cli::common::status::STATUS_TIMEOUT;
use crate::client::Client;
use crate::cluster::Member;
use crate::schema::ClusterBody;

pub(super) async fn run(client: &mut Client, json: bool) -> Result<()> {
    let cluster = fetch(client).await?;
    if json {
        return output::json(&cluster);
    }
    print_members(&cluster)?;
    let ClusterBody { head, applied, roles, .. } = &cluster;
    output::line(format_args!(
        "\nthe journal here ends at entry {head}, is applied through {applied}, and takes {}",
        size(cluster.journal_bytes)
    ))?;
    output::line(format_args!("the role log is {roles}"))?;
    for finding in &cluster.findings {
        output::line(format_args!("\n{finding}"))?;
    }
    Ok(())
}

async fn fetch(client: &mut Client) -> Result<ClusterBody> {
    client.follows_coordinator = false;
    if let Some(member) = open_if_stopped(client).await? {
        // If the role log does not answer in time, the report says that the members are not known.
        let _ = tokio::time::timeout(STATUS_TIMEOUT, wait_for_role_log(&member)).await;
        let cluster = member.describe();
        member.cluster.stop().await;
        return Ok(cluster);
    }
    match tokio::time::timeout(STATUS_TIMEOUT, client.get(CLUSTER_PATH)).await {
        Ok(answer) => answer,
        Err(_) => {
            bail!("the member gave no answer in {STATUS_TIMEOUT:?}; it may be frozen or overloaded")
        }
    }
}

/// Waits until a member that was just opened has read the role log, or has failed to.
async fn wait_for_role_log(member: &Member) {
    while let status = member.cluster.status()
        && status.members.is_empty()
        && status.role_log_error.is_none()
        && matches!(status.state, MemberState::Standby | MemberState::Rebuilding)
    {
        tokio::time::sleep(POLL).await;
    }
}

/// Prints who this member and the coordinator are, and a table of all members.
pub(crate) fn print_members(cluster: &ClusterBody) -> Result<()> {
    let ClusterBody { member, state, coordinator, epoch, in_sync, .. } = cluster;
    let state = state.replace('_', " ");
    let role = match coordinator {
        Some(coordinator) => format!("the coordinator is {coordinator}, in epoch {epoch}"),
        None => "there is no coordinator".into(),
    };
    let in_sync = if in_sync.is_empty() { "none".into() } else { listed(in_sync) };
    output::line(format_args!(
        "this is the member {member} ({state}); {role}; in sync: {in_sync}\n"
    ))?;
    let json = false;
    let mut listing =
        Listing::new(["MEMBER", "ROLE", "IN SYNC", "LINK", "LAG", "ADDRESS", "API"], json);
    listing.page(&cluster.members, |member| {
        let is_coordinator = coordinator.as_ref() == Some(&member.name);
        let link = match (member.link.as_deref(), member.heard_s) {
            (Some(link @ ("down" | "stalled")), Some(seconds)) => {
                format!("{link}, heard {} ago", age(Duration::from_secs(seconds)))
            }
            (link, _) => link.unwrap_or("-").into(),
        };
        [
            member.name.to_string(),
            if is_coordinator { "coordinator" } else { "standby" }.into(),
            if member.in_sync { "yes" } else { "no" }.into(),
            link,
            member.lag.map_or("-".into(), |lag| lag.to_string()),
            member.address.clone(),
            member.api_url.clone(),
        ]
    })?;
    listing.finish("the members are not known, since the role log has not been read or is empty")
}
