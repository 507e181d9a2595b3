//! `tidepost cluster recover --force`, the last resort of a cluster that has lost every in-sync
//! member. A cluster is one server on several machines, and only a member that is in sync, and so
//! has every acknowledged write, may become its coordinator (its leader). The command declares this
//! member the only one in sync.
//!
//! Whatever the others acknowledged beyond the end of this member's journal, its replicated log,
//! may be lost, and the command says so before it asks. It works on a running member through the
//! API, and on a stopped one directly.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::stopped::open_if_stopped;
use super::{CLUSTER_PATH, POLL, TAKEOVER_TIMEOUT};
use crate::base::failure::NotDone;
use crate::base::output::{self, tell};
use crate::base::wording::listed;
use crate::cli::common::flags::Discarding;
use crate::cli::common::prompt::confirm;
use crate::client::Client;
use crate::schema::{ClusterBody, ForcedRecovery};

/// What a recovery did or would do, and whether the member runs.
struct Recovered {
    recovery: ForcedRecovery,
    member_is_running: bool,
}

pub(super) async fn run(client: &mut Client, discarding: Discarding, json: bool) -> Result<()> {
    client.follows_coordinator = false;
    if discarding.asks() {
        let dry_run = true;
        let foreseen = recover(client, dry_run).await?.recovery;
        confirm(client, &format!("{}. Go on?", describe_loss(&foreseen))).await?;
    }
    let Recovered { recovery, member_is_running } = recover(client, discarding.dry_run).await?;
    let member = &recovery.member;
    let loss = describe_loss(&recovery);
    if json {
        output::json(&recovery)?;
    } else if discarding.dry_run {
        output::line(format_args!("would make {member} the only member in sync; {loss}"))?;
    } else {
        tell!("{member} is now the only member in sync; {loss}");
    }
    if discarding.dry_run {
        return Ok(());
    }
    if member_is_running {
        wait_for_role(client).await?;
        tell!("it is the coordinator; the other members realign when they come back");
    } else {
        tell!("next: `tidepost serve` here; the other members realign when they come back");
    }
    Ok(())
}

/// Forces the recovery, or with `dry_run` only reports what it would lose.
async fn recover(client: &mut Client, dry_run: bool) -> Result<Recovered> {
    tell!("waiting out the lease, to see that no other member holds the role");
    let Some(member) = open_if_stopped(client).await? else {
        let recovery =
            client.post(format!("{CLUSTER_PATH}/recover?force=true&dry_run={dry_run}")).await?;
        return Ok(Recovered { recovery, member_is_running: true });
    };
    let name = member.cluster.status().member;
    let forced = member.cluster.recover(dry_run).await;
    member.cluster.stop().await;
    Ok(Recovered {
        recovery: ForcedRecovery::new(name, dry_run, forced?),
        member_is_running: false,
    })
}

fn describe_loss(recovery: &ForcedRecovery) -> String {
    let ForcedRecovery { may_lose, was_in_sync, head, head_epoch, .. } = recovery;
    if !may_lose {
        return "it holds all that was acknowledged, so nothing is lost".into();
    }
    let others = if was_in_sync.is_empty() { "other members".into() } else { listed(was_in_sync) };
    format!(
        "its journal ends at entry {head} of epoch {head_epoch}, and whatever {others} \
         acknowledged after that may be lost: records, queued deltas, and changes of peers, tokens \
         and the key. The server takes back what its peers still hold"
    )
}

/// Waits until this member has become the coordinator.
async fn wait_for_role(client: &mut Client) -> Result<()> {
    let began = Instant::now();
    while client.get::<ClusterBody>(CLUSTER_PATH).await?.state != "coordinator" {
        let late = "it has not become the coordinator yet; see `tidepost cluster status`";
        ensure!(began.elapsed() < TAKEOVER_TIMEOUT, NotDone(late.into()));
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}
