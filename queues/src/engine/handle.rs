//! Write access to one group of tables.
//!
//! Any code that has a [`Store`] may read every table. To write a table it needs that group's
//! handle, so a function's signature shows what it can change. All handles write to the store's
//! one open transaction. A handle also gives the handles of the other groups that its part of the
//! protocol must change in the same transaction, and no others.

use std::marker::PhantomData;
use std::ops::Deref;

use bytes::Bytes;
use serde::Serialize;

use super::payload::{Extent, PayloadOwner};
use super::store::Store;
use crate::base::error::Result;
use crate::base::table::Key;

/// Writes the tables of the group `G`, and reads all tables as the [`Store`] does.
pub struct Tables<'a, G> {
    pub(crate) store: &'a mut Store,
    group: PhantomData<G>,
}

impl<G> Deref for Tables<'_, G> {
    type Target = Store;

    fn deref(&self) -> &Store {
        self.store
    }
}

/// What every group may do: its rows own payloads, and any of them may need a sync.
impl<G> Tables<'_, G> {
    /// Makes a commit due, even if only lazy writes are waiting.
    pub fn request_commit(&mut self) {
        self.store.request_commit();
    }

    /// Raises the Lamport clock to a stamp that another server has given out.
    pub fn observe_lamport(&mut self, stamp: u64) {
        self.store.observe_lamport(stamp);
    }

    /// Stores one of several payloads that arrived together and take `total` bytes in all.
    pub fn put_payload_among(&mut self, owner: PayloadOwner, bytes: &Bytes, total: usize) -> Result<Extent> {
        self.store.put_payload_among(owner, bytes, total)
    }

    /// Stores a payload that arrived by itself.
    pub fn put_payload(&mut self, owner: PayloadOwner, bytes: &Bytes) -> Result<Extent> {
        self.store.put_payload(owner, bytes)
    }

    /// Frees a payload to which no row refers any more.
    pub fn release_payload(&mut self, extent: &Extent) -> Result<()> {
        self.store.release_payload(extent)
    }

    /// Keeps `parts` of a payload, each to be released by itself, and frees the rest.
    pub fn divide_payload(&mut self, whole: &Extent, parts: &[Extent]) -> Result<()> {
        self.store.divide_payload(whole, parts)
    }

    pub(crate) fn put<V: Serialize>(&mut self, key: Key<V>, value: &V) {
        self.store.put(key, value);
    }

    pub(crate) fn put_lazily<V: Serialize>(&mut self, key: Key<V>, value: &V) {
        self.store.put_lazily(key, value);
    }

    pub(crate) fn delete<V>(&mut self, key: Key<V>) {
        self.store.delete(key);
    }
}

/// Declares a group: its marker type, its handle, and the [`Store`] method that gives the handle.
macro_rules! group {
    ($(#[$doc:meta])* $marker:ident, $handle:ident, $method:ident) => {
        pub enum $marker {}

        $(#[$doc])*
        pub type $handle<'a> = Tables<'a, $marker>;

        impl Store {
            $(#[$doc])*
            pub fn $method(&mut self) -> $handle<'_> {
                Tables { store: self, group: PhantomData }
            }
        }
    };
}

group! {
    /// The sent logs, and what an origin knows of its unsettled keys and its producers.
    Origin, OriginTables, origin
}
group! {
    /// The host's FIFO, lane marks, used keys, producers, quotas, deadlines and follower cursors.
    Host, HostTables, host
}
group! {
    /// A follower's FIFO for each host, and what it knows of that host.
    Follower, FollowerTables, follower
}
group! {
    /// Committed runs, each stream's state and gaps, and the state that an `Apply` keeps.
    History, HistoryTables, history
}
group! {
    /// The receipts of batches, at their origin and at their host.
    Receipts, ReceiptTables, receipts
}
group! {
    /// The dead letters for each host.
    DeadLetters, DeadLetterTables, dead
}
group! {
    /// The progress of a recovery, and what has come back in it.
    Recovery, RecoveryTables, recovery
}
group! {
    /// Announcements, the state of each mesh peer, and the relay store.
    Mesh, MeshTables, mesh
}
group! {
    /// Keys, invites, guests and held links.
    Trust, TrustTables, trust
}

/// Lets the first handle give out the others.
macro_rules! also_writes {
    ($handle:ident: $($method:ident -> $other:ident),+) => {
        impl $handle<'_> {
            $(pub fn $method(&mut self) -> $other<'_> {
                self.store.$method()
            })+
        }
    };
}

also_writes!(OriginTables: receipts -> ReceiptTables, dead -> DeadLetterTables);
also_writes!(HistoryTables: dead -> DeadLetterTables);
also_writes!(FollowerTables: history -> HistoryTables);
also_writes!(RecoveryTables: history -> HistoryTables, host -> HostTables);
// A host is the origin of the deltas that are submitted at it.
also_writes!(
    HostTables: history -> HistoryTables,
    receipts -> ReceiptTables,
    dead -> DeadLetterTables,
    origin -> OriginTables,
    recovery -> RecoveryTables
);
