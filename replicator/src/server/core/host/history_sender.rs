//! Steps 4 and 7 on one connection: applied runs at once, and their notices after the commit.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_queues::{HistoryEntry, Missing, Result, SteadyTime, StoreError, Tally};
use tidepost_wire::{
    AppliedRun, BranchPosition, CommitProof, Cursor, Frame, Hash, Hello, Mark, Message, Place, Position, ServerName,
    Start, StreamName, StreamRef, limits,
};

use super::catch_up::CatchUp;
use super::lag::Lag;
use super::rotation::Rotation;
use super::view::View;
use crate::api::{Event, PeerSettings, Step};
use crate::server::core::base::{ConnectionId, Context, Effect, PeerError, ensure};
use crate::server::core::link::{Retry, SHARE};

/// Entries scanned for one message. A follower's cursor also moves after this many entries that are not
/// for it, so that reconnecting costs what changed.
const BUDGET: u64 = 1024;

/// A history message that the follower has not committed.
#[derive(Default)]
struct Fed {
    words: Vec<CommitProof>,
    cursor: Option<Cursor>,
    /// The host's commit index when the notices first left.
    reach: BranchPosition,
    /// Its notices may leave once the commit index is on disk through here.
    needs: Position,
    /// The data offset at which it ends.
    end: u64,
    /// What it takes of the follower's share.
    cost: u64,
    tally: Tally,
    time: Option<SteadyTime>,
}

/// What there is to send of one position.
enum Offer {
    Run(Box<HistoryEntry>, Option<Start>),
    /// It has been trimmed or deleted. It ended here, if that is still known.
    Gone(Option<Place>),
}

pub(crate) struct HistorySender {
    connection: ConnectionId,
    follower: ServerName,
    view: View,
    view_hash: Hash,
    catch_up: Option<CatchUp>,
    rotation: Rotation,
    /// Whether the next message takes the streams in rotation.
    in_turn: bool,
    /// The last cursor sent. A follower that is filled from its marks gets none before `first_cursor`,
    /// since it would then be sent again what its marks showed it to have.
    told: Option<Position>,
    first_cursor: Position,
    /// Why a stream is held back.
    damage: Option<String>,
    /// The follower's share bounds these, whatever credit it gives.
    fed: VecDeque<Fed>,
    fed_cost: u64,
    /// The messages that have been committed, and those whose notices have been sent.
    committed: u64,
    noticed: u64,
    resend: Retry,
    /// Until `Replayed` is sent: the end of the host's FIFO when the connection began.
    replaying: Option<u64>,
}

impl HistorySender {
    pub(crate) fn new(
        cx: &mut Context,
        connection: ConnectionId,
        hello: &Hello,
        settings: &PeerSettings,
        lag: &mut Lag,
    ) -> Result<Self> {
        let view = View::new(settings.grants.read.clone(), hello.follow.clone());
        // A follower that has just chosen to follow from now must say of which streams it has no copy.
        let needs_marks = lag.is_far_past_its_cursor() || (hello.follows_from_now && lag.from.is_none());
        let known = match hello.cursor {
            Some(cursor) if view.knows(cx, &cursor)? && !needs_marks => Some(cursor.reach.position),
            _ => None,
        };
        let start = known.unwrap_or(cx.store.position());
        lag.restart(cx, &view, known.unwrap_or_default(), hello.follows_from_now);
        Ok(Self {
            connection,
            follower: hello.from.clone(),
            view_hash: view.hash(cx),
            view,
            catch_up: known.is_none().then(CatchUp::default),
            rotation: Rotation::after(start),
            in_turn: false,
            told: known,
            first_cursor: start,
            damage: None,
            fed: VecDeque::new(),
            fed_cost: 0,
            committed: 0,
            noticed: 0,
            resend: Retry::new(settings.link.stall_after, settings.link.retry_max),
            replaying: Some(cx.store.host_fifo().end),
        })
    }

    pub(crate) fn marks(
        &mut self,
        cx: &mut Context,
        page: (u64, bool),
        marks: Vec<(StreamName, Mark, bool)>,
    ) -> Result<(), PeerError> {
        if let Some(catch_up) = &mut self.catch_up {
            for verdict in catch_up.marks(cx, &self.view, page, marks)? {
                if let Frame::Diverged(stream) = &verdict {
                    let detail = format!("its copy of {} is not part of the history here", stream.at(cx.name()));
                    cx.report(Event::Refused { peer: Some(self.follower.clone()), reason: "diverged", detail });
                }
                cx.send(self.connection, verdict);
            }
        }
        Ok(())
    }

    /// Step 4: makes the next message, of about `target` bytes, if there is one. It hands that to
    /// `send`, which gives the offset at which it ends.
    pub(crate) fn feed(
        &mut self,
        cx: &mut Context,
        (lag, target): (&Lag, u64),
        send: impl FnOnce(&mut Context, &Message) -> u64,
    ) -> Result<bool> {
        if self.fed_cost >= SHARE {
            return Ok(false);
        }
        self.look_ahead(cx, lag)?;
        let (mut runs, mut fed, mut passed) = (Vec::new(), Fed::default(), 0);
        let mut last_missing = None;
        while let Some(position) = self.rotation.next(self.in_turn).filter(|_| runs.len() + passed < limits::BATCH_RUNS)
        {
            match self.offer(cx, position, &mut last_missing) {
                Ok(Offer::Run(entry, _)) if !runs.is_empty() && (fed.tally + entry.run.tally()).bytes > target => break,
                Ok(Offer::Run(entry, start)) => {
                    let run = match cx.store.read_run_bytes(&entry.run) {
                        Err(error @ StoreError::Damaged(_)) => {
                            self.hold_back(cx, position, &error)?;
                            continue;
                        }
                        run => run?,
                    };
                    self.rotation.pass(cx, position, Some(entry.run.after.place), self.in_turn)?;
                    (fed.tally, fed.needs) = (fed.tally + entry.run.tally(), fed.needs.max(position));
                    fed.time.get_or_insert(entry.time);
                    fed.words.push(entry.notice);
                    runs.push(AppliedRun { run, start, placement: entry.run.placement });
                }
                Ok(Offer::Gone(place)) => {
                    self.rotation.pass(cx, position, place, self.in_turn)?;
                    passed += 1;
                }
                Err(error @ StoreError::Damaged(_)) => self.hold_back(cx, position, &error)?,
                Err(error) => return Err(error),
            }
        }
        self.in_turn = !self.in_turn && !self.rotation.is_empty();

        let through =
            Some(self.rotation.sent_through()).filter(|at| self.catch_up.is_none() && *at >= self.first_cursor);
        let cursor_is_due = through.is_some_and(|at| self.told.is_none_or(|told| at.0 >= told.0 + BUDGET));
        // The follower's lag has counted what was passed over, and only a cursor takes that off.
        if runs.is_empty() && !cursor_is_due && (passed == 0 || through.is_none()) {
            cx.busy |= passed > 0;
            return Ok(false);
        }
        if let Some(through) = through {
            (self.told, fed.needs) = (Some(through), fed.needs.max(through));
            fed.cursor = Some(Cursor { view: self.view_hash, reach: cx.store.reach(through)? });
        }
        let message = Message::History(runs);
        (fed.end, fed.cost) = (send(cx, &message), message.cost());
        self.fed_cost += fed.cost;
        if fed.tally.deltas > 0 {
            cx.report(Event::Step(Step::Sent));
        }
        self.fed.push_back(fed);
        Ok(true)
    }

    /// `last` is what the stream of the last run offered lacks. The runs of one message are mostly of one stream.
    fn offer(&self, cx: &Context, position: Position, last: &mut Option<(StreamRef, Missing)>) -> Result<Offer> {
        let entry = match cx.store.history_if_kept(position) {
            Err(StoreError::Damaged(_)) if self.is_given_up(cx, position)? => None,
            entry => entry?,
        };
        let Some(entry) = entry else { return Ok(Offer::Gone(None)) };
        let run = &entry.run;
        let (_, missing) = match last {
            Some(last) if last.0 == run.stream => last,
            _ => last.insert((run.stream.clone(), cx.store.missing(&run.stream)?)),
        };
        let start = if missing.hides(run) {
            return Ok(Offer::Gone(Some(run.after.place)));
        } else if self.rotation.is_joining(&run.stream.name) {
            let life = run.life_before(&cx.store.stream_state(&run.stream)?);
            Some(Start { life, floor: run.after.place.version, is_chosen: true })
        } else {
            cx.store.start_of(missing, run)?
        };
        Ok(Offer::Run(entry.into(), start))
    }

    fn is_given_up(&self, cx: &Context, position: Position) -> Result<bool> {
        cx.store.summary_at(position)?.map_or(Ok(true), |run| cx.store.is_given_up(&run.stream, position))
    }

    fn hold_back(&mut self, cx: &mut Context, position: Position, error: &StoreError) -> Result<()> {
        let stream = cx.store.summary_at(position)?.map_or("a stream".into(), |run| run.stream.to_string());
        let version =
            cx.store.history_if_kept(position).ok().flatten().map(|entry| entry.run.placement.before.place.version);
        let beyond = version.map_or("in full".into(), |version| format!("beyond version {version}"));
        let detail = format!("{stream} cannot be sent {beyond}: {error}");
        cx.report(Event::Unsendable { peer: self.follower.clone(), detail: detail.clone() });
        self.damage.get_or_insert(detail);
        self.rotation.hold_back(position);
        Ok(())
    }

    /// Finds more runs for the follower: by its marks first, and then in the commit index. It stays
    /// within what `lag` has counted, so that nothing is taken off that before it was put on.
    fn look_ahead(&mut self, cx: &mut Context, lag: &Lag) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            if !catch_up.list(cx, (&self.follower, &self.view, lag.from), &mut self.rotation)? {
                return Ok(());
            }
            self.catch_up = None;
        }
        let (end, rotation) = (lag.counted().0.min(self.rotation.scanned.0 + BUDGET), &mut self.rotation);
        while rotation.scanned.0 < end && rotation.has_room() && !self.view.is_empty() {
            rotation.scanned.0 += 1;
            if let Some(run) = self.view.run_at(cx, rotation.scanned)? {
                rotation.add_run(&run.stream.name);
            }
        }
        cx.busy |= rotation.scanned < lag.counted() && rotation.has_room() && !self.view.is_empty();
        Ok(())
    }

    /// Sends the control frames that are due. Data has left through offset `sent`.
    pub(crate) fn notify(&mut self, cx: &mut Context, sent: u64) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.ask(cx, self.connection);
        }
        while let Some(fed) = self.fed.get_mut((self.noticed - self.committed) as usize)
            && fed.needs <= cx.committed
            && fed.end <= sent
        {
            fed.reach = cx.store.reach(cx.committed)?;
            cx.send(self.connection, fed.notices(self.noticed));
            self.noticed += 1;
        }
        if let Some(oldest) = self.fed.front().filter(|_| self.resend.is_due(cx.elapsed())) {
            cx.send(self.connection, oldest.notices(self.committed));
            cx.report(Event::Retransmitted { peer: self.follower.clone() });
            self.resend.clear();
        }
        if self.noticed > self.committed && self.resend.due().is_none() {
            self.resend.wait(cx.now.elapsed, &mut cx.rng);
        }
        let at_head = self.catch_up.is_none() && (self.rotation.scanned == cx.store.position() || self.view.is_empty());
        // A run that is held back is not disowned, and the follower's may be its only sound copy.
        let all_sent = at_head
            && self.rotation.is_empty()
            && self.damage.is_none()
            && self.fed.back().is_none_or(|last| last.end <= sent);
        if self
            .replaying
            .take_if(|end| all_sent && *end <= cx.store.host_fifo().start && cx.store.staged() == 0)
            .is_some()
        {
            cx.after_sync(Effect::Say(self.connection, Frame::Replayed));
        }
        Ok(())
    }

    /// The follower has committed this many messages. Gives the deltas that are new among them.
    pub(crate) fn acked(&mut self, cx: &mut Context, lag: &mut Lag, messages: u64) -> Result<u64, PeerError> {
        ensure(messages <= self.noticed, "an ack covers notices that were never sent")?;
        let mut deltas = 0;
        while self.committed < messages
            && let Some(fed) = self.fed.pop_front()
        {
            self.committed += 1;
            self.fed_cost -= fed.cost;
            self.resend.reset();
            deltas += fed.tally.deltas;
            lag.took(fed.tally, fed.needs, self.fed.iter().find_map(|next| next.time));
            if let Some(cursor) = fed.cursor {
                lag.reached(cx, cursor.reach.position, self.first_cursor);
            }
        }
        Ok(deltas)
    }

    /// Ends the wait for the next resend of notices.
    pub(crate) fn hurry(&mut self, now: Duration) {
        if self.resend.due().is_some() {
            self.resend.hurry(now);
        }
    }

    pub(crate) fn damage(&self) -> Option<&String> {
        self.damage.as_ref()
    }

    /// When the oldest notices are next resent.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.resend.due()
    }
}

impl Fed {
    fn notices(&self, message: u64) -> Frame {
        Frame::Notices { message, words: self.words.clone(), cursor: self.cursor, reach: self.reach }
    }
}
