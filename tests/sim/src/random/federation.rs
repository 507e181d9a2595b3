//! The random scenario for two to four simulated servers that all have links to each other.
//! `mesh.rs` runs the same moves on a sparse network, called a mesh.
//!
//! Each move is a write, a fault or an operator's action, followed by a random pause. A rehearsal
//! also has the moves of `rehearsal.rs`, in which one server, the victim, loses its data. At the
//! end all faults stop, every queue must drain, and no stream may have two histories. A failure
//! panics with the number of a promise from "Guarantees" in `docs/concepts.md`. The order of the
//! random draws defines what a seed does.

use std::time::Duration;

use tidepost_queues::{StateId, StreamRow};
use tidepost_replicator::protocol::{Input, Ticket};
use tidepost_replicator::{
    Amendment, Applies, DeadCause, Event, QueuedDelta, RetentionRule, Step, Submission,
};
use tidepost_wire::Capabilities;

use super::mesh::Layout;
use super::rehearsal::Victim;
use super::workload::{STREAMS, Workload};
use crate::base::clocks::YEAR;
use crate::base::ledger::with_stock;
use crate::base::network::PathState;
use crate::base::sabotage::Sabotage;
use crate::base::submissions::{name, patterns};
use crate::checker::promise;
use crate::control::Sim;

const SERVERS: [&str; 4] = ["north", "south", "east", "west"];
/// The choices for a grant or for `follow`. "Everything" is listed twice, to make it likelier.
const PATTERN_LISTS: [&[&str]; 5] = [&["*"], &["*"], &["logs/*"], &["a", "*2"], &[]];
/// The steps of the protocol after which a power cut can be set to fall.
const STEPS: [Step; 8] = [
    Step::Queued,
    Step::Admitted,
    Step::Applied,
    Step::Sent,
    Step::Held,
    Step::Tentative,
    Step::HostCommitted,
    Step::FollowerCommitted,
];
/// The number of moves in a scenario.
pub(super) const MOVES: usize = 150;

/// A scenario in progress.
pub(super) struct Scenario {
    pub(super) sim: Sim,
    /// The source of the moves. The simulation and the workload have generators of their own.
    pub(super) rng: fastrand::Rng,
    pub(super) servers: &'static [&'static str],
    pub(super) workload: Workload,
    /// Whether records may be trimmed, or left out by a follower that starts late.
    pub(super) trims: bool,
    /// The server that loses its data, in a rehearsal.
    pub(super) victim: Option<Victim>,
    /// The shape of the mesh, or `None` if every server has a link to every other.
    pub(super) layout: Option<Layout>,
}

/// Runs one seed to its end, and gives the simulation as it was left.
pub fn random_run(seed: u64, sabotage: Option<Sabotage>) -> Sim {
    let is_rehearsal = false;
    run_scenario(seed, sabotage, is_rehearsal)
}

/// Like [`random_run`], but one server is backed up, and now and then loses its data.
pub fn random_rehearsal(seed: u64) -> Sim {
    let is_rehearsal = true;
    run_scenario(seed, None, is_rehearsal)
}

fn run_scenario(seed: u64, sabotage: Option<Sabotage>, is_rehearsal: bool) -> Sim {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let servers = &SERVERS[..rng.usize(2..=SERVERS.len())];
    let sim = Sim::seeded(seed, servers);
    let workload = Workload::new(rng.fork());
    let trims = rng.bool();
    let victim = is_rehearsal.then(|| Victim::new(servers[0], &mut rng, trims));

    let mut scenario = Scenario { sim, workload, rng, servers, trims, victim, layout: None };
    scenario.set_up(sabotage);
    scenario.make_moves();
    scenario.finish(sabotage.is_none())
}

impl Scenario {
    /// Makes the random moves, each followed by a pause and sometimes by the restart of a server.
    pub(super) fn make_moves(&mut self) {
        // Some scenarios are all faults, and some have long calm stretches in which the pipeline
        // fills.
        let fault_chance = self.pick(&[0.05, 0.2, 0.4]);
        for _ in 0..MOVES {
            if self.rng.f64() < fault_chance {
                if self.layout.is_some() && self.rng.u8(..3) == 0 {
                    self.mesh_fault()
                } else {
                    self.fault()
                }
            } else if self.rng.u8(..8) == 0 {
                self.operate()
            } else if self.rng.u8(..10) == 0 {
                self.retire_or_trim()
            } else if self.victim.is_some() && self.rng.u8(..6) == 0 {
                self.rehearse()
            } else if self.rng.u8(..150) == 0 {
                self.queue_for_held_link()
            } else {
                self.work()
            }
            let longest_us = self.pick(&[100, 3_000, 3_000, 30_000, 30_000, 300_000, 3_000_000]);
            self.sim.run_for(Duration::from_micros(self.rng.u64(..longest_us)));
            let server = self.pick(self.servers);
            if self.rng.u8(..3) == 0 {
                self.sim.start(server);
            }
            self.add_missing_peers();
        }
    }

    /// Ends all faults, and checks what must then hold. `is_honest` says that no server was
    /// sabotaged or hostile.
    pub(super) fn finish(mut self, is_honest: bool) -> Sim {
        let servers = self.servers;
        // A server that runs without the example ledger's rules must restart with them, so that its
        // balances can catch up.
        for server in
            servers.iter().filter(|server| !self.sim.has_applies(server)).collect::<Vec<_>>()
        {
            self.sim.kill(server);
            self.sim.set_applies(server, with_stock());
        }
        self.upgrade_to_erasing();
        self.end_rehearsal();
        self.sim.heal_and_settle();
        if self.layout.is_some() {
            // A host that has no link to some peer spares idle streams for a minute after its
            // start.
            self.run_expiries_for(Duration::from_secs(25));
            // If the stream's users are reached only by relay, two checks follow, and the gap
            // before each is an eighth of the time for which the stream has been overdue.
            if servers.iter().any(|server| self.expiring_stream(server).is_some()) {
                self.run_expiries_for(self.sim.now() / 4);
            }
        }
        // A server that has removed a peer no longer knows its signatures.
        let is_honest = is_honest && !self.victim.as_ref().is_some_and(Victim::has_removed_a_peer);
        for server in servers {
            self.check_end_state(server, is_honest);
        }
        self.sim
    }

    /// Makes every server offer erasing on its links. Without that, a server that has lost data may
    /// have to wait for an upgrade, and a follower cannot reach the end of a wholly trimmed stream.
    fn upgrade_to_erasing(&mut self) {
        for server in self.servers {
            let offer = self.sim.world.server(&name(server)).offer.unwrap_or_default();
            self.sim.offer(server, Some(offer | Capabilities::ERASE));
        }
        for (n, a) in self.servers.iter().enumerate() {
            for b in &self.servers[..n] {
                let lacks = |server: &str, peer: &str| {
                    self.sim.is_running(server)
                        && self
                            .sim
                            .peer_status(server, peer)
                            .lacks
                            .is_none_or(|lacks| lacks.contains(&Capabilities::ERASE.names()[0]))
                };
                if lacks(a, b) || lacks(b, a) {
                    self.sim.cut(a, b, PathState::Open);
                }
            }
        }
    }

    /// Lets `time` pass, and then lets the deletes of the streams that have expired replicate.
    fn run_expiries_for(&mut self, time: Duration) {
        self.sim.run_for(time);
        self.sim.run_until("the last expiries", Sim::queues_are_empty);
        self.sim.run_for(Duration::from_secs(1));
    }

    /// A stream that the server hosts and that has yet to expire, if there is one.
    fn expiring_stream(&self, server: &str) -> Option<StreamRow> {
        let rows = self.sim.core(server).rows();
        let hosted = rows.streams_of(&server.parse().unwrap(), None, usize::MAX).unwrap();
        hosted
            .into_iter()
            .find(|row| row.state.life.as_ref().is_some_and(|life| life.expiry.is_some()))
    }

    /// Requires that no stream at a server lacks records, has outlived its expiry or is marked as
    /// broken (forked), and that honest peers never gave the server cause to refuse them.
    fn check_end_state(&self, server: &str, is_honest: bool) {
        let rows = self.sim.core(server).rows();
        for row in rows.streams_after(None, usize::MAX).unwrap() {
            let stream = &row.stream;
            let since = row.state.mark.place.since;
            let is_whole = rows.missing(stream).unwrap().versions().next().is_none();
            promise!(
                4,
                is_whole || self.trims || self.sim.world.checker.came_back_erased(stream),
                "records of {stream} are missing at {server} unasked"
            );
            let lagging_state = rows.lagging_version(StateId { stream, since }).unwrap();
            promise!(
                7,
                lagging_state.is_none() || !is_whole,
                "the state of {stream} at {server} stays at {lagging_state:?}"
            );
        }
        let expiring = self.expiring_stream(server);
        promise!(7, expiring.is_none(), "{expiring:?} has not expired");
        let broken = self.sim.status(server).broken;
        promise!(3, broken.is_empty(), "{server} was sent two histories of {broken:?}");
        for (_, event) in self.sim.events(server) {
            let is_fault = matches!(
                event,
                Event::Refused { reason: "protocol" | "gap" | "bad_seal" | "unreadable", .. }
            );
            assert!(!is_fault || !is_honest, "honest servers gave {server} cause for {event:?}");
        }
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// Picks two servers that write to each other.
    pub(super) fn pair(&mut self) -> (&'static str, &'static str) {
        if let Some(layout) = &self.layout {
            return layout.friends[self.rng.usize(..layout.friends.len())];
        }
        let count = self.servers.len();
        let first = self.rng.usize(..self.servers.len());
        (self.servers[first], self.servers[(first + self.rng.usize(1..count)) % count])
    }

    /// Chooses each server's settings and disk speed, and each path.
    pub(super) fn set_up(&mut self, sabotage: Option<Sabotage>) {
        for (n, a) in self.servers.iter().enumerate() {
            let sync_ms = self.pick(&[1, 5, 50]);
            let keep_recent = self.pick(&[0, 5, 10_000]);
            self.sim.configure(a, |settings| {
                settings.min_free_disk = 0;
                settings.keep_recent = keep_recent;
            });
            if self.rng.u8(..4) == 0 {
                // No scenario lasts that long, so this rule must take nothing.
                let mut rule = RetentionRule::new("*".parse().unwrap());
                rule.max_age = Some(YEAR);
                self.sim.configure(a, |settings| settings.retention = vec![rule]);
            }
            self.sim.set_sync_time(a, Duration::from_millis(sync_ms));
            if let Some(sabotage) = sabotage {
                self.sim.sabotage(a, sabotage);
            }
            for b in &self.servers[..n] {
                self.set_up_link(a, b);
            }
        }
    }

    /// Chooses the path between two servers, and the flow control that `a` uses on it.
    fn set_up_link(&mut self, a: &str, b: &str) {
        let is_mesh = self.layout.is_some();
        let (delay_ms, repeats) = (self.pick(&[1, 10, 150]), self.pick(&[0.0, 0.05, 0.3]));
        let bytes_per_s = self.pick(&[200_000, 10_000_000, 1_000_000_000]);
        let path = self.sim.path(a, b);
        path.delay = Duration::from_millis(delay_ms);
        path.repeats = repeats;
        path.bytes_per_s = bytes_per_s;
        let messages = self.pick(&[1, 4, 1024]);
        let bytes = self.pick(&[20_000, 32 << 20]);
        let dials = self.rng.bool();
        let compress = self.rng.bool();
        let rate = self.pick(&[None, None, Some(100_000)]);
        self.sim.configure_peer(a, b, |peer| {
            peer.link.compress = compress;
            peer.link.rate = rate;
            peer.link.max_in_flight = messages;
            peer.link.max_in_flight_bytes = bytes;
            peer.addresses.retain(|_| dials || is_mesh);
        });
    }

    /// Submits a few writes at one server, and sometimes stops waiting for the first.
    pub(super) fn work(&mut self) {
        let (server, _) = self.pair();
        if self.sim.is_running(server) {
            let count = self.pick(&[1, 1, 1, 3, 8]);
            let submissions: Vec<_> = (0..count).map(|_| self.submission(server)).collect();
            let tickets = self.sim.submit_all(server, submissions);
            if self.rng.u8(..10) == 0 {
                self.sim.input(server, Input::Cancel(tickets[0]));
            }
        }
    }

    /// Holds a link closed and queues single writes behind it, so that the server that accepted
    /// them (the origin) merges small batches into larger ones.
    fn queue_for_held_link(&mut self) {
        let (origin, host) = self.pair();
        self.sim.hold(origin, host, true);
        for _ in 0..self.rng.usize(8..24) {
            if self.sim.is_running(origin) {
                let stream = format!("{}@{host}", self.pick(&STREAMS));
                let any = if self.rng.bool() {
                    Some(self.workload.submission(&stream, None))
                } else {
                    None
                };
                let any =
                    any.filter(|any| self.layout.is_none() || any.stream.host.as_str() == host);
                let submission =
                    any.unwrap_or_else(|| self.workload.long_append(&format!("a@{host}")));
                self.sim.submit_all(origin, [submission]);
                self.sim.run_for(Duration::from_millis(self.rng.u64(..100)));
            }
        }
        self.sim.hold(origin, host, self.rng.bool());
    }

    /// A random write to a stream whose host, the server that orders it, is this server or one that
    /// it can reach.
    fn submission(&mut self, server: &str) -> Submission {
        let is_reached = |host: &&str| {
            *host == server
                || self
                    .layout
                    .as_ref()
                    .is_none_or(|layout| layout.friends.contains(&(server, host)))
        };
        let hosts: Vec<_> = self.servers.iter().copied().filter(is_reached).collect();
        let stream = format!("{}@{}", self.pick(&STREAMS), self.pick(&hosts));
        let tail =
            self.sim.core(server).head(&stream.parse().unwrap(), false).unwrap().state.tail();
        if self.rng.u8(..4) == 0 {
            self.sim.world.give(&name(server), Input::Renew(stream.parse().unwrap()));
        }
        let submission = self.workload.submission(&stream, tail);
        // A retry of an earlier submission may be for a host that this server cannot reach.
        if hosts.contains(&submission.stream.host.as_str()) {
            submission
        } else {
            self.submission(server)
        }
    }

    /// Does what an operator might, and sometimes cuts the power before that is on disk.
    fn operate(&mut self) {
        let (a, b) = self.pair();
        if !self.sim.is_running(a) {
            return;
        }
        self.sim.check_depths(a);
        self.sim.check_ages(a);
        let chance = self.pick(&[0.3, 1.0]);
        let ids: Vec<_> = self
            .sim
            .queued(a)
            .iter()
            .map(|delta| delta.id)
            .filter(|_| self.rng.f64() < chance)
            .collect();
        match self.rng.u8(..10) {
            0..3 => {
                self.sim.begin_amending(a, Amendment::Drop, &ids);
            }
            3..6 => {
                // Force is safe unless some dead letter may have committed already, as any may
                // after a loss.
                let is_in_doubt = |delta: &QueuedDelta| {
                    delta.cause == Some(DeadCause::Abandoned { may_have_been_sent: true })
                };
                let force = self.rng.bool()
                    && self.victim.is_none()
                    && !self.sim.queued(a).iter().any(is_in_doubt);
                self.sim.begin_amending(a, Amendment::Requeue { force }, &ids);
            }
            6..9 => self.sim.hold(a, b, self.rng.u8(..3) == 0),
            _ => {
                let stream = format!("{}@{b}", self.pick(&STREAMS));
                self.sim.begin_forgetting(a, &stream);
            }
        }
        if self.rng.u8(..8) == 0 {
            self.sim.power_cut(a);
        }
    }

    /// Retires old history to archive files or trims (removes) old records, and sometimes cuts the
    /// power in the midst of that.
    fn retire_or_trim(&mut self) {
        let (a, b) = self.pair();
        if !self.sim.is_running(a) {
            return;
        }
        match self.rng.u8(..if self.trims { 10 } else { 3 }) {
            0..3 => {
                self.sim.begin_retiring(a);
            }
            3..8 => {
                let stream = format!("{}@{}", self.pick(&STREAMS), self.pick(&[a, a, b]));
                let through = self.rng.u64(..=self.sim.version(a, &stream));
                let force = self.rng.bool();
                self.sim.begin_trimming(a, &stream, through, force);
            }
            8 => {
                let mut rule = RetentionRule::new(self.pick(&["*", "logs/*"]).parse().unwrap());
                (rule.max_age, rule.max_bytes) = self.pick(&[
                    (None, None),
                    (Some(Duration::from_secs(2)), None),
                    (None, Some(300)),
                ]);
                rule.key_age = self.pick(&[None, Some(Duration::from_millis(500))]);
                self.sim.configure(a, |settings| settings.retention = vec![rule]);
            }
            _ => self.sim.configure_peer(a, b, |peer| peer.follow_from_now ^= true),
        }
        if self.rng.u8(..4) == 0 {
            self.sim.run_for(Duration::from_micros(self.rng.u64(..5_000)));
            self.sim.power_cut(a);
        }
    }

    /// Removes a peer for a moment, and sometimes gives up what was queued for it.
    pub(super) fn remove_and_add_again(&mut self, server: &str, peer: &str) {
        let mut removed = None;
        self.sim.configure(server, |settings| {
            removed = settings.peers.remove_entry(&peer.parse().unwrap())
        });
        if self.rng.bool() {
            self.sim.input(server, Input::Abandon(Ticket(0), peer.parse().unwrap()));
        }
        self.sim.run_for(Duration::from_millis(self.rng.u64(..500)));
        self.sim.configure(server, |settings| settings.peers.extend(removed));
    }

    /// Causes one random fault, or changes a setting.
    fn fault(&mut self) {
        let (a, b) = self.pair();
        match self.rng.u8(..24) {
            0 | 1 => self.sim.power_cut(a),
            2..=4 => {
                let step = self.pick(&STEPS);
                let victim = self.pick(&[a, a, b]);
                self.sim.power_cut_after(a, step, victim);
            }
            5 => {
                self.sim.kill(a);
                self.sim
                    .set_applies(a, if self.rng.bool() { Applies::new() } else { with_stock() });
            }
            6 => self.sim.input(a, Input::Stop),
            7 | 8 => self.sim.cut(a, b, PathState::Open),
            9 => self.sim.cut(a, b, PathState::Refusing),
            10 => self.sim.path(a, b).state = self.pick(&[PathState::Swallowing, PathState::Open]),
            11 => self.sim.input(a, Input::Pause(self.rng.u8(..3) == 0)),
            12 => {
                let read = patterns(self.pick(&PATTERN_LISTS));
                let write = patterns(self.pick(&PATTERN_LISTS));
                self.sim.configure_peer(a, b, |peer| {
                    peer.grants.read = read;
                    peer.grants.write = write;
                });
            }
            13 => {
                let follow = patterns(self.pick(&PATTERN_LISTS));
                self.sim.configure_peer(a, b, |peer| peer.follow = follow);
            }
            14 => {
                // These lie around the least reserve of 2 MiB. With nothing free, the storage's
                // own reserve is soon used up, and a write fails.
                let free = self.pick(&[
                    None,
                    None,
                    Some(0),
                    Some(1 << 20),
                    Some((2 << 20) + 30_000),
                    Some(3 << 20),
                ]);
                self.sim.fill_disk(a, free);
            }
            15 if self.rng.u8(..3) == 0 => self.sim.withhold_acks(a),
            // This passes every frame unchanged, which ends any withholding of acks.
            15 => self.sim.meddle(a, |frame| vec![frame]),
            16 => {
                self.sim.input(a, Input::Retry(None));
                self.sim.rot_index(a);
            }
            17 => {
                let keep_ms = self.pick(&[0, 500, 1_000_000]);
                let streams = self.pick(&[2, 1000]);
                let outbound_bytes = self.pick(&[2000, 1 << 30, 1 << 30]);
                self.sim.configure(a, |settings| {
                    settings.keep_sent = Duration::from_millis(keep_ms);
                    settings.max_streams = streams;
                    settings.outbound_bytes = outbound_bytes;
                    settings.untrimmed_bytes = outbound_bytes;
                });
            }
            20 => self.sim.rotate(a),
            22 | 23 => self.sim.step_wall_clock(a),
            21 => {
                let some = Capabilities::from_bits_truncate(self.rng.u64(..));
                let offer = self.pick(&[None, Some(some), Some(Capabilities::all())]);
                self.sim.offer(a, offer);
                self.sim.cut(a, b, PathState::Open);
            }
            // A rehearsal has a move of its own for this.
            18 if self.victim.is_none() => self.remove_and_add_again(a, b),
            _ => {
                let limit = self.pick(&[30, 100_000, 16 << 20, 16 << 20]);
                self.sim.configure(a, |settings| settings.max_delta = limit);
            }
        }
    }
}
