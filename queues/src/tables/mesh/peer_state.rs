//! What a server keeps of those that it reaches through relays or bundles.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Announcement, DeltaId, Era, Holding, Mark, Serial, ServerName, StreamId, Subject, Taken, Timestamp, Topic, encode,
};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::{MeshTables, RecoveryTables};
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// How things stand with one such server.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshPeerState {
    /// Whether a bundle has been exported for it or imported from it, and the newest of the latter.
    pub is_bundled: bool,
    pub last_bundle: Serial,
    /// The series of our deltas for it, with its era and ours when that began.
    pub series: Serial,
    pub eras: [Era; 2],
    /// How far each of its series has come here, and the point before which nothing more is owed for it.
    pub taken: BTreeMap<Serial, (Taken, u64)>,
    /// The encoded state of a comparison with it, which may take many starts.
    pub inquiry: Option<Bytes>,
    /// Its marks that are not in our history, and that a comparison has not changed.
    pub diverged: BTreeMap<StreamId, Mark>,
}

/// A parcel of deltas whose outcomes its origin may not have yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Owed {
    pub series: Serial,
    pub start: u64,
    pub end: u64,
    pub last: DeltaId,
}

fn announcements() -> Key<Announcement> {
    Key::new(Table::Announcements)
}

fn peer_state(peer: &ServerName) -> Key<MeshPeerState> {
    Key::new(Table::MeshPeerState).server(peer)
}

fn owed(origin: &ServerName) -> Key<Owed> {
    Key::new(Table::Owed).server(origin)
}

/// Keyed by the part of the bundle that had them.
fn bundled(peer: &ServerName) -> Key<Vec<(Subject, Holding)>> {
    Key::new(Table::BundledHoldings).server(peer)
}

fn serial_at(time: Timestamp) -> Serial {
    Serial(time.0.saturating_mul(1024))
}

impl Rows {
    /// The newest of other servers on each topic. They are to be checked again before they are believed.
    pub fn announcements(&self) -> Result<Vec<Announcement>> {
        self.scan(announcements().all(), usize::MAX)
    }

    pub fn peer_state(&self, peer: &ServerName) -> Result<MeshPeerState> {
        Ok(self.get(peer_state(peer))?.unwrap_or_default())
    }

    /// The first `limit` parcels of a series that end after `offset`.
    pub fn owed_after(&self, origin: &ServerName, series: Serial, offset: u64, limit: usize) -> Result<Vec<Owed>> {
        let all = || owed(origin).number(series.0);
        self.scan(all().number(offset).successor()..all().end(), limit)
    }

    /// What the peer held when it made its newest bundle.
    pub fn bundled_holdings(&self, peer: &ServerName) -> Result<Vec<(Subject, Holding)>> {
        Ok(self.scan(bundled(peer).all(), usize::MAX)?.concat())
    }
}

impl Store {
    pub fn era(&self) -> Era {
        self.meta.era
    }
}

impl RecoveryTables<'_> {
    pub fn begin_era(&mut self, era: Era) {
        self.store.meta.era = era;
        self.hurry();
    }
}

impl MeshTables<'_> {
    /// A beat is not worth a sync: its row only keeps an old one from passing for new after a restart.
    pub fn keep_announcement(&mut self, topic: &Topic, announcement: &Announcement) {
        let key = announcements().server(&announcement.author).bytes(&encode(topic));
        if *topic == Topic::Heartbeat { self.put_lazily(key, announcement) } else { self.put(key, announcement) }
    }

    pub fn drop_announcement(&mut self, topic: &Topic, author: &ServerName) {
        self.delete(announcements().server(author).bytes(&encode(topic)));
    }

    pub fn set_peer_state(&mut self, peer: &ServerName, row: &MeshPeerState) {
        self.put(peer_state(peer), row);
    }

    pub fn owe(&mut self, origin: &ServerName, row: &Owed) {
        self.put(owed(origin).number(row.series.0).number(row.end), row);
    }

    /// Removes up to `limit` parcels from one point through another, each a series and an offset, and gives them.
    pub fn clear_owed(&mut self, origin: &ServerName, span: [(Serial, u64); 2], limit: usize) -> Result<Vec<Owed>> {
        let [from, through] = span.map(|(series, offset)| owed(origin).number(series.0).number(offset));
        let rows = self.scan(from..through.successor(), limit)?;
        rows.iter().for_each(|row| self.delete(owed(origin).number(row.series.0).number(row.end)));
        Ok(rows)
    }

    pub fn keep_bundled_holdings(&mut self, peer: &ServerName, part: u64, holdings: &Vec<(Subject, Holding)>) {
        self.put(bundled(peer).number(part), holdings);
    }

    pub fn clear_bundled_holdings(&mut self, peer: &ServerName) -> Result<()> {
        let keys = self.scan_with(bundled(peer).all(), usize::MAX, |key, _| Ok(key.to_vec()))?;
        keys.into_iter().for_each(|key| self.delete(Key::<()>::raw(key)));
        Ok(())
    }

    /// Higher than any before it. It is stored with the next commit, and [`skip_lost_serials`](crate::Tables::skip_lost_serials) covers a crash
    /// before that. It starts from the wall clock, so that it is usually above those that were lost with a disk too.
    pub fn next_serial(&mut self, now: Timestamp) -> Serial {
        self.raise_serial(Serial(self.store.meta.serial.0.saturating_add(1)).max(serial_at(now)));
        self.store.meta.serial
    }

    /// For a start. While the wall clock is behind the serials they only count up, so those that the last run gave out
    /// and never stored would be given out again. `leap` must be more than a run gives out between two commits.
    pub fn skip_lost_serials(&mut self, now: Timestamp, leap: u64) {
        if serial_at(now) <= self.store.meta.serial {
            self.store.meta.serial = Serial(self.store.meta.serial.0.saturating_add(leap));
        }
    }

    pub fn raise_serial(&mut self, serial: Serial) {
        self.store.meta.serial = self.store.meta.serial.max(serial);
    }
}
