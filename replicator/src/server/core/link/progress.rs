//! How far a peer has acked the things that were sent to it in order on one connection.
//!
//! Every kind of traffic uses this one type, such as the connection's data bytes, messages of
//! stream history and the control frames of relays. Each counts its own units from zero, and each
//! ack is cumulative. An ack comes from the peer, so it may be old, repeated or for more than was
//! sent, and none of those changes anything. The type only counts, in memory.

use std::collections::VecDeque;

/// The items that are in flight to a peer, each with a `T` that the sender needs when it is acked.
#[derive(Debug)]
pub(crate) struct SendProgress<T> {
    /// The units that the peer has acked. It never falls, and is at most `end`.
    acked: u64,
    /// The units of all items that have been pushed.
    end: u64,
    /// The items that have not been popped, oldest first, each with the count at which it ends.
    in_flight: VecDeque<(u64, T)>,
}

/// An ack of more than was sent.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ImpossibleAck;

impl<T> Default for SendProgress<T> {
    fn default() -> Self {
        Self { acked: 0, end: 0, in_flight: VecDeque::new() }
    }
}

impl<T> SendProgress<T> {
    /// Adds an item that takes `units`, and gives the count at which it ends.
    pub(crate) fn push(&mut self, units: u64, item: T) -> u64 {
        assert!(units > 0, "an item of no units could never be told from an acked one");
        self.end += units;
        self.in_flight.push_back((self.end, item));
        self.end
    }

    /// Takes the peer's ack of the first `through` units, and gives the number that are newly
    /// acked.
    pub(crate) fn ack(&mut self, through: u64) -> Result<u64, ImpossibleAck> {
        if through > self.end {
            return Err(ImpossibleAck);
        }
        let newly_acked = through.saturating_sub(self.acked);
        self.acked += newly_acked;
        Ok(newly_acked)
    }

    /// Takes out the oldest item if all of it is acked. Callers do this after each ack.
    pub(crate) fn pop_acked(&mut self) -> Option<T> {
        let (_, item) = self.in_flight.pop_front_if(|(end, _)| *end <= self.acked)?;
        Some(item)
    }

    pub(crate) fn acked(&self) -> u64 {
        self.acked
    }

    /// The units pushed so far. For items of one unit, that is also the number of the next.
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    /// The number of items in flight.
    pub(crate) fn len(&self) -> usize {
        self.in_flight.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// The items in flight, oldest first.
    pub(crate) fn items(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.in_flight.iter().map(|(_, item)| item)
    }

    /// The item in flight that holds the unit after the first `count`, if there is one.
    pub(crate) fn item_after(&mut self, count: u64) -> Option<&mut T> {
        if count < self.acked {
            return None;
        }
        let index = self.in_flight.partition_point(|(end, _)| *end <= count);
        self.in_flight.get_mut(index).map(|(_, item)| item)
    }
}

impl SendProgress<()> {
    /// Counts one unit as sent, and keeps no item for it. This is for traffic whose acks no window
    /// waits for, where a peer that never acked would otherwise make the items pile up.
    pub(crate) fn count_one(&mut self) {
        self.end += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_items() -> SendProgress<char> {
        let mut progress = SendProgress::default();
        assert_eq!(
            [progress.push(10, 'a'), progress.push(1, 'b'), progress.push(5, 'c')],
            [10, 11, 16]
        );
        progress
    }

    #[test]
    fn an_item_leaves_only_when_all_of_it_is_acked() {
        let mut progress = three_items();
        assert_eq!(progress.ack(9), Ok(9));
        assert_eq!(progress.pop_acked(), None);
        assert_eq!(progress.ack(15), Ok(6));
        assert_eq!(
            [progress.pop_acked(), progress.pop_acked(), progress.pop_acked()],
            [Some('a'), Some('b'), None]
        );
        assert_eq!(progress.len(), 1);
    }

    #[test]
    fn an_old_or_impossible_ack_moves_nothing() {
        let mut progress = three_items();
        progress.ack(10).unwrap();
        assert_eq!(progress.ack(4), Ok(0));
        assert_eq!(progress.ack(17), Err(ImpossibleAck));
        assert_eq!(progress.acked(), 10);
    }

    #[test]
    fn a_count_finds_the_item_that_follows_it() {
        let mut progress = three_items();
        let found = [0, 9, 10, 11, 16].map(|count| progress.item_after(count).copied());
        assert_eq!(found, [Some('a'), Some('a'), Some('b'), Some('c'), None]);
        progress.ack(10).unwrap();
        assert_eq!(progress.item_after(9), None);
    }
}
