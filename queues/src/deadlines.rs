//! When each stream that is hosted here expires.
//!
//! An alarm is set for each at or before its deadline. Moving a deadline later leaves the alarm,
//! which is set again when it rings, so a read costs one lazy write.

use serde::{Deserialize, Serialize};
use tidepost_wire::{StreamName, Timestamp};

use crate::table::{Key, Table};
use crate::{Result, Rows, Store};

#[derive(Serialize, Deserialize)]
struct Deadline {
    at: Timestamp,
    alarm: Timestamp,
}

fn deadline_key(stream: &StreamName) -> Key<Deadline> {
    Key::new(Table::Deadlines).name(stream.as_str())
}

fn alarms_at(time: Timestamp) -> Key<(Timestamp, StreamName)> {
    Key::new(Table::Alarms).number(time.0)
}

impl Rows {
    pub fn deadline(&self, stream: &StreamName) -> Result<Option<Timestamp>> {
        Ok(self.get(deadline_key(stream))?.map(|deadline| deadline.at))
    }
}

impl Store {
    /// No alarm is set for before this, and with `None` there is none.
    pub fn first_alarm(&self) -> Option<Timestamp> {
        self.first_alarm
    }

    /// Up to `limit` streams whose alarms have rung. Each must be given another, or have its deadline cleared.
    pub fn rung_alarms(&mut self, now: Timestamp, limit: usize) -> Result<Vec<StreamName>> {
        let Some(first) = self.first_alarm.filter(|first| *first <= now) else {
            return Ok(Vec::new());
        };
        let alarms = self.scan(alarms_at(first)..Key::new(Table::Alarms).end(), limit + 1)?;
        let rung = alarms.iter().take(limit).take_while(|(time, _)| *time <= now).count();
        self.first_alarm = alarms.get(rung).map(|(time, _)| *time);
        Ok(alarms.into_iter().take(rung).map(|(_, stream)| stream).collect())
    }

    /// Gives a stream a deadline, or moves the one that it has to a later time.
    pub fn extend_deadline(&mut self, stream: &StreamName, at: Timestamp) -> Result<()> {
        match self.get(deadline_key(stream))? {
            Some(old) if old.at < at => self.put_lazily(deadline_key(stream), &Deadline { at, ..old }),
            Some(_) => {}
            None => self.put_alarm(stream, Deadline { at, alarm: at }),
        }
        Ok(())
    }

    pub fn set_alarm(&mut self, stream: &StreamName, alarm: Timestamp) -> Result<()> {
        if let Some(old) = self.get(deadline_key(stream))? {
            self.delete(alarms_at(old.alarm).name(stream.as_str()));
            self.put_alarm(stream, Deadline { alarm, ..old });
        }
        Ok(())
    }

    fn put_alarm(&mut self, stream: &StreamName, deadline: Deadline) {
        self.first_alarm = Some(self.first_alarm.map_or(deadline.alarm, |first| first.min(deadline.alarm)));
        self.put(alarms_at(deadline.alarm).name(stream.as_str()), &(deadline.alarm, stream.clone()));
        self.put(deadline_key(stream), &deadline);
    }

    pub fn clear_deadline(&mut self, stream: &StreamName) -> Result<()> {
        if let Some(old) = self.get(deadline_key(stream))? {
            self.delete(alarms_at(old.alarm).name(stream.as_str()));
            self.delete(deadline_key(stream));
        }
        Ok(())
    }
}
