//! An index by stream of the *kept* batches: those in a sent log (the queue of writes for one host)
//! that have their outcomes, and stay only in case the host loses them.
//!
//! When the host trims or deletes a stream, the index finds that stream's deltas (writes) without a
//! search of the whole log. It is built behind the log's `settled` cursor, a *block* of batches at
//! a time and from their receipts, so settling a batch costs nothing more. A block has one row for
//! each stream and *lane* (the numbered deltas from one start of this server) in it, and one row
//! that lists those, by which they are deleted once the block has left the log.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use tidepost_wire::{DeltaId, Erasure, LaneId, ServerName, StreamName};

use super::outbox::{OutboxCursors, SentBatch};
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::OriginTables;
use crate::engine::rows::Rows;
use crate::tables::receipts::batches::BatchReceipt;

/// The most batches in one block.
const BLOCK_BATCHES: usize = 1024;
/// A block takes no more batches once it has this many runs.
const BLOCK_RUNS: usize = 4096;

/// How far one sent log is indexed. Both ends are offsets in the log.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct KeptIndex {
    /// The end of the oldest block, or `None` if there is no block.
    oldest_block: Option<u64>,
    /// The batches that end at or before this offset are indexed, or have left the log.
    end: u64,
}

impl KeptIndex {
    /// The number of kept deltas that are not indexed yet.
    pub fn backlog(&self, cursors: &OutboxCursors) -> u64 {
        cursors.settled.deltas.saturating_sub(self.end.max(cursors.floor.deltas))
    }

    /// Whether all batches of the oldest block have left the log.
    pub fn has_expired_block(&self, cursors: &OutboxCursors) -> bool {
        self.oldest_block.is_some_and(|end| end <= cursors.floor.deltas)
    }
}

/// Consecutive deltas of one kept batch for one stream.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct KeptRun {
    /// The lane number of the first delta that may still have its records.
    pub(super) first: u64,
    /// The lane number of the last delta.
    pub(super) last: u64,
    /// The offset in the log at which the batch ends.
    pub(super) batch: u64,
}

/// The runs of one stream and lane in one block that are not erased yet. There is at least one.
#[derive(Serialize, Deserialize)]
pub(super) struct StreamBlock {
    /// The offset at which the block ends.
    end: u64,
    pub(super) runs: Vec<KeptRun>,
}

/// The row that lists the [`StreamBlock`]s which a block began with.
#[derive(Serialize, Deserialize)]
struct Block {
    /// The offset at which the block ends.
    end: u64,
    streams: Vec<(StreamName, LaneId)>,
}

fn index_key(host: &ServerName) -> Key<KeptIndex> {
    Key::new(Table::KeptIndexes).server(host)
}

/// The prefix of a log's blocks, each keyed by its end.
fn blocks(host: &ServerName) -> Key<Block> {
    Key::new(Table::KeptBlocks).server(host)
}

/// The prefix of the rows of one stream and lane, each keyed by the end of its block.
fn stream_blocks(host: &ServerName, stream: &StreamName, lane: LaneId) -> Key<StreamBlock> {
    Key::new(Table::KeptByStream).server(host).name(stream.as_str()).number(lane.0)
}

/// Reads the receipts of consecutive batches, a page at a time.
#[derive(Default)]
struct ReceiptPages {
    /// The receipts that have been read and not passed, each with its last delta.
    page: VecDeque<(DeltaId, BatchReceipt)>,
}

impl ReceiptPages {
    /// The runs of a batch with their streams, or `None` if its outcomes are lost or unreadable.
    fn runs_of(
        &mut self,
        rows: &Rows,
        sent: &SentBatch,
    ) -> Result<Option<Vec<(StreamName, KeptRun)>>> {
        let DeltaId { lane, number } = sent.last;
        while self
            .page
            .pop_front_if(|(last, _)| last.lane != lane || last.number < number)
            .is_some()
        {}
        if self.page.is_empty() {
            let receipts = match rows.batch_receipts_from(sent.last, BLOCK_BATCHES) {
                Err(StoreError::Damaged(_)) => return Ok(None),
                receipts => receipts?,
            };
            self.page
                .extend(receipts.into_iter().map(|(last, receipt)| (lane.delta(last), receipt)));
        }
        let Some((_, BatchReceipt::Settled(sealed))) = self.page.front() else { return Ok(None) };
        let Ok(outcomes) = BatchReceipt::outcomes(sealed) else { return Ok(None) };
        let mut runs = Vec::new();
        let mut next = outcomes.first;
        for run in outcomes.runs {
            // A receipt may cover more than this batch, if the batch was merged for sending.
            let first = next.max(number - sent.deltas + 1);
            next += run.outcomes.len() as u64;
            let last = next.saturating_sub(1).min(number);
            if first <= last {
                runs.push((run.stream, KeptRun { first, last, batch: sent.end.deltas }));
            }
        }
        Ok(Some(runs).filter(|runs| !runs.is_empty()))
    }
}

impl Rows {
    pub fn kept_index(&self, host: &ServerName) -> Result<KeptIndex> {
        Ok(self.get(index_key(host))?.unwrap_or_default())
    }

    /// The oldest indexed runs of the stream and the lane that `erasure` names.
    pub(super) fn oldest_stream_block(
        &self,
        host: &ServerName,
        erasure: &Erasure,
    ) -> Result<Option<StreamBlock>> {
        self.first(stream_blocks(host, &erasure.stream, erasure.through.lane).all())
    }
}

impl OriginTables<'_> {
    /// Indexes the next block of kept batches, of which there must be at least one.
    ///
    /// A batch without readable outcomes can never be given back to its host, and its streams are
    /// not known, so it is erased at once.
    pub fn index_kept_block(
        &mut self,
        host: &ServerName,
        cursors: &mut OutboxCursors,
        index: &mut KeptIndex,
    ) -> Result<()> {
        assert!(index.backlog(cursors) > 0, "there is a kept batch to index");
        let start = index.end.max(cursors.floor.deltas);
        let mut end = cursors.settled.deltas;
        let mut by_stream = BTreeMap::<_, Vec<KeptRun>>::new();
        let mut run_count = 0;
        let mut receipts = ReceiptPages::default();
        for sent in self.sent_batches(host, start, end, BLOCK_BATCHES)? {
            end = sent.end.deltas;
            let Some(runs) = receipts.runs_of(self, &sent)? else {
                self.erase_in_kept_batch(host, cursors, &sent, |_, _| true)?;
                // That read the whole batch, which is enough work for one step.
                break;
            };
            run_count += runs.len();
            for (stream, run) in runs {
                by_stream.entry((stream, sent.last.lane)).or_default().push(run);
            }
            if run_count >= BLOCK_RUNS {
                break;
            }
        }

        let streams = by_stream.keys().cloned().collect();
        self.put(blocks(host).number(end), &Block { end, streams });
        for ((stream, lane), runs) in by_stream {
            self.put(stream_blocks(host, &stream, lane).number(end), &StreamBlock { end, runs });
        }
        *index = KeptIndex { oldest_block: index.oldest_block.or(Some(end)), end };
        self.put(index_key(host), index);
        Ok(())
    }

    /// Deletes the rows of the oldest block, whose batches must all have left the log.
    pub fn drop_kept_block(&mut self, host: &ServerName, index: &mut KeptIndex) -> Result<()> {
        let start = blocks(host).number(index.oldest_block.unwrap_or(0));
        let oldest = self.scan(start..blocks(host).end(), 2)?;
        if let Some(Block { end, streams }) = oldest.first() {
            for (stream, lane) in streams {
                self.delete(stream_blocks(host, stream, *lane).number(*end));
            }
            self.delete(blocks(host).number(*end));
        }
        index.oldest_block = oldest.get(1).map(|next| next.end);
        self.put(index_key(host), index);
        Ok(())
    }

    /// Stores what is left of a row that [`Rows::oldest_stream_block`] gave for `erasure`.
    pub(super) fn update_stream_block(
        &mut self,
        host: &ServerName,
        erasure: &Erasure,
        block: &StreamBlock,
    ) {
        let key = stream_blocks(host, &erasure.stream, erasure.through.lane).number(block.end);
        if block.runs.is_empty() { self.delete(key) } else { self.put(key, block) }
    }
}
