//! A running server, for a tokio program to embed.

mod backup;
mod bells;
mod bundles;
mod changes;
mod clock;
mod connection;
mod engine;
mod joining;
mod mailbox;
mod network;
mod operations;
mod queries;
mod state;
mod supervisor;
mod upkeep;
mod writer;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tidepost_queues::{ServerFiles, StoreError};
use tidepost_wire::{BundleError, DeltaId, SecretKey, StreamRef};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

pub use self::backup::BackupStream;
pub use self::bundles::{BundleExport, BundleImport};
pub use self::changes::Changes;
use self::changes::Watchers;
pub use self::joining::join;
use self::mailbox::{Mailbox, Message};
use self::network::Network;
use self::supervisor::Supervisor;
pub(crate) use self::writer::{spawn, start_tidying};
use crate::cluster::runtime::Standing;
use crate::server::core::{Input, Reply, Ticket, read_receipt};
use crate::transport::Tls;
use crate::{Applies, Event, Mode, Receipt, Refusal, RepairError, Settings, Status, Submission, Term};

/// Hears every [`Event`], one at a time. The protocol waits for it, so it must be quick.
pub type Observer = Arc<dyn Fn(&Event) + Send + Sync>;

/// Why a node could not do what it was asked.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The request may or may not have been carried out.
    #[error("the server has stopped; try again once it runs")]
    Stopped,
    /// The request may or may not have been carried out.
    #[error("the disk failed during the request, so its outcome is unknown: {0}")]
    Interrupted(String),
    /// The request may or may not have been carried out.
    #[error("this member has ceased to be its cluster's coordinator; try again at the new one")]
    Deposed,
    /// The request was not carried out. The node keeps trying to open its data again.
    #[error("the server cannot use its disk just now, so nothing was done: {cause}")]
    Unavailable { cause: String, disk_full: bool },
    #[error("{0}, or its copy here, was deleted or repaired during the read; read it anew")]
    Forgotten(StreamRef),
    #[error(
        "that cursor is of another server's feed, or a restore, a trim or a repair has taken away records that lay ahead of it; start again with none"
    )]
    VoidCursor,
    #[error("{0} has no state here: it does not exist, is not copied here, or was created with no Apply")]
    NoState(StreamRef),
    #[error(
        "the state of {stream} stands at version {version}, short of its records; it catches up after a start with an Apply of the stream's name that takes them"
    )]
    StateBehind { stream: StreamRef, version: u64 },
    #[error(transparent)]
    Repair(#[from] RepairError),
    /// Nothing was done. It gives the cause and the remedy.
    #[error("{0}")]
    Declined(String),
    #[error(transparent)]
    Bundle(#[from] BundleError),
}

/// What a node is opened with.
#[non_exhaustive]
pub struct Options {
    /// Made if it is missing.
    pub data: PathBuf,
    /// Whether `data` was made before. If so, and it is missing, the node knows that it has lost what it held.
    pub data_was_made: bool,
    /// Peers pin its public half, so it must be the same at every start, or have been [rotated](SecretKey::rotated) to.
    pub key: SecretKey,
    pub settings: Settings,
    /// The rules that streams may be created with.
    pub applies: Applies,
    pub mode: Mode,
    /// Where peers dial in. Without one, the node only dials out.
    pub listener: Option<TcpListener>,
    pub observer: Observer,
    /// For the coordinator of a [`Cluster`](crate::Cluster) that has `data` open. The node ends when the term does.
    pub term: Option<Term>,
}

impl Options {
    /// To serve, with no listener, no observer and no `Apply`.
    pub fn new(data: PathBuf, key: SecretKey, settings: Settings) -> Self {
        Self {
            data,
            data_was_made: false,
            key,
            settings,
            applies: Applies::new(),
            mode: Mode::Serve,
            listener: None,
            observer: Arc::new(|_| {}),
            term: None,
        }
    }
}

/// A handle to a running server. It stops when the last clone is dropped.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    mailbox: Mailbox,
    tickets: AtomicU64,
    watchers: Watchers,
    standing: Option<Standing>,
    first_status: Option<Status>,
    reopening: watch::Receiver<Option<Status>>,
    ended: watch::Receiver<Option<Result<(), Error>>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.mailbox.post(Message::Input(Input::Stop));
    }
}

impl Node {
    /// Opens the data directory and starts the protocol. Queues left by the last run begin to drain.
    ///
    /// A node that serves outlives a full or failing disk: it acknowledges nothing meanwhile, and
    /// goes on by itself. [`Node::status`] tells how it is.
    pub async fn open(mut options: Options) -> Result<Self, Error> {
        let tls = Tls::for_peers(&options.key).map_err(|error| StoreError::io("load the key into TLS", error))?;
        let ((mailbox, inbox), (end, ended)) = (Mailbox::new(), watch::channel(None));
        let network = Network::new(
            Handle::current(),
            tls,
            mailbox.clone(),
            options.settings.clone(),
            options.key.lineage().clone(),
        );
        let (listener, standing) = (options.listener.take(), options.term.as_ref().map(Term::standing));
        if let Some(term) = &options.term {
            let mailbox = mailbox.clone();
            tokio::spawn(term.on_ending(move || mailbox.post(Message::Input(Input::Stop))));
        }
        let mut supervisor = Supervisor::new(options, network.clone(), (mailbox.clone(), inbox));
        let (opened, supervisor) = blocking(move || Ok((supervisor.open_first()?, supervisor))).await?;

        let (first_status, reopening) = (supervisor.first_status.clone(), supervisor.reopening.subscribe());
        let watchers = supervisor.watchers.clone();
        let listening = listener.map(|listener| tokio::spawn(network.listen(listener)));
        writer::spawn("protocol", move || {
            let result = supervisor.run(opened);
            listening.inspect(|task| task.abort());
            end.send_replace(Some(result));
        })?;
        Ok(Self(Arc::new(Inner { mailbox, tickets: 0.into(), watchers, standing, first_status, reopening, ended })))
    }

    /// Submits a delta. Once it has a receipt, it is on disk and will get exactly one outcome.
    pub async fn submit(&self, submission: Submission) -> Result<Result<Receipt, Refusal>, Error> {
        Ok(self.submit_all(vec![submission]).await?.map(|mut receipts| receipts.swap_remove(0)))
    }

    /// Submits deltas in this order, with none of anyone else's between them. This server accepts
    /// all or none; the host then judges each by itself.
    pub async fn submit_all(&self, submissions: Vec<Submission>) -> Result<Result<Vec<Receipt>, Refusal>, Error> {
        let submit =
            |tickets: Range<u64>, submissions: Vec<_>| Input::Submit(tickets.map(Ticket).zip(submissions).collect());
        let mut receipts = Vec::with_capacity(submissions.len());
        for reply in self.request(submissions.len(), |tickets| submit(tickets, submissions)).await? {
            match reply {
                Reply::Receipt(receipt) => receipts.push(receipt),
                Reply::Refused(refusal) => return Ok(Err(refusal)),
                _ => return Err(Error::Stopped),
            }
        }
        Ok(Ok(receipts))
    }

    /// The receipt of a delta that was submitted here or is hosted here, once it is settled or
    /// `wait` has passed.
    pub async fn receipt(&self, id: DeltaId, wait: Duration) -> Result<Option<Receipt>, Error> {
        match self.ask(|ticket| Input::Watch(ticket, id, wait)).await? {
            Reply::Receipt(receipt) => Ok(Some(receipt)),
            Reply::Archived => self.view().await.map(|rows| blocking(move || read_receipt(&rows, id)))?.await,
            _ => Ok(None),
        }
    }

    /// Replaces the peers and limits. The name stays. What is queued for a peer that is left out
    /// stays on disk, and goes on if it is added again.
    pub async fn configure(&self, settings: Settings) -> Result<(), Error> {
        match self.tell(Input::Configure(Box::new(settings))).await {
            // The next opening uses them.
            Err(Error::Unavailable { .. } | Error::Interrupted(_)) => Ok(()),
            result => result,
        }
    }

    /// In a cluster, gives the other members these files. They have them once this has returned.
    pub async fn share(&self, files: ServerFiles) -> Result<(), Error> {
        self.check_writable().await?;
        self.tell(Input::Share(files)).await
    }

    /// False if this is a cluster's coordinator that may have been replaced. Its writes would then fail, but what it
    /// reads might be out of date.
    pub fn is_serving(&self) -> bool {
        self.0.standing.as_ref().is_none_or(Standing::is_serving)
    }

    /// Answers whoever waits, ends the links and records a clean exit. The data directory is
    /// then free.
    pub async fn stop(&self) -> Result<(), Error> {
        self.0.mailbox.post(Message::Input(Input::Stop));
        self.ended().await
    }

    /// Waits until the node has stopped, and gives the failure that stopped it, if one did.
    pub async fn ended(&self) -> Result<(), Error> {
        let mut ended = self.0.ended.clone();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Err(Error::Stopped))
    }

    async fn tell(&self, input: Input) -> Result<(), Error> {
        self.0.mailbox.post(Message::Input(input));
        self.barrier().await
    }

    /// Waits until all that the node has shown so far is on disk.
    async fn barrier(&self) -> Result<(), Error> {
        self.ask(Input::Barrier).await.map(drop)
    }

    async fn ask(&self, input: impl FnOnce(Ticket) -> Input) -> Result<Reply, Error> {
        self.request(1, |tickets| input(Ticket(tickets.start))).await?.pop().ok_or(Error::Stopped)
    }

    /// Gives an input with this many tickets, and waits for the reply to each.
    async fn request(&self, count: usize, input: impl FnOnce(Range<u64>) -> Input) -> Result<Vec<Reply>, Error> {
        let first = self.0.tickets.fetch_add(count as u64, Ordering::Relaxed);
        let tickets = first..first + count as u64;
        let (senders, receivers): (Vec<_>, Vec<_>) = tickets.clone().map(|_| oneshot::channel()).unzip();
        let mailbox = &self.0.mailbox;
        mailbox.post(Message::Request(input(tickets.clone()), tickets.clone().map(Ticket).zip(senders).collect()));
        let mut unanswered = Unanswered { mailbox, tickets };
        let mut replies = Vec::with_capacity(receivers.len());
        for receiver in receivers {
            replies.push(receiver.await.map_err(|_| Error::Stopped)??);
            unanswered.tickets.start += 1;
        }
        Ok(replies)
    }
}

/// Tells the engine when a caller gives up, so that a rejection becomes a dead letter.
struct Unanswered<'a> {
    mailbox: &'a Mailbox,
    tickets: Range<u64>,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.tickets.clone().for_each(|ticket| self.mailbox.post(Message::Input(Input::Cancel(Ticket(ticket)))));
    }
}

/// Runs disk work away from the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, Error> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(|error| StoreError::io("read the data directory", error))??)
}
