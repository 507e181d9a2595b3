//! `tidepost role`, which elects one of several workers and runs a command only there.
//!
//! A role is a named lock for leader election, and a worker is one `tidepost role run` process. A
//! role has one holder at a time, on a lease that the holder renews by heartbeats to a server. Each
//! claim of a role has a higher epoch, which the command can use as a fencing token.
//! [`run`](mod@run) drives a worker, [`candidacy`] talks to the server, and [`group`] and [`guard`]
//! see to it that the command has ended before its lease can have passed to another worker.

mod candidacy;
mod group;
mod guard;
mod run;

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use tidepost_wire::RoleName;

use self::run::RunArgs;
use crate::base::listing::Listing;
use crate::base::{output, stderr};
use crate::client::Client;
use crate::config::duration_text;
use crate::schema::RoleBody;

/// The subcommands of `tidepost role`.
#[derive(Debug, Subcommand)]
pub(super) enum RoleCommand {
    /// Show who holds a role, and who stands by
    Show { role: RoleName },
    /// Stand by for a role, and run a command while holding it, with the epoch in TIDEPOST_EPOCH
    Run(RunArgs),
    /// The watchdog that `role run` starts, which ends the command in time even if `role run` dies
    #[command(hide = true)]
    Guard,
}

pub(super) async fn run(client: &mut Client, command: RoleCommand, json: bool) -> Result<()> {
    match command {
        RoleCommand::Show { role } => show(client, &role, json).await,
        RoleCommand::Run(args) => {
            let status = run::run(client, &args).await?;
            if status != 0 {
                // The worker's command has reported its own failure, so only its exit status is
                // passed on. `role run` never opens a server's data, so there is none to close.
                stderr::flush();
                std::process::exit(status);
            }
            Ok(())
        }
        RoleCommand::Guard => guard::run().await,
    }
}

async fn show(client: &mut Client, role: &RoleName, json: bool) -> Result<()> {
    let body: RoleBody = client.get(format!("/v1/roles/{role}")).await?;
    if json {
        return output::json(&body);
    }
    match (&body.holder, body.epoch, body.lease_ms) {
        (Some(holder), Some(epoch), Some(lease_ms)) => {
            let left = match body.expires_in_ms {
                None => String::new(),
                Some(0) => " that has expired".into(),
                Some(left_ms) => format!(" that has {:.1}s left", left_ms as f64 / 1000.0),
            };
            let lease = duration_text(Duration::from_millis(lease_ms));
            output::line(format_args!(
                "{holder} holds {role} in epoch {epoch}, on a lease of {lease}{left}"
            ))?;
        }
        _ => output::line(format_args!("nobody holds {role}"))?,
    }
    let json = false;
    let mut listing = Listing::new(["MEMBER", "STATE", "RANK"], json);
    listing.page(&body.members, |member| {
        let state = if body.holder.as_ref() == Some(&member.name) { "holder" } else { "standby" };
        [member.name.clone(), state.into(), member.rank.to_string()]
    })?;
    listing.finish("it has no members; start one with `tidepost role run`")
}
