//! The word that a data directory may lack what it once held. Whoever finds that out leaves it as a row,
//! and the protocol takes it up at its next start.

use serde::{Deserialize, Serialize};
use tidepost_wire::encode;

use super::disk::RowChanges;
use super::table::{Key, Table};

/// Why a server may lack what it once acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Loss {
    /// Its directory was made from a backup.
    Restored,
    /// It had run before, and its directory was gone.
    Missing,
    /// A log was damaged, and the transactions after the damage are gone.
    RolledBack,
    /// A peer showed it something under its own signature that it does not hold.
    Shown,
    /// It is a cluster, and was handed by force to a member that was not in sync.
    Forced,
}

pub(crate) fn loss_key() -> Key<Loss> {
    Key::new(Table::Loss)
}

impl Loss {
    /// The transaction that puts it on record, for a disk that no store has open.
    pub fn as_rows(self) -> RowChanges {
        [(loss_key().into_bytes(), Some(encode(&self)))].into()
    }
}
