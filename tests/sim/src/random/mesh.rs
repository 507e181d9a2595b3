//! The random scenario for a mesh: up to 12 simulated servers, of which most pairs have no link.
//! They reach each other through relays (servers that store and forward for others) or by bundles
//! (the same traffic in a file). Only the pairs called friends write to each other.
//!
//! This file lays out a random connected graph with cycles, and adds the faults of a mesh to the
//! moves of `federation.rs`: partitions, wiped or hostile relays, and stray bundles. Once the
//! faults end, every queue must drain and all copies must agree, or the scenario panics. The order
//! of the random draws defines what a seed does.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_replicator::protocol::Input;

use super::federation::{MOVES, Scenario};
use super::rehearsal::Victim;
use super::workload::Workload;
use crate::base::network::PathState;
use crate::base::submissions::{name, patterns};
use crate::control::Sim;

const SERVERS: [&str; 12] =
    ["s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11"];

/// The names of two servers.
type Pair = (&'static str, &'static str);

/// The faults of a mesh scenario.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weather {
    /// No faults at all.
    Fair,
    /// All faults of [`random_run`](crate::random_run), and partitions, small relay quotas, wiped
    /// relays, and bundles that are lost, cut or late.
    Stormy,
    /// The faults of `Stormy`, and relays that alter, reorder and replay what they have seen.
    Hostile,
    /// A rehearsal of recovery from data loss, among at most 5 servers. It has the faults of
    /// `Stormy`, except that `s0`, a friend of all the others, now and then loses its data, and no
    /// relay is wiped or removed as a peer.
    Rehearsal,
}

/// The shape of a mesh, and the bundles that travel in it.
pub(super) struct Layout {
    weather: Weather,
    /// The pairs with a link, of which the first server dials.
    links: Vec<Pair>,
    /// The pairs that write to each other and follow each other, each listed in both orders.
    pub(super) friends: Vec<Pair>,
    /// The servers that have no friend, and so only forward.
    relays: Vec<&'static str>,
    /// Every bundle that was exported, with its addressee. Any may be imported late, or twice.
    bundles: Vec<(&'static str, Vec<u8>)>,
}

/// Runs one seed to its end, and gives the simulation as it was left.
pub fn random_mesh(seed: u64, weather: Weather) -> Sim {
    // The simulator is seeded with `seed` itself, so the complement gives the scenario other draws.
    let mut rng = fastrand::Rng::with_seed(!seed);
    let servers =
        &SERVERS[..rng.usize(3..=if weather == Weather::Rehearsal { 5 } else { SERVERS.len() })];
    let mut sim = Sim::apart(seed, servers);
    let layout = Some(lay_out(&mut sim, &mut rng, servers, weather));
    let workload = Workload::new(rng.fork());
    let trims = weather != Weather::Fair && rng.bool();
    let victim = (weather == Weather::Rehearsal).then(|| Victim::new(servers[0], &mut rng, trims));
    let mut scenario = Scenario { sim, workload, rng, servers, trims, victim, layout };
    // `None` means no sabotage: no server is given a deliberate bug.
    scenario.set_up(None);
    if weather == Weather::Fair {
        scenario.sim.heal_and_settle();
        for _ in 0..MOVES {
            scenario.work();
            let longest_us = scenario.pick(&[100, 3_000, 30_000, 300_000]);
            scenario.sim.run_for(Duration::from_micros(scenario.rng.u64(..longest_us)));
        }
    } else {
        scenario.make_moves();
        scenario.restore_relays();
    }
    // A hostile relay gives servers cause to refuse it, so the final check must allow refusals.
    let is_honest = weather != Weather::Hostile;
    scenario.finish(is_honest)
}

/// Chooses the links and the pairs of friends, and configures the servers for them.
fn lay_out(
    sim: &mut Sim,
    rng: &mut fastrand::Rng,
    servers: &'static [&'static str],
    weather: Weather,
) -> Layout {
    let count = servers.len();
    let mut links: Vec<Pair> =
        (1..count).map(|n| (servers[n], servers[rng.usize(n.saturating_sub(3)..n)])).collect();
    for _ in 0..rng.usize(..=count / 2) {
        let a = servers[rng.usize(..count)];
        let b = servers[rng.usize(..count)];
        if a != b && !links.contains(&(a, b)) && !links.contains(&(b, a)) {
            links.push((a, b));
        }
    }
    for (a, b) in links.iter() {
        sim.link(a, b);
    }
    // A server that recovers compares with all its peers, so it must be able to reach them.
    let mut pairs: Vec<Pair> = match weather {
        Weather::Rehearsal => servers[1..].iter().map(|other| (servers[0], *other)).collect(),
        _ => vec![(servers[0], servers[count - 1])],
    };
    pairs.extend(
        (0..rng.usize(..3)).map(|_| (servers[rng.usize(..count)], servers[rng.usize(..count)])),
    );
    let mut friends = Vec::new();
    for (a, b) in pairs {
        if a != b && !friends.contains(&(a, b)) {
            friends.extend([(a, b), (b, a)]);
            sim.befriend(a, b);
            for _ in 0..rng.usize(1..=2) {
                if let Some(way) = detour(rng, &links, a, b) {
                    sim.route(&way);
                }
            }
        }
    }
    for (a, b) in
        links.iter().flat_map(|(a, b)| [(*a, *b), (*b, *a)]).filter(|pair| !friends.contains(pair))
    {
        let follow: &[&str] = [&[][..], &["*"], &["logs/*"]][rng.usize(..3)];
        sim.configure_peer(a, b, |peer| peer.follow = patterns(follow));
    }
    let relays = servers
        .iter()
        .copied()
        .filter(|server| friends.iter().all(|(end, _)| end != server))
        .collect();
    Layout { weather, links, friends, relays, bundles: Vec::new() }
}

/// A shortest route between two servers that avoids their direct link, if there is one.
fn detour(
    rng: &mut fastrand::Rng,
    links: &[Pair],
    from: &'static str,
    to: &'static str,
) -> Option<Vec<&'static str>> {
    let mut steps: Vec<_> = links
        .iter()
        .flat_map(|(a, b)| [(*a, *b), (*b, *a)])
        .filter(|step| *step != (from, to))
        .collect();
    rng.shuffle(&mut steps);
    let mut ways = VecDeque::from([vec![from]]);
    let mut reached = vec![from];
    while let Some(way) = ways.pop_front() {
        for (_, next) in steps.iter().filter(|(at, _)| *at == way[way.len() - 1]) {
            if *next == to {
                return Some([&way[..], &[to]].concat());
            } else if !reached.contains(next) {
                reached.push(next);
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

impl Scenario {
    fn layout(&mut self) -> &mut Layout {
        self.layout.as_mut().expect("it is a mesh")
    }

    /// Picks a link, in either direction.
    fn link(&mut self) -> Pair {
        let links = self.layout().links.clone();
        let (a, b) = self.pick(&links);
        if self.rng.bool() { (a, b) } else { (b, a) }
    }

    /// Causes one random fault of a mesh, or passes a bundle.
    pub(super) fn mesh_fault(&mut self) {
        let (a, b) = self.link();
        let weather = self.layout().weather;
        let relays = self.layout().relays.clone();
        // Each arm's weight is its share of the 16 values. A value whose guard fails falls through
        // to the last arm and passes a bundle, as 15 always does.
        match self.rng.u8(..16) {
            0 | 1 => self.sim.power_cut(a),
            // This breaks the connections but leaves the path open, so the servers can redial.
            2 | 3 => self.sim.cut(a, b, PathState::Open),
            4 => self.partition(),
            5 | 6 => self.sim.world.network.mend(),
            7 | 8 if weather != Weather::Rehearsal && !relays.is_empty() => {
                let relay = self.pick(&relays);
                self.sim.wipe(relay);
            }
            9 => {
                let quota = self.pick(&[0, 3_000, 100_000, 1 << 30]);
                self.sim.configure(a, |settings| settings.relay_bytes = quota);
            }
            10 => self.sim.rotate(a),
            14 if weather != Weather::Rehearsal && relays.contains(&a) => {
                let (end, _) = self.pair();
                self.remove_and_add_again(a, end);
            }
            11..14 if weather == Weather::Hostile => self.replay_as_hostile_relay(a, b),
            _ => self.pass_a_bundle(),
        }
    }

    /// Splits the servers into two random sides, and cuts every link between the sides.
    fn partition(&mut self) {
        let side: Vec<_> = self.servers.iter().copied().filter(|_| self.rng.bool()).collect();
        let state = self.pick(&[PathState::Refusing, PathState::Swallowing]);
        for (a, b) in self
            .layout()
            .links
            .clone()
            .into_iter()
            .filter(|(a, b)| side.contains(a) != side.contains(b))
        {
            self.sim.cut(a, b, state);
        }
    }

    /// Exports a bundle, and imports that one or an older one, sometimes cut short.
    fn pass_a_bundle(&mut self) {
        let (from, to) = self.pair();
        let all = self.rng.u8(..5) == 0;
        let most = self.pick(&[0, 20_000, u64::MAX]);
        if let Some((file, _)) = self.sim.try_export(from, to, all, most) {
            self.layout().bundles.push((to, file));
        }
        let count = self.layout().bundles.len();
        if count > 0 {
            let at = if self.rng.bool() { count - 1 } else { self.rng.usize(..count) };
            let (to, file) = self.layout().bundles[at].clone();
            let length =
                if self.rng.u8(..4) == 0 { self.rng.usize(..file.len()) } else { file.len() };
            // The import may fail, since the file may be cut or the server stopped.
            let _ = self.sim.import(to, &file[..length]);
        }
    }

    /// Makes `relay` send `victim` signed traffic and gossip that has crossed any link, in any
    /// order, and sometimes with a bit flipped.
    fn replay_as_hostile_relay(&mut self, relay: &str, victim: &str) {
        let mut puppet = self.sim.take_over(relay, victim);
        for _ in 0..self.rng.usize(1..6) {
            let rng = &mut self.rng;
            let traffic = self.sim.traffic();
            let recent = |rng: &mut fastrand::Rng, count: usize| {
                let span = if rng.bool() { count } else { count.min(20) };
                (count > 0).then(|| count - 1 - rng.usize(..span))
            };
            let alter = |rng: &mut fastrand::Rng, bytes: &mut bytes::Bytes| {
                let mut altered = bytes.to_vec();
                altered[rng.usize(..bytes.len())] ^= if rng.bool() { 1 << rng.u8(..8) } else { 0 };
                *bytes = altered.into();
            };
            let mut items: Vec<_> = (0..20)
                .filter_map(|_| Some(traffic.items[recent(rng, traffic.items.len())?].clone()))
                .collect();
            let mut announcements: Vec<_> = (0..10)
                .filter_map(|_| {
                    Some(traffic.announcements[recent(rng, traffic.announcements.len())?].clone())
                })
                .collect();
            for bytes in items
                .iter_mut()
                .chain(announcements.iter_mut().map(|announcement| &mut announcement.encoded))
            {
                alter(rng, bytes);
            }
            puppet.pass_on(&mut self.sim, announcements);
            puppet.carry(&mut self.sim, items);
            self.sim.run_for(Duration::from_millis(self.rng.u64(..100)));
        }
    }

    /// Lets every relay read all streams again, since random moves may have narrowed its grants and
    /// it forwards only history that it may read. Then restarts the servers that only forward, with
    /// room on their disks, and ends the recovery of those that were wiped.
    fn restore_relays(&mut self) {
        self.sim.world.regrants_relays = true;
        for server in self.servers {
            self.sim.world.let_relays_read_all(&name(server));
        }
        for relay in self.layout().relays.clone() {
            self.sim.kill(relay);
            self.sim.fill_disk(relay, None);
            self.sim.start(relay);
            self.sim.input(relay, Input::FinishRecovery);
        }
    }
}
