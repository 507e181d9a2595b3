//! What a server knows of each *lane*: the numbered deltas (writes) that one start of a server, the
//! *origin*, sent to the *host* that orders them.
//!
//! A lane in use has rows of its own. An origin opens a new lane at every start, so lanes whose
//! deltas all have their outcomes are *folded*: each becomes an entry of some 20 bytes in a shared
//! page, with its receipts if those are few. Nothing is forgotten. Lane ids are random, so only the
//! lane's own mark can show that a batch from an old backup, relay or bundle is a resend. A folded
//! lane that takes another batch gets its rows back, and those then count in place of its entry.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{DeltaId, LaneId, ServerName};

use super::folded::FoldedReceipts;
use super::packing::PackedReceipts;
use super::ranges::Form;
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::pages::{Page, Pages};
use crate::engine::rows::{Rows, decode_row};

/// The bytes of a lane's id.
const ID_BYTES: usize = 8;
/// A range of receipts moves into its lane's entry if it has no more entries than this.
const INLINE_ENTRIES: usize = 16;
/// A range of receipts moves into its lane's entry only if it has no more bytes than this.
const INLINE_BYTES: u64 = 512;

/// The two servers of a lane, and its high-water mark. These are kept for ever, so a resend is
/// recognised however late it comes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lane {
    pub origin: ServerName,
    pub host: ServerName,
    /// At the host, the last lane number that entered its inbound queue. An origin has its own
    /// lanes too, with 0.
    pub admitted: u64,
}

/// The entry of a folded lane.
pub(super) struct FoldedLane {
    lane: Lane,
    /// The number through which the lane's receipts have left the rows.
    retired: u64,
    /// Receipts of the lane that are in no range. There may be none.
    pub(super) receipts: FoldedReceipts,
}

/// A page of folded lanes.
#[derive(Serialize, Deserialize)]
pub(super) struct LanePage {
    /// The distinct pairs of an origin and a host.
    pairs: Vec<(ServerName, ServerName)>,
    lanes: Vec<PackedLane>,
    /// One list for each lane.
    receipts: PackedReceipts,
}

#[derive(Serialize, Deserialize)]
struct PackedLane {
    id: [u8; ID_BYTES],
    /// The index in [`LanePage::pairs`].
    pair: usize,
    admitted: u64,
    retired: u64,
}

impl Page<ID_BYTES> for LanePage {
    type Value = FoldedLane;

    fn pack(entries: Vec<([u8; ID_BYTES], FoldedLane)>) -> Self {
        let receipts = PackedReceipts::pack(entries.iter().map(|(_, folded)| &folded.receipts));
        let mut pairs = Vec::new();
        let mut lanes = Vec::new();
        for (id, FoldedLane { lane, retired, .. }) in entries {
            let servers = (lane.origin, lane.host);
            let pair = pairs.iter().position(|known| *known == servers).unwrap_or(pairs.len());
            if pair == pairs.len() {
                pairs.push(servers);
            }
            lanes.push(PackedLane { id, pair, admitted: lane.admitted, retired });
        }
        Self { pairs, lanes, receipts }
    }

    fn unpack(self) -> Option<Vec<([u8; ID_BYTES], FoldedLane)>> {
        let lists = self.receipts.unpack().filter(|lists| lists.len() == self.lanes.len())?;
        let mut entries = Vec::new();
        for (packed, receipts) in self.lanes.into_iter().zip(lists) {
            let (origin, host) = self.pairs.get(packed.pair)?.clone();
            let lane = Lane { origin, host, admitted: packed.admitted };
            entries.push((packed.id, FoldedLane { lane, retired: packed.retired, receipts }));
        }
        Some(entries)
    }
}

fn lanes() -> Key<Lane> {
    Key::new(Table::Lanes)
}

/// The key of the lane number through which a lane's receipts have left the rows.
fn retired_key(lane: LaneId) -> Key<u64> {
    Key::new(Table::RetiredLanes).number(lane.0)
}

fn pages() -> Pages<LanePage, ID_BYTES> {
    Pages::under(Key::new(Table::FoldedLanes))
}

impl Rows {
    pub fn lane(&self, lane: LaneId) -> Result<Option<Lane>> {
        let _latch = self.read_latch();
        match self.lane_row(lane)? {
            Some(row) => Ok(Some(row)),
            None => Ok(self.folded_lane(lane)?.map(|folded| folded.lane)),
        }
    }

    /// The first `limit` lanes that are not folded, in the order of their ids, from after `after`.
    pub fn unfolded_lanes(
        &self,
        after: Option<LaneId>,
        limit: usize,
    ) -> Result<Vec<(LaneId, Lane)>> {
        let start = after.map_or_else(lanes, |after| lanes().number(after.0).successor());
        self.scan_with(start..lanes().end(), limit, |key, value| {
            let id = key[1..].try_into().map_err(|_| StoreError::damaged("the key of a lane"))?;
            Ok((LaneId(u64::from_be_bytes(id)), decode_row(key, value)?))
        })
    }

    /// Whether the receipt of `id` has been moved out of the rows.
    pub fn is_retired(&self, id: DeltaId) -> Result<bool> {
        Ok(self.retired_through(id.lane)?.is_some_and(|retired| id.number <= retired))
    }

    /// The number through which the lane's receipts have left the rows. `None` is as good as 0.
    pub(super) fn retired_through(&self, lane: LaneId) -> Result<Option<u64>> {
        match self.get(retired_key(lane))? {
            Some(retired) => Ok(Some(retired)),
            None => Ok(self.folded_lane(lane)?.map(|folded| folded.retired)),
        }
    }

    fn lane_row(&self, lane: LaneId) -> Result<Option<Lane>> {
        self.get(lanes().number(lane.0))
    }

    pub(super) fn folded_lane(&self, lane: LaneId) -> Result<Option<FoldedLane>> {
        pages().get(self, &lane.0.to_be_bytes())
    }
}

impl ReceiptTables<'_> {
    /// Stores a lane's servers and mark.
    pub fn set_lane(&mut self, id: LaneId, lane: &Lane) {
        self.put(lanes().number(id.0), lane);
    }

    /// Notes that a lane with no deltas yet has no retired receipts, so that looking one up need
    /// not search the pages.
    pub(crate) fn begin_lane(&mut self, id: LaneId) {
        self.put(retired_key(id), &0);
    }

    pub(super) fn set_retired(&mut self, through: DeltaId) {
        self.store.rows.open.rearranges = true;
        self.put(retired_key(through.lane), &through.number);
    }

    /// Replaces a lane's rows with an entry in a page. All its receipts must have left the rows.
    pub(super) fn move_lane_to_page(&mut self, id: LaneId) -> Result<()> {
        let Some(lane) = self.lane_row(id)? else { return Ok(()) };
        let retired = self.retired_through(id)?.unwrap_or(0);
        let mut receipts = self.folded_lane(id)?.map(|old| old.receipts).unwrap_or_default();
        if receipts.is_empty()
            && let Some(range) = self.ranges_from(Form::Folded, id.delta(0), 1)?.pop()
            && range.extent.length() <= INLINE_BYTES
            && let Some(folded) = unless_damaged(self.read_folded(&range))?
            && folded.entries() <= INLINE_ENTRIES
        {
            self.remove_range(Form::Folded, &range)?;
            receipts = folded;
        }
        self.store.rows.open.rearranges = true;
        self.delete(lanes().number(id.0));
        self.delete(retired_key(id));
        let entry = (id.0.to_be_bytes(), FoldedLane { lane, retired, receipts });
        pages().insert(self.store, BTreeMap::from([entry]))
    }
}
