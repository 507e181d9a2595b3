//! A column of numbers in which a repeated value is stored once, with its count.
//!
//! Folded receipts store each of their fields as one column, mostly as the differences between
//! neighbours. A regular field then takes a few bytes in all, and an irregular one about a byte for
//! each value. A difference may wrap around, so numbers just below 2⁶⁴ are as short as small ones.

use serde::{Deserialize, Serialize};

/// The stored column. Each token is a value in zigzag form, shifted left by one bit. If that low
/// bit is set, the next token is the number of times that the value occurs.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Column(Vec<u128>);

/// A column that is being written.
#[derive(Default)]
pub(super) struct ColumnWriter {
    /// Each value with its count. Neighbours have different values.
    repeats: Vec<(u64, u64)>,
}

impl ColumnWriter {
    pub(super) fn push(&mut self, value: u64) {
        match self.repeats.last_mut() {
            Some((last, count)) if *last == value => *count += 1,
            _ => self.repeats.push((value, 1)),
        }
    }

    /// Adds the difference of `value` from `previous`, which then becomes `value`.
    pub(super) fn push_after(&mut self, previous: &mut u64, value: u64) {
        self.push(value.wrapping_sub(*previous));
        *previous = value;
    }

    pub(super) fn finish(self) -> Column {
        let mut tokens = Vec::with_capacity(self.repeats.len());
        for (value, count) in self.repeats {
            let zigzag = (value << 1) ^ 0u64.wrapping_sub(value >> 63);
            tokens.push(u128::from(zigzag) << 1 | u128::from(count > 1));
            if count > 1 {
                tokens.push(count.into());
            }
        }
        Column(tokens)
    }
}

/// A column that is being read.
pub(super) struct ColumnReader {
    tokens: std::vec::IntoIter<u128>,
    value: u64,
    /// How often `value` is still to be given.
    left: u128,
}

impl ColumnReader {
    pub(super) fn new(Column(tokens): Column) -> Self {
        Self { tokens: tokens.into_iter(), value: 0, left: 0 }
    }

    /// The next value, or `None` at the end.
    pub(super) fn take(&mut self) -> Option<u64> {
        if self.left == 0 {
            let token = self.tokens.next()?;
            let zigzag = u64::try_from(token >> 1).ok()?;
            self.value = (zigzag >> 1) ^ 0u64.wrapping_sub(zigzag & 1);
            self.left = if token & 1 == 1 { self.tokens.next()? } else { 1 };
        }
        self.left = self.left.checked_sub(1)?;
        Some(self.value)
    }

    /// Reads what [`ColumnWriter::push_after`] wrote.
    pub(super) fn take_after(&mut self, previous: &mut u64) -> Option<u64> {
        *previous = previous.wrapping_add(self.take()?);
        Some(*previous)
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::encode;

    use super::*;

    fn column(values: impl IntoIterator<Item = u64>) -> Column {
        let mut writer = ColumnWriter::default();
        values.into_iter().for_each(|value| writer.push(value));
        writer.finish()
    }

    #[test]
    fn extreme_values_come_back_as_they_were() {
        let values = [0, 0, 1, u64::MAX, u64::MAX, 1 << 63, (1 << 63) - 1, 7];
        let mut reader = ColumnReader::new(column(values));
        assert!(std::iter::from_fn(|| reader.take()).eq(values));
    }

    #[test]
    fn repeats_and_small_differences_take_few_bytes() {
        assert_eq!(encode(&column([5; 1000]))[..], [2, 21, 0xe8, 0x07]);
        assert_eq!(encode(&column([1, 1u64.wrapping_neg()]))[..], [2, 4, 2]);
    }
}
