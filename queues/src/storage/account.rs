//! The account of a storage's disk space: every byte of its files, by what it is there for.

use super::shared::Shared;
use crate::base::address::Purpose;
use crate::base::error::Result;
use crate::base::files::FileName;
use crate::base::index::Index;

/// The disk space that a storage takes, in bytes as they are stored, and so after compression.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// Committed history with its receipts, and the inbound queues.
    pub history: u64,
    /// Writes that were accepted here for other servers: queued, or kept after their outcome.
    pub sent: u64,
    pub dead_letters: u64,
    /// Traffic that is stored on its way between other servers.
    pub relayed: u64,
    /// The index, and its checked copy.
    pub index: u64,
    /// The reserve file.
    pub reserve: u64,
    /// What cleaning can free: released payloads, the log's framing and row changes, and the
    /// log's prepared room.
    pub cleanable: u64,
}

/// Measures the files. Payloads that were released since the last flush still count as live.
pub(super) fn account(shared: &Shared) -> Result<Account> {
    let mut live = [0; Purpose::ALL.len()];
    let mut add = |bytes: [u64; 4]| {
        for (sum, bytes) in live.iter_mut().zip(bytes) {
            *sum += bytes;
        }
    };
    for file in shared.catalog().files().values() {
        add(file.row.live);
    }
    for layer in shared.view.recent().layers() {
        add(layer.totals.added);
    }
    let mut account = Account {
        history: live[Purpose::History as usize],
        sent: live[Purpose::Sent as usize],
        dead_letters: live[Purpose::DeadLetters as usize],
        relayed: live[Purpose::Relayed as usize],
        index: shared.view.index().bytes(),
        ..Account::default()
    };
    let mut payload_files = 0;
    for (name, size) in shared.files.list()? {
        match name {
            FileName::Log(_) | FileName::Segment(_) | FileName::Spare => {
                payload_files += size.allocated;
            }
            FileName::Checkpoint(_) | FileName::HighWater => account.index += size.allocated,
            FileName::Reserve => account.reserve = size.allocated,
        }
    }
    account.cleanable = payload_files.saturating_sub(live.iter().sum());
    Ok(account)
}
