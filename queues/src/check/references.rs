//! Lists the *payloads* (bulk bytes, stored apart from the rows) to which each row refers.
//!
//! A payload must be live in the storage exactly if some row refers to it. The migration finds the
//! live ones this way, and the simulator checks that none is lost or leaked. So every table whose
//! rows hold an extent must be listed here.

use std::ops::Range;

use crate::base::address::{Address, Purpose};
use crate::base::error::Result;
use crate::base::table::Table;
use crate::engine::payload::Extent;
use crate::engine::rows::decode_row;
use crate::tables::dead_letters::DeadLetter;
use crate::tables::follower::fifo::InboundRun;
use crate::tables::history::archive::Section;
use crate::tables::history::commit_index::{IndexRow, StoredRun};
use crate::tables::host::fifo::HostEntry;
use crate::tables::mesh::relay_store::RelayItem;
use crate::tables::origin::outbox::SentBatch;
use crate::tables::receipts::ranges::ReceiptRange;
use crate::tables::recovery::progress::Staged;

/// The addresses of the payloads to which a row refers, each with what it is stored for.
pub fn referenced_payloads(key: &[u8], value: &[u8]) -> Result<Vec<(Range<Address>, Purpose)>> {
    let is = |table: Table| key.first() == Some(&(table as u8));
    let one = |extent: Extent, purpose| vec![(extent.range(), purpose)];
    Ok(if is(Table::HostFifo) {
        one(HostEntry::from_row(key, value)?.payload, Purpose::History)
    } else if is(Table::Staged) {
        one(Staged::from_row(key, value)?.entry.payload, Purpose::History)
    } else if is(Table::FollowerFifo) {
        one(decode_row::<InboundRun>(key, value)?.run.payload, Purpose::History)
    } else if is(Table::History) {
        let entry = decode_row::<IndexRow>(key, value)?.entry;
        entry.map(|entry| one(entry.run.payload, Purpose::History)).unwrap_or_default()
    } else if is(Table::Aside) {
        one(decode_row::<StoredRun>(key, value)?.payload, Purpose::History)
    } else if is(Table::Sections) {
        let section: Section = decode_row(key, value)?;
        let ranges = section.outside().chain([section.extent.range()]);
        ranges.map(|range| (range, Purpose::History)).collect()
    } else if is(Table::RetiredReceipts) || is(Table::FoldedReceipts) {
        one(decode_row::<ReceiptRange>(key, value)?.extent, Purpose::History)
    } else if is(Table::Sent) {
        one(decode_row::<SentBatch>(key, value)?.payload, Purpose::Sent)
    } else if is(Table::Dead) {
        one(decode_row::<DeadLetter>(key, value)?.extent(), Purpose::DeadLetters)
    } else if is(Table::RelayItems) {
        one(decode_row::<RelayItem>(key, value)?.payload, Purpose::Relayed)
    } else {
        Vec::new()
    })
}
