//! Turns a member's configuration and files into what the replicator needs to open it: its entry in
//! the roster (the cluster's list of members and their addresses), its limits, and a client for the
//! role log, the external store that records which member is the coordinator and serves requests.
//!
//! Nothing here writes a file or uses the network, so `config check` can use it as a check.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tidepost_replicator::{ClusterOptions, MemberSettings, RoleLog};
use tidepost_wire::RosterEntry;

use super::files;
use crate::base::home::Home;
use crate::base::{member_files, text};
use crate::config::{ClusterConfig, Config, MemberIdentity, RolesHint};
use crate::role_log::{self, Credentials, User};

/// The error for a request about the cluster to a server that has none.
pub(crate) const NOT_A_MEMBER: &str = "this server is no member of a cluster; stop it, and make it \
                                       the first with `tidepost cluster init`";

/// The addresses that a running member's listeners have got. A configured port may be 0.
#[derive(Clone, Copy)]
pub(crate) struct BoundAddresses {
    pub(super) members: SocketAddr,
    pub(super) api: SocketAddr,
}

fn cluster_section(config: &Config) -> Result<&ClusterConfig> {
    config.cluster.as_ref().context(NOT_A_MEMBER)
}

/// What the roster is to say of this member. With no `bound` addresses, the configured ones count.
/// `seat` is a random number that tells this directory from any other that has joined under the
/// same name.
pub(crate) fn roster_entry(
    config: &Config,
    seat: u64,
    bound: Option<BoundAddresses>,
) -> Result<RosterEntry> {
    let identity = &cluster_section(config)?.identity;
    let bound =
        bound.unwrap_or(BoundAddresses { members: identity.listen, api: config.api.listen });
    let address = identity.advertise.clone().unwrap_or_else(|| bound.members.to_string());
    let api = identity.api_url.clone().unwrap_or_else(|| {
        let scheme = if config.api.tls.is_some() { "https" } else { "http" };
        match address.rsplit_once(':') {
            // An API that listens on every address is reached at the host that the members dial.
            Some((host, _)) if bound.api.ip().is_unspecified() => {
                format!("{scheme}://{host}:{}", bound.api.port())
            }
            _ => format!("{scheme}://{}", bound.api),
        }
    });
    Ok(RosterEntry { seat, address, api })
}

pub(super) fn member_settings(config: &Config, entry: RosterEntry) -> Result<MemberSettings> {
    let cluster = cluster_section(config)?;
    let role = (&config.node.name).into();
    let mut settings = MemberSettings::new(role, cluster.identity.member.clone(), entry);
    settings.lease = cluster.lease;
    settings.min_in_sync = cluster.min_in_sync as usize;
    settings.journal_bytes = cluster.journal_bytes;
    settings.scrub_every = config.node.scrub_every;
    Ok(settings)
}

/// The member's role log, which is not dialled yet, and the URL and certificate authority with
/// which a new member can find it.
pub(crate) fn open_role_log(
    home: &Home,
    identity: &MemberIdentity,
) -> Result<(Arc<dyn RoleLog>, RolesHint)> {
    identity.check_roles()?;
    let read = |path: &Option<PathBuf>, setting: &'static str| {
        path.as_deref().map(text::read_file).transpose().context(setting)
    };
    let ca = read(&identity.roles_ca, "cluster.roles_ca")?;
    let password = read(&identity.roles_password_file, "cluster.roles_password_file")?;
    let certificate = read(&identity.roles_cert, "cluster.roles_cert")?;
    let key = read(&identity.roles_key, "cluster.roles_key")?;
    let credentials = Credentials {
        token: files::roles_token(home)?,
        user: identity.roles_user.clone().zip(password).map(|(name, password)| User {
            name,
            password: password.trim_end_matches(['\r', '\n']).into(),
        }),
        certificate: certificate.zip(key).map(|(certificate, key)| certificate + "\n" + &key),
    };
    let log = role_log::open(&identity.roles, ca.as_deref().map(str::as_bytes), credentials)?;
    Ok((log, RolesHint { url: identity.roles.to_string(), ca }))
}

/// The options of the member in `home`, with no listener and no observer, and what a new member
/// needs to find its role log.
pub(crate) fn options(
    home: &Home,
    config: &Config,
    bound: Option<BoundAddresses>,
) -> Result<(ClusterOptions, RolesHint)> {
    let (log, roles) = open_role_log(home, &cluster_section(config)?.identity)?;
    let key = files::key(home)?;
    let entry = roster_entry(config, files::seat(home)?, bound)?;
    let mut options = ClusterOptions::new(home.data(), key, member_settings(config, entry)?, log);
    options.later_keys = home.dir.join(member_files::LATER_KEYS);
    Ok((options, roles))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_on_every_address_is_listed_at_the_host_that_the_members_dial() {
        let text = "name = 'north'\n[cluster]\nmember = 'a'\nroles = 'etcd://e:1/k'\n\
                    listen = '0.0.0.0:7403'\nadvertise = 'a.example:7403'";
        let config = Config::parse("t.toml".as_ref(), text, &[]).unwrap();
        assert_eq!(roster_entry(&config, 1, None).unwrap().api, "http://127.0.0.1:7401");
        let bound = BoundAddresses {
            members: "0.0.0.0:7403".parse().unwrap(),
            api: "0.0.0.0:99".parse().unwrap(),
        };
        assert_eq!(roster_entry(&config, 1, Some(bound)).unwrap().api, "http://a.example:99");
    }
}
