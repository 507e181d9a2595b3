//! Every key that a server has had here. Links and relays take only the present one, but history that an earlier
//! one signed stays, and must still verify.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Descent, Lineage, Placement, ProofVerifier, PublicKey, Run, ServerName};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::TrustTables;
use crate::engine::rows::Rows;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Keyring {
    /// The present one first.
    keys: Vec<PublicKey>,
    /// Those that it has rotated away from. The settings cannot bring one of them back.
    superseded: Vec<PublicKey>,
    /// What shows that to others.
    lineage: Lineage,
}

/// The keys of this server and of its present peers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct KnownKeys(BTreeMap<ServerName, Keyring>);

impl KnownKeys {
    /// The present one first.
    pub fn of(&self, server: &ServerName) -> &[PublicKey] {
        self.0.get(server).map_or(&[], |ring| &ring.keys)
    }

    pub fn is_superseded(&self, server: &ServerName, key: &PublicKey) -> bool {
        self.0.get(server).is_some_and(|ring| ring.superseded.contains(key))
    }

    /// Whether `lineage` has nothing new to say of `server`.
    pub fn has_learned(&self, server: &ServerName, lineage: &Lineage) -> bool {
        self.0.get(server).is_some_and(|ring| ring.lineage.includes(lineage))
    }

    /// One that takes the word of `host` under any key that it has had.
    pub fn checker(&self, host: &ServerName) -> ProofVerifier {
        ProofVerifier::new(host.clone(), self.of(host))
    }

    /// Whether `run` has its origin's seal. For an origin that is not known, the host's word does.
    pub fn allow_author(&self, placement: &Placement, host: &ServerName, run: &Run) -> bool {
        let keys = self.of(&placement.origin);
        keys.is_empty() || keys.iter().any(|key| placement.verify_author(key, host, run).is_ok())
    }
}

fn keyrings() -> Key<Keyring> {
    Key::new(Table::Keys)
}

impl Keyring {
    fn make_present(&mut self, key: PublicKey) {
        self.keys.retain(|known| *known != key);
        self.keys.insert(0, key);
    }
}

impl Rows {
    /// Those of all servers that are or were peers, and have had more than one key.
    pub fn lineages(&self) -> Result<Vec<Lineage>> {
        let rings = self.scan(keyrings().all(), usize::MAX)?;
        Ok(rings.into_iter().map(|ring| ring.lineage).filter(|lineage| lineage.steps() > 0).collect())
    }

    /// Checks that the server `name` has run on these rows with `key`, if it has run on them at all.
    pub fn check_own_key(&self, name: &ServerName, key: &PublicKey) -> Result<()> {
        match self.get(keyrings().server(name))? {
            Some(ring) if !ring.keys.contains(key) => Err(StoreError::OtherKey(name.clone())),
            _ => Ok(()),
        }
    }
}

impl TrustTables<'_> {
    /// Makes the given keys the present ones, unless they are superseded. Gives all that these servers have had.
    pub fn learn_keys(&mut self, given: impl IntoIterator<Item = (ServerName, PublicKey)>) -> Result<KnownKeys> {
        let mut known = KnownKeys::default();
        for (server, key) in given {
            let mut ring = self.get(keyrings().server(&server))?.unwrap_or_default();
            if ring.keys.first() != Some(&key) && !ring.superseded.contains(&key) {
                ring.make_present(key);
                self.put_lazily(keyrings().server(&server), &ring);
                if ring.keys.len() > 1 {
                    self.hurry();
                }
            }
            known.0.insert(server, ring);
        }
        Ok(known)
    }

    /// Puts on record what a lineage has proved of `server`, and tells whether any of that is new.
    pub fn learn_descent(&mut self, server: &ServerName, descent: &Descent) -> Result<bool> {
        let old = self.get(keyrings().server(server))?.unwrap_or_default();
        let mut ring = old.clone();
        if ring.superseded.contains(&descent.present) {
            return Ok(false);
        }
        ring.make_present(descent.present);
        for key in &descent.former {
            ring.keys.extend(Some(*key).filter(|key| !ring.keys.contains(key)));
        }
        ring.superseded.extend(descent.superseded.iter().filter(|key| !old.superseded.contains(key)));
        if !ring.lineage.includes(&descent.proof) {
            ring.lineage.merge(&descent.proof);
        }
        if ring != old {
            self.put(keyrings().server(server), &ring);
        }
        Ok(ring != old)
    }
}
