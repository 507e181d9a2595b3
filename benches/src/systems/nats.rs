//! NATS JetStream as a [`Pair`]: a stream with file storage at a hub, and its mirror at a leaf
//! node. Records are written at the hub and read at the leaf, or with [`Route::AtHost`] at the hub,
//! which then has no mirror. Both servers listen on loopback, and keep all their files in one
//! temporary directory.
//!
//! By default NATS acknowledges a write before it fsyncs. With `syncs_always` it fsyncs first, as
//! Tidepost does. Any refused request panics, except while waiting for the leaf.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::json;
use tempfile::TempDir;
use tidepost_tests::process::wait_until;
use tokio::runtime::Runtime;

use super::certificates::write_certificates;
use super::daemon::{Daemon, free_ports};
use super::jetstream::{JetStream, SUBJECT};
use super::{Load, Pair, Publishing, Route, in_time, runtime};
use crate::base::records::{Audit, Records};

/// The messages that a reader asks for at a time.
const PULL: usize = 2000;

/// One running server, and a connection to it.
struct Node {
    client: JetStream,
    daemon: Daemon,
}

/// The running hub and leaf.
pub(super) struct Nats {
    hub: Node,
    leaf: Node,
    hub_port: u16,
    /// The leaf's client port, which it takes again after a restart.
    leaf_port: u16,
    /// How batches are published. The stream is created to allow this way.
    way: Publishing,
    is_mirrored: bool,
    program: PathBuf,
    runtime: Runtime,
    dir: TempDir,
}

impl Node {
    /// Starts the server that `NAME.conf` in `dir` configures, and connects to it at `port`.
    fn start(program: &Path, dir: &Path, name: &str, port: u16, runtime: &Runtime) -> Self {
        let mut command = Command::new(program);
        command.current_dir(dir).args(["--config", &format!("{name}.conf")]);
        let mut daemon = Daemon::spawn(&mut command, dir.join(format!("{name}.log")));
        daemon.wait_for_port(port);
        Self { client: runtime.block_on(JetStream::connect(port)), daemon }
    }
}

impl Nats {
    /// Starts both servers, and returns once the mirror is connected. With `syncs_always`, they
    /// fsync every write.
    pub(super) fn start(program: &Path, syncs_always: bool, way: Publishing, route: Route) -> Self {
        let dir = TempDir::new().unwrap();
        let runtime = runtime();
        let [hub_port, leaf_port, link] = free_ports();
        write_certificates(dir.path());
        let tls = json!({ "cert_file": "cert.pem", "key_file": "key.pem", "ca_file": "ca.pem", "verify": true });
        // The records do not compress, so trying would only cost time.
        let accepts =
            json!({ "listen": format!("127.0.0.1:{link}"), "tls": tls, "compression": "off" });
        let dials = json!({ "remotes": [{ "url": format!("tls://127.0.0.1:{link}"), "tls": tls, "compression": "off" }] });
        for (name, port, leafnodes) in [("hub", hub_port, accepts), ("leaf", leaf_port, dials)] {
            let mut jetstream = json!({ "store_dir": dir.path().join(name), "domain": name });
            if syncs_always {
                jetstream["sync_interval"] = "always".into();
            }
            let listen = format!("127.0.0.1:{port}");
            let config = json!({ "server_name": name, "listen": listen, "jetstream": jetstream, "leafnodes": leafnodes });
            fs::write(dir.path().join(format!("{name}.conf")), format!("{config:#}")).unwrap();
        }
        let hub = Node::start(program, dir.path(), "hub", hub_port, &runtime);
        let leaf = Node::start(program, dir.path(), "leaf", leaf_port, &runtime);
        let is_mirrored = route != Route::AtHost;
        let nats = Self {
            hub,
            leaf,
            hub_port,
            leaf_port,
            way,
            is_mirrored,
            program: program.into(),
            runtime,
            dir,
        };
        nats.make_streams();
        nats
    }

    /// Creates the stream `bench` at the hub and its mirror `copy` at the leaf, and waits until the
    /// mirror is connected.
    fn make_streams(&self) {
        let ask = |node: &Node, subject: &str, request| {
            self.runtime.block_on(node.client.ask(subject, request))
        };
        let atomic = self.way == Publishing::Atomic;
        let fast = self.way == Publishing::FastIngest;
        let stream = json!({
            "name": "bench", "subjects": [SUBJECT], "storage": "file", "allow_atomic": atomic, "allow_batched": fast,
        });
        ask(&self.hub, "$JS.API.STREAM.CREATE.bench", stream).unwrap();
        if !self.is_mirrored {
            return;
        }
        wait_until("the leaf to connect", || {
            ask(&self.leaf, "$JS.hub.API.STREAM.INFO.bench", json!({})).is_ok()
        });
        let mirror = json!({ "name": "bench", "external": { "api": "$JS.hub.API" } });
        let copy = json!({ "name": "copy", "storage": "file", "mirror": mirror });
        ask(&self.leaf, "$JS.API.STREAM.CREATE.copy", copy).unwrap();
        wait_until("the mirror to connect", || {
            let info = ask(&self.leaf, "$JS.API.STREAM.INFO.copy", json!({})).unwrap();
            // `active` is the time since the mirror last heard from its source, and is negative
            // before then.
            info["mirror"]["active"].as_i64().is_some_and(|age| age >= 0)
        });
    }

    /// The connection to the server at which records are read, and the name of the stream there.
    fn second(&self) -> (&JetStream, &'static str) {
        if self.is_mirrored { (&self.leaf.client, "copy") } else { (&self.hub.client, "bench") }
    }

    /// Creates a consumer that keeps no state on disk, as an ordered consumer does.
    /// It pushes to `deliver_to`, or else is pulled.
    async fn consume(&self, deliver_to: Option<&str>) {
        let config = json!({ "name": "reader", "ack_policy": "none", "mem_storage": true, "deliver_subject": deliver_to });
        let (client, stream) = self.second();
        let request = json!({ "stream_name": stream, "config": config });
        client.ask(&format!("$JS.API.CONSUMER.CREATE.{stream}.reader"), request).await.unwrap();
    }
}

impl Pair for Nats {
    fn write(&self, records: &Records, load: Load) {
        match load {
            Load::Batches { .. } => {
                self.runtime.block_on(self.hub.client.publish_all(records, self.way))
            }
            Load::Singles { writers } => {
                let writer = async |first| {
                    let client = JetStream::connect(self.hub_port).await;
                    for number in (first..records.count()).step_by(writers) {
                        client.publish(records.get(number)).await;
                    }
                };
                self.runtime.block_on(join_all((0..writers).map(writer)));
            }
        }
    }

    fn readable(&self) -> usize {
        let (client, stream) = self.second();
        let subject = format!("$JS.API.STREAM.INFO.{stream}");
        let info = self.runtime.block_on(client.ask(&subject, json!({})));
        // A leaf that has just restarted may not answer yet. That counts as no records, and the
        // caller asks again.
        info.map_or(0, |info| info["state"]["messages"].as_u64().unwrap() as usize)
    }

    fn read(&self, audit: &mut Audit<'_>) {
        self.runtime.block_on(async {
            let deliver_to = None;
            self.consume(deliver_to).await;
            let (client, stream) = self.second();
            let next = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.reader");
            let (inbox, mut messages) = client.inbox().await;
            while !audit.is_whole() {
                if audit.seen().is_multiple_of(PULL) {
                    client.send(&next, &inbox, PULL.to_string().into()).await;
                }
                audit.take(&in_time("a record", messages.next()).await.unwrap().payload);
            }
        });
    }

    fn one_at_a_time(&self, records: &Records) -> Vec<Duration> {
        self.runtime.block_on(async {
            let (inbox, mut messages) = self.second().0.inbox().await;
            let mut times = Vec::new();
            self.consume(Some(&inbox)).await;
            for record in records.iter() {
                let began = Instant::now();
                let read = async {
                    (in_time("a record", messages.next()).await.unwrap(), began.elapsed())
                };
                let ((), (message, took)) =
                    tokio::join!(self.hub.client.publish(record.clone()), read);
                assert!(message.payload == record, "a record is lost, repeated or changed");
                times.push(took);
            }
            times
        })
    }

    fn stop_second(&mut self) {
        self.leaf.daemon.stop();
    }

    fn start_second(&mut self) {
        self.leaf =
            Node::start(&self.program, self.dir.path(), "leaf", self.leaf_port, &self.runtime);
    }
}
