//! Stopping a stream whose history is in doubt, and letting it go on again.
//!
//! A *broken* stream takes no more history, because two servers hold different histories of it or
//! a signature could not be checked. Its committed records stay readable. Each change here is
//! written to the open transaction, and is reported to operators and readers once it is on disk.

use tidepost_queues::{Broken, BrokenUntil, HistoryTables, HostTables, Result, Store};
use tidepost_wire::StreamRef;

use crate::api::Event;
use crate::server::core::base::{DeferredTask, Effect, Effects, Env};

/// Why a stream is broken, if it is. No row is read while no stream is broken.
pub(crate) fn broken(store: &Store, stream: &StreamRef) -> Result<Option<Broken>> {
    if store.broken_count() > 0 { store.broken(stream) } else { Ok(None) }
}

/// Whether a stream is broken because a peer has another history, and mends itself if they agree.
pub(crate) fn has_diverged(store: &Store, stream: &StreamRef) -> Result<bool> {
    Ok(broken(store, stream)?.is_some_and(|broken| matches!(broken.until, BrokenUntil::Agrees(_))))
}

/// Breaks a stream. A stream that is broken already keeps its first reason.
pub(crate) fn mark_broken(
    tables: &mut HistoryTables,
    out: &mut Effects,
    broken: &Broken,
) -> Result<()> {
    let is_new = tables.mark_broken(broken)?;
    if is_new {
        let event = Event::Broken { stream: broken.stream.clone(), reason: broken.reason.clone() };
        out.after_sync(tables, Effect::Report(event));
        out.publish_change(tables, &broken.stream);
    }
    Ok(())
}

/// Lets a broken stream take history again.
pub(crate) fn unbreak(
    tables: &mut HistoryTables,
    out: &mut Effects,
    stream: &StreamRef,
) -> Result<()> {
    tables.unmark_broken(stream)?;
    out.defer(DeferredTask::ReplayStates);
    out.publish_change(tables, stream);
    out.after_sync(tables, Effect::Report(Event::Mended { stream: stream.clone() }));
    Ok(())
}

/// Ends a fork (two conflicting histories) of a stream that this server orders, in favour of the
/// history that is here now.
///
/// Any other branch that this host has signed so far is abandoned, so a peer that shows one later
/// does not break the stream again. This server also takes a new era, the random number by which it
/// signals such a change, so that relays drop what they carry of such a branch.
pub(crate) fn keep_own_branch(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    stream: &StreamRef,
) -> Result<()> {
    let lamport = tables.lamport();
    let index = tables.stream_state(stream)?.mark.place.index;
    tables.recovery().update_recovered(stream, |recovered| {
        recovered.abandoned_lamport = lamport;
        recovered.skipped = recovered.skipped.min(index);
    })?;
    tables.history().drop_kept_floor(stream);
    tables.recovery().begin_era(env.random.era());
    unbreak(&mut tables.history(), out, stream)
}
