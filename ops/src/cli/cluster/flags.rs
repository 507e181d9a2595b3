//! The flags with which `tidepost cluster init` and `join` say where a new member of a cluster is
//! found, and the `[cluster]` settings that they turn into. A cluster is one server on several
//! machines, each of which is a member. Nothing here writes the configuration, and no settings are
//! made that leave the other members without an address to dial.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use tidepost_wire::MemberName;

use crate::base::failure::WrongUsage;
use crate::config::{ClusterSetting, parse_address, parse_socket, parse_url};

/// Where a member is found, and what it shows to the role log.
#[derive(Debug, Args)]
pub(super) struct MemberFlags {
    /// Where the other members dial in
    #[arg(long, value_name = "ADDR", value_parser = parse_socket)]
    cluster_listen: SocketAddr,
    /// The address that the other members dial, if it is not --cluster-listen. It is needed with
    /// 0.0.0.0 or [::]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    advertise: Option<String>,
    /// The URL at which clients reach this member's API [default: from api.listen]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    api_url: Option<String>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME", requires = "roles_password_file")]
    roles_user: Option<String>,
    /// The file with that user's password. It is read at each start
    #[arg(long, value_name = "FILE", requires = "roles_user")]
    roles_password_file: Option<PathBuf>,
    /// Show the role log this client certificate (PEM). It is read at each start
    #[arg(long, value_name = "FILE", requires = "roles_key")]
    roles_cert: Option<PathBuf>,
    /// The file with that certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "roles_cert")]
    roles_key: Option<PathBuf>,
}

impl MemberFlags {
    /// The settings for `member`. This fails if the other members would have no address to dial.
    pub(super) fn settings(&self, member: &MemberName) -> Result<Vec<ClusterSetting>> {
        let listen = self.cluster_listen;
        ensure!(
            self.advertise.is_some() || !listen.ip().is_unspecified(),
            WrongUsage(format!(
                "the other members cannot dial {listen}; listen on one address, or give the one \
                 that they can dial as --advertise HOST:PORT"
            ))
        );
        let absolute = |path: &Option<PathBuf>| -> Result<Option<String>> {
            let path = path.as_deref().map(std::path::absolute).transpose()?;
            Ok(path.map(|path| path.to_string_lossy().into()))
        };
        Ok(vec![
            ("member", Some(member.to_string())),
            ("listen", Some(listen.to_string())),
            ("advertise", self.advertise.clone()),
            ("api_url", self.api_url.clone()),
            ("roles_user", self.roles_user.clone()),
            ("roles_password_file", absolute(&self.roles_password_file)?),
            ("roles_cert", absolute(&self.roles_cert)?),
            ("roles_key", absolute(&self.roles_key)?),
        ])
    }
}
