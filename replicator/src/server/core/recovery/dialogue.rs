//! The questions on one connection: ours, of which one is open at a time, and the peer's.

use std::time::Duration;

use tidepost_queues::{FollowerTables, PendingPeer, RecoveryTables, Store};
use tidepost_wire::{Answer, Hello, Message, Question, ServerName, encode};

use super::answer::{AskingPeer, answer_when_ready};
use super::compare::Comparison;
use super::progress::is_due_to_compare;
use super::repair::Repair;
use crate::api::RepairError;
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, PeerError};
use crate::server::core::host::lane_mark;

/// A peer whose history still has to wait for another's is asked again after this long.
const PAUSE: Duration = Duration::from_secs(1);

/// An answer takes no item that would make it longer than this, but its first.
const ANSWER_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
enum Asker {
    Comparison,
    Repair,
}

pub(crate) struct Dialogue {
    connection: ConnectionId,
    comparison: Option<Comparison>,
    /// Whether the peer has had notices that are not on record here.
    is_ahead: bool,
    pub(crate) paused_until: Option<Duration>,
    pub(crate) repair: Option<Repair>,
    open: Option<Asker>,
    /// The questions that we have asked, and that the peer has.
    ours: u64,
    theirs: u64,
    unanswered: Option<Question>,
}

impl Dialogue {
    /// It compares if the hello speaks of a notice, an ack or an outcome that is not on record here. That claim costs
    /// only the peer's own link some time. Nothing else changes until it has shown our signature.
    pub(crate) fn new(store: &Store, env: &Env, connection: ConnectionId, hello: &Hello) -> Result<Self, PeerError> {
        let is_ahead = !env.has_reached(store, hello.host_committed)?;
        let mut is_in_doubt = is_ahead
            || store.pending_peers().contains_key(&hello.from)
            || (hello.has_carried_history && hello.cursor.is_none());
        for offer in &hello.lanes {
            is_in_doubt |= lane_mark(store, env, &hello.from, offer.lane)? < offer.acked;
        }
        let comparison = is_in_doubt.then(|| Comparison::new(store, &hello.from, is_ahead));
        Ok(Self {
            connection,
            comparison,
            is_ahead,
            paused_until: None,
            repair: None,
            open: None,
            ours: 0,
            theirs: 0,
            unanswered: None,
        })
    }

    pub(crate) fn is_comparing(&self) -> bool {
        self.comparison.is_some()
    }

    /// Asks the next question, if none is open.
    pub(crate) fn work(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        peer: &ServerName,
        is_hosting: bool,
    ) -> Result<(), PeerError> {
        self.paused_until.take_if(|until| *until <= env.elapsed());
        if self.open.is_some() {
            return Ok(());
        }
        let is_due = is_due_to_compare(tables, env, peer)
            && (self.paused_until.is_none() || tables.pending_peers()[peer] != PendingPeer::Deferred);
        if is_due && !is_hosting && self.comparison.is_none() {
            self.comparison = Some(Comparison::new(tables, peer, self.is_ahead));
        }
        let mut next = None;
        if let Some(comparison) = &mut self.comparison {
            next = comparison.question(tables, env)?.map(|question| (Asker::Comparison, question));
            comparison.diverged.drain(..).for_each(|name| out.send(self.connection, ImmediateFrame::Diverged(name)));
            if next.is_none() {
                let waits_again = tables.pending_peers().get(peer) == Some(&PendingPeer::Deferred);
                self.paused_until = (!comparison.end(tables, out) && waits_again).then(|| env.elapsed() + PAUSE);
                self.comparison = None;
            }
        }
        if let Some(repair) = self.repair.as_mut().filter(|_| next.is_none()) {
            next = repair.work(tables, env, out)?.map(|question| (Asker::Repair, question));
            self.repair.take_if(|repair| repair.has_ended());
        }
        if let Some((asker, question)) = next {
            out.send(self.connection, ImmediateFrame::Question(self.ours, question));
            (self.open, self.ours) = (Some(asker), self.ours + 1);
        }
        Ok(())
    }

    pub(crate) fn answered(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        answer: Answer,
    ) -> Result<(), PeerError> {
        match (self.open.take(), &mut self.comparison, &mut self.repair) {
            (Some(Asker::Comparison), Some(comparison), _) => comparison.take(tables, env, out, answer),
            (Some(Asker::Repair), _, Some(repair)) => repair.take(tables, env, out, answer),
            _ => Err(PeerError::protocol("an answer came with no question")),
        }
    }

    pub(crate) fn asked(&mut self, number: u64, question: Question) {
        if number == self.theirs {
            (self.theirs, self.unanswered) = (number + 1, Some(question));
        }
    }

    /// The answer to the peer's question, once it can be given.
    pub(crate) fn answer(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        queues: AskingPeer<'_>,
    ) -> Result<Option<Message>, PeerError> {
        let Some(question) = &self.unanswered else { return Ok(None) };
        let answer = answer_when_ready(tables, env, queues, question, ANSWER_BYTES).map_err(PeerError::unreadable)?;
        self.unanswered.take_if(|_| answer.is_some());
        Ok(answer.map(|answer| Message::Answer(encode(&answer))))
    }

    pub(crate) fn end(self, store: &Store, out: &mut Effects, peer: &ServerName) {
        if let Some(mut repair) = self.repair.filter(|repair| !repair.has_ended()) {
            repair.end(store, out, Err(RepairError::NoLink(peer.clone())));
        }
    }
}
