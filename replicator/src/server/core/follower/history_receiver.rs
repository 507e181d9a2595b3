//! Checking the history that a follower gets on one connection from a *host*, the server that
//! orders the streams.
//!
//! A history message holds *runs*: consecutive writes to one stream, signed by their *origin*, the
//! server that accepted them. The host is not trusted. Each run must extend the copy or repeat it
//! exactly, carry its origin's signature, and later get a *commit notice* that the host has signed.
//! A run that passes goes to the inbound queue, the [`FollowerFifo`]. A run that contradicts the
//! copy *breaks* its stream, which then commits nothing until it is mended. A breach of the
//! protocol ends the connection. Committed history is never changed here.
//!
//! Messages are numbered from 0, and their notices come in the same order.

use std::collections::{BTreeSet, VecDeque};
use std::mem;

use tidepost_queues::{
    Broken, BrokenUntil, FollowerTables, InboundRun, PayloadOwner, Result, Store, StoredRun,
};
use tidepost_wire::{
    AppliedRun, BranchPosition, CommitProof, Cursor, Hello, Pattern, Position, ProofVerifier,
    ResumePoint, Run, Statement, StreamName, StreamRef, StreamState,
};

use super::fifo::{FollowerFifo, NewRun};
use crate::api::Event;
use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::history::{Arriving, Fit, Identity, broken, classify};
use crate::server::core::link::SHARE;

/// No honest stream comes near this index or version, and counting on from it cannot overflow.
const IMPOSSIBLE_PLACE: u64 = 1 << 62;

/// The contents of a frame of commit notices.
pub(crate) struct CommitNotices {
    /// The number of the history message that they are for.
    pub(crate) message: u64,
    /// One for each run of that message, in order.
    pub(crate) proofs: Vec<CommitProof>,
    /// The follower's cursor once it has committed those runs: the position in the host's list of
    /// committed runs (its commit index) from which the next connection resumes.
    pub(crate) cursor: Option<Cursor>,
    /// How far the host had committed.
    pub(crate) reach: BranchPosition,
}

/// A history message whose runs have not all left the FIFO.
struct PendingMessage {
    /// One entry for each run. It is `None` for a run that was not queued, and needs no notice.
    runs: Vec<Option<AwaitedNotice>>,
    /// What the message takes of the host's credit, the limit on what it may send ahead of commits.
    cost: u64,
    /// From the message's notices, once they have come.
    cursor: Option<Cursor>,
}

/// A queued run, and what the host has to sign for it to commit.
#[derive(Clone, Copy)]
struct AwaitedNotice {
    /// The run's number in the FIFO.
    number: u64,
    statement: Statement,
}

/// What is done with an arriving run.
enum Disposition {
    /// It is queued. `start` is present if the copy then goes without some history.
    Enqueue { before: StreamState, start: Option<ResumePoint> },
    /// The same run is in the FIFO already.
    Queued { number: u64, after: StreamState },
    /// It has committed here before, or lies in a part of the copy that is gone.
    Ignore,
    /// Its stream is broken, or breaks now. The run is set aside as evidence.
    SetAside(Broken),
}

/// Receives history on one connection.
pub(crate) struct HistoryReceiver {
    /// The streams that this server has asked for. History of any other is a breach.
    follow: Vec<Pattern>,
    /// The messages from number `committed` on, in order.
    pending: VecDeque<PendingMessage>,
    /// The sum of their costs.
    pending_cost: u64,
    /// The number of messages whose runs have all left the FIFO. It is at most `noticed`.
    committed: u64,
    /// The number of messages whose notices have come.
    noticed: u64,
    /// The FIFO's runs from earlier connections that have no notice and have not been sent again.
    /// The host may have lost them in a crash.
    unconfirmed: BTreeSet<u64>,
    /// The position in the host's commit index that the copies have to reach, if it has said.
    announced: Option<Position>,
}

impl HistoryReceiver {
    /// Begins a connection on which the host has said `hello`.
    pub(crate) fn new(
        tables: &mut FollowerTables,
        inbound: &mut FollowerFifo,
        hello: &Hello,
        follow: &[Pattern],
    ) -> Result<Self> {
        inbound.granted(tables, &hello.grants.read, hello.max_delta);
        let mut receiver = Self {
            follow: follow.to_vec(),
            pending: VecDeque::new(),
            pending_cost: 0,
            committed: 0,
            noticed: 0,
            unconfirmed: inbound.numbers_without_notice(),
            announced: None,
        };
        // Runs from earlier connections take no credit, or a full FIFO could never be sent again.
        // So that a host cannot fill the disk by reconnecting, they are dropped beyond this bound.
        if inbound.cost() > 2 * SHARE {
            receiver.replayed(tables, inbound)?;
        }
        Ok(receiver)
    }

    /// Takes a history message, which costs `cost` of the host's credit.
    pub(crate) fn history(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        inbound: &mut FollowerFifo,
        runs: Vec<AppliedRun>,
        cost: u64,
    ) -> Result<(), PeerError> {
        let has_runs = !runs.is_empty();
        let runs: Result<Vec<_>, _> = runs
            .into_iter()
            .map(|applied| self.take_run(tables, env, out, inbound, applied))
            .collect();
        // The runs before a bad one stay in the FIFO, so they too must learn of their sync.
        if has_runs {
            inbound.await_sync(tables, out);
        }
        self.pending.push_back(PendingMessage { runs: runs?, cost, cursor: None });
        self.pending_cost += cost;
        Ok(())
    }

    /// Takes one run of a message.
    fn take_run(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        out: &mut Effects,
        inbound: &mut FollowerFifo,
        applied: AppliedRun,
    ) -> Result<Option<AwaitedNotice>, PeerError> {
        let run = Run::from_bytes(&applied.run)?;
        let stream = run.stream.at(inbound.host());
        ensure(run.deltas().next().is_some(), "a run holds no delta")?;
        ensure(
            Pattern::any_matches(&self.follow, &run.stream),
            "history came for a stream that is not followed",
        )?;
        if let Some(number) = self.first_superseded(inbound, &run.stream, &applied) {
            inbound.discard(tables, number)?;
        }
        let disposition = decide(tables, env, inbound, &stream, &applied, &run)?;
        if matches!(disposition, Disposition::Queued { .. } | Disposition::Ignore) {
            out.report(Event::Duplicates {
                from: stream.host.clone(),
                deltas: run.deltas().count() as u64,
            });
        }
        match disposition {
            Disposition::Ignore => Ok(None),
            Disposition::Queued { number, after } => {
                self.unconfirmed.remove(&number);
                let statement = Statement::notice(&applied.placement, &run, &after);
                Ok(Some(AwaitedNotice { number, statement }))
            }
            Disposition::Enqueue { before, start } => {
                let after = applied.placement.state_after(before, &run);
                let floor = start.as_ref().map_or(0, |start| start.floor);
                ensure(
                    run.erased_through(after.mark.place) <= floor,
                    "a run lacks records that are not said to be gone",
                )?;
                let stored = store_run(tables, stream, applied, &run, &after)?;
                tables.observe_lamport(stored.placement.lamport_of(&run, run.last()));
                let statement = Statement::notice(&stored.placement, &run, &after);
                let new = NewRun { deltas: &run, stored, life: after.life, start, notice: None };
                let number = inbound.enqueue(tables, env.steady(), new);
                Ok(Some(AwaitedNotice { number, statement }))
            }
            // Nothing reads the runs that follow a break, and no retention rule limits them. The
            // host still has them, and a repair fetches them again.
            Disposition::SetAside(_)
                if !env.space(tables).is_mostly_empty() && tables.is_broken(&stream)? =>
            {
                Ok(None)
            }
            Disposition::SetAside(broken) => {
                let before = StreamState { mark: applied.placement.before, life: None };
                let after = applied.placement.state_after(before, &run);
                let stored = store_run(tables, stream, applied, &run, &after)?;
                inbound.break_stream(tables, out, &broken)?;
                tables.history().set_aside(&stored)?;
                Ok(None)
            }
        }
    }

    /// The first of the stream's runs from earlier connections that must make way for `applied`.
    /// Either the host now skips history, so that those runs will never get their notices, or it
    /// now sends history that they had skipped.
    fn first_superseded(
        &self,
        inbound: &FollowerFifo,
        stream: &StreamName,
        applied: &AppliedRun,
    ) -> Option<u64> {
        let is_superseded = |queued: &&InboundRun| {
            let fills_its_gap = queued.start.is_some()
                && applied.placement.before.place < queued.run.placement.before.place;
            self.unconfirmed.contains(&queued.number) && (applied.start.is_some() || fills_its_gap)
        };
        inbound.runs().of_stream(stream).find(is_superseded).map(|queued| queued.number)
    }

    /// Takes commit notices if they are those of the next message, and tells whether they were.
    /// Any others are repeats, or have come early and will be resent.
    pub(crate) fn notices(
        &mut self,
        tables: &mut FollowerTables,
        inbound: &mut FollowerFifo,
        host: &mut ProofVerifier,
        notices: CommitNotices,
    ) -> Result<bool, PeerError> {
        if notices.message != self.noticed {
            return Ok(false);
        }
        let Some(message) = self.pending.get_mut((self.noticed - self.committed) as usize) else {
            return Ok(false);
        };
        ensure(notices.proofs.len() == message.runs.len(), "notices do not match their message")?;
        inbound.note_reach(notices.reach);
        for (awaited, proof) in message.runs.iter().zip(notices.proofs) {
            if let Some(AwaitedNotice { number, statement }) = *awaited {
                host.check(statement, &proof)?;
                inbound.set_notice(tables, number, proof);
            }
        }
        message.cursor = notices.cursor;
        self.noticed += 1;
        Ok(true)
    }

    /// Moves the cursor past the messages whose runs have all left the FIFO, and gives the number
    /// of such messages so far. The cursor is never on disk before the runs that it covers.
    pub(crate) fn advance(
        &mut self,
        tables: &mut FollowerTables,
        inbound: &mut FollowerFifo,
    ) -> u64 {
        let has_left = |message: &mut PendingMessage| {
            message
                .runs
                .iter()
                .flatten()
                .all(|awaited| inbound.runs().get(awaited.number).is_none())
        };
        let mut cursor = None;
        while self.committed < self.noticed
            && let Some(message) = self.pending.pop_front_if(has_left)
        {
            self.committed += 1;
            self.pending_cost -= message.cost;
            cursor = message.cursor.or(cursor);
        }
        assert!(
            !self.pending.is_empty() || self.pending_cost == 0,
            "credit is given back with its message"
        );
        if let Some(cursor) = cursor {
            inbound.set_cursor(tables, cursor);
        }
        self.committed
    }

    /// Takes note that the host has sent again all that it will commit. The other runs from earlier
    /// connections were lost there or are no longer granted, and are dropped.
    pub(crate) fn replayed(
        &mut self,
        tables: &mut FollowerTables,
        inbound: &mut FollowerFifo,
    ) -> Result<()> {
        mem::take(&mut self.unconfirmed)
            .into_iter()
            .try_for_each(|number| inbound.discard(tables, number))
    }

    /// Takes the position in an ack of the host's. `None` means that the host is counting again.
    pub(crate) fn announce(&mut self, position: Option<Position>) {
        self.announced = position.and(self.announced.max(position));
    }

    pub(crate) fn announced(&self) -> Option<Position> {
        self.announced
    }

    /// What counts against the host's credit. A paused server commits nothing, so there the runs
    /// from earlier connections count too.
    pub(crate) fn cost(&self, store: &Store, inbound: &FollowerFifo) -> u64 {
        if store.paused() { self.pending_cost.max(inbound.cost()) } else { self.pending_cost }
    }
}

/// Decides what is done with `run`, which is the decoded bytes of `applied`.
fn decide(
    tables: &mut FollowerTables,
    env: &Env,
    inbound: &mut FollowerFifo,
    stream: &StreamRef,
    applied: &AppliedRun,
    run: &Run,
) -> Result<Disposition, PeerError> {
    let placement = &applied.placement;
    let before = placement.before;
    let version = before.place.version;
    ensure(before.place.index.max(version) < IMPOSSIBLE_PLACE, "a run's place is impossible")?;
    if let Some(broken) = broken(tables, stream)? {
        return Ok(Disposition::SetAside(broken));
    }
    let breaks =
        |reason, until| Disposition::SetAside(Broken { stream: stream.clone(), reason, until });
    let head = inbound.head(tables, &stream.name)?;
    let queued = inbound.runs().holding_delta_after(&stream.name, before.place.index);
    let identity = Identity::Deltas { run, queued: queued.map(|queued| &queued.run) };
    let arriving = Arriving { stream, placement, may_skip: applied.start.is_some(), identity };
    // A run that is sure to commit may lie beyond a gap, which is not on record until it does.
    // What arrives from inside that gap cannot be compared with anything.
    let is_in_queued_gap = queued.is_none()
        && before.place.index < head.mark.place.index
        && before.place.index < inbound.noticed_head(tables, &stream.name)?.mark.place.index
        && before.place.index >= tables.stream_state(stream)?.mark.place.index;
    let fit =
        if is_in_queued_gap { Fit::Unverifiable } else { classify(tables, &head.mark, &arriving)? };
    Ok(match fit {
        Fit::Next | Fit::AfterGap if !env.keys.allow_author(placement, &stream.host, run) => {
            let origin = &placement.origin;
            let reason = format!(
                "the deltas after version {version} are said to come from {origin}, and no key known for it here sealed them; \
                 if its key here is wrong, correct that, and the stream goes on"
            );
            breaks(reason, BrokenUntil::Reconfigured)
        }
        Fit::Next => {
            // No run is missing, but the host may have trimmed records of this one.
            let start = applied
                .start
                .clone()
                .filter(|start| start.floor > version || before.place.index == 0);
            Disposition::Enqueue { before: head, start }
        }
        Fit::AfterGap => {
            let life = applied.start.as_ref().and_then(|start| start.life.clone());
            Disposition::Enqueue {
                before: StreamState { mark: before, life },
                start: applied.start.clone(),
            }
        }
        Fit::Early => {
            // The cursor claims history that is not here. Without it, the next connection compares
            // each copy's end with the host's history.
            inbound.forget_cursor(tables);
            let detail = format!("history of {stream} came with a gap before it");
            return Err(PeerError::Link { reason: "gap", detail });
        }
        Fit::Repeat | Fit::Unverifiable => match queued {
            Some(queued) => {
                Disposition::Queued { number: queued.number, after: queued.state_after() }
            }
            None => Disposition::Ignore,
        },
        Fit::Fork => breaks(
            format!("its host sent another history after version {version}"),
            BrokenUntil::Repaired,
        ),
    })
}

/// Writes a run's payload, and describes it for a row.
fn store_run(
    tables: &mut FollowerTables,
    stream: StreamRef,
    applied: AppliedRun,
    run: &Run,
    after: &StreamState,
) -> Result<StoredRun> {
    Ok(StoredRun {
        stream,
        placement: applied.placement,
        after: after.mark,
        payload: tables.put_payload(PayloadOwner::History, &applied.run)?,
        withheld: run.empty_slots().collect(),
        loaded_payload: None,
    })
}
