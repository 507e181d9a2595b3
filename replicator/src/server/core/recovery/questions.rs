//! The requests for lost or damaged data (*questions*), and their answers, on one connection to a
//! peer.
//!
//! A server asks questions for a [`Comparison`], which looks for everything that the peer has and
//! this server has lost, or for a [`Repair`] of one stream. [`Questions`] owns both for its
//! connection, sends their questions, and hands each answer to the one that asked. It also keeps
//! the peer's question until that can be answered.
//!
//! At most one question is open in each direction. Questions are numbered, so a repeated frame
//! changes nothing, and an answer that nobody asked for ends the connection.

use std::time::Duration;

use tidepost_queues::{FollowerTables, PendingPeer, RecoveryTables, Result, Store};
use tidepost_wire::{
    Ages, Answer, BranchPosition, Hello, Message, Question, ServerName, decode, encode,
};

use super::answer::{Answering, AskingPeer, answer_when_ready};
use super::compare::Comparison;
use super::progress::is_due_to_compare;
use super::repair::Repair;
use crate::api::RepairError;
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, PeerError};
use crate::server::core::host::lane_mark;

/// A peer is deferred if its history begins beyond a gap that another peer may fill. One that two
/// comparisons in a row have deferred is asked again after this long.
const PAUSE: Duration = Duration::from_secs(1);

/// An answer grows beyond this length only if its first item alone is longer.
const ANSWER_BYTES: u64 = 1 << 20;

/// The part of this server that has asked a question.
#[derive(Clone, Copy)]
enum Asker {
    Comparison,
    Repair,
}

/// The state of the questions on one connection, in both directions.
pub(crate) struct Questions {
    connection: ConnectionId,
    /// The comparison that is under way. Its questions go before a repair's.
    comparison: Option<Comparison>,
    /// How far the peer has had commit notices from this server, if those are not on record here
    /// and no recovery has accounted for them.
    lost_reach: Option<BranchPosition>,
    /// Whether the peer has been told on this connection that one of its copies has diverged.
    has_diverged: bool,
    /// Whether the link has the capability `ages`, so that each answer ends with its ages.
    has_ages: bool,
    /// Until this time, on the monotonic clock, a deferred peer is not asked again.
    paused_until: Option<Duration>,
    /// The repair that is under way. A connection serves one at a time.
    pub(crate) repair: Option<Repair>,
    /// Who has asked the question that waits for the peer's answer, if one waits.
    open: Option<Asker>,
    /// The number of questions that this server has sent, which is also the next one's number.
    sent: u64,
    /// The number of questions that the peer has asked.
    received: u64,
    /// The peer's last question, until it has been answered.
    unanswered: Option<Question>,
}

impl Questions {
    /// Starts with a comparison if a recovery awaits the peer, or if the peer's `hello` reports a
    /// commit notice or an ack that is not on record here. Such a report is unproven, so it only
    /// delays this link. Nothing stored changes until the peer has shown this server's signature.
    pub(crate) fn new(
        store: &Store,
        env: &Env,
        connection: ConnectionId,
        hello: &Hello,
    ) -> Result<Self, PeerError> {
        let peer_is_ahead = !env.has_reached(store, hello.host_committed)?;
        let mut may_have_lost_data = peer_is_ahead
            || store.pending_peers().contains_key(&hello.from)
            // History that came through relays has no cursor by which to check it.
            || (hello.has_carried_history && hello.cursor.is_none());
        for offer in &hello.lanes {
            may_have_lost_data |= lane_mark(store, env, &hello.from, offer.lane)? < offer.acked;
        }
        // A peer that is sent no new history goes on reporting what a recovery has dealt with.
        let is_news = peer_is_ahead
            && (store.pending_peers().contains_key(&hello.from)
                || store.compared_reach(&hello.from)? != Some(hello.host_committed));
        Ok(Self {
            connection,
            comparison: may_have_lost_data.then(|| Comparison::new(store, &hello.from, is_news)),
            lost_reach: is_news.then_some(hello.host_committed),
            has_diverged: false,
            has_ages: false,
            paused_until: None,
            repair: None,
            open: None,
            sent: 0,
            received: 0,
            unanswered: None,
        })
    }

    /// Makes the answers in both directions end with their ages.
    pub(crate) fn exchange_ages(&mut self) {
        self.has_ages = true;
    }

    /// The deltas that the comparison knows of and has yet to get back.
    pub(crate) fn deltas_left(&self, store: &Store, env: &Env) -> Result<u64> {
        self.comparison.as_ref().map_or(Ok(0), |comparison| comparison.deltas_left(store, env))
    }

    pub(crate) fn is_comparing(&self) -> bool {
        self.comparison.is_some()
    }

    /// When [`Self::work`] next has something to do, on the monotonic clock.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.paused_until
    }

    /// Sends the next question, if none is open. No comparison begins while this server
    /// `is_hosting`, which means that it takes the peer's writes on this connection.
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
        let is_paused = self.paused_until.is_some() && is_deferred(tables, peer);
        if is_due_to_compare(tables, env, peer)
            && !is_paused
            && !is_hosting
            && self.comparison.is_none()
        {
            self.comparison = Some(Comparison::new(tables, peer, self.lost_reach.is_some()));
        }
        if let Some(question) = self.advance_comparison(tables, env, out, peer)? {
            self.send(out, Asker::Comparison, question);
        } else if let Some(question) = self.advance_repair(tables, env, out)? {
            self.send(out, Asker::Repair, question);
        }
        Ok(())
    }

    /// Gives the comparison's next question, or ends the comparison if it has none.
    fn advance_comparison(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        peer: &ServerName,
    ) -> Result<Option<Question>> {
        let Some(comparison) = &mut self.comparison else { return Ok(None) };
        if comparison.waits_for_room(tables, env) {
            return Ok(None);
        }
        let question = comparison.question(tables, env)?;
        for stream in comparison.take_diverged() {
            out.send(self.connection, ImmediateFrame::Diverged(stream));
            self.has_diverged = true;
        }
        if question.is_none() {
            let was_deferred = is_deferred(tables, peer);
            let was_pending = tables.pending_peers().contains_key(peer);
            let is_complete = comparison.end(tables, out);
            if let Some(reach) = self.lost_reach
                && was_pending
                && is_complete
                && !self.has_diverged
            {
                tables.set_compared_reach(peer, reach);
            }
            self.paused_until = (was_deferred && !is_complete).then(|| env.elapsed() + PAUSE);
            self.comparison = None;
        }
        Ok(question)
    }

    /// Gives the repair's next question, if it has one now, and drops the repair once it has ended.
    fn advance_repair(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
    ) -> Result<Option<Question>> {
        let Some(repair) = &mut self.repair else { return Ok(None) };
        let question = repair.work(tables, env, out)?;
        if repair.has_ended() {
            self.repair = None;
        }
        Ok(question)
    }

    fn send(&mut self, out: &mut Effects, asker: Asker, question: Question) {
        assert!(self.open.is_none(), "one question is open at a time");
        out.send(self.connection, ImmediateFrame::Question(self.sent, question));
        self.open = Some(asker);
        self.sent += 1;
    }

    /// Hands the peer's encoded answer to the part that asked the open question.
    pub(crate) fn answered(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        encoded: &[u8],
    ) -> Result<(), PeerError> {
        let (answer, ages): (Answer, Ages) =
            if self.has_ages { decode(encoded)? } else { (decode(encoded)?, Ages::default()) };
        match (self.open.take(), &mut self.comparison, &mut self.repair) {
            (Some(Asker::Comparison), Some(comparison), _) => {
                comparison.take(tables, env, out, answer, ages)
            }
            (Some(Asker::Repair), _, Some(repair)) => repair.take(tables, env, out, answer),
            _ => Err(PeerError::protocol("an answer came with no question")),
        }
    }

    /// Keeps the peer's question, unless its number shows that it is not the next one.
    pub(crate) fn asked(&mut self, number: u64, question: Question) {
        if number == self.received {
            self.received += 1;
            self.unanswered = Some(question);
        }
    }

    /// The answer to the peer's question, once it can be given. Each answer is given once.
    pub(crate) fn answer(
        &mut self,
        tables: &mut FollowerTables,
        env: &Env,
        asker: AskingPeer<'_>,
    ) -> Result<Option<Message>, PeerError> {
        let Some(question) = &self.unanswered else { return Ok(None) };
        let answer = answer_when_ready(tables, env, asker, question, ANSWER_BYTES)
            .map_err(PeerError::unreadable)?;
        let encoded = match answer {
            Answering::Ready(answer, ages) if self.has_ages => encode(&(answer, ages)),
            Answering::Ready(answer, _) => encode(&answer),
            Answering::NotYet => return Ok(None),
            Answering::NeedsUpgrade(detail) => {
                return Err(PeerError::Link { reason: "needs_upgrade", detail });
            }
        };
        self.unanswered = None;
        Ok(Some(Message::Answer(encoded)))
    }

    /// Tells the operator that an unfinished repair has failed, because the connection has ended.
    pub(crate) fn end(self, store: &Store, out: &mut Effects, peer: &ServerName) {
        if let Some(mut repair) = self.repair.filter(|repair| !repair.has_ended()) {
            repair.end(store, out, Err(RepairError::NoLink(peer.clone())));
        }
    }
}

/// Whether some of the peer's history has to wait until the other peers have been asked.
fn is_deferred(store: &Store, peer: &ServerName) -> bool {
    store.pending_peers().get(peer) == Some(&PendingPeer::Deferred)
}
