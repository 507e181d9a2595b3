//! `tidepost cluster`, with `--json`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
pub(crate) use tidepost_replicator::findings::holds_role;
use tidepost_replicator::{ClusterStatus, Forced, MemberLink, MemberState, MemberStatus};
use tidepost_wire::MemberName;
use utoipa::ToSchema;

use super::Finding;

/// A cluster, as the member that answers sees it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ClusterBody {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    /// `coordinator`, `taking_over`, `standby`, `rebuilding`, `removed`, `role_log_lost`, `foreign_role_log`, `failed`
    /// or `stopped`.
    pub(crate) state: String,
    /// Why the state is `failed`.
    pub(crate) error: Option<String>,
    /// The holder of the role, whose lease may have expired.
    #[schema(value_type = Option<String>)]
    pub(crate) coordinator: Option<MemberName>,
    /// Whether this member has heard that one lately, or is it.
    pub(crate) hears_coordinator: bool,
    pub(crate) epoch: u64,
    /// The members that hold all that was acknowledged, the coordinator too, by name.
    #[schema(value_type = Vec<String>)]
    pub(crate) in_sync: Vec<MemberName>,
    /// The members that have failed, and that writes still wait for.
    #[schema(value_type = Vec<String>)]
    pub(crate) waits_for: Vec<MemberName>,
    /// In the order in which they would take over. It is empty until the role log has been read.
    pub(crate) members: Vec<MemberBody>,
    pub(crate) min_in_sync: u64,
    pub(crate) lease_s: f64,
    /// The last entry in this member's journal, and the last in its store.
    pub(crate) head: u64,
    pub(crate) applied: u64,
    pub(crate) journal_bytes: u64,
    pub(crate) roles: String,
    /// Why the role log could not be reached, if the last try failed.
    pub(crate) role_log_error: Option<String>,
    /// Worst first.
    pub(crate) findings: Vec<Finding>,
}

/// Only the coordinator knows the last four.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct MemberBody {
    #[schema(value_type = String)]
    pub(crate) name: MemberName,
    pub(crate) address: String,
    pub(crate) api_url: String,
    pub(crate) in_sync: bool,
    /// `up`, `rebuilding`, `stalled` or `down`.
    pub(crate) link: Option<String>,
    /// The entries of the journal that it has not synced.
    pub(crate) lag: Option<u64>,
    pub(crate) heard_s: Option<u64>,
    pub(crate) last_error: Option<String>,
}

impl ClusterBody {
    pub(crate) fn new(status: &ClusterStatus, roles: String, is_running: bool, findings: Vec<Finding>) -> Self {
        let state = match status.state {
            _ if !is_running => "stopped",
            MemberState::Coordinator => "coordinator",
            MemberState::TakingOver => "taking_over",
            MemberState::Rebuilding => "rebuilding",
            MemberState::Removed => "removed",
            MemberState::RoleLogLost => "role_log_lost",
            MemberState::ForeignRoleLog => "foreign_role_log",
            MemberState::Failed(_) => "failed",
            _ => "standby",
        };
        Self {
            member: status.member.clone(),
            state: state.into(),
            error: if let MemberState::Failed(cause) = &status.state { Some(cause.clone()) } else { None },
            coordinator: status.coordinator.clone(),
            hears_coordinator: status.hears_coordinator || holds_role(status),
            epoch: status.epoch,
            in_sync: status.in_sync().cloned().collect::<BTreeSet<_>>().into_iter().collect(),
            waits_for: status.waits_for.clone(),
            members: status.members.iter().map(MemberBody::from).collect(),
            min_in_sync: status.min_in_sync as u64,
            lease_s: status.lease.as_secs_f64(),
            head: status.head,
            applied: status.applied,
            journal_bytes: status.journal_bytes,
            roles,
            role_log_error: status.role_log_error.clone(),
            findings,
        }
    }
}

impl From<&MemberStatus> for MemberBody {
    fn from(member: &MemberStatus) -> Self {
        let word = |link| match link {
            MemberLink::Up => "up",
            MemberLink::Rebuilding => "rebuilding",
            MemberLink::Stalled => "stalled",
            _ => "down",
        };
        Self {
            name: member.name.clone(),
            address: member.address.clone(),
            api_url: member.api.clone(),
            in_sync: member.in_sync,
            link: member.link.map(|link| word(link).into()),
            lag: member.lag,
            heard_s: member.silent_for.map(|time| time.as_secs()),
            last_error: member.last_error.clone(),
        }
    }
}

/// The member to turn to.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Coordinator {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    /// Where its API is.
    pub(crate) url: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct MemberInvited {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    pub(crate) invite: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HandedOver {
    #[schema(value_type = String)]
    pub(crate) from: MemberName,
    #[schema(value_type = String)]
    pub(crate) coordinator: MemberName,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct MemberRemoval {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    pub(crate) dry_run: bool,
    /// The members that are in sync without it.
    #[schema(value_type = Vec<String>)]
    pub(crate) in_sync: Vec<MemberName>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ForcedRecovery {
    /// The one that is now alone in sync.
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    pub(crate) dry_run: bool,
    /// False if it held all that was acknowledged.
    pub(crate) may_lose: bool,
    #[schema(value_type = Vec<String>)]
    pub(crate) was_in_sync: Vec<MemberName>,
    /// The last entry that it has, and the epoch that numbered it.
    pub(crate) head: u64,
    pub(crate) head_epoch: u64,
}

impl ForcedRecovery {
    pub(crate) fn new(member: MemberName, dry_run: bool, forced: Forced) -> Self {
        let Forced { was_in_sync, may_lose, head, head_epoch, .. } = forced;
        Self { member, dry_run, may_lose, was_in_sync, head, head_epoch }
    }
}
