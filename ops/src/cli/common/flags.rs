//! The groups of flags, and the parser of stream names, that several commands share. The doc
//! comments on the fields are `--help` text. Nothing here contacts a server. A stream's host is the
//! one server that orders its writes.

use std::io::IsTerminal;
use std::net::SocketAddr;

use clap::Args;
use tidepost_wire::{NameError, Pattern, StreamName, StreamRef};

use crate::config::{self, Listen, parse_socket};

/// The flags of every command that discards something.
#[derive(Debug, Clone, Copy, Args)]
pub(crate) struct Discarding {
    /// Say what would happen, and do nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask for confirmation on a terminal
    #[arg(long, short)]
    pub(crate) yes: bool,
}

impl Discarding {
    /// Whether to ask before discarding. A script, whose input is no terminal, is never asked.
    pub(crate) fn asks(self) -> bool {
        !self.dry_run && !self.yes && std::io::stdin().is_terminal()
    }
}

/// Where a new server or a new member of a cluster is to listen.
#[derive(Debug, Args)]
pub(crate) struct Ports {
    /// Where peers dial in, or none to only dial out
    #[arg(long, value_name = "ADDR", default_value = config::LINK_LISTEN)]
    pub(crate) listen: Listen,
    /// Where applications and commands connect
    #[arg(long, value_name = "ADDR", default_value = config::API_LISTEN)]
    #[arg(value_parser = parse_socket)]
    pub(crate) api: SocketAddr,
    /// Where /metrics, /healthz and /readyz are served, or none
    #[arg(long, value_name = "ADDR", default_value = config::METRICS_LISTEN)]
    pub(crate) metrics: Listen,
}

/// What a peer may do with the streams hosted here. A flag that was not given is `None`.
#[derive(Debug, Args)]
pub(crate) struct GrantFlags {
    /// Streams hosted here that the peer may copy. In a pattern, * matches anything
    #[arg(long, value_name = "PATTERN")]
    pub(crate) read: Option<Vec<Pattern>>,
    /// Streams hosted here that the peer may create and append to
    #[arg(long, value_name = "PATTERN")]
    pub(crate) append: Option<Vec<Pattern>>,
    /// Streams hosted here that the peer may create, append to, close and delete
    #[arg(long, value_name = "PATTERN")]
    pub(crate) write: Option<Vec<Pattern>>,
}

/// Checks a stream given as `NAME@HOST` or as `NAME`. It stays text, since only the server knows
/// the default host of a bare name.
pub(crate) fn parse_stream(text: &str) -> Result<String, NameError> {
    if text.contains('@') {
        text.parse::<StreamRef>().map(|stream| stream.to_string())
    } else {
        text.parse::<StreamName>().map(|_| text.into())
    }
}
