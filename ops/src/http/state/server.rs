//! [`Server`]: the state that every handler gets. It has the *node*, which is the replicator's
//! handle on the open data, and the configuration *in force*, which is the one last loaded and may
//! differ from the file.
//!
//! `tidepost serve` opens a `Server`, and so does a command that finds none running. Either way the
//! directory's lock is held for as long as the `Server` lives. A change of the configuration is
//! written to `tidepost.toml` first and then reloaded, one reload at a time. In a cluster, only the
//! coordinator (the member that serves) may change it.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use anyhow::{Context, Result, ensure};
use tidepost_replicator::{Mode, Node, Observer, Options, PeerSettings, Status, Term};
use tidepost_wire::{SecretKey, ServerName};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::elections::Elections;
use super::page_log::{SEARCH_PAUSE, trim_copies};
use super::pipelines::Pipelines;
use super::read_budget::ReadBudget;
use crate::base::home::{Home, Lock};
use crate::base::user::as_invoker;
use crate::cluster::{Member, files};
use crate::config::{self, Config, LearnedKeys, Listen, Override};
use crate::findings;
use crate::migration::migrate;
use crate::schema::{PeerChange, StatusBody};

/// An open server, shared by all requests.
pub(crate) struct Server {
    pub(crate) node: Node,
    pub(crate) home: Home,
    /// Whether the node serves, or was opened by a command.
    mode: Mode,
    /// The cluster member that has opened this server as its coordinator.
    pub(crate) member: Option<Arc<Member>>,
    /// Where events go to be logged and counted.
    pub(crate) observer: Observer,
    /// What is left of [`BODIES_BYTES`], one permit for each byte.
    pub(crate) body_memory: Arc<Semaphore>,
    pub(crate) read_budget: ReadBudget,
    pub(crate) pipelines: Pipelines,
    pub(crate) elections: Elections,
    /// The `--set` arguments of `tidepost serve`, which outrank the file at each reload.
    pub(crate) overrides: Vec<Override>,
    /// The key as it was last written to `server.key`. A rotation keeps this locked until the node
    /// has the new key too.
    pub(crate) key: tokio::sync::Mutex<SecretKey>,
    /// The configuration in force.
    config: RwLock<Arc<Config>>,
    /// Reloads take turns, so that an older file cannot be put in force after a newer one.
    reloading: tokio::sync::Mutex<()>,
    /// The directory's lock. It is the last field, so that it is released after the node has closed
    /// the data.
    _lock: Arc<Lock>,
}

/// All that is needed to open a server, including the lock that gives the right to.
pub(crate) struct Opening {
    pub(crate) home: Home,
    pub(crate) lock: Arc<Lock>,
    pub(crate) config: Config,
    pub(crate) overrides: Vec<Override>,
    pub(crate) mode: Mode,
    /// The socket that peers dial, if there is one.
    pub(crate) listener: Option<TcpListener>,
    pub(crate) observer: Observer,
    /// In a cluster: the member, and its term as the coordinator.
    pub(crate) term: Option<(Arc<Member>, Term)>,
}

impl Opening {
    /// An opening for a command, which listens nowhere and discards events.
    pub(crate) fn for_command(home: Home, lock: Arc<Lock>, config: Config, mode: Mode) -> Self {
        let overrides = Vec::new();
        let observer = Arc::new(|_: &_| {});
        Self { home, lock, config, overrides, mode, listener: None, observer, term: None }
    }
}

/// The memory that the bodies of all unanswered requests may take together.
pub(crate) const BODIES_BYTES: usize = 256 << 20;
/// The number of connections that may wait to be accepted.
const BACKLOG: u32 = 1024;
/// The error for a command that would change a stopped member of a cluster.
const STOPPED_MEMBER: &str = "this is a stopped member of a cluster, whose data and shared settings only the coordinator may \
                              change; start it, or run the command on a member that is running";

impl Server {
    /// Opens the data and starts the node. A cluster member without a term can only be inspected.
    pub(crate) async fn open(opening: Opening) -> Result<Arc<Self>> {
        let Opening { home, lock, mut config, overrides, mode, listener, observer, term } = opening;
        let (member, term) = term.unzip();
        if term.is_none() {
            let is_member = config.cluster.is_some();
            ensure!(!is_member || mode == Mode::Inspect, STOPPED_MEMBER);
            let serves = mode == Mode::Serve;
            let has_peers = !config.node.peers.is_empty();
            migrate(&home, tidepost_queues::Opening { serves, has_peers, was_made: true })?;
            if is_member {
                block_in_place(|| files::check_has_copy(&home))?;
            }
        }
        let key = home.key()?;
        let settings = LearnedKeys::load(&home)?.applied_to(&config.node);
        let mut options = Options::new(home.data(), key.clone(), settings);
        options.mode = mode;
        options.listener = listener;
        options.observer = observer.clone();
        let was_made = home.made_file().exists();
        options.data_was_made = was_made;
        options.term = term;
        let body_memory = Arc::new(Semaphore::new(BODIES_BYTES));
        let node = Node::open(options).await?;
        // The marker `data.made` lets a later start notice that `data/` was lost. There is no
        // status if the disk was too full to open the data, and the next opening then tries again.
        if !was_made
            && node.status_at_start().is_some()
            && let Err(why) = home.note_data_made()
        {
            tracing::warn!(
                "until the next start, a loss of data/ would pass for a first start: {why:#}"
            );
        }
        config.revoke_tokens(&node.revoked().await.unwrap_or_default());
        let server = Arc::new(Self {
            node,
            home,
            mode,
            member,
            observer,
            body_memory,
            read_budget: ReadBudget::new(),
            pipelines: Pipelines::default(),
            elections: Elections::default(),
            overrides,
            key: key.into(),
            config: RwLock::new(Arc::new(config)),
            reloading: Default::default(),
            _lock: lock,
        });
        if mode == Mode::Serve {
            tokio::spawn(Self::trim_copied_logs(Arc::downgrade(&server)));
        }
        Ok(server)
    }

    /// Trims the copies of other servers' role logs now and then, until the server is closed.
    async fn trim_copied_logs(server: Weak<Self>) {
        let mut pause = SEARCH_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            let Some(server) = server.upgrade() else { return };
            let config = server.config();
            if !config.node.peers.is_empty() {
                pause = trim_copies(&server.node, &config.node.name).await.unwrap_or(SEARCH_PAUSE);
            }
        }
    }

    /// The configuration in force. A later reload does not change the returned value.
    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Turns the node's status into its JSON, with the findings and the cluster.
    pub(crate) fn describe(&self, status: &Status) -> StatusBody {
        let is_running = self.mode == Mode::Serve;
        let config = self.config();
        let mut findings =
            findings::of(status, &config.node, is_running, &self.home.damaged_dirs());
        if self.is_stopped_member() {
            findings.extend(findings::of_stopped_member(files::kept_aside(&self.home)));
            findings.sort_by_key(|finding| finding.level);
        }
        let body = StatusBody::new(status, &config.node, is_running, findings);
        match &self.member {
            Some(member) => body.within(member.describe()),
            // A standby's copy of a running coordinator's data looks like that of one which
            // crashed, so a stopped member never reports a crash.
            None if self.is_stopped_member() => {
                StatusBody { last_exit: body.last_exit.filter(|exit| exit == "clean"), ..body }
            }
            None => body,
        }
    }

    fn is_stopped_member(&self) -> bool {
        self.member.is_none() && self.config().cluster.is_some()
    }

    /// Fails on a stopped member of a cluster, where a change of the configuration would not last.
    pub(crate) fn check_may_edit(&self) -> Result<()> {
        ensure!(!self.is_stopped_member(), STOPPED_MEMBER);
        Ok(())
    }

    /// The peers in force, including those that joined by an invite, and with the keys that they
    /// have rotated to. While the data cannot be opened, these are the peers of the configuration.
    pub(crate) async fn peers(&self) -> BTreeMap<ServerName, PeerSettings> {
        self.node
            .settings()
            .await
            .map_or_else(|_| self.config().node.peers.clone(), |settings| settings.peers)
    }

    /// Writes the guests into the configuration file, where they outlive `data/` and can be edited.
    /// A guest is a peer that has joined by an invite, and so far is known only to the node.
    pub(crate) async fn adopt_guests(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        // The comparison is with the configuration in force, not with the file. A peer that an
        // operator has deleted from the file stays in force until the next reload, and must not be
        // written back.
        let mut guests = self.peers().await;
        let given = self.config();
        guests.retain(|name, _| !given.node.peers.contains_key(name));
        for (name, guest) in &guests {
            block_in_place(|| config::adopt_peer(&self.home, &PeerChange::of_guest(name, guest)))
                .with_context(|| format!("{name} has joined, and is a peer only in data/"))?;
        }
        if guests.is_empty() { Ok(()) } else { self.put_in_force().await }
    }

    /// Copies what the node has learned of keys to the files that outlive `data/`. A failure is
    /// only logged, since the keys are in force all the same, and the next call tries again.
    pub(crate) async fn keep_keys(&self) {
        if self.mode == Mode::Inspect {
            return;
        }
        for result in [self.write_peer_keys().await, self.write_lost_keys().await] {
            if let Err(why) = result {
                tracing::warn!("{why:#}; mend that, and start or reload the server");
            }
        }
    }

    /// Makes a key that was made in place of a lost one name the keys before it, in `server.key`.
    /// The node signs the same lineage already. A cluster does not lose its key.
    async fn write_lost_keys(&self) -> Result<()> {
        let config = self.config();
        let mut former = self.node.former_keys().await.unwrap_or_default();
        former.retain(|key| !config.node.former_keys.contains(key));
        if former.is_empty() || config.cluster.is_some() {
            return Ok(());
        }
        let mut key = self.key.lock().await;
        let is_in_file = || self.home.key().is_ok_and(|written| written.public() == key.public());
        if key.lineage().steps() == 0 && is_in_file() {
            let new = key.replacing(&config.node.name, &former);
            block_in_place(|| self.home.replace_key(&new))
                .context("this server's former keys are known only in data/")?;
            *key = new;
        }
        Ok(())
    }

    /// Writes `peer-keys.json`. The key of a peer that has been replaced goes into the
    /// configuration file too, because no signature leads to it from the key that is there.
    async fn write_peer_keys(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        // While the data cannot be opened, nothing is learned.
        let Ok(peers) = self.node.peer_keys().await else { return Ok(()) };
        let written = LearnedKeys::load(&self.home)?;
        let mut learned = written.clone();
        for (name, keys) in &peers {
            learned.learn(name, keys.present, &[&keys.rotated[..], &keys.replaced].concat());
        }
        if learned != written {
            block_in_place(|| learned.save(&self.home))
                .context("a peer has a new key, which is known only in data/")?;
        }
        let mut is_edited = false;
        for (name, peer) in &self.config().node.peers {
            if let Some(keys) = peers.get(name).filter(|keys| keys.replaced.contains(&peer.key)) {
                is_edited |= block_in_place(|| config::replace_peer_key(&self.home, name, keys))
                    .with_context(|| format!("{name} has a new key, which tidepost.toml lacks"))?;
            }
        }
        if is_edited { self.put_in_force().await } else { Ok(()) }
    }

    /// Removes a guest, which is in no file that could be edited.
    pub(crate) async fn dismiss(
        &self,
        name: &ServerName,
    ) -> Result<(), tidepost_replicator::Error> {
        let _turn = self.reloading.lock().await;
        self.node.dismiss(name.clone()).await
    }

    /// Puts the configuration file in force, apart from its listeners. If it is bad, nothing
    /// changes.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        self.put_in_force().await
    }

    /// Reads the file, shares it with the cluster if there is one, and only then gives it to the
    /// node and the handlers. The caller must have locked `reloading`.
    async fn put_in_force(&self) -> Result<()> {
        let text = self.home.read_config()?;
        // `after` keeps the old value of each setting that needs a restart, and refuses a change
        // that a running server cannot make.
        let mut new = Config::parse(&self.home.config, &text, &self.overrides)?
            .reloaded_over(&self.config())?;
        let settings = LearnedKeys::load(&self.home)?.applied_to(&new.node);
        if let Some(member) = &self.member {
            member.share_config(&self.node, &new, text).await?;
        }
        self.node.configure(settings).await?;
        new.revoke_tokens(&self.node.revoked().await.unwrap_or_default());
        self.set_config(new);
        Ok(())
    }

    fn set_config(&self, config: Config) {
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(config);
    }

    /// Takes out of the configuration the access that the node has found to be revoked. That is in
    /// force even if the file cannot be changed.
    pub(crate) async fn adopt_revocations(&self) -> Result<()> {
        let _turn = self.reloading.lock().await;
        // While the data cannot be opened, nothing comes back.
        let revoked = self.node.revoked().await.unwrap_or_default();
        if revoked.is_empty() {
            return Ok(());
        }
        let mut config = Config::clone(&self.config());
        config.revoke_tokens(&revoked);
        self.set_config(config);
        for (grantee, left) in &revoked {
            block_in_place(|| config::write_revoked(&self.home, grantee, left.as_ref()))
                .with_context(|| format!("tidepost.toml gives {grantee} access that is revoked"))?;
        }
        self.put_in_force().await
    }
}

/// Binds a listener, unless the address is `none`. `setting` is the name to give in an error.
pub(crate) fn bind(setting: &str, Listen(address): Listen) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // A port below 1024 may need root.
        as_invoker(|| socket.bind(address))?;
        socket.listen(BACKLOG)
    };
    listen().map(Some).with_context(|| {
        format!("could not listen on {address}; stop what uses it, or change {setting}")
    })
}
