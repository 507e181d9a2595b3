//! Revocations of records: the trims that an operator has asked for. A retention rule's trims are not
//! recorded, since the rule makes them again.
//!
//! The records of a returned trim may be in the backup, or may still come back from a peer. So
//! [`ReturnedTrims`] makes a *pass* over those trims whenever history has grown, until none of their
//! records can come any more.

use std::time::Duration;

use tidepost_queues::{RecoveryTables, Result, Store, unless_damaged};
use tidepost_wire::{Position, Revoked, StreamRef, TrimmedPart};

use crate::server::core::base::{Effects, Env};

/// The most trims that one step looks at.
const TRIMS_PER_STEP: usize = 64;
/// The most runs of one stream that one step trims.
const RUNS_PER_STEP: usize = 1024;
/// The pause after a pass, which ends at once if the recovery does.
const PAUSE: Duration = Duration::from_secs(1);

/// Records that `stream` has been trimmed through a version of the run at `position`.
pub(crate) fn record_trim(
    tables: &mut RecoveryTables,
    env: &Env,
    stream: &StreamRef,
    through: u64,
    position: Position,
) -> Result<()> {
    let state = tables.stream_state(stream)?;
    let Some(life) = state.life else { return Ok(()) };
    let mut part = TrimmedPart {
        stream: stream.clone(),
        incarnation: life.incarnation,
        through,
        index: state.mark.place.index,
        stamp: tables.lamport(),
        spared: 0,
        time: env.now.wall,
    };
    let entry = unless_damaged(tables.history_entry(position))?.flatten();
    if let Some(run) = entry.map(|entry| entry.run).filter(|run| run.stream == *stream) {
        part.index = run.after.place.index;
        part.stamp = run.placement.lamport;
        part.spared = run.after.place.version.saturating_sub(through);
        part.time = part.time.max(run.placement.time);
    }
    let number = TrimmedPart::page_of(stream);
    let mut page = tables.revocation_page(number)?;
    page.record(Revoked::Trim(part), env.now.wall);
    tables.set_revocation_page(number, &page);
    Ok(())
}

/// How far the server's history has come. A pass is due when this has changed.
#[derive(Clone, Copy, PartialEq)]
struct Progress {
    position: Position,
    /// Whether all that the server had lost of its own streams is back.
    is_recovered: bool,
}

impl Progress {
    fn of(store: &Store) -> Self {
        let is_recovered = store.is_past_recovery();
        Self { position: store.position(), is_recovered }
    }
}

/// The job that repeats returned trims. Its state is only in memory.
pub(crate) struct ReturnedTrims {
    /// Whether the store may have any.
    may_have_trims: bool,
    /// The last stream that the current pass has finished, or `None` between passes.
    after: Option<StreamRef>,
    /// The progress when the last pass began, or `None` if a pass is due in any case.
    seen: Option<Progress>,
    /// The end of the pause, on the monotonic clock.
    next_at: Duration,
}

impl ReturnedTrims {
    /// A job whose first pass is due at once.
    pub(crate) fn new() -> Self {
        Self { may_have_trims: true, after: None, seen: None, next_at: Duration::ZERO }
    }

    /// When [`Self::step`] next has something to do, on the monotonic clock.
    pub(crate) fn due(&self, store: &Store) -> Option<Duration> {
        let now = Progress::of(store);
        match self.seen {
            _ if !self.may_have_trims => None,
            Some(seen) if self.after.is_none() && seen.is_recovered == now.is_recovered => {
                (seen != now).then_some(self.next_at)
            }
            _ => Some(Duration::ZERO),
        }
    }

    /// Goes on with the pass, if one is due.
    pub(crate) fn step(&mut self, store: &mut Store, env: &Env, out: &mut Effects) -> Result<()> {
        if self.due(store).is_none_or(|due| due > env.elapsed()) {
            return Ok(());
        }
        let parts = store.returned_trims(self.after.as_ref(), TRIMS_PER_STEP)?;
        if self.after.is_none() {
            self.may_have_trims = !parts.is_empty();
            self.seen = Some(Progress::of(store));
        }
        for part in &parts {
            let has_more = repeat(store, out, part)?;
            if has_more {
                self.seen = self.seen.filter(|_| self.after.is_some());
                return Ok(());
            }
            if is_finished(store, env, part)? {
                store.recovery().clear_returned_trim(&part.stream);
            }
            self.after = Some(part.stream.clone());
        }
        if parts.len() < TRIMS_PER_STEP {
            self.after = None;
            self.next_at = env.elapsed() + PAUSE;
        }
        Ok(())
    }
}

/// Trims some of the records of `part` that the stream has now. Returns whether there may be more.
fn repeat(store: &mut Store, out: &mut Effects, part: &TrimmedPart) -> Result<bool> {
    let stream = &part.stream;
    let life = store.stream_state(stream)?.life;
    if life.is_none_or(|life| life.incarnation != part.incarnation) {
        return Ok(false);
    }
    let floor = store.missing(stream)?.floor();
    let mut positions = store.history_after(stream, floor, RUNS_PER_STEP)?.into_iter();
    let mut last = None;
    let has_more = loop {
        let Some(position) = positions.next() else { break true };
        let Some(entry) = unless_damaged(store.history_entry(position))?.flatten() else {
            break false;
        };
        let placement = &entry.run.placement;
        if placement.lamport > part.stamp || placement.time > part.time {
            break false;
        }
        let spared = if placement.lamport == part.stamp { part.spared } else { 0 };
        let version = entry.run.after.place.version.saturating_sub(spared);
        last = Some((version.min(part.through), position));
    };
    let Some((version, position)) = last.filter(|(version, _)| *version > floor.version) else {
        return Ok(false);
    };
    store.history().trim(stream, version, position)?;
    out.publish_change(store, stream);
    Ok(has_more)
}

/// Whether no more of the records of `part` can come back.
fn is_finished(store: &Store, env: &Env, part: &TrimmedPart) -> Result<bool> {
    let is_recovered = Progress::of(store).is_recovered && store.pending_peers().is_empty();
    // A server that was rolled back gets the trim before it knows that it has to recover.
    let is_past = store.stream_state(&part.stream)?.mark.place.index >= part.index;
    Ok(is_past && (is_recovered || part.stream.host != *env.name()))
}
