//! The inbound queues of a *follower*, a server that copies streams, and its progress in copying.
//! There is one FIFO for each *host*, the server that orders a stream's writes.
//!
//! A host sends a run (consecutive writes to one stream) as soon as it has applied it, and a signed
//! commit notice once the run is on its own disk. The run waits here in between, stored but not
//! committed. Once the caller has checked the notice, one transaction moves it from the FIFO to the
//! history, and its stored bytes pass on without a copy.

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    BranchPosition, CommitProof, Cursor, Life, Pattern, ResumePoint, ServerName, StreamState,
};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::clock::SteadyTime;
use crate::engine::handle::FollowerTables;
use crate::engine::rows::Rows;
use crate::tables::history::commit_index::StoredRun;

/// One run in a follower's FIFO.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InboundRun {
    /// The run's number in its FIFO.
    pub number: u64,
    /// The numbers that the run's deltas (writes) got at the server where they were submitted,
    /// including those of deltas that did not commit.
    pub slots: std::ops::RangeInclusive<u64>,
    /// The number of records in the run.
    pub records: u64,
    /// When the run arrived, on this server's clock. The host's timestamp is not trusted for ages.
    pub arrived: SteadyTime,
    pub run: StoredRun,
    /// What the stream is after the run.
    pub life: Option<Life>,
    /// The host's commit notice, if it has come while the run still has to wait.
    pub notice: Option<CommitProof>,
    /// Present if the copy goes without some history before this run.
    pub start: Option<ResumePoint>,
}

impl InboundRun {
    /// The stream's state once this run has committed.
    pub fn state_after(&self) -> StreamState {
        StreamState { mark: self.run.after, life: self.life.clone() }
    }
}

/// What a follower knows of one host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Following {
    /// No run in the FIFO has a lower number. A scan from zero would have to pass the tombstone of
    /// every removed run.
    pub fifo_start: u64,
    /// How far this server has committed the host's history, which is where the host resumes.
    pub cursor: Option<Cursor>,
    /// How far the host had committed when it last sent a notice.
    pub host_committed: BranchPosition,
    /// What the host last said that this server may read.
    pub readable: Vec<Pattern>,
    /// The most record bytes that the host admits in one delta, as it last reported.
    pub max_delta: Option<u64>,
}

fn fifo(host: &ServerName) -> Key<InboundRun> {
    Key::new(Table::FollowerFifo).server(host)
}

fn following_key(host: &ServerName) -> Key<Following> {
    Key::new(Table::Following).server(host)
}

impl Rows {
    /// What is known of `host`. The default if it has never been followed.
    pub fn following(&self, host: &ServerName) -> Result<Following> {
        Ok(self.get(following_key(host))?.unwrap_or_default())
    }

    /// The first `limit` runs from `host` whose number is at least `start`.
    pub fn inbound_runs(
        &self,
        host: &ServerName,
        start: u64,
        limit: usize,
    ) -> Result<Vec<InboundRun>> {
        self.scan(fifo(host).number(start)..fifo(host).end(), limit)
    }
}

impl FollowerTables<'_> {
    pub fn set_following(&mut self, host: &ServerName, following: &Following) {
        self.put(following_key(host), following);
    }

    /// Adds a run to its host's FIFO, or replaces it.
    pub fn enqueue_run(&mut self, inbound: &InboundRun) {
        self.put(fifo(&inbound.run.stream.host).number(inbound.number), inbound);
    }

    /// Removes a run from its FIFO. Its payload now belongs to the caller.
    pub fn dequeue_run(&mut self, inbound: &InboundRun) {
        self.delete(fifo(&inbound.run.stream.host).number(inbound.number));
    }
}
