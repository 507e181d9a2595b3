//! A finding as an operator reads it: one thing that is stuck or at risk, and the next step.
//!
//! This file has only the JSON shape; the `findings` folder writes the text. Findings are part of
//! the server's status, and `tidepost status`, `tidepost queue drain` and the status page show
//! them.

use std::fmt;

use serde::{Deserialize, Serialize};
use tidepost_wire::ServerName;
use utoipa::ToSchema;

/// Something that an operator should know, and what to do about it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Finding {
    pub(crate) level: Level,
    /// The peer that the finding is about. Null if it is about the whole server.
    #[schema(value_type = Option<String>)]
    pub(crate) peer: Option<ServerName>,
    /// What is wrong. The text may quote a peer, so it must be escaped when it is shown.
    pub(crate) what: String,
    /// What to do about it. Commands stand in backticks.
    pub(crate) next: String,
    /// Whether this is a reason why a queue does not drain.
    pub(crate) blocks: bool,
}

impl Finding {
    /// Whether the finding concerns `peer` or the whole server. Without a `peer`, every finding
    /// does.
    pub(crate) fn is_about(&self, peer: Option<&ServerName>) -> bool {
        peer.zip(self.peer.as_ref()).is_none_or(|(wanted, peer)| wanted == peer)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Error => "error",
            Level::Warning => "warning",
            Level::Note => "note",
        };
        write!(f, "{level}: {}\n  next: {}", self.what, self.next)
    }
}

/// How serious a finding is. The levels sort worst first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    Error,
    Warning,
    Note,
}
