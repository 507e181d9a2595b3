//! The random scenario in which one of three simulated servers, `north`, is a cluster: it runs on
//! two to four machines, its members, of which the coordinator (the leader) serves.
//!
//! Members crash, freeze, lose disks and are parted from each other and from the role log (the
//! register of who holds the lease and who is in sync), while clients write at any member that
//! takes itself for the coordinator. The role log is restored, and records rot. No fault takes the
//! last in-sync disk, so the scenario panics if anything that was acknowledged is lost. The order
//! of the random draws defines what a seed does.

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_replicator::member::Request;
use tidepost_replicator::{MemberLink, MemberStatus, Role};

use super::workload::{STREAMS, Workload};
use crate::base::network::PathState;
use crate::base::sabotage::Sabotage;
use crate::base::submissions::incompressible;
use crate::control::Sim;
use crate::world::WITNESS;

/// The cluster, and its two peers.
const SERVERS: [&str; 3] = ["north", "south", "east"];
const MACHINES: [&str; 4] = ["m1", "m2", "m3", "m4"];
/// The number of moves in a scenario.
const MOVES: usize = 200;

/// A scenario in progress.
struct Scenario {
    sim: Sim,
    /// The source of the moves. The simulation and the workload have generators of their own.
    rng: fastrand::Rng,
    workload: Workload,
    members: &'static [&'static str],
    lease: Duration,
    /// The fewest in-sync members with which the cluster commits.
    min_in_sync: usize,
    /// The time until which a request to remove a member may still reach the role log.
    removing_until: Duration,
    /// The last page of a backup of the role log.
    log_backup: Option<Role>,
    /// Some bytes of an old record that nobody reads again, and that the disks damage.
    rotting: Vec<u8>,
    /// Whether some member may still have those bytes damaged.
    has_rotted: bool,
}

/// Runs one seed to its end, and gives the simulation as it was left.
pub fn random_cluster(seed: u64, sabotage: Option<Sabotage>) -> Sim {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let members = &MACHINES[..[2, 3, 3, 4][rng.usize(..4)]];
    let lease = Duration::from_secs([1, 1, 4][rng.usize(..3)]);
    let min_in_sync = [1, 2, 2, 2, 3][rng.usize(..5)];
    let removing_until = Duration::ZERO;
    let mut scenario = Scenario {
        sim: Sim::seeded(seed, &SERVERS),
        workload: Workload::new(rng.fork()),
        rng,
        members,
        lease,
        min_in_sync,
        removing_until,
        log_backup: None,
        rotting: Vec::new(),
        has_rotted: false,
    };
    scenario.set_up(sabotage);
    let fault_chance = scenario.pick(&[0.05, 0.15, 0.3]);
    for _ in 0..MOVES {
        if scenario.rng.f64() < fault_chance {
            scenario.fault()
        } else {
            scenario.work()
        }
        let longest = scenario.pick(&[0.0001, 0.003, 0.003, 0.03, 0.03, 0.3, 1.5]);
        scenario.sim.run_for(lease.mul_f64(longest * scenario.rng.f64()));
        if scenario.rng.u8(..3) == 0 {
            scenario.mend();
        }
        scenario.back_up_role_log();
    }
    scenario.sim.heal_cluster();
    scenario.sim.dissolve_cluster();
    scenario.sim.heal_and_settle();
    assert!(
        SERVERS.iter().all(|server| scenario.sim.status(server).broken.is_empty()),
        "promise 3 is broken: two histories"
    );
    scenario.sim
}

impl Scenario {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// Makes a cluster of north, which has some data already, and chooses disk speeds and delays.
    fn set_up(&mut self, sabotage: Option<Sabotage>) {
        for server in SERVERS {
            let keep_recent = self.pick(&[5, 10_000]);
            self.sim.configure(server, |settings| settings.keep_recent = keep_recent);
        }
        let submission;
        (submission, self.rotting) = incompressible("old@north");
        self.sim.submit_all("north", [submission]);
        self.sim.heal_and_settle();
        for _ in 0..5 {
            self.submit("north");
        }
        let lease = self.lease;
        let min_in_sync = self.min_in_sync;
        let journal_bytes = self.pick(&[0, 1 << 30]);
        self.sim.make_cluster("north", self.members, |member| {
            member.lease = lease;
            member.min_in_sync = min_in_sync;
            member.journal_bytes = journal_bytes;
            member.scrub_every = 10 * lease;
        });
        if let Some(sabotage) = sabotage {
            self.sim.sabotage_cluster(sabotage);
        }
        for (n, member) in self.members.iter().enumerate() {
            let sync_ms = self.pick(&[1, 5, 50]);
            self.sim.set_sync_time(member, Duration::from_millis(sync_ms));
            for other in self.members[..n].iter().chain([&WITNESS]) {
                self.sim.path(member, other).delay = Duration::from_millis(self.pick(&[1, 1, 30]));
            }
        }
    }

    /// Submits writes at a peer, or at any member that takes itself for the coordinator.
    fn work(&mut self) {
        // The members are listed twice, so that a coordinator is picked more often than a peer.
        let all = self.members.iter().chain(self.members).chain(&SERVERS[1..]).copied();
        let running: Vec<_> =
            all.filter(|each| self.sim.is_running(each) && !self.sim.is_frozen(each)).collect();
        if !running.is_empty() {
            let server = self.pick(&running);
            self.submit(server);
        }
    }

    fn submit(&mut self, server: &str) {
        let stream =
            format!("{}@{}", self.pick(&STREAMS), self.pick(&["north", "north", "north", "south"]));
        let tail =
            self.sim.core(server).head(&stream.parse().unwrap(), false).unwrap().state.tail();
        let submissions: Vec<_> = (0..self.pick(&[1, 1, 3, 8]))
            .map(|_| self.workload.submission(&stream, tail))
            .collect();
        self.sim.submit_all(server, submissions);
    }

    /// Picks a member, which half of the time is the holder of the lease.
    fn victim(&mut self) -> &'static str {
        let holder = self
            .sim
            .role()
            .holder()
            .and_then(|holder| MACHINES.into_iter().find(|each| *each == holder.as_str()));
        holder.filter(|_| self.rng.bool()).unwrap_or_else(|| self.pick(self.members))
    }

    /// Every machine that a member talks to.
    fn others(&self, member: &str) -> Vec<&'static str> {
        self.members
            .iter()
            .chain(&SERVERS[1..])
            .chain([&WITNESS])
            .copied()
            .filter(|each| *each != member)
            .collect()
    }

    /// Starts a member and a peer, and sometimes opens that member's paths.
    fn mend(&mut self) {
        let member = self.pick(self.members);
        let remote = self.pick(&SERVERS[1..]);
        for each in [member, remote] {
            self.sim.start(each);
        }
        if self.rng.u8(..3) == 0 {
            for other in self.others(member) {
                self.sim.path(member, other).state = PathState::Open;
            }
        }
    }

    /// Causes one random fault, or makes an operator's request.
    fn fault(&mut self) {
        let member = self.victim();
        let other = self.pick(&self.others(member));
        let state = self.pick(&[PathState::Swallowing, PathState::Refusing]);
        match self.rng.u8(..31) {
            0..3 => self.sim.power_cut(member),
            3 => self.sim.kill(member),
            4 => {
                for member in self.members {
                    self.sim.power_cut(member);
                }
            }
            5 => {
                let remote = self.pick(&SERVERS[1..]);
                self.sim.power_cut(remote);
            }
            6 | 7 => self.sim.freeze(member, self.lease.mul_f64(3.0 * self.rng.f64())),
            8 | 9 => self.sim.cut(member, other, state),
            10 => self.sim.path(member, other).state = PathState::Swallowing,
            11 | 12 => self.sim.path(member, WITNESS).state = state,
            13 | 14 => {
                // The member is parted from the others and the role log, and still reaches most
                // peers.
                let mut parted = self.others(member);
                parted.retain(|each| !SERVERS.contains(each) || self.rng.u8(..4) == 0);
                for other in parted {
                    self.sim.path(member, other).state = PathState::Swallowing;
                }
            }
            15 | 16 => {
                let pace = self.pick(&[0.1, 0.5, 0.99, 1.01, 2.0, 10.0]);
                self.sim.set_clock_pace(member, pace);
                self.sim.step_wall_clock(member);
                self.sim.rot_index(member);
            }
            17 => {
                let chance = self.pick(&[0.0, 0.05, 0.3]);
                self.sim.set_log_mishaps(chance);
            }
            18 if self.can_lose(member) && !self.has_damage() => {
                if self.pick(&[true, true, true, false]) {
                    self.sim.wipe_member(member);
                } else {
                    self.sim.unmark_member(member);
                }
            }
            24..28 => self.restore_role_log(),
            28..31 => self.rot(member),
            // The remaining moves are requests to the member, which it cannot take while frozen.
            _ if self.sim.is_frozen(member) => {}
            19 => self.sim.stop_member(member),
            20 | 21 => {
                self.sim.begin_asking(member, Request::HandOver(None));
            }
            _ => {
                let other = self.pick(self.members);
                let is_listed = self.sim.role().entry(&other.parse().unwrap()).is_some();
                let request = if is_listed {
                    Request::Remove(other.parse().unwrap())
                } else {
                    self.sim.admission(other)
                };
                if !is_listed
                    || (self.rng.u8(..3) == 0
                        && !self.sim.is_role_log_restored()
                        && !self.has_damage())
                {
                    self.removing_until = self.sim.now() + Duration::from_secs(20);
                    self.sim.begin_asking(member, request);
                }
            }
        }
    }

    /// Damages the member's copy of the old record, if another that is in sync and linked has it.
    fn rot(&mut self, member: &str) {
        let status = self.sim.coordinator().and_then(|holder| self.sim.member_status(&holder));
        let keeps_it = |other: &MemberStatus| {
            other.name.as_str() != member
                && other.in_sync
                && other.link.is_none_or(|link| link == MemberLink::Up)
                && self.sim.has_payload_with(other.name.as_str(), &self.rotting)
        };
        if self.sim.now() >= self.removing_until
            && !self.sim.is_role_log_restored()
            && status.is_some_and(|status| status.members.iter().any(keeps_it))
        {
            self.has_rotted |= self.sim.rot_payload(member, &self.rotting);
        }
    }

    /// Whether some member may lack a sound copy of the old record, because of damage.
    fn has_damage(&mut self) -> bool {
        let is_sound = |member: &&str| self.sim.has_payload_with(member, &self.rotting);
        self.has_rotted = self.has_rotted && !self.members.iter().all(is_sound);
        self.has_rotted
    }

    /// Whether every write waits for a majority of the members, as the role log now stands.
    fn has_majority(&self) -> bool {
        let role = self.sim.role();
        let copies = self.min_in_sync.min(role.charter().unwrap().in_sync.len());
        role.roster().len() == self.members.len() && 2 * copies > self.members.len()
    }

    fn back_up_role_log(&mut self) {
        if self.has_majority() && (self.log_backup.is_none() || self.rng.u8(..40) == 0) {
            self.log_backup = Some(self.sim.role());
        }
    }

    /// Restores the role log, if a majority holds every write. The members that are not in sync are
    /// stopped for that, and sometimes all are.
    fn restore_role_log(&mut self) {
        let is_safe = self.has_majority()
            && self.is_set_sound()
            && self.sim.now() >= self.removing_until
            && !self.sim.is_role_log_restored();
        let Some(backup) = self.log_backup.clone().filter(|_| is_safe) else { return };
        // If every disk that the backup names has been replaced, only a recovery by force goes on.
        let disks = |role: &Role| role.charter().unwrap().in_sync.values().copied().collect();
        if BTreeSet::is_disjoint(&disks(&backup), &disks(&self.sim.role())) {
            return;
        }
        let in_sync = self.sim.in_sync();
        let stops_all = self.rng.bool();
        for member in self.members {
            if stops_all || !in_sync.iter().any(|each| each == member) {
                self.sim.power_cut(member);
            }
        }
        self.sim.restore_role_log(&backup);
    }

    /// Whether every member that the role log lists as in sync runs, on the disk that it names.
    fn is_set_sound(&self) -> bool {
        let sound = self.sim.in_sync();
        sound.len() == self.sim.role().charter().unwrap().in_sync.len()
            && sound.iter().all(|each| self.sim.member_status(each).is_some())
    }

    /// Whether the member's disk may be wiped: another disk stays in sync, whatever append is still
    /// on its way to the role log.
    fn can_lose(&self, member: &str) -> bool {
        let role = self.sim.role();
        let listed = &role.charter().unwrap().in_sync;
        let may_shrink = self.min_in_sync == 1 || self.sim.now() < self.removing_until;
        self.is_set_sound()
            && !self.sim.is_role_log_restored()
            && (!listed.contains_key(&member.parse().unwrap()) || listed.len() > 1 && !may_shrink)
    }
}
