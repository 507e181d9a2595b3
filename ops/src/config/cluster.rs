//! `[cluster]`, which only a member has.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use tidepost_wire::MemberName;

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, set, value_of};
use super::values::{Parsed, duration, flag, number, parsed, size, text};
use super::{parse_address, parse_duration, parse_socket, parse_url};
use crate::role_log::RolesUrl;

const LEASES: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3600);

#[derive(Debug, Clone)]
pub(crate) struct ClusterConfig {
    pub(crate) identity: MemberIdentity,
    pub(crate) lease: Duration,
    pub(crate) min_in_sync: u64,
    pub(crate) journal_bytes: u64,
}

/// Who a member is, where it is found, and where it finds the others. It stays as it is until the next start.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct MemberIdentity {
    pub(crate) member: MemberName,
    pub(crate) listen: SocketAddr,
    pub(crate) advertise: Option<String>,
    pub(crate) api_url: Option<String>,
    pub(crate) roles: RolesUrl,
    pub(crate) roles_ca: Option<PathBuf>,
    pub(crate) allow_cleartext: bool,
}

impl MemberIdentity {
    /// Fails if using the role log would send its token over a network in the clear, and that was not asked for.
    pub(crate) fn check_roles(&self) -> Result<()> {
        ensure!(
            self.allow_cleartext || !self.roles.exposes_token(),
            "cluster.roles is plain HTTP off loopback, so its token would cross the network in the clear; \
             use https://, or set cluster.allow_cleartext = true if the way there is private"
        );
        Ok(())
    }
}

const CLUSTER: Keys<ClusterConfig> = &[
    ("cluster.member", |c, v| set(&mut c.identity.member, parsed(v))),
    ("cluster.listen", |c, v| set(&mut c.identity.listen, text(v).and_then(parse_socket))),
    ("cluster.advertise", |c, v| set(&mut c.identity.advertise, text(v).and_then(parse_address).map(Some))),
    ("cluster.api_url", |c, v| set(&mut c.identity.api_url, text(v).and_then(parse_url).map(Some))),
    ("cluster.roles", |c, v| set(&mut c.identity.roles, parsed(v))),
    ("cluster.roles_ca", |c, v| set(&mut c.identity.roles_ca, parsed(v).map(Some))),
    ("cluster.allow_cleartext", |c, v| set(&mut c.identity.allow_cleartext, flag(v))),
    ("cluster.lease", |c, v| set(&mut c.lease, duration(v, LEASES))),
    ("cluster.min_in_sync", |c, v| set(&mut c.min_in_sync, number(v, 1..=16))),
    ("cluster.journal_bytes", |c, v| set(&mut c.journal_bytes, size(v, 1 << 20..=u64::MAX))),
];

pub(crate) fn parse_lease(text: &str) -> Parsed<Duration> {
    parse_duration(text).and_then(|_| duration(&text.into(), LEASES))
}

/// The first part of each setting's name.
pub(super) const SECTION: &str = "cluster";

pub(super) fn build(file: &Path, entries: &[&Entry]) -> Result<Option<ClusterConfig>> {
    let Some(first) = entries.first() else { return Ok(None) };
    entries.iter().try_for_each(|entry| check_known(entry, &entry.path, names(CLUSTER)))?;
    let needed = |key: &str| {
        let entry = entries.iter().rfind(|entry| entry.path == [SECTION, key]);
        entry.ok_or_else(|| {
            first.error(format!(
                "cluster.{key} is missing; put it back, or if this server is no member, leave out [cluster] and run `tidepost cluster init`"
            ))
        })
    };
    let identity = MemberIdentity {
        member: value_of(needed("member")?, parsed)?,
        listen: value_of(needed("listen")?, |value| text(value).and_then(parse_socket))?,
        advertise: None,
        api_url: None,
        roles: value_of(needed("roles")?, parsed)?,
        roles_ca: None,
        allow_cleartext: false,
    };
    let mut config = ClusterConfig { identity, lease: Duration::from_secs(10), min_in_sync: 2, journal_bytes: 1 << 30 };
    entries.iter().try_for_each(|entry| apply(CLUSTER, &mut config, entry, &entry.path))?;
    let MemberIdentity { listen, advertise, roles_ca, .. } = &mut config.identity;
    if listen.ip().is_unspecified() && advertise.is_none() {
        return Err(needed("listen")?.error(format!(
            "the other members cannot dial {listen}; listen on one address, or give the one that they can dial as cluster.advertise"
        )));
    }
    roles_ca.iter_mut().for_each(|path| *path = file.parent().unwrap_or(Path::new("")).join(&path));
    Ok(Some(config))
}
