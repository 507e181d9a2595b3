//! The JSON of `/v1/roles` and of `tidepost role`.
//!
//! A role is a named lock with which an application's workers elect one of themselves. Each worker
//! sends heartbeats; a heartbeat from the holder renews its lease, and one from a standby claims
//! the role once the lease has expired. These roles are a service for applications; a cluster's own
//! coordinator is described in `cluster`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_replicator::Role;
use utoipa::ToSchema;

/// A role: who holds it, and who stands by.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RoleBody {
    pub(crate) role: String,
    /// The last worker to claim the role. It stays named after its lease has expired.
    pub(crate) holder: Option<String>,
    /// The holder's fencing token. Each claim has a higher one than all before it.
    pub(crate) epoch: Option<u64>,
    /// The length of the holder's lease.
    pub(crate) lease_ms: Option<u64>,
    /// What is left of the lease. Null if nobody holds the role, and until the first heartbeat
    /// since the server started.
    pub(crate) expires_in_ms: Option<u64>,
    /// The workers, in the order in which they registered.
    pub(crate) members: Vec<RoleMember>,
}

/// One worker that has registered for a role.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RoleMember {
    pub(crate) name: String,
    /// The worker's turn among the standbys, from 0. The holder has 0 too.
    pub(crate) rank: usize,
}

/// The answer to a worker's heartbeat.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HeartbeatBody {
    /// Whether the sender holds the role, for `lease_ms` from when it sent the request.
    pub(crate) holds: bool,
    /// When to send the next heartbeat.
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
