//! The five real servers of the soak test, with their links and their streams.
//!
//! ```text
//! witness ---- north (members a, b and c)
//!    |        /  |
//!    +---- west--relay---- ship
//! ```
//!
//! north is a cluster: one server on three machines. The witness keeps north's role log, the record
//! of who holds its lease, and also orders and copies streams. Only the relay, which stores and
//! forwards for the others, has a link to ship. It serves north's history from a copy of its own,
//! and the rest from the traffic that it has stored.

use std::ops::{Index, IndexMut};
use std::{slice, thread};

use tidepost_tests::process::Server;
use tidepost_tests::proxy::Proxy;

use self::Process::{Member, Relay, Ship, West};
use crate::clusters::{Cluster, NAMES, SHORT, Witness};
use crate::init;

const SETTINGS: [&str; 3] = ["retention.keep_recent=200", "link.dead_after=3s", "api.wait=1s"];
const GRANTS: [&str; 2] = ["--read=soak/*", "--append=soak/*"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Process {
    Member(usize),
    Witness,
    West,
    Relay,
    Ship,
}

/// A server, as the processes that make it up.
pub(super) type Site = &'static [Process];

pub(super) const NORTH: Site = &[Member(0), Member(1), Member(2)];
const WITNESS: Site = &[Process::Witness];
const WEST: Site = &[West];
const RELAY: Site = &[Relay];
const SHIP: Site = &[Ship];
pub(super) const SITES: [Site; 5] = [NORTH, WITNESS, WEST, RELAY, SHIP];

/// The processes that live through the whole of a long run, so that their growth would show. The
/// member still takes and loses the role.
pub(super) const SPARED: [Process; 3] = [Member(2), Process::Witness, Relay];

pub(super) struct Stream {
    pub(super) name: &'static str,
    /// The servers that keep a copy, of which the first is the host.
    pub(super) copies: &'static [Site],
    pub(super) origins: &'static [Site],
}

pub(super) const STREAMS: [Stream; 4] = [
    Stream { name: "soak/orders@north", copies: &SITES, origins: &[NORTH, WITNESS, WEST, SHIP] },
    Stream {
        name: "soak/notes@witness",
        copies: &[WITNESS, NORTH, WEST],
        origins: &[WITNESS, NORTH, WEST],
    },
    Stream {
        name: "soak/stock@west",
        copies: &[WEST, NORTH, WITNESS, SHIP],
        origins: &[WEST, WITNESS, SHIP],
    },
    Stream { name: "soak/log@ship", copies: &[SHIP, NORTH, WEST], origins: &[SHIP, NORTH] },
];

impl Process {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        SITES.into_iter().flatten().copied()
    }

    pub(super) fn name(self) -> String {
        match self {
            Member(n) => format!("north/{}", NAMES[n]),
            _ => format!("{self:?}").to_lowercase(),
        }
    }
}

pub(super) struct Federation {
    pub(super) north: Cluster,
    witness: Witness,
    west: Server,
    relay: Server,
    ship: Server,
    /// For each pair of peers with a link, a proxy to each process of the one that is dialled.
    between_peers: Vec<Vec<Proxy>>,
    /// The proxies by which the coordinator reaches each member.
    to_members: Vec<Proxy>,
}

impl Federation {
    /// Starts every process, and returns once the streams have been made at their hosts.
    pub(super) fn start() -> Self {
        let (witness, [west, relay, ship]) =
            (Witness::start(), ["west", "relay", "ship"].map(init));
        let north = Cluster::of(NORTH.len(), &witness.roles, SHORT);
        let to_members = (0..NORTH.len()).map(|member| north[member].proxy_to("cluster")).collect();
        let mut all =
            Self { north, witness, west, relay, ship, between_peers: Vec::new(), to_members };
        for (dialler, dialled) in [(WITNESS, NORTH), (WEST, NORTH), (WEST, WITNESS)] {
            all.link(dialler, dialled, &[]);
        }
        for end in [NORTH, WEST, SHIP] {
            all.link(RELAY, end, &["--relay"]);
        }
        for (one, other) in [(Ship, West), (West, Ship), (Ship, Member(0)), (Member(0), Ship)] {
            all[one].add_peer(&all[other], &[&GRANTS[..], &["--via=relay"]].concat());
        }
        for end in ["west", "ship"] {
            all.relay.ok(&["peer", "set", end, "--clear", "follow"]);
        }
        for process in Process::all() {
            // A process that runs already was started without the settings.
            if all[process].is_running() {
                all[process].stop();
            }
            all.launch(process);
        }
        for stream in STREAMS {
            all[all.serving(stream.copies[0])].ok(&["create", stream.name]);
        }
        all
    }

    /// Makes two servers peers. `flags` are what the dialled server is told about the dialler.
    fn link(&mut self, dialler: Site, dialled: Site, flags: &[&str]) {
        let proxies: Vec<_> = dialled.iter().map(|process| self[*process].proxy()).collect();
        let addresses: Vec<_> =
            proxies.iter().map(|proxy| format!("--address={}", proxy.address())).collect();
        let (dialler, dialled) = (&self[dialler[0]], &self[dialled[0]]);
        dialler.add_peer(
            dialled,
            &addresses.iter().map(String::as_str).chain(GRANTS).collect::<Vec<_>>(),
        );
        dialled.add_peer(dialler, &[&GRANTS, flags].concat());
        self.between_peers.push(proxies);
    }

    /// Starts a process, and returns once it listens, which is before it has opened its data.
    pub(super) fn launch(&mut self, process: Process) {
        let advertise = match process {
            Member(n) => Some(format!("cluster.advertise={}", self.to_members[n].address())),
            _ => None,
        };
        self[process].launch(&SETTINGS.into_iter().chain(advertise.as_deref()).collect::<Vec<_>>());
    }

    /// Waits until a process of this server is ready.
    pub(super) fn serving(&self, site: Site) -> Process {
        if site == NORTH {
            return Member(self.north.coordinator());
        }
        self[site[0]].wait_for_state("ready");
        site[0]
    }

    /// Every way that can be cut: between peers, to a member, and to the role log.
    pub(super) fn links(&self) -> Vec<&[Proxy]> {
        let in_the_cluster =
            self.to_members.iter().chain([&self.witness.proxy]).map(slice::from_ref);
        self.between_peers.iter().map(Vec::as_slice).chain(in_the_cluster).collect()
    }

    pub(super) fn assert_alive(&mut self) {
        Process::all().for_each(|process| self[process].assert_alive());
    }
}

/// Keeps the files of a failed run, since a failure that took long to come may not come again.
impl Drop for Federation {
    fn drop(&mut self) {
        for process in Process::all().filter(|_| thread::panicking()) {
            eprintln!(
                "the files of {} are kept in {}",
                process.name(),
                self[process].keep_files().display()
            );
        }
    }
}

impl Index<Process> for Federation {
    type Output = Server;

    fn index(&self, process: Process) -> &Server {
        match process {
            Member(n) => &self.north[n],
            Process::Witness => &self.witness.server,
            West => &self.west,
            Relay => &self.relay,
            Ship => &self.ship,
        }
    }
}

impl IndexMut<Process> for Federation {
    fn index_mut(&mut self, process: Process) -> &mut Server {
        match process {
            Member(n) => &mut self.north[n],
            Process::Witness => &mut self.witness.server,
            West => &mut self.west,
            Relay => &mut self.relay,
            Ship => &mut self.ship,
        }
    }
}
