//! The parts of something ordered that a server holds.

use serde::{Deserialize, Deserializer, Serialize};

use crate::base::codec::at_most;
use crate::base::limits;
use crate::data::stream::Place;

/// Each is what lies after its first place and through its second. They rise, and do not touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(Place, Place)>")]
pub struct RangeSet(Vec<(Place, Place)>);

impl From<Vec<(Place, Place)>> for RangeSet {
    fn from(mut all: Vec<(Place, Place)>) -> Self {
        all.retain(|(from, to)| from < to);
        all.sort_unstable();
        all.dedup_by(|(from, to), (_, end)| {
            let joins = from <= end;
            *end = if joins { *to.max(end) } else { *end };
            joins
        });
        Self(all)
    }
}

impl RangeSet {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Place, Place)> + ExactSizeIterator {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, from: Place, to: Place) {
        *self = Self::from(self.iter().chain([(from, to)]).collect::<Vec<_>>());
    }

    pub fn remove(&mut self, from: Place, to: Place) {
        let sides = self.iter().flat_map(|(start, end)| [(start, end.min(from)), (start.max(to), end)]);
        *self = Self::from(sides.collect::<Vec<_>>());
    }

    /// How far they go on from `place` without a gap.
    pub fn reach(&self, place: Place) -> Place {
        self.iter().find(|(from, to)| (*from..*to).contains(&place)).map_or(place, |(_, to)| to)
    }

    /// The start of the first that begins after `place`.
    pub fn next_after(&self, place: Place) -> Option<Place> {
        self.iter().map(|(from, _)| from).find(|from| *from > place)
    }

    /// Reads no more than may be told.
    pub(crate) fn told<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        at_most::<{ limits::RANGES }, _, (Place, Place)>(deserializer).map(Self::from)
    }

    /// As many as may be told. Leaving some out only makes a neighbour send them again.
    pub fn capped(mut self) -> Self {
        self.0.truncate(limits::RANGES);
        self.0.shrink_to_fit();
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_agree_with_a_set_of_single_steps() {
        let (mut ranges, mut steps, mut seed) = (RangeSet::default(), [false; 24], 1u64);
        for _ in 0..2000 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let (from, length, adds) = ((seed >> 33) % 18, (seed >> 43) % 6, seed >> 63 == 0);
            steps[from as usize..(from + length) as usize].fill(adds);
            let (from, to) = (Place::after(from), Place::after(from + length));
            if adds {
                ranges.add(from, to)
            } else {
                ranges.remove(from, to)
            }
            for at in 0..steps.len() {
                let reach = at + steps[at..].iter().take_while(|held| **held).count();
                assert_eq!(ranges.reach(Place::after(at as u64)), Place::after(reach as u64));
            }
        }
    }
}
