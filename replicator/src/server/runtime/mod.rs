//! A running server, for a tokio program to embed: the threads, sockets and clocks around the
//! protocol, which is the state machine in `server::core`.
//!
//! [`Node`] is the public handle. Its methods never touch the protocol's state: they post a message
//! to the `Mailbox` and wait for the reply. A write is answered only once it is synced to disk.
//! This file has the handle's life cycle, the submitting of *deltas* (atomic writes to a stream),
//! and the helpers that send requests.
//!
//! - `queries`, `state`, `changes`, `lamport`, `backup`: the methods that only read.
//! - `read_cache`: what those can give without waiting for the protocol.
//! - `operations`, `upkeep`, `bundles`, `joining`: the methods for an operator.
//! - `mailbox`, `engine`, `writer`, `wakeups`: run the protocol, and sync its transactions.
//! - `supervisor`: opens the data directory, and opens it again after a failure of the disk.
//! - `scrub`: reads everything in the background, and mends damage from a peer.
//! - `network`, `connection`, `clock`, `threads`: sockets, time, and work that blocks.
//! - `options`, `term`: what a node is opened with, and its hook for running in a cluster.

mod backup;
mod bundles;
mod changes;
mod clock;
mod connection;
mod engine;
mod joining;
mod lamport;
mod mailbox;
mod network;
mod operations;
mod options;
mod queries;
mod read_cache;
mod scrub;
mod state;
mod supervisor;
mod term;
mod threads;
mod upkeep;
mod wakeups;
mod writer;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tidepost_queues::{ServerFiles, StoreError};
use tidepost_wire::DeltaId;
use tokio::sync::{oneshot, watch};

pub use self::backup::BackupStream;
pub use self::bundles::{BundleExport, BundleImport};
pub use self::changes::Changes;
use self::changes::Watchers;
pub use self::joining::join;
pub use self::lamport::LamportMerge;
use self::mailbox::{Mailbox, Message};
use self::network::Network;
pub use self::options::Options;
use self::read_cache::ReadCache;
use self::scrub::{Scrub, ScrubResults};
use self::supervisor::Supervisor;
pub use self::term::Term;
pub(crate) use self::term::{Coordinator, TermOrders, TermStage};
pub(crate) use self::threads::{blocking, catch_database_panic, spawn, start_maintenance};
use crate::api::{Error, Receipt, Refusal, Settings, Status, Submission};
use crate::server::core::{Input, Mode, Reply, Ticket, read_receipt};
use crate::transport::Tls;

/// A handle to a running server. Clones share the server, which stops when the last is dropped.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

/// What the clones of a [`Node`] share.
struct Inner {
    mailbox: Mailbox,
    /// The next ticket. A ticket pairs a request with its reply, and is never used twice.
    next_ticket: AtomicU64,
    watchers: Watchers,
    read_cache: ReadCache,
    scrub: Arc<ScrubResults>,
    /// The cluster member that runs this server, if it is in a cluster.
    coordinator: Option<Arc<dyn Coordinator>>,
    /// The status just after the data was first opened, if it could be.
    first_status: Option<Status>,
    /// The last known status while the data is being opened again, and `None` at other times.
    reopening: watch::Receiver<Option<Status>>,
    /// How the server ended, or `None` while it runs.
    ended: watch::Receiver<Option<Result<(), Error>>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.mailbox.post_input(Input::Stop);
    }
}

impl Node {
    /// Opens the data directory and starts the protocol. Queues left from before begin to drain.
    ///
    /// A node that serves outlives a full or failing disk. It acknowledges nothing meanwhile, and
    /// resumes by itself. [`Node::status`] reports its health.
    pub async fn open(mut options: Options) -> Result<Self, Error> {
        let tls = Tls::for_peers(&options.key)
            .map_err(|error| StoreError::io("load the key into TLS", error))?;
        let (mailbox, inbox) = Mailbox::new();
        let network = Network::new(
            tls,
            mailbox.clone(),
            options.settings.clone(),
            options.key.lineage().clone(),
        );
        let listener = options.listener.take();
        let coordinator = options.term.as_ref().map(Term::coordinator);
        if let Some(term) = &options.term {
            let mailbox = mailbox.clone();
            tokio::spawn(term.relay_orders(move |order| mailbox.post_input(order)));
        }
        let scrubbed = (options.mode == Mode::Serve)
            .then(|| (options.data.clone(), options.settings.scrub_every));
        let mut supervisor = Supervisor::new(options, network.clone(), mailbox.clone(), inbox);
        let (opened, supervisor) =
            blocking(move || Ok((supervisor.open_first()?, supervisor))).await?;

        let first_status = supervisor.first_status.clone();
        let reopening = supervisor.reopening.subscribe();
        let watchers = supervisor.watchers.clone();
        let read_cache = supervisor.read_cache.clone();
        let listening = listener.map(|listener| tokio::spawn(network.listen(listener)));
        let (end, ended) = watch::channel(None);
        spawn("protocol", move || {
            let result = supervisor.run(opened);
            if let Some(task) = listening {
                task.abort();
            }
            end.send_replace(Some(result));
        })?;
        let next_ticket = AtomicU64::new(0);
        let node = Self(Arc::new(Inner {
            mailbox,
            next_ticket,
            watchers,
            read_cache,
            scrub: Arc::default(),
            coordinator,
            first_status,
            reopening,
            ended,
        }));
        if let Some((data, every)) = scrubbed {
            Scrub::start(&node, data, every).await;
        }
        Ok(node)
    }

    /// Submits a delta. Once it has a receipt, it is on disk and will get exactly one outcome.
    /// After a [`Refusal`] nothing of it is queued.
    pub async fn submit(&self, submission: Submission) -> Result<Result<Receipt, Refusal>, Error> {
        Ok(self.submit_all(vec![submission]).await?.map(|mut receipts| receipts.swap_remove(0)))
    }

    /// Submits deltas in this order, with no other caller's between them, and returns a receipt for
    /// each. This server accepts all or none. The host then judges each by itself.
    pub async fn submit_all(
        &self,
        submissions: Vec<Submission>,
    ) -> Result<Result<Vec<Receipt>, Refusal>, Error> {
        let count = submissions.len();
        let submit =
            |tickets: Range<u64>| Input::Submit(tickets.map(Ticket).zip(submissions).collect());
        let mut receipts = Vec::with_capacity(count);
        for reply in self.request_many(count, submit).await? {
            match reply {
                Reply::Receipt(receipt) => receipts.push(receipt),
                Reply::Refused(refusal) => return Ok(Err(refusal)),
                _ => return Err(Error::Stopped),
            }
        }
        Ok(Ok(receipts))
    }

    /// Returns the receipt of a delta once it has an outcome, or once `wait` has passed. It is
    /// `None` unless the delta was submitted here or is hosted here.
    pub async fn receipt(&self, id: DeltaId, wait: Duration) -> Result<Option<Receipt>, Error> {
        match self.request(|ticket| Input::Watch(ticket, id, wait)).await? {
            Reply::Receipt(receipt) => Ok(Some(receipt)),
            // Reading the archive's files is slow, so it is done outside the engine.
            Reply::Archived => {
                let rows = self.view().await?;
                blocking(move || read_receipt(&rows, id)).await
            }
            _ => Ok(None),
        }
    }

    /// Replaces the peers and limits. The server's name stays. What is queued for a peer that is
    /// left out stays on disk, and is sent if the peer is added again.
    pub async fn configure(&self, settings: Settings) -> Result<(), Error> {
        self.apply_lasting(Input::Configure(Box::new(settings))).await
    }

    /// In a cluster, replicates these files to the other members. Every in-sync member has them
    /// once this has returned.
    pub async fn share(&self, files: ServerFiles) -> Result<(), Error> {
        self.check_writable().await?;
        self.apply(Input::Share(files)).await
    }

    /// Returns false if this is a cluster's coordinator that may have been replaced. Its writes
    /// would then fail, and what it reads might be out of date. A single server always returns
    /// true.
    pub fn is_serving(&self) -> bool {
        self.0.coordinator.as_ref().is_none_or(|coordinator| coordinator.is_serving())
    }

    /// Answers the callers that wait, ends the links and records a clean exit. The data directory
    /// is then free.
    pub async fn stop(&self) -> Result<(), Error> {
        self.0.mailbox.post_input(Input::Stop);
        self.ended().await
    }

    /// Waits until the node has stopped, and returns the failure that stopped it, if one did.
    pub async fn ended(&self) -> Result<(), Error> {
        let mut ended = self.0.ended.clone();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Err(Error::Stopped))
    }

    /// Fails if the data is open only for reading, because the disk is too full for any write.
    async fn check_writable(&self) -> Result<(), Error> {
        if self.read_unsynced(|data| Ok(data.awaits_space)).await? {
            return Err(disk_full("it is full; free some space"));
        }
        Ok(())
    }

    /// Gives the protocol an input that has no reply, and waits until its effect is on disk.
    async fn apply(&self, input: Input) -> Result<(), Error> {
        self.0.mailbox.post_input(input);
        self.barrier().await
    }

    /// Applies an input that the supervisor remembers. A failure of the disk is then no error,
    /// because the next opening of the data uses the input.
    async fn apply_lasting(&self, input: Input) -> Result<(), Error> {
        match self.apply(input).await {
            Err(Error::Unavailable { .. } | Error::Interrupted(_)) => Ok(()),
            result => result,
        }
    }

    /// Waits until all that the protocol has done so far is on disk.
    async fn barrier(&self) -> Result<(), Error> {
        self.request(Input::Barrier).await?;
        Ok(())
    }

    /// Gives the protocol an input with a new ticket, and waits for the reply.
    async fn request(&self, input: impl FnOnce(Ticket) -> Input) -> Result<Reply, Error> {
        let mut replies = self.request_many(1, |tickets| input(Ticket(tickets.start))).await?;
        replies.pop().ok_or(Error::Stopped)
    }

    /// Gives the protocol an input with `count` new tickets, and waits for the reply to each.
    async fn request_many(
        &self,
        count: usize,
        input: impl FnOnce(Range<u64>) -> Input,
    ) -> Result<Vec<Reply>, Error> {
        let tickets = self.take_tickets(count as u64);
        let (senders, receivers): (Vec<_>, Vec<_>) =
            tickets.clone().map(|_| oneshot::channel()).unzip();
        let mailbox = &self.0.mailbox;
        mailbox.post(Message::Request(
            input(tickets.clone()),
            tickets.clone().map(Ticket).zip(senders).collect(),
        ));
        let mut unanswered = CancelOnDrop { mailbox, tickets };
        let mut replies = Vec::with_capacity(receivers.len());
        for receiver in receivers {
            replies.push(receiver.await.map_err(|_| Error::Stopped)??);
            unanswered.tickets.start += 1;
        }
        Ok(replies)
    }

    fn take_tickets(&self, count: u64) -> Range<u64> {
        let first = self.0.next_ticket.fetch_add(count, Ordering::Relaxed);
        first..first + count
    }
}

/// The error for a request that was not carried out because the disk is full.
fn disk_full(cause: impl ToString) -> Error {
    Error::Unavailable { cause: cause.to_string(), disk_full: true }
}

/// Tells the protocol when a caller stops waiting. A rejection that nobody waits for must be kept
/// for an operator as a dead letter, or it would be lost.
struct CancelOnDrop<'a> {
    mailbox: &'a Mailbox,
    /// The tickets that have had no reply.
    tickets: Range<u64>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        for ticket in self.tickets.clone() {
            self.mailbox.post_input(Input::Cancel(Ticket(ticket)));
        }
    }
}
