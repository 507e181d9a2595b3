//! This run's lane to each host: numbering submissions, and sealing all that wait as one batch.

use std::collections::BTreeMap;
use std::mem;

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{Batch, BatchHeader, Delta, DeltaId, Hash, LaneId, Run, ServerName, Slot, StreamRef, limits};

use crate::server::core::base::Env;

/// A batch takes no more deltas once they would make it larger than this.
const BATCH_TARGET: usize = 1 << 20;

/// A lane, with the deltas that have a number and are not sealed yet.
struct OpenLane {
    id: LaneId,
    length: u64,
    runs: Vec<Run>,
    deltas: usize,
    bytes: usize,
}

/// The id of the lane that these bytes, and no others, stand for.
pub(crate) fn lane_id(bytes: &[u8]) -> LaneId {
    LaneId(u64::from_be_bytes(Hash::of(bytes).start()))
}

pub(crate) struct Lanes {
    /// Secret and new at every start, so no lane is used twice and nobody can claim one first.
    seed: [u8; 32],
    lanes: BTreeMap<ServerName, OpenLane>,
}

impl Lanes {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self { seed, lanes: BTreeMap::new() }
    }

    /// Whether the open batch for `host` must be sealed before it takes `delta`.
    pub(crate) fn is_full(&self, host: &ServerName, delta: &Delta) -> bool {
        self.lanes.get(host).is_some_and(|lane| {
            lane.deltas == limits::BATCH_DELTAS
                || lane.runs.len() == limits::BATCH_RUNS
                || lane.bytes + delta.size() > BATCH_TARGET
        })
    }

    /// The bytes in the open batch for `host`.
    pub(crate) fn unsealed_bytes(&self, host: &ServerName) -> u64 {
        self.lanes.get(host).map_or(0, |lane| lane.bytes as u64)
    }

    /// Gives a delta the next number. It is sealed and stored before the next commit is taken.
    pub(crate) fn add(&mut self, tables: &mut OriginTables, stream: &StreamRef, delta: Delta) -> DeltaId {
        let lane = self.lanes.entry(stream.host.clone()).or_insert_with(|| {
            let id = lane_id(&[&self.seed, stream.host.as_str().as_bytes()].concat());
            OpenLane { id, length: 0, runs: Vec::new(), deltas: 0, bytes: 0 }
        });
        lane.length += 1;
        lane.deltas += 1;
        lane.bytes += delta.size();
        let slot = Slot::Delta(Box::new(delta));
        match lane.runs.last_mut().filter(|run| run.continues_with(&stream.name)) {
            Some(run) => run.slots.push(slot),
            None => lane.runs.push(Run { stream: stream.name.clone(), first: lane.length, slots: vec![slot] }),
        }
        tables.hurry();
        lane.id.delta(lane.length)
    }

    /// The hosts that have an open batch.
    pub(crate) fn unsealed(&self) -> Vec<ServerName> {
        self.lanes.iter().filter(|(_, lane)| lane.deltas > 0).map(|(host, _)| host.clone()).collect()
    }

    pub(crate) fn seal(&mut self, store: &Store, env: &Env, host: &ServerName) -> Result<Option<Batch>> {
        let Some(lane) = self.lanes.get_mut(host).filter(|lane| lane.deltas > 0) else {
            return Ok(None);
        };
        let follows = if lane.length == lane.deltas as u64 { store.outbox_cursors(host)?.newest } else { None };
        let (origin, lamport) = (env.name().clone(), store.lamport());
        let header = BatchHeader { origin, host: host.clone(), lane: lane.id, follows, lamport };
        (lane.deltas, lane.bytes) = (0, 0);
        Ok(Some(Batch::seal(header, mem::take(&mut lane.runs), &env.key)))
    }
}
