//! Peers, as they are asked for and listed.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidepost_replicator::PeerSettings;
use tidepost_wire::{Grants, Pattern, PublicKey, ServerName};
use utoipa::ToSchema;

#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerEntry {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// The one in force. After a rotation it is not the one in the file.
    pub(crate) key: String,
    pub(crate) address: Vec<String>,
    #[schema(value_type = Vec<String>)]
    pub(crate) via: Vec<ServerName>,
    pub(crate) relay: bool,
    #[schema(value_type = Vec<String>)]
    pub(crate) read: Vec<Pattern>,
    #[schema(value_type = Vec<String>)]
    pub(crate) append: Vec<Pattern>,
    #[schema(value_type = Vec<String>)]
    pub(crate) write: Vec<Pattern>,
    #[schema(value_type = Vec<String>)]
    pub(crate) follow: Vec<Pattern>,
    pub(crate) follow_from: FollowFrom,
    pub(crate) expect_offline_s: f64,
}

impl PeerEntry {
    pub(crate) fn new(name: &ServerName, peer: &PeerSettings) -> Self {
        let PeerSettings { key, addresses, via, relay, grants, follow, expect_offline, .. } = peer.clone();
        let expect_offline_s = expect_offline.as_secs_f64();
        let (read, append, write) = (grants.read, grants.append, grants.write);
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

/// The settings that `peer add` or `peer set` names, as they stand in the peer's table.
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
    /// One that names only the key.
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

    /// All that an invite has given a peer.
    pub(crate) fn of_guest(name: &ServerName, guest: &PeerSettings) -> Self {
        let Grants { read, append, write } = guest.grants.clone();
        Self { read: Some(read), append: Some(append), write: Some(write), ..Self::new(name.clone(), guest.key) }
    }

    pub(crate) fn settings(&self) -> impl Iterator<Item = (&'static str, toml_edit::Value)> {
        let patterns =
            |list: &Option<Vec<Pattern>>| list.as_ref().map(|list| list.iter().map(Pattern::as_str).collect());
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

/// A peer as it is afterwards.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerChanged {
    #[serde(flatten)]
    pub(crate) peer: PeerEntry,
    pub(crate) changed: bool,
    /// What has been accepted and has no effect, each with its remedy.
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerRemoval {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) dry_run: bool,
    /// The deltas that were, or would be, given up.
    pub(crate) dead_letters: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerHold {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) held: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Retried {
    /// Null if all peers were tried.
    #[schema(value_type = Option<String>)]
    pub(crate) name: Option<ServerName>,
    /// Whether that peer's link is held, so that it was not tried.
    pub(crate) held: bool,
}

/// Where the copy of a peer's stream begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FollowFrom {
    Start,
    Now,
}

impl FollowFrom {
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
        let named = [Self::Start, Self::Now].into_iter().find(|from| text.eq_ignore_ascii_case(from.word()));
        named.ok_or("write \"start\" or \"now\"")
    }
}
