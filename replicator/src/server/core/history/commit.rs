//! Committing a run, which is consecutive deltas (writes) to one stream: adding it to the stream's
//! history.
//!
//! The stream's host, the server that orders it, calls [`commit_run`] for a run that it has just
//! applied. A follower calls it for a run that it has received, and a host that lost data for one
//! that a peer has given back. There is no quorum: each server commits to its own store.
//!
//! Nothing is checked here, so the caller must have verified the run and that it extends the
//! history. Only the open transaction is written. The caller takes the run out of any inbound queue
//! in that same transaction, and publishes the change, so that readers and followers learn of it
//! only once it is on disk.

use std::ops::RangeInclusive;

use tidepost_queues::{HistoryEntry, HistoryTables, Result, StateId, StoredRun};
use tidepost_wire::{Life, Place, ResumePoint, StreamRef, StreamState};

use super::apply_state::apply_run;
use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

/// Where a run comes from, which decides what has been done for it already.
pub(crate) enum Source<'a> {
    /// This server is the host and has just applied the run. The stream's state and the writes of
    /// its `Apply` are in the transaction, because the next deltas were judged against them.
    Applied,
    /// The host committed the run earlier. [`move_head`] must follow in the same transaction.
    Received(Received<'a>),
}

/// What is known of a received run without reading its payload.
pub(crate) struct Received<'a> {
    /// The numbers that the run's origin gave its deltas, including those that did not commit.
    pub(crate) slots: RangeInclusive<u64>,
    pub(crate) records: u64,
    /// What the stream is after the run, or `None` if the run deletes it.
    pub(crate) life: Option<&'a Life>,
    pub(crate) gap: Option<Gap>,
}

/// History that a stream goes without, because the sender will not send it.
pub(crate) struct Gap {
    /// Where the local history ended before the run.
    pub(crate) head: Place,
    /// What the sender says of the history before the run.
    pub(crate) start: ResumePoint,
}

/// Adds a run to its stream and to the commit index, this server's log of the runs of all streams.
pub(crate) fn commit_run(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
    entry: HistoryEntry,
    source: Source<'_>,
) -> Result<()> {
    let run = &entry.run;
    if let Source::Received(Received { slots, records, life, gap }) = source {
        if let Some(gap) = gap {
            record_gap(tables, out, run, &gap, life)?;
        }
        let host = &run.stream.host;
        let origin = &run.placement.origin;
        if host != env.name() && origin != host && origin != env.name() {
            tables.note_writer(host, origin)?;
        }
        // The repair of a fork keeps the losing branch's deltas as dead letters, for an operator to
        // requeue. Those that are in this history too must go, or requeueing them would commit them
        // twice.
        let committed = slots.filter(|number| run.withheld.binary_search(number).is_err());
        let ids = committed.map(|number| run.placement.lane.delta(number));
        tables.dead().remove_fork_letters(&run.stream.host, ids)?;
        if let Some(apply) = life.and_then(|life| life.apply.as_ref()) {
            apply_run(tables, env, out, apply, run, records)?;
        }
    }
    tables.append_history(entry);
    Ok(())
}

/// Moves a stream's state past the received runs that have just been committed, which take `bytes`.
/// It is a step of its own so that many runs of one stream cost one write of that row.
pub(crate) fn move_head(
    tables: &mut HistoryTables,
    stream: &StreamRef,
    state: StreamState,
    bytes: u64,
) -> Result<()> {
    tables.set_stream_state(stream.clone(), state, bytes)?;
    // Records that were trimmed before a repair must not come back into sight with the new branch.
    tables.trim_to_kept_floor(stream)
}

/// Records the versions that are missing before `run`, and reports them unless they were not
/// wanted.
fn record_gap(
    tables: &mut HistoryTables,
    out: &mut Effects,
    run: &StoredRun,
    gap: &Gap,
    life: Option<&Life>,
) -> Result<()> {
    tables.skip_to(gap.head, run, &gap.start)?;
    // Versions start again in each incarnation, so those of an earlier one do not count.
    let since = run.after.place.since;
    let version_of = |place: Place| if place.since == since { place.version } else { 0 };
    let last_here = version_of(gap.head);
    let before_run = version_of(run.placement.before.place);
    let through = gap.start.floor.min(run.after.place.version).max(before_run);
    if through > last_here && !gap.start.is_chosen {
        let event = Event::Gap { stream: run.stream.clone(), after: last_here, through };
        out.after_sync(tables, Effect::Report(event));
    }
    // An `Apply` needs every record, so its state stays at the last version before the gap.
    let state = StateId { stream: &run.stream, since };
    let has_apply = life.is_some_and(|life| life.apply.is_some());
    if before_run > last_here && has_apply && tables.lagging_version(state)?.is_none() {
        tables.set_lagging_state(state, last_here);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::api::Event;
    use crate::server::core::base::Action;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::history::testing::{chain, commit};

    #[test]
    fn a_gap_is_recorded_with_the_run_and_reported_only_after_the_sync() {
        let mut server = Fixture::new("south");
        let runs = chain(&["a", "b", "c", "d"]);
        commit(&mut server, &runs[..1]);
        commit(&mut server, &runs[3..]);
        let gaps: Vec<_> = server.store.missing(&runs[0].stream).unwrap().gaps().collect();
        assert_eq!(gaps, [2..=3]);
        assert_eq!(server.store.position().0, 2);
        assert!(server.actions().is_empty());
        server.sync();
        assert!(matches!(
            server.actions()[..],
            [Action::Report(Event::Gap { after: 1, through: 3, .. })]
        ));
    }
}
