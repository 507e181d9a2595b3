//! After a start, the log says how the last run ended, what each queue held, and when that has drained.

use std::time::{Duration, Instant};

use tidepost_replicator::{Depth, Error, Exit, LinkState, Node, Status};
use tidepost_wire::ServerName;
use tracing::{info, warn};

use crate::base::output::{age, count, size};

const POLL: Duration = Duration::from_millis(250);
/// The time between lines on a backlog that moves. One that does not gets none.
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

/// A queue that drains by itself.
enum Queue {
    Inbound,
    /// Outbound or unsettled.
    Sent(ServerName),
    Follower(ServerName),
}

impl Queue {
    /// `None` while it is being counted. The queue of a peer that has been removed is no longer waited for.
    fn depth(&self, status: &Status) -> Option<Depth> {
        let peer = status.peers.iter().find(|peer| Some(peer.name.as_str()) == self.peer());
        match (self, peer) {
            (Self::Inbound, _) => Some(status.inbound),
            (Self::Sent(_), Some(peer)) => Some(peer.outbound + peer.unsettled),
            (Self::Follower(_), Some(peer)) => peer.lag_known.then_some(peer.follower_lag),
            (_, None) => Some(Depth::default()),
        }
    }

    fn peer(&self) -> Option<&str> {
        match self {
            Self::Inbound => None,
            Self::Sent(peer) | Self::Follower(peer) => Some(peer.as_str()),
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Inbound => "the inbound queue".into(),
            Self::Sent(peer) => format!("the queue for {peer}"),
            Self::Follower(peer) => format!("the history for {peer} to copy"),
        }
    }
}

fn found(queue: &'static str, peer: Option<&ServerName>, depth: Depth) {
    let Depth { deltas, bytes, oldest, .. } = depth;
    let (what, oldest) = (count(deltas, "delta"), age(oldest.unwrap_or_default()));
    let place = match (queue, peer) {
        ("follower", Some(peer)) => format!("for {peer} to copy"),
        ("relay", _) => "kept for other servers".into(),
        (_, Some(peer)) => format!("{queue} for {peer}"),
        (_, None) => queue.into(),
    };
    if deltas > 0 {
        info!(
            queue,
            peer = peer.map(ServerName::as_str),
            deltas,
            "found {what} {place}: {}, the oldest {oldest} old",
            size(bytes)
        );
    }
}

fn log_start(status: &Status) {
    match status.last_exit {
        Some(Exit::Crash) => {
            warn!(last_exit = "crash", "the last run ended in a crash; all that it acknowledged is on disk")
        }
        Some(Exit::Clean) => info!(last_exit = "clean", "the last run stopped cleanly"),
        None => info!("this is the first run"),
    }
    found("inbound", None, status.inbound);
    found("relay", None, status.relay);
    let present = status.peers.iter().map(|peer| (&peer.name, peer.outbound, peer.unsettled));
    for (peer, outbound, unsettled) in
        present.chain(status.former_peers.iter().map(|peer| (&peer.name, peer.outbound, peer.unsettled)))
    {
        found("outbound", Some(peer), outbound);
        found("unsettled", Some(peer), unsettled);
    }
    status.dead.iter().for_each(|dead| found("dead", Some(&dead.host), dead.depth));
    for name in status.former_peers.iter().map(|former| former.name.as_str()) {
        warn!(peer = name, "{name} is no longer a peer, so its queue stays; see `tidepost status`");
    }
    for name in status.peers.iter().filter(|peer| peer.link == LinkState::Held).map(|peer| peer.name.as_str()) {
        warn!(peer = name, "the link to {name} is held; `tidepost peer release {name}` opens it");
    }
    if status.paused {
        warn!("applying is paused; `tidepost queue resume` starts it again");
    }
}

/// A queue that is being watched, with its depth at the last line about it, once it has been counted.
struct Watched {
    queue: Queue,
    told: Option<u64>,
}

impl Watched {
    /// Logs what is new of it, and tells whether it still holds something from before the start.
    fn is_left(&mut self, status: &Status, running_for: Duration, line_is_due: bool) -> bool {
        let Some(depth @ Depth { deltas, oldest, .. }) = self.queue.depth(status) else { return true };
        let (peer, name) = (self.queue.peer(), self.queue.name());
        let is_left = deltas > 0 && oldest.is_none_or(|oldest| oldest + POLL >= running_for);
        match (self.told, &self.queue) {
            (None, _) if !is_left => return false,
            (None, Queue::Follower(peer)) => found("follower", Some(peer), depth),
            (None, _) => {}
            _ if !is_left && peer.is_some_and(|name| status.peers.iter().all(|peer| peer.name.as_str() != name)) => {}
            _ if !is_left => info!(peer, "{name} has drained, {} after the start", age(running_for)),
            _ if !line_is_due => return true,
            (Some(told), _) if deltas < told => {
                info!(peer, deltas, "{name} is draining: {} left", count(deltas, "delta"))
            }
            _ => {}
        }
        self.told = Some(deltas);
        is_left
    }
}

async fn current(node: &Node) -> Result<Status, Error> {
    loop {
        match node.status().await? {
            status if status.is_current => return Ok(status),
            _ => tokio::time::sleep(POLL).await,
        }
    }
}

/// Ends once all that was queued at the start has drained. What has arrived since does not count.
pub(crate) async fn log_backlog(node: &Node) -> Result<(), Error> {
    let mut status = match node.status_at_start() {
        Some(status) => status.clone(),
        None => current(node).await?,
    };
    log_start(&status);
    let peers =
        status.peers.iter().flat_map(|peer| [Queue::Sent(peer.name.clone()), Queue::Follower(peer.name.clone())]);
    let mut watched: Vec<_> = peers.chain([Queue::Inbound]).map(|queue| Watched { queue, told: None }).collect();
    let (began, mut told_at, mut had_any) = (Instant::now(), Instant::now(), false);
    loop {
        let line_is_due = told_at.elapsed() >= PROGRESS_EVERY;
        watched.retain_mut(|watched| watched.is_left(&status, began.elapsed(), line_is_due));
        had_any |= watched.iter().any(|watched| watched.told.is_some());
        if watched.is_empty() {
            break;
        }
        told_at = if line_is_due { Instant::now() } else { told_at };
        tokio::time::sleep(POLL).await;
        status = current(node).await?;
    }
    match had_any {
        _ if !status.former_peers.is_empty() => {}
        true => info!("all that was queued at the start has drained"),
        false => info!("no queue had anything to drain"),
    }
    Ok(())
}
