//! A random run in which one of three servers is a cluster.

use std::time::Duration;

use tidepost_replicator::member::Request;

use super::workload::{STREAMS, Workload};
use crate::base::disk::Sabotage;
use crate::base::network::PathState;
use crate::control::Sim;
use crate::world::WITNESS;

const SERVERS: [&str; 3] = ["north", "south", "east"];
const MACHINES: [&str; 4] = ["m1", "m2", "m3", "m4"];
const MOVES: usize = 200;

struct Run {
    sim: Sim,
    rng: fastrand::Rng,
    workload: Workload,
    members: &'static [&'static str],
    lease: Duration,
    min_in_sync: usize,
    /// Until then a removal may still get into the log.
    removing_until: Duration,
}

/// Runs one seed to its end, and gives the simulation as it was left.
pub fn random_cluster(seed: u64, sabotage: Option<Sabotage>) -> Sim {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let (members, lease) = (&MACHINES[..[2, 3, 3, 4][rng.usize(..4)]], Duration::from_secs([1, 1, 4][rng.usize(..3)]));
    let (min_in_sync, removing_until) = ([1, 2, 2, 2, 3][rng.usize(..5)], Duration::ZERO);
    let mut run = Run {
        sim: Sim::seeded(seed, &SERVERS),
        workload: Workload::new(rng.fork()),
        rng,
        members,
        lease,
        min_in_sync,
        removing_until,
    };
    run.set_up(sabotage);
    let fault_chance = run.pick(&[0.05, 0.15, 0.3]);
    for _ in 0..MOVES {
        if run.rng.f64() < fault_chance {
            run.fault()
        } else {
            run.work()
        }
        let longest = run.pick(&[0.0001, 0.003, 0.003, 0.03, 0.03, 0.3, 1.5]);
        run.sim.run_for(lease.mul_f64(longest * run.rng.f64()));
        if run.rng.u8(..3) == 0 {
            run.mend();
        }
    }
    run.sim.heal_cluster();
    run.sim.dissolve_cluster();
    run.sim.heal_and_settle();
    assert!(
        SERVERS.iter().all(|server| run.sim.status(server).broken.is_empty()),
        "promise 3 is broken: two histories"
    );
    run.sim
}

impl Run {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn set_up(&mut self, sabotage: Option<Sabotage>) {
        for server in SERVERS {
            let keep_recent = self.pick(&[5, 10_000]);
            self.sim.configure(server, |settings| settings.keep_recent = keep_recent);
        }
        (0..5).for_each(|_| self.submit("north"));
        let (lease, min_in_sync, journal_bytes) = (self.lease, self.min_in_sync, self.pick(&[0, 1 << 30]));
        self.sim.make_cluster("north", self.members, |member| {
            (member.lease, member.min_in_sync, member.journal_bytes) = (lease, min_in_sync, journal_bytes);
        });
        sabotage.inspect(|sabotage| self.sim.sabotage_cluster(*sabotage));
        for (n, member) in self.members.iter().enumerate() {
            let sync_ms = self.pick(&[1, 5, 50]);
            self.sim.set_sync_time(member, Duration::from_millis(sync_ms));
            for other in self.members[..n].iter().chain([&WITNESS]) {
                self.sim.path(member, other).delay = Duration::from_millis(self.pick(&[1, 1, 30]));
            }
        }
    }

    /// At a remote, or at any member that takes itself for the coordinator.
    fn work(&mut self) {
        let all = self.members.iter().chain(self.members).chain(&SERVERS[1..]).copied();
        let running: Vec<_> = all.filter(|each| self.sim.is_running(each) && !self.sim.is_frozen(each)).collect();
        if !running.is_empty() {
            let server = self.pick(&running);
            self.submit(server);
        }
    }

    fn submit(&mut self, server: &str) {
        let stream = format!("{}@{}", self.pick(&STREAMS), self.pick(&["north", "north", "north", "south"]));
        let tail = self.sim.core(server).head(&stream.parse().unwrap(), false).unwrap().state.tail();
        let submissions: Vec<_> =
            (0..self.pick(&[1, 1, 3, 8])).map(|_| self.workload.submission(&stream, tail)).collect();
        self.sim.submit_all(server, submissions);
    }

    /// Half of the time, the holder of the role.
    fn victim(&mut self) -> &'static str {
        let holder =
            self.sim.role().holder().and_then(|holder| MACHINES.into_iter().find(|each| *each == holder.as_str()));
        holder.filter(|_| self.rng.bool()).unwrap_or_else(|| self.pick(self.members))
    }

    fn others(&self, member: &str) -> Vec<&'static str> {
        self.members.iter().chain(&SERVERS[1..]).chain([&WITNESS]).copied().filter(|each| *each != member).collect()
    }

    fn mend(&mut self) {
        let (member, remote) = (self.pick(self.members), self.pick(&SERVERS[1..]));
        [member, remote].into_iter().for_each(|each| self.sim.start(each));
        if self.rng.u8(..3) == 0 {
            self.others(member).into_iter().for_each(|other| self.sim.path(member, other).state = PathState::Open);
        }
    }

    fn fault(&mut self) {
        let member = self.victim();
        let (other, state) =
            (self.pick(&self.others(member)), self.pick(&[PathState::Swallowing, PathState::Refusing]));
        match self.rng.u8(..24) {
            0..3 => self.sim.power_cut(member),
            3 => self.sim.kill(member),
            4 => self.members.iter().for_each(|member| self.sim.power_cut(member)),
            5 => {
                let remote = self.pick(&SERVERS[1..]);
                self.sim.power_cut(remote);
            }
            6 | 7 => self.sim.freeze(member, self.lease.mul_f64(3.0 * self.rng.f64())),
            8 | 9 => self.sim.cut(member, other, state),
            10 => self.sim.path(member, other).state = PathState::Swallowing,
            11 | 12 => self.sim.path(member, WITNESS).state = state,
            13 | 14 => {
                // It still reaches the remotes, or some of them.
                let parted =
                    self.others(member).into_iter().filter(|each| !SERVERS.contains(each) || self.rng.u8(..4) == 0);
                parted
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|other| self.sim.path(member, other).state = PathState::Swallowing);
            }
            15 | 16 => {
                let pace = self.pick(&[0.1, 0.5, 0.99, 1.01, 2.0, 10.0]);
                self.sim.set_clock_pace(member, pace);
                self.sim.step_wall_clock(member);
            }
            17 => {
                let chance = self.pick(&[0.0, 0.05, 0.3]);
                self.sim.set_log_mishaps(chance);
            }
            18 if self.can_lose(member) => {
                let (store, journal) = self.pick(&[(true, true), (true, true), (true, false), (false, true)]);
                self.sim.wipe_member(member, store, journal);
            }
            _ if self.sim.is_frozen(member) => {}
            19 => self.sim.stop_member(member),
            20 | 21 => drop(self.sim.begin_asking(member, Request::HandOver(None))),
            _ => {
                let other = self.pick(self.members);
                let is_listed = self.sim.role().entry(&other.parse().unwrap()).is_some();
                let request =
                    if is_listed { Request::Remove(other.parse().unwrap()) } else { self.sim.admission(other) };
                if !is_listed || self.rng.u8(..3) == 0 {
                    self.removing_until = self.sim.now() + Duration::from_secs(20);
                    self.sim.begin_asking(member, request);
                }
            }
        }
    }

    /// Whether another disk is in sync, whatever page is still on its way to the log.
    fn can_lose(&self, member: &str) -> bool {
        let role = self.sim.role();
        let (listed, sound) = (&role.charter().unwrap().in_sync, self.sim.in_sync());
        let is_sound = |each: &str| self.sim.member_status(each).is_some() && sound.iter().any(|sound| sound == each);
        let may_shrink = self.min_in_sync == 1 || self.sim.now() < self.removing_until;
        listed.keys().all(|each| is_sound(each.as_str()))
            && (!listed.contains_key(&member.parse().unwrap()) || listed.len() > 1 && !may_shrink)
    }
}
