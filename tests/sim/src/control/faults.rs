//! The faults that a test can cause at a simulated server: crashes, power cuts, lost or old data,
//! cut links, full or damaged disks, and altered frames. Each takes effect at once or is armed for
//! later, and lets no virtual time pass.
//!
//! A wipe, a restore or a rollback is also reported to the simulator's checker, so that it knows
//! what may be missing. Changes by `tamper` and `damage` are not.

use std::sync::Arc;

use tidepost_queues::{Disk, Loss, Store, Transaction, Writer, referenced_payloads};
use tidepost_replicator::Step;
use tidepost_wire::{Ack, Capabilities, Frame, SecretKey};

use super::Sim;
use crate::base::disk::SimDisk;
use crate::base::network::PathState;
use crate::base::sabotage::Sabotage;
use crate::base::submissions::name;
use crate::base::trace::trace;
use crate::checker::Seen;
use crate::world::{Crash, Server, Trap, Writing};

/// The first byte of the keys of committed runs. See `docs/disk-format.md`.
const HISTORY: u8 = 0x41;

/// A server's disk as it was at one moment. The default is an empty disk.
#[derive(Default)]
pub struct Snapshot {
    disk: SimDisk,
    /// What the checker had seen on the disk by then.
    seen: Seen,
}

impl Snapshot {
    pub(super) fn seen(&self) -> Seen {
        self.seen.clone()
    }
}

impl Sim {
    /// Cuts the server's power. Unsynced writes are lost or torn, and its peers are not told.
    pub fn power_cut(&mut self, server: &str) {
        self.world.crash(&name(server), Crash::Power);
    }

    /// Cuts the server's power before any of its pending commit has reached the disk.
    pub fn power_cut_before_the_commit(&mut self, server: &str) {
        self.world.server(&name(server)).writing = Writing::Idle;
        self.power_cut(server);
    }

    /// Cuts the power of `victim` at the moment when `server` next reports `step`.
    pub fn power_cut_after(&mut self, server: &str, step: Step, victim: &str) {
        self.world.trap = Some(Trap { reporter: name(server), step, victim: name(victim) });
    }

    /// Ends the server's process as `kill -9` does. Unsynced writes survive.
    pub fn kill(&mut self, server: &str) {
        self.world.crash(&name(server), Crash::Process);
    }

    /// Cuts the power when the server has made this many more writes and syncs.
    pub fn power_cut_after_writes(&mut self, server: &str, writes: Option<u32>) {
        self.world.server(&name(server)).disk.files().fail_after_writes(writes);
    }

    /// The server loses its data and keeps its key, and its next start finds that out.
    pub fn wipe(&mut self, server: &str) {
        self.put_back(server, &Snapshot::default(), Some(Loss::Missing));
    }

    /// Copies the server's disk, as a backup or a snapshot of its machine would.
    pub fn snapshot(&self, server: &str) -> Snapshot {
        let server = &self.world.servers[&name(server)];
        Snapshot { disk: server.disk.copy(), seen: self.world.checker.seen(&server.settings.name) }
    }

    /// The server stops, and is restored from a backup.
    pub fn restore(&mut self, server: &str, backup: &Snapshot) {
        self.put_back(server, backup, Some(Loss::Restored));
    }

    /// The server stops, and an old copy of its directory is put back. Nothing tells it so.
    pub fn roll_back(&mut self, server: &str, copy: &Snapshot) {
        self.put_back(server, copy, None);
    }

    /// Kills the server and replaces its disk. With a `loss`, the disk has the mark that makes the
    /// next start recover.
    fn put_back(&mut self, server: &str, Snapshot { disk, seen }: &Snapshot, loss: Option<Loss>) {
        self.kill(server);
        let disk = disk.copy();
        if let Some(loss) = loss {
            // A restore that has ended had room for the mark, however full its disk is afterwards.
            let files = disk.files();
            let free = files.capacity().map(|capacity| capacity.saturating_sub(files.used_bytes()));
            files.set_free_bytes(None);
            disk.commit(&Transaction::of_rows(loss.as_rows())).unwrap();
            files.set_free_bytes(free);
        }
        let old = &self.world.servers[&name(server)].disk;
        if old.has_sabotage(Sabotage::UsedKeysOutliveLoss) {
            disk.copy_used_keys_from(old);
        }
        self.world.server(&name(server)).disk = disk;
        let is_unaware = loss.is_none();
        self.world.checker.put_back(&name(server), seen.clone(), is_unaware);
    }

    /// Starts a copy of the server's directory on the machine `twin`, while the server runs on.
    pub fn start_twin(&mut self, server: &str, twin: &str) {
        let original = self.world.server(&name(server));
        let mut copy =
            Server::new(original.key.clone(), original.settings.clone(), original.clocks);
        copy.disk = original.disk.copy();
        self.world.servers.insert(name(twin), copy);
        self.start(twin);
    }

    /// Sets the protocol extensions that the server offers on its next connections. With `None` it
    /// speaks only `tidepost/1`.
    pub fn offer(&mut self, server: &str, capabilities: Option<Capabilities>) {
        self.world.server(&name(server)).offer = capabilities;
    }

    /// Starts a server, unless it runs already.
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

    /// Leaves this many bytes free on the disk, as if another program had filled it. `None` lifts
    /// the limit.
    pub fn fill_disk(&mut self, server: &str, free_bytes: Option<u64>) {
        self.world.server(&name(server)).disk.files().set_free_bytes(free_bytes);
        self.world.tick_storage(&name(server));
        self.world.measure(&name(server));
    }

    pub fn set_disk_speed(&mut self, server: &str, bytes_per_s: u64) {
        self.world.server(&name(server)).disk_bytes_per_s = bytes_per_s;
    }

    /// Flips a bit in the server's copy of a record that holds `text`.
    pub fn damage(&mut self, server: &str, text: &str) {
        self.world.server(&name(server)).disk.damage(text.as_bytes());
    }

    /// Flips a bit in one of the payloads of the server's committed history, if it has any.
    pub fn damage_history(&mut self, server: &str) {
        let disk = &self.world.servers[&name(server)].disk;
        let rows = disk.contents().rows;
        let payloads = rows.iter().filter(|(key, _)| key[0] == HISTORY);
        let payloads = payloads.flat_map(|(key, value)| referenced_payloads(key, value).unwrap());
        let ranges: Vec<_> = payloads.map(|(range, _)| range).collect();
        if let Some(range) = disk.random(|rng| rng.choice(ranges)) {
            trace!("damage {server} {range:?}");
            disk.damage_within(range);
        }
    }

    /// Makes some rows of the server's index unreadable, which its storage must mend unnoticed.
    pub fn rot_index(&mut self, server: &str) {
        let disk = &self.world.servers[&name(server)].disk;
        disk.random(|rng| disk.files().rot_index(rng));
    }

    /// Whether any file of the server holds these bytes as they are.
    pub fn has_in_a_file(&self, server: &str, bytes: &[u8]) -> bool {
        self.world.servers[&name(server)].disk.files().find(bytes).is_some()
    }

    /// From now on the server sends, in place of each frame, those that `meddle` gives.
    pub fn meddle(&mut self, server: &str, meddle: impl FnMut(Frame) -> Vec<Frame> + 'static) {
        self.world.server(&name(server)).meddler = Some(Box::new(meddle));
    }

    /// The server goes on sending heartbeats, and they ack nothing more and give no more credit.
    pub fn withhold_acks(&mut self, server: &str) {
        self.meddle(server, |frame| {
            vec![if let Frame::Ack(_) = frame { Frame::Ack(Ack::default()) } else { frame }]
        });
    }

    /// The server's secret key, with which a test can sign as the server.
    pub fn key(&self, server: &str) -> SecretKey {
        self.world.servers[&name(server)].key.clone()
    }

    /// Gives a server another key for its next start.
    pub fn set_key(&mut self, server: &str, key: SecretKey) {
        self.world.server(&name(server)).key = key;
    }
}
