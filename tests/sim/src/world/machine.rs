//! One machine of a cluster: the real member over two simulated disks, and the server that it opens as coordinator.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash as _;
use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{JournalState, SnapshotChunk};
use tidepost_replicator::member::{
    Action, Candidacy, EndReason, Input, JobResult, JournalJob, Member, MemberStorage, SnapshotRead, StoreJob,
};
use tidepost_replicator::protocol::{self, ConnectionId};
use tidepost_replicator::{Event, MemberSettings};
use tidepost_wire::{LogId, MemberFrame, MemberName, ServerName, encode};

use super::witness::LogCall;
use super::{Happening, World, Writing, sound};
use crate::base::disk::SimDisk;
use crate::base::network::{PathState, other};

/// How long a dial that is swallowed takes to fail.
const DIAL_PATIENCE: Duration = Duration::from_secs(3);

/// A monotonic clock that runs at its own pace.
pub(crate) struct Clock {
    /// A moment in the simulation, and what this clock read then.
    anchor: (Duration, Duration),
    pace: f64,
}

impl Clock {
    fn read(&self, now: Duration) -> Duration {
        self.anchor.1 + (now - self.anchor.0).mul_f64(self.pace)
    }

    fn when(&self, reading: Duration) -> Duration {
        self.anchor.0 + reading.saturating_sub(self.anchor.1).div_f64(self.pace)
    }

    pub(crate) fn set_pace(&mut self, now: Duration, pace: f64) {
        *self = Self { anchor: (now, self.read(now)), pace };
    }
}

/// All that a process holds in memory.
pub(crate) struct Life {
    pub(crate) member: Member,
    storage: MemberStorage,
    journal_job: Option<JournalJob>,
    store_job: Option<StoreJob>,
    snapshots: BTreeMap<ConnectionId, (VecDeque<SnapshotChunk>, Option<LogId>)>,
    /// The epoch under which its server is open.
    pub(crate) epoch: u64,
}

pub(crate) struct Machine {
    pub(crate) settings: MemberSettings,
    pub(crate) files: SimDisk,
    /// As the last job left it.
    pub(crate) journal: Option<JournalState>,
    pub(crate) clock: Clock,
    pub(crate) life: Option<Life>,
    /// Counts its lives, so that nothing meant for one reaches the next.
    pub(super) lives: u64,
    pub(crate) is_stopping: bool,
    /// How often it has been told that it had diverged.
    pub(crate) divergences: usize,
}

pub(crate) enum Errand {
    Journal,
    Store,
    Dial(MemberName),
    Tell(Input),
}

impl Machine {
    pub(crate) fn new(settings: MemberSettings) -> Self {
        let (files, clock) = (SimDisk::default(), Clock { anchor: Default::default(), pace: 1.0 });
        Self { settings, files, journal: None, clock, life: None, lives: 0, is_stopping: false, divergences: 0 }
    }

    pub(crate) fn due(&self) -> Option<Duration> {
        Some(self.clock.when(self.life.as_ref()?.member.due()))
    }
}

impl World {
    pub(crate) fn machine(&mut self, name: &ServerName) -> &mut Machine {
        self.server(name).machine.as_mut().unwrap_or_else(|| panic!("{name} is no member"))
    }

    pub(crate) fn begin_life(&mut self, name: &ServerName, candidacy: Candidacy, needs_new_disk_id: bool) {
        let (store, [id, seed], now) =
            (Arc::new(self.servers[name].disk.clone()), [0; 2].map(|_| self.rng.u64(..)), self.now);
        let (key, machine) = (self.cluster.key.public(), self.machine(name));
        if machine.life.is_none() {
            let (storage, opened) =
                sound(name, MemberStorage::open(store, Arc::new(machine.files.clone()), id, needs_new_disk_id));
            (machine.journal, machine.is_stopping) = (Some(opened.journal.clone()), false);
            let member = Member::new(machine.settings.clone(), &key, opened, candidacy, seed, machine.clock.read(now));
            let (journal_job, store_job, snapshots, epoch) = Default::default();
            machine.life = Some(Life { member, storage, journal_job, store_job, snapshots, epoch });
            self.tell(name, None);
        }
    }

    /// Ends a member, after this many more writes of each job that is under way, or after all of them.
    pub(crate) fn end_life(&mut self, name: &ServerName, fuse: Option<u32>) {
        let (store, machine) = (self.servers[name].disk.clone(), self.machine(name));
        let Some(Life { storage, journal_job, store_job, .. }) = machine.life.take() else { return };
        (machine.lives, machine.journal) = (machine.lives + 1, None);
        [&store, &machine.files].into_iter().for_each(|disk| disk.set_fuse(fuse));
        drop((journal_job.map(|job| storage.journal_job(job)), store_job.map(|job| storage.store_job(job))));
        [&store, &machine.files].into_iter().for_each(|disk| disk.set_fuse(None));
    }

    pub(super) fn errand(&mut self, name: &ServerName, after: Duration, errand: Errand) {
        let life = self.machine(name).lives;
        self.schedule(self.now + after, name, Happening::Member(life, errand));
    }

    /// Gives a running member an input, if there is one, and a turn.
    pub(crate) fn tell(&mut self, name: &ServerName, input: Option<Input>) {
        let (now, machine) = (self.now, self.machine(name));
        let (now, lives, Some(life)) = (machine.clock.read(now), machine.lives, &mut machine.life) else { return };
        input.into_iter().for_each(|input| life.member.handle(now, input));
        life.member.work(now);
        let end = life.member.end().cloned();
        for action in std::iter::from_fn(|| life.member.next_action()).collect::<Vec<_>>() {
            if self.machine(name).lives == lives {
                self.perform_for_member(name, action);
            }
        }
        if let Some(end) = end.filter(|_| self.machine(name).lives == lives) {
            self.end_server(name, false);
            self.end_life(name, None);
            self.network.open_ends(name).into_iter().for_each(|end| self.close(end));
            self.cluster.ends.push((name.clone(), end.clone()));
            if !self.machine(name).is_stopping {
                let candidacy = if end == EndReason::ServerFailed { Candidacy::Deferred } else { Candidacy::Normal };
                self.begin_life(name, candidacy, matches!(end, EndReason::RolledBack(_)));
            }
        }
    }

    fn life(&mut self, name: &ServerName) -> &mut Life {
        self.machine(name).life.as_mut().unwrap()
    }

    fn perform_for_member(&mut self, name: &ServerName, action: Action) {
        (self.now, name).hash(&mut self.fingerprint);
        let disk_time = self.servers[name].sync_time.mul_f64(self.rng.f64());
        match action {
            Action::Dial(member, address) => {
                let delay = self.network.path(name, &address.parse().unwrap()).delay;
                self.errand(name, delay * 4, Errand::Dial(member));
            }
            Action::Send(end, frame) => {
                let mut bytes = Vec::new();
                frame.write_to(&mut bytes);
                self.send(end, &bytes);
            }
            Action::Close(end) => self.close(end),
            Action::ReadLog => self.call_log(name, LogCall::Read),
            Action::AppendLog(tail, page) => self.call_log(name, LogCall::Append(tail, page)),
            Action::Journal(job) => {
                assert!(self.life(name).journal_job.replace(job).is_none(), "two jobs on the journal at once");
                self.errand(name, disk_time, Errand::Journal);
            }
            Action::Store(job) => {
                assert!(self.servers[name].core.is_none(), "the store is the server's");
                assert!(self.life(name).store_job.replace(job).is_none(), "two jobs on the store at once");
                self.errand(name, disk_time, Errand::Store);
            }
            Action::ReadSnapshot(end) => {
                let part = self.next_part(name, end);
                self.errand(name, disk_time, Errand::Tell(Input::JobDone(JobResult::SnapshotChunk(end, part))));
            }
            Action::Serve { epoch } => {
                self.life(name).epoch = epoch;
                self.check_takeover(name, epoch);
                self.open_core(name);
            }
            Action::Cleared(stamp) => {
                self.check_cleared(name, stamp);
                if let Writing::Proposed(commit) = std::mem::replace(&mut self.server(name).writing, Writing::Idle) {
                    self.server(name).writing = Writing::Due(commit, Some(stamp));
                    self.schedule(self.now + disk_time, name, Happening::Write);
                }
            }
            Action::StopServer => self.input(name, protocol::Input::Stop),
            Action::Reply(ticket, reply) => drop(self.cluster.replies.insert(ticket, reply)),
            Action::Report(event) => self.events.push((self.now, name.clone(), Event::Cluster(event))),
        }
    }

    fn next_part(&mut self, name: &ServerName, end: ConnectionId) -> SnapshotRead {
        let disk = self.servers[name].disk.clone();
        let snapshots = &mut self.life(name).snapshots;
        let (parts, stamp) = snapshots.entry(end).or_insert_with(|| (disk.parts(), None));
        let Some(mut part) = parts.pop_front() else {
            return SnapshotRead::End(snapshots.remove(&end).unwrap().1.expect("a coordinator's store is whole"));
        };
        *stamp = stamp.or(part.take_log_id());
        SnapshotRead::Chunk(encode(&part))
    }

    pub(crate) fn run_errand(&mut self, name: &ServerName, life: u64, errand: Errand) {
        if self.machine(name).lives != life {
            return;
        }
        let done = match errand {
            Errand::Tell(input) => return self.tell(name, Some(input)),
            Errand::Dial(member) => return self.dial_member(name, member),
            Errand::Journal => {
                let life = self.life(name);
                sound(name, life.storage.journal_job(life.journal_job.take().unwrap()))
            }
            Errand::Store => {
                let job = self.life(name).store_job.take().unwrap();
                self.machine(name).divergences +=
                    usize::from(matches!(job, StoreJob::Erase { has_diverged: true, .. }));
                sound(name, self.life(name).storage.store_job(job))
            }
        };
        match &done {
            JobResult::Journal(state) => self.machine(name).journal = Some(state.clone()),
            JobResult::Reset(opened) => self.machine(name).journal = Some(opened.journal.clone()),
            JobResult::Applied { log_id, .. } => self.check_applied(name, *log_id),
            _ => {}
        }
        self.tell(name, Some(Input::JobDone(done)));
    }

    fn dial_member(&mut self, name: &ServerName, member: MemberName) {
        let peer: ServerName = member.as_str().parse().unwrap();
        let (state, is_frozen) = (self.network.path(name, &peer).state, self.is_frozen(&peer));
        let failure = |cause: &str| Errand::Tell(Input::DialFailed { member: member.clone(), cause: cause.into() });
        if state == PathState::Swallowing || is_frozen {
            self.errand(name, DIAL_PATIENCE, failure("no answer"));
        } else if state == PathState::Refusing || self.machine(&peer).life.is_none() {
            self.errand(name, Duration::ZERO, failure("connection refused"));
        } else {
            let end = self.network.connect(name, &peer);
            self.cluster.connections.extend([end, other(end)]);
            self.tell(&peer, Some(Input::Connected { connection: other(end), dialled: None, is_outdated: false }));
            self.tell(name, Some(Input::Connected { connection: end, dialled: Some(member), is_outdated: false }));
        }
    }

    pub(crate) fn member_received(&mut self, name: &ServerName, end: ConnectionId) {
        let unread = self.unread.entry(end).or_default();
        let frames = std::iter::from_fn(|| MemberFrame::read_from(unread, MemberFrame::BYTES).unwrap()).collect();
        self.tell(name, Some(Input::Received(end, frames)));
    }
}
