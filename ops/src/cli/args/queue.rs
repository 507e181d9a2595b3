//! `tidepost queue`.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::{Args, Subcommand};
use tidepost_wire::{DeltaId, ServerName};

use super::Discarding;
use crate::config::parse_duration;
use crate::schema::QueueState;
use crate::schema::pattern::StreamPattern;

#[derive(Debug, Subcommand)]
pub(crate) enum QueueCommand {
    /// List the deltas that are outbound, unsettled, inbound or dead letters
    List {
        #[command(flatten)]
        filter: Filter,
        /// Stop after this many
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Tell what one queued delta is, why it waits, and what can be done
    Show {
        id: DeltaId,
        /// Print its records instead, as `read` would
        #[arg(long)]
        payload: bool,
    },
    /// Count the deltas in each queue by age
    Shape {
        #[command(flatten)]
        filter: Filter,
        /// Give each stream a row, the fullest first
        #[arg(long)]
        by_stream: bool,
    },
    /// Discard dead letters, and outbound deltas that were never sent
    Drop {
        #[command(flatten)]
        chosen: Chosen,
        #[command(flatten)]
        discarding: Discarding,
    },
    /// Submit dead letters again, each as a new delta, in their first order
    Requeue {
        #[command(flatten)]
        chosen: Chosen,
        /// Also those that close or delete or may commit twice, and those whose condition is spent, without that
        #[arg(long)]
        force: bool,
        /// Say what would happen, and do nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Stop applying, across restarts too. Queueing and acking go on
    Pause,
    /// Start applying again
    Resume,
    /// Wait until nothing is queued. On a stopped server, run the links until then
    Drain(Drain),
}

#[derive(Debug, Args)]
pub(crate) struct Drain {
    /// Wait only for this peer
    #[arg(long, value_name = "NAME")]
    pub(crate) peer: Option<ServerName>,
    /// Give up after this long, with exit status 3
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) timeout: Option<Duration>,
    /// Exit 3 for any dead letter, also one that an earlier drain has reported
    #[arg(long)]
    pub(crate) fail_on_dead: bool,
}

#[derive(Debug, Clone, Default, Args)]
pub(crate) struct Filter {
    /// Only what goes to this server or came from it
    #[arg(long, value_name = "NAME")]
    pub(crate) peer: Option<ServerName>,
    /// Only these streams. In a pattern, * matches anything; it may end in @HOST
    #[arg(long, value_name = "PATTERN")]
    pub(crate) stream: Option<StreamPattern>,
    /// Only the dead letters
    #[arg(long, conflicts_with = "state")]
    pub(crate) dead: bool,
    /// Only this queue
    #[arg(long)]
    pub(crate) state: Option<QueueState>,
    /// Only what has waited this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) older_than: Option<Duration>,
}

#[derive(Debug, Args)]
pub(crate) struct Chosen {
    /// As `tidepost queue list` gives them
    #[arg(value_name = "ID", required_unless_present = "all")]
    #[arg(conflicts_with_all = ["all", "peer", "stream", "dead", "state", "older_than"])]
    pub(crate) ids: Vec<DeltaId>,
    /// All for which it can be done, as far as the filters let through
    #[arg(long)]
    pub(crate) all: bool,
    #[command(flatten)]
    pub(crate) filter: Filter,
}
