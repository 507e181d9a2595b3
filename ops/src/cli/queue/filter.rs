//! The flags with which `tidepost queue list`, `shape`, `drop` and `requeue` choose among queued
//! deltas (writes). The server does the filtering, so this file only turns the flags into a query.
//! A delta must meet every flag that is given, and with none all deltas are chosen.

use std::time::Duration;

use clap::Args;
use tidepost_wire::ServerName;

use crate::base::url::escaped;
use crate::config::parse_duration;
use crate::schema::QueueState;
use crate::schema::pattern::StreamPattern;

/// Conditions on queued deltas. A delta must meet all that are given.
#[derive(Debug, Clone, Default, Args)]
pub(super) struct Filter {
    /// Only the deltas that go to the server of this name or came from it
    #[arg(long, value_name = "NAME")]
    pub(super) peer: Option<ServerName>,
    /// Only these streams. In a pattern, * matches anything; it may end in @HOST
    #[arg(long, value_name = "PATTERN")]
    stream: Option<StreamPattern>,
    /// Only the dead letters
    #[arg(long, conflicts_with = "state")]
    dead: bool,
    /// Only this queue
    #[arg(long)]
    state: Option<QueueState>,
    /// Only the deltas that have waited at least this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
}

impl Filter {
    /// The filter as part of a query. Each of its parameters ends in `&`.
    pub(super) fn query(&self) -> String {
        let parameters = [
            self.peer.as_ref().map(|peer| format!("peer={peer}&")),
            self.stream.as_ref().map(|pattern| format!("stream={}&", escaped(pattern))),
            self.dead.then(|| "dead=true&".into()),
            self.state.map(|state| format!("state={}&", state.word())),
            self.older_than.map(|age| format!("older_than={}ms&", age.as_millis())),
        ];
        parameters.into_iter().flatten().collect()
    }

    /// What to tell the user if no delta passes the filter.
    pub(super) fn empty_message(&self) -> &'static str {
        match self.query().as_str() {
            "" => "nothing is queued",
            "dead=true&" => "there are no dead letters",
            _ => "nothing that is queued passes these filters",
        }
    }
}
