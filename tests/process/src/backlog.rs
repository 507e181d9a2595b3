//! Writes a backlog of deltas (writes) straight into a stopped server's data directory, with the
//! real queue code. That server, the origin, then has them queued for the host, the server that
//! orders their streams.
//!
//! The result is what a long outage would leave, without the wait: batches signed with the origin's
//! real key, which the host must accept like any others. The caller must ensure that the origin
//! does not run meanwhile.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tidepost_queues::{BatchReceipt, LocalDisk, QueuedAt, SteadyTime, Store, Writer};
use tidepost_wire::{
    Batch, BatchHeader, Change, ContentType, Delta, LaneId, Records, Run, SecretKey, ServerName,
    Slot,
};

use crate::process::Server;

/// The unwritten bytes at which a transaction is committed, which bounds memory.
const COMMIT_BYTES: u64 = 4 << 20;

/// A backlog of appends. Each delta has one JSON record: the delta's number, from 0.
pub struct Backlog {
    /// The number of deltas.
    pub deltas: u64,
    /// The deltas in each batch, which share one signature. At most 256 if there are several
    /// streams.
    pub in_batch: u64,
    /// The number of streams, which get the deltas in turn and are named `s0`, `s1` and so on.
    pub streams: u64,
    /// Whether a delta creates its stream. Otherwise the host rejects it unless the stream exists.
    pub create: bool,
    /// How long ago the deltas appear to have been accepted.
    pub age: Duration,
}

impl Default for Backlog {
    fn default() -> Self {
        Self { deltas: 1, in_batch: 100, streams: 1, create: true, age: Duration::ZERO }
    }
}

impl Backlog {
    /// Queues the backlog at `origin` for `host`, in a new lane (a sequence of delta numbers).
    pub fn queue(&self, origin: &Server, host: &str) {
        let name: ServerName = origin.name.parse().unwrap();
        let host: ServerName = host.parse().unwrap();
        let key =
            SecretKey::from_pem(&std::fs::read_to_string(origin.dir().join("server.key")).unwrap())
                .unwrap();
        let disk = Arc::new(LocalDisk::open(&origin.dir().join("data")).unwrap());
        let mut store = Store::open(disk.clone(), &name).unwrap();
        let mut writer = Writer::new(disk);
        let mut cursors = store.outbox_cursors(&host).unwrap();
        let time =
            SteadyTime((SystemTime::UNIX_EPOCH.elapsed().unwrap() - self.age).as_millis() as u64);
        let lane = LaneId(cursors.end.deltas + 1);
        let before = cursors.newest;
        for first in (0..self.deltas).step_by(self.in_batch as usize) {
            let end = self.deltas.min(first + self.in_batch);
            // A lane's first batch names the last delta that was queued before the lane.
            let follows = before.filter(|_| first == 0);
            let header =
                BatchHeader { origin: name.clone(), host: host.clone(), lane, follows, lamport: 0 };
            let batch = Batch::seal(header, self.runs(first..end), &key);
            store.origin().enqueue_outbound(&batch, time, &mut cursors).unwrap();
            store.receipts().set_batch_receipt(
                batch.last(),
                BatchReceipt::submitted(&batch, QueuedAt::Sent(cursors.end.deltas)),
            );
            if end == self.deltas || store.unwritten_bytes() >= COMMIT_BYTES {
                let durable = writer.write(&store.take_commit().unwrap()).unwrap();
                store.confirm(durable);
            }
        }
    }

    /// Builds these deltas, grouped into runs of consecutive deltas for one stream.
    fn runs(&self, numbers: std::ops::Range<u64>) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        for n in numbers {
            let change = Change::Append {
                content_type: ContentType::json(),
                create: self.create,
                close: false,
            };
            let delta =
                Delta::new(change, Vec::new(), Records::json(n.to_string().into()).unwrap());
            let stream = format!("s{}", n % self.streams).parse().unwrap();
            let slot = Slot::Delta(Box::new(delta));
            match runs.last_mut().filter(|run| run.continues_with(&stream, &slot)) {
                Some(run) => run.slots.push(slot),
                None => runs.push(Run { stream, first: n + 1, slots: vec![slot] }),
            }
        }
        runs
    }
}
