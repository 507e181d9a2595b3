//! The bytes of a journal segment: a header that has a block to itself, and then records.

use tidepost_wire::{DiskId, LogId, Tenure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::base::format::{FORMAT, OLDEST_FORMAT};

/// So that a torn write of the first record cannot touch the header.
pub(super) const HEADER_BYTES: usize = 4096;
const MAGIC: u64 = magic_of(FORMAT);
const HEADER_WORDS: usize = 10;
/// A record's checksum, number, length, and whether all before it had been synced when it was written.
pub(super) const RECORD_HEAD_BYTES: usize = 8 + 8 + 4 + 1;

/// All that a journal knows besides its entries. The newest header counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) disk: DiskId,
    pub(super) promised: Tenure,
    /// The entry before this segment's first. Whatever older segments hold after it is void.
    pub(super) after: LogId,
    /// Of all its entries.
    pub(super) tenure: Tenure,
}

/// A segment's first word, which ends with its format in two decimal digits.
const fn magic_of(format: u32) -> u64 {
    u64::from_be_bytes(*b"tpjrnl00") + (format / 10 * 256 + format % 10) as u64
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Every format has its checksum at the same place.
fn is_whole(segment: &[u8]) -> bool {
    let covered = 8 * (HEADER_WORDS - 1);
    word(segment, covered).is_some_and(|checksum| checksum == xxh3_64(&segment[..covered]))
}

impl Header {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let Self { disk, promised, after, tenure } = self;
        let [promised, before, tenure] =
            [promised, after.tenure, tenure].map(|tenure| [tenure.epoch, tenure.run]);
        let words =
            [[MAGIC, disk.0], promised, before, tenure].concat().into_iter().chain([after.number]);
        let mut bytes: Vec<u8> = words.flat_map(u64::to_be_bytes).collect();
        bytes.extend(xxh3_64(&bytes).to_be_bytes());
        bytes.resize(HEADER_BYTES, 0);
        bytes
    }

    pub(super) fn read(segment: &[u8]) -> Option<Self> {
        let bytes = segment.get(..HEADER_BYTES)?;
        let words: [u64; HEADER_WORDS] =
            std::array::from_fn(|n| word(bytes, 8 * n).unwrap_or_default());
        let [magic, disk, .., number, _] = words;
        let tenure = |n: usize| Tenure { epoch: words[n], run: words[n + 1] };
        let is_readable = (OLDEST_FORMAT..=FORMAT).any(|format| magic == magic_of(format));
        (is_readable && is_whole(bytes)).then(|| Self {
            disk: DiskId(disk),
            promised: tenure(2),
            after: LogId { tenure: tenure(4), number },
            tenure: tenure(6),
        })
    }

    /// The format of the segment that starts so, if it is a newer one. A header that is alone may be torn, and say anything.
    pub(super) fn newer_format(start: &[u8]) -> Option<u32> {
        let digits = start.strip_prefix(&MAGIC.to_be_bytes()[..6])?.get(..2)?;
        let found = str::from_utf8(digits).ok()?.parse().ok()?;
        (found > FORMAT && (start.len() > HEADER_BYTES || is_whole(start))).then_some(found)
    }

    /// No record of another journal or tenure passes for one of this segment's.
    fn seed(&self) -> u64 {
        self.disk.0 ^ self.tenure.run
    }

    pub(super) fn write_record(
        &self,
        buffer: &mut Vec<u8>,
        number: u64,
        follows_a_sync: bool,
        body: &[u8],
    ) {
        let start = buffer.len();
        buffer.extend(
            [0; 8].into_iter().chain(number.to_be_bytes()).chain((body.len() as u32).to_be_bytes()),
        );
        buffer.push(follows_a_sync.into());
        buffer.extend_from_slice(body);
        let checksum = xxh3_64_with_seed(&buffer[start + 8..], self.seed());
        buffer[start..start + 8].copy_from_slice(&checksum.to_be_bytes());
    }

    /// The length of the record with this number at the start of `bytes`, if it is there and sound.
    pub(super) fn record_length(&self, bytes: &[u8], number: u64) -> Option<usize> {
        let length =
            RECORD_HEAD_BYTES + u32::from_be_bytes(*bytes.get(16..)?.first_chunk()?) as usize;
        let covered = bytes.get(8..length).filter(|_| word(bytes, 8) == Some(number))?;
        (word(bytes, 0)? == xxh3_64_with_seed(covered, self.seed())).then_some(length)
    }

    /// Whether `tail`, which should start with the record `number` and does not, holds a later one that was written
    /// after a sync. Then it is damaged, and not just torn.
    pub(super) fn was_synced(&self, tail: &[u8], number: u64) -> bool {
        let possible = number + 1..=number + (tail.len() / RECORD_HEAD_BYTES) as u64;
        (1..tail.len()).map(|at| &tail[at..]).any(|rest| {
            let later = word(rest, 8).filter(|later| possible.contains(later));
            later.is_some_and(|later| {
                self.record_length(rest, later).is_some() && rest[RECORD_HEAD_BYTES - 1] == 1
            })
        })
    }
}
