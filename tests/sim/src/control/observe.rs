//! What a test can see of a simulation: each server's status, queues, events and records, and
//! counters of its disk and network. Nothing here changes a server or lets time pass. Methods that
//! need a server's core, its protocol state machine, panic if the server is not running.

use std::hash::Hasher;
use std::time::Duration;

use tidepost_replicator::protocol::{Core, Reply, Ticket};
use tidepost_replicator::{
    Enough, Event, LinkState, PeerStatus, QueuedDelta, Selection, Status, reading,
};
use tidepost_wire::StreamRef;

use super::Sim;
use crate::base::submissions::name;
use crate::checker::promise;

impl Sim {
    /// The virtual time since the start.
    pub fn now(&self) -> Duration {
        self.world.now
    }

    /// A hash of every frame and reply so far, each with its time.
    pub fn fingerprint(&self) -> u64 {
        self.world.fingerprint.finish()
    }

    /// The names of all machines, running or not.
    pub fn servers(&self) -> Vec<String> {
        self.world.servers.keys().map(ToString::to_string).collect()
    }

    pub fn is_running(&self, server: &str) -> bool {
        self.world.servers[&name(server)].core.is_some()
    }

    pub fn core(&self, server: &str) -> &Core {
        self.world.servers[&name(server)]
            .core
            .as_ref()
            .unwrap_or_else(|| panic!("{server} is not running"))
    }

    /// The latest reply to a ticket, if one has come.
    pub fn reply(&self, ticket: Ticket) -> Option<&Reply> {
        self.world.replies.get(&ticket)
    }

    pub fn status(&self, server: &str) -> Status {
        self.core(server).status().unwrap()
    }

    pub fn peer_status(&self, server: &str, peer: &str) -> PeerStatus {
        self.status(server).peers.into_iter().find(|status| status.name == name(peer)).unwrap()
    }

    /// The status of each running server.
    pub(super) fn statuses(&self) -> Vec<Status> {
        self.world
            .servers
            .values()
            .filter_map(|server| Some(server.core.as_ref()?.status().unwrap()))
            .collect()
    }

    /// Whether every link is up, and nothing waits anywhere but dead letters (writes that did not
    /// commit, and are kept for the operator).
    pub fn queues_are_empty(&self) -> bool {
        self.statuses().iter().all(|status| {
            status.is_drained() && status.relay.bytes == 0 && self.links_are_up(status)
        })
    }

    /// Whether every link of this server that either side dials is up.
    pub(super) fn links_are_up(&self, status: &Status) -> bool {
        let dials = |a, b| {
            self.world.servers[a]
                .settings
                .peers
                .get(b)
                .is_some_and(|peer| !peer.addresses.is_empty())
        };
        let has_link = |peer| dials(&status.name, peer) || dials(peer, &status.name);
        status.peers.iter().all(|peer| peer.link == LinkState::Up || !has_link(&peer.name))
    }

    /// Every delta (write) in the server's queues, and its dead letters.
    pub fn queued(&self, server: &str) -> Vec<QueuedDelta> {
        let mut all = Vec::new();
        let mut next = Some(None);
        while let Some(cursor) = next {
            let (page, after) =
                self.core(server).list_queues(&Selection::default(), cursor).unwrap();
            all.extend(page);
            next = after.map(Some);
        }
        all
    }

    /// What the server has reported through all its starts, and when.
    pub fn events(&self, server: &str) -> impl Iterator<Item = (Duration, &Event)> {
        let server = name(server);
        self.world
            .events
            .iter()
            .filter(move |(_, at, _)| *at == server)
            .map(|(time, _, event)| (*time, event))
    }

    /// The bytes of messages that the server has sent, resends included.
    pub fn data_bytes_sent(&self, server: &str) -> u64 {
        self.world.servers[&name(server)].data_bytes_sent
    }

    /// How long a byte that the server sent now would wait behind its earlier ones.
    pub fn queueing(&self, server: &str) -> Duration {
        self.world.network.queueing(&name(server), self.now())
    }

    /// The size of the server's rows and live payloads, before compression and with no garbage.
    pub fn disk_bytes(&self, server: &str) -> u64 {
        self.world.servers[&name(server)].disk.contents().bytes()
    }

    /// The number of rows that a server has on disk in the table with this number.
    pub fn rows_in(&self, server: &str, table: u8) -> usize {
        let rows = self.world.servers[&name(server)].disk.contents().rows;
        rows.keys().filter(|key| key[0] == table).count()
    }

    /// The number of committed records in a server's copy of a stream.
    pub fn version(&self, server: &str, stream: &str) -> u64 {
        let tentative = false;
        self.core(server)
            .head(&stream.parse().unwrap(), tentative)
            .unwrap()
            .committed
            .mark
            .place
            .version
    }

    /// The rows that the server has read from its disk.
    pub fn rows_read(&self, server: &str) -> u64 {
        self.world.servers[&name(server)].disk.rows_read()
    }

    /// The committed records of a stream that are not missing. They are JSON strings.
    pub fn committed(&self, server: &str, stream: &str) -> Vec<String> {
        self.records(server, stream, false)
    }

    /// The committed records, followed by the tentative ones. The server that orders the stream has
    /// applied those, and is not yet known to have committed them.
    pub fn with_tentative(&self, server: &str, stream: &str) -> Vec<String> {
        self.records(server, stream, true)
    }

    fn records(&self, server: &str, stream: &str, tentative: bool) -> Vec<String> {
        let records = self.raw_records(server, &stream.parse().unwrap(), tentative);
        records.iter().map(|record| serde_json::from_slice(record).unwrap()).collect()
    }

    /// Reads a stream page by page with the real read path, and skips what was trimmed or lost.
    pub(super) fn raw_records(
        &self,
        server: &str,
        stream: &StreamRef,
        tentative: bool,
    ) -> Vec<Vec<u8>> {
        let core = self.core(server);
        let mut records = Vec::new();
        let head = core.head(stream, tentative).unwrap();
        // The floor, through which records were trimmed, does not apply if the tentative records
        // have deleted or recreated the stream.
        let mut after = if head.state.mark.place.since == head.committed.mark.place.since {
            head.floor()
        } else {
            0
        };
        while after < head.state.mark.place.version {
            if let Some(gap) = head.gaps().into_iter().find(|gap| gap.contains(&(after + 1))) {
                after = *gap.end();
                continue;
            }
            let page =
                reading::read(core.rows(), &head, after, Enough { records: 97, bytes: 1 << 20 })
                    .unwrap();
            promise!(4, !page.is_empty(), "{stream} cannot be read after {after} at {server}");
            for delta in page {
                assert!((delta.version..=delta.last_version()).contains(&(after + 1)));
                let all = delta.records.split().unwrap();
                records.extend(
                    all[(after + 1 - delta.version) as usize..]
                        .iter()
                        .map(|record| record.to_vec()),
                );
                after = delta.last_version();
            }
        }
        records
    }
}
