//! The thread that runs the protocol over an open data directory.
//!
//! While a commit is being synced, all that arrives gathers in the next one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use tidepost_queues::{LocalDisk, Result};
use tidepost_wire::Timestamp;

use super::connection::Outlet;
use super::mailbox::{Message, ReplyTo};
use super::supervisor::Supervisor;
use super::writer::WriterThread;
use crate::protocol::{Action, ConnectionId, Core, Input, LEAST_RESERVE, Now, Ticket};
use crate::{Event, Health};

/// Messages taken in before the protocol gets a turn.
const BURST: usize = 1024;
/// A commit that takes this long makes the status say so, and one that takes this long ends the node.
/// fjall blocks its writers for ever if one of its own threads has died.
const SLOW_COMMIT: Duration = Duration::from_secs(30);
pub(super) const STUCK_COMMIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(super) struct Clock(Instant);

impl Clock {
    pub(super) fn start() -> Self {
        Self(Instant::now())
    }

    pub(super) fn now(self) -> Now {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Now { elapsed: self.0.elapsed(), wall: Timestamp(wall.as_millis() as u64) }
    }
}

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
}

pub(super) struct Engine<'a> {
    pub(super) opened: Opened,
    pub(super) writer: WriterThread,
    pub(super) replies: HashMap<Ticket, ReplyTo>,
    outlets: HashMap<ConnectionId, Outlet>,
    has_space: bool,
    supervisor: &'a mut Supervisor,
}

impl<'a> Engine<'a> {
    pub(super) fn new(opened: Opened, writer: WriterThread, supervisor: &'a mut Supervisor) -> Self {
        Self { opened, writer, replies: HashMap::new(), outlets: HashMap::new(), has_space: false, supervisor }
    }

    pub(super) fn run(&mut self, inbox: &Receiver<Message>) -> Result<Ending> {
        loop {
            self.turn()?;
            if self.opened.core.has_stopped() {
                return Ok(Ending::Stopped);
            } else if self.opened.awaits_space && self.has_space {
                return Ok(Ending::SpaceReturned);
            } else if self.commit_has_taken(STUCK_COMMIT) {
                return Ok(Ending::Stuck);
            }
            let due = self.opened.core.due().map(|due| due.saturating_sub(self.now().elapsed));
            let first = inbox.recv_timeout(due.unwrap_or(SLOW_COMMIT).min(SLOW_COMMIT));
            first.into_iter().chain(inbox.try_iter()).take(BURST).try_for_each(|message| self.handle(message))?;
        }
    }

    fn now(&self) -> Now {
        self.supervisor.clock.now()
    }

    fn commit_has_taken(&self, time: Duration) -> bool {
        self.writer.busy_since.is_some_and(|since| since.elapsed() >= time)
    }

    fn turn(&mut self) -> Result<()> {
        self.opened.core.work(self.now())?;
        if self.writer.busy_since.is_none()
            && let Some(commit) = self.opened.core.take_commit()?
        {
            self.writer.write(commit)?;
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
            Message::Report(event) => self.supervisor.report(&event),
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
                    self.supervisor.report(&Event::Refused {
                        peer: None,
                        reason: "slow_peer",
                        detail: format!("a peer: {cause}"),
                    });
                    self.opened.core.handle(self.now(), Input::Disconnected { connection, cause })?;
                }
            }
            Action::Close(connection) => drop(self.outlets.remove(&connection)),
            Action::Reply(ticket, reply) => {
                if let Some(waiting) = self.replies.remove(&ticket) {
                    // It may have given up since it last said.
                    let _ = waiting.send(Ok(reply));
                }
            }
            Action::Report(event) => self.supervisor.report(&event),
            Action::Changed(streams) => self.supervisor.watchers.wake(streams),
        }
        Ok(())
    }
}
