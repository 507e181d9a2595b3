//! A real etcd of three members on loopback, for the tests that keep a cluster's lease in etcd. The
//! program is found on `PATH`, and its data lies in a temporary directory. The members are killed
//! when the [`Etcd`] is dropped. Snapshots need etcd's own tools on `PATH` too.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use data_encoding::BASE64;
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::command::send_signal;
use super::{ANY_PORT, Authority, wait_for, wait_for_ok};

const MEMBERS: usize = 3;
/// The attempts to start, since another test may take a port between its choice and etcd's start.
const TRIES: usize = 5;

/// A running etcd. Its members are killed when it is dropped.
pub struct Etcd {
    members: Vec<Child>,
    /// Where each member listens for clients.
    addresses: Vec<SocketAddr>,
    /// Where each member listens for the others.
    peers: Vec<SocketAddr>,
    /// The flags that all members get.
    flags: Vec<String>,
    scratch: TempDir,
    /// The test's own client, which has a certificate if etcd uses TLS.
    http: Client,
    scheme: &'static str,
    /// Whether the test's own calls must log in, which they do as root.
    has_users: bool,
}

/// The TLS between etcd and its clients.
#[derive(Clone, Copy)]
struct Tls<'a> {
    authority: &'a Authority,
    /// Whether a client must show a certificate from the authority.
    checks_clients: bool,
}

impl Etcd {
    /// Starts etcd, and returns once every member is healthy.
    pub fn start() -> Self {
        Self::start_as(None)
    }

    /// Like [`Etcd::start`], with TLS for its clients.
    pub fn start_with_tls(authority: &Authority) -> Self {
        Self::start_as(Some(Tls { authority, checks_clients: false }))
    }

    /// Like [`Etcd::start_with_tls`], and every client needs a certificate from the authority.
    pub fn start_for_certified_clients(authority: &Authority) -> Self {
        Self::start_as(Some(Tls { authority, checks_clients: true }))
    }

    fn start_as(tls: Option<Tls>) -> Self {
        let mut log = String::new();
        for _ in 0..TRIES {
            let mut etcd = Self::launch(tls);
            if etcd.becomes_healthy() {
                return etcd;
            }
            log = etcd.log();
        }
        panic!("etcd did not start: {log}");
    }

    /// Spawns the members on ports that were free a moment ago.
    fn launch(tls: Option<Tls>) -> Self {
        let listeners = [(); 2 * MEMBERS].map(|()| TcpListener::bind(ANY_PORT).unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap());
        let (clients, peers) = ports.split_at(MEMBERS);
        let mut etcd = Self {
            members: Vec::new(),
            addresses: clients.into(),
            peers: peers.into(),
            // The least cost of hashing a password keeps logins quick on a busy machine.
            flags: vec!["--bcrypt-cost=4".into()],
            scratch: TempDir::new().unwrap(),
            http: client(tls),
            scheme: if tls.is_some() { "https" } else { "http" },
            has_users: false,
        };
        if let Some(Tls { authority, checks_clients }) = tls {
            let (certificate, key) = authority.certify(None);
            let mut files = vec![("cert-file", certificate), ("key-file", key)];
            if checks_clients {
                files.push(("trusted-ca-file", authority.pem()));
                etcd.flags.push("--client-cert-auth".into());
            }
            for (flag, pem) in files {
                fs::write(etcd.scratch.path().join(flag), pem).unwrap();
                etcd.flags.push(format!("--{flag}={flag}"));
            }
        }
        etcd.spawn_members();
        etcd
    }

    /// The flags that give a member its place, which a restore takes too.
    fn identity(&self, member: usize) -> [String; 4] {
        let all: Vec<_> =
            self.peers.iter().enumerate().map(|(n, peer)| format!("m{n}=http://{peer}")).collect();
        [
            format!("--name=m{member}"),
            format!("--data-dir=m{member}"),
            format!("--initial-cluster={}", all.join(",")),
            format!("--initial-advertise-peer-urls=http://{}", self.peers[member]),
        ]
    }

    /// A command that runs in the directory with the members' files.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.scratch.path()).stdin(Stdio::null());
        command
    }

    fn spawn_members(&mut self) {
        for n in 0..MEMBERS {
            let client = format!("{}://{}", self.scheme, self.addresses[n]);
            let mut command = self.command("etcd");
            command.args(&self.flags).args(self.identity(n));
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.arg(format!("--listen-peer-urls=http://{}", self.peers[n]));
            let log = File::create(self.scratch.path().join(format!("{n}.log"))).unwrap();
            command.stdout(Stdio::null()).stderr(log);
            self.members.push(command.spawn().expect("etcd is on PATH; .ci/etcd installs it"));
        }
    }

    fn kill_members(&mut self) {
        for mut member in self.members.drain(..) {
            let _ = member.kill().and_then(|()| member.wait());
        }
    }

    /// Saves a snapshot with `etcdctl`, in place of any earlier one. etcd must have no TLS.
    pub fn save_snapshot(&self) -> PathBuf {
        // A read makes the member apply all that has been committed.
        wait_for_ok(|| self.read_at(0));
        let path = self.scratch.path().join("snapshot.db");
        let mut command = self.command("etcdctl");
        command.arg(format!("--endpoints=http://{}", self.addresses[0]));
        command.args(self.has_users.then_some("--user=root:root"));
        run(command.args(["--dial-timeout=60s", "snapshot", "save"]).arg(&path));
        path
    }

    /// Kills all members, and starts them at the same addresses with only the snapshot's data.
    pub fn restore(&mut self, snapshot: &Path) {
        // etcdutl came with etcd 3.5, and etcdctl cannot restore since 3.6.
        let has_etcdutl = self.command("etcdutl").arg("version").output().is_ok();
        let tool = if has_etcdutl { "etcdutl" } else { "etcdctl" };
        let mut log = String::new();
        for _ in 0..TRIES {
            self.kill_members();
            for n in 0..MEMBERS {
                fs::remove_dir_all(self.scratch.path().join(format!("m{n}"))).unwrap();
                let mut command = self.command(tool);
                run(command.args(["snapshot", "restore"]).arg(snapshot).args(self.identity(n)));
            }
            self.spawn_members();
            if self.becomes_healthy() {
                return;
            }
            log = self.log();
        }
        panic!("etcd did not start from its snapshot: {log}");
    }

    fn read_at(&self, member: usize) -> Result<Value, String> {
        self.call_member(member, "kv/range", &json!({ "key": "AA==" }))
    }

    /// Waits until every member answers a read. Returns false if a member has ended.
    fn becomes_healthy(&mut self) -> bool {
        wait_for("etcd to be healthy", || {
            if self.members.iter_mut().any(|member| member.try_wait().unwrap().is_some()) {
                return Some(false);
            }
            (0..MEMBERS).all(|member| self.read_at(member).is_ok()).then_some(true)
        })
    }

    fn post(
        &self,
        member: usize,
        path: &str,
        body: &Value,
        token: Option<&str>,
    ) -> Result<Value, String> {
        let url = format!("{}://{}/v3/{path}", self.scheme, self.addresses[member]);
        let mut request = self.http.post(url).json(body);
        if let Some(token) = token {
            request = request.header("authorization", token);
        }
        let answer = request.send().map_err(|error| format!("{error:?}"))?;
        let is_success = answer.status().is_success();
        let text = answer.text().map_err(|error| error.to_string())?;
        if is_success { Ok(serde_json::from_str(&text).unwrap()) } else { Err(text) }
    }

    fn call_member(&self, member: usize, path: &str, body: &Value) -> Result<Value, String> {
        if !self.has_users {
            return self.post(member, path, body, None);
        }
        let root = json!({ "name": "root", "password": "root" });
        let login = self.post(member, "auth/authenticate", &root, None)?;
        self.post(member, path, body, login["token"].as_str())
    }

    /// Calls the JSON gateway with all rights, at one member after another until that succeeds.
    pub fn call(&self, path: &str, body: Value) -> Value {
        let mut members = (0..MEMBERS).cycle();
        wait_for_ok(|| self.call_member(members.next().unwrap(), path, &body))
    }

    /// Turns authentication on, with a user who may read and write only `key`.
    pub fn require_user(&mut self, user: &str, password: &str, key: &str) {
        for (name, password) in [("root", "root"), (user, password)] {
            self.call("auth/user/add", json!({ "name": name, "password": password }));
            self.call("auth/role/add", json!({ "name": name }));
            self.call("auth/user/grant", json!({ "user": name, "role": name }));
        }
        let permission = json!({ "permType": "READWRITE", "key": BASE64.encode(key.as_bytes()) });
        self.call("auth/role/grant", json!({ "name": user, "perm": permission }));
        self.call("auth/enable", json!({}));
        self.has_users = true;
    }

    /// The number of changes that etcd has ever stored.
    pub fn revision(&self) -> u64 {
        let answer = self.call("kv/range", json!({ "key": "AA==" }));
        answer["header"]["revision"].as_str().unwrap().parse().unwrap()
    }

    /// Makes etcd discard every value but the newest of each key.
    pub fn compact(&self) {
        self.call("kv/compaction", json!({ "revision": self.revision(), "physical": true }));
    }

    /// The member that leads etcd.
    pub fn leader(&self) -> usize {
        let leads = |member: &usize| {
            let status = self.call_member(*member, "maintenance/status", &json!({}));
            status.is_ok_and(|status| status["leader"] == status["header"]["member_id"])
        };
        wait_for("etcd to have a leader", || (0..MEMBERS).find(leads))
    }

    /// The URL of a role log (the record of who holds a lease) under this key. It lists the members
    /// in order.
    pub fn url(&self, key: &str) -> String {
        let addresses: Vec<_> = self.addresses.iter().map(SocketAddr::to_string).collect();
        format!("etcd://{}/{key}", addresses.join(","))
    }

    /// Where a member listens for clients. Members are numbered from 0.
    pub fn address(&self, member: usize) -> SocketAddr {
        self.addresses[member]
    }

    pub fn signal(&self, member: usize, signal: Signal) {
        send_signal(&self.members[member], signal);
    }

    /// Sends a member SIGKILL, and waits for its end.
    pub fn kill(&mut self, member: usize) {
        self.members[member].kill().and_then(|()| self.members[member].wait()).unwrap();
    }

    fn log(&self) -> String {
        (0..MEMBERS)
            .flat_map(|n| fs::read_to_string(self.scratch.path().join(format!("{n}.log"))))
            .collect()
    }
}

/// Runs one of etcd's tools, which must succeed.
fn run(command: &mut Command) {
    let output = command.output().expect("etcd's tools are on PATH; .ci/etcd installs them");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn client(tls: Option<Tls>) -> Client {
    let root = tls.map(|tls| Certificate::from_pem(tls.authority.pem().as_bytes()).unwrap());
    let mut client =
        Client::builder().no_proxy().tls_certs_only(root).timeout(Duration::from_secs(10));
    if let Some(tls) = tls {
        let (certificate, key) = tls.authority.certify(None);
        client = client.identity(Identity::from_pem((certificate + &key).as_bytes()).unwrap());
    }
    client.build().unwrap()
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill_members();
    }
}
