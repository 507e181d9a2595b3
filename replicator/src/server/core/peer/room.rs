//! Telling a peer what this server has no room for, and letting deletes reach a full disk.
//!
//! A `Full` frame names the streams for which the peer is to refuse new records, and says whether
//! the whole disk is full. A server with a full disk would otherwise give no credit, and so never
//! get the delete that frees it. Instead it goes on giving a little, and the peer spends that only
//! on deletes and on what must precede them. It marks each such message with a `Freeing` frame.
//!
//! Those messages may use half of the disk's reserve, and beyond that a small [`Overdraft`]. So a
//! peer that marks other data does only bounded harm. Nothing here writes to the store.

use bytes::Bytes;
use tidepost_wire::{Batch, EnvelopeKind, Grants, Item, Pattern, Run, StreamName, decode, limits};

use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, Space};

/// The most that one peer may send towards deletes when even the reserve has no room.
const OVERDRAFT_BYTES: u64 = 256 << 10;
/// The room for deletes is reported in steps of this size, so that few frames are needed.
const ROOM_STEP: u64 = 64 << 10;

/// What a peer has sent beyond the room in the reserve. It outlives connections.
#[derive(Default)]
pub(crate) struct Overdraft {
    /// At most [`OVERDRAFT_BYTES`].
    used: u64,
}

impl Overdraft {
    /// How much the peer may still send towards deletes.
    pub(super) fn room(&self, space: Space) -> u64 {
        space.room_to_half_reserve().saturating_add(OVERDRAFT_BYTES - self.used)
    }

    /// Takes a message of this cost if there is room for it, and returns whether there was.
    pub(super) fn try_take(&mut self, space: Space, cost: u64) -> bool {
        let has_room = cost <= self.room(space);
        if has_room {
            self.used += cost.saturating_sub(space.room_to_half_reserve());
        }
        has_room
    }

    /// Takes note that the disk has this many more bytes free.
    pub(crate) fn repay(&mut self, freed: u64) {
        self.used = self.used.saturating_sub(freed);
    }
}

/// What this server has told the peer on one connection.
#[derive(Default)]
pub(super) struct OwnFullness {
    /// The number of the last `Full` frame, or 0 before the first.
    number: u64,
    delete_room: Option<u64>,
    streams: Vec<StreamName>,
    /// The version of the server's set of full streams from which `streams` was taken.
    streams_version: u64,
    /// The offset of the last message that the peer has marked as freeing space.
    freeing_at: Option<u64>,
}

impl OwnFullness {
    /// The room for deletes that the peer has been told of, while the disk is full.
    pub(super) fn delete_room(&self) -> Option<u64> {
        self.delete_room
    }

    /// Sends a `Full` frame if there is news. The peer learns only of streams that it may write.
    pub(super) fn report(
        &mut self,
        env: &Env,
        out: &mut Effects,
        connection: ConnectionId,
        grants: &Grants,
        delete_room: Option<u64>,
    ) {
        let delete_room = delete_room.map(|room| room - room % ROOM_STEP);
        let mut has_news = delete_room != self.delete_room;
        self.delete_room = delete_room;
        if self.streams_version != env.full_streams.version() {
            self.streams_version = env.full_streams.version();
            let may_write = |name: &&StreamName| {
                [&grants.append, &grants.write].iter().any(|list| Pattern::any_matches(list, name))
            };
            let writable = env.full_streams.names().filter(may_write);
            let streams: Vec<_> = writable.take(limits::PAGE_MARKS).cloned().collect();
            has_news |= streams != self.streams;
            self.streams = streams;
        }
        if has_news {
            self.number += 1;
            let streams = self.streams.clone();
            out.send(
                connection,
                ImmediateFrame::Full { number: self.number, delete_room, streams },
            );
        }
    }

    /// Takes the peer's `Freeing` frame. A repeat of an earlier one changes nothing.
    pub(super) fn note_freeing(&mut self, offset: u64) {
        self.freeing_at = self.freeing_at.max(Some(offset));
    }

    /// Whether the peer has marked the message that starts at `offset` as freeing space.
    pub(super) fn is_freeing(&self, offset: u64) -> bool {
        self.freeing_at == Some(offset)
    }
}

/// The streams that the peer has said are full, on one connection.
#[derive(Default)]
pub(super) struct PeerFullness {
    /// The number of the last `Full` frame, or 0 before the first.
    number: u64,
    /// Sorted by name.
    streams: Vec<StreamName>,
}

impl PeerFullness {
    /// Takes the list of a `Full` frame unless that is a repeat, and returns whether it did.
    pub(super) fn update(&mut self, number: u64, mut streams: Vec<StreamName>) -> bool {
        let is_new = number > self.number;
        if is_new {
            streams.sort();
            *self = Self { number, streams };
        }
        is_new
    }

    pub(super) fn streams(&self) -> &[StreamName] {
        &self.streams
    }
}

/// Whether an encoded item of relayed traffic lets its destination free space: a delete, a stream
/// that was made anew, or outcomes, after which the deltas that they settle may give way.
pub(crate) fn frees_space(item: &Bytes) -> bool {
    match decode(item) {
        Ok(Item::Run(carried)) => {
            let is_made_anew = carried.life.is_none() && carried.placement.before.place.index > 0;
            is_made_anew || Run::from_bytes(&carried.run).is_ok_and(|run| run.deletes_stream())
        }
        Ok(Item::Envelope(envelope)) => match envelope.header.route.kind {
            EnvelopeKind::Deltas => Batch::from_bytes(envelope.body)
                .is_ok_and(|batch| batch.runs().iter().any(Run::deletes_stream)),
            EnvelopeKind::Outcomes => true,
            EnvelopeKind::Answer => false,
        },
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::Fixture;

    #[test]
    fn with_no_byte_free_a_peer_may_send_its_overdraft_and_more_only_once_space_is_freed() {
        let mut server = Fixture::new("north");
        server.env.disk.free = 0;
        let space = server.env.space(&server.store);
        let mut overdraft = Overdraft::default();
        assert!(!overdraft.try_take(space, OVERDRAFT_BYTES + 1));
        assert!(overdraft.try_take(space, OVERDRAFT_BYTES));
        assert!(!overdraft.try_take(space, 1));
        overdraft.repay(1000);
        assert_eq!(overdraft.room(space), 1000);
    }

    #[test]
    fn a_repeated_frame_does_not_bring_back_an_earlier_list() {
        let mut peer = PeerFullness::default();
        let streams = || vec!["logs".parse().unwrap()];
        assert!(peer.update(1, streams()) && peer.update(2, Vec::new()));
        assert!(!peer.update(1, streams()));
        assert!(peer.streams().is_empty());
    }
}
