//! What a server was opened for: to serve, to work offline, or only to report.
//!
//! The mode limits what the protocol may do, and is fixed when the server opens. The parts of the
//! protocol read it through `Env`, mostly by asking `Env::may_write` and `Env::has_links`.

/// What a node is opened for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The node runs as a server.
    Serve,
    /// The node queues and applies deltas, but has no links. The record of whether the server last
    /// exited cleanly stays as it is.
    Offline,
    /// The node only reports. It applies nothing and writes nothing.
    Inspect,
}
