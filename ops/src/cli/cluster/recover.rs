//! `tidepost cluster recover --force`.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{POLL, STATUS, TAKING_OVER, open_if_stopped};
use crate::base::failure::NotDone;
use crate::base::output::{self, listed, tell};
use crate::cli::args::Discarding;
use crate::cli::stream::confirm;
use crate::client::Client;
use crate::schema::{ClusterBody, ForcedRecovery};

pub(super) async fn run(client: &mut Client, discarding: Discarding, json: bool) -> Result<()> {
    client.follows = false;
    if discarding.asks() {
        let (rehearsal, _) = recover(client, true).await?;
        confirm(client, &format!("{}. Go on?", loss(&rehearsal))).await?;
    }
    let (recovery, is_running) = recover(client, discarding.dry_run).await?;
    let (member, loss) = (&recovery.member, loss(&recovery));
    match discarding.dry_run {
        _ if json => output::json(&recovery)?,
        true => output::line(format_args!("would make {member} the only member in sync; {loss}"))?,
        false => tell!("{member} is now the only member in sync; {loss}"),
    }
    match (discarding.dry_run, is_running) {
        (true, _) => {}
        (false, true) => wait_for_role(client).await?,
        (false, false) => tell!("next: `tidepost serve` here; the other members realign when they come back"),
    }
    Ok(())
}

/// Tells also whether the member is running.
async fn recover(client: &mut Client, dry_run: bool) -> Result<(ForcedRecovery, bool)> {
    tell!("waiting out the lease, to see that no other member holds the role");
    let Some(member) = open_if_stopped(client).await? else {
        return Ok((client.post(format!("{STATUS}/recover?force=true&dry_run={dry_run}")).await?, true));
    };
    let (name, forced) = (member.cluster.status().member, member.cluster.recover(dry_run).await);
    member.cluster.stop().await;
    Ok((ForcedRecovery::new(name, dry_run, forced?), false))
}

fn loss(ForcedRecovery { may_lose, was_in_sync, head, head_epoch, .. }: &ForcedRecovery) -> String {
    let by = if was_in_sync.is_empty() { "other members".into() } else { listed(was_in_sync) };
    match may_lose {
        false => "it holds all that was acknowledged, so nothing is lost".into(),
        true => format!(
            "its journal ends at entry {head} of epoch {head_epoch}, and whatever {by} acknowledged after that may be lost: \
             records, queued deltas, and changes of peers, tokens and the key. The server takes back what its peers still hold"
        ),
    }
}

async fn wait_for_role(client: &mut Client) -> Result<()> {
    let began = Instant::now();
    while client.get::<ClusterBody>(STATUS).await?.state != "coordinator" {
        let late = "it has not become the coordinator yet; see `tidepost cluster status`";
        ensure!(began.elapsed() < TAKING_OVER, NotDone(late.into()));
        tokio::time::sleep(POLL).await;
    }
    tell!("it is the coordinator; the other members realign when they come back");
    Ok(())
}
