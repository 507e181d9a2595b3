//! Listening and dialling.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidepost_wire::{Capabilities, Frame, Lineage, PROTOCOLS, PublicKey, SecretKey, ServerName};
use tokio::net::{TcpListener, lookup_host};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::connection::carry;
use super::mailbox::{Mailbox, Message};
use crate::server::core::{Connected, ConnectionId, Input};
use crate::transport::{
    Guest, Lobby, Mismatch, PLACES, STRANGER_BYTES, Stream, Tls, hear, is_joining, say, speaks, within,
};
use crate::{Event, PeerSettings, Settings};

/// The addresses of one name that are tried.
const RESOLVED: usize = 8;

struct State {
    /// As they are in force.
    settings: Settings,
    tls: Tls,
    lineage: Lineage,
    connections: u64,
    /// For each peer, the address that last worked and what it resolved to. It is tried first.
    last_good: HashMap<ServerName, (String, SocketAddr)>,
}

#[derive(Clone)]
pub(super) struct Network {
    runtime: Handle,
    mailbox: Mailbox,
    state: Arc<Mutex<State>>,
}

impl Network {
    pub(super) fn new(runtime: Handle, tls: Tls, mailbox: Mailbox, settings: Settings, lineage: Lineage) -> Self {
        Self {
            runtime,
            mailbox,
            state: Arc::new(Mutex::new(State { settings, tls, lineage, connections: 0, last_good: HashMap::new() })),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub(super) fn configure(&self, settings: Settings, lineage: Lineage) {
        let mut state = self.state();
        state.last_good.retain(|peer, _| settings.peers.contains_key(peer));
        (state.settings, state.lineage) = (settings, lineage);
    }

    /// For the connections that begin from now on.
    pub(super) fn rekey(&self, key: &SecretKey) {
        let mut state = self.state();
        if let Ok(tls) = Tls::for_peers(key) {
            (state.tls, state.lineage) = (tls, key.lineage().clone());
        }
    }

    fn tls(&self) -> Tls {
        self.state().tls.clone()
    }

    pub(super) async fn listen(self, listener: TcpListener) {
        let mut lobby = Lobby::default();
        loop {
            let (guest, put_out) = lobby.accept(&listener).await;
            if let Some(from) = put_out {
                let detail =
                    format!("a connection from {from}: at most {PLACES} may wait without showing a peer's key");
                self.refused("too_many_connections", detail);
            }
            tokio::spawn(self.clone().greet(guest));
        }
    }

    async fn greet(self, Guest { socket, from, mut place }: Guest) {
        let limit = self.state().settings.link.handshake_time();
        let tls = self.tls();
        let accepted = tokio::select! {
            accepted = timeout(limit, tls.accept(socket)) => accepted,
            _ = &mut place => return,
        };
        match accepted {
            Ok(Ok((stream, key))) if self.window_bytes(&key).is_some() && !is_joining(&stream) => {
                drop(place);
                self.carry(stream, from, key, None).await;
            }
            Ok(Ok((stream, key))) => tokio::select! {
                () = self.meet(stream, key, limit) => {}
                _ = place => {}
            },
            Ok(Err(ref error)) if let Some(mismatch) = Mismatch::inside(error) => self.refuse_version(from, mismatch),
            Ok(Err(error)) => self.refused("handshake", format!("a connection from {from}: {error}")),
            Err(_) => {
                self.refused("handshake_timeout", format!("a connection from {from}: a handshake gets {limit:?}"))
            }
        }
    }

    fn refused(&self, reason: &'static str, detail: String) {
        self.mailbox.post(Message::Report(Event::Refused { peer: None, reason, detail }));
    }

    /// The detail names the peer too, since the status keeps nothing else of a refusal.
    fn refuse_version(&self, from: SocketAddr, mismatch: &Mismatch) {
        let peer =
            self.state().settings.peers.iter().find(|(_, peer)| peer.key == mismatch.key).map(|(name, _)| name.clone());
        let who = peer.as_ref().map_or_else(|| from.to_string(), |peer| format!("{peer} at {from}"));
        let detail = format!("a connection from {who}: {mismatch}");
        self.mailbox.post(Message::Report(Event::Refused { peer, reason: Mismatch::REASON, detail }));
    }

    /// The window of the peer that has this key, if one has.
    fn window_bytes(&self, key: &PublicKey) -> Option<u64> {
        self.state().settings.peers.values().find(|peer| peer.key == *key).map(|peer| peer.link.max_in_flight_bytes)
    }

    pub(super) fn dial(&self, peer: ServerName, settings: PeerSettings) {
        let network = self.clone();
        self.runtime.spawn(async move {
            match network.reach(&peer, &settings).await {
                Ok((stream, address)) => network.carry(stream, address, settings.key, Some(peer)).await,
                Err(cause) => network.mailbox.post(Message::Input(Input::DialFailed { peer, cause })),
            }
        });
    }

    /// Tries each address in turn, and resolves its name anew. Two at once could both succeed, and
    /// the peer would then keep the one that we had dropped.
    async fn reach(&self, peer: &ServerName, settings: &PeerSettings) -> Result<(Stream, SocketAddr), String> {
        let (last_address, last_resolved) = self.state().last_good.get(peer).cloned().unzip();
        let (limit, mut addresses, mut failures) =
            (settings.link.handshake_time(), settings.addresses.clone(), Vec::new());
        let tls = self.tls();
        addresses.sort_by_key(|address| Some(address) != last_address.as_ref());
        for address in addresses {
            let mut failure = io::Error::other("the name has no address");
            let mut resolved = match within(limit, lookup_host(address.clone())).await {
                Ok(resolved) => resolved.take(RESOLVED).collect(),
                Err(error) => {
                    failure = error;
                    Vec::new()
                }
            };
            resolved.sort_by_key(|target| Some(*target) != last_resolved);
            for target in resolved {
                match within(limit, tls.dial(target, PROTOCOLS)).await {
                    Ok((stream, key)) if key != settings.key => {
                        // If it has rotated, its lineage says so, and the next dial is at once.
                        if self.window_bytes(&key).is_none() {
                            self.meet(stream, key, limit).await;
                        }
                        failure = io::Error::other(
                            "the server there holds another key than the one pinned here; check the address, and compare the key with `tidepost id` there",
                        );
                    }
                    Ok((stream, _)) => {
                        self.state().last_good.insert(peer.clone(), (address, target));
                        return Ok((stream, target));
                    }
                    Err(error) => failure = error,
                }
            }
            failures.push(format!("{address}: {failure}"));
        }
        Err(failures.join("; "))
    }

    fn next_id(&self) -> ConnectionId {
        let mut state = self.state();
        state.connections += 1;
        ConnectionId(state.connections)
    }

    /// Gives a stranger our lineage, and the engine its first frame.
    async fn meet(&self, mut stream: Stream, key: PublicKey, limit: Duration) {
        let lineage = Frame::Lineage(self.state().lineage.clone());
        let first = async {
            say(&mut stream, &lineage).await?;
            hear(&mut stream, STRANGER_BYTES).await
        };
        let (frame, connection) = (within(limit, first).await.ok(), self.next_id());
        carry(stream, connection, Input::Stranger { connection, key: Box::new(key), frame }, None, &self.mailbox).await;
    }

    async fn carry(&self, stream: Stream, address: SocketAddr, key: PublicKey, dialled: Option<ServerName>) {
        let connection = self.next_id();
        let offer = speaks(&stream, PROTOCOLS[0]).then(Capabilities::all);
        let connected = Connected { connection, key, address: address.to_string(), dialled, offer };
        let connected = Input::Connected(Box::new(connected));
        carry(stream, connection, connected, self.window_bytes(&key), &self.mailbox).await;
    }
}
