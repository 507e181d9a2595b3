//! The set of a server's peers, and the queued writes that former peers have left behind.
//!
//! A *peer* is another server that this one replicates with. The `Core` owns one [`Peers`], and
//! changes its members only when it applies new settings. Other parts use it to find a peer by name
//! or by connection. Nothing here writes to the store.
//!
//! A *sent log* is the stored queue of writes for one other server's streams. Every sent log in the
//! store has exactly one [`Outbox`] here: inside its peer, or in `former` once that peer has been
//! removed.

use std::collections::BTreeMap;

use tidepost_queues::{Result, Store};
use tidepost_wire::{ServerName, StreamRef};

use super::Peer;
use super::exchange::Exchange;
use super::present::PresentPeers;
use crate::server::core::base::{ConnectionId, Effects, Env};
use crate::server::core::origin::Outbox;

/// All present and former peers.
#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) present: PresentPeers,
    /// The sent logs to servers that are no longer peers. No name is also in `present`.
    pub(crate) former: BTreeMap<ServerName, Outbox>,
}

impl Peers {
    /// The present peer of this name.
    pub(crate) fn get(&self, name: &ServerName) -> Option<&Peer> {
        self.present.get(name)
    }

    pub(crate) fn get_mut(&mut self, name: &ServerName) -> Option<&mut Peer> {
        self.present.get_mut(name)
    }

    /// The peer whose current connection this is.
    pub(crate) fn on_connection(&mut self, connection: ConnectionId) -> Option<&mut Peer> {
        self.present.owner_of(connection).filter(|peer| peer.connection() == Some(connection))
    }

    /// The traffic on a connection, if it is still a peer's and that peer has said hello.
    pub(crate) fn exchange_on(&mut self, connection: ConnectionId) -> Option<&mut Exchange> {
        self.on_connection(connection)?.exchange_mut()
    }

    /// Whether a peer hosts the stream, and this server keeps a copy of it as far as it knows.
    pub(crate) fn is_copied(&self, stream: &StreamRef) -> bool {
        self.get(&stream.host).is_some_and(|host| host.queues.copies(&stream.name))
    }

    /// The sent log to a present or former peer.
    pub(crate) fn outbox_mut(&mut self, host: &ServerName) -> Option<&mut Outbox> {
        match self.present.get_mut(host) {
            Some(peer) => Some(&mut peer.queues.outbox),
            None => self.former.get_mut(host),
        }
    }

    /// Every sent log: those to present peers, and then those to former peers.
    pub(crate) fn outboxes(&self) -> impl Iterator<Item = &Outbox> {
        self.present.values().map(|peer| &peer.queues.outbox).chain(self.former.values())
    }

    pub(crate) fn outboxes_mut(&mut self) -> impl Iterator<Item = &mut Outbox> {
        let present = self.present.values_mut().map(|peer| &mut peer.queues.outbox);
        present.chain(self.former.values_mut())
    }

    /// Reloads the sent logs that belong to no present peer. Call it whenever `present` changes.
    pub(crate) fn load_former(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
    ) -> Result<()> {
        self.former.clear();
        for (name, _) in store.outboxes()? {
            if !self.present.contains_key(&name) {
                let outbox = Outbox::load(store, env, out, &name)?;
                self.former.insert(name, outbox);
            }
        }
        Ok(())
    }
}
