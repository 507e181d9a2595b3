//! `tidepost receipt`, which shows how far a delta, the unit of one write, has come: from queued on
//! this server's disk to its outcome, which is the decision of the stream's host, the server that
//! orders it. It changes nothing.
//!
//! With `--wait` the exit status is 0 only if the delta has a version, a sequence number in the
//! stream, which shows that it was committed or was a duplicate. A rejection, or no outcome in
//! time, gives 3.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tidepost_wire::DeltaId;
use tokio::time::Instant;

use crate::base::failure::NotDone;
use crate::base::output;
use crate::client::Client;
use crate::config::parse_duration;
use crate::schema::ReceiptBody;

/// How long after the end of `--wait` the server's answer is still waited for.
const ANSWER_GRACE: Duration = Duration::from_secs(5);
/// The pause before asking again, after an answer that came early and had no outcome.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The arguments of `tidepost receipt`.
#[derive(Debug, Args)]
pub(super) struct ReceiptArgs {
    id: DeltaId,
    /// Wait up to this long for the delta's outcome
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
}

pub(super) async fn run(client: &mut Client, args: ReceiptArgs, json: bool) -> Result<()> {
    let ReceiptArgs { id, wait } = args;
    let mut receipt: ReceiptBody = client.get(format!("/v1/receipts/{id}")).await?;
    // A stopped server has no links, so no outcome could come.
    if let Some(wait) = wait
        && !client.is_offline()
    {
        receipt = wait_for_outcome(client, id, receipt, Instant::now() + wait).await?;
    }
    let ReceiptBody { stream, state, version, reason, .. } = &receipt;
    if json {
        output::json(&receipt)?;
    } else if let Some(version) = version {
        output::line(format_args!("{id} for {stream}: {state}, at version {version}"))?;
    } else if let Some(reason) = reason {
        output::line(format_args!("{id} for {stream}: {state}: {reason}"))?;
    } else {
        output::line(format_args!("{id} for {stream}: {state}, with no outcome yet"))?;
    }
    if wait.is_none() || version.is_some() {
        Ok(())
    } else if reason.is_some() {
        Err(NotDone(format!("the delta's outcome is: {state}")).into())
    } else {
        Err(NotDone("there was no outcome in time; `tidepost status` shows the link".into()).into())
    }
}

fn has_outcome(receipt: &ReceiptBody) -> bool {
    receipt.version.is_some() || receipt.reason.is_some()
}

/// Long-polls until the delta has an outcome or the deadline passes, and gives the newest receipt.
/// One poll may not do, since a server that stops answers early or not at all.
async fn wait_for_outcome(
    client: &mut Client,
    id: DeltaId,
    mut receipt: ReceiptBody,
    deadline: Instant,
) -> Result<ReceiptBody> {
    while !has_outcome(&receipt) && Instant::now() < deadline {
        let left = deadline.saturating_duration_since(Instant::now());
        let request =
            client.get_resuming(format!("/v1/receipts/{id}?wait={}ms", left.as_millis() + 1));
        let Ok(answer) = tokio::time::timeout(left + ANSWER_GRACE, request).await else { break };
        receipt = answer?;
        if !has_outcome(&receipt) {
            client.release().await?;
            tokio::time::sleep_until(deadline.min(Instant::now() + RETRY_PAUSE)).await;
        }
    }
    Ok(receipt)
}
