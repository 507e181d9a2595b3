//! The idempotency keys under which writes have committed on the streams hosted here.
//!
//! A stream's *host*, the server that orders its writes, looks a write's key up before it applies
//! the write, and stores the key in the transaction that commits it, so a repeat commits nothing.
//! Keys stay in rows even when their history is deleted for its age or archived. They belong to one
//! incarnation (lifetime) of a stream, and are erased with it.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Hash, IdempotencyKey, Incarnation, StreamRef, Tail};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;

/// What committed under one idempotency key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UsedKey {
    /// The delta's `content_hash`. A repeat with other content is rejected.
    pub content_hash: Hash,
    /// The stream's end just after the delta, which is reported to a repeat.
    pub tail: Tail,
}

fn used_key(stream: &StreamRef, incarnation: Incarnation, key: IdempotencyKey) -> Key<UsedKey> {
    Key::new(Table::UsedKeys).stream(stream).number(incarnation.0).bytes(key.as_bytes())
}

impl Rows {
    /// What committed under `key` on the incarnation `life`, if anything did.
    pub fn used_key(
        &self,
        stream: &StreamRef,
        life: Incarnation,
        key: IdempotencyKey,
    ) -> Result<Option<UsedKey>> {
        self.get(used_key(stream, life, key))
    }
}

impl HostTables<'_> {
    pub fn set_used_key(&mut self, stream: &StreamRef, key: IdempotencyKey, used: &UsedKey) {
        self.put(used_key(stream, used.tail.incarnation, key), used);
    }

    /// Frees a key, because a repair has taken its delta out of the history.
    pub(crate) fn clear_used_key(
        &mut self,
        stream: &StreamRef,
        life: Incarnation,
        key: IdempotencyKey,
    ) {
        self.delete(used_key(stream, life, key));
    }
}
