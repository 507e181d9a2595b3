//! Every public key that this server and each of its peers (the servers that it trusts) is known to
//! have had.
//!
//! Connections and relayed traffic are accepted only under a server's present key. But history that
//! an earlier key signed stays for ever and must still verify, so keys are never forgotten. Keys
//! come from the configuration, and from lineages, the signed chains of key rotations that the
//! caller has verified. Once a server has rotated away from a key, or has been replaced by one with
//! another key, nothing makes the old key its present one again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{KeyHistory, Lineage, Placement, ProofVerifier, PublicKey, Run, ServerName};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::TrustTables;
use crate::engine::rows::Rows;

/// The row with one server's keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Keyring {
    /// All the server's keys, the present one first.
    keys: Vec<PublicKey>,
    /// The keys that the server has rotated away from. The configuration cannot bring one of them
    /// back.
    superseded: Vec<PublicKey>,
    /// The signed rotations, to pass on to other servers.
    lineage: Lineage,
}

/// The keys of this server and of its present peers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct KnownKeys(BTreeMap<ServerName, Keyring>);

impl KnownKeys {
    /// All the keys of `server`, the present one first. Empty if the server is not known.
    pub fn of(&self, server: &ServerName) -> &[PublicKey] {
        self.0.get(server).map_or(&[], |ring| &ring.keys)
    }

    /// Whether `server` has rotated away from `key`.
    pub fn is_superseded(&self, server: &ServerName, key: &PublicKey) -> bool {
        self.0.get(server).is_some_and(|ring| ring.superseded.contains(key))
    }

    /// Whether `lineage` has nothing new to say of `server`.
    pub fn has_learned(&self, server: &ServerName, lineage: &Lineage) -> bool {
        self.0.get(server).is_some_and(|ring| ring.lineage.includes(lineage))
    }

    /// A verifier that accepts the signature of `host` under any key that it has had.
    pub fn verifier(&self, host: &ServerName) -> ProofVerifier {
        ProofVerifier::new(host.clone(), self.of(host))
    }

    /// Whether `run` (consecutive writes to one stream) is signed by its origin, the server where
    /// it was submitted. If no key is known for the origin this returns true, so the caller must
    /// check the signature of `host`, which ordered the run.
    pub fn allow_author(&self, placement: &Placement, host: &ServerName, run: &Run) -> bool {
        let keys = self.of(&placement.origin);
        keys.is_empty() || keys.iter().any(|key| placement.verify_author(key, host, run).is_ok())
    }
}

fn keyrings() -> Key<Keyring> {
    Key::new(Table::Keys)
}

/// The key of the row with all the keys that `server` had before it was last replaced.
fn replaced_keys(server: &ServerName) -> Key<Vec<PublicKey>> {
    Key::new(Table::ReplacedKeys).server(server)
}

impl Keyring {
    /// Moves or adds `key` to the front of the keys.
    fn make_present(&mut self, key: PublicKey) {
        self.keys.retain(|known| *known != key);
        self.keys.insert(0, key);
    }
}

impl Rows {
    /// The lineages of all the servers that are or were peers, and have had more than one key.
    pub fn lineages(&self) -> Result<Vec<Lineage>> {
        let rings = self.scan(keyrings().all(), usize::MAX)?;
        Ok(rings
            .into_iter()
            .map(|ring| ring.lineage)
            .filter(|lineage| lineage.steps() > 0)
            .collect())
    }

    /// The keys that `server` had before an invite last replaced it.
    pub fn replaced_keys(&self, server: &ServerName) -> Result<Vec<PublicKey>> {
        Ok(self.get(replaced_keys(server))?.unwrap_or_default())
    }

    /// Whether `key` can never again be the present key of `server`.
    pub fn is_key_retired(&self, server: &ServerName, key: &PublicKey) -> Result<bool> {
        let ring = self.get(keyrings().server(server))?.unwrap_or_default();
        Ok(ring.superseded.contains(key) || self.replaced_keys(server)?.contains(key))
    }

    /// Checks that the server `name` has run on these rows with `key`, if it has run on them at
    /// all.
    pub fn check_own_key(&self, name: &ServerName, key: &PublicKey) -> Result<()> {
        match self.get(keyrings().server(name))? {
            Some(ring) if !ring.keys.contains(key) => Err(StoreError::OtherKey(name.clone())),
            _ => Ok(()),
        }
    }
}

impl TrustTables<'_> {
    /// Makes each configured key its server's present one, unless it is retired. Returns all the
    /// keys that these servers have had.
    pub fn learn_keys(
        &mut self,
        given: impl IntoIterator<Item = (ServerName, PublicKey)>,
    ) -> Result<KnownKeys> {
        let mut known = KnownKeys::default();
        for (server, key) in given {
            let mut ring = self.get(keyrings().server(&server))?.unwrap_or_default();
            if ring.keys.first() != Some(&key) && !self.is_key_retired(&server, &key)? {
                ring.make_present(key);
                self.put_lazily(keyrings().server(&server), &ring);
                // A first key can be read from the configuration again, but a former one cannot.
                if ring.keys.len() > 1 {
                    self.request_commit();
                }
            }
            known.0.insert(server, ring);
        }
        Ok(known)
    }

    /// Makes `key` the present key of `server`, and retires all its others. They still verify
    /// history.
    pub fn replace_key(&mut self, server: &ServerName, key: PublicKey) -> Result<()> {
        let mut ring = self.get(keyrings().server(server))?.unwrap_or_default();
        ring.make_present(key);
        self.put(replaced_keys(server), &ring.keys[1..].to_vec());
        self.put(keyrings().server(server), &ring);
        Ok(())
    }

    /// Stores what a verified lineage has proved of `server`. Returns whether any of it was new.
    pub fn learn_descent(&mut self, server: &ServerName, descent: &KeyHistory) -> Result<bool> {
        let old = self.get(keyrings().server(server))?.unwrap_or_default();
        let mut ring = old.clone();
        if self.is_key_retired(server, &descent.present)? {
            return Ok(false);
        }
        ring.make_present(descent.present);
        for key in &descent.former {
            if !ring.keys.contains(key) {
                ring.keys.push(*key);
            }
        }
        ring.superseded
            .extend(descent.superseded.iter().filter(|key| !old.superseded.contains(key)));
        if !ring.lineage.includes(&descent.proof) {
            ring.lineage.merge(&descent.proof);
        }
        if ring != old {
            self.put(keyrings().server(server), &ring);
        }
        Ok(ring != old)
    }
}
