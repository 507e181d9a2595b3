//! `tidepost queue drain`, which waits until no delta (write) is queued to or from a peer. On a
//! stopped server it opens the data and connects to the peers itself meanwhile.
//!
//! The command exits 0 only if everything has been delivered. It exits 3 if something is left, or
//! if there are dead letters, which are deltas that were rejected or given up, that no drain has
//! reported yet. The server marks those as reported only after this command has listed them.

use std::time::{Duration, Instant};

use anyhow::Result;
use axum::http::Method;
use clap::Args;
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;

use super::remaining::Remaining;
use crate::base::failure::NotDone;
use crate::base::output::{self, tell};
use crate::base::progress::Progress;
use crate::base::wording::{age, count};
use crate::cli::common::interruption::Interruptions;
use crate::client::{Call, Client, parse_json};
use crate::config::parse_duration;
use crate::schema::{QueueEntry, Reported, Retried, StatusBody};

/// The shortest time between looks at the status. It is short, since most drains are.
const MIN_POLL: Duration = Duration::from_millis(10);
/// The time between looks is a tenth of the time waited so far, up to this.
const MAX_POLL: Duration = Duration::from_millis(100);
/// The time allowed beyond `--timeout` for opening the data and for saying what is left.
const TIMEOUT_GRACE: Duration = Duration::from_secs(5);
/// The most dead letters that the report names.
const MAX_NAMED: usize = 10;

/// The arguments of `tidepost queue drain`.
#[derive(Debug, Args)]
pub(crate) struct DrainArgs {
    /// Wait only for this peer
    #[arg(long, value_name = "NAME")]
    peer: Option<ServerName>,
    /// Give up after this long, with exit status 3
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Exit 3 for any dead letter, even one that an earlier drain has reported
    #[arg(long)]
    fail_on_dead: bool,
}

pub(super) async fn run(client: &mut Client, args: DrainArgs, json: bool) -> Result<()> {
    // Signals are caught so that a stopped server that the drain has opened is closed cleanly.
    let mut interruptions = Interruptions::catch_with_deadline()?;
    let limit = args.timeout.map_or(Duration::MAX, |timeout| timeout + TIMEOUT_GRACE);
    let cause = tokio::select! {
        result = drain(client, args, json) => return result,
        () = tokio::time::sleep(limit) => {
            "the server gave no answer in time, so what is left is not known; check that it runs"
        }
        () = interruptions.next() => {
            "the drain was interrupted, and nothing is lost; `tidepost status` shows what is left"
        }
    };
    Err(NotDone(cause.into()).into())
}

async fn drain(client: &mut Client, args: DrainArgs, json: bool) -> Result<()> {
    let began = Instant::now();
    let peer = args.peer.as_ref();
    let peer_filter = peer.map_or(String::new(), |peer| format!("peer={peer}&"));
    let before = fetch_status(client).await?;
    if before.former_peers.iter().any(|former| Some(&former.name) == peer) {
        // There can be no link to a server that is no longer a peer.
        client.open_for(Mode::Offline).await?;
    } else {
        client.open_for(Mode::Serve).await?;
        client.post::<Retried>(format!("/v1/admin/peers/retry?{peer_filter}")).await?;
    }
    let status = wait(client, peer, args.timeout).await?;
    let remaining = Remaining::of(&status, peer, client.is_offline());

    // The requests that list dead letters and that mark them as reported get the same bound, so
    // that none is marked without being listed.
    let letter_filter = format!("dead_until={}&{peer_filter}", status.dead_letters_made);
    let mut unreported = DeadLetters::default();
    let mut reported = DeadLetters::default();
    // A status that is not `current` means that the data cannot be opened, so nothing could be
    // listed.
    if status.current && status.dead_letters > 0 {
        unreported = DeadLetters::list(client, &format!("unreported=true&{letter_filter}")).await?;
        if args.fail_on_dead && unreported.count == 0 {
            reported = DeadLetters::list(client, &letter_filter).await?;
        }
    }
    if json {
        output::json(&serde_json::json!({
            "drained": remaining.items.is_empty(), "left": remaining.items,
            "new_dead_letters": unreported.count, "status": status,
        }))?;
    }
    let made_meanwhile = status.dead_letters_made.saturating_sub(before.dead_letters_made);
    let mut failures = Vec::new();
    failures.extend(describe_remaining(&remaining));
    failures.extend(unreported.describe(if unreported.count <= made_meanwhile {
        "produced"
    } else {
        "found"
    }));
    failures.extend(reported.describe("found"));
    // The dead letters are marked last, so that the next drain reports them if this one could not.
    if unreported.count > 0
        && let Err(why) =
            client.post::<Reported>(format!("/v1/admin/queue/reported?{letter_filter}")).await
    {
        failures.push(format!("the next drain may report them again: {why:#}"));
    }
    if !failures.is_empty() {
        return Err(NotDone(failures.join("\n")).into());
    }

    // Only the count is used here, which does not depend on `is_offline`.
    let is_offline = false;
    match Remaining::of(&before, peer, is_offline).deltas {
        0 => tell!("drained"),
        deltas => tell!("drained {} in {}", count(deltas, "delta"), age(began.elapsed())),
    }
    for finding in status.findings.iter().filter(|finding| finding.is_about(peer)) {
        tell!("{finding}");
    }
    Ok(())
}

/// The status, from a cluster's coordinator if there is one, and through a restart of the server.
async fn fetch_status(client: &mut Client) -> Result<StatusBody> {
    parse_json(&client.send_retrying(Call::new(Method::GET, "/v1/admin/status")).await?)
}

/// Shows the progress until waiting is of no more use or has timed out, and gives the last status.
async fn wait(
    client: &mut Client,
    peer: Option<&ServerName>,
    timeout: Option<Duration>,
) -> Result<StatusBody> {
    let began = Instant::now();
    let mut progress = Progress::new("waiting", "delta");
    loop {
        let status = fetch_status(client).await?;
        let remaining = Remaining::of(&status, peer, client.is_offline());
        if !remaining.may_end || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            return Ok(status);
        }
        let mut detail = remaining.items;
        detail.extend(remaining.reasons.iter().map(|finding| finding.what.clone()));
        progress.show(remaining.deltas, &detail.join("; "));
        tokio::time::sleep((began.elapsed() / 10).clamp(MIN_POLL, MAX_POLL)).await;
    }
}

/// Says what has not drained and why, unless everything has.
fn describe_remaining(remaining: &Remaining) -> Option<String> {
    if remaining.items.is_empty() {
        return None;
    }
    let mut lines = remaining.items.clone();
    lines.extend(
        remaining
            .reasons
            .iter()
            .map(|finding| format!("{}\n    next: {}", finding.what, finding.next)),
    );
    Some(format!("the queues have not drained:\n  {}", lines.join("\n  ")))
}

/// The dead letters that pass some filter.
#[derive(Default)]
struct DeadLetters {
    count: u64,
    /// A line for each of the first [`MAX_NAMED`].
    named: Vec<String>,
}

impl DeadLetters {
    /// Lists those that pass `filter`, which is part of a query and ends in `&`.
    async fn list(client: &mut Client, filter: &str) -> Result<Self> {
        let mut letters = Self::default();
        let line = |letter: QueueEntry| {
            format!("{} for {}: {}", letter.id, letter.stream, letter.reason.unwrap_or_default())
        };
        let add_page = |page: Vec<QueueEntry>| {
            letters.count += page.len() as u64;
            letters.named.extend(page.into_iter().take(MAX_NAMED - letters.named.len()).map(line));
            Ok(())
        };
        client.pages(&format!("/v1/admin/queue?dead=true&{filter}"), add_page).await?;
        Ok(letters)
    }

    /// Says that the drain `verb` these letters, unless there are none.
    fn describe(&self, verb: &str) -> Option<String> {
        let letters = count(self.count, "dead letter");
        let named = self.named.join("\n  ");
        (self.count > 0).then(|| {
            format!("the drain {verb} {letters}; see `tidepost queue list --dead`:\n  {named}")
        })
    }
}
