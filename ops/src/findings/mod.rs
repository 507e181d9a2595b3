//! What is stuck, why, and what to type next. `status`, `queue drain` and the status page all show these.

mod cluster;
mod history;
mod mesh;
mod twins;

use std::time::Duration;

use tidepost_replicator::{DeadLetters, Depth, Health, LinkState, PeerStatus, Settings, Status};
use tidepost_wire::ServerName;

pub(crate) use self::cluster::{KeptAside, of_cluster, of_stopped_member};
pub(crate) use self::history::cause_of;
pub(crate) use self::mesh::unused_relays;
use crate::base::output::{age, count, size};
use crate::schema::{Finding, Level, Route};

/// A queue whose oldest delta has waited this long is a backlog.
const OLD: Duration = Duration::from_secs(60);
/// An outcome follows its ack within one sync, so one that takes this long is held up.
const OUTCOME_OVERDUE: Duration = Duration::from_secs(10);
/// A link that has been away for less than this may only be reconnecting.
const RECONNECT: Duration = Duration::from_secs(5);

const ON_DAMAGE: &str = "`tidepost verify` names the damage, and `tidepost repair` mends a stream; if it is the outbound queue, \
                         `tidepost queue drop ID` gives up the damaged delta and lets the rest go";

struct Findings<'a> {
    status: &'a Status,
    settings: &'a Settings,
    found: Vec<Finding>,
}

/// Worst first. `is_running` is false for a server that was opened by a command, and so has no links.
/// `evidence` names the directories that were kept after damage.
pub(crate) fn of(status: &Status, settings: &Settings, is_running: bool, evidence: &[String]) -> Vec<Finding> {
    let mut findings = Findings { status, settings, found: Vec::new() };
    findings.of_disk();
    findings.of_recovery(is_running);
    findings.of_server(is_running);
    for peer in status.peers.iter().filter(|_| status.is_current) {
        findings.of_twins(peer);
        match Route::of(peer, settings) {
            // The finding about the twin has said why.
            _ if peer.link == LinkState::Refused && peer.twins.iter().any(|twins| twins.refused.is_this_one) => {}
            Route::Relay if peer.link == LinkState::Down && is_running => findings.of_relayed(peer),
            Route::Bundle if peer.link == LinkState::Down => findings.of_bundled(peer),
            _ if is_running || peer.link == LinkState::Held => findings.of_link(peer),
            _ => {}
        }
        findings.of_quota(&peer.name, peer.outbound + peer.unsettled);
    }
    if status.is_current {
        findings.of_quota(&status.name, status.inbound_from.get(&status.name).copied().unwrap_or_default());
    }
    findings.of_relaying();
    status.dead.iter().for_each(|dead| findings.of_dead_letters(dead));
    findings.of_history(evidence);
    findings.found.sort_by_key(|finding| finding.level);
    findings.found
}

/// "3 deltas waiting for up to 2m 5s".
fn waiting(depth: Depth) -> String {
    let oldest = depth.oldest.map_or(String::new(), |oldest| format!(" for up to {}", age(oldest)));
    format!("{} waiting{oldest}", count(depth.deltas, "delta"))
}

impl Findings<'_> {
    /// Adds something that holds up a queue.
    fn add(&mut self, level: Level, peer: Option<&ServerName>, what: impl Into<String>, next: impl Into<String>) {
        self.found.push(Finding { level, peer: peer.cloned(), what: what.into(), next: next.into(), blocks: true });
    }

    /// Adds something that does not.
    fn mention(&mut self, level: Level, peer: Option<&ServerName>, what: impl Into<String>, next: impl Into<String>) {
        self.found.push(Finding { level, peer: peer.cloned(), what: what.into(), next: next.into(), blocks: false });
    }

    fn of_disk(&mut self) {
        let Status { health, is_current, free_bytes, reserve_bytes, .. } = self.status;
        let stale = if *is_current { "" } else { "; the counts are the last that were known" };
        let free = free_bytes.map_or("an unknown amount".into(), size);
        let reserve = size(self.settings.min_free_disk.max(*reserve_bytes));
        match health {
            Health::DiskFull => self.add(
                Level::Error,
                None,
                format!("the disk is full ({free} free, and limits.min_free_disk keeps {reserve}), so new data is refused{stale}"),
                "free some space, and it goes on by itself; delete nothing under data/",
            ),
            Health::Failed(cause) => self.add(
                Level::Error,
                None,
                format!("the disk has failed, so nothing is acknowledged: {cause}{stale}"),
                "look at the kernel's log; the server goes on by itself once writes work, or once files that were moved are back; if they are gone for good, stop it and restore a backup",
            ),
            _ if !is_current => self.add(Level::Warning, None, "the data is being opened again", "look again in a moment"),
            _ if free_bytes.is_some_and(|free| free / 2 < *reserve_bytes) => self.mention(
                Level::Warning,
                None,
                format!("the disk has {free} free, and new data is refused at {reserve}"),
                "free some space",
            ),
            _ => {}
        }
    }

    fn of_server(&mut self, is_running: bool) {
        let Status { inbound, paused, former_peers, peers, .. } = self.status;
        if *paused {
            let what = format!("applying is paused, with {}", waiting(*inbound));
            self.add(Level::Warning, None, what, "`tidepost queue resume` starts it again");
        }
        let linked = peers.iter().filter(|peer| Route::of(peer, self.settings) != Route::Bundle);
        let queued = inbound.deltas + linked.map(|peer| peer.waiting().deltas).sum::<u64>();
        if !is_running && queued > 0 {
            let what = format!("the server is stopped, with {} waiting", count(queued, "delta"));
            self.add(Level::Warning, None, what, "start it, or run `tidepost queue drain`");
        }
        for former in former_peers {
            let name = &former.name;
            self.add(
                Level::Warning,
                Some(name),
                format!("{name} is no longer a peer, and has {} queued", count(former.deltas(), "delta")),
                format!("add it again, or run `tidepost peer remove {name} --force`"),
            );
        }
    }

    fn of_link(&mut self, peer: &PeerStatus) {
        let (name, depth, down_for) = (&peer.name, peer.waiting(), peer.down_for.unwrap_or_default());
        let with = if depth.deltas > 0 { format!("; {}", waiting(depth)) } else { String::new() };
        let cause = peer.last_error.as_deref().unwrap_or("there has been no connection yet");
        let retry = peer
            .retry_in
            .map_or(String::new(), |wait| format!(" (the next try is in {})", age(wait + Duration::from_millis(999))));
        let is_dialled = self.settings.peers.get(name).is_some_and(|peer| !peer.addresses.is_empty());
        let away_for = down_for.max(depth.oldest.unwrap_or_default());
        let is_expected = away_for < peer.expect_offline;
        let level = match depth.deltas {
            _ if is_expected => Level::Note,
            // It may be an end that this server only relays for, or one that no bundle has gone to yet.
            0 if !is_dialled && peer.last_error.is_none() => Level::Note,
            _ if away_for < RECONNECT => Level::Warning,
            0 => Level::Warning,
            _ => Level::Error,
        };
        let (level, what, next) = match peer.link {
            LinkState::Up => return self.of_open_link(peer),
            LinkState::Held => (
                if depth.deltas > 0 { Level::Warning } else { Level::Note },
                format!("the link to {name} is held{with}"),
                format!("`tidepost peer release {name}` opens it"),
            ),
            LinkState::Refused => (
                Level::Error,
                format!("the link to {name} is refused: {cause}{with}"),
                format!(
                    "send what `tidepost id` prints to the operator of {name}, who must add it as {}",
                    self.status.name
                ),
            ),
            LinkState::Stalled => (
                level,
                format!("the link to {name} has been stalled for {}: {cause}{with}", age(down_for)),
                format!(
                    "run `tidepost status` at {name}, whose disk may hang; `tidepost peer retry {name}` resends now{retry}"
                ),
            ),
            _ => (
                level,
                format!("the link to {name} has been down for {}: {cause}{with}", age(down_for)),
                match is_dialled {
                    _ if is_expected => format!("nothing yet, since it may be away for {}", age(peer.expect_offline)),
                    true => {
                        format!(
                            "check that {name} runs and can be reached; `tidepost peer retry {name}` dials now{retry}"
                        )
                    }
                    false if peer.last_error.is_none() => format!(
                        "it has no address here, so it must dial in, or be reached with --via or by bundle; run `tidepost status` at {name}"
                    ),
                    false => format!("it has no address here, so it must dial in; run `tidepost status` at {name}"),
                },
            ),
        };
        self.add(level, Some(name), what, next);
    }

    fn of_open_link(&mut self, peer: &PeerStatus) {
        let (name, depth, rate) = (&peer.name, peer.waiting(), peer.drain_per_s);
        let is_over = |limit| depth.oldest.is_some_and(|oldest| oldest >= limit);
        let (ask_there, is_still) = (format!("run `tidepost status` at {name}"), rate < 0.1);
        let (level, what, next) = match &peer.last_error {
            Some(cause) if peer.has_damage => (Level::Error, cause.clone(), ON_DAMAGE.into()),
            Some(cause) => (Level::Warning, cause.clone(), ask_there),
            None if peer.outcome_wait.is_some_and(|wait| wait >= OUTCOME_OVERDUE) => {
                let what =
                    format!("{name} has acked and not applied, with {}; it may be paused", waiting(peer.unsettled));
                (Level::Warning, what, ask_there)
            }
            None if !is_over(OLD) => return,
            None if is_still => {
                let what = format!("the link to {name} is up and nothing has finished lately, with {}", waiting(depth));
                (
                    Level::Warning,
                    what,
                    format!("{ask_there}, which may be paused; on a thin line a large delta takes time"),
                )
            }
            None => {
                let left = age(Duration::from_secs_f64((depth.deltas as f64 / rate).ceil()));
                let what = format!("{name} has {}, and takes {rate:.0} a second: about {left} to go", waiting(depth));
                let level = if is_over(peer.expect_offline) { Level::Warning } else { Level::Note };
                (
                    level,
                    what,
                    "`tidepost queue shape --by-stream` shows what fills it; `tidepost queue drain` waits for it"
                        .into(),
                )
            }
        };
        self.add(level, Some(name), what, next);
    }

    fn of_quota(&mut self, name: &ServerName, queued: Depth) {
        let (used, limit) = (queued.bytes + self.status.dead_for(name).bytes, self.status.outbound_limit_bytes);
        if used >= limit - limit / 5 {
            let (level, is) = if used >= limit {
                (Level::Error, "full, so writes are refused")
            } else {
                (Level::Warning, "nearly full")
            };
            self.mention(
                level,
                Some(name),
                format!("the queue for {name} is {is} ({} of {}, dead letters included)", size(used), size(limit)),
                format!("let it drain, raise limits.outbound_bytes, or see `tidepost queue shape --peer {name} --by-stream` for what to drop"),
            );
        }
    }

    fn of_dead_letters(&mut self, DeadLetters { host, depth, oldest, cause, .. }: &DeadLetters) {
        self.mention(
            Level::Warning,
            Some(host),
            format!("{} for {host}, the oldest with this reason: {cause}", count(depth.deltas, "dead letter")),
            format!("see `tidepost queue list --dead` or `tidepost queue show {oldest}`, mend the cause, then run `tidepost queue requeue --all --peer {host}`"),
        );
    }
}
