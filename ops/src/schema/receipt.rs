//! The JSON of a receipt, which tells a writer what has become of one write.
//!
//! A delta is one atomic write to a stream. It is queued at the server that accepted it, and gets
//! its outcome (committed, duplicate or rejected) from the stream's host, the one server that
//! orders the stream's writes.

use serde::{Deserialize, Serialize};
use tidepost_replicator::{Progress, Receipt};
use tidepost_wire::{Outcome, Rejection};
use utoipa::ToSchema;

/// The `reason` of a receipt whose state is `unknown`.
const UNKNOWN: &str = "its outcome is unknown, since its host was removed or has lost the receipt: it may have committed there";

/// How far one delta has come.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct ReceiptBody {
    /// The delta's id.
    pub(crate) id: String,
    pub(crate) stream: String,
    /// `queued`, `relayed`, `acked`, `committed`, `duplicate`, `rejected`, `dropped` or `unknown`.
    pub(crate) state: String,
    /// The version of the delta's last record, if it is committed or a duplicate.
    pub(crate) version: Option<u64>,
    /// Why the state is `rejected`, `dropped` or `unknown`.
    pub(crate) reason: Option<String>,
}

impl From<&Receipt> for ReceiptBody {
    fn from(receipt: &Receipt) -> Self {
        let (state, version, reason) = match &receipt.progress {
            Progress::Queued => ("queued", None, None),
            Progress::Relayed => ("relayed", None, None),
            Progress::Acked => ("acked", None, None),
            Progress::Unknown => ("unknown", None, Some(UNKNOWN.into())),
            Progress::Settled(Outcome::Committed(tail)) => ("committed", Some(tail.version), None),
            Progress::Settled(Outcome::Duplicate(tail) | Outcome::Resent { tail, .. }) => {
                ("duplicate", Some(tail.version), None)
            }
            Progress::Settled(Outcome::Rejected(why @ Rejection::Dropped)) => {
                ("dropped", None, Some(why.to_string()))
            }
            Progress::Settled(Outcome::Rejected(rejection)) => {
                ("rejected", None, Some(rejection.to_string()))
            }
        };
        Self {
            id: receipt.id.to_string(),
            stream: receipt.stream.to_string(),
            state: state.into(),
            version,
            reason,
        }
    }
}

/// The result of appending records under a key for each, with the receipt of the last record.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Appended {
    /// The number of records that committed now.
    pub(crate) committed: u64,
    /// The number of records that had committed before.
    pub(crate) duplicate: u64,
    /// The number of records that are on disk and have no outcome yet.
    pub(crate) queued: u64,
    #[serde(flatten)]
    #[schema(value_type = ReceiptBody)]
    pub(crate) last: Option<ReceiptBody>,
}
