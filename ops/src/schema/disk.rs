//! The part of a server's status that describes its data directory: the space that it takes, and
//! what the scrub, which reads everything in the background, has found.

use serde::{Deserialize, Serialize};
use tidepost_replicator::DiskStatus;
use utoipa::ToSchema;

use super::time_text;

/// The data directory. The sizes are those on disk, after compression.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct DiskBody {
    /// The sum of the other sizes.
    pub(crate) used_bytes: u64,
    /// Deltas that have not committed: outbound, unsettled, inbound, and dead letters.
    pub(crate) queued_bytes: u64,
    /// Deltas that have their outcome, and are kept in case their host loses them.
    pub(crate) kept_bytes: u64,
    /// What is stored as a relay, for other servers.
    pub(crate) relayed_bytes: u64,
    /// Committed history, with its receipts.
    pub(crate) history_bytes: u64,
    /// The index and its checkpoint.
    pub(crate) index_bytes: u64,
    /// The file that lets the server free space when none is left.
    pub(crate) reserve_file_bytes: u64,
    /// What cleaning can free.
    pub(crate) cleanable_bytes: u64,
    /// Whether deleted records have yet to be wiped from some file.
    pub(crate) erasing: bool,
    /// When a scrub last read everything. Null if none has, or the server is not running.
    pub(crate) scrubbed_at: Option<String>,
    /// The first hundred streams in which the scrub has found damage that is not mended.
    pub(crate) damaged_streams: Vec<String>,
}

impl From<&DiskStatus> for DiskBody {
    fn from(disk: &DiskStatus) -> Self {
        let used = disk.used;
        Self {
            used_bytes: used.total(),
            queued_bytes: used.queued,
            kept_bytes: used.kept,
            relayed_bytes: used.relayed,
            history_bytes: used.history,
            index_bytes: used.index,
            reserve_file_bytes: used.reserve,
            cleanable_bytes: used.cleanable,
            erasing: disk.is_erasing,
            scrubbed_at: disk.scrubbed_at.map(time_text),
            damaged_streams: disk.damaged_streams.iter().map(ToString::to_string).collect(),
        }
    }
}
