//! A real etcd of three members on loopback, for the tests that keep a cluster's lease in etcd. The
//! program is found on `PATH`, and its data lies in a temporary directory. The members are killed
//! when the [`Etcd`] is dropped.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use reqwest::Certificate;
use reqwest::blocking::Client;
use rustix::process::Signal;
use tempfile::TempDir;

use super::command::send_signal;
use super::{ANY_PORT, wait_for};

const MEMBERS: usize = 3;
/// The attempts to start, since another test may take a port between its choice and etcd's start.
const TRIES: usize = 5;

/// A running etcd. Its members are killed when it is dropped.
pub struct Etcd {
    members: Vec<Child>,
    /// Where each member listens for clients.
    addresses: Vec<SocketAddr>,
    scratch: TempDir,
}

/// The PEM texts for TLS between etcd and its clients. The certificate must cover 127.0.0.1, for
/// both server and client use.
#[derive(Clone, Copy)]
struct Tls<'a> {
    ca: &'a str,
    certificate: &'a str,
    key: &'a str,
}

impl Etcd {
    /// Starts etcd, and returns once every member is healthy.
    pub fn start() -> Self {
        Self::start_as(None)
    }

    /// Like [`Etcd::start`], with TLS for its clients. All three arguments are PEM.
    pub fn start_with_tls(ca: &str, certificate: &str, key: &str) -> Self {
        Self::start_as(Some(Tls { ca, certificate, key }))
    }

    fn start_as(tls: Option<Tls>) -> Self {
        let mut log = String::new();
        for _ in 0..TRIES {
            let mut etcd = Self::launch(tls);
            if etcd.becomes_healthy(tls) {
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
            scratch: TempDir::new().unwrap(),
        };
        let dir = etcd.scratch.path().to_owned();
        let all: Vec<_> =
            peers.iter().enumerate().map(|(n, peer)| format!("m{n}=http://{peer}")).collect();
        let mut shared = vec![format!("--initial-cluster={}", all.join(","))];
        for (flag, pem) in
            tls.iter().flat_map(|tls| [("cert-file", tls.certificate), ("key-file", tls.key)])
        {
            fs::write(dir.join(flag), pem).unwrap();
            shared.push(format!("--{flag}={flag}"));
        }
        for (n, (client, peer)) in clients.iter().zip(peers).enumerate() {
            let client = format!("{}://{client}", scheme(tls));
            let peer = format!("http://{peer}");
            let mut command = Command::new("etcd");
            command.current_dir(&dir).args(&shared).arg(format!("--name=m{n}"));
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(File::create(dir.join(format!("{n}.log"))).unwrap());
            etcd.members.push(command.spawn().expect("etcd is on PATH; .ci/etcd installs it"));
        }
        etcd
    }

    /// Waits until every member answers a read. Returns false if a member has ended.
    fn becomes_healthy(&mut self, tls: Option<Tls>) -> bool {
        let roots = tls.map(|tls| Certificate::from_pem(tls.ca.as_bytes()).unwrap());
        let http = Client::builder()
            .no_proxy()
            .tls_certs_only(roots)
            .timeout(Duration::from_secs(2))
            .build()
            .unwrap();
        let is_healthy = |address: &SocketAddr| {
            let read = http
                .post(format!("{}://{address}/v3/kv/range", scheme(tls)))
                .body(r#"{"key": "AA=="}"#);
            read.send().is_ok_and(|answer| answer.status().is_success())
        };
        wait_for("etcd to be healthy", || {
            if self.members.iter_mut().any(|member| member.try_wait().unwrap().is_some()) {
                return Some(false);
            }
            self.addresses.iter().all(is_healthy).then_some(true)
        })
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

fn scheme(tls: Option<Tls>) -> &'static str {
    if tls.is_some() { "https" } else { "http" }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        for member in &mut self.members {
            let _ = member.kill().and_then(|()| member.wait());
        }
    }
}
