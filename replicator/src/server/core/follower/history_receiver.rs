//! What a follower makes of the history and notices on one connection. It believes none of it:
//! each run must extend what is held or repeat it exactly.

use std::collections::{BTreeSet, VecDeque};

use tidepost_queues::{Broken, FollowerTables, Owner, Result, Store, StoredRun, StreamRow, Until};
use tidepost_wire::{
    AppliedRun, BranchPosition, CommitProof, Cursor, Frame, Hello, Pattern, Placement, Position, ProofVerifier, Run,
    Start, Statement, StreamName, StreamRef, StreamState, limits,
};

use super::inbound::FollowerFifo;
use crate::api::Event;
use crate::server::core::base::{ConnectionId, Effect, Effects, Env, PeerError, ensure};
use crate::server::core::history::{Arriving, Fit, Identity, broken, classify, unbreak};
use crate::server::core::link::SHARE;

/// A history message that has not been committed.
struct Arrived {
    /// For each run that needs a notice: its number in the FIFO, and what the notice must say.
    runs: Vec<Option<(u64, Statement)>>,
    cost: u64,
    cursor: Option<Cursor>,
}

/// How a run stands to what the follower has of its stream.
enum Verdict {
    /// With the state before it, and what the copy goes without if it takes it.
    Next(StreamState, Option<Start>),
    /// The same run is in the FIFO, with this number and this state after it.
    Held(u64, StreamState),
    Committed,
    Conflict(Broken),
}

pub(crate) struct HistoryReceiver {
    follow: Vec<Pattern>,
    arrived: VecDeque<Arrived>,
    arrived_cost: u64,
    /// The messages that have been committed, and those whose notices have come.
    committed: u64,
    noticed: u64,
    /// Runs from earlier connections that have no notice, and that the host has not repeated.
    unrepeated: BTreeSet<u64>,
    pages: u64,
    last_marked: Option<StreamName>,
    announced: Option<Position>,
}

impl HistoryReceiver {
    pub(crate) fn new(
        tables: &mut FollowerTables,
        inbound: &mut FollowerFifo,
        hello: &Hello,
        follow: &[Pattern],
    ) -> Result<Self> {
        inbound.granted(tables, &hello.grants.read, hello.max_delta);
        let mut history_receiver = Self {
            follow: follow.to_vec(),
            arrived: VecDeque::new(),
            arrived_cost: 0,
            committed: 0,
            noticed: 0,
            unrepeated: inbound.runs_from(0).filter(|held| held.notice.is_none()).map(|held| held.number).collect(),
            pages: 0,
            last_marked: None,
            announced: None,
        };
        // These runs take no credit, or a full FIFO could never be repeated. This bounds them instead.
        if inbound.cost() > 2 * SHARE {
            history_receiver.replayed(tables, inbound)?;
        }
        Ok(history_receiver)
    }

    pub(crate) fn history(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        inbound: &mut FollowerFifo,
        runs: Vec<AppliedRun>,
        cost: u64,
    ) -> Result<(), PeerError> {
        let total = runs.iter().map(|applied| applied.run.len()).sum();
        let runs: Result<Vec<_>, _> =
            runs.into_iter().map(|applied| self.take(tables, env, out, inbound, applied, total)).collect();
        // Also after a bad run, for the sake of the good ones before it.
        if total > 0 {
            inbound.await_sync(tables, out);
        }
        self.arrived.push_back(Arrived { runs: runs?, cost, cursor: None });
        self.arrived_cost += cost;
        Ok(())
    }

    fn take(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        inbound: &mut FollowerFifo,
        AppliedRun { placement, start, run: bytes }: AppliedRun,
        total: usize,
    ) -> Result<Option<(u64, Statement)>, PeerError> {
        let run = Run::from_bytes(&bytes)?;
        let stream = run.stream.at(inbound.host());
        ensure(run.deltas().next().is_some(), "a run holds no delta")?;
        ensure(Pattern::any_matches(&self.follow, &run.stream), "history came for a stream that is not followed")?;
        // What is left of the stream from an earlier connection is gone from its host, and will get no notice.
        let left = inbound.runs_of(&run.stream).map(|held| held.number).find(|number| self.unrepeated.contains(number));
        left.filter(|_| start.is_some()).map(|number| inbound.discard(tables, number)).transpose()?;
        let fit = fit(tables, env, inbound, &stream, (&placement, start), &run)?;
        if let Verdict::Held(..) | Verdict::Committed = fit {
            out.report(Event::Duplicates { from: stream.host.clone(), deltas: run.deltas().count() as u64 });
        }
        let (before, start, conflict) = match fit {
            Verdict::Committed => return Ok(None),
            Verdict::Held(number, after) => {
                self.unrepeated.remove(&number);
                return Ok(Some((number, Statement::notice(&placement, &run, &after))));
            }
            Verdict::Next(before, start) => (before, start, None),
            Verdict::Conflict(broken) => (StreamState { mark: placement.before, life: None }, None, Some(broken)),
        };
        let after = placement.state_after(before, &run);
        let withheld = run.empty_slots().collect();
        let payload = tables.put_payload_among(Owner::History, &bytes, total)?;
        let stored =
            StoredRun { stream: stream.clone(), placement, after: after.mark, payload, withheld, at_hand: None };
        if let Some(broken) = conflict {
            inbound.break_stream(tables, out, broken)?;
            tables.history().set_aside(&stored)?;
            return Ok(None);
        }
        tables.observe_lamport(stored.placement.stamp(&run, run.last()));
        let statement = Statement::notice(&stored.placement, &run, &after);
        Ok(Some((inbound.hold(tables, env, &run, (stored, after), start, None), statement)))
    }

    /// Takes the notices of the next message, and tells whether they were. Any others are repeats,
    /// or early and will be resent.
    pub(crate) fn notices(
        &mut self,
        tables: &mut FollowerTables,
        inbound: &mut FollowerFifo,
        host: &mut ProofVerifier,
        (message, words, cursor, reach): (u64, Vec<CommitProof>, Option<Cursor>, BranchPosition),
    ) -> Result<bool, PeerError> {
        let next = self.arrived.get_mut((self.noticed - self.committed) as usize);
        let Some(arrived) = next.filter(|_| message == self.noticed) else {
            return Ok(false);
        };
        ensure(words.len() == arrived.runs.len(), "notices do not match their message")?;
        inbound.note_reach(reach);
        for (run, word) in arrived.runs.iter().zip(words) {
            if let Some((number, statement)) = *run {
                host.check(statement, &word)?;
                inbound.notice(tables, number, word);
            }
        }
        arrived.cursor = cursor;
        self.noticed += 1;
        Ok(true)
    }

    /// Moves the cursor past the messages whose runs have all left the FIFO, in the transaction that
    /// took them out, and gives the number of messages committed.
    pub(crate) fn advance(&mut self, tables: &mut FollowerTables, inbound: &mut FollowerFifo) -> u64 {
        let mut cursor = None;
        while self.committed < self.noticed
            && let Some(arrived) = self
                .arrived
                .pop_front_if(|arrived| !arrived.runs.iter().flatten().any(|(number, _)| inbound.holds(*number)))
        {
            self.committed += 1;
            self.arrived_cost -= arrived.cost;
            cursor = arrived.cursor.or(cursor);
        }
        if cursor.is_some() {
            inbound.update(tables, |following| following.cursor = cursor);
        }
        self.committed
    }

    /// The host cannot use our cursor, and asks what we hold.
    pub(crate) fn send_marks(
        &mut self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        inbound: &mut FollowerFifo,
        connection: ConnectionId,
        page: u64,
    ) -> Result<()> {
        if page != self.pages {
            return Ok(());
        }
        inbound.forget_cursor(tables);
        let rows = tables.streams_of(inbound.host(), self.last_marked.as_ref(), limits::PAGE_MARKS)?;
        let marked = |row: StreamRow| {
            Ok((has_diverged(tables, &row.stream)?, row))
                .map(|(diverged, row)| (row.stream.name, row.state.mark, diverged))
        };
        let marks = rows.into_iter().map(marked).collect::<Result<Vec<_>>>()?;
        let more = marks.len() == limits::PAGE_MARKS;
        self.pages += 1;
        self.last_marked = marks.last().map(|(name, ..)| name.clone()).or(self.last_marked.take());
        out.after_sync(tables, Effect::Send(connection, Frame::Marks { page, marks, more }));
        Ok(())
    }

    /// The host has the history that is held here again.
    pub(crate) fn agreed(
        &self,
        tables: &mut FollowerTables,
        out: &mut Effects,
        inbound: &FollowerFifo,
        name: &StreamName,
    ) -> Result<()> {
        let stream = name.at(inbound.host());
        if has_diverged(tables, &stream)? { unbreak(&mut tables.history(), out, &stream) } else { Ok(()) }
    }

    /// The host has repeated all that it stands by, so it disowns the rest or no longer grants it.
    pub(crate) fn replayed(&mut self, tables: &mut FollowerTables, inbound: &mut FollowerFifo) -> Result<()> {
        std::mem::take(&mut self.unrepeated).into_iter().try_for_each(|number| inbound.discard(tables, number))
    }

    pub(crate) fn announce(&mut self, position: Option<Position>) {
        self.announced = position.and(self.announced.max(position));
    }

    /// The position that the host has said that our copies should reach.
    pub(crate) fn announced(&self) -> Option<Position> {
        self.announced
    }

    /// What the host has in the FIFO that counts against its credit.
    pub(crate) fn cost(&self, store: &Store, inbound: &FollowerFifo) -> u64 {
        if store.paused() { self.arrived_cost.max(inbound.cost()) } else { self.arrived_cost }
    }
}

fn has_diverged(store: &Store, stream: &StreamRef) -> Result<bool> {
    Ok(broken(store, stream)?.is_some_and(|broken| matches!(broken.until, Until::Agrees(_))))
}

fn fit(
    tables: &mut FollowerTables,
    env: &Env,
    inbound: &mut FollowerFifo,
    stream: &StreamRef,
    (placement, start): (&Placement, Option<Start>),
    run: &Run,
) -> Result<Verdict, PeerError> {
    let before = placement.before;
    ensure(before.place.index.max(before.place.version) < 1 << 62, "a run's place is impossible")?;
    if let Some(broken) = broken(tables, stream)? {
        return Ok(Verdict::Conflict(broken));
    }
    let conflict = |reason, until| Verdict::Conflict(Broken { stream: stream.clone(), reason, until });
    let head = inbound.head(tables, stream)?;
    let queued = inbound.run_after(&stream.name, before.place.index);
    let identity = Identity::Deltas { run, queued: queued.map(|held| &held.run) };
    let fit = classify(tables, &head.mark, &Arriving { stream, placement, may_skip: start.is_some(), identity })?;
    let is_beyond = fit == Fit::AfterGap;
    if fit == Fit::Next || is_beyond {
        if env.keys.allow_author(placement, &stream.host, run) {
            let start =
                start.filter(|start| is_beyond || start.floor > before.place.version || before.place.index == 0);
            let life = start.as_ref().filter(|_| is_beyond).map_or(head.life, |start| start.life.clone());
            return Ok(Verdict::Next(StreamState { mark: before, life }, start));
        }
        let (origin, version) = (&placement.origin, before.place.version);
        let reason = format!(
            "the deltas after version {version} are said to come from {origin}, and no key known for it here sealed them; \
             if its key here is wrong, correct that, and the stream goes on"
        );
        return Ok(conflict(reason, Until::Reconfigured));
    }
    if fit == Fit::Early {
        inbound.forget_cursor(tables);
        return Err(PeerError::Link {
            reason: "gap",
            detail: format!("history of {stream} came with a gap before it"),
        });
    }
    let same = match queued {
        _ if fit == Fit::Fork => None,
        Some(held) => Some(Verdict::Held(held.number, held.state_after())),
        None => Some(Verdict::Committed),
    };
    let version = before.place.version;
    Ok(same
        .unwrap_or_else(|| conflict(format!("its host sent another history after version {version}"), Until::Repaired)))
}
