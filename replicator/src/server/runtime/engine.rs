//! Running the protocol over an open data directory.
//!
//! While a commit is being synced, all that arrives gathers in the next one. Two threads run the engine,
//! one at a time: the writer between its writes, and the protocol's thread during them and for timers.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidepost_queues::{LocalDisk, Result};

use super::connection::Outlet;
use super::mailbox::{Message, ReplyTo};
use super::supervisor::Supervisor;
use super::writer::WriterThread;
use crate::server::core::{Action, ConnectionId, Core, Input, LEAST_RESERVE, Now, Reply, Ticket};
use crate::{Event, Health, Term};

/// Messages taken in before the protocol gets a turn.
const BURST: usize = 1024;
/// From this many replies on, one task hands them out, so that the runtime is woken once and not for each.
const MANY_REPLIES: usize = 8;
/// A commit that takes this long makes the status say so, and one that takes this long ends the node.
/// fjall blocks its writers for ever if one of its own threads has died.
const SLOW_COMMIT: Duration = Duration::from_secs(30);
pub(super) const STUCK_COMMIT: Duration = Duration::from_secs(300);

/// A data directory, and the protocol's state on it.
pub(super) struct Opened {
    pub(super) core: Core,
    pub(super) disk: Arc<LocalDisk>,
    /// It was to serve, and is open only for reading because the disk is too full for any write.
    pub(super) awaits_space: bool,
}

/// Why an engine ended, if not for an error.
pub(super) enum Ending {
    Stopped,
    SpaceReturned,
    Stuck,
    /// Its term as a cluster's coordinator is over.
    Deposed,
}

pub(super) struct Engine {
    pub(super) opened: Opened,
    pub(super) writer: WriterThread,
    pub(super) replies: HashMap<Ticket, ReplyTo>,
    pub(super) supervisor: Supervisor,
    outlets: HashMap<ConnectionId, Outlet>,
    answered: Vec<(ReplyTo, Reply)>,
    has_space: bool,
    /// When the protocol's thread will next take a step unasked.
    wakes_at: Duration,
    ending: Option<Result<Ending>>,
}

/// Where both threads find the engine. It is empty before the engine starts and after it ends.
#[derive(Default)]
pub(super) struct Seat(Mutex<Option<Engine>>);

impl Seat {
    /// Runs the engine to its end, on the protocol's thread.
    pub(super) fn run(&self, engine: Engine) -> (Engine, Result<Ending>) {
        let (bells, clock) = (engine.supervisor.mailbox.bells.clone(), engine.supervisor.clock.clone());
        let lock = || self.0.lock().expect("the writer panicked in the engine");
        *lock() = Some(engine);
        loop {
            let mut seat = lock();
            let engine = seat.as_mut().expect("only this thread takes it out");
            engine.wakes_at = engine.step();
            if let Some(ending) = engine.ending.take() {
                return (seat.take().expect("it was there just now"), ending);
            }
            let wakes_at = engine.wakes_at;
            drop(seat);
            bells.wait_as_protocol(wakes_at.saturating_sub(clock.now().elapsed));
        }
    }

    /// Takes a step on the writer's thread if the engine is free. Tells whether that leaves nothing
    /// for which the protocol's thread must be woken.
    pub(super) fn step_in(&self) -> bool {
        let Ok(mut seat) = self.0.try_lock() else { return false };
        seat.as_mut().is_some_and(|engine| engine.step() >= engine.wakes_at && engine.ending.is_none())
    }
}

impl Engine {
    pub(super) fn new(opened: Opened, writer: WriterThread, supervisor: Supervisor) -> Self {
        let (replies, outlets, answered) = Default::default();
        Self {
            opened,
            writer,
            replies,
            supervisor,
            outlets,
            answered,
            has_space: false,
            wakes_at: Duration::MAX,
            ending: None,
        }
    }

    /// Handles what has come, and gives the time of the next step. After its ending it does nothing.
    fn step(&mut self) -> Duration {
        if self.ending.is_some() {
            return Duration::ZERO;
        }
        let has_more = self.take_messages().and_then(|has_more| self.turn().map(|()| has_more));
        self.send_replies();
        self.ending = match has_more {
            _ if self.supervisor.term.as_ref().is_some_and(Term::is_over) => Some(Ok(Ending::Deposed)),
            Err(error) => Some(Err(error)),
            _ if self.opened.core.has_stopped() => Some(Ok(Ending::Stopped)),
            _ if self.opened.awaits_space && self.has_space => Some(Ok(Ending::SpaceReturned)),
            _ if self.commit_has_taken(STUCK_COMMIT) => Some(Ok(Ending::Stuck)),
            Ok(true) => None,
            Ok(false) => return self.opened.core.due().unwrap_or(Duration::MAX).min(self.now().elapsed + SLOW_COMMIT),
        };
        Duration::ZERO
    }

    /// Tells whether there may be more.
    fn take_messages(&mut self) -> Result<bool> {
        for _ in 0..BURST {
            let Ok(message) = self.supervisor.inbox.try_recv() else { return Ok(false) };
            self.handle(message)?;
        }
        Ok(true)
    }

    fn send_replies(&mut self) {
        let answered = mem::take(&mut self.answered);
        let is_many = answered.len() >= MANY_REPLIES;
        // One may have given up since it last said.
        let send = || answered.into_iter().for_each(|(waiting, reply)| drop(waiting.send(Ok(reply))));
        if is_many { drop(self.supervisor.network.runtime().spawn(async { send() })) } else { send() }
    }

    fn now(&self) -> Now {
        self.supervisor.clock.now()
    }

    /// In a cluster a commit may wait for a member for any time, and the cluster watches the disk.
    fn commit_has_taken(&self, time: Duration) -> bool {
        self.supervisor.term.is_none() && self.writer.busy_since.is_some_and(|since| since.elapsed() >= time)
    }

    fn turn(&mut self) -> Result<()> {
        self.opened.core.work(self.now())?;
        if self.writer.busy_since.is_none()
            && let Some(commit) = self.opened.core.take_commit()?
        {
            self.writer.write(commit);
        }
        while let Some(action) = self.opened.core.next_action() {
            self.perform(action)?;
        }
        Ok(())
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        let (now, core) = (self.now(), &mut self.opened.core);
        match message {
            Message::Input(input) => {
                self.supervisor.note(&input);
                if let Input::Cancel(ticket) = &input {
                    self.replies.remove(ticket);
                }
                core.handle(now, input)?;
            }
            Message::Request(input, replies) => {
                self.replies.extend(replies);
                core.handle(now, input)?;
            }
            // Both see the time, and the results of all that came before them.
            Message::Look(look, barrier) => {
                core.work(now)?;
                look(Ok(&self.opened));
                barrier.into_iter().try_for_each(|barrier| self.barrier(barrier))?;
            }
            Message::Status(reply, barrier) => {
                let mut status = core.work(now).and_then(|()| core.status())?;
                if self.commit_has_taken(SLOW_COMMIT) {
                    status.health = Health::Failed(format!("the disk has not finished a write in {SLOW_COMMIT:?}"));
                }
                let _ = reply.send(self.supervisor.completed(status));
                self.barrier(barrier)?;
            }
            Message::Connected(connection, outlet, input) => {
                self.outlets.insert(connection, outlet);
                core.handle(now, input)?;
            }
            Message::Received(input, _turn) => core.handle(now, input)?,
            Message::Writer { opening, .. } if opening != self.supervisor.openings => {}
            Message::Writer { free_bytes, written, .. } => {
                if let Some((result, took)) = written {
                    self.writer.busy_since = None;
                    core.handle(now, Input::Synced(result?))?;
                    self.supervisor.synced(took);
                }
                if let Some(bytes) = free_bytes {
                    self.has_space = bytes >= LEAST_RESERVE;
                    core.handle(now, Input::DiskFree(bytes))?;
                }
            }
            Message::Report(event) => self.supervisor.report_for_network(&event),
        }
        Ok(())
    }

    fn barrier(&mut self, (ticket, reply_to): (Ticket, ReplyTo)) -> Result<()> {
        self.replies.insert(ticket, reply_to);
        self.opened.core.handle(self.now(), Input::Barrier(ticket))
    }

    fn perform(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Dial(peer, settings) => self.supervisor.network.dial(peer, *settings),
            Action::Send(connection, frame) => {
                if self.outlets.get(&connection).is_some_and(|outlet| !outlet.send(frame)) {
                    self.outlets.remove(&connection);
                    let cause = String::from("it does not read what it is sent");
                    self.supervisor.report_for_network(&Event::Refused {
                        peer: None,
                        reason: "slow_peer",
                        detail: format!("a peer: {cause}"),
                    });
                    self.opened.core.handle(self.now(), Input::Disconnected { connection, cause })?;
                }
            }
            Action::Configured(settings, lineage) => self.supervisor.network.configure(*settings, lineage),
            Action::Close(connection) => drop(self.outlets.remove(&connection)),
            Action::Reply(ticket, reply) => self.answered.extend(self.replies.remove(&ticket).map(|to| (to, reply))),
            Action::Report(event) => self.supervisor.report(&event),
            Action::Changed(changes) => {
                self.supervisor.watchers.wake(changes, |change| self.opened.core.head_after(change))
            }
        }
        Ok(())
    }
}
