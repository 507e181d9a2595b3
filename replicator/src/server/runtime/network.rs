//! Makes a server's connections: it accepts those of *peers*, the servers whose keys are in its
//! settings, and dials when the protocol's state machine asks.
//!
//! After the TLS handshake, a connection whose key is a peer's goes to the engine, which runs that
//! state machine. Any other is a *stranger*, which may send one frame: an invite, or the *lineage*
//! of signed rotations that leads to its key. The protocol decides when to dial again. All state
//! here is in memory, and is kept when the data directory is opened again after a failure.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidepost_wire::{Capabilities, Frame, Lineage, PROTOCOLS, PublicKey, SecretKey, ServerName};
use tokio::net::{TcpListener, lookup_host};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::connection;
use super::mailbox::{Mailbox, Message};
use crate::api::{Event, PeerSettings, Settings};
use crate::server::core::{Connected, ConnectionId, Input};
use crate::transport::{
    Incoming, MAX_PENDING, Mismatch, PendingHandshakes, STRANGER_BYTES, Stream, Tls, is_joining,
    read_frame, speaks, within, write_frame,
};

/// The most IP addresses of one name that are tried.
const MAX_RESOLVED: usize = 8;

/// What the tasks of one node's connections share.
struct State {
    /// A copy of the protocol's present settings.
    settings: Settings,
    tls: Tls,
    /// The rotations that lead to this server's present key. A stranger is shown them.
    lineage: Lineage,
    /// The last connection id that was given out.
    connections: u64,
    /// The address that last worked for each peer. It is tried first.
    last_good: HashMap<ServerName, GoodAddress>,
}

/// An address at which a peer has answered with the right key.
#[derive(Clone)]
struct GoodAddress {
    /// The address as the settings spell it.
    configured: String,
    resolved: SocketAddr,
}

/// A handle to one node's networking. Each connection's task has a clone.
#[derive(Clone)]
pub(super) struct Network {
    runtime: Handle,
    mailbox: Mailbox,
    state: Arc<Mutex<State>>,
}

impl Network {
    /// Makes a node's networking, whose connections will run on the calling tokio runtime.
    pub(super) fn new(tls: Tls, mailbox: Mailbox, settings: Settings, lineage: Lineage) -> Self {
        Self {
            runtime: Handle::current(),
            mailbox,
            state: Arc::new(Mutex::new(State {
                settings,
                tls,
                lineage,
                connections: 0,
                last_good: HashMap::new(),
            })),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Takes the settings and the lineage that the protocol now runs with.
    pub(super) fn configure(&self, settings: Settings, lineage: Lineage) {
        let mut state = self.state();
        state.last_good.retain(|peer, _| settings.peers.contains_key(peer));
        state.settings = settings;
        state.lineage = lineage;
    }

    /// Uses a new key of this server for the connections that begin from now on.
    pub(super) fn rekey(&self, key: &SecretKey) {
        let mut state = self.state();
        if let Ok(tls) = Tls::for_peers(key) {
            state.tls = tls;
            state.lineage = key.lineage().clone();
        }
    }

    fn tls(&self) -> Tls {
        self.state().tls.clone()
    }

    /// Accepts connections until this task is aborted.
    pub(super) async fn listen(self, listener: TcpListener) {
        let mut handshakes = PendingHandshakes::default();
        loop {
            let (incoming, evicted) = handshakes.accept(&listener).await;
            if let Some(from) = evicted {
                let detail = format!(
                    "a connection from {from}: at most {MAX_PENDING} may wait without showing a peer's key"
                );
                self.refused("too_many_connections", detail);
            }
            tokio::spawn(self.clone().accept(incoming));
        }
    }

    /// Runs the TLS handshake of an incoming connection, and then carries it as a peer's or a
    /// stranger's.
    async fn accept(self, incoming: Incoming) {
        let Incoming { socket, from, mut eviction } = incoming;
        let limit = self.state().settings.link.handshake_time();
        let tls = self.tls();
        let accepted = tokio::select! {
            accepted = timeout(limit, tls.accept(socket)) => accepted,
            _ = &mut eviction => return,
        };
        match accepted {
            Ok(Ok((stream, key))) if self.window_bytes(&key).is_some() && !is_joining(&stream) => {
                drop(eviction);
                self.carry_peer(stream, from, key, None).await;
            }
            Ok(Ok((stream, key))) => tokio::select! {
                () = self.carry_stranger(stream, key, limit) => {}
                _ = eviction => {}
            },
            Ok(Err(ref error)) if let Some(mismatch) = Mismatch::inside(error) => {
                self.refuse_version(from, mismatch)
            }
            Ok(Err(error)) => {
                self.refused("handshake", format!("a connection from {from}: {error}"))
            }
            Err(_) => self.refused(
                "handshake_timeout",
                format!("a connection from {from}: a handshake gets {limit:?}"),
            ),
        }
    }

    fn refused(&self, reason: &'static str, detail: String) {
        self.mailbox.post(Message::Report(Event::Refused { peer: None, reason, detail }));
    }

    /// Reports a connection that shares no protocol version with this server. The detail names the
    /// peer too, because the status keeps only that text.
    fn refuse_version(&self, from: SocketAddr, mismatch: &Mismatch) {
        let peer = self
            .state()
            .settings
            .peers
            .iter()
            .find(|(_, peer)| peer.key == mismatch.key)
            .map(|(name, _)| name.clone());
        let who =
            peer.as_ref().map_or_else(|| from.to_string(), |peer| format!("{peer} at {from}"));
        let detail = format!("a connection from {who}: {mismatch}");
        self.mailbox.post(Message::Report(Event::Refused {
            peer,
            reason: Mismatch::REASON,
            detail,
        }));
    }

    /// The send window of the peer that has this key, or `None` if the key is no peer's.
    fn window_bytes(&self, key: &PublicKey) -> Option<u64> {
        self.state()
            .settings
            .peers
            .values()
            .find(|peer| peer.key == *key)
            .map(|peer| peer.link.max_in_flight_bytes)
    }

    /// Dials a peer in a new task. The engine gets `Input::Connected` or `Input::DialFailed`.
    pub(super) fn dial(&self, peer: ServerName, settings: PeerSettings) {
        let network = self.clone();
        self.runtime.spawn(async move {
            match network.connect(&peer, &settings).await {
                Ok((stream, address)) => {
                    network.carry_peer(stream, address, settings.key, Some(peer)).await
                }
                Err(cause) => network.mailbox.post_input(Input::DialFailed { peer, cause }),
            }
        });
    }

    /// Dials each of the peer's addresses in turn, the last good one first. Two dials at once could
    /// both succeed, and the peer might then keep the connection that this end had dropped.
    async fn connect(
        &self,
        peer: &ServerName,
        settings: &PeerSettings,
    ) -> Result<(Stream, SocketAddr), String> {
        let last_good = self.state().last_good.get(peer).cloned();
        let tls = self.tls();
        let mut addresses = settings.addresses.clone();
        addresses.sort_by_key(|address| {
            last_good.as_ref().is_none_or(|good| good.configured != *address)
        });
        let preferred = last_good.map(|good| good.resolved);
        let mut failures = Vec::new();
        for address in addresses {
            match self.connect_to(&tls, &address, preferred, settings).await {
                Ok((stream, resolved)) => {
                    self.state()
                        .last_good
                        .insert(peer.clone(), GoodAddress { configured: address, resolved });
                    return Ok((stream, resolved));
                }
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
        Err(failures.join("; "))
    }

    /// Resolves one address anew, and dials the results, `preferred` first, until one proves the
    /// peer's key. The error is that of the last that was tried.
    async fn connect_to(
        &self,
        tls: &Tls,
        address: &str,
        preferred: Option<SocketAddr>,
        settings: &PeerSettings,
    ) -> io::Result<(Stream, SocketAddr)> {
        let limit = settings.link.handshake_time();
        let mut targets: Vec<_> =
            within(limit, lookup_host(address)).await?.take(MAX_RESOLVED).collect();
        targets.sort_by_key(|target| Some(*target) != preferred);
        let mut failure = io::Error::other("the name has no address");
        for target in targets {
            match within(limit, tls.dial(target, PROTOCOLS)).await {
                Ok((stream, key)) if key == settings.key => return Ok((stream, target)),
                Ok((stream, key)) => {
                    // If the peer has rotated its key, its lineage proves that, and it is dialled
                    // again.
                    if self.window_bytes(&key).is_none() {
                        self.carry_stranger(stream, key, limit).await;
                    }
                    failure = io::Error::other(
                        "the server there holds another key than the one pinned here; check the address, \
                         and compare the key with `tidepost id` there",
                    );
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn next_id(&self) -> ConnectionId {
        let mut state = self.state();
        state.connections += 1;
        ConnectionId(state.connections)
    }

    /// Sends a stranger this server's lineage, and gives the engine the stranger's first frame.
    async fn carry_stranger(&self, mut stream: Stream, key: PublicKey, limit: Duration) {
        let lineage = Frame::Lineage(self.state().lineage.clone());
        let first = async {
            write_frame(&mut stream, &lineage).await?;
            read_frame(&mut stream, STRANGER_BYTES).await
        };
        let frame = within(limit, first).await.ok();
        let connection = self.next_id();
        let stranger = Input::Stranger { connection, key: Box::new(key), frame };
        connection::carry(stream, connection, stranger, None, &self.mailbox).await;
    }

    /// Runs a peer's connection to its end. `dialled` names the peer if this end made the
    /// connection.
    async fn carry_peer(
        &self,
        stream: Stream,
        address: SocketAddr,
        key: PublicKey,
        dialled: Option<ServerName>,
    ) {
        let connection = self.next_id();
        // Only the newest version of the protocol negotiates capabilities.
        let offer = speaks(&stream, PROTOCOLS[0]).then(Capabilities::all);
        let connected = Connected { connection, key, address: address.to_string(), dialled, offer };
        let connected = Input::Connected(Box::new(connected));
        connection::carry(stream, connection, connected, self.window_bytes(&key), &self.mailbox)
            .await;
    }
}
