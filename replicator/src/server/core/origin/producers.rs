//! What a server knows of the idempotent producers that write through it, so that it can answer
//! them while the stream's *host*, which decides what commits, cannot be reached.
//!
//! A producer numbers its writes from 0 within an epoch, as in Kafka. This server, the writes'
//! *origin*, stores a row with each producer's epoch and next number, advances them when it queues
//! a write, and corrects them by the host's outcomes (committed, duplicate or rejected). That
//! knowledge may be stale, since the producer may also use other servers or the stream may have
//! been made anew. So it is used only to refuse a write or to call it a repeat, and a repeat is
//! still queued. Only the host decides what commits, and no record is lost.

use tidepost_queues::{OriginTables, OwnProducer, Result, Rows};
use tidepost_wire::{Incarnation, Outcome, Producer, Rejection, StreamRef};

/// One write of a producer, with what this server has stored about that producer.
pub(crate) struct KnownProducer<'a> {
    stream: &'a StreamRef,
    /// The producer's id, with the epoch and number of the write.
    write: Producer,
    /// The incarnation (one lifetime of the name) of the local copy of the stream, or the default
    /// if there is no copy.
    incarnation: Incarnation,
    /// How many deletes of the stream this server has submitted.
    deletes: u64,
    /// The stored row, or `None` if there is none from after the last of those deletes.
    row: Option<OwnProducer>,
}

impl<'a> KnownProducer<'a> {
    pub(crate) fn load(rows: &Rows, stream: &'a StreamRef, write: Producer) -> Result<Self> {
        let life = rows.stream_state(stream)?.life;
        let incarnation = life.map(|life| life.incarnation).unwrap_or_default();
        let deletes = rows.own_deletes(stream)?;
        let row =
            rows.own_producer(stream, incarnation, &write)?.filter(|row| row.deletes == deletes);
        Ok(Self { stream, write, incarnation, deletes, row })
    }

    /// The rejection that the host would give the write, going by what is known here. A producer
    /// that is not known here may have any epoch and number.
    pub(crate) fn predicted_rejection(&self) -> Option<Rejection> {
        let known = self.row?;
        let write = self.write;
        if write.epoch < known.epoch {
            // An epoch whose first write was rejected has fenced nobody.
            return (known.next != Some(0)).then_some(Rejection::StaleEpoch { epoch: known.epoch });
        }
        if write.epoch > known.epoch {
            return (write.seq > 0).then_some(Rejection::EpochNotFromZero);
        }
        let expected = known.next?;
        (write.seq > expected).then_some(Rejection::ProducerGap { expected })
    }

    /// Whether the row is tied to one incarnation of the stream. A stale epoch is then certain,
    /// because a producer's epoch only rises within an incarnation.
    pub(crate) fn knows_incarnation(&self) -> bool {
        self.incarnation != Incarnation::default()
    }

    /// Whether a number before this write's is missing because an accepted write did not commit,
    /// and is kept for an operator as a dead letter. The producer takes that write for done, and
    /// will not send it again.
    pub(crate) fn follows_dead_letter(&self) -> bool {
        let OwnProducer { next: Some(next), dead_through: Some(dead), .. } = self.row_for_epoch()
        else {
            return false;
        };
        next <= dead && next < self.write.seq
    }

    /// Whether a rejection has set the producer back to this write's number or before. A write of
    /// that number that is still queued will then meet a gap, so this one must be queued anew and
    /// not share that write's outcome.
    pub(crate) fn is_set_back(&self) -> bool {
        self.row_for_epoch().next.is_some_and(|next| next <= self.write.seq)
    }

    /// Advances the producer past the write, which has been queued, or has committed against the
    /// prediction. If the write is a repeat, this returns the producer's highest number instead.
    pub(crate) fn accept(self, tables: &mut OriginTables) -> Option<u64> {
        let known = self.row_for_epoch();
        if let Some(next) = known.next.filter(|next| self.write.seq < *next) {
            return Some(next - 1);
        }
        self.save(tables, OwnProducer { next: Some(self.write.seq.saturating_add(1)), ..known });
        None
    }

    /// Corrects the row by the outcome of a write that has not committed. `is_dead` says that the
    /// producer was not told of the outcome, and so will not send a rejected write again.
    pub(crate) fn correct(
        self,
        tables: &mut OriginTables,
        outcome: &Outcome,
        is_dead: bool,
    ) -> Result<()> {
        let known = self.row_for_epoch();
        match outcome {
            Outcome::Rejected(Rejection::StaleEpoch { epoch }) => {
                if self.row.is_none_or(|row| row.epoch < *epoch) {
                    self.save(
                        tables,
                        OwnProducer { epoch: *epoch, next: None, dead_through: None, ..known },
                    );
                }
            }
            // The producer has gone on to a later epoch here, and its numbers have begun anew.
            _ if self.row.is_some_and(|row| row.epoch > self.write.epoch) => {}
            Outcome::Committed(_) | Outcome::Duplicate(_) => {}
            Outcome::Resent { last_seq, .. } => {
                let next = known.next.max(Some(last_seq.saturating_add(1)));
                self.save(tables, OwnProducer { next, ..known });
            }
            Outcome::Rejected(rejection) => {
                if let Some(expected) = self.expected_after(rejection) {
                    self.set_back(tables, expected, is_dead)?;
                }
            }
        }
        Ok(())
    }

    /// The number that the host expects next in the write's epoch, going by its rejection. It is
    /// `None` if the row is to stay as it is.
    fn expected_after(&self, rejection: &Rejection) -> Option<u64> {
        match rejection {
            Rejection::ProducerGap { expected: expected @ 1.. } => Some(*expected),
            // Nothing shows that the host has the write's later epoch, so the known one stays.
            _ if self.row.is_some_and(|row| row.epoch < self.write.epoch) => None,
            Rejection::ProducerGap { .. }
            | Rejection::EpochNotFromZero
            | Rejection::NoStream
            | Rejection::Replaced => Some(0),
            _ => Some(self.write.seq),
        }
    }

    /// Sets the producer's next number back to `expected`, after the write was rejected.
    fn set_back(&self, tables: &mut OriginTables, expected: u64, is_dead: bool) -> Result<()> {
        let mut known = self.row_for_epoch();
        let mut missing = self.write;
        missing.seq = expected;
        // If the missing write is queued again, the producer has gone back already.
        if tables.unsettled_key(self.stream, missing.key())?.is_none() {
            known.next = Some(known.next.map_or(expected, |next| next.min(expected)));
        }
        if is_dead {
            known.dead_through = known.dead_through.max(Some(self.write.seq));
        }
        self.save(tables, known);
        Ok(())
    }

    /// The stored row if it is of the write's own epoch, and otherwise a blank row for that epoch.
    fn row_for_epoch(&self) -> OwnProducer {
        let epoch = self.write.epoch;
        let blank = OwnProducer { deletes: self.deletes, epoch, next: None, dead_through: None };
        self.row.filter(|row| row.epoch == epoch).unwrap_or(blank)
    }

    fn save(&self, tables: &mut OriginTables, row: OwnProducer) {
        tables.set_own_producer(self.stream, self.incarnation, &self.write, &row);
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::Tail;

    use super::*;
    use crate::server::core::base::testing::Fixture;

    /// An origin, seen through one producer of one stream.
    struct Origin {
        server: Fixture,
        stream: StreamRef,
    }

    impl Origin {
        /// An origin that has queued the writes 0, 1 and 2 of epoch 5.
        fn new() -> Self {
            let mut origin =
                Self { server: Fixture::new("south"), stream: "a@north".parse().unwrap() };
            for seq in 0..3 {
                assert_eq!(origin.accept(5, seq), None);
            }
            origin
        }

        fn known(&self, epoch: u64, seq: u64) -> KnownProducer<'_> {
            KnownProducer::load(&self.server.store, &self.stream, Producer::new(b"p", epoch, seq))
                .unwrap()
        }

        fn accept(&mut self, epoch: u64, seq: u64) -> Option<u64> {
            let known = KnownProducer::load(
                &self.server.store,
                &self.stream,
                Producer::new(b"p", epoch, seq),
            );
            known.unwrap().accept(&mut self.server.store.origin())
        }

        /// Takes an outcome of which the producer is not told.
        fn correct(&mut self, epoch: u64, seq: u64, outcome: Outcome) {
            let known = KnownProducer::load(
                &self.server.store,
                &self.stream,
                Producer::new(b"p", epoch, seq),
            );
            known.unwrap().correct(&mut self.server.store.origin(), &outcome, true).unwrap();
        }
    }

    #[test]
    fn gaps_and_old_epochs_are_predicted_and_repeats_are_known() {
        let mut origin = Origin::new();
        assert_eq!(origin.known(5, 3).predicted_rejection(), None);
        assert_eq!(
            origin.known(5, 4).predicted_rejection(),
            Some(Rejection::ProducerGap { expected: 3 })
        );
        assert_eq!(
            origin.known(4, 0).predicted_rejection(),
            Some(Rejection::StaleEpoch { epoch: 5 })
        );
        assert_eq!(origin.known(6, 0).predicted_rejection(), None);
        assert_eq!(origin.known(6, 1).predicted_rejection(), Some(Rejection::EpochNotFromZero));
        assert_eq!(origin.known(5, 1).predicted_rejection(), None);
        assert_eq!(origin.accept(5, 1), Some(2));
    }

    #[test]
    fn a_rejection_sets_the_producer_back_to_that_write() {
        let mut origin = Origin::new();
        origin.correct(5, 1, Outcome::Rejected(Rejection::NotGranted));
        assert_eq!(
            origin.known(5, 3).predicted_rejection(),
            Some(Rejection::ProducerGap { expected: 1 })
        );
        assert!(origin.known(5, 3).follows_dead_letter());
        assert!(origin.known(5, 1).is_set_back());
        assert!(!origin.known(5, 1).follows_dead_letter());
    }

    #[test]
    fn outcomes_show_what_the_producer_did_at_other_servers() {
        let mut origin = Origin::new();
        origin.correct(5, 2, Outcome::Resent { tail: Tail::default(), last_seq: 9 });
        assert_eq!(
            origin.known(5, 11).predicted_rejection(),
            Some(Rejection::ProducerGap { expected: 10 })
        );
        origin.correct(5, 2, Outcome::Rejected(Rejection::StaleEpoch { epoch: 8 }));
        assert_eq!(
            origin.known(5, 10).predicted_rejection(),
            Some(Rejection::StaleEpoch { epoch: 8 })
        );
        assert_eq!(origin.known(8, 40).predicted_rejection(), None);
    }

    #[test]
    fn a_late_rejection_from_an_old_epoch_changes_nothing() {
        let mut origin = Origin::new();
        origin.accept(6, 0);
        origin.correct(5, 2, Outcome::Rejected(Rejection::NotGranted));
        assert_eq!(
            origin.known(6, 2).predicted_rejection(),
            Some(Rejection::ProducerGap { expected: 1 })
        );
    }

    #[test]
    fn a_delete_of_the_stream_forgets_its_producers() {
        let mut origin = Origin::new();
        origin.server.store.origin().count_own_delete(&origin.stream).unwrap();
        assert_eq!(origin.known(1, 7).predicted_rejection(), None);
    }
}
