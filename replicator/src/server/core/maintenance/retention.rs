//! Trimming streams by the retention rules, which limit a stream's size or its records' age.
//!
//! [`Retention`] makes repeated *passes* over all streams on this server, one bounded step in each
//! turn of the core. It trims whole runs (the deltas of one batch for one stream) from the start of
//! a stream. It never trims a run that a follower has yet to copy, or a damaged run that a repair
//! could still restore, and it lists such streams for the status and for `untrimmed`.
//!
//! A host that is recovering from a loss does not know what its followers lack. It trims its own
//! streams only as far as `recovery_trims` allows.
//!
//! A trim only hides records. `upkeep` erases them later.

use std::mem;
use std::time::Duration;

use tidepost_queues::{HistoryTables, Result, SteadyTime, Store, StoreError, StreamRow};
use tidepost_wire::{Place, Position, ServerName, StreamRef};

use super::followers::FollowerProgress;
use super::recovery_trims::{Leftover, Measured, RecoveryTrims, TrimPlan};
use super::untrimmed::{BlockedTrim, Untrimmed};
use crate::api::{HeldTrim, RetentionRule};
use crate::server::core::base::{Effects, Env, UntrimmedGroup};
use crate::server::core::peer::Peers;

/// The most streams that one step looks at.
const STREAMS_PER_STEP: usize = 256;
/// The most runs that one step trims.
const RUNS_PER_STEP: usize = 4096;
/// The shortest pause after a complete pass.
const PAUSE: Duration = Duration::from_secs(1);
/// The extra pause for each stream, so that passes take little time however many streams there are.
const PAUSE_PER_STREAM: Duration = Duration::from_millis(1);
/// A pause ends once one part in this many of the limit on untrimmed history has been written, so
/// that a fast writer cannot fill a small disk between two passes.
const PASSES_PER_LIMIT: u64 = 16;
/// The most blocked trims that the status lists.
const BLOCKED_LISTED: usize = 100;

/// The job that applies the retention rules. Its state is only in memory.
#[derive(Default)]
pub(crate) struct Retention {
    /// The last stream that the current pass has looked at, or `None` between passes.
    after: Option<StreamRef>,
    /// The earliest time for the next step, on the monotonic clock.
    next_at: Duration,
    /// The number of streams that the current pass has looked at.
    streams_seen: u32,
    /// Whether the current or last pass has left a stream that may still be over its limit.
    is_partial: bool,
    /// The number of passes that have ended and were not partial. It never falls.
    complete_passes: u64,
    /// The trims that were blocked in the last pass to end.
    blocked: Vec<HeldTrim>,
    /// The trims that have been blocked so far in the current pass.
    blocked_so_far: Vec<HeldTrim>,
    untrimmed: Untrimmed,
    /// Present if the current or last pass began in a recovery.
    recovery: Option<RecoveryTrims>,
    /// Present from a recovery until the followers have had time to say what they lack.
    leftover: Option<Leftover>,
    /// The sums of the last pass to end, until the core has taken them.
    sums: Option<Vec<UntrimmedGroup>>,
    /// The bytes that have been committed since the current or last pass began.
    written_bytes: u64,
}

impl Retention {
    /// Begins a new pass at once. Gives the count for [`Retention::has_completed`] that stands for
    /// the next complete pass.
    pub(crate) fn restart(&mut self) -> u64 {
        let Self { complete_passes, untrimmed, recovery, leftover, .. } = mem::take(self);
        *self = Self { complete_passes, untrimmed, recovery, leftover, ..Self::default() };
        self.complete_passes + 1
    }

    /// Ends the pause between two passes.
    pub(crate) fn hurry(&mut self) {
        self.next_at = Duration::ZERO;
    }

    /// Takes note of a commit of this size, and ends the pause if much has been written.
    pub(crate) fn note_written(&mut self, store: &Store, env: &Env, bytes: u64) {
        self.written_bytes = self.written_bytes.saturating_add(bytes);
        let space = env.space(store);
        let limit = space.limit(env.settings.untrimmed_bytes).min(space.share());
        if self.written_bytes >= limit / PASSES_PER_LIMIT {
            self.hurry();
        }
    }

    /// Takes the sums of what cannot be trimmed, if a pass has ended since the last call. They are
    /// empty while no rule applies.
    pub(crate) fn take_untrimmed(&mut self, env: &Env) -> Option<Vec<UntrimmedGroup>> {
        if is_active(env) { self.sums.take() } else { Some(self.untrimmed.end_pass()) }
    }

    /// Whether this many passes are complete, or no pass can run now.
    pub(super) fn has_completed(&self, env: &Env, passes: u64) -> bool {
        self.complete_passes >= passes || !is_active(env)
    }

    /// The streams that are over their limits and could not be trimmed.
    pub(crate) fn blocked(&self) -> &[HeldTrim] {
        &self.blocked
    }

    /// When [`Retention::step`] next has something to do.
    pub(crate) fn due(&self, store: &Store, env: &Env) -> Option<Duration> {
        // A partial pass sets no timer until its trims are on disk. The sync brings the next turn.
        let awaits_sync = self.is_partial && !store.is_synced();
        (is_active(env) && !awaits_sync).then_some(self.next_at)
    }

    /// Applies the rules to the next streams of the pass, if a step is due.
    pub(crate) fn step(
        &mut self,
        tables: &mut HistoryTables,
        env: &Env,
        out: &mut Effects,
        followers: FollowerProgress<'_>,
    ) -> Result<()> {
        if !is_active(env) || env.elapsed() < self.next_at {
            return Ok(());
        }
        let is_recovering = !tables.is_ordering();
        if is_recovering != self.recovery.is_some() {
            // The two kinds of pass count different things, so none is part one and part the other.
            self.restart();
            self.recovery = is_recovering.then(RecoveryTrims::default);
            self.leftover = Some(Leftover::default());
        }
        if self.after.is_none() {
            self.is_partial = false;
            self.written_bytes = 0;
        }
        let rows = tables.unfolded_streams_after(self.after.as_ref(), STREAMS_PER_STEP)?;
        let is_last_page = rows.len() < STREAMS_PER_STEP;
        let mut runs_left = RUNS_PER_STEP;
        for row in rows {
            if let Some(rule) = env.settings.rule_for(&row.stream) {
                let is_hosted = row.stream.host == *env.name();
                let recovery = self.recovery.as_ref().filter(|_| is_hosted);
                let plan = recovery.map(|recovery| recovery.plan);
                let scan = Scan { env, followers, plan, row: &row, rule };
                self.trim_stream(tables, out, &scan, &mut runs_left)?;
            }
            self.after = Some(row.stream);
            self.streams_seen += 1;
            if runs_left == 0 {
                self.is_partial = true;
                return Ok(());
            }
        }
        if is_last_page {
            let mut sums = self.untrimmed.end_pass();
            // What a recovery leaves is no reason to refuse writes.
            if let Some(recovery) = &mut self.recovery {
                let excess_bytes = sums.drain(..).map(|group| group.bytes).sum();
                let is_full = is_full(tables, env, followers.peers);
                let measured = (!self.is_partial).then_some(Measured { excess_bytes, is_full });
                self.is_partial |= recovery.end_pass(tables, env, measured);
            } else {
                self.leftover.take_if(|leftover| leftover.has_lapsed(env));
                if let Some(leftover) = &mut self.leftover {
                    let is_all_back = tables.is_past_recovery() && !self.is_partial;
                    leftover.discount(env, &mut sums, is_all_back);
                }
            }
            self.sums = Some(sums);
            self.end_pass(env.elapsed());
        }
        Ok(())
    }

    /// Schedules the next pass: at once after a partial one, and otherwise after a pause.
    fn end_pass(&mut self, now: Duration) {
        let streams = mem::take(&mut self.streams_seen);
        self.after = None;
        self.blocked = mem::take(&mut self.blocked_so_far);
        if self.is_partial {
            self.next_at = now;
        } else {
            self.next_at = now + PAUSE + PAUSE_PER_STREAM * streams;
            self.complete_passes += 1;
        }
    }

    /// Trims one stream as far as its rule asks and `runs_left` allows.
    fn trim_stream(
        &mut self,
        tables: &mut HistoryTables,
        out: &mut Effects,
        scan: &Scan<'_>,
        runs_left: &mut usize,
    ) -> Result<()> {
        let stream = &scan.row.stream;
        let floor = tables.missing(stream)?.floor();
        let Some(oldest) = scan.oldest_run_over_limit(tables, floor)? else {
            return Ok(());
        };
        // The stream's size still includes the last trim until that has been erased.
        if tables.is_erasing(stream)? {
            self.is_partial = true;
            self.untrimmed.keep(scan.env, stream);
            return Ok(());
        }
        let mut cut = Cut { place: floor, position: oldest, bytes: 0 };
        let stop = scan.advance(tables, &mut cut, runs_left)?;
        if cut.place.since == scan.head().since && cut.place.version > floor.version {
            tables.trim(stream, cut.place.version, cut.position)?;
            out.publish_change(tables, stream);
        }
        let mut recovery = self.recovery.as_mut().filter(|_| scan.plan.is_some());
        if let Some(recovery) = &mut recovery {
            recovery.note_trimmed(cut.bytes);
            if let Stop::BeyondPlan { stamp } = stop {
                recovery.note_left(stamp);
            }
        }
        let follower = match stop {
            Stop::Done => return Ok(()),
            Stop::NeededBy(follower) => Some(follower),
            Stop::Damaged | Stop::BeyondPlan { .. } => None,
            Stop::SkippedLoss => {
                // The next pass goes on beyond the lost runs, once their bytes no longer count.
                self.is_partial |= cut.place.version > floor.version;
                return Ok(());
            }
        };
        if recovery.is_none() {
            self.note_blocked(stream, follower.clone());
        }
        let Scan { env, row, rule, .. } = *scan;
        let trim = BlockedTrim { row, rule, follower, old_floor: floor, trimmed_bytes: cut.bytes };
        self.untrimmed.count(tables, env, trim, runs_left)
    }

    fn note_blocked(&mut self, stream: &StreamRef, follower: Option<ServerName>) {
        if self.blocked_so_far.len() < BLOCKED_LISTED {
            self.blocked_so_far.push(HeldTrim { stream: stream.clone(), follower });
        }
    }
}

/// Whether there are rules to apply.
fn is_active(env: &Env) -> bool {
    !env.settings.retention.is_empty()
}

/// Whether the disk has no room for what a peer is to send next.
fn is_full(store: &Store, env: &Env, peers: &Peers) -> bool {
    env.space(store).available_bytes() == 0
        || peers.present.values().any(|peer| peer.queues.turned_away(store, env).is_some())
}

/// The point through which a stream is to be trimmed.
struct Cut {
    /// The place in the stream after the last run that goes.
    place: Place,
    /// The position of the last run that goes, in this server's commit index.
    position: Position,
    /// The size of the runs that go.
    bytes: u64,
}

/// Why a cut goes no further.
enum Stop {
    /// The rest of the stream is within its limit, or the step has used up its runs.
    Done,
    /// This follower has yet to copy the next run.
    NeededBy(ServerName),
    /// The next run has this Lamport stamp, and a recovery keeps it for now.
    BeyondPlan { stamp: u64 },
    /// The next run is damaged, and waits for a repair.
    Damaged,
    /// The cut has moved past damaged runs that an operator has given up.
    SkippedLoss,
}

/// A read-only search for the point to which one stream's rule trims it.
struct Scan<'a> {
    env: &'a Env,
    followers: FollowerProgress<'a>,
    /// Present if the stream is hosted here and a recovery is under way. It then decides what
    /// stays, in place of `followers`.
    plan: Option<TrimPlan>,
    row: &'a StreamRow,
    rule: &'a RetentionRule,
}

impl Scan<'_> {
    /// The end of the stream's history.
    fn head(&self) -> Place {
        self.row.state.mark.place
    }

    /// Whether a stream of this size, whose oldest run has this time, breaks the rule.
    fn is_over_limit(&self, bytes: u64, oldest: SteadyTime) -> bool {
        self.rule.max_bytes.is_some_and(|most| bytes > most)
            || self.rule.max_age.is_some_and(|most| self.env.steady().since(oldest) > most)
    }

    /// The position of the first run after `floor`, if the stream is over its limit.
    fn oldest_run_over_limit(&self, store: &Store, floor: Place) -> Result<Option<Position>> {
        if floor.version >= self.head().version {
            return Ok(None);
        }
        let Some((position, time)) = store.oldest_after(&self.row.stream, floor)? else {
            return Ok(None);
        };
        Ok(self.is_over_limit(self.row.bytes, time).then_some(position))
    }

    fn follower_that_needs(&self, store: &Store, position: Position) -> Option<ServerName> {
        if self.plan.is_some() {
            return None;
        }
        self.followers.lacking(store, self.env, &self.row.stream, position).next()
    }

    /// Moves `cut` past each run that may go, and takes those runs off `runs_left`. At first `cut`
    /// has the stream's floor and the position of its oldest run.
    fn advance(&self, store: &Store, cut: &mut Cut, runs_left: &mut usize) -> Result<Stop> {
        let stream = &self.row.stream;
        if let Some(follower) = self.follower_that_needs(store, cut.position) {
            return Ok(Stop::NeededBy(follower));
        }
        loop {
            let positions = store.history_after(stream, cut.place, *runs_left)?;
            if positions.is_empty() {
                return Ok(Stop::Done);
            }
            for position in positions {
                let entry = match store.history_entry(position) {
                    Ok(Some(entry)) => entry,
                    Ok(None) => return Ok(Stop::Done),
                    Err(StoreError::Damaged(_)) => {
                        return self.skip_if_given_up(store, cut, position);
                    }
                    Err(error) => return Err(error),
                };
                // A limit on size leaves the newest run, however large that is.
                let is_newest = entry.run.after.place >= self.head();
                let bytes = if is_newest { 0 } else { self.row.bytes.saturating_sub(cut.bytes) };
                if !self.is_over_limit(bytes, entry.time) {
                    return Ok(Stop::Done);
                }
                if let Some(follower) = self.follower_that_needs(store, position) {
                    return Ok(Stop::NeededBy(follower));
                }
                let stamp = entry.run.placement.lamport;
                if self.plan.is_some_and(|plan| !plan.allows(stamp, cut.bytes)) {
                    return Ok(Stop::BeyondPlan { stamp });
                }
                let bytes = cut.bytes + entry.run.payload.length();
                *cut = Cut { place: entry.run.after.place, position, bytes };
                *runs_left -= 1;
            }
        }
    }

    /// Moves `cut` past the damaged run at `position` if an operator has given that run up.
    fn skip_if_given_up(&self, store: &Store, cut: &mut Cut, position: Position) -> Result<Stop> {
        let stream = &self.row.stream;
        if !store.is_given_up(stream, position)? {
            return Ok(Stop::Damaged);
        }
        cut.place = store.missing(stream)?.skip(cut.place);
        cut.position = store.position_through(stream, cut.place)?;
        Ok(Stop::SkippedLoss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(50);

    fn stream() -> StreamRef {
        "orders".parse::<tidepost_wire::StreamName>().unwrap().at(&"north".parse().unwrap())
    }

    #[test]
    fn the_pause_after_a_complete_pass_grows_with_the_streams() {
        let mut retention =
            Retention { after: Some(stream()), streams_seen: 2500, ..Retention::default() };
        retention.end_pass(NOW);
        assert_eq!(retention.next_at, NOW + Duration::from_millis(3500));
        assert_eq!(retention.complete_passes, 1);
        assert_eq!(retention.after, None);
        retention.end_pass(NOW);
        assert_eq!(retention.next_at, NOW + Duration::from_secs(1));
    }

    #[test]
    fn a_partial_pass_does_not_count_and_is_repeated_at_once() {
        let mut retention =
            Retention { streams_seen: 2500, is_partial: true, ..Retention::default() };
        retention.end_pass(NOW);
        assert_eq!(retention.next_at, NOW);
        assert_eq!(retention.complete_passes, 0);
    }

    #[test]
    fn a_restart_ends_the_pause_and_names_the_next_complete_pass() {
        let mut retention = Retention::default();
        retention.end_pass(NOW);
        assert_eq!(retention.restart(), 2);
        assert_eq!(retention.next_at, Duration::ZERO);
        retention.end_pass(NOW);
        assert_eq!(retention.complete_passes, 2);
    }

    #[test]
    fn blocked_trims_are_listed_from_the_end_of_one_pass_to_the_end_of_the_next() {
        let mut retention = Retention::default();
        for _ in 0..=BLOCKED_LISTED {
            retention.note_blocked(&stream(), None);
        }
        assert!(retention.blocked().is_empty());
        retention.end_pass(NOW);
        assert_eq!(retention.blocked().len(), BLOCKED_LISTED);
        retention.end_pass(NOW);
        assert!(retention.blocked().is_empty());
    }
}
