//! Puts the cause of a finding into words. A finding is one problem that the replicator has
//! diagnosed in a server's status, and this text is its `what`. `remedies.rs` words what to do
//! about it.
//!
//! The text is made from the facts in the [`Cause`] alone, with no I/O. It may quote a peer, so
//! whoever shows it must escape it. It uses the operator's terms, from the glossary in
//! `docs/concepts.md`: a *delta* is one write, a *link* is the connection to a peer, and a peer
//! with no link is reached through a *relay* server or by a file called a *bundle*.

use std::time::Duration;

use tidepost_replicator::findings::{
    Cause, IndirectBacklog, IndirectPath, Outage, RelayPath, Route,
};
use tidepost_replicator::{Depth, Loss, RecoveryProgress, TwinCopy, TwinStatus};
use tidepost_wire::ServerName;

use super::phrases::first_few;
use crate::base::wording::{age, count, listed, size};
use crate::schema::time_text;

/// Says what is wrong.
pub(super) fn describe(cause: &Cause) -> String {
    match cause {
        Cause::DiskFull { free_bytes, reserve_bytes, is_current } => format!(
            "the disk is full ({} free, and limits.min_free_disk keeps {}), so new data is \
             refused{}",
            free_bytes.map_or("an unknown amount".into(), size),
            size(*reserve_bytes),
            staleness(*is_current)
        ),
        Cause::DiskFailed { error, is_current } => {
            format!(
                "the disk has failed, so nothing is acknowledged: {error}{}",
                staleness(*is_current)
            )
        }
        Cause::DiskLow { free_bytes, reserve_bytes } => {
            format!(
                "the disk has {} free, and new data is refused at {}",
                size(*free_bytes),
                size(*reserve_bytes)
            )
        }
        Cause::Reopening => "the data is being opened again".into(),
        Cause::Recovering { loss, awaited, progress, .. } => recovering(*loss, awaited, progress),
        Cause::RecoveryAwaitsDistantPeer { peer, route } => {
            let how = match route {
                Route::Relay => "through its relay",
                Route::Bundle => "by bundle",
                Route::Direct => "only over a link",
            };
            format!("the recovery compares with {peer} {how}")
        }
        Cause::PeersMayLackKey { peers } => {
            format!(
                "{} may know this server only by the key that it has replaced",
                first_few(peers)
            )
        }
        Cause::RecoveryAwaitsStrangers { servers } => format!(
            "the recovery waits for {}, which used the streams hosted here, and which this server \
             does not have as a peer",
            first_few(servers)
        ),
        Cause::KeyClaimed { peer } => {
            format!("a server with an unknown key says that it has replaced {peer}, and is refused")
        }
        Cause::Paused { inbound } => format!("applying is paused, with {}", backlog(*inbound)),
        Cause::Stopped { deltas } => {
            format!("the server is stopped, with {} waiting", count(*deltas, "delta"))
        }
        Cause::FormerPeer { peer, deltas } => {
            format!("{peer} is no longer a peer, and has {} queued", count(*deltas, "delta"))
        }
        Cause::Twin { peer, twins } => twin(peer, twins),
        Cause::RepeatedFault { peer, fault, .. } => format!(
            "the exchange with {peer} has failed {} times in a row, for {}: {}",
            fault.count,
            age(fault.duration),
            fault.cause
        ),
        Cause::RepairsAwaitPeer { peer, streams } => {
            format!("the repair of {} waits for an answer from {peer}", first_few(streams))
        }
        Cause::RepairFailed { stream, error } => {
            format!("the repair of {stream} has failed: {error}")
        }
        Cause::LinkHeld { peer, waiting } => {
            format!("the link to {peer} is held{}", backlog_if_any(*waiting))
        }
        Cause::LinkRefused(outage) => link_not_up(outage, "is refused"),
        Cause::LinkStalled(outage) => {
            link_not_up(outage, &format!("has been stalled for {}", age(outage.duration)))
        }
        Cause::LinkDown(outage) => {
            link_not_up(outage, &format!("has been down for {}", age(outage.duration)))
        }
        Cause::LinkError { error } | Cause::Damage { error } => error.clone(),
        Cause::OutcomesOverdue { peer, unsettled } => {
            format!(
                "{peer} has acked and not applied, with {}; it may be paused",
                backlog(*unsettled)
            )
        }
        Cause::NoProgress { peer, waiting } => {
            format!(
                "the link to {peer} is up and nothing has finished lately, with {}",
                backlog(*waiting)
            )
        }
        Cause::Backlog { peer, waiting, drain_per_s } => format!(
            "{peer} has {}, and takes {drain_per_s:.0} a second: about {} to go",
            backlog(*waiting),
            age(Duration::from_secs_f64((waiting.deltas as f64 / drain_per_s).ceil()))
        ),
        Cause::QueueFull { host, used_bytes, limit_bytes } => {
            quota(host, "full, so writes are refused", *used_bytes, *limit_bytes)
        }
        Cause::QueueNearlyFull { host, used_bytes, limit_bytes } => {
            quota(host, "nearly full", *used_bytes, *limit_bytes)
        }
        Cause::KeptCutShort { host, reach, keep_sent } => format!(
            "for lack of space, the deltas that are kept in case {host} loses data reach back {}, \
             and not the {} of retention.keep_sent",
            age(reach.unwrap_or_default()),
            age(*keep_sent)
        ),
        Cause::DeadLetters(dead) => format!(
            "{} for {}, the oldest with this reason: {}",
            count(dead.depth.deltas, "dead letter"),
            dead.host,
            dead.cause
        ),
        Cause::UnusedRelay { peer, relay, is_peer } => {
            let missing = if *is_peer { "relay" } else { "peer" };
            format!("nothing goes to {peer} via {relay}, which is not a {missing}")
        }
        Cause::UnknownFormerKey { peer } => format!(
            "{peer} knows this server by a former key that is not known here, so history under \
             that is refused"
        ),
        Cause::RelayStoreNearlyFull { used_bytes, limit_bytes } => format!(
            "the relay store holds {} of {}; beyond that, what is to be carried waits at \
             its origin",
            size(*used_bytes),
            size(*limit_bytes)
        ),
        Cause::TooLargeToRelay { bytes, limit_bytes } => format!(
            "an item of {} cannot be relayed, because the relay store holds at most {}; it waits \
             at its origin, with all that follows it",
            size(*bytes),
            size(*limit_bytes)
        ),
        Cause::DirectLinkDown { peer, path, error } => {
            format!("{}; the direct link is down: {error}", how_reached(peer, path))
        }
        Cause::IndirectBacklog(facts) => indirect_backlog(facts),
        Cause::BrokenStream { stream } => {
            format!("{stream} is broken, and takes nothing more here")
        }
        Cause::MoreBrokenStreams { count } => format!("{count} more streams are broken"),
        Cause::Gaps { streams } => {
            format!(
                "records that were trimmed or lost before they came here leave a gap in {}",
                first_few(streams)
            )
        }
        Cause::DamageFound { streams, others } => {
            let in_streams = (!streams.is_empty()).then(|| first_few(streams));
            let in_others = (*others > 0)
                .then(|| format!("{} of the queues or receipts", count(*others, "part")));
            let places: Vec<_> = in_streams.into_iter().chain(in_others).collect();
            format!("the disk here has damage that is not mended, in {}", places.join(" and "))
        }
        Cause::DamageMended { times, last } => {
            format!("damage on the disk here was mended {}: {last}", count(*times, "time"))
        }
        Cause::CleaningFails { error } => {
            format!(
                "no space is freed, and no deleted record erased, because cleaning fails: {error}"
            )
        }
        Cause::TrimBlockedByDamage { streams } => {
            format!(
                "a retention rule cannot trim {}, because the oldest records are damaged",
                first_few(streams)
            )
        }
        Cause::TrimBlockedByFollower { follower, streams } => format!(
            "a retention rule cannot trim {}, because {follower} has yet to take those records",
            first_few(streams)
        ),
        Cause::StreamsFull(full) => format!(
            "writes to {} are refused, because retention rules cannot trim {} {}, and \
             limits.untrimmed_bytes allows {}",
            first_few(&full.streams),
            size(full.bytes),
            match &full.follower {
                Some(follower) => format!("that {follower} has yet to take"),
                None => "behind damaged records".into(),
            },
            size(full.limit_bytes)
        ),
        Cause::StreamsFullAtHost { streams } => format!(
            "writes to {} are refused, because the host has no room for more records that it \
             cannot trim yet",
            first_few(streams)
        ),
    }
}

/// Why a server recovers, as a clause that follows "because".
pub(crate) fn cause_of(loss: Loss) -> &'static str {
    match loss {
        Loss::Restored => "it was restored from a backup",
        Loss::Missing => "its data/ was missing",
        Loss::RolledBack => "a damaged log lost its newest commits",
        Loss::Replaced => "it has replaced a server that was lost",
        Loss::Forced => {
            "its cluster was recovered by force, from a member that may have been behind"
        }
        _ => "a peer holds something of its own that it has lost",
    }
}

/// A closing clause that says that the counts are old, unless they are current.
fn staleness(is_current: bool) -> &'static str {
    if is_current { "" } else { "; the counts are the last that were known" }
}

/// Describes a queue, as in "3 deltas waiting for up to 2m 5s".
fn backlog(depth: Depth) -> String {
    let oldest = depth.oldest.map_or(String::new(), |oldest| format!(" for up to {}", age(oldest)));
    format!("{} waiting{oldest}", count(depth.deltas, "delta"))
}

/// A closing clause that describes the queue, or nothing if the queue is empty.
fn backlog_if_any(depth: Depth) -> String {
    if depth.deltas > 0 { format!("; {}", backlog(depth)) } else { String::new() }
}

fn link_not_up(outage: &Outage, state: &str) -> String {
    let error = outage.error.as_deref().unwrap_or("there has been no connection yet");
    format!("the link to {} {state}: {error}{}", outage.peer, backlog_if_any(outage.waiting))
}

/// Says how full the queue of writes for the server `host` is.
fn quota(host: &ServerName, state: &str, used_bytes: u64, limit_bytes: u64) -> String {
    let used = size(used_bytes);
    let limit = size(limit_bytes);
    format!("the queue for {host} is {state} ({used} of {limit}, dead letters included)")
}

/// Describes a recovery, in which a server that may have lost data gets it back from its peers.
/// `awaited` are those that it has yet to compare its data with.
fn recovering(loss: Option<Loss>, awaited: &[ServerName], progress: &RecoveryProgress) -> String {
    let because = loss.map_or(String::new(), |loss| format!(", because {}", cause_of(loss)));
    let until = if awaited.is_empty() {
        "it has committed again what origins had kept".into()
    } else {
        format!("it has compared with {}", first_few(awaited))
    };
    let mut text = format!(
        "the server is recovering{because}: writes to the streams hosted here are only queued \
         until {until}"
    );
    if progress.deltas_back > 0 {
        let deltas = count(progress.deltas_back, "delta");
        text += &format!("; it has got back {deltas} ({})", size(progress.bytes_back));
    }
    if progress.deltas_left > 0 {
        text += &format!("; at least {} to come", count(progress.deltas_left, "more delta"));
    }
    text
}

/// Describes a twin, which is a second running copy of one server's directory.
fn twin(peer: &ServerName, twins: &TwinStatus) -> String {
    let identify =
        |copy: &TwinCopy| format!("at {}, started {}", copy.address, time_text(copy.started_at));
    let linked = identify(&twins.linked);
    let refused = identify(&twins.refused);
    let whose_link = if twins.refused.is_this_one {
        format!("the other copy ({linked}) has the link to {peer}, and this one is refused")
    } else if twins.linked.is_this_one {
        format!("this copy has the link to {peer}, and the other ({refused}) is refused")
    } else {
        format!("one ({linked}) has the link, and the other ({refused}) is refused")
    };
    format!("{} has a twin: two copies of its directory are running; {whose_link}", twins.server)
}

/// Says by which relays, or by bundle, a peer with no direct link is reached, and what is in the
/// way.
fn how_reached(peer: &ServerName, path: &IndirectPath) -> String {
    let IndirectPath::Relay { via, state } = path else {
        return format!("{peer} is reached by bundle");
    };
    let relays = if via.is_empty() { "a relay".into() } else { listed(via) };
    let obstacle = match state {
        RelayPath::NoFirstHop | RelayPath::Open => "",
        RelayPath::LacksGrant => ", which may not read all that it follows",
        RelayPath::NoOnwardPath => ", which has no path to it now",
        RelayPath::NoLink => ", to which there is no link now",
    };
    format!("{peer} is reached through {relays}{obstacle}")
}

/// Describes what waits for a peer that is reached by relay or bundle.
fn indirect_backlog(facts: &IndirectBacklog) -> String {
    let heard = match facts.heard {
        Some(time) if facts.is_live => format!("; it was heard {} ago", age(time)),
        Some(time) => format!("; it has not been heard for {} or more", age(time)),
        None => String::new(),
    };
    let left = if facts.waiting.deltas == 0 {
        "the copies here may be behind".into()
    } else if facts.relayed > 0 && facts.path != IndirectPath::Bundle {
        format!("{}, {} of them on a relay's disk", backlog(facts.waiting), facts.relayed)
    } else {
        backlog(facts.waiting)
    };
    let error =
        facts.error.as_ref().map_or(String::new(), |error| format!(" (the last error: {error})"));
    format!("{}{heard}; {left}{error}", how_reached(&facts.peer, &facts.path))
}
