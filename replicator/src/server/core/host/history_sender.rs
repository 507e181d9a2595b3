//! Steps 4 and 7 on one connection: applied runs at once, and their notices after the commit.

use std::time::Duration;

use tidepost_queues::{HistoryEntry, HostTables, Missing, Result, SteadyTime, Store, StoreError, Tally};
use tidepost_wire::{
    AppliedRun, Cursor, Frame, Hash, Hello, Message, Place, Position, ServerName, Start, StreamRef, limits,
};

use super::catch_up::{CatchUp, MarksPage};
use super::lag::Lag;
use super::rotation::Rotation;
use super::view::View;
use crate::api::{Event, PeerSettings, Step};
use crate::server::core::base::{ConnectionId, Effect, Effects, Env, ImmediateFrame, Notices, PeerError, ensure};
use crate::server::core::link::{Retry, SHARE, SendProgress, Sender};

/// Entries scanned for one message. A follower's cursor also moves after this many entries that are not
/// for it, so that reconnecting costs what changed.
const BUDGET: u64 = 1024;

/// A history message that the follower has not committed.
#[derive(Default)]
struct Fed {
    notices: Notices,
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
    fed: SendProgress<Fed>,
    fed_cost: u64,
    /// The messages whose notices have been sent.
    noticed: u64,
    resend: Retry,
    /// Until `Replayed` is sent: the end of the host's FIFO when the connection began.
    replaying: Option<u64>,
}

impl HistorySender {
    pub(crate) fn new(
        tables: &mut HostTables,
        env: &Env,
        connection: ConnectionId,
        hello: &Hello,
        settings: &PeerSettings,
        lag: &mut Lag,
    ) -> Result<Self> {
        let view = View::new(settings.grants.read.clone(), hello.follow.clone());
        // A follower that has just chosen to follow from now must say of which streams it has no copy.
        let needs_marks = lag.is_far_past_its_cursor() || (hello.follows_from_now && lag.from.is_none());
        let known = match hello.cursor {
            Some(cursor) if view.knows(tables, env, &cursor)? && !needs_marks => Some(cursor.reach.position),
            _ => None,
        };
        let start = known.unwrap_or(tables.position());
        lag.restart(tables, env, &view, known.unwrap_or_default(), hello.follows_from_now);
        Ok(Self {
            connection,
            follower: hello.from.clone(),
            view_hash: view.hash(tables),
            view,
            catch_up: known.is_none().then(CatchUp::default),
            rotation: Rotation::after(start),
            in_turn: false,
            told: known,
            first_cursor: start,
            damage: None,
            fed: SendProgress::default(),
            fed_cost: 0,
            noticed: 0,
            resend: Retry::new(settings.link.stall_after, settings.link.retry_max),
            replaying: Some(tables.host_fifo().end),
        })
    }

    pub(crate) fn marks(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        page: MarksPage,
    ) -> Result<(), PeerError> {
        if let Some(catch_up) = &mut self.catch_up {
            for verdict in catch_up.marks(store, env, &self.view, page)? {
                if let ImmediateFrame::Diverged(stream) = &verdict {
                    let detail = format!("its copy of {} is not part of the history here", stream.at(env.name()));
                    out.report(Event::Refused { peer: Some(self.follower.clone()), reason: "diverged", detail });
                }
                out.send(self.connection, verdict);
            }
        }
        Ok(())
    }

    /// Step 4: makes the next message, of about `target` bytes, if there is one. It hands that to
    /// `send`, which gives the offset at which it ends.
    pub(crate) fn send_next(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        lag: &Lag,
        sender: &mut Sender<Option<Tally>>,
    ) -> Result<bool> {
        if self.fed_cost >= SHARE {
            return Ok(false);
        }
        let target = sender.message_target();
        self.look_ahead(tables, env, out, lag)?;
        let (mut runs, mut fed, mut passed) = (Vec::new(), Fed::default(), 0);
        let mut last_missing = None;
        while let Some(position) = self.rotation.next(self.in_turn).filter(|_| runs.len() + passed < limits::BATCH_RUNS)
        {
            match self.offer(tables, position, &mut last_missing) {
                Ok(Offer::Run(entry, _)) if !runs.is_empty() && (fed.tally + entry.run.tally()).bytes > target => break,
                Ok(Offer::Run(entry, start)) => {
                    let run = match tables.read_run_bytes(&entry.run) {
                        Err(error @ StoreError::Damaged(_)) => {
                            self.hold_back(tables, out, position, &error)?;
                            continue;
                        }
                        run => run?,
                    };
                    self.rotation.pass(tables, env, position, Some(entry.run.after.place), self.in_turn)?;
                    (fed.tally, fed.notices.needs) = (fed.tally + entry.run.tally(), fed.notices.needs.max(position));
                    fed.time.get_or_insert(entry.time);
                    fed.notices.proofs.push(entry.notice);
                    runs.push(AppliedRun { run, start, placement: entry.run.placement });
                }
                Ok(Offer::Gone(place)) => {
                    self.rotation.pass(tables, env, position, place, self.in_turn)?;
                    passed += 1;
                }
                Err(error @ StoreError::Damaged(_)) => self.hold_back(tables, out, position, &error)?,
                Err(error) => return Err(error),
            }
        }
        self.in_turn = !self.in_turn && !self.rotation.is_empty();

        let through =
            Some(self.rotation.sent_through()).filter(|at| self.catch_up.is_none() && *at >= self.first_cursor);
        let cursor_is_due = through.is_some_and(|at| self.told.is_none_or(|told| at.0 >= told.0 + BUDGET));
        // The follower's lag has counted what was passed over, and only a cursor takes that off.
        if runs.is_empty() && !cursor_is_due && (passed == 0 || through.is_none()) {
            out.work_again_if(passed > 0);
            return Ok(false);
        }
        if let Some(through) = through {
            (self.told, fed.notices.needs) = (Some(through), fed.notices.needs.max(through));
            fed.notices.cursor = Some(Cursor { view: self.view_hash, reach: tables.reach(through)? });
        }
        let message = Message::History(runs);
        (fed.end, fed.cost) = (sender.push(env.elapsed(), out, &message, None), message.cost());
        self.fed_cost += fed.cost;
        if fed.tally.deltas > 0 {
            out.report(Event::Step(Step::Sent));
        }
        self.fed.push(1, fed);
        Ok(true)
    }

    /// `last` is what the stream of the last run offered lacks. The runs of one message are mostly of one stream.
    fn offer(&self, store: &Store, position: Position, last: &mut Option<(StreamRef, Missing)>) -> Result<Offer> {
        let entry = match store.history_if_kept(position) {
            Err(StoreError::Damaged(_)) if self.is_given_up(store, position)? => None,
            entry => entry?,
        };
        let Some(entry) = entry else { return Ok(Offer::Gone(None)) };
        let run = &entry.run;
        let (_, missing) = match last {
            Some(last) if last.0 == run.stream => last,
            _ => last.insert((run.stream.clone(), store.missing(&run.stream)?)),
        };
        let start = if missing.hides(run) {
            return Ok(Offer::Gone(Some(run.after.place)));
        } else if self.rotation.is_joining(&run.stream.name) {
            let life = run.life_before(&store.stream_state(&run.stream)?);
            Some(Start { life, floor: run.after.place.version, is_chosen: true })
        } else {
            store.start_of(missing, run)?
        };
        Ok(Offer::Run(entry.into(), start))
    }

    fn is_given_up(&self, store: &Store, position: Position) -> Result<bool> {
        store.summary_at(position)?.map_or(Ok(true), |run| store.is_given_up(&run.stream, position))
    }

    fn hold_back(&mut self, store: &Store, out: &mut Effects, position: Position, error: &StoreError) -> Result<()> {
        let stream = store.summary_at(position)?.map_or("a stream".into(), |run| run.stream.to_string());
        let version =
            store.history_if_kept(position).ok().flatten().map(|entry| entry.run.placement.before.place.version);
        let beyond = version.map_or("in full".into(), |version| format!("beyond version {version}"));
        let detail = format!("{stream} cannot be sent {beyond}: {error}");
        out.report(Event::Unsendable { peer: self.follower.clone(), detail: detail.clone() });
        self.damage.get_or_insert(detail);
        self.rotation.hold_back(position);
        Ok(())
    }

    /// Finds more runs for the follower: by its marks first, and then in the commit index. It stays
    /// within what `lag` has counted, so that nothing is taken off that before it was put on.
    fn look_ahead(&mut self, tables: &mut HostTables, env: &Env, out: &mut Effects, lag: &Lag) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            if !catch_up.list(tables, env, out, (&self.follower, &self.view, lag.from), &mut self.rotation)? {
                return Ok(());
            }
            self.catch_up = None;
        }
        let (end, rotation) = (lag.counted().0.min(self.rotation.scanned.0 + BUDGET), &mut self.rotation);
        while rotation.scanned.0 < end && rotation.has_room() && !self.view.is_empty() {
            rotation.scanned.0 += 1;
            if let Some(run) = self.view.run_at(tables, env, rotation.scanned)? {
                rotation.add_run(&run.stream.name);
            }
        }
        out.work_again_if(rotation.scanned < lag.counted() && rotation.has_room() && !self.view.is_empty());
        Ok(())
    }

    /// Sends the control frames that are due. Data has left through offset `sent`.
    pub(crate) fn send_control_frames(&mut self, store: &Store, env: &Env, out: &mut Effects, sent: u64) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.ask(out, self.connection);
        }
        while let Some(fed) = self.fed.item_after(self.noticed)
            && fed.notices.needs <= env.committed()
            && fed.end <= sent
        {
            fed.notices.reach = store.reach(env.committed())?;
            out.send_notices(self.connection, self.noticed, &fed.notices, env.committed);
            self.noticed += 1;
        }
        if let Some(oldest) = self.fed.items().next().filter(|_| self.resend.is_due(env.elapsed())) {
            out.send_notices(self.connection, self.fed.acked(), &oldest.notices, env.committed);
            out.report(Event::Retransmitted { peer: self.follower.clone() });
            self.resend.clear();
        }
        if self.noticed > self.fed.acked() && self.resend.due().is_none() {
            self.resend.wait(env.elapsed(), &env.random);
        }
        let at_head = self.catch_up.is_none() && (self.rotation.scanned == store.position() || self.view.is_empty());
        // A run that is held back is not disowned, and the follower's may be its only sound copy.
        let all_sent = at_head
            && self.rotation.is_empty()
            && self.damage.is_none()
            && self.fed.items().next_back().is_none_or(|last| last.end <= sent);
        if self.replaying.take_if(|end| all_sent && *end <= store.host_fifo().start && store.staged() == 0).is_some() {
            out.after_sync(store, Effect::Send(self.connection, Frame::Replayed));
        }
        Ok(())
    }

    /// The follower has committed this many messages. Gives the deltas that are new among them.
    pub(crate) fn acked(&mut self, tables: &mut HostTables, lag: &mut Lag, messages: u64) -> Result<u64, PeerError> {
        ensure(
            messages <= self.noticed && self.fed.ack(messages).is_ok(),
            "an ack covers notices that were never sent",
        )?;
        let mut deltas = 0;
        while let Some(fed) = self.fed.pop_acked() {
            self.fed_cost -= fed.cost;
            self.resend.reset();
            deltas += fed.tally.deltas;
            lag.took(fed.tally, fed.notices.needs, self.fed.items().find_map(|next| next.time));
            if let Some(cursor) = fed.notices.cursor {
                lag.reached(tables, cursor.reach.position, self.first_cursor);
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
