//! Checks everything that is stored besides the streams' history. It reads every row of the
//! database, and the *payloads* (bulk bytes, stored apart) of the queues and of archived
//! *receipts*, which record the outcomes of writes. A *batch* is consecutive writes, called deltas,
//! with one payload.
//!
//! `tidepost verify` drives the scrub in bounded steps, usually on a read-only view beside a
//! running server. Reading a row makes the database verify its checksum, and reading a payload
//! verifies its CRC. The scrub only reads. [`Store::write_off`] is the one write, with which a
//! repair writes off damaged data that nothing waits for.

use serde::{Deserialize, Serialize};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::payload::Extent;
use crate::engine::rows::{Rows, decode_row};
use crate::engine::store::Store;
use crate::tables::dead_letters::DeadLetter;
use crate::tables::follower::fifo::InboundRun;
use crate::tables::host::fifo::HostEntry;
use crate::tables::origin::outbox::SentBatch;
use crate::tables::receipts::ranges::ReceiptRange;
use crate::tables::recovery::progress::Staged;

/// The number of keys that are scanned at a time.
const PAGE_ROWS: usize = 64;
/// A step ends once it has checked this many rows.
const STEP_ROWS: usize = 16 * 1024;
/// A step ends once it has read this many bytes of payload.
const STEP_BYTES: u64 = 64 << 20;

/// The key at which a scrub resumes. The default is the start.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScrubCursor(Vec<u8>);

/// A stored payload that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flaw {
    /// A description for the operator.
    pub what: String,
    /// Whether nothing waits for the payload: it holds old receipts, or a spare copy of deltas that
    /// already have their outcomes.
    pub is_spare: bool,
    /// The key of the row that refers to the payload.
    key: Vec<u8>,
}

/// A row that refers to a payload.
struct Holder {
    /// What the row is, in words for the operator.
    description: String,
    /// The payload to check. `None` if the payload is already known to be damaged.
    payload: Option<Extent>,
    /// Whether nothing waits for the payload.
    is_spare: bool,
}

/// The tables whose rows [`Holder::decode`] reads.
const HOLDER_TABLES: [Table; 7] = [
    Table::HostFifo,
    Table::Staged,
    Table::FollowerFifo,
    Table::Sent,
    Table::Dead,
    Table::RetiredReceipts,
    Table::FoldedReceipts,
];

impl Holder {
    /// Decodes a row of one of the [`HOLDER_TABLES`].
    fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let is = |table: Table| key[0] == table as u8;
        let needed = |description, payload| Self { description, payload, is_spare: false };
        Ok(if is(Table::HostFifo) {
            let entry = HostEntry::from_row(key, value)?;
            needed(format!("the inbound batch that ends with {}", entry.last), Some(entry.payload))
        } else if is(Table::Staged) {
            let Staged { entry, .. } = Staged::from_row(key, value)?;
            needed(
                format!("the recovered batch that ends with {}", entry.last),
                Some(entry.payload),
            )
        } else if is(Table::FollowerFifo) {
            let InboundRun { run, .. } = decode_row(key, value)?;
            needed(format!("an inbound run of {}", run.stream), Some(run.payload))
        } else if is(Table::Sent) {
            let sent: SentBatch = decode_row(key, value)?;
            let is_kept = sent.settled_at.is_some();
            let kind = if is_kept { "kept" } else { "outbound" };
            Self {
                description: format!("the {kind} batch that ends with {}", sent.last),
                payload: (!sent.keeps_payload).then_some(sent.payload),
                is_spare: is_kept,
            }
        } else if is(Table::Dead) {
            let letter: DeadLetter = decode_row(key, value)?;
            needed(format!("the dead letter {}", letter.id), letter.payload())
        } else {
            let ReceiptRange { last, extent } = decode_row(key, value)?;
            Self {
                description: format!("the receipts through {last}"),
                payload: Some(extent),
                is_spare: true,
            }
        })
    }
}

impl Rows {
    /// Takes one step of a scrub. Returns the flaws that it found, and where to resume if there is
    /// more.
    pub fn scrub(
        &self,
        ScrubCursor(mut from): ScrubCursor,
    ) -> Result<(Vec<Flaw>, Option<ScrubCursor>)> {
        let mut flaws = Vec::new();
        let mut rows = 0;
        let mut bytes = 0;
        while let table = from.first().copied().unwrap_or(1)
            && table < u8::MAX
        {
            let keys = Key::<()>::raw(from.clone().max(vec![table]))..Key::raw(vec![table + 1]);
            let page = self.scan_with(keys, PAGE_ROWS, |key, _| Ok(key.to_vec()))?;
            for key in &page {
                let (length, flaw) = self.check_row(key)?;
                // The writer may have removed the row and its payload between the two reads, so a
                // flaw counts only if a second look finds it too.
                if flaw.is_some() {
                    let (_, confirmed) = self.check_row(key)?;
                    flaws.extend(confirmed);
                }
                rows += 1;
                bytes += length;
            }
            from = page.last().map_or(vec![table + 1], |last| [last, &[0][..]].concat());
            if rows >= STEP_ROWS || bytes >= STEP_BYTES {
                return Ok((flaws, Some(ScrubCursor(from))));
            }
        }
        Ok((flaws, None))
    }

    /// Reads the payload to which a row refers, if any. Returns the bytes read, and the flaw if the
    /// payload is damaged.
    fn check_row(&self, key: &[u8]) -> Result<(u64, Option<Flaw>)> {
        let _latch = self.read_latch();
        if !HOLDER_TABLES.iter().any(|table| key[0] == *table as u8) {
            return Ok((0, None));
        }
        let Some(value) = self.get_bytes(key)? else { return Ok((0, None)) };
        let Holder { description, payload, is_spare } = Holder::decode(key, &value)?;
        let Some(payload) = payload else { return Ok((0, None)) };
        match self.payload(&payload) {
            Ok(bytes) => Ok((bytes.len() as u64, None)),
            Err(StoreError::Damaged(location)) => {
                let what = format!("{description}: {location} is damaged");
                Ok((0, Some(Flaw { what, is_spare, key: key.to_vec() })))
            }
            Err(error) => Err(error),
        }
    }
}

impl Store {
    /// Writes off a spare payload that cannot be read, so that it is no longer used or reported.
    /// Its bytes stay on disk. A flaw that is not spare is left alone.
    pub fn write_off(&mut self, Flaw { key, is_spare, .. }: &Flaw) -> Result<()> {
        match self.get_bytes(key)?.filter(|_| *is_spare) {
            Some(value) if key[0] == Table::Sent as u8 => {
                self.put(
                    Key::raw(key.clone()),
                    &decode_row::<SentBatch>(key, &value)?.with_payload_kept(),
                );
            }
            Some(value) => {
                self.receipts().give_up_receipts(decode_row::<ReceiptRange>(key, &value)?.last)
            }
            None => {}
        }
        Ok(())
    }
}
