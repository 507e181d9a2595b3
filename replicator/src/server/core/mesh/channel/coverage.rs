//! What one neighbour, the next server on a relayed path, does not have to be sent: the ranges that
//! it says it has, called its holding, and the ranges that are in flight to it.
//!
//! Both are kept for each subject, which is one ordered sequence of data, such as a stream's
//! history. A range stays in flight until the neighbour's holding covers it or no destination lacks
//! it. If the neighbour has processed the message and still does not hold the range, it has
//! declined it. A holding is an unsigned claim, so it must never be a reason to drop data. This
//! file only keeps the accounts, in memory.

use std::collections::BTreeMap;

use tidepost_wire::{Holding, Place, RangeSet, Subject};

use crate::server::core::mesh::storage::MAX_MESH_STREAMS;

/// The most subjects for which a neighbour's holding is remembered, which bounds memory.
pub(super) const MAX_HOLDINGS: usize = 2 * MAX_MESH_STREAMS;

/// Consecutive items of one subject that were sent in one message.
pub(super) struct SentRange {
    pub(super) from: Place,
    pub(super) to: Place,
    pub(super) bytes: u64,
    /// The message's number on its channel, from 1.
    pub(super) message: u64,
}

/// The ranges of each subject that a neighbour holds or has been sent.
#[derive(Default)]
pub(super) struct Coverage {
    /// The neighbour's holdings. Empty ones are left out.
    holdings: BTreeMap<Subject, Holding>,
    /// The unconfirmed ranges, in the order in which they were sent. No list is empty.
    in_flight: BTreeMap<Subject, Vec<SentRange>>,
}

impl Coverage {
    pub(super) fn holding(&self, subject: &Subject) -> Option<&Holding> {
        self.holdings.get(subject)
    }

    /// Replaces the neighbour's holding of a subject, and confirms the ranges that it covers.
    pub(super) fn set_holding(&mut self, subject: &Subject, holding: Holding) {
        if holding == Holding::default() {
            self.holdings.remove(subject);
        } else if self.holdings.len() < MAX_HOLDINGS || self.holdings.contains_key(subject) {
            let holding = Holding { ranges: holding.ranges.capped(), ..holding };
            self.holdings.insert(subject.clone(), holding);
        }
        self.forget_confirmed(subject, Place::default());
    }

    /// The ranges of a subject that the neighbour holds or has been sent.
    pub(super) fn covered(&self, subject: &Subject) -> RangeSet {
        let held = self.holding(subject).into_iter().flat_map(|holding| holding.ranges.iter());
        let sent = self.sent_ranges(subject).iter().map(|range| (range.from, range.to));
        RangeSet::from(held.chain(sent).collect::<Vec<_>>())
    }

    fn sent_ranges(&self, subject: &Subject) -> &[SentRange] {
        self.in_flight.get(subject).map_or(&[], Vec::as_slice)
    }

    /// The bytes in flight that a destination at `place` still needs.
    pub(super) fn bytes_in_flight(&self, subject: &Subject, place: Place) -> u64 {
        let needed = self.sent_ranges(subject).iter().filter(|range| range.to > place);
        needed.map(|range| range.bytes).sum()
    }

    pub(super) fn subjects_in_flight(&self) -> impl Iterator<Item = &Subject> {
        self.in_flight.keys()
    }

    pub(super) fn is_any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn record_sent(&mut self, subject: &Subject, sent: SentRange) {
        let ranges = self.in_flight.entry(subject.clone()).or_default();
        assert!(
            ranges.last().is_none_or(|last| last.message <= sent.message),
            "ranges are recorded in the order of their messages"
        );
        match ranges.last_mut() {
            Some(last) if last.message == sent.message && last.to == sent.from => {
                last.to = sent.to;
                last.bytes += sent.bytes;
            }
            _ => ranges.push(sent),
        }
    }

    /// Forgets each range in flight of which the neighbour holds all that lies after `passed`, the
    /// place that every destination has reached.
    pub(super) fn forget_confirmed(&mut self, subject: &Subject, passed: Place) {
        let Some(ranges) = self.in_flight.get_mut(subject) else { return };
        let holding = self.holdings.get(subject);
        let held_through =
            |from: Place| holding.map_or(from, |holding| holding.ranges.contiguous_end(from));
        ranges.retain(|range| held_through(range.from.max(passed)) < range.to);
        if ranges.is_empty() {
            self.in_flight.remove(subject);
        }
    }

    /// Whether any range of the first `processed` messages is still unconfirmed.
    pub(super) fn has_declined(&self, processed: u64) -> bool {
        self.in_flight.values().any(|ranges| ranges[0].message <= processed)
    }

    /// Whether any range in flight is in a later message than the first `processed`.
    pub(super) fn has_unprocessed(&self, processed: u64) -> bool {
        self.in_flight.values().flatten().any(|range| range.message > processed)
    }

    /// Forgets the unconfirmed ranges of the first `processed` messages, so that they are resent.
    pub(super) fn forget_declined(&mut self, processed: u64) {
        self.in_flight.retain(|_, ranges| {
            ranges.retain(|range| range.message > processed);
            !ranges.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::StreamId;

    use super::*;

    fn subject() -> Subject {
        Subject::History("hq".parse().unwrap(), StreamId::FIRST)
    }

    fn range(from: u64, to: u64) -> RangeSet {
        RangeSet::from(vec![(Place::after(from), Place::after(to))])
    }

    fn holding(from: u64, to: u64) -> Holding {
        Holding { ranges: range(from, to), ..Holding::default() }
    }

    /// The neighbour holds 0 to 10. Message 1 has 10 to 20, and message 2 has 20 to 30.
    fn two_messages() -> Coverage {
        let mut coverage = Coverage::default();
        coverage.set_holding(&subject(), holding(0, 10));
        for message in [1, 2] {
            let from = Place::after(message * 10);
            let to = Place::after(message * 10 + 10);
            coverage.record_sent(&subject(), SentRange { from, to, bytes: 100, message });
        }
        coverage
    }

    #[test]
    fn what_is_held_and_what_is_in_flight_are_both_covered() {
        let coverage = two_messages();
        assert_eq!(coverage.covered(&subject()), range(0, 30));
        assert_eq!(coverage.bytes_in_flight(&subject(), Place::after(0)), 200);
        assert_eq!(coverage.bytes_in_flight(&subject(), Place::after(20)), 100);
    }

    #[test]
    fn a_holding_confirms_only_whole_ranges() {
        let mut coverage = two_messages();
        coverage.set_holding(&subject(), holding(0, 25));
        assert_eq!(coverage.bytes_in_flight(&subject(), Place::after(0)), 100);
        assert!(!coverage.has_declined(1));
        assert!(coverage.has_declined(2));
    }

    #[test]
    fn a_declined_range_is_uncovered_and_a_later_one_is_not() {
        let mut coverage = two_messages();
        coverage.forget_declined(1);
        let covered = coverage.covered(&subject());
        assert_eq!(covered.contiguous_end(Place::after(0)), Place::after(10));
        assert_eq!(covered.contiguous_end(Place::after(20)), Place::after(30));
        assert!(coverage.has_unprocessed(1));
    }

    #[test]
    fn a_range_that_nobody_needs_is_forgotten() {
        let mut coverage = two_messages();
        coverage.forget_confirmed(&subject(), Place::after(30));
        assert!(!coverage.is_any_in_flight());
    }
}
