//! A random run: random work and random faults, and then everything must drain.

use std::time::Duration;

use tidepost_queues::StateOf;
use tidepost_replicator::protocol::{Input, Ticket};
use tidepost_replicator::{Amendment, Applies, DeadCause, Event, QueuedDelta, RetentionRule, Step, Submission};
use tidepost_wire::Capabilities;

use super::mesh::Layout;
use super::workload::{STREAMS, Workload};
use crate::base::clocks::YEAR;
use crate::base::disk::Sabotage;
use crate::base::ledger::with_stock;
use crate::base::network::PathState;
use crate::base::submissions::{name, patterns};
use crate::checker::promise;
use crate::control::{Sim, Snapshot};

const SERVERS: [&str; 4] = ["north", "south", "east", "west"];
const PATTERN_LISTS: [&[&str]; 5] = [&["*"], &["*"], &["logs/*"], &["a", "*2"], &[]];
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
pub(super) const MOVES: usize = 150;

pub(super) struct Run {
    pub(super) sim: Sim,
    pub(super) rng: fastrand::Rng,
    pub(super) servers: &'static [&'static str],
    pub(super) workload: Workload,
    /// Whether records may be trimmed, or not followed.
    pub(super) trims: bool,
    /// The server that loses its data, with its last backup.
    pub(super) victim: Option<(&'static str, Snapshot)>,
    /// Unless every server has a link to every other.
    pub(super) layout: Option<Layout>,
}

/// Runs one seed to its end, and gives the simulation as it was left.
pub fn random_run(seed: u64, sabotage: Option<Sabotage>) -> Sim {
    play(seed, sabotage, false)
}

/// The same, in which one server is backed up, and now and then loses its data.
pub fn random_rehearsal(seed: u64) -> Sim {
    play(seed, None, true)
}

fn play(seed: u64, sabotage: Option<Sabotage>, has_losses: bool) -> Sim {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let servers = &SERVERS[..rng.usize(2..=SERVERS.len())];
    let (sim, workload, trims) = (Sim::seeded(seed, servers), Workload::new(rng.fork()), rng.bool());
    let victim = has_losses.then(|| (servers[0], Snapshot::default()));
    let mut run = Run { sim, workload, rng, servers, trims, victim, layout: None };
    run.set_up(sabotage);
    run.make_moves();
    run.finish(sabotage.is_none())
}

impl Run {
    pub(super) fn make_moves(&mut self) {
        // Some runs are all faults, and some have long calm stretches in which the pipeline fills.
        let fault_chance = self.pick(&[0.05, 0.2, 0.4]);
        for _ in 0..MOVES {
            if self.rng.f64() < fault_chance {
                if self.layout.is_some() && self.rng.u8(..3) == 0 { self.upset_mesh() } else { self.fault() }
            } else if self.rng.u8(..8) == 0 {
                self.operate()
            } else if self.rng.u8(..10) == 0 {
                self.tend()
            } else if self.victim.is_some() && self.rng.u8(..25) == 0 {
                self.back_up_or_lose()
            } else if self.rng.u8(..150) == 0 {
                self.trickle()
            } else {
                self.work()
            }
            let longest_us = self.pick(&[100, 3_000, 3_000, 30_000, 30_000, 300_000, 3_000_000]);
            self.sim.run_for(Duration::from_micros(self.rng.u64(..longest_us)));
            let server = self.pick(self.servers);
            if self.rng.u8(..3) == 0 {
                self.sim.start(server);
            }
        }
    }

    /// Ends all faults, and checks what must then hold.
    pub(super) fn finish(mut self, is_honest: bool) -> Sim {
        let servers = self.servers;
        for server in servers.iter().filter(|server| !self.sim.has_applies(server)).collect::<Vec<_>>() {
            self.sim.kill(server);
            self.sim.set_applies(server, with_stock());
        }
        self.sim.heal_and_settle();
        if self.layout.is_some() {
            // A host that has no link to some peer spares idle streams for a minute after its start.
            self.sim.run_for(Duration::from_secs(25));
            self.sim.run_until("the last expiries", Sim::queues_are_empty);
            self.sim.run_for(Duration::from_secs(1));
        }
        for server in servers {
            let rows = self.sim.core(server).rows();
            for row in rows.streams_after(None, usize::MAX).unwrap() {
                let (stream, since) = (&row.stream, row.state.mark.place.since);
                let is_whole = rows.missing(stream).unwrap().versions().next().is_none();
                promise!(4, is_whole || self.trims, "records of {stream} are missing at {server} unasked");
                let lagging_state = rows.folded_through(StateOf { stream, since }).unwrap();
                promise!(
                    7,
                    lagging_state.is_none() || !is_whole,
                    "the state of {stream} at {server} stays at {lagging_state:?}"
                );
            }
            let hosted = rows.streams_of(&server.parse().unwrap(), None, usize::MAX).unwrap();
            let expiring = hosted.iter().find(|row| row.state.life.as_ref().is_some_and(|life| life.expiry.is_some()));
            promise!(7, expiring.is_none(), "{expiring:?} has not expired");
            let broken = self.sim.status(server).broken;
            promise!(3, broken.is_empty(), "{server} was sent two histories of {broken:?}");
            for (_, event) in self.sim.events(server) {
                let is_fault =
                    matches!(event, Event::Refused { reason: "protocol" | "gap" | "bad_seal" | "unreadable", .. });
                assert!(!is_fault || !is_honest, "honest servers gave {server} cause for {event:?}");
            }
        }
        self.sim
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// Two servers that deal with each other.
    pub(super) fn pair(&mut self) -> (&'static str, &'static str) {
        if let Some(layout) = &self.layout {
            return layout.friends[self.rng.usize(..layout.friends.len())];
        }
        let (count, first) = (self.servers.len(), self.rng.usize(..self.servers.len()));
        (self.servers[first], self.servers[(first + self.rng.usize(1..count)) % count])
    }

    pub(super) fn set_up(&mut self, sabotage: Option<Sabotage>) {
        let is_mesh = self.layout.is_some();
        for (n, a) in self.servers.iter().enumerate() {
            let sync_ms = self.pick(&[1, 5, 50]);
            let keep_recent = self.pick(&[0, 5, 10_000]);
            self.sim.configure(a, |settings| (settings.min_free_disk, settings.keep_recent) = (0, keep_recent));
            if self.rng.u8(..4) == 0 {
                // No run lasts that long, so this rule must take nothing.
                let mut rule = RetentionRule::new("*".parse().unwrap());
                rule.max_age = Some(YEAR);
                self.sim.configure(a, |settings| settings.retention = vec![rule]);
            }
            self.sim.set_sync_time(a, Duration::from_millis(sync_ms));
            sabotage.inspect(|sabotage| self.sim.sabotage(a, *sabotage));
            for b in &self.servers[..n] {
                let (delay_ms, repeats) = (self.pick(&[1, 10, 150]), self.pick(&[0.0, 0.05, 0.3]));
                let bytes_per_s = self.pick(&[200_000, 10_000_000, 1_000_000_000]);
                let path = self.sim.path(a, b);
                (path.delay, path.repeats, path.bytes_per_s) = (Duration::from_millis(delay_ms), repeats, bytes_per_s);
                let (messages, bytes, dials) =
                    (self.pick(&[1, 4, 1024]), self.pick(&[20_000, 32 << 20]), self.rng.bool());
                let (compress, rate) = (self.rng.bool(), self.pick(&[None, None, Some(100_000)]));
                self.sim.configure_peer(a, b, |peer| {
                    (peer.link.compress, peer.link.rate) = (compress, rate);
                    (peer.link.max_in_flight, peer.link.max_in_flight_bytes) = (messages, bytes);
                    peer.addresses.retain(|_| dials || is_mesh);
                });
            }
        }
    }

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

    /// Queues enough for a held host, a batch at a time, that some of it is gathered.
    fn trickle(&mut self) {
        let (origin, host) = self.pair();
        self.sim.hold(origin, host, true);
        for _ in 0..self.rng.usize(8..24) {
            if self.sim.is_running(origin) {
                let stream = format!("{}@{host}", self.pick(&STREAMS));
                let any = self.rng.bool().then(|| self.workload.submission(&stream, None));
                let any = any.filter(|any| self.layout.is_none() || any.stream.host.as_str() == host);
                let submission = any.unwrap_or_else(|| self.workload.long_append(host));
                self.sim.submit_all(origin, [submission]);
                self.sim.run_for(Duration::from_millis(self.rng.u64(..100)));
            }
        }
        self.sim.hold(origin, host, self.rng.bool());
    }

    fn submission(&mut self, server: &str) -> Submission {
        let is_reached = |host: &&str| {
            *host == server || self.layout.as_ref().is_none_or(|layout| layout.friends.contains(&(server, host)))
        };
        let hosts: Vec<_> = self.servers.iter().copied().filter(is_reached).collect();
        let stream = format!("{}@{}", self.pick(&STREAMS), self.pick(&hosts));
        let tail = self.sim.core(server).head(&stream.parse().unwrap(), false).unwrap().state.tail();
        if self.rng.u8(..4) == 0 {
            self.sim.world.give(&name(server), Input::Renew(stream.parse().unwrap()));
        }
        let submission = self.workload.submission(&stream, tail);
        // One that is sent again may be for any host.
        if hosts.contains(&submission.stream.host.as_str()) { submission } else { self.submission(server) }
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
        let ids: Vec<_> = self.sim.queued(a).iter().map(|delta| delta.id).filter(|_| self.rng.f64() < chance).collect();
        // A restored server has its dead letters again, even those that it had requeued.
        let may_requeue = self.victim.is_none();
        match self.rng.u8(..10) {
            0..3 => drop(self.sim.begin_amending(a, Amendment::Drop, &ids)),
            3..6 if may_requeue => {
                // With force, only a letter that may have committed could break a promise.
                let is_in_doubt =
                    |delta: &QueuedDelta| delta.cause == Some(DeadCause::Abandoned { may_have_been_sent: true });
                let force = self.rng.bool() && !self.sim.queued(a).iter().any(is_in_doubt);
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

    /// Retires or trims, and sometimes cuts the power in the midst of that.
    fn tend(&mut self) {
        let (a, b) = self.pair();
        if !self.sim.is_running(a) {
            return;
        }
        match self.rng.u8(..if self.trims { 10 } else { 3 }) {
            0..3 => drop(self.sim.begin_retiring(a)),
            3..8 => {
                let stream = format!("{}@{}", self.pick(&STREAMS), self.pick(&[a, a, b]));
                let (through, force) = (self.rng.u64(..=self.sim.version(a, &stream)), self.rng.bool());
                self.sim.begin_trimming(a, &stream, through, force);
            }
            8 => {
                let mut rule = RetentionRule::new(self.pick(&["*", "logs/*"]).parse().unwrap());
                (rule.max_age, rule.max_bytes) =
                    self.pick(&[(None, None), (Some(Duration::from_secs(2)), None), (None, Some(300))]);
                self.sim.configure(a, |settings| settings.retention = vec![rule]);
            }
            _ => self.sim.configure_peer(a, b, |peer| peer.follow_from_now ^= true),
        }
        if self.rng.u8(..4) == 0 {
            self.sim.run_for(Duration::from_micros(self.rng.u64(..5_000)));
            self.sim.power_cut(a);
        }
    }

    fn back_up_or_lose(&mut self) {
        let (choice, Some((victim, backup))) = (self.rng.u8(..5), &mut self.victim) else { return };
        match choice {
            0..3 => *backup = self.sim.snapshot(victim),
            3 => self.sim.restore(victim, backup),
            _ => {
                *backup = Snapshot::default();
                self.sim.wipe(victim);
            }
        }
    }

    pub(super) fn remove_and_add_again(&mut self, server: &str, peer: &str) {
        let mut removed = None;
        self.sim.configure(server, |settings| removed = settings.peers.remove_entry(&peer.parse().unwrap()));
        if self.rng.bool() {
            self.sim.input(server, Input::Abandon(Ticket(0), peer.parse().unwrap()));
        }
        self.sim.run_for(Duration::from_millis(self.rng.u64(..500)));
        self.sim.configure(server, |settings| settings.peers.extend(removed));
    }

    fn fault(&mut self) {
        let (a, b) = self.pair();
        match self.rng.u8(..24) {
            0 | 1 => self.sim.power_cut(a),
            2..=4 => {
                let (step, victim) = (self.pick(&STEPS), self.pick(&[a, a, b]));
                self.sim.power_cut_after(a, step, victim);
            }
            5 => {
                self.sim.kill(a);
                self.sim.set_applies(a, if self.rng.bool() { Applies::new() } else { with_stock() });
            }
            6 => self.sim.input(a, Input::Stop),
            7 | 8 => self.sim.cut(a, b, PathState::Open),
            9 => self.sim.cut(a, b, PathState::Refusing),
            10 => self.sim.path(a, b).state = self.pick(&[PathState::Swallowing, PathState::Open]),
            11 => self.sim.input(a, Input::Pause(self.rng.u8(..3) == 0)),
            12 => {
                let (read, write) = (patterns(self.pick(&PATTERN_LISTS)), patterns(self.pick(&PATTERN_LISTS)));
                self.sim.configure_peer(a, b, |peer| (peer.grants.read, peer.grants.write) = (read, write));
            }
            13 => {
                let follow = patterns(self.pick(&PATTERN_LISTS));
                self.sim.configure_peer(a, b, |peer| peer.follow = follow);
            }
            14 => {
                // Around the least reserve, and nothing at all, at which a write fails.
                let free = self.pick(&[None, None, Some(0), Some(1 << 20), Some((2 << 20) + 30_000), Some(3 << 20)]);
                self.sim.fill_disk(a, free);
            }
            15 if self.rng.u8(..3) == 0 => self.sim.withhold_acks(a),
            15 => self.sim.meddle(a, |frame| vec![frame]),
            16 => self.sim.input(a, Input::Retry(None)),
            17 => {
                let (keep_ms, streams) = (self.pick(&[0, 500, 1_000_000]), self.pick(&[2, 1000]));
                let outbound_bytes = self.pick(&[2000, 1 << 30, 1 << 30]);
                self.sim.configure(a, |settings| {
                    (settings.keep_sent, settings.max_streams) = (Duration::from_millis(keep_ms), streams);
                    settings.outbound_bytes = outbound_bytes;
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
            // A recovery does not wait for a server that is no peer.
            18 if self.victim.is_none() => self.remove_and_add_again(a, b),
            _ => {
                let limit = self.pick(&[30, 100_000, 16 << 20, 16 << 20]);
                self.sim.configure(a, |settings| settings.max_delta = limit);
            }
        }
    }
}
