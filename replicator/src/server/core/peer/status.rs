//! Queries about the *link*, the one connection to a peer: whether it is up, why it is not, and
//! whether more is expected over it soon. Nothing here changes any state.
//!
//! The status shows these answers to operators. A write uses them to choose between waiting for the
//! peer and answering at once. A *drain*, an operator's wait for the queues to empty, uses them to
//! tell whether more may still arrive. Where the link's state is not known yet, the answers lean
//! towards waiting.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::{Grants, Position, ServerName};

use super::Peer;
use super::closed::Closed;
use super::exchange::Exchange;
use super::twins::RefusedAsTwin;
use crate::api::{LinkState, Refusal, RepeatedFault, TwinStatus};
use crate::server::core::base::Env;

/// A peer's report that makes this server refuse all writes, if there is one: a peer refuses it as
/// a twin (a second running copy of one server), and it has no link to any other peer.
pub(crate) fn refused_as_twin(
    peers: &BTreeMap<ServerName, Peer>,
    env: &Env,
) -> Option<RefusedAsTwin> {
    if peers.values().any(|peer| peer.exchange().is_some()) {
        return None;
    }
    // An operator overrules a peer by holding its link.
    let reports =
        peers.values().filter(|peer| !peer.is_held()).filter_map(|peer| peer.twin_report(env));
    reports.max_by_key(|report| report.until).filter(|report| env.elapsed() < report.until)
}

impl Peer {
    pub(crate) fn state(&self) -> LinkState {
        match self.exchange() {
            Some(exchange) if exchange.sender().is_stalled() => LinkState::Stalled,
            Some(_) => LinkState::Up,
            None if self.is_held() => LinkState::Held,
            None if self.dial.is_refused() && !self.is_closed() => LinkState::Refused,
            None => LinkState::Down,
        }
    }

    /// Whether nothing may pass to or from the peer, by link, relay or bundle.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Whether an operator keeps the link closed.
    pub(crate) fn is_held(&self) -> bool {
        self.closed == Some(Closed::Held)
    }

    /// How long the link has not been up, counted from the peer's loading at most.
    pub(crate) fn down_for(&self, now: Duration) -> Option<Duration> {
        (self.state() != LinkState::Up).then(|| now - self.last.up_at)
    }

    /// The fault in which the last connections have all ended, unless the link is closed.
    pub(crate) fn repeated_fault(&self, now: Duration) -> Option<RepeatedFault> {
        self.faults.status(now).filter(|_| !self.is_closed())
    }

    /// When the peer was last heard on a link since it was loaded, on the monotonic clock.
    pub(crate) fn heard_at(&self) -> Option<Duration> {
        self.last.heard_at
    }

    /// When the next dial is due, or the next resend on a stalled link.
    pub(crate) fn retry_at(&self) -> Option<Duration> {
        match self.exchange() {
            Some(exchange) => {
                exchange.sender().resend_at().filter(|_| exchange.sender().is_stalled())
            }
            None => self.next_dial(),
        }
    }

    /// Whether the link is up, or may be in a moment because a dial or a handshake is under way.
    pub(crate) fn is_near(&self) -> bool {
        let is_dialling = self.dial.is_trying() && !self.is_closed();
        is_dialling || (self.connection.is_some() && self.state() != LinkState::Stalled)
    }

    /// Whether the last attempt at a link was refused, and another is under way.
    pub(crate) fn awaits_answer(&self) -> bool {
        self.dial.is_refused() && self.is_near()
    }

    /// The answer to a write for this peer, if the link is refused.
    pub(crate) fn refusal_of_link(&self, env: &Env) -> Option<Refusal> {
        if self.state() != LinkState::Refused {
            return None;
        }
        Some(match self.twin_report(env) {
            Some(report) => report.refusal,
            None => Refusal::Unwelcome(self.queues.peer.clone()),
        })
    }

    fn twin_report(&self, env: &Env) -> Option<RefusedAsTwin> {
        self.twins.report_against(env.instance, &self.queues.peer)
    }

    /// The twins of the peer and of this server that still seem to run.
    pub(crate) fn twin_statuses(&self, env: &Env) -> Vec<TwinStatus> {
        self.twins.statuses(env, &self.queues.peer)
    }

    /// Whether the peer may be about to name this server as its relay. It would do so before its
    /// first ack that announces a position.
    ///
    /// That is expected only of a peer with no other use for this server: one that is granted
    /// nothing, is not itself a relay, and is not reached through the mesh.
    pub(crate) fn may_prove_an_end(&self) -> bool {
        let settings = &self.queues.settings;
        if settings.grants != Grants::default() || settings.relay || self.queues.is_meshed {
            return false;
        }
        // Every hello leaves the peer's `max_delta` on record.
        let was_never_linked = self.queues.inbound.following().max_delta.is_none();
        match self.exchange() {
            Some(exchange) => exchange.announced().is_none(),
            None => self.is_near() || (was_never_linked && self.may_dial_in()),
        }
    }

    /// Whether a drain still waits for the peer's first connection since the start.
    pub(crate) fn may_dial_in(&self) -> bool {
        self.dial.inbound_wait_ends().is_some() && self.last.heard_at.is_none() && !self.is_closed()
    }

    /// Whether the copies here lack history that the peer's acks have said it has, or its next such
    /// ack is expected soon. `running_for` is the time since this server started.
    pub(crate) fn is_behind(&self, running_for: Duration) -> bool {
        if self.queues.settings.follow.is_empty() {
            return false;
        }
        if let Some(exchange) = self.exchange() {
            return exchange.announced().is_none_or(|announced| self.is_short_of(announced));
        }
        // What the peer once announced may have come through the mesh since.
        if self.queues.is_meshed && !self.is_near() && self.closed != Some(Closed::Forgetting) {
            return false;
        }
        let expects_link = match self.closed {
            Some(Closed::Held) => false,
            Some(Closed::Forgetting) => true,
            None => self.is_near() || self.is_in_first_round_of_dials(running_for),
        };
        expects_link || self.is_short_of(self.last.announced.unwrap_or_default())
    }

    /// Whether this server's cursor in the peer's history is before `position`.
    fn is_short_of(&self, position: Position) -> bool {
        let cursor = self.queues.inbound.following().cursor;
        cursor.map(|cursor| cursor.committed.position).unwrap_or_default() < position
    }

    /// Whether a followed peer that cannot be dialled may not have tried to dial in since the
    /// start.
    fn is_in_first_round_of_dials(&self, running_for: Duration) -> bool {
        let settings = &self.queues.settings;
        settings.addresses.is_empty()
            && !self.queues.is_meshed
            && self.last.heard_at.is_none()
            && !self.queues.inbound.following().readable.is_empty()
            && running_for < settings.link.redial_max
    }

    /// Why the link is not up, or what holds back the queues on one that is.
    pub(crate) fn last_error(&self, store: &Store, env: &Env) -> Option<String> {
        match (self.exchange(), self.closed) {
            (Some(exchange), _) => self.obstacle_on_link(store, env, exchange),
            (None, Some(closed)) => Some(closed.cause().into()),
            (None, None) => self.last.error.clone(),
        }
    }

    fn obstacle_on_link(&self, store: &Store, env: &Env, exchange: &Exchange) -> Option<String> {
        let peer = &self.queues.peer;
        let sender = exchange.sender();
        if sender.is_stalled() {
            return Some(format!("{peer} is connected and does not ack"));
        }
        let cursors = self.queues.outbox.cursors();
        if exchange.is_welcome_overdue(env.elapsed()) && cursors.waiting().deltas > 0 {
            return Some(format!(
                "{peer} is recovering, and takes no deltas until it has finished"
            ));
        }
        if let Some(damage) = exchange.damage() {
            return Some(damage.clone());
        }
        if let Some(bytes) = self.queues.turned_away(store, env) {
            return Some(format!(
                "the disk here has no room for {bytes} bytes from {peer}; free some space"
            ));
        }
        let has_unsent = cursors.acked != cursors.end || self.queues.lag.waiting().0.deltas > 0;
        if has_unsent && sender.delete_room().is_some() {
            return Some(format!("{peer} takes no more for now: its disk is full"));
        }
        if has_unsent && sender.in_flight() == 0 && !sender.has_credit() {
            return Some(format!(
                "{peer} takes no more for now: it is paused or busy, or its disk is full"
            ));
        }
        None
    }
}
