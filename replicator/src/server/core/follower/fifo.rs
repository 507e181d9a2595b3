//! A follower's *FIFO*, its inbound queue for the streams of one *host*, the server that orders
//! them.
//!
//! History waits here in *runs* (consecutive writes to one stream) for its *commit notices*, the
//! host's signed statements that each run is on its disk. A run that is synced here and has no
//! notice is *tentative*: the host has applied it, and may still lose it in a crash. A run commits
//! once it has its notice, and one transaction adds it to the history and takes it out of the FIFO.
//! That may be the transaction that queued it. So a crash never leaves a run in both, nor an acked
//! run in neither. Callers must check each run and notice before they give it here.
//!
//! This file writes the FIFO's rows, the row of what is known about the host, and the history. It
//! also marks a stream as *broken*, which stops it, when the copy conflicts with the host's
//! history.

use std::collections::BTreeSet;
use std::mem;

use tidepost_queues::{
    Broken, BrokenUntil, FollowerTables, Following, HistoryEntry, InboundRun, PayloadOwner, Result,
    SteadyTime, Store, StoredRun, Tally,
};
use tidepost_wire::{
    BranchPosition, CommitProof, Cursor, Life, Message, Pattern, ResumePoint, Run, ServerName,
    StreamName, StreamState,
};

use super::queued::QueuedRuns;
use crate::api::{Event, Step};
use crate::server::core::base::{Changed, Effect, Effects, Env, Milestone};
use crate::server::core::history::{
    Gap, Received, SignedRun, Source, commit_run, has_diverged, is_apply_budget_spent, mark_broken,
    move_head, unbreak,
};
use crate::server::core::origin::Waiters;

/// The uncommitted runs from one host, and what this server knows of that host.
pub(crate) struct FollowerFifo {
    host: ServerName,
    /// What is known about the host. It is always equal to the stored row.
    following: Following,
    /// How far the host had committed at its last notice. It is stored with the row's next change.
    reach: BranchPosition,
    /// Within a stream, the runs that have notices come before those that have none.
    runs: QueuedRuns,
    /// The number of the next run.
    end: u64,
    /// The runs before this number are on disk. It is at most `end`.
    synced: u64,
    /// Includes every stream whose oldest run has its notice.
    streams_with_notices: BTreeSet<StreamName>,
    /// False while it is known that no run can commit, which spares each turn the search.
    may_have_ready_runs: bool,
    /// The number of copies that have broken since the start.
    breaks: u64,
}

/// A checked run that is to enter the FIFO. Its payload has been stored.
pub(super) struct NewRun<'a> {
    pub(super) deltas: &'a Run,
    pub(super) stored: StoredRun,
    /// What the stream is after the run, or `None` if the run deletes it.
    pub(super) life: Option<Life>,
    /// Present if the copy goes without some history before the run.
    pub(super) start: Option<ResumePoint>,
    pub(super) notice: Option<CommitProof>,
}

/// Loading, and what others may read.
impl FollowerFifo {
    pub(crate) fn load(store: &Store, host: &ServerName) -> Result<Self> {
        let following = store.following(host)?;
        let stored = store.inbound_runs(host, following.fifo_start, usize::MAX)?;
        let end = stored.last().map_or(following.fifo_start, |last| last.number + 1);
        let mut fifo = Self {
            host: host.clone(),
            reach: following.host_committed,
            following,
            runs: QueuedRuns::default(),
            end,
            synced: end,
            streams_with_notices: BTreeSet::new(),
            may_have_ready_runs: true,
            breaks: 0,
        };
        for run in stored {
            fifo.index(run);
        }
        Ok(fifo)
    }

    fn index(&mut self, mut run: InboundRun) {
        let stream = &run.run.stream.name;
        // If a crash has lost an earlier run's notice, this one's is forgotten too. The host sends
        // both again, and the runs with notices still come first.
        if self.runs.of_stream(stream).next_back().is_some_and(|last| last.notice.is_none()) {
            run.notice = None;
        }
        if run.notice.is_some() {
            self.streams_with_notices.insert(stream.clone());
            self.may_have_ready_runs = true;
        }
        self.runs.push(run);
    }

    pub(super) fn host(&self) -> &ServerName {
        &self.host
    }

    /// The number of copies that have broken since the start.
    pub(super) fn breaks(&self) -> u64 {
        self.breaks
    }

    pub(super) fn runs(&self) -> &QueuedRuns {
        &self.runs
    }

    pub(crate) fn following(&self) -> &Following {
        &self.following
    }

    /// The number of the next run.
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    /// The runs whose number is at least `number`, in the order in which they came.
    pub(crate) fn runs_from(&self, number: u64) -> impl Iterator<Item = &InboundRun> {
        self.runs.starting_at(number)
    }

    /// A stream's runs that are on disk and not committed, oldest first.
    pub(crate) fn tentative(&self, stream: &StreamName) -> impl Iterator<Item = &InboundRun> {
        self.runs.of_stream(stream).take_while(|run| run.number < self.synced)
    }

    pub(crate) fn tally(&self) -> Tally {
        self.runs.tally()
    }

    /// What the FIFO takes of the room that this server allows the host, measured as
    /// `Message::cost` does.
    pub(crate) fn cost(&self) -> u64 {
        self.runs.tally().bytes + self.runs.len() as u64 * Message::cost_of_item(0)
    }

    /// The state of a stream after all its runs in the FIFO.
    pub(super) fn head(&self, store: &Store, stream: &StreamName) -> Result<StreamState> {
        self.state_after(store, stream, self.runs.of_stream(stream).next_back())
    }

    /// The state of a stream after the runs that have their notices, and so are sure to commit.
    pub(crate) fn noticed_head(&self, store: &Store, stream: &StreamName) -> Result<StreamState> {
        self.state_after(store, stream, self.runs.last_with_notice(stream))
    }

    fn state_after(
        &self,
        store: &Store,
        stream: &StreamName,
        run: Option<&InboundRun>,
    ) -> Result<StreamState> {
        match run {
            Some(run) => Ok(run.state_after()),
            None => store.stream_state(&stream.at(&self.host)),
        }
    }

    /// The streams that may have a run with its commit notice.
    pub(super) fn streams_with_notices(&self) -> impl Iterator<Item = &StreamName> {
        self.streams_with_notices.iter()
    }

    /// Whether some run has its commit notice, and so will commit with no further input.
    pub(crate) fn has_noticed(&self) -> bool {
        self.streams_with_notices.iter().any(|stream| self.runs.last_with_notice(stream).is_some())
    }

    /// Whether another run than `run` is tentative just after the stream's runs with notices.
    pub(crate) fn contradicts(&self, run: &SignedRun) -> bool {
        let tentative = self.runs.first_without_notice(&run.stream.name);
        tentative.is_some_and(|ours| {
            ours.run.after != run.after.mark || ours.run.placement != run.placement
        })
    }
}

/// The row of what is known about the host.
impl FollowerFifo {
    /// Changes the row, brings its other fields up to date, and stores it if it now differs.
    fn update_row(&mut self, tables: &mut FollowerTables, change: impl FnOnce(&mut Following)) {
        let before = self.following.clone();
        self.following.fifo_start =
            self.runs.starting_at(0).next().map_or(self.end, |oldest| oldest.number);
        self.following.host_committed = self.reach;
        change(&mut self.following);
        if self.following != before {
            tables.set_following(&self.host, &self.following);
        }
    }

    fn save_row(&mut self, tables: &mut FollowerTables) {
        self.update_row(tables, |_| {});
    }

    /// Records which streams the host lets this server read, and the largest delta that it admits.
    pub(crate) fn granted(
        &mut self,
        tables: &mut FollowerTables,
        read: &[Pattern],
        max_delta: u64,
    ) {
        if self.following.readable != read || self.following.max_delta != Some(max_delta) {
            tables.note_change_of_all_heads();
        }
        self.update_row(tables, |following| {
            following.readable = read.to_vec();
            following.max_delta = Some(max_delta);
        });
    }

    pub(super) fn note_reach(&mut self, reach: BranchPosition) {
        self.reach = reach;
    }

    /// Records the point in the host's commit index (its list of all committed runs) from which the
    /// next connection goes on.
    pub(super) fn set_cursor(&mut self, tables: &mut FollowerTables, cursor: Cursor) {
        self.update_row(tables, |following| following.cursor = Some(cursor));
    }

    /// Makes the next connection start by comparing each copy's end and hash, and not from a
    /// cursor.
    pub(crate) fn forget_cursor(&mut self, tables: &mut FollowerTables) {
        self.update_row(tables, |following| following.cursor = None);
    }
}

/// Steps 5, 6 and 8 of `docs/protocol.md`: a run enters, is synced, gets its notice, and commits.
impl FollowerFifo {
    /// Adds a run at the back, and gives its number. [`FollowerFifo::await_sync`] must follow.
    pub(super) fn enqueue(
        &mut self,
        tables: &mut FollowerTables,
        now: SteadyTime,
        new: NewRun<'_>,
    ) -> u64 {
        let number = self.end;
        let run = InboundRun {
            number,
            slots: new.deltas.first..=new.deltas.last(),
            records: new.deltas.deltas().map(|(_, delta)| u64::from(delta.records().count())).sum(),
            arrived: now,
            run: new.stored,
            life: new.life,
            notice: new.notice,
            start: new.start,
        };
        tables.enqueue_run(&run);
        self.index(run);
        self.end += 1;
        number
    }

    /// Adds a run that came with its notice, by relay or bundle, and that follows the stream's runs
    /// with notices. What the host has signed for replaces any other run that was tentative there.
    pub(crate) fn enqueue_committed(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        run: &SignedRun,
        start: Option<ResumePoint>,
    ) -> Result<()> {
        if let Some(tentative) = self.runs.first_without_notice(&run.stream.name) {
            let number = tentative.number;
            if !self.contradicts(run) {
                self.set_notice(tables, number, run.notice.clone());
                return Ok(());
            }
            self.discard(tables, number)?;
        }
        let payload = tables.put_payload(PayloadOwner::History, &run.bytes)?;
        tables.observe_lamport(run.placement.lamport_of(&run.run, run.run.last()));
        let new = NewRun {
            deltas: &run.run,
            stored: run.entry(env, payload).run,
            life: run.after.life.clone(),
            start,
            notice: Some(run.notice.clone()),
        };
        self.enqueue(tables, env.steady(), new);
        self.await_sync(tables, out);
        Ok(())
    }

    /// Arranges for [`FollowerFifo::synced`] to be called once all runs so far are on disk.
    pub(super) fn await_sync(&self, store: &Store, out: &mut Effects) {
        let milestone = Milestone::Received { host: self.host.clone(), end: self.end };
        out.after_sync(store, Effect::Reached(milestone));
    }

    /// Takes note that the runs before `end` are on disk, so those still here are tentative.
    pub(crate) fn synced(&mut self, store: &Store, out: &mut Effects, end: u64) {
        self.synced = end;
        out.report(Event::Step(Step::Held));
        if !store.paused() {
            out.report(Event::Step(Step::Tentative));
        }
    }

    /// Gives a run its commit notice. Nothing happens if the run has one, or has left the FIFO.
    pub(super) fn set_notice(
        &mut self,
        tables: &mut FollowerTables,
        number: u64,
        notice: CommitProof,
    ) {
        let Some(run) = self.runs.get_mut(number) else { return };
        if run.notice.is_some() {
            return;
        }
        run.notice = Some(notice);
        self.streams_with_notices.insert(run.run.stream.name.clone());
        self.may_have_ready_runs = true;
        // Only a paused server stores the notice. Any other is about to commit the run, and if a
        // crash comes first, the host sends the notice again.
        if tables.paused() {
            tables.enqueue_run(run);
            self.save_row(tables);
        }
    }

    /// Commits the runs that have their notices, and answers the writes that were
    /// waiting to be readable here.
    pub(crate) fn commit(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
    ) -> Result<()> {
        if tables.paused() || !self.may_have_ready_runs {
            return Ok(());
        }
        let mut records = 0;
        let mut changed = Vec::new();
        for name in mem::take(&mut self.streams_with_notices) {
            if let Some(committed) = self.commit_stream(tables, env, out, waiters, &name)? {
                records += committed.records;
                let newest = Some((tables.position(), committed.state));
                changed.push(Changed { stream: name.at(&self.host), newest });
            }
            if self.runs.of_stream(&name).next().is_some_and(|oldest| oldest.notice.is_some()) {
                self.streams_with_notices.insert(name);
            }
        }
        // One transaction does only so much work for an embedding program's `Apply`. Runs that were
        // left for that reason commit in the next transaction.
        self.may_have_ready_runs = is_apply_budget_spent(tables);
        if !changed.is_empty() {
            self.save_row(tables);
            out.publish_commit(tables, changed);
            out.after_sync(tables, Effect::Report(Event::Step(Step::FollowerCommitted)));
            out.after_sync(
                tables,
                Effect::Report(Event::Committed { host: self.host.clone(), records }),
            );
        }
        Ok(())
    }

    /// Commits the ready runs of one stream, if it has any.
    fn commit_stream(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
        name: &StreamName,
    ) -> Result<Option<Committed>> {
        let stream = name.at(&self.host);
        let mut state: Option<StreamState> = None;
        let mut records = 0;
        let mut bytes = 0;
        while let Some(ready) = self.dequeue_ready(tables, name) {
            let gap = match (ready.start.clone(), &state) {
                (None, _) => None,
                (Some(start), Some(state)) => Some(Gap { head: state.mark.place, start }),
                (Some(start), None) => {
                    Some(Gap { head: tables.stream_state(&stream)?.mark.place, start })
                }
            };
            state = Some(ready.state_after());
            records += ready.records;
            bytes += ready.run.payload.length();
            let end = ready.run.after;
            let notice = ready.notice.expect("a ready run has its notice");
            let received = Received {
                slots: ready.slots,
                records: ready.records,
                life: ready.life.as_ref(),
                gap,
            };
            commit_run(
                &mut tables.history(),
                env,
                out,
                HistoryEntry { run: ready.run, notice, time: env.steady() },
                Source::Received(received),
            )?;
            waiters.copied(tables, out, &stream, end);
        }
        let Some(state) = state else { return Ok(None) };
        move_head(&mut tables.history(), &stream, state.clone(), bytes)?;
        Ok(Some(Committed { state, records }))
    }

    /// Takes a stream's oldest run out of the FIFO, if it may commit in the open transaction.
    fn dequeue_ready(
        &mut self,
        tables: &mut FollowerTables,
        stream: &StreamName,
    ) -> Option<InboundRun> {
        let is_ready = |run: &InboundRun| {
            let has_apply = run.life.as_ref().is_some_and(|life| life.apply.is_some());
            run.notice.is_some() && !(has_apply && is_apply_budget_spent(tables))
        };
        let run = self.runs.pop_oldest_if(stream, is_ready)?;
        tables.dequeue_run(&run);
        Some(run)
    }
}

/// What one stream has committed in one turn.
struct Committed {
    /// The stream's state after the last run.
    state: StreamState,
    records: u64,
}

/// Runs that will never commit, and streams whose copies disagree with the host.
impl FollowerFifo {
    /// Stops a stream on evidence from its host. Its committed history stays, and its runs in the
    /// FIFO are set aside for the operator.
    pub(super) fn break_stream(
        &mut self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        broken: &Broken,
    ) -> Result<()> {
        self.breaks += u64::from(!tables.is_broken(&broken.stream)?);
        mark_broken(&mut tables.history(), out, broken)?;
        while let Some(run) = self.runs.pop_newest_from(&broken.stream.name, 0) {
            tables.dequeue_run(&run);
            tables.history().set_aside(&run.run)?;
        }
        Ok(())
    }

    /// Breaks a stream because the host says that the copy here is not part of its history. An
    /// empty copy conflicts with nothing, and is left alone.
    pub(crate) fn diverged(
        &mut self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        name: &StreamName,
    ) -> Result<()> {
        let stream = name.at(&self.host);
        let place = tables.stream_state(&stream)?.mark.place;
        if place.index == 0 {
            return Ok(());
        }
        let reason = format!(
            "its host no longer has the history that is held here, through version {}",
            place.version
        );
        self.break_stream(
            tables,
            out,
            &Broken { stream, reason, until: BrokenUntil::Agrees(self.host.clone()) },
        )
    }

    /// Lets a stream go on, because the host says that a copy which had diverged is part of its
    /// history again.
    pub(crate) fn agreed(
        &self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        name: &StreamName,
    ) -> Result<()> {
        let stream = name.at(&self.host);
        if has_diverged(tables, &stream)? {
            unbreak(&mut tables.history(), out, &stream)?;
        }
        Ok(())
    }

    /// Drops a run that its host will not commit, and all later runs of its stream.
    pub(super) fn discard(&mut self, tables: &mut FollowerTables, number: u64) -> Result<()> {
        let Some(first) = self.runs.get(number) else { return Ok(()) };
        let stream = first.run.stream.name.clone();
        while let Some(run) = self.runs.pop_newest_from(&stream, number) {
            tables.dequeue_run(&run);
            tables.release_payload(&run.run.payload)?;
            // This server may never hear that these records are deleted.
            tables.request_erasure();
        }
        self.save_row(tables);
        Ok(())
    }

    /// Empties the FIFO of a host that is no longer a peer.
    pub(crate) fn discard_all(&mut self, tables: &mut FollowerTables) -> Result<()> {
        let numbers: Vec<_> = self.runs.starting_at(0).map(|run| run.number).collect();
        numbers.into_iter().try_for_each(|number| self.discard(tables, number))
    }

    /// Drops the runs that have no notice, since a host that has lost data may never commit them.
    /// Tells whether the FIFO is empty then. If it is not, the rest is about to commit.
    pub(crate) fn discard_tentative(&mut self, tables: &mut FollowerTables) -> Result<bool> {
        for number in self.numbers_without_notice() {
            self.discard(tables, number)?;
        }
        Ok(self.runs.len() == 0)
    }

    pub(super) fn numbers_without_notice(&self) -> BTreeSet<u64> {
        self.runs.starting_at(0).filter(|run| run.notice.is_none()).map(|run| run.number).collect()
    }

    /// Drops the runs of a stream whose copy is being deleted. The cursor goes too, because it
    /// tells the host that the copy is here.
    pub(crate) fn forget(
        &mut self,
        tables: &mut FollowerTables,
        stream: &StreamName,
    ) -> Result<()> {
        self.forget_cursor(tables);
        let oldest = self.runs.of_stream(stream).next().map(|run| run.number);
        match oldest {
            Some(oldest) => self.discard(tables, oldest),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::history::testing::{TestRun, chain};

    struct Follower {
        server: Fixture,
        fifo: FollowerFifo,
    }

    impl Follower {
        fn with_queued(runs: &[TestRun]) -> Self {
            let mut server = Fixture::new("south");
            let mut fifo = FollowerFifo::load(&server.store, &runs[0].stream.host).unwrap();
            for sample in runs {
                let stored = sample.store(&mut server);
                let new = NewRun {
                    deltas: &sample.run,
                    stored,
                    life: sample.after.life.clone(),
                    start: None,
                    notice: None,
                };
                fifo.enqueue(&mut server.store.follower(), SteadyTime(0), new);
            }
            Self { server, fifo }
        }

        fn sync(&mut self) {
            self.server.sync();
            self.fifo.synced(&self.server.store, &mut self.server.out, self.fifo.end());
        }

        /// Commits what may be, and gives the version of the stream.
        fn commit(&mut self, sample: &TestRun) -> u64 {
            let Fixture { store, env, out, .. } = &mut self.server;
            self.fifo.commit(&mut store.follower(), env, out, &mut Waiters::default()).unwrap();
            store.stream_state(&sample.stream).unwrap().mark.place.version
        }
    }

    #[test]
    fn a_run_commits_only_when_it_has_its_notice_and_then_leaves_the_fifo() {
        let runs = chain(&["a", "b"]);
        let mut follower = Follower::with_queued(&runs);
        assert_eq!(follower.commit(&runs[0]), 0);
        follower.fifo.set_notice(&mut follower.server.store.follower(), 0, runs[0].notice.clone());
        assert_eq!(follower.commit(&runs[0]), 1);
        follower.sync();

        let reloaded = FollowerFifo::load(&follower.server.store, &runs[0].stream.host).unwrap();
        let left: Vec<_> = reloaded.tentative(&runs[0].stream.name).map(|run| run.number).collect();
        assert_eq!(left, [1]);
    }

    #[test]
    fn dropping_a_run_drops_the_later_ones_of_its_stream() {
        let runs = chain(&["a", "b", "c"]);
        let mut follower = Follower::with_queued(&runs);
        follower.fifo.discard(&mut follower.server.store.follower(), 1).unwrap();
        assert_eq!(
            follower.fifo.head(&follower.server.store, &runs[0].stream.name).unwrap(),
            runs[0].after
        );
        assert_eq!(follower.fifo.tally().deltas, 1);
    }
}
