//! `tidepost repair`, for a stream that is damaged on disk, or broken because two servers hold
//! conflicting histories of it.
//!
//! With `--from` the server fetches a peer's history over their connection, and local writes that
//! are not in that history become dead letters, which an operator can requeue. With `--accept-loss`
//! it gives up what is damaged, which leaves a permanent gap in the stream. The server does the
//! work in one request. On a terminal this command shows the plan first wherever something would be
//! discarded. It fails unless the stream ends up sound. A repair through relays or bundles may
//! still be under way then, and goes on without the command.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use tidepost_replicator::{Mode, RepairError};
use tidepost_wire::ServerName;

use super::common::flags::{Discarding, parse_stream};
use super::common::interruption::unless_interrupted;
use super::common::prompt::confirm;
use super::common::verification::{advice_for, next_steps};
use crate::base::output::{self, tell};
use crate::base::url::escaped;
use crate::base::wording::{count, listed};
use crate::client::Client;
use crate::schema::Repaired;

/// The arguments of `tidepost repair`, with exactly one of `from` and `accept_loss`.
#[derive(Debug, Args)]
#[command(group(ArgGroup::new("how").required(true).args(["from", "accept_loss"])))]
pub(super) struct RepairArgs {
    /// The stream. With --accept-loss it may be left out, to give up only damaged receipts and kept
    /// deltas
    #[arg(value_parser = parse_stream)]
    stream: Option<String>,
    /// Take this peer's history. Deltas here that are not part of it become dead letters
    #[arg(long, value_name = "PEER", requires = "stream")]
    from: Option<ServerName>,
    /// Turn damage into a permanent gap. At its host, a broken stream continues with the history
    /// there
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    discarding: Discarding,
}

pub(super) async fn run(client: &mut Client, args: RepairArgs, json: bool) -> Result<()> {
    let RepairArgs { stream, from, discarding, .. } = args;
    let from = from.as_ref();
    let stream = stream.map_or(String::new(), |stream| format!("stream={}&", escaped(stream)));
    let how = from.map_or("accept_loss=true".into(), |peer| format!("from={peer}"));
    let path = |dry_run| format!("/v1/admin/repair?{stream}{how}&dry_run={dry_run}");
    if discarding.dry_run {
        let dry_run = true;
        let foreseen: Repaired = client.post(path(dry_run)).await?;
        let steps = plan(&foreseen, from);
        return if json {
            output::json(&foreseen)
        } else if steps.is_empty() {
            output::line("there is nothing to repair")
        } else {
            output::line(format_args!("would {}", steps.join("\nwould ")))
        };
    }
    if discarding.asks() {
        let dry_run = true;
        let foreseen: Repaired = client.post(path(dry_run)).await?;
        let steps = plan(&foreseen, from);
        // Replacing damaged bytes with a peer's discards nothing, and needs no question.
        let discards = from.is_none() || foreseen.was_broken.is_some();
        if discards && !steps.is_empty() {
            confirm(client, &format!("{}?", steps.join(",\nand "))).await?;
        }
    }
    // A stopped server needs its links in order to fetch from a peer.
    client.open_for(if from.is_some() { Mode::Serve } else { Mode::Offline }).await?;
    let dry_run = false;
    let repaired: Repaired = unless_interrupted(client.post(path(dry_run))).await?;
    if json {
        output::json(&repaired)?;
    } else {
        report(&repaired, from);
    }
    check_nothing_is_left(&repaired, from)
}

/// The steps that a repair would take, each as a phrase that begins with a verb. `from` is `None`
/// for `--accept-loss`.
fn plan(foreseen: &Repaired, from: Option<&ServerName>) -> Vec<String> {
    // A repair covers damaged history, which has `versions`, and the `spare` rows that nothing
    // waits for. It does not cover damaged queues.
    let repairable =
        foreseen.found.iter().filter(|damage| damage.versions.is_some() || damage.spare);
    let mut steps: Vec<_> = repairable
        .map(|damage| match from {
            Some(peer) => format!("mend from {peer} {damage}"),
            None => format!("give up for good {damage}"),
        })
        .collect();
    if foreseen.was_broken.is_some() {
        let stream = foreseen.stream.as_deref().unwrap_or_default();
        steps.push(match from {
            Some(peer) => format!(
                "take the history of {stream} from {peer}, with a gap for what {peer} has trimmed, \
                 and keep what differs here as dead letters"
            ),
            None => format!(
                "go on with {stream} as it is here, and leave each copy that differs to be \
                 repaired from this one"
            ),
        });
    }
    steps
}

/// Tells the user what the repair has achieved.
fn report(repaired: &Repaired, from: Option<&ServerName>) {
    let Repaired { stream, found, left, was_broken, broken, dead_letters, version, gaps, .. } =
        repaired;
    if found.is_empty() && was_broken.is_none() {
        tell!("there is nothing to repair");
    }
    let verb = if from.is_some() { "mended" } else { "gave up" };
    for damage in found {
        // A peer may have mended only part of a range, so with damage left none is called mended.
        if left.is_empty() || (from.is_none() && !left.contains(damage)) {
            tell!("{verb} {damage}");
        }
    }
    if *dead_letters > 0 {
        tell!(
            "{} made; see `tidepost queue list --dead`, and requeue what is still wanted",
            count(*dead_letters, "dead letter")
        );
    }
    let Some(stream) = stream else { return };
    if !left.is_empty() || broken.is_some() {
        return;
    }
    if gaps.is_empty() {
        tell!("{stream} is sound, at version {version}");
    } else {
        tell!("{stream} is sound, at version {version}, and lacks {} for good", listed(gaps));
    }
    if was_broken.is_some() && from.is_some() {
        tell!("versions may now mean other records, so its readers here must start again");
    }
}

/// Fails, with what to try next, if the stream is still broken or damage is left.
fn check_nothing_is_left(repaired: &Repaired, from: Option<&ServerName>) -> Result<()> {
    if let Some(peer) = from.filter(|_| repaired.pending) {
        bail!(RepairError::Pending(peer.clone()));
    }
    for damage in &repaired.left {
        tell!("damage: {damage}");
    }
    if let Some(reason) = &repaired.broken {
        let stream = repaired.stream.as_deref().unwrap_or_default();
        bail!("{stream} is still broken: {reason}; `tidepost status` says what to do");
    }
    if repaired.left.is_empty() {
        return Ok(());
    }
    let places = count(repaired.left.len() as u64, "place");
    if let Some(peer) = from {
        bail!(
            "damage is left in {places}, of which {peer} has no sound copy; name another peer, or \
             give --accept-loss"
        );
    }
    let advice: BTreeSet<_> = repaired.left.iter().map(advice_for).collect();
    bail!("damage is left in {places}{}", next_steps(advice))
}
