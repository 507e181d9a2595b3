//! The time and the settings, which every part of a cluster member may read and none may change.
//!
//! The cluster's leader holds a *lease*, which it renews in an external log, the *role log*. The
//! intervals that several parts use are defined here. They derive from the length of the lease, so
//! that a shorter lease also gives more frequent heartbeats.

use std::time::Duration;

use tidepost_wire::{Lease, MemberName, Tenure};

use crate::api::MemberSettings;

/// The read-only facts of one call into the member.
#[derive(Clone, Copy)]
pub(crate) struct Env<'a> {
    /// The time on this member's monotonic clock.
    pub(crate) now: Duration,
    pub(crate) settings: &'a MemberSettings,
}

impl<'a> Env<'a> {
    /// This member's name.
    pub(crate) fn me(self) -> &'a MemberName {
        &self.settings.member
    }

    /// The interval between heartbeats, between acks on a quiet link, between dials, and between
    /// reads of the role log.
    pub(crate) fn tick(self) -> Duration {
        (self.settings.lease / 10).min(Duration::from_millis(250))
    }

    /// How long another member may be silent before it counts as failed.
    pub(crate) fn silence_timeout(self) -> Duration {
        (self.settings.lease / 2).clamp(Duration::from_secs(1), Duration::from_secs(3))
    }

    /// The lease that this member writes to the role log to claim or renew `tenure`, which
    /// identifies one period as the leader.
    pub(crate) fn lease(self, tenure: Tenure) -> Lease {
        Lease { holder: self.me().clone(), tenure, millis: self.settings.lease.as_millis() as u64 }
    }
}
