//! The records of a role log. They are kept as JSON, so that an operator can read them where they lie.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::base::name::{MemberName, RoleName};

/// One time that a member holds a role.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tenure {
    /// The position of the claim, which is the fencing token.
    pub epoch: u64,
    /// The claimant's random number. It tells two processes of one name apart, and two logs that gave one epoch.
    pub run: u64,
}

/// The random number of one unbroken journal. A member that loses anything takes a new one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DiskId(pub u64);

/// What the roster says of a member. An application's worker leaves all of it empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RosterEntry {
    /// The random number of the directory that joined under this name.
    pub seat: u64,
    /// `HOST:PORT`, where the other members dial it.
    pub address: String,
    /// The URL of its API.
    pub api: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lease {
    pub holder: MemberName,
    pub tenure: Tenure,
    /// How long it lasts, on the clock of whoever reads it.
    pub millis: u64,
}

/// What only a cluster's role has.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Charter {
    /// The public half of the key that the members share, as `tidepost id` would print it.
    pub key: String,
    /// The disks that hold all that was acknowledged.
    pub in_sync: BTreeMap<MemberName, DiskId>,
    /// The member that has the first claim to a lease that was given up.
    pub successor: Option<MemberName>,
    /// The position of the last recovery by force that may have lost something, or 0.
    pub forced_at: u64,
    /// Whether the server has yet to be told of that loss.
    pub has_untold_loss: bool,
}

/// The new value of one key of a role. `None` is a tombstone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoleChange {
    Member { name: MemberName, entry: Option<RosterEntry> },
    Lease(Option<Lease>),
    Charter(Charter),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoleRecord {
    pub role: RoleName,
    /// That of the page which first had it.
    pub position: u64,
    pub change: RoleChange,
}

/// One append to a role log. It repeats every record that still counts, so a reader needs only the newest page.
/// A log keeps it as JSON, by serde.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "WrittenPage", into = "WrittenPage")]
pub struct RolePage {
    /// Pages count from 1. An empty log stands at 0.
    pub position: u64,
    #[doc(hidden)]
    pub records: Vec<RoleRecord>,
}

/// Each page restates the one before, so a release that passed over fields it did not know would also erase them.
/// The format comes first, and is refused before the rest is looked at.
#[derive(Serialize, Deserialize)]
struct WrittenPage {
    #[serde(deserialize_with = "known_format")]
    format: u32,
    position: u64,
    records: Vec<RoleRecord>,
}

const FORMAT: u32 = 1;

impl RolePage {
    /// Whether a page whose `format` is this was written by a later release.
    #[doc(hidden)]
    pub fn is_newer(format: u64) -> bool {
        format > FORMAT.into()
    }
}

fn known_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        FORMAT => Ok(FORMAT),
        format => Err(D::Error::custom(format_args!(
            "its page has format {format}, and this release reads {FORMAT}; run a newer release of tidepost"
        ))),
    }
}

impl From<WrittenPage> for RolePage {
    fn from(WrittenPage { position, records, .. }: WrittenPage) -> Self {
        Self { position, records }
    }
}

impl From<RolePage> for WrittenPage {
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
        for newer in [r#"{"format":2,"position":1,"records":[]}"#, r#"{"format":2,"position":"far"}"#] {
            assert!(read(newer).unwrap_err().to_string().contains("format 2, and this release reads 1"));
        }
        assert_eq!(read(r#"{"format":1,"position":1,"records":[],"note":0}"#).unwrap().position, 1);
    }
}
