//! What the parts of the protocol may read about their server: its settings, keys, clocks and disk.
//!
//! Parts get an [`Env`] by shared reference, so none of them can change it. Only the `Core`, which
//! owns the parts, changes it (with `admin::trust` for the keys), between two calls to a part: when
//! time passes, a commit is synced, the use of the disk is counted, or the settings change.

use std::time::Duration;

use tidepost_queues::{CommitNumber, DiskSpace, KnownKeys, Result, SteadyTime, Store};
use tidepost_wire::{
    BranchPosition, Instance, Lineage, Position, PublicKey, SecretKey, ServerName, limits,
};

use super::clock::SteadyClock;
use super::effects::Synced;
use super::full_streams::FullStreamSet;
use super::io::Now;
use super::mode::Mode;
use super::own_deposits::OwnDeposits;
use super::random::Random;
use super::space::Space;
use super::tuning::Tuning;
use crate::api::{Applies, Settings};

/// The read-only facts that the parts of the protocol decide by.
pub(crate) struct Env {
    /// The operator's settings, plus the peers that joined by invite and the keys that were
    /// rotated.
    pub(crate) settings: Settings,
    /// What the server was opened for. The core sets it once, before any part runs.
    pub(crate) mode: Mode,
    /// Whether the server has been told to stop. Once true, it stays true.
    pub(crate) is_stopping: bool,
    /// The key with which this server signs.
    pub(crate) key: SecretKey,
    /// Tells this start of the server from other starts, and from a second running copy of its
    /// directory.
    pub(crate) instance: Instance,
    /// The epoch of the cluster's coordinator that runs this server, or 0 outside a cluster.
    pub(crate) epoch: u64,
    /// Every key that this server and its present peers have had.
    pub(crate) keys: KnownKeys,
    /// Those of this server's keys that are not known to be lost: the present one, those that it
    /// was rotated from, and those that the settings vouch for.
    pub(crate) trusted_own_keys: Vec<PublicKey>,
    /// The signed chain from this server's former keys to its present one.
    pub(crate) lineage: Lineage,
    /// The chains of the other servers that have had more than one key.
    pub(crate) lineages: Vec<Lineage>,
    /// The record of what an operator has revoked, encrypted for the peers to keep.
    pub(crate) deposits: OwnDeposits,
    /// The embedding program's rules for streams, by name.
    pub(crate) applies: Applies,
    /// The disk at the last measurement. It is unlimited before the first.
    pub(crate) disk: DiskSpace,
    /// The bytes that could be freed for new data at the last measurement, by removing the writes
    /// that are stored only in case their host loses them.
    pub(crate) reclaimable_bytes: u64,
    /// The streams hosted here that take no more records, as of the last retention pass.
    pub(crate) full_streams: FullStreamSet,
    /// The machine's clocks, as the driver gave them with the present input.
    pub(crate) now: Now,
    /// The monotonic clock's reading when the server started.
    pub(crate) opened_at: Duration,
    /// The clock for stored ages. It has always been advanced to `now`.
    pub(crate) clock: SteadyClock,
    /// The commit index, which is this server's list of all committed history, is on disk through
    /// this position. It never falls.
    pub(crate) committed: Synced<Position>,
    /// The end of the host's FIFO (its inbound queue) when the server started. Earlier entries may
    /// predate a loss of data.
    pub(crate) fifo_at_start: u64,
    /// The seeded source of jitter and random ids, so that a simulation can be replayed.
    pub(crate) random: Random,
    pub(crate) tuning: Tuning,
    /// The runs through this position have been shown to the peers that may read them. It moves
    /// only while there are so many peers that some sleep.
    pub(crate) routed: Position,
    /// The newest history that was made from entries which were not on disk yet.
    pub(crate) unreplayable: Option<Unreplayable>,
}

/// History that a crash could replace with another, because the entries of the host's inbound queue
/// from which it was made reach the disk only together with it.
#[derive(Clone, Copy)]
pub(crate) struct Unreplayable {
    /// It lies after this position of the commit index.
    pub(crate) after: Position,
    /// It is safe once this commit is on disk.
    pub(crate) until: CommitNumber,
}

impl Env {
    /// The facts at the start of a server in [`Mode::Serve`]. `keys` and the lineages stay empty
    /// until `Trust::resolve` fills them in.
    pub(crate) fn new(
        settings: Settings,
        key: SecretKey,
        instance: Instance,
        applies: Applies,
        store: &Store,
        now: Now,
        random: Random,
    ) -> Result<Self> {
        Ok(Self {
            settings,
            mode: Mode::Serve,
            is_stopping: false,
            key,
            instance,
            epoch: 0,
            tuning: Tuning::default(),
            routed: Position(0),
            unreplayable: None,
            keys: KnownKeys::default(),
            trusted_own_keys: Vec::new(),
            lineage: Lineage::default(),
            lineages: Vec::new(),
            deposits: OwnDeposits::default(),
            applies,
            disk: DiskSpace::UNLIMITED,
            reclaimable_bytes: 0,
            full_streams: FullStreamSet::default(),
            now,
            opened_at: now.elapsed,
            clock: SteadyClock::load(store, now)?,
            committed: Synced::position_at_open(store),
            fifo_at_start: store.host_fifo().end,
            random,
        })
    }

    /// This server's name.
    pub(crate) fn name(&self) -> &ServerName {
        &self.settings.name
    }

    /// Whether the server was opened only to report, and so never commits.
    pub(crate) fn is_read_only(&self) -> bool {
        self.mode == Mode::Inspect
    }

    /// Whether the server takes on new work that changes its store.
    pub(crate) fn may_write(&self) -> bool {
        !self.is_read_only() && !self.is_stopping
    }

    /// Whether the server dials its peers and accepts their connections.
    pub(crate) fn has_links(&self) -> bool {
        self.mode == Mode::Serve && !self.is_stopping
    }

    /// The monotonic clock, which every timer uses.
    pub(crate) fn elapsed(&self) -> Duration {
        self.now.elapsed
    }

    /// The steady clock, which every stored age and time to live uses.
    pub(crate) fn steady(&self) -> SteadyTime {
        self.clock.now()
    }

    pub(crate) fn set_time(&mut self, now: Now) {
        self.now = now;
        self.clock.advance(now);
    }

    /// The position through which the commit index is on disk.
    pub(crate) fn committed(&self) -> Position {
        *self.committed.get()
    }

    /// The position through which the commit index may be sent to followers. That much is on disk,
    /// or would be made again bit for bit after a crash.
    pub(crate) fn sendable(&self, store: &Store) -> Position {
        match self.unreplayable {
            Some(Unreplayable { after, until }) if store.durable() < until => after,
            _ => store.position(),
        }
    }

    /// Whether the commit index on disk here passes through `reach`, which a peer has seen. It does
    /// not if this server has lost that history since.
    pub(crate) fn has_reached(&self, store: &Store, reach: BranchPosition) -> Result<bool> {
        Ok(reach.position <= self.committed() && store.branch_position(reach.position)? == reach)
    }

    /// The key that this server or a peer signs with now, or `None` for an unknown server.
    pub(crate) fn present_key(&self, server: &ServerName) -> Option<&PublicKey> {
        self.keys.of(server).first()
    }

    /// A server's earlier keys, newest first, and no more than the hello that opens a connection
    /// may list.
    pub(crate) fn former_keys(&self, server: &ServerName) -> Vec<PublicKey> {
        self.keys.of(server).iter().skip(1).take(limits::FORMER_KEYS).copied().collect()
    }

    /// The free space on the disk, less what `store` has still to write there.
    pub(crate) fn space(&self, store: &Store) -> Space {
        let unwritten = store.unwritten_bytes();
        Space::new(self.disk, unwritten, self.reclaimable_bytes, self.settings.min_free_disk)
    }
}
