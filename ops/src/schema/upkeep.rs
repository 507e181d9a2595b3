//! What `verify`, `repair`, `retire`, `trim` and `restore --finish` report.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tidepost_replicator::{Fault, Flaw, Head, StoreError};
use tidepost_wire::{ServerName, StreamRef};
use utoipa::ToSchema;

/// The versions after `after` and through `through`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct Gap {
    pub(crate) after: u64,
    pub(crate) through: u64,
}

impl Gap {
    pub(crate) fn all_of(head: &Head) -> Vec<Self> {
        head.gaps().iter().map(Self::of).collect()
    }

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
    /// Null for what is no stream's history: a queue, receipts or kept deltas.
    pub(crate) stream: Option<String>,
    pub(crate) versions: Option<Gap>,
    pub(crate) what: String,
    /// Whether it is a receipt or a kept delta, for which nothing waits.
    pub(crate) spare: bool,
}

impl Damage {
    pub(crate) fn of_fault(stream: &StreamRef, Fault { from, to, what, .. }: &Fault) -> Self {
        let after = if from.since == to.since { from.version } else { 0 };
        Self { versions: Some(Gap { after, through: to.version }), ..Self::of_error(Some(stream), what) }
    }

    /// `error` is the text of a [`StoreError`]. Its general remedy is left out, since the commands know a closer one.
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

/// One step of a check. `next` is the `after` of the next step.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct VerifyPage {
    /// The streams whose check ended in this step.
    pub(crate) items: Vec<VerifyEntry>,
    /// What this step found.
    pub(crate) damage: Vec<Damage>,
    /// The records that this step checked.
    pub(crate) records: u64,
    /// The stream in which it stopped, if it did.
    pub(crate) at: Option<String>,
    pub(crate) next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct VerifyEntry {
    pub(crate) stream: String,
    pub(crate) ok: bool,
    pub(crate) version: u64,
    pub(crate) hash: String,
    /// The records checked.
    pub(crate) records: u64,
    /// False if its host is no longer a peer, so that its signatures could not be checked.
    pub(crate) signed: bool,
    /// Its first damage, or else why it is broken.
    pub(crate) error: Option<String>,
    /// Why it is broken.
    pub(crate) broken: Option<String>,
    pub(crate) gaps: Vec<Gap>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Repaired {
    pub(crate) stream: Option<String>,
    pub(crate) dry_run: bool,
    /// The damage before the repair, and why the stream was broken.
    pub(crate) found: Vec<Damage>,
    pub(crate) was_broken: Option<String>,
    /// The same afterwards.
    pub(crate) left: Vec<Damage>,
    pub(crate) broken: Option<String>,
    /// Made meanwhile, as from a losing branch.
    pub(crate) dead_letters: u64,
    pub(crate) version: u64,
    pub(crate) gaps: Vec<Gap>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Retired {
    pub(crate) records: u64,
    /// Each is for one batch of deltas.
    pub(crate) receipts: u64,
    /// The records that have not been retired.
    pub(crate) recent_records: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Trimmed {
    pub(crate) stream: String,
    pub(crate) dry_run: bool,
    pub(crate) before: u64,
    pub(crate) records: u64,
    /// The followers that had yet to take some of them, and so get a gap.
    #[schema(value_type = Vec<String>)]
    pub(crate) needed_by: Vec<ServerName>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Finished {
    pub(crate) dry_run: bool,
    pub(crate) was_recovering: bool,
    /// The peers that are no longer waited for.
    #[schema(value_type = Vec<String>)]
    pub(crate) not_met: Vec<ServerName>,
}
