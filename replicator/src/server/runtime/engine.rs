//! Runs the protocol's state machine, `Core`, over an open data directory.
//!
//! Each step takes requests and frames from the mailbox and lets the core work. It then hands the
//! core's *commit*, one database transaction with all writes since the last, to the writer thread
//! if that is free, and performs the core's actions: sends, dials and replies. While one commit is
//! being synced, all that arrives gathers in the next. Two threads take steps, one at a time under
//! a lock: the writer between its writes, and the protocol thread during writes and for timers. An
//! error of the store ends the engine, unless only a caller's query met it. The supervisor then
//! decides whether to open the data again.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidepost_queues::{LocalDisk, Result};

use super::connection::FrameSender;
use super::mailbox::{Barrier, Message, ReplyTo};
use super::supervisor::Supervisor;
use super::term::Term;
use super::writer::WriterThread;
use crate::api::{DiskStatus, Event, Health};
use crate::server::core::{Action, ConnectionId, Core, Input, Now, Reply, Ticket};

/// The most messages that one step takes in before it lets the core work.
const MESSAGES_PER_STEP: usize = 1024;
/// From this many replies on, one task hands them out, so that tokio is woken once and not for
/// each.
const MANY_REPLIES: usize = 8;
/// A commit that takes this long makes the status report a failed disk.
const SLOW_COMMIT: Duration = Duration::from_secs(30);
/// A commit that takes this long ends the node. fjall blocks its writers for ever if one of its own
/// threads has died.
pub(super) const STUCK_COMMIT: Duration = Duration::from_secs(300);

/// An open data directory, and the protocol's state on it.
pub(super) struct OpenData {
    pub(super) core: Core,
    pub(super) disk: Arc<LocalDisk>,
    /// Whether the node should serve, but is open only for reading because the disk is too full.
    pub(super) awaits_space: bool,
}

/// Why an engine ended, if not for an error.
pub(super) enum Ending {
    /// The protocol has stopped cleanly, as it was asked to.
    Stopped,
    /// The disk has space again, so the data should be opened for writing.
    SpaceReturned,
    /// A commit has taken longer than [`STUCK_COMMIT`].
    Stuck,
    /// The server's term as a cluster's coordinator is over.
    Deposed,
}

/// The protocol and its surroundings, for one opening of the data.
pub(super) struct Engine {
    pub(super) data: OpenData,
    pub(super) writer: WriterThread,
    /// The callers that wait for a reply.
    pub(super) waiting: HashMap<Ticket, ReplyTo>,
    /// The engine holds the supervisor while it runs, so that both threads reach it under one lock.
    pub(super) supervisor: Supervisor,
    connections: HashMap<ConnectionId, FrameSender>,
    /// The replies that are sent at the end of the present step.
    replies: Vec<(ReplyTo, Reply)>,
    /// Whether the disk had room for writes when it was last measured.
    has_space: bool,
    /// Whether the last message of the present step was a query, so that the core has just worked.
    has_queried: bool,
    /// When the protocol thread's timer will make it take the next step.
    wakes_at: Duration,
    /// Once this is set, no more steps are taken.
    ending: Option<Result<Ending>>,
}

/// The lock under which both threads reach the engine. It is empty unless the engine is running.
#[derive(Default)]
pub(super) struct SharedEngine(Mutex<Option<Engine>>);

impl SharedEngine {
    /// Runs the engine to its end on the protocol thread, and gives it back.
    pub(super) fn run(&self, engine: Engine) -> (Engine, Result<Ending>) {
        let wakeups = engine.supervisor.mailbox.wakeups.clone();
        let clock = engine.supervisor.clock.clone();
        let lock = || self.0.lock().expect("the writer panicked in the engine");
        *lock() = Some(engine);
        loop {
            let mut slot = lock();
            let engine = slot.as_mut().expect("only this thread takes it out");
            engine.wakes_at = engine.step();
            if let Some(ending) = engine.ending.take() {
                return (slot.take().expect("it was there just now"), ending);
            }
            let wakes_at = engine.wakes_at;
            drop(slot);
            wakeups.wait_as_protocol(wakes_at.saturating_sub(clock.now().elapsed));
        }
    }

    /// Takes a step on the writer thread, if the engine is free. Returns false if the protocol
    /// thread must be woken: no step was taken, the engine has ended, or its timer must be set
    /// earlier.
    pub(super) fn try_step(&self) -> bool {
        let Ok(mut slot) = self.0.try_lock() else { return false };
        let Some(engine) = slot.as_mut() else { return false };
        let next_step = engine.step();
        next_step >= engine.wakes_at && engine.ending.is_none()
    }
}

impl Engine {
    pub(super) fn new(data: OpenData, writer: WriterThread, supervisor: Supervisor) -> Self {
        Self {
            data,
            writer,
            waiting: HashMap::new(),
            supervisor,
            connections: HashMap::new(),
            replies: Vec::new(),
            has_space: false,
            has_queried: false,
            wakes_at: Duration::MAX,
            ending: None,
        }
    }

    /// Handles what has come, and returns when the next step is due. Zero means at once.
    fn step(&mut self) -> Duration {
        if self.ending.is_some() {
            return Duration::ZERO;
        }
        let worked = self.work();
        self.send_replies();
        let has_more = matches!(worked, Ok(true));
        // The end of a term fails the commit in progress, and that is not a failure of the disk.
        self.ending = if self.supervisor.term.as_ref().is_some_and(Term::is_over) {
            Some(Ok(Ending::Deposed))
        } else if let Err(error) = worked {
            Some(Err(error))
        } else {
            self.reason_to_end().map(Ok)
        };
        if has_more || self.ending.is_some() {
            return Duration::ZERO;
        }
        let watchdog = self.now().elapsed + SLOW_COMMIT;
        self.data.core.due().map_or(watchdog, |due| due.min(watchdog))
    }

    fn reason_to_end(&self) -> Option<Ending> {
        if self.data.core.has_stopped() {
            Some(Ending::Stopped)
        } else if self.data.awaits_space && self.has_space {
            Some(Ending::SpaceReturned)
        } else if self.commit_has_taken(STUCK_COMMIT) {
            Some(Ending::Stuck)
        } else {
            None
        }
    }

    /// Does the work of one step. Returns whether more messages may be waiting.
    fn work(&mut self) -> Result<bool> {
        let has_more = self.take_messages()?;
        self.data.core.work(self.now())?;
        if self.writer.busy_since().is_none()
            && let Some(commit) = self.data.core.take_commit()?
        {
            self.supervisor.read_cache.drop_changed(&commit);
            self.writer.write(commit);
        }
        while let Some(action) = self.data.core.next_action() {
            self.perform(action)?;
        }
        Ok(has_more)
    }

    /// Handles a bounded number of messages. Returns whether more may be waiting.
    fn take_messages(&mut self) -> Result<bool> {
        self.has_queried = false;
        for _ in 0..MESSAGES_PER_STEP {
            let Ok(message) = self.supervisor.inbox.try_recv() else { return Ok(false) };
            self.handle(message)?;
        }
        Ok(true)
    }

    fn send_replies(&mut self) {
        let replies = mem::take(&mut self.replies);
        let is_many = replies.len() >= MANY_REPLIES;
        let send = move || {
            for (reply_to, reply) in replies {
                // The caller may have stopped waiting just now.
                let _ = reply_to.send(Ok(reply));
            }
        };
        if is_many {
            self.supervisor.network.runtime().spawn(async move { send() });
        } else {
            send();
        }
    }

    fn now(&self) -> Now {
        self.supervisor.clock.now()
    }

    /// Whether the commit in progress has taken this long. In a cluster this is never so: a commit
    /// may wait for another member for any time, and the cluster watches the disk itself.
    fn commit_has_taken(&self, time: Duration) -> bool {
        self.supervisor.term.is_none()
            && self.writer.busy_since().is_some_and(|since| since.elapsed() >= time)
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        let now = self.now();
        let has_worked = mem::replace(&mut self.has_queried, matches!(message, Message::Query(..)));
        let core = &mut self.data.core;
        match message {
            Message::Input(input) => {
                self.supervisor.remember(&input);
                if let Input::Cancel(ticket) = &input {
                    self.waiting.remove(ticket);
                }
                core.handle(now, input)?;
            }
            Message::Request(input, waiting) => {
                self.waiting.extend(waiting);
                core.handle(now, input)?;
            }
            Message::Query(query, barrier) => {
                // The core works first, so that the query sees the time and all earlier messages.
                if !has_worked {
                    core.work(now)?;
                }
                query(Ok(&self.data));
                if let Some(barrier) = barrier {
                    self.add_barrier(barrier)?;
                }
            }
            Message::Status(reply_to, barrier) => {
                core.wake_all_peers();
                core.work(now)?;
                let mut status = core.status()?;
                let queue_bytes = core.queue_bytes(&status);
                status.disk = DiskStatus::new(self.data.disk.storage().report(), queue_bytes);
                if self.commit_has_taken(SLOW_COMMIT) {
                    status.health = Health::Failed(format!(
                        "the disk has not finished a write in {SLOW_COMMIT:?}"
                    ));
                }
                let _ = reply_to.send(self.supervisor.complete_status(status));
                self.add_barrier(barrier)?;
            }
            Message::Connected(connection, sender, input) => {
                self.connections.insert(connection, sender);
                core.handle(now, input)?;
            }
            Message::Received(input, _permit) => core.handle(now, input)?,
            // The writer of an engine that has ended may still have posted a result.
            Message::Writer { opening, .. } if opening != self.supervisor.openings => {}
            Message::Writer { space, written, .. } => {
                if let Some(written) = written {
                    self.writer.mark_free();
                    core.handle(now, Input::Synced(written.result?))?;
                    self.supervisor.commit_synced(written.took);
                }
                if let Some(space) = space {
                    self.has_space =
                        self.data.awaits_space && self.data.disk.storage().can_write()?;
                    core.handle(now, Input::Disk(space))?;
                }
            }
            Message::Report(event) => self.supervisor.report_for_network(&event),
        }
        Ok(())
    }

    /// Asks the core to answer the barrier's ticket once all that it has written so far is on disk.
    fn add_barrier(&mut self, barrier: Barrier) -> Result<()> {
        self.waiting.insert(barrier.ticket, barrier.reply_to);
        self.data.core.handle(self.now(), Input::Barrier(barrier.ticket))
    }

    fn perform(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Dial(peer, settings) => self.supervisor.network.dial(peer, *settings),
            Action::Send(connection, frame) => {
                if let Some(sender) = self.connections.get(&connection)
                    && sender.send(frame).is_err()
                {
                    self.drop_slow_peer(connection)?;
                }
            }
            Action::Configured(settings, lineage) => {
                self.supervisor.read_cache.clear();
                self.supervisor.network.configure(*settings, lineage)
            }
            Action::Close(connection) => {
                self.connections.remove(&connection);
            }
            Action::Reply(ticket, reply) => {
                if let Some(reply_to) = self.waiting.remove(&ticket) {
                    self.replies.push((reply_to, reply));
                }
            }
            Action::Report(event) => self.supervisor.report(&event),
            Action::Changed(changes) => {
                self.supervisor.watchers.wake(changes, |change| self.data.core.head_after(change));
            }
        }
        Ok(())
    }

    /// Closes the connection of a peer that does not read, so that its frames cannot fill memory.
    fn drop_slow_peer(&mut self, connection: ConnectionId) -> Result<()> {
        self.connections.remove(&connection);
        let cause = String::from("it does not read what it is sent");
        let detail = format!("a peer: {cause}");
        self.supervisor.report_for_network(&Event::Refused {
            peer: None,
            reason: "slow_peer",
            detail,
        });
        self.data.core.handle(self.now(), Input::Disconnected { connection, cause })
    }
}
