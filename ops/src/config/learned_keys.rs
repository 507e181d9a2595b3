//! `peer-keys.json`, which says for each peer that has changed its key which key it has now, and
//! which it has *retired*, by a rotation or by being replaced.
//!
//! The server learns this while it runs, and stores it in `data/`. The copy in this file keeps a
//! retired key, which may have been stolen, from working again when `data/` is lost. It is not part
//! of `tidepost.toml`, because that file may be read-only, or be written again by a deployment
//! tool.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tidepost_replicator::Settings;
use tidepost_wire::{PublicKey, ServerName};

use crate::base::home::{Home, with_remedy, write_file};
use crate::base::text;

/// The content of the file. A peer stays in it when it is removed, since it may be added again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LearnedKeys(BTreeMap<ServerName, Entry>);

/// The keys of one peer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    key: KeyText,
    retired: Vec<KeyText>,
}

/// A public key that is stored as the text which `tidepost id` prints.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct KeyText(PublicKey);

impl TryFrom<String> for KeyText {
    type Error = tidepost_wire::KeyError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<KeyText> for String {
    fn from(KeyText(key): KeyText) -> Self {
        key.to_string()
    }
}

impl LearnedKeys {
    /// Reads the file. It is missing until some peer has changed its key.
    pub(crate) fn load(home: &Home) -> Result<Self> {
        let path = home.peer_keys_file();
        if !path.exists() {
            return Ok(Self::default());
        }
        let parse = |text: String| {
            serde_json::from_str(&text).with_context(|| format!("{} is damaged", path.display()))
        };
        let remedy = "delete it, and it is written again from data/; if that is lost too, first \
                      check each peer's key in the configuration";
        text::read_file(&path).and_then(parse).map_err(|why| with_remedy(why, remedy))
    }

    /// Replaces the file. A crash leaves the old one or the new.
    pub(crate) fn save(&self, home: &Home) -> Result<()> {
        write_file(&home.peer_keys_file(), &(serde_json::to_string_pretty(self)? + "\n"))
    }

    /// The settings with each peer's retired keys, and with its present key in place of such a one.
    pub(crate) fn applied_to(&self, settings: &Settings) -> Settings {
        let mut settings = settings.clone();
        for (name, peer) in &mut settings.peers {
            let Some(entry) = self.0.get(name) else { continue };
            peer.retired_keys = entry.retired.iter().map(|KeyText(key)| *key).collect();
            if peer.retired_keys.contains(&peer.key) {
                peer.key = entry.key.0;
            }
        }
        settings
    }

    /// Records the key that a peer has now, and adds to its retired keys. Those that are on record
    /// stay, since the server itself forgets them with its `data/`.
    pub(crate) fn learn(&mut self, peer: &ServerName, key: PublicKey, retired: &[PublicKey]) {
        if retired.is_empty() && !self.0.contains_key(peer) {
            return;
        }
        let key = KeyText(key);
        let entry = self.0.entry(peer.clone()).or_insert(Entry { key, retired: Vec::new() });
        entry.key = key;
        for old in retired.iter().copied().map(KeyText) {
            if !entry.retired.contains(&old) {
                entry.retired.push(old);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tidepost_replicator::PeerSettings;
    use tidepost_wire::SecretKey;

    use super::*;

    #[test]
    fn every_retired_key_leads_to_the_newest_after_a_round_trip_and_no_other_key_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let south: ServerName = "south".parse().unwrap();
        for _ in 0..20 {
            let keys: Vec<_> = (0..rng.usize(3..8))
                .map(|_| SecretKey::from_seed(std::array::from_fn(|_| rng.u8(..))).public())
                .collect();
            let (unrelated, chain) = keys.split_first().unwrap();
            let mut learned = LearnedKeys::default();
            for step in chain.windows(2) {
                learned.learn(&south, step[1], &step[..1]);
            }
            let text = serde_json::to_string(&learned).unwrap();
            assert!(serde_json::from_str::<LearnedKeys>(&text[..rng.usize(..text.len())]).is_err());
            let read: LearnedKeys = serde_json::from_str(&text).unwrap();
            let in_force = |written: &PublicKey| {
                let mut settings = Settings::new("north".parse().unwrap());
                settings.peers.insert(south.clone(), PeerSettings::new(*written));
                read.applied_to(&settings).peers[&south].key
            };
            assert!(chain.iter().all(|key| Some(&in_force(key)) == chain.last()));
            assert_eq!(in_force(unrelated), *unrelated);
        }
    }
}
