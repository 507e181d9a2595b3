//! The size of a queue or a log, as a count of deltas (writes) and of bytes.
//!
//! Each queue stores a running tally and updates it in the transaction that changes the queue,
//! because counting rows would mean reading them all. A tally also serves as a cursor in a log,
//! where it is the total of everything before that point.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// A number of deltas and the bytes that they take. Subtraction stops at zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub deltas: u64,
    pub bytes: u64,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { deltas: self.deltas + other.deltas, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Tally {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            deltas: self.deltas.saturating_sub(other.deltas),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Tally {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
