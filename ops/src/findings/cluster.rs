//! Findings about a cluster: whom writes wait for, how many copies there are, and what a member has kept aside.

use tidepost_replicator::{ClusterStatus, MemberLink, MemberState, MemberStatus};

use crate::base::output::{age, listed};
use crate::schema::{Finding, Level, holds_role};

const ON_NO_MEMBER: &str = "if none of those will come back, `tidepost cluster recover --force` on the member that is furthest on goes on without them";

fn finding(level: Level, what: impl Into<String>, next: impl Into<String>) -> Finding {
    Finding { level, peer: None, what: what.into(), next: next.into(), blocks: false }
}

/// Worst first. `trouble` is why the cluster's files could not be written here.
pub(crate) fn of_cluster(
    status: &ClusterStatus,
    is_running: bool,
    trouble: Option<String>,
    kept: KeptAside,
) -> Vec<Finding> {
    let unwritten = trouble.map(|why| {
        finding(
            Level::Error,
            format!("this member cannot take the cluster's configuration, so it cannot take over: {why}"),
            "mend that, or upgrade this member if the coordinator runs a newer release; it keeps trying",
        )
    });
    let mut found: Vec<_> =
        [of_waiting(status), of_twin(status), of_state(status, is_running), of_role_log(status), unwritten]
            .into_iter()
            .flatten()
            .chain(status.members.iter().filter_map(|member| of_member(status, member)))
            .chain(of_copies(status))
            .chain(kept_aside(kept))
            .collect();
    found.sort_by_key(|finding| finding.level);
    found
}

/// For a command that has opened a stopped member's copy.
pub(crate) fn of_stopped_member(kept: KeptAside) -> impl Iterator<Item = Finding> {
    let what = "this is a stopped member of a cluster, and its copy may be behind the coordinator's";
    [finding(Level::Note, what, "`tidepost cluster status` names the coordinator")].into_iter().chain(kept_aside(kept))
}

fn of_waiting(status: &ClusterStatus) -> Option<Finding> {
    let (first, names) = (status.waits_for.first()?, listed(&status.waits_for));
    let (why, next) = match status.role_log_error {
        Some(_) => ("the role log is out of reach", format!("bring back the role log, or {names}")),
        None => (
            "cluster.min_in_sync lets no more go",
            format!(
                "start {names}, or any member that can catch up; for one that is gone, `tidepost cluster remove {first}` goes on with fewer copies"
            ),
        ),
    };
    let what = format!("writes wait for {names}, which cannot leave the in-sync set, since {why}");
    Some(Finding { blocks: true, ..finding(Level::Error, what, next) })
}

fn of_twin(status: &ClusterStatus) -> Option<Finding> {
    let (own, twin) = (&status.member, status.twin.as_ref()?);
    let address = &twin.address;
    Some(if twin.has_the_seat {
        finding(
            Level::Error,
            format!(
                "another copy of {own}'s directory runs at {address} and has its seat, so this twin is sent nothing"
            ),
            "stop this one and delete its directory; to keep this one instead, stop the other and then restart this one",
        )
    } else {
        finding(
            Level::Note,
            format!(
                "another copy of {own}'s directory was started at {address}; this one has kept the seat from that twin"
            ),
            "stop the twin and delete its directory; add members with `tidepost cluster invite`, never by copying",
        )
    })
}

fn of_state(status: &ClusterStatus, is_running: bool) -> Option<Finding> {
    let (own, in_sync) = (&status.member, listed(&status.in_sync().collect::<Vec<_>>()));
    let is_alone = is_running && !status.hears_coordinator && !status.members.is_empty();
    Some(match &status.state {
        MemberState::Failed(cause) => finding(
            Level::Error,
            format!("this member's disk has failed: {cause}"),
            "look at the kernel's log and the free space; it keeps trying, and realigns once writes work",
        ),
        MemberState::Removed => finding(
            Level::Error,
            format!("{own} has been removed from the cluster, or another directory has joined under that name"),
            "stop it and delete its directory, which holds the server's key; to come back, it needs a new `tidepost cluster invite`",
        ),
        MemberState::RoleLogLost => finding(
            Level::Error,
            "the role log is empty, or older than what this member has seen, so nobody can take the role",
            "check cluster.roles; a running coordinator writes the log again by itself, and if there is none, run `tidepost cluster recover --force` on the last one",
        ),
        MemberState::ForeignRoleLog => finding(
            Level::Error,
            "the role log is another cluster's",
            "correct cluster.roles, and start this member again",
        ),
        _ if holds_role(status) => return None,
        _ if is_alone && status.in_sync().all(|name| name != own) => finding(
            Level::Error,
            format!(
                "this member hears no coordinator, and is not in sync, so it cannot take over; in sync: {}",
                or_none(in_sync)
            ),
            format!("start a member that is in sync, and check that it can reach this one; {ON_NO_MEMBER}"),
        ),
        _ if is_alone => finding(
            Level::Warning,
            "this member hears no coordinator",
            format!(
                "a member takes over once the lease of {} has run out; if this lasts, run `tidepost cluster status` on the others",
                age(status.lease)
            ),
        ),
        MemberState::Rebuilding => finding(
            Level::Warning,
            "this member has no whole copy of the data yet",
            "nothing while it runs: the coordinator sends one, and it then enters the in-sync set",
        ),
        _ => return None,
    })
}

fn or_none(names: String) -> String {
    if names.is_empty() { "none".into() } else { names }
}

fn of_role_log(status: &ClusterStatus) -> Option<Finding> {
    Some(finding(
        Level::Error,
        format!("the role log is out of reach, so nothing can fail over: {}", status.role_log_error.as_ref()?),
        "bring it back; until then the coordinator carries on for as long as every in-sync member answers",
    ))
}

fn of_member(status: &ClusterStatus, member: &MemberStatus) -> Option<Finding> {
    let name = &member.name;
    let (level, how) = match member.link.filter(|_| !member.in_sync && !status.waits_for.contains(name))? {
        MemberLink::Up => (Level::Note, "it is catching up".into()),
        MemberLink::Rebuilding => (Level::Note, "it is being sent a whole copy".into()),
        MemberLink::Stalled => (Level::Warning, "it is connected, and syncs nothing".into()),
        _ => (Level::Warning, member.last_error.clone().unwrap_or("it has not been reached yet".into())),
    };
    let next = match level {
        Level::Note => "nothing, since it enters the in-sync set by itself".into(),
        _ => format!(
            "check that it runs, and can be reached where it says; if it is gone for good, `tidepost cluster remove {name}`"
        ),
    };
    Some(finding(level, format!("the member {name} is not in sync: {how}"), next))
}

fn of_copies(status: &ClusterStatus) -> Option<Finding> {
    let next = match status.members.len() {
        1 => "add a member with `tidepost cluster invite MEMBER`",
        _ => "start the other members, and let them catch up",
    };
    let what =
        "there is only one copy of what is acknowledged, so the cluster does not survive the loss of this machine";
    (holds_role(status) && status.in_sync().count() == 1).then(|| finding(Level::Warning, what, next))
}

fn kept_aside(kept: KeptAside) -> impl Iterator<Item = Finding> + use<> {
    let KeptAside { edited, diverged } = kept;
    let edited = (!edited.is_empty()).then(|| {
        finding(
            Level::Warning,
            format!(
                "changes that were made here, and not through the coordinator, are not in force; they are kept in {}",
                listed(&edited)
            ),
            "make them on the coordinator and reload there, then delete the copies",
        )
    });
    let diverged = (!diverged.is_empty()).then(|| {
        finding(
            Level::Warning,
            format!("this member had diverged from the cluster, and what it held is kept in {}", listed(&diverged)),
            "`tidepost restore FILE --dir ELSEWHERE` makes a directory to read it in, which must never be served; then delete the file",
        )
    });
    edited.into_iter().chain(diverged)
}

/// The files that a member has set aside, as paths within its directory.
pub(crate) struct KeptAside {
    /// Copies of shared files that were edited on this member.
    pub(crate) edited: Vec<String>,
    /// Backups of what this member stored when it had diverged from the cluster.
    pub(crate) diverged: Vec<String>,
}
