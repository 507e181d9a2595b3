//! `tidepost restore --finish`, which ends a recovery without the peers that will not come.
//!
//! A server that may have lost data, as after a restore, is *recovering*: it commits nothing to its
//! own streams until it has compared its history with every peer's, and fetched what it lacks.
//! Finishing gives up the wait for the peers that are not connected, so whatever only they hold may
//! be lost. The command then waits until the recovery has really ended, or exits 3.

use std::time::{Duration, Instant};

use anyhow::Result;
use tidepost_replicator::Mode;

use crate::base::failure::NotDone;
use crate::base::output::{self, tell};
use crate::base::wording::listed;
use crate::cli::common::flags::Discarding;
use crate::cli::common::prompt::confirm;
use crate::cli::common::status::fetch_status;
use crate::client::Client;
use crate::schema::Finished;

/// How long the command waits for the server to compare with the peers that do have a link, and to
/// commit the writes that they have sent again.
const END_TIMEOUT: Duration = Duration::from_secs(60);
/// The time between looks at the status meanwhile.
const POLL: Duration = Duration::from_millis(25);

pub(crate) async fn run(client: &mut Client, discarding: Discarding, json: bool) -> Result<()> {
    let path = |dry_run| format!("/v1/admin/recovery/finish?dry_run={dry_run}");
    if discarding.asks() {
        let dry_run = true;
        let Finished { not_met, .. } = client.post(path(dry_run)).await?;
        if !not_met.is_empty() {
            confirm(client, &format!("go on without what {} may hold?", listed(&not_met))).await?;
        }
    }
    let dry_run = discarding.dry_run;
    if !dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let finished: Finished = client.post(path(dry_run)).await?;
    if !dry_run {
        wait_for_the_end(client).await?;
    }
    let absent =
        if finished.not_met.is_empty() { "nobody".into() } else { listed(&finished.not_met) };
    if json {
        output::json(&finished)?;
    } else if !finished.was_recovering {
        tell!("the server is not recovering, so there is nothing to finish");
    } else if dry_run {
        output::line(format_args!("would stop waiting for {absent}"))?;
    } else if finished.not_met.is_empty() {
        tell!("the recovery has ended");
    } else {
        tell!(
            "the recovery has ended without {absent}; a peer that comes later is still compared \
             with, and a stream that has gone another way by then is broken"
        );
    }
    Ok(())
}

/// Polls the status until the recovery has ended. It fails at the timeout, or at once if only a
/// pause of the server holds the recovery up.
async fn wait_for_the_end(client: &mut Client) -> Result<()> {
    let began = Instant::now();
    loop {
        let status = fetch_status(client).await?;
        let Some(recovery) = status.recovering else { return Ok(()) };
        let why = if recovery.awaited.is_empty() && status.paused {
            "applying is paused; run `tidepost queue resume`".into()
        } else if began.elapsed() < END_TIMEOUT {
            tokio::time::sleep(POLL).await;
            continue;
        } else if recovery.awaited.is_empty() {
            "it is still committing what origins had kept; `tidepost queue drain` waits for that"
                .into()
        } else {
            format!(
                "it is still comparing with {}; wait, or `tidepost peer hold` that link and finish \
                 again",
                listed(&recovery.awaited)
            )
        };
        return Err(NotDone(format!("the recovery has not ended: {why}")).into());
    }
}
