//! The command line.

mod cluster;
mod mesh;
mod peer;
mod queue;
mod role;
mod token;
mod upkeep;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use encoding_rs::Encoding;
use tidepost_replicator::FeedCursor;
use tidepost_wire::{ContentType, DeltaId, NameError, ServerName, StreamName, StreamRef};

pub(crate) use self::cluster::{ClusterCommand, ClusterInit, ClusterJoin, MemberFlags};
pub(crate) use self::mesh::{BundleCommand, Export, GrantFlags, Invite, Join, KeyCommand};
pub(crate) use self::peer::{PeerCommand, PeerFlags, PeerList};
pub(crate) use self::queue::{Chosen, Drain, Filter, QueueCommand};
pub(crate) use self::role::{RoleCommand, RoleRun};
pub(crate) use self::token::TokenCommand;
pub(crate) use self::upkeep::{Repair, Restore, Trim};
use crate::config::{self, Listen, Override, parse_duration, parse_socket, parse_url};
use crate::schema::FeedOrder;
use crate::schema::pattern::StreamPattern;

const EXIT_STATUS: &str =
    "Exit status: 0 done, 1 failed, 2 wrong usage, 3 rejected by the host or not finished in time.";

/// Replicates append-only streams between independent servers, over links that fail.
#[derive(Debug, Parser)]
#[command(name = "tidepost", version, after_help = EXIT_STATUS)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// The server's directory
    #[arg(long, global = true, env = "TIDEPOST_DIR", default_value = "./tidepost-data", help_heading = "Server")]
    pub(crate) dir: PathBuf,
    /// Its configuration [default: DIR/tidepost.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Server")]
    pub(crate) config: Option<PathBuf>,
    /// Reach a running server here, with the token in TIDEPOST_TOKEN, in place of DIR
    #[arg(long, global = true, value_parser = parse_url, help_heading = "Server")]
    pub(crate) url: Option<String>,
    /// Let a token go over plain HTTP off loopback: to --url, to a cluster's coordinator, or to its role log
    #[arg(long, global = true, help_heading = "Server")]
    pub(crate) allow_cleartext: bool,
    /// Report as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run three servers on this machine through a cut link and a crash, and check the result
    Demo {
        /// Stop the servers at the end, and do not wait for Ctrl-C
        #[arg(long)]
        exit: bool,
    },
    /// Make a new server's directory, key and configuration
    Init(Init),
    /// Print this server's public key, for its peers to add
    Id,
    /// Run the server. SIGTERM stops it cleanly, and SIGHUP reloads its configuration
    Serve {
        /// Override a setting
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<Override>,
    },
    /// Check the configuration
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a script that completes this program's commands
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command
    Manpages {
        /// Where to put them, such as /usr/local/share/man/man1
        folder: PathBuf,
    },
    /// Add, change, hold and remove the servers that this one exchanges streams with
    #[command(subcommand)]
    Peer(PeerCommand),
    /// Print one word with which another server can make itself a peer, once
    Invite(Invite),
    /// Become peers with the server that made an invite
    Join(Join),
    /// Replace this server's key
    #[command(subcommand)]
    Key(KeyCommand),
    /// Exchange with a peer through files, where there is no network
    #[command(subcommand)]
    Bundle(BundleCommand),
    /// Add, list and remove the tokens with which applications use streams
    #[command(subcommand)]
    Token(TokenCommand),
    /// Elect one of several workers, and run a command there
    #[command(subcommand)]
    Role(RoleCommand),
    /// Create a stream
    Create {
        /// NAME@HOST, or NAME for a stream at the default host
        #[arg(value_parser = parse_stream)]
        stream: String,
        #[arg(long, value_name = "TYPE", default_value = "application/json")]
        content_type: ContentType,
    },
    /// Append records from the command line, a file or standard input
    Append(Append),
    /// Print a stream's committed records, one a line
    Read {
        #[arg(value_parser = parse_stream)]
        stream: String,
        /// Start after this version. The first record is version 1 [default: at the first record that is kept]
        #[arg(long, value_name = "VERSION")]
        after: Option<u64>,
        /// Wrap each record in JSON with its version, id, origin and time
        #[arg(long)]
        meta: bool,
        /// Go on printing records as they commit, until the stream is closed
        #[arg(long, short)]
        follow: bool,
    },
    /// Print the committed records of all streams as JSON, one a line
    Feed(Feed),
    /// List the streams that are hosted or copied here
    Streams,
    /// Close a stream, so that it takes no more records
    Close {
        #[arg(value_parser = parse_stream)]
        stream: String,
    },
    /// Delete a stream, at its host and at every follower
    Delete {
        #[arg(value_parser = parse_stream)]
        stream: String,
        #[command(flatten)]
        discarding: Discarding,
    },
    /// Delete the copy here of a stream that is hosted elsewhere. If it is still followed, it is copied anew
    Forget {
        #[arg(value_parser = parse_stream)]
        stream: String,
        #[command(flatten)]
        discarding: Discarding,
    },
    /// Tell what has become of a delta
    Receipt {
        id: DeltaId,
        /// Wait this long for its outcome
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
    /// Show the queues and the links, what is stuck, and what to do about it
    Status {
        /// Show it anew every second
        #[arg(long)]
        watch: bool,
    },
    /// Exit 0 if the server runs and is ready or a standby, and otherwise 1
    Health,
    /// Look into, drop from, requeue, pause and drain the queues
    #[command(subcommand)]
    Queue(QueueCommand),
    /// Check every checksum, hash and signature of what is stored here
    Verify {
        /// Only this stream
        #[arg(value_parser = parse_stream)]
        stream: Option<String>,
    },
    /// Mend a damaged or broken stream from a peer, or give up what is damaged
    Repair(Repair),
    /// Apply the retention rules now, and move all settled history that is not recent to the archive
    Retire,
    /// Remove a stream's oldest records, on this server only
    Trim(Trim),
    /// Save the key, the configuration, the tokens, the queues and all history, while the server runs or not
    Backup {
        /// Where to write it, or - for standard output
        file: PathBuf,
    },
    /// Make a server from a backup, in a directory that is missing or empty
    Restore(Restore),
    /// Run this server on several machines, so that it survives the loss of one
    #[command(subcommand)]
    Cluster(ClusterCommand),
}

#[derive(Debug, Args)]
pub(crate) struct Init {
    /// The name by which peers know this server, such as north or north.example
    #[arg(long)]
    pub(crate) name: ServerName,
    #[command(flatten)]
    pub(crate) ports: Ports,
    /// Let programs on this machine use streams with no token
    #[arg(long)]
    pub(crate) no_auth: bool,
    /// Use this ed25519 key (PKCS#8 PEM) in place of a new one
    #[arg(long, value_name = "FILE")]
    pub(crate) key_file: Option<PathBuf>,
    /// Do nothing if the directory holds a server already
    #[arg(long)]
    pub(crate) if_missing: bool,
}

/// Where a new server or member is to listen.
#[derive(Debug, Args)]
pub(crate) struct Ports {
    /// Where peers dial in, or none to only dial out
    #[arg(long, value_name = "ADDR", default_value = config::LINK_LISTEN)]
    pub(crate) listen: Listen,
    /// Where applications and commands connect
    #[arg(long, value_name = "ADDR", default_value = config::API_LISTEN, value_parser = parse_socket)]
    pub(crate) api: SocketAddr,
    /// Where /metrics, /healthz and /readyz are served, or none
    #[arg(long, value_name = "ADDR", default_value = config::METRICS_LISTEN)]
    pub(crate) metrics: Listen,
}

#[derive(Debug, Subcommand)]
pub(crate) enum ConfigCommand {
    /// Check the configuration, the key and the token as `serve` would, and change nothing
    Check {
        /// Override a setting, as for `serve`
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<Override>,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Feed {
    /// Only these streams. It may end in @HOST
    #[arg(long = "match", value_name = "PATTERN")]
    pub(crate) streams: Option<StreamPattern>,
    /// Start after the record that has this cursor
    #[arg(long, value_name = "CURSOR")]
    pub(crate) after: Option<FeedCursor>,
    /// Go on printing records as they commit
    #[arg(long, short)]
    pub(crate) follow: bool,
    #[arg(long, default_value = "arrival")]
    pub(crate) order: FeedOrder,
}

/// The flags of every command that discards something.
#[derive(Debug, Clone, Copy, Args)]
pub(crate) struct Discarding {
    /// Say what would happen, and do nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask first on a terminal
    #[arg(long, short)]
    pub(crate) yes: bool,
}

impl Discarding {
    pub(crate) fn asks(self) -> bool {
        !self.dry_run && !self.yes && std::io::stdin().is_terminal()
    }
}

#[derive(Debug, Args)]
pub(crate) struct Append {
    /// NAME@HOST, or NAME for a stream at the default host
    #[arg(value_parser = parse_stream)]
    pub(crate) stream: String,
    /// JSON values, or lines for a text stream
    #[arg(value_name = "RECORD", allow_negative_numbers = true)]
    pub(crate) records: Vec<String>,
    /// Read the records from this file, or from standard input for -
    #[arg(long, value_name = "FILE|-", conflicts_with = "records")]
    pub(crate) file: Option<PathBuf>,
    /// Take each element of a top-level JSON array as a record
    #[arg(long)]
    pub(crate) split_array: bool,
    /// The encoding of a file or a pipe that has no byte-order mark, such as latin1, utf-16le or shift_jis
    #[arg(long, value_name = "NAME", value_parser = parse_encoding, conflicts_with = "records")]
    pub(crate) encoding: Option<&'static Encoding>,
    /// Return once the records are on this server's disk
    #[arg(long)]
    pub(crate) no_wait: bool,
    /// Name this input, so that running the command again appends only what is missing
    #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) id: Option<String>,
    /// Create the stream if it is missing
    #[arg(long)]
    pub(crate) create: bool,
    /// [default: the stream's, or application/json if it is not known here]
    #[arg(long, value_name = "TYPE")]
    pub(crate) content_type: Option<ContentType>,
}

fn parse_encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("write a name from the WHATWG Encoding Standard, such as latin1, windows-1250, utf-16le or shift_jis")
}

/// Only the server knows its default host, so the text is checked here and resolved there.
fn parse_stream(text: &str) -> Result<String, NameError> {
    if text.contains('@') {
        text.parse::<StreamRef>().map(|stream| stream.to_string())
    } else {
        text.parse::<StreamName>().map(|_| text.into())
    }
}
