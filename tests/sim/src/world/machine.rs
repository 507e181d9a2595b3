//! Drives one member of a cluster, which is one server that runs on several machines. The member is
//! the real `Member` state machine over one simulated disk, which has its journal (the replicated
//! log) and its store (the data to which the log's entries are applied).
//!
//! This file stands in for the member's runtime. It performs the member's actions, and opens the
//! server's core (its protocol state machine) when the member becomes the coordinator (the leader).
//! An instance is one life of the member, from a start until it ends or crashes. No task for one
//! instance may reach the next, and the journal and the store each have at most one job under way.

use std::collections::BTreeMap;
use std::hash::Hash as _;
use std::time::Duration;

use tidepost_queues::{JournalState, Snapshot, StoreError};
use tidepost_replicator::member::{
    Action, Candidacy, CheckJob, EndReason, Input, JobResult, JournalJob, KnownKeys, Member,
    MemberStorage, SnapshotRead, StoreJob,
};
use tidepost_replicator::protocol::{self, ConnectionId};
use tidepost_replicator::{Event, MemberSettings};
use tidepost_wire::{MemberFrame, MemberName, ServerName, SnapshotId, encode};

use super::witness::LogCall;
use super::{Crash, Task, World, Writing, expect_sound};
use crate::base::network::{PathState, other};

/// How long a dial that is swallowed takes to fail.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);

/// A monotonic clock that runs at its own pace.
pub(crate) struct Clock {
    /// The virtual time at which the pace was last set.
    set_at: Duration,
    /// What this clock read at `set_at`.
    reading: Duration,
    /// How many times as fast as virtual time the clock runs.
    pace: f64,
}

impl Clock {
    fn read(&self, now: Duration) -> Duration {
        self.reading + (now - self.set_at).mul_f64(self.pace)
    }

    /// The virtual time at which this clock shows `reading`.
    fn when(&self, reading: Duration) -> Duration {
        self.set_at + reading.saturating_sub(self.reading).div_f64(self.pace)
    }

    pub(crate) fn set_pace(&mut self, now: Duration, pace: f64) {
        *self = Self { set_at: now, reading: self.read(now), pace };
    }
}

/// All that one instance of a member has in memory.
pub(crate) struct MemberInstance {
    pub(crate) member: Member,
    storage: MemberStorage,
    /// The job on the journal that is under way. It is done when its task comes due.
    journal_job: Option<JournalJob>,
    /// The job on the store that is under way. It is done when its task comes due.
    store_job: Option<StoreJob>,
    snapshots: BTreeMap<SnapshotId, Snapshot>,
    /// The epoch (like a term in Raft) under which its server is open, or 0 if it has not served.
    pub(crate) epoch: u64,
}

/// A member's settings and clock, which outlive its instances. Its disk is that of its `Server`.
pub(crate) struct Machine {
    pub(crate) settings: MemberSettings,
    /// The state of the journal after the last job, or `None` while no instance runs.
    pub(crate) journal: Option<JournalState>,
    pub(crate) clock: Clock,
    /// The running instance, if there is one.
    pub(crate) instance: Option<MemberInstance>,
    /// Counts the instances that have ended, so that no task for one reaches the next.
    pub(super) instances_ended: u64,
    /// Whether an operator has stopped the member, so that it does not restart when it ends.
    pub(crate) is_stopping: bool,
    /// How often the member has had to set its data aside, because it had entries that the
    /// coordinator lacks.
    pub(crate) divergences: usize,
}

/// Something that happens to a member after a delay.
pub(crate) enum MemberTask {
    /// The job on the journal is done.
    Journal,
    /// The job on the store is done.
    Store,
    /// This check of the payloads is done.
    Check(CheckJob),
    /// A dial reaches this member.
    Dial(MemberName),
    /// The member gets this input.
    Input(Input),
}

impl Machine {
    pub(crate) fn new(settings: MemberSettings) -> Self {
        let clock = Clock { set_at: Duration::ZERO, reading: Duration::ZERO, pace: 1.0 };
        Self {
            settings,
            journal: None,
            clock,
            instance: None,
            instances_ended: 0,
            is_stopping: false,
            divergences: 0,
        }
    }

    pub(crate) fn due(&self) -> Option<Duration> {
        Some(self.clock.when(self.instance.as_ref()?.member.due()))
    }
}

impl World {
    pub(crate) fn machine(&mut self, name: &ServerName) -> &mut Machine {
        self.server(name).machine.as_mut().unwrap_or_else(|| panic!("{name} is no member"))
    }

    /// Starts an instance of the member, unless one runs. `candidacy` says whether and when it may
    /// claim the lease. With `needs_new_disk_id` its disk no longer counts as the one that was in
    /// sync.
    pub(crate) fn start_member(
        &mut self,
        name: &ServerName,
        candidacy: Candidacy,
        needs_new_disk_id: bool,
    ) {
        let disk = self.servers[name].disk.clone();
        let id = self.rng.u64(..);
        let seed = self.rng.u64(..);
        let now = self.now;
        let keys = KnownKeys::of(self.cluster.key.public().to_string());
        let machine = self.machine(name);
        if machine.instance.is_none() {
            let (storage, opened) =
                expect_sound(name, MemberStorage::open(disk.storage(), id, needs_new_disk_id));
            disk.set_member(true);
            machine.journal = Some(opened.journal.clone());
            machine.is_stopping = false;
            let member = Member::new(
                machine.settings.clone(),
                keys,
                opened,
                candidacy,
                seed,
                machine.clock.read(now),
            );

            machine.instance = Some(MemberInstance {
                member,
                storage,
                journal_job: None,
                store_job: None,
                snapshots: BTreeMap::new(),
                epoch: 0,
            });
            self.wake_storage(name);
            self.member_input(name, None);
        }
    }

    /// Ends the running instance. The jobs that are under way get this many more writes, or with
    /// `None` finish.
    pub(crate) fn end_member(&mut self, name: &ServerName, writes: Option<u32>) {
        let files = self.servers[name].disk.files().clone();
        let machine = self.machine(name);
        let Some(MemberInstance { storage, journal_job, store_job, .. }) = machine.instance.take()
        else {
            return;
        };
        machine.instances_ended += 1;
        machine.journal = None;
        files.fail_after_writes(writes);
        // The jobs may fail part of the way, as in a real crash, and nobody awaits their results.
        if let Some(job) = journal_job {
            let _ = storage.journal_job(job);
        }
        if let Some(job) = store_job {
            let _ = storage.store_job(job);
        }
        files.fail_after_writes(None);
    }

    /// Schedules a task for the present instance.
    pub(super) fn schedule_for_member(
        &mut self,
        name: &ServerName,
        after: Duration,
        task: MemberTask,
    ) {
        let instance = self.machine(name).instances_ended;
        self.schedule(self.now + after, name, Task::Member(instance, task));
    }

    /// Gives a running member an input, if there is one, and a turn. A member that then ends is
    /// restarted, unless it was stopped.
    pub(crate) fn member_input(&mut self, name: &ServerName, input: Option<Input>) {
        let now = self.now;
        let machine = self.machine(name);
        let now = machine.clock.read(now);
        let instances_ended = machine.instances_ended;
        let Some(instance) = &mut machine.instance else { return };
        if let Some(input) = input {
            instance.member.handle(now, input);
        }
        instance.member.work(now);
        let end = instance.member.end().cloned();
        // An action may end this instance, and its remaining actions are then dropped.
        for action in std::iter::from_fn(|| instance.member.next_action()).collect::<Vec<_>>() {
            if self.machine(name).instances_ended == instances_ended {
                self.perform_for_member(name, action);
            }
        }
        if let Some(end) = end.filter(|_| self.machine(name).instances_ended == instances_ended) {
            self.end_server(name, Crash::Process);
            self.end_member(name, None);
            for end in self.network.open_ends(name) {
                self.close(end);
            }
            self.cluster.ends.push((name.clone(), end.clone()));
            if !self.machine(name).is_stopping {
                let candidacy =
                    if end.defers_next_claim() { Candidacy::Deferred } else { Candidacy::Normal };
                let needs_new_disk_id = matches!(end, EndReason::RolledBack(_));
                self.start_member(name, candidacy, needs_new_disk_id);
            }
        }
    }

    fn instance(&mut self, name: &ServerName) -> &mut MemberInstance {
        self.machine(name).instance.as_mut().unwrap()
    }

    /// Does what the real runtime would do for one action of the member.
    fn perform_for_member(&mut self, name: &ServerName, action: Action) {
        (self.now, name).hash(&mut self.fingerprint);
        let disk_time = self.servers[name].sync_time.mul_f64(self.rng.f64());
        match action {
            Action::Dial(member, address) => {
                let delay = self.network.path(name, &address.parse().unwrap()).delay;
                self.schedule_for_member(name, delay * 4, MemberTask::Dial(member));
            }
            Action::Send(end, frame) => {
                let mut bytes = Vec::new();
                frame.write_to(&mut bytes);
                self.send(end, &bytes);
            }
            Action::Close(end) => self.close(end),
            Action::DropSnapshot(id) => {
                self.instance(name).snapshots.remove(&id);
            }
            Action::ReadLog => self.call_log(name, LogCall::Read),
            Action::AppendLog(tail, page) => self.call_log(name, LogCall::Append(tail, page)),
            Action::Journal(job) => {
                assert!(
                    self.instance(name).journal_job.replace(job).is_none(),
                    "two jobs on the journal at once"
                );
                self.schedule_for_member(name, disk_time, MemberTask::Journal);
            }
            Action::Store(job) => {
                assert!(self.servers[name].core.is_none(), "the store is the server's");
                assert!(
                    self.instance(name).store_job.replace(job).is_none(),
                    "two jobs on the store at once"
                );
                self.schedule_for_member(name, disk_time, MemberTask::Store);
            }
            Action::Check(job) => self.schedule_for_member(name, disk_time, MemberTask::Check(job)),
            Action::ReadSnapshot(id) => {
                let part = self.next_chunk(name, id);
                self.schedule_for_member(
                    name,
                    disk_time,
                    MemberTask::Input(Input::JobDone(JobResult::SnapshotChunk(id, part))),
                );
            }
            Action::Serve { epoch } => {
                self.instance(name).epoch = epoch;
                self.check_takeover(name, epoch);
                self.open_core(name);
            }
            Action::Cleared(log_id) => {
                // Every in-sync member has the entry, so the server's commit may now be written.
                self.check_cleared(name, log_id);
                if let Writing::Proposed(commit) =
                    std::mem::replace(&mut self.server(name).writing, Writing::Idle)
                {
                    self.server(name).writing = Writing::Due(commit, Some(log_id));
                    self.schedule(self.now + disk_time, name, Task::Write);
                }
            }
            // Simulated connections prove no key, so the cluster keeps the one that it has.
            Action::MakeKey | Action::SaveKey(..) | Action::UseKey(_) => {}
            Action::CommitNow => self.input(name, protocol::Input::CommitNow),
            Action::StopServer => self.input(name, protocol::Input::Stop),
            Action::Reply(ticket, reply) => {
                self.cluster.replies.insert(ticket, reply);
            }
            Action::Report(event) => {
                self.events.push((self.now, name.clone(), Event::Cluster(event)))
            }
        }
    }

    /// Reads the next chunk of a snapshot, which is taken at the first read.
    fn next_chunk(&mut self, name: &ServerName, id: SnapshotId) -> SnapshotRead {
        let storage = self.servers[name].disk.storage();
        let snapshots = &mut self.instance(name).snapshots;
        let mut snapshot = snapshots
            .remove(&id)
            .unwrap_or_else(|| expect_sound(name, Snapshot::for_member(storage)));
        match snapshot.next_chunk() {
            Ok(Some(chunk)) => {
                snapshots.insert(id, snapshot);
                SnapshotRead::Chunk(encode(&chunk))
            }
            Ok(None) => {
                SnapshotRead::End(snapshot.applied().expect("a coordinator's store is whole"))
            }
            // The index has rotted since the snapshot began, or has been rebuilt. The next one mends it.
            Err(error @ (StoreError::Closed | StoreError::Damaged(_))) => {
                SnapshotRead::Unreadable(error.to_string())
            }
            Err(error) => expect_sound(name, Err(error)),
        }
    }

    /// Runs a task that has come due, unless the instance for which it was meant has ended.
    pub(crate) fn run_member_task(&mut self, name: &ServerName, instance: u64, task: MemberTask) {
        if self.machine(name).instances_ended != instance {
            return;
        }
        let done = match task {
            MemberTask::Input(input) => return self.member_input(name, Some(input)),
            MemberTask::Dial(member) => return self.dial_member(name, member),
            MemberTask::Check(job) => self.instance(name).storage.check_job(job),
            MemberTask::Journal => {
                let instance = self.instance(name);
                expect_sound(
                    name,
                    instance.storage.journal_job(instance.journal_job.take().unwrap()),
                )
            }
            MemberTask::Store => {
                let job = self.instance(name).store_job.take().unwrap();
                self.machine(name).divergences +=
                    usize::from(matches!(job, StoreJob::Erase { has_diverged: true, .. }));
                expect_sound(name, self.instance(name).storage.store_job(job))
            }
        };
        self.wake_storage(name);
        match &done {
            JobResult::Journal(state) | JobResult::Unreadable(_, state) => {
                self.machine(name).journal = Some(state.clone())
            }
            JobResult::Reset(opened) => self.machine(name).journal = Some(opened.journal.clone()),
            JobResult::Applied { log_id, .. } => self.check_applied(name, *log_id),
            _ => {}
        }
        self.member_input(name, Some(Input::JobDone(done)));
    }

    fn dial_member(&mut self, name: &ServerName, member: MemberName) {
        let peer: ServerName = member.as_str().parse().unwrap();
        let state = self.network.path(name, &peer).state;
        let is_frozen = self.is_frozen(&peer);
        let failure = |cause: &str| {
            MemberTask::Input(Input::DialFailed { member: member.clone(), cause: cause.into() })
        };
        if state == PathState::Swallowing || is_frozen {
            self.schedule_for_member(name, DIAL_TIMEOUT, failure("no answer"));
        } else if state == PathState::Refusing || self.machine(&peer).instance.is_none() {
            self.schedule_for_member(name, Duration::ZERO, failure("connection refused"));
        } else {
            let end = self.network.connect(name, &peer);
            self.cluster.connections.extend([end, other(end)]);
            self.member_input(
                &peer,
                Some(Input::Connected { connection: other(end), dialled: None }),
            );
            self.member_input(
                name,
                Some(Input::Connected { connection: end, dialled: Some(member) }),
            );
        }
    }

    /// Gives a member the whole frames that have arrived at this end.
    pub(crate) fn member_received(&mut self, name: &ServerName, end: ConnectionId) {
        let unread = self.unread.entry(end).or_default();
        let frames =
            std::iter::from_fn(|| MemberFrame::read_from(unread, MemberFrame::BYTES).unwrap())
                .collect();
        self.member_input(name, Some(Input::Received(end, frames)));
    }
}
