//! Deciding how far a recovering host trims its own streams, so that it recovers in the room that
//! it ran in.
//!
//! Peers may give back far more history than the host's retention rules keep. The host does not
//! know yet how much of that *excess* its other followers lack. It does know that they lack only
//! the newest part, and no more than it would have kept for them. So it keeps all excess while the
//! disk has room, and otherwise that *allowance*, and trims the oldest runs of all streams first.
//!
//! Each pass of `retention` measures the excess, from which this file makes the [`TrimPlan`] of the
//! next. The state is only in memory, and nothing here writes to the store.

use std::time::Duration;

use tidepost_queues::Store;

use crate::api::Settings;
use crate::server::core::base::{Env, UntrimmedGroup};

/// One pass trims at most the oldest of this many equal parts of the range of Lamport stamps.
const PARTS: u64 = 16;
/// The allowance is halved whenever the disk has stayed full for this long. That leaves the storage
/// time to free what has been trimmed.
const FULL_FOR: Duration = Duration::from_secs(5);
/// After a recovery the followers have this long to say how much of the excess they lack.
const FOLLOWERS_REPORT_WITHIN: Duration = Duration::from_secs(600);

/// What one pass may trim. The default is nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct TrimPlan {
    /// The highest Lamport stamp of a run that may go.
    through: u64,
    bytes_left: u64,
}

impl TrimPlan {
    /// Whether a run with this stamp may go, after `bytes` of its stream.
    pub(super) fn allows(self, stamp: u64, bytes: u64) -> bool {
        stamp <= self.through && bytes < self.bytes_left
    }
}

/// What a pass has found.
pub(super) struct Measured {
    /// The bytes beyond the rules that are left.
    pub(super) excess_bytes: u64,
    /// Whether the disk has no room for what a peer is to send next.
    pub(super) is_full: bool,
}

/// The plan of the present pass, and what is known for the next.
#[derive(Default)]
pub(super) struct RecoveryTrims {
    pub(super) plan: TrimPlan,
    /// The lowest stamp among the runs that the present pass has left beyond their rules.
    oldest_left: Option<u64>,
    /// How often the allowance has been halved.
    halvings: u32,
    /// Since when, on the monotonic clock, the disk has been full with this allowance.
    full_since: Option<Duration>,
}

impl RecoveryTrims {
    /// Notes that a stream has been trimmed by `bytes`.
    pub(super) fn note_trimmed(&mut self, bytes: u64) {
        self.plan.bytes_left = self.plan.bytes_left.saturating_sub(bytes);
    }

    /// Notes the stamp of a stream's oldest run that is beyond its rule and stays.
    pub(super) fn note_left(&mut self, stamp: u64) {
        self.oldest_left = Some(stamp.min(self.oldest_left.unwrap_or(stamp)));
    }

    /// Plans the next pass, and returns whether that has something to trim. `measured` is `None` if
    /// the pass could not look at every stream.
    pub(super) fn end_pass(
        &mut self,
        store: &Store,
        env: &Env,
        measured: Option<Measured>,
    ) -> bool {
        self.plan = TrimPlan::default();
        let oldest = self.oldest_left.take();
        let Some(Measured { excess_bytes, is_full }) = measured else { return false };
        let space = env.space(store);
        let now = env.elapsed();
        if !is_full {
            self.full_since = None;
        } else if now >= *self.full_since.get_or_insert(now) + FULL_FOR {
            self.halvings += 1;
            self.full_since = Some(now);
        }
        let limit = Settings::chosen(env.settings.untrimmed_bytes).unwrap_or(u64::MAX);
        let allowance = limit.min(space.largest_share()).unbounded_shr(self.halvings);
        let must_trim = (is_full || space.is_short()) && excess_bytes > allowance;
        let Some(oldest) = oldest.filter(|_| must_trim) else { return false };
        let through = oldest + store.lamport().saturating_sub(oldest) / PARTS;
        self.plan = TrimPlan { through, bytes_left: excess_bytes - allowance };
        true
    }
}

/// The excess that a recovery has left. It seems to wait for every follower until that one has
/// reported its copies, and must not make the streams refuse writes meanwhile.
#[derive(Default)]
pub(super) struct Leftover {
    bytes: u64,
    /// When it begins to count, on the monotonic clock. `None` while it may still grow.
    lapses_at: Option<Duration>,
}

impl Leftover {
    pub(super) fn has_lapsed(&self, env: &Env) -> bool {
        self.lapses_at.is_some_and(|at| at <= env.elapsed())
    }

    /// Takes the excess off the sums of a pass. `is_all_back` says that they include all of it.
    pub(super) fn discount(&mut self, env: &Env, sums: &mut [UntrimmedGroup], is_all_back: bool) {
        let bytes = sums.iter().map(|group| group.bytes).sum();
        if self.lapses_at.is_some() {
            // What has been trimmed since makes no room for more.
            self.bytes = self.bytes.min(bytes);
        } else {
            self.bytes = bytes;
            self.lapses_at = is_all_back.then(|| env.elapsed() + FOLLOWERS_REPORT_WITHIN);
        }
        for group in sums {
            group.bytes = group.bytes.saturating_sub(self.bytes);
        }
    }
}
