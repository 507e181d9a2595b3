//! The log as a cluster's member uses it, where it is called the *journal*: entries that are
//! numbered by a coordinator, synced on every member, and applied once all have them.
//!
//! A member's promise and its disk id are statements in the same log, so each is synced before
//! anything that follows it. An entry's payloads are in place as soon as it is synced, and applying
//! it writes nothing. Cleaning leaves alone the entries that another member may still be sent.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::BytesMut;
use tidepost_wire::{DiskId, Entries, EpochIndex, LogId, Tenure};

use super::appender::{entry, statement};
use super::handle::Storage;
use super::maintenance::Effort;
use super::shared::lock;
use super::view::Recent;
use crate::base::disk::Disk;
use crate::base::error::{Result, StoreError};
use crate::base::files::FileName;
use crate::base::snapshot::SnapshotChunk;
use crate::log::cursor::{LogState, Membership};
use crate::log::entry::{Changes, split};
use crate::log::reader::LogReader;

/// What a journal has synced.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JournalState {
    pub disk: DiskId,
    /// The member takes nothing from an older tenure.
    pub promised: Tenure,
    /// The log ids of the entries that can be read.
    pub outline: EpochIndex,
    /// The size of those entries.
    pub bytes: u64,
}

/// Which entries the other members need, each as the number after which they do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Needed {
    /// By any member. These give way to an erasure, and on a disk that is short of space.
    pub by_any: u64,
    /// By a member that is connected.
    pub by_connected: u64,
}

/// A member's journal. One thread may append to it while another applies. After an error the
/// storage must be opened again.
pub struct Journal(Arc<Storage>);

impl Journal {
    /// The journal of a storage. One that was not a member's becomes so under the id `disk`. Its
    /// store then stands at the entry `whole_at`, or with `None` waits for a snapshot.
    pub fn open(storage: Arc<Storage>, disk: DiskId, whole_at: Option<LogId>) -> Result<Self> {
        let state = lock(&storage.appender).end(&storage.shared)?.state;
        if state.membership.is_none() {
            let whole_at = whole_at.filter(|_| !state.is_rebuilding);
            let state = LogState {
                membership: Some(Membership { disk, promised: Tenure::default() }),
                is_rebuilding: whole_at.is_none(),
                head: whole_at.unwrap_or_default(),
                tenure: Tenure::default(),
            };
            storage.append(|_| Ok(vec![statement(state, true)]))?;
        }
        Ok(Self(storage))
    }

    /// Makes the storage a single server's, with all its entries applied, and counts it as whole.
    pub fn leave(storage: &Storage) -> Result<()> {
        storage.apply_through(u64::MAX)?;
        storage.append(|state| {
            let state = LogState { membership: None, is_rebuilding: false, ..state };
            Ok(vec![statement(state, false)])
        })
    }

    /// The last entry that a storage has applied, or `None` unless it is a whole copy of a cluster's.
    pub fn applied_in(storage: &Storage) -> Option<LogId> {
        let recent = storage.shared.view.recent();
        recent.entries.end().state.replicates().then(|| recent.entries.applied())
    }

    /// The last entry that has been applied, or `None` if the store is not whole.
    pub fn applied(&self) -> Option<LogId> {
        Self::applied_in(&self.0)
    }

    pub fn state(&self) -> JournalState {
        let Recent { entries, .. } = &*self.0.shared.view.recent();
        let state = entries.end().state;
        let Membership { disk, promised } = membership(state);
        if state.is_rebuilding {
            return JournalState { disk, promised, outline: EpochIndex::default(), bytes: 0 };
        }
        JournalState { disk, promised, outline: entries.outline(), bytes: entries.readable_bytes() }
    }

    /// Syncs the promise to take nothing from a tenure before this one.
    pub fn promise(&self, tenure: Tenure) -> Result<()> {
        self.0.append(|state| {
            let membership = Some(Membership { promised: tenure, ..membership(state) });
            Ok(vec![statement(LogState { membership, tenure, ..state }, false)])
        })
    }

    /// Takes a new disk id, and keeps the entries and the promise.
    pub fn renew(&self, disk: DiskId) -> Result<()> {
        self.0.append(|state| Ok(vec![statement(with_disk(state, disk), false)]))
    }

    /// Syncs the entries. Each batch must follow an entry that is here and is not before the last
    /// applied one, and voids whatever followed that.
    pub fn append(&self, batches: &[Entries]) -> Result<()> {
        let Some(first) = batches.first() else { return Ok(()) };
        let follows_known = {
            let Recent { entries, .. } = &*self.0.shared.view.recent();
            entries.end().state.replicates()
                && (first.after == entries.end().state.head
                    || (first.after.number >= entries.applied().number
                        && entries.outline().contains(first.after)))
        };
        if !follows_known || batches.windows(2).any(|pair| pair[0].last() != pair[1].after) {
            let cause = format_args!("it cannot go on from entry {}", first.after.number);
            return Err(StoreError::io("add to the journal", cause));
        }
        self.0.append(|mut state| {
            let mut records = Vec::new();
            for Entries { after, tenure, bodies } in batches {
                if records.is_empty() && bodies.is_empty()
                    || (state.head, state.tenure) != (*after, *tenure)
                {
                    state = LogState { head: *after, tenure: *tenure, ..state };
                    records.push(statement(state, false));
                }
                for body in bodies {
                    let (head, payloads) = split(body)?;
                    let changes = Changes::from_head(head, payloads.len() as u64)?;
                    records.push(entry(head, vec![payloads], changes));
                    state = state.after_entry();
                }
            }
            Ok(records)
        })
    }

    /// Applies the entries through this number. Returns the last, and the size of them all.
    pub fn apply(&self, through: u64) -> Result<(LogId, u64)> {
        let bytes = self.0.apply_through(through)?;
        Ok((self.0.shared.view.recent().entries.applied(), bytes))
    }

    /// The entries after the number `after`: at least one, and about `bytes` of them at most.
    ///
    /// If the first is damaged and has been applied here, it is given up together with all before
    /// it, and the result is `None`. A member that lacks it then needs a snapshot.
    pub fn read(&self, after: u64, bytes: u64) -> Result<Option<Entries>> {
        let shared = &self.0.shared;
        let missing = || StoreError::damaged(format_args!("entry {} of the log", after + 1));
        let (mut cursor, last) =
            shared.view.recent().entries.seek(after + 1).ok_or_else(missing)?;
        let file = cursor.file;
        let mut reader = LogReader::new(&*shared.files, shared.salt);
        let mut found: Option<Entries> = None;
        let mut total = 0;
        while cursor.state.head.number < last
            && total < bytes
            && let Some(record) = reader.next(&cursor)?
        {
            if cursor.state.head.number >= after {
                let Some(payloads) = reader.payloads(&record)? else { break };
                let mut body = BytesMut::with_capacity(record.head.len() + payloads.len());
                body.extend_from_slice(&record.head);
                body.extend_from_slice(&payloads);
                total += body.len() as u64;
                let LogState { head: after, tenure, .. } = cursor.state;
                let entries = found.get_or_insert(Entries { after, tenure, bodies: Vec::new() });
                entries.bodies.push(body.freeze());
            }
            cursor = record.placed.after;
        }
        if found.is_none() && !shared.view.recent_mut().entries.give_up_through(after + 1) {
            return Err(StoreError::damaged(shared.files.path(FileName::Log(file)).display()));
        }
        Ok(found)
    }

    /// Lets cleaning have the applied entries that no other member needs. Beyond `cap_bytes` it
    /// gets the oldest even if one does. So it does once they take more room than is left for new
    /// data, which gives cleaning time to free their files before a write is refused.
    pub fn trim(&self, needed: Needed, cap_bytes: u64) {
        let wanted_through = self.0.wanted_through.load(Ordering::Relaxed);
        let spare_bytes = self.0.spare_bytes.load(Ordering::Relaxed);
        let cap_bytes = cap_bytes.min(spare_bytes.max(self.0.shared.sizes.busy_garbage()));
        self.0.shared.view.recent_mut().entries.trim(|last, file, bytes| {
            last <= needed.by_any
                || (last <= needed.by_connected && file <= wanted_through)
                || bytes > cap_bytes
        });
    }

    /// Empties the store and the journal, to make way for a snapshot. The disk id changes first, so
    /// that no crash leaves a disk which lacks something under an id that is in sync.
    pub fn erase(&self, disk: DiskId) -> Result<()> {
        let Storage { shared, appender, .. } = &*self.0;
        shared.interrupt_snapshots();
        self.0.with_maintenance(|maintenance| {
            let mut appender = lock(appender);
            let state = with_disk(appender.end(shared)?.state, disk);
            let state = LogState { is_rebuilding: true, head: LogId::default(), ..state };
            appender.append_in_new_file(shared, statement(state, true))?;
            maintenance.saver.clear(shared).inspect_err(|error| appender.fail(error.clone()))
        })?;
        self.0.settle(Effort::Reclaim)
    }

    /// Stores and syncs the next chunk of a snapshot.
    pub fn install(&self, chunk: SnapshotChunk) -> Result<()> {
        self.0.commit(&chunk.into())
    }

    /// Declares the store whole, and standing at the entry `head`.
    pub fn finish_snapshot(&self, disk: DiskId, head: LogId) -> Result<()> {
        self.0.append(|state| {
            let state = LogState { is_rebuilding: false, head, ..with_disk(state, disk) };
            Ok(vec![statement(state, true)])
        })
    }
}

fn membership(state: LogState) -> Membership {
    state.membership.expect("a journal is a member's log")
}

fn with_disk(state: LogState, disk: DiskId) -> LogState {
    LogState { membership: Some(Membership { disk, ..membership(state) }), ..state }
}
