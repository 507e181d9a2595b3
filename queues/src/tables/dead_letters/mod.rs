//! Dead letters: accepted deltas (writes) that did not commit, kept whole for an operator to
//! requeue or drop.
//!
//! A delta becomes one if its *host*, the server that orders its stream, rejects it while no client
//! is waiting. It also does if its outcome can never be known, or if it was on the losing branch of
//! a *fork*, two conflicting histories of one stream.
//!
//! There is one queue for each host. Letters are numbered as they are made, which for rejections is
//! the order of acceptance, so requeueing from the front keeps that order. Each queue's row counts
//! exactly its letters. These tables are written through `DeadLetterTables`.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Delta, DeltaId, Rejection, Run, ServerName, Slot, StreamRef};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::DeadLetterTables;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// Why a delta is a dead letter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeadCause {
    /// The host rejected the delta.
    Rejected(Rejection),
    /// The delta's host was removed before it gave an outcome, or has lost the outcome.
    Abandoned { may_have_been_sent: bool },
    /// The delta was never sent, and an operator dropped another delta of its damaged batch.
    Damaged,
    /// The delta had committed on a branch of its stream that a repair gave up.
    Forked,
    /// The delta had committed on a branch that a repair gave up, but the history that stayed is
    /// partly trimmed and may have the delta too.
    PerhapsForked,
    /// The delta had committed before this server, its host, lost data. It has no place in the
    /// history that came back.
    Stranded,
}

impl DeadCause {
    /// Whether the repair of a fork made the letter.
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
            Self::Stranded => f.write_str(
                "it had committed before this server lost data, and has no place in the history \
                 that came back; readers may have had it, so requeueing it needs --force",
            ),
            Self::PerhapsForked => f.write_str("a repair gave it up with the branch of a fork, and a trim hides whether the history that stayed has it too"),
            Self::Abandoned { may_have_been_sent: true } => f.write_str("its outcome is unknown, since its host was removed or has lost the receipt; it may have committed there"),
            Self::Abandoned { may_have_been_sent: false } => f.write_str("its host was removed while its outcome was unknown; it was never sent"),
        }
    }
}

/// An accepted delta that did not commit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The letter's number among all that this server has made, from 0.
    pub number: u64,
    pub id: DeltaId,
    pub stream: StreamRef,
    pub cause: DeadCause,
    /// When the delta was accepted.
    pub time: SteadyTime,
    /// The delta, encoded as a run of one. It is a copy, so that the letter does not keep a whole
    /// file of the outbound queue on disk.
    payload: Extent,
    /// Whether `payload` is instead the damaged batch that held the delta, which the letter does
    /// not own.
    is_damaged: bool,
}

impl DeadLetter {
    /// The location of the letter's run, or of the damaged batch that held it.
    pub(crate) fn extent(&self) -> Extent {
        self.payload
    }

    /// The letter's own copy of its delta, or `None` if the delta was damaged.
    pub(crate) fn payload(&self) -> Option<Extent> {
        (!self.is_damaged).then_some(self.payload)
    }

    /// What the letter adds to the size of its queue.
    pub fn tally(&self) -> Tally {
        Tally { deltas: 1, bytes: if self.is_damaged { 0 } else { self.payload.length() } }
    }
}

/// The summary of one host's dead letters. The row exists only while the host has any.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadQueue {
    pub host: ServerName,
    pub tally: Tally,
    /// No letter of this host has a lower number. A scan from zero would have to pass the tombstone
    /// of every removed letter.
    start: u64,
}

/// The prefix of a host's letters, each keyed by its number.
fn letters(host: &ServerName) -> Key<DeadLetter> {
    Key::new(Table::Dead).server(host)
}

/// The key of the row that gives the host and the number of a delta's letter.
fn id_key(id: DeltaId) -> Key<(ServerName, u64)> {
    Key::new(Table::DeadIds).delta(id)
}

fn queues() -> Key<DeadQueue> {
    Key::new(Table::DeadQueues)
}

/// The key of the number below which `tidepost queue drain` has reported a host's letters. The row
/// is deleted with the host's last letter.
fn reported(host: &ServerName) -> Key<u64> {
    Key::new(Table::DeadReported).server(host)
}

impl Rows {
    /// The number from which the letters of `host` have not been reported by a drain.
    pub fn first_unreported_letter(&self, host: &ServerName) -> Result<u64> {
        Ok(self.get(reported(host))?.unwrap_or(0))
    }

    /// The first `limit` letters of `host` that have these numbers.
    pub fn dead_letters(
        &self,
        host: &ServerName,
        numbers: Range<u64>,
        limit: usize,
    ) -> Result<Vec<DeadLetter>> {
        let Some(DeadQueue { start, .. }) = self.get(queues().server(host))? else {
            return Ok(Vec::new());
        };
        self.scan(
            letters(host).number(numbers.start.max(start))..letters(host).number(numbers.end),
            limit,
        )
    }

    /// The first letter of `host`, which must have one.
    pub fn oldest_dead_letter(&self, host: &ServerName) -> Result<DeadLetter> {
        let oldest = self.dead_letters(host, 0..u64::MAX, 1)?.pop();
        oldest.ok_or_else(|| StoreError::damaged(format_args!("the dead letters for {host}")))
    }

    /// The letter for the delta `id`, if there is one.
    pub fn dead_letter(&self, id: DeltaId) -> Result<Option<DeadLetter>> {
        self.get(id_key(id))?
            .map_or(Ok(None), |(host, number)| self.get(letters(&host).number(number)))
    }

    /// Reads a letter's delta. This fails for a letter whose delta was damaged.
    pub fn read_dead_letter(&self, letter: &DeadLetter) -> Result<Delta> {
        if letter.is_damaged {
            return Err(StoreError::damaged(letter.payload));
        }
        self.decoded(&letter.payload, |bytes| {
            match Run::from_bytes(&bytes).ok().and_then(|mut run| run.slots.pop()) {
                Some(Slot::Delta(delta)) => Ok(*delta),
                _ => Err(()),
            }
        })
    }

    /// The number and the size of the dead letters for `host`.
    pub fn dead_tally(&self, host: &ServerName) -> Result<Tally> {
        Ok(self.get(queues().server(host))?.map(|queue| queue.tally).unwrap_or_default())
    }

    /// The queues of all hosts that have dead letters, whether or not they are still peers.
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
    /// Stores a copy of `delta` as the newest letter of its stream's host. `time` is when the delta
    /// was accepted.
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
        let payload = self.put_payload(PayloadOwner::DeadLetters, &run.to_bytes())?;
        let number = self.store.meta.dead_letters_made;
        self.push_dead_letter(DeadLetter {
            number,
            id,
            stream,
            cause,
            time,
            payload,
            is_damaged: false,
        })
    }

    /// Adds a letter for a delta that cannot be read from the payload `batch`. Such a letter can be
    /// listed and dropped, but not requeued.
    pub fn add_damaged_letter(
        &mut self,
        id: DeltaId,
        stream: StreamRef,
        batch: Extent,
        cause: DeadCause,
        time: SteadyTime,
    ) -> Result<()> {
        let number = self.store.meta.dead_letters_made;
        self.push_dead_letter(DeadLetter {
            number,
            id,
            stream,
            cause,
            time,
            payload: batch,
            is_damaged: true,
        })
    }

    /// Stores a letter that has the next number, and counts it in its host's queue.
    fn push_dead_letter(&mut self, letter: DeadLetter) -> Result<()> {
        let host = letter.stream.host.clone();
        let number = letter.number;
        let id = letter.id;
        assert_eq!(number, self.dead_letters_made(), "letters are numbered in order");
        self.store.meta.dead_letters_made += 1;
        let new = || DeadQueue { host: host.clone(), tally: Tally::default(), start: number };
        let mut queue = self.get(queues().server(&host))?.unwrap_or_else(new);
        queue.tally += letter.tally();
        self.put(queues().server(&host), &queue);
        self.put(letters(&host).number(number), &letter);
        self.put(id_key(id), &(host, number));
        Ok(())
    }

    /// Records that the letters numbered below `end` have been reported, for the host `only` or for
    /// all.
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

    /// Deletes a letter and frees its payload. After removing any, call
    /// [`Self::find_oldest_dead_letters`] in the same transaction.
    pub fn remove_dead_letter(&mut self, letter: &DeadLetter) -> Result<()> {
        let host = &letter.stream.host;
        match self.get(queues().server(host))? {
            Some(queue) if queue.tally.deltas > 1 => {
                self.put(
                    queues().server(host),
                    &DeadQueue { tally: queue.tally - letter.tally(), ..queue },
                );
            }
            _ => {
                self.delete(queues().server(host));
                self.delete(reported(host));
            }
        }
        self.delete(letters(host).number(letter.number));
        self.delete(id_key(letter.id));
        self.store.request_erasure();
        if letter.is_damaged { Ok(()) } else { self.release_payload(&letter.payload) }
    }

    /// Removes any letters that a repair made for these deltas, which the surviving branch turns
    /// out to have too.
    pub fn remove_fork_letters(
        &mut self,
        host: &ServerName,
        ids: impl IntoIterator<Item = DeltaId>,
    ) -> Result<()> {
        if self.store.meta.forks == 0 || self.dead_tally(host)?.deltas == 0 {
            return Ok(());
        }
        for id in ids {
            if let Some(letter) = self.dead_letter(id)?.filter(|letter| letter.cause.is_of_a_fork())
            {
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
