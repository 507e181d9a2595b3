//! A run: consecutive deltas (writes) of one lane for one stream.
//!
//! A lane numbers the deltas that one server, their origin, sent to the server that orders their
//! streams, their host, between a start and a stop. The run is the unit that is verified, stored in
//! a stream's history and copied to other servers. It has one slot for each lane number. A delta
//! that the host rejects can be replaced by its hash, which leaves the run's own hash unchanged, so
//! the origin's signature still verifies. Decoding enforces that a run has at least one slot, and
//! that a delete is only ever the last.

use bytes::Bytes;

use super::delta::{Change, Delta};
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
    /// Whether the lane's next delta, which is for `stream`, may join this run.
    pub fn continues_with(&self, stream: &StreamName) -> bool {
        self.stream == *stream && !self.deletes_stream()
    }

    /// Whether the run ends in a delete.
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
                    encoder.put(&None::<Hash>);
                    delta.encode(encoder);
                }
                Slot::Withheld(_) | Slot::Dropped => encoder.put(&Some(slot.hash())),
            }
        }
    }

    /// Reads one run of at most `most_slots` slots, and checks its shape.
    pub(crate) fn decode(decoder: &mut Decoder<'_>, most_slots: usize) -> Result<Self, Malformed> {
        let (stream, first): (StreamName, u64) = decoder.take()?;
        ensure((1..1 << 62).contains(&first), "a lane number is out of range")?;
        let count = decoder.take_count(most_slots)?;
        let slots = (0..count).map(|_| match decoder.take()? {
            None => Ok(Slot::Delta(Box::new(Delta::decode(decoder)?))),
            Some(DROPPED) => Ok(Slot::Dropped),
            Some(hash) => Ok(Slot::Withheld(hash)),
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
