//! `tidepost cluster`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use tidepost_wire::MemberName;

use super::{Discarding, Ports};
use crate::config::{parse_address, parse_lease, parse_socket, parse_url};
use crate::role_log::RolesUrl;

#[derive(Debug, Subcommand)]
pub(crate) enum ClusterCommand {
    /// Make this stopped server the first member of a cluster, with all its data
    Init(ClusterInit),
    /// Print one word with which a machine can become a member, once and within an hour
    Invite {
        /// Its name. That of a member which is gone makes it take that one's place
        member: MemberName,
    },
    /// Make a new member's directory, with the server's name and keys
    Join(ClusterJoin),
    /// Show the coordinator, the members and which of them are in sync
    Status,
    /// Give the role to another member, and wait until that one serves
    Handover {
        /// [default: the first standby that is in sync]
        member: Option<MemberName>,
    },
    /// Take a member off the roster, and stop waiting for it
    Remove {
        member: MemberName,
        #[command(flatten)]
        discarding: Discarding,
    },
    /// Go on from this member's copy when no in-sync member is left
    Recover {
        /// Accept that what this member lacks is lost, even if it was acknowledged
        #[arg(long, required_unless_present = "dry_run")]
        force: bool,
        #[command(flatten)]
        discarding: Discarding,
    },
}

/// Where a member is found.
#[derive(Debug, Args)]
pub(crate) struct MemberFlags {
    /// Where the other members dial in
    #[arg(long, value_name = "ADDR", value_parser = parse_socket)]
    pub(crate) cluster_listen: SocketAddr,
    /// The address that they dial, if it is another. It is needed with 0.0.0.0 or [::]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    pub(crate) advertise: Option<String>,
    /// The URL at which clients reach this member's API [default: from api.listen]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub(crate) api_url: Option<String>,
}

#[derive(Debug, Args)]
pub(crate) struct ClusterInit {
    /// This member's name, such as a or rack-1
    #[arg(long, value_name = "NAME")]
    pub(crate) member: MemberName,
    #[command(flatten)]
    pub(crate) flags: MemberFlags,
    /// The role log: http(s)://HOST:PORT/v1/stream/NAME, with its token in TIDEPOST_ROLES_TOKEN, or etcd://HOST:PORT[,HOST:PORT].../KEY
    #[arg(long, value_name = "URL")]
    pub(crate) roles: RolesUrl,
    /// Reach the role log over TLS, and trust this authority (PEM)
    #[arg(long, value_name = "FILE")]
    pub(crate) roles_ca: Option<PathBuf>,
    /// How long a coordinator that is gone keeps the role
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_lease)]
    pub(crate) lease: Duration,
}

#[derive(Debug, Args)]
pub(crate) struct ClusterJoin {
    /// What `tidepost cluster invite` printed, or - for standard input. Spaces and line breaks do not matter
    #[arg(required = true)]
    pub(crate) invite: Vec<String>,
    #[command(flatten)]
    pub(crate) flags: MemberFlags,
    #[command(flatten)]
    pub(crate) ports: Ports,
}
