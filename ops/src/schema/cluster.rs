//! The JSON of `/v1/admin/cluster` and of `tidepost cluster`, converted from the replicator's
//! types.
//!
//! A cluster is one logical server on several machines, its members. The member that holds the
//! role, a lease in an external role log, is the coordinator and serves requests. It copies each
//! transaction to the members' journals (their on-disk logs), and acknowledges a write only once
//! every in-sync member has it. The roster is the role log's list of members.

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
    /// The member that answers.
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    /// `coordinator`, `taking_over`, `standby`, `rebuilding`, `removed`, `role_log_lost`,
    /// `foreign_role_log`, `failed` or `stopped`.
    pub(crate) state: String,
    /// Why the state is `failed`.
    pub(crate) error: Option<String>,
    /// The holder of the role, whose lease may have expired.
    #[schema(value_type = Option<String>)]
    pub(crate) coordinator: Option<MemberName>,
    /// Whether this member has heard the coordinator lately, or is the coordinator.
    pub(crate) hears_coordinator: bool,
    /// The coordinator's epoch. Each claim of the role has a higher one.
    pub(crate) epoch: u64,
    /// The members that have all that was acknowledged, including the coordinator, sorted by name.
    #[schema(value_type = Vec<String>)]
    pub(crate) in_sync: Vec<MemberName>,
    /// The members that have failed, and that writes still wait for.
    #[schema(value_type = Vec<String>)]
    pub(crate) waits_for: Vec<MemberName>,
    /// The roster, in the order in which its members would take over. It is empty until the role
    /// log has been read.
    pub(crate) members: Vec<MemberBody>,
    /// The setting `cluster.min_in_sync`.
    pub(crate) min_in_sync: u64,
    /// The length of the coordinator's lease, in seconds.
    pub(crate) lease_s: f64,
    /// The number of the last entry in this member's journal.
    pub(crate) head: u64,
    /// The number of the last journal entry that this member has applied to its store.
    pub(crate) applied: u64,
    pub(crate) journal_bytes: u64,
    /// The URL of the role log.
    pub(crate) roles: String,
    /// Why the role log could not be reached, if the last try failed.
    pub(crate) role_log_error: Option<String>,
    /// What needs an operator's attention, worst first.
    pub(crate) findings: Vec<Finding>,
}

/// One member of the roster. Only the coordinator knows `link`, `lag`, `heard_s` and `last_error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct MemberBody {
    #[schema(value_type = String)]
    pub(crate) name: MemberName,
    /// Where the other members dial this one.
    pub(crate) address: String,
    pub(crate) api_url: String,
    pub(crate) in_sync: bool,
    /// `up`, `rebuilding`, `stalled` or `down`.
    pub(crate) link: Option<String>,
    /// The number of journal entries that the member has not synced.
    pub(crate) lag: Option<u64>,
    /// Seconds since the coordinator last heard the member.
    pub(crate) heard_s: Option<u64>,
    pub(crate) last_error: Option<String>,
}

impl ClusterBody {
    /// `roles` is the URL of the role log. `is_running` is false if a command has opened the
    /// directory of a stopped member.
    pub(crate) fn new(
        status: &ClusterStatus,
        roles: String,
        is_running: bool,
        findings: Vec<Finding>,
    ) -> Self {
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
            error: if let MemberState::Failed(cause) = &status.state {
                Some(cause.clone())
            } else {
                None
            },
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

/// The member that serves requests.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Coordinator {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    /// The URL of the member's API.
    pub(crate) url: String,
}

/// An invite with which one machine can become a member.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct MemberInvited {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    /// A secret: whoever uses it gets the server's key.
    pub(crate) invite: String,
}

/// The result of giving the role to another member.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HandedOver {
    /// The member that gave up the role.
    #[schema(value_type = String)]
    pub(crate) from: MemberName,
    /// The member that takes the role.
    #[schema(value_type = String)]
    pub(crate) coordinator: MemberName,
}

/// The result of taking a member off the roster.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct MemberRemoval {
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    pub(crate) dry_run: bool,
    /// The members that remain in sync.
    #[schema(value_type = Vec<String>)]
    pub(crate) in_sync: Vec<MemberName>,
}

/// The result of making one member the only one in sync.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ForcedRecovery {
    /// The member that is now alone in sync.
    #[schema(value_type = String)]
    pub(crate) member: MemberName,
    pub(crate) dry_run: bool,
    /// False if the member had all that was acknowledged.
    pub(crate) may_lose: bool,
    /// The members that were in sync before.
    #[schema(value_type = Vec<String>)]
    pub(crate) was_in_sync: Vec<MemberName>,
    /// The number of the member's last journal entry.
    pub(crate) head: u64,
    /// The epoch in which the entry `head` was written.
    pub(crate) head_epoch: u64,
}

impl ForcedRecovery {
    pub(crate) fn new(member: MemberName, dry_run: bool, forced: Forced) -> Self {
        let Forced { was_in_sync, may_lose, head, head_epoch, .. } = forced;
        Self { member, dry_run, may_lose, was_in_sync, head, head_epoch }
    }
}
