//! Dead letters: rejected deltas that nobody was waiting for, kept whole at their origin.
//!
//! Each host's letters are in the order in which they were settled, which is the order in which they
//! were accepted. So requeueing them from the front keeps their order.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Delta, DeltaId, Rejection, Run, ServerName, Slot, StreamRef};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::DeadLetterTables;
use crate::engine::payload::{Extent, Owner};
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// Why a delta is a dead letter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeadCause {
    Rejected(Rejection),
    /// Its host was removed before it gave an outcome, or has lost that.
    Abandoned {
        may_have_been_sent: bool,
    },
    /// It was never sent, and an operator dropped another delta of its damaged batch.
    Damaged,
    /// It had committed on a branch of its stream that a repair gave up.
    Forked,
    /// The same, but the peer had trimmed part of the history that stayed, which may have had it too.
    PerhapsForked,
}

impl DeadCause {
    /// Whether a repair made it.
    pub fn is_of_a_fork(&self) -> bool {
        matches!(self, Self::Forked | Self::PerhapsForked)
    }
}

impl fmt::Display for DeadCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(rejection) => rejection.fmt(f),
            Self::Damaged => {
                f.write_str("it was damaged on the disk here before it was sent; submit it again from its source")
            }
            Self::Forked => {
                f.write_str("it was on the branch of a fork that a repair gave up; requeue it to append it again")
            }
            Self::PerhapsForked => f.write_str("a repair gave it up with the branch of a fork, and a trim hides whether the history that stayed has it too"),
            Self::Abandoned { may_have_been_sent: true } => f.write_str("its outcome is unknown, since its host was removed or has lost the receipt; it may have committed there"),
            Self::Abandoned { may_have_been_sent: false } => f.write_str("its host was removed while its outcome was unknown; it was never sent"),
        }
    }
}

/// A delta that was rejected, or given up with its host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    /// Counts all the dead letters that this server has made, from 0.
    pub number: u64,
    pub id: DeltaId,
    pub stream: StreamRef,
    pub cause: DeadCause,
    /// When it was accepted.
    pub time: SteadyTime,
    /// A copy of its own, as a run of one, so that it keeps no sent log from being removed.
    payload: Extent,
    /// The payload is instead the damaged batch that held it, which it does not own.
    is_damaged: bool,
}

impl DeadLetter {
    /// Its own copy, if it has one.
    pub(crate) fn payload(&self) -> Option<Extent> {
        (!self.is_damaged).then_some(self.payload)
    }

    pub fn tally(&self) -> Tally {
        Tally { deltas: 1, bytes: if self.is_damaged { 0 } else { self.payload.length() } }
    }
}

/// The dead letters of one host, while it has any.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadQueue {
    pub host: ServerName,
    pub tally: Tally,
    /// No letter has a lower number. A scan from zero would wade through every deletion.
    start: u64,
}

fn letters(host: &ServerName) -> Key<DeadLetter> {
    Key::new(Table::Dead).server(host)
}

fn place_of(id: DeltaId) -> Key<(ServerName, u64)> {
    Key::new(Table::DeadIds).delta(id)
}

fn queues() -> Key<DeadQueue> {
    Key::new(Table::DeadQueues)
}

/// The number below which a host's letters have been reported. The row goes with its last letter.
fn reported(host: &ServerName) -> Key<u64> {
    Key::new(Table::DeadReported).server(host)
}

impl Rows {
    /// The lowest number that a letter of `host` can have if no drain has reported it.
    pub fn first_unreported_letter(&self, host: &ServerName) -> Result<u64> {
        Ok(self.get(reported(host))?.unwrap_or(0))
    }

    /// The first `limit` letters of `host` that have these numbers.
    pub fn dead_letters(&self, host: &ServerName, numbers: Range<u64>, limit: usize) -> Result<Vec<DeadLetter>> {
        let Some(DeadQueue { start, .. }) = self.get(queues().server(host))? else {
            return Ok(Vec::new());
        };
        self.scan(letters(host).number(numbers.start.max(start))..letters(host).number(numbers.end), limit)
    }

    pub fn oldest_dead_letter(&self, host: &ServerName) -> Result<DeadLetter> {
        let oldest = self.dead_letters(host, 0..u64::MAX, 1)?.pop();
        oldest.ok_or_else(|| StoreError::damaged(format_args!("the dead letters for {host}")))
    }

    pub fn dead_letter(&self, id: DeltaId) -> Result<Option<DeadLetter>> {
        self.get(place_of(id))?.map_or(Ok(None), |(host, number)| self.get(letters(&host).number(number)))
    }

    pub fn read_dead_letter(&self, letter: &DeadLetter) -> Result<Delta> {
        if letter.is_damaged {
            return Err(StoreError::damaged(letter.payload));
        }
        self.decoded(&letter.payload, |bytes| match Run::from_bytes(&bytes).ok().and_then(|mut run| run.slots.pop()) {
            Some(Slot::Delta(delta)) => Ok(*delta),
            _ => Err(()),
        })
    }

    /// The dead letters that `host` rejected.
    pub fn dead_tally(&self, host: &ServerName) -> Result<Tally> {
        Ok(self.get(queues().server(host))?.map(|queue| queue.tally).unwrap_or_default())
    }

    /// Those of every host, whether or not it is still a peer.
    pub fn dead_queues(&self) -> Result<Vec<DeadQueue>> {
        self.scan(queues().all(), usize::MAX)
    }
}

impl Store {
    /// The number that the next dead letter gets.
    pub fn dead_letters_made(&self) -> u64 {
        self.meta.dead_letters_made
    }
}

impl DeadLetterTables<'_> {
    pub fn add_dead_letter(
        &mut self,
        id: DeltaId,
        stream: StreamRef,
        delta: &Delta,
        cause: DeadCause,
        time: SteadyTime,
    ) -> Result<()> {
        let slots = vec![Slot::Delta(Box::new(delta.clone()))];
        let run = Run { stream: stream.name.clone(), first: id.number, slots };
        let (payload, number) =
            (self.put_payload(Owner::DeadLetters, &run.to_bytes())?, self.store.meta.dead_letters_made);
        self.push_dead_letter(DeadLetter { number, id, stream, cause, time, payload, is_damaged: false })
    }

    /// The same for a delta that cannot be read from `batch`.
    pub fn add_damaged_letter(
        &mut self,
        id: DeltaId,
        stream: StreamRef,
        batch: Extent,
        cause: DeadCause,
        time: SteadyTime,
    ) -> Result<()> {
        let number = self.store.meta.dead_letters_made;
        self.push_dead_letter(DeadLetter { number, id, stream, cause, time, payload: batch, is_damaged: true })
    }

    fn push_dead_letter(&mut self, letter: DeadLetter) -> Result<()> {
        let (host, number, id) = (letter.stream.host.clone(), letter.number, letter.id);
        self.store.meta.dead_letters_made += 1;
        let new = || DeadQueue { host: host.clone(), tally: Tally::default(), start: number };
        let mut queue = self.get(queues().server(&host))?.unwrap_or_else(new);
        queue.tally += letter.tally();
        self.put(queues().server(&host), &queue);
        self.put(letters(&host).number(number), &letter);
        self.put(place_of(id), &(host, number));
        Ok(())
    }

    /// Takes note that the letters with numbers below `end` have been reported, those of one host or of all.
    pub fn mark_letters_reported(&mut self, only: Option<&ServerName>, end: u64) -> Result<()> {
        // A letter that has yet to be made cannot have been reported.
        let end = end.min(self.store.meta.dead_letters_made);
        for DeadQueue { host, .. } in self.dead_queues()? {
            if only.is_none_or(|only| *only == host) && self.first_unreported_letter(&host)? < end {
                self.put(reported(&host), &end);
            }
        }
        Ok(())
    }

    /// After some of these, [`find_oldest_dead_letters`](crate::Tables::find_oldest_dead_letters) is due in the same transaction.
    pub fn remove_dead_letter(&mut self, letter: &DeadLetter) -> Result<()> {
        let host = &letter.stream.host;
        match self.get(queues().server(host))? {
            Some(queue) if queue.tally.deltas > 1 => {
                self.put(queues().server(host), &DeadQueue { tally: queue.tally - letter.tally(), ..queue });
            }
            _ => {
                self.delete(queues().server(host));
                self.delete(reported(host));
            }
        }
        self.delete(letters(host).number(letter.number));
        self.delete(place_of(letter.id));
        if letter.is_damaged { Ok(()) } else { self.release_payload(&letter.payload) }
    }

    /// Removes the letters of a branch that was given up, for deltas that the other branch has too.
    pub fn remove_fork_letters(&mut self, host: &ServerName, ids: impl IntoIterator<Item = DeltaId>) -> Result<()> {
        if self.store.meta.forks == 0 || self.dead_tally(host)?.deltas == 0 {
            return Ok(());
        }
        for id in ids {
            if let Some(letter) = self.dead_letter(id)?.filter(|letter| letter.cause.is_of_a_fork()) {
                self.remove_dead_letter(&letter)?;
            }
        }
        self.find_oldest_dead_letters()
    }

    /// Moves the start of each queue past the letters that have been removed.
    pub fn find_oldest_dead_letters(&mut self) -> Result<()> {
        for queue in self.dead_queues()? {
            let start = self.oldest_dead_letter(&queue.host)?.number;
            if start != queue.start {
                self.put(queues().server(&queue.host), &DeadQueue { start, ..queue });
            }
        }
        Ok(())
    }
}
