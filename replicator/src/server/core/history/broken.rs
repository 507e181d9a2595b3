//! Stopping one stream, and letting it go on. Each is reported once it is on disk.

use tidepost_queues::{Broken, Result};
use tidepost_wire::StreamRef;

use crate::api::Event;
use crate::server::core::base::{Context, Effect};

/// Why a stream is broken, if it is. No row is read while none is.
pub(crate) fn broken(cx: &Context, stream: &StreamRef) -> Result<Option<Broken>> {
    if cx.store.broken_count() > 0 { cx.store.broken(stream) } else { Ok(None) }
}

/// One that is broken already keeps its first reason.
pub(crate) fn mark_broken(cx: &mut Context, broken: &Broken) -> Result<()> {
    if cx.store.mark_broken(broken)? {
        cx.after_sync(Effect::Report(Event::Broken { stream: broken.stream.clone(), reason: broken.reason.clone() }));
        cx.tell_of_change(&broken.stream);
    }
    Ok(())
}

/// A host goes on with the history that it has, and no other that it has signed so far breaks the stream again.
pub(crate) fn stand_by_own_branch(cx: &mut Context, stream: &StreamRef) -> Result<()> {
    let (lamport, index) = (cx.store.lamport(), cx.store.stream_state(stream)?.mark.place.index);
    cx.store.update_recovered(stream, |recovered| {
        (recovered.disowned, recovered.skipped) = (lamport, recovered.skipped.min(index))
    })?;
    cx.store.drop_kept_floor(stream);
    cx.begin_era();
    unbreak(cx, stream)
}

pub(crate) fn unbreak(cx: &mut Context, stream: &StreamRef) -> Result<()> {
    cx.store.unmark_broken(stream)?;
    cx.tell_of_change(stream);
    cx.after_sync(Effect::Report(Event::Mended { stream: stream.clone() }));
    Ok(())
}
