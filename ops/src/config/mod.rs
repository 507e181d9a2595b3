//! `tidepost.toml`, a server's configuration: reading it strictly, and editing it for an operator.
//! An unknown setting or a bad value is an error that names its line and what to write instead.
//!
//! - [`entries`] flattens the file and the `--set` flags into a list of settings.
//! - [`server`] builds a [`Config`] from that list, and leaves four sections to `peers`, `token`,
//!   `rules` (retention) and `cluster`.
//! - `keys` looks settings up by name, and `values` and `origin` parse single values.
//! - [`edit`] changes the file, and `comments` keeps the operator's comments meanwhile.
//! - `revoked` takes out the access that a restore has brought back.
//! - [`shared`] separates what all machines of a cluster share from what is each one's own.
//! - `learned_keys` corrects the keys of peers that have changed them since.
//!
//! In this folder only `edit` writes the file, and it saves a change only if the result parses.
//! Nothing here applies a configuration to a running server, which is left to the caller's reload.

mod cluster;
mod comments;
mod edit;
mod entries;
mod keys;
mod learned_keys;
mod origin;
mod peers;
mod revoked;
mod rules;
mod server;
mod shared;
#[cfg(test)]
mod tests;
pub(crate) mod token;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tidepost_replicator::Settings;
use tidepost_wire::ServerName;

pub(crate) use self::cluster::{ClusterConfig, MemberIdentity, parse_lease};
pub(crate) use self::edit::{
    Edit, add_peer, add_token, adopt_peer, rehearse_peer, remove_peer, remove_token,
    replace_peer_key, set_peer, template,
};
pub(crate) use self::entries::Override;
pub(crate) use self::learned_keys::LearnedKeys;
pub(crate) use self::origin::Origin;
pub(crate) use self::revoked::write_revoked;
pub(crate) use self::shared::{
    ClusterSetting, RolesHint, fingerprint, for_sharing, roles_hint, with_cleartext, with_cluster,
    with_own, without_cluster,
};
use self::token::Token;
pub(crate) use self::values::{
    Listen, LogFormat, duration_text, parse_address, parse_duration, parse_size, parse_socket,
    parse_url,
};
use crate::base::home::Home;
use crate::schema::TokenName;

/// The default of `link.listen`.
pub(crate) const LINK_LISTEN: &str = "0.0.0.0:7400";
/// The default of `api.listen`.
pub(crate) const API_LISTEN: &str = "127.0.0.1:7401";
/// The default of `metrics.listen`.
pub(crate) const METRICS_LISTEN: &str = "127.0.0.1:7402";

/// A server's whole configuration, with every default filled in.
#[derive(Debug, Clone)]
pub(crate) struct Config {
    /// What the replicator is told: the name, the peers and the limits.
    pub(crate) node: Settings,
    /// Where peers dial in.
    pub(crate) link_listen: Listen,
    /// Where the metrics and the status page are served.
    pub(crate) metrics_listen: Listen,
    pub(crate) api: ApiConfig,
    /// The tokens of applications. The admin token is in a file of its own.
    pub(crate) tokens: BTreeMap<TokenName, Token>,
    pub(crate) log_format: LogFormat,
    /// `None` unless this directory is a member of a cluster.
    pub(crate) cluster: Option<ClusterConfig>,
}

/// The `[api]` section.
#[derive(Debug, Clone)]
pub(crate) struct ApiConfig {
    pub(crate) listen: SocketAddr,
    /// Where `listen` was set, for an error that is found later. It is empty for the default.
    listen_source: String,
    /// The server that is taken to host a stream whose name has no `@HOST`. A token's pattern with
    /// no `@HOST` also covers only this server's streams.
    pub(crate) default_host: ServerName,
    /// How long a write waits for its outcome, before it is answered as queued.
    pub(crate) wait: Duration,
    /// How long a long poll waits for new records.
    pub(crate) long_poll: Duration,
    /// Whether streams need a token. It can be off only for an API on loopback with no proxy.
    pub(crate) auth: bool,
    /// Whether a proxy in front does the TLS, so that the API may listen off loopback without it.
    pub(crate) behind_proxy: bool,
    /// The web pages that may call the API.
    pub(crate) cors_origins: Vec<Origin>,
    pub(crate) tls: Option<TlsFiles>,
}

/// The paths in `api.cert` and `api.key`, joined to the directory of the configuration file.
#[derive(Debug, Clone, Default)]
pub(crate) struct TlsFiles {
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

impl Config {
    /// Reads the configuration of `home`, with `overrides` on top.
    pub(crate) fn load(home: &Home, overrides: &[Override]) -> Result<Self> {
        Self::parse(&home.config, &home.read_config()?, overrides)
    }

    /// Parses `text`, with `overrides` on top. The file at `path` is not read: the path appears in
    /// errors, and relative paths in the text start from its directory.
    pub(crate) fn parse(path: &Path, text: &str, overrides: &[Override]) -> Result<Self> {
        let mut entries = entries::of_file(path, text)?;
        entries.extend(overrides.iter().flat_map(Override::entries));
        server::build(path, &entries)
    }

    /// Adjusts this newly read configuration so that a reload can use it in place of `old`.
    /// Settings that need a restart keep their old values, with a warning. A change that is not
    /// allowed is an error.
    pub(crate) fn reloaded_over(mut self, old: &Self) -> Result<Self> {
        ensure!(
            self.node.name == old.node.name,
            "a server's name cannot change; set it back to {}",
            old.node.name
        );
        ensure!(
            self.cluster.is_some() == old.cluster.is_some(),
            "a running server can neither enter nor leave a cluster; put [cluster] back as it was"
        );
        let switches_tls = self.api.tls.is_some() != old.api.tls.is_some();
        let moves_a_listener = self.link_listen != old.link_listen
            || self.metrics_listen != old.metrics_listen
            || self.api.listen != old.api.listen;
        if switches_tls {
            self.api.tls = old.api.tls.clone();
        }
        self.link_listen = old.link_listen;
        self.metrics_listen = old.metrics_listen;
        self.api.listen = old.api.listen;
        // An `old` with neither TLS nor a proxy off loopback is that of a stopped server that a
        // command has opened. No API listens there, so there is no protection to lose.
        let stays_guarded =
            self.api.tls.is_some() || self.api.behind_proxy || !old.api.behind_proxy;
        ensure!(
            self.api.listen.ip().is_loopback() || (self.api.auth && stays_guarded),
            "the API listens off loopback until the next start, so api.auth and api.behind_proxy \
             must stay on"
        );
        if switches_tls || moves_a_listener {
            tracing::warn!(
                "the listen addresses and whether the API has TLS stay as they are until the next \
                 start"
            );
        }
        if let Some(cluster) = &mut self.cluster
            && let Some(old_cluster) = &old.cluster
            && cluster.identity != old_cluster.identity
        {
            tracing::warn!(
                "this member's name, its addresses and its role log stay as they are until the \
                 next start"
            );
            cluster.identity = old_cluster.identity.clone();
        }
        Ok(self)
    }

    /// Fails if two listeners would compete for one port.
    pub(crate) fn check_ports(&self) -> Result<()> {
        let all = [
            ("link", self.link_listen.0),
            ("api", Some(self.api.listen)),
            ("metrics", self.metrics_listen.0),
            ("cluster", self.cluster.as_ref().map(|cluster| cluster.identity.listen)),
        ];
        let listeners: Vec<_> =
            all.into_iter().filter_map(|(section, address)| Some((section, address?))).collect();
        for (index, (first, address)) in listeners.iter().enumerate() {
            let mut later = listeners[index + 1..].iter();
            if let Some((second, _)) = later.find(|(_, other)| compete(*address, *other)) {
                bail!(
                    "{first}.listen and {second}.listen both use port {}; give each its own",
                    address.port()
                );
            }
        }
        Ok(())
    }

    /// Fails if the listeners must not be opened as they are set: if two compete for a port, or if
    /// tokens would cross the network with no TLS.
    pub(crate) fn check_listeners(&self) -> Result<()> {
        self.check_ports()?;
        let ApiConfig { listen, listen_source, behind_proxy, tls, .. } = &self.api;
        if !listen.ip().is_loopback() && !behind_proxy && tls.is_none() {
            bail!(
                "{listen_source}: api.listen is {listen}, which is off loopback, so tokens would \
                 cross the network in the clear; listen on 127.0.0.1, set api.cert and api.key, or \
                 put a TLS proxy in front and set api.behind_proxy = true"
            );
        }
        Ok(())
    }
}

/// Whether two listeners cannot both be bound. With port 0 the system chooses a free port.
fn compete(a: SocketAddr, b: SocketAddr) -> bool {
    let has_wildcard =
        a.is_ipv4() == b.is_ipv4() && (a.ip().is_unspecified() || b.ip().is_unspecified());
    a.port() != 0 && a.port() == b.port() && (a.ip() == b.ip() || has_wildcard)
}
