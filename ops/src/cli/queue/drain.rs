//! `tidepost queue drain`.

use std::time::{Duration, Instant};

use anyhow::Result;
use axum::http::Method;
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;

use crate::base::failure::NotDone;
use crate::base::output::{self, age, count, tell};
use crate::base::progress::Progress;
use crate::cli::args::Drain;
use crate::cli::common::interruption::Interruptions;
use crate::client::{Call, Client, parsed};
use crate::schema::{Finding, PeerStatusBody, QueueEntry, Reported, Retried, StatusBody};

/// It looks often at first, since most drains are short.
const FIRST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// The time beyond the timeout for opening the data and for saying what is left.
const GRACE: Duration = Duration::from_secs(5);
/// This many dead letters are named.
const NAMED: usize = 10;

/// What a drain waits for, at one moment.
struct Left<'a> {
    deltas: u64,
    /// Where they wait. It is empty once all has drained.
    places: Vec<String>,
    reasons: Vec<&'a Finding>,
    /// Whether waiting cannot change it.
    is_final: bool,
}

pub(super) async fn run(client: &mut Client, options: Drain, json: bool) -> Result<()> {
    // Caught, so that a stopped server whose links this runs is closed cleanly.
    let mut interruptions = Interruptions::catch_briefly()?;
    let patience = options.timeout.map_or(Duration::MAX, |timeout| timeout + GRACE);
    let cause = tokio::select! {
        result = drain(client, options, json) => return result,
        () = tokio::time::sleep(patience) => {
            "the server gave no answer in time, so what is left is not known; check that it runs"
        }
        () = interruptions.next() => {
            "the drain was interrupted, and nothing is lost; `tidepost status` shows what is left"
        }
    };
    Err(NotDone(cause.into()).into())
}

async fn drain(client: &mut Client, Drain { peer, timeout, fail_on_dead }: Drain, json: bool) -> Result<()> {
    let (began, filter) = (Instant::now(), peer.as_ref().map_or(String::new(), |peer| format!("peer={peer}&")));
    let before = status(client).await?;
    if !before.former_peers.iter().any(|former| Some(&former.name) == peer.as_ref()) {
        client.open_for(Mode::Serve).await?;
        client.post::<Retried>(format!("/v1/admin/peers/retry?{filter}")).await?;
    } else {
        client.open_for(Mode::Offline).await?;
    }
    let status = wait(client, peer.as_ref(), timeout).await?;
    let left = Left::of(&status, peer.as_ref(), client.is_offline());

    // The same bound is given to the listing and to the mark, so that no letter is marked without being listed.
    let made = format!("dead_until={}&{filter}", status.dead_letters_made);
    let (mut new, mut all) = (Letters::default(), Letters::default());
    if status.current && status.dead_letters > 0 {
        new = Letters::list(client, &format!("unreported=true&{made}")).await?;
        if fail_on_dead && new.count == 0 {
            all = Letters::list(client, &made).await?;
        }
    }
    let reasons = left.reasons.iter().map(|Finding { what, next, .. }| format!("{what}\n    next: {next}"));
    let lines: Vec<_> = left.places.iter().cloned().chain(reasons).collect();
    if json {
        let drained = lines.is_empty();
        output::json(
            &serde_json::json!({ "drained": drained, "left": left.places, "new_dead_letters": new.count, "status": status }),
        )?;
    }
    let mut failures = Vec::new();
    if !lines.is_empty() {
        failures.push(format!("the queues have not drained:\n  {}", lines.join("\n  ")));
    }
    let has_made_all = new.count <= status.dead_letters_made.saturating_sub(before.dead_letters_made);
    failures.extend(new.described(if has_made_all { "the drain produced" } else { "the drain found" }));
    failures.extend(all.described("the drain found"));
    // Only now, so that the next drain reports them again if this one could not.
    if new.count > 0
        && let Err(why) = client.post::<Reported>(format!("/v1/admin/queue/reported?{made}")).await
    {
        failures.push(format!("the next drain may report them again: {why:#}"));
    }
    if !failures.is_empty() {
        return Err(NotDone(failures.join("\n")).into());
    }
    match Left::of(&before, peer.as_ref(), false).deltas {
        0 => tell!("drained"),
        deltas => tell!("drained {} in {}", count(deltas, "delta"), age(began.elapsed())),
    }
    status.findings.iter().filter(|finding| finding.is_about(peer.as_ref())).for_each(|finding| tell!("{finding}"));
    Ok(())
}

#[derive(Default)]
struct Letters {
    count: u64,
    named: Vec<String>,
}

impl Letters {
    async fn list(client: &mut Client, filters: &str) -> Result<Self> {
        let mut letters = Self::default();
        let line =
            |letter: QueueEntry| format!("{} for {}: {}", letter.id, letter.stream, letter.reason.unwrap_or_default());
        let add = |page: Vec<QueueEntry>| {
            letters.count += page.len() as u64;
            letters.named.extend(page.into_iter().take(NAMED - letters.named.len()).map(line));
            Ok(())
        };
        client.pages(&format!("/v1/admin/queue?dead=true&{filters}"), add).await.map(|()| letters)
    }

    fn described(&self, start: &str) -> Option<String> {
        let (letters, named) = (count(self.count, "dead letter"), self.named.join("\n  "));
        (self.count > 0).then(|| format!("{start} {letters}; see `tidepost queue list --dead`:\n  {named}"))
    }
}

async fn status(client: &mut Client) -> Result<StatusBody> {
    parsed(&client.send_patiently(Call::new(Method::GET, "/v1/admin/status")).await?)
}

/// Gives the last status.
async fn wait(client: &mut Client, peer: Option<&ServerName>, timeout: Option<Duration>) -> Result<StatusBody> {
    let (began, mut progress) = (Instant::now(), Progress::new("waiting", "delta"));
    loop {
        let status = status(client).await?;
        let left = Left::of(&status, peer, client.is_offline());
        if left.is_final || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            return Ok(status);
        }
        let reasons = left.reasons.iter().map(|finding| finding.what.as_str());
        let detail: Vec<_> = left.places.iter().map(String::as_str).chain(reasons).collect();
        progress.show(left.deltas, &detail.join("; "));
        tokio::time::sleep((began.elapsed() / 10).clamp(FIRST_POLL, LONGEST_POLL)).await;
    }
}

impl<'a> Left<'a> {
    /// Nobody is expected to resume or release a server that the drain has opened itself.
    fn of(status: &'a StatusBody, only: Option<&ServerName>, is_offline: bool) -> Self {
        let is_chosen = |name: &ServerName| only.is_none_or(|only| only == name);
        let mut left = Self { deltas: 0, places: Vec::new(), reasons: Vec::new(), is_final: true };
        let mut add = |deltas, place, may_end: bool| {
            (left.deltas, left.is_final) = (left.deltas + deltas, left.is_final && !may_end);
            left.places.push(place);
        };
        if !status.current {
            add(0, "the queues cannot be read just now".into(), true);
        }
        if status.recovering.as_ref().is_some_and(|recovery| only.is_none_or(|only| recovery.awaited.contains(only))) {
            add(0, "the recovery has not ended".into(), true);
        }
        let from_peers = status.peers.iter().filter(|peer| is_chosen(&peer.name)).map(|peer| peer.inbound);
        let inbound = if only.is_some() { from_peers.sum() } else { status.inbound };
        if inbound > 0 {
            add(inbound, format!("{} inbound", count(inbound, "delta")), true);
        }
        let waiting: Vec<_> = status.peers.iter().filter(|peer| !peer.drained && is_chosen(&peer.name)).collect();
        waiting.iter().for_each(|peer| add(peer.waiting(), place(peer), !is_offline || peer.link != "held"));
        for former in status.former_peers.iter().filter(|former| is_chosen(&former.name)) {
            add(former.queued, format!("{}: {} queued", former.name, former.queued), false);
        }
        let is_chosen_host = |stream: &&String| only.is_none_or(|only| is_hosted_at(stream, only));
        if let broken @ 1.. = status.broken_streams.iter().filter(is_chosen_host).count() {
            add(0, format!("{} here cannot catch up", count(broken as u64, "broken stream")), false);
        }
        left.is_final |= is_offline && status.paused && inbound > 0;
        let is_idle =
            |name: &ServerName| status.peers.iter().any(|peer| peer.name == *name && peer.drained && peer.inbound == 0);
        let has_broken = |name: &ServerName| status.broken_streams.iter().any(|stream| is_hosted_at(stream, name));
        let leads_on = |relay: &ServerName| waiting.iter().any(|peer| peer.link != "up" && peer.via.contains(relay));
        let is_at_fault =
            |peer: &ServerName| leads_on(peer) || (is_chosen(peer) && (!is_idle(peer) || has_broken(peer)));
        let explains = |finding: &&Finding| finding.blocks && finding.peer.as_ref().is_none_or(is_at_fault);
        left.reasons = status.findings.iter().filter(|_| !left.places.is_empty()).filter(explains).collect();
        left
    }
}

fn is_hosted_at(stream: &str, host: &ServerName) -> bool {
    stream.rsplit_once('@').is_some_and(|(_, at)| at == host.as_str())
}

fn place(peer: &PeerStatusBody) -> String {
    let outbound =
        if peer.relayed > 0 { &format!("outbound ({} on a relay's disk)", peer.relayed) } else { "outbound" };
    let counts = [(peer.outbound, outbound), (peer.unsettled, "unsettled"), (peer.follower_lag, "for it to copy")];
    let mut parts: Vec<_> = counts.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("{n} {what}")).collect();
    parts.extend(peer.behind.then(|| "the copies here have not caught up with it".into()));
    parts.extend((!peer.follower_lag_known).then(|| "still counting".into()));
    format!("{}: {}", peer.name, parts.join(", "))
}
