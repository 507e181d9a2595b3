//! The findings about one member of a cluster, with their causes and remedies.
//!
//! A cluster is one server on several machines. The member that holds the *role* is the coordinator
//! and serves. The *role log*, kept outside the cluster, records that holder and the *in-sync set*,
//! which are the members that hold all that was acknowledged. The rules here read only a
//! [`ClusterStatus`], so they report the cluster as one member sees it.

use std::time::Duration;

use tidepost_wire::MemberName;

use super::finding::Severity;
use crate::api::{ClusterStatus, MemberLink, MemberState, MemberStatus};

/// One problem of a cluster, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterFinding {
    pub severity: Severity,
    /// Whether writes wait because of this.
    pub blocks: bool,
    pub cause: ClusterCause,
    /// The steps and alternatives, in the order in which an operator should consider them. There
    /// is always at least one, if only [`ClusterRemedy::Wait`].
    pub remedies: Vec<ClusterRemedy>,
}

/// Why a finding about a cluster was raised.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClusterCause {
    /// Writes wait for failed members, since their leaving the in-sync set cannot be recorded.
    WritesWaitForRoleLog { members: Vec<MemberName> },
    /// Writes wait for failed members, since the in-sync set would be too small without them.
    WritesWaitForCopies { members: Vec<MemberName> },
    /// Another copy of this member's directory runs at `address`, and has taken its roster entry.
    DisplacedByTwin { member: MemberName, address: String },
    /// Another copy of this member's directory ran at `address`, and did not get its roster entry.
    TwinSeen { member: MemberName, address: String },
    /// This member's disk has failed.
    DiskFailed { error: String },
    /// This member was removed, or another directory has joined under its name.
    Removed { member: MemberName },
    /// The role log is empty, or older than what this member has seen.
    RoleLogLost,
    /// The role log belongs to another cluster.
    ForeignRoleLog,
    /// The role log cannot be reached, so nothing can fail over.
    RoleLogUnreachable { error: String },
    /// This member hears no coordinator, and cannot take over since it is not among `in_sync`.
    CannotTakeOver { in_sync: Vec<MemberName> },
    /// This member hears no coordinator, and may take over once the lease has run out.
    NoCoordinator { lease: Duration },
    /// This member has no whole copy of the data yet.
    Rebuilding,
    /// Another member is not in sync. `error` is the last failure of the coordinator's link to it.
    MemberOutOfSync { member: MemberName, link: MemberLink, error: Option<String> },
    /// Another member held acknowledged writes that the cluster lacks, and has kept them aside.
    MemberDiverged { member: MemberName },
    /// This many payloads are damaged at this member, and no other has replaced them yet.
    Damaged { payloads: usize },
    /// A removed member still holds the cluster's key, since these have not received a new one.
    KeyUnchanged { members: Vec<MemberName> },
    /// Only the coordinator is in sync, so the cluster would not survive the loss of its machine.
    SingleCopy,
}

/// One action of an operator on a cluster. "This member" is the one that raised the finding.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClusterRemedy {
    /// Do nothing, since the cause may pass by itself.
    Wait,
    /// Make the role log reachable again.
    RestoreRoleLog,
    /// Check the address of the role log in this member's configuration.
    CheckRoleLogSetting,
    /// Find out why this member's disk fails.
    CheckDisk,
    /// Verify this member's copy, and repair it from a peer.
    Repair,
    /// Start these members, and see that they can be reached.
    StartMembers { members: Vec<MemberName> },
    /// Take a member that is gone for good off the roster.
    RemoveMember { member: MemberName },
    /// Invite a further member.
    InviteMember,
    /// Look at the cluster's status on the other members.
    AskMembers,
    /// Go on from one member's copy, and accept the loss of whatever that member lacks.
    RecoverByForce,
    /// Stop this member and delete its directory.
    DiscardThisMember,
    /// Stop the other copy of this member's directory.
    StopTwin,
}

impl ClusterFinding {
    /// A finding for which no write waits.
    fn advisory(severity: Severity, cause: ClusterCause, remedies: Vec<ClusterRemedy>) -> Self {
        assert!(!remedies.is_empty(), "every finding says what to do");
        Self { severity, blocks: false, cause, remedies }
    }
}

/// All findings about a cluster, worst first.
///
/// `is_running` is false for a stopped member that a command has opened to read the role log. Such
/// a member listens for no coordinator, so hearing none is not reported.
pub fn of_cluster(status: &ClusterStatus, is_running: bool) -> Vec<ClusterFinding> {
    let mut found = Vec::new();
    found.extend(of_waiting_writes(status));
    found.extend(of_twin(status));
    found.extend(of_own_state(status, is_running));
    found.extend(of_role_log(status));
    found.extend(status.members.iter().filter_map(|member| of_member(status, member)));
    found.extend(status.members.iter().filter_map(of_divergence));
    found.extend(of_damage(status));
    found.extend(of_key(status));
    found.extend(of_copies(status));
    found.sort_by_key(|finding| finding.severity);
    found
}

/// Whether the member that reports holds the role, even if it does not serve yet.
pub fn holds_role(status: &ClusterStatus) -> bool {
    matches!(status.state, MemberState::Coordinator | MemberState::TakingOver)
}

fn of_waiting_writes(status: &ClusterStatus) -> Option<ClusterFinding> {
    let first = status.waits_for.first()?;
    let members = status.waits_for.clone();
    let start = ClusterRemedy::StartMembers { members: members.clone() };
    let (cause, remedies) = if status.role_log_error.is_some() {
        (ClusterCause::WritesWaitForRoleLog { members }, vec![ClusterRemedy::RestoreRoleLog, start])
    } else {
        let remove = ClusterRemedy::RemoveMember { member: first.clone() };
        (ClusterCause::WritesWaitForCopies { members }, vec![start, remove])
    };
    Some(ClusterFinding { severity: Severity::Error, blocks: true, cause, remedies })
}

fn of_twin(status: &ClusterStatus) -> Option<ClusterFinding> {
    let twin = status.twin.as_ref()?;
    let member = status.member.clone();
    let address = twin.address.clone();
    Some(if twin.has_the_seat {
        let cause = ClusterCause::DisplacedByTwin { member, address };
        let remedies = vec![ClusterRemedy::DiscardThisMember, ClusterRemedy::StopTwin];
        ClusterFinding::advisory(Severity::Error, cause, remedies)
    } else {
        let cause = ClusterCause::TwinSeen { member, address };
        let remedies = vec![ClusterRemedy::StopTwin, ClusterRemedy::InviteMember];
        ClusterFinding::advisory(Severity::Note, cause, remedies)
    })
}

/// The finding about what this member itself is doing. Only the gravest one is raised.
fn of_own_state(status: &ClusterStatus, is_running: bool) -> Option<ClusterFinding> {
    let error = |cause, remedies| Some(ClusterFinding::advisory(Severity::Error, cause, remedies));
    // The roster is empty until the role log has been read, and until then silence means nothing.
    let lacks_coordinator = is_running && !status.hears_coordinator && !status.members.is_empty();
    match &status.state {
        MemberState::Failed(cause) => {
            error(ClusterCause::DiskFailed { error: cause.clone() }, vec![ClusterRemedy::CheckDisk])
        }
        MemberState::Removed => error(
            ClusterCause::Removed { member: status.member.clone() },
            vec![ClusterRemedy::DiscardThisMember, ClusterRemedy::InviteMember],
        ),
        MemberState::RoleLogLost => error(
            ClusterCause::RoleLogLost,
            vec![ClusterRemedy::CheckRoleLogSetting, ClusterRemedy::RecoverByForce],
        ),
        MemberState::ForeignRoleLog => {
            error(ClusterCause::ForeignRoleLog, vec![ClusterRemedy::CheckRoleLogSetting])
        }
        MemberState::Coordinator | MemberState::TakingOver => None,
        MemberState::Standby | MemberState::Rebuilding if lacks_coordinator => {
            Some(of_missing_coordinator(status))
        }
        MemberState::Rebuilding => {
            let remedies = vec![ClusterRemedy::Wait];
            Some(ClusterFinding::advisory(Severity::Warning, ClusterCause::Rebuilding, remedies))
        }
        MemberState::Standby => None,
    }
}

fn of_missing_coordinator(status: &ClusterStatus) -> ClusterFinding {
    let in_sync: Vec<_> = status.in_sync().cloned().collect();
    if in_sync.contains(&status.member) {
        let cause = ClusterCause::NoCoordinator { lease: status.lease };
        let remedies = vec![ClusterRemedy::Wait, ClusterRemedy::AskMembers];
        return ClusterFinding::advisory(Severity::Warning, cause, remedies);
    }
    let start = ClusterRemedy::StartMembers { members: in_sync.clone() };
    let remedies = vec![start, ClusterRemedy::RecoverByForce];
    ClusterFinding::advisory(Severity::Error, ClusterCause::CannotTakeOver { in_sync }, remedies)
}

fn of_role_log(status: &ClusterStatus) -> Option<ClusterFinding> {
    let cause = ClusterCause::RoleLogUnreachable { error: status.role_log_error.clone()? };
    Some(ClusterFinding::advisory(Severity::Error, cause, vec![ClusterRemedy::RestoreRoleLog]))
}

/// The finding about another member that is not in sync. Only the coordinator has links to judge
/// by, and a member that writes wait for has been reported already.
fn of_member(status: &ClusterStatus, member: &MemberStatus) -> Option<ClusterFinding> {
    let link = member.link?;
    if member.in_sync || status.waits_for.contains(&member.name) {
        return None;
    }
    let name = || member.name.clone();
    let cause =
        ClusterCause::MemberOutOfSync { member: name(), link, error: member.last_error.clone() };
    Some(match link {
        MemberLink::Up | MemberLink::Rebuilding => {
            ClusterFinding::advisory(Severity::Note, cause, vec![ClusterRemedy::Wait])
        }
        MemberLink::Stalled | MemberLink::Down => {
            let start = ClusterRemedy::StartMembers { members: vec![name()] };
            let remove = ClusterRemedy::RemoveMember { member: name() };
            ClusterFinding::advisory(Severity::Warning, cause, vec![start, remove])
        }
    })
}

fn of_divergence(member: &MemberStatus) -> Option<ClusterFinding> {
    let cause = ClusterCause::MemberDiverged { member: member.name.clone() };
    let remedies = vec![ClusterRemedy::AskMembers];
    member.has_diverged.then(|| ClusterFinding::advisory(Severity::Error, cause, remedies))
}

fn of_damage(status: &ClusterStatus) -> Option<ClusterFinding> {
    let payloads = Some(status.damaged_payloads).filter(|payloads| *payloads > 0)?;
    let remedies = vec![ClusterRemedy::Wait, ClusterRemedy::Repair];
    Some(ClusterFinding::advisory(Severity::Error, ClusterCause::Damaged { payloads }, remedies))
}

fn of_key(status: &ClusterStatus) -> Option<ClusterFinding> {
    let members = status.new_key_waits_for.clone()?;
    let remove = ClusterRemedy::RemoveMember { member: members.first()?.clone() };
    let remedies = vec![ClusterRemedy::StartMembers { members: members.clone() }, remove];
    Some(ClusterFinding::advisory(
        Severity::Warning,
        ClusterCause::KeyUnchanged { members },
        remedies,
    ))
}

fn of_copies(status: &ClusterStatus) -> Option<ClusterFinding> {
    if !holds_role(status) || status.in_sync().count() != 1 {
        return None;
    }
    let remedy = if status.members.len() == 1 {
        ClusterRemedy::InviteMember
    } else {
        let out_of_sync = status.members.iter().filter(|member| !member.in_sync);
        ClusterRemedy::StartMembers {
            members: out_of_sync.map(|member| member.name.clone()).collect(),
        }
    };
    Some(ClusterFinding::advisory(Severity::Warning, ClusterCause::SingleCopy, vec![remedy]))
}
