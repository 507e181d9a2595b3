//! A cluster member's view of the role log, and its calls to that log, which it queues as actions.
//!
//! The role log is an external log with conditional appends, by which the members elect their
//! leader. Each append, a *page*, restates the whole [`Role`]: the roster, the lease and the
//! *charter*. The charter holds the cluster's key and the *in-sync set*, the disks that have every
//! acknowledged write. An append names the *tail* at which the log was last seen to end, so it
//! succeeds only if nobody has written since. At most one call is under way, and after an error or
//! a conflict the tail must be read again.

use std::time::Duration;

use tidepost_wire::{ClusterState, DiskId, MemberName, RoleName, RolePage, Tenure};

use super::disk::DiskState;
use super::effects::Effects;
use super::io::Action;
use super::keys::KnownKeys;
use crate::api::{ClusterEvent, MemberSettings};
use crate::cluster::lease::{LogTail, Role, RoleLogError};

/// The log's tail and newest page.
pub(crate) type ReadAnswer = Result<(LogTail, RolePage), RoleLogError>;
/// The log's new tail, or `None` if it no longer ended at the tail that was given.
pub(crate) type AppendAnswer = Result<Option<LogTail>, RoleLogError>;

/// A page that has been sent to the log and not answered.
pub(crate) struct SentPage {
    pub(crate) role: Role,
    pub(crate) at: Duration,
}

/// A claim of the lease that the log has confirmed.
pub(crate) struct WonClaim {
    pub(crate) tenure: Tenure,
    /// When the claim was sent. The holder times its lease from here, before anyone else can see
    /// it.
    pub(crate) sent_at: Duration,
}

/// What a member knows of the role log.
pub(crate) struct RoleLogClient {
    /// The keys by which a charter is known as this cluster's.
    keys: KnownKeys,
    /// The last page that this member has accepted. It is empty until the log has been read.
    role: Role,
    /// Where the log ends, or `None` if it must be read before the next append.
    tail: Option<LogTail>,
    /// Whether a read or an append is under way.
    is_busy: bool,
    /// Why the last call failed, if it did.
    error: Option<String>,
}

impl RoleLogClient {
    pub(crate) fn new(name: RoleName, keys: KnownKeys) -> Self {
        Self { keys, role: Role::fold(name, []), tail: None, is_busy: false, error: None }
    }

    pub(crate) fn role(&self) -> &Role {
        &self.role
    }

    /// The role's charter, unless there is none or it is another cluster's.
    pub(crate) fn charter(&self) -> Option<&ClusterState> {
        self.role.charter().filter(|charter| self.keys.contains(&charter.key))
    }

    pub(crate) fn keys(&self) -> &KnownKeys {
        &self.keys
    }

    /// Notes that the driver has synced a key which may replace the cluster's.
    pub(crate) fn key_saved(&mut self, key: String) {
        self.keys.offer(key);
    }

    /// Has the driver use the key that the charter names, if that is a newer one.
    pub(crate) fn follow_key(&mut self, out: &mut Effects) {
        if let Some(charter) = self.role.charter()
            && self.keys.activate(&charter.key)
        {
            out.push(Action::UseKey(charter.key.clone()));
        }
    }

    /// Whether the cluster has changed its key, and has not given this member the new one.
    pub(crate) fn is_locked_out(&self) -> bool {
        let former = self.role.charter().map_or(&[][..], |charter| &charter.former_keys);
        self.charter().is_none() && former.contains(self.keys.active())
    }

    /// Whether `found` shows that the log has been emptied or restored, and so has lost a renewal
    /// that this member knows of. Its position tells less, since others may have appended since.
    pub(crate) fn has_gone_back_to(&self, found: &Role) -> bool {
        let is_own = found.charter().is_some_and(|charter| self.keys.contains(&charter.key));
        found.lease_position() < self.role.lease_position() && (is_own || found.position() == 0)
    }

    /// The disk that the in-sync set lists for a member.
    pub(crate) fn in_sync_disk(&self, member: &MemberName) -> Option<DiskId> {
        self.charter()?.in_sync.get(member).copied()
    }

    /// Whether the in-sync set lists this very disk for `me`, and its store is whole.
    pub(crate) fn vouches_for(&self, me: &MemberName, disk: &DiskState) -> bool {
        self.in_sync_disk(me) == Some(disk.id()) && disk.applied().is_some()
    }

    /// Whether the roster's entry under this member's name has this data directory's `seat`, the
    /// random number that tells it from another directory that joined under the same name.
    pub(crate) fn has_seat(&self, settings: &MemberSettings) -> bool {
        self.role.entry(&settings.member).is_some_and(|entry| entry.seat == settings.entry.seat)
    }

    pub(crate) fn knows_tail(&self) -> bool {
        self.tail.is_some()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Why the last call failed, if it did.
    pub(crate) fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Accepts `role` as the log's newest page. Later pages are built on it.
    pub(crate) fn set_role(&mut self, role: Role) {
        self.role = role;
    }

    /// Allows the next append, on the condition that the log still ends at `tail`.
    pub(crate) fn set_tail(&mut self, tail: LogTail) {
        self.tail = Some(tail);
    }

    pub(crate) fn start_read(&mut self, out: &mut Effects) {
        assert!(!self.is_busy, "one call to the role log is under way at a time");
        self.is_busy = true;
        out.push(Action::ReadLog);
    }

    /// Sends `role` as the next page. The tail must be known.
    pub(crate) fn start_append(
        &mut self,
        now: Duration,
        out: &mut Effects,
        role: Role,
    ) -> SentPage {
        assert!(!self.is_busy, "one call to the role log is under way at a time");
        let tail = self.tail.take().expect("every append is conditional on a known tail");
        self.is_busy = true;
        out.push(Action::AppendLog(tail, role.page()));
        SentPage { role, at: now }
    }

    /// Ends a read, and returns what it found. The caller decides whether to accept that.
    pub(crate) fn finish_read(
        &mut self,
        out: &mut Effects,
        answer: ReadAnswer,
    ) -> Option<(LogTail, Role)> {
        let (tail, page) = self.finish_call(out, answer)?;
        Some((tail, Role::of_page(self.role.name().clone(), page)))
    }

    /// Ends an append, and returns the new tail if the log confirmed the page. After an error the
    /// page may be in the log all the same, or may still get in.
    pub(crate) fn finish_append(
        &mut self,
        out: &mut Effects,
        answer: AppendAnswer,
    ) -> Option<LogTail> {
        self.finish_call(out, answer).flatten()
    }

    /// Forgets the tail, and reports it if the log has just gone out of reach or come back.
    fn finish_call<T>(&mut self, out: &mut Effects, answer: Result<T, RoleLogError>) -> Option<T> {
        let error = answer.as_ref().err().map(ToString::to_string);
        if error.is_some() != self.error.is_some() {
            out.report(ClusterEvent::RoleLog(error.clone()));
        }
        self.is_busy = false;
        self.error = error;
        self.tail = None;
        answer.ok()
    }
}
