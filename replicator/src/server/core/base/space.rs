//! The disk's reserve and shares, and the rules for what may still be written. This file only does
//! arithmetic on a measurement that it is given.
//!
//! New data is refused once free space is down to the *reserve*. Acks, commits and deletions need
//! space too, and they may use the reserve, so the queues of a full server can still drain.
//!
//! What waits for one peer may by default take one *share*: a quarter of the disk, and no more than
//! is still available to everyone else. So each absent peer leaves at least half of the space that
//! it found, however many there are and whatever else fills the disk.

use tidepost_queues::DiskSpace;

use crate::api::{Refusal, Settings};

/// The smallest reserve, whatever the settings say.
pub const LEAST_RESERVE: u64 = 2 << 20;
/// The default reserve is a tenth of the disk, and at most this.
const LARGEST_DEFAULT_RESERVE: u64 = 256 << 20;
/// The smallest share, so that a peer which keeps up is not refused before the disk is full.
const LEAST_SHARE: u64 = 1 << 20;

/// The disk's free space at one moment, and what may be written to it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Space {
    /// The last measurement.
    disk: DiskSpace,
    /// The bytes of the transactions that had not reached the disk at this moment.
    unwritten: u64,
    /// The bytes of kept deltas, which are stored only in case their host loses them, and which
    /// give way to new data.
    reclaimable: u64,
    /// At least [`LEAST_RESERVE`].
    reserve: u64,
}

impl Space {
    pub(super) fn new(
        disk: DiskSpace,
        unwritten: u64,
        reclaimable: u64,
        min_free_disk: u64,
    ) -> Self {
        let default = (disk.size / 10).min(LARGEST_DEFAULT_RESERVE);
        let reserve = Settings::chosen(min_free_disk).unwrap_or(default).max(LEAST_RESERVE);
        Self { disk, unwritten, reclaimable, reserve }
    }

    pub(crate) fn reserve(self) -> u64 {
        self.reserve
    }

    /// The bytes above the reserve, once all open transactions have been written.
    pub(crate) fn spare_bytes(self) -> u64 {
        self.disk.free.saturating_sub(self.unwritten).saturating_sub(self.reserve)
    }

    /// The space as it will be once all that can give way to new data has done so.
    pub(crate) fn after_reclaiming(self) -> Self {
        let free = self.disk.free.saturating_add(self.reclaimable);
        Self { disk: DiskSpace { free, ..self.disk }, reclaimable: 0, ..self }
    }

    /// Whether the storage's cleaning is behind the writes, and may be about to free space.
    pub(crate) fn is_cleaning(self) -> bool {
        self.disk.is_cleaning
    }

    /// The bytes that new data can still take, including those that would give way to it.
    pub(crate) fn available_bytes(self) -> u64 {
        self.after_reclaiming().spare_bytes()
    }

    /// How much must be freed before `spare` bytes are left above the reserve.
    pub(crate) fn shortfall(self, spare: u64) -> u64 {
        let needed = self.reserve.saturating_add(self.unwritten).saturating_add(spare);
        needed.saturating_sub(self.disk.free)
    }

    /// The share while the disk is mostly empty.
    pub(crate) fn largest_share(self) -> u64 {
        (self.disk.size / 4).max(LEAST_SHARE)
    }

    /// The most that may wait for one peer, unless the operator has set a limit.
    pub(crate) fn share(self) -> u64 {
        self.available_bytes().clamp(LEAST_SHARE, self.largest_share())
    }

    /// Each one's part of a share that this many peers divide.
    pub(crate) fn share_among(self, peers: usize) -> u64 {
        (self.share() / peers.max(1) as u64).max(LEAST_SHARE)
    }

    /// The limit that a setting stands for: the operator's number, or by default the share.
    pub(crate) fn limit(self, setting: u64) -> u64 {
        Settings::chosen(setting).unwrap_or_else(|| self.share())
    }

    /// Whether less than one share of the disk is in use, so that even data which nothing needs may
    /// be stored.
    pub(crate) fn is_mostly_empty(self) -> bool {
        self.disk.size.saturating_sub(self.disk.free) < self.largest_share()
    }

    /// Whether less than one share of the disk is left for new data.
    pub(crate) fn is_short(self) -> bool {
        self.available_bytes() < self.largest_share()
    }

    /// Whether this much new data may be accepted. The last write that is accepted may reach into
    /// the first half of the reserve.
    pub(crate) fn has_room_for(self, bytes: u64) -> bool {
        self.spare_bytes() > 0 && bytes <= self.room_to_half_reserve()
    }

    /// The bytes that may be written before half of the reserve is used.
    pub(crate) fn room_to_half_reserve(self) -> u64 {
        self.disk.free.saturating_sub(self.unwritten).saturating_sub(self.reserve.div_ceil(2))
    }

    /// Whether this much may be written to replace something larger. That may use the reserve.
    pub(crate) fn has_room_to_rewrite(self, bytes: u64) -> bool {
        self.disk.free >= self.unwritten + bytes + LEAST_RESERVE / 2
    }

    /// The answer to a write for which there is no room.
    pub(crate) fn refusal(self) -> Refusal {
        Refusal::DiskFull { free: self.disk.free, reserve: self.reserve }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A disk of 1,000 MiB.
    fn space(free: u64, unwritten: u64, min_free_disk: u64) -> Space {
        Space::new(DiskSpace::new(free, 1000 * MIB), unwritten, 0, min_free_disk)
    }

    #[test]
    fn unwritten_bytes_count_against_the_space_above_the_reserve() {
        assert_eq!(space(100 * MIB, 30 * MIB, 50 * MIB).spare_bytes(), 20 * MIB);
        assert_eq!(space(100 * MIB, 60 * MIB, 50 * MIB).spare_bytes(), 0);
        assert_eq!(space(100 * MIB, 0, 0).spare_bytes(), 100 * MIB - LEAST_RESERVE);
    }

    #[test]
    fn only_the_last_write_reaches_into_the_reserve() {
        let nearly_full = space(50 * MIB + 1, 0, 50 * MIB);
        assert!(nearly_full.has_room_for(25 * MIB + 1));
        assert!(!nearly_full.has_room_for(25 * MIB + 2));
        let full = space(50 * MIB, 0, 50 * MIB);
        assert!(!full.has_room_for(1));
        assert!(full.has_room_to_rewrite(49 * MIB));
        assert!(!full.has_room_to_rewrite(49 * MIB + 1));
    }

    #[test]
    fn the_default_reserve_is_a_tenth_of_a_small_disk() {
        let reserve =
            |size| Space::new(DiskSpace::new(size, size), 0, 0, Settings::SHARE_OF_DISK).reserve();
        let reserves = [10 * MIB, 100 * MIB, 1 << 40].map(reserve);
        assert_eq!(reserves, [LEAST_RESERVE, 10 * MIB, 256 * MIB]);
    }

    #[test]
    fn a_share_shrinks_with_the_available_space_and_a_chosen_limit_does_not() {
        let limits = |free| {
            let space = space(free, 0, 50 * MIB);
            [Settings::SHARE_OF_DISK, 900 * MIB, 7].map(|setting| space.limit(setting))
        };
        assert_eq!(limits(1000 * MIB), [250 * MIB, 900 * MIB, 7]);
        assert_eq!(limits(150 * MIB), [100 * MIB, 900 * MIB, 7]);
        assert_eq!(limits(0), [LEAST_SHARE, 900 * MIB, 7]);
    }

    #[test]
    fn what_can_give_way_counts_for_the_share_but_is_not_room_yet() {
        let full = Space { reclaimable: 100 * MIB, ..space(40 * MIB, 0, 50 * MIB) };
        assert_eq!(full.share(), 90 * MIB);
        assert!(!full.has_room_for(1) && full.after_reclaiming().has_room_for(90 * MIB));
        assert_eq!(full.shortfall(5 * MIB), 15 * MIB);
    }
}
