//! The peers whose links an operator holds.

use tidepost_wire::ServerName;

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::TrustTables;
use crate::engine::rows::Rows;

fn hold_key(peer: &ServerName) -> Key<bool> {
    Key::new(Table::Holds).server(peer)
}

impl Rows {
    pub fn is_held(&self, peer: &ServerName) -> Result<bool> {
        Ok(self.get(hold_key(peer))?.is_some())
    }
}

impl TrustTables<'_> {
    pub fn set_held(&mut self, peer: &ServerName, held: bool) {
        if held { self.put(hold_key(peer), &true) } else { self.delete(hold_key(peer)) }
    }
}
