//! `tidepost repair` and `restore --finish`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;

use super::args::{Discarding, Repair};
use super::common::interruption::unless_interrupted;
use super::status::fetch_promptly;
use super::stream::confirm;
use super::verify::remedy;
use crate::base::failure::NotDone;
use crate::base::output::{self, count, listed, tell};
use crate::base::url::escaped;
use crate::client::Client;
use crate::schema::{Finished, Repaired};

/// How long `restore --finish` waits for the peers that have a link, and for what origins have handed back.
const FINISH_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(25);

pub(super) async fn repair(
    client: &mut Client,
    Repair { stream, from, discarding, .. }: Repair,
    json: bool,
) -> Result<()> {
    let stream = stream.map_or(String::new(), |stream| format!("stream={}&", escaped(stream)));
    let how = from.as_ref().map_or("accept_loss=true".into(), |peer| format!("from={peer}"));
    let path = |dry_run| format!("/v1/admin/repair?{stream}{how}&dry_run={dry_run}");
    if discarding.dry_run || discarding.asks() {
        let foreseen: Repaired = client.post(path(true)).await?;
        let plan = plan(&foreseen, from.as_ref());
        if discarding.dry_run {
            let text = if plan.is_empty() {
                "there is nothing to repair".into()
            } else {
                format!("would {}", plan.join("\nwould "))
            };
            return if json { output::json(&foreseen) } else { output::line(text) };
        }
        // Mending discards nothing.
        if !plan.is_empty() && (from.is_none() || foreseen.was_broken.is_some()) {
            confirm(client, &format!("{}?", plan.join(",\nand "))).await?;
        }
    }
    client.open_for(if from.is_some() { Mode::Serve } else { Mode::Offline }).await?;
    let repaired: Repaired = unless_interrupted(client.post(path(false))).await?;
    match json {
        true => output::json(&repaired)?,
        false => report(&repaired, from.as_ref()),
    }
    check_whole(&repaired, from.as_ref())
}

fn plan(Repaired { stream, found, was_broken, .. }: &Repaired, from: Option<&ServerName>) -> Vec<String> {
    let stream = stream.as_deref().unwrap_or_default();
    let curable = found.iter().filter(|damage| damage.versions.is_some() || damage.spare);
    let damage = curable.map(|damage| match from {
        Some(peer) => format!("mend from {peer} {damage}"),
        None => format!("give up for good {damage}"),
    });
    let fork = was_broken.as_ref().map(|_| match from {
        Some(peer) => format!("take the history of {stream} from {peer}, with a gap for what {peer} has trimmed, and keep what differs here as dead letters"),
        None => {
            format!("go on with {stream} as it is here, and leave each copy that differs to be repaired from this one")
        }
    });
    damage.chain(fork).collect()
}

fn report(repaired: &Repaired, from: Option<&ServerName>) {
    let Repaired { stream, found, left, was_broken, broken, dead_letters, version, gaps, .. } = repaired;
    if found.is_empty() && was_broken.is_none() {
        tell!("there is nothing to repair");
    }
    for damage in found.iter().filter(|damage| left.is_empty() || (from.is_none() && !left.contains(damage))) {
        tell!("{} {damage}", if from.is_some() { "mended" } else { "gave up" });
    }
    if *dead_letters > 0 {
        tell!(
            "{} made; see `tidepost queue list --dead`, and requeue what is still wanted",
            count(*dead_letters, "dead letter")
        );
    }
    let Some(stream) = stream.as_ref().filter(|_| left.is_empty() && broken.is_none()) else { return };
    match &gaps[..] {
        [] => tell!("{stream} is sound, at version {version}"),
        gaps => tell!("{stream} is sound, at version {version}, and lacks {} for good", listed(gaps)),
    }
    if was_broken.is_some() && from.is_some() {
        tell!("versions may now mean other records, so its readers here must start again");
    }
}

fn check_whole(Repaired { stream, left, broken, .. }: &Repaired, from: Option<&ServerName>) -> Result<()> {
    left.iter().for_each(|damage| tell!("damage: {damage}"));
    match (broken, from) {
        (Some(reason), _) => {
            bail!(
                "{} is still broken: {reason}; `tidepost status` says what to do",
                stream.as_deref().unwrap_or_default()
            )
        }
        _ if left.is_empty() => Ok(()),
        (None, Some(peer)) => bail!(
            "damage is left in {}, of which {peer} has no sound copy; name another peer, or give --accept-loss",
            count(left.len() as u64, "place")
        ),
        (None, None) => {
            let remedies: BTreeSet<_> = left.iter().map(remedy).collect();
            let next: String = remedies.into_iter().flat_map(|remedy| ["\n  next: ", remedy]).collect();
            bail!("damage is left in {}{next}", count(left.len() as u64, "place"))
        }
    }
}

pub(super) async fn finish(client: &mut Client, discarding: Discarding, json: bool) -> Result<()> {
    let dry_run = discarding.dry_run;
    if discarding.asks() {
        let Finished { not_met, .. } = client.post("/v1/admin/recovery/finish?dry_run=true").await?;
        if !not_met.is_empty() {
            confirm(client, &format!("go on without what {} may hold?", listed(&not_met))).await?;
        }
    }
    if !dry_run {
        client.open_for(Mode::Offline).await?;
    }
    let finished: Finished = client.post(format!("/v1/admin/recovery/finish?dry_run={dry_run}")).await?;
    let absent = if finished.not_met.is_empty() { "nobody".into() } else { listed(&finished.not_met) };
    if !dry_run {
        wait_for_the_end(client).await?;
    }
    match (finished.was_recovering, dry_run) {
        _ if json => output::json(&finished)?,
        (false, _) => tell!("the server is not recovering, so there is nothing to finish"),
        (true, true) => output::line(format_args!("would stop waiting for {absent}"))?,
        (true, false) if finished.not_met.is_empty() => tell!("the recovery has ended"),
        (true, false) => tell!(
            "the recovery has ended without {absent}; a peer that comes later is still compared with, and a stream \
             that has gone another way by then is broken"
        ),
    }
    Ok(())
}

async fn wait_for_the_end(client: &mut Client) -> Result<()> {
    let began = Instant::now();
    loop {
        let status = fetch_promptly(client).await?;
        let Some(recovery) = status.recovering else { return Ok(()) };
        let why = match &recovery.awaited[..] {
            [] if status.paused => "applying is paused; run `tidepost queue resume`".into(),
            _ if began.elapsed() < FINISH_PATIENCE => {
                tokio::time::sleep(POLL).await;
                continue;
            }
            [] => "it is still committing what origins had kept; `tidepost queue drain` waits for that".into(),
            linked => format!(
                "it is still comparing with {}; wait, or `tidepost peer hold` that link and finish again",
                listed(linked)
            ),
        };
        return Err(NotDone(format!("the recovery has not ended: {why}")).into());
    }
}
