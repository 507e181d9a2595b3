//! The state that the members of a simulated cluster share, and what the cluster's checks remember.
//!
//! A cluster is one server that runs on several machines, its members. The coordinator (the leader)
//! serves, and an outside register called the role log records who that is. A simulation has at
//! most one cluster. Without one, this state stays empty. This file only holds the data: the event
//! loop and the tests change it, and `cluster_checks.rs` checks it.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_replicator::Role;
use tidepost_replicator::member::EndReason;
use tidepost_replicator::protocol::{ConnectionId, Ticket};
use tidepost_wire::{LogId, MemberName, RoleName, SecretKey, ServerName};

use super::witness::Witness;

/// The state of the one cluster of a simulation.
pub(crate) struct Cluster {
    /// The name of the server that the members run, or `None` if there is no cluster.
    pub(crate) server: Option<ServerName>,
    /// The key by which the members know each other.
    pub(crate) key: SecretKey,
    /// The role log.
    pub(crate) witness: Witness,
    /// The ends of connections between members.
    pub(crate) connections: BTreeSet<ConnectionId>,
    /// The members' answers to an operator's requests.
    pub(crate) replies: BTreeMap<Ticket, Result<Option<MemberName>, String>>,
    /// Each time that a member ended by itself, with its machine and its reason.
    pub(crate) ends: Vec<(ServerName, EndReason)>,
    /// The id of each journal entry that was cleared, by its number. An entry is cleared
    /// (committed, in Raft's terms) once every in-sync member has synced it.
    pub(crate) cleared: BTreeMap<u64, LogId>,
    /// The highest epoch (like a term in Raft) under which a coordinator has opened its server.
    pub(crate) newest_epoch: u64,
    /// Whether a test has made a disk lose something in a way that the role log cannot know of.
    pub(crate) has_old_disks: bool,
    /// Whether the role log has been restored, and its in-sync set has not been seen to be true
    /// since.
    pub(crate) is_log_restored: bool,
    /// The position of the page that was last restored.
    pub(crate) restored_from: u64,
    /// The epochs under which a coordinator has opened its server.
    pub(crate) served_epochs: BTreeSet<u64>,
}

impl Cluster {
    pub(super) fn new() -> Self {
        Self {
            server: None,
            key: SecretKey::from_seed([9; 32]),
            witness: Witness::default(),
            connections: BTreeSet::new(),
            replies: BTreeMap::new(),
            ends: Vec::new(),
            cleared: BTreeMap::new(),
            newest_epoch: 0,
            has_old_disks: false,
            is_log_restored: false,
            restored_from: 0,
            served_epochs: BTreeSet::new(),
        }
    }

    /// The lease and the members, as the newest page (append) of the role log has them.
    pub(crate) fn role(&self) -> Option<Role> {
        Some(Role::of_page(RoleName::from(self.server.as_ref()?), self.witness.page.clone()))
    }
}
