//! `tidepost repair`, `trim` and `restore`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use tidepost_wire::ServerName;

use super::{Discarding, parse_stream};

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("how").required(true).args(["from", "accept_loss"])))]
pub(crate) struct Repair {
    /// With --accept-loss it may be left out, to give up only damaged receipts and kept deltas
    #[arg(value_parser = parse_stream)]
    pub(crate) stream: Option<String>,
    /// Take this peer's history. The deltas of a branch that loses become dead letters
    #[arg(long, value_name = "PEER", requires = "stream")]
    pub(crate) from: Option<ServerName>,
    /// Turn damage into a gap for good. At its host, a broken stream goes on as it is there
    #[arg(long)]
    pub(crate) accept_loss: bool,
    #[command(flatten)]
    pub(crate) discarding: Discarding,
}

#[derive(Debug, Args)]
pub(crate) struct Trim {
    #[arg(value_parser = parse_stream)]
    pub(crate) stream: String,
    /// The first version that stays. Later ones keep their numbers
    #[arg(long, value_name = "VERSION")]
    pub(crate) before: u64,
    /// Also what a follower has yet to take. It then has a gap
    #[arg(long)]
    pub(crate) force: bool,
    #[command(flatten)]
    pub(crate) discarding: Discarding,
}

#[derive(Debug, Args)]
pub(crate) struct Restore {
    /// The backup, or - for standard input
    #[arg(required_unless_present = "finish")]
    pub(crate) file: Option<PathBuf>,
    /// Only rehearse it in a scratch directory under TMPDIR, and verify the result
    #[arg(long)]
    pub(crate) check: bool,
    /// In place of FILE: end a recovery's wait for the peers that will not come
    #[arg(long, conflicts_with_all = ["file", "check"])]
    pub(crate) finish: bool,
    /// With --finish: name those peers, and do nothing
    #[arg(long, conflicts_with_all = ["file", "check"])]
    pub(crate) dry_run: bool,
    /// With --finish: do not ask first on a terminal
    #[arg(long, short, conflicts_with_all = ["file", "check"])]
    pub(crate) yes: bool,
}
