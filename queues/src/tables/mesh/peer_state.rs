//! What a server stores about the peers to which it has no connection, and that it reaches through
//! *relays* (servers that store and forward) or *bundle* files.
//!
//! Such peers exchange *announcements*, signed statements of their state, in place of handshakes.
//! *Deltas* (writes) travel in *envelopes* from their *origin*, where they were submitted, to their
//! *host*, which orders them. The origin numbers them in a *series*, which spans restarts. These
//! rows hold the newest announcements, how far each series has come, and which envelopes' outcomes
//! must still be sent back.
//!
//! This module also issues the server's *serials*, which order its announcements and must never
//! repeat. It stores the server's *era* too, which changes after a loss of data.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Announcement, DeltaId, Era, Holding, Mark, Serial, SeriesProgress, ServerName, StreamId,
    Subject, Timestamp, Topic, encode,
};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::{MeshTables, RecoveryTables};
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The stored state of the exchange with one peer.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshPeerState {
    /// Whether a bundle has ever been exported for the peer or imported from it.
    pub is_bundled: bool,
    /// The serial of the newest bundle that was imported from the peer.
    pub last_bundle: Serial,
    /// The series in which this server numbers its deltas for the peer.
    pub series: Serial,
    /// The peer's era when `series` began. A change of that era begins a new series.
    pub their_era: Era,
    /// This server's era when `series` began. A change of that era begins a new series.
    pub our_era: Era,
    /// How far each of the peer's series has come here.
    pub admitted: BTreeMap<Serial, AdmittedSeries>,
    /// The encoded state of a comparison of data with the peer, which may span many restarts.
    pub comparison: Option<Bytes>,
    /// The points (with their hashes) that the peer has reported in streams, that are not in this
    /// server's history, and that a comparison has not changed.
    pub diverged: BTreeMap<StreamId, Mark>,
}

/// How far one of a peer's series of deltas has come at this server, their host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmittedSeries {
    /// How far the series has been admitted.
    pub progress: SeriesProgress,
    /// The offset before which no outcomes remain to be sent.
    pub cleared: u64,
}

/// A point in an origin's deltas. Later series compare greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesOffset {
    pub series: Serial,
    /// The number of the series' deltas up to this point.
    pub offset: u64,
}

/// An envelope of deltas that this server has admitted as their host, and whose outcomes their
/// origin may not have yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PendingOutcomes {
    pub series: Serial,
    /// The envelope holds the deltas after this offset in the series.
    pub start: u64,
    /// The offset in the series of the envelope's last delta.
    pub end: u64,
    /// The id of the envelope's last delta.
    pub last: DeltaId,
}

fn announcements() -> Key<Announcement> {
    Key::new(Table::Announcements)
}

fn peer_state(peer: &ServerName) -> Key<MeshPeerState> {
    Key::new(Table::MeshPeerState).server(peer)
}

fn mesh_repairs(peer: &ServerName) -> Key<Bytes> {
    Key::new(Table::MeshRepairs).server(peer)
}

/// The prefix of an origin's envelopes that await outcomes, each keyed by its series and its end.
fn pending_outcomes(origin: &ServerName) -> Key<PendingOutcomes> {
    Key::new(Table::PendingOutcomes).server(origin)
}

/// The prefix of a peer's holdings (what it reported that it stores), keyed by the number of the
/// bundle's part that listed them.
fn bundled(peer: &ServerName) -> Key<Vec<(Subject, Holding)>> {
    Key::new(Table::BundledHoldings).server(peer)
}

/// The least serial for a wall-clock time, which leaves room for 1,024 serials in each millisecond.
fn serial_at(time: Timestamp) -> Serial {
    Serial(time.0.saturating_mul(1024))
}

impl Rows {
    /// The newest announcement of each other server on each topic. The caller must verify them
    /// again, since keys may have changed.
    pub fn announcements(&self) -> Result<Vec<Announcement>> {
        self.scan(announcements().all(), usize::MAX)
    }

    /// The state of the exchange with `peer`. The default if there has been none.
    pub fn peer_state(&self, peer: &ServerName) -> Result<MeshPeerState> {
        Ok(self.get(peer_state(peer))?.unwrap_or_default())
    }

    /// The repairs that are under way from `peer`, as the replicator has encoded them.
    pub fn mesh_repairs(&self, peer: &ServerName) -> Result<Option<Bytes>> {
        self.get(mesh_repairs(peer))
    }

    /// The first `limit` envelopes of a series that end after `offset`, and whose outcomes `origin`
    /// may lack.
    pub fn pending_outcomes_after(
        &self,
        origin: &ServerName,
        series: Serial,
        offset: u64,
        limit: usize,
    ) -> Result<Vec<PendingOutcomes>> {
        let all = || pending_outcomes(origin).number(series.0);
        self.scan(all().number(offset).successor()..all().end(), limit)
    }

    /// The ranges of items that the peer stored when it made its newest bundle.
    pub fn bundled_holdings(&self, peer: &ServerName) -> Result<Vec<(Subject, Holding)>> {
        Ok(self.scan(bundled(peer).all(), usize::MAX)?.concat())
    }
}

impl Store {
    /// The server's present era.
    pub fn era(&self) -> Era {
        self.meta.era
    }
}

impl RecoveryTables<'_> {
    /// Changes the server's era, which tells peers that its earlier statements may no longer hold.
    pub fn begin_era(&mut self, era: Era) {
        self.store.meta.era = era;
        self.request_commit();
    }
}

impl MeshTables<'_> {
    /// Stores an announcement in place of its author's last on that topic. A heartbeat is written
    /// lazily: its row only keeps an old heartbeat from passing for new after a restart.
    pub fn keep_announcement(&mut self, topic: &Topic, announcement: &Announcement) {
        let key = announcements().server(&announcement.author).bytes(&encode(topic));
        if *topic == Topic::Heartbeat {
            self.put_lazily(key, announcement)
        } else {
            self.put(key, announcement)
        }
    }

    pub fn drop_announcement(&mut self, topic: &Topic, author: &ServerName) {
        self.delete(announcements().server(author).bytes(&encode(topic)));
    }

    pub fn set_peer_state(&mut self, peer: &ServerName, row: &MeshPeerState) {
        self.put(peer_state(peer), row);
    }

    /// Stores the repairs that are under way from `peer`, or with `None` that there are none.
    pub fn set_mesh_repairs(&mut self, peer: &ServerName, encoded: Option<Bytes>) {
        match encoded {
            Some(encoded) => self.put(mesh_repairs(peer), &encoded),
            None => self.delete(mesh_repairs(peer)),
        }
    }

    /// Records an envelope whose outcomes must be sent back to `origin`.
    pub fn add_pending_outcomes(&mut self, origin: &ServerName, row: &PendingOutcomes) {
        self.put(pending_outcomes(origin).number(row.series.0).number(row.end), row);
    }

    /// Removes and returns up to `limit` envelopes whose ends lie between `from` and `through`,
    /// both included.
    pub fn clear_pending_outcomes(
        &mut self,
        origin: &ServerName,
        from: SeriesOffset,
        through: SeriesOffset,
        limit: usize,
    ) -> Result<Vec<PendingOutcomes>> {
        let key = |point: SeriesOffset| {
            pending_outcomes(origin).number(point.series.0).number(point.offset)
        };
        let rows = self.scan(key(from)..key(through).successor(), limit)?;
        for row in &rows {
            self.delete(pending_outcomes(origin).number(row.series.0).number(row.end));
        }
        Ok(rows)
    }

    /// Stores the holdings that one part of the peer's bundle lists.
    pub fn keep_bundled_holdings(
        &mut self,
        peer: &ServerName,
        part: u64,
        holdings: &Vec<(Subject, Holding)>,
    ) {
        self.put(bundled(peer).number(part), holdings);
    }

    pub fn clear_bundled_holdings(&mut self, peer: &ServerName) -> Result<()> {
        let keys = self.scan_with(bundled(peer).all(), usize::MAX, |key, _| Ok(key.to_vec()))?;
        for key in keys {
            self.delete(Key::<()>::raw(key));
        }
        Ok(())
    }

    /// Issues a serial that is higher than any before.
    ///
    /// The serial is stored with the next commit, and [`Self::skip_lost_serials`] covers a crash
    /// before that. Serials follow the wall clock, so they are usually also above any that were
    /// lost with a disk.
    pub fn next_serial(&mut self, now: Timestamp) -> Serial {
        self.raise_serial(Serial(self.store.meta.serial.0.saturating_add(1)).max(serial_at(now)));
        self.store.meta.serial
    }

    /// Skips, at a start, the serials that may have been issued and never stored.
    ///
    /// While the wall clock is behind the serials they only count up, so those would be issued
    /// again. `count` must be more than the server issues between two commits.
    pub fn skip_lost_serials(&mut self, now: Timestamp, count: u64) {
        if serial_at(now) <= self.store.meta.serial {
            self.store.meta.serial = Serial(self.store.meta.serial.0.saturating_add(count));
        }
    }

    /// A serial that every later one is above.
    pub fn last_serial(&self) -> Serial {
        self.store.meta.serial
    }

    /// Makes sure that every later serial is above `serial`.
    pub fn raise_serial(&mut self, serial: Serial) {
        self.store.meta.serial = self.store.meta.serial.max(serial);
    }
}
