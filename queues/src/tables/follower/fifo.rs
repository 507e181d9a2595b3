//! A follower's inbound FIFOs, one for each host: applied runs that wait for their commit notices.

use serde::{Deserialize, Serialize};
use tidepost_wire::{BranchPosition, CommitProof, Cursor, Life, Pattern, ServerName, Start, StreamState};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::clock::SteadyTime;
use crate::engine::handle::FollowerTables;
use crate::engine::rows::Rows;
use crate::tables::history::commit_index::StoredRun;

/// One run in a follower's FIFO.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InboundRun {
    /// Its place in the FIFO.
    pub number: u64,
    /// Its lane numbers, the withheld ones too.
    pub slots: std::ops::RangeInclusive<u64>,
    pub records: u64,
    /// On the clock here, since the host's may say anything.
    pub arrived: SteadyTime,
    pub run: StoredRun,
    /// What the stream is after it.
    pub life: Option<Life>,
    pub notice: Option<CommitProof>,
    /// If the copy goes without something before it.
    pub start: Option<Start>,
}

impl InboundRun {
    pub fn state_after(&self) -> StreamState {
        StreamState { mark: self.run.after, life: self.life.clone() }
    }
}

/// What a follower knows of one host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Following {
    /// No run in the FIFO has a lower number. A scan from zero would wade through every deletion.
    pub fifo_start: u64,
    pub cursor: Option<Cursor>,
    /// How far it had committed when it last sent a notice.
    pub reach: BranchPosition,
    /// What the host last said that this server may read.
    pub readable: Vec<Pattern>,
    /// The most record bytes that it last said that it admits in one delta.
    pub max_delta: Option<u64>,
}

fn fifo(host: &ServerName) -> Key<InboundRun> {
    Key::new(Table::FollowerFifo).server(host)
}

fn following_key(host: &ServerName) -> Key<Following> {
    Key::new(Table::Following).server(host)
}

impl Rows {
    pub fn following(&self, host: &ServerName) -> Result<Following> {
        Ok(self.get(following_key(host))?.unwrap_or_default())
    }

    /// The first `limit` runs from `host` whose number is at least `start`.
    pub fn inbound_runs(&self, host: &ServerName, start: u64, limit: usize) -> Result<Vec<InboundRun>> {
        self.scan(fifo(host).number(start)..fifo(host).end(), limit)
    }
}

impl FollowerTables<'_> {
    pub fn set_following(&mut self, host: &ServerName, following: &Following) {
        self.put(following_key(host), following);
    }

    /// Adds a run to its host's FIFO, or replaces it.
    pub fn enqueue_run(&mut self, held: &InboundRun) {
        self.put(fifo(&held.run.stream.host).number(held.number), held);
    }

    /// Removes a run from its FIFO. Its payload now belongs to the caller.
    pub fn dequeue_run(&mut self, held: &InboundRun) {
        self.delete(fifo(&held.run.stream.host).number(held.number));
    }
}
