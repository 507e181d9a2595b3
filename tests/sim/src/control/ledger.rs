//! Lets a test choose the application rules (`Apply`) with which a simulated server starts, and
//! read the state of the example application, a ledger of stock balances. New rules take effect
//! only at the server's next start. Balances are read from what is synced, so the server need not
//! run.

use std::collections::BTreeMap;

use tidepost_replicator::Applies;

use super::Sim;
use crate::base::submissions::name;
use crate::checker::{self, synced};

impl Sim {
    /// Sets the rules for the server's next start. If they are empty and its data needs the ledger,
    /// it starts with the ledger after all.
    pub fn set_applies(&mut self, server: &str, applies: Applies) {
        self.world.server(&name(server)).applies = applies;
    }

    pub fn has_applies(&self, server: &str) -> bool {
        !self.world.servers[&name(server)].applies.is_empty()
    }

    /// What is synced of a ledger's state: the version that it stands at, and the balances.
    pub fn balances(&self, server: &str, stream: &str) -> (u64, BTreeMap<String, i64>) {
        let store = synced(&name(server), &self.world.servers[&name(server)].disk);
        checker::stored_balances(&store, &stream.parse().unwrap())
    }
}
