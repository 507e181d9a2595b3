//! The JSON of `/v1/admin/peers` and of `tidepost peer`.
//!
//! A peer is a server whose name and public key are in this server's configuration. The fields
//! mirror the settings in the peer's table of `tidepost.toml`. A stream is hosted at the server
//! that orders its writes. The grants (`read`, `append`, `write`) are patterns of the streams
//! hosted here that the peer may use; `follow` has patterns of the peer's streams that this server
//! copies. A relay is a server that stores and forwards traffic for others.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidepost_replicator::PeerSettings;
use tidepost_wire::{Grants, Pattern, PublicKey, ServerName};
use utoipa::ToSchema;

/// A peer's settings as they are in force.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerEntry {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// The public key in force. After a rotation it differs from the key in the file.
    pub(crate) key: String,
    /// Where this server dials the peer. Empty if it does not dial.
    pub(crate) address: Vec<String>,
    /// The relays through which the peer is reached.
    #[schema(value_type = Vec<String>)]
    pub(crate) via: Vec<ServerName>,
    /// Whether this server uses the peer as a relay.
    pub(crate) relay: bool,
    #[schema(value_type = Vec<String>)]
    pub(crate) read: Vec<Pattern>,
    #[schema(value_type = Vec<String>)]
    pub(crate) append: Vec<Pattern>,
    #[schema(value_type = Vec<String>)]
    pub(crate) write: Vec<Pattern>,
    /// The peer's streams that this server keeps copies of.
    #[schema(value_type = Vec<String>)]
    pub(crate) follow: Vec<Pattern>,
    pub(crate) follow_from: FollowFrom,
    /// Seconds for which the peer may be away before that is a warning.
    pub(crate) expect_offline_s: f64,
}

impl PeerEntry {
    pub(crate) fn new(name: &ServerName, peer: &PeerSettings) -> Self {
        let PeerSettings { key, addresses, via, relay, grants, follow, expect_offline, .. } =
            peer.clone();
        let expect_offline_s = expect_offline.as_secs_f64();
        let Grants { read, append, write } = grants;
        Self {
            name: name.clone(),
            key: key.to_string(),
            address: addresses,
            via,
            relay,
            read,
            append,
            write,
            follow,
            follow_from: if peer.follow_from_now { FollowFrom::Now } else { FollowFrom::Start },
            expect_offline_s,
        }
    }
}

/// The settings to write to a peer's table. A setting that is null is not written.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PeerChange {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) key: Option<String>,
    pub(crate) address: Option<Vec<String>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) via: Option<Vec<ServerName>>,
    pub(crate) relay: Option<bool>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) read: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) append: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) write: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) follow: Option<Vec<Pattern>>,
    pub(crate) follow_from: Option<FollowFrom>,
    pub(crate) expect_offline: Option<String>,
}

impl PeerChange {
    /// A change that sets only the key.
    pub(crate) fn new(name: ServerName, key: PublicKey) -> Self {
        Self {
            name,
            key: Some(key.to_string()),
            address: None,
            via: None,
            relay: None,
            read: None,
            append: None,
            write: None,
            follow: None,
            follow_from: None,
            expect_offline: None,
        }
    }

    /// The key and grants of a guest, a peer that has joined by an invite and is not in the file
    /// yet.
    pub(crate) fn of_guest(name: &ServerName, guest: &PeerSettings) -> Self {
        let Grants { read, append, write } = guest.grants.clone();
        Self {
            read: Some(read),
            append: Some(append),
            write: Some(write),
            ..Self::new(name.clone(), guest.key)
        }
    }

    /// The name and TOML value of each setting that the change gives.
    pub(crate) fn settings(&self) -> impl Iterator<Item = (&'static str, toml_edit::Value)> {
        let patterns = |list: &Option<Vec<Pattern>>| {
            list.as_ref().map(|list| list.iter().map(Pattern::as_str).collect())
        };
        let all = [
            ("key", self.key.as_ref().map(Into::into)),
            ("address", self.address.as_ref().map(|list| list.iter().collect())),
            ("via", self.via.as_ref().map(|list| list.iter().map(ServerName::as_str).collect())),
            ("relay", self.relay.map(Into::into)),
            ("read", patterns(&self.read)),
            ("append", patterns(&self.append)),
            ("write", patterns(&self.write)),
            ("follow", patterns(&self.follow)),
            ("follow_from", self.follow_from.map(|from| from.word().into())),
            ("expect_offline", self.expect_offline.as_ref().map(Into::into)),
        ];
        all.into_iter().filter_map(|(key, value)| Some((key, value?)))
    }
}

/// A peer's settings after a change.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerChanged {
    #[serde(flatten)]
    pub(crate) peer: PeerEntry,
    /// False if the peer had these settings already.
    pub(crate) changed: bool,
    /// The settings that were accepted but have no effect, each with its remedy.
    pub(crate) warnings: Vec<String>,
}

/// The result of removing a peer.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerRemoval {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) dry_run: bool,
    /// The number of queued deltas that became, or would become, dead letters.
    pub(crate) dead_letters: u64,
}

/// Whether an operator keeps a peer's link closed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerHold {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) held: bool,
}

/// The result of ending the wait for the next dial or resend.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Retried {
    /// The peer that was tried. Null if all peers were.
    #[schema(value_type = Option<String>)]
    pub(crate) name: Option<ServerName>,
    /// Whether that peer's link is held, so that it was not tried.
    pub(crate) held: bool,
}

/// Where the copy of a peer's stream begins: at its first record, or at its present end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FollowFrom {
    Start,
    Now,
}

impl FollowFrom {
    /// The value as it stands in `tidepost.toml`.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Now => "now",
        }
    }
}

impl FromStr for FollowFrom {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = [Self::Start, Self::Now]
            .into_iter()
            .find(|from| text.eq_ignore_ascii_case(from.word()));
        named.ok_or("write \"start\" or \"now\"")
    }
}
