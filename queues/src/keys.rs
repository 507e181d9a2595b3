//! Every key that a peer has had here. Links take only the present one, but history that an earlier
//! one signed stays, and must still verify.

use std::collections::BTreeMap;

use tidepost_wire::{Placement, PublicKey, Run, ServerName};

use crate::table::{Key, Table};
use crate::{Result, Store, StoreError};

/// The keys of this server and of its present peers, newest first.
#[derive(Debug, Clone, Default)]
pub struct KnownKeys(BTreeMap<ServerName, Vec<PublicKey>>);

impl KnownKeys {
    pub fn of(&self, server: &ServerName) -> &[PublicKey] {
        self.0.get(server).map_or(&[], Vec::as_slice)
    }

    /// Whether `run` has its origin's seal. For an origin that is not known, the host's word does.
    pub fn allow_author(&self, placement: &Placement, host: &ServerName, run: &Run) -> bool {
        let keys = self.of(&placement.origin);
        keys.is_empty() || keys.iter().any(|key| placement.verify_author(key, host, run).is_ok())
    }
}

fn keys_of(server: &ServerName) -> Key<Vec<String>> {
    Key::new(Table::Keys).server(server)
}

impl Store {
    /// Adds the present keys to those on record, lazily, and gives all that these servers have had.
    pub fn learn_keys(&mut self, present: impl IntoIterator<Item = (ServerName, PublicKey)>) -> Result<KnownKeys> {
        let mut known = KnownKeys::default();
        for (server, key) in present {
            let mut words = self.get(keys_of(&server))?.unwrap_or_default();
            if !words.contains(&key.to_string()) {
                words.insert(0, key.to_string());
                self.put_lazily(keys_of(&server), &words);
            }
            let keys = words
                .iter()
                .map(|word| word.parse().map_err(|_| StoreError::damaged(format_args!("a key of {server}"))));
            known.0.insert(server.clone(), keys.collect::<Result<_>>()?);
        }
        Ok(known)
    }
}
