//! [`Member`]: one machine of a cluster. It joins the replicator's [`Cluster`], which does the
//! replication and the failover, to the member's directory and the configuration that it runs with.
//!
//! A cluster is one server on several machines. The member that holds the *role*, a lease, is the
//! coordinator: it alone opens the data and serves requests. A `Member` lasts as long as its
//! process, and may open and close the server many times. The *role log*, an external store,
//! records the holder of the role and the *roster*, which lists the members and their addresses.
//!
//! - `files` reads and writes the member's files, and copies a local edit aside before overwriting
//!   it.
//! - `options` builds the replicator's options from the configuration.
//! - `sharing` keeps the server's key, admin token and configuration the same at all members.
//!
//! A member must install the newest shared files before it opens the server. This folder imports
//! `schema`, `base`, `role_log`, `config` and `findings`, and serves no HTTP.

pub(crate) mod files;
mod options;
mod sharing;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::Result;
use tidepost_replicator::findings::holds_role;
use tidepost_replicator::{Cluster, MemberState, Observer, ServerFiles};
use tidepost_wire::{MemberName, RosterEntry, Timestamp};
use tokio::net::TcpListener;

use self::options::BoundAddresses;
pub(crate) use self::options::{NOT_A_MEMBER, open_role_log, options, roster_entry};
use crate::base::home::{Home, Lock};
use crate::config::{Config, Override, RolesHint, token};
use crate::findings;
use crate::migration::migrate;
use crate::schema::{ClusterBody, State, StatusBody, time_text};

/// One member of a cluster, from the start of its process to the end.
pub(crate) struct Member {
    pub(crate) cluster: Cluster,
    pub(crate) home: Home,
    /// The `--set` flags, which apply to every configuration that the member puts in force.
    pub(crate) overrides: Vec<Override>,
    pub(crate) observer: Observer,
    /// The lock on the data, which the member shares with each server that it opens.
    pub(crate) lock: Arc<Lock>,
    /// This member's entry in the roster: its addresses, and the random id of its directory. It
    /// does not change until the next start.
    entry: RosterEntry,
    /// Where this member finds the role log.
    roles: RolesHint,
    /// `None` if a command has opened the member, only to read the role log.
    started_at: Option<Timestamp>,
    in_force: Mutex<InForce>,
    /// Locked while a change of the shared files is replicated, so that each change builds on the
    /// one before it.
    sharing: tokio::sync::Mutex<()>,
}

/// The configuration and admin token that are *in force*, which means in use by the running member.
/// The files on disk may have been edited since.
struct InForce {
    config: Arc<Config>,
    /// The text that `config` was parsed from.
    config_text: String,
    /// The hash of the token in `admin.token`.
    admin: blake3::Hash,
    /// The newest of the cluster's shared files that this member knows of.
    shared: Option<ServerFiles>,
    /// Why `shared` could not be written to this member's directory, if it could not.
    files_error: Option<String>,
}

/// All that is needed to open a member.
pub(crate) struct MemberOpening {
    pub(crate) home: Home,
    pub(crate) lock: Arc<Lock>,
    pub(crate) config: Config,
    pub(crate) overrides: Vec<Override>,
    /// `None` for a command. The member then only reads the role log, and writes none of its files.
    pub(crate) listening: Option<Listening>,
    pub(crate) observer: Observer,
}

/// The ports that a running member has bound.
pub(crate) struct Listening {
    /// The listener for the other members.
    pub(crate) members: TcpListener,
    pub(crate) api: SocketAddr,
}

impl Member {
    pub(crate) async fn open(opening: MemberOpening) -> Result<Arc<Self>> {
        let MemberOpening { home, lock, config, overrides, listening, observer } = opening;
        let bound = match &listening {
            Some(own) => Some(BoundAddresses { members: own.members.local_addr()?, api: own.api }),
            None => None,
        };
        migrate(&home, tidepost_queues::Opening::default())?;
        let (mut options, roles) = options(&home, &config, bound)?;
        let now =
            Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
        let started_at = listening.is_some().then_some(now);
        options.listener = listening.map(|own| own.members);
        options.observer = observer.clone();
        let in_force = InForce {
            config: Arc::new(config),
            config_text: home.read_config()?,
            admin: token::hash(&home.token()?),
            shared: None,
            files_error: None,
        };
        Ok(Arc::new(Self {
            entry: options.settings.entry.clone(),
            cluster: Cluster::open(options).await?,
            home,
            overrides,
            observer,
            lock,
            roles,
            started_at,
            in_force: Mutex::new(in_force),
            sharing: Default::default(),
        }))
    }

    /// Locks the settings in use, for reading or writing. The lock is not reentrant, and `config`
    /// and `admin` take it too.
    fn lock_in_force(&self) -> MutexGuard<'_, InForce> {
        self.in_force.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.lock_in_force().config.clone()
    }

    /// The hash of the token in `admin.token`.
    pub(crate) fn admin(&self) -> blake3::Hash {
        self.lock_in_force().admin
    }

    /// The value by which `member`, at the URL `api`, proves to a command that it belongs to this
    /// cluster. Only a member can compute it, and a command sends its token to no URL without it.
    pub(crate) fn proof(&self, member: &MemberName, api: &str) -> blake3::Hash {
        let key = self.cluster.shared_secret("tidepost coordinator's proof");
        blake3::keyed_hash(&key, format!("{member} {api}").as_bytes())
    }

    /// This member's own proof, which it shows only while it holds the role.
    pub(crate) fn own_proof(&self) -> Option<blake3::Hash> {
        let status = self.cluster.status();
        holds_role(&status).then(|| self.proof(&status.member, &self.entry.api))
    }

    /// The cluster as this member sees it, with the findings about it.
    pub(crate) fn describe(&self) -> ClusterBody {
        let status = self.cluster.status();
        let is_running = self.started_at.is_some();
        let files_error = self.lock_in_force().files_error.clone();
        let findings =
            findings::of_cluster(&status, is_running, files_error, files::kept_aside(&self.home));
        ClusterBody::new(&status, self.roles.url.clone(), is_running, findings)
    }

    /// The state to report while this member has no server open.
    pub(crate) fn state(&self) -> State {
        match self.cluster.status().state {
            MemberState::TakingOver | MemberState::Coordinator => State::Starting,
            MemberState::Failed(_) => State::Failed,
            _ => State::Standby,
        }
    }

    /// The whole status to report while this member has no server open.
    pub(crate) fn status(&self) -> StatusBody {
        let state = self.state();
        let cluster = self.describe();
        let status = StatusBody {
            state,
            started_at: self.started_at.map(time_text),
            error: cluster.error.clone(),
            ..StatusBody::starting(self.config().node.name.clone())
        };
        status.within(cluster)
    }
}
