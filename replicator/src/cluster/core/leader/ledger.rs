//! The entries that the coordinator numbers. The newest stay in memory, so that they can be sent while its own
//! journal is still syncing them.

use std::collections::VecDeque;

use bytes::Bytes;
use tidepost_wire::{Entries, EpochIndex, LogId, Tenure};

use crate::cluster::core::context::Context;
use crate::cluster::core::work::JournalJob;

/// Of the entries that are synced here, this much stays in memory.
const KEPT_BYTES: u64 = 4 << 20;
const KEPT_ENTRIES: usize = 64;

pub(super) struct Ledger {
    tenure: Tenure,
    /// The number of the tenure's first entry. Until that is cleared, nothing is known to be.
    pub(super) first: u64,
    /// The entry before those in memory.
    before: LogId,
    bodies: VecDeque<Bytes>,
    bytes: u64,
    /// The last that has been handed to the journal.
    handed: u64,
}

impl Ledger {
    pub(super) fn new(tenure: Tenure, after: LogId, first: Bytes) -> Self {
        let (bodies, handed) = (VecDeque::new(), after.number);
        let mut ledger = Self { tenure, first: after.number + 1, before: after, bodies, bytes: 0, handed };
        ledger.push(first);
        ledger
    }

    pub(super) fn head(&self) -> u64 {
        self.before.number + self.bodies.len() as u64
    }

    pub(super) fn stamp(&self, number: u64) -> LogId {
        if number == self.before.number { self.before } else { LogId { tenure: self.tenure, number } }
    }

    /// Of the journal with all that has been numbered.
    pub(super) fn outline(&self, cx: &Context) -> EpochIndex {
        let mut outline = cx.journal.outline.clone();
        outline.extend(self.stamp(self.head()));
        outline
    }

    pub(super) fn push(&mut self, body: Bytes) {
        self.bytes += body.len() as u64;
        self.bodies.push_back(body);
    }

    /// All entries after this one, if there are any and they are in memory.
    pub(super) fn after(&self, number: u64) -> Option<Entries> {
        let skipped = number.checked_sub(self.before.number).filter(|_| number < self.head())?;
        let bodies = self.bodies.iter().skip(skipped as usize).cloned().collect();
        Some(Entries { after: self.stamp(number), tenure: self.tenure, bodies })
    }

    pub(super) fn work(&mut self, cx: &mut Context) {
        if let Some(entries) = self.after(self.handed).filter(|_| cx.journal_job.is_none()) {
            self.handed = self.head();
            cx.start_journal(JournalJob::Append(vec![entries]));
        }
        while self.before.number < cx.journal.outline.head().number
            && (self.bytes > KEPT_BYTES || self.bodies.len() > KEPT_ENTRIES)
            && let Some(body) = self.bodies.pop_front()
        {
            (self.before, self.bytes) = (self.stamp(self.before.number + 1), self.bytes - body.len() as u64);
        }
    }
}
