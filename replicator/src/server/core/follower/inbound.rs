//! The FIFO from one host, and the tentative state that it stands for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;

use tidepost_queues::{Broken, FollowerTables, Following, InboundRun, Result, Store, StoredRun, Tally, Until};
use tidepost_wire::{
    ApplyName, BranchPosition, CommitProof, Message, Pattern, Run, ServerName, Start, StreamName, StreamRef,
    StreamState,
};

use crate::api::{Event, Step};
use crate::server::core::base::{Changed, Effect, Effects, Env, Milestone};
use crate::server::core::history::{Gap, Received, Source, commit_run, is_apply_budget_spent, mark_broken, move_head};
use crate::server::core::origin::Waiters;

pub(crate) struct FollowerFifo {
    pub(super) host: ServerName,
    pub(super) following: Following,
    pub(super) reach: BranchPosition,
    /// The whole FIFO, by number, without the payloads. The host's share bounds it.
    pub(super) held: BTreeMap<u64, InboundRun>,
    pub(super) by_stream: BTreeMap<StreamName, VecDeque<u64>>,
    tally: Tally,
    /// The number of the next run, and of the first that is not yet on disk.
    end: u64,
    synced: u64,
    /// Streams that have a run with a notice.
    pub(super) noticed: BTreeSet<StreamName>,
    /// Whether anything has happened that could let one of them commit.
    stirred: bool,
}

impl FollowerFifo {
    /// Rebuilds the tentative state from the FIFO.
    pub(crate) fn load(store: &Store, host: &ServerName) -> Result<Self> {
        let following = store.following(host)?;
        let runs = store.inbound_runs(host, following.fifo_start, usize::MAX)?;
        let end = runs.last().map_or(following.fifo_start, |last| last.number + 1);
        let mut inbound = Self {
            host: host.clone(),
            reach: following.reach,
            following,
            held: BTreeMap::new(),
            by_stream: BTreeMap::new(),
            tally: Tally::default(),
            end,
            synced: end,
            noticed: BTreeSet::new(),
            stirred: true,
        };
        runs.into_iter().for_each(|held| inbound.remember(held));
        Ok(inbound)
    }

    fn remember(&mut self, mut held: InboundRun) {
        // A notice that a crash has lost takes the later ones with it, so those that have one always come first.
        held.notice
            .take_if(|_| self.runs_of(&held.run.stream.name).next_back().is_some_and(|last| last.notice.is_none()));
        let name = &held.run.stream.name;
        if held.notice.is_some() {
            self.noticed.insert(name.clone());
        }
        self.by_stream.entry(name.clone()).or_default().push_back(held.number);
        self.tally += held.run.tally();
        self.held.insert(held.number, held);
    }

    /// Takes a run out of the FIFO, from the end of its stream's queue that `pick` chooses.
    fn dequeue(
        &mut self,
        tables: &mut FollowerTables,
        stream: &StreamName,
        pick: impl FnOnce(&mut VecDeque<u64>, &BTreeMap<u64, InboundRun>) -> Option<u64>,
    ) -> Option<InboundRun> {
        let queue = self.by_stream.get_mut(stream)?;
        let number = pick(queue, &self.held)?;
        if queue.is_empty() {
            self.by_stream.remove(stream);
        }
        let held = self.held.remove(&number)?;
        self.tally -= held.run.tally();
        tables.dequeue_run(&held);
        Some(held)
    }

    pub(super) fn host(&self) -> &ServerName {
        &self.host
    }

    pub(crate) fn following(&self) -> &Following {
        &self.following
    }

    /// Changes what is known of the host, and stores it if that made a difference.
    pub(super) fn update(&mut self, tables: &mut FollowerTables, change: impl FnOnce(&mut Following)) {
        let before = self.following.clone();
        self.following.fifo_start = self.held.keys().next().copied().unwrap_or(self.end);
        self.following.reach = self.reach;
        change(&mut self.following);
        if self.following != before {
            tables.set_following(&self.host, &self.following);
        }
    }

    /// Takes the host's word for what may be read, and for the size of a delta.
    pub(crate) fn granted(&mut self, tables: &mut FollowerTables, read: &[Pattern], max_delta: u64) {
        self.update(tables, |following| (following.readable, following.max_delta) = (read.to_vec(), Some(max_delta)));
    }

    /// It is stored with the next change, which the commit of its runs brings.
    pub(super) fn note_reach(&mut self, reach: BranchPosition) {
        self.reach = reach;
    }

    /// With no cursor, the next connection starts from our marks.
    pub(crate) fn forget_cursor(&mut self, tables: &mut FollowerTables) {
        self.update(tables, |following| following.cursor = None);
    }

    /// The state of a stream with all that is in the FIFO.
    pub(super) fn head(&self, store: &Store, stream: &StreamRef) -> Result<StreamState> {
        match self.runs_of(&stream.name).next_back() {
            Some(newest) => Ok(newest.state_after()),
            None => store.stream_state(stream),
        }
    }

    pub(super) fn runs_of(&self, stream: &StreamName) -> impl DoubleEndedIterator<Item = &InboundRun> {
        self.by_stream.get(stream).into_iter().flatten().map(|number| &self.held[number])
    }

    /// The run in the FIFO that holds the delta after `index` of its stream.
    pub(super) fn run_after(&self, stream: &StreamName, index: u64) -> Option<&InboundRun> {
        let queue = self.by_stream.get(stream)?;
        let at = queue.partition_point(|number| self.held[number].run.after.place.index <= index);
        Some(&self.held[queue.get(at)?]).filter(|held| held.run.placement.before.place.index <= index)
    }

    /// Step 5. Gives the run's number in the FIFO.
    pub(super) fn hold(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        run: &Run,
        (stored, after): (StoredRun, StreamState),
        start: Option<Start>,
        notice: Option<CommitProof>,
    ) -> u64 {
        let records = run.deltas().map(|(_, delta)| u64::from(delta.records().count())).sum();
        let held = InboundRun {
            number: self.end,
            slots: run.first..=run.last(),
            records,
            arrived: env.steady(),
            run: stored,
            life: after.life,
            notice,
            start,
        };
        tables.enqueue_run(&held);
        self.remember(held);
        self.end += 1;
        self.end - 1
    }

    /// Asks for step 6, which follows once what is held is on disk.
    pub(super) fn await_sync(&self, store: &Store, out: &mut Effects) {
        out.after_sync(store, Effect::Reached(Milestone::Received { host: self.host.clone(), end: self.end }));
    }

    pub(crate) fn synced(&mut self, store: &Store, out: &mut Effects, end: u64) {
        (self.synced, self.stirred) = (end, true);
        out.report(Event::Step(Step::Held));
        if !store.paused() {
            out.report(Event::Step(Step::Tentative));
        }
    }

    /// The tentative runs of a stream, oldest first.
    pub(crate) fn tentative(&self, stream: &StreamName) -> impl Iterator<Item = &InboundRun> {
        self.runs_of(stream).take_while(|held| held.number < self.synced)
    }

    /// Gives a run its notice, which has been checked.
    pub(super) fn notice(&mut self, tables: &mut FollowerTables, number: u64, notice: CommitProof) {
        if let Some(held) = self.held.get_mut(&number).filter(|held| held.notice.is_none()) {
            held.notice = Some(notice);
            self.noticed.insert(held.run.stream.name.clone());
            self.stirred = true;
            // Otherwise it is about to commit, and if a crash comes first the host repeats it.
            if tables.paused() {
                tables.enqueue_run(held);
                self.update(tables, |_| {});
            }
        }
    }

    /// Step 8: one transaction commits the runs that have their notices and takes them out of the FIFO.
    pub(crate) fn commit(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
    ) -> Result<()> {
        if tables.paused() || !mem::take(&mut self.stirred) {
            return Ok(());
        }
        let (synced, before, mut records) = (self.synced, tables.position(), 0);
        let may_commit = |held: &InboundRun, spent: bool| {
            held.notice.is_some() && held.number < synced && !(spent && apply_of(held).is_some())
        };
        let mut changed = Vec::new();
        for name in mem::take(&mut self.noticed) {
            let (mut state, mut bytes) = (None::<StreamState>, 0);
            while let spent = is_apply_budget_spent(tables)
                && let Some(held) =
                    self.dequeue(tables, &name, |queue, all| queue.pop_front_if(|n| may_commit(&all[n], spent)))
            {
                let mut gap = None;
                if let Some(start) = held.start.clone() {
                    let head = state.map_or_else(|| tables.stream_state(&held.run.stream), Ok)?;
                    gap = Some(Gap { head: head.mark.place, start });
                }
                state = Some(held.state_after());
                (records, bytes) = (records + held.records, bytes + held.run.payload.length());
                let notice = held.notice.expect("only a run with a notice is picked");
                let (stream, end) = (held.run.stream.clone(), held.run.after);
                let received = Received { slots: held.slots, records: held.records, life: held.life.as_ref(), gap };
                commit_run(&mut tables.history(), env, out, held.run, notice, Source::Received(received))?;
                waiters.copied(tables, out, &stream, end);
            }
            if let Some(state) = state {
                let stream = name.at(&self.host);
                move_head(&mut tables.history(), &stream, state.clone(), bytes)?;
                changed.push(Changed { stream, newest: Some((tables.position(), state)) });
            }
            if self.runs_of(&name).next().is_some_and(|oldest| oldest.notice.is_some()) {
                self.noticed.insert(name);
            }
        }
        self.stirred = is_apply_budget_spent(tables);
        if tables.position() > before {
            self.update(tables, |_| {});
            out.publish_commit(tables, changed);
            out.after_sync(tables, Effect::Report(Event::Step(Step::FollowerCommitted)));
            out.after_sync(tables, Effect::Report(Event::Committed { host: self.host.clone(), records }));
        }
        Ok(())
    }

    /// Stops a stream on evidence from its host. What it had committed stays; what was tentative is
    /// set aside.
    pub(super) fn break_stream(
        &mut self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        broken: Broken,
    ) -> Result<()> {
        mark_broken(&mut tables.history(), out, &broken)?;
        while let Some(held) = self.dequeue(tables, &broken.stream.name, |queue, _| queue.pop_back()) {
            tables.history().set_aside(&held.run)?;
        }
        Ok(())
    }

    /// The host says that the copy is not part of its history.
    pub(crate) fn diverged(&mut self, tables: &mut FollowerTables, out: &mut Effects, name: &StreamName) -> Result<()> {
        let stream = name.at(&self.host);
        let place = tables.stream_state(&stream)?.mark.place;
        if place.index == 0 {
            return Ok(());
        }
        let reason = format!("its host no longer has the history that is held here, through version {}", place.version);
        self.break_stream(tables, out, Broken { stream, reason, until: Until::Agrees(self.host.clone()) })
    }

    /// Drops a run that its host no longer stands by, and all that follow it in its stream.
    pub(super) fn discard(&mut self, tables: &mut FollowerTables, number: u64) -> Result<()> {
        let Some(name) = self.held.get(&number).map(|held| held.run.stream.name.clone()) else {
            return Ok(());
        };
        while let Some(held) = self.dequeue(tables, &name, |queue, _| queue.pop_back_if(|newest| *newest >= number)) {
            tables.release_payload(&held.run.payload)?;
        }
        self.update(tables, |_| {});
        Ok(())
    }

    pub(crate) fn discard_all(&mut self, tables: &mut FollowerTables) -> Result<()> {
        while let Some(&oldest) = self.held.keys().next() {
            self.discard(tables, oldest)?;
        }
        Ok(())
    }

    /// Drops the runs that have no notice, since a host that has lost data may not stand by them. Tells whether that
    /// leaves none: the others are about to commit.
    pub(crate) fn discard_tentative(&mut self, tables: &mut FollowerTables) -> Result<bool> {
        let tentative: Vec<_> =
            self.held.values().filter(|held| held.notice.is_none()).map(|held| held.number).collect();
        tentative.into_iter().try_for_each(|number| self.discard(tables, number))?;
        Ok(self.held.is_empty())
    }

    /// Drops the runs of a stream whose copy is being deleted, and the cursor, which vouches for that copy.
    pub(crate) fn forget(&mut self, tables: &mut FollowerTables, stream: &StreamName) -> Result<()> {
        self.forget_cursor(tables);
        let oldest = self.runs_of(stream).next().map(|held| held.number);
        oldest.map_or(Ok(()), |oldest| self.discard(tables, oldest))
    }

    /// The number of the next run.
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn holds(&self, number: u64) -> bool {
        self.held.contains_key(&number)
    }

    /// The runs from this number on.
    pub(crate) fn runs_from(&self, number: u64) -> impl Iterator<Item = &InboundRun> {
        self.held.range(number..).map(|(_, held)| held)
    }

    pub(crate) fn tally(&self) -> Tally {
        self.tally
    }

    /// What the FIFO takes of the host's share.
    pub(crate) fn cost(&self) -> u64 {
        self.tally.bytes + self.held.len() as u64 * Message::cost_of_item(0)
    }
}

fn apply_of(held: &InboundRun) -> Option<&ApplyName> {
    held.life.as_ref()?.apply.as_ref()
}
