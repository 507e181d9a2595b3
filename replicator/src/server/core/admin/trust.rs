//! Working out who the peers are, and which key each has now.
//!
//! The settings *in force*, with which the server runs, are those that the operator gave, plus the
//! *guests*, which are peers that have joined by invite, with each peer's key replaced by the
//! newest that it has rotated to. A rotation is learned from a *lineage*, a chain in which each key
//! signs its successor. A lineage proves itself, so it is accepted from whoever brings it. No
//! lineage can give a peer the key that another known server has now.
//!
//! A key that succeeds a lost one has no such proof. Its lineage is only a *claim*, which the
//! status shows to the operator.
//!
//! Access that the operator had revoked before a loss of data is taken out of those settings.
//!
//! This file writes only the trust tables and the keys in [`Env`]. The caller must run
//! `Core::configure` whenever something new is learned.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::Duration;

use tidepost_queues::{Result, Store, TrustTables};
use tidepost_wire::{KeyHistory, Lineage, PublicKey, ServerName, limits};

use crate::api::{Event, PeerSettings, Settings};
use crate::server::core::base::{Effect, Effects, Env};
use crate::server::core::revocations::limit_to_returned;

/// The most rotations, over all unclaimed lineages, that are kept. Strangers can send these.
const UNCLAIMED_STEPS: usize = 4096;

/// What the settings in force are derived from, besides the store.
pub(crate) struct Trust {
    /// The settings as the operator gave them.
    given: Settings,
    /// Lineages that mention no peer's key, oldest first. They are kept in memory in case their
    /// server is added later under one of its former keys.
    unclaimed: VecDeque<Lineage>,
    /// The newest claim to each peer's name. There is at most one for each peer.
    claims: BTreeMap<ServerName, KeyClaim>,
}

/// A key that says it has succeeded a peer's present key, and cannot prove it.
#[derive(Clone, Copy)]
pub(super) struct KeyClaim {
    pub(super) key: PublicKey,
    /// The peer's key at the time.
    against: PublicKey,
    /// When the claim was last heard, on the monotonic clock.
    pub(super) heard_at: Duration,
}

impl Trust {
    pub(crate) fn new(given: Settings) -> Self {
        Self { given, unclaimed: VecDeque::new(), claims: BTreeMap::new() }
    }

    /// The last claim to the present key of `peer`, if there has been one since the start.
    pub(super) fn claim_to(&self, peer: &ServerName) -> Option<KeyClaim> {
        self.claims.get(peer).copied()
    }

    /// The peer whose key `key` claims to have succeeded, if any.
    pub(crate) fn claimed_by(&self, key: &PublicKey) -> Option<&ServerName> {
        self.claims.iter().find(|(_, claim)| claim.key == *key).map(|(peer, _)| peer)
    }

    /// Replaces the operator's settings. They take effect at the next [`Trust::resolve`].
    pub(crate) fn set_given(&mut self, given: Settings) {
        self.given = given;
    }

    /// Updates the keys and lineages in `env`, and gives the settings that are to be in force.
    pub(crate) fn resolve(
        &mut self,
        store: &mut Store,
        env: &mut Env,
        out: &mut Effects,
    ) -> Result<Settings> {
        let name = env.name().clone();
        let mut settings = Settings { name: name.clone(), ..self.given.clone() };
        add_guests(&mut store.trust(), &mut settings)?;
        settings.peers.remove(&name);
        limit_to_returned(store, &mut settings)?;
        let tables = &mut store.trust();

        let KeyHistory { present, superseded, mut former, .. } =
            env.key.lineage().key_history(&name, env.key.public());
        env.trusted_own_keys = [&[present], &superseded[..], &settings.former_keys].concat();
        former.extend(&settings.former_keys);
        record_own_former_keys(tables, env, former)?;
        for (name, peer) in &mut settings.peers {
            // They are taken out, so that a longer list is no change of settings, which ends a
            // link.
            let retired = mem::take(&mut peer.retired_keys);
            retire_keys(tables, name, peer.key, retired)?;
        }

        let peer_keys = settings.peers.iter().map(|(name, peer)| (name.clone(), peer.key));
        let given_keys: Vec<_> = peer_keys.chain([(name.clone(), env.key.public())]).collect();
        env.keys = tables.learn_keys(given_keys.clone())?;
        for lineage in mem::take(&mut self.unclaimed) {
            let is_new = self.learn(tables, env, out, &settings, lineage)?;
            if is_new {
                env.keys = tables.learn_keys(given_keys.clone())?;
            }
        }
        for (name, peer) in &mut settings.peers {
            if let Some(present) = env.present_key(name) {
                peer.key = *present;
            }
        }
        self.claims.retain(|peer, claim| env.present_key(peer) == Some(&claim.against));
        env.lineage = env.key.lineage_from(&name, &env.keys.of(&name)[1..]);
        env.lineages = tables.lineages()?;
        Ok(settings)
    }

    /// Records what a lineage proves about this server or the peers in `settings`, and tells
    /// whether any of that is new.
    pub(crate) fn learn(
        &mut self,
        tables: &mut TrustTables,
        env: &Env,
        out: &mut Effects,
        settings: &Settings,
        lineage: Lineage,
    ) -> Result<bool> {
        let mut is_new = false;
        let mut is_claimed = false;
        for name in settings.peers.keys() {
            let Some(known_key) = env.present_key(name).filter(|key| lineage.mentions(key)) else {
                continue;
            };
            is_claimed = true;
            if env.keys.has_learned(name, &lineage) {
                continue;
            }
            let descent = lineage.key_history(name, *known_key);
            if is_key_of_another(env, settings, name, &descent.present) {
                continue;
            }
            if let Some(key) = lineage.claimant(name, &descent.present)
                && !tables.is_key_retired(name, &key)?
                && !is_key_of_another(env, settings, name, &key)
            {
                let claim = KeyClaim { key, against: descent.present, heard_at: env.elapsed() };
                self.claims.insert(name.clone(), claim);
            }
            let is_new_descent = tables.learn_descent(name, &descent)?;
            is_new |= is_new_descent;
            if is_new_descent && descent.present != *known_key {
                let changed = Event::KeyChanged { peer: name.clone(), key: descent.present.into() };
                out.after_sync(tables, Effect::Report(changed));
            }
        }
        // The lineage may show rotations of this server's own key that a restore made it forget.
        let own_keys = env.keys.of(env.name());
        if own_keys.len() < limits::FORMER_KEYS {
            is_new |=
                record_own_former_keys(tables, env, lineage.successors(env.name(), own_keys))?;
        }
        if !is_claimed {
            self.keep_unclaimed(lineage);
        }
        Ok(is_new)
    }

    /// Keeps a lineage that is no peer's, and discards the oldest beyond [`UNCLAIMED_STEPS`].
    fn keep_unclaimed(&mut self, lineage: Lineage) {
        if lineage.steps() == 0 || self.unclaimed.contains(&lineage) {
            return;
        }
        self.unclaimed.push_back(lineage);
        while self.unclaimed.iter().map(Lineage::steps).sum::<usize>() > UNCLAIMED_STEPS {
            self.unclaimed.pop_front();
        }
    }
}

/// Adds the guests to the peers. A guest that the operator's settings name is a guest no longer.
fn add_guests(tables: &mut TrustTables, settings: &mut Settings) -> Result<()> {
    for guest in tables.guests()? {
        if settings.peers.contains_key(&guest.name) {
            tables.remove_guest(&guest.name);
        } else {
            let peer = PeerSettings {
                grants: guest.grants,
                link: settings.link,
                ..PeerSettings::new(guest.key)
            };
            settings.peers.insert(guest.name, peer);
        }
    }
    Ok(())
}

/// Records those of the keys that `peer` had before `present` which are not yet known as retired.
fn retire_keys(
    tables: &mut TrustTables,
    peer: &ServerName,
    present: PublicKey,
    retired: Vec<PublicKey>,
) -> Result<()> {
    let mut former = Vec::new();
    for key in retired {
        if key != present && !tables.is_key_retired(peer, &key)? {
            former.push(key);
        }
    }
    if !former.is_empty() {
        let superseded = former.clone();
        let descent = KeyHistory { present, former, superseded, proof: Lineage::default() };
        tables.learn_descent(peer, &descent)?;
    }
    Ok(())
}

/// Whether `key` is the present key of this server, or of a peer other than `peer`.
fn is_key_of_another(env: &Env, settings: &Settings, peer: &ServerName, key: &PublicKey) -> bool {
    let mut servers = settings.peers.keys().chain([env.name()]);
    servers.any(|other| other != peer && env.present_key(other) == Some(key))
}

/// Records that this server has had these keys, and tells whether that is new. The key file alone
/// decides which key is the present one.
pub(super) fn record_own_former_keys(
    tables: &mut TrustTables,
    env: &Env,
    former: Vec<PublicKey>,
) -> Result<bool> {
    if former.is_empty() {
        return Ok(false);
    }
    let descent = KeyHistory {
        present: env.key.public(),
        former,
        superseded: Vec::new(),
        proof: Lineage::default(),
    };
    tables.learn_descent(env.name(), &descent)
}
