//! The invites that this server has issued, and the peers that have joined by them.
//!
//! An invite is a single-use code with which another server becomes a *peer*, a server whose key
//! this one trusts. Only a hash of its secret is stored. Using an invite spends it and records the
//! new peer in one transaction. That peer is called a guest until the configuration file names it.
//! The caller must check that an invite has not expired, and was not issued before this server lost
//! data.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Era, Grants, Hash, PublicKey, ServerName};

use super::replacement::replacing_invite;
use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::clock::SteadyTime;
use crate::engine::handle::TrustTables;
use crate::engine::rows::Rows;

/// An invite that has not been used.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenInvite {
    /// The hash of the guest's name and the invite's secret.
    pub id: Hash,
    /// The name under which the invited server joins.
    pub guest: ServerName,
    /// What the guest may do once it has joined.
    pub grants: Grants,
    pub expires_at: SteadyTime,
    /// The server's era when it issued the invite. The era changes after a loss of data, which
    /// voids the invite, since it may have been used in what was lost.
    pub era: Era,
}

/// A server that has joined, and that the settings do not name yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Guest {
    pub name: ServerName,
    pub key: PublicKey,
    pub grants: Grants,
}

fn open() -> Key<OpenInvite> {
    Key::new(Table::Invites)
}

/// The key of the record of who used an invite. Such rows are kept for ever.
fn used(id: &Hash) -> Key<(ServerName, PublicKey)> {
    Key::new(Table::UsedInvites).bytes(id.as_bytes())
}

fn guests() -> Key<Guest> {
    Key::new(Table::Guests)
}

impl Rows {
    pub fn open_invites(&self) -> Result<Vec<OpenInvite>> {
        self.scan(open().all(), usize::MAX)
    }

    pub fn open_invite(&self, id: &Hash) -> Result<Option<OpenInvite>> {
        self.get(open().bytes(id.as_bytes()))
    }

    /// The name and the key of the server that joined with the invite `id`, if it has been used.
    pub fn user_of_invite(&self, id: &Hash) -> Result<Option<(ServerName, PublicKey)>> {
        self.get(used(id))
    }

    pub fn guests(&self) -> Result<Vec<Guest>> {
        self.scan(guests().all(), usize::MAX)
    }
}

impl TrustTables<'_> {
    pub fn add_invite(&mut self, invite: &OpenInvite) {
        self.put(open().bytes(invite.id.as_bytes()), invite);
    }

    pub fn remove_invite(&mut self, id: &Hash) {
        self.delete(open().bytes(id.as_bytes()));
        self.delete(replacing_invite(id));
    }

    /// Records that the server with `key` has used an invite. The caller makes it a peer in the
    /// same transaction, so a crash leaves both or neither.
    pub fn use_invite(&mut self, invite: &OpenInvite, key: PublicKey) {
        self.remove_invite(&invite.id);
        self.put(used(&invite.id), &(invite.guest.clone(), key));
    }

    pub fn add_guest(&mut self, guest: &Guest) {
        self.put(guests().server(&guest.name), guest);
    }

    /// Deletes a guest's row. The record that it used its invite stays.
    pub fn remove_guest(&mut self, name: &ServerName) {
        self.delete(guests().server(name));
    }
}
