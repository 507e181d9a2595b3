//! Checking a producer's epoch and number at its origin, so that it can be answered while its host is away.
//!
//! What is known here only ever refuses a write, or calls it a repeat. A repeat is queued like any other write, and
//! the host decides. So no record is lost if the producer has used other servers too, or the stream was made anew.

use tidepost_queues::{OriginTables, OwnProducer, Result, Rows};
use tidepost_wire::{Incarnation, Outcome, Producer, Rejection, StreamRef};

/// What this server knows of the producer of one write.
pub(crate) struct KnownProducer<'a> {
    stream: &'a StreamRef,
    write: Producer,
    life: Incarnation,
    deletes: u64,
    row: Option<OwnProducer>,
}

impl<'a> KnownProducer<'a> {
    pub(crate) fn load(rows: &Rows, stream: &'a StreamRef, write: Producer) -> Result<Self> {
        let life = rows.stream_state(stream)?.life.map(|life| life.incarnation).unwrap_or_default();
        let deletes = rows.own_deletes(stream)?;
        let row = rows.own_producer(stream, life, &write)?.filter(|row| row.deletes == deletes);
        Ok(Self { stream, write, life, deletes, row })
    }

    /// The rejection that the host would give the write. A producer that is not known here may have any number.
    pub(crate) fn predicted_rejection(&self) -> Option<Rejection> {
        let (known, write) = (self.row?, self.write);
        if write.epoch < known.epoch {
            // An epoch whose first write was rejected has fenced nobody.
            return (known.next != Some(0)).then_some(Rejection::StaleEpoch { epoch: known.epoch });
        }
        if write.epoch > known.epoch {
            return (write.seq > 0).then_some(Rejection::EpochNotFromZero);
        }
        known.next.filter(|next| write.seq > *next).map(|expected| Rejection::ProducerGap { expected })
    }

    /// Whether the row is tied to an incarnation of the stream. Within one, a producer's epoch only rises.
    pub(crate) fn knows_incarnation(&self) -> bool {
        self.life != Incarnation::default()
    }

    /// Whether a number before this write's is missing because a write that was accepted here has failed. Its
    /// producer takes that write for done, and will not send it again.
    pub(crate) fn follows_dead_letter(&self) -> bool {
        self.in_epoch()
            .dead_through
            .zip(self.in_epoch().next)
            .is_some_and(|(dead, next)| next <= dead && next < self.write.seq)
    }

    /// Whether a rejection has set the producer back to this write's number or before. A write of that number that is
    /// still queued will then meet a gap, so this one must not join it.
    pub(crate) fn is_set_back(&self) -> bool {
        self.in_epoch().next.is_some_and(|next| next <= self.write.seq)
    }

    /// Notes that the write is queued, or has committed despite an [objection](Self::objection). If its number has been used, it gives the producer's highest.
    pub(crate) fn accept(self, tables: &mut OriginTables) -> Option<u64> {
        let known = self.in_epoch();
        if let Some(next) = known.next.filter(|next| self.write.seq < *next) {
            return Some(next - 1);
        }
        self.save(tables, OwnProducer { next: Some(self.write.seq.saturating_add(1)), ..known });
        None
    }

    /// Notes that the write has not committed. `is_dead` tells whether its producer was not told so.
    pub(crate) fn correct(self, tables: &mut OriginTables, outcome: &Outcome, is_dead: bool) -> Result<()> {
        let (mut known, write) = (self.in_epoch(), self.write);
        let expected = match outcome {
            Outcome::Rejected(Rejection::StaleEpoch { epoch }) => {
                if self.row.is_none_or(|row| row.epoch < *epoch) {
                    self.save(tables, OwnProducer { epoch: *epoch, next: None, dead_through: None, ..known });
                }
                return Ok(());
            }
            // The producer has gone on to a later epoch here, and its numbers have begun anew.
            _ if self.row.is_some_and(|row| row.epoch > write.epoch) => return Ok(()),
            Outcome::Committed(_) | Outcome::Duplicate(_) => return Ok(()),
            Outcome::Resent { last_seq, .. } => {
                known.next = known.next.max(Some(last_seq.saturating_add(1)));
                self.save(tables, known);
                return Ok(());
            }
            Outcome::Rejected(Rejection::ProducerGap { expected: expected @ 1.. }) => *expected,
            // Nothing shows that the host has this later epoch, so the one that is known stays.
            Outcome::Rejected(_) if self.row.is_some_and(|row| row.epoch < write.epoch) => return Ok(()),
            Outcome::Rejected(
                Rejection::ProducerGap { .. } | Rejection::EpochNotFromZero | Rejection::NoStream | Rejection::Replaced,
            ) => 0,
            Outcome::Rejected(_) => write.seq,
        };
        // If the missing write has been sent again, the producer has rewound already, and this outcome is old news.
        let mut missing = write;
        missing.seq = expected;
        if tables.unsettled_key(self.stream, missing.key())?.is_none() {
            known.next = Some(known.next.map_or(expected, |next| next.min(expected)));
        }
        known.dead_through = known.dead_through.max(is_dead.then_some(write.seq));
        self.save(tables, known);
        Ok(())
    }

    /// What is known of the write's own epoch, which is nothing if the row is of another.
    fn in_epoch(&self) -> OwnProducer {
        let unknown = OwnProducer { deletes: self.deletes, epoch: self.write.epoch, next: None, dead_through: None };
        self.row.filter(|row| row.epoch == self.write.epoch).unwrap_or(unknown)
    }

    fn save(&self, tables: &mut OriginTables, row: OwnProducer) {
        tables.set_own_producer(self.stream, self.life, &self.write, &row);
    }
}
