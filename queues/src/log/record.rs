//! The header that frames each record of the log, and the correction of a single flipped bit.
//!
//! A record is a header, a *head* (an entry's row changes, or a statement of the log's state) and
//! the bytes of its payloads. Each of the three has a checksum of its own, so damage to a payload
//! loses no row. Checksums are seeded with the log's random *salt* and the file's number. So no
//! user's bytes, and no record of another file, can pass for a record.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use super::cursor::LogState;

/// The size of a header.
pub(crate) const HEADER_BYTES: u64 = 65;
/// The offset in a header of its checksum, which is its last field.
pub(crate) const CHECKSUM_AT: usize = HEADER_BYTES as usize - 8;

/// What a record's head holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The head of an entry.
    Entry = 1,
    /// A [`Statement`].
    Statement = 2,
}

/// The head of a record that sets the log's state. Entries after `state.head` are void from here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Statement {
    pub(crate) state: LogState,
    /// Whether the numbering of entries starts again, with the store standing at `state.head`.
    pub(crate) restarts: bool,
}

/// The seed of the checksums in one file.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seed(u64);

impl Seed {
    pub(crate) fn new(salt: u64, file: u64) -> Self {
        Self(xxh3_64_with_seed(&file.to_le_bytes(), salt))
    }

    /// The bytes with which every header in the file begins. They are never all zero.
    pub(crate) fn tag(self) -> [u8; 4] {
        (self.0 as u32 | 1).to_le_bytes()
    }
}

/// The fields of a header. They are stored little-endian in this order, between the file's tag and
/// the checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// The low half of the checksum of the record before, which chains the two.
    pub(crate) previous: u32,
    pub(crate) sequence: u64,
    /// The number of records before this one in the same write. All earlier ones had been synced.
    pub(crate) unsynced: u32,
    /// The number of entries before this record that had not been applied when it was written.
    pub(crate) unapplied: u32,
    pub(crate) head_bytes: u32,
    pub(crate) payload_bytes: u32,
    /// The CRC-32 of the head, which can locate one flipped bit.
    pub(crate) head_crc: u32,
    /// The XXH3 of the head, which decides whether it is sound.
    pub(crate) head_hash: u64,
    /// The XXH3 of the payloads' bytes, which shows a torn write.
    pub(crate) payload_hash: u64,
}

impl Header {
    /// The size of the whole record.
    pub(crate) fn record_bytes(&self) -> u64 {
        HEADER_BYTES + u64::from(self.head_bytes) + u64::from(self.payload_bytes)
    }

    /// The sequence number through which the log had been synced when this record was written.
    pub(crate) fn synced(&self) -> u64 {
        self.sequence.saturating_sub(1 + u64::from(self.unsynced))
    }

    /// The header's bytes, and its checksum.
    pub(crate) fn encode(&self, seed: Seed) -> ([u8; HEADER_BYTES as usize], u64) {
        let mut bytes = [0; HEADER_BYTES as usize];
        let mut rest = &mut bytes[..];
        rest.put_slice(&seed.tag());
        rest.put_u8(self.kind as u8);
        rest.put_u32_le(self.previous);
        rest.put_u64_le(self.sequence);
        rest.put_u32_le(self.unsynced);
        rest.put_u32_le(self.unapplied);
        rest.put_u32_le(self.head_bytes);
        rest.put_u32_le(self.payload_bytes);
        rest.put_u32_le(self.head_crc);
        rest.put_u64_le(self.head_hash);
        rest.put_u64_le(self.payload_hash);
        let checksum = xxh3_64_with_seed(&bytes[..CHECKSUM_AT], seed.0);
        bytes[CHECKSUM_AT..].copy_from_slice(&checksum.to_le_bytes());
        (bytes, checksum)
    }

    /// The header with which `bytes` begin and its checksum, if there is a sound one.
    pub(crate) fn decode(bytes: &[u8], seed: Seed) -> Option<(Self, u64)> {
        let (fields, mut stored) = bytes.get(..HEADER_BYTES as usize)?.split_at(CHECKSUM_AT);
        let mut rest = fields.strip_prefix(&seed.tag())?;
        let checksum = xxh3_64_with_seed(fields, seed.0);
        if checksum != stored.get_u64_le() {
            return None;
        }
        let kind = rest.get_u8();
        let header = Self {
            kind: [Kind::Entry, Kind::Statement].into_iter().find(|known| *known as u8 == kind)?,
            previous: rest.get_u32_le(),
            sequence: rest.get_u64_le(),
            unsynced: rest.get_u32_le(),
            unapplied: rest.get_u32_le(),
            head_bytes: rest.get_u32_le(),
            payload_bytes: rest.get_u32_le(),
            head_crc: rest.get_u32_le(),
            head_hash: rest.get_u64_le(),
            payload_hash: rest.get_u64_le(),
        };
        Some((header, checksum))
    }

    /// The header that `bytes` would begin with if one of their bits were flipped, if there is one.
    pub(crate) fn decode_corrected(bytes: &[u8], seed: Seed) -> Option<(Self, u64)> {
        let bytes: &[u8; HEADER_BYTES as usize] = bytes.first_chunk()?;
        (0..8 * bytes.len()).find_map(|bit| {
            let mut flipped = *bytes;
            flipped[bit / 8] ^= 1 << (bit % 8);
            Self::decode(&flipped, seed)
        })
    }

    pub(crate) fn is_head(&self, head: &[u8]) -> bool {
        xxh3_64(head) == self.head_hash
    }

    /// The record's head, if `damaged` differs from it in exactly one bit.
    ///
    /// A CRC is linear, so the difference between two CRCs depends only on where the flipped bit
    /// is. The search steps that difference back from the last bit to the first.
    pub(crate) fn correct_head(&self, damaged: &[u8]) -> Option<Vec<u8>> {
        const POLYNOMIAL: u32 = 0xedb8_8320;
        let difference = crc32fast::hash(damaged) ^ self.head_crc;
        let mut effect = 1_u32;
        let bit = (0..8 * damaged.len()).rev().find(|_| {
            effect = (effect >> 1) ^ if effect & 1 == 1 { POLYNOMIAL } else { 0 };
            effect == difference
        })?;
        let mut head = damaged.to_vec();
        head[bit / 8] ^= 1 << (bit % 8);
        self.is_head(&head).then_some(head)
    }
}

/// The hash of a record's payloads, which are given in parts.
pub(crate) fn payload_hash(parts: &[&[u8]]) -> u64 {
    if let [only] = parts {
        return xxh3_64(only);
    }
    let mut hasher = Xxh3Default::new();
    for part in parts {
        hasher.update(part);
    }
    hasher.digest()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &[u8] = b"the row changes of one transaction";

    fn header() -> Header {
        Header {
            kind: Kind::Entry,
            previous: 1,
            sequence: 9,
            unsynced: 2,
            unapplied: 3,
            head_bytes: HEAD.len() as u32,
            payload_bytes: 5,
            head_crc: crc32fast::hash(HEAD),
            head_hash: xxh3_64(HEAD),
            payload_hash: 6,
        }
    }

    fn flipped(bytes: &[u8], bit: usize) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    }

    #[test]
    fn a_header_counts_only_in_its_own_file_of_its_own_log() {
        let (bytes, checksum) = header().encode(Seed::new(7, 1));
        assert_eq!(Header::decode(&bytes, Seed::new(7, 1)), Some((header(), checksum)));
        assert_eq!(Header::decode(&bytes, Seed::new(7, 2)), None);
        assert_eq!(Header::decode(&bytes, Seed::new(8, 1)), None);
        assert_eq!(Header::decode(&bytes[1..], Seed::new(7, 1)), None);
    }

    #[test]
    fn any_one_flipped_bit_of_a_header_is_corrected_and_two_are_refused() {
        let seed = Seed::new(7, 1);
        let (bytes, checksum) = header().encode(seed);
        for bit in 0..8 * bytes.len() {
            let once = flipped(&bytes, bit);
            assert_eq!(Header::decode(&once, seed), None);
            assert_eq!(Header::decode_corrected(&once, seed), Some((header(), checksum)));
            let twice = flipped(&once, (bit + 77) % (8 * bytes.len()));
            assert_eq!(Header::decode_corrected(&twice, seed), None);
        }
    }

    #[test]
    fn any_one_flipped_bit_of_a_head_is_corrected_and_two_are_refused() {
        for bit in 0..8 * HEAD.len() {
            let once = flipped(HEAD, bit);
            assert_eq!(header().correct_head(&once).unwrap(), HEAD);
            assert_eq!(header().correct_head(&flipped(&once, (bit + 9) % (8 * HEAD.len()))), None);
        }
    }

    #[test]
    fn payloads_hash_alike_however_they_are_divided() {
        assert_eq!(payload_hash(&[b"ab", b"c"]), payload_hash(&[b"abc"]));
        assert_eq!(payload_hash(&[]), payload_hash(&[b""]));
    }
}
