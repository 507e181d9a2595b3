//! The open transaction, in which changes gather until the writer is free.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use tidepost_wire::{Position, ServerName, StreamRef, encode, limits};

use super::clock::SteadyTime;
use super::commit::{Commit, CommitNumber, Durable};
use super::meta::{LastRun, Meta, PendingPeer, meta_key};
use super::payload::{Owner, cut_unused_segments};
use super::rows::Rows;
use crate::base::disk::{Disk, SegmentId};
use crate::base::error::{Result, StoreError};
use crate::base::table::Key;

/// A server's rows, with the changes that it has made and the disk may not have yet.
pub struct Store {
    pub(crate) rows: Rows,
    pub(crate) meta: Meta,
    /// The segment that each owner is filling. Every run starts its own.
    pub(crate) filling: BTreeMap<Owner, SegmentId>,
    pub(crate) first_alarm: Option<SteadyTime>,
    /// This start's branch of the commit index, and the position after which it begins.
    pub(crate) branch: (u64, Position),
    /// Whether there may be something to erase or to compact, and the key from which to look for the former.
    pub(crate) has_chores: bool,
    pub(crate) erasing_from: Option<StreamRef>,
    /// A copy of the row that lists the peers which a recovery has not finished comparing with.
    pub(crate) pending_peers: BTreeMap<ServerName, PendingPeer>,
    /// False from the start of a recovery until its end is on disk.
    pub(crate) is_ordering: bool,
    /// What running an `Apply` on received history has cost. Each transaction starts from zero.
    pub(crate) apply_cost: u64,
    /// The segments that a crash left with bytes to which no row refers, and how many.
    cut_tails: Vec<(SegmentId, u64)>,
    /// Whether the open transaction holds something that an ack or a reply may depend on.
    urgent: bool,
    /// Whether what is written stays in memory, so that nothing can wait for it.
    never_commits: bool,
    durable: CommitNumber,
}

impl Deref for Store {
    type Target = Rows;

    fn deref(&self) -> &Rows {
        &self.rows
    }
}

impl Store {
    /// Opens the store of the server with this name, and clears away what a crash left half done.
    pub fn open(disk: Arc<dyn Disk>, name: &ServerName) -> Result<Self> {
        let rows = Rows::new(disk);
        let mut meta = rows.get(meta_key())?.unwrap_or_default();
        let found = meta.server.get_or_insert_with(|| name.clone());
        if found != name {
            return Err(StoreError::OtherServer { found: found.clone(), wanted: name.clone() });
        }
        let cut_tails = cut_unused_segments(&*rows.disk)?;
        Ok(Self {
            pending_peers: rows.stored_pending_peers()?,
            is_ordering: meta.recovery.cause.is_none(),
            apply_cost: 0,
            rows,
            durable: meta.commit,
            branch: (0, meta.position),
            has_chores: true,
            erasing_from: None,
            cut_tails,
            meta,
            filling: BTreeMap::new(),
            first_alarm: Some(SteadyTime(0)),
            urgent: false,
            never_commits: false,
        })
    }

    /// What the opening cut from segments, in bytes. Nobody had been told of it.
    pub fn cut_tails(&self) -> &[(SegmentId, u64)] {
        &self.cut_tails
    }

    pub(crate) fn put<V: Serialize>(&mut self, key: Key<V>, value: &V) {
        self.put_bytes(key.into_bytes(), encode(value));
    }

    pub(crate) fn put_bytes(&mut self, key: Vec<u8>, value: Bytes) {
        self.rows.open.bytes += (key.len() + value.len()) as u64;
        self.rows.open.rows.insert(key, Some(value));
        self.urgent = true;
    }

    /// Writes a row that is not worth a sync of its own, because a peer can tell it again.
    pub(crate) fn put_lazily<V: Serialize>(&mut self, key: Key<V>, value: &V) {
        self.rows.open.rows.insert(key.into_bytes(), Some(encode(value)));
    }

    pub(crate) fn delete<V>(&mut self, key: Key<V>) {
        let key = key.into_bytes();
        self.rows.open.bytes += key.len() as u64;
        self.rows.open.rows.insert(key, None);
        self.urgent = true;
    }

    /// Makes the next commit due, and makes what is held from now on wait for it.
    pub fn hurry(&mut self) {
        self.urgent = true;
    }

    /// Whether [`Store::take_commit`] has something to give.
    pub fn commit_is_due(&self) -> bool {
        self.urgent
    }

    /// Whether there are lazy writes, which leave with the next commit.
    pub fn has_unsaved(&self) -> bool {
        !self.rows.open.rows.is_empty()
    }

    /// About how many bytes are still to reach the disk.
    pub fn unwritten_bytes(&self) -> u64 {
        self.rows.pending().map(Commit::bytes).sum()
    }

    /// Ends the open transaction. Reads go on seeing it.
    pub fn take_commit(&mut self) -> Option<Arc<Commit>> {
        if !mem::take(&mut self.urgent) {
            return None;
        }
        self.apply_cost = 0;
        self.meta.commit.0 += 1;
        let mut commit = mem::take(&mut self.rows.open);
        commit.number = self.meta.commit;
        commit.rows.insert(meta_key().into_bytes(), Some(encode(&self.meta)));
        let commit = Arc::new(commit);
        self.rows.in_flight.push_back(commit.clone());
        Some(commit)
    }

    /// Takes note that a commit, and so every one before it, is on disk.
    pub fn confirm(&mut self, commit: Durable<CommitNumber>) {
        self.durable = commit.into_inner();
        self.rows.in_flight.retain(|commit| commit.number > self.durable);
    }

    /// Whether all that anything may depend on is on disk.
    pub fn is_synced(&self) -> bool {
        self.barrier() == self.durable
    }

    /// The commit after which all that has been written so far is on disk.
    pub(crate) fn barrier(&self) -> CommitNumber {
        CommitNumber(self.meta.commit.0 + u64::from(self.urgent && !self.never_commits))
    }

    /// For one that is opened only to report.
    pub fn never_commit(&mut self) {
        self.never_commits = true;
    }

    pub(crate) fn durable(&self) -> CommitNumber {
        self.durable
    }

    pub fn last_run(&self) -> LastRun {
        self.meta.last_run
    }

    pub fn set_last_run(&mut self, last_run: LastRun) {
        self.meta.last_run = last_run;
        self.hurry();
    }

    /// Whether the operator has stopped applying.
    pub fn paused(&self) -> bool {
        self.meta.paused
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.meta.paused = paused;
        self.hurry();
    }

    /// The highest Lamport stamp seen.
    pub fn lamport(&self) -> u64 {
        self.meta.lamport
    }

    /// Takes in another server's stamp, but never so high a one that ours would become absurd.
    pub fn observe_lamport(&mut self, stamp: u64) {
        self.meta.lamport = self.meta.lamport.max(stamp.min(limits::LAMPORT / 2));
    }

    /// The first of `count` new stamps.
    pub(crate) fn take_stamps(&mut self, count: u64) -> u64 {
        self.meta.lamport += count;
        self.meta.lamport - count + 1
    }
}
