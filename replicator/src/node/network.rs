//! Listening and dialling.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidepost_wire::{PublicKey, ServerName};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::connection::carry;
use super::lobby::{Lobby, PLACES};
use super::mailbox::{Mailbox, Message};
use super::tls::{Stream, Tls};
use crate::protocol::{ConnectionId, Input};
use crate::{Event, PeerSettings, Settings};

/// The addresses of one name that are tried.
const RESOLVED: usize = 8;

struct State {
    settings: Settings,
    connections: u64,
    /// For each peer, the address that last worked and what it resolved to. It is tried first.
    last_good: HashMap<ServerName, (String, SocketAddr)>,
}

#[derive(Clone)]
pub(super) struct Network {
    runtime: Handle,
    tls: Tls,
    mailbox: Mailbox,
    state: Arc<Mutex<State>>,
}

impl Network {
    pub(super) fn new(runtime: Handle, tls: Tls, mailbox: Mailbox, settings: Settings) -> Self {
        Self {
            runtime,
            tls,
            mailbox,
            state: Arc::new(Mutex::new(State { settings, connections: 0, last_good: HashMap::new() })),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub(super) fn configure(&self, settings: &Settings) {
        let mut state = self.state();
        state.settings = settings.clone();
        state.last_good.retain(|peer, _| settings.peers.contains_key(peer));
    }

    pub(super) async fn listen(self, listener: TcpListener) {
        let mut lobby = Lobby::default();
        loop {
            let Ok((socket, from)) = listener.accept().await else {
                // Out of descriptors, most likely. Connections that end will free some.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (place, put_out) = lobby.enter(from);
            if let Some(from) = put_out {
                let detail =
                    format!("a connection from {from}: at most {PLACES} may wait without showing a peer's key");
                self.refused("too_many_connections", detail);
            }
            tokio::spawn(self.clone().greet(socket, from, place));
        }
    }

    async fn greet(self, socket: TcpStream, from: SocketAddr, mut place: oneshot::Receiver<()>) {
        let limit = self.state().settings.link.handshake_time();
        let accepted = tokio::select! {
            accepted = timeout(limit, self.tls.accept(socket)) => accepted,
            _ = &mut place => return,
        };
        match accepted {
            Ok(Ok((stream, key))) if self.window_bytes(&key).is_some() => {
                drop(place);
                self.carry(stream, key, None).await;
            }
            Ok(Ok((stream, key))) => tokio::select! {
                () = self.carry(stream, key, None) => {}
                _ = place => {}
            },
            Ok(Err(error)) => self.refused("handshake", format!("a connection from {from}: {error}")),
            Err(_) => {
                self.refused("handshake_timeout", format!("a connection from {from}: a handshake gets {limit:?}"))
            }
        }
    }

    fn refused(&self, reason: &'static str, detail: String) {
        self.mailbox.post(Message::Report(Event::Refused { peer: None, reason, detail }));
    }

    /// The window of the peer that has this key, if one has.
    fn window_bytes(&self, key: &PublicKey) -> Option<u64> {
        self.state().settings.peers.values().find(|peer| peer.key == *key).map(|peer| peer.link.max_in_flight_bytes)
    }

    pub(super) fn dial(&self, peer: ServerName, settings: PeerSettings) {
        let network = self.clone();
        self.runtime.spawn(async move {
            match network.reach(&peer, &settings).await {
                Ok(stream) => network.carry(stream, settings.key, Some(peer)).await,
                Err(cause) => network.mailbox.post(Message::Input(Input::DialFailed { peer, cause })),
            }
        });
    }

    /// Tries each address in turn, and resolves its name anew. Two at once could both succeed, and
    /// the peer would then keep the one that we had dropped.
    async fn reach(&self, peer: &ServerName, settings: &PeerSettings) -> Result<Stream, String> {
        let (last_address, last_resolved) = self.state().last_good.get(peer).cloned().unzip();
        let (limit, mut addresses, mut failures) =
            (settings.link.handshake_time(), settings.addresses.clone(), Vec::new());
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
                match within(limit, async { self.tls.connect(TcpStream::connect(target).await?, settings.key).await })
                    .await
                {
                    Ok((stream, _)) => {
                        self.state().last_good.insert(peer.clone(), (address, target));
                        return Ok(stream);
                    }
                    Err(error) => failure = error,
                }
            }
            failures.push(format!("{address}: {failure}"));
        }
        Err(failures.join("; "))
    }

    async fn carry(&self, stream: Stream, key: PublicKey, dialled: Option<ServerName>) {
        let connection = {
            let mut state = self.state();
            state.connections += 1;
            ConnectionId(state.connections)
        };
        let connected = Input::Connected { connection, key: Box::new(key), dialled };
        carry(stream, connection, connected, self.window_bytes(&key), &self.mailbox).await;
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::Error::other(format!("no answer within {limit:?}"))))
}
