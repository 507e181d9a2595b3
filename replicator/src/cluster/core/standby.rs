//! A member that follows the coordinator. It acks an entry once its journal has synced it, and applies it once the
//! coordinator has cleared it. So its store never has to be taken back.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidepost_wire::{MemberDisk, MemberFrame, MemberName, Tenure};

use super::context::Context;
use super::io::Action;
use super::work::{JobResult, JournalJob, READ_BYTES, StoreJob};
use crate::ClusterEvent;
use crate::server::core::ConnectionId;

/// Cleared entries are applied together, after this long or at this many.
const APPLY_AFTER: Duration = Duration::from_millis(100);
const APPLY_ENTRIES: u64 = 1024;
/// No more is taken while this much could be applied and has not been, so that a takeover stays quick.
const BACKLOG_BYTES: u64 = 64 << 20;
const BACKLOG_ENTRIES: u64 = 8192;

/// The connection from the coordinator.
struct Link {
    connection: ConnectionId,
    coordinator: MemberName,
    tenure: Tenure,
    heard_at: Duration,
    /// Whether it has to be told what this member holds, before anything more is taken.
    is_untold: bool,
    /// What waits for the disk. The coordinator's windows bound it.
    inbox: VecDeque<MemberFrame>,
    /// The last of the entries that are being synced.
    syncing: Option<u64>,
    synced: u64,
    parts: u64,
    clock_us: Option<u64>,
    ack_at: Duration,
}

/// How far the disk is with taking a new id.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Renewal {
    /// It waits for the jobs that are under way.
    Due,
    Running,
}

#[derive(Default)]
pub(super) struct Standby {
    /// The connections that have said nothing yet, and when each is closed.
    silent: BTreeMap<ConnectionId, Duration>,
    link: Option<Link>,
    spare: u64,
    apply_at: Option<Duration>,
    renewal: Option<Renewal>,
}

impl Standby {
    /// The coordinator, if it has been heard lately.
    pub(super) fn hears(&self, cx: &Context) -> Option<(&MemberName, Tenure)> {
        let link = self.link.as_ref().filter(|link| cx.now < link.heard_at + cx.patience())?;
        Some((&link.coordinator, link.tenure))
    }

    pub(super) fn connected(&mut self, cx: &Context, connection: ConnectionId) {
        self.silent.insert(connection, cx.now + cx.patience());
    }

    pub(super) fn disconnected(&mut self, connection: ConnectionId) {
        self.silent.remove(&connection);
        self.link.take_if(|link| link.connection == connection);
    }

    pub(super) fn close_all(&mut self, cx: &mut Context) {
        let connections = self.link.take().map(|link| link.connection).into_iter().chain(self.silent.keys().copied());
        connections.for_each(|connection| cx.act(Action::Close(connection)));
        self.silent.clear();
    }

    /// Gives up a disk id that a twin has too. The link is closed, since its acks count for the old id.
    pub(super) fn renew_disk_id(&mut self, cx: &mut Context) {
        self.close_all(cx);
        self.renewal.get_or_insert(Renewal::Due);
    }

    pub(super) fn received(&mut self, cx: &mut Context, connection: ConnectionId, frames: Vec<MemberFrame>) {
        if let Some(link) = self.link.as_mut().filter(|link| link.connection == connection) {
            link.heard_at = cx.now;
        }
        for frame in frames {
            match (frame, self.link.as_mut().filter(|link| link.connection == connection)) {
                (MemberFrame::Heartbeat { clock_us, cleared, spare }, Some(link)) => {
                    // It clears nothing that this member has not acked, or shown that it holds.
                    cx.cleared = cx.cleared.max(cleared.min(cx.journal.outline.head().number));
                    (link.clock_us, self.spare) = (Some(clock_us), spare);
                }
                (frame, Some(link)) => link.inbox.push_back(frame),
                (MemberFrame::Lead { from, tenure, to, seat }, None) if self.silent.remove(&connection).is_some() => {
                    match self.refusal(cx, tenure, &to, seat) {
                        None => self.follow(cx, connection, from, tenure),
                        Some(refusal) => {
                            cx.send(connection, refusal);
                            cx.act(Action::Close(connection));
                        }
                    }
                }
                (_, None) => {}
            }
        }
    }

    fn refusal(&self, cx: &Context, tenure: Tenure, to: &MemberName, seat: u64) -> Option<MemberFrame> {
        let newest = self.link.iter().map(|link| link.tenure).fold(cx.journal.promised, Tenure::max);
        if to != cx.me() || seat != cx.settings.entry.seat {
            Some(MemberFrame::Refused(format!("another directory listens there, which joined as {}", cx.me())))
        } else {
            (tenure < newest).then_some(MemberFrame::Outranked(newest))
        }
    }

    fn follow(&mut self, cx: &mut Context, connection: ConnectionId, coordinator: MemberName, tenure: Tenure) {
        let (heard_at, ack_at, inbox) = (cx.now, cx.now, VecDeque::new());
        let (is_untold, syncing, synced, parts, clock_us) = (true, None, 0, 0, None);
        let link = Link {
            connection,
            coordinator,
            tenure,
            heard_at,
            is_untold,
            inbox,
            syncing,
            synced,
            parts,
            clock_us,
            ack_at,
        };
        if let Some(old) = self.link.replace(link) {
            if old.tenure < tenure {
                cx.send(old.connection, MemberFrame::Outranked(tenure));
            }
            cx.act(Action::Close(old.connection));
        }
    }

    pub(super) fn done(&mut self, cx: &mut Context, done: &JobResult) {
        if let JobResult::Reset(opened) = done
            && self.renewal.take_if(|renewal| *renewal == Renewal::Running).is_none()
            && opened.applied.is_some()
        {
            cx.report(ClusterEvent::Rebuilt);
        }
        // A new link starts no job while an old one's is under way, so until then it counts none.
        let Some(link) = self.link.as_mut().filter(|link| !link.is_untold) else { return };
        match done {
            JobResult::Journal(_) if link.syncing.is_some() => link.synced = link.syncing.take().unwrap_or_default(),
            JobResult::Installed => link.parts += 1,
            _ => return,
        }
        link.ack_at = cx.now;
    }

    pub(super) fn work(&mut self, cx: &mut Context) {
        // This comes first, so that a new link, which also waits for an idle disk, tells only the new id.
        if self.renewal == Some(Renewal::Due) && cx.is_idle() {
            // A store that is not whole gets a new id with its snapshot.
            self.renewal = None;
            if let Some(applied) = cx.applied {
                let disk = cx.new_disk_id();
                cx.start_store(StoreJob::RenewId { disk, applied });
                self.renewal = Some(Renewal::Running);
            }
        }
        for (connection, _) in self.silent.extract_if(.., |_, until| *until <= cx.now).collect::<Vec<_>>() {
            cx.act(Action::Close(connection));
        }
        if let Some(link) = &mut self.link {
            let is_dead = cx.now >= link.heard_at + cx.settings.lease.max(cx.patience());
            if is_dead || link.work(cx).is_none() {
                cx.act(Action::Close(link.connection));
                self.link = None;
            }
        }
        // A link that waits for an idle disk must get one.
        if self.renewal.is_none() && self.link.as_ref().is_none_or(|link| !link.needs_idle_disk()) {
            self.apply(cx);
            cx.trim(self.spare);
        }
    }

    fn apply(&mut self, cx: &mut Context) {
        let waiting = cx.cleared.saturating_sub(cx.applied_number());
        if waiting == 0 || cx.applied.is_none() {
            self.apply_at = None;
        } else if *self.apply_at.get_or_insert(cx.now + APPLY_AFTER) <= cx.now
            || waiting >= APPLY_ENTRIES
            || cx.unapplied_bytes >= READ_BYTES
        {
            self.apply_at = self.apply_at.filter(|_| cx.store_job.is_some());
            cx.apply_cleared();
        }
    }

    pub(super) fn due(&self, cx: &Context) -> Option<Duration> {
        let link = self.link.as_ref().map(|link| link.ack_at);
        let apply = self.apply_at.filter(|at| *at > cx.now);
        self.silent.values().copied().chain(link).chain(apply).min()
    }
}

impl Link {
    fn needs_idle_disk(&self) -> bool {
        self.is_untold || matches!(self.inbox.front(), Some(MemberFrame::Rebuild { .. }))
    }

    /// Gives `None` if the coordinator has said something impossible.
    fn work(&mut self, cx: &mut Context) -> Option<()> {
        if self.is_untold && cx.is_idle() {
            self.tell(cx);
        }
        if !self.is_untold {
            self.take_next(cx)?;
        }
        if self.ack_at <= cx.now {
            self.ack_at = cx.now + cx.pulse();
            cx.send(
                self.connection,
                MemberFrame::Ack { synced: self.synced, parts: self.parts, clock_us: self.clock_us },
            );
        }
        Some(())
    }

    /// The promise is synced before the coordinator hears what is here, so no older one can add to that unseen.
    fn tell(&mut self, cx: &mut Context) {
        if cx.journal.promised < self.tenure {
            cx.report(ClusterEvent::Following { coordinator: self.coordinator.clone(), epoch: self.tenure.epoch });
            return cx.start_journal(JournalJob::Promise(self.tenure));
        }
        let (disk, outline) = (cx.journal.disk, cx.journal.outline.clone());
        let cleared = cx.applied.and_then(|applied| outline.stamp(cx.cleared).or(Some(applied)));
        cx.send(self.connection, MemberFrame::Follow(MemberDisk { disk, outline, cleared }));
        self.is_untold = false;
    }

    fn take_next(&mut self, cx: &mut Context) -> Option<()> {
        match self.inbox.front() {
            None => {}
            Some(MemberFrame::Entries(_)) => self.take_entries(cx)?,
            Some(_) if !cx.is_idle() => {}
            Some(_) => {
                let job = match (self.inbox.pop_front()?, cx.applied) {
                    (MemberFrame::Rebuild { has_diverged }, _) => {
                        cx.report(ClusterEvent::Rebuilding);
                        (self.synced, self.parts, cx.applied) = (0, 0, None);
                        StoreJob::Erase { disk: cx.new_disk_id(), has_diverged }
                    }
                    (MemberFrame::Chunk(part), None) => StoreJob::Install(part),
                    (MemberFrame::Rebuilt(stamp), None) => {
                        self.is_untold = true;
                        StoreJob::Finish { disk: cx.new_disk_id(), stamp }
                    }
                    _ => return None,
                };
                cx.start_store(job);
            }
        }
        Some(())
    }

    fn take_entries(&mut self, cx: &mut Context) -> Option<()> {
        let waiting = cx.cleared.saturating_sub(cx.applied?.number);
        if cx.journal_job.is_some() || waiting > BACKLOG_ENTRIES || (waiting > 0 && cx.unapplied_bytes > BACKLOG_BYTES)
        {
            return Some(());
        }
        let mut batches = Vec::new();
        while let Some(MemberFrame::Entries(entries)) =
            self.inbox.pop_front_if(|frame| matches!(frame, MemberFrame::Entries(_)))
        {
            cx.unapplied_bytes += entries.bytes();
            batches.push(entries);
        }
        let after = batches.first()?.after;
        let is_in_order = batches.windows(2).all(|pair| pair[0].last() == pair[1].after);
        (is_in_order && cx.journal.outline.holds(after) && after.number >= cx.cleared).then_some(())?;
        self.syncing = Some(batches.last()?.last().number);
        cx.start_journal(JournalJob::Append(batches));
        Some(())
    }
}
