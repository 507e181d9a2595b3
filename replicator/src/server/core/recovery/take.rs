//! Taking a run that a peer has given back into the history of a stream hosted here.

use tidepost_queues::{PayloadOwner, RecoveredRun, RecoveryTables, Result};
use tidepost_wire::ResumePoint;

use crate::server::core::base::{Effects, Env};
use crate::server::core::history::{Gap, Received, SignedRun, Source, commit_run, move_head};
use crate::server::core::host::{note_use, record_conditions};

impl SignedRun {
    /// Commits it as the next of its stream, with all that applying it had put on record.
    pub(super) fn take_back(self, tables: &mut RecoveryTables, env: &Env, out: &mut Effects) -> Result<()> {
        let (stream, placement, run) = (&self.stream, &self.placement, &self.run);
        let (head, payload) = (tables.stream_state(stream)?, tables.put_payload(PayloadOwner::History, &self.bytes)?);
        let (entry, skips) = (self.entry(env, payload), placement.before != head.mark);
        // The records of this run are here, whatever the peer has trimmed.
        let start = self.start.clone().filter(|_| skips).map(|start| ResumePoint { floor: 0, is_chosen: false, ..start });
        let gap = start.map(|start| Gap { head: head.mark.place, start });
        let (mut state, mut tails, mut records) = (self.before.clone(), vec![None; run.slots.len()], 0);
        for (number, delta) in run.deltas() {
            placement.advance(&mut state, run, number, delta);
            state.tail().inspect(|tail| record_conditions(&mut tables.host(), stream, *tail, delta));
            tails[(number - run.first) as usize] = Some(state.tail().unwrap_or_default());
            records += u64::from(delta.records().count());
        }
        if state.mark.place.since != head.mark.place.since {
            tables.host().uncount_stream(stream).and_then(|()| tables.host().clear_deadline(&stream.name))?;
            if state.life.is_some() && placement.origin != stream.host {
                tables.host().count_stream(stream, &placement.origin)?;
            }
        }
        if let Some(life) = &state.life {
            note_use(&mut tables.host(), env, &stream.name, life, &placement.origin)?;
        }
        // A delta of our own can come again only from the FIFO.
        if placement.origin != stream.host
            || tables.lane(placement.lane)?.is_some_and(|lane| lane.admitted >= run.first)
        {
            tables.set_recovered_run(
                stream,
                placement.lane.delta(run.last()),
                &RecoveredRun { first: run.first, index: state.mark.place.index, tails },
            )?;
        }
        let (lamport, index) = (placement.lamport_of(run, run.last()), state.mark.place.index);
        tables.update_recovered(stream, |recovered| {
            (recovered.index, recovered.lamport) = (index, lamport);
            if skips {
                (recovered.skipped, recovered.resumed_at) =
                    (recovered.skipped.max(placement.before.place.index), placement.lamport);
            }
        })?;
        tables.observe_lamport(lamport);
        let received = Received { slots: run.first..=run.last(), records, life: state.life.as_ref(), gap };
        commit_run(&mut tables.history(), env, out, entry.run, entry.notice, Source::Received(received))?;
        move_head(&mut tables.history(), stream, state, payload.length())?;
        out.publish_change(tables, stream);
        Ok(())
    }
}
