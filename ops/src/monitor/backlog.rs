//! Logs the backlog after a start: how the last process ended, what each queue held, and when that
//! has drained.
//!
//! `tidepost serve` runs [`log_backlog`] beside the server. It only polls the server's status, and
//! changes nothing. Queues are counted in deltas, each one atomic write. A busy queue may never be
//! empty, so a queue counts as drained once its oldest delta is younger than this process.

use std::time::{Duration, Instant};

use tidepost_replicator::{Depth, Error, Exit, LinkState, Node, Status};
use tidepost_wire::ServerName;
use tracing::{info, warn};

use crate::base::wording::{age, count, size};

/// How often the status is read.
const POLL: Duration = Duration::from_millis(250);
/// The time between lines about a queue that is shrinking. A queue that is not gets no line.
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

/// A queue that drains by itself.
enum Queue {
    /// The deltas that are on disk here and have yet to be committed.
    Inbound,
    /// The deltas for this peer's streams that it has not yet committed or rejected, whether or not
    /// it has acked them.
    Sent(ServerName),
    /// The deltas of this server's own streams that this peer has yet to copy.
    Follower(ServerName),
}

impl Queue {
    /// The queue's size, or `None` while it is being counted. The queue of a peer that has been
    /// removed counts as empty, since it will not drain.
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

/// Logs what a queue held at the start, unless it was empty. `queue` is its label in the metrics.
fn log_found(queue: &'static str, peer: Option<&ServerName>, depth: Depth) {
    let Depth { deltas, bytes, oldest, .. } = depth;
    let what = count(deltas, "delta");
    let oldest = age(oldest.unwrap_or_default());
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

/// Logs the state that the last process left, with a warning for all that keeps a queue from
/// draining.
fn log_start(status: &Status) {
    match status.last_exit {
        Some(Exit::Crash) => {
            warn!(
                last_exit = "crash",
                "the last run ended in a crash; all that it acknowledged is on disk"
            )
        }
        Some(Exit::Clean) => info!(last_exit = "clean", "the last run stopped cleanly"),
        None if status.recovering.is_some() => info!("no earlier run is on record"),
        None => info!("this is the first run"),
    }
    log_found("inbound", None, status.inbound);
    log_found("relay", None, status.relay);
    for peer in &status.peers {
        log_found("outbound", Some(&peer.name), peer.outbound);
        log_found("unsettled", Some(&peer.name), peer.unsettled);
    }
    for former in &status.former_peers {
        log_found("outbound", Some(&former.name), former.outbound);
        log_found("unsettled", Some(&former.name), former.unsettled);
    }
    for dead in &status.dead {
        log_found("dead", Some(&dead.host), dead.depth);
    }
    for name in status.former_peers.iter().map(|former| former.name.as_str()) {
        warn!(peer = name, "{name} is no longer a peer, so its queue stays; see `tidepost status`");
    }
    for name in status
        .peers
        .iter()
        .filter(|peer| peer.link == LinkState::Held)
        .map(|peer| peer.name.as_str())
    {
        warn!(peer = name, "the link to {name} is held; `tidepost peer release {name}` opens it");
    }
    if status.paused {
        warn!("applying is paused; `tidepost queue resume` starts it again");
    }
}

/// A queue that has not been seen to drain yet.
struct Watched {
    queue: Queue,
    /// The queue's depth when a line about it was last due. `None` until a backlog is found in it.
    told: Option<u64>,
}

impl Watched {
    /// Logs what has changed, and returns whether the queue may still hold something from before
    /// the start.
    fn report(&mut self, status: &Status, running_for: Duration, line_is_due: bool) -> bool {
        let Some(depth @ Depth { deltas, oldest, .. }) = self.queue.depth(status) else {
            return true;
        };
        let peer = self.queue.peer();
        let name = self.queue.name();
        // A delta that is at least as old as this watch was queued before the start. One `POLL` is
        // allowed as slack, and a delta of unknown age counts as old.
        let has_backlog = deltas > 0 && oldest.is_none_or(|oldest| oldest + POLL >= running_for);
        if !has_backlog {
            let is_removed =
                peer.is_some_and(|name| status.peers.iter().all(|peer| peer.name.as_str() != name));
            if self.told.is_some() && !is_removed {
                info!(peer, "{name} has drained, {} after the start", age(running_for));
            }
            return false;
        }
        match (self.told, &self.queue) {
            // A follower's lag takes time to count, so `log_start` could not report it.
            (None, Queue::Follower(peer)) => log_found("follower", Some(peer), depth),
            (None, _) => {}
            (Some(_), _) if !line_is_due => return true,
            (Some(told), _) if deltas < told => {
                info!(peer, deltas, "{name} is draining: {} left", count(deltas, "delta"))
            }
            (Some(_), _) => {}
        }
        self.told = Some(deltas);
        true
    }
}

/// Waits until the data is open, and returns the status.
async fn current(node: &Node) -> Result<Status, Error> {
    loop {
        match node.status().await? {
            status if status.is_current => return Ok(status),
            _ => tokio::time::sleep(POLL).await,
        }
    }
}

/// Logs the backlog, and returns once all that was queued at the start has drained.
pub(crate) async fn log_backlog(node: &Node) -> Result<(), Error> {
    let mut status = match node.status_at_start() {
        Some(status) => status.clone(),
        None => current(node).await?,
    };
    log_start(&status);
    let peers = status
        .peers
        .iter()
        .flat_map(|peer| [Queue::Sent(peer.name.clone()), Queue::Follower(peer.name.clone())]);
    let mut watched: Vec<_> =
        peers.chain([Queue::Inbound]).map(|queue| Watched { queue, told: None }).collect();
    let began = Instant::now();
    let mut told_at = began;
    let mut had_any = false;
    loop {
        let line_is_due = told_at.elapsed() >= PROGRESS_EVERY;
        watched.retain_mut(|watched| watched.report(&status, began.elapsed(), line_is_due));
        had_any |= watched.iter().any(|watched| watched.told.is_some());
        if watched.is_empty() {
            break;
        }
        if line_is_due {
            told_at = Instant::now();
        }
        tokio::time::sleep(POLL).await;
        status = current(node).await?;
    }
    // A former peer's queue stays, so nothing may be said to have drained.
    if !status.former_peers.is_empty() {
        return Ok(());
    }
    if had_any {
        info!("all that was queued at the start has drained");
    } else {
        info!("no queue had anything to drain");
    }
    Ok(())
}
