//! The seeded simulator: real queue and protocol code, over a disk that loses or tears unsynced
//! writes and a network that cuts, delays and repeats. One seed replays a whole run.
//!
//! A [`Sim`] panics at the first step that breaks a promise.

mod checker;
mod clocks;
mod cluster;
mod dialling;
mod disk;
mod faults;
mod ledger;
mod mesh;
mod network;
mod observe;
mod operator;
mod puppet;
mod random;
mod traffic;
mod upkeep;
mod workload;
mod world;

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Ticket};
use tidepost_replicator::{PeerSettings, Settings, Submission};
use tidepost_wire::{Change, ContentType, Grants, Pattern, Records, SecretKey, ServerName};

use self::checker::promise;
use self::clocks::Clocks;
pub use self::clocks::YEAR;
pub use self::cluster::{MachineImage, WITNESS};
pub use self::disk::Sabotage;
pub use self::faults::Snapshot;
pub use self::ledger::{GLASS, create_ledger, movements, stock_as, with_stock};
pub use self::network::{Path, PathState};
pub use self::puppet::Puppet;
pub use self::random::{Weather, random_cluster, random_mesh, random_rehearsal, random_run};
pub use self::traffic::{Identity, Traffic};
use self::world::{Server, World};

/// How long anything may take that a test waits for, in virtual time.
const PATIENCE: Duration = Duration::from_secs(3600);

/// Some servers, each a peer of all the others.
pub struct Sim {
    world: World,
    tickets: u64,
}

fn name(text: &str) -> ServerName {
    text.parse().unwrap()
}

pub fn patterns(texts: &[&str]) -> Vec<Pattern> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// Text that compresses only a little.
pub fn noise(seed: u64, length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| rng.alphanumeric()).take(length).collect()
}

/// An append of one JSON string, which creates the stream if it is missing.
pub fn append(stream: &str, text: &str) -> Submission {
    let records = Records::json(serde_json::to_vec(text).unwrap().into()).unwrap();
    let change = Change::Append { content_type: ContentType::json(), create: true, close: false };
    Submission::new(stream.parse().unwrap(), change, records)
}

/// The same, to a stream that must exist.
pub fn append_only(stream: &str, text: &str) -> Submission {
    let mut submission = append(stream, text);
    submission.change = Change::Append { content_type: ContentType::json(), create: false, close: false };
    submission
}

/// A change with no records.
pub fn change(stream: &str, change: Change) -> Submission {
    Submission::new(stream.parse().unwrap(), change, Records::none())
}

impl Sim {
    /// Starts the servers. Each dials all the others, grants them everything and follows them.
    pub fn seeded(seed: u64, servers: &[&str]) -> Self {
        Self::with_peers(seed, servers, |name, peer| {
            peer.addresses = vec![name.into()];
            peer.grants = Grants { read: patterns(&["*"]), append: Vec::new(), write: patterns(&["*"]) };
        })
    }

    fn with_peers(seed: u64, servers: &[&str], set_up: impl Fn(&str, &mut PeerSettings)) -> Self {
        let mut world = World::new(seed);
        let keys: Vec<_> =
            servers.iter().map(|_| SecretKey::from_seed(std::array::from_fn(|_| world.rng.u8(..)))).collect();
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
        servers.iter().for_each(|server| world.start(&name(server)));
        Self { world, tickets: 0 }
    }

    /// Changes a server's settings, as a reload does.
    pub fn configure(&mut self, server: &str, change: impl FnOnce(&mut Settings)) {
        let settings = &mut self.world.server(&name(server)).settings;
        change(settings);
        let settings = Box::new(settings.clone());
        self.world.input(&name(server), Input::Configure(settings));
    }

    pub fn configure_peer(&mut self, server: &str, peer: &str, change: impl FnOnce(&mut PeerSettings)) {
        self.configure(server, |settings| change(settings.peers.get_mut(&name(peer)).unwrap()));
    }

    pub fn path(&mut self, a: &str, b: &str) -> &mut Path {
        self.world.network.path(&name(a), &name(b))
    }

    /// Sets the most time that one of the server's commits takes.
    pub fn set_sync_time(&mut self, server: &str, time: Duration) {
        self.world.server(&name(server)).sync_time = time;
    }

    pub fn sabotage(&mut self, server: &str, sabotage: Sabotage) {
        self.world.server(&name(server)).disk.sabotage(sabotage);
    }

    /// Hands a running server some submissions at one moment.
    pub fn submit_all(&mut self, server: &str, submissions: impl IntoIterator<Item = Submission>) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        for submission in submissions {
            self.tickets += 1;
            tickets.push(Ticket(self.tickets));
            self.world.checker.submitted(Ticket(self.tickets), &submission);
            self.world.give(&name(server), Input::Submit(vec![(Ticket(self.tickets), submission)]));
        }
        self.world.turn(&name(server));
        tickets
    }

    /// Submits, and runs until the server has answered.
    pub fn submit(&mut self, server: &str, submission: Submission) -> tidepost_replicator::protocol::Reply {
        let ticket = self.submit_all(server, [submission])[0];
        self.run_until("a reply", |sim| sim.reply(ticket).is_some());
        self.world.replies[&ticket].clone()
    }

    /// Appends each text as a delta of its own, and runs until all are answered.
    pub fn append(&mut self, server: &str, stream: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) {
        let tickets = self.submit_all(server, texts.into_iter().map(|text| append(stream, text.as_ref())));
        self.run_until("replies", |sim| tickets.iter().rev().all(|ticket| sim.reply(*ticket).is_some()));
    }

    pub fn input(&mut self, server: &str, input: Input) {
        self.world.input(&name(server), input);
    }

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

    pub fn run_until_linked(&mut self) {
        self.run_until("the links", |sim| sim.statuses().iter().all(|status| sim.links_are_up(status)));
    }

    /// Ends all faults, runs until every queue has drained, and checks all that must then hold.
    pub fn heal_and_settle(&mut self) {
        self.world.trap = None;
        self.world.network.mend();
        self.world.servers.values().for_each(|server| server.disk.set_free_bytes(None));
        // Whoever is stopping has stopped by then.
        self.run_for(Duration::from_secs(1));
        let names: Vec<_> = self.world.servers.keys().cloned().collect();
        for name in &names {
            self.world.server(name).meddler = None;
            self.world.start(name);
            self.world.measure(name);
            self.world.input(name, Input::Pause(false));
            names.iter().for_each(|peer| self.world.input(name, Input::Hold(peer.clone(), false)));
        }
        let limit = self.world.now + PATIENCE;
        let mut calm_rounds = 0;
        // Twice in a row, since a link may seem up for a while after its other end has gone.
        while calm_rounds < 2 {
            promise!(7, self.world.now < limit, "the queues do not drain: {:#?}", self.statuses());
            self.run_for(Duration::from_secs(if calm_rounds == 0 { 1 } else { 40 }));
            calm_rounds = if self.queues_are_empty() { calm_rounds + 1 } else { 0 };
        }
        self.world.checker.settled(self.world.servers.iter().map(|(name, server)| (name, &server.disk)));
        names.iter().for_each(|name| self.check_copies(name));
    }
}
