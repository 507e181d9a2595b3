//! Accepts TCP connections, and bounds how many may wait without having shown a trusted key.
//!
//! A new connection is always let in. When the limit is reached, the oldest one from the address
//! that has most is evicted. So strangers who connect and wait cannot keep a trusted server out.
//! The caller runs the TLS handshake, and must close a connection whose `Incoming::eviction`
//! completes.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

/// The most connections on one listener that have not shown a trusted key.
pub(crate) const MAX_PENDING: usize = 256;
/// The pause after a failed `accept`.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The untrusted connections of one listener.
#[derive(Default)]
pub(crate) struct PendingHandshakes {
    /// The connections, oldest first. Some may have left since the last was accepted.
    pending: VecDeque<Pending>,
}

/// The listener's record of one untrusted connection.
struct Pending {
    from: SocketAddr,
    /// Dropping this evicts the connection. It is closed once the connection has left.
    evict: oneshot::Sender<()>,
}

/// A connection that has just been accepted.
pub(crate) struct Incoming {
    pub(crate) socket: TcpStream,
    pub(crate) from: SocketAddr,
    /// Completes when the connection is evicted, and must then be closed. Drop it once the
    /// connection is trusted, so that it no longer counts towards the limit.
    pub(crate) eviction: oneshot::Receiver<()>,
}

impl PendingHandshakes {
    /// Waits for the next connection. It also returns the address of any that was evicted for it.
    pub(crate) async fn accept(
        &mut self,
        listener: &TcpListener,
    ) -> (Incoming, Option<SocketAddr>) {
        loop {
            if let Ok((socket, from)) = listener.accept().await {
                let evicted = self.make_room();
                return (Incoming { socket, from, eviction: self.add(from) }, evicted);
            }
            // The process is most likely out of descriptors. Connections that end will free some.
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }

    /// Evicts a connection if the limit is reached, and returns its address.
    fn make_room(&mut self) -> Option<SocketAddr> {
        self.pending.retain(|pending| !pending.evict.is_closed());
        if self.pending.len() < MAX_PENDING {
            return None;
        }
        let mut counts = HashMap::<IpAddr, usize>::new();
        for pending in &self.pending {
            *counts.entry(pending.from.ip()).or_default() += 1;
        }
        // `max_by_key` takes the last of equals, which in reverse is the oldest.
        let victim = (0..self.pending.len())
            .rev()
            .max_by_key(|index| counts[&self.pending[*index].from.ip()])?;
        self.pending.remove(victim).map(|pending| pending.from)
    }

    fn add(&mut self, from: SocketAddr) -> oneshot::Receiver<()> {
        assert!(self.pending.len() < MAX_PENDING, "room is made before a connection is added");
        let (evict, eviction) = oneshot::channel();
        self.pending.push_back(Pending { from, evict });
        eviction
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_address_evicts_only_its_own() {
        let from = |host, port| SocketAddr::from(([127, 0, 0, host], port));
        let mut handshakes = PendingHandshakes::default();
        let mut open = vec![handshakes.add(from(1, 0))];
        let mut evicted = Vec::new();
        for port in 0..2 * MAX_PENDING as u16 {
            evicted.extend(handshakes.make_room());
            open.push(handshakes.add(from(2, port)));
        }
        assert_eq!(evicted, (0..=MAX_PENDING as u16).map(|port| from(2, port)).collect::<Vec<_>>());
    }
}
