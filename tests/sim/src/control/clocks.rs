//! Lets a test read and step a simulated server's wall clock, and checks that such steps do not
//! inflate the ages that the server reports for its queued writes. A step changes neither virtual
//! time nor the server's timers.

use tidepost_wire::Timestamp;

use super::Sim;
use crate::base::clocks::YEAR;
use crate::base::submissions::name;
use crate::checker::{AGE_ERROR, promise};

impl Sim {
    pub fn wall_clock(&self, server: &str) -> Timestamp {
        self.world.servers[&name(server)].clocks.read(self.now()).wall
    }

    /// Steps the wall clock of a server, whether it runs or not.
    pub fn set_wall_clock(&mut self, server: &str, wall: Timestamp) {
        let set_at = self.now();
        self.world.server(&name(server)).clocks.set_wall(set_at, wall);
    }

    /// Steps a server's wall clock at random: to 1970, by up to a minute either way, or to any time
    /// before 2070.
    pub(crate) fn step_wall_clock(&mut self, server: &str) {
        let wall = self.wall_clock(server).0;
        let rng = &mut self.world.rng;
        let choices = [0, wall.saturating_sub(rng.u64(..60_000)), wall + rng.u64(..60_000)];
        let wall = choices
            .get(rng.usize(..6))
            .copied()
            .unwrap_or(rng.u64(..100 * YEAR.as_millis() as u64));
        self.set_wall_clock(server, Timestamp(wall));
    }

    /// Requires that no queued write is reported as older than the simulation, by more than a small
    /// step of the clock can explain.
    pub(crate) fn check_ages(&self, server: &str) {
        let status = self.status(server);
        let depths =
            status.peers.iter().map(|peer| peer.waiting()).chain([status.inbound, status.relay]);
        let oldest = depths
            .filter_map(|depth| depth.oldest)
            .chain(self.queued(server).iter().map(|delta| delta.age))
            .max();
        promise!(
            4,
            oldest < Some(self.now() + AGE_ERROR),
            "{server} says that something is {oldest:?} old"
        );
    }
}
