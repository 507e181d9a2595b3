//! The state that the members of a simulated cluster share, and what the cluster's checks remember.
//!
//! A cluster is one server that runs on several machines, of which the coordinator (the leader)
//! serves. A simulation has at most one. Without one, this state stays empty.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_replicator::Role;
use tidepost_replicator::member::EndReason;
use tidepost_replicator::protocol::{ConnectionId, Ticket};
use tidepost_wire::{LogId, MemberName, RoleName, SecretKey, ServerName};

use super::witness::Witness;

/// What the members have in common.
pub(crate) struct Cluster {
    /// The server that they are.
    pub(crate) server: Option<ServerName>,
    pub(crate) key: SecretKey,
    pub(crate) witness: Witness,
    /// The ends of connections between members.
    pub(crate) connections: BTreeSet<ConnectionId>,
    pub(crate) replies: BTreeMap<Ticket, Result<Option<MemberName>, String>>,
    pub(crate) ends: Vec<(ServerName, EndReason)>,
    /// By number, each entry at which some store has stood.
    pub(crate) cleared: BTreeMap<u64, LogId>,
    pub(crate) newest_epoch: u64,
    /// A disk has lost something in a way of which the role log cannot know.
    pub(crate) has_old_disks: bool,
}

impl Cluster {
    pub(super) fn new() -> Self {
        let (server, witness, connections, replies, ends, cleared, newest_epoch, has_old_disks) = Default::default();
        let key = SecretKey::from_seed([9; 32]);
        Self { server, key, witness, connections, replies, ends, cleared, newest_epoch, has_old_disks }
    }

    pub(crate) fn role(&self) -> Option<Role> {
        Some(Role::of_page(RoleName::from(self.server.as_ref()?), self.witness.page.clone()))
    }
}
