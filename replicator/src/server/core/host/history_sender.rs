//! Sends the history of the streams that this server hosts to one follower over one connection:
//! steps 4 and 7 of `docs/protocol.md`.
//!
//! A *run* (consecutive writes to one stream) leaves as soon as no crash here could change it. If
//! its writes waited in the inbound queue, that is before the run is on disk, so the follower's
//! fsync overlaps the host's. Its *commit notice*, the host's signed promise, leaves only once the
//! run is on disk, and the follower commits nothing without it.
//!
//! The *commit index* is not a number, as in Raft, but the host's list of all committed runs, and a
//! follower's *cursor* is a position in it. The sender resumes from that cursor. If there is no
//! valid one, [`CatchUp`] compares the follower's *marks*, the end and hash of each copy. Each
//! stream's runs leave in order, and a cursor is given only when every run before it has been sent.
//! The follower's acks move its [`Lag`], which stores the cursor.
//!
//! A follower whose disk is full is sent only the runs that delete a stream or make it anew. All
//! earlier history of such a stream is gone here, so its run overtakes nothing of its own.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_queues::{
    HistoryEntry, HostTables, Missing, Result, SteadyTime, Store, StoreError, StoredRun, Tally,
};
use tidepost_wire::{
    AppliedRun, CommitProof, Cursor, Frame, Hash, Hello, Message, Place, Position, ResumePoint,
    Run, ServerName, Statement, StreamRef, StreamState, limits,
};

use super::catch_up::{CatchUp, CatchUpTarget, MarksPage};
use super::lag::Lag;
use super::rotation::{Rotation, SendOrder};
use super::view::View;
use crate::api::{Event, PeerSettings, Step};
use crate::server::core::base::{
    ConnectionId, DeferredTask, Effect, Effects, Env, ImmediateFrame, Notices, PeerError, ensure,
};
use crate::server::core::link::{RetryTimer, SHARE, SendProgress, Sender};

/// The most entries of the commit index that are scanned for one message.
const SCAN_ENTRIES: u64 = 1024;
/// A follower gets a new cursor after this many entries even if none was for it, so that a new
/// connection does not scan them again.
const CURSOR_INTERVAL: u64 = 1024;
/// With many peers the interval is this for each, or cursors would outnumber the writes.
const CURSOR_INTERVAL_PER_PEER: u64 = 8;

/// The hash of no view. A cursor that carries it is never valid.
fn void_view() -> Hash {
    Hash::of(&[])
}

/// A history message that has been sent, and that the follower has not committed.
struct UncommittedMessage {
    notices: Notices,
    /// The offset in the connection's data at which the message ends.
    end: u64,
    /// What the message takes of [`SHARE`], the limit on what the follower holds uncommitted.
    cost: u64,
    /// The deltas and bytes of its runs.
    tally: Tally,
    /// When its first run was committed here, or `None` if it only carries a cursor.
    time: Option<SteadyTime>,
}

/// The runs that have been taken from the rotation for one message.
#[derive(Default)]
struct Draft {
    runs: Vec<AppliedRun>,
    /// The proofs for `runs`, and the highest of their positions.
    notices: Notices,
    /// The deltas and bytes of `runs`.
    tally: Tally,
    /// When the first of `runs` was committed here.
    time: Option<SteadyTime>,
    /// The number of runs that were passed over because they are gone, or were looked at and left
    /// in a search for deletes.
    skipped: usize,
}

/// What the store has at one position of the commit index.
enum RunLookup {
    /// `start` is set if the follower will not get the history just before the run.
    Found { entry: Box<HistoryEntry>, start: Option<ResumePoint> },
    /// The run has been trimmed or deleted. It ended at `end`, if that is still known.
    Gone { end: Option<Place> },
}

/// The holes in the history of the stream that was last looked up. One message's runs are mostly
/// of one stream, so this saves a read for each.
struct CachedHoles {
    stream: StreamRef,
    missing: Missing,
}

/// The progress of one connection through the host's history.
pub(crate) struct HistorySender {
    connection: ConnectionId,
    follower: ServerName,
    /// Whether the follower can decode erased deltas, which have only the hash of their records.
    knows_erasing: bool,
    /// Whether the follower's marks show every stream that it has or will have without this link.
    lists_all_copies: bool,
    /// The end of the commit index when the connection began.
    position_at_start: Position,
    view: View,
    /// The hash of `view` when the connection began, which every cursor carries. It is
    /// [`void_view`] once a run has been passed over that another release could have taken.
    view_hash: Hash,
    /// Present while the follower's marks are being compared. The scan starts only after that.
    catch_up: Option<CatchUp>,
    rotation: Rotation,
    /// Whether the last scan stopped before the newest run for the follower.
    is_scan_behind: bool,
    /// How the next message chooses its runs. It alternates while runs are left waiting.
    order: SendOrder,
    /// The position of the last cursor that the follower has, or has been sent.
    last_cursor: Option<Position>,
    /// Where the scan of the commit index started. No earlier cursor is given, because a follower
    /// that is caught up from its marks would then be sent again what it already has.
    scan_start: Position,
    /// The description of the first unreadable run, which blocks its stream.
    damage: Option<String>,
    /// The unreadable runs, each with its stream. They take turns to be looked at again.
    blocking_runs: VecDeque<(StreamRef, Position)>,
    uncommitted: SendProgress<UncommittedMessage>,
    /// The cost of `uncommitted`. No message starts once it reaches [`SHARE`], whatever credit the
    /// follower gives, which bounds the memory here.
    uncommitted_cost: u64,
    /// The number of messages whose notices have been sent. The follower cannot have committed
    /// more.
    notices_sent: u64,
    /// The timer for sending the oldest uncommitted notices again.
    resend: RetryTimer,
    /// The end of the host's FIFO (its inbound queue) when the connection began, until `Replayed`
    /// has been sent.
    replay_end: Option<u64>,
}

impl HistorySender {
    /// Starts from the follower's hello, and restarts its `lag` to match.
    pub(crate) fn new(
        tables: &mut HostTables,
        env: &Env,
        connection: ConnectionId,
        hello: &Hello,
        settings: &PeerSettings,
        lag: &mut Lag,
        knows_erasing: bool,
    ) -> Result<Self> {
        let view = View { read: settings.grants.read.clone(), follow: hello.follow.clone() };
        // Such a follower is sent a run without its erased deltas, and release 0.1.0 takes that for
        // a fork if it has the whole run. Its marks keep it from being sent what it has.
        let may_take_repeat_for_fork =
            !knows_erasing && (tables.trims() > 0 || tables.has_recovered());
        // A follower that has just chosen to follow from "now" must say which streams it has no
        // copy of.
        let needs_marks = lag.is_far_past_its_cursor()
            || may_take_repeat_for_fork
            || (hello.follows_from_now && lag.follows_from().is_none());
        let cursor = match hello.cursor {
            // A deleted stream that has been folded is no longer in the commit index.
            Some(cursor) if cursor.committed.position < tables.folded_through()? => None,
            Some(cursor) if view.is_valid_cursor(tables, env, &cursor)? && !needs_marks => {
                Some(cursor.committed.position)
            }
            _ => None,
        };
        let scan_start = cursor.unwrap_or(tables.position());
        lag.restart(tables, env, &view, cursor.unwrap_or_default(), hello.follows_from_now);
        Ok(Self {
            connection,
            follower: hello.from.clone(),
            knows_erasing,
            // Release 0.1.0 gives no mark for runs that wait in its FIFO, and relays may bring
            // more.
            lists_all_copies: knows_erasing && !hello.has_carried_history,
            position_at_start: tables.position(),
            view_hash: view.hash(tables),
            view,
            catch_up: cursor.is_none().then(CatchUp::default),
            rotation: Rotation::after(scan_start),
            is_scan_behind: false,
            order: SendOrder::OldestFirst,
            last_cursor: cursor,
            scan_start,
            damage: None,
            blocking_runs: VecDeque::new(),
            uncommitted: SendProgress::default(),
            uncommitted_cost: 0,
            notices_sent: 0,
            resend: RetryTimer::new(settings.link.stall_after, settings.link.retry_max),
            replay_end: Some(tables.host_fifo().end),
        })
    }

    /// Whether the delete at `position` is sent even to a follower that never had its stream.
    pub(crate) fn is_sure_to_send_delete(&self, position: Position) -> bool {
        position > self.position_at_start
    }

    /// Takes a page of the follower's marks, and tells it which of those copies have diverged.
    pub(crate) fn marks(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        page: MarksPage,
    ) -> Result<(), PeerError> {
        let Some(catch_up) = &mut self.catch_up else { return Ok(()) };
        for frame in catch_up.take_page(store, env, &self.view, page)? {
            if let ImmediateFrame::Diverged(stream) = &frame {
                let detail = format!(
                    "its copy of {} is not part of the history here",
                    stream.at(env.name())
                );
                out.report_refusal(Some(&self.follower), "diverged", detail);
            }
            out.send(self.connection, frame);
        }
        Ok(())
    }

    /// Gives `sender` the next history message, if there is one, and returns whether there was.
    pub(crate) fn send_next(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        lag: &Lag,
        sender: &mut Sender<Option<Tally>>,
    ) -> Result<bool> {
        if self.uncommitted_cost >= SHARE {
            return Ok(false);
        }
        let delete_room = sender.delete_room();
        self.rotation.search_for_deletes(delete_room.is_some());
        self.find_runs(tables, env, out, lag)?;
        let Draft { runs, mut notices, tally, time, skipped } =
            self.take_runs(tables, env, out, sender.message_target(), delete_room)?;
        self.order = match self.order {
            SendOrder::OldestFirst if !self.rotation.is_empty() => SendOrder::RoundRobin,
            _ => SendOrder::OldestFirst,
        };

        let sent_through = self.rotation.sent_through();
        let may_give_cursor = self.catch_up.is_none() && sent_through >= self.scan_start;
        // The lag has counted the skipped runs, and only a cursor takes those off it again.
        let interval =
            CURSOR_INTERVAL.max(CURSOR_INTERVAL_PER_PEER * env.settings.peers.len() as u64);
        let wants_cursor =
            skipped > 0 || self.last_cursor.is_none_or(|last| sent_through.0 >= last.0 + interval);
        let cursor_is_due = may_give_cursor && wants_cursor && delete_room.is_none();
        if runs.is_empty() && !cursor_is_due {
            out.work_again_if(skipped > 0);
            return Ok(false);
        }
        if may_give_cursor {
            self.last_cursor = Some(sent_through);
            notices.needs = notices.needs.max(sent_through);
            notices.cursor = Some(Cursor {
                patterns_hash: self.view_hash,
                committed: tables.branch_position(sent_through)?,
            });
        }

        assert_eq!(notices.proofs.len(), runs.len(), "each run of a message has its commit notice");
        let message = Message::History(runs);
        let end = sender.push(env.elapsed(), out, &message, None);
        let cost = message.cost();
        self.uncommitted_cost += cost;
        if tally.deltas > 0 {
            out.report(Event::Step(Step::Sent));
        }
        self.uncommitted.push(1, UncommittedMessage { notices, end, cost, tally, time });
        Ok(true)
    }

    /// Adds more runs to the rotation: by the follower's marks first, and then from the commit
    /// index. The scan stays within what `lag` has counted, so no ack subtracts an uncounted run.
    fn find_runs(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        lag: &Lag,
    ) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            let target = CatchUpTarget {
                follower: &self.follower,
                view: &self.view,
                follows_from: lag.follows_from(),
                lists_all_copies: self.lists_all_copies,
            };
            let is_done = catch_up.list_streams(tables, env, out, &target, &mut self.rotation)?;
            if !is_done {
                return Ok(());
            }
            self.catch_up = None;
        }
        if self.view.is_empty() {
            return Ok(());
        }
        let rotation = &mut self.rotation;
        let sendable = lag.counted().min(env.sendable(tables));
        for _ in 0..SCAN_ENTRIES {
            rotation.scan_past(lag.passable_after(env, rotation.scanned()).min(sendable));
            if rotation.scanned() >= sendable || !rotation.has_room() {
                break;
            }
            let position = rotation.scan_next();
            if let Some(run) = self.view.run_at(tables, env, position)? {
                rotation.add_scanned_run(&run.stream.name);
            }
        }
        self.is_scan_behind = lag.goal(tables).is_none_or(|goal| rotation.scanned() < goal);
        out.work_again_if(rotation.scanned() < sendable && rotation.has_room());
        Ok(())
    }

    /// Takes runs from the rotation for a message of about `target` bytes. A run that cannot be
    /// read blocks its stream, and the other streams go on. With `delete_room`, the follower's disk
    /// is full, and it has that much room for the runs that free space.
    fn take_runs(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        target: u64,
        delete_room: Option<u64>,
    ) -> Result<Draft> {
        let order = if delete_room.is_some() { SendOrder::Deletes } else { self.order };
        let mut draft = Draft::default();
        let mut holes = None;
        while draft.runs.len() + draft.skipped < limits::BATCH_RUNS
            && let Some(position) = self.rotation.next(order)
            && position <= env.sendable(store)
        {
            let (entry, start) = match self.look_up(store, position, &mut holes) {
                Ok(RunLookup::Found { entry, start }) => (entry, start),
                Ok(RunLookup::Gone { end }) => {
                    self.rotation.pass(store, env, position, end, order)?;
                    draft.skipped += 1;
                    continue;
                }
                Err(error) => {
                    self.block_if_damaged(store, out, position, error)?;
                    continue;
                }
            };
            let tally = draft.tally + entry.run.tally();
            if !draft.runs.is_empty() && tally.bytes > target {
                break;
            }
            if let Some(room) = delete_room {
                let cost = tally.bytes + (draft.runs.len() as u64 + 2) * Message::cost_of_item(0);
                if cost > room && !draft.runs.is_empty() {
                    break;
                }
                if cost > room || !replaces_history(&entry.run) {
                    self.rotation.note_examined(&entry.run.stream.name);
                    draft.skipped += 1;
                    continue;
                }
            }
            let run = match store.read_run_bytes(&entry.run) {
                Ok(run) => run,
                Err(error) => {
                    self.block_if_damaged(store, out, position, error)?;
                    continue;
                }
            };
            self.rotation.pass(store, env, position, Some(entry.run.after.place), order)?;
            let mut applied = AppliedRun { run, start, placement: entry.run.placement };
            let mut notice = entry.notice;
            if !self.knows_erasing && !leave_out_erased(env, &mut applied, &mut notice) {
                self.view_hash = void_view();
                draft.skipped += 1;
                continue;
            }
            draft.tally = tally;
            draft.time.get_or_insert(entry.time);
            draft.notices.needs = draft.notices.needs.max(position);
            draft.notices.proofs.push(notice);
            draft.runs.push(applied);
        }
        Ok(draft)
    }

    /// Reads the entry at `position`, and finds what the follower must be told of the history
    /// before it.
    fn look_up(
        &self,
        store: &Store,
        position: Position,
        holes: &mut Option<CachedHoles>,
    ) -> Result<RunLookup> {
        let entry = match store.history_entry(position) {
            Err(StoreError::Damaged(_)) if is_missing_anyway(store, position)? => None,
            entry => entry?,
        };
        let Some(entry) = entry else { return Ok(RunLookup::Gone { end: None }) };
        let run = &entry.run;
        let CachedHoles { missing, .. } = match holes {
            Some(cached) if cached.stream == run.stream => cached,
            _ => holes.insert(CachedHoles {
                stream: run.stream.clone(),
                missing: store.missing(&run.stream)?,
            }),
        };
        if missing.hides(run) {
            return Ok(RunLookup::Gone { end: Some(run.after.place) });
        }
        let start = if self.rotation.is_joining(&run.stream.name) {
            let life = run.life_before(&store.stream_state(&run.stream)?);
            Some(ResumePoint { life, floor: run.after.place.version, is_chosen: true })
        } else {
            store.start_of(missing, run)?
        };
        Ok(RunLookup::Found { entry: entry.into(), start })
    }

    /// Reports that the run at `position` is damaged, and sends no more of its stream on this
    /// connection. Any `error` that is not damage is returned.
    fn block_if_damaged(
        &mut self,
        store: &Store,
        out: &mut Effects,
        position: Position,
        error: StoreError,
    ) -> Result<()> {
        if !matches!(error, StoreError::Damaged(_)) {
            return Err(error);
        }
        let stream = store.summary_at(position)?.map(|run| run.stream);
        self.blocking_runs.extend(stream.clone().map(|stream| (stream, position)));
        let stream = stream.map_or("a stream".into(), |stream| stream.to_string());
        let beyond = match store.history_entry(position) {
            Ok(Some(entry)) => {
                format!("beyond version {}", entry.run.placement.before.place.version)
            }
            _ => "in full".into(),
        };
        let detail = format!("{stream} cannot be sent {beyond}: {error}");
        out.report(Event::Unsendable { peer: self.follower.clone(), detail: detail.clone() });
        self.damage.get_or_insert(detail);
        self.rotation.block(position);
        Ok(())
    }

    /// Looks at one run that blocks its stream. If that has been trimmed or deleted since, there is
    /// nothing left to repair, and a new connection can send the rest.
    fn restart_if_unblocked(&mut self, store: &Store, out: &mut Effects) {
        let Some((stream, position)) = self.blocking_runs.pop_front() else { return };
        if matches!(self.look_up(store, position, &mut None), Ok(RunLookup::Gone { .. })) {
            out.defer(DeferredTask::ResetLinks(stream));
            out.work_again();
        } else {
            self.blocking_runs.push_back((stream, position));
        }
    }

    /// Sends the control frames that are due: a request for marks, commit notices and `Replayed`.
    /// The connection's data has left through the offset `sent`.
    pub(crate) fn send_control_frames(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        sent: u64,
    ) -> Result<()> {
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.ask(out, self.connection);
        }
        self.restart_if_unblocked(store, out);
        // A message's notices wait until its runs are on disk here, and must not overtake its data.
        while let Some(message) = self.uncommitted.item_after(self.notices_sent)
            && message.notices.needs <= env.committed()
            && message.end <= sent
        {
            message.notices.reach = store.branch_position(env.committed())?;
            out.send_notices(self.connection, self.notices_sent, &message.notices, env.committed);
            self.notices_sent += 1;
        }
        self.resend_notices_if_due(env, out);
        if self.has_replayed(store, env, sent) {
            self.replay_end = None;
            out.after_sync(store, Effect::Send(self.connection, Frame::Replayed));
        }
        Ok(())
    }

    /// Sends the oldest uncommitted notices again when their timer fires, and keeps that timer set.
    fn resend_notices_if_due(&mut self, env: &Env, out: &mut Effects) {
        if self.resend.is_due(env.elapsed())
            && let Some(oldest) = self.uncommitted.items().next()
        {
            out.send_notices(
                self.connection,
                self.uncommitted.acked(),
                &oldest.notices,
                env.committed,
            );
            out.report(Event::Retransmitted { peer: self.follower.clone() });
            self.resend.clear();
        }
        if self.notices_sent > self.uncommitted.acked() && self.resend.due().is_none() {
            self.resend.wait(env.elapsed(), &env.random);
        }
    }

    /// Whether `Replayed` is due: every run that an earlier connection may have sent has been
    /// applied and sent again. The follower then discards the uncommitted runs that were not
    /// repeated.
    fn has_replayed(&self, store: &Store, env: &Env, sent: u64) -> bool {
        let Some(replay_end) = self.replay_end else { return false };
        // Staged batches are those given back after a loss of data, which are applied again too.
        let has_applied_all = replay_end <= store.host_fifo().start && store.staged_count() == 0;
        let has_found_all = self.catch_up.is_none()
            && (self.rotation.scanned() >= env.sendable(store) || self.view.is_empty());
        // The follower's tentative copy of a run that is damaged here may be the only sound one.
        let has_sent_all = self.rotation.is_empty()
            && self.damage.is_none()
            && self.uncommitted.items().next_back().is_none_or(|last| last.end <= sent);
        has_applied_all && has_found_all && has_sent_all
    }

    /// Takes the follower's ack, which says that it has committed this many messages. Returns the
    /// number of deltas in the messages that are newly acked.
    pub(crate) fn acked(
        &mut self,
        tables: &mut HostTables,
        lag: &mut Lag,
        messages: u64,
    ) -> Result<u64, PeerError> {
        let impossible = "an ack covers notices that were never sent";
        ensure(messages <= self.notices_sent, impossible)?;
        self.uncommitted.ack(messages).map_err(|_| PeerError::protocol(impossible))?;
        let mut deltas = 0;
        while let Some(message) = self.uncommitted.pop_acked() {
            self.uncommitted_cost -= message.cost;
            self.resend.reset();
            deltas += message.tally.deltas;
            let next_time = self.uncommitted.items().find_map(|next| next.time);
            lag.message_committed(message.tally, message.notices.needs, next_time);
            if let Some(cursor) = message.notices.cursor {
                lag.cursor_committed(tables, cursor.committed.position, self.scan_start);
            }
        }
        assert!(
            self.uncommitted_cost == 0 || !self.uncommitted.is_empty(),
            "only messages in flight have a cost"
        );
        Ok(deltas)
    }

    /// Makes the next resend of notices due at `now`, if one is being waited for.
    pub(crate) fn hurry(&mut self, now: Duration) {
        if self.resend.due().is_some() {
            self.resend.hurry(now);
        }
    }

    /// Whether runs or notices are left to send.
    pub(crate) fn has_more(&self) -> bool {
        self.catch_up.is_some()
            || self.is_scan_behind
            || !self.rotation.is_empty()
            || self.notices_sent < self.uncommitted.end()
    }

    /// Why a stream cannot be sent in full, if a run of one is damaged.
    pub(crate) fn damage(&self) -> Option<&String> {
        self.damage.as_ref()
    }

    /// When the oldest notices are next resent, on the monotonic clock.
    pub(crate) fn due(&self) -> Option<Duration> {
        self.resend.due()
    }
}

/// Whether a run deletes its stream or makes it anew, which frees all earlier history of the name.
fn replaces_history(run: &StoredRun) -> bool {
    let before = run.placement.before.place;
    before.index > 0 && before.since != run.after.place.since
}

/// Rewrites a run for a follower that cannot decode erased deltas, so that it begins after them
/// under a new notice. Returns whether any delta is left to send.
fn leave_out_erased(env: &Env, applied: &mut AppliedRun, notice: &mut CommitProof) -> bool {
    // Erased deltas lie in a hole, and a run in which a hole ends always has a start.
    let Some(start) = &mut applied.start else { return true };
    let Some(mut run) = Run::from_bytes(&applied.run).ok().filter(Run::has_erased) else {
        return true;
    };
    let placement = &mut applied.placement;
    let mut state = StreamState { mark: placement.before, life: start.life.take() };
    placement.pass_erased(&mut state, &mut run);
    if run.deltas().next().is_none() {
        return false;
    }
    start.life.clone_from(&state.life);
    let statement = Statement::notice(placement, &run, &placement.state_after(state, &run));
    *notice = CommitProof::seal(env.name(), &env.key, &[statement]).swap_remove(0);
    applied.run = run.to_bytes();
    true
}

/// Whether the unreadable run at `position` has been trimmed or given up, so that it is not missed.
fn is_missing_anyway(store: &Store, position: Position) -> Result<bool> {
    match store.summary_at(position)? {
        Some(run) => store.is_given_up(&run.stream, position),
        None => Ok(true),
    }
}
