//! A running member of a cluster, for a tokio program to embed.

mod founding;
mod joining;
mod lanes;
mod life;
mod links;
mod lives;
mod term;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tidepost_queues::{ServerFiles, StoreError};
use tidepost_wire::{Hash, MEMBER_PROTOCOLS, MemberName, SecretKey};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

pub use self::joining::{Welcome, join_cluster};
use self::life::Life;
use self::lives::Lives;
pub use self::term::Term;
pub(crate) use self::term::{Replication, Standing};
use crate::cluster::core::{Input, Request};
use crate::transport::Tls;
use crate::{ClusterEvent, ClusterStatus, Error, Event, MemberSettings, MemberState, Observer, RoleLog};

/// What a member is opened with.
#[non_exhaustive]
pub struct ClusterOptions {
    /// The server's data directory. If it is missing, it is made, and filled from the coordinator.
    pub data: PathBuf,
    /// The key that all members share. It is not the server's, and no peer sees it.
    pub key: SecretKey,
    pub settings: MemberSettings,
    pub log: Arc<dyn RoleLog>,
    /// Where the coordinator dials in. Without one, the member only reads the role log, and never claims the role.
    pub listener: Option<TcpListener>,
    pub observer: Observer,
}

impl ClusterOptions {
    /// With no listener and no observer.
    pub fn new(data: PathBuf, key: SecretKey, settings: MemberSettings, log: Arc<dyn RoleLog>) -> Self {
        Self { data, key, settings, log, listener: None, observer: Arc::new(|_| {}) }
    }
}

/// What outlasts each time that the member starts afresh.
struct Hub {
    data: PathBuf,
    key: SecretKey,
    tls: Tls,
    log: Arc<dyn RoleLog>,
    observer: Observer,
    runtime: Handle,
    settings: Mutex<MemberSettings>,
    life: Mutex<Option<Arc<Life>>>,
    /// What to say while there is no life.
    last_status: Mutex<ClusterStatus>,
    files: watch::Sender<Option<ServerFiles>>,
    /// A term that nobody has taken yet.
    term: Mutex<Option<Term>>,
    has_term: Notify,
    /// By the hash of their secrets, each with the end of its validity.
    invites: Mutex<HashMap<Hash, (MemberName, Instant)>>,
    is_stopping: watch::Sender<bool>,
    has_stopped: watch::Sender<bool>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn random<const BYTES: usize>() -> Result<[u8; BYTES], StoreError> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|error| StoreError::io("get random bytes", error))
}

impl Hub {
    fn report(&self, event: ClusterEvent) {
        (self.observer)(&Event::Cluster(event));
    }

    fn life(&self) -> Result<Arc<Life>, Error> {
        let life = lock(&self.life).clone();
        life.ok_or_else(|| Error::Declined("this member is starting, or its disk has failed; try again".into()))
    }

    fn status(&self) -> ClusterStatus {
        self.life().map_or_else(|_| lock(&self.last_status).clone(), |life| life.look(|member| member.status()))
    }

    fn fail(&self, cause: String) {
        let state = MemberState::Failed(cause.clone());
        if std::mem::replace(&mut lock(&self.last_status).state, state.clone()) != state {
            self.report(ClusterEvent::Failed(cause));
        }
    }
}

/// A handle to a running member. It stops when the last clone is dropped.
///
/// The member keeps its copy of the data up to date by itself. Whenever it becomes the coordinator,
/// [`Cluster::next_term`] gives the right to open a [`Node`](crate::Node) on that copy.
#[derive(Clone)]
pub struct Cluster(Arc<Owner>);

struct Owner(Arc<Hub>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.is_stopping.send_replace(true);
    }
}

impl Cluster {
    /// Opens the data directory, and stands by. A disk that fails later is opened again until it works.
    pub async fn open(options: ClusterOptions) -> Result<Self, Error> {
        let ClusterOptions { data, key, settings, log, listener, observer } = options;
        let tls = Tls::new(&key, MEMBER_PROTOCOLS).map_err(|error| StoreError::io("load the key into TLS", error))?;
        let hub = Arc::new(Hub {
            data,
            key,
            tls,
            log,
            observer,
            runtime: Handle::current(),
            last_status: ClusterStatus::unknown(&settings).into(),
            settings: settings.into(),
            life: Mutex::default(),
            files: watch::Sender::default(),
            term: Mutex::default(),
            has_term: Notify::new(),
            invites: Mutex::default(),
            is_stopping: watch::Sender::default(),
            has_stopped: watch::Sender::default(),
        });
        let mut lives = Lives::new(hub.clone(), listener.is_none());
        let first = lives.begin().await?;
        let listening = listener.map(|listener| tokio::spawn(links::listen(hub.clone(), listener)));
        tokio::spawn(lives.run(first, listening));
        Ok(Self(Arc::new(Owner(hub))))
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.0.0
    }

    /// Waits until this member is the coordinator and holds all that was ever acknowledged. It gives `None` once the
    /// member has stopped. It is safe to cancel.
    pub async fn next_term(&self) -> Option<Term> {
        let (hub, mut has_stopped) = (self.hub(), self.hub().has_stopped.subscribe());
        loop {
            if let Some(term) = lock(&hub.term).take() {
                return Some(term);
            }
            tokio::select! {
                () = hub.has_term.notified() => {}
                _ = has_stopped.wait_for(|has_stopped| *has_stopped) => return None,
            }
        }
    }

    pub fn status(&self) -> ClusterStatus {
        self.hub().status()
    }

    /// The server's files as they were last [shared](crate::Node::share), once this member has them. It follows the
    /// coordinator's changes while this member is a standby, and is up to date when a term is given.
    pub fn files(&self) -> watch::Receiver<Option<ServerFiles>> {
        self.hub().files.subscribe()
    }

    /// Takes the lease and the limits from these settings.
    pub fn configure(&self, settings: &MemberSettings) {
        lock(&self.hub().settings).take_limits(settings);
        if let Ok(life) = self.hub().life() {
            life.look(|member| member.configure(settings));
        }
    }

    /// Stops the server here, and gives the role to the member that is named, or to the first that is in sync.
    /// It gives that member's name. Only the coordinator can.
    pub async fn hand_over(&self, to: Option<MemberName>) -> Result<MemberName, Error> {
        self.hub().life()?.ask(Request::HandOver(to)).await?.ok_or(Error::Stopped)
    }

    /// Takes a member off the roster, and stops waiting for it. Only the coordinator can.
    pub async fn remove(&self, member: MemberName) -> Result<(), Error> {
        self.hub().life()?.ask(Request::Remove(member)).await.map(drop)
    }

    /// A coordinator first stops its server and hands over, for which it waits 3 s at most. The data directory is then free.
    pub async fn stop(&self) {
        let hub = self.hub();
        hub.is_stopping.send_replace(true);
        if let Ok(life) = hub.life() {
            life.tell(Input::Stop);
        }
        let _ = hub.has_stopped.subscribe().wait_for(|has_stopped| *has_stopped).await;
    }
}
