//! x

use serde::{Deserialize, Serialize};
use tidepost_wire::{Hash, IdempotencyKey, Incarnation, StreamRef, Tail};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;

/// At the host: an idempotency key under which a delta committed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UsedKey {
    pub content: Hash,
    pub tail: Tail,
}

fn used_key(stream: &StreamRef, incarnation: Incarnation, key: IdempotencyKey) -> Key<UsedKey> {
    Key::new(Table::UsedKeys).stream(stream).number(incarnation.0).bytes(key.as_bytes())
}

impl Rows {
    pub fn used_key(&self, stream: &StreamRef, life: Incarnation, key: IdempotencyKey) -> Result<Option<UsedKey>> {
        self.get(used_key(stream, life, key))
    }
}

impl HostTables<'_> {
    pub fn set_used_key(&mut self, stream: &StreamRef, key: IdempotencyKey, used: &UsedKey) {
        self.put(used_key(stream, used.tail.incarnation, key), used);
    }

    pub(crate) fn clear_used_key(&mut self, stream: &StreamRef, life: Incarnation, key: IdempotencyKey) {
        self.delete(used_key(stream, life, key));
    }
}
