//! Writes that wait while disk space is being freed for them.
//!
//! *Kept* deltas are writes that have their outcome, and are stored only in case their host loses
//! them. They may fill the disk, but must give way to new data, and the space that they free
//! arrives a moment after they are removed. A write that needs that space waits here instead of
//! being refused. So does one in a burst that has filled the disk faster than the storage could
//! clean and compress. Waiting writes are only in memory and have not been answered, and no later
//! write overtakes them.

use std::collections::VecDeque;
use std::time::Duration;

use super::submit::{WriteGroup, bytes_of};
use crate::server::core::base::{Env, Mode, Space, Ticket};

/// A write for which no room has been made in this time is refused.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

struct Waiting {
    group: WriteGroup,
    /// The size of the group's records.
    bytes: u64,
    /// When the wait ends, on the monotonic clock.
    deadline: Duration,
}

/// The writes that are neither accepted nor refused yet, oldest first.
#[derive(Default)]
pub(crate) struct AwaitingRoom {
    queue: VecDeque<Waiting>,
}

impl AwaitingRoom {
    /// Holds the group if it has to wait, and otherwise gives it back.
    pub(crate) fn hold_if_needed(
        &mut self,
        env: &Env,
        space: Space,
        group: WriteGroup,
    ) -> Option<WriteGroup> {
        let bytes = bytes_of(&group);
        if self.queue.is_empty() && !is_worth_waiting(env, space, bytes) {
            return Some(group);
        }
        self.queue.push_back(Waiting { group, bytes, deadline: env.elapsed() + LONGEST_WAIT });
        None
    }

    /// Takes out the oldest group, if it has room now or will not get any.
    pub(crate) fn pop_ready(&mut self, env: &Env, space: Space) -> Option<WriteGroup> {
        let is_ready = |first: &mut Waiting| {
            first.deadline <= env.elapsed() || !is_worth_waiting(env, space, first.bytes)
        };
        self.queue.pop_front_if(is_ready).map(|first| first.group)
    }

    /// The room that the waiting writes need.
    pub(crate) fn wanted_bytes(&self) -> u64 {
        self.queue.iter().map(|waiting| waiting.bytes).sum()
    }

    /// When the oldest write stops waiting.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.queue.front().map(|first| first.deadline)
    }

    /// Discards the group whose first write has this ticket.
    pub(crate) fn cancel(&mut self, ticket: Ticket) {
        self.queue.retain(|each| each.group.first().is_none_or(|(first, _)| *first != ticket));
    }
}

/// Whether a write of this size lacks room, and removing kept deltas would make enough, or cleaning
/// might. Only a server that runs cleans in the background.
fn is_worth_waiting(env: &Env, space: Space, bytes: u64) -> bool {
    let may_get_room = space.after_reclaiming().has_room_for(bytes)
        || (space.is_cleaning() && env.mode == Mode::Serve);
    !space.has_room_for(bytes) && may_get_room && env.may_write()
}
