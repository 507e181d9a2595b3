//! Connections that prove a key: between peers, and between the members of a cluster.

mod frames;
mod lobby;
mod socket;
mod tls;
mod versions;

use std::io;
use std::time::Duration;

pub(crate) use self::frames::{hear, run_both, say, write_frames};
pub(crate) use self::lobby::{Guest, Lobby, PLACES};
pub(crate) use self::tls::{Stream, Tls, is_joining, speaks};
pub(crate) use self::versions::Mismatch;

/// The longest frame from a server whose key is not trusted yet: room for the longest lineage.
pub(crate) const STRANGER_BYTES: usize = 64 << 10;

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let result = tokio::time::timeout(limit, work).await;
    result.unwrap_or_else(|_| Err(io::Error::other(format!("no answer within {limit:?}"))))
}

/// The other end's words, made fit for a terminal.
pub(crate) fn quoted(words: &str) -> String {
    words.chars().filter(|c| !c.is_control()).take(400).collect()
}
