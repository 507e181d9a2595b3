//! A stream is idle only if its remote users have been idle too, and their writes and reads may wait behind a cut link.
//!
//! So a stream whose deadline has passed lives on until every peer that has used it is *caught up*: the host has had
//! all that the peer did up to the deadline. It does not wait for a peer that has been away for longer than it may be.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{Result, SteadyTime};
use tidepost_wire::{Capabilities, Pattern, ServerName, StreamName};

use crate::server::core::Core;
use crate::server::core::base::Context;

/// How long a peer that has no `expect_offline` may be away.
const DEFAULT_ABSENCE: Duration = Duration::from_secs(7 * 24 * 3600);
/// A stream that waits is looked at again after this part of the time that it has waited, within these bounds.
const WAIT_PART: u32 = 8;
const SHORTEST_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A sign of life overtakes deltas, and gives them this long to show up.
const SETTLE_TIME: Duration = Duration::from_secs(3);

/// How far the host is known to have had all of one peer's writes and reads.
#[derive(Default)]
pub(crate) struct CaughtUp {
    through: SteadyTime,
    /// Only for a peer that cannot be asked to flush.
    sign_of_life: Option<SignOfLife>,
}

struct SignOfLife {
    given_at: SteadyTime,
    noticed_at: SteadyTime,
}

impl CaughtUp {
    /// The peer has answered a flush that was asked for at this time.
    pub(crate) fn flushed(&mut self, asked_at: SteadyTime) {
        self.through = self.through.max(asked_at);
    }

    /// The peer was alive at `heard_at`. That counts once it has settled, and no backlog of the peer's is known of.
    fn infer(&mut self, now: SteadyTime, heard_at: SteadyTime, has_backlog: bool) {
        let has_settled = |sign: &mut SignOfLife| now.since(sign.noticed_at) >= SETTLE_TIME && !has_backlog;
        if let Some(sign) = self.sign_of_life.take_if(has_settled) {
            self.through = self.through.max(sign.given_at);
        }
        if heard_at > self.through {
            self.sign_of_life.get_or_insert(SignOfLife { given_at: heard_at, noticed_at: now });
        }
    }
}

/// The users of a stream that has a deadline. 0.1.0 recorded none, so any peer with a grant may have used its streams.
fn users_of(cx: &Context, stream: &StreamName) -> Result<BTreeMap<ServerName, SteadyTime>> {
    if let Some(recorded) = cx.store.stream_users(stream)? {
        return Ok(recorded);
    }
    let mut users = BTreeMap::new();
    for (name, peer) in &cx.settings.peers {
        let granted = [&peer.grants.read, &peer.grants.append, &peer.grants.write];
        if granted.into_iter().any(|patterns| Pattern::any_matches(patterns, stream)) {
            users.insert(name.clone(), SteadyTime::default());
        }
    }
    Ok(users)
}

/// Records a use of a stream that expires when idle. To be called before its deadline is set.
pub(crate) fn note_user(cx: &mut Context, stream: &StreamName, user: &ServerName) -> Result<()> {
    let is_new = cx.store.deadline(stream)?.is_none();
    let is_remote = user != cx.name();
    if !is_new && !is_remote {
        return Ok(());
    }
    // A new stream gets a record even with no user in it, which tells it from a stream of 0.1.0.
    let mut users = if is_new { BTreeMap::new() } else { users_of(cx, stream)? };
    if is_remote {
        users.insert(user.clone(), cx.steady());
    }
    cx.store.set_stream_users(stream, &users);
    Ok(())
}

impl Core {
    /// How long until a stream whose deadline has passed is looked at again. With zero, no user is waited for.
    pub(crate) fn wait_for_users(&mut self, stream: &StreamName, deadline: SteadyTime) -> Result<Duration> {
        let mut longest = Duration::ZERO;
        for (user, used_at) in users_of(&self.cx, stream)? {
            longest = longest.max(self.wait_for_user(&user, used_at, deadline)?);
        }
        let pause = (self.cx.steady().since(deadline) / WAIT_PART).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        Ok(longest.min(pause))
    }

    /// The longest that this peer is still waited for.
    fn wait_for_user(&mut self, user: &ServerName, used_at: SteadyTime, deadline: SteadyTime) -> Result<Duration> {
        let (cx, Some(peer)) = (&mut self.cx, self.peers.get_mut(user)) else { return Ok(Duration::ZERO) };
        let now = cx.steady();
        let on_link = peer.heard_at().map(|at| now.before(cx.elapsed() - at));
        let by_beat = self.mesh.age(cx, user).map(|age| now.before(age));
        let can_flush = peer.capabilities().is_some_and(|link| link.contains(Capabilities::FLUSH));
        match peer.exchange_mut() {
            Some(exchange) if can_flush => exchange.ask_to_flush(cx, deadline),
            Some(exchange) => {
                let has_backlog = exchange.has_backlog(cx)?;
                peer.queues.catch_up.infer(now, on_link.unwrap_or_default(), has_backlog);
            }
            None => peer.queues.catch_up.infer(now, by_beat.unwrap_or_default(), self.mesh.has_backlog(cx, user)),
        }
        if peer.queues.catch_up.through >= deadline {
            return Ok(Duration::ZERO);
        }
        if peer.exchange().is_some() {
            return Ok(Duration::MAX);
        }
        // If it has not been heard in this run, it may have been there until the start, or until the deadline.
        let heard_at = on_link.max(by_beat).unwrap_or(deadline.min(cx.clock.started_at()));
        let expected = peer.queues.settings.expect_offline;
        let may_be_away = if expected.is_zero() { DEFAULT_ABSENCE } else { expected };
        Ok(heard_at.max(used_at).after(may_be_away).since(now))
    }
}
