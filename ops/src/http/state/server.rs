//! An open node with its configuration: what the API's handlers work on, whether they were reached
//! over HTTP or by a command on a stopped server.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, ensure};
use tidepost_replicator::{Mode, Node, Observer, Options, PeerSettings, Status, Term};
use tidepost_wire::{SecretKey, ServerName};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::elections::Elections;
use super::pipelines::Pipelines;
use super::read_budget::Answers;
use crate::base::home::{Home, Lock};
use crate::base::user::as_invoker;
use crate::cluster::{Member, files};
use crate::config::{self, Config, Listen, Override};
use crate::findings;
use crate::schema::{PeerChange, StatusBody};

pub(crate) struct Server {
    pub(crate) node: Node,
    pub(crate) home: Home,
    mode: Mode,
    /// The member that has opened it, as its cluster's coordinator.
    pub(crate) member: Option<Arc<Member>>,
    pub(crate) observer: Observer,
    /// What request bodies may still take, in bytes.
    pub(crate) body_memory: Arc<Semaphore>,
    pub(crate) answers: Answers,
    pub(crate) pipelines: Pipelines,
    pub(crate) elections: Elections,
    pub(crate) overrides: Vec<Override>,
    /// As it was last written to `server.key`. A rotation holds it until the node has it too.
    pub(crate) key: tokio::sync::Mutex<SecretKey>,
    config: RwLock<Arc<Config>>,
    /// Reloads take turns, so that an older file cannot be put in force after a newer one.
    reloading: tokio::sync::Mutex<()>,
    /// Last, so that it is lifted after the node has let go of the data.
    _lock: Arc<Lock>,
}

/// All that is needed to open a server, with the right to do so.
pub(crate) struct Opening {
    pub(crate) home: Home,
    pub(crate) lock: Arc<Lock>,
    pub(crate) config: Config,
    pub(crate) overrides: Vec<Override>,
    pub(crate) mode: Mode,
    pub(crate) listener: Option<TcpListener>,
    pub(crate) observer: Observer,
    pub(crate) term: Option<(Arc<Member>, Term)>,
}

impl Opening {
    /// With no listener, and nobody to tell of events.
    pub(crate) fn for_command(home: Home, lock: Arc<Lock>, config: Config, mode: Mode) -> Self {
        let (overrides, observer) = (Vec::new(), Arc::new(|_: &_| {}));
        Self { home, lock, config, overrides, mode, listener: None, observer, term: None }
    }
}

/// The bodies of all requests that have not been answered.
pub(crate) const BODIES_BYTES: usize = 256 << 20;
/// The connections that may wait to be accepted.
const BACKLOG: u32 = 1024;
const STOPPED_MEMBER: &str = "this is a stopped member of a cluster, whose data and shared settings only the coordinator may \
                              change; start it, or run the command on a member that is running";

impl Server {
    pub(crate) async fn open(opening: Opening) -> Result<Arc<Self>> {
        let Opening { home, lock, config, overrides, mode, listener, observer, term } = opening;
        let (member, term) = term.unzip();
        if config.cluster.is_some() && term.is_none() {
            ensure!(mode == Mode::Inspect, STOPPED_MEMBER);
            block_in_place(|| files::check_has_copy(&home))?;
        }
        let key = home.key()?;
        let mut options = Options::new(home.data(), key.clone(), config.node.clone());
        (options.mode, options.listener, options.observer) = (mode, listener, observer.clone());
        let was_made = home.made_file().exists();
        (options.data_was_made, options.term) = (was_made, term);
        let body_memory = Arc::new(Semaphore::new(BODIES_BYTES));
        let (node, config) = (Node::open(options).await?, RwLock::new(Arc::new(config)));
        // On a full disk the next opening tries again.
        if !was_made
            && node.status_at_start().is_some()
            && let Err(why) = home.note_data_made()
        {
            tracing::warn!("until the next start, a loss of data/ would pass for a first start: {why:#}");
        }
        Ok(Arc::new(Self {
            node,
            home,
            mode,
            member,
            observer,
            body_memory,
            answers: Answers::new(),
            pipelines: Pipelines::default(),
            elections: Elections::default(),
            overrides,
            key: key.into(),
            config,
            reloading: Default::default(),
            _lock: lock,
        }))
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn describe(&self, status: &Status) -> StatusBody {
        let (is_running, config) = (self.mode == Mode::Serve, self.config());
        let mut findings = findings::of(status, &config.node, is_running, &self.home.evidence());
        if self.is_stopped_member() {
            findings.extend(findings::of_stopped_member(files::kept_aside(&self.home)));
            findings.sort_by_key(|finding| finding.level);
        }
        let body = StatusBody::new(status, &config.node, is_running, findings);
        match &self.member {
            Some(member) => body.within(member.describe()),
            // The copy of a coordinator that runs looks like that of one which has crashed.
            None if self.is_stopped_member() => {
                StatusBody { last_exit: body.last_exit.filter(|exit| exit == "clean"), ..body }
            }
            None => body,
        }
    }

    fn is_stopped_member(&self) -> bool {
        self.member.is_none() && self.config().cluster.is_some()
    }

    /// Fails where a change of the configuration would not last.
    pub(crate) fn check_may_edit(&self) -> Result<()> {
        ensure!(!self.is_stopped_member(), STOPPED_MEMBER);
        Ok(())
    }

    /// The peers in force: with those that have joined, and with the keys that they have rotated to.
    /// While the data cannot be opened, they are those of the configuration.
    pub(crate) async fn peers(&self) -> BTreeMap<ServerName, PeerSettings> {
        self.node.settings().await.map_or_else(|_| self.config().node.peers.clone(), |settings| settings.peers)
    }

    /// Writes the peers that have joined by an invite into the file, where they outlive `data/` and can be edited.
    pub(crate) async fn adopt_guests(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        // Not all that the file lacks: a peer that an operator has deleted there is in force until the next reload.
        let (mut guests, given) = (self.peers().await, self.config());
        guests.retain(|name, _| !given.node.peers.contains_key(name));
        for (name, guest) in &guests {
            block_in_place(|| config::adopt_peer(&self.home, &PeerChange::of_guest(name, guest)))
                .with_context(|| format!("{name} has joined, and is a peer only in data/"))?;
        }
        if guests.is_empty() { Ok(()) } else { self.put_in_force().await }
    }

    /// Removes a peer that has joined and is not in the file.
    pub(crate) async fn dismiss(&self, name: &ServerName) -> Result<(), tidepost_replicator::Error> {
        let _turn = self.reloading.lock().await;
        self.node.dismiss(name.clone()).await
    }

    /// Puts the file in force, apart from the listeners. If it is bad, nothing changes.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        self.put_in_force().await
    }

    async fn put_in_force(&self) -> Result<()> {
        let text = self.home.read_config()?;
        let new = Config::parse(&self.home.config, &text, &self.overrides)?.after(&self.config())?;
        if let Some(member) = &self.member {
            member.share_config(&self.node, &new, text).await?;
        }
        self.node.configure(new.node.clone()).await?;
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(new);
        Ok(())
    }
}

/// Listens where `setting` says, if it says to.
pub(crate) fn bind(setting: &str, Listen(address): Listen) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // A port below 1024 may need root.
        as_invoker(|| socket.bind(address))?;
        socket.listen(BACKLOG)
    };
    listen().map(Some).with_context(|| format!("could not listen on {address}; stop what uses it, or change {setting}"))
}
