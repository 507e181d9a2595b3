//! What a test can do to the servers of a simulation.

use std::sync::Arc;

use tidepost_queues::{Store, Writer};
use tidepost_replicator::Step;
use tidepost_wire::{Ack, Frame, SecretKey};

use super::disk::SimDisk;
use super::world::Writing;
use super::{PathState, Sim, name};

/// A disk as it was at one moment.
pub struct Snapshot(SimDisk);

impl Sim {
    /// Unsynced writes are lost or torn, and the server's peers are not told.
    pub fn power_cut(&mut self, server: &str) {
        self.world.crash(&name(server), true);
    }

    /// The same, before any of the commit that it is writing has reached the disk.
    pub fn power_cut_before_the_commit(&mut self, server: &str) {
        self.world.server(&name(server)).writing = Writing::Idle;
        self.power_cut(server);
    }

    /// Cuts the power of `victim` at the moment when `server` next reports `step`.
    pub fn power_cut_after(&mut self, server: &str, step: Step, victim: &str) {
        self.world.trap = Some((name(server), step, name(victim)));
    }

    /// Like `kill -9`.
    pub fn kill(&mut self, server: &str) {
        self.world.crash(&name(server), false);
    }

    /// The server loses its data and keeps its key.
    pub fn wipe(&mut self, server: &str) {
        self.restore(server, Snapshot(SimDisk::default()));
    }

    pub fn snapshot(&self, server: &str) -> Snapshot {
        Snapshot(self.world.servers[&name(server)].disk.copy())
    }

    /// The server stops, and loses all that it has written since.
    pub fn restore(&mut self, server: &str, Snapshot(disk): Snapshot) {
        self.kill(server);
        self.world.server(&name(server)).disk = disk;
        self.world.checker.wiped(&name(server));
    }

    pub fn start(&mut self, server: &str) {
        self.world.start(&name(server));
    }

    /// Breaks the connections between two servers, and leaves the path in `state`.
    pub fn cut(&mut self, a: &str, b: &str, state: PathState) {
        self.path(a, b).state = state;
        for end in self.world.network.open_ends(&name(a)) {
            if self.world.network.end(end).peer == name(b) {
                self.world.reset(end);
            }
        }
    }

    /// Changes the store of a stopped server behind its back, in one transaction.
    pub fn tamper(&mut self, server: &str, change: impl FnOnce(&mut Store)) {
        let disk = Arc::new(self.world.server(&name(server)).disk.clone());
        let mut store = Store::open(disk.clone(), &name(server)).unwrap();
        change(&mut store);
        Writer::new(disk).write(&store.take_commit().unwrap()).unwrap();
    }

    /// Something else fills the disk until this many bytes are free, or with `None` goes away.
    pub fn fill_disk(&mut self, server: &str, free_bytes: Option<u64>) {
        self.world.server(&name(server)).disk.set_free_bytes(free_bytes);
        self.world.measure(&name(server));
    }

    pub fn set_disk_speed(&mut self, server: &str, bytes_per_s: u64) {
        self.world.server(&name(server)).disk_bytes_per_s = bytes_per_s;
    }

    /// Flips a bit in the server's copy of a record that holds `text` and is in a segment.
    pub fn damage(&mut self, server: &str, text: &str) {
        self.world.server(&name(server)).disk.damage(text.as_bytes());
    }

    /// From now on the server sends, in place of each frame, those that `meddle` gives.
    pub fn meddle(&mut self, server: &str, meddle: impl FnMut(Frame) -> Vec<Frame> + 'static) {
        self.world.server(&name(server)).meddler = Some(Box::new(meddle));
    }

    /// The server goes on sending heartbeats, and they ack nothing more and give no more credit.
    pub fn withhold_acks(&mut self, server: &str) {
        self.meddle(server, |frame| vec![if let Frame::Ack(_) = frame { Frame::Ack(Ack::default()) } else { frame }]);
    }

    /// So that a test can sign as the server.
    pub fn key(&self, server: &str) -> SecretKey {
        self.world.servers[&name(server)].key.clone()
    }

    /// Gives a stopped server another key.
    pub fn set_key(&mut self, server: &str, key: SecretKey) {
        self.world.server(&name(server)).key = key;
    }
}
