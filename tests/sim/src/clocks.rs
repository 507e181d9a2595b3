//! Each machine's wall clock and uptime.

use std::time::Duration;

use tidepost_queues::Uptime;
use tidepost_replicator::protocol::Now;
use tidepost_wire::Timestamp;

use super::checker::promise;
use super::{Sim, name};

pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// What a wall clock that is right reads at the start of a simulation.
const TRUE_START: Timestamp = Timestamp(1_700_000_000_000);

#[derive(Clone, Copy)]
pub(super) struct Clocks {
    /// The wall clock read `wall` at the simulation's time `set_at`.
    wall: Timestamp,
    set_at: Duration,
    boot: u64,
    booted_at: Duration,
}

impl Clocks {
    /// One in four has no battery, and starts in 1970. The others are up to a year off.
    pub(super) fn new(random: u64) -> Self {
        let error = Duration::from_millis(random % YEAR.as_millis() as u64);
        let wall = if random.is_multiple_of(4) { Timestamp(0) } else { TRUE_START.after(error) };
        Self { wall, set_at: Duration::ZERO, boot: random, booted_at: Duration::ZERO }
    }

    pub(super) fn read(&self, now: Duration) -> Now {
        let uptime = Uptime { boot: self.boot, millis: (now - self.booted_at).as_millis() as u64 };
        Now { elapsed: now, wall: self.wall.after(now - self.set_at), uptime: Some(uptime) }
    }

    pub(super) fn reboot(&mut self, now: Duration) {
        (self.boot, self.booted_at) = (self.boot.wrapping_add(1), now);
    }
}

impl Sim {
    pub fn wall_clock(&self, server: &str) -> Timestamp {
        self.world.servers[&name(server)].clocks.read(self.now()).wall
    }

    /// Steps the wall clock of a server, whether it runs or not.
    pub fn set_wall_clock(&mut self, server: &str, wall: Timestamp) {
        let set_at = self.now();
        let clocks = &mut self.world.server(&name(server)).clocks;
        *clocks = Clocks { wall, set_at, ..*clocks };
    }

    /// Steps it to 1970, by seconds either way, or to any time before 2070.
    pub(super) fn step_wall_clock(&mut self, server: &str) {
        let (wall, rng) = (self.wall_clock(server).0, &mut self.world.rng);
        let choices = [0, wall.saturating_sub(rng.u64(..60_000)), wall + rng.u64(..60_000)];
        let wall = choices.get(rng.usize(..6)).copied().unwrap_or(rng.u64(..100 * YEAR.as_millis() as u64));
        self.set_wall_clock(server, Timestamp(wall));
    }

    /// Nothing can be older than the simulation, but for the steps that are too small to tell from a restart.
    pub(super) fn check_ages(&self, server: &str) {
        let status = self.status(server);
        let depths = status.peers.iter().map(|peer| peer.waiting()).chain([status.inbound, status.relay]);
        let oldest =
            depths.filter_map(|depth| depth.oldest).chain(self.queued(server).iter().map(|delta| delta.age)).max();
        promise!(
            4,
            oldest < Some(self.now() + Duration::from_secs(10)),
            "{server} says that something is {oldest:?} old"
        );
    }
}
