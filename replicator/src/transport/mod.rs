//! Connections that prove a key: between peers, and between the members of a cluster.

mod lobby;
mod socket;
mod tls;

use std::io;
use std::time::Duration;

pub(crate) use self::lobby::{Lobby, PLACES};
pub(crate) use self::tls::{Stream, Tls, is_joining};

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let result = tokio::time::timeout(limit, work).await;
    result.unwrap_or_else(|_| Err(io::Error::other(format!("no answer within {limit:?}"))))
}
