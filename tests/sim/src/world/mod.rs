//! The simulator's driver: it runs real cores in virtual time, one happening after another.

mod cluster;
mod cluster_checks;
mod dialling;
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
use tidepost_replicator::protocol::{Action, ConnectionId, Core, Input, Now, Reply, Ticket};
use tidepost_replicator::{Event, Mode, Step};
use tidepost_wire::{Frame, PublicKey, ServerName};

use self::cluster::Cluster;
use self::machine::Errand;
pub(crate) use self::machine::Machine;
pub(crate) use self::server::{Server, Writing};
use self::witness::LogCall;
pub use self::witness::WITNESS;
use crate::base::ledger::with_stock;
use crate::base::network::{Network, other};
use crate::base::traffic::Traffic;
use crate::checker::Checker;

/// Frames cross the network in packets of this size, so that a large one is seen to be arriving.
const PACKET_BYTES: usize = 16 * 1024;

pub(crate) enum Happening {
    Write,
    Written(Durable<CommitNumber>),
    Dial(ServerName, Box<PublicKey>, Duration),
    DialFailed(ServerName, &'static str),
    Packet(ConnectionId, Vec<u8>),
    Closed(ConnectionId),
    /// For the member in this life.
    Member(u64, Errand),
    AtWitness(Option<u64>, LogCall),
}

pub(crate) struct World {
    pub(crate) rng: fastrand::Rng,
    pub(crate) now: Duration,
    pub(crate) servers: BTreeMap<ServerName, Server>,
    pub(crate) network: Network,
    pub(crate) checker: Checker,
    pub(crate) traffic: Traffic,
    pub(crate) replies: BTreeMap<Ticket, Reply>,
    pub(crate) events: Vec<(Duration, ServerName, Event)>,
    /// Takes in every frame, reply and event, with its time.
    pub(crate) fingerprint: DefaultHasher,
    /// When this server reports this step, that one loses its power, before anything else happens.
    pub(crate) trap: Option<(ServerName, Step, ServerName)>,
    agenda: BTreeMap<(Duration, u64), (ServerName, u64, Happening)>,
    scheduled: u64,
    pub(crate) cluster: Cluster,
    pub(crate) unread: BTreeMap<ConnectionId, BytesMut>,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            servers: BTreeMap::new(),
            network: Network::default(),
            checker: Checker::default(),
            traffic: Traffic::default(),
            replies: BTreeMap::new(),
            events: Vec::new(),
            fingerprint: DefaultHasher::new(),
            trap: None,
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

    pub(crate) fn schedule(&mut self, at: Duration, name: &ServerName, happening: Happening) {
        self.scheduled += 1;
        let run = self.servers.get(name).map_or(0, |server| server.run);
        self.agenda.insert((at, self.scheduled), (name.clone(), run, happening));
    }

    pub(crate) fn remove(&mut self, name: &ServerName) {
        self.servers.remove(name);
    }

    pub(crate) fn is_frozen(&self, name: &ServerName) -> bool {
        self.now < self.servers[name].frozen_until
    }

    /// Shows the checker the server's disk. Of a cluster's disks, only the newest coordinator's counts.
    pub(crate) fn audit(&mut self, name: &ServerName) {
        let server = &self.servers[name];
        let epoch = server.machine.as_ref().map(|machine| machine.life.as_ref().map_or(0, |life| life.epoch));
        if epoch.is_none_or(|epoch| epoch > 0 && epoch == self.cluster.newest_epoch) {
            self.checker.audit(&server.settings.name, &server.disk, self.now);
        }
    }

    pub(crate) fn start(&mut self, name: &ServerName) {
        if self.servers[name].machine.is_some() {
            self.begin_life(name, Candidacy::Normal, false)
        } else {
            self.open_core(name)
        }
    }

    pub(crate) fn open_core(&mut self, name: &ServerName) {
        let (seed, now) = (std::array::from_fn(|_| self.rng.u8(..)), self.clocks(name));
        let server = self.server(name);
        if server.core.is_none() {
            let (disk, key, settings) = (Arc::new(server.disk.clone()), server.key.clone(), server.core_settings());
            let opened = Core::open(disk, key, settings, server.applies.clone(), Mode::Serve, seed, now);
            if matches!(opened, Err(StoreError::NeedsApply(_))) && server.applies.is_empty() {
                server.applies = with_stock();
                return self.open_core(name);
            }
            let epoch = server.machine.as_ref().and_then(|machine| machine.life.as_ref()).map_or(0, |life| life.epoch);
            server.core.insert(sound(name, opened)).set_epoch(epoch);
            self.measure(name);
        }
    }

    /// Tells the checker how long the server must now keep its settled deltas. On a disk that a test has limited, they may go at once.
    pub(crate) fn note_retention(&mut self, name: &ServerName) {
        let server = &self.servers[name];

        let keeps_for = if server.disk.is_limited() { Duration::ZERO } else { server.settings.keep_sent };
        self.checker.set_retention(&server.settings.name, self.now, keeps_for);
    }

    pub(crate) fn measure(&mut self, name: &ServerName) {
        self.note_retention(name);
        self.input(name, Input::DiskFree(self.servers[name].disk.free_bytes()));
    }

    /// Ends a server's process, part of the way through any commit that it is writing. With the
    /// power goes what was not synced, and nobody tells its peers.
    pub(crate) fn crash(&mut self, name: &ServerName, power_goes: bool) {
        self.end_server(name, power_goes);
        if power_goes {
            let now = self.now;
            self.server(name).clocks.reboot(now);
        }
        if self.servers[name].machine.is_some() {
            let (fuse, mut rng) = (self.rng.u32(0..5), self.rng.fork());
            self.end_life(name, Some(fuse));
            if power_goes {
                self.server(name).disk.cut_power(&mut rng);
                self.machine(name).files.cut_power(&mut rng);
            }
            self.server(name).frozen_until = Duration::ZERO;
            self.network.open_ends(name).into_iter().for_each(|end| self.abandon(end, power_goes));
        }
    }

    /// The same for all but a member.
    pub(crate) fn end_server(&mut self, name: &ServerName, power_goes: bool) {
        let (fuse, mut rng) = (self.rng.u32(0..5), self.rng.fork());
        let server = self.server(name);
        let unfinished = match std::mem::replace(&mut server.writing, Writing::Idle) {
            Writing::Proposed(commit) => Some((commit, None)),
            Writing::Due(commit, stamp) => Some((commit, stamp)),
            Writing::Idle | Writing::Done => None,
        };
        if let Some((commit, stamp)) = unfinished {
            server.disk.set_fuse(Some(fuse));
            drop(server.write(&commit, stamp));
            server.disk.set_fuse(None);
        }
        if power_goes {
            server.disk.cut_power(&mut rng);
        }
        (server.core, server.run) = (None, server.run + 1);
        self.audit(name);
        for end in self.network.open_ends(name) {
            if !self.cluster.connections.contains(&end) {
                self.abandon(end, power_goes);
            }
        }
    }

    fn abandon(&mut self, end: ConnectionId, is_silent: bool) {
        if is_silent { self.network.end(end).open = false } else { self.close(end) }
    }

    /// Breaks a connection. Both ends hear of it, and what is on its way is lost.
    pub(crate) fn reset(&mut self, end: ConnectionId) {
        for end in [end, other(end)] {
            let (server, at) =
                (self.network.end(end).server.clone(), self.now + Duration::from_millis(self.rng.u64(0..20)));
            self.schedule(at, &server, Happening::Closed(end));
        }
    }

    pub(crate) fn close(&mut self, end: ConnectionId) {
        self.network.end(end).open = false;
        self.unread.remove(&end);
        if let Some(at) = self.network.arrival(end, 0, self.now, &mut self.rng) {
            let peer = self.network.end(end).peer.clone();
            self.schedule(at, &peer, Happening::Closed(other(end)));
        }
    }

    /// Gives a running server an input, without a turn to act on it.
    pub(crate) fn give(&mut self, name: &ServerName, input: Input) {
        let now = self.clocks(name);
        if let Some(core) = &mut self.server(name).core {
            sound(name, core.handle(now, input));
        }
    }

    pub(crate) fn input(&mut self, name: &ServerName, input: Input) {
        self.give(name, input);
        self.turn(name);
    }

    pub(crate) fn turn(&mut self, name: &ServerName) {
        let (now, share) = (self.clocks(name), self.rng.f64());
        let server = self.server(name);
        let Some(core) = &mut server.core else { return };
        sound(name, core.work(now));
        if let Writing::Idle = server.writing
            && let Some(commit) = sound(name, core.take_commit())
        {
            let writing = Duration::from_secs_f64(commit.bytes() as f64 / server.disk_bytes_per_s as f64);
            let at = now.elapsed + server.sync_time.mul_f64(share) + writing;
            if server.machine.is_some() {
                let propose = member::Input::Propose(commit.to_entry());
                server.writing = Writing::Proposed(commit);
                self.tell(name, Some(propose));
            } else {
                server.writing = Writing::Due(commit, None);
                self.schedule(at, name, Happening::Write);
            }
        }
        while let Some(action) = self.server(name).core.as_mut().and_then(Core::next_action) {
            self.perform(name, action);
        }
        if self.servers[name].core.as_ref().is_some_and(Core::has_stopped) {
            self.end_server(name, false);
            if self.servers[name].machine.is_some() {
                self.tell(name, Some(member::Input::ServerEnded));
            }
        }
    }

    fn perform(&mut self, name: &ServerName, action: Action) {
        (self.now, name).hash(&mut self.fingerprint);
        let speaks_as = &self.servers[name].settings.name.clone();
        match action {
            Action::Dial(peer, settings) => {
                let at = self.now + self.network.path(name, &peer).delay * 4;
                self.schedule(at, name, Happening::Dial(peer, Box::new(settings.key), settings.link.handshake_time()));
            }
            Action::Send(end, frame) => {
                assert!(self.network.end(end).may_carry(&frame), "{name} sent {frame:?}, which its peer cannot read");
                if let Some(message) = self.checker.sent(speaks_as, &self.servers[name].disk, end, &frame) {
                    self.traffic.message(name, &self.network.end(end).peer, &message);
                }
                self.traffic.frame(&frame);
                let server = self.server(name);
                if let Frame::Data { bytes, .. } = &frame {
                    server.data_bytes_sent += bytes.len() as u64;
                }
                match &mut server.meddler {
                    Some(meddle) => meddle(frame).iter().for_each(|frame| self.send_frame(end, frame)),
                    None => self.send_frame(end, &frame),
                }
            }
            Action::Close(end) => self.close(end),
            Action::Configured(..) => {}
            Action::Changed(changes) => {
                let server = &self.servers[name];
                for head in changes.iter().filter_map(|change| server.core.as_ref()?.head_after(change)) {
                    self.checker.told_readers(speaks_as, &server.disk, &head);
                }
            }
            Action::Reply(ticket, reply) => {
                // Only the numbers count, so that renaming a type or a field leaves the fingerprint as it was.
                format!("{reply:?}").matches(char::is_numeric).for_each(|digit| digit.hash(&mut self.fingerprint));
                self.checker.replied(speaks_as, &self.servers[name].disk, ticket, &reply);
                self.replies.insert(ticket, reply);
            }
            Action::Report(event) => {
                let sprung = self.trap.take_if(|(at, step, _)| at == name && event == Event::Step(*step));
                self.events.push((self.now, name.clone(), event));
                if let Some((.., victim)) = sprung {
                    self.crash(&victim, true);
                }
            }
        }
    }

    pub(crate) fn send_frame(&mut self, from: ConnectionId, frame: &Frame) {
        let mut bytes = Vec::new();
        frame.write_to(&mut bytes);
        (bytes.len(), &bytes[..bytes.len().min(512)]).hash(&mut self.fingerprint);
        let repeat = self.network.repeat(from, &bytes, &mut self.rng);
        [bytes].into_iter().chain(repeat).for_each(|bytes| self.send(from, &bytes));
    }

    pub(crate) fn send(&mut self, from: ConnectionId, bytes: &[u8]) {
        let peer = self.network.end(from).peer.clone();
        for packet in bytes.chunks(PACKET_BYTES) {
            if let Some(at) = self.network.arrival(from, packet.len(), self.now, &mut self.rng) {
                self.schedule(at, &peer, Happening::Packet(other(from), packet.to_vec()));
            }
        }
    }

    /// Does the next thing that is due by `limit`, or else moves the time there and gives false.
    pub(crate) fn step(&mut self, limit: Duration) -> bool {
        let timers = self.servers.iter().filter_map(|(name, server)| Some((server.due()?, name)));
        let timer = timers.min().map(|(at, name)| (at, name.clone()));
        let horizon = timer.as_ref().map_or(limit, |(at, _)| limit.min(self.now.max(*at)));
        if let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= horizon) {
            let ((at, _), (name, run, happening)) = next.remove_entry();
            self.now = self.now.max(at);
            match self.servers.get(&name).map(|server| server.frozen_until) {
                Some(thaw) if thaw > self.now && !matches!(happening, Happening::AtWitness(..)) => {
                    self.scheduled += 1;
                    self.agenda.insert((thaw, self.scheduled), (name, run, happening));
                }
                Some(_) => self.happen(&name, run, happening),
                None => {}
            }
        } else if let Some((at, name)) = timer.filter(|(at, _)| *at <= limit) {
            assert!(self.now < limit + Duration::from_secs(1), "{name} spins: its timer stays due for a million turns");
            // A turn takes time, so that a core that is always due still lets the time pass.
            self.now = at.max(self.now + Duration::from_micros(1));
            if self.servers[&name].machine.is_some() {
                self.tell(&name, None);
            }
            self.turn(&name);
        } else {
            self.now = self.now.max(limit);
            return false;
        }
        true
    }

    fn happen(&mut self, name: &ServerName, run: u64, happening: Happening) {
        match happening {
            Happening::Packet(end, bytes) if self.network.end(end).open => {
                let unread = self.unread.entry(end).or_default();
                unread.extend_from_slice(&bytes);
                if self.cluster.connections.contains(&end) {
                    return self.member_received(name, end);
                }
                let frames =
                    std::iter::from_fn(|| Frame::read_from(unread).expect("a frame that was sent is valid")).collect();
                self.input(name, Input::Received(end, frames));
            }
            // A machine that is up answers bytes for a connection that it does not know with a reset.
            Happening::Packet(end, _) if self.servers[name].is_up() => self.close(end),
            Happening::Packet(..) => {}
            Happening::Closed(end) if self.network.end(end).open => {
                self.network.end(end).open = false;
                let (connection, cause) = (end, "the connection was closed".into());
                match self.cluster.connections.contains(&end) {
                    true => self.tell(name, Some(member::Input::Disconnected { connection, cause })),
                    false => self.input(name, Input::Disconnected { connection, cause }),
                }
            }
            Happening::Closed(_) => {}
            Happening::Member(life, errand) => self.run_errand(name, life, errand),
            Happening::AtWitness(life, call) => self.reach_witness(name, life, call),
            _ if self.servers[name].run != run => {}
            Happening::Write => self.write(name),
            Happening::Written(commit) => {
                self.server(name).writing = Writing::Idle;
                self.give(name, Input::Synced(commit));
                self.measure(name);
            }
            Happening::Dial(peer, key, patience) => self.dial(name, peer, *key, patience),
            Happening::DialFailed(peer, cause) => self.input(name, Input::DialFailed { peer, cause: cause.into() }),
        }
    }

    fn write(&mut self, name: &ServerName) {
        let server = self.server(name);
        if let Writing::Due(commit, stamp) = std::mem::replace(&mut server.writing, Writing::Done) {
            // The write fails part of the way. As the node then does, the server forgets all that it held.
            if commit.bytes() > server.disk.free_bytes() {
                server.writing = Writing::Due(commit, stamp);
                return self.crash(name, false);
            }
            let written = server.write(&commit, stamp);
            if server.disk.has_blown() {
                server.disk.set_fuse(None);
                return self.crash(name, true);
            }
            let durable = sound(name, written);
            self.audit(name);
            let at = self.now + Duration::from_micros(self.rng.u64(0..200));
            self.schedule(at, name, Happening::Written(durable));
            stamp.inspect(|stamp| self.tell(name, Some(member::Input::Stored(stamp.number))));
        }
    }
}

/// No fault of the simulator damages what was synced, so a store that fails has found a bug.
pub(crate) fn sound<T>(name: &ServerName, result: tidepost_queues::Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("promise 4 is broken: the store of {name} failed: {error}"))
}
