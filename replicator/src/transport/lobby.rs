//! The connections that have not shown a peer's key. There are only so many, and a newcomer always
//! gets in, so that strangers who connect and wait cannot keep a peer out.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

pub(crate) const PLACES: usize = 256;

#[derive(Default)]
pub(crate) struct Lobby {
    /// Oldest first. Each connection holds the other end until it leaves.
    guests: VecDeque<(SocketAddr, oneshot::Sender<()>)>,
}

pub(crate) struct Guest {
    pub(crate) socket: TcpStream,
    pub(crate) from: SocketAddr,
    /// It ends when the guest is put out. Dropping it leaves the lobby.
    pub(crate) place: oneshot::Receiver<()>,
}

impl Lobby {
    /// Waits for the next connection, and gives it with whoever was put out for it.
    pub(crate) async fn accept(&mut self, listener: &TcpListener) -> (Guest, Option<SocketAddr>) {
        loop {
            if let Ok((socket, from)) = listener.accept().await {
                let (place, put_out) = self.enter(from);
                return (Guest { socket, from, place }, put_out);
            }
            // Out of descriptors, most likely. Connections that end will free some.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Whoever is put out is the oldest from the address that has most.
    fn enter(&mut self, from: SocketAddr) -> (oneshot::Receiver<()>, Option<SocketAddr>) {
        self.guests.retain(|(_, place)| !place.is_closed());
        let mut put_out = None;
        if self.guests.len() >= PLACES {
            let mut counts = HashMap::<IpAddr, usize>::new();
            self.guests.iter().for_each(|(from, _)| *counts.entry(from.ip()).or_default() += 1);
            let oldest = (0..self.guests.len()).rev().max_by_key(|n| counts[&self.guests[*n].0.ip()]);
            put_out = oldest.and_then(|n| self.guests.remove(n)).map(|(from, _)| from);
        }
        let (kept, place) = oneshot::channel();
        self.guests.push_back((from, kept));
        (place, put_out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_address_puts_out_only_its_own() {
        let (mut lobby, from) = (Lobby::default(), |host, port| SocketAddr::from(([127, 0, 0, host], port)));
        let (_peer, _) = lobby.enter(from(1, 0));
        let flood: Vec<_> = (0..2 * PLACES as u16).map(|port| lobby.enter(from(2, port))).collect();
        let put_out: Vec<_> = flood.iter().filter_map(|(_, put_out)| *put_out).collect();
        assert_eq!(put_out, (0..=PLACES as u16).map(|port| from(2, port)).collect::<Vec<_>>());
    }
}
