//! `tidepost cluster status`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tidepost_replicator::MemberState;

use super::{POLL, STATUS, open_if_stopped};
use crate::base::output::{self, Listing, age, listed, size};
use crate::cli::status::ANSWER_PATIENCE;
use crate::client::Client;
use crate::cluster::Member;
use crate::schema::ClusterBody;

pub(super) async fn run(client: &mut Client, json: bool) -> Result<()> {
    client.follows = false;
    let cluster: ClusterBody = match open_if_stopped(client).await? {
        Some(member) => {
            // Without an answer it says that the roster is not known.
            let _ = tokio::time::timeout(ANSWER_PATIENCE, role_log_read(&member)).await;
            let cluster = member.describe();
            member.cluster.stop().await;
            cluster
        }
        None => tokio::time::timeout(ANSWER_PATIENCE, client.get(STATUS)).await.map_err(|_| {
            anyhow!("the member gave no answer in {ANSWER_PATIENCE:?}; it may be frozen or overloaded")
        })??,
    };
    if json {
        return output::json(&cluster);
    }
    print_members(&cluster)?;
    let ClusterBody { head, applied, roles, .. } = &cluster;
    let journal = size(cluster.journal_bytes);
    output::line(format_args!(
        "\nthe journal here ends at entry {head}, is applied through {applied}, and takes {journal}"
    ))?;
    output::line(format_args!("the role log is {roles}"))?;
    cluster.findings.iter().try_for_each(|finding| output::line(format_args!("\n{finding}")))
}

async fn role_log_read(member: &Member) {
    while let status = member.cluster.status()
        && status.members.is_empty()
        && status.role_log_error.is_none()
        && matches!(status.state, MemberState::Standby | MemberState::Rebuilding)
    {
        tokio::time::sleep(POLL).await;
    }
}

pub(in crate::cli) fn print_members(cluster: &ClusterBody) -> Result<()> {
    let ClusterBody { member, state, coordinator, epoch, in_sync, .. } = cluster;
    let role = match coordinator {
        Some(coordinator) => format!("the coordinator is {coordinator}, in epoch {epoch}"),
        None => "there is no coordinator".into(),
    };
    let in_sync = if in_sync.is_empty() { "none".into() } else { listed(in_sync) };
    output::line(format_args!(
        "this is the member {member} ({}); {role}; in sync: {in_sync}\n",
        state.replace('_', " ")
    ))?;
    let mut listing = Listing::new(["MEMBER", "ROLE", "IN SYNC", "LINK", "LAG", "ADDRESS", "API"], false);
    listing.page(&cluster.members, |member| {
        let role = if Some(&member.name) == coordinator.as_ref() { "coordinator" } else { "standby" };
        let link = match (member.link.as_deref(), member.heard_s) {
            (Some(link @ ("down" | "stalled")), Some(seconds)) => {
                format!("{link}, heard {} ago", age(Duration::from_secs(seconds)))
            }
            (link, _) => link.unwrap_or("-").into(),
        };
        let (in_sync, lag) =
            (if member.in_sync { "yes" } else { "no" }, member.lag.map_or("-".into(), |lag| lag.to_string()));
        [
            member.name.to_string(),
            role.into(),
            in_sync.into(),
            link,
            lag,
            member.address.clone(),
            member.api_url.clone(),
        ]
    })?;
    listing.finish("the members are not known, since the role log has not been read or is empty")
}
