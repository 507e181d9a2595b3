//! Steps 4 and 7 on one connection: applied runs at once, and their notices after the commit.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_queues::{HistoryEntry, Result, Tally};
use tidepost_wire::{
    AppliedRun, Cursor, Frame, Hello, HostWord, Mark, Message, Position, ServerName, StreamName, Timestamp, limits,
};

use super::Lag;
use super::catch_up::{CatchUp, Next};
use super::view::View;
use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Effect, Trouble, ensure};
use crate::protocol::link::{MESSAGE_TARGET, Retry};
use crate::{Event, PeerSettings, Step};

/// Steps taken for one message. A follower's cursor also moves after this many entries that are not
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
    ends_catch_up: bool,
}

pub(crate) struct Feeder {
    connection: ConnectionId,
    follower: ServerName,
    view: View,
    catch_up: Option<CatchUp>,
    /// A run that did not fit the last message.
    spare: Option<Box<HistoryEntry>>,
    /// The commit index has been looked at through `scanned`, and the last cursor sent was at `told`.
    scanned: Position,
    told: Position,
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
            Some(cursor) if view.knows(cx, &cursor)? => Some(cursor.position),
            _ => None,
        };
        let start = known.unwrap_or_default();
        lag.restart(cx, &view, start);
        Ok(Self {
            connection,
            follower: hello.from.clone(),
            view,
            catch_up: known.is_none().then(|| CatchUp::new(cx.store.position())),
            spare: None,
            scanned: start,
            told: start,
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

    /// Step 4: makes the next message, if there is one, and hands it to `send`, which gives the
    /// offset at which it ends.
    pub(crate) fn feed(&mut self, cx: &mut Context, send: impl FnOnce(&mut Context, &Message) -> u64) -> Result<bool> {
        let (mut runs, mut fed, mut steps) = (Vec::new(), Fed::default(), 0);
        let was_catching_up = self.catch_up.is_some();
        while runs.len() < limits::BATCH_RUNS && self.catch_up.is_some() == was_catching_up {
            steps += 1;
            let entry = match self.next(cx)? {
                Next::Run(entry) => entry,
                Next::Again if steps < BUDGET => continue,
                Next::Again => {
                    cx.busy = true;
                    break;
                }
                Next::WaitingForMarks | Next::Done => break,
            };
            if !runs.is_empty() && (fed.tally + entry.run.tally()).bytes > MESSAGE_TARGET {
                self.spare = Some(entry);
                break;
            }
            fed.tally += entry.run.tally();
            fed.time.get_or_insert(entry.run.placement.time);
            fed.words.push(entry.notice);
            runs.push(AppliedRun { run: cx.store.read_run_bytes(&entry.run)?, placement: entry.run.placement });
        }
        match &self.catch_up {
            Some(_) if runs.is_empty() => return Ok(false),
            Some(catch_up) => fed.needs = catch_up.end,
            None => {
                let through = Position(self.scanned.0 - u64::from(self.spare.is_some()));
                if runs.is_empty() && !was_catching_up && through.0 < self.told.0 + BUDGET {
                    return Ok(false);
                }
                (self.told, fed.needs, fed.ends_catch_up) = (through, through, was_catching_up);
                fed.cursor = Some(self.view.cursor_at(cx, through)?);
            }
        }
        fed.end = send(cx, &Message::History(runs));
        if fed.tally.deltas > 0 {
            cx.report(Event::Step(Step::Sent));
        }
        self.fed.push_back(fed);
        Ok(true)
    }

    fn next(&mut self, cx: &Context) -> Result<Next> {
        if let Some(entry) = self.spare.take() {
            return Ok(Next::Run(entry));
        }
        if let Some(catch_up) = &mut self.catch_up {
            let next = catch_up.next(cx, &self.view)?;
            if let Next::Done = next {
                (self.scanned, self.catch_up) = (catch_up.end, None);
            }
            return Ok(next);
        }
        if self.scanned == cx.store.position() || self.view.is_empty() {
            return Ok(Next::Done);
        }
        self.scanned.0 += 1;
        let entry = cx.store.history_at(self.scanned)?;
        Ok(if self.view.shows(cx, &entry) { Next::Run(Box::new(entry)) } else { Next::Again })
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
        let at_head = self.catch_up.is_none() && (self.scanned == cx.store.position() || self.view.is_empty());
        let all_sent = at_head && self.spare.is_none() && self.fed.back().is_none_or(|last| last.end <= sent);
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
            lag.took(fed.tally, self.fed.iter().find_map(|next| next.time));
            match fed.cursor {
                Some(cursor) if fed.ends_catch_up => lag.restart(cx, &self.view, cursor.position),
                Some(cursor) => lag.reached(cx, cursor.position),
                None => {}
            }
        }
        Ok(deltas)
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
