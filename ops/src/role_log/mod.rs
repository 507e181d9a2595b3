//! The two clients for a cluster's *role log*: the external store that records which member is the
//! coordinator (the one that serves) and which members are in sync. It lets a cluster do without a
//! consensus algorithm of its own.
//!
//! The log is a series of *pages*, each with the whole state. The replicator's [`RoleLog`] needs
//! only a linearizable read of the newest page, and an append that succeeds only if the log still
//! ends at a given position, its *tail*. An append whose outcome is not known must be reported as
//! an error, and never as one that lost the race.
//!
//! - `witness` keeps the log in a stream on a *witness*, which is another Tidepost server.
//! - `etcd` keeps it in one key of etcd, and `etcd_login` gets the token of a user there.
//! - `transport` is the HTTP client of both, and `url` parses the log's address.
//!
//! This folder only reads and writes pages; the replicator decides what they say. It imports `base`
//! and `schema`.

mod etcd;
mod etcd_login;
mod transport;
mod url;
mod witness;

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::Value;
use tidepost_replicator::{RoleLog, RoleLogError};
use tidepost_wire::RolePage;

use self::etcd::Etcd;
pub use self::etcd_login::User;
use self::transport::{Transport, Trust};
use self::url::Backend;
pub use self::url::RolesUrl;
use self::witness::Witness;

/// What a member shows to its role log.
#[derive(Default)]
pub struct Credentials {
    /// The token for a witness. It is never sent to etcd.
    pub token: Option<String>,
    /// The user of etcd.
    pub user: Option<User>,
    /// A client certificate and its private key, both in one PEM text.
    pub certificate: Option<String>,
}

/// Opens the role log at `url`. Nothing is dialled until the log is used.
///
/// `ca` is the only certificate authority to trust, as PEM, and for etcd it also turns on TLS.
pub fn open(
    url: &RolesUrl,
    ca: Option<&[u8]>,
    credentials: Credentials,
) -> Result<Arc<dyn RoleLog>> {
    let Credentials { token, user, certificate } = credentials;
    let certificate = certificate.as_deref();
    Ok(match &url.0 {
        Backend::Witness { server, stream } => {
            let has_tls = server.starts_with("https:");
            ensure!(
                has_tls || ca.is_none(),
                "{url} has no TLS, and a CA was given; write https://, or leave out the CA"
            );
            ensure!(
                user.is_none(),
                "a witness takes no user; leave out cluster.roles_user, and set \
                 TIDEPOST_ROLES_TOKEN"
            );
            let trust = ca.map_or(if has_tls { Trust::System } else { Trust::Nobody }, Trust::Only);
            Arc::new(Witness::new(Transport::new(trust, certificate)?, server, stream, token)?)
        }
        Backend::Etcd { endpoints, key } => {
            let transport = Transport::new(ca.map_or(Trust::Nobody, Trust::Only), certificate)?;
            Arc::new(Etcd::new(
                transport,
                if ca.is_some() { "https" } else { "http" },
                endpoints,
                key,
                user,
            ))
        }
    })
}

/// Parses a page, and gives the error `foreign` for JSON that is none.
///
/// A later release's page gets an error of its own. The error for foreign data advises the use of
/// another log, and a member whose operator took that advice could become a second coordinator.
fn parse_page(
    json: Value,
    foreign: impl FnOnce() -> RoleLogError,
) -> Result<RolePage, RoleLogError> {
    match json["format"].as_u64().filter(|format| RolePage::is_newer(*format)) {
        Some(format) => Err(RoleLogError(format!(
            "the role log has format {format}, which this release does not read; run a newer \
             release of tidepost here"
        ))),
        None => serde_json::from_value(json).map_err(|_| foreign()),
    }
}
