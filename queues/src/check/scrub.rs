//! Checks all that is stored besides history: it reads every row, and every payload of a queue or of receipts.

use serde::{Deserialize, Serialize};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::rows::{Rows, decode_row};
use crate::engine::store::Store;
use crate::tables::dead_letters::DeadLetter;
use crate::tables::follower::fifo::InboundRun;
use crate::tables::host::fifo::HostEntry;
use crate::tables::origin::outbox::SentBatch;
use crate::tables::receipts::retire::Stretch;
use crate::tables::recovery::progress::Staged;

/// One step ends after this many rows or bytes of payload.
const ROWS: usize = 1024;
const BYTES: u64 = 64 << 20;

/// Where a check goes on. The default is its start.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScrubCursor(Vec<u8>);

/// Something stored that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flaw {
    pub what: String,
    /// Whether nothing waits for it: it is a receipt, or a kept copy of deltas that are settled.
    pub is_spare: bool,
    key: Vec<u8>,
}

impl Rows {
    /// Takes a step. It gives what it found, and where to go on if there is more.
    pub fn scrub(&self, ScrubCursor(mut from): ScrubCursor) -> Result<(Vec<Flaw>, Option<ScrubCursor>)> {
        let (mut flaws, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while let table = from.first().copied().unwrap_or(1)
            && table < u8::MAX
        {
            let keys = Key::<()>::raw(from.clone().max(vec![table]))..Key::raw(vec![table + 1]);
            let page = self.scan_with(keys, ROWS / 16, |key, _| Ok(key.to_vec()))?;
            for key in &page {
                let (length, flaw) = self.check_row(key)?;
                // A queue moves on, and takes its payloads with it.
                flaws.extend(if flaw.is_some() { self.check_row(key)?.1 } else { None });
                (rows, bytes) = (rows + 1, bytes + length);
            }
            from = page.last().map_or(vec![table + 1], |last| [last, &[0][..]].concat());
            if rows >= ROWS * 16 || bytes >= BYTES {
                return Ok((flaws, Some(ScrubCursor(from))));
            }
        }
        Ok((flaws, None))
    }

    fn check_row(&self, key: &[u8]) -> Result<(u64, Option<Flaw>)> {
        let is = |table: Table| key[0] == table as u8;
        let tables =
            [Table::HostFifo, Table::Staged, Table::FollowerFifo, Table::Sent, Table::Dead, Table::RetiredReceipts];
        let _steady = self.steady();
        let Some(value) = tables.into_iter().any(is).then(|| self.get_bytes(key)).transpose()?.flatten() else {
            return Ok((0, None));
        };
        let (holder, payload, is_spare) = if is(Table::HostFifo) {
            let entry = HostEntry::from_row(key, &value)?;
            (format!("the inbound batch that ends with {}", entry.last), Some(entry.payload), false)
        } else if is(Table::Staged) {
            let Staged { entry, .. } = decode_row(key, &value)?;
            (format!("the recovered batch that ends with {}", entry.last), Some(entry.payload), false)
        } else if is(Table::FollowerFifo) {
            let held: InboundRun = decode_row(key, &value)?;
            (format!("an inbound run of {}", held.run.stream), Some(held.run.payload), false)
        } else if is(Table::Sent) {
            let sent: SentBatch = decode_row(key, &value)?;
            let (is_kept, payload) = (sent.settled_at.is_some(), (!sent.keeps_payload).then_some(sent.payload));
            (
                format!("the {} batch that ends with {}", if is_kept { "kept" } else { "outbound" }, sent.last),
                payload,
                is_kept,
            )
        } else if is(Table::Dead) {
            let letter: DeadLetter = decode_row(key, &value)?;
            (format!("the dead letter {}", letter.id), letter.payload(), false)
        } else {
            let Stretch { last, extent } = decode_row(key, &value)?;
            (format!("the receipts through {last}"), Some(extent), true)
        };
        match payload.map(|payload| self.payload(&payload)).transpose() {
            Ok(bytes) => Ok((bytes.map_or(0, |bytes| bytes.len() as u64), None)),
            Err(StoreError::Damaged(place)) => {
                Ok((0, Some(Flaw { what: format!("{holder}: {place} is damaged"), is_spare, key: key.to_vec() })))
            }
            Err(error) => Err(error),
        }
    }
}

impl Store {
    /// Stops counting on something spare that cannot be read. Its bytes stay.
    pub fn give_up(&mut self, Flaw { key, is_spare, .. }: &Flaw) -> Result<()> {
        match self.get_bytes(key)?.filter(|_| *is_spare) {
            Some(value) if key[0] == Table::Sent as u8 => {
                self.put(Key::raw(key.clone()), &decode_row::<SentBatch>(key, &value)?.with_payload_kept());
            }
            Some(value) => self.receipts().give_up_receipts(decode_row::<Stretch>(key, &value)?.last),
            None => {}
        }
        Ok(())
    }
}
