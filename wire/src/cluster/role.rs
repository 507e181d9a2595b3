//! The records of a role log, on which leader election runs.
//!
//! A role is a named lock that one member holds at a time, under a lease. Its log lives in a store
//! with a conditional append, such as etcd, and each append is a page that restates the role's
//! whole state. Pages are JSON, so that an operator can read them in that store. The field names
//! here are therefore the stored format, and must not change. The replicator has the rules for
//! claiming and renewing.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::epoch_index::{LogId, Tenure};
use crate::base::name::{MemberName, RoleName};

/// The random id of one member's unbroken journal. A member that loses any data takes a new id.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct DiskId(pub u64);

/// What a role's list of members records about one of them. An application's worker leaves every
/// field empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RosterEntry {
    /// The random number of the directory that joined under this name.
    pub seat: u64,
    /// `HOST:PORT`, where the other members dial this one.
    pub address: String,
    /// The URL of the member's HTTP API.
    pub api: String,
}

/// A member's hold on a role, which lapses unless it is renewed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lease {
    pub holder: MemberName,
    pub tenure: Tenure,
    /// How long the lease lasts, in milliseconds. Each reader times it on its own clock.
    pub millis: u64,
}

/// The state that a cluster's role has besides its members and its lease.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterState {
    /// The public half of the key that the members share, as `tidepost id` would print it.
    pub key: String,
    /// The members, with their disks, that hold everything that was acknowledged.
    pub in_sync: BTreeMap<MemberName, DiskId>,
    /// The member that has the first claim to a lease that was given up.
    pub successor: Option<MemberName>,
    /// The position of the last forced recovery that may have lost data, or 0 if there was none.
    pub forced_at: u64,
    /// Whether the server has yet to be told of the loss at `forced_at`.
    pub has_untold_loss: bool,
    /// The committed entries on either side of the latest takeovers, oldest first. They show
    /// whether a member that has been away for longer than any journal reaches holds another
    /// history.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub landmarks: Vec<LogId>,
    /// Whether a member that has been removed still holds `key`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_new_key: bool,
    /// The latest keys that `key` has replaced, by which a removed member knows its cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_keys: Vec<String>,
}

/// The new value of one key of a role. `None` is a tombstone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoleChange {
    /// A member's entry in the roster.
    Member {
        name: MemberName,
        entry: Option<RosterEntry>,
    },
    Lease(Option<Lease>),
    Charter(ClusterState),
}

/// The present value of one key of a role.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoleRecord {
    pub role: RoleName,
    /// The position of the page that first had this record.
    pub position: u64,
    pub change: RoleChange,
}

/// One append to a role log. A page repeats every record that still counts, so a reader needs only
/// the newest. A log stores it as JSON, by serde.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredPage", into = "StoredPage")]
pub struct RolePage {
    /// The page's number, from 1. An empty log stands at 0.
    pub position: u64,
    #[doc(hidden)]
    pub records: Vec<RoleRecord>,
}

/// A page as it is stored, with its format.
///
/// Each page restates the one before, so a release that skipped fields that it did not know would
/// also erase them. The format therefore comes first, and a newer one is refused before the rest is
/// read.
#[derive(Serialize, Deserialize)]
struct StoredPage {
    #[serde(deserialize_with = "known_format")]
    format: u32,
    position: u64,
    records: Vec<RoleRecord>,
}

/// The format of the pages that this release writes and reads.
const FORMAT: u32 = 1;

impl RolePage {
    /// Whether a page whose `format` is this was written by a later release.
    #[doc(hidden)]
    pub fn is_newer(format: u64) -> bool {
        format > FORMAT.into()
    }
}

/// Reads a page's format, and fails with advice to upgrade unless it is [`FORMAT`].
fn known_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        FORMAT => Ok(FORMAT),
        format => Err(D::Error::custom(format_args!(
            "its page has format {format}, and this release reads {FORMAT}; run a newer release of tidepost"
        ))),
    }
}

impl From<StoredPage> for RolePage {
    fn from(StoredPage { position, records, .. }: StoredPage) -> Self {
        Self { position, records }
    }
}

impl From<RolePage> for StoredPage {
    fn from(RolePage { position, records }: RolePage) -> Self {
        Self { format: FORMAT, position, records }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_of_a_newer_format_is_refused_by_name_and_a_further_field_is_passed_over() {
        let read = serde_json::from_str::<RolePage>;
        for newer in
            [r#"{"format":2,"position":1,"records":[]}"#, r#"{"format":2,"position":"far"}"#]
        {
            assert!(
                read(newer).unwrap_err().to_string().contains("format 2, and this release reads 1")
            );
        }
        assert_eq!(read(r#"{"format":1,"position":1,"records":[],"note":0}"#).unwrap().position, 1);
    }
}
