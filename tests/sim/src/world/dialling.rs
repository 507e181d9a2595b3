//! Decides what a dial between two simulated servers comes to, in place of TCP and TLS: a
//! connection, a refusal or a timeout. It adds the connection to the network, and gives the result
//! as an input to each server's core (its protocol state machine).
//!
//! As in the real handshake, each end learns the other's true public key. A core is told that it is
//! connected only if it knows that key. Otherwise it is told of a stranger, and the ends exchange
//! lineages, the chains of rotated keys by which a core can recognise a peer's new key.

use std::time::Duration;

use tidepost_replicator::protocol::{Connected, ConnectionId, Input};
use tidepost_wire::{Frame, PublicKey, ServerName};

use super::{Task, World};
use crate::base::network::{PathState, other};

impl World {
    /// The machine that answers under the name `peer`. If `peer` is a cluster of machines, it is
    /// any member that takes itself for the coordinator (the leader).
    fn resolve(&mut self, from: &ServerName, peer: &ServerName) -> ServerName {
        let serves = |name: &&ServerName| {
            let server = &self.servers[*name];
            server.machine.is_some()
                && server.core.is_some()
                && server.settings.name == *peer
                && *name != from
        };
        let machines: Vec<_> = self.servers.keys().filter(serves).cloned().collect();
        if machines.is_empty() {
            peer.clone()
        } else {
            machines[self.rng.usize(..machines.len())].clone()
        }
    }

    /// Tells the server at this end that the other has proved `key`. `dialled` is the peer that
    /// this end dialled, or `None` if it listened. A machine's name serves as its address.
    pub(crate) fn connected(
        &mut self,
        connection: ConnectionId,
        key: PublicKey,
        dialled: Option<ServerName>,
    ) {
        let end = self.network.end(connection);
        let server = end.server.clone();
        let address = end.peer.to_string();
        let offer = end.capabilities.and(self.servers[&server].offer);
        self.input(
            &server,
            Input::Connected(Connected { connection, key, address, dialled, offer }.into()),
        );
    }

    /// Completes a dial of `name` to the server `dialled`, which is expected to hold `key`.
    pub(super) fn dial(
        &mut self,
        name: &ServerName,
        dialled: ServerName,
        key: PublicKey,
        timeout: Duration,
    ) {
        let peer = self.resolve(name, &dialled);
        let answers = self.servers.get(&peer).is_some_and(|peer| peer.core.is_some());
        let is_frozen = answers && self.is_frozen(&peer);
        let state =
            if is_frozen { PathState::Swallowing } else { self.network.path(name, &peer).state };
        match state {
            PathState::Swallowing => {
                self.schedule(self.now + timeout, name, Task::DialFailed(dialled, "no answer"));
            }
            PathState::Open if answers => self.shake_hands(name, &peer, dialled, key),
            _ => self.schedule(self.now, name, Task::DialFailed(dialled, "connection refused")),
        }
    }

    /// Connects `name` to the machine `peer`, and tells each core whether it knows the other's key.
    fn shake_hands(
        &mut self,
        name: &ServerName,
        peer: &ServerName,
        dialled: ServerName,
        key: PublicKey,
    ) {
        let end = self.network.connect(name, peer);
        let offers = self.servers[name].offer.zip(self.servers[peer].offer);
        for end in [end, other(end)] {
            self.network.end(end).capabilities = offers.map(|(ours, theirs)| ours & theirs);
        }
        let [ours, theirs] = [name, peer].map(|each| {
            self.servers[each].core.as_ref().map(|core| Frame::Lineage(core.lineage().clone()))
        });
        let is_pinned = self.servers[peer].key.public() == key;
        let own_key = self.servers[name].key.public();
        let knows_us = self.servers[peer]
            .core
            .iter()
            .flat_map(|core| core.settings().peers.values())
            .any(|peer| peer.key == own_key);
        if knows_us {
            self.connected(other(end), own_key, None);
        } else {
            if let Some(lineage) = &theirs {
                self.send_frame(other(end), lineage);
            }
            self.input(
                peer,
                Input::Stranger {
                    connection: other(end),
                    key: own_key.into(),
                    frame: ours.clone(),
                },
            );
        }
        if is_pinned {
            self.connected(end, key, Some(dialled));
        } else {
            if let Some(lineage) = &ours {
                self.send_frame(end, lineage);
            }
            let key = self.servers[peer].key.public().into();
            self.input(name, Input::Stranger { connection: end, key, frame: theirs });
            self.schedule(self.now, name, Task::DialFailed(dialled, "it holds another key"));
        }
    }
}
