//! A running server, for a tokio program to embed.

mod engine;
mod network;
mod queries;
mod tls;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use tidepost_queues::{LocalDisk, StoreError};
use tidepost_wire::{DeltaId, SecretKey, ServerName};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use self::engine::{Clock, Engine, Mailbox, Message};
use self::network::Network;
use self::tls::Tls;
use crate::protocol::{Core, Input, Reply, Ticket};
use crate::{Event, Mode, Receipt, Refusal, Settings, Submission};

/// Hears every [`Event`], on the protocol's thread, so it must be quick.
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
}

/// What a node is opened with.
#[non_exhaustive]
pub struct Options {
    /// Made if it is missing.
    pub data: PathBuf,
    pub key: SecretKey,
    pub settings: Settings,
    pub mode: Mode,
    /// Where peers dial in. Without one, the node only dials out.
    pub listener: Option<TcpListener>,
    pub observer: Observer,
}

impl Options {
    /// To serve, with no listener and no observer.
    pub fn new(data: PathBuf, key: SecretKey, settings: Settings) -> Self {
        Self { data, key, settings, mode: Mode::Serve, listener: None, observer: Arc::new(|_| {}) }
    }
}

/// A handle to a running server. It stops when the last clone is dropped.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    mailbox: Mailbox,
    disk: Arc<LocalDisk>,
    tickets: AtomicU64,
    ended: watch::Receiver<Option<Result<(), Error>>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.mailbox.post(Message::Input(Input::Stop));
    }
}

impl Node {
    /// Opens the data directory and starts the protocol. Queues left by the last run begin to drain.
    pub async fn open(options: Options) -> Result<Self, Error> {
        let Options { data, key, settings, mode, listener, observer } = options;
        let tls = Tls::new(&key).map_err(|error| StoreError::io("load the key into TLS", error))?;
        let (mut seed, clock) = ([0; 32], Clock::start());
        getrandom::fill(&mut seed).map_err(|error| StoreError::io("get random bytes", error))?;
        let (disk, core) = blocking(move || {
            let disk = Arc::new(LocalDisk::open(&data)?);
            Ok((disk.clone(), Core::open(disk, key, settings, mode, seed, clock.now())?))
        })
        .await?;

        let ((mailbox, inbox), (end, ended)) = (Mailbox::new(), watch::channel(None));
        let network = Network::new(Handle::current(), tls, mailbox.clone());
        let listening = listener.map(|listener| tokio::spawn(network.clone().listen(listener)));
        let engine = Engine::new(core, clock, network, observer);
        let node = Self(Arc::new(Inner { mailbox: mailbox.clone(), disk: disk.clone(), tickets: 0.into(), ended }));
        let run = move || {
            let result = engine.run(disk, &mailbox, &inbox);
            listening.inspect(|task| task.abort());
            end.send_replace(Some(result.map_err(Error::from)));
        };
        thread::Builder::new()
            .name("protocol".into())
            .spawn(run)
            .map_err(|error| StoreError::io("start a thread", error))?;
        Ok(node)
    }

    /// Submits a delta. Once it has a receipt, it is on disk and will get exactly one outcome.
    pub async fn submit(&self, submission: Submission) -> Result<Result<Receipt, Refusal>, Error> {
        self.submit_all(vec![submission]).await?.pop().ok_or(Error::Stopped)
    }

    /// Submits deltas in this order, with none of anyone else's between them.
    pub async fn submit_all(&self, submissions: Vec<Submission>) -> Result<Vec<Result<Receipt, Refusal>>, Error> {
        let replies = self.request(submissions, Input::Submit).await?;
        let answers = replies.into_iter().map(|reply| match reply {
            Reply::Receipt(receipt) => Ok(Ok(receipt)),
            Reply::Refused(refusal) => Ok(Err(refusal)),
            Reply::Unknown | Reply::Synced => Err(Error::Stopped),
        });
        answers.collect()
    }

    /// The receipt of a delta that was submitted here or is hosted here, once it is settled or
    /// `wait` has passed.
    pub async fn receipt(&self, id: DeltaId, wait: Duration) -> Result<Option<Receipt>, Error> {
        match self.request(vec![id], |ticket, id| Input::Watch(ticket, id, wait)).await?.pop() {
            Some(Reply::Receipt(receipt)) => Ok(Some(receipt)),
            _ => Ok(None),
        }
    }

    /// Replaces the peers and limits. The name stays.
    pub async fn configure(&self, settings: Settings) -> Result<(), Error> {
        self.tell(Input::Configure(Box::new(settings))).await
    }

    /// Stops or resumes applying, across restarts too. Queueing and acking go on.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        self.tell(Input::Pause(paused)).await
    }

    /// Ends the wait for the next dial or resend, of one peer or of all.
    pub async fn retry(&self, peer: Option<ServerName>) -> Result<(), Error> {
        self.tell(Input::Retry(peer)).await
    }

    /// Answers whoever waits, ends the links and records a clean exit. The data directory is free
    /// once every clone of the node has been dropped.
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
        self.request(vec![()], |ticket, ()| Input::Barrier(ticket)).await.map(drop)
    }

    async fn request<T>(&self, items: Vec<T>, input: impl Fn(Ticket, T) -> Input) -> Result<Vec<Reply>, Error> {
        let first = self.0.tickets.fetch_add(items.len() as u64, Ordering::Relaxed);
        let mut unanswered = Unanswered { mailbox: &self.0.mailbox, tickets: first..first + items.len() as u64 };
        let (requests, receivers): (_, Vec<_>) = (unanswered.tickets.clone().map(Ticket).zip(items))
            .map(|(ticket, item)| {
                let (sender, receiver) = oneshot::channel();
                ((ticket, input(ticket, item), sender), receiver)
            })
            .unzip();
        self.0.mailbox.post(Message::Requests(requests));
        let mut replies = Vec::with_capacity(receivers.len());
        for receiver in receivers {
            replies.push(receiver.await.map_err(|_| Error::Stopped)?);
            unanswered.tickets.start += 1;
        }
        Ok(replies)
    }
}

/// Tells the engine when a caller gives up, so that a rejection becomes a dead letter.
struct Unanswered<'a> {
    mailbox: &'a Mailbox,
    tickets: std::ops::Range<u64>,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.tickets.clone().for_each(|ticket| self.mailbox.post(Message::Input(Input::Cancel(Ticket(ticket)))));
    }
}

/// Runs disk work away from the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, Error> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(|error| StoreError::io("read the data directory", error))??)
}
