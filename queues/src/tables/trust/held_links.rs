//! The *links* (connections to other servers) that an operator has put on hold.
//!
//! A held link to a peer stays closed until the operator releases it, while writes for that peer go
//! on queueing. The hold is a row, so that it survives a restart. The row's presence is all that
//! counts. The replicator closes and refuses the connections.

use tidepost_wire::ServerName;

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::TrustTables;
use crate::engine::rows::Rows;

fn hold_key(peer: &ServerName) -> Key<bool> {
    Key::new(Table::Holds).server(peer)
}

impl Rows {
    /// Whether the operator keeps the link to `peer` closed.
    pub fn is_held(&self, peer: &ServerName) -> Result<bool> {
        Ok(self.get(hold_key(peer))?.is_some())
    }
}

impl TrustTables<'_> {
    /// Puts the link to `peer` on hold, or releases it.
    pub fn set_held(&mut self, peer: &ServerName, held: bool) {
        if held { self.put(hold_key(peer), &true) } else { self.delete(hold_key(peer)) }
    }
}
