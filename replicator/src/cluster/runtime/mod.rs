//! A running member of a cluster (one server on several machines), for a tokio program to embed.
//! This folder does the I/O for the state machine in `cluster::core`. [`Cluster`] is its handle.
//!
//! - `instance` runs one state machine, from its start as a standby until it ends or its disk
//!   fails.
//! - `supervisor` then starts the next from the disk, as after a crash.
//! - `shared` holds what outlives the instances, and `executor` runs their tasks.
//! - `connections` and `workers` are the sockets to other members, and the disk threads.
//! - `diverged` keeps aside a store that holds writes which the cluster lacks.
//! - `keyring` has the cluster's key, and those that replace it.
//! - `term` passes the server's commits to the state machine.
//! - `bootstrap` and `joining` found a cluster, recover it by force, and admit new machines.
//!
//! When a member becomes the leader, called the coordinator, it offers a [`Term`], with which the
//! program opens the server. A new instance never starts until the last one, and its server, have
//! let go of the disk.

mod bootstrap;
mod connections;
mod diverged;
mod executor;
mod instance;
mod joining;
mod keyring;
mod shared;
mod supervisor;
mod term;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidepost_queues::ServerFiles;
use tidepost_wire::{MemberName, SecretKey};
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::joining::{Welcome, join_cluster};
use self::shared::{Shared, lock};
use self::supervisor::MemberSupervisor;
use crate::api::{ClusterStatus, Error, MemberLink, MemberSettings, MemberStatus, Observer};
use crate::cluster::core::{Candidacy, Input, Request};
use crate::cluster::lease::RoleLog;
use crate::server::runtime::Term;

/// The longest that a removal waits for the cluster's key to change.
const KEY_CHANGE_WAIT: Duration = Duration::from_secs(10);
/// How often it looks whether the key has changed.
const KEY_CHANGE_POLL: Duration = Duration::from_millis(10);

/// What a member is opened with.
#[non_exhaustive]
pub struct ClusterOptions {
    /// The server's data directory. If it is missing, it is made, and filled from the coordinator.
    pub data: PathBuf,
    /// The key that all members share. It is not the server's key, and no peer sees it.
    pub key: SecretKey,
    /// The file in which the member keeps the keys that replace `key` when members are removed. By
    /// default it lies in `data`, so a member that loses that must join again after a removal.
    pub later_keys: PathBuf,
    /// This member's name, addresses and limits.
    pub settings: MemberSettings,
    /// The external log that holds the cluster's lease, roster and in-sync set.
    pub log: Arc<dyn RoleLog>,
    /// Where the coordinator dials in. Without a listener, the member only reads the role log, and
    /// never claims the role.
    pub listener: Option<TcpListener>,
    /// The function that is called with every event of the member.
    pub observer: Observer,
}

impl ClusterOptions {
    /// Options with no listener and no observer.
    pub fn new(
        data: PathBuf,
        key: SecretKey,
        settings: MemberSettings,
        log: Arc<dyn RoleLog>,
    ) -> Self {
        let later_keys = data.join("cluster.keys");
        Self { data, key, later_keys, settings, log, listener: None, observer: Arc::new(|_| {}) }
    }
}

/// A handle to a running member. Clones share the member, which stops when the last is dropped.
///
/// The member keeps its copy of the data up to date by itself. Whenever it becomes the coordinator,
/// [`Cluster::next_term`] gives the right to open a [`Node`](crate::Node) on that copy.
#[derive(Clone)]
pub struct Cluster(Arc<StopOnDrop>);

/// Stops the member when the last handle goes. The member's own tasks hold `Shared` directly.
struct StopOnDrop(Arc<Shared>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.is_stopping.send_replace(true);
    }
}

impl Cluster {
    /// Opens the data directory, and starts as a standby. If the disk fails later, the member keeps
    /// trying to open it again.
    pub async fn open(mut options: ClusterOptions) -> Result<Self, Error> {
        let listener = options.listener.take();
        let shared = Arc::new(Shared::new(options)?);
        let candidacy = if listener.is_some() { Candidacy::Normal } else { Candidacy::Passive };
        let listener = listener.map(|listener| shared.executor.adopt(listener)).transpose()?;
        let mut supervisor = MemberSupervisor::new(shared.clone(), candidacy);
        let first = supervisor.start_instance().await?;
        let runtime = shared.executor.handle();
        let listening =
            listener.map(|listener| runtime.spawn(connections::listen(shared.clone(), listener)));
        runtime.spawn(supervisor.run(first, listening));
        Ok(Self(Arc::new(StopOnDrop(shared))))
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Waits until this member is the coordinator and holds all that was ever acknowledged. It
    /// returns `None` once the member has stopped. It is safe to cancel.
    pub async fn next_term(&self) -> Option<Term> {
        let shared = self.shared();
        let mut has_stopped = shared.has_stopped.subscribe();
        loop {
            if let Some(term) = shared.take_term() {
                return Some(term);
            }
            tokio::select! {
                () = shared.term_offered.notified() => {}
                _ = has_stopped.wait_for(|has_stopped| *has_stopped) => return None,
            }
        }
    }

    /// The cluster as this member sees it. Only the coordinator knows the members' links and lag.
    pub fn status(&self) -> ClusterStatus {
        self.shared().status()
    }

    /// Watches the server's files as they were last [shared](crate::Node::share). The value is
    /// `None` until this member has them. It follows the coordinator's changes while this member is
    /// a standby, and is up to date when a term is given.
    pub fn files(&self) -> watch::Receiver<Option<ServerFiles>> {
        self.shared().files.subscribe()
    }

    /// Takes the lease length and the limits from `settings`. The name and the addresses stay.
    pub fn configure(&self, settings: &MemberSettings) {
        lock(&self.shared().settings).take_limits(settings);
        if let Ok(instance) = self.shared().instance() {
            instance.with_member(|member| member.configure(settings));
        }
    }

    /// Stops the server here, and gives the role to the named member, or to the first that is in
    /// sync. It returns that member's name. Only the coordinator can do this.
    pub async fn hand_over(&self, to: Option<MemberName>) -> Result<MemberName, Error> {
        self.shared().instance()?.request(Request::HandOver(to)).await?.ok_or(Error::Stopped)
    }

    /// Takes a member off the roster, so that writes no longer wait for it. Only the coordinator
    /// can do this.
    ///
    /// The cluster's key changes once every other member has received a new one. If all are
    /// connected, this waits for that. Open invites become void.
    pub async fn remove(&self, member: MemberName) -> Result<(), Error> {
        self.shared().instance()?.request(Request::Remove(member)).await?;
        lock(&self.shared().invites).clear();
        let is_changing = |status: ClusterStatus| {
            let is_down = |member: &MemberStatus| member.link == Some(MemberLink::Down);
            status.new_key_waits_for.is_some() && !status.members.iter().any(is_down)
        };
        let began = Instant::now();
        while is_changing(self.status()) && began.elapsed() < KEY_CHANGE_WAIT {
            tokio::time::sleep(KEY_CHANGE_POLL).await;
        }
        Ok(())
    }

    /// A secret that only the present members can compute. It changes with the cluster's key.
    pub fn shared_secret(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, self.shared().keys.active().0.to_pem().as_bytes())
    }

    /// Stops the member, and frees the data directory. A coordinator first stops its server and
    /// hands the role over, for which it waits 3 s at most.
    pub async fn stop(&self) {
        let shared = self.shared();
        shared.is_stopping.send_replace(true);
        if let Ok(instance) = shared.instance() {
            instance.handle(Input::Stop);
        }
        let _ = shared.has_stopped.subscribe().wait_for(|has_stopped| *has_stopped).await;
    }
}
