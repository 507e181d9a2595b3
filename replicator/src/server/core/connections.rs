//! Finding the peer that a connection belongs to, and turning away one that is nobody's.

use std::collections::BTreeMap;

use tidepost_queues::Result;
use tidepost_wire::{Frame, Goodbye, PublicKey, ServerName};

use super::Core;
use crate::server::core::base::{Connected, ConnectionId, Effect, ImmediateFrame};
use crate::server::core::mesh::{LinkTraffic, LocalQueues};
use crate::server::core::peer::{Exchange, Peer};

pub(crate) fn peer_on(peers: &mut BTreeMap<ServerName, Peer>, connection: ConnectionId) -> Option<&mut Peer> {
    peers.values_mut().find(|peer| peer.connection() == Some(connection))
}

pub(crate) fn exchange_on(peers: &mut BTreeMap<ServerName, Peer>, connection: ConnectionId) -> Option<&mut Exchange> {
    peer_on(peers, connection)?.exchange_mut()
}

impl Core {
    pub(super) fn connected(&mut self, new: Connected) -> Result<()> {
        let (connection, key, has_links) = (new.connection, &new.key, self.has_links());
        let shared = &mut self.shared;
        if let Some(peer) = new.dialled.as_ref().and_then(|name| self.peers.get_mut(name)) {
            let failure = (peer.queues.settings.key != *key).then(|| "its key was changed during the dial".into());
            peer.dial_ended(&mut self.store.origin(), &self.env, &mut self.out, shared, failure);
        }
        self.out.send(connection, ImmediateFrame::Lineage(self.env.lineage.clone()));
        let goodbye = match self.peers.values_mut().find(|peer| peer.queues.settings.key == *key) {
            _ if !has_links => Goodbye::Leaving,
            Some(peer) => return peer.connected(&mut self.store.origin(), &self.env, &mut self.out, new),
            None => self.goodbye_for(key),
        };
        self.out.close_with(connection, goodbye);
        Ok(())
    }

    /// Lineages are taken first, since the other frames may be under the keys that they bring.
    pub(super) fn received(&mut self, connection: ConnectionId, mut frames: Vec<Frame>) -> Result<()> {
        let is_peers = |peer: &Peer| peer.connection() == Some(connection) || peer.is_contender(connection);
        for frame in frames.extract_if(.., |frame| matches!(frame, Frame::Lineage(_))).collect::<Vec<_>>() {
            if let Frame::Lineage(lineage) = frame
                && self.peers.values().any(is_peers)
            {
                self.learn(lineage)?;
            }
        }
        let Some(peer) = self.peers.values_mut().find(|peer| is_peers(peer)) else { return Ok(()) };
        if peer.is_contender(connection) {
            return peer.received_from_contender(&mut self.store, &self.env, &mut self.out, &mut self.shared, frames);
        }
        let arrivals = peer.received(&mut self.store, &self.env, &mut self.out, &mut self.shared, frames)?;
        if arrivals.is_empty() {
            return Ok(());
        }
        let traffic = LinkTraffic { neighbour: peer.queues.peer.clone(), connection, arrivals };
        let mut queues = LocalQueues { peers: &mut self.peers, shared: &mut self.shared };
        self.mesh.receive(&mut self.store, &self.env, &mut self.out, &mut queues, traffic)
    }

    /// A stranger that proves to be a peer with a new key is told only to come again.
    pub(super) fn meet_stranger(
        &mut self,
        connection: ConnectionId,
        key: &PublicKey,
        frame: Option<Frame>,
    ) -> Result<()> {
        let answer = match frame {
            _ if !self.has_links() => Frame::Goodbye(Goodbye::Leaving),
            Some(Frame::Join(request)) => Frame::Joined(self.admit_guest(&request, key)?),
            Some(Frame::Lineage(lineage)) => self.learn(lineage).map(|()| Frame::Goodbye(self.goodbye_for(key)))?,
            _ => Frame::Goodbye(self.goodbye_for(key)),
        };
        self.out.after_sync(&self.store, Effect::SendLast(connection, answer));
        Ok(())
    }

    fn goodbye_for(&mut self, key: &PublicKey) -> Goodbye {
        if self.env.settings.peers.values().any(|peer| peer.key == *key) {
            return Goodbye::Leaving;
        }
        self.out.report_refusal(None, "unknown_key", format!("a connection with the key {key}, which is no peer's"));
        match self.peers.keys().any(|name| self.env.keys.of(name).contains(key)) {
            true => Goodbye::Refused(format!(
                "it knows this server by a later key than {key}; run `tidepost peer set --key` there after `tidepost key rotate` here"
            )),
            false => Goodbye::Refused(format!("it has no peer with the key {key}; run `tidepost peer add` there")),
        }
    }
}
