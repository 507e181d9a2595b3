//! The top of the command line: the global flags and the list of commands. Each command's own
//! arguments are defined beside its code.
//!
//! The doc comments on the clap items are the `--help` text and the manual pages. Scripts rely on
//! the commands and flags, so a release may add to them and never takes one away.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::append::AppendArgs;
use super::backup::{BackupArgs, RestoreArgs};
use super::bundle::BundleCommand;
use super::check::ConfigCommand;
use super::cluster::ClusterCommand;
use super::demo::DemoArgs;
use super::feed::FeedArgs;
use super::help::{CompletionsArgs, ManpagesArgs};
use super::init::InitArgs;
use super::invite::{InviteArgs, JoinArgs};
use super::key::KeyCommand;
use super::peer::PeerCommand;
use super::queue::QueueCommand;
use super::read::ReadArgs;
use super::receipt::ReceiptArgs;
use super::repair::RepairArgs;
use super::retention::TrimArgs;
use super::role::RoleCommand;
use super::serve::ServeArgs;
use super::status::StatusArgs;
use super::stream::{CloseArgs, CreateArgs, DiscardArgs};
use super::token::TokenCommand;
use super::verify::VerifyArgs;
use crate::config::parse_url;

/// The last line of `--help`.
const EXIT_STATUS: &str = "Exit status: 0 done, 1 failed, 2 wrong usage, 3 rejected by the host or \
                           not finished in time.";

/// Replicates append-only streams between independent servers, over links that fail.
#[derive(Debug, Parser)]
#[command(name = "tidepost", version, after_help = EXIT_STATUS)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(super) command: Command,
    /// The server's directory
    #[arg(long, global = true, env = "TIDEPOST_DIR", default_value = "./tidepost-data")]
    #[arg(help_heading = "Server")]
    pub(crate) dir: PathBuf,
    /// The server's configuration file [default: DIR/tidepost.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Server")]
    pub(super) config: Option<PathBuf>,
    /// Use the running server at this URL in place of DIR, with the token in TIDEPOST_TOKEN
    #[arg(long, global = true, value_parser = parse_url, help_heading = "Server")]
    pub(super) url: Option<String>,
    /// Let a token go over plain HTTP off loopback: to --url, to a cluster's coordinator, or to its
    /// role log
    #[arg(long, global = true, help_heading = "Server")]
    pub(super) allow_cleartext: bool,
    /// Report as JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

/// The commands, in the order in which `--help` lists them.
#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Run three servers on this machine through a cut link and a crash, and check the result
    Demo(DemoArgs),
    /// Make a new server's directory, key and configuration
    Init(InitArgs),
    /// Print this server's public key, for its peers to add
    Id,
    /// Run the server. SIGTERM stops it cleanly, and SIGHUP reloads its configuration
    Serve(ServeArgs),
    /// Check the configuration
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a shell script that completes this program's commands
    Completions(CompletionsArgs),
    /// Write a manual page for each command
    Manpages(ManpagesArgs),
    /// Add, change, hold and remove the servers that this one exchanges streams with
    #[command(subcommand)]
    Peer(PeerCommand),
    /// Print a single-use invite, with which another server can become a peer
    Invite(InviteArgs),
    /// Become peers with the server that made an invite
    Join(JoinArgs),
    /// Replace this server's key
    #[command(subcommand)]
    Key(KeyCommand),
    /// Exchange data with a peer through files, where there is no network
    #[command(subcommand)]
    Bundle(BundleCommand),
    /// Add, list and remove the tokens with which applications use streams
    #[command(subcommand)]
    Token(TokenCommand),
    /// Elect one of several workers, and run a command there
    #[command(subcommand)]
    Role(RoleCommand),
    /// Create a stream
    Create(CreateArgs),
    /// Append records from the command line, a file or standard input
    Append(AppendArgs),
    /// Print a stream's committed records, one per line
    Read(ReadArgs),
    /// Print the committed records of all streams as JSON, one per line
    Feed(FeedArgs),
    /// List the streams that are hosted or copied here
    Streams,
    /// Close a stream, so that it takes no more records
    Close(CloseArgs),
    /// Delete a stream, at its host and at every follower
    Delete(DiscardArgs),
    /// Delete the local copy of a stream that is hosted elsewhere. If the stream is still followed,
    /// it is copied again
    Forget(DiscardArgs),
    /// Show how far a delta has come, and its outcome
    Receipt(ReceiptArgs),
    /// Show the queues and the links, what is stuck, and what to do about it
    Status(StatusArgs),
    /// Exit 0 if the server runs and is ready or a standby, and otherwise 1
    Health,
    /// Inspect, pause and drain the queues, and drop or requeue deltas
    #[command(subcommand)]
    Queue(QueueCommand),
    /// Check every checksum, hash and signature of what is stored here
    Verify(VerifyArgs),
    /// Repair a damaged or broken stream from a peer, or give up what is damaged
    Repair(RepairArgs),
    /// Apply the retention rules now, and move all but the recent settled history to the archive
    Retire,
    /// Remove a stream's oldest records, on this server only
    Trim(TrimArgs),
    /// Save the key, the configuration, the tokens, the queues and all history, whether or not the
    /// server is running
    Backup(BackupArgs),
    /// Make a server from a backup, in a directory that is missing or empty
    Restore(RestoreArgs),
    /// Run this server on several machines, so that it survives the loss of one
    #[command(subcommand)]
    Cluster(ClusterCommand),
}

impl Cli {
    /// Whether the command may create files in the server's directory, and so must run as that
    /// directory's owner and with a private umask. Other commands keep the user and the umask that
    /// they were started with, which the program that `role run` starts then inherits.
    pub(crate) fn may_write_in_directory(&self) -> bool {
        match &self.command {
            Command::Demo(_) | Command::Id | Command::Completions(_) | Command::Manpages(_) => {
                false
            }
            Command::Role(RoleCommand::Run(_) | RoleCommand::Guard) => false,
            Command::Restore(restore) if restore.check => false,
            _ => self.url.is_none(),
        }
    }
}

impl Command {
    /// Whether the command works on a directory's files, so that `--url` makes no sense for it.
    pub(super) fn needs_directory(&self) -> bool {
        match self {
            Self::Demo(_) | Self::Init(_) | Self::Id | Self::Serve(_) | Self::Config(_) => true,
            Self::Cluster(ClusterCommand::Init(_) | ClusterCommand::Join(_)) => true,
            Self::Restore(restore) => !restore.finish,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definitions_of_all_commands_fit_together() {
        Cli::command().debug_assert();
    }

    #[test]
    fn each_form_of_restore_gets_only_the_access_that_it_needs() {
        let parse = |argument| Cli::parse_from(["tidepost", "restore"].iter().chain(argument));
        let rehearsal = parse(&["--check", "a.backup"][..]);
        assert!(rehearsal.command.needs_directory() && !rehearsal.may_write_in_directory());
        let restore = parse(&["a.backup"][..]);
        assert!(restore.command.needs_directory() && restore.may_write_in_directory());
        let finish = parse(&["--finish"][..]);
        assert!(!finish.command.needs_directory() && finish.may_write_in_directory());
    }
}
