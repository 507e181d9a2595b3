//! The idempotency keys under which writes have committed on the streams hosted here.
//!
//! A stream's *host*, the server that orders its writes, looks a write's key up before it applies
//! the write, and stores the key in the transaction that commits it, so a repeat commits nothing.
//! Keys outlive a trim of their records. They belong to one incarnation (lifetime) of a stream, and
//! are erased with it.
//!
//! A new key is *loose*: it has a row of its own. `key_sweep` later *packs* loose keys into the
//! pages of `packed_keys`, and removes those that are older than their stream's `key_age`.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Delta, Hash, IdempotencyKey, Incarnation, StreamRef, Tail};

use super::packed_keys::{KeySalt, KeyScope, PackedKey, StreamEnd};
use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::store::Store;

/// What committed under the idempotency key of a delta that is being applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UsedKey {
    /// Whether the earlier delta had the same content. A repeat with other content is rejected.
    pub is_same_content: bool,
    /// The stream's end just after the earlier delta, which is reported to a repeat.
    pub tail: Tail,
}

/// The row of a loose key.
#[derive(Serialize, Deserialize)]
pub(super) struct LooseKey {
    /// The `content_hash` of the delta that committed.
    pub(super) content_hash: Hash,
    /// The stream's end just after the delta.
    pub(super) tail: Tail,
}

/// The prefix of an incarnation's loose keys.
pub(super) fn loose_keys(scope: KeyScope<'_>) -> Key<LooseKey> {
    scope.prefix(Table::UsedKeys)
}

/// A key's row, in either of its two forms.
enum StoredKey {
    Loose(LooseKey),
    Packed(PackedKey, KeySalt),
}

impl Store {
    /// What committed under the idempotency key of `delta` on the incarnation `life`, if it has a
    /// key and that is in use. The delta's entry must just have left the inbound FIFO.
    pub fn used_key(
        &self,
        stream: &StreamRef,
        life: Incarnation,
        delta: &Delta,
    ) -> Result<Option<UsedKey>> {
        let Some(key) = delta.idempotency_key() else { return Ok(None) };
        let stored = self.unexpired_key(KeyScope { stream, life }, &key)?;
        Ok(stored.map(|stored| match stored {
            StoredKey::Loose(LooseKey { content_hash, tail }) => {
                UsedKey { is_same_content: content_hash == delta.content_hash(), tail }
            }
            StoredKey::Packed(packed, salt) => UsedKey {
                is_same_content: packed.content
                    == salt.content_check(key.as_bytes(), &delta.content_hash()),
                tail: packed.end.tail(life),
            },
        }))
    }

    /// Whether anything has committed under `key` on the incarnation `life`, and the key has not
    /// expired for the entry that has just left the inbound FIFO.
    pub fn is_key_used(
        &self,
        stream: &StreamRef,
        life: Incarnation,
        key: &IdempotencyKey,
    ) -> Result<bool> {
        Ok(self.unexpired_key(KeyScope { stream, life }, key)?.is_some())
    }

    fn unexpired_key(
        &self,
        scope: KeyScope<'_>,
        key: &IdempotencyKey,
    ) -> Result<Option<StoredKey>> {
        let set = self.key_set(scope)?;
        let (end, stored) = match (self.get(loose_keys(scope).bytes(key.as_bytes()))?, &set) {
            (Some(loose), _) => (StreamEnd::of(loose.tail), StoredKey::Loose(loose)),
            (None, Some(set)) => {
                let fingerprint = set.salt.fingerprint(key.as_bytes());
                let Some(packed) = scope.pages().get(self, &fingerprint)? else { return Ok(None) };
                (packed.end, StoredKey::Packed(packed, set.salt))
            }
            (None, None) => return Ok(None),
        };
        let expiry = set.and_then(|set| set.expiry);
        let expiry = expiry.filter(|expiry| self.host_fifo().start > expiry.from_entry);
        Ok(expiry.is_none_or(|expiry| end > expiry.through).then_some(stored))
    }
}

impl HostTables<'_> {
    /// Stores the idempotency key, if it has one, of a delta that has brought its stream to `tail`.
    pub fn set_used_key(&mut self, stream: &StreamRef, delta: &Delta, tail: Tail) {
        if let Some(key) = delta.idempotency_key() {
            let scope = KeyScope { stream, life: tail.incarnation };
            let loose = LooseKey { content_hash: delta.content_hash(), tail };
            self.put(loose_keys(scope).bytes(key.as_bytes()), &loose);
        }
    }

    /// Frees a key, because a repair has taken its delta out of the history.
    pub(crate) fn clear_used_key(
        &mut self,
        stream: &StreamRef,
        life: Incarnation,
        key: IdempotencyKey,
    ) -> Result<()> {
        let scope = KeyScope { stream, life };
        self.delete(loose_keys(scope).bytes(key.as_bytes()));
        if let Some(set) = self.key_set(scope)? {
            let fingerprint = set.salt.fingerprint(key.as_bytes());
            scope.pages().retain(self.store, &fingerprint, |other, _| *other != fingerprint)?;
        }
        Ok(())
    }
}
