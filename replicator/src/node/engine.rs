//! The two threads of a node: one runs the protocol, and one writes its commits.
//!
//! While a commit is being synced, all that arrives gathers in the next one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use tidepost_queues::{Commit, CommitNumber, Disk, Durable, Result, StoreError, Writer};
use tidepost_wire::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Observer;
use super::network::{Network, Outlet};
use crate::Event;
use crate::protocol::{Action, ConnectionId, Core, Input, Now, Reply, Ticket};

/// Messages taken in before the protocol gets a turn.
const BURST: usize = 1024;

pub(super) enum Message {
    Input(Input),
    /// Inputs that each carry a ticket, with where each reply goes. Nothing comes between them.
    Requests(Vec<(Ticket, Input, oneshot::Sender<Reply>)>),
    Inspect(Box<dyn FnOnce(&Core) + Send>),
    Connected(ConnectionId, Outlet, Input),
    /// The permit lets the connection read on.
    Received(Input, OwnedSemaphorePermit),
    Written(Result<Durable<CommitNumber>>, Duration),
    Report(Event),
}

/// The way to the engine. Each sender bounds what it has waiting there.
#[derive(Clone)]
pub(super) struct Mailbox(Sender<Message>);

impl Mailbox {
    pub(super) fn new() -> (Self, Receiver<Message>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    /// If the engine has ended, the message is dropped, and whoever waits for its reply hears so.
    pub(super) fn post(&self, message: Message) {
        let _ = self.0.send(message);
    }
}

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

pub(super) struct Engine {
    core: Core,
    clock: Clock,
    network: Network,
    observer: Observer,
    outlets: HashMap<ConnectionId, Outlet>,
    replies: HashMap<Ticket, oneshot::Sender<Reply>>,
    writing: bool,
}

impl Engine {
    pub(super) fn new(core: Core, clock: Clock, network: Network, observer: Observer) -> Self {
        Self { core, clock, network, observer, outlets: HashMap::new(), replies: HashMap::new(), writing: false }
    }

    /// Runs until the core has stopped or the disk has failed.
    pub(super) fn run(mut self, disk: Arc<dyn Disk>, mailbox: &Mailbox, inbox: &Receiver<Message>) -> Result<()> {
        thread::scope(|scope| {
            let (commits, to_write) = mpsc::channel();
            let writer = thread::Builder::new().name("writer".into());
            let spawned = writer.spawn_scoped(scope, || write(Writer::new(disk), to_write, mailbox));
            spawned.map_err(|error| StoreError::io("start a thread", error))?;
            while self.turn(&commits)? {
                self.take_in(inbox)?;
            }
            Ok(())
        })
    }

    fn turn(&mut self, commits: &Sender<Arc<Commit>>) -> Result<bool> {
        self.core.work(self.clock.now())?;
        if !self.writing
            && let Some(commit) = self.core.take_commit()?
        {
            self.writing = true;
            commits.send(commit).map_err(|_| StoreError::io("write", "the writer has ended"))?;
        }
        while let Some(action) = self.core.next_action() {
            self.perform(action);
        }
        Ok(!self.core.has_stopped())
    }

    fn take_in(&mut self, inbox: &Receiver<Message>) -> Result<()> {
        let first = match self.core.due() {
            Some(due) => inbox.recv_timeout(due.saturating_sub(self.clock.now().elapsed)),
            None => inbox.recv().map_err(RecvTimeoutError::from),
        };
        first.into_iter().chain(inbox.try_iter()).take(BURST).try_for_each(|message| self.handle(message))
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        let now = self.clock.now();
        match message {
            Message::Input(input) => {
                if let Input::Cancel(ticket) = &input {
                    self.replies.remove(ticket);
                }
                self.core.handle(now, input)?;
            }
            Message::Requests(requests) => {
                for (ticket, input, reply) in requests {
                    self.replies.insert(ticket, reply);
                    self.core.handle(now, input)?;
                }
            }
            Message::Inspect(look) => {
                // So that it sees the time, and the results of all that came before it.
                self.core.work(now)?;
                look(&self.core);
            }
            Message::Connected(connection, outlet, input) => {
                self.outlets.insert(connection, outlet);
                self.core.handle(now, input)?;
            }
            Message::Received(input, _turn) => self.core.handle(now, input)?,
            Message::Written(result, took) => {
                self.writing = false;
                self.core.handle(now, Input::Synced(result?))?;
                (self.observer)(&Event::Synced(took));
            }
            Message::Report(event) => (self.observer)(&event),
        }
        Ok(())
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Dial(peer, settings) => self.network.dial(peer, *settings),
            Action::Send(connection, frame) => {
                if let Some(outlet) = self.outlets.get(&connection) {
                    outlet.send(frame);
                }
            }
            Action::Close(connection) => drop(self.outlets.remove(&connection)),
            Action::Reply(ticket, reply) => {
                if let Some(waiting) = self.replies.remove(&ticket) {
                    // It may have given up since it last said.
                    let _ = waiting.send(reply);
                }
            }
            Action::Report(event) => (self.observer)(&event),
        }
    }
}

fn write(mut writer: Writer, commits: Receiver<Arc<Commit>>, mailbox: &Mailbox) {
    for commit in commits {
        let began = Instant::now();
        // A panic in the database would otherwise leave the engine waiting for ever.
        let written = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| writer.write(&commit)));
        let result = written.unwrap_or_else(|_| Err(StoreError::io("write", "the database failed")));
        mailbox.post(Message::Written(result, began.elapsed()));
    }
}
