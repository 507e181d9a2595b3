//! Folding the deleted streams that are hosted here, so that each leaves only a *tombstone*: one
//! small row with the end of its history.
//!
//! Folding removes the signed run with the delete, so it waits until every follower that may have a
//! copy has that run. One may still turn up with a copy later, for example after a restore from a
//! backup. The host then deletes the stream once more, as an ordinary write, and folds it again.
//!
//! [`Folding`] makes a *pass* over the unfolded streams after a start and after deletes, one
//! bounded step in each turn of the core.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use tidepost_queues::{HistoryTables, Result, Store, StreamRow};
use tidepost_wire::{Change, Condition, Delta, Place, Position, Records, StreamName, StreamRef};

use super::followers::FollowerProgress;
use crate::server::core::base::{Effects, Env};
use crate::server::core::peer::refused_as_twin;
use crate::server::core::writes::WritePath;

/// The most streams that one step looks at.
const STREAMS_PER_STEP: usize = 256;
/// No step starts while this many bytes wait for the disk.
const UNWRITTEN_BYTES: u64 = 4 << 20;
/// The pause before a pass.
const PAUSE: Duration = Duration::from_secs(1);
/// The extra pause for each stream, so that passes take little time however many streams there are.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(200);
/// While streams only wait for their followers, the pause doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The job that folds deleted streams. Its state is only in memory.
#[derive(Default)]
pub(crate) struct Folding {
    /// The pass that is under way.
    pass: Option<Pass>,
    /// When the next pass begins, on the monotonic clock, if one is needed.
    next_at: Option<Duration>,
    /// The store's count of erased deletes for which a pass has been planned, or `None` at the
    /// start.
    deletes_seen: Option<u64>,
    /// The pause that the size of the last pass calls for, beyond [`PAUSE`].
    extra_pause: Duration,
    /// The pause after the last pass, if that left streams waiting.
    backoff: Duration,
    /// The streams that are to be deleted once more.
    repeats: BTreeSet<StreamRef>,
}

/// The progress of one pass.
#[derive(Default)]
struct Pass {
    /// The last stream that has been looked at.
    after: Option<StreamName>,
    streams_seen: u32,
    /// Whether some deleted stream could not be folded yet.
    has_waiting: bool,
}

impl Folding {
    /// When [`Folding::step`] next has something to do. While a commit is on its way there is no
    /// timer, since its end brings the next turn.
    pub(crate) fn due(&self, store: &Store) -> Option<Duration> {
        let due = if self.pass.is_some() { Some(Duration::ZERO) } else { self.next_at };
        due.filter(|_| may_fold(store) && store.is_synced())
    }

    /// Folds the next few streams of the pass, if one is under way or due.
    pub(crate) fn step(
        &mut self,
        tables: &mut HistoryTables,
        env: &Env,
        out: &mut Effects,
        followers: FollowerProgress<'_>,
    ) -> Result<()> {
        let now = env.elapsed();
        if self.deletes_seen != Some(tables.deletes_erased()) {
            self.deletes_seen = Some(tables.deletes_erased());
            self.backoff = Duration::ZERO;
            self.plan_pass(now + PAUSE + self.extra_pause);
        }
        if !may_fold(tables) || tables.unwritten_bytes() >= UNWRITTEN_BYTES {
            return Ok(());
        }
        if self.pass.is_none() && self.next_at.take_if(|at| *at <= now).is_some() {
            self.pass = Some(Pass::default());
        }
        let Some(mut pass) = self.pass.take() else { return Ok(()) };

        let rows = tables.unfolded_streams_of(env.name(), pass.after.as_ref(), STREAMS_PER_STEP)?;
        for row in
            rows.iter().filter(|row| row.state.life.is_none() && row.state.mark.place.index > 0)
        {
            match position_if_foldable(tables, env, followers, row)? {
                Some(position) => {
                    tables.fold_deleted(row, position)?;
                    out.publish_change(tables, &row.stream);
                }
                None => pass.has_waiting = true,
            }
        }
        pass.streams_seen += rows.len() as u32;
        pass.after = rows.last().map(|row| row.stream.name.clone());
        if rows.len() == STREAMS_PER_STEP {
            self.pass = Some(pass);
            return Ok(());
        }
        self.extra_pause = PAUSE_PER_STREAM * pass.streams_seen;
        if pass.has_waiting {
            self.backoff = (self.backoff * 2).clamp(PAUSE, LONGEST_PAUSE);
            self.plan_pass(now + self.backoff + self.extra_pause);
        }
        Ok(())
    }

    /// Has a pass begin no later than `at`.
    fn plan_pass(&mut self, at: Duration) {
        self.next_at = Some(self.next_at.map_or(at, |planned| planned.min(at)));
    }

    /// Notes that a follower needs the delete of a stream that has been folded.
    pub(crate) fn repeat_delete(&mut self, stream: StreamRef) {
        self.repeats.insert(stream);
    }

    /// Queues the deletes that followers need. Each does nothing if its stream changes first.
    pub(crate) fn queue_repeats(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        path: &mut WritePath<'_>,
    ) -> Result<()> {
        // A twin is a second running copy of this server's directory, and must write nothing.
        if self.repeats.is_empty()
            || !env.may_write()
            || !store.is_ordering()
            || refused_as_twin(&path.peers.present, env).is_some()
        {
            return Ok(());
        }
        for stream in mem::take(&mut self.repeats) {
            let state = store.stream_state(&stream)?;
            if store.lacks_its_delete(&stream, &state)? && !store.is_broken(&stream)? {
                let Place { since, index, .. } = state.mark.place;
                let guard = Condition::Expired { since, through: index };
                let delete = Delta::new(Change::Delete, vec![guard], Records::none());
                path.add(store, env, out, &stream, delete)?;
            }
        }
        Ok(())
    }
}

/// Whether streams may be folded now. A peer that a recovery has yet to compare with may have any
/// copy, and its progress as a follower is not known.
fn may_fold(store: &Store) -> bool {
    store.is_ordering() && store.pending_peers().is_empty()
}

/// The position of a deleted stream's delete in the commit index, if the stream may be folded.
fn position_if_foldable(
    store: &Store,
    env: &Env,
    followers: FollowerProgress<'_>,
    row: &StreamRow,
) -> Result<Option<Position>> {
    let stream = &row.stream;
    if store.is_erasing(stream)? || store.is_broken(stream)? || store.is_forgetting(stream)? {
        return Ok(None);
    }
    let Some(position) = store.history_after(stream, Place::default(), 1)?.pop() else {
        // The stream was unfolded by something that added no run.
        return Ok(Some(Position(0)));
    };
    let is_needed =
        position > env.committed() || followers.may_need_delete(store, env, row, position)?;
    Ok((!is_needed).then_some(position))
}
