//! The two places in which a cluster's role can be kept: a stream on a witness, and a key in etcd.

mod etcd;
mod transport;
mod url;
mod witness;

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::Value;
use tidepost_replicator::{RoleLog, RoleLogError};
use tidepost_wire::RolePage;

use self::etcd::Etcd;
use self::transport::{Transport, Trust};
use self::url::Place;
pub use self::url::RolesUrl;
use self::witness::Witness;

/// Nothing is dialled until the log is used. `ca` is PEM: the only authority that is trusted, which also turns on TLS
/// for etcd. `token` is for a witness, and is never sent to etcd.
pub fn open(url: &RolesUrl, ca: Option<&[u8]>, token: Option<String>) -> Result<Arc<dyn RoleLog>> {
    Ok(match &url.0 {
        Place::Witness { server, stream } => {
            let has_tls = server.starts_with("https:");
            ensure!(
                has_tls || ca.is_none(),
                "{url} has no TLS, and a CA was given; write https://, or leave out the CA"
            );
            let trust = ca.map_or(if has_tls { Trust::System } else { Trust::Nobody }, Trust::Only);
            Arc::new(Witness::new(Transport::new(trust)?, server, stream, token)?)
        }
        Place::Etcd { endpoints, key } => {
            let transport = Transport::new(ca.map_or(Trust::Nobody, Trust::Only))?;
            Arc::new(Etcd::new(transport, if ca.is_some() { "https" } else { "http" }, endpoints, key))
        }
    })
}

/// A later release's page must not pass for `foreign` data, whose remedy is another log, and so a second lease.
fn page_of(json: Value, foreign: impl FnOnce() -> RoleLogError) -> Result<RolePage, RoleLogError> {
    match json["format"].as_u64().filter(|format| RolePage::is_newer(*format)) {
        Some(format) => Err(RoleLogError(format!(
            "the role log has format {format}, which this release does not read; run a newer release of tidepost here"
        ))),
        None => serde_json::from_value(json).map_err(|_| foreign()),
    }
}
