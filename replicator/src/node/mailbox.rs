//! The way from every other thread and task to the one that runs the protocol.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tidepost_queues::{CommitNumber, Durable, StoreError};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Error;
use super::connection::Outlet;
use super::engine::Opened;
use crate::protocol::{ConnectionId, Input, Reply, Ticket};
use crate::{Event, Status};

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
