//! Numbers the writes (*deltas*) that are submitted here, and signs those that wait as one batch
//! for each *host*, the server that orders a stream.
//!
//! A *lane* is the sequence of deltas from this server to one host between a start and a stop. A
//! delta's id is its lane and its number, and the host detects resends and gaps by that number. So
//! the numbers of a lane must count from 1 with no holes, and no lane id may ever be used twice.
//!
//! A new delta joins its lane's *open batch*, which is only in memory. To *seal* the batch is to
//! sign and close it. Nothing here is stored: the `Core` must seal and store every open batch
//! before it takes a commit, and so before any client is told an id.

use std::collections::BTreeMap;
use std::mem;

use tidepost_queues::{OriginTables, Result, Store};
use tidepost_wire::{
    Batch, BatchHeader, Delta, DeltaId, Hash, LaneId, Run, ServerName, Slot, StreamRef, limits,
};

use crate::server::core::base::Env;

/// An open batch is sealed before a delta that would make it larger than this many bytes.
const BATCH_TARGET: usize = 1 << 20;

/// Derives a lane id from `bytes` by hashing, so that other bytes give another id.
pub(crate) fn lane_id(bytes: &[u8]) -> LaneId {
    LaneId(u64::from_be_bytes(Hash::of(bytes).prefix()))
}

/// A lane, with its open batch: the deltas that have a number and are not sealed yet.
struct OpenLane {
    id: LaneId,
    /// The number of the lane's newest delta, whether or not that is sealed.
    length: u64,
    /// The open batch, as runs of consecutive deltas for one stream. It ends at `length`.
    runs: Vec<Run>,
    /// The number of deltas in `runs`.
    deltas: usize,
    /// The size of the deltas in `runs`.
    bytes: usize,
}

/// The lanes that this process has opened: one for each host that it has had a delta for.
pub(crate) struct Lanes {
    /// Secret and new at every start, so no lane id is used twice and nobody can claim one first.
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

    /// Gives a delta the next number of its lane, adds it to the open batch, and makes a commit
    /// due. The caller must first seal a batch that [is full](Lanes::is_full).
    pub(crate) fn add(
        &mut self,
        tables: &mut OriginTables,
        stream: &StreamRef,
        delta: Delta,
    ) -> DeltaId {
        let lane = self.lanes.entry(stream.host.clone()).or_insert_with(|| {
            let id = lane_id(&[&self.seed, stream.host.as_str().as_bytes()].concat());
            OpenLane { id, length: 0, runs: Vec::new(), deltas: 0, bytes: 0 }
        });
        assert!(
            lane.deltas < limits::BATCH_DELTAS && lane.runs.len() < limits::BATCH_RUNS,
            "a full batch is sealed before it takes another delta"
        );
        lane.length += 1;
        lane.deltas += 1;
        lane.bytes += delta.size();
        let slot = Slot::Delta(Box::new(delta));
        match lane.runs.last_mut() {
            Some(run) if run.continues_with(&stream.name, &slot) => run.slots.push(slot),
            _ => lane.runs.push(Run {
                stream: stream.name.clone(),
                first: lane.length,
                slots: vec![slot],
            }),
        }
        tables.request_commit();
        lane.id.delta(lane.length)
    }

    /// The hosts that have an open batch.
    pub(crate) fn unsealed(&self) -> Vec<ServerName> {
        let open = self.lanes.iter().filter(|(_, lane)| lane.deltas > 0);
        open.map(|(host, _)| host.clone()).collect()
    }

    /// Signs the open batch for `host`, if there is one. The caller must store it at once.
    pub(crate) fn seal(
        &mut self,
        store: &Store,
        env: &Env,
        host: &ServerName,
    ) -> Result<Option<Batch>> {
        let Some(lane) = self.lanes.get_mut(host).filter(|lane| lane.deltas > 0) else {
            return Ok(None);
        };
        let sealed_before = lane.length - lane.deltas as u64;
        // A lane's first batch names the last delta before it, so the host keeps the lanes' order.
        let follows = if sealed_before == 0 { store.outbox_cursors(host)?.newest } else { None };
        let header = BatchHeader {
            origin: env.name().clone(),
            host: host.clone(),
            lane: lane.id,
            follows,
            lamport: store.lamport(),
        };
        lane.deltas = 0;
        lane.bytes = 0;
        let batch = Batch::seal(header, mem::take(&mut lane.runs), &env.key);
        assert!(
            batch.first().number == sealed_before + 1 && batch.last().number == lane.length,
            "the batches of a lane number its deltas with no holes"
        );
        Ok(Some(batch))
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{Change, ContentType, Records};

    use super::*;
    use crate::server::core::base::testing::Fixture;

    fn append(bytes: usize) -> Delta {
        let change =
            Change::Append { content_type: ContentType::binary(), create: true, close: false };
        Delta::new(change, Vec::new(), Records::whole(vec![7; bytes].into()).unwrap())
    }

    fn north() -> ServerName {
        "north".parse().unwrap()
    }

    fn add(lanes: &mut Lanes, server: &mut Fixture, stream: &str, delta: Delta) -> DeltaId {
        lanes.add(&mut server.store.origin(), &stream.parse().unwrap(), delta)
    }

    /// Seals the open batch for north, and stores it as the core would.
    fn seal(lanes: &mut Lanes, server: &mut Fixture) -> Batch {
        let batch = lanes.seal(&server.store, &server.env, &north()).unwrap().unwrap();
        let mut cursors = server.store.outbox_cursors(&north()).unwrap();
        server.store.origin().enqueue_outbound(&batch, server.env.steady(), &mut cursors).unwrap();
        batch
    }

    #[test]
    fn each_host_has_a_lane_that_counts_from_one_across_batches() {
        let mut server = Fixture::new("south");
        let mut lanes = Lanes::new([1; 32]);
        let first = add(&mut lanes, &mut server, "a@north", append(1));
        let elsewhere = add(&mut lanes, &mut server, "a@east", append(1));
        assert_eq!([first.number, elsewhere.number], [1, 1]);
        assert_ne!(first.lane, elsewhere.lane);

        seal(&mut lanes, &mut server);
        assert_eq!(lanes.unsealed(), ["east".parse().unwrap()]);
        assert!(lanes.seal(&server.store, &server.env, &north()).unwrap().is_none());
        assert_eq!(add(&mut lanes, &mut server, "b@north", append(1)), first.lane.delta(2));
    }

    #[test]
    fn a_run_ends_at_another_stream_and_a_delete_has_its_own() {
        let mut server = Fixture::new("south");
        let mut lanes = Lanes::new([1; 32]);
        for stream in ["a@north", "a@north", "b@north"] {
            add(&mut lanes, &mut server, stream, append(1));
        }
        add(
            &mut lanes,
            &mut server,
            "b@north",
            Delta::new(Change::Delete, Vec::new(), Records::none()),
        );
        add(&mut lanes, &mut server, "b@north", append(1));
        let batch = seal(&mut lanes, &mut server);
        let runs: Vec<_> =
            batch.runs().iter().map(|run| (run.stream.as_str(), run.first..=run.last())).collect();
        assert_eq!(runs, [("a", 1..=2), ("b", 3..=3), ("b", 4..=4), ("b", 5..=5)]);
    }

    #[test]
    fn a_batch_is_full_by_its_deltas_its_runs_or_its_bytes() {
        let deltas_until_full = |streams: &[&str], bytes: usize| {
            let mut server = Fixture::new("south");
            let mut lanes = Lanes::new([1; 32]);
            let mut count = 0;
            while !lanes.is_full(&north(), &append(bytes)) {
                add(&mut lanes, &mut server, streams[count % streams.len()], append(bytes));
                count += 1;
            }
            count
        };
        assert_eq!(deltas_until_full(&["a@north"], 1), limits::BATCH_DELTAS);
        assert_eq!(deltas_until_full(&["a@north", "b@north"], 1), limits::BATCH_RUNS);
        assert_eq!(deltas_until_full(&["a@north"], 300 << 10), 3);
        assert_eq!(deltas_until_full(&["a@north"], 2 * BATCH_TARGET), 1);
    }

    #[test]
    fn only_the_first_batch_of_a_lane_names_the_lane_before() {
        let mut server = Fixture::new("south");
        let mut before_restart = Lanes::new([1; 32]);
        let old = add(&mut before_restart, &mut server, "a@north", append(1));
        assert_eq!(seal(&mut before_restart, &mut server).header().follows, None);

        let mut lanes = Lanes::new([2; 32]);
        let new = add(&mut lanes, &mut server, "a@north", append(1));
        assert_ne!(new.lane, old.lane);
        assert_eq!(seal(&mut lanes, &mut server).header().follows, Some(old));
        add(&mut lanes, &mut server, "a@north", append(1));
        assert_eq!(seal(&mut lanes, &mut server).header().follows, None);
    }
}
