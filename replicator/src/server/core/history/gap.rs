//! Going on from a run whose sender will not send what came before it. What is missed is on record, and named.

use tidepost_queues::{HistoryTables, Result, StateOf, StoredRun};
use tidepost_wire::{Life, Place, Start};

use crate::api::Event;
use crate::server::core::base::{Effect, Effects};

/// Puts on record what a stream that stood at `head` goes without when it takes `run`, after which it has `life`.
pub(crate) fn skip_to(
    tables: &mut HistoryTables,
    out: &mut Effects,
    head: Place,
    run: &StoredRun,
    start: &Start,
    life: Option<&Life>,
) -> Result<()> {
    let (stream, before, since) = (&run.stream, run.placement.before.place, run.after.place.since);
    tables.skip_to(head, run, start)?;
    let [after, skipped] = [head, before].map(|place| if place.since == since { place.version } else { 0 });
    let (through, of) = (start.floor.min(run.after.place.version).max(skipped), StateOf { stream, since });
    if through > after && !start.is_chosen {
        out.after_sync(tables, Effect::Report(Event::Gap { stream: stream.clone(), after, through }));
    }
    if skipped > after && life.is_some_and(|life| life.apply.is_some()) && tables.folded_through(of)?.is_none() {
        tables.set_lagging_state(of, after);
    }
    Ok(())
}
