//! The records that every system is given, and the check that they all came back.

use bytes::Bytes;

/// A record starts with its number, in this many digits.
const DIGITS: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// Random bytes other than a line feed, which do not compress.
    Binary,
    /// A JSON string of random characters, which compresses by a sixth at most.
    Json,
}

/// Records of one size, each followed by a line feed, or in JSON by a comma.
pub(crate) struct Records {
    size: usize,
    bytes: Bytes,
}

impl Records {
    pub(crate) fn new(format: Format, size: usize, count: usize) -> Self {
        let mut bytes = vec![0; count * (size + 1)];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for (number, record) in bytes.chunks_mut(size + 1).enumerate() {
            if format == Format::Json {
                record.iter_mut().for_each(|byte| *byte = b'#' + *byte % 92);
                record.iter_mut().for_each(|byte| *byte = if *byte == b'\\' { b' ' } else { *byte });
                (record[0], record[size - 1], record[size]) = (b'"', b'"', b',');
            } else {
                record.iter_mut().for_each(|byte| *byte = if *byte == b'\n' { 0 } else { *byte });
                record[size] = b'\n';
            }
            record[1..=DIGITS].copy_from_slice(format!("{number:0DIGITS$}").as_bytes());
        }
        Self { size, bytes: bytes.into() }
    }

    /// The first `count` of them.
    pub(crate) fn first(&self, count: usize) -> Self {
        Self { bytes: self.bytes.slice(..count * (self.size + 1)), ..*self }
    }

    pub(crate) fn count(&self) -> usize {
        self.bytes.len() / (self.size + 1)
    }

    /// Without the separators.
    pub(crate) fn payload_bytes(&self) -> u64 {
        (self.count() * self.size) as u64
    }

    pub(crate) fn get(&self, number: usize) -> Bytes {
        self.bytes.slice(number * (self.size + 1)..).slice(..self.size)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Bytes> {
        (0..self.count()).map(|number| self.get(number))
    }

    /// All of them with their separators, so many at a time.
    pub(crate) fn chunks(&self, records: usize) -> impl Iterator<Item = Bytes> {
        self.bytes.chunks(records * (self.size + 1)).map(|chunk| self.bytes.slice_ref(chunk))
    }
}

/// Checks count, order and content. Writers take the records in turn, and each one's must come back in its order.
pub(crate) struct Audit<'a> {
    records: &'a Records,
    /// The number that each writer's next record must have.
    next: Vec<usize>,
    seen: usize,
}

impl<'a> Audit<'a> {
    pub(crate) fn new(records: &'a Records, writers: usize) -> Self {
        Self { records, next: (0..writers).collect(), seen: 0 }
    }

    pub(crate) fn take(&mut self, record: &[u8]) {
        let number = record.get(1..=DIGITS).and_then(|digits| str::from_utf8(digits).ok()?.parse::<usize>().ok());
        let number = number.filter(|number| *number < self.records.count()).expect("a record came back changed");
        assert!(record == self.records.get(number), "a record came back changed");
        let writers = self.next.len();
        assert_eq!(number, self.next[number % writers], "a record is lost, repeated or out of order");
        self.next[number % writers] += writers;
        self.seen += 1;
    }

    pub(crate) fn seen(&self) -> usize {
        self.seen
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.seen == self.records.count()
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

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
