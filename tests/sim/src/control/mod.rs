//! [`Sim`], the handle by which a test drives a simulation. It names servers by strings, does no
//! real I/O, and panics on anything unexpected. Virtual time passes only inside a method that runs
//! the simulation or waits for something, so a test's other calls all happen at one moment.
//!
//! This file starts servers, submits writes and lets time pass. The other files add methods:
//!
//! - `observe` reads a server's state, `ledger` an example application's, and `clocks` its time.
//! - `search` finds where a server's disk still has a record.
//! - `faults` crashes servers and breaks disks and links, and `puppet` plays a hostile peer.
//! - `operator` and `history` do what an operator does to queues and to stored records.
//! - `advice` reads a server's findings, and carries out their remedies.
//! - `replacement` loses a site with its key, and replaces it by an invite.
//! - `mesh` sets up servers that have no direct link, and `cluster` one server on several machines.
//! - `settle` ends all faults, and requires that every queue drains.
//!
//! A method that submits a write or excuses a loss must first tell the checker, which otherwise
//! cannot follow the write, or takes the loss for a bug.

mod advice;
mod clocks;
mod cluster;
mod faults;
mod history;
mod ledger;
mod mesh;
mod observe;
mod operator;
mod puppet;
mod replacement;
mod search;
mod settle;

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_replicator::protocol::{Input, Ticket};
use tidepost_replicator::{PeerSettings, Settings, Submission};
use tidepost_wire::{Grants, Place, SecretKey, StreamRef};

pub use self::cluster::MachineImage;
pub use self::faults::Snapshot;
pub use self::puppet::Puppet;
use crate::base::clocks::Clocks;
use crate::base::network::Path;
use crate::base::sabotage::Sabotage;
use crate::base::submissions::{append, name, patterns};
use crate::checker::promise;
use crate::world::{Server, World};

/// How long anything may take that a test waits for, in virtual time.
const PATIENCE: Duration = Duration::from_secs(3600);

/// A simulation of some servers, each of which is configured as a peer of all the others.
pub struct Sim {
    pub(crate) world: World,
    /// The number of tickets given out. A ticket pairs a request with its reply.
    tickets: u64,
    /// The ends of the damaged parts of streams whose hosts have accepted their loss.
    written_off: BTreeSet<(StreamRef, Place)>,
}

impl Sim {
    /// Starts the servers. Each dials all the others, lets them read and write all its streams, and
    /// follows (copies) all of theirs.
    pub fn seeded(seed: u64, servers: &[&str]) -> Self {
        Self::with_peers(seed, servers, |name, peer| {
            peer.addresses = vec![name.into()];
            peer.grants =
                Grants { read: patterns(&["*"]), append: Vec::new(), write: patterns(&["*"]) };
        })
    }

    /// Starts the servers with new keys. `set_up` fills in the settings that each has for the named
    /// peer.
    fn with_peers(seed: u64, servers: &[&str], set_up: impl Fn(&str, &mut PeerSettings)) -> Self {
        let mut world = World::new(seed);
        let keys: Vec<_> = servers
            .iter()
            .map(|_| SecretKey::from_seed(std::array::from_fn(|_| world.rng.u8(..))))
            .collect();
        for (server, key) in servers.iter().zip(&keys) {
            let mut settings = Settings::new(name(server));
            for (peer, key) in servers.iter().zip(&keys).filter(|(peer, _)| *peer != server) {
                let mut peer_settings = PeerSettings::new(key.public());
                set_up(peer, &mut peer_settings);
                settings.peers.insert(name(peer), peer_settings);
            }
            let clocks = Clocks::new(world.rng.u64(..));
            world.servers.insert(name(server), Server::new(key.clone(), settings, clocks));
        }
        for server in servers.iter() {
            world.start(&name(server));
        }
        Self { world, tickets: 0, written_off: BTreeSet::new() }
    }

    /// Changes a server's settings, as a reload does.
    pub fn configure(&mut self, server: &str, change: impl FnOnce(&mut Settings)) {
        change(&mut self.world.server(&name(server)).settings);
        self.world.reload(&name(server));
    }

    /// Changes a server's settings for one peer, as a reload does.
    pub fn configure_peer(
        &mut self,
        server: &str,
        peer: &str,
        change: impl FnOnce(&mut PeerSettings),
    ) {
        self.configure(server, |settings| change(settings.peers.get_mut(&name(peer)).unwrap()));
    }

    /// The network path between two machines, whose speed, delay and state a test may change.
    pub fn path(&mut self, a: &str, b: &str) -> &mut Path {
        self.world.network.path(&name(a), &name(b))
    }

    /// Sets the most time that one of the server's commits takes.
    pub fn set_sync_time(&mut self, server: &str, time: Duration) {
        self.world.server(&name(server)).sync_time = time;
    }

    /// Sets whether a host commits a write in the transaction that queues it. With `false`, every
    /// write takes the eight steps one by one, as it does behind a backlog.
    pub fn set_commits_on_arrival(&mut self, commits_on_arrival: bool) {
        self.world.tuning.commits_on_arrival = commits_on_arrival;
        for core in self.world.servers.values_mut().filter_map(|server| server.core.as_mut()) {
            core.set_tuning(self.world.tuning);
        }
    }

    /// Plants a bug at a server. A bug in the settings takes effect at its next start or reload.
    pub fn sabotage(&mut self, server: &str, sabotage: Sabotage) {
        self.world.server(&name(server)).disk.files().set_sabotage(Some(sabotage));
    }

    /// Hands a running server some submissions at one moment.
    pub fn submit_all(
        &mut self,
        server: &str,
        submissions: impl IntoIterator<Item = Submission>,
    ) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        for submission in submissions {
            let ticket = self.ticket();
            tickets.push(ticket);
            self.world.checker.submitted(ticket, &submission, self.world.now);
            self.world.give(&name(server), Input::Submit(vec![(ticket, submission)]));
        }
        self.world.turn(&name(server));
        tickets
    }

    /// Submits, and runs until the server has answered.
    pub fn submit(
        &mut self,
        server: &str,
        submission: Submission,
    ) -> tidepost_replicator::protocol::Reply {
        let ticket = self.submit_all(server, [submission])[0];
        self.run_until("a reply", |sim| sim.reply(ticket).is_some());
        self.world.replies[&ticket].clone()
    }

    /// Appends each text as a write of its own, and runs until all are answered.
    pub fn append(
        &mut self,
        server: &str,
        stream: &str,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) {
        let tickets =
            self.submit_all(server, texts.into_iter().map(|text| append(stream, text.as_ref())));
        self.run_until("replies", |sim| {
            tickets.iter().rev().all(|ticket| sim.reply(*ticket).is_some())
        });
    }

    /// Gives a running server's state machine a raw input, and a turn to act on it. The checker is
    /// not told of the input.
    pub fn input(&mut self, server: &str, input: Input) {
        self.world.input(&name(server), input);
    }

    /// Runs for this much virtual time.
    pub fn run_for(&mut self, time: Duration) {
        let limit = self.world.now + time;
        while self.world.step(limit) {}
    }

    /// Runs until `done`, which has to come within an hour of virtual time.
    pub fn run_until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        let limit = self.world.now + PATIENCE;
        while !done(self) {
            promise!(7, self.world.step(limit), "{what} did not come: {:#?}", self.statuses());
        }
    }

    /// Runs until every link that either side dials is up.
    pub fn run_until_linked(&mut self) {
        self.run_until("the links", |sim| {
            sim.statuses().iter().all(|status| sim.links_are_up(status))
        });
    }
}
