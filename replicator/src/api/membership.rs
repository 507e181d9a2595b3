//! What a member of a cluster is told, and what it tells.

use std::path::PathBuf;
use std::time::Duration;

use tidepost_wire::{MemberName, RoleName, RosterEntry};

/// One member's name, addresses and limits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberSettings {
    /// That of the server's name.
    pub role: RoleName,
    pub member: MemberName,
    pub entry: RosterEntry,
    /// How long a coordinator keeps the role without renewing it.
    pub lease: Duration,
    /// The in-sync set does not shrink below this by itself. Writes wait instead.
    pub min_in_sync: usize,
    /// The most journal that is kept for a member that is behind. One that needs more is sent a snapshot.
    pub journal_bytes: u64,
}

impl MemberSettings {
    /// With the default limits.
    pub fn new(role: RoleName, member: MemberName, entry: RosterEntry) -> Self {
        Self { role, member, entry, lease: Duration::from_secs(10), min_in_sync: 2, journal_bytes: 1 << 30 }
    }

    pub(crate) fn take_limits(&mut self, other: &Self) {
        (self.lease, self.min_in_sync, self.journal_bytes) = (other.lease, other.min_in_sync, other.journal_bytes);
    }
}

/// What a member is doing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberState {
    Standby,
    /// It has no whole store: it waits for a snapshot, or is taking one.
    Rebuilding,
    /// It holds the role and has no server open. It waits for the in-sync members, or applies its journal.
    TakingOver,
    Coordinator,
    /// It has been removed, or another directory has joined under its name.
    Removed,
    /// The role log is empty, or older than what this member has seen. Nobody can claim the role.
    RoleLogLost,
    /// The role log is another cluster's.
    ForeignRoleLog,
    /// Its disk has failed, for this cause. It keeps trying to open it again.
    Failed(String),
}

/// The coordinator's link to a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberLink {
    Up,
    /// It is being sent a snapshot.
    Rebuilding,
    /// It is connected, and is silent or syncs nothing.
    Stalled,
    Down,
}

/// One member, as another sees it. Only the coordinator knows more than the role log says.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    pub name: MemberName,
    pub address: String,
    pub api: String,
    pub in_sync: bool,
    pub link: Option<MemberLink>,
    /// The entries that it has not synced, if it has said what it holds in this epoch.
    pub lag: Option<u64>,
    pub silent_for: Option<Duration>,
    pub last_error: Option<String>,
}

impl MemberStatus {
    pub(crate) fn new(name: MemberName, entry: &RosterEntry, in_sync: bool) -> Self {
        let (address, api) = (entry.address.clone(), entry.api.clone());
        Self { name, address, api, in_sync, link: None, lag: None, silent_for: None, last_error: None }
    }
}

/// Another running copy of this member's directory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberTwin {
    /// The address that the roster had for it.
    pub address: String,
    /// Whether this process has left the member's place in the roster to it.
    pub has_the_seat: bool,
}

/// A cluster, as one member sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterStatus {
    pub member: MemberName,
    pub state: MemberState,
    /// The holder of the role, whose lease may have expired.
    pub coordinator: Option<MemberName>,
    /// Whether this standby has heard that member lately.
    pub hears_coordinator: bool,
    pub epoch: u64,
    pub lease: Duration,
    pub min_in_sync: usize,
    /// The roster, in the order of registration. It is empty until the role log has been read.
    pub members: Vec<MemberStatus>,
    /// The members that have failed, and that writes still wait for.
    pub waits_for: Vec<MemberName>,
    /// The last entry in this member's journal, and the last in its store.
    pub head: u64,
    pub applied: u64,
    pub journal_bytes: u64,
    /// Why the role log could not be reached, if the last try failed.
    pub role_log_error: Option<String>,
    /// The last twin that this standby has seen. It may have stopped since.
    pub twin: Option<MemberTwin>,
}

impl ClusterStatus {
    pub(crate) fn unknown(settings: &MemberSettings) -> Self {
        Self {
            member: settings.member.clone(),
            state: MemberState::Standby,
            coordinator: None,
            hears_coordinator: false,
            epoch: 0,
            lease: settings.lease,
            min_in_sync: settings.min_in_sync,
            members: Vec::new(),
            waits_for: Vec::new(),
            head: 0,
            applied: 0,
            journal_bytes: 0,
            role_log_error: None,
            twin: None,
        }
    }

    /// The coordinator too.
    pub fn in_sync(&self) -> impl Iterator<Item = &MemberName> {
        self.members.iter().filter(|member| member.in_sync).map(|member| &member.name)
    }
}

/// Something that happened to a member.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterEvent {
    /// This member has gained the role.
    Claimed {
        epoch: u64,
    },
    /// It has the role no longer, for this cause.
    SteppedDown(String),
    Following {
        coordinator: MemberName,
        epoch: u64,
    },
    /// The coordinator has changed the in-sync set to this.
    InSync(Vec<MemberName>),
    /// Its store is being replaced by a snapshot of the coordinator's.
    Rebuilding,
    /// Before that, what it held was written to this backup, because it had diverged.
    KeptAside(PathBuf),
    Rebuilt,
    /// The role log is out of reach for this cause, or with `None` answers again.
    RoleLog(Option<String>),
    /// The role log has lost pages. The coordinator writes it again.
    RoleLogLost,
    /// Another copy of this member's directory is running. This one takes a new disk id.
    Twin(MemberTwin),
    /// Its disk has failed, and is opened again.
    Failed(String),
}

/// What a recovery by force did, or would do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forced {
    /// The members that were in sync. Whatever they acknowledged after this member's last entry is lost with them.
    pub was_in_sync: Vec<MemberName>,
    /// False if this member's disk was in sync.
    pub may_lose: bool,
    /// The last entry that this member has, and the epoch that numbered it.
    pub head: u64,
    pub head_epoch: u64,
}
