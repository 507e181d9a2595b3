//! What a test can do to the servers of a simulation.

use std::sync::Arc;

use tidepost_queues::{Disk, Loss, Store, Writer};
use tidepost_replicator::Step;
use tidepost_wire::{Ack, Capabilities, Frame, SecretKey};

use super::Sim;
use crate::base::disk::{Sabotage, SimDisk};
use crate::base::network::PathState;
use crate::base::submissions::name;
use crate::checker::Seen;
use crate::world::{Server, Writing};

/// A disk as it was at one moment.
#[derive(Default)]
pub struct Snapshot(SimDisk, Seen);

impl Snapshot {
    pub(super) fn seen(&self) -> Seen {
        self.1.clone()
    }
}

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

    /// Cuts the power when the server has made this many more writes and syncs.
    pub fn power_cut_after_writes(&mut self, server: &str, writes: Option<u32>) {
        self.world.server(&name(server)).disk.set_fuse(writes);
    }

    /// The server loses its data and keeps its key, and its next start finds that out.
    pub fn wipe(&mut self, server: &str) {
        self.put_back(server, &Snapshot::default(), Some(Loss::Missing));
    }

    pub fn snapshot(&self, server: &str) -> Snapshot {
        let server = &self.world.servers[&name(server)];
        Snapshot(server.disk.copy(), self.world.checker.seen(&server.settings.name))
    }

    /// The server stops, and is restored from a backup.
    pub fn restore(&mut self, server: &str, backup: &Snapshot) {
        self.put_back(server, backup, Some(Loss::Restored));
    }

    /// The server stops, and an old copy of its directory is put back. Nothing tells it so.
    pub fn roll_back(&mut self, server: &str, copy: &Snapshot) {
        self.put_back(server, copy, None);
    }

    fn put_back(&mut self, server: &str, Snapshot(disk, seen): &Snapshot, loss: Option<Loss>) {
        self.kill(server);
        let disk = disk.copy();
        loss.inspect(|loss| disk.commit(&loss.as_rows()).unwrap());
        let old = &self.world.servers[&name(server)].disk;
        if old.has_sabotage(Sabotage::UsedKeysOutliveLoss) {
            disk.copy_used_keys_from(old);
        }
        self.world.server(&name(server)).disk = disk;
        self.world.checker.put_back(&name(server), seen.clone(), loss.is_none());
    }

    /// Starts a copy of the server's directory on the machine `twin`, while the server runs on.
    pub fn start_twin(&mut self, server: &str, twin: &str) {
        let original = self.world.server(&name(server));
        let mut copy = Server::new(original.key.clone(), original.settings.clone(), original.clocks);
        copy.disk = original.disk.copy();
        self.world.servers.insert(name(twin), copy);
        self.start(twin);
    }

    /// Sets what the server offers on its next connections. With `None` it speaks only `tidepost/1`.
    pub fn offer(&mut self, server: &str, capabilities: Option<Capabilities>) {
        self.world.server(&name(server)).offer = capabilities;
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

    /// Gives a server another key for its next start.
    pub fn set_key(&mut self, server: &str, key: SecretKey) {
        self.world.server(&name(server)).key = key;
    }
}
