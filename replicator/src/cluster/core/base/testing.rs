//! Builders for the unit tests of a cluster member's parts: settings, disks, and pages of the role
//! log (the external log that holds the lease and the in-sync set). All are values in memory.
//!
//! The cluster has the members `a`, `b` and `c`, with the default lease of 10 s. So a tick, the
//! interval between heartbeats, is 250 ms and the silence timeout is 3 s. Times are given in
//! milliseconds.

use std::time::Duration;

use tidepost_queues::JournalState;
use tidepost_wire::{
    ClusterState, DiskId, EpochIndex, Lease, LogId, MemberName, RoleChange, RosterEntry, Tenure,
};

use super::{Action, DiskState, Effects, Env, KnownKeys, ReadAnswer, RoleLogClient, StorageState};
use crate::api::MemberSettings;
use crate::cluster::lease::{LogTail, Role};

/// The cluster's key, as every charter in these tests has it.
const CLUSTER_KEY: &str = "key";

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn name(member: &str) -> MemberName {
    member.parse().unwrap()
}

pub(crate) fn disk_id(member: &str) -> DiskId {
    DiskId(member.as_bytes()[0].into())
}

pub(crate) fn tenure(epoch: u64) -> Tenure {
    Tenure { epoch, run: 7 }
}

pub(crate) fn log_id(epoch: u64, number: u64) -> LogId {
    LogId { tenure: tenure(epoch), number }
}

pub(crate) fn settings(member: &str) -> MemberSettings {
    let entry = RosterEntry {
        seat: disk_id(member).0,
        address: format!("{member}:7403"),
        api: String::new(),
    };
    MemberSettings::new("north".parse().unwrap(), name(member), entry)
}

pub(crate) fn at(millis: u64, settings: &MemberSettings) -> Env<'_> {
    Env { now: ms(millis), settings }
}

/// A journal with the entries of epoch 1 through number 5, and then those through `head`.
pub(crate) fn journal(member: &str, promised: Tenure, head: LogId) -> JournalState {
    let mut index = EpochIndex::after(log_id(1, 0));
    index.extend(log_id(1, 5));
    index.extend(head);
    JournalState { disk: disk_id(member), promised, outline: index, bytes: 0 }
}

/// A disk that has synced and applied the entries of epoch 1 through number 5.
pub(crate) fn disk(member: &str, promised: Tenure) -> DiskState {
    let applied = log_id(1, 5);
    let storage =
        StorageState { journal: journal(member, promised, applied), applied: Some(applied) };
    DiskState::new(storage, Duration::ZERO)
}

pub(crate) fn charter(in_sync: &[&str]) -> ClusterState {
    ClusterState {
        key: CLUSTER_KEY.into(),
        in_sync: in_sync.iter().map(|member| (name(member), disk_id(member))).collect(),
        successor: None,
        forced_at: 0,
        has_untold_loss: false,
        landmarks: Vec::new(),
        needs_new_key: false,
        former_keys: Vec::new(),
    }
}

/// The change by which `holder` claims or renews the lease in this epoch.
pub(crate) fn lease(holder: &str, epoch: u64) -> RoleChange {
    RoleChange::Lease(Some(Lease { holder: name(holder), tenure: tenure(epoch), millis: 10_000 }))
}

/// A role at position 2, in which `a` holds the lease in epoch 2.
pub(crate) fn role(in_sync: &[&str]) -> Role {
    let roster = ["a", "b", "c"].map(|member| RoleChange::Member {
        name: name(member),
        entry: Some(settings(member).entry),
    });
    let registered = Role::fold("north".parse().unwrap(), []).amended(roster);
    registered.amended([lease("a", 2), RoleChange::Charter(charter(in_sync))])
}

pub(crate) fn tail(role: &Role) -> LogTail {
    LogTail(role.position().to_string())
}

/// The answer of a log whose newest page is `role`.
pub(crate) fn read_answer(role: &Role) -> ReadAnswer {
    Ok((tail(role), role.page()))
}

/// A client that has not read the log yet.
pub(crate) fn unread_log() -> RoleLogClient {
    RoleLogClient::new("north".parse().unwrap(), KnownKeys::of(CLUSTER_KEY.into()))
}

/// A client that has just read `role`.
pub(crate) fn log_at(role: Role) -> RoleLogClient {
    let mut log = unread_log();
    log.set_tail(tail(&role));
    log.set_role(role);
    log
}

pub(crate) fn take_actions(out: &mut Effects) -> Vec<Action> {
    std::iter::from_fn(|| out.next_action()).collect()
}

/// Takes all actions, and returns the page that they append to the role log, if any.
pub(crate) fn take_appended(out: &mut Effects) -> Option<Role> {
    take_actions(out).into_iter().find_map(|action| match action {
        Action::AppendLog(_, page) => Some(Role::of_page("north".parse().unwrap(), page)),
        _ => None,
    })
}
