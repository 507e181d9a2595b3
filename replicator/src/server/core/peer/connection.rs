//! One connection to a peer: its stage, its timeout, and whether it outranks a newer one.
//!
//! Either server may dial, so both may do it at once. Each would then replace its own connection
//! with the other's, and none would be left. The two therefore apply one rule, with no message: of
//! two simultaneous connections, they keep the one dialled by the server whose name sorts first.
//! The `Peer` owns the connection, and closes whichever one loses. Nothing here sends or writes.

use std::time::Duration;

use tidepost_wire::{Capabilities, Introduction, ServerName};

use super::exchange::Exchange;
use crate::api::PeerSettings;
use crate::server::core::base::{Connected, ConnectionId};
use crate::server::core::origin::OfferedLane;

/// Two connections that begin within this time of each other count as simultaneous dials.
pub(super) const SIMULTANEOUS: Duration = Duration::from_secs(2);

/// A connection that a peer has adopted. Its times are on the monotonic clock.
pub(super) struct Connection {
    pub(super) id: ConnectionId,
    /// The other end's network address, which is only shown to operators.
    pub(super) address: String,
    /// The capabilities that this server has offered, or `None` under the older protocol
    /// `tidepost/1`.
    pub(super) offer: Option<Capabilities>,
    /// The peer's introduction, the frame that names its process and capabilities, once it has
    /// come. There is none under `tidepost/1`.
    pub(super) introduction: Option<Introduction>,
    /// Whether it was dialled by the server whose name sorts first.
    is_preferred: bool,
    pub(super) began: Duration,
    /// When the peer was last heard on it, or else when it began.
    pub(super) heard_at: Duration,
    pub(super) stage: Stage,
}

/// How far a connection has come. It only moves from the first stage to the second.
pub(super) enum Stage {
    /// The peer's hello is awaited. These are the lanes (sequences of writes) that ours offered.
    Handshake(Vec<OfferedLane>),
    /// The peer's hello has been accepted.
    Established(Box<Exchange>),
}

/// Whether `new` was dialled by the one of the two servers whose name sorts first.
pub(super) fn is_preferred_direction(
    this_server: &ServerName,
    peer: &ServerName,
    new: &Connected,
) -> bool {
    let was_dialled_here = new.dialled.is_some();
    was_dialled_here == (this_server < peer)
}

impl Connection {
    pub(super) fn new(
        now: Duration,
        new: Connected,
        is_preferred: bool,
        offers: Vec<OfferedLane>,
    ) -> Self {
        Self {
            id: new.connection,
            address: new.address,
            offer: new.offer,
            introduction: None,
            is_preferred,
            began: now,
            heard_at: now,
            stage: Stage::Handshake(offers),
        }
    }

    /// Whether a connection that begins `now` is to be closed in favour of this one.
    pub(super) fn wins_over_new(&self, now: Duration, is_new_preferred: bool) -> bool {
        self.is_preferred && !is_new_preferred && now < self.began + SIMULTANEOUS
    }

    /// The capabilities that both ends have offered. There are none before the peer's introduction.
    pub(super) fn capabilities(&self) -> Capabilities {
        let theirs = self.introduction.map(|theirs| theirs.capabilities);
        self.offer.unwrap_or_default() & theirs.unwrap_or_default()
    }

    pub(super) fn exchange(&self) -> Option<&Exchange> {
        match &self.stage {
            Stage::Established(exchange) => Some(exchange),
            Stage::Handshake(_) => None,
        }
    }

    pub(super) fn exchange_mut(&mut self) -> Option<&mut Exchange> {
        match &mut self.stage {
            Stage::Established(exchange) => Some(exchange),
            Stage::Handshake(_) => None,
        }
    }

    /// How long the peer has for its whole handshake, or may be silent after it.
    pub(super) fn timeout(&self, settings: &PeerSettings) -> Duration {
        match self.stage {
            Stage::Handshake(_) => settings.link.handshake_time(),
            Stage::Established(_) => settings.link.dead_after,
        }
    }

    /// When the connection is given up. Frames put that off only after the handshake.
    pub(super) fn deadline(&self, settings: &PeerSettings) -> Duration {
        let since = match self.stage {
            Stage::Handshake(_) => self.began,
            Stage::Established(_) => self.heard_at,
        };
        since + self.timeout(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::key_of;

    /// The connection that `dialler` made, as `server` adopts it at time zero.
    fn seen_by(server: &str, peer: &str, dialler: &str) -> Connection {
        let new = Connected {
            connection: ConnectionId(1),
            key: key_of(peer).public(),
            address: String::new(),
            dialled: (dialler == server).then(|| peer.parse().unwrap()),
            offer: None,
        };
        let is_preferred =
            is_preferred_direction(&server.parse().unwrap(), &peer.parse().unwrap(), &new);
        Connection::new(Duration::ZERO, new, is_preferred, Vec::new())
    }

    #[test]
    fn both_ends_keep_the_dial_of_the_lower_name_in_whichever_order_the_two_arrive() {
        for (server, peer) in [("north", "south"), ("south", "north")] {
            for (first, second) in [("north", "south"), ("south", "north")] {
                let new = seen_by(server, peer, second);
                let keeps_first =
                    seen_by(server, peer, first).wins_over_new(SIMULTANEOUS / 2, new.is_preferred);
                assert_eq!(if keeps_first { first } else { second }, "north", "at {server}");
            }
        }
    }

    #[test]
    fn a_later_dial_or_one_in_the_same_direction_replaces_the_connection() {
        let old = seen_by("north", "south", "north");
        assert!(!old.wins_over_new(SIMULTANEOUS, false));
        assert!(!old.wins_over_new(Duration::ZERO, true));
    }

    #[test]
    fn frames_do_not_prolong_a_handshake() {
        let settings = PeerSettings::new(key_of("south").public());
        let mut connection = seen_by("north", "south", "north");
        connection.heard_at = Duration::from_secs(1);
        assert_eq!(connection.deadline(&settings), settings.link.handshake_time());
    }
}
