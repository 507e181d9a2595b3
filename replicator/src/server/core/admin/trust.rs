//! Who is a peer, and by which key: the settings that were given, under what has been learned since.
//!
//! A rotation is learned from a lineage, whoever brings it, since it proves itself.

use std::collections::VecDeque;
use std::mem;

use tidepost_queues::{Result, TrustTables};
use tidepost_wire::{Descent, Goodbye, Lineage, PublicKey, SecretKey, limits};

use crate::api::{Event, PeerSettings, Settings};
use crate::server::core::Core;
use crate::server::core::base::{Effect, Effects, Env};

/// The steps of lineages that are no peer's and are kept, in case that server is added.
const UNCLAIMED_STEPS: usize = 4096;

/// What the peers are worked out from, besides the store.
pub(crate) struct Trust {
    pub(crate) given: Settings,
    unclaimed: VecDeque<Lineage>,
}

impl Trust {
    pub(crate) fn new(given: Settings) -> Self {
        Self { given, unclaimed: VecDeque::new() }
    }

    /// Sets the keys and lineages of `cx`, and gives the settings that are to be in force.
    pub(crate) fn resolve(&mut self, tables: &mut TrustTables, env: &mut Env, out: &mut Effects) -> Result<Settings> {
        let mut settings = Settings { name: env.name().clone(), ..self.given.clone() };
        for guest in tables.guests()? {
            if settings.peers.contains_key(&guest.name) {
                tables.remove_guest(&guest.name);
            } else {
                let peer = PeerSettings { grants: guest.grants, link: settings.link, ..PeerSettings::new(guest.key) };
                settings.peers.insert(guest.name, peer);
            }
        }
        let name = settings.name.clone();
        settings.peers.remove(&name);
        let mut former = env.key.lineage().descent(&name, env.key.public()).former;
        former.extend(&settings.former_keys);
        own_keys(tables, env, former)?;
        let given = || settings.peers.iter().map(|(name, peer)| (name.clone(), peer.key));
        let keys: Vec<_> = given().chain([(name.clone(), env.key.public())]).collect();
        env.keys = tables.learn_keys(keys.clone())?;
        for lineage in mem::take(&mut self.unclaimed) {
            if self.learn(tables, env, out, &settings, lineage)? {
                env.keys = tables.learn_keys(keys.clone())?;
            }
        }
        settings.peers.iter_mut().for_each(|(name, peer)| peer.key = *env.present_key(name).unwrap_or(&peer.key));
        (env.lineage, env.lineages) = (env.key.lineage_from(&name, &env.keys.of(&name)[1..]), tables.lineages()?);
        Ok(settings)
    }

    /// Puts on record what a lineage proves of one of the peers, and tells whether that is new.
    fn learn(
        &mut self,
        tables: &mut TrustTables,
        env: &Env,
        out: &mut Effects,
        settings: &Settings,
        lineage: Lineage,
    ) -> Result<bool> {
        let pins = settings.peers.keys().filter_map(|name| Some((name, *env.present_key(name)?)));
        let pins: Vec<_> = pins.filter(|(_, key)| lineage.mentions(key)).collect();
        let mut is_new = false;
        for (name, pinned) in pins.iter().filter(|(name, _)| !env.keys.has_learned(name, &lineage)).collect::<Vec<_>>()
        {
            let descent = lineage.descent(name, *pinned);
            let is_anothers = |other| other != *name && env.present_key(other) == Some(&descent.present);
            if !settings.peers.keys().chain([env.name()]).any(is_anothers) && tables.learn_descent(name, &descent)? {
                is_new = true;
                if descent.present != *pinned {
                    out.after_sync(
                        tables,
                        Effect::Report(Event::KeyChanged { peer: (*name).clone(), key: descent.present.into() }),
                    );
                }
            }
        }
        // One of our own keys has handed on to these, in a time that a restore has taken away.
        let own = env.keys.of(env.name());
        if own.len() < limits::FORMER_KEYS {
            is_new |= own_keys(tables, env, lineage.heirs(env.name(), own))?;
        }
        if pins.is_empty() && lineage.steps() > 0 && !self.unclaimed.contains(&lineage) {
            self.unclaimed.push_back(lineage);
            while self.unclaimed.iter().map(Lineage::steps).sum::<usize>() > UNCLAIMED_STEPS {
                self.unclaimed.pop_front();
            }
        }
        Ok(is_new)
    }
}

/// Puts on record that this server has had these keys, and tells whether that is new. The key file alone decides which
/// is the present one.
fn own_keys(tables: &mut TrustTables, env: &Env, former: Vec<PublicKey>) -> Result<bool> {
    if former.is_empty() {
        return Ok(false);
    }
    let descent = Descent { present: env.key.public(), former, superseded: Vec::new(), proof: Lineage::default() };
    tables.learn_descent(&env.name().clone(), &descent)
}

impl Core {
    /// Our own.
    pub fn lineage(&self) -> &Lineage {
        &self.env.lineage
    }

    /// Those in force.
    pub fn settings(&self) -> &Settings {
        &self.env.settings
    }

    pub(crate) fn learn(&mut self, lineage: Lineage) -> Result<()> {
        if lineage.steps() > 0 && self.may_write() {
            let settings = self.env.settings.clone();
            if self.trust.learn(&mut self.store.trust(), &self.env, &mut self.out, &settings, lineage)? {
                return self.configure();
            }
        }
        Ok(())
    }

    /// What was sealed with the old key is sealed anew whenever it is sent. Links begin again, under the new one.
    pub(crate) fn rekey(&mut self, key: SecretKey) -> Result<()> {
        self.seal_all()?;
        self.env.key = key;
        self.store.hurry();
        for peer in self.peers.values_mut() {
            peer.leave(
                &mut self.store.origin(),
                &self.env,
                &mut self.out,
                &mut self.shared,
                Goodbye::Leaving,
                "this server has a new key",
            );
            peer.queues.outbox.note_key(&self.env);
            peer.retry(self.env.elapsed());
        }
        self.configure()
    }
}
