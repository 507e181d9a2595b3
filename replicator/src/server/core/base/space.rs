//! The free-space reserve on the disk, and the rules for what may still be written. This file only
//! does arithmetic on a measurement that it is given.
//!
//! New data is refused once free space is down to the reserve. Acks, commits and deletions need
//! space too, and they may use the reserve, so the queues of a full server can still drain.

use tidepost_wire::limits;

use crate::api::Refusal;

/// The smallest reserve, whatever the settings say.
pub const LEAST_RESERVE: u64 = 2 << 20;

/// The disk's free space at one moment, and what may be written to it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Space {
    /// The free bytes at the last measurement.
    free: u64,
    /// The bytes of the transactions that had not reached the disk at this moment.
    unwritten: u64,
    /// At least [`LEAST_RESERVE`].
    reserve: u64,
}

impl Space {
    pub(super) fn new(free: u64, unwritten: u64, min_free_disk: u64) -> Self {
        Self { free, unwritten, reserve: min_free_disk.max(LEAST_RESERVE) }
    }

    pub(crate) fn reserve(self) -> u64 {
        self.reserve
    }

    /// The bytes above the reserve, once all open transactions have been written.
    pub(crate) fn spare_bytes(self) -> u64 {
        self.free.saturating_sub(self.unwritten).saturating_sub(self.reserve)
    }

    /// Whether this much new data may be accepted. The last write that is accepted may reach into
    /// the first half of the reserve.
    pub(crate) fn has_room_for(self, bytes: u64) -> bool {
        self.spare_bytes() > 0 && bytes <= self.spare_bytes().saturating_add(self.reserve / 2)
    }

    /// Whether this much may be written to replace something larger. That may use the reserve.
    pub(crate) fn has_room_to_rewrite(self, bytes: u64) -> bool {
        self.free >= self.unwritten + bytes + LEAST_RESERVE / 2
    }

    /// Whether the writes that are kept only in case their host loses them should be dropped now,
    /// before the largest message would be refused.
    pub(crate) fn is_short(self) -> bool {
        self.spare_bytes() < self.reserve.max(limits::MESSAGE_BYTES as u64)
    }

    /// The answer to a write for which there is no room.
    pub(crate) fn refusal(self) -> Refusal {
        Refusal::DiskFull { free: self.free, reserve: self.reserve }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn unwritten_bytes_count_against_the_space_above_the_reserve() {
        assert_eq!(Space::new(100 * MIB, 30 * MIB, 50 * MIB).spare_bytes(), 20 * MIB);
        assert_eq!(Space::new(100 * MIB, 60 * MIB, 50 * MIB).spare_bytes(), 0);
        assert_eq!(Space::new(100 * MIB, 0, 0).spare_bytes(), 100 * MIB - LEAST_RESERVE);
    }

    #[test]
    fn only_the_last_write_reaches_into_the_reserve() {
        let nearly_full = Space::new(50 * MIB + 1, 0, 50 * MIB);
        assert!(nearly_full.has_room_for(25 * MIB + 1));
        assert!(!nearly_full.has_room_for(25 * MIB + 2));
        let full = Space::new(50 * MIB, 0, 50 * MIB);
        assert!(!full.has_room_for(1));
        assert!(full.has_room_to_rewrite(49 * MIB));
        assert!(!full.has_room_to_rewrite(49 * MIB + 1));
    }
}
