//! A stream is idle only if its remote users have been idle too, and their writes and reads may wait behind a cut link.
//!
//! So a stream whose deadline has passed lives on until every peer that has used it is *caught up*: the host has had
//! all that the peer did up to the deadline. It does not wait for a peer that has been away for longer than it may be.

use std::time::Duration;

use tidepost_queues::{Result, SteadyTime};
use tidepost_wire::{Capabilities, ServerName, StreamName};

use crate::server::core::Core;
use crate::server::core::host::users_of;

/// How long a peer that has no `expect_offline` may be away.
const DEFAULT_ABSENCE: Duration = Duration::from_secs(7 * 24 * 3600);
/// A stream that waits is looked at again after this part of the time that it has waited, within these bounds.
const WAIT_PART: u32 = 8;
const SHORTEST_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
impl Core {
    /// How long until a stream whose deadline has passed is looked at again. With zero, no user is waited for.
    pub(crate) fn wait_for_users(&mut self, stream: &StreamName, deadline: SteadyTime) -> Result<Duration> {
        let mut longest = Duration::ZERO;
        for (user, used_at) in users_of(&self.store, &self.env, stream)? {
            longest = longest.max(self.wait_for_user(&user, used_at, deadline)?);
        }
        let pause = (self.env.steady().since(deadline) / WAIT_PART).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        Ok(longest.min(pause))
    }

    /// The longest that this peer is still waited for.
    fn wait_for_user(&mut self, user: &ServerName, used_at: SteadyTime, deadline: SteadyTime) -> Result<Duration> {
        let Some(peer) = self.peers.get_mut(user) else { return Ok(Duration::ZERO) };
        let now = self.env.steady();
        let on_link = peer.heard_at().map(|at| now.before(self.env.elapsed() - at));
        let by_beat = self.mesh.heartbeat_age(&self.env, user).map(|age| now.before(age));
        let can_flush = peer.capabilities().is_some_and(|link| link.contains(Capabilities::FLUSH));
        match peer.exchange_mut() {
            Some(exchange) if can_flush => exchange.ask_to_flush(&self.env, &mut self.out, deadline),
            Some(exchange) => {
                let has_backlog = exchange.has_backlog(&self.store)?;
                peer.queues.catch_up.infer(now, on_link.unwrap_or_default(), has_backlog);
            }
            None => {
                peer.queues.catch_up.infer(now, by_beat.unwrap_or_default(), self.mesh.has_backlog(&self.env, user))
            }
        }
        if peer.queues.catch_up.through >= deadline {
            return Ok(Duration::ZERO);
        }
        if peer.exchange().is_some() {
            return Ok(Duration::MAX);
        }
        // If it has not been heard in this run, it may have been there until the start, or until the deadline.
        let heard_at = on_link.max(by_beat).unwrap_or(deadline.min(self.env.clock.started_at()));
        let expected = peer.queues.settings.expect_offline;
        let may_be_away = if expected.is_zero() { DEFAULT_ABSENCE } else { expected };
        Ok(heard_at.max(used_at).after(may_be_away).since(now))
    }
}
