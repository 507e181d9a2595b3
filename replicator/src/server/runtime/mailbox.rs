//! The way from every other thread and task to the engine.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tidepost_queues::{CommitNumber, Durable, StoreError};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Error;
use super::bells::Bells;
use super::connection::Outlet;
use super::engine::Opened;
use crate::server::core::{ConnectionId, Input, Reply, Ticket};
use crate::{Event, Status};

/// A larger write is taken in at once, so that it is copied while the disk is busy.
const SMALL_BYTES: usize = 4096;

pub(super) type ReplyTo = oneshot::Sender<Result<Reply, Error>>;
pub(super) type Look = Box<dyn FnOnce(Result<&Opened, Error>) + Send>;

pub(super) enum Message {
    Input(Input),
    /// An input with tickets, and where the reply to each goes.
    Request(Input, Vec<(Ticket, ReplyTo)>),
    /// Each comes with its barrier, which must be that of the same opening of the data.
    Look(Look, Option<(Ticket, ReplyTo)>),
    Status(oneshot::Sender<Status>, (Ticket, ReplyTo)),
    Connected(ConnectionId, Outlet, Input),
    /// The permit lets the connection read on.
    Received(Input, OwnedSemaphorePermit),
    /// From the writer of the `opening`th time that the data was opened.
    Writer {
        opening: u64,
        free_bytes: Option<u64>,
        written: Option<(Result<Durable<CommitNumber>, StoreError>, Duration)>,
    },
    Report(Event),
}

/// Each sender bounds what it has waiting here.
#[derive(Clone)]
pub(super) struct Mailbox {
    messages: Sender<Message>,
    pub(super) bells: Arc<Bells>,
}

impl Mailbox {
    pub(super) fn new() -> (Self, Receiver<Message>) {
        let (messages, receiver) = mpsc::channel();
        (Self { messages, bells: Arc::default() }, receiver)
    }

    /// If the engine has ended, the message is dropped, and whoever waits for its reply hears so.
    pub(super) fn post(&self, message: Message) {
        let is_urgent = !message.can_wait_for_a_commit();
        self.post_silently(message);
        self.bells.ring(is_urgent);
    }

    /// The sender must then run the engine, or ring.
    pub(super) fn post_silently(&self, message: Message) {
        let _ = self.messages.send(message);
    }
}

impl Message {
    /// Under load, waking the engine for each small write would cost more than handling it.
    fn can_wait_for_a_commit(&self) -> bool {
        let Self::Request(Input::Submit(group), _) = self else { return false };
        matches!(&group[..], [(_, only)] if only.records.body().len() <= SMALL_BYTES)
    }
}
