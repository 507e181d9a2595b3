//! The methods by which a test builds and drives a simulated mesh: a set of servers in which not
//! every pair has a direct link.
//!
//! Two servers with no link reach each other through relays (servers that store and forward for
//! them) or by bundles (the same traffic in a file). This file sets up links, grants (permissions
//! on streams) and routes, exports and imports bundles, and rotates keys. A bundle is only bytes in
//! memory, so a test may lose, repeat or alter it. Virtual time passes while a method waits for a
//! server.

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Exported, Imported, PeerSettings};
use tidepost_wire::{BundleError, BundleSplitter, Grants, Place, SecretKey, Subject};

use super::Sim;
use crate::base::submissions::{name, patterns};
use crate::base::traffic::Traffic;
use crate::checker::synced;

fn grant_and_follow_all(peer: &mut PeerSettings) {
    peer.grants = Grants { read: patterns(&["*"]), append: Vec::new(), write: patterns(&["*"]) };
    peer.follow = patterns(&["*"]);
}

impl Sim {
    /// Starts servers that are all peers of each other, with no addresses and no grants, and follow
    /// nothing.
    pub fn apart(seed: u64, servers: &[&str]) -> Self {
        Self::with_peers(seed, servers, |_, peer| peer.follow.clear())
    }

    /// Makes `a` dial `b`.
    pub fn link(&mut self, a: &str, b: &str) {
        self.configure_peer(a, b, |peer| peer.addresses = vec![b.into()]);
    }

    /// Makes each of two servers grant the other everything, and follow all its streams.
    pub fn befriend(&mut self, a: &str, b: &str) {
        self.configure_peer(a, b, grant_and_follow_all);
        self.configure_peer(b, a, grant_and_follow_all);
    }

    /// Befriends the first and the last server of `way`, and makes both use the servers between
    /// them as relays that may read.
    pub fn route(&mut self, way: &[&str]) {
        let first = way[0];
        let relays = &way[1..way.len() - 1];
        let last = way[way.len() - 1];
        self.befriend(first, last);
        for (end, other, via) in [(first, last, way[1]), (last, first, way[way.len() - 2])] {
            self.configure(end, |settings| {
                for relay in relays {
                    let peer = settings.peers.get_mut(&name(relay)).unwrap();
                    peer.relay = true;
                    peer.grants.read = patterns(&["*"]);
                }
                let known = &mut settings.peers.get_mut(&name(other)).unwrap().via;
                if !known.contains(&name(via)) {
                    known.push(name(via));
                }
            });
        }
    }

    /// Starts servers that each dial the next, with a route from the first to the last.
    pub fn line(seed: u64, servers: &[&str]) -> Self {
        let mut sim = Self::apart(seed, servers);
        for pair in servers.windows(2) {
            sim.link(pair[0], pair[1]);
        }
        sim.route(servers);
        sim.heal_and_settle();
        sim
    }

    /// Stops a server as SIGTERM does.
    pub fn stop(&mut self, server: &str) {
        self.input(server, Input::Stop);
        self.run_until("a stop", |sim| !sim.is_running(server));
    }

    pub fn traffic(&self) -> &Traffic {
        &self.world.traffic
    }

    /// The offset through which a relay has synced the envelopes (signed writes or outcomes for one
    /// addressee) from one server, with no gap from their start.
    pub fn shelved_through(&self, relay: &str, from: &str) -> u64 {
        let relay_store =
            synced(&name(relay), &self.world.servers[&name(relay)].disk).relay_queues().unwrap();
        let theirs = relay_store.iter().filter(
            |relay_queue| matches!(&relay_queue.subject, Subject::Envelopes(route) if route.from == name(from)),
        );
        theirs
            .map(|relay_queue| relay_queue.ranges.contiguous_end(Place::default()).index)
            .max()
            .unwrap_or(0)
    }

    /// Exports a bundle for a peer. With `all` it includes what the peer is known to have. Returns
    /// `None` if the server declines, or stops meanwhile.
    pub fn try_export(
        &mut self,
        server: &str,
        peer: &str,
        all: bool,
        most_bytes: u64,
    ) -> Option<(Vec<u8>, Exported)> {
        // An export erases deleted history. The checker must have seen that on the disk first.
        let barrier = self.ticket();
        self.ask(server, barrier, Input::Barrier(barrier))?;
        let id = self.ticket();
        let mut file = Vec::new();
        let mut reply =
            self.ask(server, id, Input::Export { ticket: id, peer: name(peer), all, most_bytes })?;
        while let Reply::Exported { bytes, exported, is_last } = reply {
            file.extend_from_slice(&bytes);
            if is_last {
                return Some((file, exported));
            }
            let ticket = self.ticket();
            reply = self.ask(server, ticket, Input::ExportMore(ticket, id))?;
        }
        None
    }

    /// Exports all that is new for a peer, once the server has applied what it has.
    pub fn export(&mut self, server: &str, peer: &str) -> Vec<u8> {
        self.run_until("the end of applying", |sim| !sim.core(server).is_applying());
        let all = false;
        self.try_export(server, peer, all, u64::MAX).expect("it exports").0
    }

    /// Imports a bundle. Returns what was taken, and whether the file was whole. If the server
    /// stops meanwhile or is full, the file counts as cut.
    pub fn import(&mut self, server: &str, file: &[u8]) -> (Imported, Result<(), BundleError>) {
        let mut splitter = BundleSplitter::default();
        let mut imported = Imported::default();
        let mut label = None;
        splitter.push(file);
        let mut take_all = || {
            while let Some(part) = splitter.next_part()? {
                let ticket = self.ticket();
                let at = part.offset;
                let Some(Reply::Imported(result)) =
                    self.ask(server, ticket, Input::Import(ticket, label.take(), part))
                else {
                    return Err(BundleError::Cut(at));
                };
                let (known, more) = result?;
                label = Some(known);
                imported.add(&more);
            }
            splitter.finish()
        };
        let result = take_all();
        (imported, result)
    }

    /// Exports a bundle at one server and imports it at the other.
    pub fn bundle(&mut self, from: &str, to: &str) -> Imported {
        let file = self.export(from, to);
        let (imported, result) = self.import(to, &file);
        result.unwrap();
        self.run_until("the end of applying", |sim| !sim.core(to).is_applying());
        imported
    }

    /// Gives a server its next key, whether or not it runs.
    pub fn rotate(&mut self, server: &str) {
        let seed = std::array::from_fn(|_| self.world.rng.u8(..));
        let key: SecretKey = self.key(server).rotated(&name(server), seed);
        self.set_key(server, key.clone());
        self.input(server, Input::Rekey(key.into()));
    }
}
