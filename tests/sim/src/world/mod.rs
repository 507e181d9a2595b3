//! The event loop. It runs each server's core, the real protocol state machine, in virtual time,
//! and stands in for the real runtime: timers, sockets and the thread that writes commits. A commit
//! is one disk transaction of one server. Nothing here does real I/O.
//!
//! [`World::step`] takes the earliest task or timer, gives it to its server, and performs the
//! actions that result. Every frame, reply and commit of a core is shown to the checker, which
//! panics if a guarantee is broken. All randomness comes from one seeded generator and all maps are
//! ordered, so a seed replays exactly.
//!
//! - `server` is the state of one machine, and `dialling` connects two servers.
//! - `cluster` is the state of a cluster, which is one server that runs on several member machines.
//! - `machine` drives one member, and `witness` is the role log, which records who leads them.
//! - `cluster_checks` checks that no replicated commit is lost or replaced.

mod cluster;
mod cluster_checks;
mod dialling;
mod disks;
mod machine;
mod server;
mod witness;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash as _};
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tidepost_queues::{CommitNumber, Durable, StoreError};
use tidepost_replicator::member::{self, Candidacy};
use tidepost_replicator::protocol::{
    Action, ConnectionId, Core, Input, Now, Reply, Ticket, Tuning,
};
use tidepost_replicator::{Event, Mode, Step};
use tidepost_wire::{Frame, Grantee, Pattern, PublicKey, ServerName};

use self::cluster::Cluster;
pub(crate) use self::machine::Machine;
use self::machine::MemberTask;
pub(crate) use self::server::{Server, Writing};
use self::witness::LogCall;
pub use self::witness::WITNESS;
use crate::base::ledger::with_stock;
use crate::base::network::{Network, other};
use crate::base::trace::trace;
use crate::base::traffic::Traffic;
use crate::checker::Checker;

/// Frames cross the network in packets of this size, so that a large one is seen to be arriving.
const PACKET_BYTES: usize = 16 * 1024;

/// Something that happens to one server at a set time.
pub(crate) enum Task {
    /// The pending commit reaches the disk.
    Write,
    /// The core learns that its commit is synced.
    Written(Durable<CommitNumber>),
    /// The storage takes the step of background work that was scheduled for this time.
    Maintain(Duration),
    /// A dial reaches the peer, which must hold `key`. If the path discards it, it fails after
    /// `timeout`.
    Dial { peer: ServerName, key: Box<PublicKey>, timeout: Duration },
    /// The core learns that its dial to this peer failed, and why.
    DialFailed(ServerName, &'static str),
    /// Bytes arrive at this end of a connection.
    Packet(ConnectionId, Vec<u8>),
    /// This end learns that its connection has closed.
    Closed(ConnectionId),
    /// A task for the cluster member. The number names one life of the member (an instance), and
    /// the task is dropped if that instance has ended.
    Member(u64, MemberTask),
    /// A member's call reaches the role log. The number is the instance that awaits the answer, if
    /// any does.
    AtWitness(Option<u64>, LogCall),
}

/// A task on the agenda.
struct Scheduled {
    server: ServerName,
    /// The server's `instance` when the task was scheduled.
    instance: u64,
    task: Task,
}

/// A power cut that waits for one step of the protocol.
pub(crate) struct Trap {
    /// The server that has to report `step`.
    pub(crate) reporter: ServerName,
    pub(crate) step: Step,
    /// The server that then loses its power, before anything else happens.
    pub(crate) victim: ServerName,
}

/// How a process is ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Crash {
    /// Only the process ends. Unsynced writes survive, and its connections are closed.
    Process,
    /// The machine loses its power. Unsynced writes are lost or torn, and its peers are not told.
    Power,
}

/// Every machine of a simulation, the network between them, and what is yet to happen.
pub(crate) struct World {
    /// The only source of chance for disks, the network and the servers.
    pub(crate) rng: fastrand::Rng,
    /// The virtual time since the start.
    pub(crate) now: Duration,
    /// The servers by their machines' names. A cluster member or a twin (a second running copy of a
    /// server) speaks under another name, which is in its settings.
    pub(crate) servers: BTreeMap<ServerName, Server>,
    pub(crate) network: Network,
    pub(crate) checker: Checker,
    pub(crate) traffic: Traffic,
    /// The latest reply to each request, by the ticket that numbers the request.
    pub(crate) replies: BTreeMap<Ticket, Reply>,
    /// All that the servers have reported, with the time and the machine.
    pub(crate) events: Vec<(Duration, ServerName, Event)>,
    /// Hashes the time of every action, the start of every frame, and the numbers in every reply.
    pub(crate) fingerprint: DefaultHasher,
    pub(crate) trap: Option<Trap>,
    /// Whether the operator lets a relay read everything again when a revocation has come back.
    pub(crate) regrants_relays: bool,
    /// The pending tasks, by their time and then the order in which they were scheduled.
    agenda: BTreeMap<(Duration, u64), Scheduled>,
    /// The number of tasks ever scheduled, which breaks ties on the agenda.
    scheduled: u64,
    pub(crate) cluster: Cluster,
    /// For each end of a connection, the bytes that have arrived and are not yet a whole frame.
    pub(crate) unread: BTreeMap<ConnectionId, BytesMut>,
    /// The shortcuts that every server takes. A change counts from a server's next start.
    pub(crate) tuning: Tuning,
}

/// A third of the seeds apply only what has been synced to the FIFO, and a quarter let even a single
/// peer sleep. Seeds 0 and 1 have the tuning of a real server.
fn tuning_for(seed: u64) -> Tuning {
    let real = Tuning::default();
    Tuning {
        commits_on_arrival: seed % 3 != 2,
        peers_for_sleeping: if seed % 4 == 3 { 1 } else { real.peers_for_sleeping },
    }
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            tuning: tuning_for(seed),
            now: Duration::ZERO,
            servers: BTreeMap::new(),
            network: Network::default(),
            checker: Checker::default(),
            traffic: Traffic::default(),
            replies: BTreeMap::new(),
            events: Vec::new(),
            fingerprint: DefaultHasher::new(),
            trap: None,
            regrants_relays: false,
            agenda: BTreeMap::new(),
            scheduled: 0,
            cluster: Cluster::new(),
            unread: BTreeMap::new(),
        }
    }

    pub(crate) fn server(&mut self, name: &ServerName) -> &mut Server {
        self.servers.get_mut(name).unwrap_or_else(|| panic!("there is no server {name}"))
    }

    fn clocks(&self, name: &ServerName) -> Now {
        self.servers[name].clocks.read(self.now)
    }

    /// Puts a task for a server on the agenda.
    pub(crate) fn schedule(&mut self, at: Duration, name: &ServerName, task: Task) {
        self.scheduled += 1;
        let instance = self.servers.get(name).map_or(0, |server| server.instance);
        self.agenda
            .insert((at, self.scheduled), Scheduled { server: name.clone(), instance, task });
    }

    pub(crate) fn remove(&mut self, name: &ServerName) {
        self.servers.remove(name);
    }

    pub(crate) fn is_frozen(&self, name: &ServerName) -> bool {
        self.now < self.servers[name].frozen_until
    }

    /// Shows the checker the server's disk. Of a cluster's disks, only that of the newest
    /// coordinator (leader) counts, because the others may lag behind it.
    pub(crate) fn audit(&mut self, name: &ServerName) {
        let server = &self.servers[name];
        let epoch = server
            .machine
            .as_ref()
            .map(|machine| machine.instance.as_ref().map_or(0, |instance| instance.epoch));
        if epoch.is_none_or(|epoch| epoch > 0 && epoch == self.cluster.newest_epoch) {
            self.checker.audit(&server.settings.name, &server.disk, self.now);
        }
    }

    /// Starts a server or a cluster member, unless it runs already.
    pub(crate) fn start(&mut self, name: &ServerName) {
        if self.servers[name].machine.is_some() {
            let needs_new_disk_id = false;
            self.start_member(name, Candidacy::Normal, needs_new_disk_id)
        } else {
            self.open_core(name)
        }
    }

    /// Opens a server's core on its disk, unless it is open. If the data needs the rules of the
    /// example ledger and the server has none, it gets them, as from an operator who read the
    /// error.
    pub(crate) fn open_core(&mut self, name: &ServerName) {
        let tuning = self.tuning;
        let seed = std::array::from_fn(|_| self.rng.u8(..));
        let now = self.clocks(name);
        let server = self.server(name);
        if server.core.is_none() {
            let disk = Arc::new(server.disk.clone());
            let key = server.key.clone();
            let settings = server.core_settings();
            let opened =
                Core::open(disk, key, settings, server.applies.clone(), Mode::Serve, seed, now);
            if matches!(opened, Err(StoreError::NeedsApply(_))) && server.applies.is_empty() {
                server.applies = with_stock();
                return self.open_core(name);
            }
            let epoch = server
                .machine
                .as_ref()
                .and_then(|machine| machine.instance.as_ref())
                .map_or(0, |instance| instance.epoch);
            let core = server.core.insert(expect_sound(name, opened));
            core.set_epoch(epoch);
            core.set_tuning(tuning);
            self.wake_storage(name);
            self.measure(name);
            self.adopt_revocations(name);
        }
    }

    /// Changes a server's settings to match the revocations that it has got back from its peers, as
    /// `tidepost serve` changes its configuration file.
    fn adopt_revocations(&mut self, name: &ServerName) {
        let server = self.server(name);
        let Some(core) = &server.core else { return };
        let revoked = expect_sound(name, core.revoked());
        for (grantee, left) in &revoked {
            match (grantee, left) {
                (Grantee::Peer(peer), Some(_)) => {
                    let in_force = &core.settings().peers[peer];
                    if let Some(given) = server.settings.peers.get_mut(peer) {
                        given.key = in_force.key;
                        given.grants = in_force.grants.clone();
                    }
                }
                (Grantee::Peer(peer), None) => drop(server.settings.peers.remove(peer)),
                (Grantee::Token(_), _) => unreachable!("no simulated server has tokens"),
            }
        }
        if revoked.is_empty() {
            return;
        }
        self.reload(name);
        if self.regrants_relays {
            self.let_relays_read_all(name);
        }
    }

    /// Grants each relay of a server every stream to read.
    pub(crate) fn let_relays_read_all(&mut self, name: &ServerName) {
        for peer in self.server(name).settings.peers.values_mut().filter(|peer| peer.relay) {
            peer.grants.read = vec![Pattern::all()];
        }
        self.reload(name);
    }

    /// Gives a running server its settings again.
    pub(crate) fn reload(&mut self, name: &ServerName) {
        self.note_retention(name);
        let settings = Box::new(self.server(name).core_settings());
        self.input(name, Input::Configure(settings));
    }

    /// Tells the checker how long the server must now keep the writes that it accepted, once they
    /// have their outcomes. On a disk that a test has limited, they may go at once.
    pub(crate) fn note_retention(&mut self, name: &ServerName) {
        let server = &self.servers[name];
        let keeps_for =
            if server.is_limited() { Duration::ZERO } else { server.settings.keep_sent };
        self.checker.set_retention(&server.settings.name, self.now, keeps_for);
        self.checker.note_rules(&server.settings.name, &server.settings.retention);
    }

    /// Tells the core how large its disk is, and how much of it is free.
    pub(crate) fn measure(&mut self, name: &ServerName) {
        self.note_retention(name);
        self.input(name, Input::Disk(self.servers[name].disk.space()));
    }

    /// Ends a machine's process, part of the way through any commit that it is writing.
    pub(crate) fn crash(&mut self, name: &ServerName, crash: Crash) {
        self.end_server(name, crash);
        if crash == Crash::Power {
            let now = self.now;
            self.server(name).clocks.reboot(now);
        }
        if self.servers[name].machine.is_some() {
            let writes = self.rng.u32(0..5);
            let seed = self.rng.u64(..);
            self.server(name).disk.seed(seed);
            self.end_member(name, Some(writes));
            self.restart_storage(name, crash, None, None);
            self.server(name).frozen_until = Duration::ZERO;
            for end in self.network.open_ends(name) {
                self.abandon(end, crash);
            }
        }
    }

    /// Ends a server's core and its connections to peers. A cluster member on the same machine runs
    /// on.
    pub(crate) fn end_server(&mut self, name: &ServerName, crash: Crash) {
        let writes = self.rng.u32(0..5);
        let seed = self.rng.u64(..);
        let server = self.server(name);
        server.disk.seed(seed);
        let has_failed = matches!(server.writing, Writing::Failed(_));
        let is_single = server.machine.is_none();
        let before =
            (is_single && disks::is_compared(server.instance)).then(|| server.disk.contents());
        let unfinished = match std::mem::replace(&mut server.writing, Writing::Idle) {
            Writing::Proposed(commit) | Writing::Failed(commit) => Some((commit, None)),
            Writing::Due(commit, log_id) => Some((commit, log_id)),
            Writing::Idle | Writing::Done => None,
        };
        if let Some((commit, log_id)) = unfinished.as_ref().filter(|_| !has_failed) {
            server.disk.files().fail_after_writes(Some(writes));
            // The write may fail at any point, which is what the crash is meant to cause.
            let _ = server.write(commit, *log_id);
            server.disk.files().fail_after_writes(None);
        }
        if is_single {
            let unfinished = unfinished.as_ref().map(|(commit, _)| commit.transaction());
            self.restart_storage(name, crash, before, unfinished);
        }
        let server = self.server(name);
        server.core = None;
        server.instance += 1;
        self.audit(name);
        for end in self.network.open_ends(name) {
            if !self.cluster.connections.contains(&end) {
                self.abandon(end, crash);
            }
        }
    }

    /// Ends one end of a connection whose process has died.
    fn abandon(&mut self, end: ConnectionId, crash: Crash) {
        match crash {
            Crash::Power => self.network.end(end).open = false,
            Crash::Process => self.close(end),
        }
    }

    /// Breaks a connection. Both ends hear of it, and what is on its way is lost.
    pub(crate) fn reset(&mut self, end: ConnectionId) {
        for end in [end, other(end)] {
            let server = self.network.end(end).server.clone();
            let at = self.now + Duration::from_millis(self.rng.u64(0..20));
            self.schedule(at, &server, Task::Closed(end));
        }
    }

    /// Closes one end. The other end learns of it after all that was sent before.
    pub(crate) fn close(&mut self, end: ConnectionId) {
        self.network.end(end).open = false;
        self.unread.remove(&end);
        if let Some(at) = self.network.arrival(end, 0, self.now, &mut self.rng) {
            let peer = self.network.end(end).peer.clone();
            self.schedule(at, &peer, Task::Closed(other(end)));
        }
    }

    /// Gives a running server an input, without a turn to act on it.
    pub(crate) fn give(&mut self, name: &ServerName, input: Input) {
        let now = self.clocks(name);
        if let Some(core) = &mut self.server(name).core {
            expect_sound(name, core.handle(now, input));
        }
    }

    /// Gives a running server an input, and a turn to act on it.
    pub(crate) fn input(&mut self, name: &ServerName, input: Input) {
        self.give(name, input);
        self.turn(name);
    }

    /// Lets a running core work, starts its next commit if none is being written, and performs its
    /// actions.
    pub(crate) fn turn(&mut self, name: &ServerName) {
        let now = self.clocks(name);
        let sync_share = self.rng.f64();
        let server = self.server(name);
        let Some(core) = &mut server.core else { return };
        expect_sound(name, core.work(now));
        if let Writing::Idle = server.writing
            && let Some(commit) = expect_sound(name, core.take_commit())
        {
            let writing =
                Duration::from_secs_f64(commit.bytes() as f64 / server.disk_bytes_per_s as f64);
            let at = now.elapsed + server.sync_time.mul_f64(sync_share) + writing;
            if server.machine.is_some() {
                let propose = member::Input::Propose(commit.transaction().to_entry());
                server.writing = Writing::Proposed(commit);
                self.member_input(name, Some(propose));
            } else {
                server.writing = Writing::Due(commit, None);
                self.schedule(at, name, Task::Write);
            }
        }
        while let Some(action) = self.server(name).core.as_mut().and_then(Core::next_action) {
            self.perform(name, action);
        }
        if self.servers[name].core.as_ref().is_some_and(Core::has_stopped) {
            self.end_server(name, Crash::Process);
            if self.servers[name].machine.is_some() {
                self.member_input(name, Some(member::Input::ServerEnded));
            }
        }
    }

    /// Does what the real runtime would do for one action of the core.
    fn perform(&mut self, name: &ServerName, action: Action) {
        (self.now, name).hash(&mut self.fingerprint);
        let speaks_as = &self.servers[name].settings.name.clone();
        match action {
            Action::Dial(peer, settings) => {
                let at = self.now + self.network.path(name, &peer).delay * 4;
                self.schedule(
                    at,
                    name,
                    Task::Dial {
                        peer,
                        key: Box::new(settings.key),
                        timeout: settings.link.handshake_time(),
                    },
                );
            }
            Action::Send(end, frame) => self.check_and_send(name, end, frame),
            Action::Close(end) => self.close(end),
            Action::Configured(..) => {}
            Action::Changed(changes) => {
                let server = &self.servers[name];
                for head in
                    changes.iter().filter_map(|change| server.core.as_ref()?.head_after(change))
                {
                    self.checker.told_readers(speaks_as, &server.disk, &head);
                }
            }
            Action::Reply(ticket, reply) => {
                // Only the numbers count, so that renaming a type or a field leaves the fingerprint
                // as it was.
                for digit in format!("{reply:?}").matches(char::is_numeric) {
                    digit.hash(&mut self.fingerprint);
                }
                self.checker.replied(speaks_as, &self.servers[name].disk, ticket, &reply);
                self.replies.insert(ticket, reply);
            }
            Action::Report(event) => {
                let sprung = self
                    .trap
                    .take_if(|trap| trap.reporter == *name && event == Event::Step(trap.step));
                trace!("event {name} {:?} {event:?}", self.now);
                let has_revoked = matches!(event, Event::Revoked { .. });
                self.events.push((self.now, name.clone(), event));
                if has_revoked {
                    self.adopt_revocations(name);
                }
                if let Some(Trap { victim, .. }) = sprung {
                    self.crash(&victim, Crash::Power);
                }
            }
        }
    }

    /// Shows a frame of the core to the checker, and sends it. If a test has set a meddler, which
    /// alters the server's frames, the checker still sees the frame as the core made it.
    fn check_and_send(&mut self, name: &ServerName, end: ConnectionId, frame: Frame) {
        let speaks_as = &self.servers[name].settings.name;
        assert!(
            self.network.end(end).may_carry(&frame),
            "{name} sent {frame:?}, which its peer cannot read"
        );
        if let Some(message) = self.checker.sent(speaks_as, &self.servers[name].disk, end, &frame) {
            self.traffic.message(name, &self.network.end(end).peer, &message);
        }
        self.traffic.frame(&frame);
        let server = self.server(name);
        if let Frame::Data { bytes, .. } = &frame {
            server.data_bytes_sent += bytes.len() as u64;
        }
        match &mut server.meddler {
            Some(meddle) => {
                for frame in meddle(frame) {
                    self.send_frame(end, &frame);
                }
            }
            None => self.send_frame(end, &frame),
        }
    }

    /// Encodes and sends a frame, and sometimes a repeat of a recent one.
    pub(crate) fn send_frame(&mut self, from: ConnectionId, frame: &Frame) {
        let mut bytes = Vec::new();
        frame.write_to(&mut bytes);
        (bytes.len(), &bytes[..bytes.len().min(512)]).hash(&mut self.fingerprint);
        let repeat = self.network.repeat(from, &bytes, &mut self.rng);
        self.send(from, &bytes);
        if let Some(repeat) = repeat {
            self.send(from, &repeat);
        }
    }

    /// Schedules the arrival of these bytes, packet by packet.
    pub(crate) fn send(&mut self, from: ConnectionId, bytes: &[u8]) {
        let peer = self.network.end(from).peer.clone();
        for packet in bytes.chunks(PACKET_BYTES) {
            if let Some(at) = self.network.arrival(from, packet.len(), self.now, &mut self.rng) {
                self.schedule(at, &peer, Task::Packet(other(from), packet.to_vec()));
            }
        }
    }

    /// Runs the next task or timer that is due by `limit`. If there is none, moves the time to
    /// `limit` and returns false.
    pub(crate) fn step(&mut self, limit: Duration) -> bool {
        let timers = self.servers.iter().filter_map(|(name, server)| Some((server.due()?, name)));
        let timer = timers.min().map(|(at, name)| (at, name.clone()));
        let horizon = timer.as_ref().map_or(limit, |(at, _)| limit.min(self.now.max(*at)));
        if let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= horizon) {
            let ((at, _), scheduled) = next.remove_entry();
            self.now = self.now.max(at);
            match self.servers.get(&scheduled.server).map(|server| server.frozen_until) {
                // A call that has left for the role log arrives even while its caller is frozen.
                Some(thaw) if thaw > self.now && !matches!(scheduled.task, Task::AtWitness(..)) => {
                    self.scheduled += 1;
                    self.agenda.insert((thaw, self.scheduled), scheduled);
                }
                Some(_) => self.run_task(&scheduled.server, scheduled.instance, scheduled.task),
                None => {}
            }
        } else if let Some((at, name)) = timer.filter(|(at, _)| *at <= limit) {
            assert!(
                self.now < limit + Duration::from_secs(1),
                "{name} spins: its timer stays due for a million turns"
            );
            // A turn takes time, so that a core that is always due still lets the time pass.
            self.now = at.max(self.now + Duration::from_micros(1));
            if self.servers[&name].machine.is_some() {
                // The timer may be the member's, so the member gets a turn too, with no input.
                self.member_input(&name, None);
            }
            self.turn(&name);
        } else {
            self.now = self.now.max(limit);
            return false;
        }
        true
    }

    fn run_task(&mut self, name: &ServerName, instance: u64, task: Task) {
        match task {
            Task::Packet(end, bytes) if self.network.end(end).open => {
                let unread = self.unread.entry(end).or_default();
                unread.extend_from_slice(&bytes);
                if self.cluster.connections.contains(&end) {
                    return self.member_received(name, end);
                }
                let frames = std::iter::from_fn(|| {
                    Frame::read_from(unread).expect("a frame that was sent is valid")
                })
                .collect();
                self.input(name, Input::Received(end, frames));
            }
            // A machine that is up answers bytes for a connection that it does not know with a
            // reset.
            Task::Packet(end, _) if self.servers[name].is_up() => self.close(end),
            Task::Packet(..) => {}
            Task::Closed(end) if self.network.end(end).open => {
                self.network.end(end).open = false;
                let connection = end;
                let cause = "the connection was closed".into();
                if self.cluster.connections.contains(&end) {
                    self.member_input(
                        name,
                        Some(member::Input::Disconnected { connection, cause }),
                    );
                } else {
                    self.input(name, Input::Disconnected { connection, cause });
                }
            }
            Task::Closed(_) => {}
            Task::Member(instance, task) => self.run_member_task(name, instance, task),
            Task::AtWitness(instance, call) => self.reach_witness(name, instance, call),
            Task::Maintain(at) => self.maintain(name, at),
            // The tasks below were meant for one instance of the core.
            _ if self.servers[name].instance != instance => {}
            Task::Write => self.write(name),
            Task::Written(commit) => {
                self.server(name).writing = Writing::Idle;
                self.give(name, Input::Synced(commit));
                self.measure(name);
            }
            Task::Dial { peer, key, timeout } => self.dial(name, peer, *key, timeout),
            Task::DialFailed(peer, cause) => {
                self.input(name, Input::DialFailed { peer, cause: cause.into() })
            }
        }
    }

    /// Writes a server's pending commit. A full disk or a planned power cut crashes the server
    /// instead.
    fn write(&mut self, name: &ServerName) {
        let server = self.server(name);
        if let Writing::Due(commit, log_id) = std::mem::replace(&mut server.writing, Writing::Done)
        {
            let written = server.write(&commit, log_id);
            let is_power_cut = server.disk.files().writes_left() == Some(0);
            let is_full = server.is_limited() && matches!(written, Err(StoreError::Io { .. }));
            // As the real runtime does after a failed write, the server drops all that it had in
            // memory.
            if is_power_cut || is_full {
                server.disk.files().fail_after_writes(None);
                if written.is_err() {
                    server.writing = Writing::Failed(commit);
                }
                return self.crash(name, if is_power_cut { Crash::Power } else { Crash::Process });
            }
            self.wake_storage(name);
            let durable = expect_sound(name, written);
            self.audit(name);
            let at = self.now + Duration::from_micros(self.rng.u64(0..200));
            self.schedule(at, name, Task::Written(durable));
            if let Some(log_id) = log_id {
                self.member_input(name, Some(member::Input::Stored(log_id.number)));
            }
        }
    }
}

/// Unwraps a store's result. No random fault damages what was synced, so a store that fails has
/// found a bug.
pub(crate) fn expect_sound<T>(name: &ServerName, result: tidepost_queues::Result<T>) -> T {
    result
        .unwrap_or_else(|error| panic!("promise 4 is broken: the store of {name} failed: {error}"))
}
