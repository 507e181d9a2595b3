//! A run: consecutive deltas (writes) of one lane for one stream.
//!
//! A lane numbers the deltas that one server, their origin, sent to the server that orders their
//! streams, their host, between a start and a stop. The run is the unit that is verified, stored in
//! a stream's history and copied to other servers. It has one slot for each lane number. A delta
//! that the host rejects can be replaced by its hash, which leaves the run's own hash unchanged, so
//! the origin's signature still verifies. Decoding enforces that a run has at least one slot, and
//! that a delete is only ever the last.
//!
//! A delta whose records have been trimmed or deleted is *erased*: it keeps its slot and its head,
//! and has only the hash of its records. That changes no hash either, so anybody can erase a delta,
//! and a receiver must decide for itself whether those records may be missing.

use bytes::Bytes;

use super::delta::{Change, Delta};
use super::stream::Place;
use crate::base::codec::{Decoder, Encoder, Malformed, ensure};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::limits;
use crate::base::name::StreamName;

/// What a run holds at one lane number.
#[derive(Debug, Clone)]
pub enum Slot {
    Delta(Box<Delta>),
    /// A delta that did not commit. Followers get only its hash, which is needed to verify the
    /// origin's signature.
    Withheld(Hash),
    /// A delta that its origin dropped before sending it. The slot does nothing but keep the lane's
    /// numbers free of gaps.
    Dropped,
}

/// The hash of a dropped slot. No delta has this hash and the origin signs it, so only the origin
/// can drop a delta.
const DROPPED: Hash = Hash([0; 32]);

// The first byte of an encoded slot says what follows.
const WHOLE_DELTA: u8 = 0;
const HASH_ONLY: u8 = 1;
const ERASED_DELTA: u8 = 2;

impl Slot {
    pub fn delta(&self) -> Option<&Delta> {
        match self {
            Self::Delta(delta) => Some(delta),
            Self::Withheld(_) | Self::Dropped => None,
        }
    }

    /// The hash that the origin's signature covers for this slot.
    fn hash(&self) -> Hash {
        match self {
            Self::Delta(delta) => delta.hash(),
            Self::Withheld(hash) => *hash,
            Self::Dropped => DROPPED,
        }
    }
}

/// Consecutive deltas of one lane for one stream.
///
/// A delete ends its run, so all the records of a run belong to one incarnation of the stream.
#[derive(Debug, Clone)]
pub struct Run {
    pub stream: StreamName,
    /// The lane number of the first slot.
    pub first: u64,
    /// One slot for each lane number from `first` on.
    pub slots: Vec<Slot>,
}

impl Run {
    /// Whether the lane's next slot, which is for `stream`, may join this run.
    ///
    /// A delete gets a run of its own, because that run outlives the records that it deletes.
    pub fn continues_with(&self, stream: &StreamName, next: &Slot) -> bool {
        self.stream == *stream && !self.deletes_stream() && !is_delete(next)
    }

    /// Whether the run ends with a delete.
    pub fn deletes_stream(&self) -> bool {
        self.slots.last().is_some_and(is_delete)
    }

    /// The deltas that are neither withheld nor dropped, each with its lane number.
    pub fn deltas(&self) -> impl Iterator<Item = (u64, &Delta)> {
        (self.first..).zip(&self.slots).filter_map(|(number, slot)| Some((number, slot.delta()?)))
    }

    /// The lane numbers of the slots that hold no delta.
    pub fn empty_slots(&self) -> impl Iterator<Item = u64> {
        (self.first..)
            .zip(&self.slots)
            .filter(|(_, slot)| slot.delta().is_none())
            .map(|(number, _)| number)
    }

    /// The lane number of the last slot.
    pub fn last(&self) -> u64 {
        self.first + self.slots.len() as u64 - 1
    }

    /// Replaces the deltas with these lane numbers by their hashes. `numbers` must be sorted.
    pub fn withhold(&mut self, numbers: &[u64]) {
        for (number, slot) in (self.first..).zip(&mut self.slots) {
            if slot.delta().is_some() && numbers.binary_search(&number).is_ok() {
                *slot = Slot::Withheld(slot.hash());
            }
        }
    }

    /// Erases the deltas whose lane numbers are `chosen`. Returns whether that removed any record.
    pub fn erase(&mut self, mut chosen: impl FnMut(u64) -> bool) -> bool {
        let mut has_erased = false;
        for (number, slot) in (self.first..).zip(&mut self.slots) {
            if let Slot::Delta(delta) = slot
                && chosen(number)
            {
                has_erased |= delta.erase();
            }
        }
        has_erased
    }

    /// Whether any delta of the run is erased.
    pub fn has_erased(&self) -> bool {
        self.deltas().any(|(_, delta)| delta.records().is_erased())
    }

    /// Whether every delta of the run is erased.
    pub fn is_all_erased(&self) -> bool {
        self.deltas().all(|(_, delta)| delta.records().is_erased())
    }

    /// The version of the last erased record, given the stream's place `after` the run. It is 0 if
    /// there is none, or if the run deletes the stream.
    pub fn erased_through(&self, after: Place) -> u64 {
        let erased = self.last_versions(after).find(|(_, delta, _)| delta.records().is_erased());
        erased.map_or(0, |(.., version)| version)
    }

    /// The lane number of the last delta that has no record beyond `version`, given the stream's
    /// place `after` the run. In a run that deletes the stream, that is the delete.
    pub fn last_within(&self, after: Place, version: u64) -> Option<u64> {
        self.last_versions(after).find(|(.., last)| *last <= version).map(|(number, ..)| number)
    }

    /// Each delta from the last to the first, with its lane number and the stream's version after
    /// it. The versions are counted back from `after`, and so are all 0 before a delete.
    fn last_versions(&self, after: Place) -> impl Iterator<Item = (u64, &Delta, u64)> {
        let mut version = after.version;
        self.slots.iter().enumerate().rev().filter_map(move |(offset, slot)| {
            let delta = slot.delta()?;
            let last = version;
            version = version.saturating_sub(delta.records().count().into());
            Some((self.first + offset as u64, delta, last))
        })
    }

    pub fn to_bytes(&self) -> Bytes {
        let mut encoder = Encoder::with_capacity(self.size());
        self.encode(&mut encoder);
        encoder.finish()
    }

    pub fn from_bytes(bytes: &Bytes) -> Result<Self, Malformed> {
        let mut decoder = Decoder::new(bytes);
        let run = Self::decode(&mut decoder, limits::BATCH_DELTAS)?;
        decoder.finish()?;
        Ok(run)
    }

    /// The run's leaf in its batch's Merkle tree. Withholding a delta does not change it.
    pub(crate) fn leaf(&self) -> Hash {
        let start = Fields::hashed_in(Domain::Run).text(self.stream.as_str()).number(self.first);
        self.slots.iter().fold(start, |fields, slot| fields.hash(&slot.hash())).finish()
    }

    /// An upper bound on the length of the run's encoding, for sizing a buffer.
    pub(crate) fn size(&self) -> usize {
        // A slot without a delta is a tag and a hash.
        let slots = self.slots.iter().map(|slot| slot.delta().map_or(33, Delta::size));
        self.stream.as_str().len() + 16 + slots.sum::<usize>()
    }

    pub(crate) fn encode(&self, encoder: &mut Encoder) {
        encoder.put(&(&self.stream, self.first, self.slots.len()));
        for slot in &self.slots {
            match slot {
                Slot::Delta(delta) => {
                    let is_erased = delta.records().is_erased();
                    encoder.put(&if is_erased { ERASED_DELTA } else { WHOLE_DELTA });
                    delta.encode(encoder);
                }
                Slot::Withheld(_) | Slot::Dropped => encoder.put(&(HASH_ONLY, slot.hash())),
            }
        }
    }

    /// Reads one run of at most `most_slots` slots, and checks its shape.
    pub(crate) fn decode(decoder: &mut Decoder<'_>, most_slots: usize) -> Result<Self, Malformed> {
        let (stream, first): (StreamName, u64) = decoder.take()?;
        ensure((1..1 << 62).contains(&first), "a lane number is out of range")?;
        let count = decoder.take_count(most_slots)?;
        let slots = (0..count).map(|_| match decoder.take()? {
            kind @ (WHOLE_DELTA | ERASED_DELTA) => {
                Ok(Slot::Delta(Box::new(Delta::decode(decoder, kind == ERASED_DELTA)?)))
            }
            HASH_ONLY => match decoder.take()? {
                DROPPED => Ok(Slot::Dropped),
                hash => Ok(Slot::Withheld(hash)),
            },
            _ => Err(Malformed("a slot is of no known kind")),
        });
        let slots = slots.collect::<Result<Vec<_>, _>>()?;
        let (_, before_last) = slots.split_last().ok_or(Malformed("a run is empty"))?;
        ensure(!before_last.iter().any(is_delete), "a delete does not end its run")?;
        Ok(Self { stream, first, slots })
    }
}

fn is_delete(slot: &Slot) -> bool {
    slot.delta().is_some_and(|delta| *delta.change() == Change::Delete)
}
