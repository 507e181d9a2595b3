//! The server-wide state that the store reads when it opens, and then keeps in memory.
//!
//! [`Meta`] holds the counters of all the tables. It is one row, which every commit rewrites, so
//! the counters always agree with the rows that they count. The modules in `tables` change its
//! fields directly. A second such row lists the peers that a *recovery* waits for, in which the
//! server fetches lost data from them. Both are part of the disk format: never reorder or retype a
//! field.
//!
//! A *delta* is one atomic write, and a *run* is consecutive deltas of one stream. The *commit
//! index* is the table that gives each committed run a position. The *host's FIFO* queues the
//! deltas for the streams that this server orders, each from an *origin*, the server where it was
//! submitted.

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
pub enum LastShutdown {
    /// No server has run on the store.
    #[default]
    Never,
    /// A server started and did not stop cleanly, or is still running.
    Started,
    /// The last server stopped cleanly.
    Stopped,
}

/// The counters of a store. They are one row, which is written with every commit.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Meta {
    /// The server that owns the store. It is set at the first opening, and never changes.
    pub(crate) server: Option<ServerName>,
    /// The number of the last commit that was handed to the writer.
    pub(crate) commit: CommitNumber,
    pub(crate) last_shutdown: LastShutdown,
    /// Whether the operator has stopped the applying of deltas.
    pub(crate) paused: bool,
    /// The highest Lamport stamp that the server has seen or given out.
    pub(crate) lamport: u64,
    /// The position of the newest run in the commit index, or 0 if there is none.
    pub(crate) position: Position,
    /// The number of records in the commit index, where a run with no records counts as one.
    pub(crate) records: u64,
    pub(crate) retired: Retired,
    /// The number of the last trim, which is any event that took records out of a stream.
    pub(crate) trims: u64,
    /// How often a fork (two conflicting histories of one stream) has been resolved here. While
    /// this is 0, checks for the remains of one are skipped.
    pub(crate) forks: u64,
    pub(crate) recovery: RecoveryState,
    /// The number of rows in the table of broken streams.
    pub(crate) broken: u64,
    /// The number that the next dead letter gets.
    pub(crate) dead_letters_made: u64,
    /// A number that nothing uses. It only keeps the later fields in their places.
    unused: u64,
    /// The number of the newest arena of payload addresses. Numbers are not reused.
    pub(crate) last_arena: u64,
    /// The id of the newest queue of the relay store. Ids are not reused.
    pub(crate) last_relay_queue: u64,
    /// The highest serial that the server is known to have issued. Serials order the signed
    /// statements that it sends through relays.
    pub(crate) serial: Serial,
    /// The server's present era, which changes after a loss or a resolved fork, and so tells peers
    /// that its earlier statements may no longer hold.
    pub(crate) era: Era,
    /// The numbers of the entries in the host's inbound FIFO. Both ends only rise.
    pub(crate) host_fifo: std::ops::Range<u64>,
    /// What each origin has in the host's FIFO. An origin that has nothing there is absent.
    pub(crate) shares: BTreeMap<ServerName, FifoShare>,
    /// Each `Apply` that the server runs with, and the number of the first FIFO entry that arrived
    /// while it did.
    pub(crate) applies: BTreeMap<ApplyName, u64>,
}

/// How far retirement, which moves old history and receipts out of the rows, has come.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Retired {
    /// The commit index is in the archive through this position. Never above [`Meta::position`].
    pub(crate) position: Position,
    /// The value that [`Meta::records`] had at `position`.
    pub(crate) records: u64,
    /// Roughly the number of batches whose receipts could be retired and have not been.
    pub(crate) receipts_due: u64,
}

/// The counters of recovery, in which a server gets lost data back from its peers.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RecoveryState {
    /// Why the server is recovering, or `None` if it is not.
    pub(crate) cause: Option<Loss>,
    /// Whether any history has ever come back from a peer.
    pub(crate) has_recovered: bool,
    /// The commit index through this position is known to be from before the last loss.
    pub(crate) trusted: Position,
    /// The entries of the host's FIFO with lower numbers may have been applied in what was lost.
    pub(crate) old_entries: u64,
    /// The number of Lamport stamps reserved by entries that joined the FIFO during recoveries.
    /// Such an entry stores its stamp as an offset from `base`.
    pub(crate) reserved: u64,
    /// The Lamport stamp from which the reserved stamps count. It is set when a recovery ends.
    pub(crate) base: u64,
    /// The number of batches that have come back from their origins and wait to be applied again.
    /// Such a batch is called staged.
    pub(crate) staged: u64,
    /// No staged batch has a lower Lamport stamp, so a scan can start here.
    pub(crate) staged_from: u64,
}

/// What one origin has in the host's inbound FIFO.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct FifoShare {
    /// The flow-control credit that the origin's entries use.
    pub(crate) cost: u64,
    pub(crate) tally: Tally,
    /// When the origin last went from having no entry to having one.
    pub(crate) since: SteadyTime,
}

/// Why a recovering server still has to compare its data with a peer's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PendingPeer {
    /// The comparison has not finished.
    Awaited,
    /// The peer has history beyond a gap, which is taken once no other peer may have what lies
    /// between.
    Deferred,
    /// The recovery ended without this peer.
    Late,
    /// All of the peer's history is back. The batches that it has kept and has yet to give back
    /// have Lamport stamps above `through`.
    Staging { through: u64 },
    /// Like `Awaited`, but waited for even while it is no peer, because an invite has named it.
    Named,
}

impl PendingPeer {
    /// Whether the recovery waits for a first comparison with the server.
    pub fn is_awaited(self) -> bool {
        matches!(self, Self::Awaited | Self::Named)
    }
}

pub(crate) fn meta_key() -> Key<Meta> {
    Key::new(Table::Meta)
}

/// The end of the commit index, if this is the [`Meta`] row and it can be decoded.
pub(crate) fn position_in_row(key: &[u8], value: &[u8]) -> Option<Position> {
    if key != [Table::Meta as u8] {
        return None;
    }
    Some(tidepost_wire::decode::<Meta>(value).ok()?.position)
}

pub(crate) fn pending_peers_key() -> Key<BTreeMap<ServerName, PendingPeer>> {
    Key::new(Table::PendingPeer)
}

impl Rows {
    /// Reads the peers that a recovery has not finished with. The store keeps a copy in memory.
    pub(crate) fn stored_pending_peers(&self) -> Result<BTreeMap<ServerName, PendingPeer>> {
        Ok(self.get(pending_peers_key())?.unwrap_or_default())
    }
}
