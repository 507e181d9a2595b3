//! The counters that the store keeps in memory.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{ApplyName, Era, Position, Serial, ServerName};

use super::clock::SteadyTime;
use super::commit::CommitNumber;
use super::rows::Rows;
use crate::base::error::Result;
use crate::base::loss::Loss;
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;

/// What a store knows of the last time that a server ran on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LastRun {
    #[default]
    Never,
    Started,
    Stopped,
}

/// The counters that nearly every commit moves. They are one row, written once a commit.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub(crate) server: Option<ServerName>,
    pub(crate) commit: CommitNumber,
    pub(crate) last_run: LastRun,
    pub(crate) paused: bool,
    pub(crate) lamport: u64,
    pub(crate) position: Position,
    /// The records in the commit index, a run with none counting as one.
    pub(crate) records: u64,
    pub(crate) retired: Retired,
    /// How often a stream has lost its start or its end, and how often a fork has been settled.
    pub(crate) trims: u64,
    pub(crate) forks: u64,
    pub(crate) recovery: Recovery,
    pub(crate) broken: u64,
    pub(crate) dead_letters_made: u64,
    pub(crate) last_payload: u64,
    pub(crate) last_segment: u64,
    pub(crate) last_relay_queue: u64,
    pub(crate) serial: Serial,
    pub(crate) era: Era,
    pub(crate) host_fifo: std::ops::Range<u64>,
    /// Only the origins that have something in the host's FIFO.
    pub(crate) shares: BTreeMap<ServerName, Share>,
    /// Each `Apply` that the server runs with, and the first entry of the host's FIFO that came
    /// with it there.
    pub(crate) applies: BTreeMap<ApplyName, u64>,
}

/// How far retirement has come.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Retired {
    pub(crate) position: Position,
    pub(crate) records: u64,
    /// About how many receipts could be retired and have not been.
    pub(crate) receipts_due: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Recovery {
    pub(crate) cause: Option<Loss>,
    pub(crate) has_recovered: bool,
    /// The commit index through here is known to be from before the loss.
    pub(crate) trusted: Position,
    /// The entries of the FIFO before this one may have been applied in what was lost.
    pub(crate) old_entries: u64,
    /// The stamps that entries have reserved during recoveries, and what those count from.
    pub(crate) reserved: u64,
    pub(crate) base: u64,
    /// The staged batches. None has a lower stamp than `staged_from`.
    pub(crate) staged: u64,
    pub(crate) staged_from: u64,
}

/// What one origin has in the FIFO.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) cost: u64,
    pub(crate) tally: Tally,
    /// When it last had nothing there.
    pub(crate) since: SteadyTime,
}

/// Why a peer has to be compared with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PendingPeer {
    Awaited,
    /// It has history beyond a gap, which is taken once no other peer may have what lies between.
    Deferred,
    /// The recovery ended without it.
    Late,
}

pub(crate) fn meta_key() -> Key<Meta> {
    Key::new(Table::Meta)
}

pub(crate) fn pending_peers_key() -> Key<BTreeMap<ServerName, PendingPeer>> {
    Key::new(Table::PendingPeer)
}

impl Rows {
    pub(crate) fn stored_pending_peers(&self) -> Result<BTreeMap<ServerName, PendingPeer>> {
        Ok(self.get(pending_peers_key())?.unwrap_or_default())
    }
}
