//! A set of ranges of places, which records what parts of a sequence a server stores.
//!
//! Servers that relay data report such sets to each other, and each is then sent only what it
//! lacks. A place is a point between two deltas (writes), so the range `(from, to)` stands for the
//! deltas after `from` and through `to`. Every way to make a set, decoding included, normalises it,
//! so its ranges are always sorted, not empty and apart, whatever a peer sends.

use serde::{Deserialize, Deserializer, Serialize};

use crate::base::codec::at_most;
use crate::base::limits;
use crate::data::stream::Place;

/// A set of ranges `(from, to)`. The ranges are sorted, none is empty, and no two overlap or touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(Place, Place)>")]
pub struct RangeSet(Vec<(Place, Place)>);

impl From<Vec<(Place, Place)>> for RangeSet {
    /// Sorts the ranges, drops empty and reversed ones, and merges those that overlap or touch.
    fn from(mut ranges: Vec<(Place, Place)>) -> Self {
        ranges.retain(|(from, to)| from < to);
        ranges.sort_unstable();
        // `dedup_by` passes each range with the one kept before it, which absorbs it in place.
        ranges.dedup_by(|(from, to), (_, kept_to)| {
            let merges = from <= kept_to;
            if merges && to > kept_to {
                *kept_to = *to;
            }
            merges
        });
        debug_assert!(
            ranges.windows(2).all(|pair| pair[0].1 < pair[1].0),
            "ranges are sorted and apart"
        );
        Self(ranges)
    }
}

impl RangeSet {
    /// The ranges, in rising order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Place, Place)> + ExactSizeIterator {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds what lies after `from` and through `to`.
    pub fn add(&mut self, from: Place, to: Place) {
        *self = Self::from(self.iter().chain([(from, to)]).collect::<Vec<_>>());
    }

    /// Removes what lies after `from` and through `to`, which may split a range in two.
    pub fn remove(&mut self, from: Place, to: Place) {
        let sides =
            self.iter().flat_map(|(start, end)| [(start, end.min(from)), (start.max(to), end)]);
        *self = Self::from(sides.collect::<Vec<_>>());
    }

    /// The furthest place to which the set goes on from `place` without a gap. That is `place`
    /// itself if the set lacks what comes next.
    pub fn contiguous_end(&self, place: Place) -> Place {
        self.iter().find(|(from, to)| (*from..*to).contains(&place)).map_or(place, |(_, to)| to)
    }

    /// The start of the first range that begins after `place`.
    pub fn next_after(&self, place: Place) -> Option<Place> {
        self.iter().map(|(from, _)| from).find(|from| *from > place)
    }

    /// Decodes a set from a peer, and fails if it lists more than [`limits::RANGES`] ranges.
    pub(crate) fn deserialize_capped<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        at_most::<{ limits::RANGES }, _, (Place, Place)>(deserializer).map(Self::from)
    }

    /// The first [`limits::RANGES`] ranges, which is as many as a peer accepts. Leaving some out is
    /// safe: it only makes a neighbour send them again.
    pub fn capped(mut self) -> Self {
        self.0.truncate(limits::RANGES);
        self.0.shrink_to_fit();
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::codec::{decode, encode};

    #[test]
    fn a_set_agrees_with_an_array_of_flags() {
        let mut ranges = RangeSet::default();
        let mut flags = [false; 24];
        let mut seed = 1u64;
        for _ in 0..2000 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let from = (seed >> 33) % 18;
            let to = from + (seed >> 43) % 6;
            let adds = seed >> 63 == 0;
            flags[from as usize..to as usize].fill(adds);
            if adds {
                ranges.add(at(from), at(to));
            } else {
                ranges.remove(at(from), at(to));
            }
            for n in 0..flags.len() {
                let reach = n + flags[n..].iter().take_while(|is_set| **is_set).count();
                assert_eq!(ranges.contiguous_end(at(n as u64)), at(reach as u64));
            }
        }
    }

    fn at(index: u64) -> Place {
        Place::after(index)
    }

    fn set(ranges: &[(u64, u64)]) -> RangeSet {
        ranges.iter().map(|(from, to)| (at(*from), at(*to))).collect::<Vec<_>>().into()
    }

    fn listed(set: &RangeSet) -> Vec<(u64, u64)> {
        set.iter().map(|(from, to)| (from.index, to.index)).collect()
    }

    #[test]
    fn making_a_set_sorts_merges_and_drops_empty_ranges() {
        let mixed = set(&[(20, 30), (5, 5), (9, 7), (0, 2), (2, 4), (22, 25), (29, 31)]);
        assert_eq!(listed(&mixed), [(0, 4), (20, 31)]);
        assert!(!mixed.is_empty());
        assert!(set(&[(5, 5), (9, 7)]).is_empty());
    }

    #[test]
    fn adding_joins_the_ranges_that_it_touches() {
        let mut ranges = set(&[(0, 2), (4, 6), (9, 10)]);
        ranges.add(at(7), at(7));
        assert_eq!(listed(&ranges), [(0, 2), (4, 6), (9, 10)]);
        ranges.add(at(2), at(4));
        assert_eq!(listed(&ranges), [(0, 6), (9, 10)]);
    }

    #[test]
    fn removing_splits_shortens_or_drops_ranges() {
        let mut ranges = set(&[(0, 10), (12, 14), (16, 20)]);
        ranges.remove(at(3), at(3));
        ranges.remove(at(10), at(12));
        assert_eq!(listed(&ranges), [(0, 10), (12, 14), (16, 20)]);
        ranges.remove(at(3), at(5));
        ranges.remove(at(9), at(17));
        assert_eq!(listed(&ranges), [(0, 3), (5, 9), (17, 20)]);
        ranges.remove(Place::default(), Place::END);
        assert!(ranges.is_empty());
    }

    #[test]
    fn reach_stops_at_a_gap_and_next_after_finds_its_end() {
        let ranges = set(&[(2, 4), (6, 8)]);
        assert_eq!(
            [1, 2, 3, 4, 6, 9].map(|n| ranges.contiguous_end(at(n)).index),
            [1, 4, 4, 4, 8, 9]
        );
        let next = [1, 2, 5, 6].map(|n| ranges.next_after(at(n)));
        assert_eq!(next, [Some(at(2)), Some(at(6)), Some(at(6)), None]);
    }

    #[test]
    fn a_peer_decodes_a_capped_set_and_refuses_a_longer_one() {
        let pairs: Vec<_> = (0..=limits::RANGES as u64).map(|n| (2 * n, 2 * n + 1)).collect();
        let read = |ranges: &RangeSet| {
            RangeSet::deserialize_capped(&mut postcard::Deserializer::from_bytes(&encode(ranges)))
        };
        assert!(read(&set(&pairs)).is_err());
        assert_eq!(listed(&read(&set(&pairs).capped()).unwrap()), pairs[..limits::RANGES]);
    }

    #[test]
    fn decoding_normalises_the_ranges() {
        let bytes = encode(&vec![(at(4), at(6)), (at(9), at(8)), (at(0), at(4))]);
        assert_eq!(listed(&decode(&bytes).unwrap()), [(0, 6)]);
    }
}
