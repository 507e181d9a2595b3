//! Choosing which kind of message a connection sends next.
//!
//! Deltas (writes for the peer's streams), history (committed writes of streams hosted here) and
//! mesh items (relayed traffic) share one window of unacked bytes. They take turns, one message
//! each, so that a backlog of one kind cannot starve another. The connection's `Exchange` asks
//! whose turn it is, and makes the message. Only mesh items wait here, because the `mesh` folder
//! makes those ahead of their turn.

use std::collections::VecDeque;

use bytes::Bytes;

/// The most messages of mesh items that are made ahead of the window.
const MESH_MESSAGES_AHEAD: usize = 4;

/// The kinds of message that take turns, in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MessageKind {
    Deltas,
    History,
    MeshItems,
}

impl MessageKind {
    /// The number of kinds. After this many turns in a row with nothing to send, all are idle.
    pub(super) const COUNT: usize = 3;

    fn next(self) -> Self {
        match self {
            Self::Deltas => Self::History,
            Self::History => Self::MeshItems,
            Self::MeshItems => Self::Deltas,
        }
    }
}

/// The round robin of one connection.
pub(super) struct SendScheduler {
    /// The kind that has the next turn.
    turn: MessageKind,
    /// The messages of mesh items that may be sent, oldest first.
    mesh_ready: VecDeque<Vec<Bytes>>,
    /// The number of messages that the mesh has made and that are unsent: those in `mesh_ready`,
    /// and those that still wait for a sync.
    mesh_reserved: usize,
}

impl SendScheduler {
    pub(super) fn new(first: MessageKind) -> Self {
        Self { turn: first, mesh_ready: VecDeque::new(), mesh_reserved: 0 }
    }

    /// Returns the kind whose turn it is, and passes the turn on.
    pub(super) fn take_turn(&mut self) -> MessageKind {
        let turn = self.turn;
        self.turn = turn.next();
        turn
    }

    pub(super) fn has_room_for_mesh_message(&self) -> bool {
        self.mesh_reserved < MESH_MESSAGES_AHEAD
    }

    /// Counts a message that the mesh has made, and will push after the next sync.
    pub(super) fn reserve_mesh_message(&mut self) {
        self.mesh_reserved += 1;
    }

    pub(super) fn push_mesh_message(&mut self, items: Vec<Bytes>) {
        assert!(
            self.mesh_ready.len() < self.mesh_reserved,
            "a message of mesh items is reserved before it is pushed"
        );
        self.mesh_ready.push_back(items);
    }

    pub(super) fn pop_mesh_message(&mut self) -> Option<Vec<Bytes>> {
        let items = self.mesh_ready.pop_front()?;
        self.mesh_reserved -= 1;
        Some(items)
    }
}

#[cfg(test)]
mod tests {
    use super::MessageKind::{Deltas, History, MeshItems};
    use super::*;

    #[test]
    fn every_kind_gets_one_turn_in_each_round() {
        let mut scheduler = SendScheduler::new(History);
        let turns = [(); MessageKind::COUNT + 1].map(|()| scheduler.take_turn());
        assert_eq!(turns, [History, MeshItems, Deltas, History]);
    }

    #[test]
    fn a_mesh_message_takes_room_from_its_reservation_until_it_is_sent() {
        let mut scheduler = SendScheduler::new(History);
        for _ in 0..MESH_MESSAGES_AHEAD {
            assert!(scheduler.has_room_for_mesh_message());
            scheduler.reserve_mesh_message();
        }
        assert_eq!(scheduler.pop_mesh_message(), None);
        scheduler.push_mesh_message(vec![Bytes::from("item")]);
        assert!(!scheduler.has_room_for_mesh_message());
        assert_eq!(scheduler.pop_mesh_message(), Some(vec![Bytes::from("item")]));
        assert!(scheduler.has_room_for_mesh_message());
    }
}
