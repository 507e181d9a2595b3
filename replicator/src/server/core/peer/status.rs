//! How a peer's link stands, for the status and for writes that may wait on it.

use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::Grants;

use super::{Closed, Peer};
use crate::api::LinkState;
use crate::server::core::base::Env;

impl Peer {
    pub(crate) fn state(&self) -> LinkState {
        match self.exchange() {
            Some(exchange) if exchange.sender().is_stalled() => LinkState::Stalled,
            Some(_) => LinkState::Up,
            None if self.closed == Some(Closed::Held) => LinkState::Held,
            None if self.refused && self.closed.is_none() => LinkState::Refused,
            None => LinkState::Down,
        }
    }

    pub(crate) fn down_for(&self, now: Duration) -> Option<Duration> {
        (self.state() != LinkState::Up).then(|| now - self.up_at)
    }

    /// Whether the link is up or may be in a moment.
    pub(crate) fn is_near(&self) -> bool {
        (self.trying && self.closed.is_none()) || (self.connection.is_some() && self.state() != LinkState::Stalled)
    }

    /// Whether the peer may be about to name this server as its relay, which it does before its first announcement.
    ///
    /// That is taken as possible of a peer that has no other use for this server: it is granted nothing, and is not
    /// itself a relay or the other end of a pair.
    pub(crate) fn may_prove_an_end(&self) -> bool {
        let settings = &self.queues.settings;
        if settings.grants != Grants::default() || settings.relay || self.queues.is_meshed {
            return false;
        }
        let was_never_met = self.queues.inbound.following().max_delta.is_none();
        match self.exchange() {
            Some(exchange) => exchange.announced().is_none(),
            None => self.is_near() || (was_never_met && self.may_dial_in()),
        }
    }

    /// Whether a drain still waits for the peer's first connection since the start.
    pub(crate) fn may_dial_in(&self) -> bool {
        self.awaited_until.is_some() && self.heard_at.is_none() && self.closed.is_none()
    }

    /// Whether the copies here are short of what the peer has announced, or it is about to say.
    pub(crate) fn is_behind(&self, running_for: Duration) -> bool {
        let (settings, following) = (&self.queues.settings, self.queues.inbound.following());
        // A peer that we cannot dial gets one round of its own dials to find us again.
        let may_call = settings.addresses.is_empty()
            && !self.queues.is_meshed
            && self.heard_at.is_none()
            && !following.readable.is_empty();
        let announced = match self.exchange() {
            _ if settings.follow.is_empty() => return false,
            Some(exchange) => exchange.announced(),
            // What it once announced may have come by another way since.
            None if self.queues.is_meshed && !self.is_near() && self.closed != Some(Closed::Forgetting) => {
                return false;
            }
            None if self.closed == Some(Closed::Held) => Some(self.announced.unwrap_or_default()),
            None if self.closed.is_some() => None,
            None if self.is_near() || (may_call && running_for < settings.link.redial_max) => None,
            None => Some(self.announced.unwrap_or_default()),
        };
        announced.is_none_or(|announced| {
            announced > following.cursor.map(|cursor| cursor.committed.position).unwrap_or_default()
        })
    }

    /// When the next dial or resend is due.
    pub(crate) fn retry_at(&self) -> Option<Duration> {
        match self.exchange() {
            Some(exchange) => exchange.sender().resend_at().filter(|_| exchange.sender().is_stalled()),
            None => self.dial_at(),
        }
    }

    pub(crate) fn heard_at(&self) -> Option<Duration> {
        self.heard_at
    }

    /// Why the link is not up, or what holds back the queues on one that is.
    pub(crate) fn last_error(&self, store: &Store, env: &Env) -> Option<String> {
        let Some(exchange) = self.exchange() else {
            return self.closed.map(|closed| closed.cause().into()).or_else(|| self.last_error.clone());
        };
        if exchange.sender().is_stalled() {
            return Some(format!("{} is connected and does not ack", self.queues.peer));
        }
        let cursors = self.queues.outbox.cursors();
        if exchange.awaits_welcome(env) && cursors.waiting().deltas > 0 {
            return Some(format!("{} is recovering, and takes no deltas until it has finished", self.queues.peer));
        }
        let is_waiting = cursors.acked != cursors.end || self.queues.lag.waiting().0.deltas > 0;
        let is_starved = is_waiting && exchange.sender().in_flight() == 0 && !exchange.sender().has_credit();
        let starved =
            || format!("{} takes no more for now: it is paused or busy, or its disk is full", self.queues.peer);
        let no_room =
            |bytes| format!("the disk here has no room for {bytes} bytes from {}; free some space", self.queues.peer);
        exchange
            .damage()
            .cloned()
            .or(self.queues.turned_away(store, env).map(no_room))
            .or_else(|| is_starved.then(starved))
    }
}
