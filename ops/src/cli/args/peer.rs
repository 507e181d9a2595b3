//! `tidepost peer`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use tidepost_wire::{Pattern, PublicKey, ServerName};

use super::{Discarding, GrantFlags};
use crate::config::{parse_address, parse_duration};
use crate::schema::FollowFrom;

#[derive(Debug, Subcommand)]
pub(crate) enum PeerCommand {
    /// Add a peer. It may do only what it is granted, with the streams hosted here
    #[command(mut_arg("key", |key| key.required(true)))]
    Add(Box<PeerFlags>),
    /// List the peers and their grants
    List,
    /// Change a peer. Each flag replaces what it names, and the rest stays
    Set {
        #[command(flatten)]
        peer: Box<PeerFlags>,
        /// Leave this list empty
        #[arg(long, value_name = "LIST")]
        clear: Vec<PeerList>,
    },
    /// End the wait for the next dial or resend
    Retry { name: ServerName },
    /// Close a peer's link and keep it closed, across restarts too. Queueing goes on
    Hold { name: ServerName },
    /// Let a held link open again
    Release { name: ServerName },
    /// Remove a peer, and close its link. The copies of its streams stay
    Remove {
        name: ServerName,
        /// Also if deltas are queued for it. They become dead letters, whose outcome is unknown
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        discarding: Discarding,
    },
}

#[derive(Debug, Args)]
pub(crate) struct PeerFlags {
    pub(crate) name: ServerName,
    /// What `tidepost id` prints there
    #[arg(long)]
    pub(crate) key: Option<PublicKey>,
    /// Where to dial it. Without one, it dials us, or is reached by relay or bundle
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    pub(crate) address: Option<Vec<String>>,
    /// A relay that is the first hop on the way to it
    #[arg(long, value_name = "PEER")]
    pub(crate) via: Option<Vec<ServerName>>,
    /// Let it carry, and so read, what passes between this server and other peers
    #[arg(long, conflicts_with = "no_relay")]
    pub(crate) relay: bool,
    /// Undo --relay
    #[arg(long)]
    pub(crate) no_relay: bool,
    #[command(flatten)]
    pub(crate) grants: GrantFlags,
    /// Which of its streams to copy here. At first, all that it grants
    #[arg(long, value_name = "PATTERN")]
    pub(crate) follow: Option<Vec<Pattern>>,
    /// Copy a stream from its start, as at first, or leave out what it holds at the next link
    #[arg(long, value_name = "WHEN")]
    pub(crate) follow_from: Option<FollowFrom>,
    /// How long it may be away before the alerts and the status call that trouble
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) expect_offline: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum PeerList {
    Address,
    Via,
    Read,
    Append,
    Write,
    Follow,
}
