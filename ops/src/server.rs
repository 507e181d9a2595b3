//! An open node with its configuration: what the API's handlers work on, whether they were reached
//! over HTTP or by a command on a stopped server.

use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, ensure};
use tidepost_replicator::{Mode, Node, Observer, Options};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::config::{Config, Listen, Override};
use crate::home::{Home, Lock};

pub(crate) struct Server {
    pub(crate) node: Node,
    pub(crate) home: Home,
    pub(crate) mode: Mode,
    pub(crate) observer: Observer,
    /// What request bodies may still take, in bytes.
    pub(crate) body_memory: Arc<Semaphore>,
    overrides: Vec<Override>,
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
        let mut options = Options::new(home.data(), home.key()?, config.node.clone());
        (options.mode, options.listener, options.observer) = (mode, listener, observer.clone());
        let body_memory = Arc::new(Semaphore::new(crate::api::BODIES_BYTES));
        let (node, config) = (Node::open(options).await?, RwLock::new(Arc::new(config)));
        Ok(Arc::new(Self {
            node,
            home,
            mode,
            observer,
            body_memory,
            overrides,
            config,
            reloading: Default::default(),
            _lock: lock,
        }))
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Puts the file in force, apart from the listen addresses. If it is bad, nothing changes.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        let (old, mut new) = (self.config(), Config::load(&self.home.config, &self.overrides)?);
        ensure!(new.node.name == old.node.name, "a server's name cannot change; set it back to {}", old.node.name);
        (new.link_listen, new.metrics_listen, new.api.listen) = (old.link_listen, old.metrics_listen, old.api.listen);
        ensure!(new.api.auth || new.api.listen.ip().is_loopback(), "api.auth = false needs a restart on loopback");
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
