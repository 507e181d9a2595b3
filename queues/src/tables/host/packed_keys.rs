//! The small form in which a host keeps old idempotency keys: about 18 bytes each, in shared pages.
//!
//! A packed key is an 11-byte *fingerprint* of the key, a 4-byte check of the content that
//! committed under it, and the stream's end after that. Both hashes are keyed with a secret salt,
//! so nobody can search for a collision except by committing writes.
//!
//! | Collision | Chance | Effect |
//! |---|---|---|
//! | A new key has the fingerprint of one of `n` packed keys | `n` in 2⁸⁸ | The write is rejected as reusing a key, or is a duplicate if its content is the same |
//! | The same, if a peer chose all the keys to begin alike | `n` in 2⁷² | The same |
//! | A key is reused, and the other content has the same check | 1 in 2³² | The write is a duplicate instead of being rejected |
//!
//! Each incarnation (lifetime) of a stream that has packed keys also has one [`KeySet`] row.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Hash, Incarnation, StreamRef, Tail};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::clock::SteadyTime;
use crate::engine::pages::{Page, Pages};
use crate::engine::rows::Rows;

/// The bytes of a fingerprint.
pub(super) const FINGERPRINT_BYTES: usize = 11;
/// A fingerprint begins with this many bytes of the key itself. Loose keys and pages then sort
/// alike, so packing them in order rewrites each page about once.
const ORDERED_BYTES: usize = 2;

pub(super) type Fingerprint = [u8; FINGERPRINT_BYTES];

/// One incarnation of a stream, within which a key commits once.
#[derive(Clone, Copy)]
pub(super) struct KeyScope<'a> {
    pub(super) stream: &'a StreamRef,
    pub(super) life: Incarnation,
}

impl KeyScope<'_> {
    pub(super) fn prefix<V>(self, table: Table) -> Key<V> {
        Key::new(table).stream(self.stream).number(self.life.0)
    }

    pub(super) fn set_key(self) -> Key<KeySet> {
        self.prefix(Table::KeySets)
    }

    pub(super) fn pages(self) -> Pages<KeyPage, FINGERPRINT_BYTES> {
        Pages::under(self.prefix(Table::PackedKeys))
    }
}

/// The secret under which keys are hashed. It leaves the server only in backups, and for the other
/// members of its cluster.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct KeySalt(pub [u8; 16]);

impl KeySalt {
    pub(super) fn fingerprint(&self, key: &[u8; 16]) -> Fingerprint {
        let mut fingerprint: Fingerprint = Hash::of(&[self.0, *key].concat()).prefix();
        fingerprint[..ORDERED_BYTES].copy_from_slice(&key[..ORDERED_BYTES]);
        fingerprint
    }

    pub(super) fn content_check(&self, key: &[u8; 16], content_hash: &Hash) -> [u8; 4] {
        Hash::of(&[&self.0[..], key, content_hash.as_bytes()].concat()).prefix()
    }
}

/// The end of an incarnation as one number: twice its version, plus 1 if it is closed. Every delta
/// after the create raises it, so it orders the keys by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct StreamEnd(u128);

impl StreamEnd {
    pub(super) fn of(tail: Tail) -> Self {
        Self(u128::from(tail.version) << 1 | u128::from(tail.closed))
    }

    pub(super) fn tail(self, incarnation: Incarnation) -> Tail {
        Tail { incarnation, version: (self.0 >> 1) as u64, closed: self.0 & 1 == 1 }
    }
}

/// What is stored under a fingerprint.
#[derive(Serialize, Deserialize)]
pub(super) struct PackedKey {
    /// The check of the content that committed.
    pub(super) content: [u8; 4],
    /// The stream's end just after the commit.
    pub(super) end: StreamEnd,
}

/// A page of packed keys.
#[derive(Serialize, Deserialize)]
pub(super) struct KeyPage(Vec<(Fingerprint, PackedKey)>);

impl Page<FINGERPRINT_BYTES> for KeyPage {
    type Value = PackedKey;

    fn pack(entries: Vec<(Fingerprint, PackedKey)>) -> Self {
        Self(entries)
    }

    fn unpack(self) -> Option<Vec<(Fingerprint, PackedKey)>> {
        Some(self.0)
    }
}

/// The state of packing and ageing one incarnation's keys.
#[derive(Serialize, Deserialize)]
pub(super) struct KeySet {
    pub(super) salt: KeySalt,
    /// Roughly the number of packed keys.
    pub(super) packed: u64,
    /// The stream's index, its count of deltas, when the last complete sweep began.
    pub(super) swept_index: u64,
    /// Where the stream ended at some past times, oldest first. A key stores no time, so these tell
    /// its age. They are added only while the stream has a `key_age`.
    pub(super) samples: Vec<AgeSample>,
    /// The end through which keys have ever expired, if any have.
    pub(super) aged_through: Option<StreamEnd>,
    /// The keys that have expired and are still being removed.
    pub(super) expiry: Option<Expiry>,
}

/// The keys through `end` had committed by `time`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct AgeSample {
    pub(super) end: StreamEnd,
    pub(super) time: SteadyTime,
}

/// The decision that the keys through `through` are free again.
///
/// A replay of the inbound FIFO after a crash must give the same outcomes. So the decision applies
/// only to the entries that arrive after it, which reach the disk no earlier than it does.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Expiry {
    pub(super) through: StreamEnd,
    /// The number of the first FIFO entry to which the decision applies.
    pub(super) from_entry: u64,
}

impl Rows {
    pub(super) fn key_set(&self, scope: KeyScope<'_>) -> Result<Option<KeySet>> {
        self.get(scope.set_key())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn keys_that_differ_in_one_bit_have_different_fingerprints() {
        let salt = KeySalt([1; 16]);
        let keys = (0..128).map(|bit| (1u128 << bit).to_be_bytes());
        assert_eq!(keys.map(|key| salt.fingerprint(&key)).collect::<BTreeSet<_>>().len(), 128);
    }

    #[test]
    fn both_hashes_depend_on_the_salt() {
        let [ours, other] = [KeySalt([1; 16]), KeySalt([2; 16])];
        let key = [7; 16];
        let content = Hash::of(b"content");
        assert_ne!(ours.fingerprint(&key), other.fingerprint(&key));
        assert_ne!(ours.content_check(&key, &content), other.content_check(&key, &content));
    }

    #[test]
    fn an_end_keeps_its_tail_and_a_close_comes_after_the_last_record() {
        let tail = |version, closed| Tail { incarnation: Incarnation(3), version, closed };
        let tails = [tail(0, false), tail(5, false), tail(5, true), tail(u64::MAX, true)];
        assert!(tails.map(StreamEnd::of).is_sorted_by(|a, b| a < b));
        assert_eq!(tails.map(|tail| StreamEnd::of(tail).tail(Incarnation(3))), tails);
    }
}
