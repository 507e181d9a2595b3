//! The rows by which a new server takes the place of a lost one, under the same name.
//!
//! A peer of the lost server, the *inviter*, makes an invite that says what it knows of that
//! server. Nothing can be asked of a server once it is lost, so the inviter notes beforehand each
//! peer's *terms* (the settings that the peer has stated), and who writes to the streams that the
//! peer *hosts*, which means orders. The new server notes which invites it has acted on.

use tidepost_wire::{Hash, PublicKey, ServerName, Terms};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::{HistoryTables, TrustTables};
use crate::engine::rows::Rows;

pub(super) fn replacing_invite(id: &Hash) -> Key<PublicKey> {
    Key::new(Table::ReplacingInvites).bytes(id.as_bytes())
}

fn accepted_invites() -> Key<bool> {
    Key::new(Table::AcceptedInvites)
}

fn terms_key(peer: &ServerName) -> Key<Terms> {
    Key::new(Table::PeerTerms).server(peer)
}

fn writers(host: &ServerName) -> Key<ServerName> {
    Key::new(Table::Writers).server(host)
}

impl Rows {
    /// If the open invite `id` is one to replace a peer, the key that the peer had when it was
    /// made.
    pub fn key_to_replace(&self, id: &Hash) -> Result<Option<PublicKey>> {
        self.get(replacing_invite(id))
    }

    /// Whether this server has acted on the invite `id`, which asks it to replace another.
    pub fn has_accepted(&self, id: &Hash) -> Result<bool> {
        Ok(self.get(accepted_invites().bytes(id.as_bytes()))?.is_some())
    }

    /// Whether this server has acted on any invite to replace another.
    pub fn has_accepted_any(&self) -> Result<bool> {
        Ok(self.first(accepted_invites().all())?.is_some())
    }

    /// The terms that `peer` last stated on a direct connection.
    pub fn terms_of(&self, peer: &ServerName) -> Result<Option<Terms>> {
        self.get(terms_key(peer))
    }

    /// The first `limit` servers whose writes have been in the copies here of `host`'s streams.
    pub fn writers_to(&self, host: &ServerName, limit: usize) -> Result<Vec<ServerName>> {
        self.scan(writers(host).all(), limit)
    }
}

impl TrustTables<'_> {
    /// Makes the open invite `id` one that replaces the peer which now has `key`.
    pub fn set_key_to_replace(&mut self, id: &Hash, key: &PublicKey) {
        self.put(replacing_invite(id), key);
    }

    /// Records that this server has acted on the invite `id`.
    pub fn set_accepted(&mut self, id: &Hash) {
        self.put(accepted_invites().bytes(id.as_bytes()), &true);
    }

    /// Stores the terms of `peer` with the next commit, without making one due.
    pub fn note_terms(&mut self, peer: &ServerName, terms: &Terms) -> Result<()> {
        if self.terms_of(peer)?.as_ref() != Some(terms) {
            self.put_lazily(terms_key(peer), terms);
        }
        Ok(())
    }
}

impl HistoryTables<'_> {
    /// Records that `origin` has written to a stream of `host`. The row outlasts any trim.
    pub fn note_writer(&mut self, host: &ServerName, origin: &ServerName) -> Result<()> {
        if self.get(writers(host).server(origin))?.is_none() {
            self.put(writers(host).server(origin), origin);
        }
        Ok(())
    }
}
