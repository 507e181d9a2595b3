//! The argument of `Node::open`: all that an embedding program decides before a server starts. Of
//! these, only the settings and the key can be changed while it runs. This is plain data, and
//! nothing is opened until `Node::open`.

use std::path::PathBuf;
use std::sync::Arc;

use tidepost_wire::SecretKey;
use tokio::net::TcpListener;

use super::term::Term;
use crate::api::{Applies, Observer, Settings};
use crate::server::core::Mode;

/// What a node is opened with.
#[non_exhaustive]
pub struct Options {
    /// The data directory. It is made if it is missing.
    pub data: PathBuf,
    /// Whether `data` has been made before. If so, and it is missing, the node knows that it has
    /// lost what it held, and recovers from its peers.
    pub data_was_made: bool,
    /// The server's key. Peers pin its public half, so it must be the same at every start, or have
    /// been [rotated](SecretKey::rotated) to.
    pub key: SecretKey,
    /// The server's name, peers and limits.
    pub settings: Settings,
    /// The rules that streams may be created with.
    pub applies: Applies,
    /// Whether the node serves, works without links, or only reports.
    pub mode: Mode,
    /// Where peers dial in. Without a listener, the node only dials out.
    pub listener: Option<TcpListener>,
    /// The function that is called with every event.
    pub observer: Observer,
    /// The term (the right to run the server), if the node runs as the coordinator (the leader) of
    /// a [`Cluster`](crate::Cluster) that has `data` open. The node ends when the term does.
    pub term: Option<Term>,
}

impl Options {
    /// Options for a node that serves, with no listener, no observer and no `Apply`.
    pub fn new(data: PathBuf, key: SecretKey, settings: Settings) -> Self {
        Self {
            data,
            data_was_made: false,
            key,
            settings,
            applies: Applies::new(),
            mode: Mode::Serve,
            listener: None,
            observer: Arc::new(|_| {}),
            term: None,
        }
    }
}
