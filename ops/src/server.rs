//! An open node with its configuration: what the API's handlers work on, whether they were reached
//! over HTTP or by a command on a stopped server.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, ensure};
use tidepost_replicator::{Mode, Node, Observer, Options, PeerSettings, Status};
use tidepost_wire::{SecretKey, ServerName};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use crate::api::shapes::{PeerChange, StatusBody};
use crate::api::{Answers, Elections, Pipelines};
use crate::config::{self, Config, Listen, Override};
use crate::findings;
use crate::home::{Home, Lock};

pub(crate) struct Server {
    pub(crate) node: Node,
    pub(crate) home: Home,
    mode: Mode,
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
    _lock: Lock,
}

/// All that is needed to open a server, with the right to do so.
pub(crate) struct Opening {
    pub(crate) home: Home,
    pub(crate) lock: Lock,
    pub(crate) config: Config,
    pub(crate) overrides: Vec<Override>,
    pub(crate) mode: Mode,
    pub(crate) listener: Option<TcpListener>,
    pub(crate) observer: Observer,
}

impl Server {
    pub(crate) async fn open(opening: Opening) -> Result<Arc<Self>> {
        let Opening { home, lock, config, overrides, mode, listener, observer } = opening;
        let key = home.key()?;
        let mut options = Options::new(home.data(), key.clone(), config.node.clone());
        (options.mode, options.listener, options.observer) = (mode, listener, observer.clone());
        let was_made = home.made_file().exists();
        options.data_was_made = was_made;
        let body_memory = Arc::new(Semaphore::new(crate::api::BODIES_BYTES));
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
        let (is_running, settings) = (self.mode == Mode::Serve, &self.config().node);
        StatusBody::new(status, settings, is_running, findings::of(status, settings, is_running, &self.home.evidence()))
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

    /// Puts the file in force, apart from the listeners and the log's format. If it is bad, nothing changes.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        self.put_in_force().await
    }

    async fn put_in_force(&self) -> Result<()> {
        let (old, mut new) = (self.config(), Config::load(&self.home.config, &self.overrides)?);
        ensure!(new.node.name == old.node.name, "a server's name cannot change; set it back to {}", old.node.name);
        let fixed = |config: &Config| (config.link_listen, config.metrics_listen, config.api.listen, config.log_format);
        let switches_tls = new.api.tls.is_some() != old.api.tls.is_some();
        let awaits_restart = switches_tls || fixed(&new) != fixed(&old);
        if switches_tls {
            new.api.tls = old.api.tls.clone();
        }
        (new.link_listen, new.metrics_listen, new.api.listen, new.log_format) = fixed(&old);
        let api = &new.api;
        // Only a command can have opened a server whose API would be bare off loopback, and it opens no API.
        let stays_guarded = api.tls.is_some() || api.behind_proxy || !old.api.behind_proxy;
        ensure!(
            api.listen.ip().is_loopback() || (api.auth && stays_guarded),
            "the API listens off loopback until the next start, so api.auth and api.behind_proxy must stay on"
        );
        if awaits_restart {
            tracing::warn!(
                "the listen addresses, log.format and whether the API has TLS stay as they are until the next start"
            );
        }
        self.node.configure(new.node.clone()).await?;
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(new);
        Ok(())
    }
}

/// Listens where `setting` says, if it says to.
pub(crate) async fn bind(setting: &str, Listen(address): Listen) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listener = TcpListener::bind(address).await;
    listener.map(Some).with_context(|| format!("could not listen on {address}; stop what uses it, or change {setting}"))
}
