//! The expiry times of the streams that this server hosts (whose writes it orders), and which other
//! servers have used each. A stream may expire at a set time, or after it has been idle.
//!
//! Each stream with a deadline has exactly one alarm, a row in a table that is sorted by time. When
//! the alarm is due, the replicator looks at the stream, and either expires it or sets the alarm
//! again. Moving a deadline later leaves the alarm where it is, so renewing a stream on each read
//! costs one *lazy* write, which waits for the next transaction and causes no sync.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{ServerName, StreamName};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The row for one stream that expires.
#[derive(Serialize, Deserialize)]
struct Deadline {
    /// When the stream expires, unless it is used before.
    at: SteadyTime,
    /// The time of the stream's alarm, which is the key of that row.
    alarm: SteadyTime,
}

fn deadline_key(stream: &StreamName) -> Key<Deadline> {
    Key::new(Table::Deadlines).name(stream.as_str())
}

/// The prefix of the alarms that are set for `time`. The stream's name completes each key.
fn alarms_at(time: SteadyTime) -> Key<(SteadyTime, StreamName)> {
    Key::new(Table::Alarms).number(time.0)
}

fn users_key(stream: &StreamName) -> Key<BTreeMap<ServerName, SteadyTime>> {
    Key::new(Table::StreamUsers).name(stream.as_str())
}

impl Rows {
    /// The peers that have written or read a stream that expires when idle, each with the last time
    /// that it did. `None` if they were never recorded, as for a stream from release 0.1.0.
    pub fn stream_users(
        &self,
        stream: &StreamName,
    ) -> Result<Option<BTreeMap<ServerName, SteadyTime>>> {
        self.get(users_key(stream))
    }

    /// The first `limit` alarms after `after`, or from the start, in order of time.
    pub fn alarms_after(
        &self,
        after: Option<&(SteadyTime, StreamName)>,
        limit: usize,
    ) -> Result<Vec<(SteadyTime, StreamName)>> {
        let start = match after {
            Some((time, stream)) => alarms_at(*time).name(stream.as_str()).successor(),
            None => Key::new(Table::Alarms),
        };
        self.scan(start..Key::new(Table::Alarms).end(), limit)
    }

    /// When a stream expires, or `None` if it does not.
    pub fn deadline(&self, stream: &StreamName) -> Result<Option<SteadyTime>> {
        Ok(self.get(deadline_key(stream))?.map(|deadline| deadline.at))
    }
}

impl Store {
    /// A time before which no alarm is set, or `None` if there is no alarm.
    pub fn first_alarm(&self) -> Option<SteadyTime> {
        self.first_alarm
    }
}

impl HostTables<'_> {
    /// Up to `limit` streams whose alarms are due at `now`. They are not returned again, so the
    /// caller must set a new alarm for each, or clear its deadline.
    pub fn take_due_alarms(&mut self, now: SteadyTime, limit: usize) -> Result<Vec<StreamName>> {
        let Some(first) = self.store.first_alarm.filter(|first| *first <= now) else {
            return Ok(Vec::new());
        };
        let alarms = self.scan(alarms_at(first)..Key::new(Table::Alarms).end(), limit + 1)?;
        let rung = alarms.iter().take(limit).take_while(|(time, _)| *time <= now).count();
        self.store.first_alarm = alarms.get(rung).map(|(time, _)| *time);
        Ok(alarms.into_iter().take(rung).map(|(_, stream)| stream).collect())
    }

    /// Gives a stream a deadline, or moves the one that it has to a later time.
    pub fn extend_deadline(&mut self, stream: &StreamName, at: SteadyTime) -> Result<()> {
        match self.get(deadline_key(stream))? {
            Some(old) if old.at < at => {
                self.put_lazily(deadline_key(stream), &Deadline { at, ..old })
            }
            Some(_) => {}
            None => self.put_alarm(stream, Deadline { at, alarm: at }),
        }
        Ok(())
    }

    /// Stores the peers that have used a stream, without making a commit due.
    pub fn set_stream_users(
        &mut self,
        stream: &StreamName,
        users: &BTreeMap<ServerName, SteadyTime>,
    ) {
        self.put_lazily(users_key(stream), users);
    }

    /// Moves a stream's alarm. Does nothing if the stream has no deadline.
    pub fn set_alarm(&mut self, stream: &StreamName, alarm: SteadyTime) -> Result<()> {
        if let Some(old) = self.get(deadline_key(stream))? {
            self.delete(alarms_at(old.alarm).name(stream.as_str()));
            self.put_alarm(stream, Deadline { alarm, ..old });
        }
        Ok(())
    }

    /// Stores a deadline and its alarm. The stream must have no other alarm.
    fn put_alarm(&mut self, stream: &StreamName, deadline: Deadline) {
        self.store.first_alarm =
            Some(self.store.first_alarm.map_or(deadline.alarm, |first| first.min(deadline.alarm)));
        self.put(
            alarms_at(deadline.alarm).name(stream.as_str()),
            &(deadline.alarm, stream.clone()),
        );
        self.put(deadline_key(stream), &deadline);
    }

    /// Deletes a stream's deadline, its alarm and its list of users.
    pub fn clear_deadline(&mut self, stream: &StreamName) -> Result<()> {
        if let Some(old) = self.get(deadline_key(stream))? {
            self.delete(alarms_at(old.alarm).name(stream.as_str()));
            self.delete(deadline_key(stream));
            self.delete(users_key(stream));
        }
        Ok(())
    }
}
