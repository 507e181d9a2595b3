//! Steps 4 and 7 on one connection: applied runs at once, and their notices after the commit.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_queues::{Result, StoreError, Tally};
use tidepost_wire::{
    AppliedRun, Cursor, Frame, Hello, HostWord, Mark, Message, Position, ServerName, StreamName, Timestamp, limits,
};

use super::Lag;
use super::catch_up::CatchUp;
use super::rotation::Rotation;
use super::view::View;
use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Effect, Trouble, ensure};
use crate::protocol::link::Retry;
use crate::{Event, PeerSettings, Step};

/// Entries scanned for one message. A follower's cursor also moves after this many entries that are not
/// for it, so that reconnecting costs what changed.
const BUDGET: u64 = 1024;

/// A history message that the follower has not committed.
#[derive(Default)]
struct Fed {
    words: Vec<HostWord>,
    cursor: Option<Cursor>,
    /// Its notices may leave once the commit index is on disk through here.
    needs: Position,
    /// The data offset at which it ends.
    end: u64,
    tally: Tally,
    time: Option<Timestamp>,
}

pub(crate) struct Feeder {
    connection: ConnectionId,
    follower: ServerName,
    view: View,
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
    fed: VecDeque<Fed>,
    /// The messages that have been committed, and those whose notices have been sent.
    committed: u64,
    noticed: u64,
    resend: Retry,
    /// Until `Replayed` is sent: the end of the host's FIFO when the connection began.
    replaying: Option<u64>,
}

impl Feeder {
    pub(crate) fn new(
        cx: &mut Context,
        connection: ConnectionId,
        hello: &Hello,
        settings: &PeerSettings,
        lag: &mut Lag,
    ) -> Result<Self> {
        let view = View::new(settings.grants.read.clone(), hello.follow.clone());
        let known = match hello.cursor {
            Some(cursor) if view.knows(cx, &cursor)? && !lag.is_far_past_its_cursor() => Some(cursor.position),
            _ => None,
        };
        let start = known.unwrap_or(cx.store.position());
        lag.restart(cx, &view, known.unwrap_or_default());
        Ok(Self {
            connection,
            follower: hello.from.clone(),
            view,
            catch_up: known.is_none().then(CatchUp::default),
            rotation: Rotation::after(start),
            in_turn: false,
            told: known,
            first_cursor: start,
            damage: None,
            fed: VecDeque::new(),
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
        marks: Vec<(StreamName, Mark)>,
    ) -> Result<(), Trouble> {
        if let Some(catch_up) = &mut self.catch_up {
            for stream in catch_up.marks(cx, &self.view, page, marks)? {
                let detail = format!("its copy of {} is not part of the history here", stream.at(cx.name()));
                cx.report(Event::Refused { peer: Some(self.follower.clone()), reason: "diverged", detail });
                cx.send(self.connection, Frame::Diverged(stream));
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
        self.look_ahead(cx, lag)?;
        let (mut runs, mut fed) = (Vec::new(), Fed::default());
        while let Some(position) = self.rotation.next(self.in_turn).filter(|_| runs.len() < limits::BATCH_RUNS) {
            let entry = cx.store.history_at(position)?;
            if !runs.is_empty() && (fed.tally + entry.run.tally()).bytes > target {
                break;
            }
            match cx.store.read_run_bytes(&entry.run) {
                Ok(run) => runs.push(AppliedRun { run, placement: entry.run.placement.clone() }),
                Err(error @ StoreError::Damaged(_)) => {
                    let (stream, version) = (&entry.run.stream, entry.run.placement.before.place.version);
                    let detail = format!("{stream} cannot be sent beyond version {version}: {error}");
                    cx.report(Event::Unsendable { peer: self.follower.clone(), detail: detail.clone() });
                    self.damage.get_or_insert(detail);
                    self.rotation.hold_back(position);
                    continue;
                }
                Err(error) => return Err(error),
            }
            self.rotation.sent(cx, position, &entry, self.in_turn)?;
            (fed.tally, fed.needs) = (fed.tally + entry.run.tally(), fed.needs.max(position));
            fed.time.get_or_insert(entry.run.placement.time);
            fed.words.push(entry.notice);
        }
        self.in_turn = !self.in_turn && !self.rotation.is_empty();

        let through =
            Some(self.rotation.sent_through()).filter(|at| self.catch_up.is_none() && *at >= self.first_cursor);
        let cursor_is_due = through.is_some_and(|at| self.told.is_none_or(|told| at.0 >= told.0 + BUDGET));
        if runs.is_empty() && !cursor_is_due {
            return Ok(false);
        }
        if let Some(through) = through {
            (self.told, fed.needs) = (Some(through), fed.needs.max(through));
            fed.cursor = Some(self.view.cursor_at(cx, through)?);
        }
        fed.end = send(cx, &Message::History(runs));
        if fed.tally.deltas > 0 {
            cx.report(Event::Step(Step::Sent));
        }
        self.fed.push_back(fed);
        Ok(true)
    }

    /// Finds more runs for the follower: by its marks first, and then in the commit index. It stays
    /// within what `lag` has counted, so that nothing is taken off that before it was put on.
    fn look_ahead(&mut self, cx: &mut Context, lag: &Lag) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            if !catch_up.list(cx, &self.view, &mut self.rotation)? {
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
    pub(crate) fn notify(&mut self, cx: &mut Context, sent: u64) {
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.ask(cx, self.connection);
        }
        while let Some(fed) = self.fed.get((self.noticed - self.committed) as usize)
            && fed.needs <= cx.committed
            && fed.end <= sent
        {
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
        if self.replaying.take_if(|end| all_sent && *end <= cx.store.host_fifo().start).is_some() {
            cx.after_sync(Effect::Say(self.connection, Frame::Replayed));
        }
    }

    /// The follower has committed this many messages. Gives the deltas that are new among them.
    pub(crate) fn acked(&mut self, cx: &mut Context, lag: &mut Lag, messages: u64) -> Result<u64, Trouble> {
        ensure(messages <= self.noticed, "an ack covers notices that were never sent")?;
        let mut deltas = 0;
        while self.committed < messages
            && let Some(fed) = self.fed.pop_front()
        {
            self.committed += 1;
            self.resend.reset();
            deltas += fed.tally.deltas;
            lag.took(fed.tally, fed.needs, self.fed.iter().find_map(|next| next.time));
            if let Some(cursor) = fed.cursor {
                lag.reached(cx, cursor.position, self.first_cursor);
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
        Frame::Notices { message, words: self.words.clone(), cursor: self.cursor }
    }
}
