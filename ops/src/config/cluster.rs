//! Builds the `[cluster]` section, which only a member of a cluster has.
//!
//! A cluster is one server on several machines. Each machine is a member. The section says who this
//! member is and where it finds the *role log*, the store that records which member serves. Those
//! settings are the member's own. The lease and the limits are shared by all members, and a reload
//! changes them.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use tidepost_wire::MemberName;

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, resolve_path, set, value_of};
use super::values::{Parsed, duration, flag, number, parsed, size, text};
use super::{parse_address, parse_socket, parse_url};
use crate::role_log::RolesUrl;

/// The name of the section, and so the first part of each of its settings' names.
pub(super) const SECTION: &str = "cluster";

/// The leases that are allowed.
const LEASES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3600);

/// The `[cluster]` section.
#[derive(Debug, Clone)]
pub(crate) struct ClusterConfig {
    pub(crate) identity: MemberIdentity,
    /// How long the coordinator, the member that serves, keeps that role without renewing it.
    pub(crate) lease: Duration,
    /// The fewest members that must stay in sync, which means holding every acknowledged write.
    /// Writes wait rather than let that set shrink further, unless an operator removes a member.
    pub(crate) min_in_sync: u64,
    /// The most bytes of the journal, the log that the members replicate, that are kept for a
    /// member that is behind.
    pub(crate) journal_bytes: u64,
}

/// Who a member is, where it is found, and where it finds the role log. A reload changes none of
/// it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct MemberIdentity {
    pub(crate) member: MemberName,
    /// Where the other members dial in.
    pub(crate) listen: SocketAddr,
    /// The `HOST:PORT` that the other members dial, if it is not `listen`. A wildcard `listen`
    /// always has one.
    pub(crate) advertise: Option<String>,
    /// The URL at which clients reach this member's API, if it does not follow from `api.listen`.
    pub(crate) api_url: Option<String>,
    /// The address of the role log.
    pub(crate) roles: RolesUrl,
    /// The file with the only certificate authority that is trusted for the role log.
    pub(crate) roles_ca: Option<PathBuf>,
    /// The user of etcd.
    pub(crate) roles_user: Option<String>,
    /// The file with that user's password. There is one exactly if there is a user.
    pub(crate) roles_password_file: Option<PathBuf>,
    /// The file with the client certificate for the role log.
    pub(crate) roles_cert: Option<PathBuf>,
    /// The file with that certificate's key. There is one exactly if there is a certificate.
    pub(crate) roles_key: Option<PathBuf>,
    /// Whether the role log's token or password may go over plain HTTP off loopback.
    pub(crate) allow_cleartext: bool,
}

impl MemberIdentity {
    /// Fails if the role log's token or password would cross a network without TLS, and that is not
    /// allowed.
    pub(crate) fn check_roles(&self) -> Result<()> {
        ensure!(
            self.allow_cleartext || !self.roles.exposes_token(),
            "cluster.roles is plain HTTP off loopback, so its token would cross the network in \
             the clear; use https://, or set cluster.allow_cleartext = true if the way there is \
             private"
        );
        let exposes_password =
            self.roles_user.is_some() && self.roles_ca.is_none() && self.roles.is_distant_etcd();
        ensure!(
            self.allow_cleartext || !exposes_password,
            "etcd is reached without TLS, so the password would cross the network in the clear; \
             set cluster.roles_ca, or cluster.allow_cleartext = true if the way there is private"
        );
        Ok(())
    }
}

/// The settings of the section.
const CLUSTER: Keys<ClusterConfig> = &[
    ("cluster.member", |c, v| set(&mut c.identity.member, parsed(v))),
    ("cluster.listen", |c, v| set(&mut c.identity.listen, text(v).and_then(parse_socket))),
    ("cluster.advertise", |c, v| {
        set(&mut c.identity.advertise, text(v).and_then(parse_address).map(Some))
    }),
    ("cluster.api_url", |c, v| set(&mut c.identity.api_url, text(v).and_then(parse_url).map(Some))),
    ("cluster.roles", |c, v| set(&mut c.identity.roles, parsed(v))),
    ("cluster.roles_ca", |c, v| set(&mut c.identity.roles_ca, parsed(v).map(Some))),
    ("cluster.roles_user", |c, v| set(&mut c.identity.roles_user, parsed(v).map(Some))),
    ("cluster.roles_password_file", |c, v| {
        set(&mut c.identity.roles_password_file, parsed(v).map(Some))
    }),
    ("cluster.roles_cert", |c, v| set(&mut c.identity.roles_cert, parsed(v).map(Some))),
    ("cluster.roles_key", |c, v| set(&mut c.identity.roles_key, parsed(v).map(Some))),
    ("cluster.allow_cleartext", |c, v| set(&mut c.identity.allow_cleartext, flag(v))),
    ("cluster.lease", |c, v| set(&mut c.lease, duration(v, LEASES))),
    ("cluster.min_in_sync", |c, v| set(&mut c.min_in_sync, number(v, 1..=16))),
    ("cluster.journal_bytes", |c, v| set(&mut c.journal_bytes, size(v, 1 << 20..=u64::MAX))),
];

/// Parses `--lease` for a cluster, with the limits of `cluster.lease`.
pub(crate) fn parse_lease(text: &str) -> Parsed<Duration> {
    duration(&text.into(), LEASES)
}

/// Builds the section from its entries. With no entries, the server is no member of a cluster.
pub(super) fn build(file: &Path, entries: &[&Entry]) -> Result<Option<ClusterConfig>> {
    let Some(first) = entries.first() else { return Ok(None) };
    for entry in entries {
        check_known(entry, &entry.path, names(CLUSTER))?;
    }
    let required = |key: &str| {
        let entry = entries.iter().rfind(|entry| entry.path == [SECTION, key]);
        entry.ok_or_else(|| {
            first.error(format!(
                "cluster.{key} is missing; put it back, or if this server is no member, leave out \
                 [cluster] and run `tidepost cluster init`"
            ))
        })
    };
    let identity = MemberIdentity {
        member: value_of(required("member")?, parsed)?,
        listen: value_of(required("listen")?, |value| text(value).and_then(parse_socket))?,
        advertise: None,
        api_url: None,
        roles: value_of(required("roles")?, parsed)?,
        roles_ca: None,
        roles_user: None,
        roles_password_file: None,
        roles_cert: None,
        roles_key: None,
        allow_cleartext: false,
    };
    let mut config = ClusterConfig {
        identity,
        lease: Duration::from_secs(10),
        min_in_sync: 2,
        journal_bytes: 1 << 30,
    };
    for entry in entries {
        apply(CLUSTER, &mut config, entry, &entry.path)?;
    }
    for pair in [["roles_user", "roles_password_file"], ["roles_cert", "roles_key"]] {
        let find = |key| entries.iter().find(|entry| entry.path == [SECTION, key]);
        if let [Some(only), None] | [None, Some(only)] = pair.map(find) {
            let [first, second] = pair;
            return Err(only.error(format!("cluster.{first} and cluster.{second} go together")));
        }
    }
    let MemberIdentity {
        listen,
        advertise,
        roles_ca,
        roles_password_file,
        roles_cert,
        roles_key,
        ..
    } = &mut config.identity;
    if listen.ip().is_unspecified() && advertise.is_none() {
        return Err(required("listen")?.error(format!(
            "the other members cannot dial {listen}; listen on one address, or give the one that \
             they can dial as cluster.advertise"
        )));
    }
    for path in [roles_ca, roles_password_file, roles_cert, roles_key].into_iter().flatten() {
        *path = resolve_path(file, path);
    }
    Ok(Some(config))
}
