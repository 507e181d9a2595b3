//! Tests of clusters of real processes, and their shared setup. A cluster is one server, here
//! north, that runs on the members a, b and c. The coordinator serves, the standbys copy it, and a
//! role log at a witness server or in etcd records who holds the lease. A failover must lose no
//! acknowledged write, and a replaced coordinator must acknowledge nothing.
//!
//! - `failover` and `etcd` lose the coordinator, and `realigning` brings members back.
//! - `operating` covers an operator's commands, and `mistakes` those that must fail.
//! - `sharing` covers the settings and keys that members share.
//! - `twins` runs two copies of one member, and `workers` keeps an application's lease in a
//!   cluster.

mod etcd;
mod failover;
mod mistakes;
mod operating;
mod realigning;
mod sharing;
mod twins;
mod workers;

use std::ops::{Index, IndexMut};
use std::path::Path;

use reqwest::Method;
use serde_json::{Value, json};
use tidepost_tests::process::{ANY_MEMBER_PORTS, ANY_PORT, Ran, Server, wait_for, wait_until};
use tidepost_tests::proxy::Proxy;

use crate::{init, program};

pub(crate) const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// `SHORT` is the lease for tests that wait for one to run out, and `LONG` for tests in which none
/// should.
pub(crate) const SHORT: &str = "3s";
pub(crate) const LONG: &str = "12s";
const NOTES: &str = "notes@north";

/// A role log, with what a member needs to use it.
#[derive(Clone, Default)]
pub(crate) struct Roles {
    url: String,
    token: String,
    /// The flags that `cluster init` and `cluster join` both get.
    flags: Vec<String>,
    /// The file with the role log's CA, which only `cluster init` gets.
    ca: Option<String>,
}

/// A running server that keeps a role log, behind a port that outlasts its restarts.
pub(crate) struct Witness {
    pub(crate) server: Server,
    pub(crate) roles: Roles,
    pub(crate) proxy: Proxy,
}

impl Witness {
    pub(crate) fn start() -> Self {
        let mut server = init("witness");
        let token = server
            .ok(&["token", "add", "north", "--read", "roles", "--append", "roles"])
            .trim()
            .into();
        server.start(&[]);
        let proxy = server.proxy_to("api");
        Self {
            server,
            roles: Roles {
                url: format!("http://{}/v1/stream/roles", proxy.address()),
                token,
                ..Roles::default()
            },
            proxy,
        }
    }
}

impl Roles {
    fn run(&self, server: &Server, arguments: &[&[&str]]) -> Ran {
        Ran::of(
            server
                .command(&arguments.concat())
                .args(&self.flags)
                .env("TIDEPOST_ROLES_TOKEN", &self.token)
                .spawn()
                .unwrap(),
        )
    }

    fn init(&self, server: &Server, flags: &[&str]) -> Ran {
        let ca: Vec<_> = self.ca.iter().flat_map(|ca| ["--roles-ca", ca]).collect();
        self.run(
            server,
            &[
                &[
                    "cluster",
                    "init",
                    "--member",
                    "a",
                    "--cluster-listen",
                    ANY_PORT,
                    "--roles",
                    &self.url,
                ],
                &ca,
                flags,
            ],
        )
    }

    fn join(&self, server: &Server, invite: &str, flags: &[&str]) -> Ran {
        self.run(server, &[&["cluster", "join", invite.trim()], &ANY_MEMBER_PORTS, flags])
    }
}

fn vacant(name: &str) -> Server {
    Server::vacant(None, &program(), name)
}

pub(crate) fn view(member: &Server) -> Value {
    member.get("/v1/admin/cluster")
}

/// Hands the role to a member. A member that has restarted stays in sync, but can take the role
/// only once it is linked again.
pub(crate) fn hand_over(coordinator: &Server, to: &str) {
    let is_fit = |member: &Value| {
        member["name"] == to && member["in_sync"] == true && member["link"] == "up"
    };
    wait_until(&format!("{to} to be linked"), || {
        view(coordinator)["members"].as_array().unwrap().iter().any(is_fit)
    });
    coordinator.ok(&["cluster", "handover", to]);
}

fn probe(member: &Server, path: &str) -> u16 {
    member.anonymous(Method::GET, "metrics", path).send().unwrap().status().as_u16()
}

pub(crate) struct Cluster {
    members: Vec<Server>,
    roles: Roles,
}

impl Cluster {
    /// Starts a cluster of this size, and returns once all members are in sync.
    pub(crate) fn of(size: usize, roles: &Roles, lease: &str) -> Self {
        Self::from(init("north"), size, roles, lease)
    }

    /// Makes a cluster of `first`. The other members run the same program as it does.
    pub(crate) fn from(mut first: Server, size: usize, roles: &Roles, lease: &str) -> Self {
        roles.init(&first, &["--lease", lease]).expect(0, "is now a cluster");
        first.start(&[]);
        let mut cluster = Self { members: vec![first], roles: roles.clone() };
        (1..size).for_each(|_| cluster.add());
        cluster.wait_for_in_sync(&NAMES[..size]);
        cluster
    }

    fn add(&mut self) {
        self.add_in(None);
    }

    /// Starts a further member, with its directory in `parent`.
    pub(crate) fn add_in(&mut self, parent: Option<&Path>) {
        let name = NAMES[self.members.len()];
        let mut member = Server::vacant(parent, self[0].program(), name);
        let invite = self[self.coordinator()].ok(&["cluster", "invite", name]);
        self.roles.join(&member, &invite, &[]).expect(0, "is now the member");
        member.start(&[]);
        self.members.push(member);
    }

    /// Waits until one of the members that run is serving.
    pub(crate) fn coordinator(&self) -> usize {
        self.coordinator_among(&(0..self.members.len()).collect::<Vec<_>>())
    }

    fn coordinator_among(&self, members: &[usize]) -> usize {
        let serves = |n: &usize| self[*n].is_running() && self[*n].status()["state"] == "ready";
        wait_for("a coordinator", || members.iter().copied().find(serves))
    }

    pub(crate) fn wait_for_in_sync(&self, names: &[&str]) {
        wait_until(&format!("{names:?} to be in sync"), || {
            view(&self[self.coordinator()])["in_sync"] == json!(names)
        });
    }

    pub(crate) fn append(&self, record: &str) {
        self[self.coordinator()].ok(&["append", NOTES, "--create", record]);
    }

    /// What the copy of this member holds, as it shows once it has the role.
    pub(crate) fn read_at(&self, member: usize) -> String {
        if self.coordinator() != member {
            hand_over(&self[self.coordinator()], NAMES[member]);
        }
        assert_eq!(view(&self[member])["state"], "coordinator");
        self[member].ok(&["verify"]);
        self[member].ok(&["read", NOTES])
    }

    /// Makes `remote` a peer that dials every member, and is granted everything.
    fn peer_with(&self, remote: &Server) -> Vec<Proxy> {
        let proxies: Vec<_> = self.members.iter().map(Server::proxy).collect();
        let addresses: Vec<_> =
            proxies.iter().map(|proxy| format!("--address={}", proxy.address())).collect();
        self[0].add_peer(remote, &["--read", "*", "--write", "*"]);
        remote.add_peer(&self[0], &addresses.iter().map(String::as_str).collect::<Vec<_>>());
        proxies
    }
}

impl Index<usize> for Cluster {
    type Output = Server;

    fn index(&self, member: usize) -> &Server {
        &self.members[member]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, member: usize) -> &mut Server {
        &mut self.members[member]
    }
}
