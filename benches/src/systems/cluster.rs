//! Turns a Tidepost server into a cluster of three on loopback, with the commands that an operator
//! would use. A cluster is one server that runs as several processes, called members.
//!
//! The first member is the coordinator (the leader), and two standbys join it. A fourth server, the
//! witness, hosts the log that records which member holds the coordinator's lease. The cluster is
//! handed to a benchmark only once all three members are *in sync*, which means that each has every
//! acknowledged write.

use std::path::Path;
use std::time::Duration;

use tidepost_tests::process::{ANY_MEMBER_PORTS, ANY_PORT, Server, wait_until};

/// The processes of a cluster other than its first member. They end when this is dropped.
pub(crate) struct Cluster {
    pub(crate) standbys: [Server; 2],
    _witness: Server,
}

impl Cluster {
    /// Starts `first`, which must be stopped, as the coordinator. Each member gets `settings` as
    /// its `--set` values. Returns once all three are in sync.
    pub(crate) fn around(
        first: &mut Server,
        program: &Path,
        lease: Duration,
        settings: &[&str],
    ) -> Self {
        let mut witness = Server::init(program, "witness", &["--no-auth"]);
        witness.start(&[]);
        let roles = format!("http://{}/v1/stream/clusters/{}", witness.address("api"), first.name);
        let lease = format!("--lease={}ms", lease.as_millis());
        first.ok(&[
            "cluster",
            "init",
            "--member",
            "one",
            "--cluster-listen",
            ANY_PORT,
            "--roles",
            &roles,
            &lease,
        ]);
        first.launch(settings);
        first.wait_for_state("ready");
        let standbys = ["two", "three"].map(|member| {
            let invite = first.ok(&["cluster", "invite", member]);
            let mut standby = Server::vacant(None, program, member);
            standby.ok(&[&["cluster", "join", invite.trim()][..], &ANY_MEMBER_PORTS].concat());
            standby.launch(settings);
            standby
        });
        wait_until("three members in sync", || in_sync(first) == 3);
        Self { standbys, _witness: witness }
    }
}

/// The number of members that the coordinator lists as in sync.
pub(crate) fn in_sync(coordinator: &Server) -> usize {
    coordinator.json(&["cluster", "status"])["in_sync"].as_array().map_or(0, Vec::len)
}
