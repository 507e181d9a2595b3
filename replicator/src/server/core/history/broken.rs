//! Stopping one stream, and letting it go on. Each is reported once it is on disk.

use tidepost_queues::{Broken, HistoryTables, HostTables, Result, Store};
use tidepost_wire::StreamRef;

use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

/// Why a stream is broken, if it is. No row is read while none is.
pub(crate) fn broken(store: &Store, stream: &StreamRef) -> Result<Option<Broken>> {
    if store.broken_count() > 0 { store.broken(stream) } else { Ok(None) }
}

/// One that is broken already keeps its first reason.
pub(crate) fn mark_broken(tables: &mut HistoryTables, out: &mut Effects, broken: &Broken) -> Result<()> {
    if tables.mark_broken(broken)? {
        out.after_sync(
            tables,
            Effect::Report(Event::Broken { stream: broken.stream.clone(), reason: broken.reason.clone() }),
        );
        out.publish_change(tables, &broken.stream);
    }
    Ok(())
}

/// A host goes on with the history that it has, and no other that it has signed so far breaks the stream again.
pub(crate) fn stand_by_own_branch(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    stream: &StreamRef,
) -> Result<()> {
    let (lamport, index) = (tables.lamport(), tables.stream_state(stream)?.mark.place.index);
    tables.recovery().update_recovered(stream, |recovered| {
        (recovered.disowned, recovered.skipped) = (lamport, recovered.skipped.min(index))
    })?;
    tables.history().drop_kept_floor(stream);
    tables.recovery().begin_era(env.random.era());
    unbreak(&mut tables.history(), out, stream)
}

pub(crate) fn unbreak(tables: &mut HistoryTables, out: &mut Effects, stream: &StreamRef) -> Result<()> {
    tables.unmark_broken(stream)?;
    out.publish_change(tables, stream);
    out.after_sync(tables, Effect::Report(Event::Mended { stream: stream.clone() }));
    Ok(())
}
