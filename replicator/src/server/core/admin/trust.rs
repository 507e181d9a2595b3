//! Who is a peer, and by which key: the settings that were given, under what has been learned since.
//!
//! A rotation is learned from a lineage, whoever brings it, since it proves itself.

use std::collections::VecDeque;
use std::mem;

use tidepost_queues::Result;
use tidepost_wire::{Descent, Goodbye, Lineage, PublicKey, SecretKey, limits};

use crate::api::{Event, PeerSettings, Settings};
use crate::server::core::Core;
use crate::server::core::base::{Context, Effect};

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
    pub(crate) fn resolve(&mut self, cx: &mut Context) -> Result<Settings> {
        let mut settings = Settings { name: cx.name().clone(), ..self.given.clone() };
        for guest in cx.store.guests()? {
            if settings.peers.contains_key(&guest.name) {
                cx.store.remove_guest(&guest.name);
            } else {
                let peer = PeerSettings { grants: guest.grants, link: settings.link, ..PeerSettings::new(guest.key) };
                settings.peers.insert(guest.name, peer);
            }
        }
        let name = settings.name.clone();
        settings.peers.remove(&name);
        let mut former = cx.key.lineage().descent(&name, cx.key.public()).former;
        former.extend(&settings.former_keys);
        own_keys(cx, former)?;
        let given = || settings.peers.iter().map(|(name, peer)| (name.clone(), peer.key));
        let keys: Vec<_> = given().chain([(name.clone(), cx.key.public())]).collect();
        cx.keys = cx.store.learn_keys(keys.clone())?;
        for lineage in mem::take(&mut self.unclaimed) {
            if self.learn(cx, &settings, lineage)? {
                cx.keys = cx.store.learn_keys(keys.clone())?;
            }
        }
        settings.peers.iter_mut().for_each(|(name, peer)| peer.key = *cx.present_key(name).unwrap_or(&peer.key));
        (cx.lineage, cx.lineages) = (cx.key.lineage_from(&name, &cx.keys.of(&name)[1..]), cx.store.lineages()?);
        Ok(settings)
    }

    /// Puts on record what a lineage proves of one of the peers, and tells whether that is new.
    fn learn(&mut self, cx: &mut Context, settings: &Settings, lineage: Lineage) -> Result<bool> {
        let pins = settings.peers.keys().filter_map(|name| Some((name, *cx.present_key(name)?)));
        let pins: Vec<_> = pins.filter(|(_, key)| lineage.mentions(key)).collect();
        let mut is_new = false;
        for (name, pinned) in pins.iter().filter(|(name, _)| !cx.keys.has_learned(name, &lineage)).collect::<Vec<_>>() {
            let descent = lineage.descent(name, *pinned);
            let is_anothers = |other| other != *name && cx.present_key(other) == Some(&descent.present);
            if !settings.peers.keys().chain([cx.name()]).any(is_anothers) && cx.store.learn_descent(name, &descent)? {
                is_new = true;
                if descent.present != *pinned {
                    cx.after_sync(Effect::Report(Event::KeyChanged {
                        peer: (*name).clone(),
                        key: descent.present.into(),
                    }));
                }
            }
        }
        // One of our own keys has handed on to these, in a time that a restore has taken away.
        let own = cx.keys.of(cx.name());
        if own.len() < limits::FORMER_KEYS {
            is_new |= own_keys(cx, lineage.heirs(cx.name(), own))?;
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
fn own_keys(cx: &mut Context, former: Vec<PublicKey>) -> Result<bool> {
    if former.is_empty() {
        return Ok(false);
    }
    let descent = Descent { present: cx.key.public(), former, superseded: Vec::new(), proof: Lineage::default() };
    cx.store.learn_descent(&cx.name().clone(), &descent)
}

impl Core {
    /// Our own.
    pub fn lineage(&self) -> &Lineage {
        &self.cx.lineage
    }

    /// Those in force.
    pub fn settings(&self) -> &Settings {
        &self.cx.settings
    }

    pub(crate) fn learn(&mut self, lineage: Lineage) -> Result<()> {
        if lineage.steps() > 0 && self.may_write() {
            let settings = self.cx.settings.clone();
            if self.trust.learn(&mut self.cx, &settings, lineage)? {
                return self.configure();
            }
        }
        Ok(())
    }

    /// What was sealed with the old key is sealed anew whenever it is sent. Links begin again, under the new one.
    pub(crate) fn rekey(&mut self, key: SecretKey) -> Result<()> {
        self.seal_all()?;
        self.cx.key = key;
        self.cx.store.hurry();
        for peer in self.peers.values_mut() {
            peer.leave(&mut self.cx, &mut self.shared, Goodbye::Leaving, "this server has a new key");
            peer.queues.outbox.note_key(&self.cx);
            peer.retry(self.cx.elapsed());
        }
        self.configure()
    }
}
