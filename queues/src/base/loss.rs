//! The marker that a data directory may lack data that it once acknowledged.
//!
//! A restore, or an opening that finds a damaged log, writes the marker as one row, before any
//! server runs on the data. The server reads the row at its next start, deletes it, and begins a
//! *recovery*, in which it fetches what it lacks from its peers (the other servers that it
//! replicates with). Because the marker is on disk, a crash in between cannot make the server
//! forget the loss.

use serde::{Deserialize, Serialize};
use tidepost_wire::encode;

use super::table::{Key, Table};
use super::transaction::RowChanges;

/// Why a server may lack what it once acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Loss {
    /// The directory was made from a backup.
    Restored,
    /// The server had run before, but its directory was gone.
    Missing,
    /// A log was damaged, and the transactions after the damage are gone.
    RolledBack,
    /// A peer showed the server something that it had signed and no longer holds.
    Shown,
    /// The server is a cluster, and was handed by force to a member that was not in sync.
    Forced,
    /// The server has taken the place of one that was lost, by an invite.
    Replaced,
}

pub(crate) fn loss_key() -> Key<Loss> {
    Key::new(Table::Loss)
}

impl Loss {
    /// The transaction that records this loss, for a disk that no store has open.
    pub fn as_rows(self) -> RowChanges {
        [(loss_key().into_bytes(), Some(encode(&self)))].into()
    }
}
