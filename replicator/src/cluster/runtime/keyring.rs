//! The secret keys with which a cluster's members prove themselves to each other, and their file.
//!
//! A member starts with one key. After a removal, the leader offers all members another, and each
//! syncs it here before the cluster begins to use it. A crash may undo only the record of which is
//! in use, and the member learns that again from the role log or from the leader's next connection.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use tidepost_queues::{Result, StoreError, filesystem};
use tidepost_wire::{MEMBER_PROTOCOLS, SecretKey, decode, encode};

use super::shared::lock;
use crate::cluster::core::KnownKeys;
use crate::transport::Tls;

/// The most offered keys that are kept.
const OFFERED_KEYS: usize = 8;

/// What the file holds.
#[derive(Serialize, Deserialize)]
struct Stored {
    /// The public half of the key that the member began with. Another's file is ignored.
    first: String,
    /// The public halves of the keys before the active one.
    former: Vec<String>,
    /// The active key and then the offered ones, as PEM.
    secrets: Vec<String>,
}

struct State {
    known: KnownKeys,
    active: SecretKey,
    tls: Tls,
    offered: Vec<SecretKey>,
}

/// One member's keys.
pub(super) struct Keyring {
    path: PathBuf,
    first: String,
    state: Mutex<State>,
    /// Held while the file is written, so that a later state is never replaced by an earlier.
    writing: Mutex<()>,
}

fn tls_for(key: &SecretKey) -> Result<Tls> {
    Tls::new(key, MEMBER_PROTOCOLS).map_err(|error| StoreError::io("load the key into TLS", error))
}

impl Keyring {
    /// Reads the keys that have followed `first` from `path`, if there are any.
    pub(super) fn open(first: SecretKey, path: PathBuf) -> Result<Self> {
        let unreadable = |why: &dyn std::fmt::Display| {
            let why = format!("{why}; put it back, or join again under the same name");
            StoreError::io(format_args!("read {}", path.display()), why)
        };
        let stored: Option<Stored> = match std::fs::read(&path) {
            Ok(bytes) => Some(decode(&bytes).map_err(|error| unreadable(&error))?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(unreadable(&error)),
        };
        let first_public = first.public().to_string();
        let (former, mut offered) = match stored.filter(|stored| stored.first == first_public) {
            Some(Stored { former, secrets, .. }) if !secrets.is_empty() => {
                let keys: Result<Vec<_>, _> =
                    secrets.iter().map(|pem| SecretKey::from_pem(pem)).collect();
                (former, keys.map_err(|error| unreadable(&error))?)
            }
            _ => (Vec::new(), vec![first]),
        };
        let mut names =
            former.into_iter().chain(offered.iter().map(|key| key.public().to_string()));
        let mut known = KnownKeys::of(names.next().unwrap_or_default());
        for name in names {
            known.offer(name);
        }
        let active = offered.remove(0);
        known.activate(&active.public().to_string());
        let state = State { known, tls: tls_for(&active)?, active, offered };
        Ok(Self { path, first: first_public, state: state.into(), writing: Mutex::default() })
    }

    pub(super) fn known(&self) -> KnownKeys {
        lock(&self.state).known.clone()
    }

    /// The key that is in use, and TLS under it.
    pub(super) fn active(&self) -> (SecretKey, Tls) {
        let state = lock(&self.state);
        (state.active.clone(), state.tls.clone())
    }

    /// Syncs a key that may come to be used.
    pub(super) fn offer(&self, key: SecretKey) -> Result<()> {
        let mut state = lock(&self.state);
        let is_held = |each: &SecretKey| each.public() == key.public();
        if !is_held(&state.active) && !state.offered.iter().any(is_held) {
            if state.offered.len() == OFFERED_KEYS {
                state.offered.remove(0);
            }
            state.known.offer(key.public().to_string());
            state.offered.push(key);
        }
        drop(state);
        self.save()
    }

    /// Begins to use the offered key with this public half, and returns whether there was one. This
    /// does not write the file.
    pub(super) fn activate(&self, public: &str) -> bool {
        let mut state = lock(&self.state);
        let found = state.offered.iter().position(|key| key.public().to_string() == public);
        let Some(at) = found else { return false };
        let Ok(tls) = tls_for(&state.offered[at]) else { return false };
        state.tls = tls;
        state.active = state.offered.remove(at);
        state.offered.drain(..at);
        state.known.activate(public)
    }

    /// Writes and syncs the file.
    pub(super) fn save(&self) -> Result<()> {
        let _one_at_a_time = lock(&self.writing);
        let state = lock(&self.state);
        let secrets = [&state.active].into_iter().chain(&state.offered);
        let stored = Stored {
            first: self.first.clone(),
            former: state.known.former().to_vec(),
            secrets: secrets.map(SecretKey::to_pem).collect(),
        };
        drop(state);
        filesystem::replace(&self.path, &encode(&stored), filesystem::PRIVATE)
            .map_err(|error| StoreError::io(format_args!("write {}", self.path.display()), error))
    }
}
