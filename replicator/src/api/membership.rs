//! The settings, status and events of one member of a cluster, which is one server on several
//! machines.
//!
//! One member, the *coordinator*, serves, and the others are *standbys*. It holds a lease in the
//! *role log*, an external log that also has the roster of members and the *in-sync set*: those
//! that have every acknowledged write, and so may take over. Writes are replicated as numbered
//! *entries* of each member's on-disk *journal*, and then applied to its *store*, the server's
//! database. These types are plain data.

use std::path::PathBuf;
use std::time::Duration;

use tidepost_wire::{MemberName, RoleName, RosterEntry};

/// One member's name, addresses and limits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberSettings {
    /// The name of the cluster's role, which is the server's name.
    pub role: RoleName,
    /// This member's name.
    pub member: MemberName,
    /// This member's entry in the roster: its addresses, and the random number of its data
    /// directory.
    pub entry: RosterEntry,
    /// How long a coordinator keeps the role without renewing it.
    pub lease: Duration,
    /// The in-sync set does not shrink below this size by itself. Writes wait instead.
    pub min_in_sync: usize,
    /// The most journal that is kept for a member that is behind. A member that needs more is sent
    /// a snapshot.
    pub journal_bytes: u64,
    /// The time between two checks of all that this member stores.
    pub scrub_every: Duration,
}

impl MemberSettings {
    /// Settings with the default limits: a lease of 10 s, two members in sync, 1 GiB of journal,
    /// and a weekly scrub.
    pub fn new(role: RoleName, member: MemberName, entry: RosterEntry) -> Self {
        Self {
            role,
            member,
            entry,
            lease: Duration::from_secs(10),
            min_in_sync: 2,
            journal_bytes: 1 << 30,
            scrub_every: Duration::from_secs(7 * 24 * 60 * 60),
        }
    }

    /// Copies the settings that may change while a member runs.
    pub(crate) fn take_limits(&mut self, other: &Self) {
        self.lease = other.lease;
        self.min_in_sync = other.min_in_sync;
        self.journal_bytes = other.journal_bytes;
        self.scrub_every = other.scrub_every;
    }
}

/// What a member is doing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberState {
    /// The member keeps a copy of the data, and follows the coordinator if there is one.
    Standby,
    /// The member has no whole copy. It waits for a snapshot, or is receiving one.
    Rebuilding,
    /// The member holds the role and has no server open. It waits for the in-sync members, or
    /// applies its journal.
    TakingOver,
    /// The member holds the role, and its server may be open.
    Coordinator,
    /// The member has been removed, or another directory has joined under its name.
    Removed,
    /// The role log is empty, or older than what this member has seen. Nobody can claim the role.
    RoleLogLost,
    /// The role log is another cluster's.
    ForeignRoleLog,
    /// The member's disk has failed, for this cause. It keeps trying to open it again.
    Failed(String),
}

/// The coordinator's link to a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberLink {
    /// The member is taking entries.
    Up,
    /// The member is being sent a snapshot.
    Rebuilding,
    /// The member is connected, but is silent or syncs nothing.
    Stalled,
    /// The member is not connected, or runs an older release and is sent nothing.
    Down,
}

/// One member, as another sees it. Only the coordinator knows more than the role log says.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// The member's name.
    pub name: MemberName,
    /// `HOST:PORT`, where the coordinator dials the member.
    pub address: String,
    /// The URL of the member's API.
    pub api: String,
    /// Whether the member is in the in-sync set.
    pub in_sync: bool,
    /// The state of the coordinator's link to the member. It is `None` at a standby, and for the
    /// coordinator itself.
    pub link: Option<MemberLink>,
    /// How many entries the member has not synced, if it has reported what it holds in this epoch.
    pub lag: Option<u64>,
    /// The time since the coordinator last heard from the member, if it has.
    pub silent_for: Option<Duration>,
    /// Why the coordinator's last connection or dial to the member ended, until the member follows
    /// again.
    pub last_error: Option<String>,
    /// Whether this coordinator has found acknowledged writes at the member that the cluster lacks.
    /// The member has then kept them aside.
    pub has_diverged: bool,
}

impl MemberStatus {
    pub(crate) fn new(name: MemberName, entry: &RosterEntry, in_sync: bool) -> Self {
        Self {
            name,
            address: entry.address.clone(),
            api: entry.api.clone(),
            in_sync,
            link: None,
            lag: None,
            silent_for: None,
            last_error: None,
            has_diverged: false,
        }
    }
}

/// Another running copy of this member's directory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberTwin {
    /// The address that the roster had for the other copy.
    pub address: String,
    /// Whether this process has left the member's entry in the roster to the other copy.
    pub has_the_seat: bool,
}

/// A cluster, as one member sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The name of the member that reports.
    pub member: MemberName,
    /// What the reporting member is doing.
    pub state: MemberState,
    /// The holder of the role, whose lease may have expired.
    pub coordinator: Option<MemberName>,
    /// Whether the reporting member is a standby that has heard from the coordinator lately.
    pub hears_coordinator: bool,
    /// The coordinator's epoch. Each new coordinator has a higher one.
    pub epoch: u64,
    /// The [`MemberSettings::lease`] that is in force.
    pub lease: Duration,
    /// The [`MemberSettings::min_in_sync`] that is in force.
    pub min_in_sync: usize,
    /// The roster, in the order of registration. It is empty until the role log has been read.
    pub members: Vec<MemberStatus>,
    /// The members that have failed, and that writes still wait for.
    pub waits_for: Vec<MemberName>,
    /// At the coordinator, while a removed member's key has not been replaced: the members that
    /// have yet to receive the new one.
    pub new_key_waits_for: Option<Vec<MemberName>>,
    /// The number of the last entry in this member's journal.
    pub head: u64,
    /// The number of the last entry in this member's store.
    pub applied: u64,
    /// The size of this member's journal.
    pub journal_bytes: u64,
    /// The number of payloads (stored batches of records) that are damaged at this member, and that
    /// no other has replaced yet. At most 1,024 are counted.
    pub damaged_payloads: usize,
    /// Why the role log could not be reached, if the last try failed.
    pub role_log_error: Option<String>,
    /// The last running copy of this standby's directory that it has seen. That may have stopped
    /// since.
    pub twin: Option<MemberTwin>,
}

impl ClusterStatus {
    /// The status of a member that knows only its settings.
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
            new_key_waits_for: None,
            head: 0,
            applied: 0,
            journal_bytes: 0,
            damaged_payloads: 0,
            role_log_error: None,
            twin: None,
        }
    }

    /// The members of the in-sync set, including the coordinator.
    pub fn in_sync(&self) -> impl Iterator<Item = &MemberName> {
        self.members.iter().filter(|member| member.in_sync).map(|member| &member.name)
    }
}

/// Something that happened to a member.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterEvent {
    /// This member has gained the role.
    Claimed { epoch: u64 },
    /// This member no longer has the role, for this cause.
    SteppedDown(String),
    /// This member has begun to follow a new coordinator.
    Following { coordinator: MemberName, epoch: u64 },
    /// The coordinator has changed the in-sync set to this.
    InSync(Vec<MemberName>),
    /// This member's store is being replaced by a snapshot of the coordinator's.
    Rebuilding,
    /// This member had diverged (it held entries that the coordinator lacks), so its store was
    /// written to this backup before it was replaced.
    KeptAside(PathBuf),
    /// The coordinator has found acknowledged writes at this member that the cluster lacks, too
    /// late to take them back.
    Diverged(MemberName),
    /// The snapshot is whole, and this member has a copy again.
    Rebuilt,
    /// This payload is damaged at this member, which asks the others for it.
    Damaged(String),
    /// This payload has been replaced by another member's copy.
    Mended(String),
    /// A step in checking or mending this member's store has failed, for this cause.
    ScrubFailed(String),
    /// The members know each other by a new key, because one has been removed.
    KeyChanged,
    /// This member could not save the cluster's keys, for this cause.
    KeyNotSaved(String),
    /// The role log is out of reach for this cause, or with `None` answers again.
    RoleLog(Option<String>),
    /// The role log has lost pages. The coordinator writes it again.
    RoleLogLost,
    /// Another copy of this member's directory is running. This one takes a new disk id.
    Twin(MemberTwin),
    /// This member's disk has failed, for this cause. The member keeps trying to open it again.
    Failed(String),
}

/// The result of a recovery by force, or of its dry run. In such a recovery an operator makes one
/// member the only one in sync.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forced {
    /// The members that were in sync. Whatever they acknowledged after this member's last entry is
    /// lost with them.
    pub was_in_sync: Vec<MemberName>,
    /// Whether acknowledged writes may be lost. It is false if this member's disk was in sync.
    pub may_lose: bool,
    /// The number of the last entry that this member has.
    pub head: u64,
    /// The epoch of the coordinator that numbered that entry.
    pub head_epoch: u64,
}
