//! Dead letters: rejected deltas that nobody was waiting for, kept whole at their origin.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Delta, DeltaId, Rejection, Run, ServerName, Slot, StreamRef, Timestamp};

use crate::table::{Key, Table};
use crate::{Extent, Owner, Result, Rows, Store, Tally};

/// A rejected delta.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    pub id: DeltaId,
    pub stream: StreamRef,
    pub reason: Rejection,
    /// When it was accepted.
    pub time: Timestamp,
    /// A copy of its own, as a run of one, so that it keeps no sent log from being removed.
    payload: Extent,
}

fn letters() -> Key<DeadLetter> {
    Key::new(Table::Dead)
}

fn tally_key(host: &ServerName) -> Key<Tally> {
    Key::new(Table::DeadTallies).server(host)
}

impl Rows {
    /// The next `limit` dead letters, by id.
    pub fn dead_letters_after(&self, after: Option<DeltaId>, limit: usize) -> Result<Vec<DeadLetter>> {
        self.scan(after.map_or_else(letters, |after| letters().delta(after).successor())..letters().end(), limit)
    }

    pub fn read_dead_letter(&self, letter: &DeadLetter) -> Result<Delta> {
        self.decoded(&letter.payload, |bytes| match Run::from_bytes(&bytes).ok().and_then(|mut run| run.slots.pop()) {
            Some(Slot::Delta(delta)) => Ok(*delta),
            _ => Err(()),
        })
    }

    /// The dead letters that `host` rejected.
    pub fn dead_tally(&self, host: &ServerName) -> Result<Tally> {
        Ok(self.get(tally_key(host))?.unwrap_or_default())
    }

    /// The dead letters of all hosts, those that are no longer peers too.
    pub fn dead_total(&self) -> Result<Tally> {
        let tallies = self.scan(Key::<Tally>::new(Table::DeadTallies).all(), usize::MAX)?;
        Ok(tallies.into_iter().fold(Tally::default(), |total, tally| total + tally))
    }
}

impl Store {
    pub fn add_dead_letter(
        &mut self,
        id: DeltaId,
        stream: StreamRef,
        delta: &Delta,
        reason: Rejection,
        time: Timestamp,
    ) -> Result<()> {
        let slots = vec![Slot::Delta(Box::new(delta.clone()))];
        let run = Run { stream: stream.name.clone(), first: id.number, slots };
        let payload = self.put_payload(Owner::DeadLetters, &run.to_bytes())?;
        let tally = self.dead_tally(&stream.host)? + Tally { deltas: 1, bytes: payload.length() };
        self.put(tally_key(&stream.host), &tally);
        self.put(letters().delta(id), &DeadLetter { id, stream, reason, time, payload });
        Ok(())
    }
}
