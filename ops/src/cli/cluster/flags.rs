//! The flags with which `tidepost cluster init` and `join` say where a new member of a cluster is
//! found, and the `[cluster]` settings that they turn into. A cluster is one server on several
//! machines, each of which is a member. Nothing here writes the configuration, and no settings are
//! made that leave the other members without an address to dial.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use clap::Args;
use tidepost_wire::MemberName;

use crate::base::failure::WrongUsage;
use crate::config::{ClusterSetting, parse_address, parse_socket, parse_url};

/// Where a member is found, by the other members and by clients.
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
        Ok(vec![
            ("member", Some(member.to_string())),
            ("listen", Some(listen.to_string())),
            ("advertise", self.advertise.clone()),
            ("api_url", self.api_url.clone()),
        ])
    }
}
