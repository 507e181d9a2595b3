//! The store: a server's *rows* (its key-value data) together with the one open transaction. Writes
//! gather there while the `Writer` is syncing the transaction before, so that many share a sync.
//!
//! One thread at a time uses it, and reads see all earlier writes at once. [`Store::take_commit`]
//! ends the transaction, and [`Store::confirm`] reports that it is on disk; commits are numbered,
//! and are confirmed in order. An ordinary write makes a commit due, while a *lazy* write only
//! waits for the next one, and a crash may lose it. The store itself never writes to the disk.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use tidepost_wire::{Position, ServerName, StreamRef, encode, limits};

use super::clock::SteadyTime;
use super::commit::{Commit, CommitNumber, Durable};
use super::meta::{LastShutdown, Meta, PendingPeer, meta_key};
use super::payload::PayloadOwner;
use super::rows::Rows;
use crate::base::address::Address;
use crate::base::disk::Disk;
use crate::base::error::{Result, StoreError};
use crate::base::table::Key;
use crate::base::tally::Tally;

/// The part of the commit index (the table of all committed writes, by position) that the server
/// has written since it started.
pub(crate) struct Branch {
    /// A random number that tells these positions from the same ones written before a loss.
    pub(crate) id: u64,
    /// The position of the newest run when the store was opened. The branch begins after it.
    pub(crate) opened_at: Position,
}

/// A server's rows, with the changes that it has made and the disk may not have yet.
pub struct Store {
    pub(crate) rows: Rows,
    /// The counters, which are written out with every commit.
    pub(crate) meta: Meta,
    /// The address of each owner's next payload. Every start begins new arenas.
    pub(crate) next_addresses: BTreeMap<PayloadOwner, Address>,
    /// No expiry alarm is set for before this time. `None` means that there is no alarm.
    pub(crate) first_alarm: Option<SteadyTime>,
    /// What this start has added to the commit index.
    pub(crate) branch: Branch,
    /// Whether there may be history to erase.
    pub(crate) may_have_garbage: bool,
    /// The stream at which the search for history to erase resumes. `None` is the first.
    pub(crate) erasing_from: Option<StreamRef>,
    /// How often an origin has come to be owed an erasure since the store was opened.
    pub(crate) erasures_noted: u64,
    /// The history and the kept deltas that peers have given back since the opening.
    pub(crate) returned: Tally,
    /// The size of the kept batches that erased copies have replaced since the store was opened.
    pub(crate) rewritten_kept_bytes: u64,
    /// How many deleted streams have been erased since the store was opened.
    pub(crate) deletes_erased: u64,
    /// A copy of the row that lists the peers which a recovery has not finished comparing with.
    pub(crate) pending_peers: BTreeMap<ServerName, PendingPeer>,
    /// Whether the server may commit new writes to its own streams. False from the start of a
    /// recovery of lost data until the end of that recovery is on disk.
    pub(crate) is_ordering: bool,
    /// The work that `Apply` rules have done on received history in the open transaction.
    pub(crate) apply_cost: u64,
    /// Whether the open transaction holds something that an ack or a reply may depend on.
    is_commit_due: bool,
    /// Whether writes stay in memory for good, so that nothing may wait for them.
    never_commits: bool,
    /// The last commit that is known to be on disk. Never above `meta.commit`.
    durable: CommitNumber,
}

impl Deref for Store {
    type Target = Rows;

    fn deref(&self) -> &Rows {
        &self.rows
    }
}

impl Store {
    /// Opens the store of the server with this name.
    pub fn open(disk: Arc<dyn Disk>, name: &ServerName) -> Result<Self> {
        let rows = Rows::new(disk);
        let mut meta = rows.get(meta_key())?.unwrap_or_default();
        let found = meta.server.get_or_insert_with(|| name.clone());
        if found != name {
            return Err(StoreError::OtherServer { found: found.clone(), wanted: name.clone() });
        }
        Ok(Self {
            pending_peers: rows.stored_pending_peers()?,
            is_ordering: meta.recovery.cause.is_none(),
            apply_cost: 0,
            rows,
            durable: meta.commit,
            branch: Branch { id: 0, opened_at: meta.position },
            may_have_garbage: true,
            erasing_from: None,
            erasures_noted: 0,
            returned: Tally::default(),
            rewritten_kept_bytes: 0,
            deletes_erased: 0,
            meta,
            next_addresses: BTreeMap::new(),
            first_alarm: Some(SteadyTime(0)),
            is_commit_due: false,
            never_commits: false,
        })
    }

    /// Writes a row, and makes a commit due.
    pub(crate) fn put<V: Serialize>(&mut self, key: Key<V>, value: &V) {
        self.put_bytes(key.into_bytes(), encode(value));
    }

    /// Writes a row that is already encoded, and makes a commit due.
    pub(crate) fn put_bytes(&mut self, key: Vec<u8>, value: Bytes) {
        self.rows.open.bytes += (key.len() + value.len()) as u64;
        self.rows.open.transaction.rows.insert(key, Some(value));
        self.is_commit_due = true;
    }

    /// Writes a row without making a commit due. A crash may lose the write, so it must be
    /// something that can be learned again.
    pub(crate) fn put_lazily<V: Serialize>(&mut self, key: Key<V>, value: &V) {
        self.rows.open.transaction.rows.insert(key.into_bytes(), Some(encode(value)));
    }

    /// Deletes a row, and makes a commit due.
    pub(crate) fn delete<V>(&mut self, key: Key<V>) {
        let key = key.into_bytes();
        self.rows.open.bytes += key.len() as u64;
        self.rows.open.transaction.rows.insert(key, None);
        self.is_commit_due = true;
    }

    /// Makes a commit due even if only lazy writes are waiting. Whatever is held at a gate from now
    /// on waits for that commit.
    pub fn request_commit(&mut self) {
        self.is_commit_due = true;
    }

    /// Whether [`Store::take_commit`] has something to give.
    pub fn commit_is_due(&self) -> bool {
        self.is_commit_due
    }

    /// Whether the open transaction has any rows, lazy ones included.
    pub fn has_uncommitted_rows(&self) -> bool {
        !self.rows.open.transaction.rows.is_empty()
    }

    /// Tells the disk below how many free bytes new data is refused.
    pub fn set_least_free(&self, bytes: u64) {
        self.rows.disk.set_least_free(bytes);
    }

    /// About how many bytes are still to reach the disk.
    pub fn unwritten_bytes(&self) -> u64 {
        self.rows.pending().map(Commit::bytes).sum()
    }

    /// Ends the open transaction and returns it for the writer, if a commit is due. Reads go on
    /// seeing its changes.
    pub fn take_commit(&mut self) -> Option<Arc<Commit>> {
        if !mem::take(&mut self.is_commit_due) {
            return None;
        }
        self.apply_cost = 0;
        self.meta.commit.0 += 1;
        let mut commit = mem::take(&mut self.rows.open);
        commit.number = self.meta.commit;
        commit.transaction.rows.insert(meta_key().into_bytes(), Some(encode(&self.meta)));
        let commit = Arc::new(commit);
        self.rows.in_flight.push_back(commit.clone());
        Some(commit)
    }

    /// Records that a commit, and so every one before it, is on disk.
    pub fn confirm(&mut self, commit: Durable<CommitNumber>) {
        let number = commit.into_inner();
        assert!(number > self.durable, "commits are confirmed in order");
        assert!(number <= self.meta.commit, "only a commit that was taken is confirmed");
        self.durable = number;
        self.rows.in_flight.retain(|commit| commit.number > number);
    }

    /// Whether a commit has been taken and is not yet known to be on disk.
    pub fn is_writing(&self) -> bool {
        self.durable < self.meta.commit
    }

    /// Whether every write but the lazy ones is on disk.
    pub fn is_synced(&self) -> bool {
        self.barrier() == self.durable
    }

    /// The commit that must be durable for every write so far, but the lazy ones, to be on disk.
    pub fn barrier(&self) -> CommitNumber {
        CommitNumber(self.meta.commit.0 + u64::from(self.is_commit_due && !self.never_commits))
    }

    /// Declares that no commit will be written, so that nothing waits for one. This is for a store
    /// that is opened only to report.
    pub fn never_commit(&mut self) {
        self.never_commits = true;
    }

    /// The last commit that is known to be on disk.
    pub fn durable(&self) -> CommitNumber {
        self.durable
    }

    /// How the last server on this store ended, until [`Store::set_last_shutdown`] changes it.
    pub fn last_shutdown(&self) -> LastShutdown {
        self.meta.last_shutdown
    }

    pub fn set_last_shutdown(&mut self, last_shutdown: LastShutdown) {
        self.meta.last_shutdown = last_shutdown;
        self.request_commit();
    }

    /// Whether the operator has stopped the applying of deltas.
    pub fn paused(&self) -> bool {
        self.meta.paused
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.meta.paused = paused;
        self.request_commit();
    }

    /// The highest Lamport stamp (logical timestamp) that the server has seen or given out.
    pub fn lamport(&self) -> u64 {
        self.meta.lamport
    }

    /// Raises the Lamport clock to another server's stamp. The stamp is capped, so that a peer
    /// cannot push this server's own stamps past the protocol's limit.
    pub fn observe_lamport(&mut self, stamp: u64) {
        self.meta.lamport = self.meta.lamport.max(stamp.min(limits::LAMPORT / 2));
    }

    /// Allocates `count` consecutive Lamport stamps, and returns the first.
    pub(crate) fn take_stamps(&mut self, count: u64) -> u64 {
        self.meta.lamport += count;
        self.meta.lamport - count + 1
    }
}
