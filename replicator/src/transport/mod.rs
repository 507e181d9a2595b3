//! TLS connections on which each end proves a public key. A server uses them to reach other
//! servers, and a member of a cluster to reach the other members.
//!
//! - `tls` dials and accepts, over the buffered TCP socket in `socket`.
//! - `handshakes` bounds the connections that have not shown a trusted key.
//! - `frames` reads and writes length-prefixed frames.
//! - `versions` explains a handshake in which the two ends share no protocol version.
//!
//! This folder never looks into a frame, imports neither `server` nor `cluster`, and trusts nobody:
//! it tells its caller which key was proved, and the caller decides what that key may do. Until
//! then, the caller must bound the connections with `PendingHandshakes`, and what they send with
//! the limit of `read_frame`.

mod frames;
mod handshakes;
mod socket;
mod tls;
mod versions;

use std::io;
use std::time::Duration;

pub(crate) use self::frames::{read_frame, run_both, write_frame, write_frames};
pub(crate) use self::handshakes::{Incoming, MAX_PENDING, PendingHandshakes};
pub(crate) use self::tls::{Stream, Tls, is_joining, speaks};
pub(crate) use self::versions::Mismatch;

/// The longest frame from a server whose key is not trusted yet. It has room for the longest chain
/// of key rotations.
pub(crate) const STRANGER_BYTES: usize = 64 << 10;

/// Runs `work` with a time limit, and turns a timeout into an error.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let result = tokio::time::timeout(limit, work).await;
    result.unwrap_or_else(|_| Err(io::Error::other(format!("no answer within {limit:?}"))))
}

/// Makes text from the other end safe to show in a terminal: short, and with no control characters.
pub(crate) fn printable(words: &str) -> String {
    words.chars().filter(|c| !c.is_control()).take(400).collect()
}
