//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use tidepost_wire::{ContentType, DeltaId, NameError, Pattern, PublicKey, ServerName, StreamName, StreamRef};

use crate::config::{self, Listen, Override, parse_address, parse_duration, parse_socket};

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
    /// Add, list and remove the servers that this one exchanges streams with
    #[command(subcommand)]
    Peer(PeerCommand),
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
        /// Start after this version. The first record is version 1
        #[arg(long, value_name = "VERSION", default_value_t = 0)]
        after: u64,
        /// Wrap each record in JSON with its version, id, origin and time
        #[arg(long)]
        meta: bool,
    },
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
        /// Say what would be deleted, and do nothing
        #[arg(long)]
        dry_run: bool,
        /// Do not ask first on a terminal
        #[arg(long, short)]
        yes: bool,
    },
    /// Tell what has become of a delta
    Receipt {
        id: DeltaId,
        /// Wait this long for its outcome
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
    /// Show the queues and the links
    Status,
    /// List, pause, resume and drain the queues
    #[command(subcommand)]
    Queue(QueueCommand),
    /// Check every checksum, hash and signature of the history here
    Verify {
        /// Only this stream
        #[arg(value_parser = parse_stream)]
        stream: Option<String>,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Init {
    /// The name by which peers know this server, such as north or north.example
    #[arg(long)]
    pub(crate) name: ServerName,
    /// Where peers dial in, or none to only dial out
    #[arg(long, value_name = "ADDR", default_value = config::LINK_LISTEN)]
    pub(crate) listen: Listen,
    /// Where applications and commands connect
    #[arg(long, value_name = "ADDR", default_value = config::API_LISTEN, value_parser = parse_socket)]
    pub(crate) api: SocketAddr,
    /// Where /metrics, /healthz and /readyz are served, or none
    #[arg(long, value_name = "ADDR", default_value = config::METRICS_LISTEN)]
    pub(crate) metrics: Listen,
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

#[derive(Debug, Subcommand)]
pub(crate) enum PeerCommand {
    /// Add a peer. It may do only what it is granted, with the streams hosted here
    Add(Box<PeerAdd>),
    /// List the peers and their grants
    List,
    /// End the wait for the next dial or resend
    Retry { name: ServerName },
    /// Remove a peer, and close its link. The copies of its streams stay
    Remove(PeerRemove),
}

#[derive(Debug, Args)]
pub(crate) struct PeerRemove {
    pub(crate) name: ServerName,
    /// Also if deltas are queued for it. They become dead letters, whose outcome is unknown
    #[arg(long)]
    pub(crate) force: bool,
    /// Say what would happen, and do nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask first on a terminal
    #[arg(long, short)]
    pub(crate) yes: bool,
}

#[derive(Debug, Args)]
pub(crate) struct PeerAdd {
    pub(crate) name: ServerName,
    /// What `tidepost id` prints there
    #[arg(long)]
    pub(crate) key: PublicKey,
    /// Where to dial it. Without one, it has to dial us
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    pub(crate) address: Vec<String>,
    /// Streams that it may copy. In a pattern, * matches anything
    #[arg(long, value_name = "PATTERN")]
    pub(crate) read: Vec<Pattern>,
    /// Streams that it may create and append to
    #[arg(long, value_name = "PATTERN")]
    pub(crate) append: Vec<Pattern>,
    /// Streams that it may also close and delete
    #[arg(long, value_name = "PATTERN")]
    pub(crate) write: Vec<Pattern>,
    /// Which of its streams to copy here, of those that it grants
    #[arg(long, value_name = "PATTERN", default_value = "*")]
    pub(crate) follow: Vec<Pattern>,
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

#[derive(Debug, Subcommand)]
pub(crate) enum QueueCommand {
    /// List the deltas that are outbound, unsettled, inbound or dead letters
    List {
        #[arg(long, value_name = "NAME")]
        peer: Option<ServerName>,
        #[arg(long, value_name = "PATTERN")]
        stream: Option<String>,
        /// Only the dead letters
        #[arg(long)]
        dead: bool,
    },
    /// Stop applying, across restarts too. Queueing and acking go on
    Pause,
    /// Start applying again
    Resume,
    /// Wait until nothing is queued. On a stopped server, run the links until then
    Drain {
        /// Wait only for this peer
        #[arg(long, value_name = "NAME")]
        peer: Option<ServerName>,
        /// Give up after this long, with exit status 3
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
}

/// Only the server knows its default host, so the text is checked here and resolved there.
fn parse_stream(text: &str) -> Result<String, NameError> {
    if text.contains('@') {
        text.parse::<StreamRef>().map(|stream| stream.to_string())
    } else {
        text.parse::<StreamName>().map(|_| text.into())
    }
}

fn parse_url(text: &str) -> Result<String, &'static str> {
    match reqwest::Url::parse(text) {
        Ok(url) if url.scheme() == "http" && url.query().is_none() => Ok(url.as_str().trim_end_matches('/').into()),
        _ => Err("write http://HOST:PORT, with the server's api.listen"),
    }
}
