//! Dead letters: rejected deltas that nobody was waiting for, kept whole at their origin.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Delta, DeltaId, Rejection, Run, ServerName, Slot, StreamRef, Timestamp};

use crate::table::{Key, Table};
use crate::{Extent, Owner, Result, Rows, Store, Tally};

/// A delta that was rejected, or given up with its host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    pub id: DeltaId,
    pub stream: StreamRef,
    /// `None` if its host was removed first, so that its outcome is unknown.
    pub reason: Option<Rejection>,
    /// When it was accepted.
    pub time: Timestamp,
    /// A copy of its own, as a run of one, so that it keeps no sent log from being removed.
    payload: Extent,
}

fn letters() -> Key<DeadLetter> {
    Key::new(Table::Dead)
}

/// For each host, with the time of the oldest.
fn tallies() -> Key<(Tally, Timestamp)> {
    Key::new(Table::DeadTallies)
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
        Ok(self.get(tallies().server(host))?.unwrap_or_default().0)
    }

    /// The dead letters of all hosts, those that are no longer peers too, and when the oldest was accepted.
    pub fn dead_total(&self) -> Result<(Tally, Option<Timestamp>)> {
        let hosts = self.scan(tallies().all(), usize::MAX)?;
        let total = hosts.iter().fold(Tally::default(), |total, (tally, _)| total + *tally);
        Ok((total, hosts.iter().map(|(_, oldest)| *oldest).min()))
    }
}

impl Store {
    pub fn add_dead_letter(
        &mut self,
        id: DeltaId,
        stream: StreamRef,
        delta: &Delta,
        reason: Option<Rejection>,
        time: Timestamp,
    ) -> Result<()> {
        let slots = vec![Slot::Delta(Box::new(delta.clone()))];
        let run = Run { stream: stream.name.clone(), first: id.number, slots };
        let payload = self.put_payload(Owner::DeadLetters, &run.to_bytes())?;
        let (tally, oldest) = self.get(tallies().server(&stream.host))?.unwrap_or((Tally::default(), time));
        self.put(
            tallies().server(&stream.host),
            &(tally + Tally { deltas: 1, bytes: payload.length() }, oldest.min(time)),
        );
        self.put(letters().delta(id), &DeadLetter { id, stream, reason, time, payload });
        Ok(())
    }
}
