//! The records that a benchmark writes, and the audit of what it reads back.
//!
//! Every system is given the same seeded bytes, and each record carries its own number. A figure
//! counts only if the [`Audit`] saw each record once, unchanged and in its writer's order.

use bytes::Bytes;
use serde_json::value::RawValue;

/// The width of a record's number, which follows the record's first byte.
const DIGITS: usize = 9;

/// The content of the records.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// Random bytes other than a line feed, which do not compress.
    Binary,
    /// A JSON string of random characters, which compresses by a sixth at most.
    Json,
}

impl Format {
    pub(crate) fn content_type(self) -> &'static str {
        match self {
            Self::Binary => "application/octet-stream",
            Self::Json => "application/json",
        }
    }

    /// Turns records with their separators into the body of a request.
    pub(crate) fn body(self, chunk: Bytes) -> Bytes {
        match self {
            Self::Binary => chunk,
            Self::Json => [b"[", &chunk[..chunk.len() - 1], b"]"].concat().into(),
        }
    }
}

/// Records of one size in one buffer. Each is followed by a separator: a line feed, or in JSON a
/// comma.
pub(crate) struct Records {
    /// The bytes in a record, without its separator.
    size: usize,
    bytes: Bytes,
}

impl Records {
    /// Generates `count` records of `size` bytes, numbered from 0. `size` must leave room for the
    /// number and for two quotes, so it must be at least 11.
    pub(crate) fn new(format: Format, size: usize, count: usize) -> Self {
        let mut bytes = vec![0; count * (size + 1)];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for (number, record) in bytes.chunks_mut(size + 1).enumerate() {
            // The bytes become printable ASCII with no quote or backslash, so that none needs an
            // escape. A binary record only has to avoid the line feed that ends it.
            if format == Format::Json {
                for byte in record.iter_mut() {
                    *byte = b'#' + *byte % 92;
                }
                for byte in record.iter_mut() {
                    *byte = if *byte == b'\\' { b' ' } else { *byte };
                }
                record[0] = b'"';
                record[size - 1] = b'"';
                record[size] = b',';
            } else {
                for byte in record.iter_mut() {
                    *byte = if *byte == b'\n' { 0 } else { *byte };
                }
                record[size] = b'\n';
            }
            record[1..=DIGITS].copy_from_slice(format!("{number:0DIGITS$}").as_bytes());
        }
        Self { size, bytes: bytes.into() }
    }

    /// The first `count` records, without a copy.
    pub(crate) fn first(&self, count: usize) -> Self {
        Self { bytes: self.bytes.slice(..count * (self.size + 1)), ..*self }
    }

    pub(crate) fn count(&self) -> usize {
        self.bytes.len() / (self.size + 1)
    }

    /// The bytes of all records, without their separators.
    pub(crate) fn payload_bytes(&self) -> u64 {
        (self.count() * self.size) as u64
    }

    /// The record with this number, without its separator.
    pub(crate) fn get(&self, number: usize) -> Bytes {
        self.bytes.slice(number * (self.size + 1)..).slice(..self.size)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Bytes> {
        (0..self.count()).map(|number| self.get(number))
    }

    /// The records with a line feed after each, as in a file.
    pub(crate) fn as_lines(&self) -> Vec<u8> {
        let mut lines = self.bytes.to_vec();
        lines.chunks_mut(self.size + 1).for_each(|line| line[self.size] = b'\n');
        lines
    }

    /// The buffer in chunks of `records` records each, with their separators.
    pub(crate) fn chunks(&self, records: usize) -> impl Iterator<Item = Bytes> {
        self.bytes.chunks(records * (self.size + 1)).map(|chunk| self.bytes.slice_ref(chunk))
    }
}

/// Checks the count, order and content of what a reader gets. Of `n` writers, writer `w` wrote the
/// records `w`, `w + n` and so on, and those must come back in that order.
pub(crate) struct Audit<'a> {
    records: &'a Records,
    /// The number that each writer's next record must have.
    next: Vec<usize>,
    /// The records checked so far.
    seen: usize,
}

impl<'a> Audit<'a> {
    /// Starts an audit of `records`, which were divided among this many `writers`.
    pub(crate) fn new(records: &'a Records, writers: usize) -> Self {
        Self { records, next: (0..writers).collect(), seen: 0 }
    }

    /// Starts an audit that wants each of `records` once, in any order.
    pub(crate) fn unordered(records: &'a Records) -> Self {
        Self::new(records, records.count())
    }

    /// Checks the next record that was read, and panics unless it is its writer's next record,
    /// unchanged.
    pub(crate) fn take(&mut self, record: &[u8]) {
        let number = record
            .get(1..=DIGITS)
            .and_then(|digits| str::from_utf8(digits).ok()?.parse::<usize>().ok());
        let number = number
            .filter(|number| *number < self.records.count())
            .expect("a record came back changed");
        assert!(record == self.records.get(number), "a record came back changed");
        let writers = self.next.len();
        assert_eq!(
            number,
            self.next[number % writers],
            "a record is lost, repeated or out of order"
        );
        self.next[number % writers] += writers;
        self.seen += 1;
    }

    /// Checks the elements of a JSON array.
    pub(crate) fn take_array(&mut self, array: &[u8]) {
        let records: Vec<&RawValue> = serde_json::from_slice(array).unwrap();
        records.iter().for_each(|record| self.take(record.get().as_bytes()));
    }

    /// Checks records that each end in a line feed.
    pub(crate) fn take_lines(&mut self, lines: &[u8]) {
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            self.take(&line[..line.len() - 1]);
        }
    }

    #[cfg(feature = "brokers")]
    pub(crate) fn seen(&self) -> usize {
        self.seen
    }

    /// Whether every record has come back.
    pub(crate) fn is_whole(&self) -> bool {
        self.seen == self.records.count()
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    /// Whether an audit accepts the records in this order, after `change` has altered each.
    fn passes(writers: usize, order: &[usize], change: impl Fn(&mut Vec<u8>)) -> bool {
        let records = Records::new(Format::Binary, 32, 4);
        let mut audit = Audit::new(&records, writers);
        let read = catch_unwind(AssertUnwindSafe(|| {
            for number in order {
                let mut record = records.get(*number).to_vec();
                change(&mut record);
                audit.take(&record);
            }
        }));
        read.is_ok() && audit.is_whole()
    }

    #[test]
    fn the_audit_finds_what_is_lost_repeated_reordered_or_changed() {
        assert!(passes(1, &[0, 1, 2, 3], |_| {}) && passes(2, &[1, 0, 3, 2], |_| {}));
        for order in [&[0, 1, 2][..], &[0, 2, 3], &[0, 1, 1, 2], &[0, 1, 2, 3, 3], &[2, 1, 0, 3]] {
            assert!(!passes(1, order, |_| {}) && !passes(2, order, |_| {}), "{order:?}");
        }
        assert!(!passes(1, &[0, 1, 2, 3], |record| record[20] ^= 1));
    }
}
