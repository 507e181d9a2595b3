//! `tidepost invite`, `join`, `key` and `bundle`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use tidepost_wire::{Pattern, ServerName};

use crate::config::{parse_address, parse_duration, parse_size};

/// What another server may do with the streams hosted here.
#[derive(Debug, Args)]
pub(crate) struct GrantFlags {
    /// Streams that it may copy. In a pattern, * matches anything
    #[arg(long, value_name = "PATTERN")]
    pub(crate) read: Option<Vec<Pattern>>,
    /// Streams that it may create and append to
    #[arg(long, value_name = "PATTERN")]
    pub(crate) append: Option<Vec<Pattern>>,
    /// Streams that it may also close and delete
    #[arg(long, value_name = "PATTERN")]
    pub(crate) write: Option<Vec<Pattern>>,
}

#[derive(Debug, Args)]
pub(crate) struct Invite {
    /// The server that is to join
    pub(crate) name: ServerName,
    /// Where it can dial this server
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    pub(crate) address: String,
    #[command(flatten)]
    pub(crate) grants: GrantFlags,
    /// How long the invite can be used
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    pub(crate) expires: Duration,
}

#[derive(Debug, Args)]
pub(crate) struct Join {
    /// What `tidepost invite` printed there, or - for standard input. Spaces and line breaks do not matter
    #[arg(required = true)]
    pub(crate) invite: Vec<String>,
    #[command(flatten)]
    pub(crate) grants: GrantFlags,
}

#[derive(Debug, Subcommand)]
pub(crate) enum KeyCommand {
    /// Change to a new key, which peers learn by themselves. It also replaces a key that is lost
    Rotate,
}

#[derive(Debug, Subcommand)]
pub(crate) enum BundleCommand {
    /// Write all that a peer is not known to hold. It settles nothing, and can be repeated
    Export(Export),
    /// Take in a bundle that a peer wrote for this server
    Import {
        /// The bundle, or - for standard input
        file: PathBuf,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Export {
    /// The peer that is to import it
    #[arg(long = "for", value_name = "NAME")]
    pub(crate) peer: ServerName,
    /// Where to write it, or - for standard output
    pub(crate) file: PathBuf,
    /// Stop at about this size. The rest follows once a bundle has come back
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) max_bytes: Option<u64>,
    /// Also what it is known to hold
    #[arg(long)]
    pub(crate) all: bool,
}
