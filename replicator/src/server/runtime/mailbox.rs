//! The queue through which every other thread and task reaches the engine, which runs the
//! protocol's state machine. Callers' requests, frames from other servers and the results of disk
//! writes all arrive here.
//!
//! Messages are handled in the order in which they were posted. The queue has no bound of its own:
//! each sender limits what it has waiting. Posting also wakes a thread to run the engine, except
//! that a small write may wait until the disk sync in progress has ended.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tidepost_queues::{CommitNumber, DiskSpace, Durable, StoreError};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::connection::FrameSender;
use super::engine::OpenData;
use super::wakeups::{Urgency, Wakeups};
use crate::api::{Error, Event, Status};
use crate::server::core::{ConnectionId, Input, Reply, Ticket};

/// A submission up to this size can wait for the commit in progress. A larger one is taken in at
/// once, so that it is copied while the disk is busy.
const SMALL_BYTES: usize = 4096;

/// Where the reply to one ticket goes. A ticket is the number that pairs a request with its reply.
pub(super) type ReplyTo = oneshot::Sender<Result<Reply, Error>>;
/// A function that the engine calls on its state, or with the reason why the data is not open.
pub(super) type Query = Box<dyn FnOnce(Result<&OpenData, Error>) + Send>;

/// A request to be told when all that a query has seen is on disk. It travels in the query's
/// message, so that no reopening of the data can fall between the two.
pub(super) struct Barrier {
    pub(super) ticket: Ticket,
    pub(super) reply_to: ReplyTo,
}

/// The result of writing and syncing one commit.
pub(super) struct Written {
    pub(super) result: Result<Durable<CommitNumber>, StoreError>,
    pub(super) took: Duration,
}

/// What can be posted to the engine.
pub(super) enum Message {
    /// An input for the protocol that gets no reply.
    Input(Input),
    /// An input with tickets, and where the reply to each goes.
    Request(Input, Vec<(Ticket, ReplyTo)>),
    Query(Query, Option<Barrier>),
    Status(oneshot::Sender<Status>, Barrier),
    /// A new connection, the way to send on it, and the input that announces it.
    Connected(ConnectionId, FrameSender, Input),
    /// Frames from a connection. Dropping the permit lets that connection read on.
    Received(Input, OwnedSemaphorePermit),
    /// News from the writer thread.
    Writer {
        /// Which opening of the data the writer belongs to. News from an earlier one is ignored.
        opening: u64,
        /// The disk's size and free space, if they were just measured.
        space: Option<DiskSpace>,
        written: Option<Written>,
    },
    /// An event of the network layer, for the observer.
    Report(Event),
}

impl Message {
    /// Under load, waking the engine for each small submission would cost more than handling it.
    fn urgency(&self) -> Urgency {
        match self {
            Self::Request(Input::Submit(group), _) if matches!(&group[..], [(_, only)] if only.records.body().len() <= SMALL_BYTES) => {
                Urgency::AfterCommit
            }
            _ => Urgency::Now,
        }
    }
}

/// The sending end of the queue.
#[derive(Clone)]
pub(super) struct Mailbox {
    messages: Sender<Message>,
    pub(super) wakeups: Arc<Wakeups>,
}

impl Mailbox {
    /// Returns the mailbox, and the end from which the engine takes the messages.
    pub(super) fn new() -> (Self, Receiver<Message>) {
        let (messages, receiver) = mpsc::channel();
        (Self { messages, wakeups: Arc::default() }, receiver)
    }

    /// Posts a message. If the server has ended it is dropped, which closes any reply channel in
    /// it.
    pub(super) fn post(&self, message: Message) {
        let urgency = message.urgency();
        self.post_without_waking(message);
        self.wakeups.notify(urgency);
    }

    pub(super) fn post_input(&self, input: Input) {
        self.post(Message::Input(input));
    }

    /// Posts a message. The caller must then run the engine itself, or wake a thread that does.
    pub(super) fn post_without_waking(&self, message: Message) {
        let _ = self.messages.send(message);
    }
}
