//! A member of a cluster with its configuration. It outlasts the servers that it opens as the coordinator.

pub(crate) mod files;
mod sharing;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result};
use tidepost_replicator::{Cluster, ClusterOptions, MemberSettings, MemberState, Observer, RoleLog, ServerFiles};
use tidepost_wire::{MemberName, RosterEntry, Timestamp};
use tokio::net::TcpListener;

use crate::base::home::{Home, Lock};
use crate::base::text;
use crate::config::{ClusterConfig, Config, Override, Place, RolesHint, token};
use crate::schema::{ClusterBody, State, StatusBody, holds_role, time_text};
use crate::{findings, role_log};

pub(crate) struct Member {
    pub(crate) cluster: Cluster,
    pub(crate) home: Home,
    pub(crate) overrides: Vec<Override>,
    pub(crate) observer: Observer,
    pub(crate) lock: Arc<Lock>,
    entry: RosterEntry,
    roles: RolesHint,
    proof_key: [u8; 32],
    /// `None` if a command has opened it, only to read the role log.
    started_at: Option<Timestamp>,
    in_force: Mutex<InForce>,
    /// Changes take turns, so that none is shared on top of files that lack an earlier one.
    sharing: tokio::sync::Mutex<()>,
}

struct InForce {
    config: Arc<Config>,
    /// The file that this was read from.
    text: String,
    admin: blake3::Hash,
    /// The newest that this member knows of.
    shared: Option<ServerFiles>,
    /// Why those could not be written here.
    trouble: Option<String>,
}

/// Where a member that runs has bound its listeners.
pub(crate) struct Listening {
    pub(crate) members: TcpListener,
    pub(crate) api: SocketAddr,
}

pub(crate) const NOT_A_MEMBER: &str =
    "this server is no member of a cluster; stop it, and make it the first with `tidepost cluster init`";

fn own_part(config: &Config) -> Result<&ClusterConfig> {
    config.cluster.as_ref().context(NOT_A_MEMBER)
}

/// What the roster is to say of a member whose listeners are `bound`, for members and for the API.
pub(crate) fn roster_entry(config: &Config, seat: u64, bound: Option<[SocketAddr; 2]>) -> Result<RosterEntry> {
    let place = &own_part(config)?.place;
    let [listen, api] = bound.unwrap_or([place.listen, config.api.listen]);
    let address = place.advertise.clone().unwrap_or_else(|| listen.to_string());
    let api = place.api_url.clone().unwrap_or_else(|| {
        let scheme = if config.api.tls.is_some() { "https" } else { "http" };
        match address.rsplit_once(':').filter(|_| api.ip().is_unspecified()) {
            Some((host, _)) => format!("{scheme}://{host}:{}", api.port()),
            None => format!("{scheme}://{api}"),
        }
    });
    Ok(RosterEntry { seat, address, api })
}

fn settings(config: &Config, entry: RosterEntry) -> Result<MemberSettings> {
    let ClusterConfig { place, lease, min_in_sync, journal_bytes } = own_part(config)?;
    let mut settings = MemberSettings::new((&config.node.name).into(), place.member.clone(), entry);
    (settings.lease, settings.min_in_sync, settings.journal_bytes) = (*lease, *min_in_sync as usize, *journal_bytes);
    Ok(settings)
}

/// It does not reach for the log yet.
pub(crate) fn open_role_log(home: &Home, place: &Place) -> Result<(Arc<dyn RoleLog>, RolesHint)> {
    place.check_roles()?;
    let ca = place.roles_ca.as_deref().map(text::read_file).transpose().context("cluster.roles_ca")?;
    let log = role_log::open(&place.roles, ca.as_deref().map(str::as_bytes), files::roles_token(home)?)?;
    Ok((log, RolesHint { url: place.roles.to_string(), ca }))
}

/// All that the member in `home` is opened with, but for a listener and an observer.
pub(crate) fn options(
    home: &Home,
    config: &Config,
    bound: Option<[SocketAddr; 2]>,
) -> Result<(ClusterOptions, RolesHint)> {
    let (log, roles) = open_role_log(home, &own_part(config)?.place)?;
    let (key, entry) = (files::key(home)?, roster_entry(config, files::seat(home)?, bound)?);
    Ok((ClusterOptions::new(home.data(), key, settings(config, entry)?, log), roles))
}

impl Member {
    /// With no listeners it only reads the role log, and writes none of its files.
    pub(crate) async fn open(
        (home, lock): (Home, Arc<Lock>),
        (config, overrides): (Config, Vec<Override>),
        listening: Option<Listening>,
        observer: Observer,
    ) -> Result<Arc<Self>> {
        let bound = listening.as_ref().map(|own| own.members.local_addr().map(|members| [members, own.api]));
        let (mut options, roles) = options(&home, &config, bound.transpose()?)?;
        let now = Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
        let started_at = listening.is_some().then_some(now);
        (options.listener, options.observer) = (listening.map(|own| own.members), observer.clone());
        let (text, admin) = (home.read_config()?, token::hash(&home.token()?));
        Ok(Arc::new(Self {
            entry: options.settings.entry.clone(),
            proof_key: blake3::derive_key("tidepost coordinator's proof", options.key.to_pem().as_bytes()),
            cluster: Cluster::open(options).await?,
            home,
            overrides,
            observer,
            lock,
            roles,
            started_at,
            in_force: InForce { config: config.into(), text, admin, shared: None, trouble: None }.into(),
            sharing: Default::default(),
        }))
    }

    fn in_force(&self) -> MutexGuard<'_, InForce> {
        self.in_force.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.in_force().config.clone()
    }

    /// The hash of the token in `admin.token`.
    pub(crate) fn admin(&self) -> blake3::Hash {
        self.in_force().admin
    }

    /// What only a member can compute. A command sends its token to no URL in the roster that does not show it.
    pub(crate) fn proof(&self, member: &MemberName, api: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.proof_key, format!("{member} {api}").as_bytes())
    }

    /// This member's, while it holds the role.
    pub(crate) fn own_proof(&self) -> Option<blake3::Hash> {
        let status = self.cluster.status();
        holds_role(&status).then(|| self.proof(&status.member, &self.entry.api))
    }

    pub(crate) fn describe(&self) -> ClusterBody {
        let (status, is_running) = (self.cluster.status(), self.started_at.is_some());
        let trouble = self.in_force().trouble.clone();
        let findings = findings::of_cluster(&status, is_running, trouble, files::kept_aside(&self.home));
        ClusterBody::new(&status, self.roles.url.clone(), is_running, findings)
    }

    /// Its state while it has no server that answers.
    pub(crate) fn state(&self) -> State {
        match self.cluster.status().state {
            MemberState::TakingOver | MemberState::Coordinator => State::Starting,
            MemberState::Failed(_) => State::Failed,
            _ => State::Standby,
        }
    }

    /// The whole status in that time.
    pub(crate) fn status(&self) -> StatusBody {
        let (state, cluster) = (self.state(), self.describe());
        let (started_at, error) = (self.started_at.map(time_text), cluster.error.clone());
        StatusBody { state, started_at, error, ..StatusBody::starting(self.config().node.name.clone()) }.within(cluster)
    }
}
