//! `tidepost cluster`, which runs one server on several machines, called members.
//!
//! The member that holds the cluster's *role*, a lease on leadership, is the coordinator and
//! serves. The others stand by. The *role log* records that holder and the roster of members, and
//! is kept in etcd or on a witness, which is a separate Tidepost server.
//!
//! - `init` and `join` write a member's directory, with the addresses from `flags`.
//! - `status` and `recover` ask the member itself, which `stopped` opens if it is not running.
//! - `handover`, and `invite` and `remove` in `roster`, are requests to the coordinator. They fail
//!   on a stopped member, which cannot say where the coordinator is.

mod flags;
mod handover;
mod init;
mod join;
mod recover;
mod roster;
mod status;
mod stopped;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use tidepost_wire::MemberName;

use self::init::InitArgs;
pub(super) use self::init::run as init;
use self::join::JoinArgs;
pub(super) use self::join::run as join;
pub(super) use self::status::print_members;
use crate::cli::common::flags::Discarding;
use crate::client::Client;
use crate::cluster::NOT_A_MEMBER;
use crate::config::Config;

/// The route of a cluster's status. The other routes of a cluster lie below it.
const CLUSTER_PATH: &str = "/v1/admin/cluster";
/// The time between looks at a lock or a status, while waiting for it to change.
const POLL: Duration = Duration::from_millis(25);
/// How long a command waits for a member that has been given the role to start serving.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// The subcommands of `tidepost cluster`.
#[derive(Debug, Subcommand)]
pub(super) enum ClusterCommand {
    /// Make this stopped server the first member of a cluster, with all its data
    Init(InitArgs),
    /// Print a single-use invite, with which a machine can become a member within an hour
    Invite {
        /// The new member's name. With the name of a member that is gone, it replaces that member
        member: MemberName,
    },
    /// Make a new member's directory, with the server's name and keys
    Join(JoinArgs),
    /// Show the coordinator, the members and which of them are in sync
    Status,
    /// Make another member the coordinator, and wait until it serves
    Handover {
        /// [default: the first standby that is in sync]
        member: Option<MemberName>,
    },
    /// Remove a member from the cluster, and stop waiting for it
    Remove {
        member: MemberName,
        #[command(flatten)]
        discarding: Discarding,
    },
    /// Continue from this member's copy when no in-sync member is left
    Recover {
        /// Accept that what this member lacks is lost, even if it was acknowledged
        #[arg(long, required_unless_present = "dry_run")]
        force: bool,
        #[command(flatten)]
        discarding: Discarding,
    },
}

/// Runs any subcommand but `init` and `join`, which need no client.
pub(super) async fn run(client: &mut Client, command: ClusterCommand, json: bool) -> Result<()> {
    match command {
        ClusterCommand::Status => status::run(client, json).await,
        ClusterCommand::Recover { discarding, .. } => recover::run(client, discarding, json).await,
        ClusterCommand::Invite { member } => {
            check_is_running(client)?;
            roster::invite(client, member, json).await
        }
        ClusterCommand::Handover { member } => {
            check_is_running(client)?;
            handover::run(client, member, json).await
        }
        ClusterCommand::Remove { member, discarding } => {
            check_is_running(client)?;
            roster::remove(client, member, discarding, json).await
        }
        ClusterCommand::Init(_) | ClusterCommand::Join(_) => unreachable!("these need no API"),
    }
}

/// Fails for a stopped member, which cannot lead a command to the coordinator.
fn check_is_running(client: &Client) -> Result<()> {
    client.check_exists()?;
    if let Some(home) = client.home()
        && !client.seems_running()
    {
        ensure!(Config::load(home, &[])?.cluster.is_some(), NOT_A_MEMBER);
        bail!("this member is stopped; start it, or run the command on one that is running");
    }
    Ok(())
}
