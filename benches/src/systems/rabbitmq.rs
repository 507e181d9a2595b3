//! RabbitMQ as a [`Pair`]: a shovel, which is RabbitMQ's forwarder, moves messages over TLS from a
//! quorum queue on the first node to a quorum queue on the second. It acknowledges a message at the
//! first only once the second has confirmed it. The nodes are not clustered, so each queue has one
//! replica. Everything listens on loopback, and keeps its files in one temporary directory. The
//! nodes have their own Erlang port mapper, and so stay apart from any other RabbitMQ on the
//! machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use tempfile::TempDir;
use tidepost_tests::process::wait_until;
use tokio::runtime::Runtime;

use super::amqp::{QUEUE, Queue};
use super::certificates::write_certificates;
use super::daemon::{Daemon, free_ports, on_path};
use super::{Load, Pair, runtime};
use crate::base::records::{Audit, Records};

/// The paths of the programs that RabbitMQ needs.
pub(super) struct Install {
    server: PathBuf,
    epmd: PathBuf,
}

impl Install {
    /// Looks on `PATH`, and gives `None` unless the server, `erl` and `epmd` are all there.
    pub(super) fn find() -> Option<Self> {
        on_path("erl")?;
        Some(Self { server: on_path("rabbitmq-server")?, epmd: on_path("epmd")? })
    }

    pub(super) fn version(&self) -> String {
        let printed =
            Command::new(self.server.with_file_name("rabbitmqctl")).arg("--version").output();
        printed.map_or("unknown".into(), |printed| {
            String::from_utf8_lossy(&printed.stdout).trim().into()
        })
    }
}

/// The command that starts one configured node.
struct Node {
    command: Command,
    home: PathBuf,
    port: u16,
}

/// The ports that one node uses.
struct Ports {
    /// The port for the benchmark's client, without TLS.
    amqp: u16,
    /// The port for the other node's shovel.
    tls: u16,
    /// The port for Erlang's own protocol between nodes, which a node always opens.
    distribution: u16,
    /// The port of Erlang's port mapper, which both nodes share.
    epmd: u16,
}

impl Node {
    /// Writes a node's configuration under `dir`. With `shovel_to`, the node shovels its queue to
    /// that TLS port.
    fn write(
        install: &Install,
        dir: &Path,
        name: &str,
        ports: Ports,
        shovel_to: Option<u16>,
    ) -> Self {
        let Ports { amqp: port, tls, distribution, epmd } = ports;
        let home = dir.join(name);
        let certificates = dir.display();
        fs::create_dir(&home).unwrap();
        let shovels = shovel_to.map(|port| {
            let files = format!("cacertfile={certificates}/ca.pem&certfile={certificates}/cert.pem&keyfile={certificates}/key.pem");
            let shovel = json!({
                "src-uri": "amqp://", "src-queue": QUEUE, "src-predeclared": true, "ack-mode": "on-confirm",
                "dest-uri": format!("amqps://guest:guest@127.0.0.1:{port}?{files}&verify=verify_peer&server_name_indication=localhost"),
                "dest-queue": QUEUE, "dest-predeclared": true, "reconnect-delay": 1,
            });
            json!({ "component": "shovel", "vhost": "/", "name": "bench", "value": shovel })
        });
        let definitions = json!({
            "vhosts": [{ "name": "/" }],
            "users": [{ "name": "guest", "password": "guest", "tags": [] }],
            "permissions": [{ "user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*" }],
            "queues": [{ "name": QUEUE, "vhost": "/", "durable": true, "arguments": { "x-queue-type": "quorum" } }],
            "parameters": Vec::from_iter(shovels),
        });
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\nlisteners.ssl.1 = 127.0.0.1:{tls}\n\
             distribution.listener.interface = 127.0.0.1\n\
             ssl_options.cacertfile = {certificates}/ca.pem\nssl_options.certfile = {certificates}/cert.pem\n\
             ssl_options.keyfile = {certificates}/key.pem\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
             definitions.import_backend = local_filesystem\ndefinitions.local.path = {}/definitions.json\n",
            home.display()
        );
        let file = |name, text: &str| {
            let path = home.join(name);
            fs::write(&path, text).unwrap();
            path
        };
        file("definitions.json", &definitions.to_string());
        let mut command = Command::new(&install.server);
        command.envs([
            ("RABBITMQ_CONFIG_FILE", file("rabbitmq.conf", &config)),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", file("plugins", "[rabbitmq_shovel].")),
            ("RABBITMQ_CONF_ENV_FILE", file("environment", "")),
            ("RABBITMQ_MNESIA_BASE", home.join("data")),
            ("RABBITMQ_LOG_BASE", home.join("logs")),
            ("HOME", home.clone()),
        ]);
        command.envs([
            ("RABBITMQ_NODENAME", format!("{name}@localhost")),
            ("RABBITMQ_DIST_PORT", distribution.to_string()),
            ("RABBITMQ_LOGS", "-".into()),
            ("ERL_EPMD_PORT", epmd.to_string()),
            ("ERL_EPMD_ADDRESS", "127.0.0.1".into()),
            ("ERL_FLAGS", "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}".into()),
        ]);
        Self { command, home, port }
    }

    fn spawn(&mut self) -> Daemon {
        Daemon::spawn(&mut self.command, self.home.join("log"))
    }
}

/// The two running nodes, with a connection to the queue on each.
pub(super) struct Rabbitmq {
    /// The queue on the first node, to which records are written.
    source: Queue,
    /// The queue on the second node, from which records are read.
    destination: Queue,
    /// The command of the second node, which is kept to start it again.
    second: Node,
    /// The first node, the second node and Erlang's port mapper, in that order.
    daemons: [Daemon; 3],
    runtime: Runtime,
    _dir: TempDir,
}

impl Rabbitmq {
    /// Starts the port mapper and both nodes, and returns once the shovel consumes the first queue.
    pub(super) fn start(install: &Install) -> Self {
        let dir = TempDir::new().unwrap();
        let runtime = runtime();
        // `a` to `c` are the first node's ports, and `x` to `z` the second's.
        let [epmd, a, b, c, x, y, z] = free_ports();
        write_certificates(dir.path());
        let mut mapper = Command::new(&install.epmd);
        mapper.args(["-address", "127.0.0.1", "-port", &epmd.to_string()]);
        let mut mapper = Daemon::spawn(&mut mapper, dir.path().join("epmd.log"));
        mapper.wait_for_port(epmd);
        let mut first = Node::write(
            install,
            dir.path(),
            "first",
            Ports { amqp: a, tls: b, distribution: c, epmd },
            Some(y),
        );
        let mut second = Node::write(
            install,
            dir.path(),
            "second",
            Ports { amqp: x, tls: y, distribution: z, epmd },
            None,
        );
        let mut daemons = [first.spawn(), second.spawn(), mapper];
        for (daemon, port) in daemons.iter_mut().zip([first.port, second.port]) {
            daemon.wait_for_port(port);
        }
        let [source, destination] =
            [first.port, second.port].map(|port| runtime.block_on(Queue::connect(port)));
        wait_until("the shovel", || runtime.block_on(source.look()).consumer_count() > 0);
        Self { source, destination, second, daemons, runtime, _dir: dir }
    }
}

impl Pair for Rabbitmq {
    fn write(&self, records: &Records, load: Load) {
        match load {
            Load::Batches { .. } => self.runtime.block_on(self.source.publish_all(records)),
            Load::Singles { writers } => {
                let writer = async |first| {
                    for number in (first..records.count()).step_by(writers) {
                        self.source.publish(&records.get(number)).await;
                    }
                };
                self.runtime.block_on(join_all((0..writers).map(writer)));
            }
        }
    }

    fn readable(&self) -> usize {
        self.runtime.block_on(self.destination.look()).message_count() as usize
    }

    fn read(&self, audit: &mut Audit<'_>) {
        self.runtime.block_on(async {
            let mut reader = self.destination.consume().await;
            while !audit.is_whole() {
                audit.take(&reader.next().await);
            }
        });
    }

    fn one_at_a_time(&self, records: &Records) -> Vec<Duration> {
        self.runtime.block_on(async {
            let mut reader = self.destination.consume().await;
            let mut times = Vec::new();
            for record in records.iter() {
                let began = Instant::now();
                let read = async { (reader.next().await, began.elapsed()) };
                let ((), (data, took)) = tokio::join!(self.source.publish(&record), read);
                assert!(data == record, "a record is lost, repeated or changed");
                times.push(took);
            }
            times
        })
    }

    fn stop_second(&mut self) {
        self.daemons[1].stop();
    }

    fn start_second(&mut self) {
        self.daemons[1] = self.second.spawn();
        self.daemons[1].wait_for_port(self.second.port);
        self.destination = self.runtime.block_on(Queue::connect(self.second.port));
    }
}
