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

/// What a row refers to.
pub(super) enum Reference {
    /// A payload, with what it is stored for.
    Payload(Extent, Purpose),
    /// A payload that is known to be damaged, and has been written off.
    WrittenOff(Extent, Purpose),
    /// A section of the archive, and through it the payloads that it does not hold itself.
    Section(Section),
}

/// What a row refers to, if anything.
pub(super) fn reference(key: &[u8], value: &[u8]) -> Result<Option<Reference>> {
    let is = |table: Table| key.first() == Some(&(table as u8));
    let history = |extent| Some(Reference::Payload(extent, Purpose::History));
    Ok(if is(Table::HostFifo) {
        history(HostEntry::from_row(key, value)?.payload)
    } else if is(Table::Staged) {
        history(Staged::from_row(key, value)?.entry.payload)
    } else if is(Table::FollowerFifo) {
        history(decode_row::<InboundRun>(key, value)?.run.payload)
    } else if is(Table::History) {
        decode_row::<IndexRow>(key, value)?.entry.and_then(|entry| history(entry.run.payload))
    } else if is(Table::Aside) {
        history(decode_row::<StoredRun>(key, value)?.payload)
    } else if is(Table::Sections) {
        Some(Reference::Section(decode_row(key, value)?))
    } else if is(Table::RetiredReceipts) || is(Table::FoldedReceipts) {
        history(decode_row::<ReceiptRange>(key, value)?.extent)
    } else if is(Table::Sent) {
        let sent: SentBatch = decode_row(key, value)?;
        let kind = if sent.keeps_payload { Reference::WrittenOff } else { Reference::Payload };
        Some(kind(sent.payload, Purpose::Sent))
    } else if is(Table::Dead) {
        let letter: DeadLetter = decode_row(key, value)?;
        let is_sound = letter.payload().is_some();
        let kind = if is_sound { Reference::Payload } else { Reference::WrittenOff };
        Some(kind(letter.extent(), Purpose::DeadLetters))
    } else if is(Table::RelayItems) {
        Some(Reference::Payload(decode_row::<RelayItem>(key, value)?.payload, Purpose::Relayed))
    } else {
        None
    })
}

/// The addresses of the payloads to which a row refers, each with what it is stored for.
pub fn referenced_payloads(key: &[u8], value: &[u8]) -> Result<Vec<(Range<Address>, Purpose)>> {
    Ok(match reference(key, value)? {
        Some(Reference::Payload(extent, purpose) | Reference::WrittenOff(extent, purpose)) => {
            vec![(extent.range(), purpose)]
        }
        Some(Reference::Section(section)) => {
            let ranges = section.outside().chain([section.extent.range()]);
            ranges.map(|range| (range, Purpose::History)).collect()
        }
        None => Vec::new(),
    })
}
