//! Erases records from the *kept* batches: those in a sent log (the queue of writes for one host)
//! that have their outcomes, and stay only in case the host loses them.
//!
//! A batch mixes streams under one signature. It is therefore stored again with the hashes of the
//! erased records in their place. The signature and the host's outcomes still verify, so the rest
//! of the batch can still be given back.

use std::collections::{BTreeMap, BTreeSet};

use tidepost_wire::{Erasure, ServerName, StreamName};

use super::outbox::{OutboxCursors, SentBatch};
use crate::base::error::{Result, StoreError};
use crate::engine::handle::OriginTables;
use crate::engine::store::Store;

/// A step reads no more batches once it has read this many.
const STEP_BATCHES: usize = 1024;
/// A step reads no more batches once it has read this many bytes.
const STEP_BYTES: u64 = 8 << 20;

impl Store {
    /// A counter of the bytes that erasing has released from kept batches, and that cleaning will
    /// soon give back.
    pub fn rewritten_kept_bytes(&self) -> u64 {
        self.rewritten_kept_bytes
    }
}

impl OriginTables<'_> {
    /// Takes one step of carrying out `erasures` in the batches that are indexed. It reads no more
    /// batches once it has written over `room` bytes. Returns how many of the erasures, from the first
    /// on, are finished.
    pub fn erase_kept(
        &mut self,
        host: &ServerName,
        cursors: &mut OutboxCursors,
        erasures: &[Erasure],
        room: u64,
    ) -> Result<usize> {
        // Batches that are no longer kept may still be in the files.
        self.request_erasure();
        // Each batch is written once for all the streams that it has.
        let mut through = BTreeMap::new();
        for Erasure { stream, through: id } in erasures {
            let number = through.entry((stream, id.lane)).or_insert(id.number);
            *number = id.number.max(*number);
        }
        let mut visited = BTreeSet::new();
        let mut bytes = 0;
        let unwritten_before = self.store.unwritten_bytes();
        for (finished, erasure) in erasures.iter().enumerate() {
            let last = erasure.through.number;
            while let Some(mut block) = self.oldest_stream_block(host, erasure)?
                && block.runs.first().is_some_and(|run| run.first <= last)
            {
                let mut is_spent = false;
                for run in block.runs.iter_mut().take_while(|run| run.first <= last) {
                    let written = self.store.unwritten_bytes().saturating_sub(unwritten_before);
                    is_spent =
                        visited.len() >= STEP_BATCHES || bytes >= STEP_BYTES || written > room;
                    if is_spent {
                        break;
                    }
                    if visited.insert(run.batch)
                        && let Some(sent) =
                            self.sent_batches(host, run.batch - 1, run.batch, 1)?.pop()
                    {
                        bytes += sent.payload.length();
                        self.erase_in_kept_batch(host, cursors, &sent, |stream, number| {
                            through
                                .get(&(stream, sent.last.lane))
                                .is_some_and(|last| number <= *last)
                        })?;
                    }
                    run.first = run.last.min(last) + 1;
                }
                block.runs.retain(|run| run.first <= run.last);
                self.update_stream_block(host, erasure, &block);
                if is_spent {
                    return Ok(finished);
                }
            }
        }
        Ok(erasures.len())
    }

    /// Erases the deltas of one kept batch that are `chosen` by their stream and lane number. A
    /// damaged batch is left as it is.
    pub fn erase_in_kept_batch(
        &mut self,
        host: &ServerName,
        cursors: &mut OutboxCursors,
        sent: &SentBatch,
        chosen: impl Fn(&StreamName, u64) -> bool,
    ) -> Result<()> {
        assert!(sent.settled_at.is_some(), "a batch keeps its records until it has its outcomes");
        if sent.keeps_payload {
            return Ok(());
        }
        let batch = match self.read_batch(&sent.payload) {
            Err(StoreError::Damaged(_)) => return Ok(()),
            batch => batch?,
        };
        match batch.erased(chosen) {
            Some(erased) => self.replace_kept(host, sent, &erased, cursors),
            None => Ok(()),
        }
    }
}
