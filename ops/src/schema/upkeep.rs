//! The JSON of the commands that check and maintain stored data: `verify`, `repair`, `retire`,
//! `trim` and `restore --finish`.
//!
//! A version is a record's number in its stream. A stream is broken when two histories of it
//! conflict. Retiring moves old history from the database to archive files, and trimming removes
//! it. Kept deltas are writes that already have their outcome, and that the server which submitted
//! them still stores in case the stream's host, the server that orders its writes, loses them. A
//! receipt records the outcome of a write.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tidepost_replicator::{Fault, Flaw, Head, StoreError};
use tidepost_wire::{ServerName, StreamRef};
use utoipa::ToSchema;

/// A range of versions, from just after `after` to `through` inclusive.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct Gap {
    pub(crate) after: u64,
    pub(crate) through: u64,
}

impl Gap {
    /// The ranges of versions that a stream lacks for good on this server.
    pub(crate) fn all_of(head: &Head) -> Vec<Self> {
        head.gaps().iter().map(Self::of).collect()
    }

    /// Converts a range of versions, which count from 1.
    pub(crate) fn of(versions: &RangeInclusive<u64>) -> Self {
        Self { after: versions.start() - 1, through: *versions.end() }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.through.saturating_sub(self.after) {
            0 => write!(f, "just after version {}", self.after),
            1 => write!(f, "version {}", self.through),
            _ => write!(f, "versions {} to {}", self.after + 1, self.through),
        }
    }
}

/// Something stored that cannot be read, or is not what it should be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct Damage {
    /// Null if the damage is outside every stream's history: in a queue, receipts or kept deltas.
    pub(crate) stream: Option<String>,
    /// The versions that are affected, if they are known.
    pub(crate) versions: Option<Gap>,
    pub(crate) what: String,
    /// Whether the damage is in a receipt or a kept delta, which `repair --accept-loss` may give
    /// up.
    pub(crate) spare: bool,
}

impl Damage {
    /// Describes a fault in a stream's history. If the fault began in an earlier incarnation of the
    /// stream, its range starts at the first version of the later one.
    pub(crate) fn of_fault(stream: &StreamRef, Fault { from, to, what, .. }: &Fault) -> Self {
        let after = if from.since == to.since { from.version } else { 0 };
        Self {
            versions: Some(Gap { after, through: to.version }),
            ..Self::of_error(Some(stream), what)
        }
    }

    /// Describes a failed read. `error` is the text of a [`StoreError`], whose general remedy is
    /// left out because the commands give a more exact one.
    pub(crate) fn of_error(stream: Option<&StreamRef>, error: &str) -> Self {
        let place = error.strip_suffix(&StoreError::Damaged(String::new()).to_string());
        let what = place.map_or_else(|| error.into(), |place| format!("{place} is damaged"));
        Self { stream: stream.map(ToString::to_string), versions: None, what, spare: false }
    }
}

impl From<&Flaw> for Damage {
    fn from(flaw: &Flaw) -> Self {
        Self { stream: None, versions: None, what: flaw.what.clone(), spare: flaw.is_spare }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.stream, self.versions) {
            (Some(stream), Some(versions)) => write!(f, "{stream}, {versions}: {}", self.what),
            (Some(stream), None) => write!(f, "{stream}: {}", self.what),
            (None, _) => f.write_str(&self.what),
        }
    }
}

/// What one step of a check found.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct VerifyPage {
    /// The streams whose check ended in this step.
    pub(crate) items: Vec<VerifyEntry>,
    /// The damage that this step found.
    pub(crate) damage: Vec<Damage>,
    /// The number of records that this step checked.
    pub(crate) records: u64,
    /// The stream in the middle of which this step stopped, if it did.
    pub(crate) at: Option<String>,
    /// The value to pass as `after` for the next step. Null after the last step.
    pub(crate) next: Option<String>,
}

/// The result of checking one stream.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct VerifyEntry {
    pub(crate) stream: String,
    pub(crate) ok: bool,
    pub(crate) version: u64,
    /// The history hash at `version`.
    pub(crate) hash: String,
    /// The number of records that were checked.
    pub(crate) records: u64,
    /// False if the stream's host is no longer a peer, so that signatures could not be checked.
    pub(crate) signed: bool,
    /// The stream's first damage, or else why it is broken.
    pub(crate) error: Option<String>,
    /// Why the stream is broken, if it is.
    pub(crate) broken: Option<String>,
    pub(crate) gaps: Vec<Gap>,
}

/// The result of a repair. It has succeeded if `left` is empty and `broken` is null.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Repaired {
    /// Null if no stream was named.
    pub(crate) stream: Option<String>,
    pub(crate) dry_run: bool,
    /// The damage before the repair.
    pub(crate) found: Vec<Damage>,
    /// Why the stream was broken before the repair.
    pub(crate) was_broken: Option<String>,
    /// The damage after the repair.
    pub(crate) left: Vec<Damage>,
    /// Why the stream is still broken.
    pub(crate) broken: Option<String>,
    /// Whether the repair goes on, and waits for the peer's answer through a relay or a bundle.
    #[serde(default)]
    pub(crate) pending: bool,
    /// The number of dead letters made during the repair, such as from the losing branch of a fork.
    pub(crate) dead_letters: u64,
    /// The stream's version after the repair.
    pub(crate) version: u64,
    pub(crate) gaps: Vec<Gap>,
}

/// What a retirement moved to the archive.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Retired {
    pub(crate) records: u64,
    /// The number of receipts. Each is for one batch of deltas.
    pub(crate) receipts: u64,
    /// The number of records that have not been retired.
    pub(crate) recent_records: u64,
}

/// What a trim removed, or would remove.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Trimmed {
    pub(crate) stream: String,
    pub(crate) dry_run: bool,
    /// The first version that stays.
    pub(crate) before: u64,
    /// The number of records removed.
    pub(crate) records: u64,
    /// The followers that had yet to copy some of those records, and so get a gap.
    #[schema(value_type = Vec<String>)]
    pub(crate) needed_by: Vec<ServerName>,
}

/// The result of ending a recovery's wait for peers.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Finished {
    pub(crate) dry_run: bool,
    pub(crate) was_recovering: bool,
    /// The peers that are no longer waited for.
    #[schema(value_type = Vec<String>)]
    pub(crate) not_met: Vec<ServerName>,
}
