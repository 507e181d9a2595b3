//! Reacting to each measurement of the disk's free space, and making room for new data.
//!
//! *Kept* deltas are writes that were accepted here and already have their outcome from the
//! stream's host. They are stored only in case that host loses them. They may use whatever space is
//! free, and this file removes them when new data needs it: oldest first, and only as many as it
//! takes. A write without an outcome is never dropped here. This file also reports when the disk
//! becomes full or has room again. The refusal of new data is decided by `base::space`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;
use std::time::Duration;

use tidepost_queues::{OriginTables, Result, SteadyTime, Store};

use crate::api::Event;
use crate::server::core::base::{Effects, Env, Space};
use crate::server::core::origin::Outbox;
use crate::server::core::peer::Peers;

/// Kept deltas leave a quarter of the available space free, and at most this, so that new data
/// seldom has to wait for them to go.
const LARGEST_HEADROOM: u64 = 64 << 20;
/// The most batches that one step removes, which bounds its transaction.
const STEP_BATCHES: usize = 2048;
/// Space that has not come back in this time after its deltas were removed is no longer expected.
const CLEANING_TIME: Duration = Duration::from_secs(5);

/// Whether the disk is full, and how much space is about to come back.
#[derive(Default)]
pub(crate) struct DiskWatch {
    is_full: bool,
    /// The size of the kept deltas that have been removed or rewritten, and that no measurement shows as free
    /// yet. Without this, each measurement in that time would remove as many again.
    expected_bytes: u64,
    /// Until when `expected_bytes` counts, on the monotonic clock.
    expected_until: Duration,
    /// The store's count of rewritten kept bytes that `expected_bytes` has taken in.
    rewritten_bytes: u64,
}

impl DiskWatch {
    /// Whether free space was down to the reserve at the last measurement.
    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    /// Takes note of the new measurement in `env`, which found `freed` more bytes than the last.
    pub(crate) fn measured(&mut self, store: &Store, env: &Env, out: &mut Effects, freed: u64) {
        self.expected_bytes = self.expected_bytes(env).saturating_sub(freed);
        let is_full = env.space(store).spare_bytes() == 0;
        if is_full != self.is_full {
            self.is_full = is_full;
            out.report(Event::DiskFull(is_full));
        }
    }

    /// When the space that is expected is given up on, so that more kept deltas may have to go.
    pub(crate) fn due(&self) -> Option<Duration> {
        (self.expected_bytes > 0).then_some(self.expected_until)
    }

    fn expected_bytes(&self, env: &Env) -> u64 {
        if env.elapsed() < self.expected_until { self.expected_bytes } else { 0 }
    }

    /// The bytes that kept deltas take, including those that have been removed just now.
    pub(crate) fn reclaimable_bytes(&self, env: &Env, peers: &Peers) -> u64 {
        self.expected_bytes(env) + peers.outboxes().map(Outbox::kept_bytes).sum::<u64>()
    }

    /// Removes kept deltas until there will be room for `wanted` bytes, for any message that was
    /// turned away, and for the writes that come next.
    pub(crate) fn make_room(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        peers: &mut Peers,
        wanted: u64,
    ) -> Result<()> {
        self.expected_bytes = self.expected_bytes(env);
        let counted = mem::replace(&mut self.rewritten_bytes, tables.rewritten_kept_bytes());
        self.expect(env, self.rewritten_bytes - counted);
        if env.reclaimable_bytes == 0 || env.is_read_only() {
            return Ok(());
        }
        let space = env.space(tables);
        let turned_away =
            peers.present.values().filter_map(|peer| peer.queues.turned_away(tables, env));
        // Nothing is given up for a message that would not fit even then.
        let turned_away = turned_away.filter(|bytes| space.after_reclaiming().has_room_for(*bytes));
        let headroom = (space.available_bytes() / 4).min(LARGEST_HEADROOM);
        let spare = headroom.max(wanted).max(turned_away.max().unwrap_or(0));
        let shortfall = space.shortfall(spare).saturating_sub(self.expected_bytes);
        if shortfall == 0 {
            return Ok(());
        }
        // A little more goes, so that a steady writer does not cause a removal in every commit.
        let removed = drop_kept(tables, space, peers, shortfall.saturating_add(headroom / 4))?;
        self.expect(env, removed);
        Ok(())
    }

    /// Notes that this many more bytes have been released.
    fn expect(&mut self, env: &Env, bytes: u64) {
        if bytes > 0 {
            self.expected_bytes += bytes;
            self.expected_until = env.elapsed() + CLEANING_TIME;
        }
    }
}

/// How soon a host's oldest kept batch gives way. The greatest goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// Whether more than a share is kept for the host. Such a host gives way before the others, so
    /// that a busy one cannot push out all that is kept for a quiet one.
    is_over_share: bool,
    accepted_at: Reverse<SteadyTime>,
}

impl Rank {
    /// The rank of an outbox, or `None` if it keeps nothing.
    fn of(store: &Store, space: Space, outbox: &Outbox) -> Result<Option<Self>> {
        let is_over_share = outbox.kept_bytes() > space.largest_share();
        let oldest = outbox.oldest_kept(store)?;
        Ok(oldest.map(|time| Self { is_over_share, accepted_at: Reverse(time) }))
    }
}

/// Removes about `bytes` of kept batches, or as many as one step may. Returns their size.
fn drop_kept(
    tables: &mut OriginTables,
    space: Space,
    peers: &mut Peers,
    bytes: u64,
) -> Result<u64> {
    let mut outboxes: Vec<_> = peers.outboxes_mut().collect();
    let mut ranked = BinaryHeap::new();
    for (index, outbox) in outboxes.iter().enumerate() {
        ranked.extend(Rank::of(tables, space, outbox)?.map(|rank| (rank, index)));
    }
    let mut removed = 0;
    for _ in 0..STEP_BATCHES {
        let Some((_, index)) = ranked.pop().filter(|_| removed < bytes) else { break };
        let outbox = &mut outboxes[index];
        removed += outbox.give_up_oldest_kept(tables)?;
        ranked.extend(Rank::of(tables, space, outbox)?.map(|rank| (rank, index)));
    }
    Ok(removed)
}
