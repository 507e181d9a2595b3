//! Runs that come through a relay or in a bundle, and so have their notices with them.

use tidepost_queues::{FollowerTables, InboundRun, Owner, Result, Store};
use tidepost_wire::{Start, StreamName, StreamState};

use super::inbound::FollowerFifo;
use crate::server::core::base::{Effects, Env};
use crate::server::core::history::SignedRun;

impl FollowerFifo {
    /// A stream's last run that has its notice, and its first that has none.
    fn around_notices(&self, stream: &StreamName) -> [Option<&InboundRun>; 2] {
        let Some(queue) = self.by_stream.get(stream) else { return [None, None] };
        let noticed = queue.partition_point(|number| self.held[number].notice.is_some());
        [noticed.checked_sub(1), Some(noticed)].map(|at| Some(&self.held[queue.get(at?)?]))
    }

    /// The state of a stream with all that is sure to commit.
    pub(crate) fn noticed_head(&self, store: &Store, stream: &StreamName) -> Result<StreamState> {
        let [noticed, _] = self.around_notices(stream);
        noticed.map_or_else(|| store.stream_state(&stream.at(&self.host)), |held| Ok(held.state_after()))
    }

    pub(crate) fn has_noticed(&self) -> bool {
        self.noticed.iter().any(|stream| self.around_notices(stream)[0].is_some())
    }

    /// Whether something else is tentative where `run` would go.
    pub(crate) fn contradicts(&self, run: &SignedRun) -> bool {
        let [_, tentative] = self.around_notices(&run.stream.name);
        tentative.is_some_and(|held| held.run.after != run.after.mark || held.run.placement != run.placement)
    }

    /// Takes the run that follows all that have notices. What the host has signed for wins over what was tentative.
    pub(crate) fn hold_noticed(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        run: &SignedRun,
        start: Option<Start>,
    ) -> Result<()> {
        if let Some(number) = self.around_notices(&run.stream.name)[1].map(|held| held.number) {
            if !self.contradicts(run) {
                self.notice(tables, number, run.notice.clone());
                return Ok(());
            }
            self.discard(tables, number)?;
        }
        let payload = tables.put_payload(Owner::History, &run.bytes)?;
        tables.observe_lamport(run.placement.stamp(&run.run, run.run.last()));
        let stored = run.entry(env, payload).run;
        self.hold(tables, env, &run.run, (stored, run.after.clone()), start, Some(run.notice.clone()));
        self.await_sync(tables, out);
        Ok(())
    }
}
