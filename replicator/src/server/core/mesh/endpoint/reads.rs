//! Keeps streams that expire when idle alive while they are read on the far side of a relay.
//!
//! A stream's host, the server that orders its writes, deletes such a stream once nobody uses it.
//! So a server that copies the stream through relays signs an announcement of the streams that it
//! has read lately. The host counts each as a read of its own, if that server may read the stream.
//! Only the newest announcement survives the trip, so each repeats the reads of the last few
//! seconds.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use tidepost_queues::{HostTables, Result};
use tidepost_wire::{ServerName, StreamId};

use crate::server::core::base::Env;
use crate::server::core::host::note_read;
use crate::server::core::mesh::storage::LocalCopies;

/// A read is announced for one or two of these periods.
const READ_PERIOD: Duration = Duration::from_secs(5);
/// The most streams that are remembered in one period, which bounds the announcement.
const MAX_READS_PER_PERIOD: usize = 4096;

/// The streams of one host that have lately been read on this server.
#[derive(Default)]
pub(crate) struct RecentReads {
    this_period: BTreeSet<StreamId>,
    last_period: BTreeSet<StreamId>,
    /// The monotonic time at which this period ends.
    period_end: Duration,
}

impl RecentReads {
    /// Records a read, and returns all the streams to announce.
    pub(crate) fn record(&mut self, now: Duration, id: StreamId) -> BTreeSet<StreamId> {
        if self.period_end <= now {
            self.last_period = mem::take(&mut self.this_period);
            if self.period_end + READ_PERIOD <= now {
                self.last_period.clear();
            }
            self.period_end = now + READ_PERIOD;
        }
        if self.this_period.len() < MAX_READS_PER_PERIOD {
            self.this_period.insert(id);
        }
        self.this_period.union(&self.last_period).copied().collect()
    }
}

/// As a host, counts the reads that `reader` has announced, of the streams that it may read.
pub(crate) fn apply_announced_reads(
    tables: &mut HostTables,
    env: &Env,
    copies: &LocalCopies,
    reader: &ServerName,
    streams: BTreeSet<StreamId>,
) -> Result<()> {
    let Some(settings) = env.settings.peers.get(reader) else { return Ok(()) };
    for id in streams {
        if let Some(copy) = copies.find(env.name(), id)
            && settings.grants.may_read(&copy.name)
        {
            note_read(tables, env, &copy.name, reader)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_is_repeated_for_the_next_period_and_no_longer() {
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| StreamId::of(&name.parse().unwrap()));
        let mut reads = RecentReads::default();
        assert_eq!(reads.record(Duration::from_secs(100), a), BTreeSet::from([a]));
        assert_eq!(reads.record(Duration::from_secs(106), b), BTreeSet::from([a, b]));
        assert_eq!(reads.record(Duration::from_secs(112), c), BTreeSet::from([b, c]));
        assert_eq!(reads.record(Duration::from_secs(122), d), BTreeSet::from([d]));
    }
}
