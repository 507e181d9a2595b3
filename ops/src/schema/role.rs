//! A role, and the answer to a worker's heartbeat.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_replicator::Role;
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RoleBody {
    pub(crate) role: String,
    /// It stays after its lease has expired, until another claims the role.
    pub(crate) holder: Option<String>,
    /// The holder's fencing token. Each claim has a higher one than all before it.
    pub(crate) epoch: Option<u64>,
    pub(crate) lease_ms: Option<u64>,
    /// What is left of the lease. Null too until the first heartbeat since the server started.
    pub(crate) expires_in_ms: Option<u64>,
    /// In the order of registration.
    pub(crate) members: Vec<RoleMember>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RoleMember {
    pub(crate) name: String,
    /// Its place among the standbys, from 0. The holder has 0 too.
    pub(crate) rank: usize,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HeartbeatBody {
    /// Whether the sender holds the role, for `lease_ms` from when it sent the request.
    pub(crate) holds: bool,
    /// When to send the next one.
    pub(crate) next_in_ms: u64,
    #[serde(flatten)]
    pub(crate) role: RoleBody,
}

impl RoleBody {
    pub(crate) fn new(role: &Role, expires_in: Option<Duration>) -> Self {
        let member = |name| Some(RoleMember { rank: role.rank(name)?, name: name.to_string() });
        Self {
            role: role.name().to_string(),
            holder: role.holder().map(ToString::to_string),
            epoch: role.lease().map(|lease| lease.tenure.epoch),
            lease_ms: role.lease().map(|lease| lease.millis),
            expires_in_ms: expires_in.map(|left| left.as_millis() as u64),
            members: role.roster().into_iter().filter_map(member).collect(),
        }
    }
}
