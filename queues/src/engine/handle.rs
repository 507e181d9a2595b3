//! Handles that each allow writing to one group of the store's tables. There is a group for each
//! part of the protocol, and `tables` has a folder for each group.
//!
//! Any code that has a [`Store`] may read every table. To write a table it needs that group's
//! handle, so a function's signature shows what it can change. All handles write to the store's one
//! open transaction. A handle also gives the handles of the other groups that its part of the
//! protocol must change in the same transaction, and no others. These limits bind other crates:
//! code in this one can reach the whole store.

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

    /// Stores a payload.
    pub fn put_payload(&mut self, owner: PayloadOwner, bytes: &Bytes) -> Result<Extent> {
        self.store.put_payload(owner, bytes)
    }

    /// Frees a payload to which no row refers any more.
    pub fn release_payload(&mut self, extent: &Extent) -> Result<()> {
        self.store.release_payload(extent)
    }

    /// Keeps `parts` of a payload, each to be released by itself, and frees the rest.
    /// `drops_records` says whether the rest has any, or is only framing.
    pub fn divide_payload(&mut self, whole: &Extent, parts: &[Extent], drops_records: bool) {
        self.store.divide_payload(whole, parts, drops_records);
    }

    /// Has all released payloads wiped from the files. See [`Store::request_erasure`].
    pub fn request_erasure(&mut self) {
        self.store.request_erasure();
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
    /// For writes that were submitted here: the queue to each server that orders them, the
    /// idempotency keys that have no outcome yet, and the producers' sequence numbers.
    Origin, OriginTables, origin
}
group! {
    /// For the streams that this server orders: the inbound queue, the state for deduplication,
    /// quotas and expiry, and each follower's progress.
    Host, HostTables, host
}
group! {
    /// For the streams that this server copies: the uncommitted writes from each server that orders
    /// them, and how far the copy has come.
    Follower, FollowerTables, follower
}
group! {
    /// Committed runs, each stream's state and gaps, and the state that an `Apply` keeps.
    History, HistoryTables, history
}
group! {
    /// The outcomes of writes, both where they were submitted and where they were ordered.
    Receipts, ReceiptTables, receipts
}
group! {
    /// Accepted writes that did not commit, kept for an operator.
    DeadLetters, DeadLetterTables, dead
}
group! {
    /// The progress of getting lost data back from other servers, and what has come back.
    Recovery, RecoveryTables, recovery
}
group! {
    /// The state of replication through relays and files, and what is stored for other servers.
    Mesh, MeshTables, mesh
}
group! {
    /// Other servers' keys, invites, the servers that joined by them, and links kept closed.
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
// A host (the server that orders a stream) is also the origin of the writes that are submitted at
// it.
also_writes!(
    HostTables: history -> HistoryTables,
    receipts -> ReceiptTables,
    dead -> DeadLetterTables,
    origin -> OriginTables,
    recovery -> RecoveryTables
);
